"""Cloned voices and stored responses, on two masters that share the default store."""

import base64
import json
from pathlib import Path

import aiohttp
import httpx2
import numpy as np
import openai
import pytest

from e2e.pods.mimic import SAMPLES
from omnistage_runtime import Chunk, Engine
from tests.http.assistant import AUTH, KEY, MODEL, b64, checked, from_pcm, recording, wav
from tests.http.masters import another_master
from tests.http.realtime_client import connect_realtime
from tests.serving import omnimodel, serving

RATE = 24_000
SPEAK = {"name": "speak", "engine": "e2e.pods.mimic:Mimic", "gives": ["audio"]}


class Recall(Engine, tasks={"chat"}, params=set()):
    """Answers with the conversation. It must never be sent a clip."""

    async def generate(self, request, inputs):
        assert "ref_audio" not in request.params
        turns = [turn["content"] for turn in request.messages]
        yield Chunk(text=json.dumps(turns) if turns[-1] == "show" else f"Re: {turns[-1]}")


def noise(seed, seconds=1.5):
    return np.random.default_rng(seed).uniform(-0.5, 0.5, int(seconds * RATE)).astype(np.float32)


def clip(seed, seconds=1.5):
    return wav(noise(seed, seconds), RATE)


def assert_mimics(pcm, seed, words=""):
    np.testing.assert_allclose(from_pcm(pcm), noise(seed)[: SAMPLES + len(words)], atol=1e-3)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


@pytest.fixture(scope="module")
def server(data):
    think = {"name": "think", "engine": "tests.storage.test_voices:Recall"}
    manifest = omnimodel(think, SPEAK | {"colocateWith": "think"}, name=MODEL)
    keys = f"--api-key={KEY}", "--api-key=neighbour"
    with serving(manifest, *keys, env={"XDG_DATA_HOME": str(data)}) as server:
        yield server


def client_of(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0, timeout=60)


@pytest.fixture(scope="module")
def first(server):
    return client_of(server.url)


@pytest.fixture(scope="module")
def second(server):
    with another_master(server) as (_, url):
        yield client_of(url)


def upload(client, name, file, **fields):
    sample = ("me.wav", file)
    return client.audio.voices.create(
        name=name, consent="c-1", audio_sample=sample, extra_body=fields
    )


def speak(client, voice="alloy", **fields):
    options = {"model": MODEL, "input": "Hi.", "response_format": "pcm", "extra_body": fields}
    return client.audio.speech.create(voice=voice, **options).content


def listed(client):
    return client.get("/audio/voices", cast_to=object)


def test_a_voice_is_uploaded_replaced_and_deleted_on_every_master_at_once(first, second, data):
    name = "Zoë ..\\ <b>"
    voice = checked(upload(first, name, clip(1), ref_text="one two"))
    assert (voice.name, voice.success, voice.voice["ref_text"]) == (name, True, "one two")
    for each in ({"id": voice.id}, voice.id, name.upper()):
        assert_mimics(speak(second, each), 1, "one two")
    assert_mimics(speak(second, name, x_vector_only_mode=True, task_type="Base"), 1)
    assert listed(second)["voices"][:2] == [
        {"id": "silence", "name": "silence"},
        {"id": voice.id, "name": name},
    ]
    assert listed(second)["uploaded_voices"][0]["consent"] == "c-1"
    assert not [path for path in data.rglob("*") if "zo" in path.name.lower()]

    assert upload(first, name, clip(2)).id == voice.id
    assert_mimics(speak(second, name), 2)
    assert checked(first.audio.voices.delete(voice.id)).deleted
    with pytest.raises(openai.BadRequestError, match="there is no voice"):
        speak(second, name)
    with pytest.raises(openai.NotFoundError):
        second.audio.voices.delete(name)


def test_tenants_have_their_own_voices_of_one_name(first):
    neighbour = first.with_options(api_key="neighbour")
    voice = upload(first, "ours", clip(3))
    assert listed(neighbour)["uploaded_voices"] == []
    with pytest.raises(openai.BadRequestError, match="there is no voice"):
        speak(neighbour, voice.id)
    upload(neighbour, "ours", clip(4))
    assert_mimics(speak(neighbour, "ours"), 4)
    neighbour.audio.voices.delete("ours")
    assert_mimics(speak(first, "ours"), 3)
    first.audio.voices.delete("ours")


async def test_a_stored_voice_speaks_in_a_chat_a_call_and_a_stream(server, first):
    voice = upload(first, "everywhere", clip(5))
    answer = first.chat.completions.create(
        model=MODEL,
        messages=[{"role": "user", "content": "Hi."}],
        modalities=["text", "audio"],
        audio={"voice": {"id": voice.id}, "format": "pcm16"},
    )
    assert_mimics(base64.b64decode(answer.choices[0].message.audio.data), 5)

    with connect_realtime(server.base_url) as call:
        call.send("session.update", session={"audio": {"output": {"voice": "nobody"}}})
        assert "there is no voice" in call.until("error").error.message
        call.configure(audio={"output": {"voice": {"id": voice.id}}})
        call.type("Hi.")
        assert_mimics(call.audio(call.respond()), 5)

    async def stream(**config):
        async with session.ws_connect("/v1/audio/speech/stream") as socket:
            await socket.send_json({"type": "session.config", "response_format": "pcm"} | config)
            await socket.send_json({"type": "input.text", "text": "Hi."})
            await socket.send_json({"type": "session.close"})
            return [message.data async for message in socket]

    async with aiohttp.ClientSession(server.url, headers=AUTH) as session:
        for seed, config in {5: {"voice": "everywhere"}, 6: {"ref_audio": b64(clip(6))}}.items():
            frames = await stream(**config)
            assert_mimics(b"".join(each for each in frames if isinstance(each, bytes)), seed)
    first.audio.voices.delete(voice.id)


def test_a_clip_can_be_sent_with_one_request(first):
    assert_mimics(speak(first, ref_audio=b64(clip(7)), ref_text="abc", task_type="Base"), 7, "abc")
    flac = "data:audio/flac;base64," + b64(recording(noise(8), RATE, "flac", "flac"))
    assert_mimics(speak(first, "silence", ref_audio=flac, ref_text="a", x_vector_only_mode=True), 8)


CLICK = np.zeros(2 * RATE)
CLICK[100:200] = 1


@pytest.mark.parametrize(
    ("file", "problem"),
    [
        (wav(np.full(2 * RATE, 0.2), RATE), "is silent"),
        (wav(CLICK, RATE), "is silent"),
        (clip(0, 0.9), "is too short"),
        (clip(0, 31), "is too long"),
        (b"not audio", "audio"),
    ],
    ids=["offset", "click", "short", "long", "text"],
)
def test_an_unusable_clip_is_refused_with_the_reason(first, file, problem):
    for param, send in {
        "audio_sample": lambda: upload(first, "bad", file),
        "ref_audio": lambda: speak(first, ref_audio=b64(file)),
    }.items():
        with pytest.raises(openai.BadRequestError, match=problem) as refusal:
            send()
        assert refusal.value.param == param


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"ref_audio": "http://127.0.0.1:9/me.wav"}, "ref_audio"),
        ({"ref_audio": {"samples": [0], "rate": 1}}, "ref_audio"),
        ({"ref_text": "words"}, "ref_text"),
        ({"task_type": "Base"}, "task_type"),
        ({"task_type": "VoiceDesign", "ref_audio": b64(clip(0))}, "task_type"),
    ],
)
def test_wrong_cloning_fields_are_refused_by_name(first, fields, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        speak(first, **fields)
    assert refusal.value.param == param


@pytest.mark.parametrize(
    "name", ["..", "a/b", "a\n b", "\u200d", "Alloy", "SILENCE", "voice_" + "0" * 32]
)
def test_a_name_that_could_not_be_used_or_deleted_is_refused(first, name):
    with pytest.raises(openai.BadRequestError) as refusal:
        upload(first, name, clip(0))
    assert refusal.value.param == "name"


@pytest.mark.parametrize("name", ["山田\u3000太郎", "علی\u200cرضا", "👩\u200d🎤 100% #1?"])
def test_a_name_may_be_in_any_script(first, second, name):
    upload(first, name, clip(0), ref_text=name)
    assert_mimics(speak(second, name), 0, name)
    assert second.audio.voices.delete(name).deleted


def test_a_checkpoint_that_cannot_clone_says_so():
    with serving(omnimodel(SPEAK | {"options": {"clones": False}}, name=MODEL)) as server:
        client = client_of(server.url)
        for send in (lambda: upload(client, "a", clip(0)), lambda: speak(client, ref_audio="AAAA")):
            with pytest.raises(openai.BadRequestError, match="cannot clone"):
                send()
        assert speak(client, task_type="CustomVoice", x_vector_only_mode=False)


def conversation(client, **fields):
    return json.loads(client.responses.create(model=MODEL, **fields).output_text)


def test_a_stored_response_is_continued_read_and_deleted_on_any_master(first, second):
    one = checked(first.responses.create(model=MODEL, input="one", instructions="Only once."))
    with second.responses.stream(model=MODEL, input="two", previous_response_id=one.id) as stream:
        two = stream.get_final_response()
    assert (checked(second.responses.retrieve(one.id)), two.store) == (one, True)
    turns = ["one", "Re: one", "two", "Re: two", "show"]
    assert conversation(first, input="show", previous_response_id=two.id) == turns
    by_reference = [{"id": two.output[0].id}, {"role": "user", "content": "show"}]
    assert conversation(first, input=by_reference) == turns[3:]

    unstored = first.responses.create(model=MODEL, input="three", store=False)
    for client, id in ((first, unstored.id), (first.with_options(api_key="neighbour"), one.id)):
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(id)
    first.responses.delete(one.id)
    with pytest.raises(openai.BadRequestError, match=f"{one.id}.* an earlier turn"):
        conversation(second, input="show", previous_response_id=two.id)
    second.responses.delete(two.id)
    with pytest.raises(openai.NotFoundError):
        conversation(first, input=by_reference)


def test_a_broken_store_fails_only_what_needs_it(first, data):
    upload(first, "kept", clip(9))
    folder = Path(data, "omnistage/store/_local", MODEL)
    folder.rename(away := folder.with_name("away"))
    folder.write_text("not a folder")
    try:
        for needs_it in (
            lambda: speak(first, "kept"),
            lambda: upload(first, "kept", clip(10)),
            lambda: first.responses.create(model=MODEL, input="hi", store=True),
        ):
            with pytest.raises(openai.InternalServerError, match="Not a directory") as failure:
                needs_it()
            assert (failure.value.status_code, failure.value.code) == (503, "store_unavailable")
        assert speak(first, "silence")
        assert_mimics(speak(first, ref_audio=b64(clip(11))), 11)
        answer = first.responses.create(model=MODEL, input="hi")
        by_reference = [{"id": answer.output[0].id}, {"role": "user", "content": "show"}]
        assert (answer.store, conversation(first, input=by_reference)[0]) == (False, "Re: hi")
    finally:
        folder.unlink()
        away.rename(folder)
    assert_mimics(speak(first, "kept"), 9)
    first.audio.voices.delete("kept")


def test_without_a_store_the_cure_is_named(server):
    with another_master(server, store=None) as (_, url):
        client = client_of(url)
        with pytest.raises(openai.BadRequestError, match=r"set spec\.store"):
            upload(client, "a", clip(0))
        with pytest.raises(openai.BadRequestError, match=r"no spec\.store"):
            conversation(client, input="show", previous_response_id="resp_1")
        assert_mimics(speak(client, "anything", ref_audio=b64(clip(12))), 12)
        assert httpx2.get(f"{url}/v1/audio/voices", headers=AUTH).json()["uploaded_voices"] == []
