"""A Realtime session's settings, and how `session.update` merges changes into them."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field

from omnistage_runtime.master.errors import ClientError
from omnistage_runtime.master.http.fields import (
    PositiveInt,
    PromptText,
    VoiceId,
    convert,
    invalid,
)
from omnistage_runtime.master.http.tools import Function, Tool, ToolChoice

Milliseconds = Annotated[int, Meta(ge=0, le=10_000)]
Hints = Annotated[list[Annotated[str, Meta(max_length=256)]], Meta(max_length=1024)]

SILENCE_MS = {"low": 1200, "medium": 700, "auto": 700, "high": 400}
"""`semantic_vad` is approximated by `server_vad`, with this silence for each eagerness."""

MAX_SETTINGS_BYTES = 2**20
MAX_TOOL_VALUES = 100_000

_OFF_WHEN_NULL = {"transcription", "turn_detection"}
_REPLACED_WHOLE = {"format", "turn_detection", "truncation"}
_IGNORED = {"id", "object", "tracing", "noise_reduction", "delay"}
"""Realtime client libraries send these by default, so they are accepted and then dropped."""


class RealtimeAudioFormat(Struct, forbid_unknown_fields=True, omit_defaults=True):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"]
    rate: Literal[8000, 24000] | None = None

    def __post_init__(self) -> None:
        if self.rate not in (None, own := 24000 if self.type == "audio/pcm" else 8000):
            raise ValueError(f"the rate of {self.type} is {own}")

    @property
    def codec(self) -> str:
        return self.type.removeprefix("audio/")


def _pcm() -> RealtimeAudioFormat:
    return RealtimeAudioFormat("audio/pcm", 24000)


class TranscriptionSettings(Struct, forbid_unknown_fields=True, omit_defaults=True):
    model: str = ""
    """Any name is accepted. This model's own transcription route is always used."""
    language: str = ""
    prompt: PromptText = ""
    languages: Hints = []
    keywords: Hints = []


class TurnDetection(Struct, forbid_unknown_fields=True):
    type: Literal["server_vad"] = "server_vad"
    threshold: Annotated[float, Meta(ge=0, le=1)] = 0.5
    prefix_padding_ms: Milliseconds = 300
    silence_duration_ms: Milliseconds = 500
    create_response: bool = True
    interrupt_response: bool = True
    idle_timeout_ms: Annotated[int, Meta(ge=1000, le=3_600_000)] | None = None


class AudioInputSettings(Struct, forbid_unknown_fields=True):
    format: RealtimeAudioFormat = field(default_factory=_pcm)
    transcription: TranscriptionSettings | None = None
    turn_detection: TurnDetection | None = None


class AudioOutputSettings(Struct, forbid_unknown_fields=True):
    format: RealtimeAudioFormat = field(default_factory=_pcm)
    voice: str | VoiceId = "alloy"
    speed: Annotated[float, Meta(ge=0.25, le=4)] = 1


class AudioSettings(Struct, forbid_unknown_fields=True):
    input: AudioInputSettings = field(default_factory=AudioInputSettings)
    output: AudioOutputSettings = field(default_factory=AudioOutputSettings)


class FlatTool(Function, omit_defaults=False):
    """A tool in Realtime's format, which has the function's fields beside `type`, not nested."""

    type: Literal["function"] = "function"

    def nested(self) -> Tool:
        return Tool(self.type, Function(self.name, self.description, self.parameters, self.strict))


class TokenLimits(Struct, forbid_unknown_fields=True):
    post_instructions: PositiveInt | None = None


class RetentionRatio(Struct, forbid_unknown_fields=True):
    type: Literal["retention_ratio"]
    retention_ratio: Annotated[float, Meta(ge=0, le=1)]
    token_limits: TokenLimits = field(default_factory=TokenLimits)


class Reasoning(Struct, forbid_unknown_fields=True, omit_defaults=True):
    effort: Literal["minimal", "low", "medium", "high", "xhigh"] | None = None


class SessionSettings(Struct, forbid_unknown_fields=True):
    type: Literal["realtime", "transcription"] = "realtime"
    model: str = ""
    instructions: str = ""
    output_modalities: Annotated[list[Literal["text", "audio"]], Meta(min_length=1)] = field(
        default_factory=lambda: ["audio"]
    )
    max_output_tokens: PositiveInt | Literal["inf"] = "inf"
    audio: AudioSettings = field(default_factory=AudioSettings)
    tools: list[FlatTool] = []
    tool_choice: Literal["auto", "none", "required"] | FlatTool = "auto"
    parallel_tool_calls: bool = True
    truncation: Literal["auto", "disabled"] | RetentionRatio = "auto"
    reasoning: Reasoning | None = None
    include: list[Literal["item.input_audio_transcription.logprobs"]] = []

    @property
    def answers_turns(self) -> bool:
        """Whether the server answers a turn that it detects, without being asked."""
        detection = self.audio.input.turn_detection
        return bool(detection and detection.create_response and self.type == "realtime")

    def nested_tools(self) -> tuple[list[Tool], ToolChoice]:
        choice = self.tool_choice
        tools = [tool.nested() for tool in self.tools]
        return tools, choice.nested() if isinstance(choice, FlatTool) else choice


def apply_update(settings: SessionSettings, changes: dict[str, Any]) -> SessionSettings:
    """Returns new settings with all of the changes, or raises a 400 that names a bad field."""
    if not changes:
        return settings
    settings_size(changes)
    return convert(_merge(msgspec.to_builtins(settings), changes), SessionSettings)


def settings_size(settings: SessionSettings | dict[str, Any]) -> int:
    """Returns the memory that settings take, or raises a 413 if they are over a limit."""
    fields = settings if isinstance(settings, dict) else msgspec.structs.asdict(settings)
    structure = msgspec.json.encode(fields | {"instructions": None})
    size = len(structure) + len(msgspec.json.encode(fields.get("instructions")))
    values = sum(map(structure.count, b",[{"))
    if size > MAX_SETTINGS_BYTES or values > MAX_TOOL_VALUES:
        message = (
            f"a session's instructions and tools may take {MAX_SETTINGS_BYTES >> 20} MiB as JSON, "
            f"with {MAX_TOOL_VALUES:,} values"
        )
        raise ClientError(413, message, code="too_large")
    return 4 * size + 100 * values


def _merge(old: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(old)
    for name, value in changes.items():
        if name in _IGNORED or (value is None and name not in _OFF_WHEN_NULL):
            continue
        if isinstance(value, dict) and name != "voice":
            kept = None if name in _REPLACED_WHOLE else old.get(name)
            value = _merge(kept if isinstance(kept, dict) else {}, value)
            if name == "format":
                value.setdefault("type", "audio/pcm")
            elif value.get("type") == "semantic_vad":
                if not (silence := SILENCE_MS.get(str(value.pop("eagerness", "auto")))):
                    message = f"eagerness must be one of {', '.join(SILENCE_MS)}"
                    raise invalid("audio.input.turn_detection.eagerness", message)
                value |= {"type": "server_vad", "silence_duration_ms": silence}
        merged[name] = value
    return merged
