"""The options of `omnistage bench`."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from omnistage_cli.bench.samples import BenchError, Load
from omnistage_cli.printing import Format, Output

USUAL_REQUESTS = 50
PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def _positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < float("inf"):
        raise typer.BadParameter("it must be above 0")
    return value


def _amount(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, callback=_positive)


def _source(text: str) -> Any:
    return typer.Option(exists=True, dir_okay=False, help=text)


def bench(
    url: Annotated[str, typer.Argument(help="Such as http://localhost:8000/v1.")],
    load: Annotated[
        Load | None, typer.Option(help="Left out: what the model offers, or else text.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="Left out: the server's only one.")] = None,
    concurrency: Annotated[
        int | None, _amount("Requests to keep open. Left out: 1.", "--concurrency", "-c")
    ] = None,
    rate: Annotated[float | None, _amount("Requests a second, as a Poisson process.")] = None,
    requests: Annotated[
        int | None, _amount("How many. Left out: 50, or 4 for each client if that is more.")
    ] = None,
    seconds: Annotated[float | None, _amount("Send requests for this long.")] = None,
    slo: Annotated[
        list[str] | None, typer.Option(help="An objective, such as first-audio=500ms. Repeatable.")
    ] = None,
    prompts: Annotated[Path | None, _source("A file with a prompt on each line.")] = None,
    audio: Annotated[Path | None, _source("A spoken question, in place of prompts.")] = None,
    field: Annotated[
        list[str] | None, typer.Option(help="For each request, such as max_tokens=64. Repeatable.")
    ] = None,
    output: Output = Format.TEXT,
    plot: Annotated[Path | None, typer.Option(dir_okay=False, help="A PNG, SVG or PDF.")] = None,
    api_key: Annotated[
        str | None, typer.Option(envvar="OMNISTAGE_API_KEY", help="The server's key.")
    ] = None,
    warmup: Annotated[int, typer.Option(min=0, help="First requests that do not count.")] = 1,
    timeout: Annotated[float, _amount("Seconds after which a request has failed.")] = 1800,
    sample_rate: Annotated[int, _amount("Of the server's PCM.")] = 24_000,
    seed: Annotated[int, typer.Option(help="Of the arrivals under --rate.")] = 0,
) -> None:
    """Measure any OpenAI-compatible server under load."""
    import asyncio

    from omnistage_cli.bench import inputs, report
    from omnistage_cli.bench.arrivals import Arrivals
    from omnistage_cli.bench.loads import Workload
    from omnistage_cli.bench.run import Plan, execute
    from omnistage_cli.bench.summary import summarize

    if concurrency and rate:
        raise typer.BadParameter("give either --concurrency or --rate")
    if prompts and audio:
        raise typer.BadParameter("give either --prompts or --audio")
    if api_key and not api_key.strip().isprintable():
        raise typer.BadParameter("the API key holds a line break or another control character")
    if not (requests or seconds):
        requests = max(USUAL_REQUESTS, 4 * (concurrency or 1))
    if plot:
        _check_plot(plot)
    fields = dict(map(inputs.parse_field, field or ()))
    recording = inputs.read_recording(audio) if audio else None
    plan = Plan(
        base_url=inputs.base_url(url),
        api_key=api_key and api_key.strip(),
        model=model,
        workload=lambda found: Workload(
            load or found.usual_load, found, fields, recording, sample_rate, timeout
        ),
        prompts=inputs.read_prompts(prompts) if prompts else (),
        arrivals=Arrivals(None if rate else concurrency or 1, rate, requests, seconds, seed),
        warmup=warmup,
        objectives=dict(map(inputs.parse_objective, slo or ())),
    )

    run = asyncio.run(execute(plan))
    summary = summarize(run.samples, plan.objectives, run.workload.model.parents)
    report.show(run, summary, stderr=output is Format.JSON)
    if output is Format.JSON:
        typer.echo(report.as_json(run, summary))
    if plot:
        from omnistage_cli.bench.plot import draw

        draw(run, summary, plot)
    if run.interrupted or not summary.succeeded:
        raise typer.Exit(130 if run.interrupted else 1)


def _check_plot(file: Path) -> None:
    """Before the run, which may take an hour."""
    if file.suffix.lower() not in PLOT_SUFFIXES:
        raise typer.BadParameter(f"--plot {file}: it must end in one of {', '.join(PLOT_SUFFIXES)}")
    if not os.access(file if file.exists() else file.parent, os.W_OK):
        raise BenchError(f"cannot write {file}: its folder is missing, or it is read-only")
    if not find_spec("matplotlib"):
        raise BenchError("--plot needs matplotlib: install omnistage[plot]")
