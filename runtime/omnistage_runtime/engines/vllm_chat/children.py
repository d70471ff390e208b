"""Ties vLLM's processes to the replica's, so that neither outlives the other."""

import asyncio
import logging
import multiprocessing
import subprocess
from collections.abc import Callable

from omnistage_runtime.process import end, ticks

logger = logging.getLogger(__name__)

CORE_DIED = "vLLM's engine core has died, and its log says why"


async def tie_children(engine_died: Callable[[], bool]) -> None:
    """vLLM's engine core never notices that its parent is gone, and would keep its devices.

    So a shell collects the children's ids, and kills them when our end of its pipe closes, which
    even SIGKILL brings about. The core's own workers do follow it.
    """
    script = 'trap "" HUP INT TERM; kill -KILL $(cat) 2>/dev/null'
    shell = await asyncio.create_subprocess_exec("sh", "-c", script, stdin=subprocess.PIPE)
    assert shell.stdin
    known: set[int | None] = set()
    async for _ in ticks():
        for pid in {child.pid for child in multiprocessing.active_children()} - known:
            known.add(pid)
            shell.stdin.write(f"{pid}\n".encode())
        if engine_died():
            logger.error(CORE_DIED)  # an idle replica has no request to find it out
            end(1)
