"""Turns streaming text into the phrases that a voice speaks.

The text takes three steps. Its markup is removed. Its written forms, such as `$12.50`, become
words, one segment at a time. Then those words are cut into phrases. No step depends on how the
text was chunked, so a replica that resumes finds the same phrases as the lost one.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from omnistage_runtime import ChatMeta, Chunk
from omnistage_runtime.engines.tts.alignment import Alignment, Piece
from omnistage_runtime.engines.tts.cuts import WORD, phrase_end, segment_end
from omnistage_runtime.engines.tts.languages import Normalizer, normalizer_for
from omnistage_runtime.engines.tts.markup import PARAGRAPH, plain_text

CONTEXT = 40
"""The normalizer sees this many characters before a segment, such as `Chapter` before `IV`."""


@dataclass(frozen=True)
class Phrase:
    written: str
    """The phrase's part of the original text. These parts concatenate to the whole text."""
    said: str
    """The words for the voice, or "" if there are none."""
    starts_paragraph: bool = False
    """Whether a paragraph or a heading ends before this phrase, so that a pause is due."""
    marks: tuple[tuple[float, int], ...] = ()
    """Where speech and writing run at different paces, as in a link or a number. Each mark is a
    share of the phrase's speech, and the characters of `written` that it covers."""


def spoken_text(chunk: Chunk) -> str:
    """The chunk's text, unless it is marked as meant for a program, as JSON is."""
    return "" if ChatMeta.from_valid_keys(chunk).silent else chunk.text


def phrases(chunks: Iterable[str], language: str | None = None) -> Iterator[Phrase]:
    """Yields each phrase as soon as it is complete. Empty text gives one empty phrase."""
    builder = _PhraseBuilder(normalizer_for(language))
    for piece in plain_text(chunks):
        yield from builder.add(piece)
    yield from builder.finish()


class _PhraseBuilder:
    def __init__(self, normalizer: Normalizer) -> None:
        self._normalizer = normalizer
        self._plain = ""
        """Text without markup that is not yet normalized."""
        self._context = ""
        self._words = ""
        """Normalized text that is not yet in a phrase."""
        self._plain_to_written, self._words_to_plain = Alignment(), Alignment()
        self._count = 0
        self._has_spoken = False

    def add(self, piece: Piece) -> Iterator[Phrase]:
        # A long piece is fed in parts, so that each cut copies a bounded amount of text.
        for part in piece.split(256):
            self._plain_to_written.add(part)
            self._plain += part.text
            while end := segment_end(self._plain, self._count, self._normalizer.not_an_end):
                segment, count = self._normalize(end), self._count
                yield from self._full_phrases()
                # If a segment grew past the limit in mid-sentence, its rest joins the next one.
                continues = self._count > count and segment.rstrip(" ")[-1:].isalnum()
                if self._words and not continues:
                    yield self._phrase(len(self._words))

    def finish(self) -> Iterator[Phrase]:
        self._normalize(len(self._plain))
        yield from self._full_phrases()
        parts = self._take_words(len(self._words))
        if unspoken := self._plain_to_written.take_all():
            parts.append(Piece(unspoken, ""))
        if parts or not self._count:
            yield self._describe(parts)

    def _normalize(self, length: int) -> str:
        segment, self._plain = self._plain[:length], self._plain[length:]
        text = self._context + segment
        for piece in self._normalizer.pieces(text, len(self._context)):
            self._words_to_plain.add(piece)
            self._words += piece.text
        self._context = text[-CONTEXT:]
        return segment

    def _full_phrases(self) -> Iterator[Phrase]:
        while end := phrase_end(self._words, self._count, self._normalizer.not_an_end):
            yield self._phrase(end)

    def _phrase(self, length: int) -> Phrase:
        return self._describe(self._take_words(length))

    def _take_words(self, length: int) -> list[Piece]:
        """Removes `length` characters, and returns each word of them with its written text."""
        words, self._words = self._words[:length], self._words[length:]
        return [
            Piece(self._plain_to_written.take(len(self._words_to_plain.take(len(word)))), word)
            for word in re.findall(r" *[^ ]+| +", words)
        ]

    def _describe(self, parts: list[Piece]) -> Phrase:
        words = "".join(part.text for part in parts)
        said = _tidy(words)
        pauses = bool(said) and self._has_spoken and PARAGRAPH in words
        self._count += 1
        self._has_spoken |= bool(said)
        written = "".join(part.source for part in parts)
        return Phrase(written, said, pauses, _marks(parts) if said else ())


def _marks(parts: list[Piece]) -> tuple[tuple[float, int], ...]:
    """Marks both ends of each word whose written length is far from its spoken length."""
    total = sum(len(part.text) for part in parts)
    marks, said, written = [], 0, 0
    for source, text in parts:
        start = (said / total, written)
        said, written = said + len(text), written + len(source)
        if abs(len(source) - len(text)) > 4:
            marks += [start, (said / total, written)]
    return tuple(mark for mark in dict.fromkeys(marks) if 0 < mark[1] < written)


def _tidy(words: str) -> str:
    """Drops the symbols that a voice would spell out, and the spaces that markup left behind.

    A tilde between digits stays, since it marks a range in Chinese, Japanese and Korean.
    """
    text = " ".join(re.sub(r"[_`|\[\]]|(?<!\d)~|~(?!\d)", " ", words).split())
    text = re.sub(r" (?=[.,;:!?](?: |$))", "", text)
    return text if WORD.search(text) else ""
