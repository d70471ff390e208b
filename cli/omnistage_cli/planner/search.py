"""Searches colocation, pools, slots and replica counts for the cheapest deployment. All is pure.

A layout is a partition of the stages into units, each with a pool. Throughput alone gives each
layout a lowest possible cost, and layouts are simulated in that order until none can win.
"""

import itertools
import math
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from omnistage_cli.bench.load_search import LoadSearch
from omnistage_cli.bench.samples import RequestType
from omnistage_cli.bench.summary import misses
from omnistage_cli.planner.costs import Prices, footprint
from omnistage_cli.planner.deployment import Demand, Deployment, Prediction, UnitPlan
from omnistage_cli.planner.measurements import Measurements
from omnistage_cli.planner.simulation import simulate

RUNNERS_UP = 3
MAX_UTILIZATION = 0.98
"""A queue grows without bound at full load, too slowly for a finite simulation to show it."""
MAX_REPLICAS = 10_000
MAX_CAPACITY = 10_000
"""No higher rate or number of callers is simulated, because that would take minutes."""
GROWTH = 0.1
"""The fraction by which a unit's count is first raised."""
COUNT_PRECISION = 0.02
"""Above 100 replicas, a count is found only to within this fraction."""
MAX_FREE_STAGES = 5
"""In a model with more stages, only stages that follow each other are colocated."""
_IDLE_RATE, _IDLE_REQUESTS, _FEW_REQUESTS = 1e-7, 200, 30

Layout = tuple[tuple[tuple[str, ...], str], ...]
Allowed = Callable[[tuple[str, ...], str], bool]


@dataclass(frozen=True)
class Candidate:
    deployment: Deployment
    cost: float = math.inf
    problem: str = ""
    """Why no number of replicas meets the objective. Such a candidate has no cost."""

    @property
    def rank(self) -> tuple[float, int, int]:
        """At equal cost, fewer pods and fewer hops win."""
        pods = sum(unit.replicas for unit in self.deployment)
        return round(self.cost, 9), pods, len(self.deployment)


def _partitions(stages: Sequence[str], *, free: bool) -> Iterator[list[tuple[str, ...]]]:
    if not stages:
        yield []
        return
    *others, last = stages
    for groups in _partitions(others, free=free):
        for index in range(0 if free else max(0, len(groups) - 1), len(groups)):
            yield [*groups[:index], (*groups[index], last), *groups[index + 1 :]]
        yield [*groups, (last,)]


def layouts(measurements: Measurements, allowed: Allowed) -> list[Layout]:
    stages, pools = measurements.stages, {}
    found: list[Layout] = []
    for groups in _partitions(stages, free=len(stages) <= MAX_FREE_STAGES):
        for group in groups:
            if group not in pools:
                pools[group] = [p for p in measurements.pools_for(group) if allowed(group, p)]
        found += itertools.product(*([(group, pool) for pool in pools[group]] for group in groups))
    return found


@dataclass(frozen=True)
class Planner:
    measurements: Measurements
    demand: Demand
    prices: Prices

    def search(self, options: Sequence[Layout], runners_up: int = RUNNERS_UP) -> list[Candidate]:
        """Returns the layouts that were tried, cheapest first. They include the runners-up, and
        the best deployment with all stages in one unit."""
        tried: list[Candidate] = []
        for start in sorted(map(self.smallest, options), key=self.cost):
            costs = sorted(each.cost for each in tried if not each.problem)
            whole = min((c.cost for c in tried if len(c.deployment) == 1), default=math.inf)
            bound = self.cost(start)
            if len(costs) <= runners_up or bound < costs[0] or (len(start) == 1 and bound < whole):
                tried.append(self._size(start))
        return sorted(tried, key=lambda candidate: candidate.rank)

    def cost(self, deployment: Deployment) -> float:
        return sum(unit.replicas * self._price(unit) for unit in deployment)

    def _price(self, unit: UnitPlan) -> float:
        return footprint(self.measurements, unit.stages, unit.pool).cost(self.prices)

    def smallest(self, layout: Layout) -> Deployment:
        """The fewest replicas that have the throughput, each with all of its slots."""
        units = []
        for stages, pool in layout:
            each = [self.measurements.all_of(name, pool) for name in stages]
            slots = tuple(min(m.stage.max_concurrency for m in loads) for loads in each)
            units.append(UnitPlan(stages, pool, slots, 1))
        rate, callers = self._least_traffic(tuple(units))
        needed = (
            max(
                1,
                self.utilization(unit, rate / MAX_UTILIZATION),
                callers / self.cache_room(unit)[0],
            )
            for unit in units
        )
        return tuple(replace(u, replicas=math.ceil(n)) for u, n in zip(units, needed, strict=True))

    def _least_traffic(self, deployment: Deployment) -> tuple[float, float]:
        """The requests a second and the callers that the demand means, at the least.

        Callers ask less often as answers slow down. So for their rate, a turn is allowed its length
        on an idle deployment, plus the time limits.
        """
        demand = self.demand
        samples = self._idle(deployment, _FEW_REQUESTS).samples.values()
        turn = fmean(s.playback_end if s.audio else s.latency for each in samples for s in each)
        if not demand.closed:
            return demand.amount, demand.amount * turn
        limits = [limit for metric, limit in demand.objectives.items() if metric.is_time]
        return demand.amount / (turn + demand.pause + sum(limits) + 1e-9), demand.amount

    def cache_room(self, unit: UnitPlan) -> tuple[float, str]:
        """How many callers the unit's replicas can keep the conversations of, and in which stage.

        Beyond that, conversations evict each other, and the profile's times no longer hold.
        """
        load, measurements = RequestType.CONVERSATION, self.measurements
        rooms = [
            (measurements.get(load, unit.pool, name).conversations / self.demand.mix[load], name)
            for name in unit.stages
            if load in measurements.loads_at(name)
        ]
        room, stage = min(rooms, default=(math.inf, ""))
        return room * unit.replicas, stage

    def cache_limit(self, deployment: Deployment) -> tuple[float, str]:
        """The highest load whose conversations all fit in the caches, and the fullest stage."""
        room, stage = min(map(self.cache_room, deployment))
        if room < math.inf and not self.demand.closed:
            room *= self.demand.amount / self._least_traffic(deployment)[1]
        return room, stage

    def utilization(self, unit: UnitPlan, rate: float) -> float:
        busy = self.measurements.busy_seconds(unit.stages, unit.pool, self.demand.mix)
        return rate * busy / unit.replicas

    def _idle(self, deployment: Deployment, requests: int = _IDLE_REQUESTS) -> Prediction:
        idle = replace(self.demand, amount=_IDLE_RATE, closed=False)
        single = tuple(replace(unit, replicas=1) for unit in deployment)
        return simulate(self.measurements, single, idle, requests=requests)

    def _size(self, deployment: Deployment) -> Candidate:
        """Adds replicas where requests lose most time, and then removes any that are spare."""
        if any(unit.replicas > MAX_REPLICAS for unit in deployment):
            return Candidate(deployment, problem=f"it needs over {MAX_REPLICAS:,} replicas")
        if not (idle := self._idle(deployment)).met:
            return Candidate(deployment, problem=f"even when idle, {self.shortfall(idle)}")
        least = [unit.replicas for unit in deployment]
        too_few, growth = [count - 1 for count in least], [GROWTH] * len(least)
        while not (attempt := self._with_best_slots(deployment))[1].met:
            delays = [sum(attempt[1].delays[name] for name in unit.stages) for unit in deployment]
            index = delays.index(max(delays))
            count = deployment[index].replicas
            if count >= min(MAX_REPLICAS, attempt[1].requests):
                return Candidate(deployment, problem=self.shortfall(attempt[1]))
            if len(deployment) == 1:  # With several units, the fault may have been another's.
                too_few[index] = count
            count = min(MAX_REPLICAS, count + math.ceil(count * growth[index]))
            deployment, growth[index] = _resized(deployment, index, count), 1.5 * growth[index]
        deployment = self._trim(attempt[0], too_few)
        while cheaper := self._trade(deployment, least):
            deployment = self._trim(cheaper, [count - 1 for count in least])
        return Candidate(deployment, self.cost(deployment))

    def _trade(self, deployment: Deployment, least: Sequence[int]) -> Deployment | None:
        """Looks for a cheaper deployment, with more replicas of one unit and fewer of another."""
        for grown, shrunk in itertools.permutations(range(len(deployment)), 2):
            one, other = deployment[grown], deployment[shrunk]
            if not self._price(other):
                continue
            added = math.ceil(one.replicas * GROWTH)
            left = other.replicas - 1 - math.floor(added * self._price(one) / self._price(other))
            if left >= least[shrunk] and one.replicas + added <= MAX_REPLICAS:
                trial = _resized(_resized(deployment, grown, one.replicas + added), shrunk, left)
                if (attempt := self._with_best_slots(trial))[1].met:
                    return attempt[0]
        return None

    def _trim(self, deployment: Deployment, too_few: list[int]) -> Deployment:
        """Bisects the replica counts, down from ones that meet the objective.

        The units take turns, dearest first, so that no one of them uses up all of the slack.
        """
        turns = deque(sorted(range(len(deployment)), key=lambda i: -self._price(deployment[i])))
        while turns:
            count = deployment[index := turns.popleft()].replicas
            if count - too_few[index] > max(1, count * COUNT_PRECISION):
                turns.append(index)
                trial = (too_few[index] + count + 1) // 2
                smaller, prediction = self._with_best_slots(_resized(deployment, index, trial))
                if prediction.met:
                    deployment = smaller
                else:
                    too_few[index] = trial
        return deployment

    def _with_best_slots(self, deployment: Deployment) -> tuple[Deployment, Prediction]:
        """Tries every slot, and then fewer, which make requests queue instead of slowing others."""
        attempts = []
        for variant in dict.fromkeys(self._with_slots(deployment, m) for m in (None, 2, 1)):
            prediction = simulate(self.measurements, variant, self.demand, stop_early=True)
            if prediction.met:
                return variant, prediction
            attempts.append((variant, prediction))
        return max(attempts, key=lambda each: sum(map(len, each[1].samples.values())))

    def _with_slots(self, deployment: Deployment, multiple: int | None) -> Deployment:
        """Gives each stage a multiple of the concurrency that saturates it, or all its slots."""

        def slots(name: str, pool: str) -> int:
            loads = self.measurements.all_of(name, pool)
            most = min(each.stage.max_concurrency for each in loads)
            return min(most, multiple * max(each.knee for each in loads)) if multiple else most

        return tuple(
            replace(unit, slots=tuple(slots(name, unit.pool) for name in unit.stages))
            for unit in deployment
        )

    def shortfall(self, prediction: Prediction) -> str:
        """Names the objective that most requests missed, with the figure that was reached."""
        counts = Counter(
            (load, metric)
            for load, samples in prediction.samples.items()
            for sample in samples
            if sample.error is None
            for metric in misses(sample, self.demand.objectives_of(load))
        )
        if not counts:
            return "requests are refused, because a queue is full"
        (load, metric), _ = counts.most_common(1)[0]
        values = [sample.metrics().get(metric) for sample in prediction.samples[load]]
        if not (known := [value for value in values if value is not None]):
            return f"{load} requests give no {metric}"
        percent = 100 * self.demand.attainment
        reached = metric.show(float(np.percentile(known, percent, method="higher")))
        limit = metric.show(self.demand.objectives[metric])
        return f"p{percent:g} of {metric} is {reached} for {load}, and the limit is {limit}"

    def capacity(self, deployment: Deployment) -> float:
        """The highest load at which the deployment meets the objective, to within 2%."""
        demand, ceiling = self.demand, self.cache_limit(deployment)[0]
        if not demand.closed:
            busiest = max(1e-6, *(self.utilization(unit, 1) for unit in deployment))
            ceiling = min(ceiling, MAX_UTILIZATION / busiest)
        ceiling = min(ceiling, MAX_CAPACITY)
        search = LoadSearch(min(demand.amount, ceiling), demand.closed, precision=0.02, stride=1.1)
        while (amount := search.next()) is not None:
            trial = replace(demand, amount=amount)
            search.report(
                amount,
                met=amount <= ceiling
                and simulate(self.measurements, deployment, trial, stop_early=True).met,
            )
        return search.highest


def _resized(deployment: Deployment, index: int, replicas: int) -> Deployment:
    resized = replace(deployment[index], replicas=replicas)
    return (*deployment[:index], resized, *deployment[index + 1 :])
