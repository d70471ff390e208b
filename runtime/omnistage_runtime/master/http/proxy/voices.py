"""Handles the voices of a vLLM-Omni model, and routes each request to a head that has its voice.

With a store, any head can be given a voice. Without one, only the head that received it has it.
"""

import secrets
import time
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from aiohttp import web

from omnistage_runtime.master.errors import ClientError
from omnistage_runtime.master.http import voice_uploads
from omnistage_runtime.master.http.context import RequestContext
from omnistage_runtime.master.http.fields import OPENAI_VOICES
from omnistage_runtime.master.http.proxy import stored_voices, upstream_request
from omnistage_runtime.master.http.proxy.heads import (
    HeadReplica,
    forward,
    get_from_all_heads,
    routable_heads,
)
from omnistage_runtime.master.http.proxy.stored_voices import PATH, is_alias
from omnistage_runtime.master.http.voice_cloning import cannot_clone_error
from omnistage_runtime.master.http.voice_library import VoiceLibrary
from omnistage_runtime.master.scheduling.dispatcher import Dispatcher

CACHE_SECONDS = 30
MAX_VOICES_IN_REQUEST = 32


@dataclass
class _VoiceCache:
    owners: dict[str, HeadReplica | None] = field(default_factory=dict)
    """Keyed by lower-case name, as upstream compares them. None marks a built-in voice."""
    expires_at: float = 0
    built_in: frozenset[str] = frozenset()
    """These need no store and no extra request to a head, while the table has `table_version`."""
    table_version: int = -1


_caches = WeakKeyDictionary[Dispatcher, dict[str, _VoiceCache]]()
"""By tenant, since a head shows each tenant only its own uploads."""


def _cache(ctx: RequestContext) -> _VoiceCache:
    return _caches.setdefault(ctx.master.dispatcher, {}).setdefault(ctx.tenant, _VoiceCache())


async def owner_of(
    ctx: RequestContext, voice: object, *, fresh: bool = False
) -> HeadReplica | None:
    """Returns the head that has this voice, or None if any head can serve it."""
    if not isinstance(voice, str) or not voice or voice in OPENAI_VOICES:
        return None
    if len(heads := routable_heads(ctx)) < 2:
        return None
    cache, name = _cache(ctx), voice.lower()
    stale = time.monotonic() > cache.expires_at or cache.owners.get(name, "") not in (None, *heads)
    if fresh or stale:
        cache.owners = _owners(await get_from_all_heads(ctx, PATH))
        cache.expires_at = time.monotonic() + CACHE_SECONDS
    return cache.owners.get(name)


def _voice_fields(body: dict[str, Any]) -> list[tuple[dict[str, Any], str]]:
    """Returns each object and key that names a voice. It unwraps OpenAI's `{"id": …}`."""
    items, found = body.get("items"), []
    parts = (body, body.get("session"), *(items if isinstance(items, list) else ()))
    for part in (each for each in parts if isinstance(each, dict)):
        for key in ("voice", "speaker"):
            if isinstance(value := part.get(key), dict) and isinstance(value.get("id"), str):
                part[key] = value["id"]
            if isinstance(part.get(key), str) and part[key] and part[key] not in OPENAI_VOICES:
                found.append((part, key))
    return found


async def place_voices(
    ctx: RequestContext,
    body: dict[str, Any],
    affinity: str | None = None,
    head: HeadReplica | None = None,
) -> HeadReplica | None:
    """Returns the head that has the uploaded voices that a request or a batch names, if any.

    It gives that head the stored ones, and replaces their names in `body` with their aliases.
    `head` is set for a WebSocket that is already open.
    """
    if not (fields := _voice_fields(body)):
        return None
    cache = _cache(ctx)
    if cache.table_version != (version := ctx.master.dispatcher.table.version):
        cache.built_in, cache.table_version = frozenset(), version
    names = {part[key] for part, key in fields if part[key].lower() not in cache.built_in}
    if len(names) > MAX_VOICES_IN_REQUEST:
        message = f"a request may name {MAX_VOICES_IN_REQUEST} uploaded voices"
        raise ClientError(400, message, param="voice")
    heads, library = set(), ctx.app.voices
    if names and library and (on_head := await stored_voices.head_voices(ctx, head, affinity)):
        cache.built_in = frozenset(map(str.lower, on_head.built_in))
        names = {name for name in names if name.lower() not in cache.built_in}
        if aliases := await stored_voices.give(ctx, library, on_head, names):
            heads, names = {on_head.head}, names - aliases.keys()
        for part, key in fields:
            part[key] = aliases.get(part[key], part[key])
    if head is None:
        heads |= {owner for name in sorted(names) if (owner := await owner_of(ctx, name))}
    if len(heads) > 1:
        message = "these uploaded voices are kept by different heads: send a request for each"
        raise ClientError(400, message, param="voice")
    return next(iter(heads), None)


async def list_voices(ctx: RequestContext) -> web.StreamResponse:
    # No head lists voices if the model is scaled to zero or has none. Forward the request then.
    if not (lists := list((await get_from_all_heads(ctx, PATH)).values())):
        async with forward(ctx, upstream_request.without_body(ctx)) as upstream:
            if not upstream.ok:
                return await upstream.relay()
            lists = [await upstream.json()]
    names = sorted({name for each in lists for name in each["voices"] if not is_alias(name)})
    uploaded = [v for each in lists for v in each["uploaded_voices"] if not is_alias(v["name"])]
    stored = await ctx.app.voices.list(ctx.tenant) if ctx.app.voices else []
    return voice_uploads.listing(ctx, names, stored, uploaded)


async def upload(ctx: RequestContext) -> web.StreamResponse:
    if ctx.app.voices:
        return await _upload_to_store(ctx, ctx.app.voices)
    request = await upstream_request.from_client(ctx)
    names = (part.data for part in request.form or () if part.name == "name")
    name = next(names, b"").decode(errors="replace")
    if name.lower() in OPENAI_VOICES:
        raise ClientError(400, f"{name} means the default voice: choose another name", param="name")
    async with forward(ctx, request, await owner_of(ctx, name, fresh=True)) as upstream:
        return await upstream.relay()


async def _upload_to_store(ctx: RequestContext, library: VoiceLibrary) -> web.Response:
    """Tries the voice on a head first, so that the store never has one that heads refuse."""
    voice, payload, content = await voice_uploads.read_upload(ctx)
    await library.check_room(ctx.tenant, voice.name)
    if (on_head := await stored_voices.head_voices(ctx)) is None:
        raise cannot_clone_error("audio_sample")
    voice_uploads.check_not_built_in(voice.name, on_head.built_in)
    trial = stored_voices.alias_of(ctx.tenant, secrets.token_hex(), "")
    await stored_voices.upload(ctx, on_head.head, trial, voice, content)
    await stored_voices.remove(ctx, on_head.head, trial)
    await library.save(ctx.tenant, voice, payload)
    await stored_voices.remove_outdated(ctx, library, voice.name)
    return voice_uploads.created(voice)


async def delete(ctx: RequestContext) -> web.StreamResponse:
    name = ctx.path_params["name"]
    if ctx.app.voices and await ctx.app.voices.delete(ctx.tenant, name):
        await stored_voices.remove_outdated(ctx, ctx.app.voices, name)
        return voice_uploads.deleted(name)
    async with forward(
        ctx, upstream_request.without_body(ctx), await owner_of(ctx, name, fresh=True)
    ) as upstream:
        _caches.pop(ctx.master.dispatcher, None)
        return await upstream.relay()


def _owners(lists: dict[HeadReplica, Any]) -> dict[str, HeadReplica | None]:
    built_in = {name.lower(): None for each in lists.values() for name in each["voices"]}
    return built_in | {
        v["name"].lower(): h for h, each in lists.items() for v in each["uploaded_voices"]
    }
