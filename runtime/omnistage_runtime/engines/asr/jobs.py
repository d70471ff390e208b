"""Queues the model's work from all requests, and runs it in batches on one thread.

Jobs run earliest deadline first. A job's deadline is its `delay` after it was queued, so urgent
jobs overtake the others. Whenever a delayed job finishes, the wait starts again for all jobs with
that delay. So a backlog of them never starves, and holds up an urgent job for only one turn.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import aclosing
from typing import Any, Generic, TypeVar

import torch

from omnistage_runtime.inference.batching import ContinuousBatch

BATCHING_SECONDS = 0.25
"""A job may share a step with one that is due this much earlier."""

Result = TypeVar("Result")


class Job(Generic[Result]):
    """One call of the model for one window. It may take several steps."""

    result: Result

    def __init__(self, delay: float) -> None:
        self.queued, self.delay = time.monotonic(), delay
        self.due = self.queued + delay
        self.finished = False

    def advance(self, result: Result | None) -> None:
        if result is not None:
            self.result, self.finished = result, True


AnyJob = TypeVar("AnyJob", bound=Job[Any])


class JobQueue:
    def __init__(
        self, step: Callable[[list[Any]], Mapping[Any, object]], on_step: Callable[[], None]
    ) -> None:
        """`step` gets every unfinished job, the most urgent first. It works on those that it
        chooses, and returns the results of the ones that it finished.
        """

        @torch.inference_mode()
        def run_step(jobs: Sequence[Job[Any]]) -> list[object]:
            results = step(sorted(jobs, key=lambda job: (job.due, job.queued)))
            now, served = time.monotonic(), {job.delay for job in results}
            for job in jobs:
                if job.delay and job.delay in served:
                    job.due = now + job.delay
            on_step()
            return [results.get(job) for job in jobs]

        self._batch = ContinuousBatch[Job[Any]](run_step)

    async def run(self, job: Job[Result]) -> Result:
        """Cancelling this call takes the job out of the batch."""
        async with aclosing(self._batch.run(job)) as steps:
            async for _ in steps:
                pass
        return job.result


def first_within(
    jobs: Sequence[AnyJob], length: Callable[[AnyJob], int], budget: int
) -> list[AnyJob]:
    """Takes the first jobs whose lengths fit the budget, and at least one."""
    taken: list[AnyJob] = []
    for job in jobs:
        if (budget := budget - length(job)) < 0 and taken:
            break
        taken.append(job)
    return taken


def next_batches(
    jobs: Sequence[AnyJob], length: Callable[[AnyJob], int], budget: int
) -> list[list[AnyJob]]:
    """Groups the first jobs by length, so that padding wastes at most 40% of any row."""
    batches: list[list[AnyJob]] = []
    for job in sorted(first_within(jobs, length, budget), key=length, reverse=True):
        if not batches or length(job) < 0.6 * length(batches[-1][0]):
            batches.append([])
        batches[-1].append(job)
    return batches


def due_now(jobs: Sequence[AnyJob]) -> list[AnyJob]:
    """Returns the most urgent of the sorted jobs, and those that may share its step."""
    return [job for job in jobs if job.due <= jobs[0].due + BATCHING_SECONDS]
