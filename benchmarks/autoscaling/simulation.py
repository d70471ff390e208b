"""Simulates replicas and their queues in steps of one second, with work as a fluid."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from benchmarks.autoscaling.scalers import BuiltIn, Hpa
from benchmarks.autoscaling.traffic import HOUR, Traffic
from omnistage_api.resources import Autoscaling
from omnistage_api.resources.model import Master
from omnistage_operator.planning.autoscaler import UnitLoad

OBJECTIVE_SECONDS = 2
"""The latency objective: the longest that a request may queue, summed over its units."""
HEADROOM = 2
"""`maxReplicas` is this multiple of the replicas that the peak keeps busy, plus one."""
MAX_QUEUE = Master().replicas * Master().max_queue


@dataclass(frozen=True)
class Unit:
    """What scales as one: stages in one process, or a copy of the whole model."""

    name: str
    seconds: tuple[float, ...]
    """What a request costs a saturated replica, as the second load's share rises from 0 to 1."""
    slots: int
    price: float
    start_seconds: float

    def seconds_under(self, traffic: Traffic) -> np.ndarray:
        return np.interp(traffic.share, np.linspace(0, 1, len(self.seconds)), self.seconds)


Layout = Sequence[Unit]


@dataclass
class Outcome:
    prices: list[float] = field(default_factory=list)
    """In each second, the hourly price of all replicas, including those that are loading."""
    requests: float = 0
    in_time: float = 0

    @property
    def cost(self) -> float:
        return sum(self.prices) / HOUR

    @property
    def attainment(self) -> float:
        return self.in_time / self.requests if self.requests else 1


class _Replicas:
    def __init__(self, unit: Unit, traffic: Traffic, scaler: BuiltIn | Hpa, target: int) -> None:
        self.unit, self._scaler = unit, scaler
        self._seconds = np.maximum(unit.seconds_under(traffic), 1e-9).tolist()
        self._ready = max(1, math.ceil(traffic.rate[0] * self._seconds[0] * 100 / target))
        self._loading: deque[float] = deque()
        self._backlog = self._busy = self._visits = 0.0

    @property
    def count(self) -> int:
        return self._ready + len(self._loading)

    def serve(self, now: int, arriving: float) -> tuple[float, float]:
        """Returns how many requests the queue had room for, and how long they wait."""
        seconds, ready = self._seconds[now], self._ready
        wait = self._backlog / ready
        taken = min(arriving, max(0, MAX_QUEUE + (ready - self._backlog) / seconds))
        self._visits += taken
        self._backlog += taken * seconds
        served = min(self._backlog, ready)
        self._backlog -= served
        self._busy += (served - self._busy) / 2  # The masters report a mean over about 2 s.
        return taken, wait

    def scale(self, now: int) -> None:
        while self._loading and self._loading[0] <= now:
            self._loading.popleft()
            self._ready += 1
        if now % self._scaler.period:
            return
        load = UnitLoad(
            stage="",
            slots=self.unit.slots,
            demand=self._busy * self.unit.slots + self._backlog / self._seconds[now],
            occupied=self._busy,
            ready=self._ready,
            visits=frozenset({("", "", int(self._visits))}),
        )
        count = self._scaler.count(self.count, load, now)
        self._loading += [now + self.unit.start_seconds] * (count - self.count)
        while self._loading and self.count > count:
            self._loading.pop()
        self._ready = min(self._ready, count)


def simulate(traffic: Traffic, layout: Layout, scaler: type[BuiltIn | Hpa], target: int) -> Outcome:
    """Replays the traffic, starting with the replicas that its first second needs."""
    units = []
    for unit in layout:
        most = math.ceil(HEADROOM * (traffic.rate * unit.seconds_under(traffic)).max()) + 1
        policy = Autoscaling(maxReplicas=most, targetUtilization=target)
        units.append(_Replicas(unit, traffic, scaler(policy), target))
    outcome = Outcome()
    for now, arrivals in enumerate(traffic.arrivals(seed=0)):
        passing, waited = float(arrivals), 0.0
        for unit in units:
            passing, wait = unit.serve(now, passing)
            waited += wait
            unit.scale(now)
        outcome.requests += arrivals
        outcome.in_time += passing if waited <= OBJECTIVE_SECONDS else 0
        outcome.prices.append(sum(unit.count * unit.unit.price for unit in units))
    return outcome
