"""Compares the planner's predictions with the kept runs. It needs no device."""

import math
from dataclasses import replace
from statistics import median

from benchmarks.plan_accuracy.kept import LIGHT, SWEEP, Kept, Run
from benchmarks.plan_accuracy.models import Setup
from omnistage_api.validation import parse_model
from omnistage_cli.bench.inputs import parse_objective
from omnistage_cli.bench.samples import Metric, RequestType
from omnistage_cli.bench.summary import with_smooth_audio
from omnistage_cli.bench.sweep import Step, judge
from omnistage_cli.planner.deployment import Demand
from omnistage_cli.planner.measurements import Measurements
from omnistage_cli.planner.search import Planner
from omnistage_cli.planner.simulation import simulate
from omnistage_cli.profiling.format import read_profile

CAPACITY_TARGET, PERCENTILE_TARGET = 0.1, 0.2
SEEDS = 5
"""A prediction for a short run is the median over this many orders of the recorded requests."""
FIRST_OUTPUT = {RequestType.VOICE: Metric.FIRST_AUDIO, RequestType.TEXT: Metric.FIRST_TOKEN}


class OneReplica:
    """The predictions for one replica that runs all stages."""

    def __init__(self, setup: Setup, kept: Kept) -> None:
        profiles = {name: read_profile(kept.profile(name)) for name in setup.swept}
        loads = [each.load.type for each in profiles.values()]
        objectives = with_smooth_audio(dict(map(parse_objective, setup.slo)), loads)
        self.demand = Demand(1, dict.fromkeys(loads, 1 / len(loads)), objectives)
        self.profile = profiles[setup.swept[0]]
        self.measurements = Measurements(parse_model(setup.manifest), profiles, loads)
        self._planner = Planner(self.measurements, self.demand, {})
        (unit,) = self._planner.smallest(((tuple(self.measurements.stages), self.profile.pool),))
        self.deployment = (replace(unit, replicas=1),)

    def capacity(self) -> float:
        """What `omnistage plan` would print."""
        return self._planner.capacity(self.deployment)

    def judge(self, run: Run) -> dict[RequestType, Step]:
        demand = self.demand
        return {
            load: judge(run.load, each, demand.objectives_of(load), demand.attainment, is_rate=True)
            for load, each in run.samples.items()
        }

    def is_met(self, run: Run) -> bool:
        return all(step.met for step in self.judge(run).values())

    def predict(self, run: Run) -> list[dict[RequestType, Step]]:
        """A short run's percentiles depend on its bursts, so this has the run's own arrivals."""
        times = sorted(sample.due for each in run.samples.values() for sample in each)
        predictions = []
        for seed in range(SEEDS):
            demand = replace(self.demand, amount=run.load, seed=seed)
            samples = simulate(self.measurements, self.deployment, demand, arrivals=times).samples
            in_order = {load: sorted(each, key=lambda s: s.due) for load, each in samples.items()}
            predictions.append(self.judge(Run(run.purpose, run.load, in_order)))
        return predictions


def _row(figure: str, predicted: float, measured: float, target: float) -> bool:
    error = predicted / measured - 1 if measured else math.inf
    verdict = "met" if abs(error) <= target else "MISSED"
    print(f"| {figure} | {predicted:.3g} | {measured:.3g} | {error:+.0%} | {verdict} |", flush=True)
    return verdict == "met"


def compare(setup: Setup, kept: Kept) -> bool:
    """Prints two tables, and returns whether every target was met."""
    replica, runs = OneReplica(setup, kept), kept.runs(LIGHT) + kept.runs(SWEEP)
    print(f"\n{replica.profile.hardware}. Each cell has the prediction, then the measurement.\n")
    print("| Requests/s | Load | Requests | Good | p95 of first output, s | p95 of latency, s |")
    print(f"{'|---' * 6}|")
    percentiles = []
    for run in sorted(runs, key=lambda each: each.load):
        predictions = replica.predict(run)
        for load, step in replica.judge(run).items():
            good = median(each[load].attainment for each in predictions)
            cells = [f"{run.load:.3g}", load, step.requests, f"{good:.0%}, {step.attainment:.0%}"]
            for metric in (FIRST_OUTPUT[load], Metric.LATENCY):
                pair = median(e[load].p95[metric] for e in predictions), step.p95.get(metric, 0)
                cells.append("{:.3g}, {:.3g}".format(*pair))
                if run.purpose == LIGHT:
                    percentiles.append((f"p95 of {load} {metric} at {run.load:.3g}/s, s", *pair))
            print("|", " | ".join(map(str, cells)), "|")

    lowest_missed = min((run.load for run in runs if not replica.is_met(run)), default=math.inf)
    highest = max((run.load for run in runs if run.load < lowest_missed), default=0)
    print(f"\n| Figure | Predicted | Measured | Error | Target |\n{'|---' * 5}|")
    name = f"Capacity, requests/s (the sweep missed at {lowest_missed:.3g})"
    met = [_row(name, replica.capacity(), highest, CAPACITY_TARGET)]
    return all(met + [_row(*each, PERCENTILE_TARGET) for each in percentiles])
