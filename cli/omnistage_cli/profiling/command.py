"""The `omnistage profile` command."""

import hashlib
import math
import os
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from omnistage_api import units
from omnistage_api.problems import suggest
from omnistage_api.resources import OmniModel
from omnistage_cli.bench import inputs
from omnistage_cli.bench.command import positive_option
from omnistage_cli.bench.samples import RequestType
from omnistage_cli.cluster.commands import KubectlOption, Namespace
from omnistage_cli.cluster.kubectl import Kubectl
from omnistage_cli.local.accelerators import count_accelerators
from omnistage_cli.local.process_specs import wanted_devices
from omnistage_cli.manifests import choose_model, read_manifests
from omnistage_cli.printing import as_yaml
from omnistage_cli.profiling.format import CPU, Load, ProfileError
from omnistage_cli.profiling.recording import read_recording

DEFAULT_TURNS, DEFAULT_SYSTEM_TOKENS = 5, 2000
LEAST_REQUESTS, MOST_REQUESTS = 14, 60
"""The bounds of the default. The slowest few prompts decide a 95th percentile, and a small sample
often has none of them."""


def profile(
    file: Annotated[Path, typer.Argument(help="A manifest with an OmniModel.")],
    load: Annotated[RequestType, typer.Option(help="The type of request, as in `bench`.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", dir_okay=False, help="The profile to write.")
    ],
    pool: Annotated[
        str | None, typer.Option(help="Measure in a Job on this AcceleratorPool of the cluster.")
    ] = None,
    as_pool: Annotated[
        str | None, typer.Option(help="The pool whose device this machine has.")
    ] = None,
    cpu: Annotated[
        bool, typer.Option("--cpu", help="Measure CPUs, even if there is an accelerator.")
    ] = False,
    cores: Annotated[
        int | None, typer.Option(min=1, help="Use only this many of this machine's cores.")
    ] = None,
    stage: Annotated[
        list[str] | None, typer.Option(help="Measure only this stage, on --recording. Repeatable.")
    ] = None,
    recording: Annotated[
        Path | None,
        typer.Option(dir_okay=False, help="The stages' inputs: read if it exists, else written."),
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="The OmniModel to measure, if the file has several.")
    ] = None,
    prompts: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="A prompt on each line.")
    ] = None,
    audio: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="Speech to send instead.")
    ] = None,
    field: Annotated[
        list[str] | None,
        typer.Option(help="A field to set in each request, such as max_tokens=64. Repeatable."),
    ] = None,
    turns: Annotated[
        int | None, typer.Option(min=1, help="The turns of a conversation. Default: 5.")
    ] = None,
    system_tokens: Annotated[
        int | None, typer.Option(min=0, help="A conversation's system prompt. Default: 2000.")
    ] = None,
    requests: Annotated[
        int | None,
        typer.Option(
            min=1, help="How many to record. Default: one for each prompt, from 14 to 60."
        ),
    ] = None,
    seconds: Annotated[float, positive_option("The least time at each concurrency.")] = 5,
    image: Annotated[
        str | None, typer.Option(help="For --pool, the image in place of the chart's.")
    ] = None,
    namespace: Namespace = None,
    context: KubectlOption = None,
    kubeconfig: KubectlOption = None,
) -> None:
    """Measure each stage of a model, for `omnistage plan`."""
    from omnistage_cli.profiling import job, run

    if pool and (as_pool or cpu or cores):
        raise typer.BadParameter("--as-pool, --cpu and --cores are for this machine, not --pool")
    for path in filter(None, [output, None if recording and recording.exists() else recording]):
        if not os.access(path.absolute().parent, os.W_OK):
            raise ProfileError(f"cannot write {path}: its folder is missing, or it is read-only")
    if output.resolve() in [each.resolve() for each in (file, recording, prompts, audio) if each]:
        raise typer.BadParameter(f"--output {output} is also an input")
    chosen = choose_model(read_manifests([file]), file, model)
    measured = _load(load, field or [], prompts, audio, turns, system_tokens)
    recorded = None
    if recording and recording.exists():
        recorded = read_recording(recording, chosen, measured)
    names = _stages(chosen, stage or [], has_recording=recorded is not None)
    kubectl = Kubectl(kubeconfig, context, namespace)
    if pool:
        found = job.find_pool(kubectl, pool)
        available = 64 if found.resource_name or found.device_class_name else 0
    else:
        available = _local_accelerators(chosen, as_pool, cpu=cpu)
    texts = inputs.read_prompts(prompts) if prompts else []
    requests = requests or min(max(len(set(texts)), LEAST_REQUESTS), MOST_REQUESTS)
    order = run.make_order(
        chosen,
        names,
        pool or as_pool or CPU,
        available,
        local=not pool,
        load=measured,
        prompts=_spread(texts, requests),
        audio=audio.read_bytes() if audio else None,
        audio_format=audio.suffix[1:] if audio else "",
        requests=math.ceil(requests / measured.turns) * measured.turns,
        seconds=seconds,
        recording=recorded,
        keep_recording=bool(recording and not recorded),
    )
    if pool:
        outcome = run.run_on_pool(order, kubectl, image)
    else:
        outcome = run.run_locally(order, (file.absolute().parent, Path.cwd()), cores)
    if recording and outcome.recording:
        _write(recording, msgspec.msgpack.encode(outcome.recording))
    _write(output, as_yaml([msgspec.to_builtins(outcome.profile)]).encode())
    typer.echo(f"wrote {output}", err=True)


def _spread(prompts: list[str], count: int) -> list[str]:
    """Moves an even sample to the front, as the file may be sorted by length or by topic."""
    sample = {number * len(prompts) // count for number in range(count)}
    return [prompts[index] for index in sorted(range(len(prompts)), key=lambda n: n not in sample)]


def _load(
    kind: RequestType,
    fields: list[str],
    prompts: Path | None,
    audio: Path | None,
    turns: int | None,
    system_tokens: int | None,
) -> Load:
    if prompts and audio:
        raise typer.BadParameter("give either --prompts or --audio")
    if audio and kind in (RequestType.SPEECH, RequestType.IMAGE, RequestType.VIDEO):
        raise typer.BadParameter(f"--audio is for --load text, voice or conversation, not {kind}")
    content = "\n".join(inputs.read_prompts(prompts)).encode() if prompts else b""
    content = audio.read_bytes() if audio else content
    load = Load(
        type=kind,
        fields=dict(map(inputs.parse_field, fields)),
        inputs=hashlib.sha256(content).hexdigest()[:12] if content else "",
    )
    if kind is RequestType.CONVERSATION:
        tokens = DEFAULT_SYSTEM_TOKENS if system_tokens is None else system_tokens
        return msgspec.structs.replace(load, turns=turns or DEFAULT_TURNS, system_tokens=tokens)
    if turns or system_tokens is not None:
        raise typer.BadParameter("--turns and --system-tokens need --load conversation")
    return load


def _stages(model: OmniModel, wanted: list[str], *, has_recording: bool) -> list[str]:
    if units.is_grouped(model.spec):
        raise ProfileError("vllm-omni runs its stages itself, so they cannot be measured alone")
    names = [stage.name for stage in model.spec.stages]
    for name in sorted(set(wanted) - set(names)):
        raise ProfileError(f"the model has no stage {name!r}. {suggest(name, names)}")
    if wanted and set(wanted) != set(names) and not has_recording:
        cure = "First profile all stages with --recording FILE, where they fit together."
        raise ProfileError(f"--stage needs a --recording that exists. {cure}")
    return [name for name in names if name in wanted or not wanted]


def _local_accelerators(model: OmniModel, as_pool: str | None, *, cpu: bool) -> int:
    wanted = not cpu and (as_pool or any(map(wanted_devices, units.units(model.spec))))
    count = count_accelerators() if wanted else 0
    if count and not as_pool:
        cure = "name its pool, as in --as-pool h100, or give --cpu"
        raise ProfileError(f"this machine has an accelerator: {cure}")
    if as_pool and not (count or cpu):
        raise ProfileError(f"this machine has no accelerator: if {as_pool} has none, add --cpu")
    return count


def _write(path: Path, content: bytes) -> None:
    """Replaces the file in one step, so that a full disk does not cost an earlier profile."""
    staged = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        staged.write_bytes(content)
        staged.replace(path)
    except OSError as error:
        staged.unlink(missing_ok=True)
        raise ProfileError(f"cannot write {path}: {error.strerror}") from error
