"""When a request in a stored voice starts, and what its stages are sent."""

from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from omnistage_api.graph import Stage, find_route
from omnistage_runtime import Audio
from omnistage_runtime.master.errors import ApiError
from omnistage_runtime.master.http.voice_dispatch import launch_in_voice
from omnistage_runtime.master.scheduling.request import InferenceRequest
from omnistage_runtime.master.scheduling.route_plan import make_plan, make_stage_requests
from tests.http.assistant import wav
from tests.http.engines import tone
from tests.storage.test_store import patience, voice, voices_at  # noqa: F401


def speech(**params):
    return InferenceRequest(
        id="1", task="speech", inputs=[], wants=frozenset(), params=params, tenant="acme"
    )


class Model:
    """Records launches and the store's lookups. It reports its voices at its first launch."""

    def __init__(self, folder):
        self.library, self.built_in, self.events = voices_at(folder), [], []
        store = self.library._store
        head = store.head
        store.head = lambda key: self.events.append("asked") or head(key)

    @asynccontextmanager
    async def launch(self, request):
        self.built_in = ["ryan"]
        self.events.append("launched")
        yield SimpleNamespace(params=request.params)

    async def run_bulk(self, work, _):
        self.events.append("decoded")
        return work()

    async def speak(self, name):
        self.events, request = [], speech(voice=name)
        arguments = self.library, request, lambda: self.built_in, self.run_bulk, self.launch
        async with launch_in_voice(*arguments) as stream:
            return stream.params


async def test_a_cached_voice_starts_before_the_store_answers_and_is_never_stale(tmp_path):
    model, elsewhere = Model(tmp_path), voices_at(tmp_path)
    await elsewhere.save("acme", voice(), wav(tone(200, 2, 16_000), 16_000))
    clip = (await model.speak("ann"))["ref_audio"]
    assert (await model.speak("Ann"))["ref_audio"] is clip
    assert model.events == ["launched", "asked"]
    await elsewhere.save("acme", voice(), wav(tone(200, 3, 16_000), 16_000))
    assert (await model.speak("ann"))["ref_audio"].seconds == 3
    await elsewhere.delete("acme", "ann")
    for events in (["launched", "asked"], []):
        with pytest.raises(ApiError, match="there is no voice"):
            await model.speak("ann")
        assert model.events == events


async def test_a_built_in_voice_needs_no_store_even_before_a_replica_has_reported(tmp_path):
    (broken := tmp_path / "file").touch()
    assert await Model(broken).speak("Ryan") == {"voice": "Ryan"}
    with pytest.raises(ApiError, match="Not a directory"):
        await Model(broken).speak("ann")


def test_a_clip_is_sent_as_named_blocks_and_the_speech_is_not():
    """A replica that has the blocks is then sent only their names."""
    stage = Stage("speak", "speak", gives={"audio"}, tasks={"speech"}, params={"ref_audio"})
    plan = make_plan("r1", find_route([stage], "speech", {"text"}, {"audio"}), {"speak": "r1"}, ())
    request = speech(ref_audio=Audio(tone(200, 3, 16_000), 16_000))
    [sent] = make_stage_requests(plan, request, 0, block_key=0, clip_key=7).values()
    assert (len(sent.context.blobs[0].names), sent.block_key) == (2, 0)
