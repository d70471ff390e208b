"""Calls any engine as a replica would, to record its runs or to replay recorded ones."""

import inspect
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any, cast

from omnistage_cli.profiling.recording import Output, Packed, RecordedRun
from omnistage_runtime import Chunk, Engine, Request
from omnistage_runtime.stage.threads import generate_on_thread
from omnistage_runtime.transport.messages import Blob, Payload
from omnistage_runtime.transport.payloads import (
    pack_chunk,
    pack_context,
    unpack_chunk,
    unpack_context,
)


async def _payloads(
    engine: Engine, request: Request, inputs: AsyncIterator[Chunk]
) -> AsyncGenerator[Payload]:
    """Serializing a chunk is part of a stage's work, and waits for the device's kernels."""
    generate = partial(type(engine).generate, engine)
    if inspect.isasyncgenfunction(generate):
        output = cast(AsyncGenerator[Any], generate(request, inputs))
    else:
        output = generate_on_thread(generate, request, inputs, None)
    async with aclosing(output):
        async for chunk in output:
            yield chunk if isinstance(chunk, Payload) else pack_chunk(chunk)


def _store(payload: Payload, source: str = "") -> Packed:
    return Packed(bytes(payload.body), [bytes(blob.data) for blob in payload.blobs], source)


def _restore(packed: Packed) -> Payload:
    return Payload(packed.body, tuple(Blob(memoryview(b), shared=True) for b in packed.blobs))


def _output(payload: Payload, read: dict[str, int]) -> Output:
    now = time.monotonic()
    audio = unpack_chunk(payload, "").audio if "audio" in payload.kinds else None
    return Output(now, "text" in payload.kinds, audio.seconds if audio else 0, read)


class _TappedInputs:
    """A class, because an engine may cancel a read, which would close a generator."""

    def __init__(self, inputs: AsyncIterator[Chunk], run: RecordedRun) -> None:
        self._inputs, self._run, self._ended = inputs, run, False
        self._counts: Counter[str] = Counter()

    def read(self) -> dict[str, int]:
        return {source: count + self._ended for source, count in self._counts.items()}

    def __aiter__(self) -> "_TappedInputs":
        return self

    async def __anext__(self) -> Chunk:
        try:
            chunk = await anext(self._inputs)
        except StopAsyncIteration:
            self._ended = True
            raise
        self._counts[chunk.source] += 1
        self._run.inputs.append(_store(pack_chunk(chunk), chunk.source))
        return chunk


def tapped(engine: Engine, runs: dict[str, list[RecordedRun]]) -> Engine:
    """Returns an engine that behaves as `engine` does, and adds each of its runs to `runs`."""

    class Tap(Engine):
        __capabilities__ = type(engine).__capabilities__

        async def generate(self, request: Request, inputs: Any) -> AsyncIterator[Any]:
            context = _store(pack_context(request.messages, request.params))
            run = RecordedRun(time.monotonic(), request.seed, request.task, request.wants, context)
            runs.setdefault(engine.config.stage, []).append(run)
            reader = _TappedInputs(inputs, run)
            try:
                async with aclosing(_payloads(engine, request, reader)) as payloads:
                    async for payload in payloads:
                        run.outputs.append(_output(payload, reader.read()))
                        yield payload
            finally:
                run.outputs.append(Output(time.monotonic(), read=reader.read()))

    tap = Tap()
    tap.config = engine.config
    return tap


async def replay(
    engine: Engine, runs: Sequence[RecordedRun], tenant: str, outputs: list[Output]
) -> None:
    """Gives the engine all of its input at once, and adds to `outputs` as they come.

    Engines keep each tenant's caches apart, so a new `tenant` makes a repeated request do all of
    its work again.
    """

    async def inputs(run: RecordedRun) -> AsyncIterator[Chunk]:
        for packed in run.inputs:
            yield unpack_chunk(_restore(packed), packed.source)

    for run in runs:
        messages, params = unpack_context(_restore(run.context))
        request = Request(
            id=f"{tenant}-{time.monotonic_ns():x}",
            seed=run.seed,
            task=run.task,
            tenant=tenant,
            messages=messages,
            params=params,
            wants=run.wants,
            input_waiting=lambda: True,
        )
        async with aclosing(_payloads(engine, request, inputs(run))) as payloads:
            async for payload in payloads:
                outputs.append(_output(payload, {}))
        outputs.append(Output(time.monotonic()))
