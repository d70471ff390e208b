"""The layout of a model's part of the store. Every later release must be able to read it.

    NAMESPACE/MODEL/layout.json                {"version": 1}
    NAMESPACE/MODEL/voices/TENANT/ID           a record: the voice, and its clip as uploaded
    NAMESPACE/MODEL/videos/TENANT/ID           a record: the ended job
    NAMESPACE/MODEL/video-files/TENANT/ID      its MP4, which is written first
    NAMESPACE/MODEL/responses/TENANT/ID        a record: the response, and its input items

TENANT is a digest, and each ID is made by a master, so no user's text becomes a path. A record is a
line of JSON and then a payload. Fields may be added to the JSON. Any other change needs a new
version, which earlier releases refuse.
"""

import asyncio
import hashlib
import re
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Generic, Literal, NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from omnistage_api.launch import MasterLaunch
from omnistage_runtime.master.errors import ServerError
from omnistage_runtime.master.memory import Reservation
from omnistage_runtime.master.store.objects import (
    STAGING,
    ObjectFolder,
    ObjectInfo,
    store_error,
    use_store_credentials,
)

VERSION = 1
LAYOUT_KEY = "layout.json"
RECHECK_SECONDS = 60
LOCAL_NAMESPACE = "_local"
"""The namespace under `omnistage run`. No Kubernetes namespace can have this name."""
HEADER_BYTES = 2**16
"""The most that `read_header` reads."""
PARALLEL_READS = 16
DAMAGED = "store_damaged"
STALLED_SECONDS = 0.5
"""How long an optional write waits for a store that has stalled."""
_ID = re.compile(r"[a-z]+_[\w-]+")

Collection = Literal["voices", "videos", "video-files", "responses"]
LIFETIME_SECONDS = {
    "videos": 86_400,
    "video-files": 86_400 + 3600,  # a download that began in time can end
    "responses": 30 * 86_400,
    STAGING: 3600,
}

H = TypeVar("H", bound=Struct)
S = TypeVar("S")
T = TypeVar("T")


class _Layout(Struct):
    version: int


class _Envelope(Struct, Generic[H]):
    header: H
    payload_bytes: int


class StoredRecord(NamedTuple, Generic[H]):
    header: H
    payload: memoryview
    info: ObjectInfo


def name_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


def is_expired(info: ObjectInfo) -> bool:
    lifetime = LIFETIME_SECONDS.get(info.key.partition("/")[0])
    return lifetime is not None and time.time() > info.written_at + lifetime


class ModelStore:
    """An expired object counts as missing, whether or not it has been deleted yet."""

    def __init__(self, launch: MasterLaunch) -> None:
        assert launch.store is not None
        use_store_credentials()
        prefix = f"{launch.namespace or LOCAL_NAMESPACE}/{launch.model}"
        self._objects = ObjectFolder(launch.store.location, prefix)
        self._tenant_ids = launch.store.tenant_ids
        self._checked_until = 0.0

    def key(self, collection: Collection, tenant: str, id: str = "") -> str:
        """Without an `id`, returns the prefix of the tenant's objects."""
        return f"{collection}/{name_digest(self._tenant_ids.get(tenant, tenant))}/{id}"

    async def objects(self, *, writing: bool = False) -> ObjectFolder:
        """Returns the objects, once it is known that this release understands their layout."""
        if time.monotonic() < self._checked_until:
            return self._objects
        if found := await self._objects.get(LAYOUT_KEY, lambda _: None):
            if (version := _decode(found[0], _Layout, LAYOUT_KEY).version) > VERSION:
                cause = f"has layout version {version}, and this release reads up to {VERSION}"
                raise store_error(f"{cause}: upgrade the masters' image", "store_too_new")
        elif writing:
            await self._objects.put(LAYOUT_KEY, msgspec.json.encode(_Layout(VERSION)))
        else:
            return self._objects
        self._checked_until = time.monotonic() + RECHECK_SECONDS
        return self._objects

    async def head(self, key: str) -> ObjectInfo | None:
        info = await (await self.objects()).head(key)
        return None if info is None or is_expired(info) else info

    async def list(self, prefix: str) -> list[ObjectInfo]:
        """Skips other programs' files, such as `.DS_Store`, or NFS's name for a deleted file."""
        return [
            each
            async for each in (await self.objects()).list(prefix)
            if _ID.fullmatch(each.key.removeprefix(prefix)) and not is_expired(each)
        ]

    async def write(
        self, key: str, header: Struct, payload: bytes = b"", *, optional: bool = False
    ) -> None:
        """An `optional` write gives up early on a store that hangs, as a client is waiting."""
        line = msgspec.json.encode(_Envelope(header, len(payload)))
        is_hurried = optional and self._objects.is_stalled
        try:
            async with asyncio.timeout(STALLED_SECONDS if is_hurried else None):
                await (await self.objects(writing=True)).put(key, b"%b\n%b" % (line, payload))
        except TimeoutError:
            raise store_error("does not answer") from None

    async def read(self, key: str, kind: type[H], memory: Reservation) -> StoredRecord[H] | None:
        """Reserves three times the record's size: as it is read, as bytes, and decoded."""
        found = await (await self.objects()).get(key, lambda size: memory.grow(3 * size))
        if found is None or is_expired(found[1]):
            return None
        data, info = found
        envelope, start = _open_envelope(data, kind, key)
        if start + envelope.payload_bytes != len(data):
            raise _damaged(key)
        return StoredRecord(envelope.header, memoryview(data)[start:], info)

    async def read_header(self, info: ObjectInfo, kind: type[H]) -> H | None:
        """Reads only the start of a record, whose header must be within `HEADER_BYTES`."""
        if not info.size:
            raise _damaged(info.key)
        data = await self._objects.get_range(info.key, 0, HEADER_BYTES)
        return None if data is None else _open_envelope(data, kind, info.key)[0].header

    async def delete(self, key: str) -> bool:
        """Returns whether there was such an object."""
        if is_there := await self.head(key) is not None:
            await self._objects.delete(key)
        return is_there

    async def delete_expired(self, collection: str) -> None:
        expired: list[str] = []
        async for each in (await self.objects()).list(collection):
            if is_expired(each):
                expired.append(each.key)
            if len(expired) == 1000:
                await in_parallel(self._objects.delete, expired)
                expired = []
        await in_parallel(self._objects.delete, expired)


async def unless_damaged(reading: Awaitable[T]) -> T | None:
    """A list leaves out a damaged object, so that it hides no other."""
    try:
        return await reading
    except ServerError as error:
        if error.code != DAMAGED:
            raise
        return None


async def in_parallel(call: Callable[[S], Awaitable[T]], items: Iterable[S]) -> list[T]:
    """Returns the results in order. The first error cancels the other calls."""
    queue, results = enumerate(items), dict[int, T]()

    async def work() -> None:
        for index, item in queue:
            results[index] = await call(item)

    workers = [asyncio.create_task(work()) for _ in range(PARALLEL_READS)]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
    return [results[index] for index in range(len(results))]


def _open_envelope(data: bytes, kind: type[H], key: str) -> tuple[_Envelope[H], int]:
    """Returns a record's first line, and the index at which its payload starts."""
    start = data.find(b"\n") + 1
    return _decode(data[:start], _Envelope[kind], key), start  # type: ignore[valid-type]


def _decode(data: bytes, kind: type[T], key: str) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeError):
        raise _damaged(key) from None


def _damaged(key: str) -> ServerError:
    name = key.rpartition("/")[2]
    message = f"{name} is damaged in the store (spec.store): replace it, or delete it"
    return ServerError(500, message, code=DAMAGED, final=True)
