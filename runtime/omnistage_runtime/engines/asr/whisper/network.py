"""Whisper's layers, and its decoder's pass over a batch, on the weights of transformers' model.

transformers' own passes insist on 30 seconds of audio, and on one position for all rows of a batch.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

SelfAttention = Callable[[int, Tensor, Tensor, Tensor], Tensor]
"""Takes the layer's index, queries, keys and values, each as (rows, heads, positions, size)."""
CrossAttention = Callable[[int, Tensor], Tensor]
"""Takes the layer's index and the queries."""


class WhisperNetwork:
    def __init__(self, model: Any, extractor: Any) -> None:
        self.config = model.config
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self.window_samples: int = extractor.n_samples
        self.frame_samples: int = 2 * extractor.hop_length
        """The encoder gives one frame for this many samples."""
        self.encoder, self.decoder = model.get_encoder(), model.get_decoder()
        self._output = model.get_output_embeddings()

    def cross_kv(self, layer: int, encoded: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the keys and values with which a decoder layer attends to the audio."""
        attention = self.decoder.layers[layer].encoder_attn
        keys, values = attention.k_proj(encoded), attention.v_proj(encoded)
        return _split(attention, keys), _split(attention, values)

    def decode(
        self, tokens: Tensor, positions: Tensor, attend: SelfAttention, listen: CrossAttention
    ) -> Tensor:
        """Runs the decoder's layers. The callbacks hold the KV cache, if there is one."""
        decoder = self.decoder
        hidden: Tensor = decoder.embed_tokens(tokens) + decoder.embed_positions.weight[positions]
        for index, layer in enumerate(decoder.layers):
            qkv = project_qkv(layer.self_attn, layer.self_attn_layer_norm(hidden))
            hidden = hidden + merge_heads(layer.self_attn, attend(index, *qkv))
            cross = layer.encoder_attn
            queries = _split(cross, cross.q_proj(layer.encoder_attn_layer_norm(hidden)))
            hidden = hidden + merge_heads(cross, listen(index, queries))
            hidden = hidden + feed_forward(layer, hidden)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._output(self.decoder.layer_norm(hidden))
        return logits.float()


def attend_causally(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    return scaled_dot_product_attention(queries, keys, values, is_causal=True)


def project_qkv(attention: Any, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    queries, keys, values = (
        _split(attention, projection(hidden))
        for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    return queries, keys, values


def _split(attention: Any, hidden: Tensor) -> Tensor:
    return hidden.view(*hidden.shape[:2], -1, attention.head_dim).transpose(1, 2)


def merge_heads(attention: Any, heads: Tensor) -> Tensor:
    output: Tensor = attention.out_proj(heads.transpose(1, 2).flatten(2))
    return output


def feed_forward(layer: Any, hidden: Tensor) -> Tensor:
    output: Tensor = layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(hidden))))
    return output
