"""Transcribes recordings of any length through vLLM's audio routes, several windows at a time.

Each chunk's meta records the position in the audio, from which another replica resumes.
"""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import aiohttp
import numpy as np
from pydantic import BaseModel, Field

from omnistage_runtime import (
    Audio,
    Chunk,
    LoadError,
    Request,
    RequestError,
    Segment,
    TranscriptMeta,
)
from omnistage_runtime.engines.vllm_chat.protocol import BASE_MODEL
from omnistage_runtime.engines.vllm_chat.server import VllmServer
from omnistage_runtime.inference.params import read_params
from omnistage_runtime.media.encoding import AudioFileEncoder
from omnistage_runtime.media.language_codes import language_code, means_detect
from omnistage_runtime.media.recording import FRAME_SECONDS, Recording, active_frames
from omnistage_runtime.media.resampler import Samples

RATE = 16_000
WINDOWS_AT_ONCE = 8
MIN_REST_SECONDS = 0.5
"""Less sound than this after a window's last segment is taken for the error in its end time."""


class TranscriptionParams(BaseModel, frozen=True):
    language: str = ""
    prompt: str = ""
    temperature: float = Field(0, ge=0, le=2)
    timestamps: bool = False


class PositionMeta(TranscriptMeta, frozen=True, kw_only=True):
    until: int
    """Where the next window starts, in samples at `RATE`."""


class VllmTranscriber:
    def __init__(self, server: VllmServer) -> None:
        self._server = server
        self._times_segments = True

    async def warm_up(self) -> None:
        """Fails if the model cannot transcribe, and finds out whether it can time segments."""
        silence, short = np.zeros(RATE, np.float32), {"max_completion_tokens": "2"}
        try:
            await self._post("transcriptions", silence, short)
        except (RequestError, RuntimeError) as error:
            raise LoadError(f"vLLM cannot transcribe with this model: {error}") from error
        try:
            await self._post("transcriptions", silence, short | {"response_format": "verbose_json"})
        except RequestError:
            self._times_segments = False

    async def run(self, request: Request, inputs: AsyncIterator[Chunk]) -> AsyncGenerator[Chunk]:
        params = read_params(TranscriptionParams, request.params)
        recording = Recording([chunk.audio async for chunk in inputs if chunk.audio], RATE)
        if request.delivered:
            position = PositionMeta.from_chunk(request.delivered[-1]).until
            await asyncio.to_thread(recording.advance, position)
        has_text = any(chunk.text for chunk in request.delivered)
        running = deque[asyncio.Task[PositionMeta]]()
        try:
            while True:
                while len(running) < WINDOWS_AT_ONCE:
                    if not len(samples := await asyncio.to_thread(recording.window)):
                        break
                    work = self._window(request, params, samples, recording.position)
                    running.append(asyncio.create_task(work))
                    recording.advance(len(samples))
                if not running:
                    return
                meta = await running[0]
                running.popleft()
                text = " ".join(segment.text for segment in meta.segments)
                yield Chunk(text=f" {text}" if has_text and text else text, meta=meta.to_dict())
                has_text = has_text or bool(text)
        finally:
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)

    async def _window(
        self, request: Request, params: TranscriptionParams, samples: Samples, position: int
    ) -> PositionMeta:
        until = position + len(samples)
        # A speech model invents words for silence and steady noise.
        if not (active := active_frames(samples, RATE)).any():
            return PositionMeta(until=until)
        fields = {"temperature": str(params.temperature), "seed": str(request.seed)}
        if params.prompt:
            fields["prompt"] = params.prompt
        if not means_detect(params.language):
            fields["language"] = language_code(params.language)
        route = "translations" if request.task == "translation" else "transcriptions"
        timed = params.timestamps and self._times_segments
        segments: list[Segment] = []
        language, start = fields.get("language"), 0
        # vLLM drops the text after the last segment that the model closed with a timestamp, as
        # Whisper expects its caller to start again from there.
        while timed:
            rest = samples[start:]
            result = await self._post(route, rest, fields | {"response_format": "verbose_json"})
            request.progress(0)
            language = language or result.get("language")
            if not (found := result.get("segments")) or found[-1]["end"] < MIN_REST_SECONDS:
                break
            segments += _segments(found, position + start, len(rest))
            start += round(found[-1]["end"] * RATE)
            unread = active[int(start / RATE / FRAME_SECONDS) :].sum() * FRAME_SECONDS
            if unread < MIN_REST_SECONDS:
                return PositionMeta(segments=segments, language=language, until=until)
        rest = samples[start:]
        result = await self._post(route, rest, fields)
        request.progress(0)
        whole = {"start": 0, "end": len(rest) / RATE, "text": result["text"]}
        segments += _segments([whole], position + start, len(rest))
        return PositionMeta(segments=segments, language=language, until=until)

    async def _post(self, route: str, samples: Samples, fields: dict[str, str]) -> Any:
        form = aiohttp.FormData({"model": BASE_MODEL} | fields)
        file = AudioFileEncoder("wav", whole=True).encode([Audio(samples, RATE)], last=True)
        form.add_field("file", file, filename="audio.wav", content_type="audio/wav")
        return await self._server.post(f"/v1/audio/{route}", form)


def _segments(found: list[dict[str, Any]], position: int, length: int) -> list[Segment]:
    """Converts vLLM's segments of `length` samples, which start at `position` in the recording."""
    offset, seconds = position / RATE, length / RATE
    return [
        Segment(
            round(offset + min(each["start"], seconds), 3),
            round(offset + min(each["end"], seconds), 3),
            text,
            tokens=each.get("tokens", []),
            avg_logprob=each.get("avg_logprob", 0.0),
        )
        for each in found
        if (text := each["text"].strip())
    ]
