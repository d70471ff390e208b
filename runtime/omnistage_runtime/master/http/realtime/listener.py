"""Handles a Realtime client's audio: buffers it, ends turns, and notices when the user is idle."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import TypeVar

from omnistage_runtime.master.errors import ApiError
from omnistage_runtime.master.http.realtime.conversation import (
    ConversationItem,
    audio_part,
    silence_part,
)
from omnistage_runtime.master.http.realtime.history import History
from omnistage_runtime.master.http.realtime.input_audio import (
    InputAudioBuffer,
    SpeechStarted,
    SpeechStopped,
    seconds_in,
)
from omnistage_runtime.master.http.realtime.open_turn import OpenTurn, has_live_recogniser
from omnistage_runtime.master.http.realtime.responder import Responder
from omnistage_runtime.master.http.realtime.state import SessionState
from omnistage_runtime.master.http.realtime.transcriber import TranscriptEvents
from omnistage_runtime.master.http.realtime.transcript import Caption, TurnTranscript

LIVE_AUDIO_SECONDS = 2
"""Audio that comes this much faster than it plays is an upload, and is handled as bulk work."""
PACE_TOLERANCE = 1.25
"""A client up to this much faster than real time counts as live again soon after a burst."""
SLICE_BYTES = 120_000
"""The most audio that is analysed in one turn on a thread: 2.5 s of PCM, or 15 s of G.711."""
BURST_SECONDS = 0.02
"""Appends that come in a burst are passed on together, this long after the last of them. A turn
that is uploaded at once is therefore transcribed as one recording."""
STALLED_SECONDS = 5
"""If no audio comes for this long in the middle of a turn, the turn's open requests are ended."""

HAS_VAD = find_spec("onnxruntime") is not None
T = TypeVar("T")


class Listener:
    def __init__(self, state: SessionState, history: History, responder: Responder) -> None:
        self._state, self._history, self._responder = state, history, responder
        self._buffer = InputAudioBuffer(state.ctx.limits.max_audio_seconds)
        self._turn = self._new_turn()
        self._timer: asyncio.TimerHandle | None = None
        self._appended_at = 0.0
        self._heard_until = 0.0
        """When the client's recent audio would end, had it come at the pace that it plays."""
        self._idle_from_ms = 0
        responder.on_answered = self.restart_idle_timeout

    def close(self) -> None:
        self._set_timer()
        self._buffer, self._turn = InputAudioBuffer(0), self._new_turn()

    def _new_turn(self) -> OpenTurn:
        return OpenTurn(self._state, self._history.transcriber, self._responder)

    async def append(self, data: bytes) -> None:
        settings, memory = self._state.settings.audio.input, self._state.memory
        buffer = self._buffer
        seconds, now = seconds_in(len(data), settings.format.codec), time.monotonic()
        buffer.check_room(seconds, settings)
        memory.reserve(audio=buffer.size(seconds))
        ahead = max(0, self._heard_until - now) + seconds / PACE_TOLERANCE
        self._heard_until = now + min(ahead, 2 * LIVE_AUDIO_SECONDS)
        live, in_burst = ahead <= LIVE_AUDIO_SECONDS, now - self._appended_at < seconds / 4
        find_speech = self._turn.live or (live and self._needs_own_vad)
        self._set_timer()
        try:
            for at in range(0, len(data), SLICE_BYTES):
                append = partial(buffer.append, data[at : at + SLICE_BYTES], settings, find_speech)
                self._on_speech_changes(await self._run(append, live))
                self._check_idle()
        finally:
            memory.record(audio=buffer.size())
            self._appended_at = time.monotonic()
        if in_burst:
            self._set_timer(BURST_SECONDS, self._follow)
        else:
            self._follow()

    @property
    def _needs_own_vad(self) -> bool:
        """A client that commits its own turns gets captions too, which needs to know of pauses."""
        settings = self._state.settings.audio.input
        if settings.turn_detection or not (settings.transcription and HAS_VAD):
            return False
        return has_live_recogniser(self._state)

    def _follow(self) -> None:
        if self._buffer.voiced_ms is not None:
            self._set_timer(STALLED_SECONDS, self._turn.suspend)
            self._turn.follow(self._buffer)

    def _set_timer(self, seconds: float = 0, action: Callable[[], None] | None = None) -> None:
        """Replaces or clears the timer. It must be clear while a thread changes the buffer."""
        if self._timer:
            self._timer.cancel()
        self._timer = action and asyncio.get_running_loop().call_later(seconds, self._fire, action)

    def _fire(self, action: Callable[[], None]) -> None:
        try:
            action()
        except ApiError as error:
            self._state.outbox.send_error(error)

    async def _run(self, work: Callable[[], T], live: bool) -> T:
        ctx = self._state.ctx
        return await (ctx.run_live(work) if live else ctx.run_bulk(work))

    def _on_speech_changes(self, changes: list[SpeechStarted | SpeechStopped]) -> None:
        if (detection := self._state.settings.audio.input.turn_detection) is None:
            return
        send, responder = self._state.outbox.send, self._responder
        for change in changes:
            prefix, item_id = "input_audio_buffer.speech", self._turn.item_id
            self._idle_from_ms = change.at_ms
            if isinstance(change, SpeechStarted):
                send(f"{prefix}_started", audio_start_ms=change.at_ms, item_id=item_id)
                responder.pending = False  # the end of this turn will request one
                if detection.interrupt_response and (response := responder.current):
                    response.finish("cancelled", reason="turn_detected")
            else:
                send(f"{prefix}_stopped", audio_end_ms=change.at_ms, item_id=item_id)
                self._end_turn(change)
                if self._state.settings.answers_turns:
                    responder.answer_turn()

    def clear(self) -> None:
        self._set_timer()
        self._buffer.clear()
        self._turn.cancel()
        self._turn = self._new_turn()  # any captions belong to an item that is never committed
        self._state.memory.record(audio=self._buffer.size())
        self._state.outbox.send("input_audio_buffer.cleared")

    async def commit(self) -> None:
        self._history.transcriber.check_room()
        self._buffer.check_length()
        self._set_timer()
        self._end_turn(await self._run(self._buffer.commit, live=self._buffer.seconds <= 60))

    def _end_turn(self, stop: SpeechStopped) -> None:
        turn, self._turn = self._turn, self._new_turn()
        try:
            self._history.transcriber.check_room()
        except ApiError:
            turn.cancel()
            raise
        self._state.memory.record(audio=self._buffer.size())
        self._add(ConversationItem("user", [audio_part(stop.audio)], turn.item_id), turn.end(stop))

    def _add(self, item: ConversationItem, begun: TurnTranscript | None = None) -> None:
        history, outbox = self._history, self._state.outbox
        previous = history.conversation.insert(item)
        outbox.send("input_audio_buffer.committed", item_id=item.id, previous_item_id=previous)
        history.on_added(item, previous, begun)
        history.trim(history.size())

    def restart_idle_timeout(self, after_seconds: float = 0) -> None:
        self._idle_from_ms = self._buffer.end_ms + round(after_seconds * 1000)

    def _check_idle(self) -> None:
        """Commits a silent turn once `idle_timeout_ms` of audio has passed with nobody speaking."""
        settings, start_ms, end_ms = self._state.settings, self._idle_from_ms, self._buffer.end_ms
        detection = settings.audio.input.turn_detection
        timeout_ms = detection.idle_timeout_ms if detection else None
        if timeout_ms is None or self._buffer.speaking or self._responder.current:
            self._idle_from_ms = max(start_ms, end_ms)
        elif end_ms - start_ms >= timeout_ms:
            item, self._idle_from_ms = ConversationItem("user", [silence_part()]), end_ms
            span = {"audio_start_ms": start_ms, "audio_end_ms": end_ms}
            self._state.outbox.send("input_audio_buffer.timeout_triggered", item_id=item.id, **span)
            self._add(item)
            events = TranscriptEvents(self._state.outbox, settings, item.id)
            events.completed(Caption(), (end_ms - start_ms) / 1000)
            if settings.answers_turns:
                self._responder.answer_turn()
