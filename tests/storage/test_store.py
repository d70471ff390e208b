"""The store's layout and its failures, in a folder and on a real S3 server."""

import asyncio
import errno
import os
import shutil
import socket
import threading
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from omnistage_api.launch import STORE_VARIABLE_PREFIX, MasterLaunch, StoreLaunch
from omnistage_runtime.master.errors import ApiError
from omnistage_runtime.master.http import voice_library
from omnistage_runtime.master.http.responses import storage as responses
from omnistage_runtime.master.http.video_jobs import JobOwner, VideoJob
from omnistage_runtime.master.http.video_storage import VideoStorage
from omnistage_runtime.master.http.voice_library import StoredVoice, VoiceLibrary
from omnistage_runtime.master.memory import MemoryPool
from omnistage_runtime.master.store import layout, objects
from omnistage_runtime.master.store.layout import ModelStore
from tests.http.assistant import wav
from tests.http.engines import tone
from tests.storage import servers

SAMPLE = Path(__file__).parent / "layout-1"
"""As the first release with a store wrote it. Never change it: add a sample for a new version."""
POOL = MemoryPool(2**30)


def store_at(location, namespace="prod", model="tts"):
    unused = dict.fromkeys(["identity", "key_file", "table_file", "discovery"], "")
    store = StoreLaunch(str(location))
    return ModelStore(MasterLaunch(model=model, namespace=namespace, store=store, **unused))


def voices_at(*where):
    return VoiceLibrary(store_at(*where), POOL)


def voice(name="Ann"):
    return StoredVoice(name=name, consent="c", created_at=1, file_size=3, mime_type="audio/wav")


async def clip_of(voices, tenant="acme", name="ann"):
    with POOL.reservation(tenant) as memory:
        record = await voices.read(tenant, name, memory)
    return record and bytes(record.payload)


def context(store):
    reservation = partial(POOL.reservation, "acme")
    app = SimpleNamespace(store=store)
    return SimpleNamespace(app=app, tenant="acme", memory=reservation(), reservation=reservation)


def video(content=b"mp4"):
    fields = {"model": "m", "prompt": "a cat", "size": "8x8", "seconds": "1", "content": content}
    return VideoJob(id=JobOwner("10.0.0.1:8000").new_id(b"key"), tenant="acme", **fields)


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    """A new S3 server takes many seconds over its first write."""
    monkeypatch.setattr(objects, "DEADLINE_SECONDS", 120)


@pytest.fixture(params=["folder", "s3"])
def location(request, tmp_path):
    if request.param == "folder":
        return tmp_path / "store"
    request.getfixturevalue("bucket")
    return f"s3://{servers.BUCKET}/{tmp_path.name}/"


async def test_namespaces_models_and_tenants_stay_apart(location):
    await voices_at(location).save("acme", voice(), b"one")
    for where, tenant in [(["test"], "acme"), (["prod", "tts2"], "acme"), ([], "acm"), ([], "")]:
        other = voices_at(location, *where)
        assert (await other.list(tenant), await other.delete(tenant, "ann")) == ([], False)
    voices = voices_at(location)
    assert (await voices.list("acme"), await clip_of(voices)) == ([voice()], b"one")
    before = await voices.find("acme", "ann")
    await voices_at(location).save("acme", voice("ANN"), b"two")
    assert (await voices.find("acme", "ann")).version != before.version
    assert [each.name for each in await voices.list("acme")] == ["ANN"]
    assert (await voices.delete("acme", "Ann"), await clip_of(voices)) == (True, None)


async def test_videos_expire_and_are_swept_and_voices_are_not(location, monkeypatch):
    store, job = store_at(location), video(os.urandom(5 * 2**20))
    videos, memory = VideoStorage(store, POOL), POOL.reservation("acme")
    await VoiceLibrary(store, POOL).save("acme", voice(), b"one")
    assert await videos.save(job)
    await store.delete_expired("video-files")
    found = await videos.find("acme", job.id, memory)
    assert b"".join([piece async for piece in videos.content("acme", found)]) == job.content

    later = layout.time.time() + 40 * 86_400
    monkeypatch.setattr(layout, "time", SimpleNamespace(time=lambda: later, monotonic=lambda: 0))
    assert (await videos.find("acme", job.id, memory), await videos.ids("acme")) == (None, [])
    for collection in layout.LIFETIME_SECONDS:
        await store.delete_expired(collection)
    left = [each.key.partition("/")[0] async for each in (await store.objects()).list("")]
    assert sorted(left) == ["layout.json", "voices"]


async def test_a_video_that_is_deleted_as_it_is_saved_leaves_nothing(tmp_path):
    videos = VideoStorage(store_at(tmp_path), POOL)
    saving = asyncio.create_task(videos.save(video()))
    await asyncio.sleep(0)
    saving.cancel()
    await asyncio.wait([saving])
    assert list(tmp_path.glob("prod/tts/video*/*/*")) == []


async def test_the_committed_sample_of_the_first_layout_is_read(tmp_path):
    shutil.copytree(SAMPLE, tmp_path / "store", copy_function=shutil.copy)  # so it is not expired
    store, memory = store_at(tmp_path / "store"), POOL.reservation("acme")
    voices, videos = VoiceLibrary(store, POOL), VideoStorage(store, POOL)
    [ann] = await voices.list("acme")
    assert (ann.name, ann.ref_text, await clip_of(voices, name="ZOË")) == ("Zoë", "Hi.", b"RIFF\n")
    [job_id] = await videos.ids("acme")
    found = await videos.find("acme", job_id, memory)
    assert found.job.items() >= {"prompt": "a cat", "status": "completed"}.items()
    assert [piece async for piece in videos.content("acme", found)] == [b"mp4"]
    ctx = context(store)
    history = await responses.history(ctx, "resp_" + "2" * 24)
    assert [item.role for item in history.items] == ["user", "assistant"] * 2
    item_id = "msg_" + "1" * 24 + "00"
    assert (await responses.referenced_items(ctx, [item_id]))[item_id].content[0].text == "Re: one"


async def test_a_later_layout_is_refused_by_name_and_left_alone(tmp_path):
    (tmp_path / "prod/tts").mkdir(parents=True)
    (tmp_path / "prod/tts/layout.json").write_text('{"version": 2}')
    voices = voices_at(tmp_path)
    for call in (
        voices.list("acme"),
        voices.save("acme", voice(), b""),
        voices.delete("acme", "a"),
    ):
        with pytest.raises(ApiError, match="layout version 2, and this release reads up to 1"):
            await call
    assert [path.name for path in (tmp_path / "prod/tts").iterdir()] == ["layout.json"]


async def test_a_full_disk_keeps_the_old_voice_and_lets_it_be_deleted(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    await (voices := voices_at(tmp_path)).save("acme", voice(), b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ApiError, match="is full"):
        await voices.save("acme", voice(), b"new")
    assert (await clip_of(voices), list(tmp_path.glob("*/*/staging/*"))) == (b"old", [])
    assert await voices.delete("acme", "ann")


@pytest.mark.parametrize("kept_bytes", [0, 20, -1])
async def test_a_damaged_voice_is_named_and_hides_no_other(tmp_path, kept_bytes):
    await (voices := voices_at(tmp_path)).save("acme", voice(), b"one")
    [file] = tmp_path.glob("*/*/voices/*/*")
    file.write_bytes(file.read_bytes()[:kept_bytes])
    await voices.save("acme", voice("Bob"), b"two")
    with pytest.raises(ApiError, match=f"{file.name} is damaged"):
        await clip_of(voices)
    assert (await voices.list("acme"))[-1].name == "Bob"
    assert await voices.delete("acme", "ann")


@pytest.mark.parametrize(
    ("spellings", "digest"),
    [
        (["Zoë", "ZOE\u0308 "], "2752b88686847fa5c86f47b94ce652b7"),
        (["山田 太郎", "山田\u3000太郎"], layout.name_digest("山田 太郎")),
        (["\u0390", "\u0390".upper()], layout.name_digest("\u0390")),
        (["Strauß", "STRAUSS"], layout.name_digest("strauss")),
    ],
)
def test_the_spellings_of_a_name_have_one_id_for_ever(spellings, digest):
    assert set(map(voice_library.voice_id, spellings)) == {f"voice_{digest}"}


async def test_reading_creates_nothing_and_the_folder_is_always_private(tmp_path):
    voices = voices_at(folder := tmp_path / "store")
    assert (await voices.list("acme"), await voices.delete("acme", "ann")) == ([], False)
    for _ in range(2):
        assert not folder.exists()
        await voices.save("acme", voice(), b"one")
        assert (await clip_of(voices), folder.stat().st_mode & 0o777) == (b"one", 0o700)
        shutil.rmtree(folder)


async def test_files_that_other_programs_leave_are_not_voices(tmp_path):
    await (voices := voices_at(tmp_path)).save("acme", voice(), b"one")
    [file] = tmp_path.glob("*/*/voices/*/*")
    for name in (".nfs0001", f"{file.name}.bak"):
        shutil.copy(file, file.with_name(name))
    assert await voices.list("acme") == [voice()]


async def test_a_write_that_timed_out_does_not_undo_a_later_one(tmp_path, monkeypatch):
    voices, recovered = VoiceLibrary(store := store_at(tmp_path), POOL), threading.Event()
    await voices.save("acme", voice(), b"first")
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: recovered.wait(60))
        patch.setattr(objects, "DEADLINE_SECONDS", 0.05)
        with pytest.raises(ApiError, match="did not answer"):
            await voices.save("acme", voice(), b"late")
        patch.setattr(objects, "DEADLINE_SECONDS", 3600)
        patch.setattr(layout, "STALLED_SECONDS", 0.05)
        response = {"id": "resp_" + "0" * 24}
        assert not await responses.save(context(store), response, [], b"[]", required=False)
    await voices.save("acme", voice(), b"last")
    recovered.set()
    await asyncio.to_thread(store._objects._threads.shutdown)
    assert await clip_of(voices) == b"last"


async def test_requests_that_come_together_decode_a_voice_once_and_share_it(tmp_path):
    async def run_bulk(work, _):
        decodings.append(work)
        return work()

    pool, decodings = MemoryPool(2**30), []
    voices = VoiceLibrary(store_at(tmp_path), pool)
    await voices.save("acme", voice(), wav(tone(200, 2, 16_000), 16_000))
    loaded = await asyncio.gather(*(voices.load("acme", "ann", run_bulk) for _ in range(8)))
    assert (len(decodings), len(set(loaded))) == (1, 1)
    with voices.using("acme", loaded[0]), voices.using("acme", loaded[1]):
        await voices_at(tmp_path).delete("acme", "ann")
        assert await voices.load("acme", "ann", run_bulk) is None
        assert pool.used == loaded[0].memory_bytes
    assert pool.used == 0


async def test_a_long_conversation_is_read_whole_from_records_of_one_size(tmp_path, monkeypatch):
    monkeypatch.setattr(responses, "MAX_EARLIER_IDS", 3)
    ctx, previous = context(store_at(tmp_path)), None
    for turn in range(11):
        history = await responses.history(ctx, previous)
        assert [item.content for item in history.items] == [f"{n:02}" for n in range(turn)]
        response = {"id": (previous := f"resp_{turn:024}"), "output": []}
        items = b'[{"type":"message","role":"user","content":"%02d"}]' % turn
        await responses.save(ctx, response, history.ids, items, required=True)
    sizes = [path.stat().st_size for path in sorted(tmp_path.glob("*/*/responses/*/*"))]
    assert len(set(sizes[3:])) == 1


async def test_a_tenant_at_its_limit_can_still_replace_a_voice(tmp_path, monkeypatch):
    monkeypatch.setattr(voice_library, "MAX_VOICES", 1)
    await (voices := voices_at(tmp_path)).save("acme", voice(), b"one")
    await voices.check_room("acme", "ANN")
    with pytest.raises(ApiError, match="delete one first"):
        await voices.check_room("acme", "Bob")


async def test_a_bucket_that_fails_gives_the_cause(bucket, monkeypatch):
    async def failure(url=f"s3://{servers.BUCKET}", **variables):
        with monkeypatch.context() as patch, pytest.raises(ApiError) as raised:  # noqa: PT012
            for name, value in variables.items():
                patch.setenv(name, os.environ[name])  # restores what the store overwrites
                patch.setenv(STORE_VARIABLE_PREFIX + name, value)
            await voices_at(url).find("acme", "ann")
        assert raised.value.status == 503
        return str(raised.value)

    assert "403 SignatureDoesNotMatch" in await failure(AWS_SECRET_ACCESS_KEY="wrong")
    assert "404 NoSuchBucket" in await failure("s3://no-such-bucket")
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{server.getsockname()[1]}"
        assert "is out of reach" in await failure(AWS_ENDPOINT_URL=endpoint)
        server.listen()
        monkeypatch.setattr(objects, "DEADLINE_SECONDS", 0.2)
        assert "did not answer" in await failure(AWS_ENDPOINT_URL=endpoint)
