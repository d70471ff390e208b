"""The options and traits of the voice assistant's engines: speech to text, chat and TTS."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt

from omnistage_api.engines.generation import SAMPLING_PARAMS, GenerationOptions
from omnistage_api.engines.vllm import TOOL_PARAMS
from omnistage_api.traits import EngineOptions, EngineTraits

VoiceFile = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]


class TransformersOptions(EngineOptions):
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    """The type of the weights. `auto` is the checkpoint's own type on an accelerator, and
    float32 on a CPU."""


class AsrOptions(TransformersOptions):
    language: str | None = None
    """The language to assume when a request names none, such as `en`. If unset, the model
    detects the language."""


class ChatOptions(GenerationOptions, TransformersOptions):
    compile: bool = False
    """Compiles the model's feed-forward blocks and norms with `torch.compile` at startup."""
    images: bool = False
    """Makes the stage take images as well as text. The model must be SmolVLM or another Idefics3
    checkpoint."""
    max_image_side: int | None = Field(None, ge=1)
    """With `images`, a larger image is scaled down to this many pixels on its longer side, in whole
    tiles. Defaults to the size that the checkpoint was trained on."""
    random_weights: bool = False
    """Use random weights instead of downloading the real ones, to measure speed and memory."""


class TtsOptions(TransformersOptions):
    voices: dict[str, NonNegativeInt] = Field(default_factory=dict)
    """Maps voice names to the model's speaker numbers, such as `anna: 3`. The first is the
    default voice. If unset, the voices are named `0`, `1` and so on."""
    language: str | None = None
    """The language in which numbers, dates and the like are read, such as `en-GB`. If unset, it
    is the language that the model's tokenizer names."""


class PiperOptions(EngineOptions):
    voice: VoiceFile = "en_US-ljspeech-medium"
    """The default voice: the name of one of the model's `.onnx` files, without the extension."""
    voices: tuple[VoiceFile, ...] = ()
    """Other voices to load, so that requests can choose them."""
    variation: float = Field(1, ge=0, le=2)
    """Scales the random variation in tone and rhythm. At 0, the same text always gives the same
    audio."""


class KokoroOptions(EngineOptions):
    voice: VoiceFile = "af_heart"
    """The default voice: the name of a file in the model's `voices/` folder, without `.bin`."""
    file: Annotated[str, Field(pattern=r"^\w[\w./-]*\.onnx$")] = "onnx/model.onnx"
    """The ONNX file to run, as a path inside the model."""


ASR = EngineTraits(
    name="transformers-asr",
    path="omnistage_runtime.engines.asr.engine:TransformersAsr",
    extra="transformers",
    takes=frozenset({"audio"}),
    gives=frozenset({"text"}),
    tasks=frozenset({"chat", "transcription", "translation"}),
    params=frozenset({"keywords", "language", "languages", "prompt", "temperature"})
    | {"timestamps", "token_logprobs", "word_timestamps"},
    options=AsrOptions,
    max_concurrency=4,
    pool_concurrency=16,
)

CHAT = EngineTraits(
    name="transformers-chat",
    path="omnistage_runtime.engines.chat.engine:TransformersChat",
    extra="transformers",
    takes=frozenset({"text"}),
    gives=frozenset({"text"}),
    tasks=frozenset({"chat"}),
    params=SAMPLING_PARAMS | TOOL_PARAMS | {"response_format"},
    options=ChatOptions,
    optional_inputs=(("images", "image"),),
    max_concurrency=16,
)

TTS = EngineTraits(
    name="transformers-tts",
    path="omnistage_runtime.engines.tts.transformers_tts:TransformersTts",
    extra="transformers",
    takes=frozenset({"text"}),
    gives=frozenset({"audio"}),
    tasks=frozenset({"chat", "speech"}),
    params=frozenset({"speed", "voice"}),
    options=TtsOptions,
    max_concurrency=16,
)

PIPER = EngineTraits(
    name="piper",
    path="omnistage_runtime.engines.tts.piper:Piper",
    extra="speech",
    takes=frozenset({"text"}),
    gives=frozenset({"audio"}),
    tasks=frozenset({"chat", "speech"}),
    params=frozenset({"speed", "voice"}),
    options=PiperOptions,
    max_concurrency=16,
    accelerated=False,
)

KOKORO = replace(
    PIPER, name="kokoro", path="omnistage_runtime.engines.tts.kokoro:Kokoro", options=KokoroOptions
)

ENGINES: tuple[EngineTraits, ...] = (ASR, CHAT, TTS, PIPER, KOKORO)
