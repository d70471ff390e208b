import asyncio
from types import SimpleNamespace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from omnistage_runtime import Chunk, Request
from omnistage_runtime.engines.qwen_omni.code2wav import Code2Wav
from omnistage_runtime.engines.qwen_omni.vocoders import flow_matching
from omnistage_runtime.inference.speech import causal_vocoder, vocoder_engine
from tests.qwen.stages import DEVICES, run, start, stream, wave_of

PLAIN = Request(id="test")


def draw_codes(family, frames):
    shape = 4 if family.stock.is_qwen3 else 1, frames
    return torch.randint(64, shape, generator=torch.Generator().manual_seed(frames))


def frames_of(codes, cut_off=False, voice=0):
    last = codes.shape[1] - 1
    return [
        Chunk(meta={"codes": frame, "voice": voice, "cut_off": cut_off and index == last})
        for index, frame in enumerate(codes.T.tolist())
    ]


async def test_qwen3_chunks_grow_and_join_into_a_single_pass(qwen3):
    batch = [draw_codes(qwen3, frames) for frames in (60, 1, 4, 29)]
    code2wav = qwen3.split.code2wav
    answers = await asyncio.gather(*(run(code2wav, PLAIN, frames_of(codes)) for codes in batch))
    assert [chunk.meta["frames"] for chunk in answers[0]] == [2, 3, 5, 9, 17, 33, 58, 60]
    for codes, chunks in zip(batch, answers, strict=True):
        assert len(wave_of(chunks)) == 1920 * codes.shape[1] - 555
        whole = qwen3.stock.vocode(codes, qwen3.voice, 0)
        torch.testing.assert_close(wave_of(chunks), whole, atol=1e-4, rtol=0)


async def test_frames_that_come_barely_faster_than_speech_cause_no_underrun(qwen3, monkeypatch):
    code2wav, codes = qwen3.split.code2wav, draw_codes(qwen3, 40)
    clock = SimpleNamespace(now=1000.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(vocoder_engine, "time", clock)
    monkeypatch.setattr(code2wav, "paced", True)

    async def slowly():
        for chunk in frames_of(codes):
            clock.now += 0.07
            yield chunk

    chunks, played_until = [], None
    async for chunk in code2wav.generate(PLAIN, slowly()):
        assert played_until is None or clock.now < played_until
        played_until = (played_until or clock.now) + chunk.audio.seconds
        chunks.append(chunk)
    assert_as_one_pass(qwen3, codes, chunks)


async def test_qwen2_5_windows_stay_close_to_a_single_pass(qwen2_5):
    codes = draw_codes(qwen2_5, 110)
    requests = [Request(id="test", seed=seed) for seed in (3, 4)]
    code2wav = qwen2_5.split.code2wav
    answers = await asyncio.gather(*(run(code2wav, r, frames_of(codes)) for r in requests))
    assert [chunk.meta["frames"] for chunk in answers[0]] == [12, 24, 48, 110]
    wholes = [qwen2_5.stock.vocode(codes, qwen2_5.voice, request.seed) for request in requests]
    assert (wholes[0] - wholes[1]).abs().max() > 0.05
    for chunks, whole in zip(answers, wholes, strict=True):
        torch.testing.assert_close(wave_of(chunks), whole, atol=1e-3, rtol=0)


async def test_the_first_chunk_does_not_wait_for_the_rest(family):
    taken = 0

    async def counted():
        nonlocal taken
        for chunk in frames_of(draw_codes(family, 100)):
            taken += 1
            yield chunk

    chunks = family.split.code2wav.generate(PLAIN, counted())
    first = await anext(chunks)
    await chunks.aclose()
    assert len(first.audio.samples) in (2 * 1920 - 555, 12 * 480)
    assert taken == first.meta["frames"] + family.split.code2wav.vocoder.lookahead


async def test_lost_speech_goes_on_after_any_chunk(family):
    code2wav, frames = family.split.code2wav, frames_of(draw_codes(family, 40), cut_off=True)
    whole = await run(code2wav, PLAIN, frames)
    assert [chunk.meta.get("finish_reason") for chunk in whole[-2:]] == [None, "length"]
    for count in (1, len(whole)):
        rest = await run(code2wav, Request(id="test", delivered=whole[:count]), frames)
        assert torch.equal(wave_of(whole[:count] + rest), wave_of(whole))


async def test_chunk_lengths_follow_the_options(qwen3):
    code2wav = start(Code2Wav, qwen3.folder, first_chunk_seconds=0.01, chunk_seconds=0.25)
    chunks = await run(code2wav, PLAIN, frames_of(draw_codes(qwen3, 10)))
    assert [chunk.meta["frames"] for chunk in chunks] == [1, 2, 3, 5, 8, 10]


def assert_as_one_pass(family, codes, chunks, seed=0, voice=None):
    whole = family.stock.vocode(codes, voice or family.voice, seed)
    torch.testing.assert_close(wave_of(chunks), whole, atol=1e-4, rtol=0)


async def test_qwen3_rebuilds_its_state_from_the_latest_codes_alone(qwen3):
    code2wav, codes = qwen3.split.code2wav, draw_codes(qwen3, 90)
    whole = await run(code2wav, PLAIN, frames_of(codes))
    assert whole[-2].meta["frames"] == 83 > 2 * code2wav.vocoder.context
    codes_with_another_start = torch.cat([63 - codes[:, :40], codes[:, 40:]], 1)
    resumed = Request(id="test", delivered=whole[:-1])
    rest = await run(code2wav, resumed, frames_of(codes_with_another_start))
    assert_as_one_pass(qwen3, codes, whole[:-1] + rest)


async def test_a_chunk_of_any_length_is_one_pass(family):
    code2wav = start(Code2Wav, family.folder, first_chunk_seconds=3600, chunk_seconds=3600)
    batch = [(draw_codes(family, 70), 0), (draw_codes(family, 13), 1)]
    answers = await asyncio.gather(
        *(run(code2wav, PLAIN, frames_of(codes, voice=voice)) for codes, voice in batch)
    )
    for (codes, voice), chunks in zip(batch, answers, strict=True):
        assert len(chunks) == 1
        assert_as_one_pass(family, codes, chunks, voice=[family.voice, family.other_voice][voice])


async def test_a_slot_keeps_nothing_of_a_cancelled_stream(qwen3):
    code2wav = start(Code2Wav, qwen3.folder, slots=1)
    cancelled = code2wav.generate(PLAIN, stream(frames_of(draw_codes(qwen3, 9))))
    await anext(cancelled)
    codes = draw_codes(qwen3, 8)
    waiting = asyncio.create_task(run(code2wav, PLAIN, frames_of(codes)))
    await anext(cancelled)
    for part in code2wav.vocoder._state:
        for tensor in part:
            tensor.fill_(torch.nan)
    await cancelled.aclose()
    assert_as_one_pass(qwen3, codes, await waiting)


async def test_a_batch_that_fails_at_its_end_is_retried_with_the_same_result(qwen3, monkeypatch):
    code2wav, failures = qwen3.split.code2wav, []

    def failing(batch, decode=code2wav.vocoder.decode):
        waves = decode(batch)
        if len(batch) > 1:
            failures.append(batch)
            raise torch.OutOfMemoryError
        return waves

    monkeypatch.setattr(code2wav.vocoder, "decode", failing)
    batch = [draw_codes(qwen3, frames) for frames in (40, 41)]
    answers = await asyncio.gather(*(run(code2wav, PLAIN, frames_of(codes)) for codes in batch))
    assert len(failures) > 3
    for codes, chunks in zip(batch, answers, strict=True):
        assert_as_one_pass(qwen3, codes, chunks)


async def test_a_first_chunk_overtakes_streams_that_are_ahead(qwen3, monkeypatch):
    code2wav, order = qwen3.split.code2wav, []
    monkeypatch.setattr(code2wav.vocoder, "cost", lambda stream: 1)
    monkeypatch.setattr(vocoder_engine, "time", SimpleNamespace(monotonic=lambda: 1000.0))
    ahead, urgent, new = (
        code2wav.generate(PLAIN, stream(frames_of(draw_codes(qwen3, 20)))) for _ in range(3)
    )
    for chunks in [ahead] * 4 + [urgent]:
        await anext(chunks)

    async def listen(chunks):
        await anext(chunks)
        order.append(chunks)
        await chunks.aclose()

    await asyncio.gather(*map(listen, [ahead, new, urgent]))
    assert order == [urgent, new, ahead]


def test_the_state_is_claimed_at_load_and_allocated_later(qwen3):
    few, many = (start(Code2Wav, qwen3.folder, slots=slots) for slots in (1, 128))
    assert "_state" not in vars(many.vocoder)
    sizes = [sum(t.nbytes for part in each.vocoder._state for t in part) for each in (few, many)]
    assert many.config.working_bytes - few.config.working_bytes == sizes[1] - sizes[0] > 0


class Traced:
    """Like a CUDA graph, it repeats the operations of its first call with each shape."""

    def __init__(self, function):
        self.function, self.graphs = function, {}

    def __call__(self, *inputs):
        if inputs[0].shape not in self.graphs:
            graph = self.graphs[inputs[0].shape] = make_fx(lambda *x: self.function(*x))(*inputs)
            assert "lift_fresh" not in graph.code  # a tensor made on the host within the step
        return self.graphs[inputs[0].shape](*inputs)


@pytest.mark.skipif(DEVICES, reason="a GPU runs every test with real graphs")
async def test_a_graph_from_warm_up_serves_padded_batches_of_other_streams(family, monkeypatch):
    code2wav = family.split.code2wav
    vocoder = code2wav.vocoder
    if family.stock.is_qwen3:
        traced = Traced(vocoder._forward)
        monkeypatch.setattr(vocoder, "_graphed", traced)
        monkeypatch.setattr(vocoder, "_graph_frames", [8])
    else:
        traced = Traced(vocoder._dit._step)
        monkeypatch.setattr(vocoder._dit, "_graphed", traced)
        monkeypatch.setattr(vocoder, "_graph_blocks", [4])
    await code2wav.warm_up()
    batch = [draw_codes(family, frames) for frames in (13, 4)]
    answers = await asyncio.gather(*(run(code2wav, PLAIN, frames_of(codes)) for codes in batch))
    assert len(traced.graphs) == 1
    for codes, chunks in zip(batch, answers, strict=True):
        assert_as_one_pass(family, codes, chunks)


@pytest.mark.skipif(not DEVICES, reason="needs a CUDA device")
def test_on_a_gpu_every_batch_had_a_graph_from_warm_up(qwen3, qwen2_5):
    sizes = [size for size in causal_vocoder.GRAPH_FRAMES if size <= causal_vocoder.BATCH_FRAMES]
    assert [rows[0] for (rows,) in qwen3.split.code2wav.vocoder._graphed._graphs] == sizes
    vocoder = qwen2_5.split.code2wav.vocoder
    for runner in (vocoder._dit._graphed, vocoder._graphed_bigvgan):
        assert len(runner._graphs) == len(flow_matching.GRAPH_BLOCKS)
