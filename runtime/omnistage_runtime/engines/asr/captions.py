"""Live captions: streaming recognition of audio that arrives while someone speaks.

After every half second of new audio, the model decodes the latest few seconds again, continuing
from the words already sent. A word is sent once it is stable: two passes in a row agree on it, or
0.8 seconds of audio have followed it. It is never taken back.

At a pause, the words that are not stable yet go to the master as a *draft*, from which it starts
the answer. On a CPU that pass is a fast, approximate one, and is repeated in full if in doubt.

Each chunk's meta holds its words with their times. So after a lost replica, the next one continues
from exactly the words that were delivered.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from itertools import pairwise
from statistics import fmean

import numpy as np
import soxr
from msgspec.structs import asdict, replace

from omnistage_runtime import Audio, Chunk, DraftMeta, PauseMeta, Request, TokenLogprob, Word
from omnistage_runtime.engines.asr.recognizer import DecodeOptions, Recognizer
from omnistage_runtime.engines.asr.silence import may_be_speech, speech_follows
from omnistage_runtime.engines.asr.words import bare, shifted
from omnistage_runtime.media.recording import WINDOW_SECONDS, first_window
from omnistage_runtime.media.resampler import NO_SAMPLES, Resampler

STEP_SECONDS = 0.5
POLL_SECONDS, MAX_READ_AHEAD_SECONDS = 0.01, 5
AGREED_SECONDS = 0.3
"""A word that two passes agree on is stable when this much audio has followed it."""
SETTLED_SECONDS = 0.8
"""Any word is stable when this much audio has followed it."""
PARTIAL_DELAY_SECONDS = 0.5
"""The pass that ends a turn overtakes routine passes for this long, as an answer waits for it."""
CONFIDENT = 0.5
"""An approximate pass gives the draft only if its words are this probable on average."""
ONE_WORD_SECONDS = 1.2
"""A turn this short gets one exact pass and no other. An approximate pass often mishears a single
word, and no word is stable so early."""
MAX_CONTEXT_BYTES = 280
"""The sent words that a pass continues from must leave room in Whisper's 448 tokens."""


class CaptionMeta(DraftMeta, frozen=True, kw_only=True):
    words: list[Word] = []
    logprobs: list[TokenLogprob] = []
    language: str | None = None
    context_start: float = 0
    """Where the audio that the next pass decodes begins, in seconds."""
    heard: float = 0
    """How much audio had arrived. After a lost replica, decoding waits until it has again."""
    final: bool = False


class HeardWord(Word, frozen=True):
    logprobs: tuple[TokenLogprob, ...] = ()


def with_logprobs(words: Sequence[Word], logprobs: Sequence[TokenLogprob]) -> list[HeardWord]:
    """Gives each word its tokens. The tokens end with the last word, and may begin earlier."""
    heard, end = [], len(logprobs)
    for word in reversed(words):
        start, missing = end, len(word.word.encode())
        while start and missing > 0:
            start -= 1
            missing -= len(logprobs[start].bytes)
        heard.append(HeardWord(**asdict(word), logprobs=tuple(logprobs[start:end])))
        end = start
    return heard[::-1]


def is_confident(words: Sequence[Word]) -> bool:
    known = [word.probability for word in words if word.probability is not None]
    return bool(known) and fmean(known) >= CONFIDENT


def stable_words(words: Sequence[Word], previous: Sequence[Word], now: float) -> int:
    """Returns how many of a pass's words can be sent. `previous` is what the last pass withheld."""
    agreed = True
    for index, word in enumerate(words):
        agreed = agreed and index < len(previous) and bare(previous[index].word) == bare(word.word)
        # The audio may end inside the last word, and the model ends any text with a full stop.
        followed = any(bare(later.word) for later in words[index + 1 :])
        if now - word.end < (AGREED_SECONDS if agreed and followed else SETTLED_SECONDS):
            return index
    return len(words)


def context_cut(spoken: Sequence[Word], now: float, seconds: float) -> float | None:
    """Returns where to start the context once it has outgrown `seconds`, if a word was sent.

    The cut leaves about half, at the end of a clause or else at the longest gap between words.
    """
    cuts = [
        (after.start - before.end + (not bare(before.word[-1:])), (before.end + after.start) / 2)
        for index, (before, after) in enumerate(pairwise(spoken), 1)
        if after.start > now - 0.7 * seconds
        and after.end > before.end
        and bare(after.word)
        and _size(spoken[index:]) < 0.7 * MAX_CONTEXT_BYTES
    ]
    early = [cut for cut in cuts if cut[1] < now - 0.3 * seconds]
    if cuts:
        return max(early or cuts[:1])[1]
    return spoken[-1].end if spoken else None


def _size(words: Sequence[Word]) -> int:
    return sum(len(word.word.encode()) for word in words)


class LiveTranscriber:
    """Transcribes one request's live audio. All times are in seconds from its start."""

    def __init__(self, recognizer: Recognizer, decoding: DecodeOptions) -> None:
        self._recognizer = recognizer
        live = {"live": True, "word_timestamps": True, "timestamps": False}
        self._decoding = decoding.model_copy(update=live)
        self._language = decoding.language
        # The audio stays at its own rate, as a resampler would hold back the end of a last word.
        self._resampler: Resampler | None = None
        self._rate = recognizer.rate
        self._buffer = NO_SAMPLES
        """The audio from `_start` on."""
        self._received = 0
        self._start = 0.0
        self._spoken: list[Word] = []
        """The words since `_start` that have been sent."""
        self._withheld: list[Word] = []
        self._has_text = False
        self._pause = 0
        """The number of the pause at which the audio so far ends, or 0."""
        self._ended = False

    async def run(self, request: Request, inputs: AsyncIterator[Chunk]) -> AsyncGenerator[Chunk]:
        last = self._resume(request.delivered)
        if last.final:
            return
        decoded, unseen = last.heard, False  # a pass may read input that it does not decode
        while unseen or not self._ended:
            if not unseen:
                await self._read(inputs)
            unseen = False
            while len(self._buffer) > WINDOW_SECONDS * self._rate:
                yield await self._catch_up()
            if self._ended or request.input_waiting() or self._now < decoded:
                continue
            if self._pause and self._pause != last.pause:
                decoded = self._now
                async with aclosing(self._reply_to_pause(request, inputs)) as replies:
                    async for reply in replies:
                        yield reply
                        last = CaptionMeta.from_chunk(reply)
                unseen = self._now > decoded
            elif not self._pause and self._now >= max(decoded + STEP_SECONDS, ONE_WORD_SECONDS):
                decoded = self._now
                words = await self._interruptible_pass(request, inputs)
                unseen = self._now > decoded or bool(self._pause)
                if words is not None and (caption := self._send_stable(words, decoded)).text:
                    yield caption
        yield await self._finish(last)

    async def _read(self, inputs: AsyncIterator[Chunk]) -> None:
        if (chunk := await anext(inputs, None)) is None:
            self._ended = True
        elif chunk.audio:
            self._append(chunk.audio)
            self._pause = PauseMeta.from_chunk(chunk).pause

    async def _reply_to_pause(
        self, request: Request, inputs: AsyncIterator[Chunk]
    ) -> AsyncGenerator[Chunk]:
        """The last chunk has the draft, unless more input comes before that is known."""
        end, pause, approximate = self._now, self._pause, self._recognizer.approximates_partial
        if not approximate or end > ONE_WORD_SECONDS:
            words = await self._decode(end, partial=approximate)
            if not approximate or is_confident(words):
                yield self._send_stable(words, end, pause)
                return
            if (caption := self._send_stable(words, end)).text:
                yield caption
            if request.input_waiting():
                return
        if (exact := await self._interruptible_pass(request, inputs)) is not None:
            yield self._send_stable(exact, end, pause)

    async def _interruptible_pass(
        self, request: Request, inputs: AsyncIterator[Chunk]
    ) -> list[HeardWord] | None:
        """Decodes the audio so far: in full during a pause, and otherwise as a routine pass.

        Returns None as soon as the speaker stops or resumes, so that the next pass is not delayed.
        It polls for input, as a read that blocks would give the request's slot away.
        """
        end, pause = self._now, self._pause
        read_until = end + MAX_READ_AHEAD_SECONDS
        task = asyncio.create_task(self._decode(end, partial=not pause))
        try:
            while not (await asyncio.wait([task], timeout=POLL_SECONDS))[0]:
                while not self._ended and request.input_waiting() and self._now < read_until:
                    await self._read(inputs)
                    if self._pause != pause or (self._ended and not pause):
                        return None
            return task.result()
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    async def _finish(self, last: CaptionMeta) -> Chunk:
        """If the input ends at a pause, the draft for that pause is the rest."""
        if self._pause and self._pause == last.pause:
            meta = CaptionMeta(logprobs=last.draft_logprobs, language=self._language, final=True)
            return Chunk(text=last.draft, meta=meta.to_dict())
        return self._send(await self._decode(self._now), final=True)

    @property
    def _now(self) -> float:
        return self._received / self._rate

    def _resume(self, delivered: Sequence[Chunk]) -> CaptionMeta:
        metas = [CaptionMeta.from_chunk(chunk) for chunk in delivered] or [CaptionMeta()]
        self._spoken = [word for meta in metas for word in meta.words]
        self._language = self._language or metas[-1].language
        self._has_text = any(chunk.text for chunk in delivered)
        self._drop_before(metas[-1].context_start)
        return metas[-1]

    def _append(self, audio: Audio) -> None:
        if self._resampler is None:
            self._rate, self._resampler = audio.rate, Resampler(audio.rate)
        samples = self._resampler.push(audio)
        self._buffer = np.concatenate([self._buffer, samples])
        self._received += len(samples)
        self._drop_before(self._start)

    def _drop_before(self, time: float) -> None:
        self._start = time
        self._spoken = [word for word in self._spoken if word.end > time]
        kept = max(0, self._received - round(time * self._rate))
        self._buffer = self._buffer[max(0, len(self._buffer) - kept) :]

    async def _catch_up(self) -> Chunk:
        """Sends a whole window, when the audio comes faster than speech or holds no stable word."""
        end = self._start + len(first_window(self._buffer, self._rate)) / self._rate
        words = await self._decode(end)
        return self._send(words, drop_before=end)

    async def _decode(self, end: float, *, partial: bool = False) -> list[HeardWord]:
        """Returns the words that follow the sent ones, up to the time `end`."""
        recognizer, rate = self._recognizer, self._recognizer.rate
        delay = PARTIAL_DELAY_SECONDS if partial and not self._pause else 0
        decoding = self._decoding.model_copy(update={"partial": partial, "delay": delay})
        source = self._buffer[: max(0, round((end - self._start) * self._rate))]
        samples = await asyncio.to_thread(soxr.resample, source, self._rate, rate)
        start, spoken, words = self._start, shifted(self._spoken, -self._start), list[HeardWord]()
        # The language is settled only once a word has been sent in it.
        language = self._language if self._has_text else self._decoding.language
        while may_be_speech(samples, rate):
            result = await recognizer.transcribe(samples, decoding, language, spoken)
            self._language = language = result.language or language
            new = [word for segment in result.segments for word in segment.words]
            words += with_logprobs(shifted(new, start), result.logprobs)
            reached = max((word.end for word in (*spoken, *new)), default=0)
            if reached < STEP_SECONDS or not speech_follows(samples, rate, reached):
                break
            # The model stopped early, so the rest is decoded on its own.
            samples, start, spoken = samples[int(reached * rate) :], start + reached, []
        if words and words[0].word.islower() and not (self._has_text or decoding.prompt):
            # Whisper writes a fragment in lower case, and would go on in that style.
            words[0] = replace(words[0], word=f" {words[0].word.strip().capitalize()}")
        return words

    def _send_stable(self, words: list[HeardWord], end: float, pause: int = 0) -> Chunk:
        count = stable_words(words, self._withheld, end)
        return self._send(words[:count], withheld=words[count:], pause=pause)

    def _send(
        self,
        words: Sequence[HeardWord],
        *,
        withheld: Sequence[HeardWord] = (),
        pause: int = 0,
        drop_before: float | None = None,
        final: bool = False,
    ) -> Chunk:
        self._spoken += words
        self._withheld = list(withheld)
        seconds = self._recognizer.live_context_seconds
        outgrown = self._now - self._start > seconds or _size(self._spoken) > MAX_CONTEXT_BYTES
        if drop_before is None and outgrown:
            drop_before = context_cut(self._spoken, self._now, seconds)
        self._drop_before(max(self._start, drop_before or 0))
        text = self._text(words)
        self._has_text = self._has_text or bool(text)
        meta = CaptionMeta(
            words=[replace(word, logprobs=()) for word in words],
            logprobs=self._logprobs(words),
            language=self._language,
            context_start=self._start,
            heard=self._now,
            pause=pause,
            draft=self._text(withheld) if pause else "",
            draft_logprobs=self._logprobs(withheld) if pause else [],
            final=final,
        )
        return Chunk(text=text, meta=meta.to_dict())

    def _logprobs(self, words: Sequence[HeardWord]) -> list[TokenLogprob]:
        wanted = self._decoding.token_logprobs
        return [token for word in words for token in word.logprobs] if wanted else []

    def _text(self, words: Sequence[Word]) -> str:
        text = "".join(word.word for word in words)
        return text if self._has_text else text.lstrip()
