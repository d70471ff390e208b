"""The layers of Qwen3-Omni's vocoder that run at up to 24 kHz, where nearly all its time goes.

transformers' modules spend most of that on passes over memory. Here tensors are shaped (rows,
samples, channels), as cuDNN wants them, and every bias and padding is left to the next activation.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

FEWEST_OUTPUTS = 8
"""With fewer channels out, a convolution does not get the tensor cores."""


class Snake(NamedTuple):
    """An activation. Each tensor has a value for each channel."""

    bias: Tensor
    frequency: Tensor
    gain: Tensor


class Convolution(NamedTuple):
    """Causal, and without its bias."""

    snake: Snake
    weight: Tensor
    dilation: int


class Unit(NamedTuple):
    first: Convolution
    snake: Snake
    second: Tensor


class Block(NamedTuple):
    snake: Snake
    stretch: Tensor
    units: list[Unit]


def snake(hidden: Tensor, values: Snake, zeros: int) -> Tensor:
    """Puts `zeros` before each row."""
    hidden = hidden + values.bias
    hidden = hidden + values.gain * (hidden * values.frequency).sin().square()
    return functional.pad(hidden, (0, 0, zeros, 0))


class Waveform:
    def __init__(self, modules: Sequence[Any], kernels: bool) -> None:
        """`modules` are the decoder's, from its first block on."""
        *blocks, activation, last = modules
        self._blocks = []
        owed = torch.zeros_like(blocks[0].block[0].alpha)  # the biases that are yet to be added
        for opening, stretch, *residuals in (block.block for block in blocks):
            block = Block(_load_snake(opening, owed), _laid_out(stretch.conv.weight), [])
            owed = stretch.conv.bias
            for unit in residuals:
                first, second = unit.conv1.conv, unit.conv2.conv
                wide = Convolution(
                    _load_snake(unit.act1, owed), _laid_out(first.weight), unit.conv1.dilation
                )
                between = _load_snake(unit.act2, first.bias)
                block.units.append(Unit(wide, between, second.weight[..., 0].T))
                owed = owed + second.bias
            self._blocks.append(block)
        weight = _laid_out(last.conv.weight.expand(FEWEST_OUTPUTS, -1, -1))
        self._last, self._bias = (
            Convolution(_load_snake(activation, owed), weight, 1),
            last.conv.bias,
        )

        self._snake = snake
        if kernels:
            from omnistage_runtime.engines.qwen_omni.kernels.waveform import snake as kernel

            self._snake = kernel

    def __call__(self, hidden: Tensor) -> Tensor:
        """Gives (rows, samples)."""
        for block in self._blocks:
            rate = block.stretch.shape[-1] // 2
            image = _as_image(self._snake(hidden, block.snake, 0))
            image = functional.conv_transpose2d(image, block.stretch, None, (1, rate), (0, rate))
            hidden = _as_samples(image)
            for unit in block.units:
                inner = self._snake(self._convolve(hidden, unit.first), unit.snake, 0)
                hidden.flatten(0, 1).addmm_(inner.flatten(0, 1), unit.second)
        samples: Tensor = self._convolve(hidden, self._last)[..., 0] + self._bias
        return samples

    def _convolve(self, hidden: Tensor, each: Convolution) -> Tensor:
        padded = self._snake(hidden, each.snake, (each.weight.shape[-1] - 1) * each.dilation)
        image = functional.conv2d(_as_image(padded), each.weight, dilation=(1, each.dilation))
        return _as_samples(image)


def _load_snake(module: Any, bias: Tensor) -> Snake:
    return Snake(bias, module.alpha.exp(), 1 / (module.beta.exp() + module.no_div_by_zero))


def _laid_out(weight: Tensor) -> Tensor:
    return _as_image(weight.mT.contiguous())


def _as_image(samples: Tensor) -> Tensor:
    """One pixel high. Only for images does torch let the channels come last in memory."""
    return samples.mT[:, :, None]


def _as_samples(image: Tensor) -> Tensor:
    return image[:, :, 0].mT.contiguous()
