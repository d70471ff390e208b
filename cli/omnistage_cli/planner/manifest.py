"""Writes a deployment into the user's OmniModel."""

import math
from collections.abc import Mapping

from omnistage_api import units
from omnistage_api.launch import CPUS_VARIABLE
from omnistage_api.problems import InvalidError
from omnistage_api.resources import AcceleratorPoolSpec
from omnistage_api.resources.kubernetes import quantity_value
from omnistage_api.validation import parse_model
from omnistage_cli.planner.costs import Footprint, footprint
from omnistage_cli.planner.deployment import Deployment, UnitPlan
from omnistage_cli.planner.measurements import Measurements
from omnistage_cli.planner.search import MAX_REPLICAS
from omnistage_cli.profiling.format import CPU, ProfileError
from omnistage_cli.profiling.layout import Object, devices_of, regroup, unit_of

MEBIBYTE = 2**20
LEAST_MEMORY = 64 * MEBIBYTE
DEFAULT_TARGET = 70


def write_manifest(
    document: Object,
    measurements: Measurements,
    deployment: Deployment,
    peak_demand: Mapping[str, float],
    growth: float,
) -> Object:
    """The planned counts are the minimum, and the autoscaler may raise them `growth` times."""
    spec = measurements.model.spec
    planned = {name for unit in deployment for name in unit.stages}
    idle = [stage.name for stage in spec.stages if stage.name not in planned]
    groups = [(unit.stages, _pool(measurements, unit)) for unit in deployment]
    groups += [((name,), next(iter(unit_of(spec, name).host.pools), CPU)) for name in idle]
    result = regroup(document, spec, groups)
    stages = {stage["name"]: stage for stage in result["spec"]["stages"]}
    for names, pool in groups[len(deployment) :]:
        if pool != CPU and (devices := devices_of(spec, names[0], pool)) != 1:
            stages[names[0]]["devices"] = devices
    for name in idle:
        stages[name]["autoscaling"] = {"minReplicas": 0, "maxReplicas": 1}
    for unit in deployment:
        for name, slots in zip(unit.stages, unit.slots, strict=True):
            stages[name]["maxConcurrency"] = slots
            measured = measurements.all_of(name, unit.pool)
            if size := max(each.stage.device_memory_bytes for each in measured):
                stages[name]["deviceMemory"] = f"{math.ceil(size / MEBIBYTE)}Mi"
        host = stages[unit.stages[0]]
        _request(host, footprint(measurements, unit.stages, unit.pool))
        host["autoscaling"] = {
            "minReplicas": unit.replicas,
            "maxReplicas": min(MAX_REPLICAS, math.ceil(unit.replicas * growth)),
            "targetUtilization": _target(unit, peak_demand),
        }
    return result


def _pool(measurements: Measurements, unit: UnitPlan) -> str:
    """A stage that uses none of its pool's devices may run on any node."""
    return footprint(measurements, unit.stages, unit.pool).priced_as


def _target(unit: UnitPlan, peak_demand: Mapping[str, float]) -> int:
    """The lowest target at which the planned load does not make the autoscaler add a replica."""
    each = (peak_demand.get(s, 0) / slots for s, slots in zip(unit.stages, unit.slots, strict=True))
    share = max(each) / unit.replicas
    return min(100, max(1, math.ceil(100 * share))) if peak_demand else DEFAULT_TARGET


def _request(host: Object, needs: Footprint) -> None:
    memory = math.ceil(max(needs.memory_bytes, LEAST_MEMORY) / MEBIBYTE)
    requests = {"cpu": f"{round(needs.cores * 1000)}m", "memory": f"{memory}Mi"}
    resources = host.setdefault("resources", {})
    resources["requests"] = resources.get("requests", {}) | requests
    for name, amount in requests.items():
        limit = quantity_value(resources.get("limits", {}).get(name))
        if limit and limit < (quantity_value(amount) or 0):
            resources["limits"][name] = amount
    if "pools" in host and needs.devices != 1:
        host["devices"] = needs.devices
    if not needs.devices:  # The times hold only for as many threads as were measured.
        others = [each for each in host.get("env", []) if each["name"] != CPUS_VARIABLE]
        host["env"] = [*others, {"name": CPUS_VARIABLE, "value": str(needs.threads)}]


def obstacle(
    document: Object,
    measurements: Measurements,
    pools: Mapping[str, AcceleratorPoolSpec],
    stages: tuple[str, ...],
    pool: str,
) -> str | None:
    """Why these stages cannot be a unit on this pool, or None if they can."""
    unit = UnitPlan(stages, pool, (1,) * len(stages), 1)
    try:
        spec = parse_model(write_manifest(document, measurements, (unit,), {}, 1)).spec
    except (ProfileError, InvalidError) as error:
        return str(error)
    found = next(each for each in units.units(spec) if each.name == stages[0])
    on_pool = found.host.pools and pool in pools
    return found.reason_to_skip_pool(pool, pools[pool]) if on_pool else None
