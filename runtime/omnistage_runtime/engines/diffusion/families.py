"""The supported diffusers pipelines, and how they differ. To add a family, extend `FAMILIES`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from omnistage_api.graph import Task

Mode = Literal["draw", "edit", "inpaint", "reference"]
"""`draw` is text to image or video. `edit` and `inpaint` add noise to an image and denoise it.
`reference` starts from pure noise, and gives the model images to look at: the inputs of an edit by
instruction, or a video's first frame. The values are on the wire."""
FROM_TEXT: Mode = "draw"
"""Text to image, or text to video. The value is on the wire between stages."""
Config = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class References:
    """How a family takes its images in the `reference` mode."""

    limit: int = 1
    """The most images that a request may have."""
    joined: bool = False
    """Whether the model takes only one image, so that several are joined side by side."""
    shape_from: int = 0
    """The index of the image that gives the result its shape, if the request has no size."""
    min_side: int = 1
    resize_argument: str | None = None
    """For a pipeline that stretches an image to the nearest of a few shapes, the argument that
    turns this off. It is used for an image that is far from all of them, such as a panorama."""
    in_prompt: bool = False
    """Whether the text encoder sees the images too. Such a pipeline does not truncate its prompt,
    and takes only one prompt for a whole batch."""
    components: tuple[str, ...] = ()
    """The components that read the images, apart from the VAE and the text encoder."""


@dataclass(frozen=True, kw_only=True)
class PipelineFamily:
    pipelines: Mapping[Mode, str]
    """The diffusers class for each mode. `model_index.json` names the first."""
    matches: Callable[[Config], bool] = lambda index: True
    """Tells apart, by their `model_index.json`, the families that share their first class."""
    embeds: Callable[[Config], dict[str, tuple[int, ...]]]
    """Maps the denoiser's config to the shapes of `encode_prompt`'s outputs for one prompt. They
    are in order, and keyed by the pipeline's argument names. The shapes let a denoiser warm up
    without an encoder."""
    tokenizer: str = "tokenizer"
    """The tokenizer with the longest maximum length, which decides where a prompt is cut."""
    chat_template: bool = False
    """Whether the pipeline puts the prompt in the tokenizer's chat template, then truncates it."""
    ragged: bool = False
    """Whether the pipeline takes a batch's embeddings as a list of unpadded tensors."""
    patch: Callable[[Config], int] = lambda denoiser: 1
    """Maps the denoiser's config to its patch size, in latent pixels per side."""
    guidance: Literal["batched", "separate", "optional", "expected"] = "batched"
    """How classifier-free guidance works. With `batched` and `separate`, `guidance_scale` weights
    the negative prompt, which is encoded with the prompt or by a call of its own. Otherwise the
    negative prompt runs in a second pass, weighted by `true_cfg_scale`. That pass is either an
    extra (`optional`) or the model's usual guidance (`expected`)."""
    unguided_scale: float = 1
    """The `guidance_scale` at and below which classifier-free guidance is off."""
    video: bool = False
    float32_vae: bool = False
    references: References = References()
    cacheable: bool = True
    """Whether diffusers' first-block cache works with the family's transformer."""
    without_cache_context: tuple[Mode, ...] = ()
    """The modes whose pipelines do not tell the step cache which guidance pass is running."""
    capturable: bool = False
    """Whether the denoiser's forward pass never waits for the host, as a CUDA graph requires."""

    @property
    def main_mode(self) -> Mode:
        """`draw`, unless the model always needs an image."""
        return next(iter(self.pipelines))

    @property
    def has_true_cfg(self) -> bool:
        return self.guidance in ("optional", "expected")

    @property
    def task(self) -> Task:
        """The task of the main mode."""
        return self._task_of(self.main_mode)

    @property
    def tasks(self) -> frozenset[Task]:
        return frozenset(map(self._task_of, self.pipelines))

    def _task_of(self, mode: Mode) -> Task:
        return "video" if self.video else "image" if mode == FROM_TEXT else "image-edit"


def _sdxl_embeds(unet: Config) -> dict[str, tuple[int, ...]]:
    sizes_and_crop = 6 * unet["addition_time_embed_dim"]
    return {
        "prompt_embeds": (77, unet["cross_attention_dim"]),
        "pooled_prompt_embeds": (unet["projection_class_embeddings_input_dim"] - sizes_and_crop,),
    }


def _with_edits(prefix: str) -> dict[Mode, str]:
    return {
        FROM_TEXT: f"{prefix}Pipeline",
        "edit": f"{prefix}Img2ImgPipeline",
        "inpaint": f"{prefix}InpaintPipeline",
    }


def _with_references(name: str) -> dict[Mode, str]:
    return {FROM_TEXT: name, "reference": name}


_FLUX = PipelineFamily(
    pipelines=_with_edits("Flux"),
    embeds=lambda transformer: {
        "prompt_embeds": (
            512 if transformer["guidance_embeds"] else 256,
            transformer["joint_attention_dim"],
        ),
        "pooled_prompt_embeds": (transformer["pooled_projection_dim"],),
    },
    tokenizer="tokenizer_2",
    patch=lambda transformer: 2,
    guidance="optional",
    without_cache_context=("edit", "inpaint"),
    capturable=True,
)
_FLUX_2 = PipelineFamily(
    pipelines=_with_references("Flux2Pipeline"),
    embeds=lambda transformer: {"prompt_embeds": (512, transformer["joint_attention_dim"])},
    chat_template=True,
    patch=lambda transformer: 2,
    guidance="separate",
    references=References(limit=10, min_side=64),
    cacheable=False,
    capturable=True,
)
_QWEN = PipelineFamily(
    pipelines=_with_edits("QwenImage"),
    embeds=lambda transformer: {
        "prompt_embeds": (77, transformer["joint_attention_dim"]),
        "prompt_embeds_mask": (77,),
    },
    patch=lambda transformer: 2,
    guidance="expected",
)
_QWEN_REFERENCES = References(limit=4, in_prompt=True, components=("processor",))
_WAN = PipelineFamily(
    pipelines={FROM_TEXT: "WanPipeline"},
    embeds=lambda transformer: {"prompt_embeds": (512, transformer["text_dim"])},
    patch=lambda transformer: max(transformer["patch_size"][1:]),
    video=True,
    float32_vae=True,
)

FAMILIES = (
    PipelineFamily(
        pipelines=_with_edits("StableDiffusion"),
        embeds=lambda unet: {"prompt_embeds": (77, unet["cross_attention_dim"])},
    ),
    PipelineFamily(pipelines=_with_edits("StableDiffusionXL"), embeds=_sdxl_embeds),
    _FLUX,
    replace(
        _FLUX,
        pipelines=_with_references("FluxKontextPipeline"),
        references=References(limit=4, joined=True, min_side=16, resize_argument="_auto_resize"),
        without_cache_context=(FROM_TEXT, "reference"),
    ),
    _FLUX_2,
    replace(_FLUX_2, pipelines=_with_references("Flux2KleinPipeline")),
    _QWEN,
    replace(
        _QWEN,
        pipelines={"reference": "QwenImageEditPipeline"},
        references=replace(_QWEN_REFERENCES, joined=True),
    ),
    replace(
        _QWEN,
        pipelines={"reference": "QwenImageEditPlusPipeline"},
        references=replace(_QWEN_REFERENCES, limit=10, shape_from=-1),
    ),
    PipelineFamily(
        pipelines=_with_edits("ZImage"),
        embeds=lambda transformer: {"prompt_embeds": (77, transformer["cap_feat_dim"])},
        chat_template=True,
        ragged=True,
        patch=lambda transformer: 2,
        unguided_scale=0,
        cacheable=False,
    ),
    replace(  # TI2V-5B
        _WAN,
        pipelines={FROM_TEXT: "WanPipeline", "reference": "WanImageToVideoPipeline"},
        matches=lambda index: bool(index.get("expand_timesteps")),
    ),
    _WAN,
    replace(
        _WAN,
        pipelines={"reference": "WanImageToVideoPipeline"},
        references=References(components=("image_encoder", "image_processor")),
    ),
)


def find_family(pipeline: str, index: Config | None = None) -> PipelineFamily:
    """`pipeline` is the `_class_name` in `index`, the checkpoint's `model_index.json`."""
    names = [family.pipelines[family.main_mode] for family in FAMILIES]
    for name, family in zip(names, FAMILIES, strict=True):
        if name == pipeline and family.matches(index or {}):
            return family
    raise ValueError(f"{pipeline} is not supported; these are: {', '.join(dict.fromkeys(names))}")
