"""A master forwards vLLM-Omni's routes to two groups that run a stand-in for it."""

import base64
import hashlib
import json
import os
import re
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import aiohttp
import httpx2
import openai
import psutil
import pytest

from tests.groups.pipelines import pipeline, serve
from tests.http.assistant import connect, from_pcm, recording, wav
from tests.http.engines import tone
from tests.http.masters import another_master
from tests.waiting import until

KEY = {"Authorization": "Bearer secret"}
SPOKEN = {"model": "test", "messages": [], "modalities": ["text", "audio"]}


@pytest.fixture(scope="module")
def server():
    manifest = pipeline({"replicas": 2}, {"colocateWith": "talker"}, servedModelNames=["Qwen/TTS"])
    with serve(manifest, "--api-key=secret", "--api-key=other", "--no-store") as server:
        yield server


@pytest.fixture
def client(server):
    return openai.OpenAI(base_url=server.base_url, api_key="secret", max_retries=0)


@pytest.fixture
def http(server):
    with httpx2.Client(base_url=server.url, headers=KEY, timeout=60) as http:
        yield http


def speak(http, **fields):
    return http.post("/v1/audio/speech", json={"input": "Hi."} | fields)


def test_requests_are_spread_over_heads_with_our_key_and_names(client, http):
    responses = [
        client.audio.speech.with_raw_response.create(model="Qwen/TTS", voice="alloy", input="Hi.")
        for _ in range(4)
    ]

    bodies = [json.loads(response.content) for response in responses]
    assert {body["head"] for body in bodies} == {"talker-0", "talker-1"}
    assert bodies[0]["received"] == {"model": "test", "input": "Hi."}
    assert not bodies[0]["key"]
    assert responses[0].headers["content-type"].startswith("audio/pcm")
    assert responses[0].headers["omnistage-revision"]
    assert speak(http, model="other").status_code == 404
    assert http.post("/v1/audio/speech", headers={"Authorization": "no"}).status_code == 401


def test_errors_have_openais_shape_and_are_counted(server, http):
    refused, failed = speak(http, voice="nobody"), speak(http, input="fail")

    assert (refused.status_code, failed.status_code) == (400, 500)
    assert refused.json()["error"]["message"] == "stage talker: no such voice"
    assert "out of memory" in failed.json()["error"]["message"]
    metrics = httpx2.get(f"{server.admin_url}/metrics").text.splitlines()
    assert any('outcome="failed"' in line and line.endswith(" 1.0") for line in metrics)


def test_a_client_that_disconnects_aborts_its_request(server):
    with closing(connect(server)) as connection:
        body = json.dumps({"input": "wait", "instructions": "never"})
        connection.request("POST", "/v1/audio/speech", body, KEY)
        server.wait_for("speaking wait")

    server.wait_for("the speech was aborted")


def test_chat_audio_comes_in_openais_shape(client):
    [choice] = client.chat.completions.create(
        **SPOKEN, audio={"voice": "vivian", "format": "wav"}
    ).choices

    assert choice.message.content is None
    assert choice.message.audio.transcript == "I am vivian."
    assert base64.b64decode(choice.message.audio.data) == b"sound"


def test_streamed_chat_audio_is_never_content(client):
    audio = {"voice": "alloy", "format": "pcm16"}
    stream = client.chat.completions.create(**SPOKEN, audio=audio, stream=True)

    deltas = [chunk.choices[0].delta.to_dict() for chunk in stream]

    assert not any("content" in delta for delta in deltas)
    assert deltas[0]["audio"]["transcript"] == "I am None."
    assert [base64.b64decode(delta["audio"]["data"]) for delta in deltas[1:]] == [b"sound"] * 2


def test_tokens_are_counted_whether_or_not_the_client_asks_for_usage(server, client):
    def prompt_tokens():
        metrics = httpx2.get(f"{server.admin_url}/metrics").text
        return sum(map(float, re.findall(r"(?m)^omnistage_prompt_tokens_total\S* (\S+)", metrics)))

    before, create = prompt_tokens(), client.chat.completions.create
    create(**SPOKEN)
    assert not any(chunk.usage for chunk in list(create(**SPOKEN, stream=True)))
    *_, last = create(**SPOKEN, stream=True, stream_options={"include_usage": True})

    assert last.usage.prompt_tokens == 11
    until(lambda: prompt_tokens() >= before + 33)


def test_a_form_arrives_as_it_was_sent(http):
    picture = os.urandom(20 * 2**20)
    files = [("image[]", (name, picture, "image/png")) for name in ('a "b".png', "猫; c; d.png")]

    response = http.post("/v1/images/edits", data={"prompt": "/猫\r\n", "n": "2"}, files=files)

    file = ["image[]", ["image/png", hashlib.sha256(picture).hexdigest()]]
    assert response.json() == [["prompt", "/猫\r\n"], ["n", "2"], file, file]


def test_paths_and_urls_are_refused_in_json_and_in_forms(http):
    in_json = speak(http, ref_audio="file:///voices/mine.wav")
    lora = {"lora": (None, json.dumps({"name": "a", "local_path": "adapters/a"}))}
    in_form = http.post("/v1/videos", files=lora)

    assert (in_json.status_code, in_json.json()["error"]["param"]) == (400, "ref_audio")
    assert (in_form.status_code, in_form.json()["error"]["param"]) == (400, "lora.local_path")
    assert speak(http, ref_audio="data:audio/wav;base64,AAAA").status_code == 200


@pytest.mark.filterwarnings("ignore:The Sora API")
def test_a_video_job_stays_with_its_head(client, http):
    jobs = [client.videos.create(prompt=str(number)) for number in range(4)]

    assert len({job.head for job in jobs}) == 2
    for job in jobs * 2:
        assert client.videos.retrieve(job.id).to_dict() == job.to_dict()
    assert client.videos.download_content(jobs[0].id).content == bytes(3 * 2**20)
    assert [job.id for job in client.videos.list(limit=3, order="asc")] == [j.id for j in jobs]
    for unknown in ("video_gen_0", f"x{jobs[0].id}", f"{jobs[0].id}0"):
        response = http.get(f"/v1/videos/{unknown}")
        assert (response.status_code, list(response.json())) == (404, ["error"])


async def test_an_uploaded_voice_stays_with_its_head(server, http):
    def upload(name):
        sample = {"audio_sample": ("me.wav", b"RIFF", "audio/wav")}
        return http.post("/v1/audio/voices", data={"name": name}, files=sample)

    speak(http, voice="vivian")  # the master now knows the voices as they were
    owner = upload("Mine").json()["head"]

    assert [speak(http, voice="Mine").json().get("head") for _ in range(4)] == [owner] * 4
    assert [upload("Mine").json()["head"] for _ in range(2)] == [owner] * 2
    assert http.get("/v1/audio/voices").json()["voices"] == [
        {"id": name, "name": name} for name in ("Mine", "vivian")
    ]
    async with aiohttp.ClientSession(server.url, headers=KEY) as session:
        for _ in range(2):
            async with session.ws_connect("/v1/audio/speech/stream") as socket:
                await socket.send_json({"type": "session.config", "voice": "Mine"})
                assert (await socket.receive_json())["head"] == owner
    assert http.delete("/v1/audio/voices/Mine").status_code == 200
    assert speak(http, voice="Mine").status_code == 400
    assert upload("alloy").status_code == 400


async def test_a_stored_voice_is_given_to_any_head_that_lacks_it(server, http, tmp_path):
    def upload(hertz, name="Kept", **options):
        """Also returns the WAV that a head must be given, as upstream cannot read an MP4."""
        clip = wav(tone(hertz, 1.5), 16_000)
        file = recording(from_pcm(clip[44:]).astype("f4"), 16_000, "mp4", "alac")
        files, data = {"audio_sample": ("me", file)}, {"name": name, "consent": "yes"}
        return stored.post("/v1/audio/voices", data=data, files=files, **options), clip

    def speech(voice="kept", **options):
        body = {"input": "Hi.", "voice": voice}
        return stored.post("/v1/audio/speech", json=body, **options).json()

    def spoken_clip(voice="kept", **options):
        return speech(voice, **options).get("clip")

    def take_off_heads(alias):
        """Goes through the master that has no store. Returns whether any head had the voice."""
        return sum(http.delete(f"/v1/audio/voices/{alias}").is_success for _ in range(2)) > 0

    other = {"headers": {"Authorization": "Bearer other"}}
    with (
        another_master(server, store={"location": str(tmp_path)}) as (_, url),
        httpx2.Client(base_url=url, headers=KEY, timeout=60) as stored,
    ):
        (created, first), (_, others) = upload(200), upload(400, **other)
        assert spoken_clip({"id": created.json()["id"]}) == hashlib.sha256(first).hexdigest()
        assert spoken_clip(**other) == hashlib.sha256(others).hexdigest()
        assert [v["name"] for v in stored.get("/v1/audio/voices").json()["voices"]] == [
            "vivian",
            "Kept",
        ]
        assert "own voices" in upload(200, "Vivian")[0].text

        alias = speech()["received"]["voice"]
        assert spoken_clip(alias) is None
        assert take_off_heads(alias)  # which leaves them as if they were new
        assert spoken_clip() == hashlib.sha256(first).hexdigest()

        _, second = upload(300)
        assert not take_off_heads(alias)
        async with (
            aiohttp.ClientSession(url, headers=KEY) as session,
            session.ws_connect("/v1/audio/speech/stream") as socket,
        ):
            for voice in ("vivian", "Kept"):
                await socket.send_json({"type": "session.config", "voice": voice})
                answer = await socket.receive_json()
        assert take_off_heads(alias := answer["received"]["voice"])
        assert spoken_clip() == hashlib.sha256(second).hexdigest()

        assert stored.delete("/v1/audio/voices/Kept").json()["deleted"]
        assert (spoken_clip(), take_off_heads(alias)) == (None, False)
        assert stored.delete("/v1/audio/voices/Kept", **other).json()["success"]


@pytest.mark.filterwarnings("ignore:The Sora API")
def test_another_tenant_cannot_reach_a_heads_videos_or_voices(server, client, http):
    other = {"Authorization": "Bearer other"}
    job = client.videos.create(prompt="9")
    sample = {"audio_sample": ("me.wav", b"RIFF", "audio/wav")}
    http.post("/v1/audio/voices", data={"name": "Private"}, files=sample).raise_for_status()

    assert http.get("/v1/videos", headers=other).json()["data"] == []
    for method, path in (("GET", ""), ("GET", "/content"), ("DELETE", "")):
        assert http.request(method, f"/v1/videos/{job.id}{path}", headers=other).status_code == 404
    assert http.get("/v1/audio/voices", headers=other).json()["voices"] == [
        {"id": "vivian", "name": "vivian"}
    ]
    for _ in range(2):  # once on each head
        body = {"input": "Hi.", "voice": "private"}
        assert http.post("/v1/audio/speech", json=body, headers=other).status_code == 400
        assert http.delete("/v1/audio/voices/Private", headers=other).status_code == 404
    assert speak(http, voice="Private").status_code == 200
    assert http.delete("/v1/audio/voices/Private").status_code == 200
    assert client.videos.retrieve(job.id).id == job.id


async def test_a_websocket_is_relayed_both_ways_and_its_events_are_checked(server):
    samples = {"type": "input_audio_buffer.append", "audio": "/9j/"}
    async with (
        aiohttp.ClientSession(server.url, headers=KEY) as session,
        session.ws_connect("/v1/realtime?model=Qwen/TTS") as socket,
    ):
        await socket.send_json(samples)
        assert (await socket.receive_json())["received"] == samples
        for _ in range(20):  # more than a log holds unread
            await socket.send_bytes(frame := os.urandom(2**20))
            assert await socket.receive_bytes() == frame[::-1]
        await socket.send_json({"type": "session.update", "session": {"ref_audio": "a.wav"}})
        assert (await socket.receive_json())["error"]["param"] == "session.ref_audio"
        await socket.send_json({"type": "session.close"})
        closing = await socket.receive()

    assert (closing.data, closing.extra) == (4000, "as asked")


async def test_a_websocket_that_upstream_lacks_is_refused_with_a_status(server):
    async with aiohttp.ClientSession(server.url, headers=KEY) as session:
        with pytest.raises(aiohttp.WSServerHandshakeError) as refusal:
            await session.ws_connect("/v1/duplex")

    assert refusal.value.status == 400


def test_sleep_is_for_an_administrator_in_the_pod(server, http):
    for path in ("/v1/omni/sleep", "/start_profile", "/omnistage/proof", "/omnistage/census"):
        assert http.post(path, json={}).status_code == 404

    command = [sys.executable, "-m", "omnistage_runtime.engines.vllm_omni.admin"]
    printed = subprocess.check_output(
        [*command, "POST", "/v1/omni/sleep", '{"stage_ids": [0]}'],
        env=psutil.Process(server.pid("talker")).environ(),
    )

    assert json.loads(printed) == {"status": "SUCCESS", "stage_ids": [0]}


def test_the_default_proof_is_a_request_that_suits_the_pipeline(server):
    table = json.loads(Path(server.folder, "table.json").read_text())
    table["version"] += 1
    table["revisions"][0]["proof"] = {"token": "once"}
    Path(server.folder, "table.json").write_text(json.dumps(table))

    server.wait_for("speaking Hello.")


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_is_made_from_a_heads_chat(client, stream):
    answer = client.responses.create(model=SPOKEN["model"], input="Who are you?", stream=stream)
    response = list(answer)[-1].response if stream else answer
    assert (response.output_text, response.status) == ("I am None.", "completed")
    with pytest.raises(openai.BadRequestError, match="settings"):
        client.realtime.client_secrets.create(session={"type": "realtime", "instructions": "x"})
