"""The denoiser's queue: runs waiting requests in batches, and streams each one's output."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from queue import Empty

from omnistage_runtime import Chunk
from omnistage_runtime.engines.diffusion.base import POLL_SECONDS, DiffusionEngine
from omnistage_runtime.engines.diffusion.batching import DenoisingJob, next_batch


class BatchAbandoned(Exception):
    """Stops a batch that has no request left."""


class BatchingEngine(DiffusionEngine):
    """No request is held back to fill a batch: a batch is those that queued during the last one."""

    max_batch_pixels = 0

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.Lock()
        self._waiting: list[DenoisingJob] = []

    def run_batch(self, jobs: list[DenoisingJob]) -> list[Chunk]:
        """Returns each job's result. It runs on the compute thread, and calls `report_step`."""
        raise NotImplementedError

    def submit(self, job: DenoisingJob) -> Iterator[Chunk]:
        """Yields the job's output. While it waits, it reports progress when a running job does."""
        with self._lock:
            self._waiting.append(job)
            turn = self._thread.submit(self._run_from, job)
        try:
            yield from self._read(job)
        except BaseException:
            self._withdraw(job, turn)
            raise

    def _read(self, job: DenoisingJob) -> Iterator[Chunk]:
        seen = self._reports
        while True:
            try:
                output = job.outbox.get(timeout=POLL_SECONDS)
            except Empty:
                if seen != self._reports and not job.started:
                    seen = self._reports
                    job.request.progress(0)
                continue
            if output is None:
                return
            if isinstance(output, BaseException):
                raise output
            yield output

    def _withdraw(self, job: DenoisingJob, turn: Future[None]) -> None:
        job.abandoned = True
        with self._lock:
            if job in self._waiting:
                self._waiting.remove(job)
        # A job that was stopped at a partial image keeps its slot until its next step.
        if job.partial_images and not turn.cancel():
            wait([turn])

    def _run_from(self, first: DenoisingJob) -> None:
        """Does nothing if the job was withdrawn, or has run in an earlier job's batch."""
        with self._lock:
            if first not in self._waiting:
                return
            batch = next_batch(self._waiting, self.max_batch_pixels)
            self._waiting = [job for job in self._waiting if job not in batch]
        self._run_jobs(batch)

    def _run_jobs(self, batch: list[DenoisingJob]) -> None:
        """If a batch fails, as when it needs too much memory, each of its jobs is tried alone."""

        def work() -> list[Chunk]:
            self.report_step(batch, 0)
            return self.run_batch(batch)

        for job in batch:
            job.started = True
        try:
            results = self.compute(batch[0].request, work)
        except BatchAbandoned:
            return
        except BaseException as error:
            if len(batch) == 1:
                batch[0].outbox.put(error)
                return
        else:
            for job, result in zip(batch, results, strict=True):
                job.outbox.put(result)
                job.outbox.put(None)
            return
        for job in batch:
            job.started = False
        for job in batch:
            self._run_jobs([job])

    def report_step(self, batch: list[DenoisingJob], fraction: float) -> None:
        """A cancelled request ends at once. Its batch goes on as long as it has another."""
        for job in batch:
            try:
                if not job.abandoned:
                    self.report_progress(job.request, fraction)
            except BaseException as cancellation:
                job.abandoned = True
                job.outbox.put(cancellation)
        if all(job.abandoned for job in batch):
            raise BatchAbandoned
