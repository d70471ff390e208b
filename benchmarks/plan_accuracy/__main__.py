"""Compares what `omnistage plan` predicts with what `omnistage bench --sweep` then measures.

    python -m benchmarks.plan_accuracy sleeping          # engines with known service times
    python -m benchmarks.plan_accuracy voice             # the voice assistant, on CPUs
    python -m benchmarks.plan_accuracy qwen3 --keep DIR  # Qwen3-Omni with random weights, on a GPU
    python -m benchmarks.plan_accuracy qwen3 --small     # a tiny checkpoint, on a CPU
    python -m benchmarks.plan_accuracy flux --keep DIR   # only profiles, for benchmarks.autoscaling

The profile replays each stage in a closed loop. The check is of a load that was not profiled: other
prompts, as Poisson arrivals over HTTP, through one replica that runs all stages. The targets are a
capacity within 10%, and a 95th percentile within 20%.

`--keep` gets each profile and each run as soon as it is measured, and what it already holds is not
measured again. So a second run continues the sweep, and `--only-compare` needs no device.
"""

import argparse
import asyncio
import math
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO

import msgspec
import yaml

from benchmarks.plan_accuracy.comparison import compare
from benchmarks.plan_accuracy.host import Job
from benchmarks.plan_accuracy.kept import Kept
from benchmarks.plan_accuracy.models import (
    NAMES,
    PROFILED_PROMPTS,
    RANDOM,
    setup_of,
)
from benchmarks.plan_accuracy.sweeping import Sweeper
from omnistage_api.validation import parse_model
from omnistage_cli.profiling.format import CPU
from omnistage_cli.profiling.run import like_a_replica, make_order
from tests.serving import ROOT

BEGAN = time.monotonic()


def say(line: str) -> None:
    print(f"{time.monotonic() - BEGAN:5.0f} s  {line.rstrip()}", flush=True)


def relay(lines: IO[bytes]) -> None:
    for line in lines:
        say(line.decode(errors="replace"))


@contextmanager
def hosting(args: argparse.Namespace, kept: Kept, *, serve: bool) -> Iterator[str]:
    """Yields the server's URL once the profiles are written."""
    with tempfile.TemporaryDirectory() as checkpoint:
        setup = setup_of(args.model, checkpoint, small=args.small)
        model = parse_model(setup.manifest)
        where = (args.pool, 1) if setup.needs_gpu else (CPU, 0)
        orders = {
            name: make_order(
                model,
                [stage.name for stage in model.spec.stages],
                *where,
                local=True,
                load=load,
                prompts=PROFILED_PROMPTS,
                requests=requests,
                seconds=args.level_seconds or setup.level_seconds,
            )
            for name, (load, requests) in setup.loads.items()
        }
        job = Job(args.model, args.small, checkpoint, str(kept.folder), orders, serve)
        with like_a_replica(next(iter(orders.values())), [ROOT]) as (env, group):
            command = [sys.executable, "-P", "-m", "benchmarks.plan_accuracy.host"]
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            host = subprocess.Popen(command, env=env, process_group=group, **pipes)
            (relaying := threading.Thread(target=relay, args=[host.stderr], daemon=True)).start()
            with host.stdin:
                host.stdin.write(msgspec.msgpack.encode(job))
            if not (url := host.stdout.readline().decode().strip()):
                relaying.join(1)
                if host.wait():
                    raise SystemExit("the engines' process failed: see the log above")
            yield url


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("model", choices=NAMES)
    add("--loads", nargs="+", choices=["voice", "text"], help="to sweep, in equal shares")
    add("--slo", nargs="+")
    add("--seconds", type=float, help="for each rate")
    add("--steps", type=int, default=6, help="the most rates that the sweep tries")
    add("--budget", type=float, default=math.inf, help="end the sweep within this many seconds")
    add("--level-seconds", type=float, help="for each level of the profile")
    add("--pool", default="h100", help="the name under which the GPU is profiled")
    add("--small", action="store_true", help="for qwen3 and flux: a tiny checkpoint, on a CPU")
    add("--keep", type=Path, help="the folder for the measurements")
    add("--stop-after", choices=["profile", "sweep"])
    add("--only-compare", action="store_true", help="use only what --keep holds")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    setup = setup_of(args.model, RANDOM, small=args.small)
    setup = replace(
        setup,
        slo=args.slo or setup.slo,
        step_seconds=args.seconds or setup.step_seconds,
        swept=args.loads or setup.swept,
    )
    with tempfile.TemporaryDirectory() as scratch:
        kept = Kept((args.keep or Path(scratch)).absolute(), args.model, "+".join(setup.swept))
        kept.folder.mkdir(parents=True, exist_ok=True)
        if not args.only_compare:
            kept.manifest.write_text(yaml.safe_dump(setup.manifest, sort_keys=False))
            serve = bool(setup.slo) and args.stop_after != "profile"
            with hosting(args, kept, serve=serve) as url:
                if serve:
                    sweeper = Sweeper(setup, kept, url, say)
                    asyncio.run(sweeper.sweep(args.steps, BEGAN + args.budget))
        raise SystemExit(bool(setup.slo) and not (args.stop_after or compare(setup, kept)))


if __name__ == "__main__":
    main()
