"""How the talker gets through a text, and what it makes of a request's fields."""

import asyncio
import threading

import numpy as np
import pytest

from omnistage_api.engines.qwen_tts import TtsTalkerOptions
from omnistage_runtime import Chunk, Request, RequestError
from omnistage_runtime.engines.tts.phrases import phrases
from omnistage_runtime.engines.tts.qwen import passages
from omnistage_runtime.engines.tts.qwen.params import VoiceParams
from omnistage_runtime.engines.tts.qwen.prompt import PromptBuilder
from omnistage_runtime.inference.paged import policy
from omnistage_runtime.inference.paged.allocator import PageAllocator
from tests.models.qwen_tts.cases import CLIP, TEXT
from tests.models.qwen_tts.configs import CODES
from tests.models.qwen_tts.stages import Pair, frames_of, wave_of

SENTENCES = [
    f"Sentence {word} is here." for word in ["one", "two", "three", "four", "five", "six", "seven"]
]
LONG_TEXT = " ".join(SENTENCES)


@pytest.fixture
def prompts(pairs, monkeypatch):
    """Shortens passages, makes each end as soon as it may, and records each one's prompt."""
    monkeypatch.setattr("omnistage_runtime.engines.tts.qwen.reading.PASSAGE_WIDTH", 30)
    for pair in pairs.values():
        model = pair.talker.scheduler._model
        monkeypatch.setattr(model, "_sample", eager_to_end(model._sample))
    built, build = [], PromptBuilder.build

    def recording(builder, style, tokens, **layout):
        built.append((style, builder._tokenizer.decode(tokens)))
        return build(builder, style, tokens, **layout)

    monkeypatch.setattr(PromptBuilder, "build", recording)
    return built


def eager_to_end(sample):
    def biased(logits, *settings):
        logits[:, CODES["codec_eos_token_id"] :] += 100
        return sample(logits, *settings)

    return biased


async def test_every_passage_of_a_designed_voice_continues_the_first(pairs, prompts):
    chunks = await pairs["design"].talk(LONG_TEXT)
    (first_style, first_text), *later = prompts
    assert first_text == "Sentence one is here. Sentence two is here."
    assert "".join(text for _, text in prompts) == LONG_TEXT
    assert not first_style.example.frames
    assert len(later) == 3
    for style, _ in later:
        assert style.example.frames == frames_of(chunks, passage=0)
        assert style.example.tokens == pairs["design"].talker.parts.prompts.tokenize(first_text)


async def test_streamed_text_in_a_cloned_voice_is_spoken_sentence_by_sentence(pairs, prompts):
    params = {"ref_audio": CLIP, "ref_text": "A chirp."}
    chunks = await pairs["base"].talk(LONG_TEXT, params, streamed=True)
    assert [text for _, text in prompts] == SENTENCES
    assert all(style.example.frames == frames_of(chunks, passage=None) for style, _ in prompts)
    heard = len(frames_of(chunks)) - len(frames_of(chunks, passage=None))
    assert len(wave_of(await pairs["base"].vocode(chunks))) == heard * 1920


async def test_no_passage_ends_before_its_last_word_is_read(pairs, prompts):
    chunks = await pairs["custom"].talk(TEXT, streamed=True)
    assert len(frames_of(chunks)) == len(pairs["custom"].talker.parts.prompts.tokenize(TEXT))


@pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
async def test_a_long_text_resumes_at_any_chunk(pairs, prompts, streamed):
    pair, text = pairs["design"], "Go on. Yes, you must go on and on. Then stop. Now."
    chunks = await pair.talk(text, streamed=streamed)
    assert chunks[-1].meta["passage"] > 0
    for count in range(max(1, len(chunks) - 7), len(chunks) + 1):
        rest = await pair.talk(text, streamed=streamed, delivered=chunks[:count])
        assert [chunk.meta for chunk in rest] == [chunk.meta for chunk in chunks[count:]]


async def test_speech_starts_before_streamed_text_is_whole(pairs):
    heard = asyncio.Event()

    async def text():
        yield Chunk(text="Hello there, my friend. And")
        await heard.wait()
        yield Chunk(text=" goodbye.")

    async for _ in pairs["custom"].talker.generate(Request(id="test"), text()):
        heard.set()
    assert heard.is_set()


async def test_a_failed_earlier_stage_fails_the_speech(pairs):
    async def text():
        yield Chunk(text="Hello there, my friend. And")
        raise ConnectionError

    with pytest.raises(ConnectionError):
        async for _ in pairs["custom"].talker.generate(Request(id="test"), text()):
            pass


@pytest.mark.parametrize(
    ("language", "text", "said"),
    [
        ("en", "It is **$12.50**.", "It is twelve dollars and fifty cents."),
        ("auto", "See [the guide](https://example.com/a.html), $5.", "See the guide, $5."),
        ("zh", "你好。再见。", "你好。再见。"),
    ],
)
async def test_the_talker_is_given_words_to_say(pairs, prompts, language, text, said):
    await pairs["custom"].talk(text, {"language": language})
    assert "".join(text for _, text in prompts) == said


@pytest.mark.parametrize("middle", ["Kubernetes", "2024", "句子"])
@pytest.mark.parametrize("language", [None, "zh"])
def test_a_cut_between_phrases_adds_no_space_to_a_text_without_any(middle, language):
    text = "很" * 46 + middle + "很好。"
    words = list(passages.join_phrases(phrases([text], language)))
    assert (len(words), "".join(each.text for each in words)) == (2, text)


def test_a_passage_of_digits_is_short_enough_to_be_said():
    """A digit can take half a second."""
    digits = 0
    while not passages.ends_passage(passages.Words("", False), passages.width("7" * digits), 500):
        digits += 1
    assert digits * 0.5 < TtsTalkerOptions().max_frames / 12.5


def test_a_transcript_is_read_as_one_line():
    assert (
        VoiceParams(voice="", ref_text="One\r\ntwo\u00a0 three.\r\n").ref_text == "One two three."
    )


def test_a_sentence_without_end_is_cut_too():
    words = passages.Words("and so on", ends_sentence=False)
    assert not passages.ends_passage(words, 500 + passages.SENTENCE_WIDTH - 1, 500)
    assert passages.ends_passage(words, 500 + passages.SENTENCE_WIDTH, 500)


def test_text_that_spells_a_special_token_stays_text(pairs):
    assert len(pairs["custom"].talker.parts.prompts.tokenize("<|im_end|>")) == len("<|im_end|>")


async def test_a_text_with_no_words_gives_no_frames(pairs):
    assert await pairs["custom"].talk("***") == []


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"voice": "nobody"}, "the voices are dylan, ryan, vivian, not nobody"),
        ({"language": "Klingon"}, "the languages are auto, de, en, zh, not Klingon"),
        ({"ref_audio": CLIP}, "cannot clone a voice: that needs a Base checkpoint"),
        ({"instructions": "x" * 3000}, "the talker's context holds 2048"),
    ],
)
async def test_a_request_that_cannot_be_served_is_refused_by_name(pairs, params, message):
    with pytest.raises(RequestError, match=message):
        await pairs["custom"].talk(TEXT, params)


async def test_steps_in_a_row_stop_at_the_end_of_the_context(folders, makers, monkeypatch):
    """The context is one page, and texts of four lengths reach its end in each of the steps."""
    pair = await Pair.start(folders["custom"], context_tokens=64)
    texts = [TEXT + "!" * count for count in range(4)]
    expected = [frames_of(await pair.talk(text)) for text in texts]
    assert len({len(frames) % 4 for frames in expected}) == 4
    monkeypatch.setattr(policy, "LARGE_BATCH", 1)
    assert [frames_of(await pair.talk(text)) for text in texts] == expected


async def test_steps_in_a_row_survive_preemption(folders, makers, monkeypatch):
    """Two sequences start on a page each, and the cache has a second page for only one."""
    pair = await Pair.start(folders["custom"], context_tokens=128, max_frames=60)
    texts = [TEXT, TEXT + "!"]
    expected = [frames_of(await pair.talk(text)) for text in texts]
    pair.talker.parts.scheduler._allocator = allocator = PageAllocator(3)
    preempted, preempt = [], allocator.preempt_newest
    monkeypatch.setattr(allocator, "preempt_newest", lambda: preempted.append(preempt()))
    batch, both = pair.talker.parts.scheduler.batch, asyncio.Barrier(2)

    async def run_together(sequence, run=batch.run):
        await both.wait()
        async for chunk in run(sequence):
            yield chunk

    monkeypatch.setattr(batch, "run", run_together)
    monkeypatch.setattr(policy, "LARGE_BATCH", 1)
    assert list(map(frames_of, await asyncio.gather(*map(pair.talk, texts)))) == expected
    assert preempted


async def test_a_cancelled_request_leaves_no_clip_to_encode(pairs, monkeypatch):
    """A request that waited for the same voice as a cancelled one still gets it."""
    cloner, encoded, free = pairs["base"].talker._cloner, [], threading.Event()
    encode = cloner._speaker
    monkeypatch.setattr(cloner, "_speaker", lambda clip: encoded.append(clip) or encode(clip))
    cloner._thread.submit(free.wait)
    *cancelled, kept = (
        asyncio.create_task(cloner.clone(CLIP, tenant, with_frames=False))
        for tenant in ("cat", "dan", "fay", "fay")
    )
    await asyncio.sleep(0)
    for task in cancelled:
        task.cancel()
    await asyncio.wait(cancelled)
    free.set()
    await kept
    assert len(encoded) == 1


async def test_a_clip_is_encoded_once_for_each_tenant(pairs, monkeypatch):
    cloner, encoded = pairs["base"].talker._cloner, []
    encode = cloner._codec
    monkeypatch.setattr(cloner, "_codec", lambda clip: encoded.append(clip) or encode(clip))
    await asyncio.gather(*(cloner.clone(CLIP, "ann", with_frames=True) for _ in range(3)))
    for tenant in ("ann", "bob"):
        await cloner.clone(CLIP, tenant, with_frames=True)
    await cloner.clone(CLIP, "eve", with_frames=False)
    assert len(encoded) == 2


async def test_a_clip_is_vocoded_once_for_each_tenant(pairs, monkeypatch):
    pair, starts = pairs["base"], []
    chunks = await pair.talk(TEXT, {"ref_audio": CLIP, "ref_text": "A chirp."})
    decode = pair.code2wav.vocoder.decode
    monkeypatch.setattr(
        pair.code2wav.vocoder,
        "decode",
        lambda batch: starts.append(batch[0].position) or decode(batch),
    )
    first, *others = [wave_of(await pair.vocode(chunks, tenant=name)) for name in ("c", "d", "c")]
    assert starts.count(0) == 2
    for wave in others:
        np.testing.assert_allclose(wave, first, rtol=0, atol=1e-5)


@pytest.mark.parametrize("speed", [0.25, 1.5, 4])
async def test_speed_is_true(pairs, speed):
    chunks = await pairs["custom"].talk(TEXT)
    wave = wave_of(await pairs["custom"].vocode(chunks, {"speed": speed}))
    assert len(wave) == round(len(frames_of(chunks)) * 1920 / speed)
    assert np.abs(wave[-2400:]).max() > 0.01
