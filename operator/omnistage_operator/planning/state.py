"""What the planner sees. All of it is read from the model's children and its masters."""

from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import Any

from msgspec import Struct

from omnistage_api.control import Report, Revision, RevisionReport, Table
from omnistage_api.resources import OmniModelSpec

SETTLE_SECONDS = 5
"""A younger master may not have met every replica."""
FAILED_LOADS = 3


class Template(Struct, frozen=True):
    pool: str
    """Empty for a unit without pools."""
    pod: dict[str, Any]


class FrozenUnit(Struct, frozen=True, kw_only=True):
    """A unit's pods as they were defined. Revisions that hold the same one share its replicas."""

    id: str
    name: str
    revision: str
    templates: tuple[Template, ...]
    """In order of preference."""
    pins: tuple[str, ...] = ()
    """The keys of its checkpoints in the routing table."""
    per_head: int = 0
    """If its replicas are workers: how many go with each replica of the revision's first unit."""


class Blueprint(Struct, frozen=True, kw_only=True):
    """The part of a revision that never changes: its ControllerRevision's `data`."""

    routing: Revision
    units: tuple[FrozenUnit, ...]
    spec: dict[str, Any]
    """The spec that it came from."""
    host_port: int | None = None
    """With `hostNetwork`, the first of the masters' ports."""


class Failure(Struct, frozen=True):
    reason: str
    message: str
    attempt: str = ""
    """A digest of the settings that it failed under. Other settings earn another try."""


class Progress(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How far a revision has come: an annotation on its ControllerRevision."""

    started: float = 0
    since: float | None = None
    """The last progress, from which the deadline runs. None while the rollout is told to wait."""
    reached: int = 0
    """The most replicas of its own that it has had."""
    proven: bool = False
    checked: bool = False
    step: int = 0
    step_since: float | None = None
    baseline: dict[str, tuple[int, int]] = {}
    """Successes and failures before its first traffic, by master and revision."""
    promoted: int = 0
    """Of the revisions that were rolled out in full, the latest has the highest number."""
    failure: Failure | None = None


class Record(Struct, frozen=True):
    """A revision of the model."""

    serial: int
    blueprint: Blueprint
    progress: Progress
    edited: dict[str, Any] | None = None
    """The last spec to name it, if that differs from the first in what is not hashed."""

    @property
    def spec(self) -> OmniModelSpec:
        """For what later specs lack, such as the count of a stage that they have removed."""
        return OmniModelSpec.model_validate(self.edited or self.blueprint.spec)

    @property
    def name(self) -> str:
        return self.blueprint.routing.name

    @property
    def units(self) -> tuple[FrozenUnit, ...]:
        return self.blueprint.units

    def unit(self, name: str) -> FrozenUnit | None:
        return next((unit for unit in self.units if unit.name == name), None)

    def runs(self, frozen: str) -> bool:
        return any(unit.id == frozen for unit in self.units)

    def own(self, other: "Record | None") -> tuple[FrozenUnit, ...]:
        """The units that it does not share with the other."""
        return tuple(unit for unit in self.units if not (other and other.runs(unit.id)))


@dataclass(frozen=True, kw_only=True)
class Pod:
    """A pod that has not ended and is not shutting down."""

    name: str
    ready: bool = False
    scheduled: bool = True
    unschedulable_since: float | None = None
    crashes: int = 0
    hopeless: bool = False
    """It waits for something that waiting will not bring, such as an image with a wrong name."""
    unpulled: bool = False
    """Its image could not be pulled. The tag may be wrong, or the registry away."""
    problem: str = ""
    delay: str = ""
    """What may keep its container from being created, which need not be a fault."""

    @property
    def failing(self) -> bool:
        return not self.ready and (self.hopeless or self.crashes >= FAILED_LOADS)


@dataclass(frozen=True, kw_only=True)
class ReplicaSet:
    unit: str
    frozen: str
    pool: str
    replicas: int
    pods: tuple[Pod, ...] = ()
    refused_since: float | None = None
    """Since when its pods cannot be created, as when a quota is used up."""
    refusal: str = ""
    eviction: str = ""
    """Why a node last threw one of its pods out."""
    fallback: str = ""
    """Why replicas came here from the pool before."""


@dataclass(frozen=True)
class Check:
    """A check Job that has ended."""

    passed: bool
    message: str = ""


@dataclass(frozen=True)
class Event:
    reason: str
    message: str
    warning: bool = False


class StalledError(Exception):
    """Trying again will not help: somebody has to change something."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.failure = Failure(reason, message)


@dataclass(frozen=True, kw_only=True)
class Intent:
    """What is asked for."""

    spec: OmniModelSpec
    blueprint: Blueprint
    """The spec, frozen as the pools and the operator now are."""
    counts: dict[str, int]
    """Of every unit in any revision."""
    patience: dict[str, float] = field(default_factory=dict)
    """Each pool's `fallbackAfterSeconds`."""

    def count(self, unit: str) -> int:
        return 0 if self.spec.suspend else self.counts.get(unit, 0)


@dataclass(frozen=True, kw_only=True)
class State:
    now: float
    records: tuple[Record, ...] = ()
    sets: tuple[ReplicaSet, ...] = ()
    table: Table | None = None
    """Every master that gave a report follows it."""
    reports: tuple[Report | None, ...] = ()
    """One for each master that may have requests: None where it did not answer."""
    checks: dict[str, Check] = field(default_factory=dict)
    """By `gates.check_id`."""

    @cached_property
    def answers(self) -> list[Report]:
        return [report for report in self.reports if report is not None]

    @cached_property
    def _routable(self) -> set[str] | None:
        settled = [report for report in self.answers if report.uptime_seconds >= SETTLE_SECONDS]
        seen = [{r.name for r in each.replicas if r.routable} for each in settled or self.answers]
        if not seen:
            return None
        return set.intersection(*seen) if settled else set.union(*seen)

    def sets_of(self, frozen: str) -> list[ReplicaSet]:
        return [each for each in self.sets if each.frozen == frozen]

    def pods(self, frozen: str) -> list[Pod]:
        return [pod for each in self.sets_of(frozen) for pod in each.pods]

    def replicas(self, frozen: str) -> int:
        return sum(each.replicas for each in self.sets_of(frozen))

    def ready(self, frozen: str) -> int:
        """A pod that its ReplicaSet has yet to remove does not count."""
        return sum(min(s.replicas, sum(pod.ready for pod in s.pods)) for s in self.sets_of(frozen))

    def routable(self, frozen: str) -> int:
        """Ready in the masters' word too, if any of them answered."""
        known = self._routable
        pods = (pod for pod in self.pods(frozen) if known is None or pod.name in known)
        return min(self.ready(frozen), sum(pod.ready for pod in pods))

    def share(self, revision: str) -> Fraction:
        """Of new requests, in the table that is in force."""
        listed = self.table.revisions if self.table else ()
        return Fraction(sum(each.weight for each in listed if each.name == revision), 100)

    def tallies(self, revision: str) -> list[RevisionReport]:
        return [each.revisions[revision] for each in self.answers if revision in each.revisions]

    def in_use(self, revision: str) -> bool:
        """Whether any master may have a request in it, or start one."""
        if self.share(revision) or any(tally.open for tally in self.tallies(revision)):
            return True
        listed = self.table.revisions if self.table else ()
        return None in self.reports and any(each.name == revision for each in listed)
