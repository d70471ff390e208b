"""The configuration files of Qwen3-TTS checkpoints: at the published sizes, and at a small one."""

import json

from tests.qwen.checkpoints import write_tokenizer

LANGUAGES = {"english": 2050, "german": 2053, "chinese": 2055, "beijing_dialect": 2074}
SPEAKERS = {"ryan": 3061, "vivian": 3065, "dylan": 2878}
CODES = {
    "codec_pad_id": 2148,
    "codec_bos_id": 2149,
    "codec_eos_token_id": 2150,
    "codec_think_id": 2154,
    "codec_nothink_id": 2155,
    "codec_think_bos_id": 2156,
    "codec_think_eos_id": 2157,
}


def transformer(hidden, intermediate, layers, heads, kv_heads, head_dim, theta=1e6, epsilon=1e-6):
    return {
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "rope_theta": theta,
        "rms_norm_eps": epsilon,
        "max_position_embeddings": 32768,
    }


def mrope(*sections):
    return {"rope_scaling": {"type": "default", "interleaved": True, "mrope_section": sections}}


UPSAMPLING = {"upsample_rates": [8, 5, 4, 3], "upsampling_ratios": [2, 2], "codebook_size": 2048}
PUBLISHED = {
    "groups": 16,
    "text": {"text_vocab_size": 151936, "text_hidden_size": 2048, **mrope(24, 20, 20)},
    "predictor": transformer(1024, 3072, 5, 16, 8, 128) | {"max_position_embeddings": 65536},
    "speaker_encoder": {},
    "encoder": {"num_quantizers": 32},  # Mimi's defaults
    "decoder": transformer(512, 1024, 8, 16, 16, 64, 1e4, 1e-5)
    | {"codebook_dim": 512, "latent_dim": 1024, "decoder_dim": 1536, "sliding_window": 72}
    | {"max_position_embeddings": 8000},
}
SMALL = {
    "groups": 4,
    "text": {"text_vocab_size": 640, "text_hidden_size": 24, **mrope(4, 2, 2)},
    "predictor": transformer(16, 24, 2, 4, 2, 16, 100),
    "speaker_encoder": {
        "enc_channels": [16, 16, 16, 16, 48],
        "enc_attention_channels": 8,
        "enc_res2net_scale": 2,
        "enc_se_channels": 8,
    },
    "encoder": {
        **dict.fromkeys(["hidden_size", "intermediate_size", "upsample_groups"], 16),
        **dict.fromkeys(["codebook_dim", "vector_quantization_hidden_dimension", "head_dim"], 8),
        **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "num_filters"], 2),
        "num_hidden_layers": 1,
        "num_quantizers": 6,
        "sliding_window": 8,
    },
    "decoder": transformer(16, 24, 2, 2, 2, 16, 100, 1e-5)
    | {"codebook_dim": 16, "latent_dim": 24, "decoder_dim": 64, "sliding_window": 6},
}
SIZES = {
    "1b7": PUBLISHED | {"talker": transformer(2048, 6144, 28, 16, 8, 128)},
    "0b6": PUBLISHED | {"talker": transformer(1024, 3072, 28, 16, 8, 128)},
    "small": SMALL | {"talker": transformer(32, 48, 2, 4, 2, 16, 100)},
    "small 0b6": SMALL | {"talker": transformer(16, 24, 2, 4, 2, 16, 100)},
}


def write_configs(folder, variant, size="small"):
    """Writes all but the weights. The tokenizer has a token for each byte, and few others."""
    sizes, speakers = SIZES[size], SPEAKERS if variant == "custom_voice" else {}
    groups = {"num_code_groups": sizes["groups"]}
    write_tokenizer(folder, 600, patch_size=16)
    config = {
        "model_type": "qwen3_tts",
        "tokenizer_type": "qwen3_tts_tokenizer_12hz",
        "tts_model_type": variant,
        "tts_model_size": "0b6" if "0b6" in size else "1b7",
        "tts_pad_token_id": 601,
        "tts_bos_token_id": 602,
        "tts_eos_token_id": 603,
        "talker_config": {
            **sizes["talker"] | sizes["text"] | groups | CODES,
            "vocab_size": 3072,
            "code_predictor_config": sizes["predictor"] | groups | {"vocab_size": 2048},
            "codec_language_id": LANGUAGES,
            "spk_id": speakers,
            "spk_is_dialect": {name: name == "dylan" and "beijing_dialect" for name in speakers},
        },
    }
    if variant == "base":
        width = {"enc_dim": sizes["talker"]["hidden_size"]}
        config["speaker_encoder_config"] = sizes["speaker_encoder"] | width
    codec = {
        "model_type": "qwen3_tts_tokenizer_12hz",
        "output_sample_rate": 24000,
        "encoder_valid_num_quantizers": sizes["groups"],
        "encoder_config": sizes["encoder"],
        "decoder_config": sizes["decoder"] | UPSAMPLING | {"num_quantizers": sizes["groups"]},
    }
    extractor = {"feature_extractor_type": "EncodecFeatureExtractor", "sampling_rate": 24000}
    (folder / "speech_tokenizer").mkdir(exist_ok=True)
    for name, content in {
        "config.json": config,
        "generation_config.json": {},
        "speech_tokenizer/config.json": codec,
        "speech_tokenizer/preprocessor_config.json": extractor,
    }.items():
        (folder / name).write_text(json.dumps(content))
    for unused in ("chat_template.json", "preprocessor_config.json"):
        (folder / unused).unlink()
    return folder
