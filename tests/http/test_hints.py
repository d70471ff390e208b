"""Fields that are neutral or only hints are accepted, and named if they had no effect."""

import json

import httpx2
import pytest

from omnistage_runtime.master.http.hints import is_openai_model
from tests.http.assistant import AUTH

TOOLS = [{"type": "function", "function": {"name": "weather"}}]


def post(server, path, **body):
    response = httpx2.post(f"{server.base_url}/{path}", json=body, headers=AUTH, timeout=60)
    assert response.status_code == 200, response.text
    return response


def chat(server, text, **fields):
    return post(server, "chat/completions", messages=[{"role": "user", "content": text}], **fields)


def params_seen(response):
    return json.loads(response.json()["choices"][0]["message"]["content"])["params"]


@pytest.mark.parametrize(
    ("fields", "ignored"),
    [
        ({}, None),
        ({"reasoning_effort": "low", "verbosity": "low"}, "reasoning_effort, verbosity"),
        ({"tools": TOOLS, "tool_choice": "none"}, "tool_choice, tools"),
        ({"tools": [{"type": "custom"}], "tool_choice": "none"}, "tools"),
        ({"language": "auto"}, "language"),
        ({"functions": [{"name": "f"}], "function_call": "none"}, "functions"),
        ({"top_p": 1, "user": "u", "metadata": {"n": 2**70}}, "metadata, top_p, user"),
        ({"audio": {"voice": "alloy", "format": "wav"}}, "audio"),
    ],
)
def test_a_chats_hints_reach_no_stage_that_lacks_them(server, fields, ignored):
    response = chat(server, "show", **fields)
    assert (params_seen(response), response.headers.get("omnistage-ignored")) == ({}, ignored)


def test_a_stage_that_supports_a_hint_is_given_it(tool_server):
    response = chat(tool_server, "hi", tools=TOOLS, tool_choice="none")
    assert params_seen(response) == {"tools": TOOLS, "tool_choice": "none"}
    assert "omnistage-ignored" not in response.headers


def test_a_chat_offers_only_its_allowed_tools(tool_server):
    tools = [{"type": "function", "function": {"name": "time"}}, *TOOLS]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS}}
    response = chat(tool_server, "hi", tools=tools, tool_choice=choice)
    assert params_seen(response) == {"tools": TOOLS, "tool_choice": "required"}


def test_a_hosted_tool_that_may_not_be_called_is_named(server):
    response = post(
        server, "responses", input="Hi", tools=[{"type": "web_search"}], tool_choice="none"
    )
    assert response.headers["omnistage-ignored"] == "tools"


@pytest.mark.parametrize("stream", [False, True])
def test_an_engine_can_name_a_field_that_it_could_not_use(server, stream):
    assert chat(server, "shrug", mood=1, stream=stream).headers["omnistage-ignored"] == "mood"


def test_speech_names_its_instructions_any_language_and_a_voice_of_openai(server):
    hints = {"voice": "ash", "instructions": "Whisper.", "language": "Auto"}
    response = post(server, "audio/speech", input="Hi.", **hints)
    assert response.headers["omnistage-ignored"] == "instructions, language, voice"


def test_openais_model_names_mean_a_model_that_lists_no_names(omni):
    response = chat(omni, "hi", model="gpt-4.1")
    assert (response.json()["model"], response.headers["omnistage-ignored"]) == ("omni", "model")


def test_models_with_open_weights_are_not_openais():
    closed = ["gpt-5.6-luna", "gpt-realtime", "gpt-4o-mini-tts", "whisper-1", "tts-1-hd", "o3"]
    others = ["gpt-oss-20b", "gpt2", "gpt-j-6b", "whisper-large-v3", "olmo", "openai/gpt-4o", ""]
    assert [name for name in closed + others if is_openai_model(name)] == closed
