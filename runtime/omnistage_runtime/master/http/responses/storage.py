"""Keeps responses in the store, for `previous_response_id`, item references, GET and DELETE.

A record holds only its own turn, and the ids of the latest responses before it. So a conversation
takes space in proportion to its length, its turns can be read in parallel, and deleting a response
deletes the only copy of its turn. An output item's id contains its response's id, so a reference
needs no index.
"""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from omnistage_runtime.master.errors import ApiError, ClientError, ServerError
from omnistage_runtime.master.http.bodies import TEXT_COPIES, run_sized
from omnistage_runtime.master.http.context import RequestContext
from omnistage_runtime.master.http.json_scanner import check_text_size
from omnistage_runtime.master.http.responses import kept_items
from omnistage_runtime.master.http.responses.input_items import Item, OutputItem
from omnistage_runtime.master.memory import Reservation, forget_frames
from omnistage_runtime.master.store.layout import (
    LIFETIME_SECONDS,
    ModelStore,
    StoredRecord,
    in_parallel,
)

Json = dict[str, Any]
MAX_EARLIER_IDS = 64
_RESPONSE_ID = re.compile(r"resp_[0-9a-f]{24}")
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{24})[0-9a-f]+")


class StoredResponse(Struct):
    """The header of a response's record. The payload is its input items, as JSON."""

    response: Json
    earlier_ids: list[str] = []
    """The latest responses that it continues, oldest first. The oldest of them names the rest."""


class _Turn(NamedTuple):
    """What a later request needs of a response. Its tools and instructions may be far larger."""

    earlier_ids: list[str]
    input: bytes
    output: bytes


class History(NamedTuple):
    ids: list[str]
    """The latest responses of the conversation, oldest first."""
    items: list[Item]


def _store(ctx: RequestContext, param: str | None) -> ModelStore:
    if ctx.app.store is None:
        message = (
            "responses are not stored, because this model has no spec.store: set one, or send the "
            "whole conversation as input"
        )
        raise ClientError(400 if param else 404, message, code="no_store", param=param)
    return ctx.app.store


async def _read(
    ctx: RequestContext, id: str, memory: Reservation, param: str | None = None
) -> StoredRecord[StoredResponse] | None:
    store = _store(ctx, param)
    if not _RESPONSE_ID.fullmatch(id):
        return None
    return await store.read(store.key("responses", ctx.tenant, id), StoredResponse, memory)


def _not_found(id: str, param: str | None = None, cure: str = "") -> ApiError:
    days = LIFETIME_SECONDS["responses"] // 86_400
    message = (
        f"there is no response {id[:100]!r}: it was not stored, it was deleted, or it is over "
        f"{days} days old{cure}"
    )
    code = "previous_response_not_found" if param else "not_found"
    return ClientError(400 if param else 404, message, code=code, param=param)


async def save(
    ctx: RequestContext, response: Json, earlier_ids: list[str], items: bytes, *, required: bool
) -> bool:
    """Returns whether the response was stored. If that is `required`, a failure is raised."""
    store = _store(ctx, "store")
    key = store.key("responses", ctx.tenant, response["id"])
    header = StoredResponse(response, earlier_ids[-MAX_EARLIER_IDS:])
    try:
        ctx.memory.grow(2 * len(items))
        await store.write(key, header, items, optional=not required)
    except ApiError:
        if required:
            raise
        return False
    return True


async def retrieve(ctx: RequestContext, id: str) -> Json:
    if (record := await _read(ctx, id, ctx.memory)) is None:
        raise _not_found(id)
    return record.header.response


async def delete(ctx: RequestContext, id: str) -> None:
    store = _store(ctx, None)
    if not (
        _RESPONSE_ID.fullmatch(id) and await store.delete(store.key("responses", ctx.tenant, id))
    ):
        raise _not_found(id)


async def history(ctx: RequestContext, previous_id: str | None) -> History:
    """Returns the conversation so far. It is refused if a turn is gone, and never shortened."""
    if not previous_id:
        return History([], [])
    param = "previous_response_id"

    async def read(id: str) -> _Turn:
        with ctx.reservation() as memory:
            if (record := await _read(ctx, id, memory, param)) is None:
                cure = ". It is an earlier turn, so send the whole conversation as input"
                raise _not_found(id, param, "" if id == previous_id else cure)
            output = msgspec.json.encode(record.header.response["output"])
            ctx.memory.grow(3 * (len(record.payload) + len(output)))
            return _Turn(record.header.earlier_ids, bytes(record.payload), output)

    turns = [await read(previous_id)]
    ids = [*turns[0].earlier_ids, previous_id]
    while turns[0].earlier_ids:
        turns = await in_parallel(read, turns[0].earlier_ids) + turns
    texts = [text for turn in turns for text in (turn.input, turn.output)]

    def decode() -> list[Item]:
        return [item for text in texts for item in msgspec.json.decode(text, type=list[Item])]

    return History(ids, await run_sized(ctx, sum(map(len, texts)) // 16, decode))


async def referenced_items(ctx: RequestContext, ids: list[str]) -> dict[str, OutputItem]:
    """Items that the store lacks may be in the masters' memory, from a time when it was down."""
    found: dict[str, Json] = {}
    failure = None
    try:
        found = await _stored_items(ctx, ids)
    except ServerError as error:
        failure = forget_frames(error)
    try:
        kept = await kept_items.look_up(ctx, [id for id in ids if id not in found])
    except ClientError as error:
        raise failure or error from None
    sizes = {id: len(msgspec.json.encode(item)) for id, item in found.items()}
    check_text_size(size := sum(sizes.get(id, 0) for id in ids))  # an id may be repeated
    ctx.memory.grow(TEXT_COPIES * size)
    return kept | msgspec.convert(found, dict[str, OutputItem])


async def _stored_items(ctx: RequestContext, ids: Iterable[str]) -> dict[str, Json]:
    if ctx.app.store is None or not (wanted := set(ids)):
        return {}

    async def output(response_id: str) -> list[Json]:
        record = await _read(ctx, response_id, ctx.memory)
        return record.header.response["output"] if record else []

    response_ids = {f"resp_{found[1]}" for found in map(_ITEM_ID.fullmatch, wanted) if found}
    items = (item for each in await in_parallel(output, response_ids) for item in each)
    return {
        item["id"]: item for item in items if item["id"] in wanted and item["type"] != "reasoning"
    }
