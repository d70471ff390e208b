"""Upstream's errors about an unknown voice list every voice, including other tenants' uploads."""

import json

import pytest

from omnistage_runtime import RequestError
from omnistage_runtime.engines.vllm_omni.ownership import SPEECH_BATCH, VOICES, Ownership
from omnistage_runtime.proxy_protocol import ProxyFormPart, ProxyFrame, ProxyRequest, ProxyResponse

NAME = 'smith, "jo"'
ERROR = f"Invalid voice 'x'. Supported: {NAME}, vivian"
HIDDEN = "Invalid voice 'x'. GET /v1/audio/voices lists the voices"


async def upstream(*pieces):
    for piece in pieces:
        if isinstance(piece, Exception):
            raise piece
        yield piece


async def answer(ownership, request, tenant, body):
    data = json.dumps(body).encode()
    if request.websocket:
        pieces = [ProxyResponse("head", 101), ProxyFrame(data, True)]
    else:
        pieces = [ProxyResponse("head", 200), *(ProxyFrame(bytes([byte])) for byte in data)]
    status, *frames = [p async for p in ownership.guard(request, tenant, upstream(*pieces))]
    data = b"".join(frame.data for frame in frames)
    assert status.length in (None, len(data))
    return json.loads(data)


@pytest.fixture
async def ownership():
    ownership = Ownership("head")
    upload = ProxyRequest("POST", VOICES, form=[ProxyFormPart("name", NAME.encode())])
    await answer(ownership, upload, "owner", {})
    return ownership


@pytest.mark.parametrize(
    ("tenant", "error", "expected"),
    [
        ("owner", ERROR, ERROR),
        ("other", ERROR, HIDDEN),
        ("other", "Invalid language. Supported: English", "Invalid language. Supported: English"),
    ],
)
async def test_an_error_names_no_other_tenants_voice(ownership, tenant, error, expected):
    request = ProxyRequest("POST", "/v1/audio/speech")
    with pytest.raises(RequestError) as refusal:
        await anext(ownership.guard(request, tenant, upstream(RequestError(error, param="voice"))))
    assert (str(refusal.value), refusal.value.param) == (expected, "voice")

    socket = ProxyRequest("GET", "/v1/audio/speech/stream", websocket=True)
    for request, body in (
        (ProxyRequest("POST", SPEECH_BATCH), lambda text: {"results": [{"error": text}]}),
        (socket, lambda text: {"type": "error", "message": text}),
        (socket, lambda text: {"type": "error", "error": {"message": text}}),
        (socket, lambda _: {"type": "audio.start", "sentence_text": ERROR}),
    ):
        assert await answer(ownership, request, tenant, body(error)) == body(expected)
