"""Executes runs in an engine: feeds input, logs output under backpressure, and detects hangs."""

import asyncio
import inspect
import logging
import sys
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn, cast

from omnistage_api.graph import CLIENT, Kind
from omnistage_runtime.chunk import Chunk
from omnistage_runtime.engine import Engine, Request
from omnistage_runtime.errors import FatalError, RequestError, UnrepeatableError
from omnistage_runtime.process import first_cause, request_id
from omnistage_runtime.stage.runs import Run
from omnistage_runtime.stage.slots import Slots
from omnistage_runtime.stage.threads import generate_on_thread
from omnistage_runtime.transport.blocks import BlockCache
from omnistage_runtime.transport.bulk import is_bulky, on_thread
from omnistage_runtime.transport.frames import warn_once
from omnistage_runtime.transport.messages import (
    TICK_SECONDS,
    BlockCutter,
    Payload,
    StageRequest,
    StageTiming,
)
from omnistage_runtime.transport.payloads import pack_chunk, unpack_chunk, unpack_context

logger = logging.getLogger(__name__)

_TURN_SECONDS = 0.001
"""An engine that never awaits is made to yield the event loop this often, so its output is sent."""
_PAUSE_SECONDS, _MAX_PAUSES = 0.005, 64


@dataclass
class StageWorker:
    """A loaded engine and the runs that it is executing."""

    replica: str
    engine: Engine
    slots: Slots
    stall_seconds: float
    blocks: BlockCache
    start_queued: Callable[[], None]
    release_slot: Callable[[Run], None]
    exit_process: Callable[[str], None]
    """Ends the process, and reports the given cause."""
    busy: set["EngineWork"] = field(default_factory=set)
    stuck_ticks: int = 0
    """For how long the engine has had work without any run yielding, ending or reporting progress.
    Cancelling a run does not reset it, because clients may time out before `stallSeconds`."""

    def begin(self, run: Run) -> "EngineWork":
        work = EngineWork(self, run)
        self.busy.add(work)
        return work

    def tick(self) -> None:
        """Ends the process if the engine has hung. If only one run has, reports it as stalled."""
        now = time.monotonic()
        inactive = [w for w in self.busy if not w.waits and now - w.last_progress > TICK_SECONDS]
        self.stuck_ticks += bool(inactive)
        stuck = self.stuck_ticks * TICK_SECONDS
        stalled = [work for work in inactive if now - work.last_progress > self.stall_seconds]
        # A thread cannot be interrupted, so if it ignores a cancel, only an exit frees its slot.
        if stuck > self.stall_seconds or any(work.cancelled for work in stalled):
            self.exit_process(f"hung: no progress in {self.stall_seconds:g} s (stallSeconds)")
        elif stuck < self.stall_seconds / 2:
            for work in stalled:
                work.run.fail("stalled")


class EngineWork:
    """One run's task in the engine. The engine also iterates this object as its `inputs`."""

    def __init__(self, worker: StageWorker, run: Run) -> None:
        self.run = run
        self.last_progress = self._started = time.monotonic()
        self.waits: list[asyncio.Future[None]] = []
        """The futures on which the run is waiting, for input or for backpressure to ease."""
        self._worker = worker
        self.cancelled = False
        self._waited = 0.0
        self._queued = self._started - run.queued_at
        self._parks = _parks(worker.engine, run.place.stage_request)
        self._pauses: list[tuple[float, float]] = []
        self._unpacking: asyncio.Future[Chunk] | None = None
        """A bulky chunk of input. It is kept here, so that a cancelled read does not lose it."""
        self._cut: BlockCutter | None = None
        key = run.place.stage_request.block_key
        if key and run.place.role.consumers.keys() != {CLIENT}:
            self._cut = partial(worker.blocks.copy_blocks, key)
        self._task = asyncio.get_running_loop().create_task(self._work())
        self._task.add_done_callback(self._ended)

    def wake(self) -> None:
        for wait in self.waits:
            if not wait.done():
                wait.set_result(None)

    def cancel(self) -> None:
        if not self.cancelled:  # a second cancel would cut the engine's clean-up short
            self.cancelled, self.last_progress = True, time.monotonic()
            self._task.cancel()

    def _ended(self, _: object) -> None:
        self._worker.busy.remove(self)
        if not self.cancelled:
            self._worker.stuck_ticks = 0
        self._worker.release_slot(self.run)

    def _report_progress(self, fraction: float) -> None:
        self.run.progress = min(1.0, max(0.0, float(fraction)))
        self.last_progress, self._worker.stuck_ticks = time.monotonic(), 0

    async def _wait(self, *, starved: int = 0, blocked: int = 0) -> None:
        wait = self._task.get_loop().create_future()
        self.waits.append(wait)
        began = time.monotonic()
        self._worker.slots.change(starved=starved, blocked=blocked)
        try:
            await wait
        finally:
            self.waits.remove(wait)
            self._worker.slots.change(starved=-starved, blocked=-blocked)
            self.last_progress = time.monotonic()
            self._waited += self.last_progress - began
            self._record_pause(
                began - self.run.request_start, self.last_progress - self.run.request_start
            )

    def _record_pause(self, start: float, end: float) -> None:
        pauses = self._pauses
        if pauses and start - pauses[-1][1] < _PAUSE_SECONDS:  # merge waits that are close together
            pauses[-1] = pauses[-1][0], end
        elif end - start > _PAUSE_SECONDS and len(pauses) < _MAX_PAUSES:
            pauses.append((start, end))

    def __iter__(self) -> NoReturn:
        raise TypeError("an async generate() reads its inputs with `async for`")

    def __aiter__(self) -> "EngineWork":
        return self

    async def __anext__(self) -> Chunk:
        channel = self.run.channel
        while True:
            if self.run.parked:
                await self._wait()
            elif unpacking := self._unpacking:
                if unpacking.done():
                    self._unpacking, self.last_progress = None, time.monotonic()
                    return unpacking.result()
                await asyncio.wait([unpacking])
            elif taken := channel.take():
                source, payload = taken
                self.last_progress = time.monotonic()
                if not (payload.blobs and is_bulky(payload)):
                    return unpack_chunk(payload, source)
                self._unpacking = on_thread(unpack_chunk, payload, source)
            elif channel.input_ended or self._task.done():
                raise StopAsyncIteration
            elif self._parks and not channel.input_waiting:
                self.run.park(self.run)
            else:
                await self._wait(starved=1)

    async def _work(self) -> None:
        request_id.set(self.run.place.stage_request.id)
        try:
            async with aclosing(await self._generate()) as output:
                await self._write_output(output)
        except BaseException as error:  # such as a panic in a library written in Rust
            self._fail(first_cause(error))

    def _fail(self, error: BaseException) -> None:
        run, cause = self.run, f"{type(error).__name__}: {_printable(error)}"
        if _is_out_of_memory(error):
            logger.exception("stage %s ran out of memory", run.channel.role.stage)
            run.fail("memory", _printable(error) or "it ran out of memory")
        elif isinstance(error, RequestError):
            run.fail("request", _printable(error), _printable(error.param or "") or None)
        elif isinstance(error, UnrepeatableError):
            run.fail("unrepeatable", str(error))
        elif _is_fatal(error):
            logger.exception("stage %s is broken", run.channel.role.stage)
            self._worker.exit_process(f"is broken: {cause}")
        elif not self.cancelled:
            logger.exception("stage %s failed", run.channel.role.stage)
            run.fail("engine", cause)

    async def _generate(self) -> AsyncGenerator[Chunk | Payload]:
        stage_request, channel, engine = (
            self.run.place.stage_request,
            self.run.channel,
            self._worker.engine,
        )
        context, stage = stage_request.context, channel.role.stage
        earlier = [entry.payload for entry in channel.delivered if entry.payload]

        def unpack() -> tuple[list[dict[str, Any]], dict[str, Any], list[Chunk]]:
            return *unpack_context(context), [unpack_chunk(each, stage) for each in earlier]

        bulky = is_bulky(context, *earlier)
        messages, params, delivered = await on_thread(unpack) if bulky else unpack()
        request = Request(
            id=stage_request.id,
            seed=stage_request.seed,
            task=stage_request.task,
            tenant=stage_request.tenant,
            messages=messages,
            params=params,
            wants=stage_request.wants,
            delivered=delivered,
            progress=self._report_progress,
            live=stage_request.live,
            input_waiting=lambda: channel.input_waiting or self._unpacking is not None,
        )
        generate = partial(type(engine).generate, engine)  # an instance attribute may shadow it
        if inspect.isasyncgenfunction(generate):
            return cast(AsyncGenerator[Chunk], generate(request, self))
        return generate_on_thread(generate, request, self, self._cut)

    async def _write_output(self, output: AsyncGenerator[Chunk | Payload]) -> None:
        run, worker, channel, turn = self.run, self._worker, self.run.channel, self._started
        given: set[Kind] = set()
        async for chunk in output:
            payload = chunk if isinstance(chunk, Payload) else pack_chunk(chunk, self._cut)
            given |= payload.kinds
            while channel.log.backpressured and not self.cancelled:
                await self._wait(blocked=1)
            if self.cancelled:  # the engine swallowed the cancellation
                return
            channel.log.append(payload)
            run.transport.flush_soon(run)
            now = self.last_progress = time.monotonic()
            worker.stuck_ticks = 0
            if worker.slots.queued:
                worker.start_queued()  # the engine may have raised its capacity
            while channel.log.out_of_memory and not self.cancelled:
                await self._wait(blocked=1)
            if now - turn > _TURN_SECONDS:
                await asyncio.sleep(0)
                turn = time.monotonic()
        if not self.cancelled:
            self._check_kinds(given)
        if not self.cancelled:
            channel.timings[channel.role.stage] = self._timing()
            channel.finish()
            run.transport.flush_soon(run)

    def _check_kinds(self, given: set[Kind]) -> None:
        """Warns of undeclared kinds of output, and fails the run if the client would get no other.

        The client is never sent an undeclared kind, so it would see an empty answer and no error.
        """
        channel, role = self.run.channel, self.run.channel.role
        if role.gives is None or given <= role.gives:
            return
        kinds = " and ".join(sorted(given - role.gives))
        problem = f"its engine yielded {kinds}, which is not in the stage's `gives`"
        warn_once(f"stage {role.stage}: {problem}")
        if given.isdisjoint(role.gives) and not channel.delivered:
            self.run.fail("engine", problem)

    def _timing(self) -> StageTiming:
        run, start, end = self.run, self._started, time.monotonic()
        return StageTiming(
            run.channel.role.stage,
            self._worker.replica,
            start - run.request_start,
            end - run.request_start,
            queued=self._queued,
            worked=max(0, end - start - self._waited),
            pauses=tuple(self._pauses),
        )


def _parks(engine: Engine, request: StageRequest) -> bool:
    """Whether a run gives up its slot while it waits for input.

    The client sets the pace of a live request, so a slow one would hold its slot for long. A plain
    generator cannot compute while it waits. An async one may read ahead as it computes, so it keeps
    its slot, unless it is a recogniser, which waits for nearly all of the time.
    """
    if not (request.live and type(engine).__capabilities__.streams_input):
        return False
    return request.task == "transcription" or inspect.isgeneratorfunction(type(engine).generate)


def _is_out_of_memory(error: BaseException) -> bool:
    """Also true of a `RequestError` that was raised from such an error: the stage is at fault."""
    device_full = getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError)
    cause = error.__cause__ if isinstance(error, RequestError) else error
    return isinstance(cause, (MemoryError, device_full))


def _is_fatal(error: BaseException) -> bool:
    """Whether the process must restart. After an accelerator fault, all later calls fail."""
    device_fault = getattr(sys.modules.get("torch"), "AcceleratorError", FatalError)
    return isinstance(error, (FatalError, device_fault))


def _printable(value: object) -> str:
    return str(value)[:2000].encode(errors="replace").decode()
