"""Reads the fields with which one request clones a voice. They are vLLM-Omni's."""

import io
from collections.abc import Callable
from typing import IO, Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from omnistage_runtime.chunk import Audio
from omnistage_runtime.master.errors import ApiError, ClientError
from omnistage_runtime.master.http.context import RequestContext
from omnistage_runtime.master.http.fields import convert, invalid
from omnistage_runtime.master.http.inline_data import decode_inline_data
from omnistage_runtime.master.http.json_scanner import KeepMedia
from omnistage_runtime.master.http.media_cache import digest
from omnistage_runtime.master.http.uploads import inline_data
from omnistage_runtime.master.http.voice_library import DECODING_BYTES, may_clone, no_voice_error
from omnistage_runtime.master.memory import Reservation

ClipWords = Annotated[str, Meta(max_length=4096)]


class CloningFields(Struct):
    ref_audio: Any = None
    ref_text: ClipWords | None = None
    x_vector_only_mode: bool = False
    """Clones only the timbre, even if the clip's words are known."""
    task_type: Literal["CustomVoice", "VoiceDesign", "Base"] | None = None
    """The checkpoint decides this, so it is only checked against the other fields."""


def keep_clip(ctx: RequestContext) -> KeepMedia:
    """Leaves the base64 of a clip undecoded, and outside the limit on text. See `read_json`."""

    def keep(path: object, string: msgspec.Raw) -> object:
        return string if path == ("ref_audio",) and may_clone(ctx.graph) else None

    return keep


def cannot_clone_error(param: str) -> ApiError:
    message = (
        f"{param} is not supported, as this model cannot clone a voice: that needs a checkpoint "
        "that takes a clip, such as Qwen3-TTS Base"
    )
    return ClientError(400, message, code="unsupported_parameter", param=param)


async def load_clip(ctx: RequestContext, open_file: Callable[[], IO[bytes]], param: str) -> Audio:
    def decode() -> Audio:
        from omnistage_runtime.media.voice_clip import decode_clip

        return decode_clip(open_file(), param)

    return await ctx.run_bulk(decode, DECODING_BYTES)


async def with_clip(
    ctx: RequestContext, params: dict[str, Any], memory: Reservation
) -> dict[str, Any]:
    """Returns a request's params with these fields as a stage takes them.

    `params` must already hold the `voice`. A model of custom engines that declare no params gets
    the fields as they were sent.
    """
    if params.keys().isdisjoint(CloningFields.__struct_fields__):
        return params
    graph = ctx.graph
    if not (clones := may_clone(graph)) and any(stage.params is None for stage in graph):
        return params
    declared = {name for stage in graph for name in stage.params or ()}
    own = set(CloningFields.__struct_fields__) - (declared - {"ref_audio", "ref_text"})
    fields = convert({name: params[name] for name in own & params.keys()}, CloningFields)
    params = {name: value for name, value in params.items() if name not in own}
    is_stored = "voice" in params and params["voice"] not in ctx.voices
    if not (clones and (fields.ref_audio is not None or is_stored)):
        _check_without_clip(ctx, fields, clones)
        return params
    if fields.ref_audio is not None:
        if fields.task_type not in (None, "Base"):
            raise invalid("task_type", f"task_type {fields.task_type} takes no ref_audio: use Base")
        params["ref_audio"] = await _inline_clip(ctx, fields.ref_audio, memory)
        if params.pop("voice", None):
            ctx.ignore("voice")
    if fields.x_vector_only_mode or fields.ref_text:
        params["ref_text"] = "" if fields.x_vector_only_mode else fields.ref_text
    return params


async def _inline_clip(ctx: RequestContext, value: object, memory: Reservation) -> Audio:
    """A client with no stored voice sends the same clip with each request, so it is cached."""
    data, cache = inline_data(value, "ref_audio"), ctx.app.decoded_media
    clip: Audio | None = cache.get(ctx.tenant, key := ("ref_audio", digest(data)))
    if clip is None:
        memory.grow(len(data))
        clip = await load_clip(
            ctx, lambda: io.BytesIO(decode_inline_data(data, "ref_audio")), "ref_audio"
        )
        memory.shrink(len(data))
        cache.put(ctx.tenant, key, clip, clip.samples.nbytes)
    memory.grow(clip.samples.nbytes)
    return clip


def _check_without_clip(ctx: RequestContext, fields: CloningFields, clones: bool) -> None:
    asked = {
        "ref_audio": fields.ref_audio is not None,
        "ref_text": fields.ref_text,
        "task_type": fields.task_type == "Base",
        "x_vector_only_mode": fields.x_vector_only_mode,
    }
    for name in filter(asked.get, asked):
        if not clones:
            raise cannot_clone_error(name)
        raise invalid(name, f"this {name} needs ref_audio, or an uploaded voice")
    if fields.task_type:
        ctx.ignore("task_type")


async def check_stored_voice(ctx: RequestContext, params: dict[str, Any]) -> None:
    """Lets a session refuse a wrong voice when it is set, and not when it is first spoken."""
    name, built_in, library = params.get("voice"), ctx.voices, ctx.stored_voices
    if not (library and name and built_in) or name in built_in:
        return
    if not await library.find(ctx.tenant, name):
        raise no_voice_error(name, built_in)
