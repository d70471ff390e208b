"""`omnistage profile`: what it records and replays. No test looks at how long anything took."""

import json
import re
from dataclasses import astuple

import pytest
import yaml

from omnistage_api import units
from omnistage_api.resources import AcceleratorPoolSpec
from omnistage_api.validation import parse_model
from omnistage_cli.profiling.format import read_profile
from omnistage_cli.profiling.job import job_objects
from omnistage_cli.profiling.recording import Exchange, Output, Packed, RecordedRun
from omnistage_cli.profiling.traces import make_trace
from omnistage_cli.profiling.trials import Replay, Trial, slowdown_in
from omnistage_operator.names import Owner
from omnistage_operator.settings import Images
from tests.cli.profiles import model, omnistage
from tests.serving import ROOT, omnimodel

PARENTS = {"a": (), "b": ("a",)}


@pytest.fixture
def manifest(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    options = {"log": str(tmp_path / "log")}
    encode = {
        "name": "encode",
        "engine": "tests.cli.profiled_engines:Encode",
        "gives": ["text", "tensors"],
    }
    voice = {"name": "voice", "engine": "tests.cli.profiled_engines:Voice", "options": options}
    voice |= {"takes": ["tensors"], "gives": ["audio"], "maxConcurrency": 4}
    (file := tmp_path / "model.yaml").write_text(
        yaml.safe_dump(omnimodel(encode | {"maxConcurrency": 2}, voice))
    )
    return file


def test_a_stage_is_replayed_on_what_the_one_before_it_gave(manifest, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("one three\nfail\nseventeen")
    recording, file, log = tmp_path / "inputs", tmp_path / "profile.yaml", tmp_path / "log"
    command = ["profile", manifest, "--load=voice", f"--prompts={prompts}", "--requests=2"]
    command += ["--seconds=0.05", f"--recording={recording}", "-o", file]
    progress = omnistage(*command).stderr

    assert "at concurrency 2" in progress
    assert re.search("is left out: .*this prompt fails", progress)
    profile = read_profile(file)
    encode, voice = profile.stages.values()
    assert (profile.route, profile.pool) == (["encode", "voice"], "cpu")
    assert [level.concurrency for level in encode.levels] == [1, 2]
    assert [trace.texts for trace in encode.traces] == [[1, 1, 0], [1, 0]]
    assert [trace.audio for trace in voice.traces] == [[0.3, 0.5, 0], [0.9, 0]]
    assert voice.traces[0].needs["encode"][0] == encode.traces[0].given[0]
    assert (list(encode.beside), list(voice.beside)) == (["voice"], ["encode"])
    assert voice.max_concurrency == 2, "it runs out of memory with three requests"
    assert voice.memory_bytes > 2**24
    replays = [line for line in log.read_text().splitlines() if line.startswith("profile-")]
    assert {line.partition(" ")[2] for line in replays} == {"[3, 5]", "[9]"}
    assert len(set(replays)) == len(replays), "a tenant's cache would have held a repeated request"
    plan = omnistage("plan", manifest, "--profile", file, "--rate=0.001", "--slo=rtf=999", "-ojson")
    parse_model(json.loads(plan.stdout)["manifest"])

    log.unlink()
    omnistage(*command, "--stage=voice")
    assert list(read_profile(file).stages) == ["voice"]
    assert {line.partition(" ")[2] for line in log.read_text().splitlines()} == {"[3, 5]", "[9]"}
    assert (
        "was recorded with the load voice" in omnistage(*command, "--field=n=1", exit_code=1).stderr
    )


def test_a_recording_whose_requests_all_fail_is_given_up_with_their_error(manifest, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("fail")
    command = ("profile", manifest, "--load=voice", f"--prompts={prompts}", "-o", tmp_path / "p")
    last_line = omnistage(*command, exit_code=1).stderr.splitlines()[-1]
    assert re.search("3 voice requests failed: .*this prompt fails", last_line)


def test_a_stage_that_cannot_load_is_named_and_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    (file := tmp_path / "m.yaml").write_text(
        yaml.safe_dump(model("a", engine="tests.cli.engines:Broken"))
    )
    result = omnistage("profile", file, "--load=text", "-o", tmp_path / "p.yaml", exit_code=1)
    assert "stage a failed to load: FileNotFoundError" in result.stderr.splitlines()[-1]
    assert list(tmp_path.iterdir()) == [file]


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--stage=vioce", "the model has no stage 'vioce'"),
        ("--stage=voice", "--stage needs a --recording that exists"),
        ("--output=/no/such/p.yaml", "cannot write /no/such/p.yaml"),
        ("--recording=pyproject.toml", "pyproject.toml is not a recording"),
    ],
)
def test_bad_options_are_refused_before_anything_loads(manifest, tmp_path, option, message):
    command = ("profile", manifest, "--load=voice", "-o", tmp_path / "p.yaml", option)
    assert message in omnistage(*command, exit_code=1).stderr


def test_a_trial_counts_only_the_steps_that_begin_in_its_window():
    def replay(start, *times):
        return Replay(0, start, [Output(time, text=True) for time in times])

    alone = {0: replay(0, 1, 2, 3)}
    ramping_up, longer_answer = replay(8, 9, 10, 13), replay(10, 12, 15, 18, 21, 99)
    trial = Trial({"a": 2}, 10, 20, {"a": [ramping_up, longer_answer, replay(21)]})
    assert astuple(slowdown_in(trial, "a", alone)) == pytest.approx((2, 3, 8 / 3))


def exchange(**outputs):
    runs = {
        stage: [RecordedRun(0, 0, "chat", frozenset(), Packed(b""), outputs=each)]
        for stage, each in outputs.items()
    }
    return Exchange(runs)


def test_a_trace_leaves_out_input_that_an_engine_only_read_ahead():
    words = [Output(time, text=True) for time in range(1, 10)] + [Output(10)]
    spoken = [Output(7.5, audio=1, read={"a": 7}), Output(14, audio=1, read={"a": 10}), Output(14)]
    replayed = [Output(4, audio=1), Output(8, audio=1), Output(8)]
    trace = make_trace(exchange(a=words, b=spoken), "b", PARENTS, replayed)
    assert (trace.seconds, trace.needs) == ([4, 4, 0], {"a": [0.5, 1, 1]})


def test_a_long_trace_is_short_and_loses_no_time_when_a_replay_cuts_it_differently():
    live = [Output(n, audio=0.1) for n in range(1000)] + [Output(1000)]
    replayed = [Output(0.5, audio=0.1), Output(10, audio=99.9), Output(10)]
    trace = make_trace(exchange(a=live), "a", PARENTS, replayed)
    assert len(trace.seconds) < 36
    assert trace.seconds[0] == pytest.approx(0.5)
    assert (sum(trace.seconds), sum(trace.audio)) == pytest.approx((10, 100), abs=0.01)


def test_merging_steps_does_not_delay_the_first_chunks_of_the_next_stage():
    frames = [Output(n) for n in range(1, 127)]
    chunks = [Output(n + 0.1, audio=1, read={"a": n}) for n in (2, 9, 17, 126)]
    recorded = exchange(a=frames, b=chunks)
    talker = make_trace(recorded, "a", PARENTS, frames)
    vocoder = make_trace(recorded, "b", PARENTS, [Output(n / 10, audio=1) for n in range(1, 5)])
    assert set(vocoder.needs["a"]) <= set(talker.given)


def test_the_job_has_a_replicas_devices_and_needs_nothing_of_a_running_model():
    (unit,) = units.units(parse_model(model("a", pools=["dra"])).spec)
    pool = AcceleratorPoolSpec(deviceClassName="gpu.nvidia.com")
    claim, job = job_objects(Owner("p", "team", "none"), unit, "dra", pool, Images())
    pod = job["spec"]["template"]
    assert (
        pod["spec"]["resourceClaims"][0]["resourceClaimTemplateName"] == claim["metadata"]["name"]
    )
    assert not any({"secret", "configMap"} & volume.keys() for volume in pod["spec"]["volumes"])
    assert not any(label.startswith("omnistage.dev/") for label in pod["metadata"]["labels"])
