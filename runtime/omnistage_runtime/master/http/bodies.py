"""Reads a request's body as JSON or as a multipart form, and enforces size and time limits."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from email.message import Message
from functools import partial
from tempfile import SpooledTemporaryFile
from typing import IO, Any, NamedTuple, TypeVar, cast

from aiohttp import BodyPartReader, MultipartReader, StreamReader, web
from aiohttp.http import HttpProcessingError

from omnistage_runtime.master.errors import ClientError, ServerError
from omnistage_runtime.master.http.context import RequestContext
from omnistage_runtime.master.http.fields import unsupported
from omnistage_runtime.master.http.json_scanner import (
    JsonScanner,
    KeepMedia,
    check_text_size,
    no_media,
)
from omnistage_runtime.master.memory import Reservation

FORM = "multipart/form-data"
MAX_PARTS = 128
MAX_FORM_LINES = 32 * MAX_PARTS
"""The limit on a form's lines outside the contents of its parts: boundaries and headers."""
INLINE_BYTES = 2**16
"""Work on up to this much input is done on the event loop, as it takes a millisecond or two."""
TEXT_COPIES = 5
"""Python stores a character in up to four bytes, and the text is encoded again for the stages."""
VALUE_BYTES = 128
MIN_BYTES_PER_SECOND = 1024
"""A body must keep up this rate, since its request holds memory and a connection."""
SPOOL_BYTES = 2**20
"""An upload larger than this is spooled to an anonymous temporary file."""

Uploads = dict[str, list[IO[bytes]]]
T = TypeVar("T")


class _BodyMeter:
    """Applies the limits to a body as it arrives, since its Content-Length may be absent."""

    def __init__(self, ctx: RequestContext, memory: Reservation) -> None:
        self._limits = ctx.limits
        self._memory = memory
        self._size = self._size_at_progress = self._size_at_yield = 0
        self._deadline: float | None = None
        self._check(ctx.http_request.content_length or 0)

    def _check(self, size: int) -> None:
        if size > (limit := self._limits.max_body_bytes):
            message = f"the body is over the limit of {limit:,} bytes (maxBodyBytes)"
            raise ClientError(413, message, code="too_large")

    def count(self, data: bytes) -> bytes:
        self._size += len(data)
        self._check(self._size)
        self._memory.grow(len(data))
        return data

    async def wait(self, read: Callable[[], Awaitable[T]]) -> T:
        # A compressed body can be read for seconds without waiting for the network.
        if self._size - self._size_at_yield > 2**18:
            self._size_at_yield = self._size
            await asyncio.sleep(0)
        seconds = self._limits.write_seconds
        needed = MIN_BYTES_PER_SECOND * seconds
        if self._deadline is None or self._size - self._size_at_progress >= needed:
            self._deadline = asyncio.get_running_loop().time() + seconds
            self._size_at_progress = self._size
        try:
            async with asyncio.timeout_at(self._deadline):
                return await read()
        except TimeoutError:
            message = f"the body stalled for {seconds:g} s: it must arrive at 1 KiB a second"
            raise ClientError(408, message, code="timeout") from None
        except (HttpProcessingError, web.RequestPayloadError) as error:
            raise ClientError(400, "the body's framing or encoding is broken") from error


async def run_sized(ctx: RequestContext, size: int, work: Callable[[], T]) -> T:
    """Runs work whose time grows with `size` bytes: on a bulk thread, unless that is small."""
    return work() if size <= INLINE_BYTES else await ctx.run_bulk(work)


async def read_json(
    ctx: RequestContext, keep: KeepMedia = no_media, memory: Reservation | None = None
) -> dict[str, Any]:
    """`keep` picks the long strings that stay views of the body. The body counts in `memory`."""
    meter, content = _BodyMeter(ctx, memory or ctx.memory), ctx.http_request.content
    scanner = JsonScanner(body := bytearray())
    while not content.at_eof() or content.exception():
        if content.is_eof() and content.exception() is None:  # the rest is already here
            body += meter.count(content.read_nowait())
        else:
            body += meter.count(await meter.wait(content.readany))
        scanner.scan()
    return await _decode_scanned(ctx, scanner, keep, ctx.memory)


async def _decode_scanned(
    ctx: RequestContext, scanner: JsonScanner, keep: KeepMedia, memory: Reservation
) -> dict[str, Any]:
    check_text_size(short_bytes := scanner.short_bytes)
    memory.grow(TEXT_COPIES * short_bytes + VALUE_BYTES * scanner.values)
    decoded = await run_sized(ctx, short_bytes, partial(scanner.decode, keep))
    memory.grow(TEXT_COPIES * decoded.long_text_bytes)
    return await run_sized(ctx, decoded.long_text_bytes // 16, decoded.finish)


async def parse_object(ctx: RequestContext, message: str | bytes) -> dict[str, Any]:
    """Decodes a WebSocket's message. The caller reserves memory for whatever it keeps of it."""
    if len(message) <= INLINE_BYTES:
        return decode_object(message.encode() if isinstance(message, str) else message)
    with ctx.reservation() as memory:
        memory.grow(2 * len(message))
        scanner = JsonScanner(message.encode() if isinstance(message, str) else message)
        await run_sized(ctx, len(message) // 16, scanner.scan)
        return await _decode_scanned(ctx, scanner, no_media, memory)


def decode_object(body: bytes) -> dict[str, Any]:
    scanner = JsonScanner(body)
    scanner.scan()
    return scanner.decode().finish()


class FormPart(NamedTuple):
    name: str
    value: str | IO[bytes]
    """Text, or an uploaded file. The file is closed when the request ends."""
    filename: str | None
    content_type: str | None


async def read_form(ctx: RequestContext, *file_names: str) -> tuple[dict[str, Any], Uploads]:
    """Returns a form's non-empty fields and its files, keyed by name without any `[]` suffix.

    A field is a string, or a list if its name has `[]` or is repeated. A file whose name is not in
    `file_names` is rejected.
    """
    fields: dict[str, Any] = {}
    uploads: Uploads = {}
    for part in await read_parts(ctx):
        name = part.name.removesuffix("[]")
        if not isinstance(part.value, str):
            if name not in file_names:
                raise unsupported(name[:100], f"a file named {name[:100]!r}")
            uploads.setdefault(name, []).append(part.value)
        elif part.value:
            earlier = fields.get(name, [])
            values = [*([earlier] if isinstance(earlier, str) else earlier), part.value]
            fields[name] = values if earlier or name != part.name else part.value
    return fields, uploads


async def read_parts(ctx: RequestContext) -> list[FormPart]:
    if ctx.http_request.content_type != FORM:
        raise ClientError(400, f"the body must be {FORM}", code="invalid_form")
    parts: list[FormPart] = []
    try:
        meter = _BodyMeter(ctx, ctx.memory)
        content = cast(StreamReader, _LineCounter(ctx.http_request.content, meter))
        reader, text_bytes = MultipartReader(ctx.http_request.headers, content), 0
        while (part := await meter.wait(reader.next)) is not None:
            if len(parts) == MAX_PARTS:
                raise ClientError(
                    413, f"the form has more than {MAX_PARTS} parts", code="too_large"
                )
            if not isinstance(part, BodyPartReader):
                raise ValueError("a form within a form")
            name, file, filename = await _read_part(ctx, part, meter)
            size = file.tell()
            file.seek(0)
            if filename is None:
                check_text_size(text_bytes := text_bytes + size)
                ctx.memory.grow(TEXT_COPIES * size)
            value = _read_text(file, name) if filename is None else file
            parts.append(FormPart(name, value, filename, part.headers.get("Content-Type")))
    except (ValueError, TypeError, KeyError, RuntimeError, AssertionError) as error:
        raise ClientError(400, "the multipart form is malformed", code="invalid_form") from error
    return parts


def _read_text(file: IO[bytes], name: str) -> str:
    try:
        return file.read().decode("utf-8-sig")
    except UnicodeDecodeError:
        message = f"the form's field {name[:100]} is not text in UTF-8"
        raise ClientError(400, message, code="invalid_form", param=name[:100]) from None


async def _read_part(
    ctx: RequestContext, part: BodyPartReader, meter: _BodyMeter
) -> tuple[str, IO[bytes], str | None]:
    header = Message()  # aiohttp's own parser fails on a filename with two semicolons
    header["Content-Disposition"] = part.headers.get("Content-Disposition", "")
    name, filename = header.get_param("name", header="Content-Disposition"), header.get_filename()
    if not (name and isinstance(name, str) and name.isascii()):
        raise ValueError("a part with no name in ASCII")
    file = SpooledTemporaryFile(SPOOL_BYTES)  # noqa: SIM115
    ctx.files.append(file)
    while not part.at_eof():
        data = meter.count(await meter.wait(partial(part.read_chunk, 2**18)))
        with _temporary_folder_errors():
            file.write(data)
            file.flush()
    return name, file, filename


@contextmanager
def _temporary_folder_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"the master cannot store the upload in its temporary folder: {error.strerror}"
        raise ServerError(503, message, code="storage_full", retry_after=5) from None


class _LineCounter:
    """Wraps a form's content. aiohttp would skip any number of lines before the first boundary."""

    def __init__(self, content: StreamReader, meter: _BodyMeter) -> None:
        self._content = content
        self._meter = meter
        self._lines = 0

    async def readline(self, **options: Any) -> bytes:
        self._lines += 1
        if self._lines > MAX_FORM_LINES:
            raise ValueError("too many lines")
        line = await self._content.readline(**options)
        if len(line) > 1024:
            await asyncio.sleep(0)
        return self._meter.count(line)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._content, name)
