"""A language model on the paged KV cache: token ids in, and chunks of text out."""

from array import array
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from omnistage_runtime import Chunk, Request
from omnistage_runtime.inference.acceleration import Acceleration
from omnistage_runtime.inference.detokenizer import Detokenizer
from omnistage_runtime.inference.onednn import linear
from omnistage_runtime.inference.paged.config import DecoderConfig
from omnistage_runtime.inference.paged.sequence import DecoderModel, DecoderSequence, Forward
from omnistage_runtime.inference.paged.transformer import Transformer
from omnistage_runtime.inference.sampler import SamplingState, sample_tokens
from omnistage_runtime.inference.weights import MissingWeightError, Weights


class TextSequence(DecoderSequence):
    def __init__(self, request: Request, prompt: Sequence[int], output: Detokenizer) -> None:
        super().__init__(request)
        self.output = output
        self.tokens = array("q", [*prompt, *output.tokens])

    @property
    def length(self) -> int:
        return len(self.tokens) - 1

    @property
    def position(self) -> int:
        return self.length

    @property
    def finished(self) -> bool:
        return self.output.finished

    def positions(self, tokens: range) -> Tensor:
        return torch.arange(tokens.start, tokens.stop)[:, None].expand(-1, 3)

    def content(self, tokens: range) -> bytes:
        return self.tokens[tokens.start : tokens.stop].tobytes()

    def accept(self, *outputs: Tensor) -> Chunk | None:
        self.tokens.append(token := int(outputs[0]))
        self.output.cached_tokens = self.cached_tokens
        self.request.progress(len(self.output.tokens) / self.output.params.max_tokens)
        return self.output.add(token)


TextSequenceType = TypeVar("TextSequenceType", bound=TextSequence)


class TextModel(DecoderModel[TextSequenceType]):
    def __init__(
        self,
        weights: Weights,
        config: DecoderConfig,
        vocabulary: int,
        tied: bool,
        acceleration: Acceleration,
    ) -> None:
        """`tied` says that the output head is the table of embeddings."""
        self.transformer = Transformer(weights.under("model"), config, acceleration)
        self.embeddings, head = _load_tables(weights, (vocabulary, config.hidden_size), tied)
        self._head = acceleration.prepack(head)

    def embed(self, chunks: Sequence[tuple[TextSequenceType, range]]) -> list[Tensor]:
        tokens = array("q")
        for sequence, span in chunks:
            tokens += sequence.tokens[span.start : span.stop]
        ids = torch.frombuffer(tokens, dtype=torch.long).to(self.embeddings.device)
        return list(
            self.embeddings[ids][None].split_with_sizes([len(span) for _, span in chunks], 1)
        )

    def decode_inputs(self, sequences: Sequence[TextSequenceType], steps: int) -> Sequence[Tensor]:
        return (torch.tensor([sequence.tokens[-1] for sequence in sequences]),)

    def decode_step(self, forward: Forward, *inputs: Any) -> Sequence[Tensor]:
        (tokens,) = inputs
        return (self.logits(forward(self.embeddings[tokens])),)

    def logits(self, hidden: Tensor) -> Tensor:
        return linear(hidden, self._head)

    def sample(
        self, sequences: Sequence[TextSequenceType], outputs: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        """Its kernels are launched while the device still runs the step, so they cost little."""
        logits, *others = outputs
        states = [SamplingState.of(each.output, each.request.seed) for each in sequences]
        return sample_tokens(logits, states), *others


def _load_tables(weights: Weights, shape: tuple[int, int], tied: bool) -> tuple[Tensor, Tensor]:
    """The embeddings and the output head.

    A tied checkpoint may store the one table under either name. If it stores two that differ, as
    after a fine-tune or a merge, both are used, as transformers does.
    """
    names = "model.embed_tokens.weight", "lm_head.weight"
    tables = []
    for name in names[:1] if tied and weights.read is None else names:
        try:
            tables.append(weights.load(name, *shape))
        except MissingWeightError:
            if not tied or (name == names[-1] and not tables):
                raise
    return tables[0], tables[0] if tied and torch.equal(tables[0], tables[-1]) else tables[-1]
