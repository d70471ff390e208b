"""Rollouts that meet something else on their way: a lost pod, an absent operator, a typo."""

import pytest

from omnistage_operator import render
from tests.operator.argocd import health_in
from tests.operator.world import OWNER, Replica, World, stage


def test_a_stage_that_is_renamed_keeps_its_latest_count_while_it_serves():
    world = World(stage("a", replicas=1)).settle()
    world.edit(stages=[stage("a", replicas=8)])
    world.run(1).settle()

    world.edit(stages=[stage("b", "crash", replicas=8)])
    world.until(lambda: world.condition("Stalled")).run(2)
    assert world.ready("a") == {"1": 8}


def test_masters_roll_back_to_their_latest_image():
    world = World(stage("a", image="own"), image="first").settle()
    world.edit(image="second")
    world.run(2).change(a="crash")
    world.until(lambda: world.condition("Stalled"))

    objects = render.surroundings(OWNER, world.plan(), world.images)
    (masters,) = (each["spec"] for each in objects if each["kind"] == "Deployment")
    assert masters["template"]["spec"]["containers"][0]["image"] == "second"


def test_a_late_rollback_keeps_the_capacity():
    steps = [{"weight": 90, "seconds": 3000}]
    world = World(stage("a", replicas=10), rollout={"steps": steps}).settle()
    good, new = world.status.revision, world.change(a="2")
    world.until(lambda: world.weights().get(new) == 90).run(5)

    next(pod for pod in world.pods("a") if pod.version == "2").version = "crash"
    ready = []
    world.until(lambda: ready.append(world.ready("a").total()) or world.ready("a") == {"1": 10})
    assert min(ready) >= 9
    assert world.run(1).weights() == {good: 100}
    assert f"Rolled back to revision {good}" in world.run(1).condition("Stalled").message


def test_a_stage_that_cannot_wake_is_not_ready_and_goes_back_to_sleep():
    scaling = {"minReplicas": 0, "maxReplicas": 2, "scaleDownAfterSeconds": 60}
    world = World(stage("a", pools=["gpu"], autoscaling=scaling), devices={"gpu": 1}).settle()
    world.until(lambda: world.says("Ready", "Asleep") and not world.pods("a"))

    world.devices["gpu"], world.held = 0, {"a": 1}
    assert world.run(30).says("Reconciling", "Unavailable")
    assert health_in(world) == "Degraded"

    world.held = {}
    world.until(lambda: world.says("Ready", "Asleep") and not world.pods("a"), ticks=20)


def test_an_autoscaled_stage_rolls_at_the_count_that_it_has():
    scaling = {"maxReplicas": 9, "targetUtilization": 100}
    world = World(stage("a", maxConcurrency=1, autoscaling=scaling)).settle()
    world.held = {"a": 4}
    world.until(lambda: world.ready("a") == {"1": 4})

    world.held, ready = {}, []
    world.change(a="2")
    world.until(lambda: ready.append(world.ready("a").total()) or world.ready("a") == {"2": 4})
    assert min(ready) == 4


@pytest.mark.parametrize(
    ("pool", "cause", "cure"),
    [
        ("gpu", 'persistentvolumeclaim "wieghts" not found', "Create it"),
        ("other", Replica.no_node, ""),
    ],
)
def test_the_last_replica_stays_if_its_going_would_make_no_room(monkeypatch, pool, cause, cure):
    rollout, devices = {"replaceLastReplica": True}, {"gpu": 1, "other": 0}
    world = World(stage("a", pools=["gpu"]), devices=devices, rollout=rollout).settle()
    monkeypatch.setattr(Replica, "no_node", cause)

    world.edit(stages=[stage("a", "2", pools=[pool])])
    assert world.run(30).ready("a") == {"1": 1}
    assert f"{cause}. {cure}" in world.condition("Reconciling").message


@pytest.mark.parametrize("surge", [0, 1])
def test_a_wrong_image_that_took_the_last_replicas_place_gives_it_back_soon(surge):
    rollout = {"replaceLastReplica": True, "maxSurge": surge, "maxUnavailable": 1}
    world = World(stage("a", pools=["gpu"]), devices={"gpu": 1}, rollout=rollout).settle()
    good = world.weights()

    world.change(a="unpulled")
    world.until(lambda: not world.ready("a"))
    world.until(lambda: world.ready("a") and world.weights() == good, ticks=24)
    assert world.says("Stalled", "LoadFailed")
    assert "stage a cannot start: ErrImagePull" in world.condition("Stalled").message


@pytest.mark.parametrize(("devices", "rolls_back"), [(2, True), (1, False)])
def test_a_pull_is_tried_on_where_failing_would_bring_no_replica_back(devices, rolls_back):
    rollout = {"replaceLastReplica": True, "autoRollback": rolls_back}
    world = World(stage("a", pools=["gpu"]), devices={"gpu": devices}, rollout=rollout).settle()

    world.change(a="unpulled")
    assert world.run(40).says("Reconciling", "Starting")


def test_a_paused_canary_returns_to_its_share_after_standing_in():
    world = World(stage("a"), rollout={"steps": [{"weight": 10, "seconds": 600}]}).settle()
    new = world.change(a="2")
    world.until(lambda: world.says("Reconciling", "Canary")).rollout(paused=True)

    next(pod for pod in world.pods("a") if pod.version == "1").age = 0
    assert world.run(1).weights() == {new: 100}
    assert world.run(10).weights()[new] == 10


def test_progress_that_was_made_while_the_operator_was_away_meets_the_deadline():
    world = World(stage("a"), rollout={"progressDeadlineSeconds": 60}).settle()
    new = world.change(a="2")
    world.run(1)
    for _ in range(30):
        world.advance()
    assert world.run(1).settle().weights() == {new: 100}
