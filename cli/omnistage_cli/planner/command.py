"""The `omnistage plan` command."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from omnistage_api.problems import suggest
from omnistage_cli.bench import inputs
from omnistage_cli.bench.command import Attainment, check_plot, positive_option
from omnistage_cli.bench.samples import METRICS, RequestType
from omnistage_cli.manifests import choose_model, read_manifests
from omnistage_cli.printing import Format, Output, as_yaml
from omnistage_cli.profiling.format import CPU, ProfileError, read_profile

MAX_LOAD = 5000
"""The most callers, or requests a second. The simulation's time grows with the load."""


def plan(
    file: Annotated[Path, typer.Argument(help="A manifest with an OmniModel.")],
    profile: Annotated[list[Path], typer.Option(help="One or more files of `omnistage profile`.")],
    slo: Annotated[
        list[str], typer.Option(help="An objective, such as first-audio=500ms. Repeatable.")
    ],
    more_profiles: Annotated[list[Path] | None, typer.Argument(hidden=True)] = None,
    rate: Annotated[float | None, positive_option("The requests a second to serve.")] = None,
    callers: Annotated[
        int | None, typer.Option(min=1, help="The number of callers, in place of --rate.")
    ] = None,
    pause: Annotated[
        float | None,
        typer.Option(min=0, max=3600, help="A caller's seconds between turns. Default: 0."),
    ] = None,
    load: Annotated[
        list[str] | None,
        typer.Option(help="A load and its weight in the mix, such as voice=3. Repeatable."),
    ] = None,
    price: Annotated[
        list[str] | None,
        typer.Option(help="An hour of a pool's device or core, such as h100=4.5. Repeatable."),
    ] = None,
    attainment: Attainment = 95,
    growth: Annotated[
        float,
        typer.Option(min=1, max=1000, help="maxReplicas, as a multiple of the planned count."),
    ] = 2,
    model: Annotated[
        str | None, typer.Option(help="The OmniModel to plan, if the file has several.")
    ] = None,
    seed: Annotated[int, typer.Option(help="The simulation's random seed.")] = 0,
    plot: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Plot cost against load: PNG, SVG or PDF.")
    ] = None,
    output: Output = Format.TEXT,
) -> None:
    """Print the cheapest manifest that meets an objective."""
    from omnistage_cli.bench.summary import with_smooth_audio
    from omnistage_cli.planner import report
    from omnistage_cli.planner.costs import footprint
    from omnistage_cli.planner.deployment import Demand
    from omnistage_cli.planner.manifest import obstacle, write_manifest
    from omnistage_cli.planner.measurements import Measurements
    from omnistage_cli.planner.search import Planner, layouts
    from omnistage_cli.planner.simulation import simulate

    amount = _amount(rate, callers)
    if pause is not None and not (callers and math.isfinite(pause)):
        raise typer.BadParameter("--pause is a number of seconds, and needs --callers")
    if plot:
        check_plot(plot)
    manifests = read_manifests([file])
    chosen = choose_model(manifests, file, model)
    document = next(each.data for each, parsed in manifests.models if parsed is chosen)
    profiles = {str(path): read_profile(path) for path in [*profile, *(more_profiles or ())]}
    mix = _mix(load or (), {each.load.type for each in profiles.values()})
    objectives = dict(map(inputs.parse_objective, slo))
    for metric in objectives.keys() - {metric for each in mix for metric in METRICS[each]}:
        raise ProfileError(f"--slo {metric}: the load {' or '.join(mix)} has no such figure")
    measurements = Measurements(chosen, profiles, list(mix))
    pools = {name: pool.spec for name, pool in manifests.known_pools().items()}
    obstacles = []

    def allowed(stages: tuple[str, ...], pool: str) -> bool:
        if reason := obstacle(document, measurements, pools, stages, pool):
            obstacles.append(f"  {'+'.join(stages)} on {pool}: {reason}")
        return not reason

    if not (options := layouts(measurements, allowed)):
        raise ProfileError("\n".join(["no profiled pool can run the model:", *obstacles]))
    needs = [footprint(measurements, *unit) for unit in {u for each in options for u in each}]
    accelerated = {each.priced_as for each in needs if each.devices}
    prices, unit = _prices(price or (), accelerated, {each.priced_as for each in needs})
    objectives = with_smooth_audio(objectives, mix)
    demand = Demand(amount, mix, objectives, bool(callers), attainment / 100, seed, pause or 0)
    planner = Planner(measurements, demand, prices)
    candidates = planner.search(options)
    if candidates[0].problem:
        lines = [
            f"  {report.describe(c.deployment, counts=False)}: {c.problem}" for c in candidates
        ]
        cure = "Relax the objective, or profile a faster pool."
        raise ProfileError("\n".join(["No plan can meet the objective.", *lines[:10], cure]))

    prediction = simulate(measurements, candidates[0].deployment, demand)
    explained = report.explain(planner, candidates, prediction)
    # The autoscaler is to add replicas only once the load exceeds what the plan can serve.
    at_capacity = simulate(
        measurements, candidates[0].deployment, replace(demand, amount=explained.capacity)
    )
    manifest = write_manifest(
        document, measurements, candidates[0].deployment, at_capacity.peak_demand, growth
    )
    if output is Format.JSON:
        answer = msgspec.to_builtins(explained) | {"objectives": objectives, "manifest": manifest}
        typer.echo(msgspec.json.format(msgspec.json.encode(answer)))
    else:
        comments = (f"# {line}".rstrip() for line in report.as_lines(explained, demand, unit))
        typer.echo("\n".join([*comments, as_yaml([manifest])]), nl=False)
    if plot:
        from omnistage_cli.planner.plot import draw

        draw(planner, options, unit, plot)


def _amount(rate: float | None, callers: int | None) -> float:
    if not (amount := rate or callers) or (rate and callers):
        raise typer.BadParameter("give either --rate or --callers")
    if amount > MAX_LOAD:
        cure = "Plan for a part of the load, and multiply the counts."
        raise typer.BadParameter(f"a plan covers at most {MAX_LOAD} callers or requests/s. {cure}")
    return amount


def _numbers(option: str, texts: Sequence[str], names: Collection[str]) -> dict[str, float]:
    """Parses `NAME=NUMBER`. A load's weight may be left out."""
    found = {}
    for text in texts:
        name, equals, value = (part.strip() for part in text.partition("="))
        if name not in names:
            raise typer.BadParameter(
                f"{option} {text}: {name!r} is unknown. {suggest(name, names)}"
            )
        try:
            found[name] = float(value if equals or option == "--price" else 1)
        except ValueError:
            found[name] = math.nan
        if not 0 < found[name] < math.inf:
            raise typer.BadParameter(f"{option} {text}: write {name}=N, with a number above 0")
    return found


def _mix(texts: Sequence[str], profiled: set[RequestType]) -> dict[RequestType, float]:
    if not texts and len(profiled) > 1:
        example = " ".join(f"--load {each}=1" for each in sorted(profiled))
        raise ProfileError(
            f"the profiles are of several loads: give their weights, as in {example}"
        )
    weights = _numbers("--load", texts or sorted(profiled), [each.value for each in RequestType])
    return {RequestType(name): weight / sum(weights.values()) for name, weight in weights.items()}


def _prices(
    texts: Sequence[str], accelerated: set[str], pools: set[str]
) -> tuple[dict[str, float], str]:
    """Returns the prices and their unit. Beside accelerators, cores are free unless priced."""
    prices = _numbers("--price", texts, sorted(pools | {CPU}))
    needed = pools - {CPU} if accelerated else pools
    if not prices and len(needed) == 1:
        return dict.fromkeys(needed, 1), "devices" if accelerated else "cores"
    if missing := needed - prices.keys():
        example = " ".join(f"--price {name}=N" for name in sorted(missing))
        raise ProfileError(f"pools can be compared only by their prices: give {example}")
    return prices, "an hour"
