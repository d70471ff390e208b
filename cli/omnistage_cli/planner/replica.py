"""A simulated replica: stages whose running steps share a device.

Each stage has two virtual clocks, for first steps and for later ones. A clock advances at the speed
of one request, which falls as the stage and its neighbours get busier. So a step ends at a fixed
virtual time, and a change of speed does not touch the running steps.
"""

import heapq
import itertools
import math
from collections import deque
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from omnistage_cli.planner.measurements import MAX_NEIGHBOURS

Run = TypeVar("Run")
Steps = list[tuple[float, int, Run]]
"""A heap of running steps, by their virtual end and then by the order in which they began."""
_order = itertools.count()


@dataclass(frozen=True)
class StageModel:
    slots: int
    slowdowns: list[tuple[float, float]]
    """By the number of working slots: the slowdown of a first step, and of a later one."""
    neighbours: list[tuple[int, list[list[float]]]]
    """Each other stage's position in the unit, and its table in `Measurements.interference`."""


@dataclass(eq=False)
class Lane(Generic[Run]):
    """One stage on one replica."""

    model: StageModel
    placed: int = 0
    """The runs that were placed here and have not ended."""
    occupied: int = 0
    """Those of them that hold a slot."""
    working: int = 0
    """Those of them that are not waiting for input."""
    queue: deque[Run] = field(default_factory=deque)
    clocks: list[float] = field(default_factory=lambda: [0.0, 0.0])
    slowdowns: tuple[float, float] = (1.0, 1.0)
    steps: tuple[Steps[Run], Steps[Run]] = field(default_factory=lambda: ([], []))

    @property
    def has_room(self) -> bool:
        return self.occupied < self.model.slots


class SimulatedReplica(Generic[Run]):
    def __init__(self, stages: list[StageModel]) -> None:
        self.lanes: list[Lane[Run]] = [Lane(stage) for stage in stages]
        self.version = 0
        """Counts the calls of `next_end`, so that the simulation can drop an outdated event."""
        self._now = 0.0
        self._next: Steps[Run] = []

    @property
    def fullness(self) -> float:
        return max(lane.placed / lane.model.slots for lane in self.lanes)

    def advance(self, now: float) -> None:
        if elapsed := now - self._now:
            self._now = now
            for lane in self.lanes:
                if lane.working:
                    lane.clocks[0] += elapsed / lane.slowdowns[0]
                    lane.clocks[1] += elapsed / lane.slowdowns[1]

    def begin(self, lane: Lane[Run], run: Run, seconds: float, *, first: bool) -> None:
        clock = 0 if first else 1
        lane.working += 1
        heapq.heappush(lane.steps[clock], (lane.clocks[clock] + seconds, next(_order), run))

    def next_end(self) -> float:
        """Updates the speeds, and returns the time at which the next step ends."""
        self.version += 1
        soonest, lanes = math.inf, self.lanes
        for lane in lanes:
            if not lane.working:
                continue
            factor = 1.0
            for index, table in lane.model.neighbours:
                if others := lanes[index].working:
                    factor += table[min(lane.working, MAX_NEIGHBOURS)][min(others, MAX_NEIGHBOURS)]
            first, rest = lane.model.slowdowns[lane.working]
            lane.slowdowns = first * factor, rest * factor
            for clock, steps in enumerate(lane.steps):
                if steps:
                    wait = (steps[0][0] - lane.clocks[clock]) * lane.slowdowns[clock]
                    if wait < soonest:
                        soonest, self._next = wait, steps
        return self._now + max(0.0, soonest)

    def pop(self) -> Run:
        """Removes the step that `next_end` found, and returns its run."""
        return heapq.heappop(self._next)[2]
