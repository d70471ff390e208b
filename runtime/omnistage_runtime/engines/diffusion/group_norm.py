"""Speeds up an image VAE on a GPU, where half its time goes to torch's group norm.

That norm gives each group to one thread block, so a single image keeps only 32 of them busy. It
also turns a channels-last tensor back to channels-first, so every convolution transposes twice.
Batch norm's kernels have neither fault, and a group's statistics follow from its channels'.
"""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional


def use_channels_last(module: nn.Module) -> None:
    module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    for each in module.modules():
        if type(each) is nn.GroupNorm:
            each.forward = partial(_group_norm, each)  # type: ignore[method-assign]


def _group_norm(norm: nn.GroupNorm, images: Tensor) -> Tensor:
    if len(images) != 1:
        return nn.GroupNorm.forward(norm, images)
    statistics = torch.batch_norm_stats(images, norm.eps)  # in float32, whatever the input
    means, inverse_deviations = (each.view(norm.num_groups, -1) for each in statistics)
    between, mean = torch.var_mean(means, 1, correction=0, keepdim=True)
    variance = inverse_deviations.pow(-2).mean(1, keepdim=True) + between - norm.eps
    mean, variance = (each.expand_as(means).flatten() for each in (mean, variance))
    weight, bias = norm.weight.float(), norm.bias.float()
    return functional.batch_norm(images, mean, variance, weight, bias, eps=norm.eps)
