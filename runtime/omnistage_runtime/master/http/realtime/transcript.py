"""The transcript of one Realtime turn, which can grow while the turn is still being spoken.

A turn is transcribed in *stretches*, with one request each. A recording is a single stretch. Live
speech starts a new one after each long pause, so that no request stays open during silence.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from omnistage_runtime.chunk import Audio, Chunk
from omnistage_runtime.master.errors import ApiError, StageError
from omnistage_runtime.master.http.realtime.state import SessionState
from omnistage_runtime.master.http.recognizer_params import RECOGNIZER_HINTS
from omnistage_runtime.master.memory import Reservation, forget_frames
from omnistage_runtime.master.scheduling.input_log import InputLog
from omnistage_runtime.media.language_codes import language_code
from omnistage_runtime.meta import DraftMeta, PauseMeta, TokenLogprob

MAX_CHARACTERS_PER_SECOND = 100
"""A longer transcript, beyond a first 2,000 characters, comes from a model that is looping."""


@dataclass(frozen=True)
class Caption:
    """Some or all of a transcript."""

    text: str = ""
    logprobs: tuple[TokenLogprob, ...] = ()
    languages: tuple[str, ...] = ()
    """Codes, in the order in which they are first spoken."""

    def __add__(self, more: "Caption") -> "Caption":
        languages = tuple(dict.fromkeys(self.languages + more.languages))
        return Caption(self.text + more.text, self.logprobs + more.logprobs, languages)


class _ReplyMeta(DraftMeta, frozen=True, kw_only=True):
    language: str | None = None
    logprobs: list[TokenLogprob] = []

    def caption(self, text: str, logprobs: list[TokenLogprob]) -> Caption:
        languages = (language_code(self.language),) if self.language and text.strip() else ()
        return Caption(text, tuple(logprobs), languages)


class Stretch:
    """Tracks what was sent to one transcription request, and the text that has come back."""

    def __init__(self) -> None:
        self.final = Caption()
        """Final text that the transcript has not taken yet."""
        self.draft: Caption | None = None
        """The rest of the text, if no more audio follows the pause that was sent last."""
        self.seconds = 0.0
        self.closed = self.done = False
        self._pauses = self._pause = self._characters = 0
        self._after_draft = Caption()

    def next_chunk(self, audio: Audio, pause: bool) -> Chunk:
        """Returns the chunk to send for more audio, which makes any draft obsolete."""
        self.final += self._after_draft
        self.draft, self._after_draft = None, Caption()
        self.seconds += audio.seconds
        self._pauses += pause
        self._pause = self._pauses if pause else 0
        return Chunk(audio=audio, meta=PauseMeta(pause=self._pause).to_dict())

    def receive(self, chunk: Chunk) -> None:
        meta = _ReplyMeta.from_valid_keys(chunk)
        caption = meta.caption(chunk.text, meta.logprobs)
        self._characters += max(len(chunk.text), len(meta.logprobs))
        if self._characters + len(meta.draft) > 2000 + MAX_CHARACTERS_PER_SECOND * self.seconds:
            raise StageError(502, "its transcript is far longer than the audio", stage=chunk.source)
        if self.draft is not None:  # an answer may rest on the draft, so the draft stands
            self._after_draft += caption
            return
        self.final += caption
        if meta.pause and meta.pause == self._pause:
            self.draft = meta.caption(meta.draft, meta.draft_logprobs)
            self._accept_draft()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._accept_draft()

    def _accept_draft(self) -> None:
        if self.closed and self.draft is not None:
            self.final, self.done = self.final + self.draft, True


def continuation(text: str, more: str, *, new_stretch: bool) -> str:
    """Returns `more` as it is appended to `text`. Chinese and Japanese take no space."""
    if not text or text[-1].isspace():
        return more.lstrip()
    if not new_stretch or not (more := more.lstrip()):
        return more
    unspaced = "\u2e80" <= text[-1] <= "\u9fff" or "\uff00" <= text[-1] <= "\uffef"
    return more if unspaced else f" {more}"


class TurnTranscript:
    """Joins the stretches' text in order. `text` only ever grows."""

    def __init__(
        self, state: SessionState, slots: asyncio.Semaphore, params: dict[str, Any]
    ) -> None:
        self._whole = Caption()
        self.error: ApiError | None = None
        self.on_change: Callable[[], None] = lambda: None
        self._state, self._slots, self._params = state, slots, params
        self._send: Callable[[Caption], None] | None = None
        self._stretches: deque[Stretch] = deque()
        self._tasks: set[asyncio.Task[None]] = set()
        self._log: InputLog | None = None
        """The input of the last stretch, while that is open."""
        self._new_stretch = False
        self._changed = asyncio.Event()

    @property
    def text(self) -> str:
        return self._whole.text

    def publish(self, send: Callable[[Caption], None]) -> None:
        """Calls `send` with the text so far, and then with each addition."""
        if self._send is None:
            self._send = send
            if self.text:
                send(self._whole)

    @property
    def open_seconds(self) -> float:
        return self._stretches[-1].seconds if self._log and self._stretches else 0

    @property
    def expected(self) -> str | None:
        """What the whole text will be if no more audio comes, or None if that is not known yet."""
        if self.error or len(self._stretches) > 1:
            return None
        draft = self._stretches[0].draft if self._stretches else Caption()
        if draft is None:
            return None
        return (self.text + self._continuation(draft).text).strip()

    def add_whole(self, audio: Audio) -> None:
        """Adds a stretch that is complete, which a recogniser of any kind can take."""
        self._start(audio, False, None)
        self._stretches[-1].close()

    def add_live(self, audio: Audio, *, pause: bool = False) -> None:
        """Adds audio to the open stretch, or opens one. `pause` asks for a draft."""
        if self.error:
            return
        try:
            if self._log is None:
                memory = self._state.ctx.reservation()
                try:
                    memory.grow(audio.samples.nbytes)
                except ApiError:
                    memory.release()
                    raise
                self._log = InputLog(memory.grow)
                self._start(audio, pause, memory)
            else:
                self._log.add(self._stretches[-1].next_chunk(audio, pause))
        except ApiError as error:
            self._fail(error)
        self._advance()

    def end_stretch(self) -> None:
        if log := self._log:
            self._log = None
            log.close()
            self._stretches[-1].close()
            self._advance()

    async def result(self) -> Caption:
        """Waits for the whole text. Call it once no more audio will be added."""
        self.end_stretch()
        while self._stretches:
            self._changed.clear()
            await self._changed.wait()
        if self.error:
            raise self.error
        return replace(self._whole, text=self.text.strip())

    def cancel(self) -> None:
        self._stretches.clear()
        self._log = None
        for task in self._tasks:
            task.cancel()

    def _fail(self, error: ApiError) -> None:
        self.error = forget_frames(error)
        self.cancel()

    def _start(self, audio: Audio, pause: bool, memory: Reservation | None) -> None:
        self._stretches.append(stretch := Stretch())
        task = self._state.spawn(self._run(stretch, stretch.next_chunk(audio, pause), self._log))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        if memory:
            task.add_done_callback(lambda _: memory.release())

    async def _run(self, stretch: Stretch, first: Chunk, log: InputLog | None) -> None:
        ctx = self._state.ctx
        try:
            request = ctx.build_request(
                "transcription",
                [first],
                {"text"},
                params=self._params,
                hints=RECOGNIZER_HINTS,
                more_input=log,
            )
            async with self._slots, ctx.dispatch(request) as stream:
                async for chunk in stream:
                    stretch.receive(chunk)
                    self._advance()
                    await self._state.outbox.drained()
        except ApiError as error:
            if not stretch.done:
                self._fail(error)
        stretch.done = True
        if log is self._log:  # the engine ended before its input did
            self._log = None
        self._advance()

    def _continuation(self, more: Caption) -> Caption:
        return replace(more, text=continuation(self.text, more.text, new_stretch=self._new_stretch))

    def _advance(self) -> None:
        while self._stretches:
            stretch = self._stretches[0]
            delta, stretch.final = self._continuation(stretch.final), Caption()
            if delta.text:
                self._whole, self._new_stretch = self._whole + delta, False
                if self._send:
                    self._send(delta)
            if not stretch.done:
                break
            self._stretches.popleft()
            self._new_stretch = True
        self._changed.set()
        self.on_change()
