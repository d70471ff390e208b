"""Live captions and parallel windows, with a recognizer that reads its words from the audio.

Each word is a tone whose level is its number, so any stretch of audio has one right transcript.
"""

import asyncio
from itertools import groupby
from types import SimpleNamespace

import numpy as np
import pytest

from omnistage_runtime import Audio, Chunk, PauseMeta, Request, Segment, TokenLogprob, Word
from omnistage_runtime.engines.asr.captions import CaptionMeta
from omnistage_runtime.engines.asr.engine import AsrOptions, TransformersAsr
from omnistage_runtime.engines.asr.jobs import Job, JobQueue
from omnistage_runtime.engines.asr.recognizer import Recognizer, WindowResult
from omnistage_runtime.engines.asr.words import Token, fit_to_speech, group_words, words_after
from tests.speech.listening import caption, hear, in_pieces, text_of

RATE, WORD_SECONDS, FRENCH = 1000, 0.5, 900


def tones(numbers):
    word = np.concatenate([np.tile([1, -1], 175), np.zeros(150)])
    return np.concatenate([word * (100 + number) / 2000 for number in numbers]).astype("f4")


def expected(numbers):
    return " ".join(f"W{number}" for number in numbers)


class Reader(Recognizer):
    """Like a real model, it mishears a word that is cut off."""

    rate = RATE

    def __init__(self, most_words=1000):
        self.passes, self.most_words = [], most_words

    async def transcribe(self, samples, decoding, previous=None, spoken=()):
        self.passes.append(len(samples) / RATE)
        words, at = [], 0
        for level, run in groupby(np.rint(np.abs(samples) * 2000).astype(int).tolist()):
            start, at = at, at + len(list(run))
            if level:
                text = f" W{level - 100}" if at - start == 350 else f" Cut{at - start}"
                words.append(Word(start / RATE, at / RATE, text))
        words = words[: self.most_words]
        parts = [part for word in words for part in (word.word[:2], word.word[2:])]
        logprobs = [TokenLogprob(part, -1, list(part.encode())) for part in parts]
        words = words_after(spoken, words)
        text = "".join(word.word for word in words)
        return WindowResult([Segment(0, at / RATE, text, words)], at / RATE, logprobs=logprobs)


def engine_with(recognizer):
    engine = TransformersAsr()
    engine.options, engine.recognizer, engine._progress = AsrOptions(), recognizer, {}
    return engine


def pieces(numbers, seconds=0.13):
    return in_pieces(tones(numbers), seconds, RATE)


def test_each_word_is_sent_once_and_soon_from_a_bounded_context():
    reader = Reader()
    chunks = caption(engine_with(reader), pieces(range(150)))
    assert text_of(chunks) == expected(range(150))
    metas = map(CaptionMeta.from_chunk, chunks)
    assert max(meta.heard - word.end for meta in metas for word in meta.words) < 1.35
    assert max(reader.passes) < reader.live_context_seconds + 1


def test_captions_resume_after_any_chunk_with_no_word_lost_or_repeated():
    numbers = [number // 3 for number in range(32)]  # a speaker may repeat a word too
    whole = caption(engine_with(Reader()), pieces(numbers))
    assert CaptionMeta.from_chunk(whole[-1]).context_start > 0
    for count in range(len(whole) + 1):
        rest = caption(engine_with(Reader()), pieces(numbers, 0.37), delivered=whole[:count])
        assert text_of(whole[:count] + rest) == expected(numbers)


def test_a_backlog_is_decoded_in_whole_windows():
    reader = Reader()
    chunks = caption(engine_with(reader), pieces(range(150)), input_waiting=lambda: True)
    assert text_of(chunks) == expected(range(150))
    assert (sum(reader.passes), min(reader.passes[:-1]) >= 20) == (pytest.approx(75), True)


def test_a_model_that_stops_early_loses_no_word():
    assert text_of(caption(engine_with(Reader(6)), pieces(range(39), 30))) == expected(range(39))


def test_a_draft_becomes_the_end_without_another_pass_also_on_another_replica():
    reader, audio = Reader(), pieces(range(6))
    audio[-1].meta = PauseMeta(pause=1).to_dict()
    *before, reply, end = caption(engine_with(reader), audio)
    assert (reply.meta["pause"], reply.meta["draft"]) == (1, end.text)
    assert text_of([*before, reply]) + end.text == expected(range(6)) != text_of([*before, reply])
    assert reader.passes.count(6 * WORD_SECONDS) == 1
    resumed = caption(engine_with(again := Reader()), audio, delivered=[*before, reply])
    assert (text_of(resumed), again.passes) == (end.text, [])


def test_a_draft_is_forgotten_when_speech_resumes():
    audio = pieces(range(6))
    audio[9].meta = PauseMeta(pause=1).to_dict()
    chunks = caption(engine_with(Reader()), audio)
    assert "Cut" in next(chunk.meta["draft"] for chunk in chunks if "pause" in chunk.meta)
    assert text_of(chunks) == expected(range(6))


@pytest.mark.parametrize("pauses", [False, True])
async def test_a_routine_pass_gives_way_when_the_speaker_stops(pauses):
    class Slow(Reader):
        async def transcribe(self, samples, decoding, previous=None, spoken=()):
            if decoding.partial:
                waiting.extend([last, *[None] * (not pauses)])
                await asyncio.Event().wait()
            return await super().transcribe(samples, decoding, previous, spoken)

    async def inputs():
        yield first
        while waiting and (chunk := waiting.pop(0)):
            yield chunk

    waiting, (first, last) = [], pieces(range(3), 1.3)
    last.meta = PauseMeta(pause=int(pauses)).to_dict()
    request = Request(id="test", live=True, input_waiting=lambda: bool(waiting))
    chunks = [chunk async for chunk in engine_with(Slow()).generate(request, inputs())]
    assert text_of(chunks) == expected(range(3))
    assert any("draft" in chunk.meta for chunk in chunks) == pauses


class Approximate(Reader):
    """Its partial passes give every word this probability."""

    approximates_partial = True

    def __init__(self, probability):
        super().__init__()
        self.probability, self.exact_passes = probability, 0

    async def transcribe(self, samples, decoding, previous=None, spoken=()):
        result = await super().transcribe(samples, decoding, previous, spoken)
        self.exact_passes += not decoding.partial
        words = result.segments[0].words
        words[:] = [Word(word.start, word.end, word.word, self.probability) for word in words]
        return result


@pytest.mark.parametrize(
    ("count", "probability", "exact_passes"), [(6, 0.9, 0), (6, 0.3, 1), (1, 0.9, 1)]
)
def test_a_draft_takes_an_exact_pass_only_when_in_doubt(count, probability, exact_passes):
    reader, audio = Approximate(probability), pieces(range(count))
    audio[-1].meta = PauseMeta(pause=1).to_dict()
    chunks = caption(engine_with(reader), audio)
    assert (text_of(chunks), reader.exact_passes) == (expected(range(count)), exact_passes)
    assert [chunk.meta["draft"] for chunk in chunks if "pause" in chunk.meta] == [chunks[-1].text]


async def test_an_exact_pass_in_a_pause_gives_way_when_the_speaker_resumes():
    class Slow(Approximate):
        async def transcribe(self, samples, decoding, previous=None, spoken=()):
            if not decoding.partial and len(samples) == 2 * RATE:
                waiting.extend([last, None])
                await asyncio.Event().wait()
            return await super().transcribe(samples, decoding, previous, spoken)

    async def inputs():
        yield first
        while chunk := waiting.pop(0):
            yield chunk

    waiting, (first, last) = [], pieces(range(6), 2)
    first.meta = PauseMeta(pause=1).to_dict()
    request = Request(id="test", live=True, input_waiting=lambda: bool(waiting))
    chunks = [chunk async for chunk in engine_with(Slow(0.3)).generate(request, inputs())]
    assert text_of(chunks) == expected(range(6))
    assert not any("draft" in chunk.meta for chunk in chunks)


@pytest.mark.parametrize("pause", [0, 1])
def test_each_caption_has_the_tokens_of_its_own_words(pause):
    audio = pieces(range(8))
    audio[-1].meta = PauseMeta(pause=pause).to_dict()
    for chunk in caption(engine_with(Reader()), audio, params={"token_logprobs": True}):
        meta = CaptionMeta.from_chunk(chunk)
        for text, tokens in ((chunk.text, meta.logprobs), (meta.draft, meta.draft_logprobs)):
            assert "".join(token.token for token in tokens).strip() == text.strip()


@pytest.mark.parametrize("seconds", [0, 0.01, 40])
def test_live_silence_gives_no_text(seconds):
    silence = in_pieces(np.zeros(int(seconds * RATE), "f4"), 1, RATE)
    assert not text_of(caption(engine_with(reader := Reader()), silence))
    assert not reader.passes


class Bilingual(Reader):
    """Turns to French at one word, and otherwise keeps the language that came before."""

    multilingual = True
    running = most_running = 0

    async def detect_language(self, samples, decoding):
        return {"en": 0.5, "fr": 0.5}

    async def transcribe(self, samples, decoding, previous=None, spoken=()):
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        try:
            await asyncio.sleep(0)
        finally:
            self.running -= 1
        result = await super().transcribe(samples, decoding)
        language = "fr" if f"W{FRENCH}" in result.segments[0].text else previous or "en"
        return WindowResult(result.segments, result.seconds, language)


def test_windows_run_together_and_still_follow_the_language_in_order():
    numbers, recognizer = [*range(130), FRENCH, *range(200)], Bilingual()
    chunks = hear(engine_with(recognizer), tones(numbers), RATE, input_waiting=lambda: True)
    assert text_of(chunks) == expected(numbers)
    before = next(at for at, chunk in enumerate(chunks) if f"W{FRENCH}" in chunk.text)
    languages = [chunk.meta["language"] for chunk in chunks]
    assert (set(languages[:before]), set(languages[before:])) == ({"en"}, {"fr"})
    assert recognizer.most_running > 1


async def test_a_window_is_sent_while_later_input_has_yet_to_arrive():
    async def inputs():
        yield Chunk(audio=Audio(tones(range(70)), RATE))
        await asyncio.Event().wait()

    output = engine_with(Reader()).generate(Request(id="test"), inputs())
    assert (await anext(output)).text.startswith("W0 W1")
    await output.aclose()


async def test_an_urgent_job_waits_for_one_turn_of_a_backlog_which_does_not_starve(monkeypatch):
    clock, order = SimpleNamespace(monotonic=lambda: 2 * len(order)), []
    monkeypatch.setattr("omnistage_runtime.engines.asr.jobs.time", clock)

    def step(jobs):
        order.append(jobs[0].delay)
        return {jobs[0]: True}

    async def talk():
        for _ in range(8):
            await queue.run(Job(0))

    queue = JobQueue(step, lambda: None)
    await asyncio.gather(*(queue.run(Job(5)) for _ in range(9)), talk(), talk(), talk())
    busy = "".join(map(str, order)).rstrip("5")
    assert busy.count("5") >= 2
    assert "55" not in busy[:20]


@pytest.mark.parametrize(
    ("tokens", "words"),
    [
        ([" Don", "'t", " go", ",", ' "', "Ann", '."'], [" Don't", " go,", ' "Ann."']),
        ([" Qui", " ?", " Moi"], [" Qui ?", " Moi"]),
        (["你好", b"\xe4\xb8", b"\x96", "界", "。"], ["你好", "世", "界。"]),
        ([" 안녕", "하세요", " 3", ".", "5"], [" 안녕하세요", " 3.5"]),
    ],
)
def test_tokens_are_grouped_into_words(tokens, words):
    data = [each if isinstance(each, bytes) else each.encode() for each in tokens]
    assert [word.word for word in group_words([Token(0, each, 0) for each in data])] == words


def test_a_pause_belongs_to_neither_of_its_words():
    samples = np.concatenate([np.zeros(1000), tones([1]), np.zeros(1500), tones([2])])
    fitted = fit_to_speech([Word(0, 2.2, " a"), Word(2.2, 3.2, " b")], samples, RATE)
    times = [time for word in fitted for time in (word.start, word.end)]
    assert times == pytest.approx([1, 1.35, 3, 3.35], abs=0.03)
