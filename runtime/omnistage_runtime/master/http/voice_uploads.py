"""Reads the form that uploads a voice, and builds the answers of the voice routes.

An answer has the fields of both OpenAI's API and vLLM-Omni's, so that either client can read it.
"""

import io
import time
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from typing import Annotated, Any, NamedTuple

from aiohttp import web
from msgspec import Meta, Struct

from omnistage_runtime.chunk import Audio
from omnistage_runtime.master.errors import ClientError
from omnistage_runtime.master.http.bodies import read_form
from omnistage_runtime.master.http.context import RequestContext, json_response
from omnistage_runtime.master.http.fields import (
    OPENAI_VOICES,
    describe_voices,
    invalid,
    parse,
    unsupported,
)
from omnistage_runtime.master.http.voice_cloning import ClipWords, load_clip
from omnistage_runtime.master.http.voice_library import StoredVoice, is_voice_id, voice_id

MAX_FILE_BYTES = 32 * 2**20
VOICE_BYTES = 2048
"""What one voice of a list takes in memory, besides its texts."""
_SIGNATURES = {
    b"RIFF": "audio/wav",
    b"fLaC": "audio/flac",
    b"OggS": "audio/ogg",
    b"\x1aE\xdf\xa3": "audio/webm",
    b"\x00\x00\x00": "audio/mp4",
    b"\xff\xf1": "audio/aac",
    b"\xff\xf9": "audio/aac",
    b"\xff": "audio/mpeg",
    b"ID3": "audio/mpeg",
}
"""The type that is listed is read from the file, since clients often send a wrong one."""
_UNPRINTABLE = {"Cc", "Cn", "Cs", "Zl", "Zp"}
"""Unicode's categories. Unlike `str.isprintable`, this allows joiners and every script's spaces."""


class VoiceForm(Struct):
    name: Annotated[str, Meta(max_length=128)]
    consent: Annotated[str, Meta(max_length=1024)] = ""
    type: str = "audio_sample"
    model: str | None = None
    ref_text: ClipWords = ""
    speaker_description: Annotated[str, Meta(max_length=1024)] = ""
    speaker_embedding: Annotated[str, Meta(max_length=2**18)] = ""


class VoiceUpload(NamedTuple):
    voice: StoredVoice
    payload: bytes
    content: Audio | bytes
    """The decoded clip, or the JSON of an embedding."""


async def read_upload(ctx: RequestContext) -> VoiceUpload:
    fields, files = await read_form(ctx, "audio_sample")
    form, extras = parse(fields, VoiceForm, strict=False)
    ctx.resolve_model(form.model)
    if form.type != "audio_sample":
        raise unsupported("type", "a voice that is not made from an audio_sample")
    samples = files.get("audio_sample", [])
    if len(samples) + bool(form.speaker_embedding) != 1:
        raise invalid("audio_sample", "send one file as audio_sample")
    for name in extras:
        raise unsupported(name[:100])
    _check_name(name := form.name.strip())
    if not form.consent.strip():
        message = "consent is required: give a reference to your record of the speaker's consent"
        raise invalid("consent", message)
    payload, clip = form.speaker_embedding.encode(), None
    for file in samples:
        if (size := file.seek(0, io.SEEK_END)) > MAX_FILE_BYTES:
            message = f"audio_sample is too large: the file may have {MAX_FILE_BYTES >> 20} MiB"
            raise invalid("audio_sample", message)
        clip = await load_clip(ctx, lambda: samples[0], "audio_sample")
        ctx.memory.grow(3 * size + clip.samples.nbytes)
        file.seek(0)
        payload = await ctx.run_bulk(file.read)
    kinds = (kind for start, kind in _SIGNATURES.items() if payload.startswith(start))
    voice = StoredVoice(
        name=name,
        consent=form.consent,
        created_at=int(time.time()),
        file_size=len(payload),
        mime_type=next(kinds, "application/octet-stream"),
        ref_text=form.ref_text.strip(),
        speaker_description=form.speaker_description.strip(),
        is_embedding=clip is None,
    )
    return VoiceUpload(voice, payload, payload if clip is None else clip)


def _check_name(name: str) -> None:
    """A name must be usable as the last segment of the path that deletes it."""
    categories = {unicodedata.category(each) for each in name}
    is_visible = bool(name.strip(".") and categories - {"Cf", "Zs"})
    if not is_visible or categories & _UNPRINTABLE or "/" in name:
        raise invalid("name", "name must be printable text, with no slash, and not only dots")
    if name.lower() in OPENAI_VOICES:
        raise invalid("name", f"{name} means the default voice: choose another name")
    if is_voice_id(name.partition("-")[0]):
        raise invalid("name", "name looks like a voice's id: choose another name")


def check_not_built_in(name: str, built_in: Collection[str]) -> None:
    if voice_id(name) in map(voice_id, built_in):
        raise invalid("name", f"{name} is one of the model's own voices: choose another name")


def no_store_error() -> ClientError:
    message = (
        "this model has no store to keep a voice in: set spec.store in its manifest, or send the "
        "clip with each request as ref_audio"
    )
    return ClientError(400, message, code="no_store")


def created(voice: StoredVoice) -> web.Response:
    return json_response(voice.describe() | {"success": True, "voice": voice.describe()})


def deleted(name: str) -> web.Response:
    openai = {"id": voice_id(name), "object": "audio.voice.deleted", "deleted": True}
    return json_response(openai | {"success": True, "message": f"Voice {name[:128]!r} deleted"})


def listing(
    ctx: RequestContext,
    names: Iterable[str],
    stored: Sequence[StoredVoice],
    on_heads: Sequence[Any] = (),
) -> web.Response:
    """`on_heads` describes the voices that were uploaded to vLLM-Omni heads with no store."""
    ctx.memory.grow(sum(VOICE_BYTES + 2 * voice.memory_bytes for voice in stored))
    uploaded = [voice.describe() for voice in stored]
    brief = [{"id": each["id"], "name": each["name"]} for each in uploaded]
    voices = [*describe_voices(names), *brief]
    details = [] if ctx.secret else [*uploaded, *on_heads]  # a browser gets only the names
    return json_response({"voices": voices, "uploaded_voices": details})
