"""Compares the planner's predictions with the kept runs. It needs no device."""

from dataclasses import replace

from benchmarks.plan_accuracy.kept import LIGHT, SWEEP, Kept, Run
from benchmarks.plan_accuracy.models import Setup
from omnistage_api.validation import parse_model
from omnistage_cli.bench.inputs import parse_objective
from omnistage_cli.bench.samples import Metric
from omnistage_cli.bench.summary import Objectives, with_smooth_audio
from omnistage_cli.bench.sweep import Step, judge
from omnistage_cli.planner.deployment import Demand
from omnistage_cli.planner.measurements import Measurements
from omnistage_cli.planner.search import Planner
from omnistage_cli.planner.simulation import simulate
from omnistage_cli.profiling.format import read_profile

CAPACITY_TARGET, PERCENTILE_TARGET = 0.1, 0.2
ATTAINMENT = 0.95


def objectives_of(setup: Setup) -> Objectives:
    return with_smooth_audio(dict(map(parse_objective, setup.slo)), [setup.swept[1].type])


class OneReplica:
    """The predictions for one replica that runs all stages."""

    def __init__(self, setup: Setup, kept: Kept) -> None:
        name, load = setup.swept
        self.profile, self._load = read_profile(kept.profile(name)), load.type
        measurements = Measurements(parse_model(setup.manifest), {name: self.profile}, [load.type])
        self._planner = Planner(measurements, Demand(1, {load.type: 1}, objectives_of(setup)), {})
        (unit,) = self._planner.smallest(((tuple(measurements.stages), self.profile.pool),))
        self._deployment = (replace(unit, replicas=1),)

    def capacity(self) -> float:
        return self._planner.capacity(self._deployment)

    def predict(self, run: Run) -> Step:
        """A short run's percentiles depend on its bursts, so this has the run's own arrivals."""
        planner, times = self._planner, [sample.due for sample in run.samples]
        demand = replace(planner.demand, amount=run.load)
        prediction = simulate(planner.measurements, self._deployment, demand, arrivals=times)
        samples = sorted(prediction.samples[self._load], key=lambda sample: sample.due)
        return judge(run.load, samples, demand.objectives, ATTAINMENT, is_rate=True)


def _row(figure: str, predicted: float, measured: float, target: float) -> bool:
    error = predicted / measured - 1 if measured else float("inf")
    verdict = "met" if abs(error) <= target else "MISSED"
    print(f"| {figure} | {predicted:.3g} | {measured:.3g} | {error:+.0%} | {verdict} |", flush=True)
    return verdict == "met"


def compare(setup: Setup, kept: Kept) -> bool:
    """Prints two tables, and returns whether every target was met."""
    replica, objectives = OneReplica(setup, kept), objectives_of(setup)
    runs = sorted((r for r in kept.runs() if r.purpose in (LIGHT, SWEEP)), key=lambda r: r.load)
    steps = [
        (
            run,
            replica.predict(run),
            judge(run.load, run.samples, objectives, ATTAINMENT, is_rate=True),
        )
        for run in runs
    ]
    metrics = (Metric.FIRST_AUDIO, Metric.LATENCY)
    print(
        f"\n{replica.profile.hardware}. Each cell has the prediction, and then the measurement.\n"
    )
    print("| Requests/s | Requests | Good | p95 of first audio, s | p95 of latency, s |")
    print(f"{'|---' * 5}|")
    for run, *pair in steps:
        cells = [", ".join(f"{step.attainment:.0%}" for step in pair)]
        cells += [", ".join(f"{step.p95.get(m, 0):.3g}" for step in pair) for m in metrics]
        print(f"| {run.load:.3g} | {len(run.samples)} | {' | '.join(cells)} |")

    lowest_missed = min((run.load for run, _, step in steps if not step.met), default=float("inf"))
    highest = max((run.load for run in runs if run.load < lowest_missed), default=0)
    print(f"\n| Figure | Predicted | Measured | Error | Target |\n{'|---' * 5}|")
    name = f"Capacity, requests/s (the sweep missed at {lowest_missed:.3g})"
    met = [_row(name, replica.capacity(), highest, CAPACITY_TARGET)]
    for run, predicted, measured in steps:
        for metric in metrics if run.purpose == LIGHT else ():
            figure = f"p95 of {metric} at {run.load:.3g} requests/s, s"
            values = predicted.p95[metric], measured.p95.get(metric, 0)
            met.append(_row(figure, *values, PERCENTILE_TARGET))
    return all(met)
