"""Runs FLUX.1's blocks on fused Triton kernels, in place of their forward passes in diffusers.

More than a quarter of a step in diffusers goes to norms, rotations, activations and copies.
`torch.compile` removes as much of that as these passes do, but must compile first, and with FP8 it
reads each activation several times. These passes still call the blocks' own linear layers, so
adapters, FP8 storage and the step cache work with them.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from diffusers.models.transformers.transformer_flux import (
    FluxSingleTransformerBlock,
    FluxTransformerBlock,
)
from torch import Tensor
from torch.nn import functional

from omnistage_runtime.inference.kernels.modulation import (
    Rows,
    add_gated,
    join_activated,
    modulated_norm,
    norm_and_rotate,
)

Rotary = tuple[Tensor, Tensor]
_IMAGE, _TEXT = ("to_q", "to_k", "to_v"), ("add_q_proj", "add_k_proj", "add_v_proj")


def use_kernels(blocks: Sequence[Any]) -> None:
    forwards = {FluxTransformerBlock: _double_block, FluxSingleTransformerBlock: _single_block}
    for block in blocks:
        block.forward = partial(forwards[type(block)], block)


def _double_block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Rotary,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    """The text and the image have layers of their own, and share only attention."""
    attention, condition = block.attn, functional.silu(temb)
    text, image = encoder_hidden_states.contiguous(), hidden_states.contiguous()
    batch, count, width = text.shape
    qkv = image.new_empty(3, batch, count + image.shape[1], width)
    streams = [
        (text, block.norm1_context, _projections(attention, "to_added_qkv", _TEXT), slice(count)),
        (image, block.norm1, _projections(attention, "to_qkv", _IMAGE), slice(count, None)),
    ]
    norms = (attention.norm_added_q, attention.norm_added_k), (attention.norm_q, attention.norm_k)
    modulations = []
    for (hidden, norm, layers, span), head_norms in zip(streams, norms, strict=True):
        shift, scale, *later = norm.linear(condition).chunk(6, 1)
        modulations.append(later)
        normed = modulated_norm(hidden, shift, scale, norm.norm.eps, fp8=_take_fp8(*layers))
        *queries_and_keys, values = _project(layers, normed)
        cos, sin = (each[span] for each in image_rotary_emb)
        for heads, each, output in zip(queries_and_keys, head_norms, qkv[:2, :, span], strict=True):
            norm_and_rotate(heads, each.weight, each.eps, cos, sin, output)
        qkv[2, :, span] = values
    attended = _attend(attention, *qkv)
    text_layers = attention.to_add_out, block.norm2_context, block.ff_context
    image_layers = attention.to_out[0], block.norm2, block.ff
    return (
        _finish_stream(text, attended[:, :count].contiguous(), modulations[0], *text_layers),
        _finish_stream(image, attended[:, count:].contiguous(), modulations[1], *image_layers),
    )


def _finish_stream(
    hidden: Tensor, attended: Tensor, modulation: list[Tensor], output: Any, norm: Any, mlp: Any
) -> Tensor:
    """All of a double block that follows attention, for the text or for the image."""
    attention_gate, shift, scale, mlp_gate = modulation
    rows = join_activated(attended, None, fp8=True) if _take_fp8(output) else Rows(attended)
    hidden = add_gated(hidden, attention_gate, _linear(output, rows))
    up, down = mlp.net[0].proj, mlp.net[2]
    inner = _linear(up, modulated_norm(hidden, shift, scale, norm.eps, fp8=_take_fp8(up)))
    activated = join_activated(None, inner, fp8=_take_fp8(down))
    return add_gated(hidden, mlp_gate, _linear(down, activated))


def _single_block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Rotary,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    """Attention and the MLP run side by side, on the text and the image together."""
    attention, count = block.attn, encoder_hidden_states.shape[1]
    hidden = torch.cat([encoder_hidden_states, hidden_states], 1)
    shift, scale, gate = block.norm.linear(functional.silu(temb)).chunk(3, 1)
    layers = _projections(attention, "to_qkv", _IMAGE)
    fp8 = _take_fp8(block.proj_mlp, *layers)
    normed = modulated_norm(hidden, shift, scale, block.norm.norm.eps, fp8=fp8)
    queries, keys, values = _project(layers, normed)
    for heads, norm in ((queries, attention.norm_q), (keys, attention.norm_k)):
        norm_and_rotate(heads, norm.weight, norm.eps, *image_rotary_emb, heads)
    attended, inner = _attend(attention, queries, keys, values), _linear(block.proj_mlp, normed)
    joined = join_activated(attended, inner, fp8=_take_fp8(block.proj_out))
    hidden = add_gated(hidden, gate, _linear(block.proj_out, joined))
    return hidden[:, :count], hidden[:, count:]


def _projections(attention: Any, fused: str, separate: Sequence[str]) -> list[Any]:
    return [
        getattr(attention, name) for name in ([fused] if attention.fused_projections else separate)
    ]


def _project(layers: Sequence[Any], rows: Rows) -> Sequence[Tensor]:
    """Returns the queries, keys and values, from one fused layer or from three."""
    outputs = [_linear(layer, rows) for layer in layers]
    return outputs if len(outputs) == 3 else outputs[0].chunk(3, -1)


def _attend(attention: Any, *qkv: Tensor) -> Tensor:
    queries, keys, values = (each.view(*each.shape[:2], attention.heads, -1) for each in qkv)
    backend = attention.processor._attention_backend
    attended: Tensor = dispatch_attention_fn(queries, keys, values, backend=backend)
    return attended.flatten(2).contiguous()


def _take_fp8(*layers: Any) -> bool:
    """Whether torchao has quantized all of them. One with an adapter rounds its input itself."""
    return all(type(each) is torch.nn.Linear and hasattr(each.weight, "qdata") for each in layers)


def _linear(layer: Any, rows: Rows) -> Tensor:
    values, scales = rows
    output: Tensor
    if scales is None:
        output = layer(values)
    else:
        weight = layer.weight
        product = torch._scaled_mm(
            *(values.flatten(0, 1), weight.qdata.T, scales, weight.scale.T, layer.bias),
            out_dtype=torch.bfloat16,
            use_fast_accum=True,
        )
        output = product.view(*values.shape[:2], -1)
    return output
