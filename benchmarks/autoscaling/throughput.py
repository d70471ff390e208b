"""Finds what one replica of a unit can serve, with the planner's simulation.

A stage's profiled throughput is only an upper bound. A streaming stage holds its slot while it
waits for input, and stages that share a device rarely all have full batches at once.
"""

import math
from collections.abc import Sequence
from statistics import fmean

from omnistage_cli.bench.load_search import LoadSearch
from omnistage_cli.bench.samples import Metric
from omnistage_cli.planner.deployment import Demand, Mix, UnitPlan
from omnistage_cli.planner.measurements import Measurements
from omnistage_cli.planner.simulation import simulate

REQUESTS, LIFETIMES = 420, 12
"""A trial has at least this many requests, and lasts this many times a saturated request."""
BACKLOG = 0.01
"""A rate is too high if latency grows by more than this fraction of the time that passes."""
OTHERS_BUSY = 0.5


def seconds_per_request(
    measurements: Measurements, stages: Sequence[str], pool: str, mix: Mix
) -> float:
    """The inverse of the highest even rate at which no queue grows, and audio comes in real time.

    `mix` has every load of `measurements`. The other stages run apart, on their fastest pools.
    """

    def busy(names: Sequence[str], where: str) -> float:
        return max(1e-6, measurements.busy_seconds(names, where, mix))

    def unit(names: Sequence[str], where: str, replicas: int) -> UnitPlan:
        each = (measurements.all_of(name, where) for name in names)
        slots = tuple(min(m.stage.max_concurrency for m in loads) for loads in each)
        return UnitPlan(tuple(names), where, slots, replicas)

    ceiling, deployment = 1 / busy(stages, pool), [unit(stages, pool, 1)]
    for name in (each for each in measurements.stages if each not in stages):
        seconds, where = min((busy([name], p), p) for p in measurements.pools_for([name]))
        deployment.append(unit([name], where, math.ceil(ceiling * seconds / OTHERS_BUSY)))
    lifetime = max(
        each.seconds(slots)
        for plan in deployment
        for name, slots in zip(plan.stages, plan.slots, strict=True)
        for each in measurements.all_of(name, plan.pool)
    )

    def keeps_up(rate: float) -> bool:
        times = [n / rate for n in range(max(REQUESTS, math.ceil(rate * lifetime * LIFETIMES)))]
        demand = Demand(rate, mix, {Metric.RTF: 1})
        prediction = simulate(measurements, tuple(deployment), demand, arrivals=times)
        samples = [sample for each in prediction.samples.values() for sample in each]
        fifth = times[-1] / 5
        earlier, later = (
            fmean(s.latency for s in samples if start * fifth <= s.due < (start + 1) * fifth)
            for start in (1.5, 3)
        )
        return prediction.met and later - earlier <= BACKLOG * 1.5 * fifth

    search = LoadSearch(ceiling, whole=False, precision=0.02, stride=1.1)
    while search.highest < ceiling and (rate := search.next()) is not None:
        search.report(rate, met=keeps_up(rate))
    return 1 / search.highest if search.highest else math.inf
