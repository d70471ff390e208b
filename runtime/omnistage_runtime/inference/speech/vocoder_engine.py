"""The base class of the code2wav engines: frames in; speech out, in chunks that grow longer."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import AbstractContextManager, aclosing, asynccontextmanager, nullcontext
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from omnistage_api.engines.qwen import Code2WavOptions
from omnistage_runtime import Audio, ChatMeta, Chunk, Engine, Request
from omnistage_runtime.inference.batching import ContinuousBatch
from omnistage_runtime.inference.overload import OverloadGuard, has_deadlines
from omnistage_runtime.inference.speech.vocoder import SAMPLE_RATE, Stream, Vocoder
from omnistage_runtime.inference.speech.vocoder_schedule import (
    Demand,
    choose_batch,
    chunk_frames,
    cut_short,
)


class VocodedMeta(ChatMeta, frozen=True, kw_only=True):
    frames: int
    """How many frames have been vocoded so far. A replica that takes over resumes from there."""


@dataclass(eq=False)
class VocoderJob:
    """Decodes a stream up to frame `stop`, in one step or several."""

    stream: Stream
    stop: int
    max_step_frames: int
    dry_at: float | None
    """When the listener will have played all that was sent. None before the first chunk."""
    waves: list[np.ndarray] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._plan_step()

    @property
    def finished(self) -> bool:
        return self.stream.position == self.stop

    def advance(self, samples: Tensor | None) -> Chunk | None:
        if samples is None:
            return None
        self.waves.append(samples.numpy())
        self.stream.position = self.stream.stop
        self.stream.steps += 1
        self._plan_step()
        if not self.finished:
            return None
        wave = np.concatenate(self.waves) if len(self.waves) > 1 else self.waves[0]
        return Chunk(audio=Audio(wave, SAMPLE_RATE))

    def _plan_step(self) -> None:
        self.stream.stop = min(self.stop, self.stream.position + self.max_step_frames)


class VocoderEngine(Engine, resumes=True):
    """A subclass calls `serve_with` in `load`, and defines `add_frames`."""

    def add_frames(self, stream: Stream, chunk: Chunk) -> None:
        """Adds what a chunk from the talker holds to the stream."""
        raise NotImplementedError

    def serve_with(self, vocoder: Vocoder, device: torch.device, options: Code2WavOptions) -> None:
        self.vocoder = vocoder
        self.paced = has_deadlines(device)
        block = vocoder.alignment
        self.first_chunk_frames, self.max_chunk_frames = (
            block * max(1, round(seconds * SAMPLE_RATE / vocoder.frame_samples / block))
            for seconds in (options.first_chunk_seconds, options.chunk_seconds)
        )
        slots = self.config.max_concurrency
        vocoder.reserve(slots, self.max_chunk_frames)
        self.config.working_bytes = vocoder.working_bytes
        self._free_slots: asyncio.LifoQueue[int] = asyncio.LifoQueue()
        for slot in range(slots):
            self._free_slots.put_nowait(slot)
        # On a CUDA stream of its own, the vocoder overlaps with a colocated talker's steps.
        self._cuda_stream = None
        if device.type == "cuda":
            self._cuda_stream = torch.cuda.Stream(priority=-1)  # type: ignore[no-untyped-call]
            torch.cuda.synchronize()  # the weights were written on the default stream
        self._overload = OverloadGuard(self.config)
        self.batch = ContinuousBatch(self._step, on_idle=self._overload.clear)

    async def warm_up(self) -> None:
        await asyncio.to_thread(self._warm_up)

    async def generate(
        self, request: Request, inputs: AsyncIterator[Chunk]
    ) -> AsyncIterator[Chunk]:
        async with aclosing(self.vocode_stream(request, inputs)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def vocode_stream(
        self, request: Request, inputs: AsyncIterator[Chunk], speed: float = 1
    ) -> AsyncGenerator[Chunk]:
        """`speed` is how fast the audio will be played, which decides its deadlines."""
        start = VocodedMeta.from_chunk(request.delivered[-1]).frames if request.delivered else 0
        dry_at = time.monotonic() if start else None  # a resumed listener may have run dry already
        async with self._open(request.seed, start) as stream:
            async for chunk in inputs:
                self.add_frames(stream, chunk)
                if start < stream.reference_frames:  # decoded while the talker is still prefilling
                    await self.decode_reference(stream, request.tenant)
                    start = stream.reference_frames
                while stop := self._ready_chunk_end(stream, start, dry_at):
                    audio = await self._vocode(stream, start, stop, dry_at)
                    dry_at = max(dry_at or 0, time.monotonic()) + audio.seconds / speed
                    yield Chunk(audio=audio, meta=VocodedMeta(frames=stop).to_dict())
                    start = stop
            if start < (stop := len(stream.codes)):
                meta = VocodedMeta(frames=stop, finish_reason="length" if stream.cut_off else None)
                audio = await self._vocode(stream, start, stop, dry_at)
                yield Chunk(audio=audio, meta=meta.to_dict())

    async def decode_reference(self, stream: Stream, tenant: str) -> None:
        """Brings a new stream to the end of its reference frames, whose samples are discarded."""
        await self._vocode(stream, 0, stream.reference_frames, None)

    @asynccontextmanager
    async def _open(self, seed: int, start: int) -> AsyncIterator[Stream]:
        """A cancelled stream's step may still be running, but it ends before the next one's."""
        origin = max(0, start - self.vocoder.context)
        slot = await self._free_slots.get()
        try:
            yield Stream(slot=slot, seed=seed, origin=origin, position=origin)
        finally:
            self._free_slots.put_nowait(slot)

    def _ready_chunk_end(self, stream: Stream, start: int, dry_at: float | None) -> int | None:
        """The end of the chunk that begins at `start`, or None if it must wait for more frames."""
        vocoder, ready = self.vocoder, len(stream.codes) - self.vocoder.lookahead
        sent = vocoder.samples(max(0, start - stream.reference_frames)) / vocoder.frame_samples
        stop = start + chunk_frames(
            sent, self.first_chunk_frames, self.max_chunk_frames, vocoder.alignment
        )
        if self.paced and dry_at is not None:
            stop = cut_short(start, stop, ready, vocoder.alignment, dry_at - time.monotonic())
        # Speech that was cut off ends with a chunk that says so.
        return stop if ready >= stop and not stream.cut_off else None

    async def _vocode(self, stream: Stream, start: int, stop: int, dry_at: float | None) -> Audio:
        if stream.position < start:  # rebuilds a lost replica's state, and discards the samples
            await self._vocode(stream, stream.position, start, dry_at)
        job = VocoderJob(stream, stop, self.vocoder.max_step_frames, dry_at)
        async with aclosing(self.batch.run(job)) as chunks:
            audio = (await anext(chunks)).audio
        assert audio is not None
        return audio

    def _on_own_stream(self) -> AbstractContextManager[None]:
        return nullcontext() if self._cuda_stream is None else torch.cuda.stream(self._cuda_stream)

    def _warm_up(self) -> None:
        with self._on_own_stream():
            self.vocoder.warm_up()
        if self._cuda_stream is not None:
            self._cuda_stream.synchronize()
            torch.cuda.empty_cache()  # each graph was first run outside its memory pool

    def _step(self, jobs: Sequence[VocoderJob]) -> list[Tensor | None]:
        """Decodes the most urgent jobs that fit in a batch. The others get None, and wait."""
        now = time.monotonic()
        demands = [
            Demand(None if job.dry_at is None else job.dry_at - now, self.vocoder.cost(job.stream))
            for job in jobs
        ]
        # It is this stage that is behind only if it never runs out of work, which clears the guard.
        behind = self.paced and any((each.buffered or 0) < 0 for each in demands)
        serving = self.config.max_concurrency - self._free_slots.qsize()
        self._overload.update(now, behind=behind, serving=serving)
        batch = choose_batch(demands, self.vocoder.ahead_share)
        with self._on_own_stream():
            waves = self.vocoder.decode([jobs[index].stream for index in batch])
        decoded = dict(zip(batch, waves, strict=True))
        return [decoded.get(index) for index in range(len(jobs))]
