"""A Realtime session: its settings, and the handler for each of the client's events."""

from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from omnistage_runtime.master.errors import ApiError, ClientError
from omnistage_runtime.master.http.context import RequestContext, new_id
from omnistage_runtime.master.http.fields import convert, invalid, unsupported
from omnistage_runtime.master.http.realtime import events
from omnistage_runtime.master.http.realtime.history import History
from omnistage_runtime.master.http.realtime.item_reader import ItemReader
from omnistage_runtime.master.http.realtime.listener import HAS_VAD, Listener
from omnistage_runtime.master.http.realtime.prompt import Prompt
from omnistage_runtime.master.http.realtime.recital import Recital, find_recital
from omnistage_runtime.master.http.realtime.responder import Responder
from omnistage_runtime.master.http.realtime.response import MAX_ANSWER_CHARACTERS
from omnistage_runtime.master.http.realtime.settings import (
    SessionSettings,
    TranscriptionSettings,
    TurnDetection,
    apply_update,
    settings_size,
)
from omnistage_runtime.master.http.realtime.state import SessionState
from omnistage_runtime.master.http.realtime.trimming import MAX_CHARACTERS
from omnistage_runtime.master.http.recognizer_params import no_logprobs_error, supports
from omnistage_runtime.master.http.voice_cloning import check_stored_voice
from omnistage_runtime.master.memory import Reservation

Fields = dict[str, Any]


def preset_settings(
    ctx: RequestContext, model: str, transcription: bool, preset: Fields
) -> SessionSettings:
    """Returns a new session's settings. `preset` is applied and checked as `session.update` is.

    They start with whichever of speech output, transcription and VAD the model supports.
    """
    chats = ctx.find_route("chat", {"text"}, {"text"}) or ctx.find_route(
        "chat", {"audio"}, {"text"}
    )
    speaks = (
        ctx.find_route("chat", {"text"}, {"audio"})
        or ctx.find_route("chat", {"audio"}, {"audio"})
        or ctx.find_route("speech", {"text"}, {"audio"})
    )
    transcribes = ctx.find_route("transcription", {"audio"}, {"text"})
    if not (chats or speaks or transcribes):
        raise ClientError(400, "this model neither chats nor transcribes")
    settings = SessionSettings(model=model, output_modalities=["audio" if speaks else "text"])
    if transcription or not (chats or speaks):
        settings.type = "transcription"
    if transcribes:
        settings.audio.input.transcription = TranscriptionSettings(model)
    if HAS_VAD and any("audio" in stage.takes for stage in ctx.graph):
        settings.audio.input.turn_detection = TurnDetection()
    return _changed_settings(ctx, settings, preset)


def _changed_settings(
    ctx: RequestContext, old: SessionSettings, changes: Fields
) -> SessionSettings:
    settings = apply_update(old, changes)
    ctx.resolve_model(settings.model)
    ctx.voice_param(settings.audio.output.voice)
    if settings.audio.input.turn_detection and not HAS_VAD:
        message = "turn detection needs omnistage[speech] in the master's image"
        raise ClientError(400, message, param="audio.input.turn_detection")
    recognizer = ctx.find_route("transcription", {"audio"}, {"text"}) if settings.include else None
    if not supports(recognizer, "token_logprobs"):
        raise no_logprobs_error()
    calls_tools = settings.tools and settings.tool_choice != "none"
    route = ctx.find_route("chat", {"text"}, {"text"}) if calls_tools else None
    if route and (stage := route.sampling_stage).params is not None and "tools" not in stage.params:
        raise unsupported("tools", f"calling tools with the stage {stage.name}")
    return settings


class RealtimeSession:
    def __init__(self, state: SessionState) -> None:
        self._state, self._ctx, self._outbox = state, state.ctx, state.outbox
        self._id = f"sess_{new_id()}"
        self._history = History(state)
        self._conversation = self._history.conversation
        self._responder = Responder(state, self._history, self._id)
        self._listener = Listener(state, self._history, self._responder)
        self._handlers: dict[str, Callable[[Fields], Awaitable[None] | None]] = {
            "session.update": self._update,
            "input_audio_buffer.append": self._append,
            "input_audio_buffer.commit": lambda _: self._listener.commit(),
            "input_audio_buffer.clear": lambda _: self._listener.clear(),
            "conversation.item.create": self._create_item,
            "conversation.item.retrieve": self._retrieve_item,
            "conversation.item.truncate": self._truncate_item,
            "conversation.item.delete": self._delete_item,
            "response.create": self._create_response,
            "response.cancel": self._cancel_response,
        }
        state.memory.record(settings=settings_size(state.settings))
        self._send_settings("session.created")

    def close(self) -> None:
        """Frees the audio and the history now. The session itself is in reference cycles."""
        self._history.close()
        self._listener.close()

    async def handle(self, event: Fields) -> None:
        kind = event.get("type")
        if not isinstance(kind, str) or kind not in self._handlers:
            message = f"an event's type must be one of {', '.join(self._handlers)}"
            raise invalid("type", message)
        if (handling := self._handlers[kind](event)) is not None:
            await handling
        if not kind.endswith((".append", ".retrieve")):
            self._responder.drop_early()  # its prompt may be out of date

    # Settings and audio

    async def _update(self, event: Fields) -> None:
        state, changes = self._state, convert(event, events.UpdateSession).session
        settings = _changed_settings(self._ctx, state.settings, changes)
        if (voice := settings.audio.output.voice) != state.settings.audio.output.voice:
            await check_stored_voice(self._ctx, self._ctx.voice_param(voice))
        state.memory.reserve(settings=settings_size(settings))
        state.settings = settings
        self._send_settings("session.updated")

    def _send_settings(self, type: str) -> None:
        session = {"id": self._id, "object": "realtime.session"}
        self._outbox.send(type, session=session | msgspec.to_builtins(self._state.settings))

    async def _append(self, event: Fields) -> None:
        await self._listener.append(convert(event, events.AppendAudio).audio)

    # Items

    async def _create_item(self, event: Fields) -> None:
        parsed, history = convert(event, events.CreateItem), self._history
        with self._ctx.reservation() as decoded:
            item = await self._reader(decoded).read(parsed.item)
        if item.has_audio:
            history.transcriber.check_room()
        self._state.memory.reserve(history=(size := history.size(item)))
        try:
            previous = self._conversation.insert(item, parsed.previous_item_id)
        except ApiError:
            history.record_memory()
            raise
        history.on_added(item, previous)
        history.trim(size)

    def _reader(self, memory: Reservation) -> ItemReader:
        codec = self._state.settings.audio.input.format.codec
        return ItemReader(self._ctx, self._conversation, codec, memory)

    def _retrieve_item(self, event: Fields) -> None:
        item = self._conversation.find(convert(event, events.ItemEvent).item_id)
        self._outbox.send("conversation.item.retrieved", item=item.describe())

    def _truncate_item(self, event: Fields) -> None:
        parsed = convert(event, events.TruncateItem)
        item = self._conversation.find(parsed.item_id)
        if item.speech is None:
            raise ClientError(400, "only a spoken answer can be truncated", param="item_id")
        self._responder.cancel_writer_of(item)
        self._listener.restart_idle_timeout()  # the client has stopped playing
        # A client's clock may run a little past the audio that it was sent.
        end_ms = min(parsed.audio_end_ms, round(item.speech.seconds * 1000))
        item.parts[0].text = item.speech.heard(parsed.audio_end_ms / 1000)
        fields = {"item_id": item.id, "content_index": 0, "audio_end_ms": end_ms}
        self._outbox.send("conversation.item.truncated", **fields)

    def _delete_item(self, event: Fields) -> None:
        item = self._conversation.find(convert(event, events.ItemEvent).item_id)
        self._responder.cancel_writer_of(item)
        self._history.remove([item])

    # Responses

    async def _create_response(self, event: Fields) -> None:
        state, changes = self._state, convert(event, events.CreateResponse).response or {}
        options = convert(changes, events.ResponseOptions)
        overrides = {k: v for k, v in changes.items() if k not in options.__struct_fields__}
        settings = _changed_settings(self._ctx, state.settings, overrides)
        if settings.type == "transcription":
            raise ClientError(400, "a transcription session gives no responses", param="type")
        with self._ctx.reservation() as decoded:
            reader = self._reader(decoded)
            items = [await reader.read(new) for new in options.input or ()]
        in_conversation = options.conversation != "none"
        self._responder.check_room(in_conversation)
        settings_bytes = 0 if settings is state.settings else settings_size(settings)
        if sum(item.characters for item in items) > MAX_CHARACTERS:
            message = f"a response's input may have {MAX_CHARACTERS:,} characters"
            raise ClientError(413, message, code="too_large", param="input")
        instructed = bool(changes.get("instructions"))
        prompt = Prompt(
            settings,
            list(self._conversation.items) if options.input is None else items,
            from_history=options.input is None,
            has_own_instructions=instructed,
        )
        if instructed:
            prompt.recital = self._recital(prompt)
        if items or settings_bytes:
            state.memory.reserve(history=self._history.size(*items) + settings_bytes)
        response = self._responder.start(prompt, in_conversation, options.metadata)
        response.settings_bytes = settings_bytes

    def _recital(self, prompt: Prompt) -> Recital | None:
        if "audio" not in prompt.settings.output_modalities:
            return None
        items = None if prompt.from_history else prompt.items
        recital = find_recital(prompt.settings.instructions, items)
        if not (recital and self._ctx.find_route("speech", {"text"}, {"audio"})):
            return None
        if len(recital.text) > MAX_ANSWER_CHARACTERS:
            message = f"a response may read {MAX_ANSWER_CHARACTERS:,} characters aloud"
            raise ClientError(413, message, code="too_large", param="input")
        return recital

    def _cancel_response(self, event: Fields) -> None:
        self._responder.cancel(convert(event, events.CancelResponse).response_id)
