"""The exchange between the operator and a master: a routing table in, a report out.

The operator POSTs a `Table` as JSON to `/exchange` on the master's admin port, with
`sign(key, body)` in the header `omnistage-signature`. The master adopts the table if its version
is higher than its own, and answers with a `Report`. Either side may be the newer release, so
fields are only ever added, each with a default, and a `Literal` never gains a value.
"""

import hmac
from collections.abc import Collection
from typing import Any, Literal

from msgspec import Struct

from omnistage_api.graph import Stage

SIGNATURE_HEADER = "omnistage-signature"
REVISION_HEADER = "omnistage-revision"
UNTIL_HELD, UNTIL_HELD_SECONDS = "until-held", 20
"""A query parameter that names a unit, and may repeat. The master then answers only when a request
waits for one of them, or after so long. That is how a sleeping model is watched at no cost."""


def sign(key: bytes, body: bytes) -> str:
    """`key` is the content of the key file, exactly."""
    return hmac.new(key, b"exchange:" + body, "sha256").hexdigest()


class Limits(Struct, frozen=True, kw_only=True):
    max_queue: int = 256
    """Requests that one master lets wait for a stage, beyond the stage's slots."""
    max_body_bytes: int = 256 * 2**20
    max_audio_seconds: float = 4 * 3600
    max_pixels: int = 64 * 2**20
    request_seconds: float = 1800
    hold_seconds: float = 900
    drain_seconds: float = 300
    write_seconds: float = 60
    """How long a client may leave its answer unread."""


class Proof(Struct, frozen=True, kw_only=True):
    """Asks each master to send a request through a revision, once for each token."""

    token: str
    path: str | None = None
    """None: a small request that suits the graph, to which a refusal counts as an answer."""
    body: dict[str, Any] = {}


class Revision(Struct, frozen=True, kw_only=True):
    name: str
    stages: tuple[Stage, ...]
    units: dict[str, str]
    """The revision of each unit. Only a replica that registers with it serves this one."""
    weight: int = 100
    """Its share of requests. At 0 it serves only those pinned to it. While all are at 0, as
    before a first proof, requests are held."""
    asleep: frozenset[str] = frozenset()
    """Units that are at zero replicas on purpose."""
    proof: Proof | None = None


class Table(Struct, frozen=True, kw_only=True):
    version: int
    revisions: tuple[Revision, ...]
    names: tuple[str, ...] = ()
    """More names that clients may use for the model."""
    limits: Limits = Limits()
    suspended: bool = False
    """Requests are refused at once rather than held."""
    pins: dict[str, str] = {}
    """The hub commit of each checkpoint, by `StageLaunch.pin`."""


class StageLoad(Struct, frozen=True, kw_only=True):
    """One stage on one replica, counting the requests of every master."""

    slots: int
    demand: float = 0
    """Slots that were working or waited for, on average over the last two seconds. A slot that
    waits for its input or its reader is not working."""
    occupied: int = 0
    """Slots that are taken now, working or not."""


class ReplicaReport(Struct, frozen=True, kw_only=True):
    name: str
    """The pod's name. Every master reports the same replicas: count each once."""
    unit: str
    revision: str
    routable: bool
    """False while it drains."""
    stages: dict[str, StageLoad] = {}
    commits: dict[str, str] = {}
    """The hub commits that it loaded, by `StageLaunch.pin`."""


class ProofReport(Struct, frozen=True, kw_only=True):
    token: str
    state: Literal["running", "passed", "failed"]
    """A proof waits until every unit is routable, and wakes none. One that failed is tried every
    few seconds, and stays failed until it passes."""
    message: str = ""
    failures: int = 0


class RevisionReport(Struct, frozen=True, kw_only=True):
    """This master's own requests: add them up over masters. Proofs count only as open."""

    open: int = 0
    held: dict[str, int] = {}
    """Requests that wait for a replica, under every unit on their route."""
    visits: dict[str, int] = {}
    """Requests so far that had each unit on their route. A rise shows that it was not idle."""
    succeeded: int = 0
    failed: int = 0
    """Through a stage's fault. Bad input, overload and cancels count as neither."""
    last_failure: str = ""
    proof: ProofReport | None = None


class Report(Struct, frozen=True, kw_only=True):
    incarnation: str
    """New at each start of the master, when its counters begin again at 0."""
    version: int
    """Of the table that it now follows."""
    uptime_seconds: float
    """A master that is a second or two old may not have met every replica yet."""
    replicas: tuple[ReplicaReport, ...] = ()
    revisions: dict[str, RevisionReport] = {}
    """Those in the table, and any other that still has open requests."""

    def holds(self, units: Collection[str]) -> bool:
        return any(tally.held.get(unit) for tally in self.revisions.values() for unit in units)
