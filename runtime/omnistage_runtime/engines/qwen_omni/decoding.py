"""The decoding loop of the thinker and the talker.

The device keeps nothing for a request but pages of the cache. A step gets all else from the host,
so any rows can share one, and a row whose pages are gone, through a shortage or with a lost
replica, is rebuilt from its prompt and its output so far.

A fill stops one position short, so that every token is drawn by a step. A step has fixed shapes
and never waits for the host, so that it can be captured.
"""

import asyncio
import logging
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from omnistage_api.engines.qwen import DecoderOptions
from omnistage_runtime.chunk import Chunk
from omnistage_runtime.engines.batch import Batch
from omnistage_runtime.engines.qwen_omni.checkpoint import CheckpointError
from omnistage_runtime.engines.qwen_omni.pages import (
    PAGE,
    Pages,
    pages_for,
    shape_for,
    shapes,
    share_steps,
)
from omnistage_runtime.engines.qwen_omni.transformer import Transformer
from omnistage_runtime.engines.qwen_omni.tuning import Tuning

logger = logging.getLogger(__name__)

PIECE = 1024
"""Positions filled between two steps, so that a long prompt does not stall the other rows."""

Advance = Callable[[Tensor], Tensor]
"""Runs the transformer on one new position of each row: (rows, width) in and out."""
Filling = Generator[None, None, None]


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


class Row(ABC):
    """One request."""

    closed = False

    def close(self) -> None:
        """Call when the request has ended in any way, to free its pages."""
        self.closed = True

    @property
    @abstractmethod
    def length(self) -> int:
        """The positions that must be in the cache before the next step."""

    @property
    @abstractmethod
    def position(self) -> int:
        """The rotary position of the next step. Images make it less than `length`."""

    @property
    @abstractmethod
    def finished(self) -> bool: ...

    @abstractmethod
    def fill(self, write: Callable[[Prefix], Filling]) -> Filling:
        """Makes the prefix and writes it. Each `yield` lets the other rows take a step."""

    @abstractmethod
    def inputs(self) -> Sequence[Tensor]:
        """This row of each input of the step."""

    @abstractmethod
    def accept(self, *outputs: Tensor) -> Chunk | None:
        """Takes this row of each output of the step."""

    def advance(self, result: Sequence[Tensor] | None) -> Chunk | None:
        return None if result is None else self.accept(*result)


class Loop:
    def __init__(
        self,
        transformer: Transformer,
        step: Callable[..., Sequence[Tensor]],
        tuning: Tuning,
        options: DecoderOptions,
        slots: int,
    ) -> None:
        """`step` takes an `Advance`, and then the rows' inputs."""
        self._transformer = transformer
        self._model_step = step
        self._tuning = tuning
        self._slots = slots
        longest = min(options.context_tokens, transformer.longest)
        self._cache = _allocate(transformer, slots * pages_for(longest), options.cache_fraction)
        count = self._cache.shape[1] - 1
        self.context = min(longest, count * PAGE)
        """The most positions that one row can have."""
        logger.info("the cache holds %d positions, %d for one request", count * PAGE, self.context)
        self._pages: Pages[Row] = Pages(count)
        self._fills: dict[Row, Filling] = {}
        self._step = tuning.on_device(self.step)
        self.batch = Batch(self._turn)

    async def warm_up(self, row: Row) -> None:
        """Compiles and captures every shape of step, and then runs the row to its end."""
        if self._tuning.graphs or self._tuning.compiled:
            for shape in shapes(self._slots, pages_for(self.context)):
                await asyncio.to_thread(self._step, *_pack([], [], row, shape))
        with closing(row):
            async for _ in self.batch.run(row):
                pass

    def step(self, places: Tensor, table: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
        """`places` holds each row's length and position, and `table` its pages."""

        def advance(hidden: Tensor) -> Tensor:
            rotation = self._transformer.rotation(places[:, None, 1:].expand(-1, -1, 3))
            return self._transformer.step(hidden, self._cache, rotation, places[:, :1], table)

        return self._model_step(advance, *inputs)

    def _turn(self, rows: Sequence[Row]) -> list[Any]:
        """A step for the rows that are in the cache, and a piece of one fill."""
        pages = self._pages
        for row in [row for row in pages.held if row.closed]:
            pages.release(row)
        results: dict[Row, Any] = {}
        for row in rows:
            self._grow(row)
        self._fills = {row: fill for row, fill in self._fills.items() if row in pages.held}
        self._admit(rows)
        if filling := next((row for row in rows if row in self._fills), None):
            results[filling] = self._fill(filling)

        ready = [row for row in rows if row in pages.held and row not in self._fills]
        for indexes in share_steps([len(pages.held[row]) for row in ready]):
            batch = [ready[index] for index in indexes]
            tables = [pages.held[row] for row in batch]
            shape = shape_for(len(batch), len(tables[-1]))
            outputs = self._step(*_pack(batch, tables, batch[0], shape))
            results |= zip(batch, zip(*outputs, strict=True), strict=False)
        return [results.get(row) for row in rows]

    def _grow(self, row: Row) -> None:
        before = len(self._pages.held.get(row, ()))
        self._pages.grow(row, row.length + 1)
        self._clear(self._pages.held.get(row, [])[before:])

    def _admit(self, rows: Sequence[Row]) -> None:
        pages = self._pages
        waiting = [row for row in rows if row not in pages.held]
        if not waiting or any(row in self._fills for row in rows):
            return
        row = waiting[0]
        while not pages.admit(row, row.length + 1):
            if len(waiting) < len(rows):
                return
            pages.release(next(reversed(pages.held)))  # all holders are waiting for their input
        self._clear(pages.held[row])
        self._fills[row] = row.fill(lambda prefix: self._write(prefix, pages.held[row]))

    def _clear(self, pages: list[int]) -> None:
        """A mask does not hide a NaN that an earlier holder left."""
        if pages:
            self._cache[:, pages] = 0

    def _fill(self, row: Row) -> Exception | None:
        try:
            next(self._fills[row])
        except StopIteration:
            del self._fills[row]
        except Exception as error:
            self._pages.release(row)
            return error
        return None

    def _write(self, prefix: Prefix, pages: list[int]) -> Filling:
        length = len(prefix.hidden)
        for start in range(0, length, PIECE):
            if start:
                yield
            self._write_piece(prefix, pages, slice(start, min(start + PIECE, length)))

    def _write_piece(self, prefix: Prefix, pages: list[int], piece: slice) -> None:
        def between(depth: int, hidden: Tensor) -> Tensor:
            if depth == prefix.keep:
                prefix.kept.append(hidden[0].cpu())
            if 0 < depth <= len(prefix.boosts):
                return hidden + prefix.boosts[depth - 1][piece]
            return hidden

        device = self._cache.device
        last = self._transformer.fill(
            prefix.hidden[None, piece],
            self._cache,
            self._transformer.rotation(prefix.positions[None, piece].to(device)),
            torch.arange(piece.start, piece.stop, device=device)[None],
            torch.tensor([pages[: pages_for(piece.stop)]], device=device),
            between,
        )
        if prefix.keep == len(self._transformer.layers):
            prefix.kept.append(last[0].cpu())


def _pack(
    rows: Sequence[Row], tables: Sequence[list[int]], like: Row, shape: tuple[int, int]
) -> list[Tensor]:
    """A step's inputs. Spare rows have the inputs of `like`, and write to page 0."""
    spare, width = shape[0] - len(rows), shape[1]
    places = [[row.length, row.position] for row in rows] + [[0, 0]] * spare
    table = [pages + pages[:1] * (width - len(pages)) for pages in [*tables, *[[0]] * spare]]
    inputs = [row.inputs() for row in rows] + [like.inputs()] * spare
    return [torch.tensor(places), torch.tensor(table), *map(torch.stack, zip(*inputs, strict=True))]


def _allocate(transformer: Transformer, most: int, fraction: float) -> Tensor:
    """Shaped (layers, pages, positions, 2, heads, size). A CPU commits a page at its first use."""
    like, layers = transformer.final_norm, len(transformer.layers)
    if like.device.type != "cpu":
        backend = torch.get_device_module(like.device)
        backend.empty_cache()
        free, _ = backend.mem_get_info(like.device)
    else:
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    page_bytes = layers * PAGE * math.prod(transformer.entry) * like.element_size()
    count = min(most, int(free * fraction) // page_bytes)
    if count < 1:
        raise CheckpointError(
            f"the weights leave {free >> 20} MiB free, too little for a cache: use a larger "
            "device, or raise cache_fraction"
        )
    cache = like.new_empty(layers, count + 1, PAGE, *transformer.entry)
    cache[:, 0] = 0
    return cache
