"""The process that loads the engines and measures them, on this machine or in a Job's pod.

It reads an `Order` from standard input, logs its progress to standard error, and writes an
`Outcome` to standard output.
"""

import logging
import os
import sys
import tempfile
from pathlib import Path

import msgspec
import uvloop

from omnistage_api.launch import HOST_VARIABLE, NAMESPACE_VARIABLE
from omnistage_api.logs import configure_logs
from omnistage_cli.bench.samples import BenchError
from omnistage_cli.profiling.format import ProfileError
from omnistage_cli.profiling.order import Order, Outcome
from omnistage_cli.profiling.profiler import Profiler
from omnistage_runtime import LoadError
from omnistage_runtime.process import exit_now, first_cause, request_id
from omnistage_runtime.stage.compile_cache import CompileCache
from omnistage_runtime.stage.loading import close_engine


async def _measure(order: Order) -> Outcome:
    profiler = Profiler()
    await profiler.load(order)
    recording = await profiler.record(order)
    profile = await profiler.measure(order, recording)
    for engine in profiler.engines:
        await close_engine(engine)
    return Outcome(profile=profile, recording=recording if order.keep_recording else None)


async def _answer(order: Order, result: int) -> None:
    with tempfile.TemporaryDirectory(prefix="omnistage-", ignore_cleanup_errors=True) as scratch:
        CompileCache(Path(scratch), None, "profile").seed()
        try:
            outcome = await _measure(order)
        except (BenchError, LoadError, ProfileError) as error:
            outcome = Outcome(error=str(error))
        except Exception as error:
            logging.getLogger("omnistage_runtime").exception("the measurement failed")
            outcome = Outcome(error=f"the measurement failed: {first_cause(error)!r}")
    with os.fdopen(result, "wb") as file:
        file.write(msgspec.msgpack.encode(outcome))
    exit_now(0)


def main() -> None:
    result = os.dup(1)
    os.dup2(2, 1)  # What an engine prints must not mix with the outcome.
    os.environ[HOST_VARIABLE] = "127.0.0.1"
    os.environ.pop(NAMESPACE_VARIABLE, None)
    configure_logs("omnistage_runtime", request_id)
    uvloop.run(_answer(msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Order), result))


if __name__ == "__main__":
    main()
