"""Keeps ended video jobs in the store, where every master finds them."""

import asyncio
import re
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from msgspec import Struct

from omnistage_runtime.master.errors import ApiError
from omnistage_runtime.master.http.video_jobs import VideoJob
from omnistage_runtime.master.memory import MemoryPool, Reservation
from omnistage_runtime.master.store.layout import (
    LIFETIME_SECONDS,
    ModelStore,
    in_parallel,
    unless_damaged,
)
from omnistage_runtime.master.store.objects import store_error

RANGE_BYTES = 2 * 2**20
_ID = re.compile(r"video_[0-9a-f]{16}_[A-Za-z0-9_-]{1,200}")
"""A signature is not checked here, since a video outlives the key that signed its id."""


class StoredVideo(Struct):
    job: dict[str, Any]
    """The ended job, as `GET /v1/videos/{id}` returns it."""
    content_bytes: int
    timeline: str = ""


class VideoStorage:
    def __init__(self, store: ModelStore, memory: MemoryPool) -> None:
        self._store, self._memory = store, memory

    async def save(self, job: VideoJob) -> bool:
        """Ends the job and returns True, or leaves it as it was if the store fails."""
        writing = asyncio.ensure_future(self._write(job))
        try:
            job.ended_at = await asyncio.shield(writing)
        except ApiError:
            return False
        except asyncio.CancelledError:  # the job was deleted, and a write cannot be taken back
            with suppress(ApiError):
                await writing
                await self.delete(job.tenant, job.id)
            raise
        job.stream, job.lifetime_seconds = None, LIFETIME_SECONDS["videos"]
        return True

    async def _write(self, job: VideoJob) -> int:
        store = self._store
        with self._memory.reservation(job.tenant) as memory:
            memory.grow(2 * len(job.content))
            if job.content:
                objects = await store.objects(writing=True)
                await objects.put(store.key("video-files", job.tenant, job.id), job.content)
        now = int(time.time())
        ended = job.describe() | {
            "completed_at": now,
            "expires_at": now + LIFETIME_SECONDS["videos"],
        }
        ended |= {"status": "failed"} if job.error else {"status": "completed", "progress": 100}
        record = StoredVideo(ended, len(job.content), job.timeline)
        await store.write(store.key("videos", job.tenant, job.id), record)
        return now

    async def find(self, tenant: str, job_id: str, memory: Reservation) -> StoredVideo | None:
        if not _ID.fullmatch(job_id):
            return None
        key = self._store.key("videos", tenant, job_id)
        record = await self._store.read(key, StoredVideo, memory)
        return record.header if record else None

    async def ids(self, tenant: str) -> list[str]:
        found = await self._store.list(self._store.key("videos", tenant))
        return [each.key.rpartition("/")[2] for each in found]

    async def describe(self, tenant: str, ids: list[str], memory: Reservation) -> dict[str, Any]:
        """Returns the jobs by id, without any that is damaged or has just been deleted."""
        found = await in_parallel(lambda id: unless_damaged(self.find(tenant, id, memory)), ids)
        return {each.job["id"]: each.job for each in found if each}

    async def content(self, tenant: str, video: StoredVideo) -> AsyncIterator[bytes]:
        """Reads in ranges, so that a slow client holds no connection to the store."""
        key, size = self._store.key("video-files", tenant, video.job["id"]), video.content_bytes
        for start in range(0, size, RANGE_BYTES):
            end = min(start + RANGE_BYTES, size)
            data = await (await self._store.objects()).get_range(key, start, end)
            if data is None or len(data) != end - start:
                raise store_error("no longer has this video's file")
            yield data

    async def delete(self, tenant: str, job_id: str) -> bool:
        store = self._store
        if not (_ID.fullmatch(job_id) and await store.delete(store.key("videos", tenant, job_id))):
            return False
        await store.delete(store.key("video-files", tenant, job_id))
        return True
