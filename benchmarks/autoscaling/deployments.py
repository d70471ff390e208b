"""Derives from profiles the deployments to compare: split ones, and copies of the whole model."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache

import msgspec
import numpy as np

from benchmarks.autoscaling.simulation import Layout, Unit
from benchmarks.autoscaling.throughput import seconds_per_request
from benchmarks.autoscaling.traffic import Traffic
from omnistage_api.resources import OmniModel
from omnistage_cli.bench.samples import RequestType
from omnistage_cli.planner.costs import Prices, footprint
from omnistage_cli.planner.measurements import Measurements
from omnistage_cli.planner.search import layouts
from omnistage_cli.profiling.format import Profile

SHARES = np.linspace(0, 1, 5)
MOST_IN_A_COPY = 8
"""A copy of the whole model has up to this many replicas of each unit."""
LEAST_CACHE_BYTES = 4 * 2**30
"""On a smaller card, a stage's caches are taken to shrink to this."""
NOT_MEASURED = " (scaled, not measured)"


def scaled(profile: Profile, pool: str, factor: float, memory_bytes: float) -> Profile:
    """Guesses a card on which every step takes `factor` times as long. Stages that need more than
    its memory are left out, and so are pairs that would not fit together."""
    replace = msgspec.structs.replace
    sizes = {
        name: stage.device_memory_bytes - max(0, stage.cache_bytes - LEAST_CACHE_BYTES)
        for name, stage in profile.stages.items()
    }
    stages = {
        name: replace(
            stage,
            traces=[replace(t, seconds=[s * factor for s in t.seconds]) for t in stage.traces],
            beside={
                n: v for n, v in stage.beside.items() if sizes[n] + sizes[name] <= memory_bytes
            },
        )
        for name, stage in profile.stages.items()
        if sizes[name] <= memory_bytes
    }
    return replace(profile, pool=pool + NOT_MEASURED, stages=stages)


def every_layout(
    model: OmniModel, profiles: Mapping[str, Profile], prices: Prices, start: float
) -> list[Layout]:
    """`start` is what Kubernetes adds to a replica's measured load time."""
    loads = list(dict.fromkeys(each.load.type for each in profiles.values()))

    @cache
    def measured(*kinds: RequestType) -> Measurements:
        chosen = {file: each for file, each in profiles.items() if each.load.type in kinds}
        return Measurements(model, chosen, kinds)

    @cache
    def seconds(stages: tuple[str, ...], pool: str, *mix: tuple[RequestType, float]) -> float:
        of_mix = measured(*dict(mix))
        visited = [name for name in stages if name in of_mix.stages]
        return seconds_per_request(of_mix, visited, pool, dict(mix))

    def seconds_at(stages: tuple[str, ...], pool: str, share: float) -> float:
        """A load that does not visit the unit costs it nothing, and is not simulated."""
        visiting = {load for name in stages for load in measured(*loads).loads_at(name)}
        weights = zip(loads, (1 - share, share) if loads[1:] else (1,), strict=True)
        mix = {load: weight for load, weight in weights if weight and load in visiting}
        total = sum(mix.values())
        return total and total * seconds(stages, pool, *((k, w / total) for k, w in mix.items()))

    def unit(stages: tuple[str, ...], pool: str) -> Unit:
        each = [measured(*loads).all_of(name, pool) for name in stages]
        busiest = max(itertools.chain(*each), key=lambda stage: stage.busy_seconds)
        return Unit(
            f"{'+'.join(stages)} on {pool}",
            tuple(seconds_at(stages, pool, share) for share in SHARES),
            busiest.knee,
            footprint(measured(*loads), stages, pool).cost(prices),
            start + sum(stage[0].stage.load_seconds for stage in each),
        )

    found = [[unit(*each) for each in layout] for layout in layouts(measured(*loads), _any_unit)]
    return [layout for layout in found if all(max(each.seconds) < math.inf for each in layout)]


def _any_unit(stages: tuple[str, ...], pool: str) -> bool:
    return True


def whole_copies(layout: Layout) -> Iterator[Layout]:
    """The layout as one unit, with its parts in each fixed ratio."""
    for ratio in itertools.product(range(1, MOST_IN_A_COPY + 1), repeat=len(layout)):
        if math.gcd(*ratio) == 1:
            parts = list(zip(ratio, layout, strict=True))
            seconds = np.array([np.array(unit.seconds) / count for count, unit in parts])
            count, busiest = parts[int(seconds.mean(axis=1).argmax())]
            name = " with ".join(f"{count} × {unit.name}" for count, unit in parts)
            price = sum(count * unit.price for count, unit in parts)
            start = max(unit.start_seconds for unit in layout)
            yield [Unit(name, tuple(seconds.max(axis=0)), count * busiest.slots, price, start)]


def most_promising(options: Sequence[Layout], traffic: Traffic, count: int) -> list[Layout]:
    """The layouts that would be cheapest if replicas started at once and ran 70% busy."""
    coarse = Traffic("", traffic.rate[::60], traffic.share[::60])

    def cost(layout: Layout) -> float:
        needed = (np.ceil(coarse.rate * unit.seconds_under(coarse) / 0.7) for unit in layout)
        return sum(n.clip(1).mean() * unit.price for n, unit in zip(needed, layout, strict=True))

    return sorted(options, key=cost)[:count]
