"""Decides when to send requests: a closed loop at a fixed concurrency, or Poisson arrivals at a
fixed rate, which do not wait for the server."""

import asyncio
import itertools
import math
import random
import time
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass

Send = Callable[[int, float], Coroutine[None, None, None]]
"""Sends one request, given its index and its scheduled time on the `time.monotonic` clock."""


@dataclass(frozen=True)
class Arrivals:
    """The arrival pattern. Sending stops after `requests` or `seconds`, whichever comes first."""

    concurrency: int | None
    rate: float | None
    requests: int | None
    seconds: float | None
    seed: int

    def __str__(self) -> str:
        return f"{self.rate:g} requests/s" if self.rate else f"concurrency {self.concurrency}"

    def indexes(self) -> Iterator[int]:
        return itertools.islice(itertools.count(), self.requests)

    def poisson(self) -> Iterator[float]:
        """Yields each request's scheduled time, in seconds since the first request.

        The number of requests is fixed, so that a short run has the rate that was asked for. Their
        times are then sorted uniform ones, and each is drawn as the earliest of those that remain.
        """
        assert self.rate
        count = math.ceil(min(self.requests or math.inf, self.rate * (self.seconds or math.inf)))
        rng, due, end = random.Random(self.seed), 0.0, count / self.rate
        end = min(end, self.seconds or end)
        yield due
        for remaining in range(count - 1, 0, -1):
            due += (end - due) * (1 - rng.random() ** (1 / remaining))
            yield due

    async def drive(self, send: Send, began: float) -> None:
        async with asyncio.TaskGroup() as tasks:
            if self.rate:
                for index, due in enumerate(self.poisson()):
                    await asyncio.sleep(began + due - time.monotonic())
                    tasks.create_task(send(index, began + due))
            else:
                indexes = self.indexes()
                for _ in range(self.concurrency or 1):
                    tasks.create_task(self._client(send, indexes, began))

    async def _client(self, send: Send, indexes: Iterator[int], began: float) -> None:
        for index in indexes:
            if index and time.monotonic() - began >= (self.seconds or math.inf):
                return
            await send(index, time.monotonic())
