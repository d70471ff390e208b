"""The thread pools on which the master does its blocking work, to keep the event loop free.

Live audio has threads of its own, so it never waits behind bulk work such as decoding an upload or
encoding a long answer. Tenants share both pools fairly.
"""

import asyncio
import os
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

LIVE_THREADS = 2
BULK_THREADS = min(4, max(2, os.cpu_count() or 2))

T = TypeVar("T")


class FairSlots:
    """A semaphore that gives each free slot to the waiting tenant that holds the fewest.

    Running work cannot be preempted. So there are as many spare slots again, which only a tenant
    that holds none may take, and it need not wait for another tenant's long job to end.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self._held = Counter[str]()
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}

    @asynccontextmanager
    async def slot(self, tenant: str) -> AsyncIterator[None]:
        granted = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(tenant, deque()).append(granted)
        self._grant()
        try:
            await granted
            yield
        finally:
            if not granted.cancelled():
                self._held[tenant] -= 1
                self._grant()

    def _grant(self) -> None:
        while self._waiting:
            tenant = min(self._waiting, key=self._held.__getitem__)
            if self._held.total() >= self._count * (1 if self._held[tenant] else 2):
                return
            queue = self._waiting.pop(tenant)  # it goes back in last, so that ties take turns
            if not (granted := queue.popleft()).cancelled():
                granted.set_result(None)
                self._held[tenant] += 1
            if queue:
                self._waiting[tenant] = queue


class Executors:
    def __init__(self) -> None:
        self.live_slots = FairSlots(LIVE_THREADS)
        self.bulk_slots = FairSlots(BULK_THREADS)
        self._bulk = ThreadPoolExecutor(2 * BULK_THREADS, "bulk")

    async def run_bulk(self, work: Callable[[], T]) -> T:
        """Runs `work` on a bulk thread. The caller must hold one of `bulk_slots`.

        A thread cannot be interrupted, so a cancelled call returns only when the work has ended.
        Until then the caller keeps its slot, its files and its reserved memory.
        """
        running = asyncio.get_running_loop().run_in_executor(self._bulk, work)
        try:
            return await asyncio.shield(running)
        finally:
            while not running.done():
                with suppress(asyncio.CancelledError):
                    await asyncio.wait([running])
            running.exception()  # marks it as retrieved
            del running  # or a failure's traceback would refer to itself through this frame


_live = ThreadPoolExecutor(2 * LIVE_THREADS, "live")


async def run_live(work: Callable[[], T]) -> T:
    """Runs a few milliseconds of work that a speaker or a listener is waiting for."""
    return await asyncio.get_running_loop().run_in_executor(_live, work)
