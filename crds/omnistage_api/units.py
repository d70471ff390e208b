"""Derives what to run from a valid OmniModel spec: the stage graph, the units and their revisions.

A unit is a stage (the host) together with the stages that are colocated with it. They share one
process, so they scale and roll out together.

A revision is a hash of a unit's spec. It must be the same in every release, or an upgrade would
restart every replica. So it covers only what the user wrote, plus inherited fields, and leaves out
any value that equals its default. So when a default in the catalog changes, a stage that spells out
the old or the new value rolls out once at the upgrade, and the changelog must say so. Hashing by
the old default would be worse: an edit that sets that value would then never roll out.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from omnistage_api import catalog
from omnistage_api.control import Limits, Revision
from omnistage_api.digest import digest
from omnistage_api.graph import Kind, Stage
from omnistage_api.held_devices import holds_devices
from omnistage_api.launch import GroupStage, StageLaunch
from omnistage_api.resources import AcceleratorPoolSpec, EnvVar, OmniModelSpec, StageSpec
from omnistage_api.resources.kubernetes import memory_bytes
from omnistage_api.resources.stage import PoolOverride

DEFAULT_SLOTS = 16
"""The default `maxConcurrency` of a custom engine."""

_WORKER_KINDS: frozenset[Kind] = frozenset({"tensors"})
"""The kinds that a group's worker stages take and give. Clients never send or receive tensors, so
no route starts or ends at a worker."""
_COUNT_FIELDS = {"replicas", "autoscaling", "maxDisrupted"}
_EDGE_FIELDS = {"after", "takes", "gives"}


@dataclass(frozen=True, kw_only=True)
class Variant:
    """A unit's settings for one pool (or for no pool), after all overrides are applied."""

    stages: tuple[StageLaunch, ...]
    image: str | None
    """None means the runtime image from the chart's values."""
    env: tuple[EnvVar, ...]
    devices: int
    pod_templates: tuple[dict[str, Any], ...]
    """The templates to merge over the pod, in order: the model's, the pool's, the stage's."""


@dataclass(frozen=True)
class Unit:
    """The stages that run in one process: a host stage, and any that are colocated with it."""

    model: OmniModelSpec
    stages: tuple[StageSpec, ...]
    """The host comes first. Inherited `model` and `model_revision` values are filled in."""

    @property
    def host(self) -> StageSpec:
        """The stage that sets the unit's replica count, pools and resources."""
        return self.stages[0]

    @property
    def name(self) -> str:
        return self.host.name

    @property
    def revision(self) -> str:
        if is_grouped(self.model):
            members = [[u.name, u.per_head, _hashed_fields(u)] for u in units(self.model)]
            return digest([self.name, members, [stage.name for stage in self.model.stages]])
        return digest(_hashed_fields(self))

    @property
    def per_head(self) -> int:
        """For a group's worker unit, its replicas per head. 0 for a unit that scales
        independently."""
        if not is_grouped(self.model) or self.name == self.model.stages[0].name:
            return 0
        return self.host.replicas or 1

    @property
    def initial_replicas(self) -> int:
        """The replica count of a new unit. A unit that can scale to zero still starts with one
        replica, so that its revision can pass the readiness request."""
        if self.per_head:
            return self.per_head * units(self.model)[0].initial_replicas
        if self.host.autoscaling:
            return max(self.host.autoscaling.min_replicas, 1)
        return 1 if self.host.replicas is None else self.host.replicas

    def device_memory(self, pool: str = "") -> int:
        """The memory, in bytes, that the unit's stages together need on each device in `pool`."""
        return sum(_device_memory(stage, pool) or 0 for stage in self.stages)

    def reason_to_skip_pool(
        self,
        name: str,
        pool: AcceleratorPoolSpec | None,
        namespace_labels: Mapping[str, str] | None = None,
    ) -> str | None:
        """Returns the reason why the unit cannot use this pool, or None if it can."""
        if pool is None:
            return f"there is no AcceleratorPool {name}"
        selector = pool.namespace_selector
        if selector and namespace_labels is not None and not selector.matches(namespace_labels):
            return f"the namespaceSelector of {name} excludes this namespace"
        need = self.device_memory(name)
        if pool.device_memory and need > memory_bytes(pool.device_memory):
            return f"{name} has {pool.device_memory} a device, and {need / 2**30:.4g}Gi is needed"
        return self._sharing_problem(name, pool) if pool.device_sharing else None

    def _sharing_problem(self, name: str, pool: AcceleratorPoolSpec) -> str | None:
        if (devices := self.devices(name)) > 1:
            return f"{name} has shares of cards, and a replica cannot use {devices} of them"
        for stage in self.stages if devices and pool.device_sharing == "TimeSlicing" else ():
            options = stage.options | _override(stage, name).options
            if stage.engine in ("vllm", "vllm-omni") and "gpu_memory_utilization" not in options:
                return (
                    f"{name} is time-sliced, and {stage.engine} would take the whole card without"
                    " the option gpu_memory_utilization"
                )
        return None

    def variant(self, name: str = "", pool: AcceleratorPoolSpec | None = None) -> Variant:
        """Resolves the unit's settings for the pool called `name`.

        From highest to lowest precedence: `poolOverrides`, the stage, the pool, the model.
        """
        pool = pool or AcceleratorPoolSpec()
        override = _override(self.host, name)
        own_env = (variable for stage in self.stages for variable in stage.env)
        templates = (self.model.pod_template, pool.pod_template, self.host.pod_template)
        resources = self.host.resources.manifest() if self.host.resources else {}
        has_devices = (
            pool.resource_name or pool.device_class_name or holds_devices(resources, templates)
        )
        return Variant(
            stages=tuple(_launch(stage, name, self.model.restart_token) for stage in self.stages),
            image=override.image or self.host.image or self._image_in(pool) or self.model.image,
            env=_merge_env([*self.model.env, *pool.env, *own_env, *override.env]),
            devices=self.devices(name) if has_devices else 0,
            pod_templates=tuple(template for template in templates if template),
        )

    def devices(self, pool: str) -> int:
        """The number of accelerators per replica in `pool`, assuming that the pool has any."""
        if (devices := self.written_devices(pool)) is not None:
            return devices
        traits = (catalog.lookup(stage.engine) for stage in self.stages)
        return int(any(each is None or each.accelerated for each in traits))

    def written_devices(self, pool: str) -> int | None:
        """The `devices` that the manifest asks for in `pool`, or None if it leaves the default."""
        override = _override(self.host, pool).devices
        return self.host.devices if override is None else override

    def _image_in(self, pool: AcceleratorPoolSpec) -> str | None:
        engines = [stage.engine for stage in self.stages]
        if all(catalog.lookup(engine) for engine in engines):
            engines.append("default")
        return next((pool.images[engine] for engine in engines if engine in pool.images), None)


def units(spec: OmniModelSpec) -> tuple[Unit, ...]:
    stages = [_inherit(stage, spec) for stage in spec.stages]
    return tuple(
        Unit(
            spec,
            (host, *(colocated for colocated in stages if colocated.colocate_with == host.name)),
        )
        for host in stages
        if host.colocate_with is None
    )


def is_grouped(spec: OmniModelSpec) -> bool:
    return catalog.is_grouped(spec.stages[0].engine)


def group(spec: OmniModelSpec) -> tuple[GroupStage, ...]:
    """Describes the stages of one group, using each stage's settings for its first pool.

    Returns an empty tuple for engines whose replicas do not form groups.
    """
    if not is_grouped(spec):
        return ()
    stages = {}
    for unit in units(spec):
        pool = next(iter(unit.host.pools), "")
        for stage in unit.stages:
            stages[stage.name] = GroupStage(
                name=stage.name,
                unit=unit.name,
                revision=unit.revision,
                replicas=unit.per_head or 1,
                devices=unit.devices(pool) if pool else 0,
                options=stage.options | _override(stage, pool).options,
            )
    return tuple(stages[stage.name] for stage in spec.stages)


def graph(spec: OmniModelSpec) -> tuple[Stage, ...]:
    stages: list[Stage] = []
    for stage in spec.stages:
        if traits := catalog.lookup(stage.engine):
            traits = traits.for_options(stage.options)
        previous = [earlier.name for earlier in stages[-1:]]
        stages.append(
            Stage(
                name=stage.name,
                unit=stage.colocate_with or stage.name,
                after=tuple(previous if stage.after is None else stage.after),
                takes=traits.inputs(stage.options)
                if traits
                else frozenset(stage.takes or ["text"]),
                gives=traits.gives if traits else frozenset(stage.gives or ["text"]),
                tasks=traits.tasks if traits else None,
                params=traits.params if traits else None,
            )
        )
    if is_grouped(spec):
        stages[1:] = [
            replace(stage, takes=_WORKER_KINDS, gives=_WORKER_KINDS) for stage in stages[1:]
        ]
    return tuple(stages)


def revision(spec: OmniModelSpec) -> Revision:
    """Builds the routing table's entry for this spec, with a weight of 100."""
    stages = graph(spec)
    revisions = {unit.name: unit.revision for unit in units(spec)}
    edges = [
        [s.name, s.after, *([sorted(s.takes), sorted(s.gives)] if s.tasks is None else [])]
        for s in stages
    ]
    return Revision(name=digest([revisions, edges]), stages=stages, units=revisions)


def limits(spec: OmniModelSpec) -> Limits:
    return Limits(
        max_queue=spec.master.max_queue,
        max_body_bytes=spec.master.max_body_bytes,
        max_audio_seconds=spec.master.max_audio_seconds,
        max_pixels=spec.master.max_pixels,
        request_seconds=spec.timeouts.request_seconds,
        hold_seconds=spec.timeouts.hold_seconds,
        drain_seconds=spec.timeouts.drain_seconds,
        write_seconds=spec.timeouts.write_seconds,
    )


def slots(stage: StageSpec) -> int:
    return stage.max_concurrency or _default_slots(stage)


def is_path(model: str) -> bool:
    """Whether a `model` is a folder rather than a hub id."""
    return model.startswith(("/", ".", "~"))


def _default_slots(stage: StageSpec) -> int:
    if (traits := catalog.lookup(stage.engine)) is None:
        return DEFAULT_SLOTS
    on_accelerator = stage.pools and stage.devices != 0
    return (traits.pool_concurrency if on_accelerator else None) or traits.max_concurrency


def _inherit(stage: StageSpec, spec: OmniModelSpec) -> StageSpec:
    """Fills in the spec's `model` and `modelRevision`, unless the stage names another model."""
    if stage.model not in (None, spec.model):
        return stage
    model_revision = stage.model_revision or spec.model_revision
    return stage.model_copy(update={"model": spec.model, "model_revision": model_revision})


def _override(stage: StageSpec, pool: str) -> PoolOverride:
    return stage.pool_overrides.get(pool) or PoolOverride()


def _device_memory(stage: StageSpec, pool: str) -> int | None:
    amount = _override(stage, pool).device_memory or stage.device_memory
    return memory_bytes(amount) if amount else None


def _merge_env(variables: Iterable[EnvVar]) -> tuple[EnvVar, ...]:
    """Merges variables by name, and the last value wins. Each keeps its first position, because
    later variables may refer to it as `$(NAME)`."""
    return tuple({variable.name: variable for variable in variables}.values())


def _launch(stage: StageSpec, pool: str, restart_token: str) -> StageLaunch:
    pin = None
    if stage.model and not is_path(stage.model):
        pin = f"{stage.model}@{stage.model_revision or 'main'}"
        pin += f"#{digest(restart_token)}" if restart_token else ""
    return StageLaunch(
        name=stage.name,
        engine=stage.engine,
        slots=slots(stage),
        model=stage.model,
        model_revision=stage.model_revision,
        pin=pin,
        options=stage.options | _override(stage, pool).options,
        stall_seconds=stage.stall_seconds,
        device_memory=_device_memory(stage, pool),
    )


def _hashed_fields(unit: Unit) -> dict[str, Any]:
    """Returns the input of a unit's revision hash: every setting whose change needs a restart."""
    model, host = unit.model, unit.host
    variant = unit.variant()
    own_env = sorted(variable.name for stage in unit.stages for variable in stage.env)
    fields = {
        "stages": {stage.name: _hashed_stage_fields(stage) for stage in unit.stages},
        "image": variant.image,
        "env": [variable.manifest() for variable in variant.env],
        # A pool's image and variables override the model's but not the stage's. So moving one
        # between the model and the stage can change the pod, and must change the hash.
        "overPool": [bool(host.image), own_env] if host.pools else None,
        "podTemplate": model.pod_template,
        "hub": model.hub.manifest(),
        "cache": model.cache.manifest(),
        "network": {k: v for k, v in model.network.manifest().items() if k != "allowFrom"},
        "drainSeconds": [v for k, v in model.timeouts.manifest().items() if k == "drainSeconds"],
        "restartToken": model.restart_token,
    }
    return {key: value for key, value in fields.items() if value}


def _hashed_stage_fields(stage: StageSpec) -> dict[str, Any]:
    fields = stage.manifest()
    if traits := catalog.lookup(stage.engine):
        known = traits.options.model_fields
        defaults = {key: field.default for key, field in known.items() if not field.is_required()}
        fields["options"] = {
            key: value
            for key, value in stage.options.items()
            if key not in defaults or value != defaults[key]
        }
    defaults = {
        "maxConcurrency": _default_slots(stage),
        "devices": 1,
        "modelRevision": "main",
        "options": {},
        "resources": {},
    }
    return {
        key: value
        for key, value in fields.items()
        if key not in {*_COUNT_FIELDS, *_EDGE_FIELDS, "name", "image", "env"}
        and value != defaults.get(key)
    }
