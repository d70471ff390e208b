"""The part of a talker that all families share: it samples one frame of codes in each decode step.

Step n reads a row of text and frame n - 1. The transformer gives the first code of frame n.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from omnistage_api.engines.qwen import SamplingTalkerOptions
from omnistage_runtime import Request
from omnistage_runtime.inference.acceleration import Acceleration
from omnistage_runtime.inference.paged.config import DecoderConfig
from omnistage_runtime.inference.paged.sequence import DecoderModel, DecoderSequence, Forward
from omnistage_runtime.inference.paged.transformer import Transformer
from omnistage_runtime.inference.penalties import penalize_repetition
from omnistage_runtime.inference.sampler import sample
from omnistage_runtime.inference.weights import Weights

MAX_SECONDS_PER_TOKEN, SPARE_SECONDS = 1.5, 5
"""No real speech is this slow. A talker that misses its end code is cut off there."""

CodeSampler = Callable[[Tensor, Tensor, Tensor, float, int, float], Tensor]
"""Takes logits, seeds, steps, the temperature, `top_k` and `top_p`. Returns a code for each row."""


@dataclass(frozen=True)
class FrameFormat:
    """How a family's talker begins and ends its speech."""

    frames_per_second: float
    vocabulary: int
    start_frame: list[int]
    """The frame that the first decode step reads."""
    end_codes: tuple[int, ...]
    penalized_codes: tuple[int, ...] = ()
    """The repetition penalty applies to these from the first step."""

    def frame_limit(self, text_tokens: int) -> float:
        return (SPARE_SECONDS + MAX_SECONDS_PER_TOKEN * text_tokens) * self.frames_per_second


class FrameSequence(DecoderSequence):
    """One stretch of speech, and the frames that have been sampled for it."""

    first_step = 0
    """Counts the request's earlier frames, so that no two of its frames share sampling noise."""

    def __init__(self, request: Request, format: FrameFormat) -> None:
        super().__init__(request)
        self.format = format
        self.frame_count = 0
        self.last_frame = format.start_frame
        self.seen_codes = bytearray(format.vocabulary)
        for code in format.penalized_codes:
            self.seen_codes[code] = True

    @property
    def steps_before_end(self) -> int:
        """How many of the next steps must not sample an end code."""
        return 0

    def add_frame(self, codes: list[int]) -> None:
        self.frame_count += 1
        self.last_frame = codes
        self.seen_codes[codes[0]] = True


Speech = TypeVar("Speech", bound=FrameSequence)


class FrameModel(DecoderModel[Speech]):
    format: FrameFormat
    top_k: int
    """With `top_p`, how the model's makers sample a frame's first code."""
    top_p: float

    def __init__(
        self,
        weights: Weights,
        config: DecoderConfig,
        vocabulary: int,
        options: SamplingTalkerOptions,
        acceleration: Acceleration,
    ) -> None:
        self._options = options
        self.transformer = Transformer(weights.under("model"), config, acceleration)
        self.head = weights.load("codec_head.weight", vocabulary, config.hidden_size)
        self._special = torch.zeros(vocabulary, dtype=torch.bool, device=weights.device)
        self._ends = torch.zeros_like(self._special)
        self._sample = _choose_sampler(options, acceleration)

    @abstractmethod
    def step_text(self, sequences: Sequence[Speech], steps: int) -> Tensor:
        """The text that each sequence's next steps read: (batch, steps, ...)."""

    @abstractmethod
    def embed_steps(self, text: Tensor, frames: Tensor) -> Tensor:
        """The transformer's input for decode steps, each a row of text and the previous frame."""

    def decode_inputs(self, sequences: Sequence[Speech], steps: int) -> Sequence[Tensor]:
        ints = [
            [s.request.seed, s.first_step + s.frame_count, s.steps_before_end, *s.last_frame]
            for s in sequences
        ]
        # numpy would give up the GIL for each row that it stacks.
        joined = bytearray().join([each.seen_codes for each in sequences])
        seen = torch.frombuffer(joined, dtype=torch.bool).view(len(sequences), -1)
        return self.step_text(sequences, steps), torch.from_numpy(np.array(ints)), seen

    def decode_step(self, forward: Forward, *inputs: Any) -> Sequence[Tensor]:
        """A sequence's row of the output holds its new frames, end to end."""
        text, ints, seen = inputs
        seeds, counts, before_end, frame = ints[:, 0], ints[:, 1], ints[:, 2:3], ints[:, 3:]
        groups, frames = len(self.format.start_frame), list[Tensor]()
        draws = counts * groups + torch.arange(groups, device=seeds.device)[:, None]
        for step, row in enumerate(text.unbind(1)):
            if step:
                seen, draws = seen.scatter(1, frame[:, :1], True), draws + groups
            hidden = forward(self.embed_steps(row, frame))
            banned = torch.where(self._ends, before_end > step, self._special)
            first = self._first_code(hidden, seen, banned, seeds, draws[0])
            frames.append(frame := self._complete_frame(hidden, first, seeds, draws))
        return (torch.cat(frames, 1),)

    def _first_code(
        self, hidden: Tensor, seen: Tensor, banned: Tensor, seeds: Tensor, steps: Tensor
    ) -> Tensor:
        options, logits = self._options, functional.linear(hidden, self.head).float()
        logits = logits.where(~seen, penalize_repetition(logits, options.repetition_penalty))
        logits = logits.masked_fill(banned, -torch.inf)
        return self._sample(logits, seeds, steps, options.temperature, self.top_k, self.top_p)

    def _complete_frame(
        self, hidden: Tensor, first: Tensor, seeds: Tensor, steps: Tensor
    ) -> Tensor:
        """The whole frame, given its first code. Override it if a frame has several codes."""
        return first[:, None]

    def _ban_codes_from(self, code: int) -> None:
        """Keeps the talker from sampling special codes, which the vocoder cannot read."""
        self._special[code:] = True
        self._ends[list(self.format.end_codes)] = True


def _choose_sampler(options: SamplingTalkerOptions, acceleration: Acceleration) -> CodeSampler:
    if not options.temperature:
        return lambda logits, *_: logits.argmax(-1)
    if acceleration.kernels:
        from omnistage_runtime.inference.kernels.sampler import sample_codes

        return sample_codes
    return acceleration.compile(_sample_codes)


def _sample_codes(
    logits: Tensor, seeds: Tensor, steps: Tensor, temperature: float, top_k: int, top_p: float
) -> Tensor:
    ones = torch.ones(len(logits), device=logits.device)
    return sample(logits, ones * temperature, ones * top_k, ones * top_p, seeds, steps, top_k)
