"""Changes a Realtime session's conversation: sends each change's events, and counts its memory."""

from collections.abc import Iterable

from omnistage_runtime.master.http.messages import answerer_takes_audio
from omnistage_runtime.master.http.realtime.conversation import (
    Conversation,
    ConversationItem,
    drop_audio,
)
from omnistage_runtime.master.http.realtime.response import RealtimeResponse
from omnistage_runtime.master.http.realtime.settings import SessionSettings
from omnistage_runtime.master.http.realtime.state import SessionState
from omnistage_runtime.master.http.realtime.transcriber import Transcriber
from omnistage_runtime.master.http.realtime.transcript import TurnTranscript
from omnistage_runtime.master.http.realtime.trimming import is_far_from_limits, over_limits


class History:
    def __init__(self, state: SessionState) -> None:
        self.conversation = Conversation()
        self.transcriber = Transcriber(state)
        self.responses: list[RealtimeResponse] = []
        """The responses whose tasks are running. Each holds the items that it answers."""
        self._state = state

    def close(self) -> None:
        self.conversation.items.clear()
        self.transcriber.items.clear()

    def size(self, *more: ConversationItem) -> int:
        """Counts an item for as long as a response or a transcription still holds it."""
        items = {*self.conversation.items, *self.transcriber.items, *more}
        size = sum(item.size for item in items.union(*(r.items for r in self.responses)))
        return size + sum(response.settings_bytes for response in self.responses)

    def record_memory(self) -> None:
        self._state.memory.record(history=self.size())

    def trim(self, size: int) -> None:
        """Keeps the history within its bounds on memory. `size` is what `size()` returns."""
        if is_far_from_limits(len(self.conversation.items), size):
            self._state.memory.record(history=size)
        else:
            self.remove(over_limits(self.conversation.items))

    def remove(self, items: Iterable[ConversationItem]) -> None:
        for item in self.conversation.remove(items):
            self._state.outbox.send("conversation.item.deleted", item_id=item.id)
        self.record_memory()

    def on_added(
        self, item: ConversationItem, previous: str | None, begun: TurnTranscript | None = None
    ) -> None:
        """Announces an item that was inserted, and starts or completes its transcription."""
        for step in ("added", "done"):
            fields = {"previous_item_id": previous, "item": item.describe()}
            self._state.outbox.send(f"conversation.item.{step}", **fields)
        if item.has_audio:
            self.transcriber.items.add(item)
            work = self._transcribe(item, self._state.settings, begun)
            item.transcribing = self._state.spawn(work)

    async def _transcribe(
        self, item: ConversationItem, settings: SessionSettings, begun: TurnTranscript | None
    ) -> None:
        await self.transcriber.transcribe(item, settings, begun)
        state = self._state
        if state.settings.type == "transcription" or not answerer_takes_audio(state.ctx):
            drop_audio([item])
        item.transcribing = None
        self.transcriber.items.discard(item)
        self.record_memory()
