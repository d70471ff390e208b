"""Handles /v1/audio/transcriptions and /v1/audio/translations (speech to text)."""

from dataclasses import replace
from typing import IO, TYPE_CHECKING, Annotated, Any, Literal

from aiohttp import web
from msgspec import Meta, Struct

from omnistage_api.graph import Task
from omnistage_runtime.chunk import Audio, Chunk
from omnistage_runtime.master.errors import ApiError, ClientError
from omnistage_runtime.master.http.bodies import read_form
from omnistage_runtime.master.http.buffering import OutputMeter
from omnistage_runtime.master.http.context import (
    DONE,
    RequestContext,
    json_response,
    new_id,
    sse_event,
)
from omnistage_runtime.master.http.fields import PromptText, invalid, parse, unsupported
from omnistage_runtime.master.http.recognizer_params import (
    RECOGNIZER_HINTS,
    no_logprobs_error,
    recognizer_params,
    supports,
)
from omnistage_runtime.master.http.subtitles import srt, vtt
from omnistage_runtime.master.http.transcript_formats import (
    Transcript,
    diarized_segments,
    verbose_segments,
    verbose_words,
)
from omnistage_runtime.master.scheduling.request import InferenceRequest
from omnistage_runtime.media.language_codes import language_name, means_detect
from omnistage_runtime.meta import Segment

if TYPE_CHECKING:
    from omnistage_runtime.media.speech_track import SpeechTrack

PIECE_SECONDS = 120
"""A recording is sent as successive requests of up to this length, to bound memory."""
DECODING_BYTES = 88 * 2**20
"""What cutting a piece can take: two copies of it at 48 kHz, and the separate channels."""

_LISTS = ("include", "keywords", "known_speaker_names", "languages", "timestamp_granularities")
_Name = Annotated[str, Meta(max_length=256)]


class TranscriptionBody(Struct):
    model: str | None = None
    language: _Name = ""
    languages: list[_Name] = []
    prompt: PromptText = ""
    keywords: list[PromptText] = []
    temperature: Annotated[float, Meta(ge=0, le=2)] = 0
    response_format: Literal["json", "text", "verbose_json", "diarized_json", "srt", "vtt"] = "json"
    timestamp_granularities: list[str] = []
    include: list[str] = []
    known_speaker_names: list[_Name] = []
    stream: bool = False
    seed: int | None = None

    @property
    def wants_words(self) -> bool:
        return "word" in self.timestamp_granularities

    @property
    def wants_logprobs(self) -> bool:
        """A stream's events have a place for them even if its format is `text`."""
        formats = ("json", "text") if self.stream else ("json", "verbose_json")
        return bool(self.include) and self.response_format in formats


async def transcribe(ctx: RequestContext) -> web.StreamResponse:
    return await _run("transcription", ctx)


async def translate(ctx: RequestContext) -> web.StreamResponse:
    return await _run("translation", ctx)


async def _run(task: Task, ctx: RequestContext) -> web.StreamResponse:
    fields, uploads = await read_form(ctx, "file")
    if len(files := uploads.get("file", [])) != 1:
        raise ClientError(400, "send one recording, as the file named `file`", param="file")
    body, extras = _parse(ctx, task, fields)
    ctx.resolve_model(body.model)
    params = extras | _params(ctx, task, body)
    request = ctx.build_request(
        task, [], {"text"}, params=params, hints=RECOGNIZER_HINTS, seed=body.seed
    )

    scratch = min(DECODING_BYTES, ctx.app.memory.largest // 2)
    track = await ctx.run_bulk(lambda: _open_track(files[0], ctx.limits.max_audio_seconds), scratch)
    reply, pieces = _Reply(ctx, task, body, track), track.pieces(PIECE_SECONDS)
    meter, piece_memory = OutputMeter(ctx), ctx.reservation()
    while audio := await ctx.run_bulk(lambda: next(pieces, None), scratch):
        piece_memory.resize(2 * audio.samples.nbytes)  # the decoder has read ahead
        async with ctx.dispatch(_next_request(ctx, request, audio)) as stream:
            if body.stream:
                async for chunk in stream:
                    meter.add_chunks([chunk])
                    await reply.add(chunk)
            else:
                for chunk in await stream.collect(meter.add_chunks):
                    await reply.add(chunk)
        await reply.end_piece(audio.seconds)
    if body.stream:
        return await ctx.end(sse_event({"type": "transcript.text.done"} | reply.summary()) + DONE)
    # Laying out hours of words would hold up the event loop.
    long = track.seconds > PIECE_SECONDS
    return await ctx.run_bulk(reply.response) if long else reply.response()


def _parse(
    ctx: RequestContext, task: Task, fields: dict[str, Any]
) -> tuple[TranscriptionBody, dict[str, Any]]:
    # A form spells an object as `chunking_strategy[type]`. Audio is always cut at its pauses.
    for name in [name for name in fields if name.partition("[")[0] == "chunking_strategy"]:
        if fields.pop(name) != "auto":
            ctx.ignore("chunking_strategy")
    if "known_speaker_references" in fields:
        what = "recognizing a speaker by voice (each channel is a speaker)"
        raise unsupported("known_speaker_references", what)
    fields |= {name: [fields[name]] for name in _LISTS if isinstance(fields.get(name), str)}
    body, extras = parse(fields, TranscriptionBody, strict=False)
    form = body.response_format
    if set(body.include) - {"logprobs"}:
        raise invalid("include", "include takes only logprobs")
    if set(body.timestamp_granularities) - {"segment", "word"}:
        raise invalid("timestamp_granularities", "timestamp_granularities takes segment and word")
    if body.wants_words and form not in ("verbose_json", "srt", "vtt"):
        raise invalid("timestamp_granularities", "word times need response_format verbose_json")
    if body.stream and form not in ("json", "text", "diarized_json"):
        raise unsupported("stream", f"streaming {form}")
    if task == "translation" and form == "diarized_json":
        raise unsupported("response_format", "diarized_json for a translation")
    unused = {
        "include": not body.wants_logprobs,
        "known_speaker_names": form != "diarized_json",
        "timestamp_granularities": form in ("json", "text"),
    }
    for name in unused:
        if unused[name] and getattr(body, name):
            ctx.ignore(name)
    return body, extras


def _params(ctx: RequestContext, task: Task, body: TranscriptionBody) -> dict[str, Any]:
    route = ctx.find_route(task, {"audio"}, {"text"})
    params = recognizer_params(route, body, logprobs=body.wants_logprobs)
    if body.response_format not in ("json", "text"):
        params["timestamps"] = True
    needs_words = body.wants_words and body.response_format == "verbose_json"
    if needs_words or body.response_format in ("diarized_json", "srt", "vtt"):
        if supports(route, "word_timestamps"):
            params["word_timestamps"] = True
        elif needs_words:
            raise _no_word_times()
    if body.wants_logprobs and not supports(route, "token_logprobs"):
        raise no_logprobs_error()
    return params


def _no_word_times() -> ApiError:
    return unsupported("timestamp_granularities", "timing words with this model")


def _open_track(file: IO[bytes], max_seconds: float) -> "SpeechTrack":
    from omnistage_runtime.media.speech_track import SpeechTrack

    return SpeechTrack(file, max_seconds, "file")


def _next_request(ctx: RequestContext, request: InferenceRequest, audio: Audio) -> InferenceRequest:
    """Pins each piece to the revision that served the previous one, while that revision exists."""
    revision = ctx.stream.revision if ctx.stream else None
    if all(served.name != revision for served in ctx.master.dispatcher.table.revisions):
        revision = ctx.pinned_revision
    return replace(request, id=new_id(), inputs=[Chunk(audio=audio)], revision=revision)


class _Reply:
    """Collects the transcript, streams it if the client asked, and builds the response."""

    def __init__(
        self, ctx: RequestContext, task: Task, body: TranscriptionBody, track: "SpeechTrack"
    ) -> None:
        self._ctx, self._task, self._body, self._track = ctx, task, body, track
        self._transcript = Transcript()
        self._diarizes = body.response_format == "diarized_json"
        self._streamed_turns: list[str] = []

    async def add(self, chunk: Chunk) -> None:
        self._ctx.ignore_reported([chunk])
        delta, logprobs = self._transcript.add(chunk)
        if delta and self._body.stream and not self._diarizes:
            event = {"type": "transcript.text.delta", "delta": delta}
            tokens = {"logprobs": logprobs} if self._body.wants_logprobs else {}
            await self._ctx.write(sse_event(event | tokens))

    async def end_piece(self, seconds: float) -> None:
        """Fails if the engine takes a field, but its checkpoint cannot give what was asked for."""
        body, segments = self._body, self._transcript.end_piece(seconds)
        if segments and body.wants_logprobs and not self._transcript.logprobs:
            raise no_logprobs_error()
        needs_words = body.wants_words and body.response_format == "verbose_json"
        if needs_words and segments and not any(segment.words for segment in segments):
            raise _no_word_times()
        if body.stream and self._diarizes:
            texts = self._streamed_turns
            for turn in self._turns(segments, first_id=len(texts)):
                texts.append(f" {turn['text']}" if texts else turn["text"])
                delta = {"type": "transcript.text.delta", "delta": texts[-1]}
                await self._ctx.write(sse_event(delta | {"segment_id": turn["id"]}))
                await self._ctx.write(sse_event(turn))

    def summary(self) -> dict[str, Any]:
        """Returns the fields that a `json` response and a stream's last event share."""
        body, transcript = self._body, self._transcript
        fields: dict[str, Any] = {"text": "".join(self._streamed_turns) or transcript.text}
        if transcript.languages and self._task == "transcription" and means_detect(body.language):
            fields["languages"] = [{"code": code} for code in transcript.languages]
        return fields | {"logprobs": transcript.logprobs} if body.wants_logprobs else fields

    def response(self) -> web.Response:
        track, transcript = self._track, self._transcript
        usage = {"type": "duration", "seconds": round(track.seconds, 3)}
        common = {"duration": usage["seconds"], "text": transcript.text, "usage": usage}
        match self._body.response_format:
            case "json":
                return json_response(self.summary() | {"usage": usage})
            case "text":
                return web.Response(text=f"{transcript.text}\n")
            case "verbose_json":
                return json_response(common | self._verbose())
            case "diarized_json":
                turns = self._turns(transcript.segments)
                return json_response(common | {"task": "transcribe", "segments": turns})
            case "srt":
                return web.Response(text=srt(self._subtitled(), track.seconds))
        return web.Response(text=vtt(self._subtitled(), track.seconds), content_type="text/vtt")

    def _turns(self, segments: list[Segment], first_id: int = 0) -> list[dict[str, Any]]:
        turns = self._track.by_channel(segments)
        return diarized_segments(turns, self._body.known_speaker_names, first_id)

    def _subtitled(self) -> list[Segment]:
        """In a recorded call, a cue holds the words of only one speaker."""
        track, segments = self._track, self._transcript.segments
        if track.has_turns:
            return [segment for _, segment in track.by_channel(segments)]
        return track.on_file_clock(segments)

    def _verbose(self) -> dict[str, Any]:
        body, transcript = self._body, self._transcript
        translated = self._task == "translation"
        given = "" if means_detect(body.language) else body.language
        language = "en" if translated else next(iter(transcript.languages), given)
        segments = self._track.on_file_clock(transcript.segments)
        fields: dict[str, Any] = {
            "task": "translate" if translated else "transcribe",
            "language": language_name(language),
            "segments": verbose_segments(segments, body.temperature),
        }
        if body.wants_words:
            fields["words"] = verbose_words(segments)
        return fields | {"logprobs": transcript.logprobs} if body.wants_logprobs else fields
