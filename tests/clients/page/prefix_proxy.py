"""A reverse proxy that serves a master under a path prefix, as an ingress does."""

import asyncio
from contextlib import suppress
from urllib.parse import urlsplit

PREFIX = "/models/foo"


class PrefixProxy:
    """After `stop`, it refuses and drops connections, as a stopped server does."""

    def __init__(self, upstream_url):
        self._upstream = urlsplit(upstream_url)
        self._port = 0
        self._writers = set()

    @property
    def url(self):
        return f"http://127.0.0.1:{self._port}{PREFIX}/"

    async def start(self):
        self._listener = await asyncio.start_server(self._serve, "127.0.0.1", self._port)
        self._port = self._listener.sockets[0].getsockname()[1]

    def stop(self):
        self._listener.close()
        for writer in self._writers:
            writer.transport.abort()

    async def _serve(self, reader, writer):
        self._writers.add(writer)
        with suppress(OSError, asyncio.IncompleteReadError):
            head = (await reader.readuntil(b"\r\n\r\n")).decode()
            method, path, rest = head.split(" ", 2)
            if path.startswith(PREFIX) and self._listener.is_serving():
                # Each connection carries one request, so that only its first line needs rewriting.
                rest = rest.replace("Connection: keep-alive", "Connection: close")
                answers, requests = await asyncio.open_connection("127.0.0.1", self._upstream.port)
                requests.write(f"{method} {path.removeprefix(PREFIX) or '/'} {rest}".encode())
                await asyncio.gather(_pipe(reader, requests), _pipe(answers, writer))
        self._writers.discard(writer)
        writer.close()


async def _pipe(reader, writer):
    with suppress(OSError):
        while data := await reader.read(2**16):
            writer.write(data)
            await writer.drain()
    writer.close()
