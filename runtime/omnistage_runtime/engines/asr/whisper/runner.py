"""Schedules Whisper's passes on the device: encoding, decoding and alignment.

In each step, the most urgent waiting windows are encoded together, encoded windows join the
decoder's batch, and every window in that batch gains a few tokens.
"""

from typing import Any

import numpy as np
from torch import Tensor

from omnistage_runtime import EngineConfig
from omnistage_runtime.engines.asr.jobs import Job, due_now, first_within
from omnistage_runtime.engines.asr.whisper.alignment import attention_map
from omnistage_runtime.engines.asr.whisper.decoder import BatchDecoder, DecodeJob, row_bytes
from omnistage_runtime.engines.asr.whisper.encoder import MIN_CLIP_FRAMES, Encoding, WhisperEncoder
from omnistage_runtime.engines.asr.whisper.network import WhisperNetwork
from omnistage_runtime.engines.asr.whisper.vocabulary import Vocabulary
from omnistage_runtime.inference.devices import disable_cudnn_attention

ENCODER_WINDOWS = 8
"""An accelerator is busy with this many. A CPU is with one, and more would delay the decoder."""
LIVE_ACTIVATIONS = 48
"""The working memory, as a multiple of the output of the encoder's largest pass."""
MIN_WORKING_BYTES = 2**30
"""The graphs' samples, spectra and logits take as much memory for a narrow model as a wide one."""
MAX_ROWS, MAX_CPU_ROWS, ROWS_PER_SLOT = 64, 8, 8
MAX_CPU_CACHE_BYTES = 256 * 2**20


class EncodeJob(Job[Encoding]):
    def __init__(self, samples: np.ndarray, frames: int, delay: float) -> None:
        super().__init__(delay)
        self.samples, self.frames = samples, frames


class AlignJob(Job[np.ndarray]):
    def __init__(self, encoded: Tensor, tokens: list[int], frames: int, delay: float) -> None:
        super().__init__(delay)
        self.encoded, self.tokens, self.frames = encoded, tokens, frames


class WhisperRunner:
    def __init__(
        self,
        network: WhisperNetwork,
        extractor: Any,
        vocabulary: Vocabulary,
        heads: list[list[int]],
        config: EngineConfig,
    ) -> None:
        self._network, self._vocabulary, self._heads = network, vocabulary, heads
        self._config = config
        self._on_cpu = network.device.type == "cpu"
        self._decoder: BatchDecoder | None = None
        windows = 1 if self._on_cpu else ENCODER_WINDOWS
        self._encoder_budget: int = windows * network.config.max_source_positions
        self._encoder = WhisperEncoder(network, extractor, vocabulary, self._encoder_budget)
        if not self._on_cpu:
            rows = min(MAX_ROWS, ROWS_PER_SLOT * config.max_concurrency)
            config.cache_bytes = rows * row_bytes(network)
            frame_bytes = network.config.d_model * network.dtype.itemsize
            activations = LIVE_ACTIVATIONS * self._encoder_budget * frame_bytes
            config.working_bytes = max(MIN_WORKING_BYTES, activations)
            disable_cudnn_attention()

    def step(self, jobs: list[Job[Any]]) -> dict[Job[Any], object]:
        if (decoder := self._decoder) is None:
            self._encoder.capture()
            decoder = self._decoder = self._make_decoder()
        decodes, due = [job for job in jobs if isinstance(job, DecodeJob)], due_now(jobs)
        results: dict[Job[Any], object] = {}
        try:
            decoder.keep_only(set(decodes))
            waiting = [job for job in decodes if job not in decoder.jobs]
            if admitted := waiting[: decoder.rows - len(decoder.jobs)]:
                decoder.admit(admitted)
            if decoder.jobs:
                results.update(decoder.advance().items())
        except BaseException:
            decoder.keep_only(())  # a retry must not find a row half written
            raise
        for job in due:
            if isinstance(job, AlignJob):
                arguments = job.encoded, job.tokens, job.frames
                results[job] = attention_map(self._network, self._heads, *arguments)
        # On a CPU, results do not wait for a slow encoder pass. And while windows as urgent are
        # waiting for rows, encoding more would only fill memory.
        backlog = set(waiting[len(admitted) :]).intersection(due)
        if not (results and self._on_cpu) and len(backlog) < ENCODER_WINDOWS:
            encodes = [job for job in due if isinstance(job, EncodeJob)]
            if batch := first_within(encodes, _pass_frames, self._encoder_budget):
                clips, frames = [job.samples for job in batch], [job.frames for job in batch]
                results.update(zip(batch, self._encoder.encode(clips, frames), strict=True))
        return results

    def _make_decoder(self) -> BatchDecoder:
        """Runs in the first step, by when the runtime has set the cache's share of the device."""
        size = row_bytes(self._network)
        on_cpu = min(MAX_CPU_ROWS, MAX_CPU_CACHE_BYTES // size)
        rows = on_cpu if self._on_cpu else self._config.cache_bytes // size
        return BatchDecoder(self._network, self._vocabulary, max(1, rows))


def _pass_frames(job: EncodeJob) -> int:
    return max(job.frames, MIN_CLIP_FRAMES)
