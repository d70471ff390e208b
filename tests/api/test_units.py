"""Units, revision hashes, and the precedence of model, pool and stage settings."""

import msgspec
import pytest

from omnistage_api.control import Limits, Revision
from omnistage_api.resources import AcceleratorPoolSpec
from omnistage_api.units import graph, limits, revision, slots, units
from tests.api.manifests import CHAT, A, B, spec_of, stage

GPUS = AcceleratorPoolSpec(resourceName="nvidia.com/gpu")


def env(**values):
    return [{"name": name, "value": value} for name, value in values.items()]


def test_revisions_are_the_same_in_every_release():
    """If these hashes change, an upgrade restarts every replica of every model."""
    spec = spec_of(
        CHAT | {"options": {"max_tokens": 9}, "maxConcurrency": 3, "env": env(A="1")},
        stage("talk", pools=["l4"], deviceMemory="4Gi", poolOverrides={"l4": {"devices": 2}}),
        stage("voice", colocateWith="talk", gives=["audio"], options={"pitch": [1, 2.5]}),
        stage("plain", after=["think"], resources={"limits": {"cpu": 2}}, image="own"),
        model="org/model",
        modelRevision="v2",
        image="runtime",
        hub={"tokenSecret": "hub"},
        cache={"weights": {"claimName": "weights"}},
        network={"hostNetwork": True, "portRange": {"from": 21000}},
        timeouts={"drainSeconds": 30},
        podTemplate={"spec": {"serviceAccountName": "models"}},
        restartToken="1",
    )
    assert revision(spec).units == {
        "think": "ncnkzvksgq",
        "talk": "jgnhjfzmrh",
        "plain": "nzzxrmwjbd",
    }
    assert revision(spec).name == "dmbxwlmwpj"
    assert revision(spec_of(A)).name == "lglvhjtqsc"


@pytest.mark.parametrize(
    ("fields", "spec"),
    [
        ({"replicas": 3, "maxDisrupted": 0}, {}),
        ({"autoscaling": {"maxReplicas": 3}}, {}),
        ({"maxConcurrency": 16, "stallSeconds": 300, "after": [], "resources": {}}, {}),
        ({"options": {"dtype": "auto"}, "modelRevision": "main"}, {}),
        ({"model": None}, {"model": "org/chat"}),
        ({}, {"model": "org/other", "modelRevision": "v2"}),
        ({}, {"suspend": True, "servedModelNames": ["x"], "master": {"replicas": 5}}),
        ({}, {"rollout": {"paused": True, "retryToken": "2"}, "timeouts": {"holdSeconds": 1}}),
        ({}, {"network": {"encryption": True, "allowFrom": []}, "hub": {}, "cache": {}}),
    ],
)
def test_counts_explicit_defaults_and_inheritance_do_not_change_the_revision(fields, spec):
    assert revision(spec_of(CHAT | fields, **spec)) == revision(spec_of(CHAT))


@pytest.mark.parametrize(
    "fields",
    [
        {"model": "org/other"},
        {"modelRevision": "v2"},
        {"options": {"dtype": "float16"}},
        {"maxConcurrency": 2},
        {"stallSeconds": 2},
        {"image": "other"},
        {"env": env(A="1")},
        {"pools": ["l4"]},
        {"resources": {"limits": {"cpu": 1}}},
        {"podTemplate": {"spec": {"priorityClassName": "high"}}},
    ],
)
def test_an_edit_changes_only_its_own_unit(fields):
    old, new = revision(spec_of(A, CHAT, B)), revision(spec_of(A, CHAT | fields, B))
    assert [name for name in old.units if old.units[name] != new.units[name]] == ["think"]
    assert old.name != new.name


def test_an_inherited_field_rolls_only_the_stages_that_inherit_it():
    old, new = (revision(spec_of(A | {"image": "own"}, B, image=tag)).units for tag in "12")
    assert old["a"] == new["a"]
    assert old["b"] != new["b"]


def test_moving_the_image_from_model_to_pooled_stage_changes_the_revision():
    pooled = A | {"pools": ["l4"]}
    assert revision(spec_of(pooled, image="x")) != revision(spec_of(pooled | {"image": "x"}))


def test_changing_an_edge_changes_the_model_revision_but_no_unit_revision():
    old, new = (revision(spec_of(A, B, stage("c", after=[parent]))) for parent in "ab")
    assert old.units == new.units
    assert old.name != new.name


def test_stages_share_a_checkpoint_pin_and_a_restart_token_changes_it():
    def pins(**spec):
        stages = A, B, stage("c", model="org/other"), stage("d", model="/models/d")
        return [unit.variant().stages[0].pin for unit in units(spec_of(*stages, **spec))]

    assert pins(model="org/m", modelRevision="v2") == ["org/m@v2"] * 2 + ["org/other@main", None]
    assert pins(model="org/m", restartToken="1")[0] != pins(model="org/m")[0]


def test_a_unit_is_named_after_its_host_even_if_a_colocated_stage_is_listed_first():
    spec = spec_of(A | {"colocateWith": "b", "maxConcurrency": 2}, B)
    (unit,) = units(spec)
    assert [(each.name, each.slots) for each in unit.variant().stages] == [("b", 16), ("a", 2)]
    assert [(each.unit, each.after) for each in graph(spec)] == [("b", ()), ("b", ("a",))]


@pytest.mark.parametrize("winner", ["override", "stage", "pool", "model"])
def test_the_most_specific_image_and_variable_take_precedence(winner):
    order = ["override", "stage", "pool", "model"]
    settings = {
        level: {"image": level, "env": env(X=level)} for level in order[order.index(winner) :]
    }
    overrides = {"pools": ["l4"], "poolOverrides": {"l4": settings.get("override", {})}}
    spec = spec_of(CHAT | overrides | settings.get("stage", {}), **settings["model"])
    pool = {"images": {"default": "pool"}, "env": env(X="pool")} if "pool" in settings else {}
    variant = units(spec)[0].variant("l4", AcceleratorPoolSpec(**pool))
    assert (variant.image, [each.value for each in variant.env]) == (winner, [winner])


def test_a_pools_default_image_does_not_apply_to_a_custom_engine():
    unit = units(spec_of(A | {"pools": ["l4"]}, image="mine"))[0]
    assert unit.variant("l4", AcceleratorPoolSpec(images={"default": "pool"})).image == "mine"


def test_an_override_replaces_options_and_devices_in_its_pool_only():
    overrides = {"l4": {"devices": 2, "options": {"x": 2}}}
    fields = {"pools": ["l4", "h100"], "options": {"x": 1, "y": 1}, "poolOverrides": overrides}
    l4, h100 = (units(spec_of(A | fields))[0].variant(name, GPUS) for name in ("l4", "h100"))
    assert (l4.devices, l4.stages[0].options) == (2, {"x": 2, "y": 1})
    assert (h100.devices, h100.stages[0].options) == (1, {"x": 1, "y": 1})


def test_a_cpu_only_engine_gets_no_accelerator():
    unit = units(spec_of(stage("speak", "piper", model="org/voices", pools=["l4"])))[0]
    assert unit.variant("l4", GPUS).devices == 0


def test_a_master_can_read_a_revision_with_a_task_of_a_later_release():
    written = msgspec.to_builtins(revision(spec_of(CHAT)))
    written["stages"][0]["tasks"] = ["chat", "novel"]
    assert "chat" in msgspec.convert(written, Revision).stages[0].tasks


def test_limits_come_from_the_spec():
    assert limits(spec_of(A)) == Limits()
    spec = spec_of(A, master={"maxQueue": 1, "maxPixels": 2}, timeouts={"holdSeconds": 3})
    assert limits(spec) == Limits(max_queue=1, max_pixels=2, hold_seconds=3)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, 4),
        ({"pools": ["l4"]}, 16),
        ({"pools": ["l4"], "devices": 0}, 4),
        ({"pools": ["l4"], "maxConcurrency": 4}, 4),
    ],
)
def test_a_recogniser_takes_more_requests_on_an_accelerator(fields, expected):
    listen = {"name": "listen", "engine": "transformers-asr", "model": "org/m"}
    assert slots(spec_of(listen | fields).stages[0]) == expected
