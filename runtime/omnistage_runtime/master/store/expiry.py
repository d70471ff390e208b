"""Deletes expired videos and responses. Every master does so, since deleting twice does no harm."""

import asyncio
import random

from omnistage_runtime.master.errors import ApiError
from omnistage_runtime.master.store.layout import LIFETIME_SECONDS, ModelStore

FIRST_SWEEP_SECONDS = 5
RETRY_SECONDS = 600
SWEEPS_PER_LIFETIME = 24


async def sweep_forever(store: ModelStore) -> None:
    async def sweep(collection: str, lifetime: float) -> None:
        await asyncio.sleep(FIRST_SWEEP_SECONDS)
        while True:
            seconds = max(3600, lifetime / SWEEPS_PER_LIFETIME)
            try:
                await store.delete_expired(collection)
            except ApiError:  # the store has logged it
                seconds = RETRY_SECONDS
            await asyncio.sleep(seconds * random.uniform(0.5, 1))

    await asyncio.gather(*(sweep(*each) for each in LIFETIME_SECONDS.items()))
