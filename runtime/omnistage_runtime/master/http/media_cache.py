"""Caches what a master makes of a chat's media, since each turn resends all the earlier ones.

Entries are private to a tenant. They use only memory that no request needs, and are evicted least
recently used first, from the tenant that has the most.
"""

import secrets
import time
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from xxhash import xxh3_128_digest

from omnistage_runtime.master.errors import ApiError
from omnistage_runtime.master.http.inline_data import InlineData
from omnistage_runtime.master.memory import MemoryPool, Reservation

ENTRY_BYTES = 1024
"""What an entry costs besides its value."""
_SEED = secrets.randbits(64)

V = TypeVar("V")


def digest(data: InlineData, seed: int = _SEED) -> bytes:
    """A cryptographic hash would take a tenth of a late turn's time to first audio. This one is
    ten times as fast, and its seed is secret."""
    return xxh3_128_digest(data.encode() if isinstance(data, str) else memoryview(data), seed)


@dataclass
class _TenantEntries(Generic[V]):
    memory: Reservation
    entries: OrderedDict[Hashable, tuple[V, int, float]] = field(default_factory=OrderedDict)
    """Each value with its size and the time of its last use, oldest first."""


class MediaCache(Generic[V]):
    def __init__(
        self, pool: MemoryPool, capacity: int, idle_seconds: float, *, yields: bool = True
    ) -> None:
        """Unless it `yields`, the cache keeps its memory when requests need it. That is for values
        that cannot be computed again."""
        self._pool = pool
        self._capacity = capacity
        self._idle_seconds = idle_seconds
        self._tenants: dict[str, _TenantEntries[V]] = {}
        self._size = 0
        self._yields = yields
        if yields:
            pool.caches.append(self._evict)

    def get(self, tenant: str, key: Hashable) -> V | None:
        if (held := self._tenants.get(tenant)) is None or key not in held.entries:
            return None
        value, size, _ = held.entries.pop(key)
        held.entries[key] = value, size, time.monotonic()
        return value

    def put(self, tenant: str, key: Hashable, value: V, size: int) -> None:
        size += ENTRY_BYTES
        if size > self._capacity or self.get(tenant, key) is not None:
            return
        while self._size + size > self._capacity or (
            self._yields and not self._pool.has_room(size)
        ):
            if not self._evict():
                return
        held = self._tenants.get(tenant) or _TenantEntries(self._pool.reservation(tenant))
        try:
            held.memory.grow(size)
        except ApiError:  # requests have taken all of the memory
            return
        self._tenants[tenant] = held
        held.entries[key] = value, size, time.monotonic()
        self._size += size

    def discard(self, tenant: str, key: Hashable) -> None:
        if (held := self._tenants.get(tenant)) and key in held.entries:
            held.entries.move_to_end(key, last=False)
            self._drop_oldest(tenant)

    def entries(self) -> Iterator[tuple[str, Hashable, V]]:
        """Yields each tenant, key and value, a tenant's oldest first."""
        for tenant, held in self._tenants.items():
            yield from ((tenant, key, value) for key, (value, _, _) in held.entries.items())

    def expire(self) -> None:
        """Drops the entries that have not been used for `idle_seconds`."""
        oldest = time.monotonic() - self._idle_seconds
        for tenant, held in list(self._tenants.items()):
            while held.entries and next(iter(held.entries.values()))[2] <= oldest:
                self._drop_oldest(tenant)

    def _evict(self) -> bool:
        if not self._tenants:
            return False
        self._drop_oldest(max(self._tenants, key=lambda name: self._tenants[name].memory.size))
        return True

    def _drop_oldest(self, tenant: str) -> None:
        held = self._tenants[tenant]
        _, (_, size, _) = held.entries.popitem(last=False)
        held.memory.shrink(size)
        self._size -= size
        if not held.entries:
            del self._tenants[tenant]
