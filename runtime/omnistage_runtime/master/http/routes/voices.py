"""Handles /v1/audio/voices: lists the model's voices, and uploads and deletes cloned ones."""

from aiohttp import web

from omnistage_runtime.chunk import Audio, Chunk
from omnistage_runtime.master.errors import ClientError
from omnistage_runtime.master.http import voice_uploads
from omnistage_runtime.master.http.context import RequestContext
from omnistage_runtime.master.http.fields import invalid, unsupported
from omnistage_runtime.master.http.voice_cloning import cannot_clone_error
from omnistage_runtime.master.http.voice_library import may_clone, no_voice_error


async def list_voices(ctx: RequestContext) -> web.Response:
    stored = await library.list(ctx.tenant) if (library := ctx.stored_voices) else []
    return voice_uploads.listing(ctx, ctx.voices, stored)


async def upload(ctx: RequestContext) -> web.Response:
    if not may_clone(ctx.graph):
        raise cannot_clone_error("audio_sample")
    if (library := ctx.app.voices) is None:
        raise voice_uploads.no_store_error()
    voice, payload, clip = await voice_uploads.read_upload(ctx)
    if isinstance(clip, bytes):
        raise unsupported("speaker_embedding", "a speaker_embedding in place of an audio_sample")
    await library.check_room(ctx.tenant, voice.name)
    if not ctx.voices:
        await _try_clip(ctx, clip)
    voice_uploads.check_not_built_in(voice.name, ctx.voices)
    await library.save(ctx.tenant, voice, payload)
    return voice_uploads.created(voice)


async def _try_clip(ctx: RequestContext, clip: Audio) -> None:
    """Only a replica knows whether its checkpoint clones. This wakes one if none has reported."""
    is_unknown = any(stage.tasks is None for stage in ctx.graph)
    if is_unknown or ctx.find_route("speech", {"text"}, {"audio"}):
        params = {"ref_audio": clip}
        request = ctx.build_request("speech", [Chunk(text="Hello.")], {"audio"}, params=params)
        try:
            async with ctx.dispatch(request) as stream:
                await stream.read()
        except ClientError:
            if may_clone(ctx.graph):
                raise
    if not may_clone(ctx.graph):
        raise cannot_clone_error("audio_sample")


async def delete(ctx: RequestContext) -> web.Response:
    """A voice can be deleted even after the model has moved to a checkpoint that cannot clone."""
    name, library = ctx.path_params["name"], ctx.app.voices
    if library and await library.delete(ctx.tenant, name):
        return voice_uploads.deleted(name)
    if name.casefold() in map(str.casefold, ctx.voices):
        raise invalid("voice", f"{name} is one of the model's own voices, and cannot be deleted")
    raise no_voice_error(name, status=404)
