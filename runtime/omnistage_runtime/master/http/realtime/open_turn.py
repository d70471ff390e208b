"""Works on a Realtime turn while it is being spoken: live captions, and an early answer.

Audio streams to a recogniser that takes it. When the speaker pauses, the rest of the pause is held
back, the recogniser gives a draft of the whole turn, and the answer starts from that draft. If the
pause ends the turn, the draft is final and the answer is sent. If speech resumes, both are dropped.
"""

import numpy as np

from omnistage_runtime.chunk import Audio
from omnistage_runtime.master.errors import ApiError
from omnistage_runtime.master.http.context import new_id
from omnistage_runtime.master.http.messages import answerer_takes_audio
from omnistage_runtime.master.http.realtime.conversation import (
    ConversationItem,
    ItemPart,
    audio_part,
)
from omnistage_runtime.master.http.realtime.input_audio import InputAudioBuffer, SpeechStopped
from omnistage_runtime.master.http.realtime.responder import Responder
from omnistage_runtime.master.http.realtime.state import SessionState
from omnistage_runtime.master.http.realtime.transcriber import Transcriber, TranscriptEvents
from omnistage_runtime.master.http.realtime.transcript import TurnTranscript
from omnistage_runtime.media.voice_activity import FRAME_MS

PIECE_MS = 100
"""Shorter appends are joined, so that a stage gets about ten chunks a second."""
PAUSE_MS = 2 * FRAME_MS
"""A silence this long starts the early answer. Single quiet frames are common inside words, and
each false start costs the recogniser a pass."""
STRETCH_PAUSE_MS = 640
"""A pause this long ends a stretch, which makes its last words final."""
LONG_STRETCH_SECONDS, LONG_STRETCH_PAUSE_MS = 30, 192
"""A long stretch ends at a shorter pause, since all its audio is kept for a replay."""
MAX_WHOLE_SECONDS, MAX_WHOLE_TRIES = 30, 8
"""A stage that does not stream is sent the whole turn again at each pause. These bound the cost."""


def has_live_recogniser(state: SessionState) -> bool:
    dispatcher = state.ctx.master.dispatcher
    try:
        return dispatcher.streams_input("transcription", "audio", "text", state.ctx.pinned_revision)
    except ApiError:  # the pinned revision is gone, which the turn's transcription will report
        return False


class OpenTurn:
    def __init__(self, state: SessionState, transcriber: Transcriber, responder: Responder) -> None:
        self.item_id = f"item_{new_id()}"
        self.live = False
        """Whether its audio is being streamed to the recogniser."""
        self._state, self._transcriber, self._responder = state, transcriber, responder
        self._transcript: TurnTranscript | None = None
        self._sent_ms = 0
        self._paused_after: int | None = None
        """While the speaker pauses, the time at which the speech ended."""
        self._whole_tries = 0

    def follow(self, buffer: InputAudioBuffer) -> None:
        """Catches up with the buffer. No thread may be changing the buffer meanwhile."""
        if buffer.voiced_ms is None:
            return
        if not (self.live or self._transcript) and has_live_recogniser(self._state):
            self._go_live()
        if buffer.voiced_ms != self._paused_after:
            self._forget_pause()
            pause = buffer.quiet_ms >= PAUSE_MS
            self._stream(buffer, pause)
            self._paused_after = buffer.voiced_ms if pause else None
        if self._paused_after is None:
            return
        if self._transcript:
            long = self._transcript.open_seconds > LONG_STRETCH_SECONDS
            if buffer.quiet_ms >= (LONG_STRETCH_PAUSE_MS if long else STRETCH_PAUSE_MS):
                self._transcript.end_stretch()
        if self._wants_early_answer:
            self._answer_early(buffer)

    def suspend(self) -> None:
        """Ends the open stretch, because the client has stopped sending audio."""
        self._responder.drop_early()
        if self._transcript:
            self._transcript.on_change = lambda: None
            self._transcript.end_stretch()

    def end(self, stop: SpeechStopped) -> TurnTranscript | None:
        """Returns the turn's transcript, if one has been started that covers all its speech."""
        if self._paused_after is None or stop.voiced_ms != self._paused_after:
            self._forget_pause()
            rest = stop.audio_from(self._sent_ms)
            if self._transcript and len(rest.samples):
                self._transcript.add_live(rest)
        if transcript := self._transcript:
            transcript.on_change = lambda: None
            transcript.end_stretch()
        return transcript

    def cancel(self) -> None:
        self._forget_pause()
        if self._transcript:
            self._transcript.cancel()

    def _go_live(self) -> None:
        state = self._state
        self.live, self._transcript = True, self._transcriber.new_transcript(state.settings)
        self._transcript.publish(TranscriptEvents(state.outbox, state.settings, self.item_id).delta)

    def _stream(self, buffer: InputAudioBuffer, pause: bool) -> None:
        if self._transcript and (pause or buffer.end_ms - self._sent_ms >= PIECE_MS):
            self._transcript.add_live(buffer.audio_from(self._sent_ms), pause=pause)
            self._sent_ms = buffer.end_ms

    def _forget_pause(self) -> None:
        self._paused_after = None
        self._responder.drop_early()
        if self._transcript and not self.live:
            self._transcript.cancel()
            self._transcript = None

    @property
    def _wants_early_answer(self) -> bool:
        return self._state.settings.answers_turns and self._responder.may_start_early

    def _answer_early(self, buffer: InputAudioBuffer) -> None:
        if answerer_takes_audio(self._state.ctx):
            if audio := self._whole_turn(buffer):
                self._responder.start_early(ConversationItem("user", [audio_part(audio)]))
            return
        if self._transcript is None and (audio := self._whole_turn(buffer)):
            self._transcript = self._transcriber.new_transcript(self._state.settings)
            self._transcript.add_whole(audio)
        if self._transcript:
            self._transcript.on_change = self._answer_from_text
            self._answer_from_text()

    def _answer_from_text(self) -> None:
        if self._paused_after is None or not (self._transcript and self._wants_early_answer):
            return
        if text := self._transcript.expected:
            self._responder.start_early(ConversationItem("user", [ItemPart("input_audio", text)]))

    def _whole_turn(self, buffer: InputAudioBuffer) -> Audio | None:
        """Returns the turn as it will be if the pause ends it, with zeros for the rest of that."""
        detection = self._state.settings.audio.input.turn_detection
        too_costly = buffer.seconds > MAX_WHOLE_SECONDS or self._whole_tries >= MAX_WHOLE_TRIES
        if detection is None or self._paused_after is None or too_costly:
            return None
        self._whole_tries += 1
        audio = buffer.audio_from(0)
        pause_ms = -(-detection.silence_duration_ms // FRAME_MS) * FRAME_MS
        missing_ms = max(0, self._paused_after + pause_ms - buffer.end_ms)
        return Audio(np.pad(audio.samples, (0, missing_ms * audio.rate // 1000)), audio.rate)
