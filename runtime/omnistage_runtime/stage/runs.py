"""The replica's scheduler: it tracks the runs that masters place here and queues them for slots.

A run is `waiting` until its input arrives, `queued` until a slot is free, `working` while the
engine has it, and then `finished` or `failed`. It is kept until its master releases it, because its
log may be replayed. A live request may be *parked*, without a slot, while it waits for its client.

This module is the replica's side of the protocol. It has no sockets, tasks or engines, so tests can
drive it through any order of events.
"""

import itertools
from bisect import insort
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Protocol

from omnistage_runtime.errors import UnrepeatableError
from omnistage_runtime.stage.fair_share import choose_preemptions, next_to_start
from omnistage_runtime.stage.slots import Slots
from omnistage_runtime.transport.channel import StageChannel
from omnistage_runtime.transport.interface import Transport
from omnistage_runtime.transport.log import MemoryBudget
from omnistage_runtime.transport.messages import (
    TICK_SECONDS,
    Ack,
    Data,
    Failed,
    Fault,
    Heartbeat,
    Identity,
    Message,
    Phase,
    Place,
    Reassign,
    Release,
    ReplicaStatus,
    RunState,
    StageState,
)

MASTER_SILENCE_TICKS = 20
"""A master that sends no heartbeat for this long is presumed dead, and its runs are dropped."""
_EARLY_TICKS = 4


class Work(Protocol):
    """The engine's execution of a run. When it ends, it calls `ReplicaScheduler.release_slot`."""

    def wake(self) -> None:
        """Signals that input may have arrived, or that backpressure may have eased."""

    def cancel(self) -> None: ...


@dataclass(eq=False, slots=True)
class Run:
    """One attempt of one stage of a request."""

    place: Place
    channel: StageChannel
    epoch: int
    request_start: float
    """When the request began at the master, converted to this process's clock."""
    transport: Transport
    park: Callable[["Run"], None]
    phase: Phase = "waiting"
    queued_at: float = 0
    work: Work | None = None
    progress: float | None = None
    failure: Failed | None = None
    unreachable: dict[str, int] = field(default_factory=dict)
    deadlocked_ticks: int = 0
    parked: bool = False
    """Whether it is working, but has given up its slot while it waits for input."""

    @property
    def tenant(self) -> str:
        return self.place.stage_request.tenant

    @property
    def preemptible(self) -> bool:
        """A forwarded request is not, because vLLM-Omni can neither resume nor repeat it.

        Nor is a request without a tenant. It may come from a master of an earlier release, which
        would answer the unknown fault with a 500.
        """
        return bool(self.tenant) and self.place.stage_request.task != "forward"

    def fail(self, fault: Fault, message: str = "", param: str | None = None) -> None:
        if self.failure is None:
            channel = self.channel
            stage = channel.role.stage
            self.failure = Failed(channel.request, stage, channel.attempt, fault, message, param)
            self.transport.send(self.place.master, self.failure)
            if self.work:
                self.work.cancel()

    def flush(self) -> None:
        if self.phase != "failed":
            try:
                self.channel.flush()
            except UnrepeatableError as error:
                self.fail("unrepeatable", str(error))

    def state(self) -> RunState:
        channel, stage = self.channel, self.channel.role.stage
        phase = "finished" if self.phase == "waiting" and channel.idle else self.phase
        unsent = phase == "finished" and channel.log.unsent
        return RunState(
            channel.request,
            stage,
            channel.attempt,
            self.epoch,
            phase,
            self.progress,
            self.unreachable,
            unsent,
            channel.attempt > 0 and channel.log.past_watermark,
        )


@dataclass
class LocalStage:
    """One of the stages that this replica runs, with its slots and its queue."""

    slots: Slots
    resumes: bool
    begin: Callable[[Run], Work]
    queue: list[Run] = field(default_factory=list)
    """Oldest request first, so a stream that lost its replica goes ahead of its tenant's others."""
    held: Counter[str] = field(default_factory=Counter)
    """How many slots each tenant holds."""
    last_start: dict[str, int] = field(default_factory=dict)
    """For each tenant, a sequence number from when its newest run started."""


@dataclass
class _KnownMaster:
    heartbeat: tuple[str, int] = ("", 0)
    silent_ticks: int = 0


class ReplicaScheduler:
    def __init__(
        self,
        identity: Identity,
        transport: Transport,
        clock: Callable[[], float],
        budget: MemoryBudget,
    ) -> None:
        self.stages: dict[str, LocalStage] = {}
        self.runs: dict[tuple[str, str], Run] = {}
        self.draining = False
        self._identity = identity
        self._transport = transport
        self._clock = clock
        self._budget = self._conversation_budget = budget
        if identity.block_cache_bytes > budget.replay_bytes:
            # A late turn's log is large, but its blocks are mostly those in the block cache.
            self._conversation_budget = replace(budget, replay_bytes=identity.block_cache_bytes)
        self._masters: dict[str, _KnownMaster] = {}
        self._starts = itertools.count(1)
        self._early: deque[dict[tuple[str, str], list[Data | Ack]]] = deque([{}], _EARLY_TICKS)
        """Edge messages that arrived before the master's `Place` or `Reassign` for their attempt.
        They are buffered for a few ticks, in one dict for each tick."""

    def receive(self, message: Message) -> None:
        match message:
            case Data():
                self._on_edge((message.edge.request, message.edge.consumer), message)
            case Ack():
                self._on_edge((message.edge.request, message.edge.producer), message)
            case Place():
                self._on_place(message)
            case Release():
                self._on_release(message)
            case Reassign():
                self._on_reassign(message)
            case Heartbeat():
                known = self._masters.get(message.master)
                self._masters[message.master] = _KnownMaster((message.incarnation, message.count))
                if known is None or known.heartbeat[0] != message.incarnation:
                    self.send_status()

    def add_masters(self, masters: set[str]) -> None:
        if new := masters - self._masters.keys():
            self._masters |= {address: _KnownMaster() for address in new}
            self.send_status()

    def _on_edge(self, key: tuple[str, str], message: Data | Ack) -> None:
        run = self.runs.get(key)
        if run and run.failure and not self._is_later(run, message):
            return
        try:
            if run is None or not run.channel.receive(message):
                self._early[-1].setdefault(key, []).append(message)
                return
        except UnrepeatableError as error:
            assert run is not None
            run.fail("unrepeatable", str(error))
            return
        if run.parked and run.channel.input_waiting and run not in self.stages[key[1]].queue:
            self._enqueue(run)
        elif run.work:
            run.work.wake()
        elif run.phase == "waiting" and run.channel.startable:
            run.phase = "queued"
            self._enqueue(run)

    def _enqueue(self, run: Run) -> None:
        local, run.queued_at = self.stages[run.channel.role.stage], self._clock()
        insort(local.queue, run, key=lambda each: each.request_start)
        local.slots.change(queued=1)
        self.start_queued(run.channel.role.stage)

    @staticmethod
    def _is_later(run: Run, message: Data | Ack) -> bool:
        edge = message.edge
        attempt = edge.consumer_attempt if isinstance(message, Data) else edge.producer_attempt
        return attempt > run.channel.attempt

    def _on_place(self, place: Place) -> None:
        stage = place.role.stage
        key, attempt = (place.request, stage), place.assignments[stage].attempt
        if earlier := self.runs.get(key):
            if earlier.channel.attempt >= attempt:
                return
            self._drop(earlier)
        if self.draining or place.replica != self._identity.incarnation:
            self._transport.send(place.master, Failed(place.request, stage, attempt, "refused"))
            return
        if place.master not in self._masters:
            self._masters[place.master] = _KnownMaster()
        resumes = self.stages[stage].resumes
        channel = StageChannel(
            place.request,
            place.role,
            place.assignments,
            self._transport,
            self._conversation_budget if place.stage_request.block_key else self._budget,
            resumes=resumes,
        )
        self.runs[key] = Run(
            place, channel, place.epoch, self._clock() - place.elapsed, self._transport, self.park
        )
        self._replay_early(key)

    def _on_reassign(self, reassign: Reassign) -> None:
        key = reassign.request, reassign.stage
        run = self.runs.get(key)
        own = reassign.assignments[reassign.stage]
        if run and reassign.epoch > run.epoch and own.attempt == run.channel.attempt:
            run.epoch, run.unreachable = reassign.epoch, {}
            run.channel.reassign(reassign.assignments)
            self._replay_early(key)

    def _replay_early(self, key: tuple[str, str]) -> None:
        for message in [message for tick in self._early for message in tick.pop(key, ())]:
            self._on_edge(key, message)

    def _on_release(self, release: Release) -> None:
        run = self.runs.get((release.request, release.stage))
        if run is None or run.channel.attempt > release.attempt:
            return
        if release.only_queued:
            if run.phase != "queued":
                return
            run.fail("refused")
        self._drop(run)

    def _drop(self, run: Run) -> None:
        stage = run.channel.role.stage
        del self.runs[run.channel.request, stage]
        if run.phase == "queued":
            self.stages[stage].queue.remove(run)
            self.stages[stage].slots.change(queued=-1)
        run.phase = "failed"
        run.channel.close()
        if run.work:
            run.work.cancel()

    def start_queued(self, stage: str) -> None:
        local = self.stages[stage]
        while local.queue and local.slots.occupied < local.slots.size:
            run = next_to_start(local.queue, local.held, local.last_start)
            local.queue.remove(run)
            local.held[run.tenant] += 1
            local.last_start[run.tenant] = next(self._starts)
            local.slots.change(queued=-1, occupied=1)
            if run.work:
                run.parked = False
                run.work.wake()
            else:
                run.phase = "working"
                run.channel.start()
                run.work = local.begin(run)

    def park(self, run: Run) -> None:
        """Frees the slot of a run that waits for input. It queues again when the input arrives."""
        run.parked = True
        self._vacate(run)

    def release_slot(self, run: Run) -> None:
        """Frees the run's slot once the engine is done with it, even if its output is unread."""
        run.work = None
        if run.phase == "working":
            run.phase = "failed" if run.failure else "finished"
        local, parked, run.parked = self.stages[run.channel.role.stage], run.parked, False
        if not parked:
            self._vacate(run)
        elif run in local.queue:
            local.queue.remove(run)
            local.slots.change(queued=-1)

    def _vacate(self, run: Run) -> None:
        local = self.stages[run.channel.role.stage]
        local.slots.change(occupied=-1)
        local.held[run.tenant] -= 1
        self.start_queued(run.channel.role.stage)

    def tick(self) -> None:
        self._early.append({})
        for address, master in list(self._masters.items()):
            master.silent_ticks += 1
            if master.silent_ticks > MASTER_SILENCE_TICKS:
                del self._masters[address]
        for run in list(self.runs.values()):
            if run.place.master not in self._masters:
                self._drop(run)
            elif run.failure:
                self._transport.send(run.place.master, run.failure)
            else:
                run.unreachable = run.channel.tick()
                if run.work and run.channel.log.large:
                    run.work.wake()  # another request may have freed memory
                    self._break_deadlock(run)
        for stage, local in self.stages.items():
            self.start_queued(stage)  # the engine may have raised its capacity
            if local.queue:
                self._preempt(stage, local)
            local.slots.sample()
        self.send_status()

    def _preempt(self, stage: str, local: LocalStage) -> None:
        """Gives runs back to their masters, if their tenant keeps another from its fair share."""
        runs = (run for (_, name), run in self.runs.items() if name == stage and not run.parked)
        working = [run for run in runs if run.phase == "working" and not run.failure]
        freeing = local.slots.size - len(working)
        for run in choose_preemptions(local.queue, working, freeing, self._clock()):
            run.fail("preempted")

    def _break_deadlock(self, run: Run) -> None:
        """Gives a run back to the master if it has blocked the queue for `stallSeconds`.

        When memory runs out, a run keeps its slot until its consumer reads. That consumer may be
        queued behind a request which is itself queued for this slot, so neither could proceed.
        """
        log, local = run.channel.log, self.stages[run.channel.role.stage]
        deadlocked = local.queue and log.out_of_memory and log.has_unstarted_consumer
        run.deadlocked_ticks = run.deadlocked_ticks + 1 if deadlocked else 0
        if run.deadlocked_ticks * TICK_SECONDS > self._identity.stall_seconds:
            run.fail("refused")

    def send_status(self) -> None:
        """Sends each master this replica's load and the state of that master's runs."""
        states: dict[str, list[RunState]] = {address: [] for address in self._masters}
        active = dict.fromkeys(self.stages, 0)
        for run in self.runs.values():
            state = run.state()
            states[run.place.master].append(state)
            active[state.stage] += state.active
        stages = {
            name: StageState(slots.size, active[name], slots.occupied, slots.demand)
            for name, slots in ((name, local.slots) for name, local in self.stages.items())
        }
        for address, master in self._masters.items():
            status = ReplicaStatus(
                self._identity, self.draining, stages, states[address], master.heartbeat
            )
            self._transport.send(address, status)
