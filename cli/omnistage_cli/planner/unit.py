"""A simulated unit: its replicas, and the choice among them that a master would make."""

import math
import random
from collections import deque
from typing import Generic

from omnistage_cli.planner.deployment import Mix, UnitPlan
from omnistage_cli.planner.measurements import Measurements
from omnistage_cli.planner.replica import Run, SimulatedReplica, StageModel
from omnistage_runtime.master.scheduling.placement import LOAD_BOUND, LOAD_SLACK

_DRAWS = 8
"""After this many random replicas were all too busy, the rest are searched one by one."""


class SimulatedUnit(Generic[Run]):
    def __init__(self, plan: UnitPlan, measurements: Measurements, mix: Mix, seed: int) -> None:
        self.plan = plan
        models = [_stage_model(plan, name, measurements, mix) for name in plan.stages]
        self.replicas = [SimulatedReplica[Run](models) for _ in range(plan.replicas)]
        self.queues: list[deque[Run]] = [deque() for _ in plan.stages]
        """By stage, the runs that found every replica full. Each takes the first slot to free."""
        self._placed = [0] * len(plan.stages)
        self._rng = random.Random(f"{seed} {plan.stages}")

    def count(self, replica: SimulatedReplica[Run], index: int, change: int) -> None:
        """Notes that a run of the stage at `index` was placed on the replica, or has ended."""
        replica.lanes[index].placed += change
        self._placed[index] += change

    def choose(self, index: int, *, by_affinity: bool) -> SimulatedReplica[Run] | None:
        """Returns a replica with a free slot in the stage at `index`, if there is one."""
        if self.queues[index]:
            return None
        if by_affinity and len(self.replicas) > 1 and (replica := self._by_affinity()):
            return replica
        free = (each for each in self.replicas if each.lanes[index].has_room)
        return min(free, key=lambda each: each.fullness, default=None)

    def _by_affinity(self) -> SimulatedReplica[Run] | None:
        """Hashing a chat's key gives a random replica among those within the load bound."""
        count, stages = len(self.replicas), zip(self._placed, self.plan.slots, strict=True)
        bounds = [
            min(slots, math.ceil(LOAD_BOUND * (placed + 1) / count + LOAD_SLACK * slots))
            for placed, slots in stages
        ]

        def is_within(replica: SimulatedReplica[Run]) -> bool:
            return all(lane.placed < n for lane, n in zip(replica.lanes, bounds, strict=True))

        for _ in range(_DRAWS):
            if is_within(replica := self._rng.choice(self.replicas)):
                return replica
        within = list(filter(is_within, self.replicas))
        return self._rng.choice(within) if within else None


def _stage_model(plan: UnitPlan, name: str, measurements: Measurements, mix: Mix) -> StageModel:
    """A stage's slowdown under a mix is the mean of each load's, weighted by its work."""
    slots, each = plan.slots[plan.stages.index(name)], measurements.all_of(name, plan.pool)
    weights = [mix[m.profile.load.type] * m.seconds(1) + 1e-9 for m in each]

    def mean(count: int, part: int) -> float:
        values = (m.slowdowns[count][part] * w for m, w in zip(each, weights, strict=True))
        return sum(values) / sum(weights)

    neighbours = [
        (index, measurements.interference(name, other, plan.pool))
        for index, other in enumerate(plan.stages)
        if other != name
    ]
    slowdowns = [(mean(count, 0), mean(count, 1)) for count in range(slots + 1)]
    return StageModel(slots, slowdowns, neighbours)
