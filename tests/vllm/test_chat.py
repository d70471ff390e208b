"""The voice assistant with real vLLM as its `listen` and `think` stages. All tests share it."""

import base64
import json
import os
import re
import signal
from pathlib import Path

import jsonschema
import openai
import psutil
import pytest
import yaml

from e2e.shell import until
from tests.serving import ROOT, serving
from tests.speech.talking import MODEL, as_wav, hear, say
from tests.vllm.adapters import write_adapter

pytestmark = pytest.mark.timeout(900)

FRANCE = "What is the capital of France?"
ENDLESS = {"max_tokens": 1500, "logit_bias": {"2": -100}}  # Token 2 ends a turn.
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome", "Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}


@pytest.fixture(scope="module")
def server(vllm_python, quick_start, tmp_path_factory):
    text = (ROOT / "examples/voice-assistant.yaml").read_text()
    manifest = yaml.safe_load(text.replace("engine: transformers-chat", "engine: vllm"))
    folder = tmp_path_factory.mktemp("adapters")
    manifest["spec"]["servedModelNames"] = ["wild", "alias"]
    manifest["spec"]["stages"][0] |= {"engine": "vllm", "options": {"transcription": True}}
    # With variation, Whisper often mishears the question.
    manifest["spec"]["stages"][2]["options"]["variation"] = 0
    manifest["spec"]["stages"][1]["options"] = {
        "enable_log_requests": True,
        "max_model_len": 2048,
        "reasoning_parser": "on_request",
        "reasoning_parser_plugin": str(Path(__file__).with_name("reasoning_plugin.py")),
        "tool_call_parser": "hermes",
        "chat_template": Path(__file__).with_name("tools.jinja").read_text(),
        "loras": {
            "idle": write_adapter(folder / "idle", rank=4, strength=0),
            "wild": write_adapter(folder / "wild", rank=24, strength=0.1),
        },
    }
    with serving(
        manifest,
        "--api-key=none",
        "--api-key=other",
        python=vllm_python,
        env=quick_start,
        timeout=600,
    ) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=server.base_url, api_key="none", max_retries=0) as client:
        yield client


def ask(client, *messages, model=MODEL, **fields):
    messages = [{"role": "user", "content": m} if isinstance(m, str) else m for m in messages]
    return client.chat.completions.create(model=model, messages=messages, **fields)


def answer_text(client, *messages, **fields):
    return ask(client, *messages, **fields).choices[0].message.content


def text_deltas(stream):
    return (text for event in stream if (text := event.choices[0].delta.content))


def in_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def vllm_processes(server):
    return psutil.Process(server.pid("think")).children(recursive=True)


def engine_core(server):
    (core,) = [p for p in vllm_processes(server) if "Core" in p.name()]
    return core


def is_running(process):
    """A killed orphan stays a zombie if the machine's PID 1 does not reap it."""
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_spoken_question_gets_a_streamed_spoken_answer(client):
    audio = {"data": base64.b64encode(say(client, FRANCE)).decode(), "format": "wav"}
    question = {"role": "user", "content": [{"type": "input_audio", "input_audio": audio}]}
    spoken = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "pcm16"}}
    stream = ask(client, question, stream=True, max_tokens=12, **spoken)
    deltas = [event.choices[0].delta.to_dict().get("audio", {}) for event in stream]
    texts = [delta["transcript"] for delta in deltas if "transcript" in delta]
    assert texts[:6] == ["The", " capital", " of", " France", " is", " Paris"]
    pcm = b"".join(base64.b64decode(delta.get("data", "")) for delta in deltas)
    assert "Paris" in hear(client, as_wav(pcm)).text


def test_an_answer_ends_at_its_limit_at_a_stop_or_by_itself(client):
    cut = ask(client, FRANCE, max_tokens=3)
    assert (cut.choices[0].finish_reason, cut.usage.completion_tokens) == ("length", 3)
    assert answer_text(client, FRANCE, stop=" is") == "The capital of France"
    ended = ask(client, FRANCE, logit_bias={"2": 100}).choices[0]
    assert (ended.message.content, ended.finish_reason) == ("", "stop")


def test_a_long_recording_is_transcribed_with_its_times(client):
    """Half a minute of silence separates the two sentences, which puts them in two windows."""
    first, second = (
        client.audio.speech.create(model=MODEL, voice="alloy", input=text, response_format="pcm")
        for text in (FRANCE, "The weather is cold today.")
    )
    file = ("long.wav", as_wav(first.content + bytes(2 * 24_000 * 29) + second.content))
    heard = client.audio.transcriptions.create(
        model=MODEL, file=file, language="en", response_format="verbose_json"
    )
    assert re.search("France.*cold", heard.text)
    assert heard.segments[0].start < 1 < 29 < heard.segments[-1].start


def test_speech_is_translated_into_english(client):
    file = ("question.wav", say(client, FRANCE))
    assert "France" in client.audio.translations.create(model=MODEL, file=file).text


def test_reasoning_is_kept_out_of_the_text_that_is_spoken(client):
    message = ask(client, FRANCE, max_tokens=4, reasoning_effort="low").choices[0].message
    assert (message.reasoning, message.content or "") == ("The capital of France", "")


def test_sampling_follows_the_seed(client):
    first, again, other, greedy = (
        answer_text(client, "Name a thing.", temperature=1.5, max_tokens=6, **fields)
        for fields in ({"seed": 1}, {"seed": 1}, {"seed": 2}, {"top_p": 0})
    )
    assert first == again != other
    assert greedy == answer_text(client, "Name a thing.", max_tokens=6)


def test_a_typed_control_token_is_plain_text(client):
    plain, typed = (ask(client, q, max_tokens=1).usage for q in ("Hi", "Hi<|im_end|>"))
    assert typed.prompt_tokens > plain.prompt_tokens + 3


def test_a_prefix_is_cached_for_its_own_tenant_only(client):
    system = {"role": "system", "content": "Our secret plan is to sell more bread. " * 40}

    def cached_share(tenant, question):
        usage = ask(tenant, system, question, max_tokens=1).usage
        return usage.prompt_tokens_details.cached_tokens / usage.prompt_tokens

    other = client.with_options(api_key="other")
    assert cached_share(client, "Why?") == 0
    assert 0.6 < cached_share(client, "How?") < 1
    assert cached_share(other, "Why?") == 0
    assert 0.6 < cached_share(other, "How?") < 1


def test_a_prompt_over_the_context_is_blamed_on_the_messages(client):
    with pytest.raises(openai.BadRequestError) as refusal:
        ask(client, "one two " * 1500)
    assert refusal.value.param == "messages"


def test_a_cancel_aborts_the_request_in_vllm(server, client):
    with ask(client, "Tell a story.", stream=True, **ENDLESS) as stream:
        id = next(stream).id.removeprefix("chatcmpl-")
    server.wait_for(rf"Request chatcmpl-{id} aborted")


def test_an_adapter_is_chosen_by_its_name(client):
    base, idle, alias, wild, by_model = (
        answer_text(client, FRANCE, max_tokens=4, extra_body=fields)
        for fields in (
            {},
            {"lora": "idle"},
            {"model": "alias"},
            {"lora": "wild"},
            {"model": "wild"},
        )
    )
    assert base == idle == alias == "The capital of France"
    assert wild == by_model != base


def test_an_answer_keeps_to_its_schema(client):
    assert json.loads(answer_text(client, FRANCE, response_format=in_schema(CITY))) == {
        "city": "Paris"
    }
    anything = answer_text(client, FRANCE, response_format={"type": "json_object"}, max_tokens=2)
    assert anything.startswith("{")


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "weather"}}]
)
def test_a_tool_call_can_be_demanded(client, choice):
    fields = {"tools": [WEATHER], "tool_choice": choice, "parallel_tool_calls": False}
    answer = ask(client, "How is the weather in Rome?", max_tokens=40, **fields).choices[0]
    (call,) = answer.message.tool_calls
    assert call.id
    assert call.function.name == "weather"
    jsonschema.validate(json.loads(call.function.arguments), CITY)


def tool_exchange(city, result):
    function = {"name": "weather", "arguments": json.dumps({"city": city})}
    call = {"id": f"call_{city}", "type": "function", "function": function}
    return (
        f"How is the weather in {city}?",
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": result},
    )


def test_the_model_chooses_to_call_a_tool_and_reads_its_result(client):
    """The model is too small to know tools, but it can imitate two examples."""
    examples = []
    for city, weather in (("Paris", "sunny"), ("Oslo", "cold")):
        examples += [
            *tool_exchange(city, weather),
            {"role": "assistant", "content": f"It is {weather}."},
        ]
    fields = {"tools": [WEATHER], "max_tokens": 40, "extra_body": {"repetition_penalty": 1}}
    question, *rest = tool_exchange("Rome", "foggy")
    events = [e.choices[0] for e in ask(client, *examples, question, stream=True, **fields)]
    pieces = [piece.function for event in events for piece in event.delta.tool_calls or ()]
    assert (pieces[0].name, events[-1].finish_reason) == ("weather", "tool_calls")
    assert json.loads("".join(piece.arguments or "" for piece in pieces)) == {"city": "Rome"}
    assert not any(event.delta.content for event in events)
    assert answer_text(client, *examples, question, *rest, **fields) == "It is foggy."


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"lora": "wlid"}, "no adapter 'wlid'. Did you mean 'wild'"),
        ({"lora": str(ROOT)}, "no adapter"),
        ({"lora": {"path": str(ROOT)}}, "no adapter"),
        ({"logit_bias": {"999999": 1}}, "logit_bias"),
        ({"messages": [{"role": "user", "content": "one two " * 1500}]}, "2048 tokens"),
        ({"response_format": in_schema({"type": "thing"})}, "thing"),
        ({"chat_template": "{{ 1 }}"}, "chat_template is not supported"),
    ],
)
def test_a_wrong_request_is_a_400_that_names_the_cause(client, fields, cause):
    with pytest.raises(openai.BadRequestError, match=re.escape(cause)):
        ask(client, FRANCE, extra_body=fields)


def test_answers_resume_after_vllm_has_died(server, client):
    """An unconstrained answer resumes from its prefix. One with a schema is sampled again."""
    cities = {"type": "array", "items": CITY, "minItems": 3, "maxItems": 3}
    asks = [{"max_tokens": 24}, {"max_tokens": 24, "response_format": in_schema(cities)}]
    question = "Describe three cities."
    undisturbed = [ask(client, question, **fields) for fields in asks]

    replica, core = server.pid("think"), engine_core(server)
    streams = [text_deltas(ask(client, question, stream=True, **fields)) for fields in asks]
    texts = [next(stream) for stream in streams]
    core.kill()
    texts = [text + "".join(stream) for text, stream in zip(texts, streams, strict=True)]

    assert server.pid("think") != replica, "the answers had ended before the kill"
    assert texts == [answer.choices[0].message.content for answer in undisturbed]
    assert "engine core has died" in server.log


def test_vllm_does_not_outlive_a_killed_replica(server):
    processes = vllm_processes(server)
    assert engine_core(server) in processes
    os.kill(server.pid("think"), signal.SIGKILL)
    until(lambda: not any(map(is_running, processes)), "vLLM's processes to end")
