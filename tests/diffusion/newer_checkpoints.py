"""Small checkpoints of Z-Image, and of the families that take reference images.

Only widths, depths and vocabularies are cut from the configs in published_configs.py. Kontext and
Qwen-Image-Edit are narrowed from their config files in tests/checkpoints, and only resemble those
here.
"""

import json
from functools import partial

import diffusers
import torch
import transformers
from diffusers.pipelines.flux import pipeline_flux_kontext
from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit, pipeline_qwenimage_edit_plus

from tests.diffusion import checkpoints
from tests.diffusion.checkpoints import SMALL, WIDTH
from tests.diffusion.published_configs import COMPONENTS, FLUX_VAE, construct

SHRINK = 16
VISION_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
CHAT_TEMPLATE = (
    "{% for turn in messages %}<{{ turn.role }}>"
    "{{ turn.content if turn.content is string else turn.content[0].text }}</>{% endfor %}"
)

_VAE = {
    "block_out_channels": (8,) * 4,
    "layers_per_block": 1,
    "norm_num_groups": 2,
    "sample_size": 64,
}
_LANGUAGE = {"vocab_size": 264, "num_key_value_heads": 2, "head_dim": 8, **SMALL}
_NARROW = {
    "AutoencoderKL": _VAE,
    "AutoencoderKLFlux2": _VAE,
    "AutoencoderKLWan": {"base_dim": 8, "decoder_base_dim": 8, "num_res_blocks": 1},
    "CLIPVisionModelWithProjection": {"num_hidden_layers": 2, **SMALL},
    "Flux2Transformer2DModel": {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 1}
    | {"joint_attention_dim": 3 * WIDTH},
    # FLUX.2 reads the outputs of its text encoder's layers up to the 30th, and klein the 27th.
    "Mistral3ForConditionalGeneration": {
        "text_config": _LANGUAGE | {"num_hidden_layers": 30},
        "vision_config": {"num_hidden_layers": 1, "head_dim": 8, **SMALL},
    },
    "Qwen3ForCausalLM": _LANGUAGE | {"num_hidden_layers": 27},
    "Qwen3Model": _LANGUAGE | {"num_hidden_layers": 2},
    "UMT5EncoderModel": {"vocab_size": 96, "d_model": WIDTH, "d_kv": 8, "d_ff": 32}
    | {"num_layers": 1, "num_heads": 2},
    "WanTransformer3DModel": {"num_attention_heads": 1, "num_layers": 1}
    | {"text_dim": WIDTH, "ffn_dim": 32},
    "ZImageTransformer2DModel": {"dim": 128, "n_layers": 1, "n_refiner_layers": 1}
    | {"n_heads": 1, "n_kv_heads": 1, "cap_feat_dim": WIDTH},
}


def _shrink_references():
    """Kontext and Qwen-Image-Edit scale any image to a megapixel, which takes a CPU seconds.

    This changes diffusers' constants alone, in each process that imports this module. The engines
    have no copy of them.
    """
    sizes = pipeline_flux_kontext.PREFERRED_KONTEXT_RESOLUTIONS
    sizes[:] = [(width // SHRINK, height // SHRINK) for width, height in sizes]
    for module in (pipeline_qwenimage_edit, pipeline_qwenimage_edit_plus):
        module.calculate_dimensions = lambda area, ratio, real=module.calculate_dimensions: real(
            max(area // SHRINK**2, 48**2), ratio
        )


_shrink_references()


def narrowed(component, config):
    narrow = _NARROW.get(component.__name__, {})
    if "image_dim" in config:
        narrow = narrow | {"image_dim": WIDTH, "added_kv_proj_dim": 128}
    changes = {k: config[k] | v if isinstance(v, dict) else v for k, v in narrow.items()}
    return construct(component, config | changes)


def chat_tokenizer():
    tokenizer = checkpoints.qwen_tokenizer()
    tokenizer.add_tokens(VISION_TOKENS, special_tokens=True)
    tokenizer.chat_template = CHAT_TEMPLATE
    return tokenizer


def kontext():
    transformer = diffusers.FluxTransformer2DModel(
        num_layers=1,
        num_single_layers=1,
        num_attention_heads=1,
        joint_attention_dim=WIDTH,
        pooled_projection_dim=WIDTH,
        guidance_embeds=True,
    )
    parts = checkpoints.flux().components | {
        "vae": narrowed(diffusers.AutoencoderKL, FLUX_VAE),
        "transformer": transformer,
    }
    return diffusers.FluxKontextPipeline(**parts)


def from_published(family, build=narrowed):
    """`build` makes a component from its class and its published config."""
    name = family.removesuffix("-base")
    parts = {key: build(*entry) for key, entry in COMPONENTS[name].items()}
    parts["tokenizer"] = checkpoints.t5_tokenizer() if "wan" in family else chat_tokenizer()
    return {
        "z-image": diffusers.ZImagePipeline,
        "flux2": diffusers.Flux2Pipeline,
        "klein": partial(diffusers.Flux2KleinPipeline, is_distilled=family == "klein"),
        "wan-i2v": diffusers.WanImageToVideoPipeline,
        "wan-ti2v": partial(diffusers.WanPipeline, expand_timesteps=True),
    }[name](**parts)


def qwen_edit():
    """Qwen-Image-Edit-2511. tests/checkpoints builds it and the first one from their configs."""
    parts = checkpoints.qwen_image().components | {"tokenizer": chat_tokenizer()}
    ids = parts["tokenizer"].convert_tokens_to_ids(VISION_TOKENS)
    config = parts["text_encoder"].config
    config.text_config.vocab_size = 264
    config.vision_start_token_id, config.vision_end_token_id = ids[:2]
    config.image_token_id, config.video_token_id = ids[2:]
    parts["text_encoder"] = type(parts["text_encoder"])(config)
    parts["transformer"].register_to_config(zero_cond_t=True)
    return diffusers.QwenImageEditPlusPipeline(processor=chat_tokenizer(), **parts)


BUILDERS = {"kontext": kontext, "qwen-edit": qwen_edit}
BUILDERS |= {family: partial(from_published, family) for family in [*COMPONENTS, "klein-base"]}


def build(family, folder):
    """Saves the checkpoint, with the adapter `oil`, and names its processors as published."""
    torch.manual_seed(0)
    pipeline = BUILDERS[family]()
    checkpoints.enliven(pipeline.components)
    if statistics := getattr(pipeline.vae, "bn", None):
        statistics.running_mean.normal_(std=0.3)
        statistics.running_var.uniform_(1, 3)
    if family in ("qwen-edit", "klein-base"):
        # Their attention is so even that a reference's few tokens would hardly change the image.
        for name, weight in pipeline.transformer.named_parameters():
            if name.endswith(("norm_q.weight", "to_v.weight")):
                weight.data *= 5
    pipeline.save_pretrained(folder)
    checkpoints.save_adapter(pipeline, folder / "oil.safetensors", ["transformer"])
    index = json.loads((folder / "model_index.json").read_text())
    if family == "flux2":
        index["tokenizer"] = ["transformers", "PixtralProcessor"]
    if family == "qwen-edit":
        index["processor"] = ["transformers", "Qwen2VLProcessor"]
        transformers.Qwen2VLImageProcessorPil().save_pretrained(folder / "processor")
    if family == "wan-i2v":
        index["image_processor"] = ["transformers", "CLIPImageProcessor"]
    (folder / "model_index.json").write_text(json.dumps(index))
    return folder
