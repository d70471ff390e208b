"""Proxies the masters' HTTP and WebSocket requests to upstream's server, on a Unix socket."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Collection
from contextlib import aclosing
from typing import Any
from urllib.parse import quote, urlencode

import aiohttp
import msgspec
from yarl import URL

from omnistage_api.engines.vllm_releases import TRIED
from omnistage_runtime import Chunk, RequestError
from omnistage_runtime.engines.vllm_omni.ownership import FRAME_BYTES, Ownership
from omnistage_runtime.engines.vllm_omni.replica_counts import REPLICA_COUNTS_PATH, ReplicaCounts
from omnistage_runtime.proxy_protocol import (
    PROOF_PATH,
    ProxyClose,
    ProxyFormPart,
    ProxyFrame,
    ProxyRequest,
    ProxyResponse,
    unwrap,
    wrap,
)

CRASH_WAIT_SECONDS = 5
"""How long a request waits to fail after upstream drops its connection. If upstream has crashed,
the replica exits in that time, and the master retries the request."""

_FORWARDED_HEADERS = ("content-type", "content-disposition", "retry-after")
"""The response headers that reach the client, besides those that begin with `x-`."""


class UpstreamServerError(Exception):
    """Upstream's server failed a request, or closed the connection."""


class UpstreamProxy:
    def __init__(self, name: str, socket: str) -> None:
        self._name = name
        self._ownership = Ownership(name)
        self._outputs: Collection[str] = ()
        # No keep-alive: upstream closes idle connections after five seconds, which could race with
        # a new request.
        connector = aiohttp.UnixConnector(socket, limit=0, force_close=True)
        self._session = aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())

    async def close(self) -> None:
        await self._session.close()

    async def replica_counts(self) -> ReplicaCounts | None:
        """Returns None while the server is unreachable."""
        try:
            async with self._session.get(
                _url(ProxyRequest("GET", REPLICA_COUNTS_PATH))
            ) as response:
                body = await response.read()
        except aiohttp.ClientError:
            return None
        if not response.ok:
            releases = " or ".join(TRIED["vLLM-Omni"])
            raise UpstreamServerError(
                f"cannot count the replicas of this vLLM-Omni: use release {releases}"
            )
        counts = msgspec.json.decode(body, type=ReplicaCounts)
        self._outputs = counts.outputs
        return counts

    async def forward(self, inputs: AsyncIterator[Chunk], tenant: str) -> AsyncGenerator[Chunk]:
        """Proxies the request in the first chunk. Any later chunks are WebSocket frames."""
        request: ProxyRequest = unwrap(await anext(inputs))
        if request.path == PROOF_PATH:
            request = readiness_request(self._outputs)
        upstream = (
            self._websocket(request, inputs, tenant) if request.websocket else self._http(request)
        )
        pieces = self._ownership.guard(request, tenant, upstream)
        try:
            async with aclosing(pieces):
                async for piece in pieces:
                    yield wrap(piece)
        except aiohttp.ClientError as error:
            await asyncio.sleep(CRASH_WAIT_SECONDS)
            raise UpstreamServerError(f"vLLM-Omni hung up: {error}") from error

    async def _http(self, request: ProxyRequest) -> AsyncGenerator[ProxyResponse | ProxyFrame]:
        async with self._session.request(
            request.method, _url(request), data=_body(request), allow_redirects=False
        ) as response:
            if not response.ok:
                error = _error_body(response.status, await response.read())
                yield ProxyResponse(
                    self._name, response.status, {"content-type": "application/json"}
                )
                yield ProxyFrame(error)
                return
            headers = {name.lower(): value for name, value in response.headers.items()}
            kept = {
                k: v for k, v in headers.items() if k in _FORWARDED_HEADERS or k.startswith("x-")
            }
            # Hold back the headers until the body starts. The master can retry a request on another
            # head only while the client has been sent nothing.
            data = await response.content.read(FRAME_BYTES)
            yield ProxyResponse(self._name, response.status, kept, response.content_length)
            while data:
                yield ProxyFrame(data)
                data = await response.content.read(FRAME_BYTES)

    async def _websocket(
        self, request: ProxyRequest, inputs: AsyncIterator[Chunk], tenant: str
    ) -> AsyncGenerator[ProxyResponse | ProxyFrame | ProxyClose]:
        try:
            socket = await self._session.ws_connect(_url(request), max_msg_size=0)
        except aiohttp.WSServerHandshakeError as error:
            raise RequestError(f"this model has no WebSocket at {request.path}") from error
        refused: list[RequestError] = []
        sending = asyncio.create_task(self._send_frames(socket, inputs, tenant, refused))
        try:
            yield ProxyResponse(self._name, 101)
            while (message := await socket.receive()).type in _DATA:
                text = isinstance(message.data, str)
                yield ProxyFrame(message.data.encode() if text else message.data, text)
            if refused:
                raise refused[0]
            if message.type != aiohttp.WSMsgType.CLOSE:
                raise aiohttp.ServerDisconnectedError
            yield ProxyClose(message.data or aiohttp.WSCloseCode.OK, message.extra or "")
        finally:
            sending.cancel()
            await asyncio.gather(sending, socket.close(), return_exceptions=True)

    async def _send_frames(
        self,
        socket: aiohttp.ClientWebSocketResponse,
        inputs: AsyncIterator[Chunk],
        tenant: str,
        refused: list[RequestError],
    ) -> None:
        """If it refuses a frame, it adds the reason to `refused` and closes the socket."""
        async for chunk in inputs:
            frame: ProxyFrame = unwrap(chunk)
            if not frame.text:
                await socket.send_bytes(frame.data)
                continue
            try:
                self._ownership.check_voices(frame.data, tenant)
            except RequestError as error:
                refused.append(error)
                await socket.close()
                return
            await socket.send_str(frame.data.decode())


_DATA = (aiohttp.WSMsgType.TEXT, aiohttp.WSMsgType.BINARY)


def readiness_request(outputs: Collection[str]) -> ProxyRequest:
    """Returns a small request that goes through every stage of a pipeline with these outputs."""

    def post(path: str, **body: Any) -> ProxyRequest:
        return ProxyRequest("POST", path, json=msgspec.json.encode(body))

    image_fields = {"prompt": "a red square", "num_inference_steps": 1, "size": "256x256"}
    if "image" in outputs:
        return post("/v1/images/generations", **image_fields)
    if "video" in outputs:
        form = [ProxyFormPart(name, str(value).encode()) for name, value in image_fields.items()]
        return ProxyRequest("POST", "/v1/videos/sync", form=form)
    if "text" in outputs:
        turn = {"role": "user", "content": "Say hello."}
        modalities = [kind for kind in ("text", "audio") if kind in outputs]
        return post("/v1/chat/completions", messages=[turn], modalities=modalities, max_tokens=8)
    if "audio" in outputs:
        return post("/v1/audio/speech", input="Hello.")
    return ProxyRequest("GET", "/health")


def _url(request: ProxyRequest) -> URL:
    query = f"?{urlencode(request.query)}" if request.query else ""
    return URL(f"http://localhost{quote(request.path)}{query}", encoded=True)


def _body(request: ProxyRequest) -> aiohttp.Payload | None:
    if request.form is None:
        if request.json is None:
            return None
        return aiohttp.BytesPayload(request.json, content_type="application/json")
    writer = aiohttp.MultipartWriter("form-data")
    for part in request.form:
        payload = aiohttp.BytesPayload(part.data, content_type=part.content_type or "text/plain")
        named = {} if part.filename is None else {"filename": part.filename}
        payload.set_content_disposition("form-data", False, name=part.name, **named)
        writer.append_payload(payload)
    return writer


def _error_body(status: int, body: bytes) -> bytes:
    """Returns an error response's body in OpenAI's format, to pass on to the client.

    Bad input and server failures raise instead, so that the masters count them in their metrics.
    """
    try:
        found = msgspec.json.decode(body, type=dict)
    except msgspec.DecodeError:
        found = {"detail": body.decode(errors="replace")}
    error = found.get("error")
    if not isinstance(error, dict):  # FastAPI's own errors have only a `detail`.
        error = {"message": str(error or found.get("detail", found))}
    message, param = str(error.get("message")), error.get("param")
    if status in (400, 422):
        raise RequestError(message, param=param if isinstance(param, str) else None)
    if status >= 500 and status != 501:
        raise UpstreamServerError(f"vLLM-Omni answered {status}: {message}")
    openai_error = {
        "message": message,
        "type": "invalid_request_error",
        "param": param,
        "code": None,
    }
    return msgspec.json.encode({"error": openai_error})
