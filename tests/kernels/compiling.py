"""Compiles each kernel at the published models' sizes for a card that need not be here.

    python -m tests.kernels.compiling 90 bfloat16

It prints a line for each: the name, and then registers, spilled bytes and shared bytes.
"""

import re
import subprocess
import sys
from functools import partial
from tempfile import NamedTemporaryFile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from omnistage_runtime.inference.block_attention import BlockLayout
from omnistage_runtime.inference.convolution import Filter, Packing, Snake
from omnistage_runtime.inference.kernels import block_attention, modulation
from omnistage_runtime.inference.kernels.anti_aliasing import AntiAliasedSnake, activate
from omnistage_runtime.inference.kernels.attention import attend
from omnistage_runtime.inference.kernels.convolution import convolve, prepend_history
from omnistage_runtime.inference.kernels.grouped_moe import grouped_moe
from omnistage_runtime.inference.kernels.moe import fused_moe
from omnistage_runtime.inference.kernels.pointwise import rms_norm, swiglu
from omnistage_runtime.inference.kernels.prefill_attention import attend_prefill
from omnistage_runtime.inference.kernels.sampler import sample_codes
from omnistage_runtime.inference.paged_attention import (
    AttentionHeads,
    AttentionMetadata,
    PrefillMetadata,
)


def compile_only(kernel, grid, *arguments, **options):
    compiled = kernel.warmup(*arguments, grid=grid, **options)
    with NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = re.search(r"REG:(\d+) STACK:(\d+)", subprocess.check_output(command, text=True))
    print(compiled.name, *usage.groups(), compiled.metadata.shared)


def launch_all(dtype):
    empty, whole = partial(torch.empty, dtype=dtype), partial(torch.empty, dtype=torch.long)
    for queries, cached, normed, page, width in [
        (32, 4, True, 64, 512),  # Qwen3-Omni's thinker, at length
        (16, 8, True, 16, 1),  # its code predictor
        (28, 4, False, 64, 4),  # Qwen2.5-Omni's thinker
    ]:
        heads = AttentionHeads(
            queries, cached, empty(queries + cached, 128) if normed else None, 1e-6
        )
        placed = AttentionMetadata(empty(2, 1, 2, 64), whole(2, 1), whole(2, width), page)
        attend(
            heads, empty(2, 1, queries + 2 * cached, 128), empty(1, page, 2, cached, 128), placed
        )
    for queries, cached, tokens in [(32, 4, 64), (32, 8, 2048)]:
        heads = AttentionHeads(queries, cached, empty(queries + cached, 128), 1e-6)
        columns = [whole(tokens)] * 3
        metadata = PrefillMetadata(empty(1, tokens, 2, 64), *columns, whole(32, 512), ())
        qkv = empty(1, tokens, queries + 2 * cached, 128)
        attend_prefill(heads, qkv, empty(1, 64, 2, cached, 128), metadata)
    swiglu(rms_norm(empty(2, 2048), empty(2048), 1e-6))
    for width, inner, chosen in [(2048, 768, 8), (1024, 384, 6)]:
        experts = empty(128, 2 * inner, width), empty(128, width, inner)
        fused_moe(empty(2, width), empty(2, 128), *experts, chosen, True)
        for tokens in (32, 2048):
            grouped_moe(empty(tokens, width), empty(tokens, 128), *experts, chosen, True)
    for count, top_p in [(2048, 0.8), (3072, 1.0), (8448, 0.8)]:
        sample_codes(empty(2, count), whole(2), whole(2), 0.9, 50, top_p)
    launch_vocoders(dtype)
    launch_flux(dtype)


def launch_flux(dtype):
    hidden, vector = torch.empty(1, 2, 3072, dtype=dtype), torch.empty(1, 3072, dtype=dtype)
    modulation.add_gated(hidden, vector, hidden)
    modulation.norm_and_rotate(hidden, vector[0, :128], 1e-6, *torch.empty(2, 2, 128), hidden)
    for fp8 in (False, True):
        modulation.modulated_norm(hidden, vector, vector, 1e-6, fp8=fp8)
        modulation.join_activated(hidden, hidden.repeat(1, 1, 4), fp8=fp8)
    modulation.join_activated(hidden, None, fp8=True)


def launch_vocoders(dtype):
    empty, single = partial(torch.empty, dtype=dtype), torch.empty
    packing, snake = Packing(*single(4, 2, dtype=torch.long)), Snake(empty(96), empty(96))
    prepend_history(empty(2, 1920, 96), empty(2, 54, 96), packing, snake, 555)
    convolve(empty(2, 1974, 96), Filter(empty(96, 7, 96), empty(96), 9), snake)
    windows, hidden = single(2, 2, dtype=torch.int32), single(2, 5, 768)
    conv = Filter(empty(768, 11, 768), single(768), 5)
    convolve(empty(2, 5, 768), conv, residual=hidden, windows=windows)
    params = AntiAliasedSnake(single(12), Snake(single(768), single(768)), single(12))
    activate(hidden, params, windows, dtype)
    block_attention.add_and_norm(single(2, 24, 1024), empty(2, 24, 1024), single(3, 1024))
    layout = BlockLayout(single(2, 24, dtype=torch.int32), single(2, 24, 64), single(2, 24, 64))
    block_attention.attend(empty(2, 24, 3072), layout, 1, 0)


if __name__ == "__main__":
    card = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", int(sys.argv[1]), 32),
    )
    triton.runtime.driver.set_active(card)
    triton.JITFunction.__getitem__ = lambda kernel, grid: partial(compile_only, kernel, grid)
    launch_all(getattr(torch, sys.argv[2]))
