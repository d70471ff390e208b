"""All that a diffusion transformer's block does between its matrix products and its attention.

Each kernel reads and writes a token's row once, where torch takes up to a dozen passes. A kernel
whose output feeds an FP8 product also scales and rounds the row, while it still has it in
registers. Tensors are (batch, tokens, width), and a modulation vector is (batch, width).
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

FP8_MAX = tl.constexpr(448.0)
MIN_MAGNITUDE = tl.constexpr(1e-12)
"""Keeps a row of zeros from being divided by zero."""


class Rows(NamedTuple):
    """The input of a linear layer."""

    values: Tensor
    scales: Tensor | None = None
    """If the values are in FP8, what each row must be multiplied by: (batch * tokens, 1)."""

    @classmethod
    def empty(cls, like: Tensor, width: int, fp8: bool) -> "Rows":
        shape = *like.shape[:2], width
        if not fp8:
            return cls(like.new_empty(shape))
        scales = like.new_empty(shape[0] * shape[1], 1, dtype=torch.float32)
        return cls(like.new_empty(shape, dtype=torch.float8_e4m3fn), scales)


def add_gated(hidden: Tensor, gate: Tensor, update: Tensor) -> Tensor:
    """Returns `hidden + gate * update`, in the memory of `update`."""
    (batch, tokens, width), lanes = hidden.shape, triton.next_power_of_2(hidden.shape[2])
    _add_gated[tokens, batch](hidden, gate, update, gate.stride(0), width, lanes)
    return update


def modulated_norm(
    hidden: Tensor, shift: Tensor, scale: Tensor, epsilon: float, *, fp8: bool
) -> Rows:
    """Returns `layer_norm(hidden) * (1 + scale) + shift`."""
    batch, tokens, width = hidden.shape
    output, lanes = Rows.empty(hidden, width, fp8), triton.next_power_of_2(width)
    _modulated_norm[tokens, batch](
        hidden, shift, scale, *output, scale.stride(0), epsilon, width, lanes, num_warps=8
    )
    return output


def join_activated(plain: Tensor | None, inner: Tensor | None, *, fp8: bool) -> Rows:
    """Returns `cat([plain, gelu(inner)], -1)`, with GELU's tanh approximation."""
    like = next(each for each in (plain, inner) if each is not None)
    widths = [0 if each is None else each.shape[2] for each in (plain, inner)]
    output, lanes = (
        Rows.empty(like, sum(widths), fp8),
        [triton.next_power_of_2(n or 1) for n in widths],
    )
    _join_activated[(like.shape[0] * like.shape[1],)](
        plain, inner, *output, *widths, *lanes, num_warps=16 if max(lanes) > 4096 else 8
    )
    return output


def norm_and_rotate(
    heads: Tensor, weight: Tensor, epsilon: float, cos: Tensor, sin: Tensor, output: Tensor
) -> None:
    """Writes the RMS norm of each head, turned by the rotary embedding, to `output`.

    `cos` and `sin` are (tokens, head size), and element `i` turns with element `i ^ 1`.
    """
    (batch, tokens, width), size = heads.shape, len(weight)
    _norm_and_rotate[tokens, batch](
        *(heads, weight, cos, sin, output, *heads.stride()[:2], *output.stride()[:2], epsilon),
        HEADS=width // size,
        HEAD_LANES=triton.next_power_of_2(width // size),
        SIZE=size,
    )


@triton.jit
def _row() -> tl.tensor:
    return tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)


@triton.jit
def _fp8_factor(magnitude: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Stores a row's scale, and returns what brings its largest value to the top of FP8's range."""
    magnitude = tl.maximum(magnitude, MIN_MAGNITUDE)
    tl.store(scale, magnitude / FP8_MAX)
    return FP8_MAX / magnitude


@triton.jit
def _add_gated(
    hidden: tl.tensor,
    gate: tl.tensor,
    update: tl.tensor,
    gate_stride: int,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    lanes = tl.arange(0, LANES)
    places, live = _row() * WIDTH + lanes, lanes < WIDTH
    gates = tl.load(gate + tl.program_id(1) * gate_stride + lanes, live).to(tl.float32)
    added = gates * tl.load(update + places, live).to(tl.float32)
    tl.store(update + places, tl.load(hidden + places, live).to(tl.float32) + added, live)


@triton.jit
def _modulated_norm(
    hidden: tl.tensor,
    shift: tl.tensor,
    scale: tl.tensor,
    output: tl.tensor,
    scales: tl.tensor,
    modulation_stride: int,
    epsilon: float,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row, lanes = _row(), tl.arange(0, LANES)
    live, modulation = lanes < WIDTH, tl.program_id(1) * modulation_stride + lanes
    values = tl.load(hidden + row * WIDTH + lanes, live, other=0.0).to(tl.float32)
    centred = tl.where(live, values - tl.sum(values) / WIDTH, 0.0)
    values = centred * tl.rsqrt(tl.sum(centred * centred) / WIDTH + epsilon)
    values *= 1 + tl.load(scale + modulation, live, other=0.0).to(tl.float32)
    values += tl.load(shift + modulation, live, other=0.0).to(tl.float32)
    if scales is not None:
        values *= _fp8_factor(tl.max(tl.abs(values)), scales + row)
    tl.store(output + row * WIDTH + lanes, values.to(output.dtype.element_ty), live)


@triton.jit
def _join_activated(
    plain: tl.tensor,
    inner: tl.tensor,
    output: tl.tensor,
    scales: tl.tensor,
    PLAIN: tl.constexpr,
    INNER: tl.constexpr,
    PLAIN_LANES: tl.constexpr,
    INNER_LANES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    left_lanes, right_lanes = tl.arange(0, PLAIN_LANES), tl.arange(0, INNER_LANES)
    left, right = tl.zeros([PLAIN_LANES], tl.float32), tl.zeros([INNER_LANES], tl.float32)
    if plain is not None:
        left += tl.load(plain + row * PLAIN + left_lanes, left_lanes < PLAIN, other=0.0)
    if inner is not None:
        right += tl.load(inner + row * INNER + right_lanes, right_lanes < INNER, other=0.0)
        # 0.5 * (1 + tanh(x)) is sigmoid(2 * x), which takes one exponential.
        right *= tl.sigmoid(right * (1.5957691216 + 0.0713548163 * right * right))
    if scales is not None:
        magnitude = tl.maximum(tl.max(tl.abs(left)), tl.max(tl.abs(right)))
        factor = _fp8_factor(magnitude, scales + row)
        left, right = left * factor, right * factor
    output += row * (PLAIN + INNER)
    tl.store(output + left_lanes, left.to(output.dtype.element_ty), left_lanes < PLAIN)
    tl.store(output + PLAIN + right_lanes, right.to(output.dtype.element_ty), right_lanes < INNER)


@triton.jit
def _norm_and_rotate(
    heads: tl.tensor,
    weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    output: tl.tensor,
    batch_stride: int,
    token_stride: int,
    output_batch_stride: int,
    output_token_stride: int,
    epsilon: float,
    HEADS: tl.constexpr,
    HEAD_LANES: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    token, batch = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    rows, columns = tl.arange(0, HEAD_LANES)[:, None], tl.arange(0, SIZE)[None, :]
    places, live = rows * SIZE + columns, rows < HEADS
    heads += batch * batch_stride + token * token_stride
    values = tl.load(heads + places, live, other=0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / SIZE + epsilon)
    values *= tl.load(weight + columns).to(tl.float32)
    even, odd = tl.split(tl.reshape(values, [HEAD_LANES, SIZE // 2, 2]))
    turned = tl.reshape(tl.join(-odd, even), [HEAD_LANES, SIZE])
    values *= tl.load(cos + token * SIZE + columns)
    values += turned * tl.load(sin + token * SIZE + columns)
    output += batch * output_batch_stride + token * output_token_stride
    tl.store(output + places, values, live)
