"""Explains a plan: its predicted percentiles, cost and bottleneck, and why the runners-up lost."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

import msgspec
import numpy as np

from omnistage_cli.bench.samples import METRICS, Metric, RequestType
from omnistage_cli.planner.costs import footprint
from omnistage_cli.planner.deployment import Demand, Deployment, Prediction
from omnistage_cli.planner.search import RUNNERS_UP, Candidate, Planner
from omnistage_cli.planner.simulation import simulate

PERCENTILES = (50, 95, 99)
ENOUGH_REQUESTS = 40
"""A sample of this size has one of the slowest 5% seven times in eight."""


class Record(msgspec.Struct, frozen=True, rename="camel"):
    """The base class of the objects in `-o json`."""


class UnitReport(Record, frozen=True):
    stages: tuple[str, ...]
    pool: str
    replicas: int
    max_concurrency: tuple[int, ...]
    utilization: float
    """The share of the unit's saturated throughput that the load takes."""
    load_seconds: float
    cost: float


class RunnerUp(Record, frozen=True):
    layout: str
    cost: float | None
    reason: str


class Report(Record, frozen=True):
    load: str
    cost: float
    capacity: float
    """The highest rate, or number of callers, at which the plan meets the objective."""
    attainment: float
    bottleneck: str
    limited_by: Literal["speed", "cache"]
    """Whether the bottleneck runs out of time, or of room for conversations in its KV cache."""
    verdict: str
    units: list[UnitReport]
    percentiles: dict[RequestType, dict[Metric, dict[str, float]]]
    runners_up: list[RunnerUp]
    unvisited: list[str]
    warnings: list[str]


def describe(deployment: Deployment, *, counts: bool = True) -> str:
    return ", ".join(
        f"{f'{unit.replicas} × ' * counts}{'+'.join(unit.stages)} on {unit.pool}"
        for unit in deployment
    )


def percentiles(prediction: Prediction) -> dict[RequestType, dict[Metric, dict[str, float]]]:
    found: dict[RequestType, dict[Metric, dict[str, float]]] = {}
    for load, samples in prediction.samples.items():
        rows = [sample.metrics() for sample in samples]
        columns = {
            metric: [row[metric] for row in rows if metric in row] for metric in METRICS[load]
        }
        found[load] = {
            metric: {f"p{q}": round(float(np.percentile(values, q)), 4) for q in PERCENTILES}
            for metric, values in columns.items()
            if values
        }
    return found


def explain(planner: Planner, candidates: Sequence[Candidate], prediction: Prediction) -> Report:
    best, measurements = candidates[0], planner.measurements
    samples = [sample for each in prediction.samples.values() for sample in each]
    rate = planner.demand.amount
    if planner.demand.closed:
        rate = len(samples) / max(sample.due + sample.latency for sample in samples)
    units = [
        UnitReport(
            unit.stages,
            footprint(measurements, unit.stages, unit.pool).priced_as,
            unit.replicas,
            unit.slots,
            round(planner.utilization(unit, rate), 3),
            sum(measurements.all_of(s, unit.pool)[0].stage.load_seconds for s in unit.stages),
            planner.cost((unit,)),
        )
        for unit in best.deployment
    ]
    capacity = planner.capacity(best.deployment)
    cache_limit, fullest = planner.cache_limit(best.deployment)
    fills_cache = capacity >= 0.97 * cache_limit
    whole = next((each for each in candidates if len(each.deployment) == 1), None)
    others = list(candidates[1 : 1 + RUNNERS_UP])
    others += [whole] if whole and whole is not best and whole not in others else []
    return Report(
        load=str(planner.demand),
        cost=best.cost,
        capacity=capacity,
        attainment=prediction.attainment,
        bottleneck=fullest if fills_cache else _busiest_stage(planner, best.deployment),
        limited_by="cache" if fills_cache else "speed",
        verdict=_verdict(best, whole) if len(measurements.stages) > 1 else "",
        units=units,
        percentiles=percentiles(prediction),
        runners_up=[_runner_up(planner, best, each) for each in others],
        unvisited=[name for name in measurements.graph if name not in measurements.stages],
        warnings=list(_small_samples(planner)),
    )


def _small_samples(planner: Planner) -> Iterator[str]:
    """The slowest few prompts decide a percentile. Images and videos cost the same for any."""
    for load, profile in planner.measurements.by_load.items():
        count = min(len(stage.traces) for stage in profile.stages.values())
        if count < ENOUGH_REQUESTS and load not in (RequestType.IMAGE, RequestType.VIDEO):
            yield (
                f"Only {count} {load} requests were profiled, which may lack your slowest. "
                f"Profile {ENOUGH_REQUESTS} or more different ones."
            )


def _busiest_stage(planner: Planner, deployment: Deployment) -> str:
    unit = max(deployment, key=lambda each: planner.utilization(each, 1))
    return max(unit.stages, key=lambda s: planner.utilization(replace(unit, stages=(s,)), 1))


def _verdict(best: Candidate, whole: Candidate | None) -> str:
    if whole is None:
        return (
            "The stages cannot share a pod, or were not profiled together, so the model is split."
        )
    if whole is best:
        return "Not splitting is cheapest: run all stages in one process."
    if whole.problem:
        return "The model must be split: in one process, it cannot meet the objective."
    if not whole.cost:
        return "Splitting needs fewer replicas than running all stages in one process."
    return f"Splitting is {1 - best.cost / whole.cost:.0%} cheaper than all stages in one process."


def _runner_up(planner: Planner, best: Candidate, other: Candidate) -> RunnerUp:
    deployment = other.deployment
    if other.problem:
        return RunnerUp(describe(deployment, counts=False), None, other.problem)
    if other.rank[0] == best.rank[0]:
        return RunnerUp(describe(deployment), other.cost, "it costs the same, and is no simpler")
    reason = f"it costs {other.cost - best.cost:.3g} more"
    unit = max(deployment, key=lambda each: (each.replicas > 1, planner.cost((each,))))
    if unit.replicas == 1:
        reason += ", even with one replica of each unit"
    else:
        fewer = replace(unit, replicas=unit.replicas - 1)
        smaller = tuple(fewer if each is unit else each for each in deployment)
        if planner.cache_limit(smaller)[0] < planner.demand.amount:
            cause = "the conversations do not fit in the KV caches"
        elif (prediction := simulate(planner.measurements, smaller, planner.demand)).met:
            cause = "it has no throughput to spare"
        else:
            cause = planner.shortfall(prediction)
        reason += f". With {fewer.replicas} of {'+'.join(unit.stages)}, {cause}"
    return RunnerUp(describe(deployment), other.cost, reason)


def as_lines(report: Report, demand: Demand, unit: str) -> list[str]:
    capacity, objectives = demand.describe(report.capacity), demand.objectives
    bottleneck = f"{'the KV cache of ' * (report.limited_by == 'cache')}{report.bottleneck}"
    lines = [
        f"For {report.load}, this costs {report.cost:.4g} {unit}. {report.verdict}".strip(),
        f"It should serve up to {capacity}. The bottleneck is {bottleneck}.",
        "",
        *(
            f"{each.replicas} × {'+'.join(each.stages)} on {each.pool}: {each.utilization:.0%} "
            f"busy, costs {each.cost:.4g}, starts in {each.load_seconds:.0f} s"
            for each in report.units
        ),
        *(f"No load visits {name}, so it scales to zero." for name in report.unvisited),
        *report.warnings,
        "",
        f"{f'Predicted, {report.attainment:.1%} good':<26}"
        + "".join(f"{name:>11}" for name in (*(f"p{q}" for q in PERCENTILES), "limit")),
    ]
    for load, metrics in report.percentiles.items():
        for metric, values in metrics.items():
            cells = [*values.values(), *([objectives[metric]] if metric in objectives else [])]
            lines.append(
                f"{f'{load} {metric}':<26}" + "".join(f"{metric.show(c):>11}" for c in cells)
            )
    lines += ["", "Runners-up"] if report.runners_up else []
    return lines + [f"{each.layout}: {each.reason}." for each in report.runners_up]
