"""What the scheduler needs of a model, and of each request. An engine subclasses both."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from hashlib import blake2b
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from omnistage_runtime import Chunk, Request
from omnistage_runtime.inference.paged.kv_cache import PAGE_SIZE
from omnistage_runtime.inference.paged.transformer import Transformer

Forward = Callable[[Tensor], Tensor]
"""Runs the transformer on the next token of each sequence: (batch, hidden_size) in and out."""


class DecoderSequence(ABC):
    """One request."""

    seconds_per_step: float | None = None
    """How much speech one decode step is worth, if someone listens to the output as it comes."""
    wants_hidden_states = False
    """If set, `take_hidden_states` is called after the next decode step."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.closed = False
        self.cached_tokens: int | None = None
        """How many tokens the first prefill took from the prefix cache."""
        self._page_hashes: list[bytes] = []
        self._played_until: float | None = None

    def close(self) -> None:
        """Call when the request has ended in any way, so that the scheduler frees its pages."""
        self.closed = True

    @property
    @abstractmethod
    def length(self) -> int:
        """The number of tokens that must be in the KV cache before the next decode step."""

    @property
    @abstractmethod
    def position(self) -> int:
        """The rotary position of the next decode step. Images make it less than `length`."""

    @property
    @abstractmethod
    def finished(self) -> bool: ...

    @abstractmethod
    def positions(self, tokens: range) -> Tensor:
        """The rotary positions of these tokens, shaped (tokens, 3)."""

    @abstractmethod
    def content(self, tokens: range) -> bytes | None:
        """Bytes that tell these tokens from any others, or None if they must not be cached."""

    @abstractmethod
    def accept(self, *outputs: Tensor) -> Chunk | None:
        """Takes this sequence's row of each output of the model's `decode_step`."""

    def take_hidden_states(self, read: Callable[[Tensor], Tensor]) -> None:  # noqa: B027
        """`read` gives the cached hidden states of the tokens at some indexes, up to `length`."""

    def page_hashes(self) -> list[bytes]:
        """For each full page, a hash of the tenant and of all the tokens up to the page's end."""
        hashes = self._page_hashes
        while (end := (len(hashes) + 1) * PAGE_SIZE) <= self.length:
            if (content := self.content(range(end - PAGE_SIZE, end))) is None:
                break
            before = hashes[-1] if hashes else _hash(self.request.tenant.encode())
            hashes.append(_hash(before + content))
        return hashes

    def slack(self, now: float) -> float | None:
        """How long a listener who began at the first output could go on. See `policy.py`."""
        return None if self._played_until is None else self._played_until - now

    def advance(self, result: Sequence[Tensor] | None) -> Chunk | None:
        """The result is None in a step in which this sequence only waited or was prefilled."""
        if result is None:
            self.request.progress(0)  # to wait for other sequences is not to hang
            return None
        self.count_step()
        return self.accept(*result)

    def count_step(self) -> None:
        """Gives the listener one more step's worth of output to play."""
        if self.seconds_per_step:
            self._played_until = (self._played_until or time.monotonic()) + self.seconds_per_step


SequenceType = TypeVar("SequenceType", bound=DecoderSequence)


class DecoderModel(ABC, Generic[SequenceType]):
    """All of a model that surrounds its transformer: embeddings, heads and sampling."""

    transformer: Transformer
    deepstack_layers = 0
    """How many of the first layers have deepstack embeddings added to their output."""
    output_layer: int | None = None
    """The number of layers after which sequences may ask for hidden states."""
    max_steps = 1
    """How many decode steps `decode_step` can run in a row, each on the output of the one before.
    A sequence ignores the steps that follow its end."""

    @abstractmethod
    def embed(self, chunks: Sequence[tuple[SequenceType, range]]) -> list[Tensor]:
        """The transformer's input for each chunk of a prefill pass: (1, tokens, hidden_size).

        If a chunk has deepstack embeddings, they follow along the first dimension.
        """

    @abstractmethod
    def decode_inputs(self, sequences: Sequence[SequenceType], steps: int) -> Sequence[Tensor]:
        """The inputs of `decode_step` for this many steps, with one row for each sequence."""

    @abstractmethod
    def decode_step(self, forward: Forward, *inputs: Any) -> Sequence[Tensor]:
        """Runs on the device. It may be captured, so it must not read a tensor on the host."""

    def sample(
        self, sequences: Sequence[SequenceType], outputs: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        """Runs after `decode_step`, outside its graph. Each sequence accepts one row of this."""
        return outputs


def positions_of(known: Tensor, tokens: range) -> Tensor:
    """The positions of these tokens. Those beyond the `known` ones are text, and count up."""
    beyond = torch.arange(max(tokens.start, len(known)), max(tokens.stop, len(known))) - len(known)
    return torch.cat([known[tokens.start : tokens.stop], known[-1] + 1 + beyond[:, None]])


def _hash(data: bytes) -> bytes:
    return blake2b(data, digest_size=16).digest()
