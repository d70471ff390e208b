"""The process that loads the engines once, profiles them, and then serves them behind a master.

It runs the code of `omnistage profile` and of a replica. It reads a `Job` from standard input, and
prints the master's URL.
"""

import asyncio
import os
import sys
import tempfile
import traceback
from collections.abc import Sequence
from pathlib import Path

import msgspec
import uvloop

from benchmarks.plan_accuracy.kept import Kept
from benchmarks.plan_accuracy.models import RANDOM, write_checkpoint
from omnistage_api.logs import configure_logs
from omnistage_cli.printing import as_yaml
from omnistage_cli.profiling.capture import serving
from omnistage_cli.profiling.format import Profile
from omnistage_cli.profiling.ladder import Ladder
from omnistage_cli.profiling.order import Order
from omnistage_cli.profiling.profiler import Profiler
from omnistage_cli.profiling.trials import Trial
from omnistage_runtime.process import exit_now, request_id
from omnistage_runtime.stage.compile_cache import CompileCache


class Job(msgspec.Struct):
    model: str
    small: bool
    checkpoint: str
    folder: str
    orders: dict[str, Order]
    serve: bool


async def make_profile(job: Job, load: str, profiler: Profiler) -> None:
    kept, order = Kept(Path(job.folder), job.model), job.orders[load]
    trials: list[Trial] = []

    def keep(profile: Profile, ladders: Sequence[Ladder]) -> None:
        text = as_yaml([msgspec.to_builtins(profile)])
        kept.profile(load).write_text(text.replace(job.checkpoint, RANDOM))
        kept.write_replays(load, ladders, trials)

    if not kept.profile(load).exists():
        await profiler.measure(order, await profiler.record(order), trials.append, keep)


async def work(job: Job, answers: int) -> None:
    CompileCache(Path(tempfile.mkdtemp()), None, "profile").seed()
    profiler, first = Profiler(), next(iter(job.orders.values()))
    write_checkpoint(job.model, Path(job.checkpoint), small=job.small)
    await profiler.load(first)
    for load in job.orders:
        try:
            await make_profile(job, load, profiler)
        except Exception:  # The loaded engines are too costly to give up on the other loads.
            traceback.print_exc()
    if job.serve:
        async with serving(first, profiler.engines) as (url, _):
            os.write(answers, f"{url}\n".encode())
            await asyncio.Event().wait()
    exit_now(0)


if __name__ == "__main__":
    answers = os.dup(1)
    os.dup2(2, 1)
    configure_logs("omnistage_runtime", request_id)
    uvloop.run(work(msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Job), answers))
