"""The scheduler: gives sequences their KV cache pages, prefills them, and decodes them in batches.

The device keeps nothing for a sequence but its pages, and a decode step gets all else from the
host. So any sequences can share a step. A sequence that has lost its pages, to preemption or with
a lost replica, is prefilled again from its prompt and its output so far. Prefill skips whatever the
prefix cache holds.

Prefill stops one token short of the prompt's end, so that every token is sampled by a decode step.
"""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import Any, Generic

import numpy as np
import torch
from torch import Tensor

from omnistage_runtime import EngineConfig
from omnistage_runtime.inference.acceleration import Acceleration
from omnistage_runtime.inference.batching import ContinuousBatch
from omnistage_runtime.inference.devices import to_host
from omnistage_runtime.inference.overload import OverloadGuard
from omnistage_runtime.inference.paged.allocator import PageAllocator
from omnistage_runtime.inference.paged.buckets import MAX_PREFILL_SEQUENCES, DecodeBuckets
from omnistage_runtime.inference.paged.kv_cache import (
    PAGE_SIZE,
    KvCache,
    memory_beside_weights,
    page_bytes,
    pages_for,
)
from omnistage_runtime.inference.paged.policy import (
    URGENT_SECONDS,
    plan_step,
    share_prefill,
    steps_in_a_row,
)
from omnistage_runtime.inference.paged.prefill import PrefillChunk, Prefiller
from omnistage_runtime.inference.paged.sequence import DecoderModel, SequenceType

logger = logging.getLogger(__name__)

LAUNCH_SECONDS = 0.002
"""How long it takes to pack and launch a decode step."""
MIN_CONTEXT_TOKENS = 1024
"""A KV cache that holds fewer tokens is of no use, so the load fails instead."""
CPU_PREFIX_CACHE_BYTES = 256 * 2**20
"""On a CPU, a page counts against the pod's memory only once it is used. So the unused pages that
stay cached are limited. On an accelerator they may fill the whole KV cache."""


class Scheduler(Generic[SequenceType]):
    def __init__(
        self,
        model: DecoderModel[SequenceType],
        acceleration: Acceleration,
        stage: EngineConfig,
        context_tokens: int,
        cache_fraction: float,
    ) -> None:
        """Call it in `Engine.load`. It tells the runtime how large a KV cache it could use."""
        self._model = model
        self._acceleration = acceleration
        self._stage = stage
        self._cache_fraction = cache_fraction
        config, dtype = model.transformer.config, model.transformer.final_norm.dtype
        self.context_tokens = min(context_tokens, config.max_positions)
        """The most tokens that one sequence can have. A small KV cache lowers it."""
        self._page_bytes = page_bytes(config, dtype, model.output_layer)
        stage.cache_bytes = (
            stage.max_concurrency * pages_for(self.context_tokens) * self._page_bytes
        )
        self._overload = OverloadGuard(stage)
        launch_timeout = LAUNCH_SECONDS if acceleration.graphs else 0
        self.batch = ContinuousBatch(self._step, launch_timeout, self._overload.clear)

    def allocate(self) -> None:
        """Call it in `Engine.warm_up`, when the runtime has set the stage's share of memory."""
        model, acceleration, device = self._model, self._acceleration, self._acceleration.device
        allowed = int(self._cache_fraction * memory_beside_weights(device))
        pages = min(self._stage.cache_bytes, allowed) // self._page_bytes
        if pages * PAGE_SIZE < min(self.context_tokens, MIN_CONTEXT_TOKENS):
            raise torch.OutOfMemoryError(
                f"Its KV cache would hold only {pages * PAGE_SIZE} tokens, with cache_fraction at "
                f"{self._cache_fraction}."
            )
        self.context_tokens = min(self.context_tokens, pages * PAGE_SIZE)
        logger.info(
            "the KV cache takes %.1f GiB and holds %d tokens, up to %d for one request",
            *(pages * self._page_bytes / 2**30, pages * PAGE_SIZE, self.context_tokens),
        )
        config, like = model.transformer.config, model.transformer.final_norm
        self._kv_cache = KvCache(config, like, pages + 1, output_layer=model.output_layer)
        self._kv_cache.zero([0])
        max_idle = CPU_PREFIX_CACHE_BYTES // self._page_bytes if device.type == "cpu" else None
        self._allocator: PageAllocator[SequenceType] = PageAllocator(pages, max_idle)
        self._stage.cache_tokens = PAGE_SIZE * (pages if max_idle is None else min(pages, max_idle))
        max_pages, padded = (
            pages_for(self.context_tokens),
            acceleration.graphs or acceleration.compiled,
        )
        self._buckets = DecodeBuckets(
            self._stage.max_concurrency, max_pages, padded, acceleration.kernels
        )
        self._graphed_decode = acceleration.on_device(self._decode_step)
        self._prefiller = Prefiller(
            model.transformer, self._kv_cache, acceleration, model.deepstack_layers, max_pages
        )

    async def warm_up(self, sequence: SequenceType) -> None:
        """Compiles and captures every bucket, and then runs the sequence to its end."""
        for bucket in self._buckets.every_bucket() if self._buckets.padded else ():
            await asyncio.to_thread(self._graphed_decode, *self._pack([], sequence, bucket))
        if self._acceleration.graphs:
            await asyncio.to_thread(self._prefiller.capture)
        with closing(sequence):
            async for _ in self.batch.run(sequence):
                pass

    def cached_tokens(self, sequence: SequenceType) -> int:
        """How many of a new sequence's tokens the prefix cache holds now. Any thread may ask."""
        return len(self._allocator.cached_pages(sequence.page_hashes())) * PAGE_SIZE

    def _step(self, sequences: Sequence[SequenceType]) -> list[Any]:
        """Runs a prefill pass, a decode step or both, as `plan_step` decides."""
        self._assign_pages(sequences)
        now, ready = time.monotonic(), self._ready(sequences)
        slacks = [sequence.slack(now) for sequence in ready]
        behind = any(slack is not None and slack < URGENT_SECONDS for slack in slacks)
        self._overload.update(now, behind=behind, serving=len(ready))
        admitted = [each for each in sequences if each in self._allocator.allocations]
        plan = plan_step(slacks, prompts_waiting=len(ready) < len(admitted))
        if plan.prefill:
            self._prefill([each for each in admitted if not self._is_ready(each)])
        decoding = self._ready(sequences)
        results = self._decode(decoding) if plan.decode or len(decoding) > len(ready) else {}
        return [results.get(sequence) for sequence in sequences]

    def _ready(self, sequences: Sequence[SequenceType]) -> list[SequenceType]:
        return list(filter(self._is_ready, sequences))

    def _is_ready(self, sequence: SequenceType) -> bool:
        """Whether it is fully prefilled."""
        allocation = self._allocator.allocations.get(sequence)
        return allocation is not None and allocation.computed >= sequence.length

    def _assign_pages(self, sequences: Sequence[SequenceType]) -> None:
        allocator = self._allocator
        for sequence in list(allocator.allocations):
            allocator.publish(sequence, sequence.page_hashes())
            if sequence.closed:
                allocator.release(sequence)
        for sequence in sequences:
            allocator.grow(sequence, self._tokens_needed(sequence))
        for sequence in [each for each in sequences if each not in allocator.allocations]:
            if not self._admit(sequence):
                break
        self._kv_cache.zero(allocator.take_new_pages())

    def _tokens_needed(self, sequence: SequenceType) -> int:
        return min(sequence.length + self._model.max_steps, self.context_tokens)

    def _admit(self, sequence: SequenceType) -> bool:
        allocator = self._allocator
        while not allocator.admit(sequence, self._tokens_needed(sequence), sequence.page_hashes()):
            if not all(other.finished for other in allocator.allocations):
                return False
            allocator.preempt_newest()  # all that have pages are waiting for more input
        return True

    def _prefill(self, waiting: Sequence[SequenceType]) -> None:
        allocations, prefiller = self._allocator.allocations, self._prefiller
        chosen, next_pages = [], set()
        for sequence in waiting[:MAX_PREFILL_SEQUENCES]:
            self._allocator.reuse(sequence, hashes := sequence.page_hashes())
            # If several sequences need the same page, one computes it and the others share it.
            index = allocations[sequence].computed // PAGE_SIZE
            if (key := hashes[index] if index < len(hashes) else sequence) not in next_pages:
                next_pages.add(key)
                chosen.append(sequence)
        computed = [allocations[sequence].computed for sequence in chosen]
        remaining = [sequence.length - n for sequence, n in zip(chosen, computed, strict=True)]
        counts = share_prefill(remaining, prefiller.token_budget, prefiller.alignment)
        work = [
            (s, range(n, n + more))
            for s, n, more in zip(chosen, computed, counts, strict=True)
            if more
        ]
        if work:
            prefiller.run(
                [
                    PrefillChunk(
                        tokens, embeddings, s.positions(tokens), allocations[s].block_table
                    )
                    for (s, tokens), embeddings in zip(work, self._model.embed(work), strict=True)
                ]
            )
        for sequence, tokens in work:
            allocations[sequence].computed = tokens.stop

    def _decode(self, ready: Sequence[SequenceType]) -> dict[SequenceType, Any]:
        results: dict[SequenceType, Any] = {}
        allocations = self._allocator.allocations
        pages = [len(allocations[sequence].block_table) for sequence in ready]
        for indexes in self._buckets.batches(pages):
            batch = [ready[index] for index in indexes]
            bucket = self._buckets.bucket(len(batch), pages[indexes[-1]])
            outputs = self._graphed_decode(*self._pack(batch, batch[0], bucket))
            outputs = self._model.sample(batch, [output[: len(batch)] for output in outputs])
            self.batch.launched.set()
            results |= zip(batch, zip(*map(to_host, outputs), strict=True), strict=True)
            steps = steps_in_a_row(bucket[0], self._model.max_steps)
            for sequence in batch:
                allocations[sequence].computed = sequence.length + steps
        for sequence in ready:
            allocation = allocations[sequence]
            if sequence.cached_tokens is None:
                sequence.cached_tokens = allocation.reused
            if sequence.wants_hidden_states:
                read = partial(self._kv_cache.read_hidden_states, allocation.block_table)
                sequence.take_hidden_states(read)
        return results

    def _pack(
        self, batch: Sequence[SequenceType], template: SequenceType, bucket: tuple[int, int]
    ) -> list[Tensor]:
        """A decode step's inputs. Padding rows copy `template`, and write to page 0."""
        offsets, tables = np.zeros((bucket[0], 2), np.int64), np.zeros(bucket, np.int64)
        for row, sequence in enumerate(batch):
            table = self._allocator.allocations[sequence].block_table
            offsets[row] = sequence.length, sequence.position
            # Pad with the sequence's own page, as a mask would not hide a NaN in another's.
            tables[row, : len(table)], tables[row, len(table) :] = table, table[0]
        steps = steps_in_a_row(bucket[0], self._model.max_steps)
        offsets = offsets[:, None] + np.arange(steps)[:, None]
        # A sequence ends with its context. The steps that follow must stay within its pages.
        offsets[..., 0] = offsets[..., 0].clip(max=self.context_tokens - 1)
        inputs = self._model.decode_inputs([*batch, *[template] * (bucket[0] - len(batch))], steps)
        return [torch.from_numpy(offsets), torch.from_numpy(tables), *inputs]

    def _decode_step(self, offsets: Tensor, tables: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
        """The part that runs on the device.

        `offsets` is (batch, steps, 2): each sequence's length and position at each step.
        """
        transformer, steps = self._model.transformer, iter(offsets.unbind(1))

        def forward(hidden: Tensor) -> Tensor:
            indexes, positions = next(steps)[:, None].unbind(2)
            lengths = () if self._buckets.padded else indexes[:, 0].tolist()
            rotary = transformer.rotary(positions[..., None].expand(-1, -1, 3))
            return transformer.decode(hidden, self._kv_cache, rotary, indexes, tables, lengths)

        return self._model.decode_step(forward, *inputs)
