"""A language model and a speaker that sleep instead of computing, so that their service times are
known and do not depend on the machine. Stages in one process take turns on one pretend device."""

import asyncio
import time
import zlib

import numpy as np

from omnistage_runtime import Audio, Chunk, Engine


class Device:
    """Serves work in order. A late wake-up does not delay the work behind it."""

    free_at = 0.0

    async def compute(self, seconds: float) -> None:
        self.free_at = max(self.free_at, time.monotonic()) + seconds
        await asyncio.sleep(self.free_at - time.monotonic())


compute = Device().compute


class Think(Engine):
    """Prefills for 100 ms, and then writes 15 to 30 words. A step gives every running request a
    word, and takes 40 ms plus 2 ms for each."""

    async def load(self):
        self.running, self.has_work = set(), asyncio.Event()
        self.stepping = asyncio.create_task(self.step_forever())

    async def step_forever(self):
        while await self.has_work.wait():
            batch = list(self.running)
            await compute(0.04 + 0.002 * len(batch))
            for words in batch:
                words.put_nowait("word ")
            if not self.running:
                self.has_work.clear()

    async def generate(self, request, inputs):
        prompt = "".join([chunk.text async for chunk in inputs])
        await compute(0.1)
        self.running.add(words := asyncio.Queue())
        self.has_work.set()
        try:
            yield Chunk(text="word ")
            for _ in range(14 + zlib.crc32(prompt.encode()) % 16):
                yield Chunk(text=await words.get())
        finally:
            self.running.remove(words)


class Speak(Engine, tasks={"chat", "speech"}):
    """Turns each 8 words into 2 s of audio in 80 ms, one request at a time."""

    async def generate(self, request, inputs):
        words = 0
        async for chunk in inputs:
            words += len(chunk.text.split())
            while words >= 8:
                words -= 8
                yield await self.say(8)
        if words:
            yield await self.say(words)

    async def say(self, words):
        await compute(0.08)
        return Chunk(audio=Audio(np.zeros(6000 * words, np.float32), 24_000))
