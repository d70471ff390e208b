"""What a revision must pass, in order: its proof, its check, each canary step. And how it fails."""

import math
from fractions import Fraction

from msgspec.structs import replace

from omnistage_api.control import Proof
from omnistage_api.digest import digest
from omnistage_api.launch import PORTS_EXHAUSTED
from omnistage_api.resources import OmniModelSpec
from omnistage_operator.planning import obstacles
from omnistage_operator.planning.revisions import attempt
from omnistage_operator.planning.shift import ALL, NONE, Shift
from omnistage_operator.planning.state import Event, Failure, Progress, Record, State

TOO_MANY_ERRORS = "TooManyErrors"
FAILED_PROOFS = 3
FAILED_REQUESTS = 5
"""Fewer failures than this prove nothing."""
ERROR_MARGIN = 0.01
CONFIDENCE = 3
"""In standard deviations. High, since the question is asked again every second."""


def goal(record: Record, spec: OmniModelSpec, away: Record | None) -> Fraction:
    """The share of requests that the revision has earned."""
    if not record.progress.checked:
        return NONE
    steps = spec.rollout.steps[record.progress.step :]
    return Fraction(steps[0].weight, 100) if steps and away else ALL


def proof(record: Record, spec: OmniModelSpec) -> Proof:
    request = spec.readiness_request
    token = digest([record.name, record.progress.started, request and request.manifest()])
    if request is None:
        return Proof(token=token)
    return Proof(token=token, path=request.path, body=request.body)


def check_id(record: Record, spec: OmniModelSpec) -> str:
    return digest([record.name, record.progress.started, spec.rollout.check])


def awaits_check(shift: Shift) -> bool:
    progress, spec = shift.toward.progress, shift.intent.spec
    asked = spec.rollout.check is not None and not spec.suspend
    return asked and progress.proven and not progress.checked


def stopped(progress: Progress) -> Progress:
    """Neither the deadline nor a step runs while a rollout is held. Both then begin again."""
    return replace(progress, since=None, step_since=None)


def advance(shift: Shift) -> tuple[Progress, list[Event]]:
    """Takes the revision on trial through one gate at most."""
    progress, state = shift.toward.progress, shift.state
    reached = sum(state.routable(unit.id) for unit in shift.toward.own(shift.away))
    if reached > progress.reached or (progress.since is None and progress.step_since is None):
        progress = replace(progress, since=state.now, reached=max(reached, progress.reached))

    if not progress.proven:
        return _prove(shift, progress)
    if not progress.checked:
        return _check(shift, progress)
    if shift.away and progress.step < len(shift.intent.spec.rollout.steps):
        return _step(shift, progress)
    if shift.share < ALL:
        return progress, []
    number = max((record.progress.promoted for record in state.records), default=0) + 1
    done = Progress(started=progress.started, proven=True, checked=True, promoted=number)
    return done, [Event("RolloutCompleted", f"Revision {shift.toward.name} has all the requests")]


def failure(shift: Shift) -> Failure | None:
    for judge in (_failed_load, _failed_proof, _failed_check, _too_many_errors, _late):
        if found := judge(shift):
            return replace(found, attempt=attempt(shift.intent.spec))
    return None


def _prove(shift: Shift, progress: Progress) -> tuple[Progress, list[Event]]:
    record, state = shift.toward, shift.state
    token = proof(record, shift.intent.spec).token
    passed = sum(
        tally.proof is not None and (tally.proof.token, tally.proof.state) == (token, "passed")
        for tally in state.tallies(record.name)
    )
    if not passed or passed < len(state.answers):
        return progress, []
    event = Event("Proven", f"Revision {record.name} answered its readiness request")
    return replace(progress, proven=True, since=state.now), [event]


def _check(shift: Shift, progress: Progress) -> tuple[Progress, list[Event]]:
    record, spec, state = shift.toward, shift.intent.spec, shift.state
    events = []
    if spec.rollout.check is not None:
        check = state.checks.get(check_id(record, spec))
        if check is None or not check.passed:
            return progress, []
        events.append(Event("CheckPassed", f"Revision {record.name} passed its check"))
    baseline = {
        f"{report.incarnation}/{name}": (tally.succeeded, tally.failed)
        for report in state.answers
        for name, tally in report.revisions.items()
    }
    return replace(progress, checked=True, since=state.now, baseline=baseline), events


def _step(shift: Shift, progress: Progress) -> tuple[Progress, list[Event]]:
    steps, now = shift.intent.spec.rollout.steps, shift.state.now
    step = steps[progress.step]
    if shift.share < shift.goal:
        return replace(progress, step_since=None), []
    if progress.step_since is None:
        message = (
            f"Revision {shift.toward.name} has {step.weight}% of the requests for {step.seconds} s"
            f" (step {progress.step + 1} of {len(steps)})"
        )
        return replace(progress, since=None, step_since=now), [Event("CanaryStep", message)]
    if now - progress.step_since < step.seconds:
        return replace(progress, since=None), []
    return replace(progress, step=progress.step + 1, since=now, step_since=None), []


def _failed_load(shift: Shift) -> Failure | None:
    rollout = shift.intent.spec.rollout
    # A registry that is away may come back, but that is worth waiting for only while others serve.
    down = shift.away is not None and not any(shift.weights().values())
    urgent = down and rollout.replace_last_replica and rollout.auto_rollback
    for unit in shift.toward.own(shift.away):
        for pod in shift.state.pods(unit.id):
            if pod.failing or (pod.unpulled and urgent):
                reason = "PortsExhausted" if PORTS_EXHAUSTED in pod.problem else "LoadFailed"
                return Failure(reason, obstacles.cannot_start(unit, pod))
    return None


def _failed_proof(shift: Shift) -> Failure | None:
    token = proof(shift.toward, shift.intent.spec).token
    for tally in shift.state.tallies(shift.toward.name):
        found = tally.proof
        if found and (found.token, found.state) == (token, "failed"):
            message = f"the readiness request failed: {found.message}"
            if found.failures >= FAILED_PROOFS:
                return Failure("ProofFailed", message)
    return None


def _failed_check(shift: Shift) -> Failure | None:
    check = shift.state.checks.get(check_id(shift.toward, shift.intent.spec))
    if check and not check.passed:
        return Failure("CheckFailed", f"the check failed: {check.message}")
    return None


def _too_many_errors(shift: Shift) -> Failure | None:
    record, state = shift.toward, shift.state
    if shift.away is None or not record.progress.checked:
        return None
    failed, total = _errors(record.name, record.progress, state)
    old_failed, old_total = _errors(shift.away.name, record.progress, state)
    if failed < FAILED_REQUESTS:
        return None
    if _least_rate(failed, total) <= old_failed / max(old_total, 1) + ERROR_MARGIN:
        return None
    last = next((t.last_failure for t in state.tallies(record.name) if t.last_failure), "unknown")
    figures = f"{failed} of {total} requests failed, against {old_failed} of {old_total}"
    return Failure(TOO_MANY_ERRORS, f"{figures} in revision {shift.away.name}. The last: {last}")


def _errors(revision: str, progress: Progress, state: State) -> tuple[int, int]:
    """The failed requests and all requests since the revision on trial first had traffic."""
    failed = succeeded = 0
    for report in state.answers:
        if tally := report.revisions.get(revision):
            before = progress.baseline.get(f"{report.incarnation}/{revision}", (0, 0))
            succeeded += max(0, tally.succeeded - before[0])
            failed += max(0, tally.failed - before[1])
    return failed, failed + succeeded


def _least_rate(failed: int, total: int) -> float:
    """The lower end of Wilson's score interval."""
    spread = CONFIDENCE * math.sqrt(failed * (total - failed) / total + CONFIDENCE**2 / 4)
    return (failed + CONFIDENCE**2 / 2 - spread) / (total + CONFIDENCE**2)


def _late(shift: Shift) -> Failure | None:
    """Progress that was made while the operator was away counts."""
    since = advance(shift)[0].since
    deadline = shift.intent.spec.rollout.progress_deadline_seconds
    if since is None or shift.state.now - since <= deadline:
        return None
    cause = obstacles.phase(shift).message
    return Failure(
        "DeadlineExceeded", f"no progress in rollout.progressDeadlineSeconds ({deadline}): {cause}"
    )
