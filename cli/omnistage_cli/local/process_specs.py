"""Translates an OmniModel into local processes, and lists the fields that have no effect
locally."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from omnistage_api import catalog, units
from omnistage_api.control import RoutingTable
from omnistage_api.launch import (
    HOST_VARIABLE,
    MASTER_MEMORY_BYTES,
    MasterLaunch,
    ReplicaLaunch,
    SharedDevice,
    StoreLaunch,
)
from omnistage_api.resources import EnvVar, OmniModel, OmniModelSpec
from omnistage_api.resources.kubernetes import quantity_value
from omnistage_api.resources.model import Store, Volume
from omnistage_api.units import Unit

MASTER = "master"
"""The master's process name. It cannot clash with a replica's, which ends in `-<index>`."""

_CLUSTER_ONLY = re.compile(
    r"""(stages\[\w[\w-]*\]\.)?(image|podTemplate)
    | stages\[.*\]\.(pools|poolOverrides|resources|maxDisrupted|autoscaling)
    | master\.(replicas|service|route|podTemplate)
    | network\.allowFrom | rollout | readinessRequest | suspend""",
    re.VERBOSE,
)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of `omnistage run`."""

    port: int = 8000
    api_keys: tuple[str, ...] = ()
    api_keys_dir: Path | None = None
    import_paths: tuple[Path, ...] = ()
    """The folders from which custom engines are imported."""
    cpu: bool = False
    tls_cert: Path | None = None
    tls_key: Path | None = None
    has_store: bool = True

    def url(self, address: str) -> str:
        return f"{'https' if self.tls_cert else 'http'}://{address}"


@dataclass(frozen=True)
class Folder:
    """The temporary folder of one `omnistage run`, which stands in for Secrets and ConfigMaps."""

    path: Path

    @property
    def key(self) -> Path:
        return self.path / "key"

    @property
    def table(self) -> Path:
        return self.path / "table.json"

    @property
    def masters(self) -> Path:
        return self.path / "masters"

    @property
    def device(self) -> Path:
        return self.path / "device"

    @property
    def api_keys(self) -> Path:
        return self.path / "api-keys"


@dataclass(frozen=True)
class ProcessSpec:
    """All that is needed to start, or restart, the process of a master or a replica."""

    name: str
    launch: MasterLaunch | ReplicaLaunch
    env: Mapping[str, str]


def table(spec: OmniModelSpec) -> RoutingTable:
    asleep = frozenset(unit.name for unit in units.units(spec) if not unit.initial_replicas)
    return RoutingTable(
        version=1,
        revisions=(replace(units.revision(spec), asleep=asleep),),
        names=tuple(spec.served_model_names),
        limits=units.limits(spec),
    )


def master(model: OmniModel, settings: Settings, folder: Folder) -> ProcessSpec:
    keys = folder.api_keys if settings.api_keys else settings.api_keys_dir
    launch = MasterLaunch(
        **_launch_fields(model, folder, MASTER),
        http_port=settings.port,
        peer_port=0,
        admin_port=0,
        api_keys_dir=str(keys) if keys else None,
        cors_origins=tuple(model.spec.master.cors_origins),
        tls_cert_file=str(settings.tls_cert.absolute()) if settings.tls_cert else None,
        tls_key_file=str(settings.tls_key.absolute()) if settings.tls_key else None,
        store=_store(model.spec, settings) if settings.has_store else None,
        memory_bytes=_master_memory(model.spec),
        call_drain_seconds=model.spec.timeouts.call_drain_seconds,
    )
    return ProcessSpec(MASTER, launch, _environment(model.spec, model.spec.env, settings))


def _store(spec: OmniModelSpec, settings: Settings) -> StoreLaunch:
    """The tenant of an `--api-key` is named by its position, which is another key's next time."""
    digests = (hashlib.sha256(key.strip().encode()).hexdigest() for key in settings.api_keys)
    tenant_ids = {str(index): f"key/{digest}" for index, digest in enumerate(digests)}
    given = spec.store and (spec.store.url or _local_folder(spec.store))
    return StoreLaunch(given or str(default_store()), tenant_ids)


def default_store() -> Path:
    data = Path(os.environ.get("XDG_DATA_HOME", ""))
    return (data if data.is_absolute() else Path.home() / ".local/share") / "omnistage/store"


def _master_memory(spec: OmniModelSpec) -> int:
    """The memory limit in `master.resources`, or else the request."""
    resources = spec.master.resources
    sections = (resources.limits, resources.requests) if resources else ()
    amounts = (quantity_value(section.get("memory")) for section in sections)
    return next((int(amount) for amount in amounts if amount), MASTER_MEMORY_BYTES)


def replicas(
    model: OmniModel, settings: Settings, folder: Folder, accelerators: int
) -> Iterable[ProcessSpec]:
    spec, ports = model.spec, model.spec.network.port_range
    use_port_range = spec.network.host_network or "port_range" in spec.network.model_fields_set
    on_device = sum(unit.initial_replicas for unit in units.units(spec) if wanted_devices(unit))
    for unit in units.units(spec):
        variant, devices = unit.variant(), min(wanted_devices(unit), accelerators)
        for name in (f"{unit.name}-{index}" for index in range(unit.initial_replicas)):
            launch = ReplicaLaunch(
                **_launch_fields(model, folder, name),
                stages=variant.stages,
                revision=unit.revision,
                ports=(ports.first, ports.last) if use_port_range else (0, 0),
                ready_socket=str(folder.path / name / "ready"),
                devices=devices,
                shared_device=SharedDevice(str(folder.device), name, on_device)
                if devices
                else None,
                scratch_dir=str(folder.path / name),
                snapshots_dir=_local_folder(spec.cache.compile),
                drain_seconds=spec.timeouts.drain_seconds,
                group=units.group(spec),
            )
            yield ProcessSpec(name, launch, _environment(spec, variant.env, settings))


def wanted_devices(unit: Unit) -> int:
    """The number of accelerators that a unit should get if the machine has enough.

    Unless `devices` is set, a built-in engine that can use an accelerator gets one. A custom engine
    gets one only if its stage names a pool.
    """
    if unit.host.devices is not None:
        return unit.host.devices
    traits = (catalog.lookup(stage.engine) for stage in unit.stages)
    return int(any(each.accelerated if each else bool(unit.host.pools) for each in traits))


def ignored(spec: OmniModelSpec, settings: Settings) -> list[str]:
    """Returns warnings about the manifest's settings that have no effect without a cluster."""
    written = spec.manifest()
    paths = [*written, *(f"{k}.{f}" for k in ("master", "network") for f in written.get(k, ()))]
    paths += [f"stages[{stage['name']}].{field}" for stage in written["stages"] for field in stage]
    lines = []
    if unused := [path for path in paths if _CLUSTER_ONLY.fullmatch(path)]:
        lines.append(f"ignoring cluster-only fields: {', '.join(unused)}")
    if spec.master.api_key_secret and not (settings.api_keys or settings.api_keys_dir):
        lines.append("ignoring master.apiKeySecret: no key is required unless you pass --api-key")
    if spec.hub.token_secret:
        lines.append("ignoring hub.tokenSecret: the token comes from HF_TOKEN or `hf auth login`")
    for name, volume in (("weights", spec.cache.weights), ("compile", spec.cache.compile)):
        if volume and not _local_folder(volume):
            lines.append(f"ignoring cache.{name}: it is not a folder on this machine")
    if (store := spec.store) and settings.has_store:
        if not (store.url or _local_folder(store)):
            lines.append(f"ignoring store: it is not on this machine, so it is {default_store()}")
        if store.secret_name:
            lines.append("ignoring store.secretName: the credentials come from this shell")
    variables = [*spec.env, *(variable for stage in spec.stages for variable in stage.env)]
    for name in sorted({variable.name for variable in variables if variable.value_from}):
        lines.append(f"ignoring the valueFrom of {name}: its value comes from this shell")
    return lines


def _launch_fields(model: OmniModel, folder: Folder, name: str) -> dict[str, Any]:
    return {
        "model": model.metadata.name,
        "identity": folder.path.name,
        "key_file": str(folder.key),
        "table_file": str(folder.table),
        "discovery": f"dir:{folder.masters}",
        "encryption": model.spec.network.encryption,
        "termination_log": str(folder.path / name / "termination-log"),
    }


def _local_folder(volume: Volume | Store | None) -> str | None:
    """Returns the volume's `hostPath`, if it exists on this machine or can be created."""
    if volume is None or volume.host_path is None:
        return None
    path = Path(volume.host_path)
    return str(path) if path.is_dir() or os.access(path.parent, os.W_OK) else None


def _environment(
    spec: OmniModelSpec, variables: Iterable[EnvVar], settings: Settings
) -> dict[str, str]:
    env = {**os.environ, "PYTHONUNBUFFERED": "1", HOST_VARIABLE: "127.0.0.1"}
    if spec.hub.endpoint:
        env["HF_ENDPOINT"] = spec.hub.endpoint
    if weights := _local_folder(spec.cache.weights):
        env["HF_HUB_CACHE"] = weights
    for variable in variables:
        if not variable.value_from:
            env[variable.name] = _expand(variable.value, env)
    paths = [*map(str, settings.import_paths), env.get("PYTHONPATH")]
    return env | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def _expand(value: str, env: Mapping[str, str]) -> str:
    """Expands a value as the kubelet does: `$(NAME)` is an earlier variable, and `$$` is `$`."""
    return re.sub(
        r"\$\$|\$\(([^)]+)\)", lambda found: env.get(found[1], found[0]) if found[1] else "$", value
    )
