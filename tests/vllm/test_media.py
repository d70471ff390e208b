"""Audio and images into a chat model on real vLLM: a small Qwen2.5-Omni with random weights."""

import json
from unittest.mock import patch

import numpy as np
import openai
import pytest
import torch
import transformers
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from omnistage_runtime import Audio
from omnistage_runtime.engines.qwen_omni.stock import Stock
from tests.qwen import checkpoints
from tests.qwen.client import as_sent
from tests.qwen.stages import TOKENS, clip, picture, text, user
from tests.serving import omnimodel, serving

pytestmark = pytest.mark.timeout(900)

NOISE = np.random.default_rng(0).integers(-9999, 9999, 19_744).astype(np.float32) / 32768
PROMPTS = {
    "audio": [user(clip(1.234), text("What is this?"))],
    "as long": [user({"type": "audio", "audio": Audio(NOISE, 16_000)}, text("What is this?"))],
    "image": [user(text("Look:"), picture(56, 112))],
    "two clips": [user(clip(0.3), text("and"), clip(0.5))],
    "conversation": [
        user(picture(140, 56), clip(0.7), text("One")),
        {"role": "assistant", "content": "I see."},
        user(picture(112, 56), text("Two")),
    ],
}
"""The images need no resizing, which vLLM and the reference do with different libraries."""
ONE_HEAD = {"hidden_size": 64, "head_dim": 64, "num_attention_heads": 1, "num_key_value_heads": 1}
ONE_HEAD["rope_parameters"] = checkpoints.ROPE | {"mrope_section": [16, 8, 8]}
"""vLLM's attention kernels exist only for the usual sizes of a head."""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    def widened(*, real=transformers.Qwen2_5OmniConfig, **parts):
        thinker, width = parts["thinker_config"], ONE_HEAD["hidden_size"]
        thinker["text_config"] |= ONE_HEAD
        thinker["audio_config"]["output_dim"] = thinker["vision_config"]["out_hidden_size"] = width
        parts["talker_config"]["embedding_size"] = width
        return real(**parts)

    with patch.object(checkpoints.transformers, "Qwen2_5OmniConfig", widened):
        folder = checkpoints.write_qwen2_5(tmp_path_factory.mktemp("qwen"))
    # Newer releases normalize an image only if this file says how, as the published one does.
    file = folder / "preprocessor_config.json"
    statistics = {"image_mean": OPENAI_CLIP_MEAN, "image_std": OPENAI_CLIP_STD}
    file.write_text(json.dumps(json.loads(file.read_text()) | statistics))
    return folder


@pytest.fixture(scope="module")
def client(vllm_python, quick_start, folder):
    options = {"audio": True, "images": True, "repetition_penalty": 1, "max_model_len": 1024}
    options |= {"skip_mm_profiling": True, "kv_cache_memory_bytes": 2**22}
    manifest = omnimodel({"name": "think", "engine": "vllm", "options": options}, model=str(folder))
    with (
        serving(manifest, python=vllm_python, env=quick_start, timeout=600) as server,
        openai.OpenAI(base_url=server.base_url, api_key="none", max_retries=0) as client,
    ):
        yield client


def ask(client, turns):
    return client.chat.completions.create(
        model="test", messages=[*map(as_sent, turns)], max_tokens=TOKENS, temperature=0
    )


def test_each_prompt_is_answered_as_by_stock_transformers(client, folder):
    stock = Stock(folder, torch.float32)
    stock._voice_prompt = None  # A random model would hardly notice a clip after that long text.
    tokenizer = stock.processor.tokenizer
    expected = {
        name: tokenizer.decode(stock.generate(turns, "chelsie", TOKENS, 2).tokens)
        for name, turns in PROMPTS.items()
    }
    answers = {name: ask(client, PROMPTS[name]).choices[0].message.content for name in PROMPTS}
    # An answer that is cut off inside a character ends before that character.
    assert answers == {name: each.rstrip("\ufffd") for name, each in expected.items()}
    assert len(set(answers.values())) == len(PROMPTS)


def test_a_clip_is_as_long_to_the_model_at_any_sample_rate(client):
    usages = (ask(client, [user(clip(2, rate))]).usage for rate in (8_000, 16_000, 44_100))
    assert len({usage.prompt_tokens for usage in usages}) == 1


@pytest.mark.parametrize("seconds", [0.002, 60])
def test_a_clip_that_the_model_cannot_take_is_a_400(client, seconds):
    with pytest.raises(openai.BadRequestError):
        ask(client, [user(clip(seconds))])
    assert ask(client, PROMPTS["audio"]).usage.completion_tokens
