"""Reads and writes objects in a folder or a bucket, with obstore.

Every write is atomic, and every call has a deadline. Any failure is a 503 that gives the cause.
Nothing is opened before its first use, so a broken store never keeps a master from starting. A
folder is created by the first write, and is read as empty until then.
"""

import asyncio
import errno
import logging
import os
import re
import secrets
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from omnistage_api.launch import STORE_VARIABLE_PREFIX
from omnistage_runtime.buckets import CREDENTIALS, open_bucket, read_failure
from omnistage_runtime.master.errors import ServerError

logger = logging.getLogger(__name__)

DEADLINE_SECONDS = 5.0
MIN_BYTES_PER_SECOND = 2 * 2**20
"""A call has `DEADLINE_SECONDS`, and the time that its bytes take at this rate."""
STAGING = "staging"
"""In a folder, a file is written here and flushed to disk before it is renamed into place."""
OUTAGE_SECONDS = 60
"""For this long after a failure, it is not logged again, and a timeout counts as a stall."""
_RETRIES = {"max_retries": 2, "retry_timeout": timedelta(seconds=2)}
_FULL = re.compile(
    rf"os error ({errno.ENOSPC}|{errno.EDQUOT})\)|Errno ({errno.ENOSPC}|{errno.EDQUOT})]"
)
_FULL_ANSWER = re.compile(r"^507|Quota|StorageFull")

T = TypeVar("T")


class ObjectInfo(NamedTuple):
    key: str
    size: int
    version: str
    """It changes whenever the object is replaced."""
    written_at: float


def store_error(cause: str, code: str = "store_unavailable") -> ServerError:
    return ServerError(503, f"the store (spec.store) {cause}", code=code, retry_after=5)


def use_store_credentials() -> None:
    """Gives obstore the keys of `store.secretName`, in place of any that `env` has."""
    given = {
        name.removeprefix(STORE_VARIABLE_PREFIX): value.strip()
        for name, value in os.environ.items()
        if name.startswith(STORE_VARIABLE_PREFIX)
    }
    if "AWS_ACCESS_KEY_ID" in given:
        os.environ.pop("AWS_SESSION_TOKEN", None)
    os.environ.update(given)


class ObjectFolder:
    """The objects under one prefix of a folder or a bucket."""

    def __init__(self, location: str, prefix: str) -> None:
        self._location, self._prefix = location.rstrip("/") or "/", prefix
        self._folder = Path(location, prefix) if location.startswith("/") else None
        self._store: Any = None
        # A volume that hangs must not take the threads on which DNS is resolved.
        self._threads = ThreadPoolExecutor(8, "store")
        self._last_logged = "", 0.0
        self._stalled_until = 0.0

    @property
    def is_stalled(self) -> bool:
        """Whether a call has just timed out, and none has succeeded since."""
        return time.monotonic() < self._stalled_until

    async def head(self, key: str) -> ObjectInfo | None:
        async with self._calling(missing_ok=True) as store:
            return _info(await store.head_async(key))
        return None

    async def get(
        self, key: str, reserve: Callable[[int], None]
    ) -> tuple[bytes, ObjectInfo] | None:
        """Calls `reserve` with the object's size before it reads it."""
        found = None
        async with self._calling(missing_ok=True) as store:
            found = await store.get_async(key)
        if found is None:
            return None
        reserve((info := _info(found.meta)).size)
        async with self._explaining(info.size):
            return bytes(await found.bytes_async()), info

    async def get_range(self, key: str, start: int, end: int) -> bytes | None:
        async with self._calling(end - start, missing_ok=True) as store:
            return bytes(await store.get_range_async(key, start=start, end=end))
        return None

    async def put(self, key: str, data: bytes | bytearray) -> None:
        """Sends one request, since a killed master would leave a multipart upload's parts."""
        async with self._calling(len(data), writing=True) as store:
            if self._folder is None:
                await store.put_async(key, data, use_multipart=False)
                return
            abandoned = threading.Event()
            try:
                await self._in_thread(lambda: self._put_file(store, key, data, abandoned))
            finally:
                abandoned.set()

    async def delete(self, key: str) -> None:
        async with self._calling(missing_ok=True) as store:
            await store.delete_async(key)

    async def list(self, prefix: str) -> AsyncIterator[ObjectInfo]:
        """Yields the objects under a prefix, in no order. Each page has its own deadline."""
        async with self._calling() as store:
            pages = aiter(store.list(prefix, chunk_size=1000))
        while True:
            async with self._explaining():
                page = await anext(pages, None)
            if page is None:
                return
            for each in page:
                yield _info(each)

    def _open(self, writing: bool) -> Any:
        """Returns None for a folder that does not exist yet, unless it is to be written to."""
        from obstore.store import LocalStore

        if self._folder is None:
            return open_bucket(f"{self._location}/{self._prefix}", _RETRIES, timeout="5min")
        if writing:
            self._make_folder()
        try:
            self._folder.stat()
        except FileNotFoundError:
            return None
        return LocalStore(self._folder)

    def _make_folder(self) -> Path:
        assert self._folder is not None
        Path(self._location).mkdir(0o700, parents=True, exist_ok=True)
        (self._folder / STAGING).mkdir(parents=True, exist_ok=True)
        return self._folder

    def _put_file(
        self, store: Any, key: str, data: bytes | bytearray, abandoned: threading.Event
    ) -> None:
        """obstore never calls fsync, so a node's crash could put an empty file in place."""
        folder = self._make_folder()
        staged = folder / STAGING / secrets.token_hex(12)
        try:
            with staged.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            if abandoned.is_set():  # the client has had its error, and may have written again
                return
            store.rename(f"{STAGING}/{staged.name}", key)
        finally:
            staged.unlink(missing_ok=True)
        descriptor = os.open((folder / key).parent, os.O_RDONLY)
        with suppress(OSError):  # some network file systems cannot sync a folder, and need not
            os.fsync(descriptor)
        os.close(descriptor)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    @asynccontextmanager
    async def _calling(
        self, size: int = 0, *, missing_ok: bool = False, writing: bool = False
    ) -> AsyncIterator[Any]:
        from obstore.store import MemoryStore

        async with self._explaining(size):
            if (store := self._store) is None:
                store = self._store = await self._in_thread(lambda: self._open(writing))
            try:
                yield MemoryStore() if store is None else store
            except FileNotFoundError as error:
                if not missing_ok or re.search("NoSuchBucket|ContainerNotFound", str(error)):
                    raise

    @asynccontextmanager
    async def _explaining(self, size: int = 0) -> AsyncIterator[None]:
        from obstore.exceptions import BaseError

        seconds = DEADLINE_SECONDS + size / MIN_BYTES_PER_SECOND
        try:
            async with asyncio.timeout(seconds):
                yield
        except (BaseError, OSError, ValueError) as error:
            failure, now = self._explain(error, seconds), time.monotonic()
            if isinstance(error, TimeoutError):
                self._stalled_until = now + OUTAGE_SECONDS
            line, (last_line, last_time) = f"{self._location}: {failure}", self._last_logged
            if line != last_line or now > last_time + OUTAGE_SECONDS:
                self._last_logged, found = (line, now), read_failure(error)
                logger.warning("%s. %s", line, "" if found.status else found.cause)
            raise failure from None
        self._stalled_until = 0.0

    def _explain(self, error: Exception, seconds: float) -> ServerError:
        """The message is for clients, so it leaves paths and addresses to the log."""
        cause, status, answer = read_failure(error)
        if isinstance(error, TimeoutError):
            return store_error(f"did not answer within {seconds:.0f} s")
        if _FULL.search(cause) or _FULL_ANSWER.search(answer):
            return store_error(f"is full{answer and f' ({answer})'}", "store_full")
        if self._folder is not None:
            number = re.search(r"(?:os error|Errno) (\d+)", cause)
            why = os.strerror(int(number[1])) if number else "the master's log says why"
            return store_error(f"is a folder that the master cannot use: {why}")
        cure = f"check its url, and {CREDENTIALS[self._location[:2]]} in its Secret"
        if status is None:
            return store_error(f"is out of reach: {cure}")
        return store_error(f"answered {answer}" + (f": {cure}" if status < 429 else ""))


def _info(meta: Any) -> ObjectInfo:
    written_at = meta["last_modified"].timestamp()
    return ObjectInfo(meta["path"], meta["size"], meta["e_tag"] or str(written_at), written_at)
