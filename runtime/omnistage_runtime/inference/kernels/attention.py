"""Paged attention for decoding: one new token of each sequence, straight from the KV cache.

A program serves one KV head of one sequence. It applies the norm and the rotary embedding to the
new heads, writes the new key and value to the cache, and reads the old ones. A long sequence is
split over several programs, as in flash-decoding, and `_merge` joins their results.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from omnistage_runtime.inference.paged_attention import AttentionHeads, AttentionMetadata

PAGES_PER_SPLIT, MAX_SPLITS = 4, 32
PROGRAMS = 512
"""Sequences are split until there are about this many programs."""


def attend(
    heads: AttentionHeads, qkv: Tensor, kv_cache: Tensor, metadata: AttentionMetadata
) -> Tensor:
    batch, head_dim = len(qkv), qkv.shape[-1]
    splits = min(
        triton.next_power_of_2(triton.cdiv(metadata.block_tables.shape[1], PAGES_PER_SPLIT)),
        triton.next_power_of_2(triton.cdiv(PROGRAMS, batch * heads.kv_heads)),
        MAX_SPLITS,
    )
    output = qkv.new_empty(batch, 1, heads.query_heads * head_dim)
    partial_outputs = softmax_stats = None
    if splits > 1:
        partial_outputs = output.new_empty(
            batch, heads.query_heads, splits, head_dim, dtype=torch.float32
        )
        softmax_stats = output.new_empty(batch, heads.query_heads, splits, 2, dtype=torch.float32)
    _attend[batch, heads.kv_heads, splits](
        qkv.contiguous(),
        heads.qk_norm,
        metadata.rotary,
        metadata.indexes,
        metadata.block_tables,
        kv_cache,
        output if partial_outputs is None else partial_outputs,
        softmax_stats,
        heads.epsilon,
        metadata.rotary.stride(0),
        metadata.indexes.stride(0),
        metadata.block_tables.stride(0),
        QUERY_HEADS=heads.query_heads,
        KV_HEADS=heads.kv_heads,
        LANES=max(16, triton.next_power_of_2(heads.group_size)),  # the least that `tl.dot` takes
        HEAD_DIM=head_dim,
        PAGE_SIZE=kv_cache.shape[1],
        num_stages=2,
        num_warps=4 if kv_cache.shape[1] > 16 else 1,  # a code predictor has one small page
    )
    if partial_outputs is not None and softmax_stats is not None:
        merge_splits(partial_outputs, softmax_stats, output)
    return output


def merge_splits(partial_outputs: Tensor, softmax_stats: Tensor, output: Tensor) -> None:
    """`partial_outputs` is (tokens, query heads, splits, head_dim)."""
    tokens, heads, splits, head_dim = partial_outputs.shape
    _merge[(tokens * heads,)](
        partial_outputs, softmax_stats, output, SPLITS=splits, HEAD_DIM=head_dim
    )


@triton.jit
def _attend(
    qkv: tl.tensor,
    qk_norm: tl.tensor,
    rotary: tl.tensor,
    indexes: tl.tensor,
    table: tl.tensor,
    kv_cache: tl.tensor,
    output: tl.tensor,
    softmax_stats: tl.tensor,
    epsilon: float,
    rotary_stride: int,
    indexes_stride: int,
    table_stride: int,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    LANES: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
) -> None:
    row, head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    splits = tl.num_programs(2)
    qkv += row * (QUERY_HEADS + 2 * KV_HEADS) * HEAD_DIM
    rotary += row * rotary_stride
    table += row * table_stride
    length = tl.load(indexes + row * indexes_stride).to(tl.int32)
    columns, lanes = tl.arange(0, HEAD_DIM)[None, :], tl.arange(0, LANES)[:, None]
    GROUP: tl.constexpr = QUERY_HEADS // KV_HEADS
    ENTRY: tl.constexpr = 2 * KV_HEADS * HEAD_DIM

    query_heads = head * GROUP + tl.minimum(lanes, GROUP - 1)
    queries = norm_and_rotate(qkv, qk_norm, rotary, query_heads, epsilon, HEAD_DIM)
    key = norm_and_rotate(qkv, qk_norm, rotary, QUERY_HEADS + head, epsilon, HEAD_DIM)
    value = tl.load(qkv + (QUERY_HEADS + KV_HEADS + head) * HEAD_DIM + columns)
    kv_cache += head * HEAD_DIM + columns
    entry = (
        kv_cache + (tl.load(table + length // PAGE_SIZE) * PAGE_SIZE + length % PAGE_SIZE) * ENTRY
    )
    tl.store(entry, key, split == 0)
    tl.store(entry + KV_HEADS * HEAD_DIM, value, split == 0)

    # No program reads the new entry back from the cache, which would be a race. Each starts its
    # online softmax from it, so that the maximum is finite, but only the first gives it any weight.
    SCALE: tl.constexpr = HEAD_DIM**-0.5
    maximum = tl.sum(queries.to(tl.float32) * key.to(tl.float32), 1, keep_dims=True) * SCALE
    total = tl.zeros_like(maximum) + (split == 0).to(tl.float32)
    accumulated = total * value.to(tl.float32)
    offsets = tl.arange(0, PAGE_SIZE)
    for index in range(split, tl.cdiv(length, PAGE_SIZE), splits):
        earlier = index * PAGE_SIZE + offsets < length
        entries = kv_cache + (tl.load(table + index) * PAGE_SIZE + offsets[:, None]) * ENTRY
        keys = tl.load(entries, earlier[:, None], other=0.0)
        values = tl.load(entries + KV_HEADS * HEAD_DIM, earlier[:, None], other=0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * SCALE
        scores = tl.where(earlier[None, :], scores, float("-inf"))
        new_maximum = tl.maximum(maximum, tl.max(scores, 1, keep_dims=True))
        probs, rescale = tl.exp(scores - new_maximum), tl.exp(maximum - new_maximum)
        total = total * rescale + tl.sum(probs, 1, keep_dims=True)
        accumulated = accumulated * rescale + tl.dot(
            probs.to(values.dtype), values, input_precision="ieee"
        )
        maximum = new_maximum

    slots = (row * QUERY_HEADS + query_heads) * splits + split
    if softmax_stats is None:
        accumulated /= total
    else:
        tl.store(softmax_stats + 2 * slots, maximum, lanes < GROUP)
        tl.store(softmax_stats + 2 * slots + 1, total, lanes < GROUP)
    tl.store(output + slots * HEAD_DIM + columns, accumulated, lanes < GROUP)


@triton.jit
def norm_and_rotate(
    qkv: tl.tensor,
    qk_norm: tl.tensor,
    rotary: tl.tensor,
    heads: tl.tensor,
    epsilon: float,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    """Loads these heads, normed and rotated. A column pairs with one in the head's other half."""
    HALF: tl.constexpr = HEAD_DIM // 2
    columns = tl.arange(0, HEAD_DIM)[None, :]
    own, pairs = heads * HEAD_DIM + columns, heads * HEAD_DIM + (columns + HALF) % HEAD_DIM
    first = tl.load(qkv + own).to(tl.float32)
    second = tl.load(qkv + pairs).to(tl.float32)
    if qk_norm is not None:
        scale = tl.rsqrt(tl.sum(first * first, 1, keep_dims=True) / HEAD_DIM + epsilon)
        first *= scale * tl.load(qk_norm + own).to(tl.float32)
        second *= scale * tl.load(qk_norm + pairs).to(tl.float32)
    cos = tl.load(rotary + columns % HALF).to(tl.float32)
    sin = tl.load(rotary + HALF + columns % HALF).to(tl.float32)
    rotated = first * cos + second * tl.where(columns < HALF, -sin, sin)
    return rotated.to(qkv.dtype.element_ty)


@triton.jit
def _merge(
    partial_outputs: tl.tensor,
    softmax_stats: tl.tensor,
    output: tl.tensor,
    SPLITS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> None:
    """Joins the online softmaxes of one query head's splits."""
    head, columns = tl.program_id(0), tl.arange(0, HEAD_DIM)
    slots = head * SPLITS + tl.arange(0, SPLITS)
    maxima = tl.load(softmax_stats + 2 * slots)
    rescale = tl.exp(maxima - tl.max(maxima))
    total = tl.sum(rescale * tl.load(softmax_stats + 2 * slots + 1))
    accumulated = tl.sum(
        rescale[:, None] * tl.load(partial_outputs + slots[:, None] * HEAD_DIM + columns[None, :]),
        0,
    )
    tl.store(output + head * HEAD_DIM + columns, accumulated / total)
