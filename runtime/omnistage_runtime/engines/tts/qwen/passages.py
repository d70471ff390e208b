"""Cuts a text of any length into passages, each of which the talker speaks in one sequence.

The talker's pace drifts in a long sequence, and its context is finite. The cuts depend only on the
text and not on how it arrived, so a replica that takes over finds the same passages.
"""

import asyncio
import re
import unicodedata
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Executor
from queue import SimpleQueue
from typing import NamedTuple

from omnistage_runtime import Chunk
from omnistage_runtime.engines.tts.phrases import Phrase, phrases, spoken_text

PASSAGE_WIDTH = 500
"""A passage ends with the sentence that takes it past this width: about 35 seconds of speech."""
SENTENCE_WIDTH = 400
"""A sentence that runs on for this much more is cut between two phrases."""
WIDE_CHARACTER = 3
"""A Chinese, Japanese or Korean character takes as long to say as this many letters."""
DIGIT = 6
"""So does a digit that is left to the talker. A table of numbers would else be cut off."""

_SENTENCE_END = re.compile(r"""[.!?…。！？।؟]["'”’»)」』）]*$""")


class Words(NamedTuple):
    """One phrase, with the space or line break that joins it to the one before."""

    text: str
    ends_sentence: bool


def join_phrases(found: Iterator[Phrase]) -> Iterator[Words]:
    before = None
    for phrase in found:
        if phrase.said:
            ends = bool(_SENTENCE_END.search(phrase.said)) or phrase.written.endswith("\n")
            yield Words(_separator(before, phrase) + phrase.said, ends)
            before = phrase


def _separator(before: Phrase | None, phrase: Phrase) -> str:
    if before is None:
        return ""
    if phrase.starts_paragraph:
        return "\n"
    if before.written[-1:].isspace() or phrase.written[:1].isspace():
        return " "
    # Text without spaces may be cut anywhere, as inside a Latin word or a number in Chinese.
    as_written = before.written[-4:] == before.said[-4:] and phrase.written[:1] == phrase.said[:1]
    return "" if as_written or _is_wide(before.said[-1]) else " "


def _is_wide(character: str) -> bool:
    return unicodedata.east_asian_width(character) in "WF"


def width(text: str) -> int:
    """Estimates how long the text takes to say, in letters."""
    return sum(DIGIT if c.isdecimal() else WIDE_CHARACTER if _is_wide(c) else 1 for c in text)


def ends_passage(words: Words, passage_width: int, min_width: int) -> bool:
    """`passage_width` is that of the passage up to the end of `words`."""
    return passage_width >= min_width + (0 if words.ends_sentence else SENTENCE_WIDTH)


class PassageReader:
    """Reads a request's text. Its parser blocks while it waits for text, so it runs on a thread."""

    def __init__(
        self, inputs: AsyncIterator[Chunk], language: str | None, threads: Executor
    ) -> None:
        self._threads = threads
        self._arrived: SimpleQueue[str | None] = SimpleQueue()
        self._words = join_phrases(phrases(iter(self._arrived.get, None), language))
        self._receiving = asyncio.create_task(self._receive(inputs))
        self._width = self._min_width = 0
        self._passage_ended = False

    def close(self) -> None:
        self._receiving.cancel()
        self._arrived.put(None)

    def start_passage(self, min_width: int) -> None:
        self._width, self._min_width, self._passage_ended = 0, min_width, False

    async def read(self, *, whole: bool) -> str:
        """Returns the passage's next phrase, or all its rest. At the passage's end, returns ""."""
        if self._passage_ended:
            return ""
        loop = asyncio.get_running_loop()
        text = await loop.run_in_executor(self._threads, self._read, whole)
        if self._receiving.done():
            self._receiving.result()
        return text

    def _read(self, whole: bool) -> str:
        text = ""
        while not self._passage_ended and (whole or not text):
            if (words := next(self._words, None)) is None:
                self._passage_ended = True
                break
            text += words.text
            self._width += width(words.text)
            self._passage_ended = ends_passage(words, self._width, self._min_width)
        return text

    async def _receive(self, inputs: AsyncIterator[Chunk]) -> None:
        try:
            async for chunk in inputs:
                self._arrived.put(spoken_text(chunk))
        finally:
            self._arrived.put(None)
