"""The server under test: what it serves, and how its answers and failures are read."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import aiohttp
import msgspec

from omnistage_api.problems import suggest
from omnistage_cli.bench.samples import BenchError, Load
from omnistage_cli.bench.summary import Parents

_ABILITIES = {
    Load.VOICE: "chat-audio-out",
    Load.TEXT: "chat",
    Load.SPEECH: "speech",
    Load.IMAGE: "image",
    Load.VIDEO: "video",
}
_LISTING_TIMEOUT = aiohttp.ClientTimeout(total=30)


class AnswerError(Exception):
    """The server refused a request, or its answer is not what was asked for."""


class _Stage(msgspec.Struct):
    name: str
    after: list[str] = []


class Listed(msgspec.Struct):
    """An entry of `/v1/models`. Only omnistage gives more than `id`."""

    id: str
    abilities: list[str] = []
    stages: list[_Stage] = []

    @property
    def parents(self) -> Parents:
        return {stage.name: stage.after for stage in self.stages}

    @property
    def usual_load(self) -> Load:
        return next((load for load in Load if _ABILITIES[load] in self.abilities), Load.TEXT)


class _Listing(msgspec.Struct):
    data: list[Listed]


@dataclass(frozen=True)
class Server:
    http: aiohttp.ClientSession
    base_url: str

    @asynccontextmanager
    async def request(
        self, method: str, path: str, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        async with self.http.request(method, f"{self.base_url}/{path}", **options) as response:
            if not response.ok:
                text = await response.text(errors="replace")
                try:
                    text = error_message(msgspec.json.decode(text))
                except msgspec.DecodeError:
                    text = error_message(text)
                raise AnswerError(f"HTTP {response.status}: {text}")
            yield response

    async def find(self, name: str | None) -> Listed:
        """The model of that name, or else the only one."""
        try:
            async with self.request("GET", "models", timeout=_LISTING_TIMEOUT) as response:
                listed = msgspec.json.decode(await response.read(), type=_Listing).data
        except (AnswerError, msgspec.DecodeError) as error:
            if name:  # Not every server lists its models.
                return Listed(name)
            cure = "Check the URL and --api-key, or name the model with --model."
            raise BenchError(f"{self.base_url}/models: {describe(error)}\n{cure}") from error
        except (aiohttp.ClientError, TimeoutError) as error:
            raise BenchError(f"{self.base_url}: {describe(error)}") from error
        models = {each.id: each for each in listed}
        ours = any(each.stages for each in listed)  # Then all are names of one model.
        if name and ours and name not in models:
            raise BenchError(f"the server has no model {name!r}. {suggest(name, models)}")
        if name:
            return models.get(name, Listed(name))
        if ours or len(listed) == 1:
            return listed[0]
        raise BenchError(f"the server lists {len(listed)} models: choose one with --model")


def error_message(body: Any) -> str:
    """The words in OpenAI's shape of an error, or in a simpler one."""
    for key in ("error", "detail", "message"):
        if isinstance(body, dict) and body.get(key):
            body = body[key]
    return " ".join(str(body).split())[:300]


def describe(error: Exception) -> str:
    """The same words for the same cause, so that failures can be counted."""
    match error:
        case AnswerError():
            return str(error)
        case TimeoutError():
            return "timed out"
        case aiohttp.ClientConnectorError(os_error=ConnectionError(errno=int(number))):
            return f"cannot connect: {os.strerror(number)}"
        case aiohttp.ClientPayloadError() | aiohttp.ServerDisconnectedError():
            return "the answer was cut off"
        case aiohttp.ClientError():
            return error_message(str(error) or type(error).__name__)
    return f"the answer is not in OpenAI's shape: {error_message(error)}"


async def lines(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """aiohttp's own reader refuses a line as long as a few seconds of audio."""
    rest = b""
    async for data in response.content.iter_any():
        *whole, rest = (rest + data).split(b"\n")
        for line in whole:
            yield line
    yield rest
