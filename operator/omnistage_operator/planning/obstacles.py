"""What a rollout or a unit is waiting for, in words for the user."""

from dataclasses import dataclass

from omnistage_operator.planning import placement
from omnistage_operator.planning.shift import Shift
from omnistage_operator.planning.state import FrozenUnit, Pod, State

NO_ROOM = "WaitingForCapacity"


@dataclass(frozen=True)
class Phase:
    reason: str
    message: str


def of_unit(unit: FrozenUnit, state: State) -> Phase | None:
    """Why not all the replicas that were asked for are ready."""
    for each in state.sets_of(unit.id):
        count, cause = placement.stuck(each, state.now)
        if count and " not found" in cause:  # such as a claim, or a service account
            return Phase(
                "Starting",
                f"stage {unit.name} cannot start: {cause}. Create it, or correct its name",
            )
        if count:
            where = f" in pool {each.pool}" if each.pool else ""
            return Phase(NO_ROOM, f"stage {unit.name} has no room for a replica{where}: {cause}")
    for pod in state.pods(unit.id):
        if pod.problem and not pod.ready:
            return Phase("Starting", cannot_start(unit, pod))
        if pod.delay:
            return Phase("Starting", f"stage {unit.name} has not started: {pod.delay}")
    if state.ready(unit.id) < state.replicas(unit.id):
        eviction = next((each.eviction for each in state.sets_of(unit.id) if each.eviction), "")
        again = f" again, after an eviction: {eviction}" if eviction else ""
        return Phase("Starting", f"stage {unit.name} is loading{again}")
    return None


def cannot_start(unit: FrozenUnit, pod: Pod) -> str:
    """A replica's own last words name the stage, which may be a colocated one."""
    named = pod.problem.startswith("stage ")
    return pod.problem if named else f"stage {unit.name} cannot start: {pod.problem}"


def starting(unit: FrozenUnit) -> Phase:
    return Phase("Starting", f"stage {unit.name} is starting")


def phase(shift: Shift) -> Phase:
    """Where the revision that the shift moves toward has got to."""
    record, state = shift.toward, shift.state
    progress, steps = record.progress, shift.intent.spec.rollout.steps
    waits = [
        wait
        for unit in record.units
        if state.routable(unit.id) < (shift.wanted(unit) if progress.proven else 1)
        and (wait := _wait(unit, shift))
    ]
    causes = "; ".join(wait.message for wait in waits)
    if progress.step_since is not None and progress.step < len(steps):
        step = f"step {progress.step + 1} of {len(steps)}"
        return Phase("Canary", f"it has {steps[progress.step].weight}% of the requests ({step})")
    if progress.proven and not progress.checked and shift.intent.spec.rollout.check is not None:
        return Phase("Checking", "its check Job has not finished")
    if any(wait.reason == NO_ROOM for wait in waits):
        return Phase(NO_ROOM, f"{causes.rstrip('.')}. {_cure(shift, causes)}")
    if progress.proven:
        share = f"it has {state.share(record.name) * 100}% of the requests"
        return Phase("RollingOut", f"{share}; {causes}" if causes else share)
    if waits:
        return Phase("Starting", causes)
    if not state.answers:
        return Phase("Starting", "no master has answered the operator on its admin port")
    errors = [t.proof.message for t in state.tallies(record.name) if t.proof and t.proof.failures]
    return Phase("Proving", ": ".join(["the readiness request has not passed", *errors[:1]]))


def _wait(unit: FrozenUnit, shift: Shift) -> Phase | None:
    state = shift.state
    if found := of_unit(unit, state):
        return found
    if state.replicas(unit.id) > state.routable(unit.id):
        return Phase("Starting", f"stage {unit.name} has not reached every master")
    if state.replicas(unit.id):
        return None
    old = shift.away.unit(unit.name) if shift.away else None
    if old and state.replicas(old.id) and shift.intent.spec.rollout.max_surge == 0:
        return Phase(NO_ROOM, f"stage {unit.name} may have no more replicas, as maxSurge is 0")
    return starting(unit)


def _cure(shift: Shift, causes: str) -> str:
    if shift.away is None:
        return "Add capacity, or another pool"
    if shift.intent.spec.rollout.max_surge and not placement.is_full(causes):
        return "Add capacity, or correct what keeps it from a node"
    if shift.intent.spec.rollout.replace_last_replica:
        return "An old replica makes room once its requests have ended"
    return "Add capacity, or let old replicas go first: rollout.maxUnavailable, replaceLastReplica"
