"""Answers chat requests through vLLM's `/v1/chat/completions`."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Collection, Mapping, Sequence
from contextlib import aclosing
from typing import Any

import msgspec
import numpy as np

from omnistage_api.engines.vllm import VllmOptions
from omnistage_api.problems import suggest
from omnistage_runtime import Audio, ChatMeta, Chunk, LoadError, Request, RequestError
from omnistage_runtime.engines.vllm_chat.input_processor import InputProcessor, delivered_tokens
from omnistage_runtime.engines.vllm_chat.output_processor import OutputProcessor
from omnistage_runtime.engines.vllm_chat.protocol import BASE_MODEL, ModelInfo
from omnistage_runtime.engines.vllm_chat.server import VllmServer
from omnistage_runtime.inference.chat_template import Content, user_content

PROBE_TOOL = {"type": "function", "function": {"name": "look_up"}}


class VllmAnswerer:
    def __init__(
        self, server: VllmServer, info: ModelInfo, options: VllmOptions, loras: Mapping[str, str]
    ) -> None:
        """`loras` maps each adapter's name to the name under which the server offers it."""
        self._server, self._info, self._options, self._loras = server, info, options, loras
        self._inputs = InputProcessor(info, options)

    async def warm_up(self) -> None:
        """Tries each adapter and kind of input, so that one that cannot work fails the start."""
        for lora in self._loras:
            await self._probe("Hello", lora=lora)
        bare = await self._probe("Hello")
        # A template that ignores tools renders without an error, and no tool would ever be called.
        if self._options.tool_call_parser and bare == await self._probe(
            "Hello", tools=[PROBE_TOOL]
        ):
            raise LoadError(
                "the chat template leaves tools out of the prompt: "
                "set chat_template, or remove tool_call_parser"
            )
        samples = {
            "image": Chunk(image=np.zeros((224, 224, 3), np.uint8)),
            "audio": Chunk(audio=Audio(np.zeros(16_000, np.float32), 16_000)),
        }
        for kind in self._options.media_kinds():
            try:
                await self._probe(user_content([samples[kind], Chunk(text="Hello")]))
            except RequestError as error:
                raise LoadError(f"the model does not take {kind} input: {error}") from error

    async def _probe(self, content: Content, **params: Any) -> int | None:
        """Returns the number of tokens in the prompt."""
        request = Request(id="warm-up", params={"max_tokens": 2, **params})
        chunks = [chunk async for chunk in self._answer(request, content)]
        usage = ChatMeta.from_chunk(chunks[-1]).usage
        return usage.prompt_tokens if usage else None

    async def run(self, request: Request, inputs: AsyncIterator[Chunk]) -> AsyncGenerator[Chunk]:
        turn = _usable([chunk async for chunk in inputs], self._options.media_kinds())
        if request.delivered and ChatMeta.from_chunk(request.delivered[-1]).finish_reason:
            return
        async with aclosing(self._answer(request, user_content(turn))) as chunks:
            async for chunk in chunks:
                yield chunk

    async def _answer(self, request: Request, content: Content) -> AsyncGenerator[Chunk]:
        model = self._served_name(request.params)
        body, ignored, limit = await asyncio.to_thread(self._inputs.prepare, request, content)
        output = OutputProcessor(
            delivered_tokens(request),
            self._info.context_tokens,
            silent="response_format" in body,
            ignored=ignored,
        )
        encoded = msgspec.json.encode(body | {"model": model})
        async with aclosing(self._server.stream("/v1/chat/completions", encoded)) as events:
            async for event in events:
                if chunk := output.add(event):
                    yield chunk
                request.progress(len(output.tokens) / limit)
        if not output.finished:
            raise RuntimeError("vLLM ended the answer early")

    def _served_name(self, params: dict[str, Any]) -> str:
        """Finds the adapter that `lora`, or else `model`, names. Neither is used as a path."""
        if (name := params.get("lora")) is None:
            return self._loras.get(params.get("model", ""), BASE_MODEL)
        if not isinstance(name, str) or name not in self._loras:
            suggestion = suggest(str(name)[:100], self._loras)
            raise RequestError(
                f"there is no adapter {str(name)[:100]!r}. {suggestion}", param="lora"
            )
        return self._loras[name]


def _usable(chunks: Sequence[Chunk], kinds: Collection[str]) -> list[Chunk]:
    """Drops the media from earlier stages that is not of these kinds, and joins their audio.

    A stage streams its audio in many chunks, each of which the model would take for a clip.
    """
    turn: list[Chunk] = []
    streams: dict[str, list[Audio]] = {}
    for chunk in chunks:
        if not chunk.source:
            turn.append(Chunk(text=chunk.text, image=chunk.image, audio=chunk.audio))
            continue
        image = chunk.image if "image" in kinds else None
        turn.append(Chunk(text=chunk.text, image=image, source=chunk.source))
        if chunk.audio and "audio" in kinds:
            streams.setdefault(chunk.source, []).append(chunk.audio)
    clips = [
        Chunk(audio=Audio(np.concatenate([x.samples for x in pieces]), pieces[0].rate), source=name)
        for name, pieces in streams.items()
    ]
    return clips + turn
