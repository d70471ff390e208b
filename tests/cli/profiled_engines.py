"""A user's engines for the tests of `omnistage profile`: one plain, and one async."""

import asyncio
from pathlib import Path

import numpy as np

from omnistage_runtime import Audio, Chunk, Engine, RequestError


class Encode(Engine):
    """Gives each word with its length as a tensor."""

    def generate(self, request, inputs):
        for chunk in inputs:
            if chunk.text == "fail":
                raise RequestError("this prompt fails")
            for word in chunk.text.split():
                yield Chunk(text=f"{word} ", tensors={"length": np.full(50_000, len(word))})


class Voice(Engine):
    """Speaks 0.1 s for each letter, and logs what it got. It has memory for two requests."""

    def load(self):
        self.weights, self.running = np.ones(2**22), 0

    async def generate(self, request, inputs):
        self.running += 1
        try:
            if self.running > 2:
                raise MemoryError
            lengths = []
            async for chunk in inputs:
                lengths.append(int(chunk.tensors["length"][-1]))
                chunk.tensors["length"][:] = 0  # must not change the recording
                await asyncio.sleep(0.01)
                yield Chunk(audio=Audio(np.zeros(2400 * lengths[-1], np.float32), 24_000))
            with Path(self.config.options["log"]).open("a") as log:
                print(request.tenant, lengths, file=log)
        finally:
            self.running -= 1
