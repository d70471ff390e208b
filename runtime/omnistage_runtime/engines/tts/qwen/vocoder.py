"""The decoder of Qwen3-TTS's codec. Past its first layers, it has Qwen3-Omni's architecture."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.models.qwen3_omni_moe import configuration_qwen3_omni_moe as configuration
from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as modeling

from omnistage_runtime.engines.tts.qwen.checkpoint import CodecDecoderConfig, TtsCheckpoint
from omnistage_runtime.engines.tts.qwen.codec_encoder import load_codebook
from omnistage_runtime.inference.speech.causal_vocoder import CausalVocoder
from omnistage_runtime.inference.speech.code_predictor import NO_CODE
from omnistage_runtime.inference.speech.vocoder import Stream
from omnistage_runtime.inference.weights import Weights


class TtsVocoder(CausalVocoder):
    lookback = 2  # a convolution of three frames precedes the transformer

    def __init__(self, checkpoint: TtsCheckpoint) -> None:
        config, weights = checkpoint.codec.decoder_config, checkpoint.codec_weights("decoder")
        with weights.device:
            model = weights.fill(_modules(config).to(weights.dtype))
        super().__init__(model, config.num_quantizers, checkpoint.acceleration)
        self._codebooks = _codebooks(weights.under("quantizer"), config)
        self._group_indexes = torch.arange(self._groups, device=weights.device)
        latent, size = config.latent_dim, config.hidden_size
        kernel = weights.load(
            "pre_conv.conv.weight", latent, config.codebook_dim, self.lookback + 1
        )
        self._convolution = kernel.mT.flatten(1), weights.load("pre_conv.conv.bias", latent)
        self._input = weights.load_linear("pre_transformer.input_proj", latent, size)
        self._output = weights.load_linear("pre_transformer.output_proj", size, latent)

    def decode(self, batch: Sequence[Stream]) -> list[Tensor]:
        """A stream's `state` is a copy of its state at the end of its reference frames.

        A stream that is given one before its first step starts from there.
        """
        for stream in batch:
            if stream.steps == 0 and stream.state is not None:
                rows = self.state_rows(stream.slot, 0)
                torch.split_with_sizes_copy(stream.state, list(map(len, rows)), out=rows)
        waves = super().decode(batch)
        for stream in batch:
            if stream.stop == stream.reference_frames:
                rows = self.state_rows(stream.slot, stream.steps + 1)
                stream.state = torch.cat(rows)
        return waves

    def _embed(self, codes: Tensor) -> Tensor:
        frames = codes.view(len(codes), -1, self._groups)
        vectors = self._codebooks[self._group_indexes, frames] * (frames != NO_CODE)[..., None]
        hidden = functional.linear(vectors.sum(2).flatten(1), *self._convolution)
        return functional.linear(hidden, *self._input)

    def _widen(self, hidden: Tensor) -> Tensor:
        return functional.linear(hidden, *self._output)


def _modules(sizes: CodecDecoderConfig) -> Any:
    """Qwen3-Omni's modules, with a transformer that is narrower than the convolutions."""
    config = configuration.Qwen3OmniMoeCode2WavConfig(
        **sizes.for_transformers(),
        sliding_window=sizes.sliding_window,
        decoder_dim=sizes.decoder_dim,
        upsample_rates=sizes.upsample_rates,
        upsampling_ratios=sizes.upsampling_ratios,
    )
    transformer = modeling.Qwen3OmniMoeCode2WavTransformerModel._from_config(config)
    config = type(config)(**config.to_dict())
    config.hidden_size, config.num_hidden_layers, config.codebook_size = sizes.latent_dim, 0, 1
    wide = modeling.Qwen3OmniMoeCode2Wav._from_config(config)
    for module in wide.modules():
        if isinstance(module, modeling.Qwen3OmniMoeCausalTransConvNet):
            module.left_pad = 0  # this codec trims only the end of a transposed convolution
    return nn.ModuleDict(
        {"pre_transformer": transformer, "upsample": wide.upsample, "decoder": wide.decoder}
    )


def _codebooks(weights: Weights, config: CodecDecoderConfig) -> Tensor:
    """Each code's vector with its output projection applied: (groups, codes, codebook_dim)."""
    codes, width, tables = config.codebook_size, config.codebook_dim, []
    for name, count in (("rvq_first", 1), ("rvq_rest", config.num_quantizers - 1)):
        part = replace(weights.under(name), dtype=torch.float32)
        projection = part.load("output_proj.weight", width, width // 2, 1)[..., 0]
        for index in range(count):
            codebook = part.under(f"vq.layers.{index}._codebook")
            vectors = load_codebook(codebook, "embedding_sum", codes, width // 2)
            tables.append(functional.linear(vectors, projection))
    return torch.stack(tables).to(weights.dtype)
