"""Transcribes a Realtime session's spoken items in the background, and sends their events."""

import asyncio
from dataclasses import dataclass

from omnistage_runtime.chunk import Audio
from omnistage_runtime.master.errors import ApiError, OverloadedError
from omnistage_runtime.master.http.realtime.conversation import ConversationItem
from omnistage_runtime.master.http.realtime.outbox import Outbox
from omnistage_runtime.master.http.realtime.settings import SessionSettings
from omnistage_runtime.master.http.realtime.state import SessionState
from omnistage_runtime.master.http.realtime.transcript import Caption, TurnTranscript
from omnistage_runtime.master.http.recognizer_params import recognizer_params
from omnistage_runtime.master.memory import forget_frames
from omnistage_runtime.media.language_codes import means_detect

MAX_RUNNING = 4
MAX_WAITING = 1024
_EVENT = "conversation.item.input_audio_transcription"


@dataclass(frozen=True)
class TranscriptEvents:
    """Sends the transcription events of one part of an item, if the client wants transcripts."""

    outbox: Outbox
    settings: SessionSettings
    item_id: str
    index: int = 0

    def delta(self, caption: Caption) -> None:
        self._send("delta", delta=caption.text, **self._logprobs(caption))

    def completed(self, transcript: Caption, seconds: float) -> None:
        fields, wanted = self._logprobs(transcript), self.settings.audio.input.transcription
        if transcript.languages and wanted and means_detect(wanted.language):
            fields["languages"] = [{"code": code} for code in transcript.languages]
        usage = {"type": "duration", "seconds": round(seconds, 3)}
        self._send("completed", transcript=transcript.text, usage=usage, **fields)

    def failed(self, error: ApiError) -> None:
        self._send("failed", error=error.body()["error"])

    def _logprobs(self, caption: Caption) -> dict[str, object]:
        return {"logprobs": caption.logprobs} if self.settings.include else {}

    def _send(self, step: str, **fields: object) -> None:
        if self.settings.audio.input.transcription:
            location = {"item_id": self.item_id, "content_index": self.index}
            self.outbox.send(f"{_EVENT}.{step}", **location, **fields)


class Transcriber:
    """Items queue here, so that the session goes on reading its socket while a stage is slow."""

    def __init__(self, state: SessionState) -> None:
        self._state = state
        self._slots = asyncio.Semaphore(MAX_RUNNING)
        self.items: set[ConversationItem] = set()
        """Those that are waiting or running. They may have left the conversation."""

    def check_room(self) -> None:
        if len(self.items) >= MAX_WAITING:
            message = f"{MAX_WAITING} turns are waiting to be transcribed: send audio more slowly"
            raise OverloadedError(429, message, code="overloaded")

    def new_transcript(self, settings: SessionSettings) -> TurnTranscript:
        params = {}
        if wanted := settings.audio.input.transcription:
            route = self._state.ctx.find_route("transcription", {"audio"}, {"text"})
            params = recognizer_params(route, wanted, logprobs=bool(settings.include))
        return TurnTranscript(self._state, self._slots, params)

    async def transcribe(
        self, item: ConversationItem, settings: SessionSettings, begun: TurnTranscript | None
    ) -> None:
        """Runs even if the client wants no transcript, because later turns use it as history.

        `begun` is the transcript of the item's only part, if it was started during the speech.
        """
        for index, part in enumerate(item.parts):
            if part.text is not None or not part.media or "audio" not in part.media:
                continue
            audio = part.media["audio"]
            events = TranscriptEvents(self._state.outbox, settings, item.id, index)
            try:
                transcript = await self._transcribe_audio(audio, settings, begun, events)
            except ApiError as error:
                events.failed(forget_frames(error))
                if error.final:
                    part.drop_audio()
            else:
                part.text = transcript.text
                events.completed(transcript, audio.seconds)

    async def _transcribe_audio(
        self,
        audio: Audio,
        settings: SessionSettings,
        begun: TurnTranscript | None,
        events: TranscriptEvents,
    ) -> Caption:
        if begun:
            begun.publish(events.delta)
            try:
                return await begun.result()
            except ApiError as error:
                if begun.text or error.final:  # a second try could contradict the captions
                    raise
                forget_frames(error)
        whole = self.new_transcript(settings)
        whole.publish(events.delta)
        whole.add_whole(audio)
        return await whole.result()
