"""Checks that profiles belong to a model and a mix of loads, and derives each stage's capacity."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

import numpy as np

from omnistage_api import units
from omnistage_api.resources import OmniModel
from omnistage_cli.bench.samples import RequestType
from omnistage_cli.planner.deployment import Mix
from omnistage_cli.profiling.format import Profile, ProfileError, StageProfile, Subject
from omnistage_cli.profiling.layout import launch_of

MAX_NEIGHBOURS = 128
_TILT = 1e-6


@dataclass(frozen=True, eq=False)
class Measured:
    """One stage on one pool under one load."""

    stage: StageProfile
    profile: Profile

    @cached_property
    def slowdowns(self) -> list[tuple[float, float]]:
        """For each number of working slots, the slowdown of the first step and of the others.

        Above the highest measured level the stage is saturated, so its requests share its time.
        """
        levels = sorted(self.stage.levels, key=lambda level: level.concurrency)
        counts = np.arange(self.stage.max_concurrency + 1)
        known = [level.concurrency for level in levels]
        beyond = np.maximum(1, counts / known[-1])
        first = np.interp(counts, known, [level.first for level in levels]) * beyond
        rest = np.interp(counts, known, [level.rest for level in levels]) * beyond
        return list(zip(first.tolist(), rest.tolist(), strict=True))

    @cached_property
    def _mean_parts(self) -> tuple[float, float]:
        traces = self.stage.traces
        return fmean(t.seconds[0] for t in traces), fmean(sum(t.seconds[1:]) for t in traces)

    def seconds(self, concurrency: int) -> float:
        """The mean time of a request while this many are being worked on."""
        first, rest = self.slowdowns[min(concurrency, self.stage.max_concurrency)]
        return self._mean_parts[0] * first + self._mean_parts[1] * rest

    @cached_property
    def busy_seconds(self) -> float:
        """The time that a request costs a saturated replica: the inverse of its throughput."""
        return min(self.seconds(n) / n for n in range(1, self.stage.max_concurrency + 1))

    @property
    def conversations(self) -> float:
        """How many whole conversations fit in its prefix cache, beside the system prompt."""
        if not (self.stage.cache_tokens and self.profile.conversation_tokens):
            return math.inf
        room = self.stage.cache_tokens - self.profile.load.system_tokens
        return max(1, room // self.profile.conversation_tokens)

    @cached_property
    def knee(self) -> int:
        """The lowest concurrency that gives 90% of the stage's throughput."""
        counts = range(1, self.stage.max_concurrency + 1)
        return next(n for n in counts if 0.9 * self.seconds(n) / n <= self.busy_seconds)

    @cached_property
    def paces(self) -> np.ndarray:
        """For each concurrency up to `MAX_NEIGHBOURS`, how many times longer a request takes than
        alone. It is made to rise, so that it can serve as an axis."""
        counts = np.arange(MAX_NEIGHBOURS + 1)
        seconds = np.array([self.seconds(count) + 1e-9 for count in range(len(counts))])
        return np.asarray(np.maximum.accumulate(seconds / seconds[1]) + _TILT * counts)


def interference(own: Measured, other: str, neighbour: Measured) -> list[list[float]]:
    """By this stage's concurrency and the neighbour's, the fraction that the neighbour adds to this
    stage's times.

    Stages on one device wait for each other's steps. So the added time is interpolated along each
    stage's step time, and not along its concurrency: a batch of 16 may take nearly as long as one
    of 64. For a stage that does not batch, the two are the same.
    """
    rows: dict[int, dict[int, float]] = {}
    for point in own.stage.beside[other]:
        row = rows.setdefault(min(point.concurrency, MAX_NEIGHBOURS), {})
        row[min(point.other_concurrency, MAX_NEIGHBOURS)] = max(0, point.slowdown - 1)
    added = {n: _extended(neighbour.paces, row) * own.paces[n] for n, row in rows.items()}
    counts = range(MAX_NEIGHBOURS + 1)
    columns = [_extended(own.paces, {n: added[n][count] for n in added}) for count in counts]
    table = np.array(columns).T / own.paces[:, None]
    if len(rows) == 1:
        table = np.tile(_extended(neighbour.paces, *rows.values()), (len(counts), 1))
    table[:, 0] = 0
    return list(table.tolist())


def _extended(axis: np.ndarray, known: Mapping[int, float]) -> np.ndarray:
    """Interpolates values that are known at some of the axis' indexes. Beyond the last, it
    continues a rising line."""
    xs, ys = axis[sorted(known)], [known[index] for index in sorted(known)]
    slope = max(0, (ys[-1] - ys[-2]) / (xs[-1] - xs[-2])) if len(xs) > 1 else 0
    return np.asarray(np.interp(axis, xs, ys) + slope * np.maximum(0, axis - xs[-1]))


class Measurements:
    def __init__(
        self, model: OmniModel, profiles: Mapping[str, Profile], loads: Sequence[RequestType]
    ):
        """`profiles` are by file name. Raises `ProfileError` if one does not belong."""
        self.model = model
        self.graph = {stage.name: stage for stage in units.graph(model.spec)}
        self.by_load: dict[RequestType, Profile] = {}
        """The first profile of each load."""
        self._measured: dict[tuple[RequestType, str, str], Measured] = {}
        self._interference: dict[tuple[str, str, str], list[list[float]]] = {}
        sources: dict[object, str] = {}
        for file, profile in profiles.items():
            self._check(file, profile, loads)
            load = profile.load.type
            first, other = self.by_load.setdefault(load, profile), sources.setdefault(load, file)
            if (profile.load, profile.route) != (first.load, first.route):
                both = f"{file} is of the load {profile.load}, and {other} of {first.load}"
                raise ProfileError(f"{both}. Profile them with the same options.")
            for name, stage in profile.stages.items():
                if (other := sources.setdefault(key := (load, profile.pool, name), file)) != file:
                    raise ProfileError(f"{other} and {file} both have {name} on {profile.pool}")
                self._measured[key] = Measured(stage, profile)
        for load in loads:
            if load not in self.by_load:
                raise ProfileError(f"no profile is of the load {load}: make one with --load {load}")
        self.stages = [name for name in self.graph if self.loads_at(name)]
        """The stages that some load visits."""
        for name in self.stages:
            if not self.pools_for([name]):
                wanted = " and ".join(self.loads_at(name))
                raise ProfileError(f"no pool has a profile of the stage {name} under {wanted}")

    def _check(self, file: str, profile: Profile, loads: Sequence[RequestType]) -> None:
        if profile.model != (name := self.model.metadata.name):
            raise ProfileError(f"{file} is a profile of the model {profile.model}, not {name}")
        if profile.load.type not in loads:
            wanted = " or ".join(loads)
            raise ProfileError(f"{file} is a profile of the load {profile.load.type}, not {wanted}")
        for name in [*profile.route, *profile.stages]:
            if name not in self.graph:
                raise ProfileError(f"{file} has a stage {name}, which the manifest lacks")
        for name, stage in profile.stages.items():
            subject = Subject.of(launch_of(self.model.spec, name, profile.pool))
            if difference := stage.subject.difference(subject):
                raise ProfileError(f"{file} measured {name} with {difference}. Profile it again.")
            parents = set(self.graph[name].after).intersection(profile.route)
            if {parent for trace in stage.traces for parent in trace.needs} != parents:
                raise ProfileError(f"{file} measured {name} after other stages. Profile it again.")

    def get(self, load: RequestType, pool: str, stage: str) -> Measured:
        return self._measured[load, pool, stage]

    def loads_at(self, stage: str) -> list[RequestType]:
        return [load for load, profile in self.by_load.items() if stage in profile.route]

    def all_of(self, stage: str, pool: str) -> list[Measured]:
        return [self.get(load, pool, stage) for load in self.loads_at(stage)]

    def _beside(self, stage: str, other: str, pool: str) -> Measured | None:
        """A measurement of `stage` that says how much `other` slows it."""
        return next((each for each in self.all_of(stage, pool) if other in each.stage.beside), None)

    def interference(self, stage: str, other: str, pool: str) -> list[list[float]]:
        """The table of `interference`, for two stages that were measured together."""
        if (key := (stage, other, pool)) not in self._interference:
            own, neighbour = self._beside(stage, other, pool), self._beside(other, stage, pool)
            assert own
            assert neighbour
            self._interference[key] = interference(own, other, neighbour)
        return self._interference[key]

    def pools_for(self, stages: Sequence[str]) -> list[str]:
        """The pools on which all of these stages were measured, each pair of them together."""
        return [
            pool
            for pool in sorted({pool for _, pool, _ in self._measured})
            if all((load, pool, s) in self._measured for s in stages for load in self.loads_at(s))
            and all(self._beside(a, b, pool) for a in stages for b in stages if a != b)
        ]

    def busy_seconds(self, stages: Sequence[str], pool: str, mix: Mix) -> float:
        """The time that the mix's mean request costs a saturated replica of these stages.

        Two stages overlap until the one with less work has done it, and slow each other meanwhile.
        """
        own, knees = {}, {}
        for name in stages:
            loads = [load for load in self.loads_at(name) if load in mix]
            own[name] = sum(mix[load] * self.get(load, pool, name).busy_seconds for load in loads)
            knees[name] = min(MAX_NEIGHBOURS, max(each.knee for each in self.all_of(name, pool)))

        def factor(stage: str, other: str) -> float:
            return 1 + self.interference(stage, other, pool)[knees[stage]][knees[other]]

        def lost(stage: str, other: str) -> float:
            overlap = min(own[stage] * factor(stage, other), own[other] * factor(other, stage))
            return overlap * (1 - 1 / factor(stage, other))

        return max(own[a] + sum(lost(a, b) for b in stages if b != a) for a in stages)
