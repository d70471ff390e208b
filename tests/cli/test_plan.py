"""`omnistage plan` on exact profiles, whose optimum can be worked out by hand."""

import argparse
from pathlib import Path
from statistics import fmean

import msgspec
import pytest
import yaml

from benchmarks.autoscaling import __main__ as autoscaling
from benchmarks.autoscaling.traffic import scenarios
from omnistage_api.validation import parse_model
from omnistage_cli.bench.arrivals import Arrivals
from omnistage_cli.bench.samples import Metric, RequestType
from omnistage_cli.bench.sweep import judge
from omnistage_cli.planner.deployment import Demand, Prediction, UnitPlan
from omnistage_cli.planner.measurements import Measured, Measurements, interference
from omnistage_cli.planner.search import Planner
from omnistage_cli.planner.simulation import simulate
from omnistage_cli.planner.steps import joined
from omnistage_cli.profiling.format import Profile, Trace, read_profile
from tests.cli.profiles import (
    ENGINE,
    chain,
    model,
    omnistage,
    plan,
    profile,
    refusal,
    serial,
    write,
)
from tests.serving import ROOT

DATA = Path(__file__).with_name("data")
MEASURED = ROOT / "benchmarks/data/profiles"
LOOSE = ("--rate=10", "--slo=latency=10s")


def units(answer):
    return [("+".join(u["stages"]), u["pool"], u["replicas"]) for u in answer["units"]]


def predict(manifest, document, deployment, demand, **options):
    profiles = {"p": msgspec.convert(msgspec.to_builtins(document), Profile)}
    measurements = Measurements(parse_model(manifest), profiles, list(demand.mix))
    (samples,) = simulate(measurements, deployment, demand, **options).samples.values()
    return samples


@pytest.mark.parametrize(("slots", "expected"), [(1, 0.175), (16, 0.25)])
def test_the_simulation_agrees_with_queueing_theory(slots, expected):
    """At 60% load, M/D/1 takes 1.75 service times, and processor sharing 2.5."""
    demand, unit = Demand(6, {RequestType.TEXT: 1}, {}), UnitPlan(("a",), "big", (slots,), 1)
    samples = predict(model("a"), profile("big", a=serial(0.1)), (unit,), demand, requests=5000)
    assert fmean(sample.latency for sample in samples) == pytest.approx(expected, rel=0.08)


def test_stages_that_queue_for_one_device_add_to_each_others_times():
    """With n requests in all, each takes n times as long, also beyond the measured counts."""
    corners = [(1, 1), (1, 2), (2, 1), (2, 2)]
    points = [
        {"concurrency": a, "otherConcurrency": b, "slowdown": (a + b) / a} for a, b in corners
    ]
    table = interference_of(serial(1) | {"beside": {"b": points}}, serial(1))
    assert (table[1][7], table[8][2], table[3][0]) == pytest.approx((7, 2 / 8, 0), rel=1e-3)


def test_a_neighbour_that_batches_adds_the_time_of_its_step_whatever_its_concurrency():
    steps = {1: 1, 4: 3, 16: 4}
    levels = [{"concurrency": n, "first": step, "rest": step} for n, step in steps.items()]
    points = [{"concurrency": 1, "otherConcurrency": n, "slowdown": 1 + steps[n]} for n in (1, 16)]
    table = interference_of(serial(1) | {"beside": {"b": points}}, serial(1, levels=levels))
    assert table[1][4] == pytest.approx(3, rel=1e-3)


def interference_of(a, b):
    parsed = msgspec.convert(profile("big", a=a, b=b), Profile)
    a, b = (Measured(stage, parsed) for stage in parsed.stages.values())
    return interference(a, "b", b)


def test_the_simulation_stays_near_what_an_h200_really_did():
    """`benchmarks.plan_accuracy qwen3` measured these with the same arrivals and other prompts."""
    manifest = yaml.safe_load((MEASURED / "qwen3.yaml").read_text())
    unit = UnitPlan(("thinker", "talker", "code2wav"), "h200", (64,) * 3, 1)
    samples = predict(
        manifest,
        read_profile(MEASURED / "qwen3-voice.profile.yaml"),
        (unit,),
        Demand(13.2, {RequestType.VOICE: 1}, {}),
        arrivals=list(Arrivals(None, 13.2002, None, 15, seed=2).poisson()),
    )
    p95 = judge(13.2, samples, {}, 0.95, is_rate=False).p95
    assert (p95[Metric.FIRST_AUDIO], p95[Metric.LATENCY]) == pytest.approx((0.247, 2.9), rel=0.2)


def streaming(seconds):
    """`a` writes for 0.4 s, and `b` speaks 1 s for each half of that."""
    a = serial(0, traces=[{"seconds": [0.2, 0.2], "given": [0.5, 1], "texts": [1, 1]}])
    trace = {"seconds": [seconds] * 2, "given": [0.5, 1], "needs": {"a": [0.5, 1]}, "audio": [1, 1]}
    return profile("big", "voice", a=a, b=serial(0, traces=[trace]))


def test_stages_overlap_and_callers_listen_before_they_ask_again():
    deployment = tuple(UnitPlan((name,), "big", (4,), 1) for name in "ab")
    demand = Demand(1, {RequestType.VOICE: 1}, {}, closed=True)
    manifest = model("a", "b", gives=["audio"])
    first, second, *_ = predict(manifest, streaming(0.1), deployment, demand, requests=5)
    assert first.metrics()[Metric.FIRST_AUDIO] == pytest.approx(0.3)
    assert first.latency == pytest.approx(0.5)
    assert second.due == pytest.approx(0.3 + 0.05 + 2)


def test_a_pause_comes_between_an_answer_and_the_next_request():
    deployment = tuple(UnitPlan((name,), "big", (4,), 1) for name in "ab")
    demand = Demand(1, {RequestType.VOICE: 1}, {}, closed=True, pause=8)
    manifest = model("a", "b", gives=["audio"])
    assert predict(manifest, streaming(0.1), deployment, demand, requests=5)[1].due == 10.35


@pytest.mark.parametrize(("load", "may_share"), [("text", True), ("image", False)])
def test_chats_are_placed_by_their_hash_and_other_requests_on_the_emptiest_replica(load, may_share):
    demand, unit = Demand(1, {RequestType(load): 1}, {}), UnitPlan(("a",), "big", (16,), 2)
    pairs = [10.0 * (n // 2) for n in range(40)]
    samples = predict(
        model("a"), profile("big", load, a=serial(1)), (unit,), demand, arrivals=pairs
    )
    assert {round(sample.latency) for sample in samples} == ({1, 2} if may_share else {1})


def test_only_steps_that_nothing_waits_between_are_joined():
    a = Trace(seconds=[1, 2, 3, 4, 5, 6], given=[0.1, 0.2, 0.4, 0.6, 0.8, 1], texts=[1] * 5 + [0])
    b = Trace(seconds=[1] * 5, given=[0.2, 0.4, 0.6, 0.8, 1], needs={"a": [0.3] * 3 + [1] * 2})
    a, b = joined({"a": a, "b": b}).values()
    assert (a.seconds, a.given, a.texts) == ([1, 5, 9, 6], [0.1, 0.4, 0.8, 1], [1, 2, 2, 0])
    assert (b.seconds, b.needs) == ([1, 2, 2], {"a": [0.3, 0.3, 1]})


def test_a_replica_gets_no_more_callers_than_its_cache_holds_conversations(tmp_path):
    trace = {"seconds": [0.001], "given": [1], "audio": [5]}
    document = profile("big", a=serial(0, traces=[trace], cacheTokens=2000 + 10 * 500 + 499))
    document["load"] = {"type": "conversation", "turns": 5, "systemTokens": 2000}
    files = write(tmp_path, model("a", gives=["audio"]), document | {"conversationTokens": 500})
    printed = omnistage("plan", *files, "--callers=29", "--slo=first-audio=1s").stdout
    assert "3 × a on big" in printed
    assert "up to 30 callers. The bottleneck is the KV cache of a." in printed


def test_listeners_must_not_run_dry_though_no_objective_says_so(tmp_path):
    manifest, options = model("a", "b", gives=["audio"]), ("--callers=2", "--slo=first-audio=9s")
    message = refusal(tmp_path, manifest, [streaming(1.5)], *options)
    assert "No plan can meet the objective" in message
    assert "even when idle, p95 of underruns is 1 for voice, and the limit is 0" in message


def test_splitting_wins_when_a_stage_runs_as_well_on_a_cheap_card(tmp_path):
    """`a` needs 0.8 big cards or 8 small ones, and `b` 2.4 of either. Together they need 3.2."""
    profiles = [chain("big", 0.08, 0.24), chain("small", 0.8, 0.24)]
    answer = plan(tmp_path, model("a", "b"), profiles, *LOOSE, "--price=big=4", "--price=small=1")

    assert units(answer) == [("a", "big", 1), ("b", "small", 3)]
    assert (answer["cost"], answer["attainment"]) == (7, 1)
    assert answer["verdict"] == "Splitting is 36% cheaper than all stages in one process."
    assert 11 < answer["capacity"] <= 12.5
    assert answer["runnersUp"][0]["layout"] == "11 × a+b on small"
    assert "4 more. With 10 of a+b" in answer["runnersUp"][0]["reason"]
    a, b = parse_model(answer["manifest"]).spec.stages
    assert (a.pools, b.pools, b.colocate_with) == (["big"], ["small"], None)
    assert (b.autoscaling.min_replicas, b.autoscaling.max_replicas) == (3, 6)


def test_colocating_wins_when_neither_stage_fills_a_card(tmp_path):
    manifest = model("a", "b", replicas=4, pools=["l4"], env=[{"name": "X", "value": "1"}])
    sizes = {"deviceMemoryBytes": 2**33, "memoryBytes": 2**30, "busyCores": 0.2}
    files = write(tmp_path, manifest, chain("h100", 0.02, 0.05, **sizes))
    printed = omnistage("plan", *files, *LOOSE, f"--plot={tmp_path}/cost.svg").stdout

    assert "Not splitting is cheapest" in printed
    assert "The bottleneck is b" in printed
    assert "may lack your slowest" in printed
    assert "1 × a on h100, 1 × b on h100: it costs 1 more" in printed
    a, b = yaml.safe_load(printed)["spec"]["stages"]
    assert (a["pools"], a["autoscaling"]["minReplicas"], b["colocateWith"]) == (["h100"], 1, "a")
    assert a["resources"] == {"requests": {"cpu": "500m", "memory": "2560Mi"}}
    assert (a["env"], b["deviceMemory"]) == ([{"name": "X", "value": "1"}], "8192Mi")
    (tmp_path / "planned.yaml").write_text(printed)
    omnistage("validate", tmp_path / "planned.yaml")
    assert (tmp_path / "cost.svg").stat().st_size


def test_a_tight_objective_buys_more_than_the_throughput_needs(tmp_path):
    answer = plan(
        tmp_path, model("a"), [profile("big", a=serial(0.09))], "--rate=10", "--slo=latency=200ms"
    )
    assert units(answer) == [("a", "big", 2)]
    assert answer["percentiles"]["text"]["latency"]["p95"] <= 0.2


def test_a_cheap_unit_gets_more_replicas_if_that_spares_a_dear_one(monkeypatch):
    """The objective is taken to be met by 3 of `a` and 1 of `b`, or by 2 and 2."""

    def attempt(_, deployment):
        a, b = (unit.replicas for unit in deployment)
        return deployment, Prediction(
            met=a >= 2 and a + b >= 4, requests=99, delays={"a": 1, "b": 0}
        )

    monkeypatch.setattr(Planner, "_with_best_slots", attempt)
    profiles = {pool: msgspec.convert(chain(pool, 0.1, 0.1), Profile) for pool in ("big", "small")}
    measurements = Measurements(parse_model(model("a", "b")), profiles, [RequestType.TEXT])
    planner = Planner(measurements, Demand(1, {RequestType.TEXT: 1}, {}), {"big": 4, "small": 1})
    (best,) = planner.search([((("a",), "big"), (("b",), "small"))])
    assert [unit.replicas for unit in best.deployment] == [2, 2]


def test_batching_is_used_and_slots_are_cut_where_it_gains_nothing(tmp_path):
    batching = serial(0.5, levels=[{"concurrency": n, "first": 1, "rest": 1} for n in (1, 16)])
    answer = plan(
        tmp_path, model("a"), [profile("big", a=batching)], "--rate=20", "--slo=latency=1s"
    )
    assert (units(answer), answer["units"][0]["maxConcurrency"]) == ([("a", "big", 1)], [16])
    # At 60% load, the 95th percentile is 0.40 s in a queue, and 0.65 s if requests share the time.
    options = ("--rate=6", "--slo=latency=480ms")
    answer = plan(tmp_path, model("a"), [profile("big", a=serial(0.1))], *options)
    assert units(answer) == [("a", "big", 1)]
    assert answer["units"][0]["maxConcurrency"][0] <= 2


def test_a_mix_sizes_each_stage_for_the_loads_that_visit_it(tmp_path):
    text = profile("big", a=serial(0.15))
    image = profile("big", "image", a=serial(0.15), b=serial(1, after="a"))
    mix = ("--load=text=3", "--load=image", *LOOSE)
    answer = plan(tmp_path, model("a", "b"), [text, image], *mix)
    assert units(answer) == [("a", "big", 2), ("b", "big", 3)]

    manifest = model("a", "b", pools=["h100"], devices=2)
    printed = omnistage("plan", *write(tmp_path, manifest, text), *LOOSE).stdout
    assert "No load visits b, so it scales to zero" in printed
    unvisited = yaml.safe_load(printed)["spec"]["stages"][1]
    assert unvisited["autoscaling"]["minReplicas"] == 0
    assert (unvisited["pools"], unvisited["devices"]) == (["h100"], 2)


@pytest.mark.parametrize(
    ("manifest", "document"),
    [
        (model("a", "b", image="other"), chain("l4", 0.01, 0.01)),
        (model("a", "b"), chain("l4", 0.01, 0.01, deviceMemoryBytes=12 * 2**30)),
    ],
)
def test_stages_that_cannot_share_a_pod_are_split(tmp_path, manifest, document):
    assert units(plan(tmp_path, manifest, [document], *LOOSE)) == [("a", "l4", 1), ("b", "l4", 1)]


ONE = profile("big", a=serial(0.1))
LONG_OPTION = profile("big", a=serial(1, subject={"engine": ENGINE, "options": {"say": "a " * 99}}))


@pytest.mark.parametrize(
    ("manifest", "profiles", "options", "message"),
    [
        (model("a"), [ONE | {"model": "other"}], (), "p0.yaml is a profile of the model other"),
        (model("a", model="x/y"), [ONE], (), "with model None, and the manifest has 'x/y'"),
        (model("a", modelRevision="v2"), [ONE], (), "modelRevision 'main', and the manifest has"),
        (model("a", options={"steps": 4}), [ONE], (), "with option steps None"),
        (model("a", options={"say": "a " * 99 + "new"}), [LONG_OPTION], (), "a a new'. Profile"),
        (model("b"), [ONE], (), "has a stage a, which the manifest lacks"),
        (model("a"), [ONE], ["--load=voice"], "is a profile of the load text, not voice"),
        (model("a"), [ONE], ["--load=text", "--load=voice"], "no profile is of the load voice"),
        (model("a"), [ONE, ONE | {"load": {"type": "text", "fields": {"n": 2}}}], (), "text (n=2)"),
        (model("a"), [ONE, ONE], (), "both have a on big"),
        (model("a"), [ONE, ONE | {"pool": "l4"}], ["--price=l4=1"], "give --price big=N"),
        (model("a"), [ONE | {"version": 2}], (), "version 2: upgrade omnistage"),
        (model("a"), [profile("big", a=serial(-1))], (), "p0.yaml is damaged"),
        (model("a"), [profile("big", a=serial(1, maxConcurrency=10**9))], (), "maxConcurrency"),
        (model("a", "b"), [chain("big", 1, 1) | {"route": ["b", "a"]}], (), "b needs a, which"),
        (model("a", "b"), [chain("big", 1, 1) | {"route": ["a"]}], (), "lacks the stage b"),
        (model("a"), [model("a")], (), "p0.yaml is not a profile"),
        (model("a"), [ONE], ["--slo=rtf=1"], "the load text has no such figure"),
    ],
)
def test_what_does_not_belong_is_refused_by_name(tmp_path, manifest, profiles, options, message):
    assert message in refusal(tmp_path, manifest, profiles, *LOOSE, *options)


@pytest.mark.parametrize(
    "option", ["--callers=3", "--pause=3", "--rate=nan", "--price=big=-1", "--load=txet"]
)
def test_bad_options_are_refused(tmp_path, option):
    assert refusal(tmp_path, model("a"), [ONE], *LOOSE, option, exit_code=2)


def test_the_first_released_profile_is_still_read_however_it_was_saved(tmp_path):
    """Never regenerate this file: users keep theirs in Git."""
    sample, saved = DATA / "profile-v1.yaml", tmp_path / "saved.yaml"
    saved.write_text(sample.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert read_profile(saved) == read_profile(sample)
    manifest = parse_model(yaml.safe_load((DATA / "profiled.yaml").read_text()))
    deployment = (UnitPlan(("think", "speak"), "cpu", (16, 16), 1),)
    demand = Demand(1e-6, {RequestType.VOICE: 1}, {})
    samples = predict(manifest.manifest(), read_profile(saved), deployment, demand, requests=7)
    # It prefills for 0.1 s, writes 7 more words in 0.3 s, and speaks them in about 0.1 s. One of
    # the seven recorded requests took longer to speak.
    first_audio = sorted(sample.metrics()[Metric.FIRST_AUDIO] for sample in samples)
    assert first_audio == pytest.approx([0.55] * 6 + [0.8], abs=0.1)


def test_the_autoscaling_benchmark_labels_a_card_that_was_not_measured(tmp_path, capsys):
    manifest, _, file = write(tmp_path, model("a", "b"), chain("big", 0.1, 0.1))
    scale = [("big", "small", "2", "22Gi")]
    options = {"price": ["big=4", "small=1"], "scale": scale, "start": 30}
    layouts = autoscaling.read_layouts(
        argparse.Namespace(model=manifest, profiles=[file], **options)
    )
    light = scenarios(100, 0.02)[-1]
    autoscaling.print_results(light, autoscaling.compare(light, layouts))
    printed = capsys.readouterr().out
    assert "a+b on small (scaled, not measured)" in printed
    assert "Splitting does not pay" in printed
    assert "This rests on a card that was not measured." in printed
