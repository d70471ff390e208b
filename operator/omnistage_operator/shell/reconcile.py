"""One pass over one model: observe, decide, write, report."""

import asyncio
import base64
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial

import aiohttp

from omnistage_api.problems import InvalidError
from omnistage_api.resources import OmniModelSpec
from omnistage_api.status import OmniModelStatus
from omnistage_api.units import revision
from omnistage_api.validation import parse_model
from omnistage_operator import observe
from omnistage_operator.autoscaling import History
from omnistage_operator.conditions import Verdict, judge
from omnistage_operator.names import STAGE_LABEL, Object, Owner
from omnistage_operator.objects import masters, pods
from omnistage_operator.objects.revisions import freeze
from omnistage_operator.planning import scaling
from omnistage_operator.planning.obstacles import Phase
from omnistage_operator.planning.plan import Plan, plan
from omnistage_operator.planning.revisions import stable_of
from omnistage_operator.planning.state import Blueprint, Event, Failure, Intent, StalledError, State
from omnistage_operator.settings import Images
from omnistage_operator.shell import kube, writes
from omnistage_operator.shell.children import Children
from omnistage_operator.shell.exchange import Exchange
from omnistage_operator.shell.host_ports import HostPorts
from omnistage_operator.shell.memory import Last, Reads
from omnistage_operator.status import model_status

BUSY_SECONDS = 1
WAITING_SECONDS = 5
"""While a model is stalled, or has no master to ask."""
REST_SECONDS = 15
FAILED_PASSES = 5
"""Fewer errors in a row are not worth taking Ready away for."""


@dataclass(frozen=True)
class Tools:
    """What all models share."""

    kube: kube.Kube
    http: aiohttp.ClientSession
    host_ports: HostPorts
    images: Images
    reads: Reads = field(default_factory=Reads)


@dataclass
class Memory:
    """What is kept of a model between passes."""

    reads: Reads
    children: Children
    histories: dict[str, History] = field(default_factory=dict)
    spec: Last[OmniModelSpec] = field(default_factory=Last)
    blueprint: Last[Blueprint] = field(default_factory=Last)
    stalled: bool = False
    failures: int = 0
    """Passes in a row that ended in an error."""


@dataclass(frozen=True)
class Seen:
    state: State
    masters: observe.Masters
    accepted: OmniModelSpec | None
    """The last good spec."""
    counts: dict[str, int]
    exchange: Exchange


@dataclass(frozen=True)
class Due:
    """When the next pass is, if no object changes before."""

    seconds: float
    alarm: Callable[[], Awaitable[None]] | None = None
    """Returns when a request has come for a stage that sleeps."""


async def reconcile(model: Object, tools: Tools, memory: Memory) -> Due:
    planned, seen, refusal = None, None, None
    try:
        seen = await _observe(tools, memory)
        spec, blueprint, refusal = await _accept(model, seen, tools, memory)

        counts = scaling.counts(spec, seen.counts, memory.histories, seen.state)
        memory.histories = {unit: count.history for unit, count in counts.items()}
        pools = await _pools(tools)
        intent = Intent(
            spec=spec,
            blueprint=blueprint,
            counts={unit: count.replicas for unit, count in counts.items()},
            patience={name: pool.fallback_after_seconds for name, pool in pools.valid.items()},
        )
        planned = plan(intent, seen.state)

        await writes.carry_out(planned, counts, tools.kube, memory.children, tools.images)
        await writes.run_check(planned, seen.masters.ready > 0, memory.children, tools.images)
    except StalledError as error:
        refusal = refusal or error.failure
    except Exception as error:
        memory.failures += 1
        if memory.failures >= FAILED_PASSES:
            retrying = Phase("Retrying", f"The operator fails on this model: {error!r}")
            await _report(model, planned, Verdict(reconciling=retrying), tools, memory)
        raise

    memory.failures = 0
    verdict = judge(planned, seen.masters if seen else observe.Masters(), refusal)
    memory.stalled = verdict.stalled is not None
    await _report(model, planned, verdict, tools, memory)
    return _due(planned, verdict, seen.exchange) if planned and seen else Due(WAITING_SECONDS)


async def _observe(tools: Tools, memory: Memory) -> Seen:
    children = memory.children
    secret = await memory.reads.read(
        kube.SECRET, lambda: children.create(kube.SECRET, masters.secret(children.owner))
    )
    lists = await asyncio.gather(*map(children.all, kube.CHILDREN))
    found = dict(zip(kube.CHILDREN, lists, strict=True))
    table, accepted = observe.routing(found[kube.CONFIG_MAP])
    key, all_pods = base64.b64decode(secret["data"][pods.KEY]), found[kube.POD]
    exchange = Exchange(tools.http, observe.addresses(all_pods, time.time()), key, table)
    reports = await exchange.reports()

    now = time.time()
    state = State(
        now=now,
        records=tuple(map(observe.record, found[kube.REVISION])),
        sets=tuple(observe.replica_sets(found[kube.REPLICA_SET], all_pods, now)),
        table=table,
        reports=reports,
        checks=observe.checks(found[kube.JOB], all_pods, now),
    )
    counts = {
        stage["metadata"]["labels"][STAGE_LABEL]: stage["spec"].get("replicas", 0)
        for stage in found[kube.STAGE]
    }
    health = observe.masters(found[kube.DEPLOYMENT], all_pods, now)
    return Seen(state, health, accepted, counts, exchange)


async def _accept(
    model: Object, seen: Seen, tools: Tools, memory: Memory
) -> tuple[OmniModelSpec, Blueprint, Failure | None]:
    """The user's spec, frozen. If that is refused: the last good one, and why."""
    owner, generation = memory.children.owner, model["metadata"]["generation"]
    try:
        spec, pools = memory.spec.get(generation, partial(_parse, model)), await _pools(tools)
        pools.require(spec)
        labels = await _namespace_labels(tools, memory) if pools.select_namespaces(spec) else None
        port = await _host_port(owner, spec, seen, tools)
        blueprint = memory.blueprint.get(
            (generation, pools.valid, labels, port),
            partial(freeze, owner, spec, pools.valid, tools.images, labels, port),
        )
        return spec, blueprint, None
    except StalledError as error:
        for record in seen.state.records:
            if seen.accepted and record.name == revision(seen.accepted).name:
                return seen.accepted, record.blueprint, error.failure
        raise


def _parse(model: Object) -> OmniModelSpec:
    try:
        return parse_model(model).spec
    except InvalidError as error:
        raise StalledError("InvalidSpec", str(error)) from error


async def _pools(tools: Tools) -> observe.Pools:
    async def read() -> observe.Pools:
        return observe.pools(await tools.kube.items(kube.POOL.path()))

    return await tools.reads.read(kube.POOL, read)


async def _namespace_labels(tools: Tools, memory: Memory) -> dict[str, str]:
    path = kube.NAMESPACE.path(name=memory.children.owner.namespace)
    namespace = await memory.reads.read(kube.NAMESPACE, lambda: tools.kube.get(path))
    return namespace["metadata"].get("labels", {}) if namespace else {}


async def _host_port(owner: Owner, spec: OmniModelSpec, seen: Seen, tools: Tools) -> int | None:
    """Replicas know the masters' ports, so those move only until the model first serves."""
    if not spec.network.host_network:
        return None
    records = seen.state.records
    held = max((record.blueprint.host_port or 0 for record in records), default=0)
    if held and (stable_of(records) or seen.masters.taken_port != held):
        return held
    return await tools.host_ports.claim(owner.uid, spec.network.port_range, above=held)


async def _report(
    model: Object, planned: Plan | None, verdict: Verdict, tools: Tools, memory: Memory
) -> None:
    """The one place where a model's status is written."""
    children, generation = memory.children, model["metadata"]["generation"]
    before = OmniModelStatus.model_validate(model.get("status", {}))
    status = model_status(children.owner, generation, before, planned, verdict, time.time())
    await writes.status(children, kube.MODEL, model, status)
    known = {(each.type, each.status, each.reason) for each in before.conditions or []}
    if verdict.stalled and ("Stalled", "True", verdict.stalled.reason) not in known:
        event = Event(verdict.stalled.reason, verdict.stalled.message, warning=True)
        await writes.announce(tools.kube, children.owner, [event])


def _due(planned: Plan, verdict: Verdict, exchange: Exchange) -> Due:
    intent = planned.shift.intent
    units = scaling.live_units(intent.spec, planned.records).values()
    autoscaled = {unit.name for unit in units if unit.host.autoscaling and not intent.spec.suspend}
    asleep = {name for name in autoscaled if not intent.count(name)}
    alarm = partial(exchange.until_held, asleep) if asleep and exchange.masters else None
    busy = verdict.reconciling or len(planned.table.revisions) > 1 or autoscaled - asleep
    if busy and exchange.masters:
        return Due(BUSY_SECONDS, alarm)
    return Due(WAITING_SECONDS if busy or verdict.stalled else REST_SECONDS, alarm)
