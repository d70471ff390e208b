"""Starts `vllm serve` on a private Unix socket, and calls it.

Neither the replica nor the server outlives the other.
"""

import asyncio
import logging
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager, suppress
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import aiohttp
import msgspec

from omnistage_runtime import EngineConfig, FatalError, LoadError, RequestError
from omnistage_runtime.engines.vllm_chat.arguments import PLUGIN_GROUPS, environment
from omnistage_runtime.engines.vllm_chat.protocol import (
    BASE_MODEL,
    MODEL_INFO_PATH,
    ModelInfo,
    ServerSpec,
)
from omnistage_runtime.inference.child_log import ChildLog

logger = logging.getLogger(__name__)

LAUNCHER = "omnistage_runtime.engines.vllm_chat.launcher"
MIDDLEWARE = "omnistage_runtime.engines.vllm_chat.middleware.ResumingMiddleware"
CORE_DIED = "vLLM's server or engine core has died"
POLL_SECONDS = 0.2
STOP_SECONDS = 5
PROMPT_PARAMS = ("input_tokens", "input_text")
"""What vLLM calls the field at fault when a prompt is too long. Clients know it as `messages`."""
KILL_GROUP_AT_EOF = 'trap "" HUP INT TERM; cat; kill -s KILL -- "-$0" 2>/dev/null; rm -rf "$1"'
"""vLLM does not notice that its parent has died, and would keep its devices. So a shell kills its
process group when a pipe from the replica closes, which happens even on SIGKILL."""


class VllmServer:
    async def start(
        self, config: EngineConfig, arguments: dict[str, Any], flags: list[str], parser: str | None
    ) -> ModelInfo:
        """Returns once the server has loaded the model. `parser` is the tool call parser."""
        folder = Path(tempfile.mkdtemp(prefix="vllm-"))
        socket, error_file = folder / "http.sock", folder / "error"
        tools = ["--enable-auto-tool-choice", f"--tool-call-parser={parser}"] if parser else []
        spec = ServerSpec(
            stage=config.stage,
            devices=config.devices,
            threads=config.threads,
            arguments=arguments,
            flags=[
                f"--uds={socket}",
                f"--middleware={MIDDLEWARE}",
                f"--served-model-name={BASE_MODEL}",
                "--api-server-count=1",
                "--enable-prompt-tokens-details",
                "--disable-uvicorn-access-log",
                *tools,
                *flags,
            ],
            tool_call_parser=parser,
            error_file=str(error_file),
        )
        (folder / "spec.json").write_bytes(msgspec.json.encode(spec))
        plugins = [each for group in PLUGIN_GROUPS for each in entry_points(group=group)]
        reader, writer = os.pipe()
        self.log = ChildLog(os.fdopen(reader, "rb"))
        with os.fdopen(writer, "wb") as output:
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", LAUNCHER, folder / "spec.json"),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment(os.environ, plugins),
                start_new_session=True,
            )
        self._guard = await asyncio.create_subprocess_exec(
            *("sh", "-c", KILL_GROUP_AT_EOF, str(self._process.pid), folder),
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        self._session = aiohttp.ClientSession(
            "http://localhost",
            # The server closes idle connections, which would race with their reuse.
            connector=aiohttp.UnixConnector(str(socket), limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(),
        )
        try:
            info = await self._wait_until_serving(error_file)
        except BaseException:
            await self._kill()
            raise
        self._watching = asyncio.create_task(self._exit_with_server())
        return info

    async def _wait_until_serving(self, error_file: Path) -> ModelInfo:
        while self._process.returncode is None:
            with suppress(aiohttp.ClientConnectionError):
                async with self._session.get(MODEL_INFO_PATH, raise_for_status=True) as response:
                    return msgspec.json.decode(await response.read(), type=ModelInfo)
            await asyncio.sleep(POLL_SECONDS)
        if error_file.exists():
            raise LoadError(error_file.read_text())
        cause = self.log.last_errors() or "its log says why"
        raise LoadError(f"vLLM exited with status {self._process.returncode}: {cause}")

    async def _exit_with_server(self) -> None:
        """An idle replica has no request in which to raise `FatalError`, so it exits directly."""
        await self._process.wait()
        logger.error("%s: %s", CORE_DIED, self.log.last_errors())
        sys.stdout.flush()
        os._exit(1)

    async def stop(self) -> None:
        self._watching.cancel()
        await self._session.close()  # The server would wait for open requests.
        with suppress(ProcessLookupError, TimeoutError):
            self._process.send_signal(signal.SIGTERM)
            await asyncio.wait_for(self._process.wait(), STOP_SECONDS)
        await self._kill()

    async def _kill(self) -> None:
        """Has the guard kill whatever is left of vLLM, and delete its folder."""
        await self._session.close()
        assert self._guard.stdin
        self._guard.stdin.close()
        await self._guard.wait()

    async def post(self, path: str, body: bytes | aiohttp.FormData) -> Any:
        async with self._response(path, body) as response:
            return msgspec.json.decode(await response.read())

    async def stream(self, path: str, body: bytes) -> AsyncGenerator[dict[str, Any]]:
        """Yields server-sent events. Closing the generator aborts the request in vLLM."""
        async with self._response(path, body) as response:
            pending = b""
            # The first event lists the prompt's tokens, and may be too long for `readline`.
            async for data in response.content.iter_any():
                *lines, pending = (pending + data).split(b"\n")
                for line in lines:
                    if line.startswith(b"data: {"):
                        event = msgspec.json.decode(line.removeprefix(b"data: "))
                        if error := event.get("error"):
                            raise await self._failure(error)
                        yield event

    @asynccontextmanager
    async def _response(
        self, path: str, body: bytes | aiohttp.FormData
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        headers = {"Content-Type": "application/json"} if isinstance(body, bytes) else {}
        try:
            async with self._session.post(path, data=body, headers=headers) as response:
                if not response.ok:
                    error = {"message": await response.text()}
                    with suppress(msgspec.DecodeError, KeyError):
                        error = msgspec.json.decode(error["message"])["error"]
                    raise await self._failure(error | {"code": response.status})
                yield response
        except aiohttp.ClientError as error:
            raise await self._failure({"message": repr(error)}) from error

    async def _failure(self, error: dict[str, Any]) -> Exception:
        """Tells a bad request from a failed one, and both from the death of vLLM."""
        message, param = error.get("message"), error.get("param")
        if error.get("code") in (400, 413, 415, 422):
            return RequestError(str(message), param="messages" if param in PROMPT_PARAMS else param)
        with suppress(aiohttp.ClientError):
            async with self._session.get("/health") as response:
                if response.ok:
                    return RuntimeError(f"vLLM failed: {message}")
        return FatalError(CORE_DIED)
