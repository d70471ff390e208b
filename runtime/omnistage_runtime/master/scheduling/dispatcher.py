"""The entry point for requests: admits each one, holds it until it has replicas, and times it out.

The dispatcher does the waiting and reads the clock, so that `RequestScheduler` does neither.
"""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress

from omnistage_api.control import MasterReport, Revision, RoutingTable
from omnistage_api.graph import Kind, NoRouteError, Stage, Task
from omnistage_runtime.chunk import Chunk
from omnistage_runtime.master.errors import ApiError, ClientError, ServerError, StageError
from omnistage_runtime.master.scheduling.admission import (
    check_hold_limit,
    check_queue_limit,
    no_replica_error,
    stopped_error,
    suspended_error,
    withdrawn_error,
)
from omnistage_runtime.master.scheduling.recovery import STAGE_LOST, replica_gone_error
from omnistage_runtime.master.scheduling.request import InferenceRequest
from omnistage_runtime.master.scheduling.request_state import RequestState
from omnistage_runtime.master.scheduling.revisions import RevisionRouter, is_forwarded
from omnistage_runtime.master.scheduling.route_plan import (
    PlannedUnit,
    RoutePlan,
    block_cutter,
    check_fields,
    make_stage_requests,
)
from omnistage_runtime.master.scheduling.scheduler import RequestScheduler
from omnistage_runtime.master.scheduling.stats import RevisionStats, replica_report
from omnistage_runtime.master.scheduling.stream import ResponseStream
from omnistage_runtime.transport.blocks import block_key
from omnistage_runtime.transport.messages import TICK_SECONDS
from omnistage_runtime.transport.payloads import pack_chunk

_REGISTERING_SECONDS = 3
"""A master that is younger than this may not have heard from every replica yet."""


class Dispatcher:
    def __init__(
        self, model: str, table: RoutingTable, scheduler: RequestScheduler, secret: bytes
    ) -> None:
        self.model = model
        self.stats: defaultdict[str, RevisionStats] = defaultdict(RevisionStats)
        self.recorders: list[Callable[[ResponseStream], None]] = []
        """Callbacks for metrics, logs and traces. Each is called once for every client request."""
        self._router = RevisionRouter(table)
        self._scheduler = scheduler
        self._streams: dict[RequestState, ResponseStream] = {}
        self._secret = secret
        self._held = Counter[str]()
        """The number of held requests of each tenant."""
        self._holding = asyncio.Event()
        self._aborted = False
        self._changed = asyncio.Event()
        self._started = time.monotonic()
        scheduler.on_registry_change = self._on_routing_change

    @property
    def table(self) -> RoutingTable:
        return self._router.table

    def apply_table(self, table: RoutingTable) -> None:
        if self._router.apply_table(table):
            self._on_routing_change()

    def _on_routing_change(self) -> None:
        """Refreshes the routes, and wakes the held requests so that they try again."""
        self._router.update_capabilities(self._scheduler.registry)
        self._changed.set()
        self._changed = asyncio.Event()

    def graph(self, revision: str | None = None) -> tuple[Stage, ...]:
        """Returns the stages of the given revision or, by default, of the one with most weight."""
        primary = self._router.primary(revision)
        return self._router.graph(primary) if primary else ()

    def draw_revision(self) -> Revision | None:
        """Chooses a new request's revision by weight, before its handler is chosen.

        A native handler and a forwarding one build different requests, so a request cannot fall
        back from one kind of revision to the other. A revision that lacks a replica is therefore
        passed over if a revision of the other kind could serve now.
        """
        candidates = self._router.candidates(None)
        if len(candidates) > 1 and self._missing(first := candidates[0]):
            ready = next((each for each in candidates if not self._missing(each)), first)
            return first if is_forwarded(ready) == is_forwarded(first) else ready
        return next(iter(candidates), None)

    def voices(self, revision: str | None = None) -> tuple[str, ...]:
        """Returns the voices that replicas have reported, which is none until one registers."""
        primary = self._router.primary(revision)
        capabilities = self._router.capabilities(primary) if primary else ()
        return tuple(dict.fromkeys(v for _, each in capabilities if each for v in each.voices))

    def streams_input(self, task: Task, given: Kind, wanted: Kind, revision: str | None) -> bool:
        """Whether such a request may have `more_input`. It is false until replicas register."""
        key = task, frozenset({given}), frozenset({wanted})
        return self._router.streams_input(revision, key)

    def unroutable(self) -> list[str]:
        """Returns the units without a routable replica, in the revision that has the fewest such.

        Units that were scaled to zero on purpose are not counted.
        """

        def missing(revision: Revision) -> list[str]:
            return [unit for unit in self._missing(revision) if unit not in revision.asleep]

        all_units = [unit for revision in self.table.revisions for unit in revision.units]
        return min(map(missing, self._router.candidates(None)), key=len, default=all_units)

    def _missing(self, revision: Revision) -> list[str]:
        registry = self._scheduler.registry
        return [
            unit
            for unit, unit_revision in revision.units.items()
            if not registry.routable(unit, unit_revision)
        ]

    async def until_routable(self, revision: Revision) -> None:
        while self._missing(revision):
            await self._changed.wait()

    async def until_held(self, units: Collection[str]) -> None:
        """Waits until a request is held for one of these units. The operator long-polls on this."""
        while not self.report().holds(units):
            self._holding.clear()
            await self._holding.wait()

    def open(self, request: InferenceRequest) -> ResponseStream:
        """Returns a stream for the request. Entering the stream with `async with` launches it."""
        return ResponseStream(self, request)

    async def launch(self, stream: ResponseStream) -> RequestState:
        """Admits and starts the request, holding it for up to `holdSeconds` for replicas.

        The revision is chosen again at each try, because the table may change during the hold.
        """
        deadline = time.monotonic() + self.table.limits.hold_seconds
        is_new = not (stream.launched_at or stream.request.proof)
        while True:
            if self._aborted:
                raise stopped_error()
            if self.table.suspended:
                raise suspended_error()
            if (name := stream.request.replica) and self._is_gone(name):
                raise replica_gone_error()
            outcome = self._try_launch(stream, admit=is_new)
            if isinstance(outcome, RequestState):
                return outcome
            if is_new:
                check_hold_limit(self._held, stream.request.tenant, self.table.limits)
            if time.monotonic() > deadline and not stream.request.proof:
                raise no_replica_error(next(iter(outcome[1]), None), self.table.limits)
            is_new = False
            await self._hold(stream.request.tenant, *outcome)

    def _is_gone(self, replica: str) -> bool:
        settled = time.monotonic() - self._started > _REGISTERING_SECONDS
        return settled and self._scheduler.registry.is_gone(replica)

    def _try_launch(
        self, stream: ResponseStream, *, admit: bool
    ) -> RequestState | tuple[str | None, list[str]]:
        """Starts the request on the first revision that can serve it now, and returns its state.

        If it must wait, returns a revision and the units to wait for, with those that have no
        replica first. If no revision could serve it, raises the first revision's error.
        """
        waiting: tuple[str | None, list[str]] | None = None
        refusal: ApiError | None = None
        request, scheduler = stream.request, self._scheduler
        candidates = self._router.candidates(request.revision, request.drawn)
        for revision in candidates:
            try:
                plan = self._router.plan(revision, stream.route_key)
                check_fields(plan, request)
                if admit:
                    check_queue_limit(
                        plan,
                        request.tenant,
                        scheduler.registry,
                        scheduler.requests,
                        self.table.limits,
                    )
            except NoRouteError as error:
                if unknown := self._router.unknown_units(revision, stream.route_key):
                    waiting = waiting or (revision.name, sorted(unknown))
                if request.drawn and not request.revision and candidates[0].name != request.drawn:
                    refusal = refusal or withdrawn_error()
                refusal = refusal or ClientError(400, str(error), code="unsupported_request")
            except ApiError as error:
                refusal = refusal or error.with_traceback(None)
            else:
                if state := self._start(plan, stream):
                    return state
                units = sorted(plan.units.values(), key=self._has_replica)
                waiting = waiting or (revision.name, [unit.name for unit in units])
        if refusal and not waiting:
            try:
                raise refusal
            finally:
                refusal = None  # or this frame and the error would keep each other and the inputs
        return waiting or (None, [])

    def _has_replica(self, unit: PlannedUnit) -> bool:
        return bool(self._scheduler.registry.routable(unit.name, unit.revision))

    def _start(self, plan: RoutePlan, stream: ResponseStream) -> RequestState | None:
        if not all(map(self._has_replica, plan.units.values())):
            return None
        request = stream.request
        # Only a conversation's arrays and a voice's clip repeat. Hashing others would gain nothing.
        clip_key = block_key(self._secret, request.tenant)
        key = clip_key if len(request.messages) > 1 else 0
        try:
            stage_requests = make_stage_requests(plan, request, stream.seed, key, clip_key)
            inputs = [pack_chunk(each, block_cutter(key)) for each in request.inputs or [Chunk()]]
        except (ValueError, OverflowError, RecursionError) as error:
            raise ClientError(400, f"the request cannot be passed to a stage: {error}") from None
        state = self._scheduler.launch(
            plan, stage_requests, inputs, stream.elapsed, stream.losses, request.routing
        )
        if state:
            if request.more_input:
                request.more_input.attach(state.channel)
            self._streams[state] = stream
            stats = self.stats[plan.revision]
            stats.open += 1
            for unit in () if request.proof else plan.units:
                stats.visits[unit] += 1
            if request.proof:
                stats.proof_visits.update(plan.unit_of)
        return state

    async def _hold(self, tenant: str, revision: str | None, units: Collection[str]) -> None:
        """Counts the request as held until the replicas or the table change, or for one tick."""
        stats = self.stats[revision] if revision else RevisionStats()
        stats.hold(units, 1)
        self._held[tenant] += 1
        self._holding.set()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(TICK_SECONDS):
                    await self._changed.wait()
        finally:
            stats.hold(units, -1)
            self._held[tenant] -= 1

    def close(self, stream: ResponseStream, *, counted: bool = True) -> None:
        """Cancels what still runs, and adds the result to its revision's stats if `counted`."""
        state = stream.state
        if self._streams.pop(state, None) is None:
            return
        stats = self.stats[state.plan.revision]
        stats.open -= 1
        if counted and not stream.request.proof:
            if state.error:
                stats.record_failure(state.error)
            stats.succeeded += state.complete
        self._scheduler.finish(state)

    def record_end(self, stream: ResponseStream) -> None:
        for recorder in () if stream.request.proof else self.recorders:
            recorder(stream)

    def tick(self) -> None:
        """Fails requests that have timed out, and restarts those stuck on a withdrawn revision."""
        now, limits = time.monotonic(), self.table.limits
        for state in list(self._scheduler.requests.values()):
            stream = self._streams[state]
            unplaced = state.unplaced_units()
            if unplaced:
                self._holding.set()
            else:
                stream.last_placed = now
            paced = min(stream.listening_seconds + stream.input_seconds, limits.max_audio_seconds)
            if unplaced and stream.may_retry and not self._is_served(stream):
                error: ApiError = ServerError(502, "its revision was withdrawn", code=STAGE_LOST)
                self._scheduler.finish(state, error)
            elif now - stream.last_placed > limits.hold_seconds:
                self._scheduler.finish(state, no_replica_error(unplaced[0], limits))
            elif now - stream.launched_at - paced > limits.request_seconds:
                late = (s.name for s in state.plan.route.stages if s.name not in state.finished)
                message = f"no end within {limits.request_seconds:g} s (requestSeconds)"
                stage = next(late, None)
                kind = StageError if stage else ServerError
                error = kind(504, message, code="timeout", stage=stage)
                self._scheduler.finish(state, error)
        live = {revision.name for revision in self.table.revisions}
        for name in [n for n, stats in self.stats.items() if n not in live and not stats.open]:
            del self.stats[name]

    def _is_served(self, stream: ResponseStream) -> bool:
        """Whether a new request like this one could still be routed to the same revision."""
        pinned = stream.request.revision is not None
        return any(r.name == stream.revision and (r.weight or pinned) for r in self.table.revisions)

    def abort_all(self) -> None:
        """Fails every request with a 503, because the master's drain time is over."""
        self._aborted = True
        self._on_routing_change()
        for state in list(self._scheduler.requests.values()):
            self._scheduler.finish(state, stopped_error())

    def report(self) -> MasterReport:
        unplaced: defaultdict[str, list[str]] = defaultdict(list)
        for state in self._scheduler.unplaced:
            unplaced[state.plan.revision] += state.unplaced_units()
        names = {revision.name for revision in self.table.revisions} | self.stats.keys()
        replicas = self._scheduler.registry.replicas.values()
        return MasterReport(
            incarnation=self._scheduler.incarnation,
            version=self.table.version,
            uptime_seconds=time.monotonic() - self._started,
            replicas=tuple(replica_report(replica) for replica in replicas if replica.confirmed),
            revisions={name: self.stats[name].report(unplaced[name]) for name in names},
        )
