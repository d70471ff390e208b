"""`omnistage bench --sweep`: finds the highest load that a server carries within its objectives."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from statistics import median

import msgspec
import numpy as np
import typer

from omnistage_cli.bench.client import connect
from omnistage_cli.bench.conversation import Conversations
from omnistage_cli.bench.load_search import LoadSearch
from omnistage_cli.bench.runner import BenchConfig, run_benchmark
from omnistage_cli.bench.samples import METRICS, Metric, Sample
from omnistage_cli.bench.summary import Objectives, misses, with_smooth_audio

PRECISION = 0.05
BACKLOG = 0.15
"""A step fails if the median latency grows by more than this fraction of the time that passes,
because the server is then falling behind, and a longer step would miss any objective."""


class Step(msgspec.Struct, frozen=True, rename="camel"):
    load: float
    requests: int
    attainment: float
    falling_behind: bool
    met: bool
    p95: dict[Metric, float]


class Sweep(msgspec.Struct, frozen=True, rename="camel"):
    unit: str
    capacity: float
    """0 if no load met the objectives."""
    complete: bool
    """False after Ctrl-C, or if no load was too high. `capacity` is then a lower bound."""
    objectives: dict[Metric, float]
    steps: list[Step]

    def __str__(self) -> str:
        limits = ", ".join(f"{m}={m.show(limit)}" for m, limit in self.objectives.items())
        if not self.capacity:
            return f"No load that was tried met {limits}."
        bound = "" if self.complete else "at least "
        return f"The highest load that met {limits} is {bound}{self.capacity:.4g} {self.unit}."


def judge(
    load: float, samples: Sequence[Sample], objectives: Objectives, wanted: float, *, is_rate: bool
) -> Step:
    """`samples` are in the order in which they were sent."""
    good = sum(sample.error is None and not misses(sample, objectives) for sample in samples)
    rows = [sample.metrics() for sample in samples]
    columns = {metric: [row[metric] for row in rows if metric in row] for metric in Metric}
    behind = is_rate and _is_falling_behind(samples)
    met = good >= wanted * len(samples) - 1e-9 and not behind
    p95 = {metric: float(np.percentile(each, 95)) for metric, each in columns.items() if each}
    return Step(load, len(samples), good / len(samples), behind, met, p95)


def _is_falling_behind(samples: Sequence[Sample]) -> bool:
    if (third := len(samples) // 3) < 10:
        return False
    early, late = samples[:third], samples[-third:]
    passed = median(s.due for s in late) - median(s.due for s in early)
    before, after = (median(s.latency for s in each) for each in (early, late))
    return after - before > max(BACKLOG * passed, before)


async def sweep(config: BenchConfig, attainment: float) -> Sweep:
    """Starts at the rate or the number of callers in `config`, and prints a line for each step."""
    async with connect(config.base_url, config.api_key) as client:
        kind = config.workload(await client.find_model(config.model)).load
    arrivals, objectives = config.arrivals, with_smooth_audio(config.objectives, [kind])
    is_rate = not isinstance(arrivals, Conversations)
    start = arrivals.callers if isinstance(arrivals, Conversations) else arrivals.rate or 1
    search = LoadSearch(start, not is_rate, PRECISION)
    tried: list[Step] = []
    unit = "requests/s" if is_rate else "callers"
    while (load := search.next()) is not None:
        if isinstance(arrivals, Conversations):
            arrivals = replace(arrivals, callers=int(load))
        else:
            arrivals = replace(arrivals, concurrency=None, rate=load)
        try:
            result = await run_benchmark(replace(config, arrivals=arrivals))
        except asyncio.CancelledError:
            break
        if result.interrupted:
            break
        tried.append(step := judge(load, result.samples, objectives, attainment, is_rate=is_rate))
        search.report(load, met=step.met)
        shown = [m for m in METRICS[kind] if m in objectives and m in step.p95]
        notes = [f"{step.attainment:.1%} of {step.requests} good"]
        notes += [f"p95 {metric} {metric.show(step.p95[metric])}" for metric in shown]
        notes += ["falling behind"] * step.falling_behind
        notes += [*dict.fromkeys(s.error for s in result.samples if s.error is not None)][:1]
        verdict = "met" if step.met else "missed"
        typer.echo(f"{load:.4g} {unit}: {verdict}. {', '.join(notes)}", err=True)
    complete = load is None and any(not step.met for step in tried)
    return Sweep(unit, search.highest, complete, objectives, tried)
