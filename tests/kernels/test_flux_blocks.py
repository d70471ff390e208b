"""FLUX.1's blocks on our kernels, against their forward passes in diffusers."""

import copy

import diffusers
import pytest
import torch
from torch.nn import functional

from omnistage_runtime.engines.diffusion.flux_blocks import use_kernels
from omnistage_runtime.engines.diffusion.optimizations import fuse_projections
from omnistage_runtime.inference.kernels.modulation import join_activated, modulated_norm
from tests.diffusion import checkpoints
from tests.diffusion.plain import distance
from tests.diffusion.split import SplitPipeline
from tests.kernels.conftest import INTERPRETED


@pytest.mark.parametrize("fused", [False, True])
@torch.no_grad()
def test_a_batch_through_both_kinds_of_block(on_device, dtype, assert_close, fused):
    """Three heads and a width of 48 leave some of every kernel's lanes unused."""
    stock = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=2,
        attention_head_dim=16,
        num_attention_heads=3,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        axes_dims_rope=(4, 6, 6),
    )
    for name, weight in stock.named_parameters():
        if ".attn.norm" in name:
            weight.uniform_(0.5, 1.5)
    model = copy.deepcopy(stock.to(dtype))
    blocks = [*model.transformer_blocks, *model.single_transformer_blocks]
    for block in blocks if fused else ():
        fuse_projections(block)
    use_kernels(blocks)
    rotary = stock.pos_embed(torch.randint(9, (8, 3)))
    inputs = [torch.randn(shape).to(dtype) for shape in ((2, 5, 48), (2, 3, 48), (2, 48))]

    def run(model, image, text, condition):
        for block in (*model.transformer_blocks, *model.single_transformer_blocks):
            text, image = block(image, text, condition, rotary)
        return torch.cat([text, image], 1)

    found = run(model, *inputs)
    assert_close(found, run(stock.double(), *(each.double() for each in inputs)))


def assert_rounded_to_fp8(rows, exact):
    """Each row uses FP8's whole range, and each value keeps three bits after its first."""
    values = rows.values.float().flatten(0, 1)
    assert values[:-1].abs().amax(1).tolist() == [448] * (len(values) - 1)
    restored = (values * rows.scales).view_as(exact)
    if INTERPRETED:  # It loses the carry of a value that rounds up to a power of two.
        mantissas = (exact.flatten(0, 1) / rows.scales).frexp().mantissa.view_as(exact)
        restored = restored.where(mantissas.abs() < 31 / 32, exact)
    torch.testing.assert_close(restored, exact, rtol=2**-4, atol=1e-4)


def test_rows_are_scaled_one_by_one_for_an_fp8_product(on_device):
    """The last row of each input gives zeros, which must not be divided by their size."""
    plain, inner = torch.randn(2, 3, 24), torch.randn(2, 3, 96)
    plain[0, 0] *= 10
    plain[-1, -1] = inner[-1, -1] = 0
    joined = torch.cat([plain, functional.gelu(inner, approximate="tanh")], -1)
    assert_rounded_to_fp8(join_activated(plain, inner, fp8=True), joined)
    assert_rounded_to_fp8(join_activated(plain, None, fp8=True), plain)
    shift, scale = torch.zeros(2, 24), torch.randn(2, 24)
    normed = functional.layer_norm(plain, [24], eps=1e-6) * (1 + scale[:, None])
    assert_rounded_to_fp8(modulated_norm(plain, shift, scale, 1e-6, fp8=True), normed)


@pytest.mark.skipif(not INTERPRETED, reason="the engines are on the CPU")
def test_the_denoiser_runs_on_the_kernels_with_an_adapter(tmp_path):
    folder = checkpoints.build("flux", tmp_path)
    loras = {"ink": {"model": str(folder), "file": "ink.safetensors"}}
    split = SplitPipeline(folder, {"loras": loras, "max_sequence_length": 8}, loras=loras)
    assert "forward" in vars(split.denoiser.models[0].transformer_blocks[0])
    found = split.generate(lora="ink", size="16x16", num_inference_steps=2)
    same = {"width": 16, "height": 16, "num_inference_steps": 2, "max_sequence_length": 8}
    assert distance(found, split.plain(adapter="ink", **same)) <= 1
    assert distance(found, split.plain(**same)) > 1
