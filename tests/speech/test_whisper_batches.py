"""Whisper's batched passes against transformers' own, on a small checkpoint with random weights."""

import asyncio

import numpy as np
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from omnistage_runtime import Audio, Chunk, RequestError
from omnistage_runtime.engines.asr.engine import TransformersAsr
from omnistage_runtime.engines.asr.recognizer import DecodeOptions
from omnistage_runtime.engines.asr.whisper.alignment import first_frames
from omnistage_runtime.engines.asr.whisper.decoder import BatchDecoder, DecodeJob, Generation
from omnistage_runtime.engines.asr.whisper.encoder import MIN_CLIP_FRAMES, WhisperEncoder
from omnistage_runtime.engines.asr.whisper.network import WhisperNetwork
from omnistage_runtime.engines.asr.whisper.vocabulary import Vocabulary
from tests.speech.driving import loaded
from tests.speech.listening import RATE, listen, segments_of
from tests.speech.whisper_checkpoints import SMALL, write_whisper


def bursts(seconds, seed=0):
    times = np.arange(int(seconds * RATE)) / RATE
    noise = np.random.default_rng(seed).normal(0, 0.1, len(times))
    return (noise * np.sin((9 + seed) * times) ** 2).astype("f4")


class Whisper:
    def __init__(self, folder, **place):
        self.model = transformers.WhisperForConditionalGeneration.from_pretrained(folder, **place)
        processor = transformers.WhisperProcessor.from_pretrained(folder)
        self.extractor = processor.feature_extractor
        self.network = WhisperNetwork(self.model, self.extractor)
        self.vocabulary = Vocabulary(self.model, processor.tokenizer)
        self.encoder = WhisperEncoder(self.network, self.extractor, self.vocabulary, 3000)

    def job(self, number, frames=1500, temperature=0):
        """Jobs differ in their audio, their prompt, their length and whether they are timed."""
        words, timed = self.vocabulary, number % 3 > 0
        prefix = [*range(300, 300 + 3 * number), words.start, *[words.no_timestamps] * (not timed)]
        generation = Generation(
            prefix=prefix,
            max_length=len(prefix) + 6 + 7 * (number % 4),
            timestamps=timed,
            temperature=temperature,
            seed=number,
        )
        return DecodeJob(
            self.encoder.encode([bursts(2, number)], [frames])[0].frames, generation, 0
        )

    def decode(self, jobs, rows, as_on_a_gpu=False):
        """Admits each job as soon as a row is free."""
        decoder, waiting, results = BatchDecoder(self.network, self.vocabulary, rows), [*jobs], {}
        decoder._on_cpu = not as_on_a_gpu
        while waiting or decoder.jobs:
            if admitted := waiting[: min(2, rows - len(decoder.jobs))]:
                decoder.admit(admitted)
                del waiting[: len(admitted)]
            results |= decoder.advance()
        return [results[job] for job in jobs]

    def stock_decode(self, job):
        words, tokens, logprobs = self.vocabulary, [*job.generation.prefix], []
        config = self.model.generation_config
        rules = transformers.WhisperTimeStampLogitsProcessor(config, begin_index=len(tokens))
        while len(tokens) < job.generation.max_length and tokens[-1] != words.end:
            ids = torch.tensor([tokens])
            output = self.model(encoder_outputs=(job.encoded[None],), decoder_input_ids=ids)
            logits = output.logits[:, -1]
            logits[
                :, words.end + 1 : words.first_timestamp if job.generation.timestamps else None
            ] = -torch.inf
            best = (rules(ids, logits) if job.generation.timestamps else logits).log_softmax(-1)[0]
            tokens.append(int(best.argmax()))
            logprobs.append(float(best.max()))
        return [t for t in tokens[len(job.generation.prefix) :] if t != words.end], logprobs


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return Whisper(write_whisper(tmp_path_factory.mktemp("whisper"), **SMALL))


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def test_the_encoder_and_the_first_logits_match_transformers(whisper):
    clips, start = [bursts(2), bursts(30, 1) / 100], whisper.vocabulary.start
    features = whisper.extractor(clips, sampling_rate=RATE, return_tensors="pt").input_features
    stock = whisper.model(features, decoder_input_ids=torch.full((2, 1), start))
    encodings, words = whisper.encoder.encode(clips, [1500, 1500]), whisper.vocabulary
    for each, frames, [logits] in zip(
        encodings, stock.encoder_last_hidden_state, stock.logits, strict=True
    ):
        torch.testing.assert_close(each.frames, frames, atol=2e-3, rtol=0)
        languages = logits[list(words.languages.values())]
        np.testing.assert_allclose(each.language_logits, languages, atol=2e-3)
        assert each.no_speech == pytest.approx(float(logits.softmax(-1)[words.no_speech]), rel=5e-3)


def assert_same_encoding(found, expected, tolerance):
    torch.testing.assert_close(found.frames, expected.frames, atol=tolerance, rtol=0)
    np.testing.assert_allclose(found.language_logits, expected.language_logits, atol=tolerance)


CLIPS = [bursts(3, 1), bursts(1) / 100, bursts(1) * 1e30, bursts(0.01), bursts(2, 2)]
CLIP_FRAMES = [150, 100, 50, 1, 100]
OVERFLOWING = 2


@pytest.mark.parametrize("padded", [False, True])
def test_a_clip_is_encoded_as_if_it_were_alone(whisper, monkeypatch, padded):
    alone = [whisper.encoder.encode([x], [n])[0] for x, n in zip(CLIPS, CLIP_FRAMES, strict=True)]
    monkeypatch.setattr(whisper.encoder, "_padded", padded)
    for index, found in enumerate(whisper.encoder.encode(CLIPS, CLIP_FRAMES)):
        if index != OVERFLOWING:
            assert_same_encoding(found, alone[index], 1e-3)


@pytest.mark.parametrize("padded", [False, True])
def test_a_pass_can_be_full_of_the_shortest_clips(whisper, monkeypatch, padded):
    clip, count = bursts(0.01), 3000 // MIN_CLIP_FRAMES
    [alone] = whisper.encoder.encode([clip], [1])
    monkeypatch.setattr(whisper.encoder, "_padded", padded)
    for found in whisper.encoder.encode([clip] * count, [1] * count):
        assert_same_encoding(found, alone, 1e-3)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_the_encoders_graphs_give_what_plain_attention_gives(tmp_path):
    folder = write_whisper(tmp_path, script_tokens=20, **SMALL)
    encoder = Whisper(folder, dtype=torch.float16, device_map="cuda").encoder
    encoder.capture()
    clips, frames = [*CLIPS, bursts(30)], [*CLIP_FRAMES, 1500]
    graphed = encoder.encode(clips, frames)
    assert len(encoder._graphs._graphs) == 6
    encoder._graphs = None
    for index, expected in enumerate(encoder.encode(clips, frames)):
        if index != OVERFLOWING:
            assert_same_encoding(graphed[index], expected, 2e-2)


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_windows_that_join_and_leave_a_batch_decode_as_transformers_does(whisper, as_on_a_gpu):
    frames = [1500] * 6 if as_on_a_gpu else [1500, 200, 350] * 2
    jobs = [whisper.job(number, count) for number, count in enumerate(frames)]
    hypotheses = whisper.decode(jobs, 4, as_on_a_gpu)
    for job, hypothesis in zip(jobs, hypotheses, strict=True):
        tokens, logprobs = whisper.stock_decode(job)
        assert hypothesis.tokens == tokens
        assert hypothesis.logprobs == pytest.approx(logprobs, abs=2e-3)
    stamps = [sum(t > whisper.vocabulary.end for t in each.tokens) for each in hypotheses]
    assert max(stamps) >= 3  # so the rules for pairs of timestamps were used


def test_sampling_depends_on_the_seed_and_not_on_the_batch(whisper):
    jobs = [whisper.job(number, 200, temperature=number % 2) for number in range(4)]
    alone, together = ([each.tokens for each in whisper.decode(jobs, rows)] for rows in (1, 4))
    assert alone == together
    assert alone[3] != whisper.decode([whisper.job(3, 200)], 1)[0].tokens


def test_a_step_for_a_gpu_can_be_captured_as_a_graph(whisper):
    """A graph can neither read a value on the host, nor copy one from there."""
    operations = set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            operations.add(operation.overloadpacket.__name__)
            return operation(*args, **kwargs or {})

    decoder = BatchDecoder(whisper.network, whisper.vocabulary, 2)
    decoder._on_cpu, rows = False, torch.arange(2)
    decoder.admit([whisper.job(1)])
    with Recorder():
        decoder._step(rows, samples=True)
    assert "searchsorted" in operations
    assert not operations & {"_local_scalar_dense", "is_nonzero", "item", "nonzero", "lift_fresh"}


def test_time_warping_finds_where_each_row_starts():
    attention = np.random.default_rng(0).normal(-1, 0.2, (4, 40))
    for row, (start, end) in enumerate([(0, 3), (3, 20), (20, 21), (21, 40)]):
        attention[row, start:end] += 3
    assert first_frames(attention) == [0, 3, 20, 21]
    assert first_frames(np.zeros((3, 1))) == [0, 0, 0]


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = write_whisper(tmp_path_factory.mktemp("scripted"), script_tokens=20, **SMALL)
    return loaded(TransformersAsr, folder)


async def test_requests_and_their_windows_share_a_batch_and_a_cancelled_one_leaves_it(
    engine, monkeypatch
):
    sizes, advance = [], BatchDecoder.advance
    monkeypatch.setattr(BatchDecoder, "advance", lambda d: sizes.append(len(d.jobs)) or advance(d))
    monkeypatch.setattr("omnistage_runtime.engines.asr.whisper.decoder.STEPS_PER_SYNC", 1)
    monkeypatch.setattr("omnistage_runtime.engines.asr.jobs.BATCHING_SECONDS", 600)
    long, params = [Chunk(audio=Audio(bursts(70), RATE))], {"language": "en"}
    loop, working = asyncio.get_running_loop(), asyncio.Event()

    def progress(_):
        loop.call_soon_threadsafe(working.set)

    cancelled = asyncio.create_task(listen(engine, long, params=params, progress=progress))
    await working.wait()
    cancelled.cancel()
    first, second = await asyncio.gather(*(listen(engine, long, params=params) for _ in range(2)))
    assert [len(segment.tokens) for segment in segments_of(first)] == [20] * 3
    assert [chunk.text for chunk in first] == [chunk.text for chunk in second]
    assert max(sizes) > 1
    assert not engine._progress


@pytest.mark.parametrize(
    ("params", "code"),
    [
        *(({"language": name}, "no") for name in ("nb", "nb-NO", "NOR", "Norwegian")),
        *(({"language": name}, "tl") for name in ("fil", "fil_PH")),
        ({"language": "iw"}, "he"),
        ({"language": "zh-Hant-TW"}, "zh"),
        ({"language": "ger"}, "de"),
        ({"language": "auto"}, "en"),
        ({"languages": "fil"}, "tl"),
        ({"languages": ["de", "en-GB", "klingon"]}, "en"),
    ],
)
async def test_a_language_has_many_names(engine, params, code):
    [chunk] = await listen(engine, [Chunk(audio=Audio(bursts(1), RATE))], params=params)
    assert (chunk.meta["language"], chunk.meta.get("ignored")) == (code, None)


async def test_languages_limit_detection_and_are_only_a_hint(engine):
    clip = [Chunk(audio=Audio(bursts(1), RATE))]
    [limited] = await listen(engine, clip, params={"languages": ["de", "fr"]})
    assert limited.meta["language"] in ("de", "fr")
    [unknown] = await listen(engine, clip, params={"languages": ["klingon"]})
    assert (unknown.meta["language"], unknown.meta["ignored"]) == ("en", ["languages"])
    with pytest.raises(RequestError, match="'klingon' is not one of this model's"):
        await listen(engine, clip, params={"language": "klingon"})


def test_long_keywords_and_a_long_prompt_share_the_room_for_hints(engine):
    decoding = DecodeOptions(keywords=["Kay"] * 300, prompt="p" * 999 + " end")
    prefix = engine.recognizer._prefix(decoding, "en", [])
    text = b"".join(map(engine.recognizer._vocabulary.data, prefix))
    assert (text[:9], text[-5:], len(text)) == (b" Kay, Kay", b"p end", 223)
