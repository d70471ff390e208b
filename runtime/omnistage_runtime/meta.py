"""Typed views of `Chunk.meta`.

On the wire, meta is a dict of plain values, so stages of different releases and users' engines can
read each other's chunks. These structs name the keys that the master reads. An engine subclasses
`ChunkMeta` for the keys that it passes to its next stage, or keeps in order to resume.
"""

from collections.abc import Collection
from typing import Any, Self

import msgspec
from msgspec import Struct

from omnistage_runtime.chunk import Chunk


class ChunkMeta(Struct, frozen=True, omit_defaults=True):
    """Some keys of a chunk's meta. A field that has its default value is not sent."""

    @classmethod
    def from_chunk(cls, chunk: Chunk) -> Self:
        """Ignores the keys that this struct lacks. Raises `msgspec.ValidationError` on bad ones."""
        return msgspec.convert(chunk.meta, cls)

    @classmethod
    def from_valid_keys(cls, chunk: Chunk, strict: Collection[str] = ()) -> Self:
        """Like `from_chunk`, but a key with a value of the wrong type is treated as absent.

        The master reads meta this way, so that one bad key from a user's engine neither fails the
        request nor hides the other keys. A bad value still raises for the keys named in `strict`.
        """
        try:
            return msgspec.convert(chunk.meta, cls)
        except msgspec.ValidationError:
            pass
        valid = {}
        for key in chunk.meta.keys() & cls.__struct_fields__:
            value = chunk.meta[key]
            if key in strict or cls._accepts(key, value):
                valid[key] = value
            elif isinstance(value, dict) and cls._accepts(key, {}):  # a nested struct, as `usage`
                valid[key] = {k: v for k, v in value.items() if cls._accepts(key, {k: v})}
        return msgspec.convert(valid, cls)

    @classmethod
    def _accepts(cls, key: str, value: object) -> bool:
        try:
            msgspec.convert({key: value}, cls)
        except msgspec.ValidationError:
            return False
        return True

    def to_dict(self) -> dict[str, Any]:
        """The value to pass as `Chunk(meta=...)`."""
        plain: dict[str, Any] = msgspec.to_builtins(self)
        return plain


class Usage(Struct, frozen=True, omit_defaults=True):
    """Token counts so far. A count that is left out keeps the value from an earlier chunk."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    """How many of the prompt's tokens were found in a prefix cache."""
    context_tokens: int | None = None
    """How many tokens the stage's context holds. Realtime trims its history to fit."""


class ChatMeta(ChunkMeta, frozen=True, kw_only=True):
    """What a chunk of a chat answer carries beside its text."""

    finish_reason: str | None = None
    """`length` or `content_filter` marks an answer that was cut short. Any stage may set it."""
    usage: Usage | None = None
    reasoning: str = ""
    """Text that is shown to the client and not spoken."""
    tool_calls: list[dict[str, Any]] = []
    """Pieces of tool calls, as OpenAI streams them."""
    silent: bool = False
    """Marks text that is for a program, such as JSON. Text-to-speech engines skip it."""


class SpeechMeta(ChunkMeta, frozen=True, kw_only=True):
    spoken: str = ""
    """The text of the chunk's audio. Realtime uses it to cut an interrupted answer."""
    marks: tuple[tuple[float, int], ...] = ()
    """Pairs of a time in the chunk's audio, and how many characters of `spoken` precede it.

    Between marks, the text is taken to be spoken at an even pace.
    """

    def segments(self, seconds: float) -> list[tuple[float, str]]:
        """Splits `spoken` at the marks, and gives each part's start in audio of this length."""
        starts = [(0.0, 0)]
        for time, count in self.marks:
            if starts[-1][0] < time < seconds and starts[-1][1] < count < len(self.spoken):
                starts.append((time, count))
        ends = [count for _, count in starts[1:]] + [len(self.spoken)]
        parts = zip(starts, ends, strict=True)
        return [(time, self.spoken[start:end]) for (time, start), end in parts if end]


class Word(Struct, frozen=True, omit_defaults=True):
    """A timed word. Times are in seconds from the start of the request's audio."""

    start: float
    end: float
    word: str
    """Has its punctuation and any space before it, so that the words join to give the text."""
    probability: float | None = None


class Segment(Struct, frozen=True, omit_defaults=True):
    """A timed part of a transcript. Times are in seconds from the start of the request's audio."""

    start: float
    end: float
    text: str
    words: list[Word] = []
    """Expected only if the request has the field `word_timestamps`."""
    tokens: list[int] = []
    avg_logprob: float = 0.0
    no_speech_prob: float = 0.0
    temperature: float | None = None
    """The temperature that gave this text, which a fallback may have raised above the request's."""


class TokenLogprob(Struct, frozen=True):
    token: str
    logprob: float
    bytes: list[int] = []
    """The token in UTF-8. It may be only a part of a character, which `token` cannot show."""


class TranscriptMeta(ChunkMeta, frozen=True, kw_only=True):
    segments: list[Segment] = []
    language: str | None = None
    logprobs: list[TokenLogprob] = []
    """The tokens of the chunk's text. Expected only if the request has `token_logprobs`."""


class PauseMeta(ChunkMeta, frozen=True, kw_only=True):
    """Marks the chunk of live audio after which the speaker has paused."""

    pause: int = 0
    """The pause's number in this request, from 1. It is 0 on other chunks."""


class DraftMeta(ChunkMeta, frozen=True, kw_only=True):
    """A recogniser's reply to a pause in live audio. Realtime starts its answer from it."""

    pause: int = 0
    """The number of the pause that this chunk replies to."""
    draft: str = ""
    """The text that would follow this chunk's if the input ended at the pause. It is no caption."""
    draft_logprobs: list[TokenLogprob] = []
    """The tokens of `draft`. Expected only if the request has `token_logprobs`."""


class ImageMeta(ChunkMeta, frozen=True, kw_only=True):
    """What an image or a video carries beside its pixels."""

    revised_prompt: str | None = None
    finish_reason: str | None = None
    """`content_filter` marks an image that a safety checker has blanked."""
    partial: bool = False
    """Marks a preview of the image that follows. Expected only with the field `partial_images`."""
