"""A task for each model, which runs a pass when it is woken and when one is due."""

import asyncio
import logging
from contextvars import ContextVar
from dataclasses import dataclass, field

import aiohttp

from omnistage_operator.names import Owner
from omnistage_operator.shell import kube
from omnistage_operator.shell.children import Children, LeftoverError
from omnistage_operator.shell.memory import Reads
from omnistage_operator.shell.metrics import ERRORS, MODELS, PASSES, STALLED
from omnistage_operator.shell.reconcile import Due, Memory, Tools, reconcile

logger = logging.getLogger(__name__)

GAP_SECONDS = 0.1
"""Between two passes, so that a burst of events costs one."""
PASS_SECONDS = 300
BACKOFF_SECONDS = (0.5, 1, 2, 5, 15, 30)

current_model: ContextVar[str | None] = ContextVar("model", default=None)
"""For the log."""


@dataclass
class _Entry:
    reads: Reads = field(default_factory=Reads)
    woken: asyncio.Event = field(default_factory=asyncio.Event)
    memory: Memory | None = None


class Queue:
    def __init__(self, tools: Tools) -> None:
        self._tools = tools
        self._entries: dict[tuple[str, str], _Entry] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        MODELS.set_function(lambda: len(self._entries))
        STALLED.set_function(
            lambda: sum(bool(e.memory and e.memory.stalled) for e in self._entries.values())
        )

    def wake(self, namespace: str, name: str, changed: kube.Kind) -> None:
        key = namespace, name
        if key not in self._entries and changed == kube.MODEL:
            self._entries[key] = _Entry()
            task = asyncio.create_task(self._work(namespace, name))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        if entry := self._entries.get(key):
            entry.reads.forget(changed)
            # A child may be going because its model is, and that event may still be on its way.
            entry.reads.forget(kube.MODEL)
            entry.woken.set()

    def pools_changed(self) -> None:
        self._tools.reads.forget(kube.POOL)
        for entry in self._entries.values():
            entry.woken.set()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _work(self, namespace: str, name: str) -> None:
        entry, failures = self._entries[namespace, name], 0
        current_model.set(f"{namespace}/{name}")
        while True:
            entry.woken.clear()
            try:
                async with asyncio.timeout(PASS_SECONDS):
                    due = await self._pass(namespace, name, entry)
                failures = 0
            except Exception as error:
                _log(error)
                due = Due(BACKOFF_SECONDS[min(failures, len(BACKOFF_SECONDS) - 1)])
                failures += 1
            if due is None and not entry.woken.is_set():
                del self._entries[namespace, name]
                return
            await _wait(entry.woken, due or Due(0))

    async def _pass(self, namespace: str, name: str, entry: _Entry) -> Due | None:
        """None once the model is gone or going. Its children follow by their owner references."""
        api = self._tools.kube
        model = await entry.reads.read(
            kube.MODEL, lambda: api.get(kube.MODEL.path(namespace, name))
        )
        owner = Owner.of(model) if model and "deletionTimestamp" not in model["metadata"] else None
        if entry.memory and entry.memory.children.owner != owner:
            self._tools.host_ports.release(entry.memory.children.owner.uid)
            entry.reads, entry.memory = Reads(), None
        if model is None or owner is None:
            return None
        entry.memory = entry.memory or Memory(entry.reads, Children(api, entry.reads, owner))
        with PASSES.time():
            return await reconcile(model, self._tools, entry.memory)


async def _wait(woken: asyncio.Event, due: Due) -> None:
    waits = [asyncio.ensure_future(wait()) for wait in (woken.wait, due.alarm) if wait]
    try:
        await asyncio.sleep(GAP_SECONDS)
        rest = max(0, due.seconds - GAP_SECONDS)
        await asyncio.wait(waits, timeout=rest, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait in waits:
            wait.cancel()


def _log(error: Exception) -> None:
    if isinstance(error, LeftoverError) or (isinstance(error, kube.ApiError) and error.gone):
        logger.info("waiting for a deletion: %s", error)
    else:
        ERRORS.inc()
        expected = isinstance(error, kube.ApiError | aiohttp.ClientError | OSError)
        logger.error("the pass failed: %r", error, exc_info=not expected)
