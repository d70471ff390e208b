"""What the planner reasons about: a deployment, the traffic for it, and the predicted outcome."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from omnistage_cli.bench.samples import METRICS, RequestType, Sample
from omnistage_cli.bench.summary import Objectives

Mix = Mapping[RequestType, float]
"""Each load's share of the requests or callers. The shares add up to 1."""


@dataclass(frozen=True)
class UnitPlan:
    stages: tuple[str, ...]
    pool: str
    slots: tuple[int, ...]
    replicas: int


Deployment = tuple[UnitPlan, ...]


@dataclass(frozen=True)
class Demand:
    """The traffic to serve, and how well."""

    amount: float
    """Requests a second, or callers."""
    mix: Mix
    objectives: Objectives
    closed: bool = False
    """Whether `amount` counts callers, who each listen to an answer before they ask again."""
    attainment: float = 0.95
    seed: int = 0
    pause: float = 0
    """The seconds from the end of an answer to the caller's next request."""

    def __str__(self) -> str:
        return self.describe(self.amount)

    def describe(self, amount: float) -> str:
        if self.closed:
            return f"{amount:.0f} caller{'s' * (round(amount) != 1)}"
        return f"{amount:.{max(3, len(str(round(amount))))}g} requests/s"

    def objectives_of(self, load: RequestType) -> Objectives:
        return {
            metric: limit for metric, limit in self.objectives.items() if metric in METRICS[load]
        }


@dataclass
class Prediction:
    samples: dict[RequestType, list[Sample]] = field(default_factory=lambda: defaultdict(list))
    missed: Counter[RequestType] = field(default_factory=Counter)
    met: bool = True
    requests: int = 0
    """How many there would be if the simulation did not stop early."""
    delays: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """By stage, the seconds that requests lost in its queue or to others on its device."""
    peak_demand: dict[str, float] = field(default_factory=dict)
    """By stage, the most slots that the autoscaler would have seen working or waited for."""

    @property
    def attainment(self) -> float:
        """The share of good requests in the load that does worst."""
        return min(1 - self.missed[load] / len(each) for load, each in self.samples.items())
