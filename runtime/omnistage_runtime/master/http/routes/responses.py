"""Handles /v1/responses, by running the same request as a chat would."""

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import msgspec
from aiohttp import web

from omnistage_runtime.chunk import Chunk
from omnistage_runtime.master.errors import ApiError
from omnistage_runtime.master.http.bodies import read_json, run_sized
from omnistage_runtime.master.http.buffering import OutputMeter
from omnistage_runtime.master.http.chat_request import build_chat_request
from omnistage_runtime.master.http.context import RequestContext, json_response, new_id
from omnistage_runtime.master.http.fields import unsupported
from omnistage_runtime.master.http.messages import PartReader
from omnistage_runtime.master.http.proxy.chat_chunks import answer_chunks
from omnistage_runtime.master.http.proxy.handlers import forward_chat
from omnistage_runtime.master.http.responses import kept_items, storage
from omnistage_runtime.master.http.responses.body import (
    CHAT_NAMES,
    ResponsesBody,
    chat_options,
    keep_media,
    parse_body,
    rename_param,
    repeated_fields,
)
from omnistage_runtime.master.http.responses.input_items import (
    MessageItem,
    chat_messages,
    referenced_ids,
    resolved,
)
from omnistage_runtime.master.http.responses.output_items import ResponseBuilder
from omnistage_runtime.master.memory import Reservation
from omnistage_runtime.master.scheduling.stream import ResponseStream


class _Turn(NamedTuple):
    earlier_ids: list[str]
    input_items: bytes


class _Translated(NamedTuple):
    body: ResponsesBody
    """It has no `input`, so that the media's base64 is freed with `chat`."""
    chat: dict[str, Any]
    places: dict[str, str]
    turn: _Turn | None
    """None if the response is not to be stored."""


async def create(ctx: RequestContext) -> web.StreamResponse:
    reader = PartReader(ctx)
    with ctx.reservation() as body_memory:
        body, chat, places, turn = await _translate(ctx, body_memory)
        with _responses_names(places):
            _, request = await build_chat_request(ctx, reader, chat)
        del chat
    with _responses_names(places):
        async with ctx.dispatch(request) as stream:
            reader.cache_decoded()
            builder = _builder(ctx, body, request.id, stream.route.sampling_stage.name)
            if body.stream:
                failure = await _stream(ctx, builder, _batches(stream))
            else:
                failure = None
                chunks = await stream.collect(OutputMeter(ctx, can_stream=True).add_chunks)
                ctx.ignore_reported(chunks)
                await run_sized(ctx, 32 * len(chunks), partial(builder.add, chunks))
    return await _finish(ctx, body, turn, builder, failure)


async def create_on_head(ctx: RequestContext) -> web.StreamResponse:
    """For a vLLM-Omni model, whose head is sent a streamed chat."""
    body, chat, places, turn = await _translate(ctx, ctx.memory)
    chat |= {"modalities": ["text"], "stream": True, "stream_options": {"include_usage": True}}
    with _responses_names(places):
        async with forward_chat(ctx, chat) as upstream:
            if not upstream.ok:
                return await upstream.relay()
            builder = _builder(ctx, body, new_id(), "")
            failure = await _stream(ctx, builder, answer_chunks(ctx, upstream))
    return await _finish(ctx, body, turn, builder, failure)


async def _translate(ctx: RequestContext, body_memory: Reservation) -> _Translated:
    body, chat, ignored = parse_body(await read_json(ctx, keep_media, body_memory))
    ctx.resolve_model(body.model)
    ctx.ignore(*ignored)
    ctx.field_names = CHAT_NAMES
    items = [MessageItem("user", body.input)] if isinstance(body.input, str) else body.input
    items = resolved(items, await storage.referenced_items(ctx, referenced_ids(items)))
    history = await storage.history(ctx, body.previous_response_id)
    chat["messages"], places = chat_messages(body.instructions, history.items, items)
    turn, body.input = None, []
    if ctx.app.store and body.store is not False and not ctx.is_proof:
        encoded = await run_sized(ctx, body_memory.size // 16, partial(msgspec.json.encode, items))
        ctx.memory.grow(len(encoded))
        turn = _Turn(history.ids, encoded)
    return _Translated(body, chat | chat_options(body), places, turn)


@contextmanager
def _responses_names(places: dict[str, str]) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        rename_param(error, places)
        raise


def _builder(ctx: RequestContext, body: ResponsesBody, id: str, stage: str) -> ResponseBuilder:
    fields = {"id": f"resp_{id}", "model": ctx.resolve_model(body.model)} | repeated_fields(body)
    return ResponseBuilder(fields, stage, streaming=body.stream)


async def _batches(stream: ResponseStream) -> AsyncIterator[list[Chunk]]:
    while batch := await stream.read():
        yield batch


async def _stream(
    ctx: RequestContext, builder: ResponseBuilder, batches: AsyncIterator[list[Chunk]]
) -> ApiError | None:
    """Writes events as they come. Returns an error that came too late for an HTTP status."""
    meter = OutputMeter(ctx, copies=6)  # four of the closing events hold the whole answer
    try:
        async for batch in batches:
            meter.add(sum(_kept_bytes(chunk) for chunk in batch))
            ctx.ignore_reported(batch)
            builder.add(batch)
            await ctx.write(builder.take_events())
    except ApiError as error:
        if ctx.response is None:
            raise
        return error
    return None


def _kept_bytes(chunk: Chunk) -> int:
    return 16 + len(chunk.text.encode()) + (len(str(chunk.meta)) if chunk.meta else 0)


async def _finish(
    ctx: RequestContext,
    body: ResponsesBody,
    turn: _Turn | None,
    builder: ResponseBuilder,
    failure: ApiError | None,
) -> web.StreamResponse:
    if failure is None:
        response = builder.finish()
        try:
            await _keep(ctx, body, turn, response)
        except ApiError as error:
            if ctx.response is None:
                raise
            failure = error
    if failure is not None:
        builder.fail(failure)
        return await ctx.end(builder.take_events())
    builder.complete(response)
    return await ctx.end(builder.take_events()) if body.stream else json_response(response)


async def _keep(
    ctx: RequestContext, body: ResponsesBody, turn: _Turn | None, response: dict[str, Any]
) -> None:
    """Sets the response's `store` to whether it was stored. Only `store: true` makes it a must."""
    response["store"] = turn is not None  # as the stored copy must have it
    if turn:
        response["store"] = await storage.save(ctx, response, *turn, required=bool(body.store))
    if body.store is not False and not response["store"]:
        await kept_items.keep(ctx, response["output"])


async def retrieve(ctx: RequestContext) -> web.Response:
    if ctx.http_request.query.get("stream", "false") != "false":
        raise unsupported("stream", "streaming a stored response")
    return json_response(await storage.retrieve(ctx, ctx.path_params["id"]))


async def delete(ctx: RequestContext) -> web.Response:
    await storage.delete(ctx, id := ctx.path_params["id"])
    return json_response({"id": id, "object": "response", "deleted": True})
