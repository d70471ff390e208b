"""A trial keeps a fixed number of replays running on one stage or two, and times their steps.

A step is the time from one output of a request to its next. Only the steps that begin inside the
trial's window count, and the load stays on until they have all ended. So the figures include
neither the ramp-up nor a bias towards short steps.
"""

import asyncio
import itertools
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from omnistage_cli.profiling.recording import Output, Recording
from omnistage_cli.profiling.tap import replay
from omnistage_cli.profiling.traces import positions
from omnistage_runtime import Engine

SHORTEST_PART_SECONDS = 0.001
"""A part of a request that is shorter than this is timed only together with the other part."""
_POLL_SECONDS = 0.02
_tenants = itertools.count()


@dataclass
class Replay:
    """One recorded request, played again. All times are on the monotonic clock."""

    exchange: int
    start: float
    outputs: list[Output] = field(default_factory=list)

    @property
    def last_time(self) -> float:
        return self.outputs[-1].time if self.outputs else self.start

    @property
    def times(self) -> list[float]:
        """The time of each output, since the start."""
        return [output.time - self.start for output in self.outputs]


@dataclass
class Trial:
    concurrency: dict[str, int]
    start: float
    end: float
    """The window in which a step must begin to be counted."""
    replays: dict[str, list[Replay]]


@dataclass(frozen=True)
class Slowdown:
    """How many times longer than alone a request's first step, later steps and whole took."""

    first: float
    rest: float
    total: float


def slowdown_in(trial: Trial, stage: str, alone: Mapping[int, Replay]) -> Slowdown:
    """`alone` has the replay of each exchange on the idle device."""
    taken, work = np.zeros(2), np.zeros(2)
    for each in trial.replays[stage]:
        if each.outputs:
            begins = np.array([each.start, *(output.time for output in each.outputs[:-1])])
            counted = (trial.start <= begins) & (begins <= trial.end)
            for sums, times in ((taken, each.times), (work, _times_alone(each, alone))):
                steps = np.diff([0, *times]) * counted
                sums += steps[0], steps[1:].sum()
    first = fmean(each.times[0] for each in alone.values())
    parts = np.array([first, fmean(each.times[-1] for each in alone.values()) - first])
    if min(*parts, *work) < SHORTEST_PART_SECONDS:
        return Slowdown(*[float(taken.sum() / work.sum())] * 3)
    ratios = taken / work
    return Slowdown(float(ratios[0]), float(ratios[1]), float(ratios @ parts / parts.sum()))


def _times_alone(loaded: Replay, alone: Mapping[int, Replay]) -> np.ndarray:
    """When the request had got as far as each of these outputs on the idle device.

    Under load, an engine may cut its output differently, or sample a longer answer.
    """
    idle = alone[loaded.exchange]
    known, wanted, times = positions(idle.outputs), positions(loaded.outputs), idle.times
    beyond = np.maximum(0, wanted - known[-1]) * times[-1] / known[-1]
    return np.asarray(np.interp(wanted, known, times) + beyond)


@dataclass
class ReplayedStage:
    """An engine, and the recording that it is given."""

    engine: Engine
    recording: Recording

    @property
    def name(self) -> str:
        return self.engine.config.stage

    @property
    def visits(self) -> list[int]:
        """The exchanges in which the stage ran."""
        return [n for n, each in enumerate(self.recording.exchanges) if self.name in each.runs]

    async def play(self, into: Replay, tenant: str) -> None:
        runs = self.recording.exchanges[into.exchange].runs[self.name]
        await replay(self.engine, runs, tenant, into.outputs)

    async def warm_up(self, tenant: str) -> None:
        await replay(self.engine, self.recording.warm_up.runs.get(self.name, ()), tenant, [])

    async def new_tenant(self) -> str:
        """A live replica has the shared system prompt in its cache, so each tenant gets it too."""
        tenant = f"profile-{next(_tenants)}"
        if self.recording.load.system_tokens:
            await self.warm_up(tenant)
        return tenant


class ClosedLoop:
    """Clients that each replay one conversation or request after another."""

    def __init__(self, stage: ReplayedStage, concurrency: int, request_seconds: float) -> None:
        """The clients start spread over `request_seconds`, so that they do not move in step."""
        self.stage, self.concurrency, self.request_seconds = stage, concurrency, request_seconds
        self.replays: list[Replay] = []
        self.current: dict[int, Replay] = {}
        """The latest replay of each client that has started."""
        turns = stage.recording.load.turns
        self._sessions = [list(g) for _, g in itertools.groupby(stage.visits, lambda n: n // turns)]
        self._numbers = itertools.count()
        self._tenants: list[str] = []

    async def prepare(self) -> None:
        count = math.ceil(self.concurrency / len(self._sessions)) + 1
        self._tenants = [await self.stage.new_tenant() for _ in range(count)]

    async def client(self, number: int, start: float) -> None:
        while (delay := start - time.monotonic()) > 0:  # A timer may fire slightly early.
            await asyncio.sleep(delay)
        while True:
            lap, session = divmod(next(self._numbers), len(self._sessions))
            if lap == len(self._tenants):
                self._tenants.append(f"profile-{next(_tenants)}")
            for exchange in self._sessions[session]:
                self.current[number] = Replay(exchange, time.monotonic())
                self.replays.append(self.current[number])
                await self.stage.play(self.current[number], self._tenants[lap])
                await asyncio.sleep(0)  # An engine may never await.


async def run_trial(loops: Sequence[ClosedLoop], seconds: float) -> Trial:
    """The window lasts `seconds`, or up to twice that until every client has begun a request."""
    for loop in loops:
        await loop.prepare()
    ramps = [min(each.request_seconds, 2 * seconds) for each in loops]
    lead = max(ramp * (1 - 1 / each.concurrency) for ramp, each in zip(ramps, loops, strict=True))
    start = time.monotonic() + lead

    def current() -> list[Replay]:
        return [each for loop in loops for each in loop.current.values()]

    async with asyncio.TaskGroup() as tasks:
        clients = [
            tasks.create_task(loop.client(number, start - ramp * number / loop.concurrency))
            for ramp, loop in zip(ramps, loops, strict=True)
            for number in range(loop.concurrency)
        ]
        await asyncio.sleep(lead + seconds)
        while len(current()) < len(clients) or (
            any(each.start < start for each in current()) and time.monotonic() < start + 2 * seconds
        ):
            await asyncio.sleep(_POLL_SECONDS)
        end = time.monotonic()
        while any(each.last_time <= end for each in current()):
            await asyncio.sleep(_POLL_SECONDS)
        for client in clients:
            client.cancel()
    concurrency = {loop.stage.name: loop.concurrency for loop in loops}
    return Trial(concurrency, start, end, {loop.stage.name: loop.replays for loop in loops})
