"""Reads a speech stream's `session.config` event, which has vLLM-Omni's fields."""

from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta, Struct

from omnistage_runtime.master.errors import ClientError
from omnistage_runtime.master.http.audio_output import AudioFormat
from omnistage_runtime.master.http.context import RequestContext
from omnistage_runtime.master.http.fields import (
    PromptText,
    VoiceId,
    invalid,
    non_default_fields,
    parse,
    unsupported,
)
from omnistage_runtime.master.http.speech_stream.sentences import Granularity
from omnistage_runtime.master.http.voice_cloning import check_stored_voice, with_clip
from omnistage_runtime.master.scheduling.route_plan import honours

HINTS = frozenset({"initial_codec_chunk_frames", "non_streaming_mode", "task_type"})
"""A stage that does not support one of these can still give what was asked for."""


class ConfigEvent(Struct):
    type: str
    model: str | None = None
    voice: str | VoiceId = ""
    speaker: str = ""
    """vLLM-Omni's other name for `voice`."""
    speed: Annotated[float, Meta(ge=0.25, le=4)] = 1
    instructions: PromptText = ""
    response_format: AudioFormat = "wav"
    stream_audio: bool = False
    word_timestamps: bool = False
    seed: int | None = None
    split_granularity: Granularity | None = None


@dataclass(frozen=True)
class SpeechConfig:
    format: AudioFormat
    stream_audio: bool
    granularity: Granularity | None
    """None leaves the cuts to the stage, if it takes text as it arrives."""
    params: dict[str, Any]
    seed: int | None


async def read_config(ctx: RequestContext, event: dict[str, Any]) -> SpeechConfig:
    """Raises a 400 for all that can be known to fail before any text is sent."""
    body, params = parse(event, ConfigEvent)
    ctx.resolve_model(body.model)
    if body.word_timestamps:
        raise unsupported("word_timestamps")
    if body.stream_audio and body.response_format != "pcm":
        raise invalid("response_format", "stream_audio needs the response_format pcm")
    params |= non_default_fields(body, "speed", "instructions")
    params |= ctx.voice_param(body.voice or body.speaker, has_clip=bool(params.get("ref_audio")))
    with ctx.reservation() as memory:
        params = await with_clip(ctx, params, memory)
    await check_stored_voice(ctx, params)
    if route := ctx.find_route("speech", {"text"}, {"audio"}):
        request = ctx.build_request("speech", [], {"audio"}, params=params, hints=HINTS)
        for name in request.params.keys() - request.hints:
            if not any(honours(stage, name) for stage in route.stages):
                raise unsupported(name[:100])
    elif all(stage.tasks is not None for stage in ctx.graph):
        message = "no stage of this model serves speech requests"
        raise ClientError(400, message, code="unsupported_request")
    return SpeechConfig(
        body.response_format, body.stream_audio, body.split_granularity, params, body.seed
    )
