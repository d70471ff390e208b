"""`RequestContext`, which a route's handler uses to dispatch work and to write its response."""

import asyncio
import hmac
import secrets
import time
from collections.abc import (
    AsyncIterator,
    Callable,
    Collection,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import (
    AbstractAsyncContextManager,
    asynccontextmanager,
    contextmanager,
    nullcontext,
    suppress,
)
from functools import cached_property
from typing import IO, Any, TypeVar

import msgspec
from aiohttp import web

from omnistage_api.control import REVISION_HEADER, Limits
from omnistage_api.graph import Kind, NoRouteError, Route, Stage, Task, find_route
from omnistage_runtime.chunk import Chunk
from omnistage_runtime.master.errors import ClientError, ServerError
from omnistage_runtime.master.http import cors
from omnistage_runtime.master.http.app_state import AppState
from omnistage_runtime.master.http.client_secrets import (
    ClientSecret,
    check_secret,
    looks_like_secret,
)
from omnistage_runtime.master.http.executors import run_live
from omnistage_runtime.master.http.fields import VoiceId, voice_param
from omnistage_runtime.master.http.hints import (
    BOOKKEEPING_FIELDS,
    IGNORED_HEADER,
    header_value,
    is_openai_model,
    optional_fields,
    reported_names,
)
from omnistage_runtime.master.http.keys import presented_key
from omnistage_runtime.master.http.packed_size import packed_bytes
from omnistage_runtime.master.http.timeline import RequestTimeline
from omnistage_runtime.master.http.voice_dispatch import launch_in_voice
from omnistage_runtime.master.http.voice_library import VoiceLibrary, may_clone
from omnistage_runtime.master.memory import Reservation
from omnistage_runtime.master.scheduling.request import InferenceRequest
from omnistage_runtime.master.scheduling.route_plan import honours, ignored_hints
from omnistage_runtime.master.scheduling.stream import ResponseStream
from omnistage_runtime.media.errors import MediaError

TIMELINE_HEADER = "omnistage-timeline"
EVENT_STREAM = "text/event-stream"
DONE = b"data: [DONE]\n\n"
STREAM_BYTES = 384 * 2**10
"""What an open request can hold unread: its window of output, and the socket's write buffer."""
SCRATCH_WAIT_SECONDS = 5
"""How long bulk work waits for memory, since that of other bulk work is soon free again."""

T = TypeVar("T")


class _LazyHeadersResponse(web.StreamResponse):
    _send_headers_immediately = False  # send them in one packet with the first data


class RequestContext:
    """The state of one HTTP request or WebSocket connection."""

    def __init__(self, request: web.Request, app: AppState) -> None:
        self.http_request = request
        self.app = app
        self.master = app.master
        self.limits: Limits = app.master.dispatcher.table.limits
        self.pinned_revision = request.headers.get(REVISION_HEADER) or None
        self.drawn_revision: str | None = None
        """The revision that the router drew, if native and forwarded revisions share traffic."""
        self.is_proof = False
        """True if the master sent this request itself, to prove that a revision works."""
        self.stream: ResponseStream | None = None
        """The output of the latest `dispatch`."""
        self.response: web.StreamResponse | None = None
        """None until the response's headers have been sent."""
        self.field_names: Mapping[str, str] = {}
        """The client's names for the fields that a route has renamed for the stages."""
        self.path_params: dict[str, str] = {}
        self.files: list[IO[bytes]] = []
        self.tenant = ""
        self.secret: ClientSecret | None = None
        """Set if the client sent a client secret in place of an API key."""
        self.playback_grace = 0.0
        """For how many more seconds than `writeSeconds` a listener may seem to read nothing."""
        self.preempted = False
        """True if the handler was cancelled to give its memory to another tenant."""
        self._timeline = RequestTimeline() if TIMELINE_HEADER in request.headers else None
        self._ignored: set[str] = set()
        self._task = asyncio.current_task()
        self._reservations: list[Reservation] = []

    def authenticate(self) -> None:
        """Raises a 401 unless the API key or client secret is valid.

        An open WebSocket repeats this check. It outlives a secret's expiry, but not its revocation.
        """
        keys = self.app.keys
        if self.secret is not None:
            if self.secret.key_digest not in keys.digests_of(self.tenant):
                raise ClientError(401, "the client secret was revoked", code="invalid_api_key")
            return
        key = presented_key(self.http_request)
        if looks_like_secret(key) and not (keys.required and keys.tenant_of(key)):
            self.secret = check_secret(self.master.key, key, keys.digests_of, time.time())
            self.tenant = self.secret.claims.tenant
            return
        self.is_proof = hmac.compare_digest(key, self.master.own_token.encode())
        tenant = "" if self.is_proof else keys.tenant_of(key)
        if tenant is None or self.tenant not in ("", tenant):
            message = "the API key is not valid" if key else "send an API key as a bearer token"
            raise ClientError(401, message, code="invalid_api_key")
        self.tenant = tenant

    @property
    def session_preset(self) -> dict[str, Any]:
        """The settings that a Realtime session starts with, which a client secret may hold."""
        return self.secret.claims.session_preset() if self.secret else {}

    @cached_property
    def memory(self) -> Reservation:
        """This request's part of the memory budget."""
        return self.reservation()

    def reservation(self) -> Reservation:
        """Returns a new reservation, which is released when the request ends, if not before."""
        self._reservations = [each for each in self._reservations if each.size or not each.closed]
        self._reservations.append(self.app.memory.reservation(self.tenant, self.preempt))
        return self._reservations[-1]

    @contextmanager
    def detached(self) -> Iterator["RequestContext"]:
        """Yields a context for the current task, for background work that outlives this request."""
        ctx = RequestContext(self.http_request, self.app)
        ctx.tenant, ctx.drawn_revision = self.tenant, self.drawn_revision
        try:
            yield ctx
        finally:
            ctx.release()

    def preempt(self) -> None:
        """Cancels the handler for lack of memory. The client gets a 503."""
        if self._task is not None and not self.preempted:
            self.preempted = True
            self._task.cancel()

    @property
    def graph(self) -> tuple[Stage, ...]:
        return self.master.dispatcher.graph(self._revision)

    @property
    def voices(self) -> tuple[str, ...]:
        return self.master.dispatcher.voices(self._revision)

    @property
    def stored_voices(self) -> VoiceLibrary | None:
        """None if the model has no store, or cannot clone a voice."""
        return self.app.voices if self.app.voices and may_clone(self.graph) else None

    def voice_param(self, voice: str | VoiceId, *, has_clip: bool = False) -> dict[str, str]:
        """A name that the model lacks may be a stored voice, which `dispatch` looks up.

        A clip to clone overrides the voice, which OpenAI's clients must send all the same.
        """
        if has_clip and may_clone(self.graph):
            return {}
        return voice_param(voice, self.voices, may_be_stored=self.stored_voices is not None)

    @property
    def _revision(self) -> str | None:
        revisions = self.master.dispatcher.table.revisions
        if self.drawn_revision and any(each.name == self.drawn_revision for each in revisions):
            return self.drawn_revision
        return self.pinned_revision

    def find_route(
        self, task: Task, inputs: Collection[Kind], wants: Collection[Kind]
    ) -> Route | None:
        """Returns the stages that such a request would visit, or None if it is unsupported."""
        try:
            return find_route(self.graph, task, inputs, wants)
        except NoRouteError:
            return None

    def resolve_model(self, name: str | None) -> str:
        """Returns the model name for the response. Raises a 404 if `name` is not served here.

        Client libraries default to OpenAI's models, so those names mean this model, unless its
        manifest lists the names to serve.
        """
        dispatcher = self.master.dispatcher
        if name and name != dispatcher.model and name not in dispatcher.table.names:
            if not dispatcher.table.names and is_openai_model(name):
                self.ignore("model")
                return dispatcher.model
            message = f"the model {name[:100]!r} is not served here: use {dispatcher.model!r}"
            raise ClientError(404, message, code="model_not_found", param="model")
        return name or dispatcher.model

    def ignore(self, *names: str) -> None:
        """Records request fields that had no effect, for the response's headers to name."""
        if self.response is None:
            self._ignored.update(names)

    def ignore_reported(self, chunks: Iterable[Chunk]) -> None:
        """Records the fields that an engine reports it could not use."""
        if self.response is None:
            self._ignored.update(reported_names(chunks))

    def build_request(
        self,
        task: Task,
        inputs: Sequence[Chunk],
        wants: Collection[Kind],
        *,
        params: Mapping[str, Any] | None = None,
        sampling: dict[str, Any] | None = None,
        hints: Collection[str] = (),
        **fields: Any,
    ) -> InferenceRequest:
        """`fields` may hold `messages`, `seed` and `affinity`.

        `hints` are names in `params` and `sampling` that are dropped, and not refused, if no stage
        supports them. Those that `optional_fields` gives need not be listed.
        """
        params, sampling = params or {}, sampling or {}
        self.ignore(*BOOKKEEPING_FIELDS.intersection(params))
        params = {name: value for name, value in params.items() if name not in BOOKKEEPING_FIELDS}
        if sampling.get("tool_choice") == "none":
            given = {kind for chunk in inputs for kind in chunk.kinds} or {"text"}
            route = self.find_route(task, given, wants)
            if not (route and honours(route.sampling_stage, "tool_choice")):
                sampling = sampling | {"tools": []}  # or a stage that takes tools would call them
                self.ignore("tools")
        optional = optional_fields(params, sampling, fields.get("messages", ())).union(hints)
        return InferenceRequest(
            id=new_id(),
            task=task,
            inputs=inputs,
            wants=frozenset(wants),
            params=params,
            sampling=sampling,
            hints=optional.intersection([*params, *sampling]),
            tenant=self.tenant,
            revision=self.pinned_revision,
            drawn=self.drawn_revision,
            traceparent=self.http_request.headers.get("traceparent", ""),
            proof=self.is_proof,
            **fields,
        )

    def dispatch(self, request: InferenceRequest) -> AbstractAsyncContextManager[ResponseStream]:
        """Sends a request to the stages and yields its output. Leaving the block cancels it."""
        if "voice" not in request.params or (library := self.stored_voices) is None:
            return self._launch(request)
        return launch_in_voice(library, request, lambda: self.voices, self.run_bulk, self._launch)

    @asynccontextmanager
    async def _launch(self, request: InferenceRequest) -> AsyncIterator[ResponseStream]:
        size = STREAM_BYTES + packed_bytes(request, lambda: self.graph)
        self.memory.grow(size)
        try:
            async with self.master.dispatcher.open(request) as stream:
                self.stream = stream
                with self._timeline.recording(stream) if self._timeline else nullcontext():
                    yield stream
        finally:
            self.memory.shrink(size)
            if isinstance(self.response, web.WebSocketResponse):
                self.stream = None  # it holds the request's input, and a session may idle for hours

    async def run_live(self, work: Callable[[], T]) -> T:
        """Runs a few milliseconds of work that a speaker or a listener is waiting for."""
        async with self.app.executors.live_slots.slot(self.tenant):
            return await run_live(work)

    async def run_bulk(self, work: Callable[[], T], scratch_bytes: int = 0) -> T:
        """Runs blocking work on a bulk thread, and turns a `MediaError` into a 400 or a 413.

        `scratch_bytes` are reserved while it runs. Split long work into several calls, so that
        other requests get their turns.
        """
        executors, deadline = self.app.executors, time.monotonic() + SCRATCH_WAIT_SECONDS
        while True:
            async with executors.bulk_slots.slot(self.tenant):
                try:
                    self.memory.grow(scratch_bytes)
                except ServerError:
                    if time.monotonic() > deadline:
                        raise
                else:
                    return await self._run_reserved(work, scratch_bytes)
            await asyncio.sleep(0.1)

    async def _run_reserved(self, work: Callable[[], T], scratch_bytes: int) -> T:
        try:
            return await self.app.executors.run_bulk(work)
        except MediaError as error:
            status, message = 413 if error.code == "too_large" else 400, str(error)
            error.__traceback__ = error.__context__ = error.__cause__ = None
            raise ClientError(status, message, code=error.code, param=error.param) from None
        finally:
            self.memory.shrink(scratch_bytes)

    def release(self) -> None:
        for reservation in self._reservations:
            reservation.release()
        self._task = self.stream = None
        while self.files:
            with suppress(OSError):  # closing flushes, which fails if the folder is full
                self.files.pop().close()

    async def send_headers(self, response: web.StreamResponse) -> None:
        """Starts the response, and adds the headers that all routes have in common."""
        if self.stream is not None:
            response.headers[REVISION_HEADER] = self.stream.revision
            self.ignore(*ignored_hints(self.stream.route, self.stream.request))
        if self._ignored and response.status < 400:
            response.headers[IGNORED_HEADER] = header_value(
                self.field_names.get(name, name) for name in self._ignored
            )
        if isinstance(response, web.Response) and (timeline := self.timeline()):
            response.headers[TIMELINE_HEADER] = timeline.decode()
        if origins := self.master.launch.cors_origins:
            request = self.http_request
            response.headers.update(cors.response_headers(request.method, request.headers, origins))
        if self.master.stopping:
            response.force_close()
        self.response = response
        await response.prepare(self.http_request)

    async def write(self, data: bytes, content_type: str = EVENT_STREAM) -> None:
        """Writes part of a streamed response.

        The headers are not sent until there is data, so an early error still gets its own status.
        """
        if data:
            await (self.response or await self._begin_stream(content_type)).write(data)

    async def end(self, data: bytes, content_type: str = EVENT_STREAM) -> web.StreamResponse:
        """Writes the last part of a streamed response, and returns that response."""
        response = self.response or await self._begin_stream(content_type)
        if content_type == EVENT_STREAM and (timeline := self.timeline()):
            data = b": timeline %b\n\n%b" % (timeline, data)  # clients skip SSE comments
        await response.write_eof(data)
        return response

    async def _begin_stream(self, content_type: str) -> web.StreamResponse:
        headers = {
            "Content-Type": content_type,
            "Cache-Control": "no-cache",
            "X-Accel-Buffering": "no",
        }
        response = _LazyHeadersResponse(headers=headers)
        await self.send_headers(response)
        return response

    def timeline(self) -> bytes:
        """Returns the stages' timings as JSON, or nothing if the client did not request them."""
        return self._timeline.encode() if self._timeline and self.stream else b""


def new_id() -> str:
    return secrets.token_hex(12)


def json_response(value: object, status: int = 200) -> web.Response:
    body = msgspec.json.encode(value)
    return web.Response(body=body, status=status, content_type="application/json")


def sse_event(value: object) -> bytes:
    """Encodes a value as one server-sent event."""
    return b"data: %b\n\n" % msgspec.json.encode(value)
