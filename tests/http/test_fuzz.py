"""Fuzzes the API. Every response must be a success, or a 4xx with OpenAI's error body."""

import io
import json
import os
from contextlib import suppress
from urllib.parse import quote

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image
from websockets.sync.client import connect

from omnistage_runtime.media.decoding import decode_audio
from omnistage_runtime.media.errors import MediaError
from omnistage_runtime.media.images import decode_image
from tests.http.assistant import AUTH, b64, recording, send, wav
from tests.http.engines import tone
from tests.http.realtime_client import EVENT

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "0"))
"""Set it for a longer search, with new inputs each time."""
fuzz = settings(
    max_examples=EXAMPLES or 40,
    derandomize=not EXAMPLES,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)

WAV = wav(tone(300, 0.02, 8000), 8000)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3)
    ),
    max_leaves=4,
)


def picture(format):
    file = io.BytesIO()
    Image.radial_gradient("L").resize((16, 16)).save(file, format)
    return file.getvalue()


@st.composite
def altered(draw, value):
    """Returns the value with one part of it, at any depth, replaced or removed."""
    if not isinstance(value, dict | list) or not value or draw(st.integers(0, 9)) == 9:
        return draw(VALUES)
    copy = value.copy()
    key = draw(st.sampled_from(list(copy) if isinstance(copy, dict) else range(len(copy))))
    if draw(st.integers(0, 9)) == 9:
        del copy[key]
    else:
        copy[key] = draw(altered(copy[key]))
    return copy


@st.composite
def damaged(draw, data):
    data = bytearray(data)
    for _ in range(draw(st.integers(1, 4))):
        at = draw(st.integers(0, len(data)) | st.integers(0, 64))
        patch = draw(st.binary(max_size=4))
        data[at : at + draw(st.sampled_from([len(patch)] * 3 + [0, 1, len(data)]))] = patch
    return bytes(data)


def assert_handled(server, path, body, headers=AUTH):
    status, response = send(server, path, body, headers)
    assert status == 200 or (400 <= status < 500 and response["error"]["message"]), response


IMAGE_URL = f"data:image/png;base64,{b64(picture('PNG'))}"
PARTS = [
    {"type": "text", "text": "hello"},
    {"type": "input_audio", "input_audio": {"data": b64(WAV), "format": "wav"}},
    {"type": "image_url", "image_url": {"url": IMAGE_URL}},
]
BODIES = {
    "/v1/chat/completions": {
        "messages": [
            {"role": "user", "content": PARTS},
            {"role": "assistant", "audio": {"id": "audio_MUhp"}},
            {"role": "user", "content": PARTS},
        ],
        "model": "assistant", "modalities": ["audio"], "audio": {"voice": "low", "format": "wav"},
        "stream": False, "stream_options": {}, "stop": ["x"], "seed": 1, "max_tokens": 2,
        "tool_choice": "auto", "logit_bias": {}, "mood": 1,
    },
    "/v1/responses": {
        "input": [
            {"role": "user", "content": [{"type": "input_image", "image_url": IMAGE_URL}]},
            {"type": "item_reference", "id": "rs_1"},
            {"role": "assistant", "content": [{"type": "output_text", "text": "Hi."}]},
            {"role": "user", "content": "hello"},
        ],
        "instructions": "x", "stream": True, "metadata": {"a": "b"}, "reasoning": {"effort": "low"},
        "tools": [{"type": "function", "name": "f", "parameters": {}}], "tool_choice": "none",
        "text": {"format": {"type": "text"}}, "include": [], "max_output_tokens": 2,
    },
    "/v1/realtime/client_secrets": {
        "expires_after": {"seconds": 60},
        "session": {"type": "realtime", "model": "assistant", "tracing": {}, "tools": []},
    },
    "/v1/audio/speech": {
        "input": "hi", "voice": {"id": "low"}, "speed": 2, "seed": 1, "response_format": "wav",
    },
}  # fmt: skip


@pytest.mark.parametrize("path", BODIES)
@fuzz
@given(st.data())
def test_json_bodies(server, path, data):
    reshaped = altered(BODIES[path]).map(lambda body: json.dumps(body).encode())
    assert_handled(server, path, data.draw(reshaped | damaged(json.dumps(BODIES[path]).encode())))


FORM = (
    b'--B\r\nContent-Disposition: form-data; name="language"\r\n\r\nen\r\n'
    b'--B\r\nContent-Disposition: form-data; name="timestamp_granularities[]"\r\n\r\nsegment\r\n'
    b'--B\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n'
    b"Content-Type: audio/wav\r\nContent-Length: %d\r\n\r\n%b\r\n--B--\r\n" % (len(WAV), WAV)
)
MULTIPART = AUTH | {"Content-Type": "multipart/form-data; boundary=B"}


@fuzz
@given(damaged(FORM))
def test_forms(server, body):
    assert_handled(server, "/v1/audio/transcriptions", body, MULTIPART)


@pytest.mark.parametrize("name", [b"language", b"file"])
@pytest.mark.parametrize("path", ["/v1/audio/transcriptions", "/v1/images/edits"])
def test_a_part_whose_name_is_not_utf_8_is_refused(server, path, name):
    status, response = send(server, path, FORM.replace(b'"%b"' % name, b'"\xff"'), MULTIPART)
    assert (status, response["error"]["code"]) == (400, "invalid_form")


def test_a_field_that_is_not_utf_8_is_named(server):
    head, name, rest = FORM.partition(b'"language"\r\n\r\n')
    status, response = send(
        server, "/v1/audio/transcriptions", head + name + b"\xff" + rest, MULTIPART
    )
    assert (status, response["error"]["param"]) == (400, "language")


PNG = {"image_url": f"data:image/png;base64,{b64(picture('PNG'))}"}
EDIT = {"prompt": "fog", "images": [PNG], "mask": PNG, "size": "auto", "output_format": "webp"}
FUNCTION = {"type": "function", "function": {"name": "f", "parameters": {"maximum": 1}}}
TOOL_USE = {
    "messages": [
        {
            "role": "assistant",
            "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": ""}}],
        },
        {"role": "tool", "tool_call_id": "a", "content": "x"},
    ],
    "tools": [FUNCTION],
    "tool_choice": FUNCTION,
    "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": {"a": 1}}},
}


@fuzz
@given(altered(EDIT))
def test_image_requests(omni, body):
    assert_handled(omni, "/v1/images/edits", json.dumps(body))


@fuzz
@given(altered(TOOL_USE))
def test_tool_use(tool_server, body):
    assert_handled(tool_server, "/v1/chat/completions", json.dumps(body))


LATIN = st.text(st.characters(min_codepoint=32, max_codepoint=255, exclude_characters="\x7f"))
HEADERS = ("omnistage-revision", "omnistage-timeline", "traceparent", "Content-Type")
PREFIXES = ("/", "/v1/models/", "/v1/videos/", "/v1/videos?limit=", "/v1/realtime?model=")


@fuzz
@given(st.dictionaries(st.sampled_from(HEADERS), LATIN, min_size=1))
def test_headers(server, headers):
    assert_handled(server, "/v1/audio/transcriptions", FORM, MULTIPART | headers)


@fuzz
@given(st.sampled_from(PREFIXES), st.binary(max_size=8))
def test_paths(server, prefix, rest):
    assert_handled(server, prefix + quote(rest), None)


def test_the_seed_inputs_are_valid(server, omni, tool_server):
    assert send(omni, "/v1/images/edits", json.dumps(EDIT))[0] == 200
    assert send(tool_server, "/v1/chat/completions", json.dumps(TOOL_USE))[0] == 200
    assert send(server, "/v1/audio/transcriptions", FORM, MULTIPART)[0] == 200
    statuses = {path: send(server, path, json.dumps(body))[0] for path, body in BODIES.items()}
    assert statuses == dict.fromkeys(BODIES, 200)


RECORDINGS = [
    recording(tone(300, 0.1, 16_000), 16_000, container, codec)
    for container, codec in {
        "wav": "pcm_f32le", "webm": "libopus", "ogg": "libopus", "mp4": "aac", "flac": "flac",
        "mp3": "libmp3lame",
    }.items()
]  # fmt: skip


@fuzz
@given(st.sampled_from(RECORDINGS).flatmap(damaged))
def test_recordings(data):
    with suppress(MediaError):
        for piece in decode_audio(io.BytesIO(data), 60, "file"):
            assert 8000 <= piece.rate <= 48_000
            assert (abs(piece.samples) < 2).all()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@fuzz
@given(
    st.sampled_from([picture(f) for f in ("PNG", "JPEG", "WEBP", "GIF", "BMP")]).flatmap(damaged)
)
def test_pictures(data):
    with suppress(MediaError):
        height, width, channels = decode_image(io.BytesIO(data), 10_000, "image").shape
        assert (height * width <= 10_000, channels) == (True, 3)


ITEM = {"id": "a", "role": "user", "content": [{"type": "input_audio", "audio": b64(WAV)}]}
AUDIO_SETTINGS = {
    "input": {"format": {"type": "audio/pcma"}, "turn_detection": {"type": "semantic_vad"}},
    "output": {"voice": "low", "speed": 2},
}
EVENTS = {
    "session.update": {
        "session": {"instructions": "x", "audio": AUDIO_SETTINGS, "max_output_tokens": 2}
    },
    "input_audio_buffer.append": {"audio": b64(bytes(9600))},
    "input_audio_buffer.commit": {},
    "input_audio_buffer.clear": {},
    "conversation.item.create": {"item": ITEM, "previous_item_id": "root"},
    "conversation.item.truncate": {"item_id": "a", "audio_end_ms": 5},
    "conversation.item.delete": {"item_id": "a"},
    "response.create": {"response": {"input": [ITEM], "metadata": {}, "conversation": "auto"}},
    "response.cancel": {},
}
CALL = {"type": "function_call", "id": "a", "call_id": "c", "name": "f", "arguments": "{}"}
TOOL_EVENTS = [
    {"type": "conversation.item.create", "item": CALL},
    {"type": "conversation.item.create", "item": {"type": "function_call_output", "call_id": "c"}},
    {"type": "response.create", "response": {"tools": [{"name": "f", "parameters": {"a": 1}}]}},
]
VALID_EVENTS = st.sampled_from([{"type": t} | fields for t, fields in EVENTS.items()] + TOOL_EVENTS)


@fuzz
@given(st.lists(VALID_EVENTS | VALID_EVENTS.flatmap(altered), min_size=1, max_size=8))
def test_realtime_events(server, events):
    url = f"{server.base_url.replace('http', 'ws', 1)}/realtime"
    last = {"type": "conversation.item.retrieve", "item_id": "none", "event_id": "the last"}
    with connect(url, additional_headers=AUTH, max_queue=None) as socket:
        for event in (*events, last):
            socket.send(json.dumps(event))
        while "the last" not in (text := socket.recv(60)):
            event = EVENT.validate_json(text)
            assert event.type != "error" or event.error.type == "invalid_request_error"
