"""Reads a request's voice, language and instructions, and checks them against the checkpoint."""

from typing import NamedTuple

from pydantic import Field, InstanceOf, field_validator

from omnistage_runtime import Audio, RequestError
from omnistage_runtime.engines.tts.qwen.checkpoint import TalkerConfig
from omnistage_runtime.engines.tts.tempo import SpeedParams

LANGUAGE_TAGS = {
    "chinese": "zh",
    "english": "en",
    "french": "fr",
    "german": "de",
    "italian": "it",
    "japanese": "ja",
    "korean": "ko",
    "portuguese": "pt",
    "russian": "ru",
    "spanish": "es",
}
"""By the names that the checkpoints use."""
DEFAULT_VOICE = "default"
"""The only voice of a checkpoint that has no speakers. The talker makes it up for each request."""
PREFERRED_SPEAKER = "ryan"
"""The published checkpoints name no default. This one is a native speaker of English."""


class Language(NamedTuple):
    name: str
    """As the checkpoint has it."""
    tag: str | None
    """Chooses how written forms are read. With None they are left to the talker."""


AUTO = Language("auto", None)


class VoiceParams(SpeedParams, frozen=True):
    voice: str
    language: str | None = None
    instructions: str = Field("", max_length=4096)
    ref_audio: InstanceOf[Audio] | None = None
    """A clip of the voice to clone. The master has decoded it, and checked its length."""
    ref_text: str = Field("", max_length=4096)
    """The clip's words. Without them, only the clip's timbre is cloned."""

    @field_validator("ref_text")
    @classmethod
    def _unwrap(cls, words: str) -> str:
        """The line breaks of a transcript's file are not pauses in the clip."""
        return " ".join(words.split())


def voice_names(config: TalkerConfig, default: str | None) -> list[str]:
    """The checkpoint's voices, with the default first."""
    names = sorted(name.lower() for name in config.spk_id) or [DEFAULT_VOICE]
    if default is not None and default.lower() not in names:
        raise ValueError(f"options.voice: the voices are {', '.join(names)}, not {default}")
    return sorted(names, key=lambda name: name != (default or PREFERRED_SPEAKER).lower())


def speaker_code(config: TalkerConfig, voice: str) -> int | None:
    codes: dict[str, int | None] = {name.lower(): code for name, code in config.spk_id.items()}
    codes = codes or {DEFAULT_VOICE: None}
    if voice.lower() not in codes:
        raise RequestError(f"the voices are {', '.join(sorted(codes))}, not {voice}", param="voice")
    return codes[voice.lower()]


def find_language(config: TalkerConfig, language: str) -> Language:
    """Takes a name such as `German`, or a tag such as `en-GB`."""
    wanted = language.strip().lower() or AUTO.name
    if wanted == AUTO.name or wanted in config.codec_language_id:
        return Language(wanted, LANGUAGE_TAGS.get(wanted))
    known = {tag: name for name, tag in LANGUAGE_TAGS.items() if name in config.codec_language_id}
    tag = wanted.replace("_", "-")
    if name := known.get(tag.partition("-")[0]):
        return Language(name, tag)
    raise RequestError(
        f"the languages are auto, {', '.join(sorted(known))}, not {language}", param="language"
    )


def language_code(config: TalkerConfig, language: Language, voice: str) -> int | None:
    """A speaker with a dialect uses it in place of standard Chinese."""
    dialect = config.spk_is_dialect.get(voice.lower())
    if isinstance(dialect, str) and language.name in (AUTO.name, "chinese"):
        return config.codec_language_id[dialect]
    return config.codec_language_id.get(language.name)
