"""Compares the cost of scaling by stage with that of the best whole-model deployment.

    P=benchmarks/data/profiles
    python -m benchmarks.autoscaling $P/qwen3.yaml $P/qwen3-{text,voice}.profile.yaml
    python -m benchmarks.autoscaling $P/flux.yaml $P/flux-4-steps.profile.yaml \\
        --price h200=4.5 l4=0.8 --scale h200 l4 4 22Gi

The profiles are of one or two loads. With two, the mix shifts from the first to the second.
"""

import argparse
from bisect import bisect_left
from functools import cache, partial
from pathlib import Path

from benchmarks.autoscaling import deployments
from benchmarks.autoscaling.scalers import BuiltIn, Hpa
from benchmarks.autoscaling.simulation import Layout, Outcome, simulate
from benchmarks.autoscaling.traffic import Traffic, scenarios
from omnistage_api.resources.kubernetes import memory_bytes
from omnistage_cli.documents import ManifestError
from omnistage_cli.manifests import choose_model, read_manifests
from omnistage_cli.profiling.format import CPU, ProfileError, read_profile

TARGETS = range(7, 100, 3)
ATTAINMENT = 0.99
SIMULATED = 2
"""How many of each strategy's most promising layouts are simulated."""
BY_STAGE, BY_HPA = "By stage", "By stage, HPA formula"
ONE_PROCESS, COPIES = "Whole model in one process", "Whole model in a fixed ratio"

Best = tuple[Outcome, Layout, int]


def cheapest(traffic: Traffic, options: list[Layout], scaler: type[BuiltIn | Hpa]) -> Best | None:
    results = (
        _highest_target(traffic, layout, scaler)
        for layout in deployments.most_promising(options, traffic, SIMULATED)
    )
    return min(filter(None, results), key=lambda each: each[0].cost, default=None)


def _highest_target(traffic: Traffic, layout: Layout, scaler: type[BuiltIn | Hpa]) -> Best | None:
    """Bisects for the highest `targetUtilization` that reaches the attainment."""
    outcome = cache(partial(simulate, traffic, layout, scaler))
    count = bisect_left(TARGETS, True, key=lambda target: outcome(target).attainment < ATTAINMENT)
    return (outcome(TARGETS[count - 1]), layout, TARGETS[count - 1]) if count else None


def compare(traffic: Traffic, layouts: list[Layout]) -> dict[str, Best | None]:
    split = [layout for layout in layouts if len(layout) > 1]
    copies = [copy for layout in split for copy in deployments.whole_copies(layout)]
    return {
        BY_STAGE: cheapest(traffic, split, BuiltIn),
        BY_HPA: cheapest(traffic, split, Hpa),
        ONE_PROCESS: cheapest(traffic, [each for each in layouts if len(each) == 1], BuiltIn),
        COPIES: cheapest(traffic, copies, BuiltIn),
    }


def verdict(results: dict[str, Best | None]) -> str:
    wholes = [best[0].cost for name in (ONE_PROCESS, COPIES) if (best := results[name])]
    if not (wholes and (split := results[BY_STAGE])):
        return "No comparison: not both reached the attainment."
    saving = 1 - split[0].cost / min(wholes)
    if saving < 0.005:
        return f"Splitting does not pay: it costs {abs(saving):.0%} more than the best whole model."
    return f"Scaling by stage costs {saving:.0%} less than the best whole model."


def print_results(traffic: Traffic, results: dict[str, Best | None]) -> None:
    print(f"\n## {traffic.name}\n\n| Strategy | Cost | On time | Target | Units |\n{'|---' * 5}|")
    for strategy, best in results.items():
        cells = ["not reached", "", "", ""]
        if best:
            outcome, layout, target = best
            cells = [f"{outcome.cost:,.1f}", f"{outcome.attainment:.1%}", f"{target}%"]
            cells.append("; ".join(unit.name for unit in layout))
        print(f"| {strategy} | {' | '.join(cells)} |")
    names = (unit.name for best in results.values() if best for unit in best[1])
    guessed = any(deployments.NOT_MEASURED in name for name in names)
    print(
        f"\n{verdict(results)}{' This rests on a card that was not measured.' * guessed}",
        flush=True,
    )


def read_layouts(args: argparse.Namespace) -> list[Layout]:
    model = choose_model(read_manifests([args.model]), args.model, None)
    profiles = {str(path): read_profile(path) for path in args.profiles}
    prices = {name: float(price) for name, price in (each.split("=") for each in args.price)}
    for source, pool, factor, memory in args.scale:
        prices[pool + deployments.NOT_MEASURED] = prices.get(pool, 0)
        profiles |= {
            f"{file} as {pool}": deployments.scaled(each, pool, float(factor), memory_bytes(memory))
            for file, each in profiles.items()
            if each.pool == source
        }
    pools = {each.pool for each in profiles.values()}
    if len(pools) == 1:
        prices = dict.fromkeys(pools, 1) | prices
    if unpriced := [pool for pool in pools if not prices.get(pool)]:
        raise SystemExit(f"give a --price for {', '.join(sorted(unpriced))}")
    if CPU not in prices:
        print("Stages that use no device count as free. To price their cores, give cpu=N.")
    loads = list(dict.fromkeys(each.load.type for each in profiles.values()))
    if len(loads) > 2:
        raise SystemExit(f"give profiles of one or two loads, not of {', '.join(loads)}")
    print(f"{model.metadata.name}, {' shifting to '.join(loads)}")
    return deployments.every_layout(model, profiles, prices, args.start)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("model", type=Path, help="the manifest")
    add("profiles", type=Path, nargs="+")
    add("--price", nargs="+", default=[], metavar="POOL=N", help="of an hour of a device or core")
    add(
        "--scale",
        nargs=4,
        action="append",
        default=[],
        metavar=("FROM", "TO", "FACTOR", "MEMORY"),
        help="adds the pool TO, guessed to take FACTOR times as long as the measured pool FROM",
    )
    add("--replicas", type=float, default=20, help="how many replicas typical traffic keeps busy")
    add("--start", type=float, default=30, help="the seconds from a new pod to its process")
    add("--length", type=float, default=1, help="shortens every scenario")
    args = parser.parse_args()
    try:
        layouts = read_layouts(args)
    except (ManifestError, ProfileError) as error:
        raise SystemExit(str(error)) from error
    print("\n| Unit | Requests/s of one replica, as the mix shifts | Price |\n|---|---|---|")
    for unit in dict.fromkeys(unit for layout in layouts for unit in layout):
        rates = dict.fromkeys(f"{1 / each:.3g}" if each else "-" for each in unit.seconds)
        print(f"| {unit.name} | {', '.join(rates)} | {unit.price:g} |")
    middle = len(deployments.SHARES) // 2
    rate = args.replicas / min(sum(unit.seconds[middle] for unit in each) for each in layouts)
    print(f"\nThe typical rate is {rate:.3g} requests/s. {ATTAINMENT:.0%} must be on time.")
    for traffic in scenarios(rate, args.length):
        print_results(traffic, compare(traffic, layouts))


if __name__ == "__main__":
    main()
