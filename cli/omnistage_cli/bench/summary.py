"""From the samples of a run to its percentiles, its goodput and its bottleneck."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import inf
from statistics import fmean

import msgspec
import numpy as np

from omnistage_cli.bench.samples import METRICS, BenchError, Load, Metric, Sample, Span

Objectives = Mapping[Metric, float]
Parents = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class Spread:
    mean: float
    p50: float
    p90: float
    p99: float
    max: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        return cls(fmean(values), *map(float, np.percentile(values, [50, 90, 99, 100])))


@dataclass(frozen=True)
class StageTime:
    """Means over the requests that visited the stage, in seconds."""

    start: float
    end: float
    queued: float
    own: float
    """Queued or working, as against waiting for another stage."""


class Summary(msgspec.Struct, frozen=True, rename="camel"):
    seconds: float
    requests: int
    succeeded: int
    good: int
    """Requests that succeeded and met every objective."""
    throughput: float
    goodput: float
    tokens_per_second: float
    audio_seconds_per_second: float
    metrics: dict[Metric, Spread]
    objectives: dict[Metric, float]
    missed: dict[Metric, int]
    errors: dict[str, int]
    stages: dict[str, StageTime]
    bottleneck: str | None


def check_objectives(objectives: Objectives, load: Load) -> None:
    """An objective that is never measured would be met by every request."""
    for metric in objectives.keys() - METRICS[load]:
        raise BenchError(f"--load {load} has no {metric}. It has {', '.join(METRICS[load])}.")


def misses(sample: Sample, objectives: Objectives) -> list[Metric]:
    """What never came was not on time, though a lone token has no pace to miss."""
    figures = {Metric.PER_TOKEN: 0.0} | sample.metrics()
    return [metric for metric, limit in objectives.items() if figures.get(metric, inf) > limit]


def summarize(samples: Sequence[Sample], objectives: Objectives, parents: Parents) -> Summary:
    seconds = max(s.due + s.latency for s in samples) - min(s.due for s in samples)
    served = [sample for sample in samples if sample.error is None]
    figures = [sample.metrics() for sample in served]
    columns = {metric: [each[metric] for each in figures if metric in each] for metric in Metric}
    missed = [misses(sample, objectives) for sample in served]
    good = missed.count([])
    stages = stage_times([sample.timeline for sample in served], parents)
    return Summary(
        seconds=seconds,
        requests=len(samples),
        succeeded=len(served),
        good=good,
        throughput=len(served) / seconds,
        goodput=good / seconds,
        tokens_per_second=sum(sample.tokens for sample in served) / seconds,
        audio_seconds_per_second=sum(sample.audio_seconds for sample in served) / seconds,
        metrics={metric: Spread.of(values) for metric, values in columns.items() if values},
        objectives=dict(objectives),
        missed={metric: sum(metric in each for each in missed) for metric in objectives},
        errors=dict(Counter(s.error for s in samples if s.error is not None).most_common()),
        stages=stages,
        bottleneck=max(stages, key=lambda name: stages[name].own, default=None),
    )


def stage_times(timelines: Sequence[Sequence[Span]], parents: Parents) -> dict[str, StageTime]:
    visits = defaultdict(list)
    for timeline in timelines:
        ends = {span.stage: span.end for span in timeline}
        for span in timeline:
            # A stage that keeps pace with its parent holds a slot for just as long, so the length
            # of a span says nothing. What comes after its input has ended is surely its own doing.
            fed = max((ends.get(name, 0) for name in parents.get(span.stage, ())), default=0)
            own = max(span.queued + span.worked, span.end - fed)
            visits[span.stage].append((span.start, span.end, span.queued, own))
    return {name: StageTime(*map(fmean, zip(*rows, strict=True))) for name, rows in visits.items()}
