"""Sends the real load: a light run for the percentiles, and then a sweep for the capacity.

It uses the client, the search and the verdicts of `omnistage bench --sweep`. Unlike that command,
it can mix two loads, and it keeps every request.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

from benchmarks.plan_accuracy.comparison import OneReplica
from benchmarks.plan_accuracy.kept import LIGHT, SATURATED, SWEEP, Kept, Run
from benchmarks.plan_accuracy.models import PROFILED_PROMPTS, SWEPT_PROMPTS, Setup
from omnistage_cli.bench.arrivals import Arrivals
from omnistage_cli.bench.load_search import LoadSearch
from omnistage_cli.bench.measure import Workload
from omnistage_cli.bench.runner import BenchConfig, run_benchmark
from omnistage_cli.bench.samples import Sample
from omnistage_cli.bench.sweep import PRECISION
from omnistage_cli.profiling.format import Load

DRAIN_SECONDS = 4
LIGHT_SHARE = 0.6
"""The percentiles are compared at this share of the sweep's first rate."""


@dataclass
class Sweeper:
    setup: Setup
    kept: Kept
    url: str
    say: Callable[[str], None]

    async def sweep(self, steps: int, deadline: float) -> None:
        """Skips the runs that are already kept."""
        replica, kept = OneReplica(self.setup, self.kept), self.kept
        await self._send(self._loads[0], Arrivals(1, None, 1, None, 0))  # warms the master up
        search = LoadSearch(await self._first_rate(replica), False, PRECISION, stride=1.1)
        if not kept.runs(LIGHT):
            await self._run(LIGHT, LIGHT_SHARE * search.start, seed=2)
        for run in (runs := kept.runs(SWEEP)):
            search.report(run.load, met=replica.is_met(run))
        for _ in range(len(runs), steps):
            ends = time.monotonic() + self.setup.step_seconds + DRAIN_SECONDS
            if ends > deadline or (rate := search.next()) is None:
                return
            search.report(rate, met=(met := replica.is_met(await self._run(SWEEP, rate, seed=1))))
            self.say("it met the objective" if met else "it missed the objective")

    @property
    def _loads(self) -> list[Load]:
        return [self.setup.loads[name][0] for name in self.setup.swept]

    async def _first_rate(self, replica: OneReplica) -> float:
        if runs := self.kept.runs(SWEEP):
            return runs[0].load
        if not (clients := self.setup.clients) or len(self._loads) > 1:
            if not (capacity := replica.capacity()):
                raise SystemExit("the prediction is that no load meets the objective: relax --slo")
            return capacity
        (load,), closed = self._loads, Arrivals(clients, None, None, self.setup.step_seconds / 2, 0)
        samples = await self._send(load, closed, PROFILED_PROMPTS)
        self.kept.add_run(Run(SATURATED, clients, {load.type: samples}))
        return 0.9 * clients / fmean(each.latency for each in samples[:-clients] or samples)

    async def _run(self, purpose: str, rate: float, seed: int) -> Run:
        loads, seconds = self._loads, self.setup.step_seconds
        sending = (
            self._send(load, Arrivals(None, rate / len(loads), None, seconds, seed + 10 * number))
            for number, load in enumerate(loads)
        )
        samples = zip(loads, await asyncio.gather(*sending), strict=True)
        self.kept.add_run(run := Run(purpose, rate, {load.type: each for load, each in samples}))
        self.say(f"kept a {purpose} run at {rate:.3g} requests/s")
        return run

    async def _send(
        self, load: Load, arrivals: Arrivals, prompts: list[str] = SWEPT_PROMPTS
    ) -> list[Sample]:
        def workload(info):
            return Workload(load.type, info, load.fields, None, 24_000, 300)

        config = BenchConfig(self.url, None, None, workload, prompts, arrivals, 0, {})
        return (await run_benchmark(config)).samples
