"""Keeps a head's video jobs, sessions and uploaded voices private to the tenant that made them.

Upstream's server knows nothing of tenants. These objects live only as long as their head, so the
head is where their owners are recorded.
"""

import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from omnistage_runtime import RequestError
from omnistage_runtime.proxy_protocol import ProxyClose, ProxyFrame, ProxyRequest, ProxyResponse

VIDEOS, SESSIONS, VOICES = "/v1/videos", "/v1/realtime/sessions", "/v1/audio/voices"
_OBJECT_PATH = re.compile(f"({VIDEOS}|{SESSIONS}|{VOICES})/([^/]+)(/.*)?", re.DOTALL)
FRAME_BYTES = 2**20
"""The most bytes of an HTTP body that one frame carries."""
SPEECH_BATCH = "/v1/audio/speech/batch"
VOICE_LIST = "Supported: "
"""What precedes the list of all voices, which ends upstream's errors about an unknown voice."""

Pieces = AsyncGenerator[ProxyResponse | ProxyFrame | ProxyClose]


class _Voiced(Struct):
    voice: Any = None
    speaker: Any = None


class _VoicedBody(_Voiced):
    """The places where a request, a batch or a WebSocket's event names a voice."""

    items: list[_Voiced] | None = None
    session: _Voiced | None = None


class Ownership:
    def __init__(self, head: str) -> None:
        self._head = head
        self._owners: dict[str, dict[str, str]] = {VIDEOS: {}, SESSIONS: {}, VOICES: {}}
        """Tenants by collection and lower-case name. A voice that is not here is everyone's."""

    async def guard(self, request: ProxyRequest, tenant: str, pieces: Pieces) -> Pieces:
        """Yields upstream's response, or a refusal if the request is for another tenant's object.

        `pieces` sends the request when it is first read.
        """
        try:
            async with aclosing(self._check_access(request, tenant, pieces)) as permitted:
                async for piece in permitted:
                    if isinstance(piece, ProxyFrame) and piece.text:
                        piece = replace(piece, data=self._hide_voices_in(piece.data, tenant))
                    yield piece
        except RequestError as error:
            raise RequestError(self._hide_voices(str(error), tenant), param=error.param) from None

    async def _check_access(self, request: ProxyRequest, tenant: str, pieces: Pieces) -> Pieces:
        async with aclosing(pieces):
            found = _OBJECT_PATH.fullmatch(request.path)
            is_object = found is not None and request.path != f"{VIDEOS}/sync"
            if found and is_object and not self._may_use(found[1], found[2], tenant):
                yield ProxyResponse(self._head, 404, {"content-type": "application/json"})
                yield ProxyFrame(_not_found(found[2]))
                return
            self.check_voices(request.json, tenant)
            if (request.method, request.path) == ("POST", VOICES):
                self._check_voice(_voice_name(request), tenant, "the name {!r} is taken")
            status = await anext(pieces)
            if isinstance(status, ProxyResponse) and status.code < 300:
                if request.path in (*self._owners, SPEECH_BATCH):
                    body = b"".join([p.data async for p in pieces if isinstance(p, ProxyFrame)])
                    if request.path == SPEECH_BATCH:
                        body = self._hide_voices_in(body, tenant)
                    else:
                        body = self._record_or_filter(request, tenant, msgspec.json.decode(body))
                    yield replace(status, length=len(body))
                    for start in range(0, len(body), FRAME_BYTES):
                        yield ProxyFrame(body[start : start + FRAME_BYTES])
                    return
                if found and (request.method == "DELETE" or found[3] == "/close"):
                    self._owners[found[1]].pop(found[2].lower(), None)
            yield status
            async for piece in pieces:
                yield piece

    def check_voices(self, json: bytes | None, tenant: str) -> None:
        """Raises `RequestError` if this JSON names another tenant's voice."""
        if json is None or not self._others_have_voices(tenant):
            return
        try:
            body = msgspec.json.decode(json, type=_VoicedBody)
        except msgspec.DecodeError as error:
            raise RequestError(str(error)) from None
        for part in (body, body.session, *(body.items or ())):
            for name in (part.voice, part.speaker) if part else ():
                self._check_voice(name.get("id") if isinstance(name, dict) else name, tenant)

    def _check_voice(
        self, name: object, tenant: str, error: str = "there is no voice {!r}"
    ) -> None:
        if isinstance(name, str) and not self._may_use(VOICES, name.strip(), tenant):
            raise RequestError(error.format(name[:100]), param="voice")

    def _others_have_voices(self, tenant: str) -> bool:
        return any(owner != tenant for owner in self._owners[VOICES].values())

    def _hide_voices(self, error: str, tenant: str) -> str:
        """Cuts off an error's list of voices, which names those of every tenant.

        The list cannot be filtered, because a name may contain its separator.
        """
        cause, found, _ = error.partition(VOICE_LIST)
        if found and re.search("voice|speaker", cause) and self._others_have_voices(tenant):
            return f"{cause}GET {VOICES} lists the voices"
        return error

    def _hide_voices_in(self, json: bytes, tenant: str) -> bytes:
        """Applies `_hide_voices` to a WebSocket's event, or to the results of a batch."""
        if VOICE_LIST.encode() not in json:
            return json
        body = msgspec.json.decode(json)
        for part in (body, body.get("error"), *body.get("results", ())):
            for key in ("error", "message") if isinstance(part, dict) else ():
                if isinstance(part.get(key), str):
                    part[key] = self._hide_voices(part[key], tenant)
        return msgspec.json.encode(body)

    def _may_use(self, collection: str, name: str, tenant: str) -> bool:
        unrecorded = tenant if collection == VOICES else ""
        return self._owners[collection].get(name.lower(), unrecorded) == tenant

    def _record_or_filter(self, request: ProxyRequest, tenant: str, body: dict[str, Any]) -> bytes:
        path = request.path
        if request.method == "POST":
            name = _voice_name(request) if path == VOICES else body.get("id") or body["session_id"]
            self._owners[path][name.lower()] = tenant
        elif path == VIDEOS:
            body["data"] = [job for job in body["data"] if self._may_use(path, job["id"], tenant)]
        elif path == VOICES:
            body["voices"] = [name for name in body["voices"] if self._may_use(path, name, tenant)]
            body["uploaded_voices"] = [
                each
                for each in body["uploaded_voices"]
                if self._may_use(path, each["name"], tenant)
            ]
        return msgspec.json.encode(body)


def _voice_name(request: ProxyRequest) -> str:
    """Upstream takes the last of a repeated field."""
    names = [part.data for part in request.form or () if part.name == "name"]
    return names[-1].decode(errors="replace").strip() if names else ""


def _not_found(name: str) -> bytes:
    message = f"there is no {name[:100]!r}"
    error = {"message": message, "type": "invalid_request_error", "param": None}
    return msgspec.json.encode({"error": error | {"code": "not_found"}})
