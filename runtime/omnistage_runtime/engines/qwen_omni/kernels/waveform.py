"""The vocoder's activation, with the bias before it and the padding after it, in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from omnistage_runtime.engines.qwen_omni.waveform import Snake

BLOCK = 2048


def snake(hidden: Tensor, values: Snake, zeros: int) -> Tensor:
    rows, samples, channels = hidden.shape
    output = hidden.new_empty(rows, zeros + samples, channels)
    _snake[triton.cdiv(output.stride(0), BLOCK), rows](
        hidden.contiguous(),
        *values,
        output,
        zeros * channels,
        output.stride(0),
        CHANNELS=channels,
        BLOCK=BLOCK,
        num_warps=8,
    )
    return output


@triton.jit
def _snake(
    hidden: tl.tensor,
    bias: tl.tensor,
    frequency: tl.tensor,
    gain: tl.tensor,
    output: tl.tensor,
    zeros: int,
    length: int,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`zeros` and `length` count the numbers in a row of the output."""
    row, places = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    channels, given = places % CHANNELS, (places >= zeros) & (places < length)
    value = tl.load(hidden + row * (length - zeros) + places - zeros, given, other=0.0)
    value = value.to(tl.float32) + tl.load(bias + channels).to(tl.float32)
    sine = tl.sin(value * tl.load(frequency + channels).to(tl.float32))
    value += tl.load(gain + channels).to(tl.float32) * sine * sine
    tl.store(output + row * length + places, tl.where(given, value, 0.0), places < length)
