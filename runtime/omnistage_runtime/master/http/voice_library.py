"""Keeps tenants' cloned voices in the store, and caches their decoded clips.

Each use of a voice asks the store for its version, so a deleted or replaced voice is never spoken
by any master. Only the reading and decoding of that version are cached.
"""

import asyncio
import io
import re
import unicodedata
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from omnistage_api.graph import Stage
from omnistage_runtime.chunk import Audio
from omnistage_runtime.master.errors import ApiError, ClientError
from omnistage_runtime.master.http.media_cache import MediaCache
from omnistage_runtime.master.memory import MemoryPool, Reservation
from omnistage_runtime.master.store.layout import (
    ModelStore,
    StoredRecord,
    in_parallel,
    name_digest,
    unless_damaged,
)
from omnistage_runtime.master.store.objects import ObjectInfo

MAX_VOICES = 1000
"""The most voices that one tenant may store."""
ID_PREFIX = "voice_"
DECODING_BYTES = 16 * 2**20
"""Decoding holds the longest clip twice at 48 kHz: in pieces, and joined."""
_ID = re.compile(rf"{ID_PREFIX}[0-9a-f]{{32}}")

RunBulk = Callable[[Callable[[], Audio], int], Awaitable[Audio]]


class StoredVoice(Struct, kw_only=True, omit_defaults=True):
    """The header of a voice's record. The payload is the uploaded file."""

    name: str
    consent: str
    created_at: int
    file_size: int
    mime_type: str
    ref_text: str = ""
    speaker_description: str = ""
    is_embedding: bool = False
    """True if the payload is vLLM-Omni's `speaker_embedding`, and not a clip."""

    @property
    def memory_bytes(self) -> int:
        texts = self.name, self.consent, self.ref_text, self.speaker_description
        return 4 * sum(map(len, texts))

    def describe(self) -> dict[str, Any]:
        """Has the fields of both OpenAI's voice and vLLM-Omni's."""
        texts = {"ref_text": self.ref_text, "speaker_description": self.speaker_description}
        return {
            "id": voice_id(self.name),
            "object": "audio.voice",
            "type": "audio_sample",
            "name": self.name,
            "consent": self.consent,
            "created_at": self.created_at,
            "file_size": self.file_size,
            "mime_type": self.mime_type,
            "embedding_source": "direct" if self.is_embedding else "audio",
        } | {name: text for name, text in texts.items() if text}


@dataclass(eq=False)
class LoadedVoice:
    header: StoredVoice
    content: Audio | bytes
    """The decoded clip, or the JSON of an embedding."""
    version: str

    @property
    def memory_bytes(self) -> int:
        content = self.content
        size = len(content) if isinstance(content, bytes) else content.samples.nbytes
        return size + self.header.memory_bytes


def is_voice_id(text: str) -> bool:
    return _ID.fullmatch(text.lower()) is not None


def voice_id(name_or_id: str) -> str:
    """An id follows from the name, so that one lookup finds a voice by either.

    Names are equal if they differ only in spacing, or are what Unicode calls a canonical caseless
    match. Voices are stored under their ids, so this rule can never change.
    """
    folded = unicodedata.normalize("NFD", " ".join(name_or_id.split())).casefold()
    text = unicodedata.normalize("NFC", folded)
    return text if is_voice_id(text) else ID_PREFIX + name_digest(text)


def may_clone(graph: Sequence[Stage]) -> bool:
    """Whether a stage declares `ref_audio`, or is a custom one that has not yet reported."""
    return any(stage.tasks is None or "ref_audio" in (stage.params or ()) for stage in graph)


def no_voice_error(name: str, built_in: Sequence[str] = (), status: int = 400) -> ApiError:
    choices = f"choose from {', '.join(built_in[:50])}, or upload it" if built_in else "upload it"
    message = f"there is no voice {name[:100]!r}" + (f": {choices}" if status == 400 else "")
    code = "invalid_value" if status == 400 else "not_found"
    return ClientError(status, message, code=code, param="voice")


class VoiceLibrary:
    def __init__(self, store: ModelStore, memory: MemoryPool) -> None:
        self._store, self._memory = store, memory
        self._cache = MediaCache[Any](memory, memory.capacity // 4, idle_seconds=3600)
        """Loaded voices by key, and the headers of listed ones by key and version."""
        self._loading: dict[str, asyncio.Event] = {}
        self._in_use: dict[LoadedVoice, tuple[Reservation, int]] = {}
        """The memory of each voice that requests hold, and the number of those requests."""

    def expire(self) -> None:
        self._cache.expire()

    def _key(self, tenant: str, name: str) -> str:
        return self._store.key("voices", tenant, voice_id(name))

    async def find(self, tenant: str, name: str) -> ObjectInfo | None:
        return await self._store.head(self._key(tenant, name))

    async def read(
        self, tenant: str, name: str, memory: Reservation
    ) -> StoredRecord[StoredVoice] | None:
        return await self._store.read(self._key(tenant, name), StoredVoice, memory)

    async def check_room(self, tenant: str, name: str) -> None:
        keys = {each.key for each in await self._store.list(self._store.key("voices", tenant))}
        if len(keys - {self._key(tenant, name)}) >= MAX_VOICES:
            message = f"a tenant may have {MAX_VOICES:,} voices: delete one first"
            raise ClientError(400, message, code="too_many_voices", param="name")

    async def save(self, tenant: str, voice: StoredVoice, payload: bytes) -> None:
        await self._store.write(key := self._key(tenant, voice.name), voice, payload)
        self._cache.discard(tenant, key)

    async def delete(self, tenant: str, name: str) -> bool:
        self._cache.discard(tenant, key := self._key(tenant, name))
        return await self._store.delete(key)

    async def list(self, tenant: str) -> list[StoredVoice]:
        """Returns the voices by name, without any that is damaged."""

        async def header(info: ObjectInfo) -> StoredVoice | None:
            voice: StoredVoice | None = self._cache.get(tenant, key := (info.key, info.version))
            voice = voice or await unless_damaged(self._store.read_header(info, StoredVoice))
            if voice:
                self._cache.put(tenant, key, voice, voice.memory_bytes)
            return voice

        found = await in_parallel(header, await self._store.list(self._store.key("voices", tenant)))
        return sorted(filter(None, found), key=lambda voice: voice.name.casefold())

    def cached(self, tenant: str, name: str) -> LoadedVoice | None:
        """Returns the voice as it was last loaded. Ask `is_current` before anyone hears it."""
        return self._cache.get(tenant, self._key(tenant, name))

    @contextmanager
    def using(self, tenant: str, voice: LoadedVoice) -> Iterator[None]:
        """Counts a clip in the budget once for all its requests, since the cache may evict it."""
        memory, count = self._in_use.get(voice) or (self._memory.reservation(tenant), 0)
        if not count:
            memory.grow(voice.memory_bytes)
        self._in_use[voice] = memory, count + 1
        try:
            yield
        finally:
            if count := self._in_use.pop(voice)[1] - 1:
                self._in_use[voice] = memory, count
            else:
                memory.release()

    async def is_current(self, tenant: str, name: str, voice: LoadedVoice) -> bool:
        """Drops the voice from the cache if it is not, or if the store cannot tell."""
        key = self._key(tenant, name)
        try:
            info = await self._store.head(key)
        except ApiError:
            self._cache.discard(tenant, key)
            raise
        if info and info.version == voice.version:
            return True
        if self._cache.get(tenant, key) is voice:
            self._cache.discard(tenant, key)
        return False

    async def load(self, tenant: str, name: str, run_bulk: RunBulk) -> LoadedVoice | None:
        """Returns the voice's current version. Requests that come together decode it once."""
        key = self._key(tenant, name)
        if (voice := self.cached(tenant, name)) and await self.is_current(tenant, name, voice):
            return voice
        if other := self._loading.get(key):
            await other.wait()
            if (voice := self.cached(tenant, name)) and await self.is_current(tenant, name, voice):
                return voice
        self._loading[key] = done = asyncio.Event()
        try:
            return await self._read_and_decode(tenant, name, run_bulk)
        finally:
            self._loading.pop(key, None)
            done.set()

    async def _read_and_decode(
        self, tenant: str, name: str, run_bulk: RunBulk
    ) -> LoadedVoice | None:
        with self._memory.reservation(tenant) as memory:
            if (record := await self.read(tenant, name, memory)) is None:
                return None
            header, payload, info = record

            def decode() -> Audio:
                from omnistage_runtime.media.voice_clip import decode_clip

                return decode_clip(io.BytesIO(payload), "voice")

            content = (
                bytes(payload) if header.is_embedding else await run_bulk(decode, DECODING_BYTES)
            )
        voice = LoadedVoice(header, content, info.version)
        self._cache.put(tenant, self._key(tenant, name), voice, voice.memory_bytes)
        return voice
