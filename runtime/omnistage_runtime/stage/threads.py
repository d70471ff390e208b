"""Running a plain generator on a thread, as if it were an async one."""

import asyncio
import inspect
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Awaitable,
    Callable,
    Generator,
    Iterable,
    Iterator,
)
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from omnistage_runtime.chunk import Chunk
from omnistage_runtime.engine import Request
from omnistage_runtime.process import request_id
from omnistage_runtime.transport.messages import Payload
from omnistage_runtime.transport.payloads import pack_chunk

_END: Any = object()


async def generate_on_thread(
    generate: Callable[[Request, Iterator[Chunk]], Any],
    request: Request,
    inputs: AsyncIterator[Chunk],
) -> AsyncGenerator[Payload]:
    """The generator keeps one thread throughout, since torch's modes belong to a thread. So does
    a CUDA stream: its chunks are packed there, where a copy waits for the kernels that fill it.

    A thread cannot be interrupted. Once the request is cancelled, the generator is closed at its
    next yield, input or report of progress, and until then it keeps its slot.
    """
    loop, report = asyncio.get_running_loop(), request.progress
    closed: Future[Any] = Future()

    def progress(fraction: float) -> None:
        if closed.done():
            raise GeneratorExit
        report(fraction)

    async def next_input() -> Any:
        return await anext(inputs, _END)

    def read() -> Iterator[Chunk]:
        while True:
            reading = asyncio.run_coroutine_threadsafe(next_input(), loop)
            wait([reading, closed], return_when=FIRST_COMPLETED)
            if closed.done():
                reading.cancel()
                raise GeneratorExit
            if (chunk := reading.result()) is _END:
                return
            yield chunk

    request.progress = progress
    generator = _call(generate, request, _Inputs(read(), inputs))
    thread = ThreadPoolExecutor(1, "engine", request_id.set, (request.id,))
    try:
        while (item := await loop.run_in_executor(thread, _step, generator)) is not _END:
            if isinstance(item, AsyncGenerator):  # from a decorator, say
                async with aclosing(item):
                    async for chunk in item:
                        yield pack_chunk(chunk)
            else:
                yield item
    finally:
        closed.set_result(None)
        closing = loop.run_in_executor(thread, generator.close)
        thread.shutdown(wait=False)
        await closing


def _step(generator: Generator[Any]) -> Any:
    item = next(generator, _END)
    return item if item is _END or isinstance(item, AsyncGenerator) else pack_chunk(item)


def _call(generate: Callable[..., Any], request: Request, inputs: "_Inputs") -> Generator[Any]:
    """Yields the chunks, or else the async generator that was returned."""
    output = generate(request, inputs)
    if inspect.iscoroutine(output):
        output.close()
    if not isinstance(output, Iterable | AsyncGenerator):
        raise TypeError("generate() must be a generator that yields chunks")
    yield from output if isinstance(output, Iterable) else [output]


@dataclass
class _Inputs:
    """Either kind of iterator: a plain function may also return an async generator."""

    plain: Iterator[Chunk]
    awaited: AsyncIterator[Chunk]

    def __iter__(self) -> Iterator[Chunk]:
        return self.plain

    def __next__(self) -> Chunk:
        return next(self.plain)

    def __aiter__(self) -> AsyncIterator[Chunk]:
        return self.awaited

    def __anext__(self) -> Awaitable[Chunk]:
        return anext(self.awaited)
