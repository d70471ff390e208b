"""The options and traits of the diffusion engines: text encoder, denoiser and VAE decoder."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from omnistage_api.graph import Task
from omnistage_api.traits import EngineOptions, EngineTraits

Size = Annotated[str, Field(pattern=r"^[1-9][0-9]{0,4}x[1-9][0-9]{0,4}$")]
Scale = Annotated[float, Field(ge=0, le=100)]
Strength = Annotated[float, Field(gt=0, le=1)]
FrameRate = Annotated[float, Field(ge=1, le=120)]
AdapterFile = Annotated[str, Field(pattern=r"\.safetensors$")]


class Adapter(EngineOptions):
    """A LoRA adapter."""

    model: str
    """The hub id or folder that holds the adapter."""
    revision: str | None = None
    """A branch, tag or commit of `model`."""
    file: AdapterFile = "pytorch_lora_weights.safetensors"
    """The path of the adapter's weights file within `model`."""
    low_noise_file: AdapterFile | None = None
    """The path of the weights file for Wan 2.2's second (low-noise) transformer."""
    scale: float = 1.0
    """The adapter's strength, for requests that do not set `lora_scale`."""
    allow_partial: bool = False
    """Loads the adapter even if some of its weights cannot be applied, and leaves those out."""


class Defaults(EngineOptions):
    """Default values for request fields. An unset one falls back to the checkpoint's default."""

    size: Size | None = None
    num_inference_steps: PositiveInt | None = None
    guidance_scale: Scale | None = None
    guidance_scale_2: Scale | None = None
    true_cfg_scale: Scale | None = None
    negative_prompt: str | None = None
    strength: Strength | None = None
    seconds: PositiveFloat | None = None
    fps: FrameRate | None = None


class WeightOptions(EngineOptions):
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """The type of the weights. `auto` is bfloat16 on an accelerator and float32 on a CPU."""
    variant: str | None = None
    """The variant of the checkpoint's weight files to download, such as `fp16`."""


class EncoderOptions(WeightOptions):
    defaults: Defaults = Defaults()
    """Default values for the fields that a request leaves out."""
    max_pixels: PositiveInt = 2048 * 2048
    """The largest image or video frame that a request may ask for, in pixels."""
    max_frames: PositiveInt = 361
    """The longest video that a request may ask for, in frames."""
    max_steps: PositiveInt = 200
    """The largest number of denoising steps that a request may ask for."""
    max_sequence_length: Annotated[int, Field(ge=8, le=512)] | None = None
    """How many tokens of a prompt are read. The default is the checkpoint's. CLIP's is fixed."""
    loras: dict[str, Adapter] = Field(default_factory=dict)
    """The LoRA adapters that have text encoder weights. List each under the same name as in the
    denoiser's `loras`."""


class DenoiserOptions(WeightOptions):
    loras: dict[str, Adapter] = Field(default_factory=dict)
    """The LoRA adapters to load, by name. A request chooses one with `lora`."""
    fp8: bool = False
    """Stores the weights in FP8, and casts each layer to `dtype` only while it runs."""
    fp8_compute: bool = False
    """Multiplies in FP8, with torchao. Except for FLUX.1, it is faster only with `compile`."""
    triton_kernels: bool = True
    """On a CUDA device, runs FLUX.1's blocks on fused kernels that need no compilation for a new
    size. `compile` then has no effect."""
    step_cache: Annotated[float, Field(gt=0, le=1)] | None = None
    """Turns on the first-block cache, with this threshold. A step reuses the cached output of
    the other blocks if the first block's output has changed by less than this fraction."""
    compile: bool = False
    """Compiles the repeated blocks with `torch.compile` before the replica becomes Ready."""
    static_shapes: bool = False
    """With `compile`, compiles for each size apart. The kernels are faster, but the first request
    of each size other than the default waits for them."""
    fuse_projections: bool = False
    """Computes attention's queries, keys and values in one matrix product. For FLUX and Wan."""
    cuda_graphs: bool = False
    """Replays each forward pass as one CUDA graph. For FLUX."""
    attention: str | None = None
    """The name of one of diffusers' attention backends, such as `_native_cudnn` or `_flash_3`."""
    max_batch_pixels: NonNegativeInt = 1024 * 1024
    """Waiting requests with the same settings share a batch, up to this many pixels in all. Only a
    stage with a `maxConcurrency` above 1 has waiting requests."""

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        for first, second in _EXCLUSIVE:
            if getattr(self, first) and getattr(self, second):
                raise ValueError(f"{first} does not work with {second}: remove one of them")
        if self.static_shapes and not self.compile:
            raise ValueError("static_shapes needs compile")
        return self


_EXCLUSIVE = (
    ("fp8", "fp8_compute"),
    ("fuse_projections", "loras"),  # An adapter changes the layers that fusion replaces.
    ("cuda_graphs", "loras"),  # A graph would keep the adapter that it was captured with.
    ("cuda_graphs", "step_cache"),  # The cache decides on the host, in the middle of a pass.
    ("cuda_graphs", "fp8"),  # Layerwise casting moves the weights in every pass.
)


class DecoderOptions(WeightOptions):
    tiling: bool = False
    """Decodes large images in overlapping tiles, which needs less memory."""


_TASKS: frozenset[Task] = frozenset({"image", "image-edit", "video"})

ENCODER = EngineTraits(
    name="diffusers-encoder",
    path="omnistage_runtime.engines.diffusion.encoder:DiffusionEncoder",
    extra="diffusers",
    takes=frozenset({"text", "image"}),
    gives=frozenset({"tensors"}),
    tasks=_TASKS,
    params=frozenset({*Defaults.model_fields, "n", "num_frames", "lora", "lora_scale"}),
    options=EncoderOptions,
    max_concurrency=1,
)
DENOISER = EngineTraits(
    name="diffusers-denoiser",
    path="omnistage_runtime.engines.diffusion.denoiser:Denoiser",
    extra="diffusers",
    takes=frozenset({"tensors"}),
    gives=frozenset({"tensors"}),
    tasks=_TASKS,
    params=frozenset({"lora", "lora_scale", "partial_images"}),
    options=DenoiserOptions,
    max_concurrency=1,
    follows=ENCODER.name,
)
DECODER = EngineTraits(
    name="diffusers-decoder",
    path="omnistage_runtime.engines.diffusion.vae_decoder:VaeDecoder",
    extra="diffusers",
    takes=frozenset({"tensors"}),
    gives=frozenset({"image", "video"}),
    tasks=_TASKS,
    params=frozenset(),
    options=DecoderOptions,
    max_concurrency=1,
    follows=DENOISER.name,
)

ENGINES: tuple[EngineTraits, ...] = (ENCODER, DENOISER, DECODER)
