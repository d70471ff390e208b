"""Gives a stored voice to the vLLM-Omni head that is about to speak in it.

The scheduler picks a head as for any request, and that head is asked which voices it has. So a new
or restarted head needs no setup, and masters share no state but the store. On a head, a voice goes
by an *alias* made of its id and a digest of its tenant and version. Tenants can therefore use the
same name, and a head's copy of a replaced or deleted voice is never spoken.
"""

import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

from omnistage_runtime.chunk import Audio
from omnistage_runtime.master.errors import ApiError, ClientError, ServerError
from omnistage_runtime.master.http.context import RequestContext
from omnistage_runtime.master.http.proxy.heads import HeadReplica, forward, get_from_all_heads
from omnistage_runtime.master.http.voice_library import (
    DECODING_BYTES,
    ID_PREFIX,
    StoredVoice,
    VoiceLibrary,
    is_voice_id,
    no_voice_error,
    voice_id,
)
from omnistage_runtime.master.store.layout import name_digest
from omnistage_runtime.proxy_protocol import ProxyFormPart, ProxyRequest

PATH = "/v1/audio/voices"
MAX_ON_HEAD = 100
"""The most voices of one tenant on a head. The oldest is removed, and given again if used."""
_ALIAS = re.compile(rf"{ID_PREFIX}[0-9a-f]{{32}}-[0-9a-f]{{12}}")


class HeadVoices(NamedTuple):
    head: HeadReplica
    built_in: list[str]
    aliases: list[str]
    """The aliases of the tenant's voices that the head has, oldest first."""


def is_alias(name: str) -> bool:
    return _ALIAS.fullmatch(name.strip().lower()) is not None


def alias_of(tenant: str, name: str, version: str) -> str:
    return f"{voice_id(name)}-{name_digest(f'{tenant}/{version}')[:12]}"


def built_in_names(listing: dict[str, Any]) -> list[str]:
    uploaded = {voice["name"].lower() for voice in listing["uploaded_voices"]}
    return [name for name in listing["voices"] if name.lower() not in uploaded]


async def head_voices(
    ctx: RequestContext, head: HeadReplica | None = None, affinity: str | None = None
) -> HeadVoices | None:
    """Asks `head`, or the one that the scheduler picks. Returns None if the model has no voices."""
    async with forward(ctx, ProxyRequest("GET", PATH), head, affinity) as upstream:
        if not upstream.ok:
            return None
        listing = await upstream.json()
        head = upstream.head
    names = [voice["name"] for voice in listing["uploaded_voices"]]
    return HeadVoices(head, built_in_names(listing), list(filter(is_alias, names)))


async def give(
    ctx: RequestContext, library: VoiceLibrary, on_head: HeadVoices, names: Collection[str]
) -> dict[str, str]:
    """Makes sure that the head has the stored voices among `names`, and returns their aliases."""
    aliases = {}
    for name in names:
        if info := await library.find(ctx.tenant, name):
            aliases[name] = alias_of(ctx.tenant, name, info.version)
        elif is_alias(name) or is_voice_id(name):
            raise no_voice_error(name)
    for name in aliases:
        if aliases[name] in on_head.aliases:
            continue
        if (voice := await library.load(ctx.tenant, name, ctx.run_bulk)) is None:
            raise no_voice_error(name)
        aliases[name] = alias = alias_of(ctx.tenant, name, voice.version)
        await _make_room(ctx, on_head, alias, aliases.values())
        await upload(ctx, on_head.head, alias, voice.header, voice.content)
        on_head.aliases.append(alias)
    return aliases


async def _make_room(
    ctx: RequestContext, on_head: HeadVoices, new: str, needed: Collection[str]
) -> None:
    spare = [alias for alias in on_head.aliases if alias not in needed]
    replaced = [alias for alias in spare if alias.startswith(new.partition("-")[0])]
    for alias in replaced or spare[: max(0, len(on_head.aliases) + 1 - MAX_ON_HEAD)]:
        on_head.aliases.remove(alias)
        await remove(ctx, on_head.head, alias)


async def upload(
    ctx: RequestContext, head: HeadReplica, alias: str, voice: StoredVoice, content: Audio | bytes
) -> None:
    """Upstream puts `consent` in a file's name, which a long one would overflow."""
    texts = {"name": alias, "consent": "stored", "ref_text": voice.ref_text}
    form = [ProxyFormPart(name, text.encode()) for name, text in texts.items() if text]
    if isinstance(content, bytes):
        form.append(ProxyFormPart("speaker_embedding", content))
    else:
        file = await ctx.run_bulk(lambda: _wav(content), DECODING_BYTES)
        form.append(ProxyFormPart("audio_sample", file, "upload.wav", "audio/wav"))
    async with forward(ctx, ProxyRequest("POST", PATH, form=form), head) as upstream:
        answer = await upstream.json()
        if not upstream.ok:
            kind = ClientError if upstream.status.code < 500 else ServerError
            raise kind(upstream.status.code, answer["error"]["message"], param="voice")


def _wav(clip: Audio) -> bytes:
    """Upstream cannot read M4A or WebM, and refuses a file over 10 MB or a sample over 30 s."""
    from omnistage_runtime.media.encoding import AudioFileEncoder
    from omnistage_runtime.media.voice_clip import MAX_SECONDS

    cut = Audio(clip.samples[: MAX_SECONDS * clip.rate], clip.rate)
    return AudioFileEncoder("wav", whole=True).encode([cut], last=True)


async def remove(ctx: RequestContext, head: HeadReplica, alias: str) -> None:
    """A failure only leaves a copy that nothing can name, until the head stops."""
    with suppress(ApiError):
        async with forward(ctx, ProxyRequest("DELETE", f"{PATH}/{alias}"), head) as upstream:
            await upstream.body()


async def remove_outdated(ctx: RequestContext, library: VoiceLibrary, name: str) -> None:
    """Takes a deleted or replaced voice off every head, or an open WebSocket could use it."""
    with suppress(ApiError):
        listings, info = await get_from_all_heads(ctx, PATH), await library.find(ctx.tenant, name)
        current = info and alias_of(ctx.tenant, name, info.version)
        for head, listing in listings.items():
            for voice in listing["uploaded_voices"]:
                found = voice["name"]  # it may also have been uploaded before there was a store
                its_id = voice_id(found.partition("-")[0] if is_alias(found) else found)
                if its_id == voice_id(name) and found != current:
                    await remove(ctx, head, found)
