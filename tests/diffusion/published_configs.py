"""The published configs of Z-Image, FLUX.2, Wan 2.1 I2V and Wan 2.2 TI2V-5B.

Each gives only the values that differ from its class's defaults. The unit tier narrows them, and
tests/checkpoints builds them whole, to compare their counts of parameters with the published ones.
"""

import diffusers
import transformers

_QWEN3 = {"vocab_size": 151936, "num_hidden_layers": 36, "num_attention_heads": 32}
_QWEN3 |= {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 40960}
_QWEN3["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e6}
_MISTRAL_SMALL = {
    "tie_word_embeddings": False,
    "text_config": {
        **{"model_type": "mistral", "vocab_size": 131072, "num_hidden_layers": 40},
        **{"hidden_size": 5120, "intermediate_size": 32768, "head_dim": 128},
        **{"num_attention_heads": 32, "num_key_value_heads": 8, "sliding_window": None},
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e9},
    },
    "vision_config": {"model_type": "pixtral", "patch_size": 14, "image_size": 1540},
}
_UMT5 = {"vocab_size": 256384, "d_model": 4096, "d_ff": 10240, "num_heads": 64, "num_layers": 24}
_CLIP_H = {"hidden_size": 1280, "intermediate_size": 5120, "num_hidden_layers": 32}
_CLIP_H |= {"num_attention_heads": 16, "patch_size": 14, "projection_dim": 1024}

FLUX_VAE = {
    "block_out_channels": (128, 256, 512, 512),
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    **{"layers_per_block": 2, "latent_channels": 16, "sample_size": 1024},
    **{"scaling_factor": 0.3611, "shift_factor": 0.1159},
    **{"use_quant_conv": False, "use_post_quant_conv": False},
}
_WAN_2_2_VAE = {
    **{"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True},
    **{"patch_size": 2, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16},
    **{"latents_mean": [0.1] * 48, "latents_std": [0.8] * 48},  # These 96 numbers are made up.
}

_FLOW = diffusers.FlowMatchEulerDiscreteScheduler
_FLUX_2 = {
    "vae": (diffusers.AutoencoderKLFlux2, {"sample_size": 1024}),
    "scheduler": (_FLOW, {"shift": 3.0, "use_dynamic_shifting": True}),
}
_WAN = {
    "text_encoder": (transformers.UMT5EncoderModel, _UMT5),
    "scheduler": (
        diffusers.UniPCMultistepScheduler,
        {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 5.0},
    ),
}

COMPONENTS = {
    "z-image": {  # Z-Image-Turbo
        "text_encoder": (
            transformers.Qwen3Model,
            _QWEN3 | {"hidden_size": 2560, "intermediate_size": 9728},
        ),
        "transformer": (diffusers.ZImageTransformer2DModel, {"axes_lens": [1536, 512, 512]}),
        "vae": (diffusers.AutoencoderKL, FLUX_VAE),
        "scheduler": (_FLOW, {"shift": 3.0}),
    },
    "flux2": {  # FLUX.2-dev
        "text_encoder": (transformers.Mistral3ForConditionalGeneration, _MISTRAL_SMALL),
        "transformer": (diffusers.Flux2Transformer2DModel, {}),
        **_FLUX_2,
    },
    "klein": {  # FLUX.2-klein-9B
        "text_encoder": (
            transformers.Qwen3ForCausalLM,
            _QWEN3 | {"hidden_size": 4096, "intermediate_size": 12288},
        ),
        "transformer": (
            diffusers.Flux2Transformer2DModel,
            {"num_attention_heads": 32, "num_single_layers": 24}
            | {"joint_attention_dim": 12288, "guidance_embeds": False},
        ),
        **_FLUX_2,
    },
    "wan-i2v": {  # Wan2.1-I2V-14B-720P
        "image_encoder": (
            transformers.CLIPVisionModelWithProjection,
            _CLIP_H | {"hidden_act": "gelu"},
        ),
        "image_processor": (
            transformers.CLIPImageProcessorPil,
            {"size": {"height": 224, "width": 224}, "do_center_crop": False},
        ),
        "transformer": (
            diffusers.WanTransformer3DModel,
            {"in_channels": 36, "image_dim": 1280, "added_kv_proj_dim": 5120},
        ),
        "vae": (diffusers.AutoencoderKLWan, {}),
        **_WAN,
    },
    "wan-ti2v": {  # Wan2.2-TI2V-5B
        "transformer": (
            diffusers.WanTransformer3DModel,
            {"in_channels": 48, "out_channels": 48}
            | {"num_attention_heads": 24, "num_layers": 30, "ffn_dim": 14336},
        ),
        "vae": (diffusers.AutoencoderKLWan, _WAN_2_2_VAE),
        **_WAN,
    },
}
"""Each component's class and config, by family."""


def construct(component, config):
    if issubclass(component, transformers.PreTrainedModel):
        return component(component.config_class(**config))
    return component(**config)
