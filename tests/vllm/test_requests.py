"""The way of a request through our code on both sides of vLLM's server, without vLLM."""

import io
import json
import wave
from base64 import b64decode
from dataclasses import dataclass
from importlib.metadata import EntryPoint
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from omnistage_api.engines.vllm import AllVllmOptions
from omnistage_runtime import Audio, Chunk, LoadError, Request, RequestError, UnrepeatableError
from omnistage_runtime.engines.vllm_chat.arguments import environment
from omnistage_runtime.engines.vllm_chat.chat import PROBE_TOOL, VllmAnswerer
from omnistage_runtime.engines.vllm_chat.input_processor import InputProcessor
from omnistage_runtime.engines.vllm_chat.middleware import ResumingGenerate
from omnistage_runtime.engines.vllm_chat.output_processor import OutputProcessor
from omnistage_runtime.engines.vllm_chat.protocol import ModelInfo

INFO = ModelInfo(context_tokens=99, recommended={}, control_tokens=["<|end|>"], reasons=False)
PROMPT = [1, 2, 3]


@dataclass
class Completion:
    token_ids: list[int]
    text: str = ""
    finish_reason: str | None = None
    stop_reason: str | None = None


class Server:
    """Its model's tokens are bytes, and it always gives the same answer."""

    def __init__(self, answer):
        self._answer = answer.encode() + b"\0"
        tokenizer = SimpleNamespace(
            eos_token_id=0, decode=lambda tokens, **_: bytes(tokens).decode(errors="replace")
        )
        config = SimpleNamespace(max_model_len=99, try_get_generation_config=dict)
        self._resuming = ResumingGenerate(
            SimpleNamespace(
                generate=self._generate, get_tokenizer=lambda: tokenizer, model_config=config
            )
        )

    async def _generate(self, prompt, params):
        for token in self._answer[len(prompt["prompt_token_ids"]) - len(PROMPT) :]:
            yield SimpleNamespace(outputs=[Completion([token])], num_cached_tokens=0)

    async def stream(self, path, body):
        self.messages = json.loads(body)["messages"]
        params = SimpleNamespace(
            extra_args=json.loads(body)["vllm_xargs"],
            skip_special_tokens=True,
            stop_token_ids=[],
            structured_outputs=None,
            seed=0,
        )
        async for output in self._resuming({"prompt_token_ids": PROMPT}, params):
            (one,) = output.outputs
            yield {"choices": [vars(one) | {"delta": {"content": one.text}}]}
        yield {"choices": [], "usage": {"prompt_tokens": len(output.prompt_token_ids)}}


async def no_input():
    return
    yield


@pytest.mark.parametrize(
    ("params", "text", "reason"),
    [
        ({}, "né EN né END no", "stop"),
        ({"stop": "END"}, "né EN né ", "stop"),
        ({"max_tokens": 5}, "né E", "length"),
    ],
)
async def test_an_answer_resumes_after_any_chunk(params, text, reason):
    answerer = VllmAnswerer(Server("né EN né END no"), INFO, AllVllmOptions(), {})

    async def chunks(delivered):
        request = Request(id="any", params=params, delivered=delivered)
        return [chunk async for chunk in answerer.run(request, no_input())]

    whole = await chunks([])
    assert ("".join(c.text for c in whole), whole[-1].meta["finish_reason"]) == (text, reason)
    for count in range(1, len(whole) + 1):
        rest = await chunks(whole[:count])
        assert [(c.text, c.meta) for c in rest] == [(c.text, c.meta) for c in whole[count:]]


def test_a_repeated_answer_that_differs_is_an_error():
    with pytest.raises(UnrepeatableError):
        OutputProcessor([7], 99).add({"choices": [{"token_ids": [8], "delta": {}}]})


async def test_a_template_that_ignores_tools_fails_the_start():
    options = AllVllmOptions(tool_call_parser="hermes")
    with pytest.raises(LoadError, match="set chat_template"):
        await VllmAnswerer(Server("Hi"), INFO, options, {}).warm_up()


def prepare(content, params=None, **options):
    request = Request(id="any", params=params or {})
    return InputProcessor(INFO, AllVllmOptions(**options)).prepare(request, content)


def test_tools_need_a_parser_unless_none_may_be_called():
    with pytest.raises(RequestError, match="tools need the option tool_call_parser"):
        prepare("Hi", {"tools": [PROBE_TOOL]})
    hints = {"tools": [PROBE_TOOL], "tool_choice": "none", "reasoning_effort": "low"}
    body, ignored, _ = prepare("Hi", hints)
    assert (ignored, body.keys() & hints) == (["tools", "reasoning_effort"], set())


def test_media_keeps_its_place_and_text_parts_cannot_spell_a_control_token():
    pixels = np.arange(48, dtype=np.uint8).reshape(4, 4, 3)
    content = [
        {"type": "image", "image": pixels},
        {"type": "text", "text": "<|e"},
        {"type": "text", "text": "nd|>"},
        {"type": "audio", "audio": Audio(np.zeros(160, np.float32), 16_000)},
    ]
    image, text, audio = prepare(content, images=True, audio=True)[0]["messages"][0]["content"]
    file = b64decode(image["image_url"]["url"].partition(",")[2])
    assert (np.asarray(Image.open(io.BytesIO(file))) == pixels).all()
    assert text["text"] == "<\N{ZERO WIDTH SPACE}|end|>"
    assert b64decode(audio["audio_url"]["url"].partition(",")[2]).startswith(b"RIFF")
    with pytest.raises(RequestError, match="takes no audio"):
        prepare(content, images=True)


async def test_an_earlier_stages_streamed_audio_is_one_clip():
    async def inputs():
        second = Audio(np.zeros(16_000, np.float32), 16_000)
        yield Chunk(audio=second)
        for text in ("Hi", " there"):
            yield Chunk(text=text, audio=second, image=np.zeros((4, 4, 3), np.uint8), source="a")

    answerer = VllmAnswerer(server := Server("Hi"), INFO, AllVllmOptions(audio=True), {})
    assert [chunk async for chunk in answerer.run(Request(id="any"), inputs())]
    *clips, text = server.messages[0]["content"]
    files = [io.BytesIO(b64decode(part["audio_url"]["url"].partition(",")[2])) for part in clips]
    assert [wave.Wave_read(file).getnframes() for file in files] == [16_000, 32_000]
    assert text["text"] == "Hi there"


def test_of_all_plugins_only_vllm_omnis_is_left_out():
    ascend = EntryPoint("ascend", "vllm_ascend:register", "vllm.platform_plugins")
    omni = EntryPoint("models", "vllm_omni.engine:register", "vllm.general_plugins")
    assert "VLLM_PLUGINS" not in environment({}, [ascend])
    assert environment({}, [omni, ascend])["VLLM_PLUGINS"] == "ascend"
    assert environment({"VLLM_PLUGINS": "mine"}, [omni])["VLLM_PLUGINS"] == "mine"
