"""`omnistage import`, on small vLLM-Omni deploy files."""

import json

import pytest
import yaml
from typer.testing import CliRunner

from omnistage_cli.main import app

BASE = """\
async_chunk: true
connectors:
  fast:
    name: NixlConnector
    extra: {host: auto, codec_chunk_frames: 25, context: 5}
stages:
  - stage_id: 0
    devices: "0"
    default_sampling_params: {temperature: 0.5, top_k: 3}
    hf_overrides: {a: 1}
  - stage_id: 1
    devices: "1"
    input_connectors: {from_stage_0: fast}
platforms:
  npu:
    model_runner: v1
    stages:
      - {stage_id: 0, devices: "0,1", tensor_parallel_size: 2, env: {HCCL: 1}}
      - {stage_id: 1, devices: "2"}
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "base.yaml").write_text(BASE)

    def run(content, *flags):
        data = content if isinstance(content, bytes | str) else yaml.safe_dump(content)
        (tmp_path / "my.yaml").write_bytes(data if isinstance(data, bytes) else data.encode())
        return CliRunner().invoke(app, ["import", "my.yaml", "--model=Org/3B_Talk.v2", *flags])

    return run


def stages_of(result):
    assert result.exit_code == 0, result.output
    checked = CliRunner().invoke(app, ["validate", "-"], input=result.stdout)
    assert checked.exit_code == 0, checked.output
    return yaml.safe_load(result.stdout)["spec"]["stages"]


def test_a_deploy_file_becomes_a_model_served_under_its_checkpoint_name(run):
    result = run(BASE, "--stage-names=talk, voice")
    model = yaml.safe_load(result.stdout)
    assert model["metadata"] == {"name": "model-3b-talk-v2"}
    assert [model["spec"]["model"]] == model["spec"]["servedModelNames"] == ["Org/3B_Talk.v2"]
    common = {"engine": "vllm-omni", "pools": ["h100"]}
    deploy = {"base": "none", "async_chunk": True, "platforms": {"npu": {"model_runner": "v1"}}}
    talk = {
        "deploy": deploy,
        "default_sampling_params": {"temperature": 0.5, "top_k": 3},
        "hf_overrides": {"a": 1},
        "platforms": {"npu": {"tensor_parallel_size": 2}},
    }
    voice = {"connector": {"codec_chunk_frames": 25, "context": 5}}
    assert stages_of(result) == [
        {"name": "talk", **common, "options": talk},
        {"name": "voice", **common, "options": voice},
    ]


def test_base_config_inheritance_merges_some_mappings_and_replaces_others(run, tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/middle.yaml").write_text("base_config: ../base.yaml\nasync_chunk: false\n")
    own = {"default_sampling_params": {"top_k": 9}, "hf_overrides": {"b": 2}}
    first, second = stages_of(
        run(
            {
                "base_config": "sub/middle.yaml",
                "connectors": {"fast": {"extra": {"context": 7}}},
                "stages": [{"stage_id": 0, **own, "engine_args": {"max_num_seqs": 4}}],
                "platforms": {"npu": {"stages": [{"stage_id": 0, "enforce_eager": True}]}},
            }
        )
    )
    options = first["options"]
    assert options["deploy"]["async_chunk"] is False
    assert options["default_sampling_params"] == {"temperature": 0.5, "top_k": 9}
    assert (options["hf_overrides"], options["max_num_seqs"]) == ({"b": 2}, 4)
    assert options["platforms"] == {"npu": {"tensor_parallel_size": 2, "enforce_eager": True}}
    assert second["options"]["connector"] == {"codec_chunk_frames": 25, "context": 7}


def test_an_edge_is_declared_only_where_the_file_declares_it(run):
    edge = {"output_connectors": {"to_stage_2": {"name": "SharedMemoryConnector"}}}
    stages = stages_of(run({"stages": [{"stage_id": 0}, {"stage_id": 1, **edge}, {"stage_id": 2}]}))
    assert [stage.get("options") for stage in stages[1:]] == [None, {"connector": {}}]


def test_a_pool_gets_the_devices_and_variables_of_its_platform(run):
    env = [{"name": "HCCL", "value": "1"}]
    alone, _ = stages_of(run(BASE, "--pool=ascend"))
    assert (alone["pools"], alone["devices"], alone["env"]) == (["ascend"], 2, env)
    second, other = stages_of(run(BASE, "--pool=h100", "--pool=mine=npu"))
    assert second["options"]["devices"] == "0"
    overrides = {"mine": {"devices": 2, "options": {"devices": "0,1"}, "env": env}}
    assert (second["poolOverrides"], other.get("poolOverrides")) == (overrides, None)


def test_one_pools_variables_do_not_apply_in_another(run):
    first, _ = stages_of(run(BASE, "--pool=ascend", "--pool=l4"))
    assert "env" not in first
    assert "env" not in first["poolOverrides"]["l4"]
    assert first["poolOverrides"]["ascend"] == {"env": [{"name": "HCCL", "value": "1"}]}


def placed(devices, replicas=1, **settings):
    return {"devices": devices, "num_replicas": replicas, **settings}


def summary(stage):
    """Summarizes a stage. `2x4@0,1` is 2 replicas with 4 devices each, of which it uses 0 and 1."""
    own = stage.get("options", {}).get("devices")
    devices = stage.get("devices", 1) if "pools" in stage else 0
    where = stage.get("colocateWith") or f"{stage.get('replicas', 1)}x{devices}"
    return f"{where}@{own}" if own else where


@pytest.mark.parametrize(
    ("stages", "expected"),
    [
        ([placed("0"), placed("1"), placed("1")], ["1x1", "1x1", "stage-1"]),
        ([placed(0), placed(" 1 "), placed([0])], ["1x1", "1x1", "stage-0"]),
        ([placed("4,5,6,7"), placed("7")], ["1x4@0,1,2,3", "stage-0@3"]),
        ([placed("0"), placed("1"), placed("0,1")], ["1x2@0", "stage-0@1", "stage-0@0,1"]),
        ([placed("0"), placed("1,2,3", 3)], ["1x1", "3x1"]),
        ([placed("0"), placed("1,2", 2), placed("1,2", 2)], ["1x1", "2x1", "stage-1"]),
        ([placed("0"), placed("1,2", 2), placed("2")], ["1x1", "2x1", "1x1"]),
        ([placed("0,1", 2), placed("2,3,4,5", 4)], ["2x1", "2x1"]),
        ([placed("0,1,2", 3), placed("3")], ["1x1", "1x1", "2x1"]),
        ([placed("0,1", 2, tensor_parallel_size=2)], ["2x2@0,1"]),
        ([{"parallel_config": {"ulysses_degree": 2, "cfg_parallel_size": 2}}], ["1x4@0,1,2,3"]),
        ([{"runtime": placed("0")}, {"runtime": placed("1,2", 2)}], ["1x1", "2x1"]),
        ([placed("0"), placed("cpu")], ["1x1", "1x0"]),
    ],
)
def test_devices_and_counts_become_pods(run, stages, expected):
    file = {"stages": [{"stage_id": id, **stage} for id, stage in enumerate(stages)]}
    assert list(map(summary, stages_of(run(file)))) == expected


def test_split_gives_each_stage_its_own_pod(run):
    result = run(BASE.replace('"1"', '"0"'), "--split")
    assert list(map(summary, stages_of(result))) == ["1x1", "1x1"]
    assert "stage-0 and stage-1 shared a device" in result.stderr


INHERIT_BASE = "base_config: base.yaml\n"


@pytest.mark.parametrize(
    ("text", "note"),
    [
        (BASE, "not NixlConnector. Left out: host."),
        (BASE, "platforms.npu also sets devices and env"),
        (INHERIT_BASE + "asnyc_chunk: false", "'asnyc_chunk' is left out"),
        (INHERIT_BASE + "connectors: {spare: {name: X}}", "no edge uses are left out: spare"),
        (INHERIT_BASE + "platforms: {tpu: {stages: []}}", "platform 'tpu' is left out"),
        (INHERIT_BASE + "platforms: {npu: {stages: [{stage_id: 5}]}}", "platforms.npu: stage 5"),
        (INHERIT_BASE + "platforms: {cuda: {cuda_mps: true}}", "cuda_mps is left out"),
        (INHERIT_BASE + "stages: [{stage_id: 3}]", "no stage 2"),
        (INHERIT_BASE + "stages: [{stage_id: 1, model: Org/Other}]", "not pinned"),
        (
            INHERIT_BASE + "stages: [{stage_id: 1, devices: 0, env: {A: b}}]",
            "A is set for all its stages",
        ),
        (INHERIT_BASE + "stages: [{stage_id: 1, hf_overrides: {a: null}}]", "--server-side"),
        (INHERIT_BASE + 'connectors: {"x\\nkind: Pod": {}}', r"x\nkind: Pod"),
    ],
)
def test_dropped_settings_are_noted_on_stderr_and_in_comments(run, text, note):
    result = run(text)
    stages_of(result)
    comments = [line.lstrip("# ") for line in result.stdout.splitlines() if line[0] == "#"]
    assert note in result.stderr
    assert note in " ".join(comments)


@pytest.mark.parametrize(
    ("file", "pipeline", "model", "example"),
    [
        ("my.yaml", None, "Qwen/Qwen3-TTS-12Hz-0.6B-Base", "qwen3-tts-cloning"),
        ("qwen3_tts.yaml", None, "/models/ours", "qwen3-tts"),
        ("my.yaml", "qwen3_tts", "/models/ours", "qwen3-tts"),
        ("my.yaml", None, "/models/ours", None),
    ],
)
def test_qwen3_tts_is_pointed_to_its_own_engines(tmp_path, file, pipeline, model, example):
    (path := tmp_path / file).write_text(BASE + (f"pipeline: {pipeline}" if pipeline else ""))
    notes = CliRunner().invoke(app, ["import", str(path), f"--model={model}"]).stderr
    assert f"examples/{example}.yaml" in notes if example else "qwen-tts-talker" not in notes


def test_strings_stay_strings_for_kubectl(run):
    result = run("stages: [{stage_id: 0, env: {A: 'y', B: '1e3', C: 4194304, D: 9.0}}]")
    assert [v["value"] for v in stages_of(result)[0]["env"]] == ["y", "1e3", "4194304", "9.0"]
    assert "value: 'y'" in result.stdout


@pytest.mark.parametrize(
    "saved",
    [
        BASE.replace("\n", "\r\n").encode("utf-8-sig"),
        BASE.encode("utf-16"),
        f"# Mine\n---\n{BASE}...\n",
        json.dumps(yaml.safe_load(BASE)),
    ],
    ids=["windows", "utf-16", "marked", "json"],
)
def test_encoding_line_endings_and_json_syntax_do_not_change_the_result(run, saved):
    assert stages_of(run(saved)) == stages_of(run(BASE))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "my.yaml: it holds nothing"),
        (f"{BASE}---\n{BASE}", "it holds 2 documents"),
        ("- stage_id: 0", "my.yaml:1: "),
        ("async_chunk: true", "describes no pipeline"),
        ("stage_args: []", "my.yaml:1: stage_args: vLLM-Omni 0.30 no longer reads"),
        ("apiVersion: v1\nkind: Pod", "this is a Kubernetes manifest"),
        ("base_config: gone.yaml", "my.yaml:1: base_config: there is no file gone.yaml"),
        ("base_config: ./my.yaml", "inherits from itself"),
        (INHERIT_BASE + "async_chunk: perhaps", "my.yaml:2: async_chunk"),
        (INHERIT_BASE + "dtype: ${oc.env:DTYPE}", "my.yaml:2: dtype: an interpolation"),
        ("stages: {stage_id: 0}", "my.yaml:1: stages"),
        ("stages:\n- devices: '0'", "my.yaml:2: stages[0].stage_id"),
        ("stages:\n- stage_id: 0\n- stage_id: 0", "stage_id 0 is repeated"),
        ("stages:\n- stage_id: 0\n  devices: 0-3", "my.yaml:3: stages[0].devices"),
        ("stages:\n- stage_id: 0\n  num_replicas: 0", "my.yaml:3: stages[0].num_replicas"),
        ("stages:\n- {stage_id: 0, engine_args: {env: x}}", "2: stages[0].engine_args.env"),
        ("stages:\n- {stage_id: 0, devices: '0,1,2', num_replicas: 2}", "List 1 or 2 in devices"),
        (BASE.replace("0: fast", "0: slow"), "the connector 'slow', which is not defined"),
        (BASE.replace("from_stage_0", "from_stage_7"), "'from_stage_7', which names no stage"),
    ],
)
def test_a_bad_file_is_reported_and_no_manifest_is_printed(run, text, message):
    result = run(text)
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--pool=mi300", "mi300=PLATFORM"),
        ("--stage-names=one", "2 stage(s), and --stage-names 1"),
        ("--name=My Model", "metadata.name"),
    ],
)
def test_a_bad_flag_is_reported(run, flag, message):
    result = run(BASE, flag)
    assert result.exit_code
    assert message in result.stderr
