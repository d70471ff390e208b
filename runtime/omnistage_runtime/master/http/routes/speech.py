"""Handles /v1/audio/speech (text to speech)."""

from typing import Annotated, Literal

from aiohttp import web
from msgspec import Meta, Struct

from omnistage_runtime.chunk import Chunk
from omnistage_runtime.master.http.audio_output import (
    AudioFile,
    AudioFormat,
    AudioOutput,
    split_audio,
)
from omnistage_runtime.master.http.bodies import read_json
from omnistage_runtime.master.http.buffering import OutputMeter
from omnistage_runtime.master.http.completion import CompletionTracker
from omnistage_runtime.master.http.context import (
    DONE,
    RequestContext,
    sse_event,
)
from omnistage_runtime.master.http.fields import (
    VoiceId,
    invalid,
    non_default_fields,
    parse,
)
from omnistage_runtime.master.http.voice_cloning import keep_clip, with_clip

CONTENT_TYPES: dict[AudioFormat, str] = {
    "mp3": "audio/mpeg",
    "opus": "audio/ogg",
    "aac": "audio/aac",
    "flac": "audio/flac",
    "wav": "audio/wav",
    "pcm": "audio/pcm",
    "pcm16": "audio/pcm",
}


class SpeechBody(Struct):
    input: Annotated[str, Meta(max_length=1_000_000)]
    model: str | None = None
    voice: str | VoiceId = ""
    speed: Annotated[float, Meta(ge=0.25, le=4)] = 1
    instructions: str = ""
    response_format: AudioFormat = "mp3"
    stream_format: Literal["audio", "sse"] = "audio"
    stream: bool | None = None
    """By default only FLAC is not streamed, because many readers need the length in its header."""
    seed: int | None = None


async def speak(ctx: RequestContext) -> web.StreamResponse:
    body, params = parse(await read_json(ctx, keep_clip(ctx)), SpeechBody)
    ctx.resolve_model(body.model)
    if not body.input.strip():
        raise invalid("input", "input is empty")
    params |= non_default_fields(body, "speed", "instructions")
    params |= ctx.voice_param(body.voice, has_clip=bool(params.get("ref_audio")))
    if body.voice and "voice" not in params:
        ctx.ignore("voice")
    params = await with_clip(ctx, params, ctx.memory)
    request = ctx.build_request(
        "speech", [Chunk(text=body.input)], {"audio"}, params=params, seed=body.seed
    )
    audio_output = AudioOutput(body.response_format, ctx)
    async with ctx.dispatch(request) as stream:
        if body.stream_format == "audio":
            content_type = CONTENT_TYPES[body.response_format]
            if not (body.response_format != "flac" if body.stream is None else body.stream):
                meter = OutputMeter(ctx, copies=0, can_stream=True)
                file = AudioFile(body.response_format, ctx, meter)
                while batch := await stream.read():
                    ctx.ignore_reported(batch)
                    await file.add(batch)
                return web.Response(body=await file.finish(), content_type=content_type)
            while batch := await stream.read():
                ctx.ignore_reported(batch)
                await ctx.write(await audio_output.encode(batch), content_type)
            return await ctx.end(await audio_output.encode([], last=True), content_type)

        tracker = CompletionTracker(stream.route.sampling_stage.name)
        async for chunk in stream:
            tracker.add(chunk)
            ctx.ignore_reported([chunk])
            await ctx.write(_deltas(await audio_output.encode([chunk])))
        done = sse_event({"type": "speech.audio.done", "usage": tracker.usage()})
        return await ctx.end(_deltas(await audio_output.encode([], last=True)) + done + DONE)


def _deltas(data: bytes) -> bytes:
    return b"".join(
        sse_event({"type": "speech.audio.delta", "audio": p}) for p in split_audio(data)
    )
