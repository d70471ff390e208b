"""Starts the worker where the stages are to be measured, and returns its outcome."""

import copy
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import msgspec
import typer

from omnistage_api.problems import InvalidError
from omnistage_api.resources import OmniModel
from omnistage_api.validation import parse_model
from omnistage_cli.cluster.kubectl import Kubectl
from omnistage_cli.local import process_specs
from omnistage_cli.local.process_specs import Folder, Settings
from omnistage_cli.local.processes import process_group
from omnistage_cli.profiling.format import ProfileError
from omnistage_cli.profiling.job import running_job
from omnistage_cli.profiling.layout import Object, devices_of, launch_of, regroup, unit_of
from omnistage_cli.profiling.order import Order, Outcome
from omnistage_cli.profiling.recording import checkpoints_of

_WORKER = ("-P", "-m", "omnistage_cli.profiling.worker")


def make_order(
    model: OmniModel,
    names: Sequence[str],
    pool: str,
    accelerators: int,
    *,
    local: bool,
    **rest: Any,
) -> Order:
    """Orders a profile of these stages. `rest` has the other fields of `Order`."""
    devices = {name: min(accelerators, devices_of(model.spec, name, pool)) for name in names}
    return Order(
        manifest=_in_one_unit(model, names, pool, max(devices.values()), local=local),
        stages=[launch_of(model.spec, name, pool) for name in names],
        devices=devices,
        pool=pool,
        checkpoints=checkpoints_of(model),
        **rest,
    )


def _in_one_unit(
    model: OmniModel, names: Sequence[str], pool: str, devices: int, *, local: bool
) -> Object:
    """The model with the stages to measure in one process, behind a master that keeps nothing."""
    document = copy.deepcopy(model.manifest())
    for field in ("store", "master", "network", "readinessRequest", "rollout", "suspend"):
        document["spec"].pop(field, None)
    for stage in document["spec"]["stages"] if local else ():
        for fields in (stage, *stage.get("poolOverrides", {}).values()):
            fields.pop("image", None)
        stage.pop("podTemplate", None)
    spec = OmniModel.model_validate(document).spec
    others = [([stage.name], pool) for stage in spec.stages if stage.name not in names]
    try:
        merged = regroup(document, spec, [(names, pool), *others])
        next(s for s in merged["spec"]["stages"] if s["name"] == names[0])["devices"] = devices
        parse_model(merged)
    except (ProfileError, InvalidError) as error:
        cure = "Measure them apart, with --stage and a --recording."
        raise ProfileError(f"the stages cannot run in one process: {error}. {cure}") from error
    return merged


def run_locally(order: Order, import_paths: Sequence[Path], cores: int | None) -> Outcome:
    with like_a_replica(order, import_paths) as (env, group):
        if cores:
            env["OMP_NUM_THREADS"] = str(cores)
            if hasattr(os, "sched_setaffinity"):
                os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
        return _run([sys.executable, *_WORKER], order, env, group)


@contextmanager
def like_a_replica(
    order: Order, import_paths: Sequence[Path]
) -> Iterator[tuple[dict[str, str], int]]:
    """Yields the environment and the process group that `omnistage run` would give the stages."""
    model, folder = parse_model(order.manifest), Folder(Path(tempfile.mkdtemp(prefix="omnistage-")))
    settings, host = Settings(import_paths=tuple(import_paths)), order.stages[0].name
    with process_group(folder.path) as group:
        replicas = process_specs.replicas(model, settings, folder, 0)
        env = next(dict(each.env) for each in replicas if each.name == f"{host}-0")
        yield env | {"TMPDIR": str(folder.path)}, group


def run_on_pool(order: Order, kubectl: Kubectl, image: str | None) -> Outcome:
    model = parse_model(order.manifest)
    unit = unit_of(model.spec, order.stages[0].name)
    with running_job(kubectl, model.metadata.name, unit, order.pool, image) as in_pod:
        return _run([*in_pod, "python3", *_WORKER], order, None, None)


def _run(
    command: Sequence[str], order: Order, env: Mapping[str, str] | None, group: int | None
) -> Outcome:
    # The worker's log is relayed, because a background process group may not write to a terminal.
    with tempfile.TemporaryFile() as request, tempfile.TemporaryFile() as answer:
        request.write(msgspec.msgpack.encode(order))
        request.seek(0)
        process = subprocess.Popen(
            command,
            stdin=request,
            stdout=answer,
            stderr=subprocess.PIPE,
            errors="replace",
            env=env,
            process_group=group,
        )
        assert process.stderr
        relay = threading.Thread(target=_relay, args=(process.stderr,), daemon=True)
        relay.start()
        try:
            status = process.wait()
        finally:
            process.kill()
        relay.join(1)  # An engine's child process may keep the pipe open.
        answer.seek(0)
        content = answer.read()
    if status or not content:
        hint = ", as when memory runs out" if status in (-9, 137) else ""
        raise ProfileError(f"the measurement ended with status {status}{hint}: see the log above")
    outcome = msgspec.msgpack.decode(content, type=Outcome)
    if outcome.error:
        raise ProfileError(outcome.error)
    return outcome


def _relay(lines: IO[str]) -> None:
    with lines:
        for line in lines:
            typer.echo(line, err=True, nl=False)
