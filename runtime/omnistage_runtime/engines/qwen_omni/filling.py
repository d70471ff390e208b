"""Writes prompts to the cache: a long one in pieces, and short ones several at a time.

A pass through the layers costs about the same for one short prompt as for many, and no row takes a
step meanwhile. With a pass each, a crowd that arrives together would starve those already speaking.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from omnistage_runtime.engines.qwen_omni.pages import padded, pages_for
from omnistage_runtime.engines.qwen_omni.transformer import Transformer

PIECE = 1024
"""The most positions in one pass, padding included."""


@dataclass
class Prefix:
    """The transformer's input at the positions before a row's next step."""

    hidden: Tensor
    positions: Tensor
    """Shaped (length, 3)."""
    boosts: Sequence[Tensor] = ()
    """Shaped like `hidden`, and added after the first layers."""
    keep: int | None = None
    """The number of layers after which the state is wanted."""
    kept: list[Tensor] = field(default_factory=list)
    """That state, on the host, in pieces."""
    written: int = 0

    @property
    def whole(self) -> bool:
        return self.written == len(self.hidden)


def share_pass(lengths: Sequence[int]) -> int:
    """How many of the first prefixes go in one pass."""
    for count in range(1, len(lengths)):
        if (count + 1) * max(lengths[: count + 1]) > PIECE:
            return count
    return len(lengths)


def write_pieces(
    transformer: Transformer, cache: Tensor, prefixes: Sequence[Prefix], tables: Sequence[list[int]]
) -> None:
    """Writes the next piece of each prefix to its pages. If it raises, it can be called again.

    A short piece is padded by repeating its last position, which rewrites an entry as it is.
    """
    spans = [range(each.written, min(each.written + PIECE, len(each.hidden))) for each in prefixes]
    longest, width = max(map(len, spans)), pages_for(max(span.stop for span in spans))
    places = torch.tensor([[*span, *[span[-1]] * (longest - len(span))] for span in spans])
    positions = torch.stack([p.positions[own] for p, own in zip(prefixes, places, strict=True)])
    places, states = places.to(cache.device), {}

    def visit(depth: int, hidden: Tensor) -> None:
        for row, prefix in enumerate(prefixes):
            if depth == prefix.keep:
                states[row] = hidden[row, : len(spans[row])].clone()
            if 0 < depth <= len(prefix.boosts):
                hidden[row] += prefix.boosts[depth - 1][places[row]]

    transformer.fill(
        torch.stack([prefix.hidden[own] for prefix, own in zip(prefixes, places, strict=True)]),
        cache,
        transformer.rotation(positions.to(cache.device)),
        places,
        torch.tensor([padded(table, width) for table in tables], device=cache.device),
        visit,
    )
    for row, prefix in enumerate(prefixes):
        if row in states:
            prefix.kept.append(states[row].cpu())
        prefix.written = spans[row].stop
