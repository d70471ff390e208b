"""Greedy and in float32, the two stages say what the makers' package says."""

import asyncio
import math
import re

import numpy as np
import pytest
import torch

from omnistage_runtime.engines.tts.qwen.code2wav import TtsCode2Wav
from omnistage_runtime.engines.tts.qwen.talker import TtsTalker
from omnistage_runtime.inference.paged import policy
from omnistage_runtime.inference.speech import checkpoint
from tests.models.qwen_tts.cases import CASES
from tests.models.qwen_tts.stages import frames_of, wave_of
from tests.speech.driving import loaded

TOLERANCE = 1e-4
"""For each sample, of a full scale of 1."""


def assert_same_wave(wave, expected):
    assert 0.01 < expected.std() < 0.5, "the audio should be neither silent nor clipped"
    np.testing.assert_allclose(wave, expected, rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("name", CASES)
async def test_alone(pairs, makers, name, streamed):
    case, (frames, wave) = CASES[name], makers[name, streamed]
    pair = pairs[case.checkpoint]
    chunks = await pair.talk(case.text, case.params, streamed=streamed)
    assert frames_of(chunks) == frames
    assert_same_wave(wave_of(await pair.vocode(chunks)), wave)


@pytest.mark.parametrize("large", [False, True], ids=["one step at a time", "steps in a row"])
async def test_in_a_batch(pairs, makers, monkeypatch, large):
    if large:
        monkeypatch.setattr(policy, "LARGE_BATCH", 2)

    async def speak(name, streamed):
        case, (frames, wave) = CASES[name], makers[name, streamed]
        pair = pairs[case.checkpoint]
        chunks = await pair.talk(case.text, case.params, streamed=streamed)
        assert frames_of(chunks) == frames
        assert_same_wave(wave_of(await pair.vocode(chunks)), wave)

    await asyncio.gather(*(speak(name, streamed) for name in CASES for streamed in (False, True)))


@pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("name", ["instructions", "designed", "cloned, text beyond the clip"])
async def test_after_a_lost_replica(pairs, makers, name, streamed):
    case, (frames, wave) = CASES[name], makers[name, streamed]
    pair = pairs[case.checkpoint]
    chunks = await pair.talk(case.text, case.params, streamed=streamed)
    audio = await pair.vocode(chunks)
    for count in (1, 4, 25, len(chunks)):
        rest = await pair.talk(case.text, case.params, streamed=streamed, delivered=chunks[:count])
        assert frames_of(chunks[:count] + rest) == frames
    for count in (1, 4, len(audio)):
        rest = await pair.vocode(chunks, delivered=audio[:count])
        assert_same_wave(wave_of(audio[:count] + rest), wave)


CODEC_DECODER, CODEC_ENCODER = 114_323_137, 56_234_304


@pytest.mark.parametrize(
    ("variant", "size", "parameters"),
    [
        ("custom_voice", "1b7", 1_916_676_352),  # VoiceDesign has the same tensors
        ("base", "1b7", 1_928_677_440),
        ("base", "0b6", 914_643_008),
    ],
)
def test_the_engines_read_the_published_tensors(
    folders, makers, monkeypatch, variant, size, parameters
):
    """The numbers of parameters are those that the hub gives for the published files."""
    shapes, asked, meta = makers[variant, size], set(), torch.device("meta")

    def reader(stage, folder, prefix, subfolder):
        assert bool(subfolder) == (prefix in ("encoder.", "decoder."))
        return lambda key: asked.add(key) or torch.empty(shapes[key], device=meta)

    monkeypatch.setattr(checkpoint, "choose_device", lambda stage: meta)
    monkeypatch.setattr(checkpoint, "safetensors_reader", reader)
    for engine_class in (TtsTalker, TtsCode2Wav):
        loaded(engine_class, folders[variant, size])

    assert sum(map(math.prod, shapes.values())) == parameters + CODEC_DECODER + CODEC_ENCODER
    # The codec's halves each store a whole quantizer, and the encoder's has 32 codebooks.
    unused = r"decoder.*rvq_.*input_proj|encoder.*(output_proj|initialized)"
    unused += r"|encoder.*acoustic.*\.(1[5-9]|[23]\d)\."
    needed = {key for key in shapes if not re.match(unused, key)}
    assert asked == {key for key in needed if variant == "base" or not key.startswith("encoder.")}
