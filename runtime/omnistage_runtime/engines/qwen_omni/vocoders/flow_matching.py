"""Qwen2.5-Omni's vocoder: a flow-matching transformer, and then BigVGAN."""

import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers.models.qwen2_5_omni import modeling_qwen2_5_omni as modeling

from omnistage_runtime.engines.qwen_omni.checkpoint import OmniCheckpoint
from omnistage_runtime.engines.qwen_omni.vocoders.dit import DiT
from omnistage_runtime.inference.devices import to_host
from omnistage_runtime.inference.speech.vocoder import Stream, padded_size

GRAPH_BLOCKS = 32, 28, 24, 20, 16, 14, 10, 8, 6, 4, 3
"""The sizes of the CUDA graphs. The largest is first, so that the others fit in its memory pool."""
BATCH_BLOCKS = GRAPH_BLOCKS[0]
"""It bounds the vocoder's memory, and how long a first chunk waits for a running batch."""
BYTES_PER_SAMPLE = 3000
"""The working memory of a batch, for each of its samples."""


class Noise:
    """The noise that stock transformers generates on a CPU after `torch.manual_seed(seed)`."""

    def __init__(self, seed: int, frame_shape: tuple[int, int]) -> None:
        self._generator = torch.Generator().manual_seed(seed)
        self._kept, self._stop = torch.empty(0, *frame_shape), 0

    def of(self, window: range) -> Tensor:
        """The noise of the window's frames. A window never starts or ends before an earlier one."""
        shape = window.stop - self._stop, *self._kept.shape[1:]
        drawn = torch.randn(shape, generator=self._generator)
        self._kept, self._stop = torch.cat([self._kept, drawn])[-len(window) :], window.stop
        return self._kept.flatten(0, 1)


class Qwen25Vocoder:
    """A diffusion transformer and BigVGAN, both of which look ahead, run on overlapping windows.

    Each of the solver's steps looks a block further, so only a window over the whole speech is
    exact. A frame's noise depends on the seed alone, so overlapping windows nearly agree.

    A batch packs the windows of all its streams, each padded to whole blocks, into one dimension.
    """

    context, max_step_frames = 0, sys.maxsize
    ahead_share = 0.5  # two full batches would take longer than a first chunk takes to play

    def __init__(self, checkpoint: OmniCheckpoint, speakers: list[Any]) -> None:
        config, acceleration = checkpoint.config.token2wav_config, checkpoint.acceleration
        weights = replace(checkpoint.weights("token2wav"), dtype=torch.float32)
        model = weights.load_module(modeling.Qwen2_5OmniToken2WavModel, config)
        # bfloat16 has too few digits for this model. float16 has as many as TF32.
        half = checkpoint.dtype != torch.float32 and weights.device.type == "cuda"
        dtype = torch.float16 if half else torch.float32
        self._dit = DiT(model.code2wav_dit_model, speakers, acceleration, dtype)
        self._bigvgan = self._graphed_bigvgan = model.code2wav_bigvgan_model
        self._kernels = acceleration.kernels
        if self._kernels:
            from omnistage_runtime.engines.qwen_omni.vocoders.bigvgan import BigVGAN

            self._bigvgan = BigVGAN(self._bigvgan, dtype)
            self._graphed_bigvgan = acceleration.on_device(self._bigvgan)
        self._graph_blocks = GRAPH_BLOCKS if acceleration.graphs else ()
        self._repeats: int = config.dit_config.repeats
        self._block_rows: int = config.dit_config.block_size
        self._mel_bins: int = config.dit_config.mel_dim
        self._row_samples: int = math.prod(config.bigvgan_config.upsample_rates)
        self.frame_samples = self._repeats * self._row_samples
        self.alignment = self._block_rows // math.gcd(self._block_rows, self._repeats)
        self.lookahead, self._lookback = 2 * self.alignment, 4 * self.alignment

    def reserve(self, slots: int, chunk_frames: int) -> None:
        longest = self._blocks(self._lookback + chunk_frames + self.lookahead)
        # A window that is longer than every graph runs eagerly, beside the graphs' memory.
        blocks = BATCH_BLOCKS + (longest if longest > BATCH_BLOCKS else 0)
        self.working_bytes = BYTES_PER_SAMPLE * blocks * self._block_rows * self._row_samples

    def warm_up(self) -> None:
        for blocks in self._graph_blocks or [1]:
            frames = blocks * self._block_rows // self._repeats
            self.decode([Stream(slot=0, codes=[[0]] * frames, stop=frames)])

    def samples(self, frames: int) -> int:
        return int(frames * self.frame_samples)

    def cost(self, stream: Stream) -> float:
        return self._blocks(len(self._window(stream))) / BATCH_BLOCKS

    def decode(self, batch: Sequence[Stream]) -> list[Tensor]:
        windows = [self._window(stream) for stream in batch]
        *first_blocks, blocks = accumulate((self._blocks(len(w)) for w in windows), initial=0)
        blocks = padded_size(blocks, self._graph_blocks)
        spans = [
            range(first * self._block_rows, first * self._block_rows + len(window) * self._repeats)
            for first, window in zip(first_blocks, windows, strict=True)
        ]
        noise = torch.zeros(blocks * self._block_rows, self._mel_bins)
        rows = torch.zeros(len(noise), 4, dtype=torch.long)  # padding is sequence 0
        for sequence, (stream, window, span) in enumerate(
            zip(batch, windows, spans, strict=True), 1
        ):
            stream.state = stream.state or Noise(stream.seed, (self._repeats, self._mel_bins))
            noise[span.start : span.stop] = stream.state.of(window)
            codes, voices, sequences, positions = rows[span.start : span.stop].T
            frames = torch.tensor([frame[0] for frame in stream.codes[window.start : window.stop]])
            codes[:], positions[:] = (
                frames.repeat_interleave(self._repeats),
                torch.arange(len(span)),
            )
            voices[:], sequences[:] = stream.voice, sequence
        graphed, shape = blocks <= BATCH_BLOCKS, (blocks, self._block_rows, -1)
        mels = self._dit.solve(noise.view(shape), rows.view(shape), graphed=graphed)
        waves = self._synthesize(mels.flatten(0, 1), spans, graphed=graphed)
        return [
            wave[
                self.samples(stream.position - window.start) : self.samples(
                    stream.stop - window.start
                )
            ]
            for wave, stream, window in zip(waves, batch, windows, strict=True)
        ]

    def _synthesize(self, mels: Tensor, spans: list[range], *, graphed: bool) -> list[Tensor]:
        """The samples of each span of mel frames."""
        if not self._kernels:
            return [self._bigvgan(mels[None, span.start : span.stop].mT) for span in spans]
        bounds = torch.arange(len(mels))[:, None] + torch.arange(2)  # padding rows stand alone
        for span in spans:
            bounds[span.start : span.stop] = torch.tensor([span.start, span.stop])
        bigvgan = self._graphed_bigvgan if graphed else self._bigvgan
        waves = to_host(bigvgan(mels, bounds.int().to(mels.device, non_blocking=True))[0])
        return [waves[span.start : span.stop].flatten() for span in spans]

    def _window(self, stream: Stream) -> range:
        start = max(0, stream.position - self._lookback)
        return range(start, min(len(stream.codes), stream.stop + self.lookahead))

    def _blocks(self, frames: int) -> int:
        return math.ceil(frames * self._repeats / self._block_rows)
