"""Applies a denoiser's options for speed and memory: FP8, kernels, compilation and CUDA graphs."""

import importlib.util
import logging
import os
import re
import shutil
from functools import cache
from typing import Any

import diffusers
import torch
from diffusers.models.attention import AttentionModuleMixin

from omnistage_api.engines.diffusion import DenoiserOptions
from omnistage_runtime.engines.diffusion.checkpoint import DiffusersCheckpoint
from omnistage_runtime.engines.diffusion.graphed_forward import GraphedForward
from omnistage_runtime.inference.acceleration import runs_triton

logger = logging.getLogger(__name__)

_FUSED = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_kv": ("add_k_proj", "add_v_proj"),
}
"""Each layer that diffusers' fusion adds, and the layers that it takes the place of."""
_KEPT_WIDE = re.compile(r"norm|_mod\b|modulation|lora_")
"""Modulation layers see one row an image, so FP8 saves them little. Adapters are too narrow."""


def check_optimizations(options: DenoiserOptions, checkpoint: DiffusersCheckpoint) -> None:
    """Refuses an option that the model or the device cannot use, before any weights are loaded."""
    device, model_class = checkpoint.device, checkpoint.class_of(checkpoint.denoisers[0])
    if options.step_cache and "unet" in checkpoint.denoisers:
        raise ValueError("step_cache needs a transformer, and this model has a UNet: remove it")
    if options.step_cache and not checkpoint.family.cacheable:
        raise ValueError(f"diffusers has no step cache for {model_class.__name__}: remove it")
    if options.cuda_graphs and not (checkpoint.family.capturable and device.type == "cuda"):
        raise ValueError("cuda_graphs needs a FLUX model and a CUDA device: remove it")
    if options.fp8_compute:
        _check_fp8_compute(device, checkpoint.dtype)


def _check_fp8_compute(device: torch.device, dtype: torch.dtype) -> None:
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 9):
        raise ValueError("fp8_compute needs a GPU with FP8 units, such as an L4, L40S or H100")
    if dtype != torch.bfloat16:
        raise ValueError("fp8_compute needs the dtype bfloat16")
    if not importlib.util.find_spec("torchao"):
        raise ValueError("fp8_compute needs torchao: use an image that has the extra `fp8`")


def runs_on_kernels(options: DenoiserOptions, checkpoint: DiffusersCheckpoint) -> bool:
    """Whether `flux_blocks.py` runs the model's blocks, which leaves nothing to compile.

    The kernels do not clip their output, as diffusers' blocks do in float16.
    """
    denoiser, device = checkpoint.denoisers[0], checkpoint.device
    return (
        options.triton_kernels
        and checkpoint.class_of(denoiser) is diffusers.FluxTransformer2DModel
        and checkpoint.config_of(denoiser)["attention_head_dim"].bit_count() == 1
        and checkpoint.dtype != torch.float16
        and runs_triton(device)
        and (device.type != "cuda" or _builds_kernels(device))
    )


@cache
def _builds_kernels(device: torch.device) -> bool:
    """Whether Triton can build the kernels for this GPU. It needs a C compiler to launch them."""
    if torch.cuda.get_device_capability(device) < (8, 0):
        return False
    has_compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if has_compiler and importlib.util.find_spec("triton"):
        return True
    logger.warning("Triton or a C compiler is missing, so FLUX.1 runs on diffusers' slower blocks")
    return False


def optimize(model: Any, options: DenoiserOptions, checkpoint: DiffusersCheckpoint) -> None:
    """Also moves the model to its device, which never holds the wide weights of an FP8 model."""
    blocks = [each for each in model.modules() if type(each).__name__ in model._repeated_blocks]
    fused = 0
    for block in blocks:
        if options.fp8_compute:
            block.to(checkpoint.device)
        if options.fuse_projections:
            fused += fuse_projections(block)
        if options.fp8_compute:
            quantize(block)
    if options.fuse_projections and not fused:
        raise ValueError("fuse_projections works only with FLUX and Wan: remove it")
    if options.fp8:
        model.enable_layerwise_casting(torch.float8_e4m3fn, checkpoint.dtype)
    model.to(checkpoint.device)
    if kernels := runs_on_kernels(options, checkpoint):
        from omnistage_runtime.engines.diffusion.flux_blocks import use_kernels

        use_kernels(blocks)
    if options.attention:
        model.set_attention_backend(options.attention)
    if options.step_cache:
        model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=options.step_cache))
    # With static shapes, each new image size stalls a request while it compiles.
    if options.compile and not kernels:
        model.compile_repeated_blocks(dynamic=not options.static_shapes)
    if options.cuda_graphs:
        model.forward = GraphedForward(model.forward, checkpoint.device)


@torch.no_grad()
def fuse_projections(block: torch.nn.Module) -> int:
    """Returns how many attention modules it fused. It frees the weights that diffusers keeps."""
    modules: list[Any] = [m for m in block.modules() if isinstance(m, AttentionModuleMixin)]
    for attention in modules:
        attention.fuse_projections()
        for fused, parts in _FUSED.items():
            for name in parts if hasattr(attention, fused) else ():
                # Not None, which Wan takes to mean that the model has no such projection.
                setattr(attention, name, torch.nn.Module())
    return sum(attention.fused_projections for attention in modules)


def quantize(block: torch.nn.Module) -> None:
    """Makes the block's linear layers multiply in FP8, with a scale for each row of each operand.

    A scale for each token keeps an outlier, or another request in the batch, from costing the other
    tokens their precision. The lower bound keeps a row of zeros from being divided by zero.
    """
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    def is_chosen(layer: torch.nn.Module, name: str) -> bool:
        return isinstance(layer, torch.nn.Linear) and not _KEPT_WIDE.search(name)

    config = Float8DynamicActivationFloat8WeightConfig(
        granularity=PerRow(),
        activation_value_lb=1e-12,
        set_inductor_config=False,  # It would change the settings of every stage in the process.
    )
    quantize_(block, config, filter_fn=is_chosen)
