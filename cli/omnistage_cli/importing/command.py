"""The `omnistage import` command: parses its options, and prints the manifest and any notes."""

import re
import textwrap
from pathlib import Path
from typing import Annotated, Any

import typer

from omnistage_api.problems import InvalidError, suggest
from omnistage_api.resources import API_VERSION
from omnistage_api.validation import parse_model
from omnistage_cli.documents import ManifestError
from omnistage_cli.importing.conversion import PLATFORMS, Conversion, ImportOptions
from omnistage_cli.importing.deploy_file import Entry, read_deploy_file
from omnistage_cli.printing import as_yaml

CHART_PLATFORMS = {"h100": "cuda", "l4": "cuda", "ascend": "npu"}


def import_deploy_file(
    file: Annotated[Path, typer.Argument(help="A vLLM-Omni deploy file, or - for standard input.")],
    model: Annotated[str, typer.Option(help="The checkpoint: a Hugging Face id or a path.")],
    name: Annotated[
        str | None, typer.Option(help="The OmniModel's name. Default: derived from --model.")
    ] = None,
    pool: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME[=PLATFORM]",
            help="An AcceleratorPool to run in. For a pool that is not in the chart, add its "
            "platform, as in mi300=rocm. "
            "Repeatable, in order of preference. Default: h100.",
        ),
    ] = None,
    stage_names: Annotated[
        str | None,
        typer.Option(
            help="The stages' names, such as thinker,talker. Default: stage-0,stage-1,..."
        ),
    ] = None,
    split: Annotated[
        bool, typer.Option("--split", help="Use separate pods even for stages that share a device.")
    ] = False,
) -> None:
    """Convert a vLLM-Omni deploy file to an OmniModel, and print it."""
    if not model.strip():
        raise typer.BadParameter("it cannot be empty", param_hint="--model")
    names = [each.strip() for each in stage_names.split(",")] if stage_names else []
    options = ImportOptions(dict(map(_pool, pool or ["h100"])), names, split)
    deploy = read_deploy_file(file)
    try:
        conversion = Conversion(deploy, options)
        manifest = _manifest(name or _name_for(model), model, conversion.stages)
        parse_model(manifest)
    except InvalidError as error:
        raise ManifestError(f"{file}: its OmniModel would not be valid:\n{error}") from error
    except ValueError as error:
        raise ManifestError(f"{file}: {error}") from error
    for note in map(_printable, [*conversion.notes, *_own_engine_notes(model, file, deploy)]):
        typer.secho(f"note: {note}", fg="yellow", err=True)
        typer.echo(textwrap.fill(note, 100, initial_indent="# ", subsequent_indent="#   "))
    typer.echo(as_yaml([manifest]), nl=False)


def _own_engine_notes(model: str, file: Path, deploy: Entry) -> list[str]:
    """Few deploy files name their pipeline, so the file's and the checkpoint's names count too."""
    names = [deploy["pipeline"]] if deploy.get("pipeline") else [model, file.name]
    if not any(re.search(r"qwen3[-_]?tts", name.lower()) for name in names):
        return []
    example = "qwen3-tts-cloning" if model.lower().rstrip("/").endswith("base") else "qwen3-tts"
    return [
        "Qwen3-TTS also runs on the engines qwen-tts-talker and qwen-tts-code2wav, whose speech "
        f"outlives a lost replica. See examples/{example}.yaml."
    ]


def _pool(text: str) -> tuple[str, str]:
    name, _, platform = text.partition("=")
    platform = platform or CHART_PLATFORMS.get(name, "")
    if platform not in PLATFORMS:
        cure = f"Write {name}=PLATFORM. {suggest(platform, PLATFORMS)}"
        raise typer.BadParameter(f"{text!r} has no known platform. {cure}", param_hint="--pool")
    return name, platform


def _name_for(model: str) -> str:
    words = re.findall(r"[a-z0-9]+", model.rstrip("/").rpartition("/")[2].lower())
    name = "-".join(words if words and words[0][0].isalpha() else ["model", *words])
    return name[:40].rstrip("-")


def _manifest(name: str, model: str, stages: list[dict[str, Any]]) -> dict[str, Any]:
    """Builds the manifest. The checkpoint is a served name, since vLLM-Omni's clients send it."""
    return {
        "apiVersion": API_VERSION,
        "kind": "OmniModel",
        "metadata": {"name": name},
        "spec": {"model": model, "servedModelNames": [model], "stages": stages},
    }


def _printable(note: str) -> str:
    """Escapes control characters. A note can quote the input file, and a newline or an escape code
    from there would end the YAML comment or control the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in note)
