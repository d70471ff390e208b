"""Engines for the page's tests. Files in the folder `$PAGE_TEST_FILES` steer them."""

import asyncio
import os
from pathlib import Path

import numpy as np

from omnistage_runtime import Chunk, Engine
from omnistage_runtime.chunk import Video
from tests.http import engines


def _file(name):
    return Path(os.environ["PAGE_TEST_FILES"], name)


class Listen(engines.Listen):
    """Takes half a second over a piece that begins at 500 Hz."""

    async def generate(self, request, inputs):
        async for chunk in super().generate(request, inputs):
            if chunk.text.startswith(" 500 Hz"):
                await asyncio.sleep(0.5)
            yield chunk


class Think(engines.Think, params={"max_tokens"}):
    """Loads only while there is no file `loading`. It also answers `ramble` and `lines`."""

    async def load(self):
        while _file("loading").exists():
            await asyncio.sleep(0.02)

    async def generate(self, request, inputs):
        chunks = [chunk async for chunk in inputs]
        prompt = "".join(chunk.text for chunk in chunks)
        if prompt == "ramble":
            yield Chunk(text="And then", meta={"finish_reason": "length"})
            return
        while prompt == "lines":
            yield Chunk(text="line\n")
            await asyncio.sleep(0.02)

        async def again():
            for chunk in chunks:
                yield chunk

        async for chunk in super().generate(request, again()):
            yield chunk


class Paint(Engine, tasks={"image", "image-edit", "video"}):
    """An edit returns its input. Fails once for a file `broken`, and never ends `forever`."""

    async def generate(self, request, inputs):
        chunks = [chunk async for chunk in inputs]
        if _file("broken").exists():
            _file("broken").unlink()
            raise RuntimeError("out of paint")
        if chunks[0].text == "forever halfway":
            request.progress(0.5)
        if chunks[0].text.startswith("forever"):
            try:
                _file("filming").touch()
                await asyncio.Event().wait()
            finally:
                _file("filming").unlink()
        given = (chunk.image for chunk in chunks if chunk.image is not None)
        pixels = next(given, np.full((48, 64, 3), 200, np.uint8))
        if request.task == "video":
            yield Chunk(video=Video(np.stack([pixels] * 4), 8))
        else:
            yield Chunk(image=pixels)
