"""A vocoder of a causal transformer and causal convolutions, with per-stream state."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omnistage_runtime.inference.acceleration import Acceleration
from omnistage_runtime.inference.convolution import Packing
from omnistage_runtime.inference.devices import to_host
from omnistage_runtime.inference.speech.code_predictor import NO_CODE
from omnistage_runtime.inference.speech.sliding_window import SlidingWindowTransformer
from omnistage_runtime.inference.speech.snake_decoder import SnakeDecoder
from omnistage_runtime.inference.speech.vocoder import Stream, padded_size

GRAPH_FRAMES = 256, 192, 128, 96, 64, 48, 32, 16, 8, 4
"""The sizes of the CUDA graphs. The largest is first, so that the others fit in its memory pool."""
BATCH_FRAMES = 128
"""The most frames in a batch. It bounds the vocoder's memory, and how long a first chunk waits for
a running batch. With more slots than this, throughput matters more: the limit is the largest graph.
"""
LIVE_ACTIVATIONS = 13
"""A batch's memory, as a multiple of its largest tensor. It includes the pool's fragmentation."""


class CausalVocoder(ABC):
    """A sliding-window transformer, then convolutions.

    Each stream keeps its KV cache and its convolutions' history, so its steps join into exactly the
    samples of a single pass. A batch packs the frames of all its streams into one dimension.

    Row 0 of the state is for padding. A slot has two rows in each history, and its steps read one
    and write the other in turn. So a step can be repeated, as a capture or a retry does.
    """

    alignment, lookahead, max_step_frames = 1, 0, 32
    ahead_share = 1.0  # a full batch takes only a few milliseconds
    lookback = 0
    """How many earlier frames `_embed` reads. Before a stream's first, codes are `NO_CODE`."""

    def __init__(self, model: Any, groups: int, acceleration: Acceleration) -> None:
        """`model` has transformers' modules `pre_transformer`, `upsample` and `decoder`."""
        self._groups = groups
        self._like: Tensor = model.pre_transformer.norm.weight
        self._transformer = SlidingWindowTransformer(model.pre_transformer, self.max_step_frames)
        self._decoder = SnakeDecoder(model.upsample, model.decoder, acceleration.kernels)
        self._graphed = acceleration.on_device(self._forward)
        self._graphs = acceleration.graphs
        self._state_rows: dict[int, list[Tensor]] = {}
        self.frame_samples = self._decoder.frame_samples
        self.context = self._transformer.context + self._decoder.context

    @abstractmethod
    def _embed(self, codes: Tensor) -> Tensor:
        """The transformer's input for each row of codes: `lookback` frames, and then its own."""

    def _widen(self, hidden: Tensor) -> Tensor:
        """Turns the transformer's output into the convolutions' input."""
        return hidden

    def reserve(self, slots: int, chunk_frames: int) -> None:
        self._batch_frames = BATCH_FRAMES if slots <= BATCH_FRAMES else GRAPH_FRAMES[0]
        self._graph_frames = [n for n in GRAPH_FRAMES if self._graphs and n <= self._batch_frames]
        self._cache_shapes = [(slots + 1, *shape) for shape in self._transformer.cache_shapes]
        self._history_shapes = [(2 * slots + 2, *shape) for shape in self._decoder.history_shapes]
        state = sum(map(math.prod, [*self._cache_shapes, *self._history_shapes]))
        activations = LIVE_ACTIVATIONS * self._batch_frames * self._decoder.frame_elements
        self.working_bytes = (state + activations) * self._like.itemsize

    def warm_up(self) -> None:
        for frames in self._graph_frames or [1]:
            self._run(np.zeros((frames, self._row_size), np.int64))

    def samples(self, frames: int) -> int:
        return max(0, frames * self.frame_samples - self._decoder.delay)

    def cost(self, stream: Stream) -> float:
        return (stream.stop - stream.position) / self._batch_frames

    def decode(self, batch: Sequence[Stream]) -> list[Tensor]:
        rows = [row for stream in batch for row in self._rows(stream)]
        padded = np.zeros((padded_size(len(rows), self._graph_frames), self._row_size), np.int64)
        padded[: len(rows)] = rows
        # numpy cuts the samples up, because each torch call would wait for the GIL again.
        samples = to_host(self._run(padded)[: len(rows)]).numpy().ravel()
        waves, end = [], 0
        for stream in batch:
            end += (stream.stop - stream.position) * self.frame_samples
            count = self.samples(stream.stop) - self.samples(stream.position)
            waves.append(torch.from_numpy(samples[end - count : end]))
        return waves

    def state_rows(self, slot: int, steps: int) -> list[Tensor]:
        """Flat views of all the state that a stream's next step reads, once it has had `steps`."""
        if (row := _history_row(slot, steps)) not in self._state_rows:
            caches, histories = self._state
            views = [each[slot + 1] for each in caches] + [each[row] for each in histories]
            self._state_rows[row] = [view.flatten() for view in views]
        return self._state_rows[row]

    @property
    def _row_size(self) -> int:
        return len(Packing._fields) + (self.lookback + 1) * self._groups

    @cached_property
    def _state(self) -> tuple[list[Tensor], list[Tensor]]:
        """The KV caches and the histories. They are allocated at first use."""
        zeros: Any = self._like.new_zeros
        return list(map(zeros, self._cache_shapes)), list(map(zeros, self._history_shapes))

    def _run(self, rows: np.ndarray) -> Tensor:
        return self._graphed(torch.from_numpy(rows))[0]

    def _forward(self, rows: Tensor) -> Sequence[Tensor]:
        caches, histories = self._state
        fields = len(Packing._fields)
        packing = Packing(*rows[:, :fields].T.contiguous())
        hidden = self._embed(rows[:, fields:])
        hidden = self._transformer(hidden, packing.positions, packing.sources // 2, caches)
        return (self._decoder(self._widen(hidden), packing, histories).clamp(-1, 1).float(),)

    def _rows(self, stream: Stream) -> list[list[int]]:
        """For each frame of the stream's next step, the fields of `Packing` and then its codes."""
        source = _history_row(stream.slot, stream.steps)
        first, count = stream.position - stream.origin, stream.stop - stream.position
        earliest = stream.position - self.lookback
        codes = [NO_CODE] * (max(0, -earliest) * self._groups)
        codes += chain.from_iterable(stream.codes[max(0, earliest) : stream.stop])
        return [
            [
                *(first + offset, offset, source, source ^ 1 if offset == count - 1 else 0),
                *codes[offset * self._groups : (offset + self.lookback + 1) * self._groups],
            ]
            for offset in range(count)
        ]


def _history_row(slot: int, steps: int) -> int:
    return 2 * (slot + 1) + steps % 2
