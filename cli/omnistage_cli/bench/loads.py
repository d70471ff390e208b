"""One request of each load, timed as it is read."""

import asyncio
import base64
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import aiohttp
import msgspec

from omnistage_cli.bench.samples import Load, Sample, Span
from omnistage_cli.bench.server import AnswerError, Listed, Server, describe, error_message, lines

TIMELINE_HEADER = "omnistage-timeline"
_TIMELINE_COMMENT = b": timeline "
_EVENT_STREAM = "text/event-stream"
POLL_SECONDS = 0.25
"""Between looks at a video job."""


@dataclass(frozen=True)
class Workload:
    load: Load
    model: Listed
    fields: Mapping[str, Any]
    """The user's own, which replace the usual ones."""
    recording: Mapping[str, str] | None
    """An `input_audio` to send in place of each prompt."""
    sample_rate: int
    timeout: float


async def measure(server: Server, workload: Workload, prompt: str, due: float) -> Sample:
    """`due` is by `time.monotonic`."""
    request = _Request(server, workload, Sample(), due)
    try:
        async with asyncio.timeout(workload.timeout):
            await request.send(prompt)
    except (
        AnswerError,
        aiohttp.ClientError,
        msgspec.DecodeError,
        TimeoutError,
        ValueError,
    ) as error:
        request.sample.error = describe(error)
    finally:
        request.sample.latency = request.now()
        await request.tidy()
    return request.sample


class _Audio(msgspec.Struct):
    data: str | None = None
    transcript: str | None = None


class _Delta(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[msgspec.Raw] | None = None
    audio: _Audio | None = None


class _Choice(msgspec.Struct):
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Usage(msgspec.Struct):
    completion_tokens: int | None = None


class _Event(msgspec.Struct):
    """Of a chat or of speech."""

    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    modality: str | None = None
    """vLLM-Omni streams audio as `content`, and says so here."""
    type: str = ""
    audio: str | None = None
    error: Any = None


class _Images(msgspec.Struct):
    data: list[msgspec.Raw]


class _Job(msgspec.Struct):
    id: str
    status: str
    error: Any = None


@dataclass
class _Request:
    server: Server
    workload: Workload
    sample: Sample
    due: float
    job_path: str | None = None

    def now(self) -> float:
        return time.monotonic() - self.due

    async def send(self, prompt: str) -> None:
        load, sample = self.workload.load, self.sample
        routes = {Load.SPEECH: self._speak, Load.IMAGE: self._draw, Load.VIDEO: self._film}
        await routes.get(load, self._chat)(prompt)
        if load in (Load.VOICE, Load.SPEECH) and not sample.audio:
            raise AnswerError("the answer has no audio")
        if load is Load.TEXT and not sample.pieces:
            raise AnswerError("the answer has no text")

    def _body(self, **usual: Any) -> dict[str, Any]:
        body = {"model": self.workload.model.id, **usual, **self.workload.fields}
        return {name: value for name, value in body.items() if value is not None}

    async def _chat(self, prompt: str) -> None:
        recording = self.workload.recording
        content = [{"type": "input_audio", "input_audio": recording}] if recording else prompt
        aloud = self.workload.load is Load.VOICE
        body = self._body(
            messages=[{"role": "user", "content": content}],
            stream=True,
            stream_options={"include_usage": True},
            modalities=["text", "audio"] if aloud else None,
            audio={"voice": "alloy", "format": "pcm16"} if aloud else None,
        )
        async with self.server.request("POST", "chat/completions", json=body) as response:
            if response.content_type != _EVENT_STREAM:
                raise AnswerError(f"the answer is {response.content_type}, not a stream")
            async for event in self._events(response):
                if event.usage:
                    self.sample.counted_tokens = event.usage.completion_tokens or 0
                for delta in (choice.delta for choice in event.choices or () if choice.delta):
                    heard = event.modality == "audio" and not delta.audio
                    self._take(_Delta(audio=_Audio(delta.content)) if heard else delta)

    def _take(self, delta: _Delta) -> None:
        sample, audio = self.sample, delta.audio or _Audio()
        thought = delta.reasoning or delta.reasoning_content
        if delta.content or thought or delta.tool_calls or audio.transcript:
            sample.last_text = self.now()
            sample.first_text = sample.first_text or sample.last_text
            sample.pieces += 1
        self._hear(base64.b64decode(audio.data or ""))

    def _hear(self, pcm: bytes) -> None:
        if pcm.startswith(b"RIFF"):  # Its header would pass for the first audio.
            raise AnswerError("the answer is WAV, not PCM")
        if pcm:
            self.sample.audio.append((self.now(), len(pcm) / 2 / self.workload.sample_rate))

    async def _speak(self, prompt: str) -> None:
        # Every server can send plain audio, but only events have room for a timeline.
        stream_format = "sse" if self.workload.model.stages else None
        body = self._body(
            input=prompt, voice="alloy", response_format="pcm", stream_format=stream_format
        )
        async with self.server.request("POST", "audio/speech", json=body) as response:
            kind = response.content_type
            if kind == _EVENT_STREAM:
                async for event in self._events(response):
                    self._hear(base64.b64decode(event.audio or ""))
            elif any(word in kind for word in ("pcm", "l16", "raw", "wav", "octet-stream")):
                async for data in response.content.iter_any():
                    self._hear(data)
            else:
                raise AnswerError(f"the answer is {kind}, not PCM")

    async def _events(self, response: aiohttp.ClientResponse) -> AsyncIterator[_Event]:
        ended = False
        async for line in lines(response):
            if line.startswith(_TIMELINE_COMMENT):
                self._keep_timeline(line.removeprefix(_TIMELINE_COMMENT))
            elif not line.startswith(b"data:") or not (data := line[5:].strip()):
                continue
            elif data == b"[DONE]":
                ended = True
            else:
                event = msgspec.json.decode(data, type=_Event)
                if event.error:
                    raise AnswerError(error_message(event.error))
                finished = any(choice.finish_reason for choice in event.choices or ())
                ended |= finished or event.type == "speech.audio.done"
                yield event
        if not ended:
            raise AnswerError("the answer was cut off")

    def _keep_timeline(self, text: str | bytes) -> None:
        self.sample.timeline = msgspec.json.decode(text, type=list[Span])

    async def _fetch(self, method: str, path: str, **options: Any) -> bytes:
        async with self.server.request(method, path, **options) as response:
            if timeline := response.headers.get(TIMELINE_HEADER):
                self._keep_timeline(timeline)
            return await response.read()

    async def _draw(self, prompt: str) -> None:
        answer = await self._fetch("POST", "images/generations", json=self._body(prompt=prompt))
        if not msgspec.json.decode(answer, type=_Images).data:
            raise AnswerError("the answer has no image")

    async def _film(self, prompt: str) -> None:
        form = aiohttp.FormData(default_to_multipart=True)
        for name, value in self._body(prompt=prompt).items():
            text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
            form.add_field(name, text)
        job = msgspec.json.decode(await self._fetch("POST", "videos", data=form), type=_Job)
        self.job_path = f"videos/{quote(job.id, safe='')}"
        while job.status in ("queued", "in_progress"):
            await asyncio.sleep(POLL_SECONDS)
            job = msgspec.json.decode(await self._fetch("GET", self.job_path), type=_Job)
        if job.status != "completed":
            raise AnswerError(f"the job is {job.status}: {error_message(job.error)}")
        if not await self._fetch("GET", f"{self.job_path}/content"):
            raise AnswerError("the answer has no video")

    async def tidy(self) -> None:
        """A job that timed out or was interrupted would go on, and slow later requests."""
        if self.job_path:
            with suppress(AnswerError, aiohttp.ClientError, TimeoutError):
                await asyncio.wait_for(self._fetch("DELETE", self.job_path), 10)
