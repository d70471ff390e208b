"""Replays a recording on one stage at rising concurrency, and on two stages at once."""

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import fmean

from omnistage_cli.local.processes import log
from omnistage_cli.profiling.format import Interference, Level
from omnistage_cli.profiling.trials import (
    ClosedLoop,
    Replay,
    ReplayedStage,
    Slowdown,
    Trial,
    run_trial,
    slowdown_in,
)
from omnistage_runtime.process import first_cause

SATURATED_GAIN = 1.1
"""A stage is saturated once two doublings of its concurrency together gain less than this."""
MAX_LAPS = 15


def _rounded(ratio: float) -> float:
    return max(0.001, round(ratio, 3))


@dataclass
class Ladder:
    """One stage's measurements."""

    stage: ReplayedStage
    seconds: float
    on_trial: Callable[[Trial], None]
    alone: dict[int, Replay] = field(default_factory=dict)
    """By exchange, its replay on the idle device."""
    slowdowns: dict[int, Slowdown] = field(default_factory=lambda: {1: Slowdown(1, 1, 1)})
    """By concurrency."""
    beside: dict[str, list[Interference]] = field(default_factory=dict)
    busy_cores: float = 0
    failed_at: int | None = None

    @property
    def name(self) -> str:
        return self.stage.name

    @property
    def levels(self) -> list[Level]:
        return [
            Level(concurrency=concurrency, first=_rounded(each.first), rest=_rounded(each.rest))
            for concurrency, each in self.slowdowns.items()
        ]

    async def climb(self, *, is_warm: bool) -> None:
        """Doubles the concurrency until the stage is saturated, fails, or has no more slots.

        An engine that streams may meet new shapes when it gets all of its input at once. So only
        one that gave a single chunk is warm from having been recorded.
        """
        runs = self.stage.recording.warm_up.runs.get(self.name, ())
        if not is_warm or any(len(run.outputs) > 2 for run in runs):
            await self.stage.warm_up("profile-warm-up")
        with self._counting_cores():
            await self._time_alone()
        log(self.name, f"alone, a request takes {self._seconds_at(1):.3g} s")
        slots, concurrency = self.stage.engine.config.max_concurrency, 1
        while concurrency < slots and not self._saturated():
            concurrency = min(2 * concurrency, slots)
            try:
                with self._counting_cores():
                    trial = await run_trial([self.clients(concurrency)], self.seconds)
            except Exception as error:
                log(self.name, f"it failed at concurrency {concurrency}: {first_cause(error)}")
                self.failed_at = concurrency
                return
            self.on_trial(trial)
            self.slowdowns[concurrency] = slowdown = slowdown_in(trial, self.name, self.alone)
            rate = concurrency / self._seconds_at(concurrency)
            slower = f"{slowdown.total:.2f} times as long, {rate:.3g} requests/s"
            log(self.name, f"at concurrency {concurrency}, {slower}")

    async def _time_alone(self) -> None:
        """Replays every request in turn, again and again, and keeps the median replay of each."""
        replays: dict[int, list[Replay]] = {exchange: [] for exchange in self.stage.visits}
        deadline = time.monotonic() + self.seconds
        for _ in range(MAX_LAPS):
            tenant = await self.stage.new_tenant()
            for exchange, laps in replays.items():
                laps.append(Replay(exchange, time.monotonic()))
                await self.stage.play(laps[-1], tenant)
            if time.monotonic() > deadline:
                break
        for exchange, laps in replays.items():
            laps.sort(key=lambda each: each.times[-1])
            self.alone[exchange] = laps[(len(laps) - 1) // 2]

    def clients(self, concurrency: int) -> ClosedLoop:
        return ClosedLoop(self.stage, concurrency, self._seconds_at(concurrency))

    def _seconds_at(self, concurrency: int) -> float:
        """A request's mean time at the highest measured concurrency up to this one."""
        nearest = max(each for each in self.slowdowns if each <= concurrency)
        return self.slowdowns[nearest].total * fmean(r.times[-1] for r in self.alone.values())

    @property
    def _rates(self) -> dict[int, float]:
        return {count: count / slowdown.total for count, slowdown in self.slowdowns.items()}

    @property
    def busy_concurrency(self) -> int:
        """The first level above 1 that has 80% of the stage's highest throughput."""
        rates = self._rates
        enough = (n for n, rate in rates.items() if n > 1 and rate >= 0.8 * max(rates.values()))
        return next(enough, min(2, max(rates)))

    def _saturated(self) -> bool:
        rates = list(self._rates.values())
        return len(rates) > 2 and max(rates[-2:]) < SATURATED_GAIN * rates[-3]

    @contextmanager
    def _counting_cores(self) -> Iterator[None]:
        began, used = time.monotonic(), time.process_time()
        yield
        cores = (time.process_time() - used) / (time.monotonic() - began)
        self.busy_cores = max(self.busy_cores, round(cores, 2))


async def measure_interference(one: Ladder, other: Ladder) -> None:
    """Records how much two stages slow each other, while each has one request and while it is busy.

    All four combinations are needed: stages that queue for a device add to each other's times, and
    stages that get slices of it multiply them.
    """
    for counts in itertools.product(*(sorted({1, each.busy_concurrency}) for each in (one, other))):
        try:
            trial = await run_trial([one.clients(counts[0]), other.clients(counts[1])], one.seconds)
        except Exception as error:
            log(one.name, f"it cannot share a device with {other.name}: {first_cause(error)}")
            one.beside.pop(other.name, None)
            other.beside.pop(one.name, None)
            return
        one.on_trial(trial)
        for ladder, neighbour in ((one, other.name), (other, one.name)):
            own, its = trial.concurrency[ladder.name], trial.concurrency[neighbour]
            total = slowdown_in(trial, ladder.name, ladder.alone).total
            slowdown = _rounded(total / ladder.slowdowns[own].total)
            point = Interference(concurrency=own, other_concurrency=its, slowdown=slowdown)
            ladder.beside.setdefault(neighbour, []).append(point)
            where = f"at concurrency {own} beside {its} in {neighbour}"
            log(ladder.name, f"{where}, {slowdown:.2f} times as long")
