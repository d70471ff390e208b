"""Starts, watches and stops one upstream process, on behalf of its supervisor."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import msgspec

from omnistage_api.launch import COMPILE_CACHE_VARIABLES
from omnistage_runtime.engines.vllm_omni.plugin import PLUGIN
from omnistage_runtime.engines.vllm_omni.process_spec import HeadAddress, ProcessSpec
from omnistage_runtime.engines.vllm_omni.variables import LOCKS_VARIABLE, STAGE_VARIABLE
from omnistage_runtime.inference.child_log import ChildLog
from omnistage_runtime.transport.addresses import own_host

STOP_SECONDS = 8


class UpstreamProcess:
    """The process leads its own process group, so that its children can be killed with it."""

    def __init__(self, spec: ProcessSpec) -> None:
        self.spec = spec
        self._started = False
        file = Path(spec.folder, "spec.json")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(msgspec.json.encode(spec))
        Path(spec.socket).unlink(missing_ok=True)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.launcher", file],
            env=environment(spec),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
        assert self._process.stdout
        self._log = ChildLog(self._process.stdout)

    def start_serving(self, head_address: HeadAddress) -> None:
        """Tells the launcher to start `vllm serve`. Only the first call has any effect."""
        assert self._process.stdin
        if not self._started:
            self._started = True
            with suppress(BrokenPipeError):
                os.write(self._process.stdin.fileno(), msgspec.json.encode(head_address))

    def exit_reason(self) -> str | None:
        """Returns None while the process runs. After it exits, also kills its children."""
        if (code := self._process.poll()) is None:
            return None
        self.kill()
        how = f"was killed by signal {-code}" if code < 0 else f"ended with status {code}"
        errors = self._log.last_errors()
        cause = f": {errors}" if errors and code >= 0 else ""
        return f"vLLM-Omni {how} in stage {self.spec.name}{cause}"

    async def stop(self) -> None:
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(self._process.wait, STOP_SECONDS)
        self.kill()

    def kill(self) -> None:
        assert self._process.stdin
        if not self._process.stdin.closed:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.stdin.close()
            self._process.wait()


def environment(spec: ProcessSpec) -> dict[str, str]:
    defaults = {
        "GLOO_SOCKET_IFNAME": "lo",  # All ranks of a replica are in one pod.
        "PYTHONUNBUFFERED": "1",
        # Upstream's default of 1,000 is for all tenants together, so a few could use it up.
        "SPEAKER_MAX_UPLOADED": "100000",
        "SPEAKER_SAMPLES_DIR": f"{spec.folder}/voices",
        "VLLM_LOGGING_COLOR": "0",
        "VLLM_NO_USAGE_STATS": "1",
    }
    env = defaults | dict(os.environ)
    env |= {"VLLM_HOST_IP": own_host(), STAGE_VARIABLE: str(spec.stage_id)}
    env[LOCKS_VARIABLE] = os.pathsep.join(spec.lock_files)
    env.pop("VLLM_PORT", None)  # If it is set, a head soon stops answering its workers.
    if "VLLM_PLUGINS" in env:
        env["VLLM_PLUGINS"] += f",{PLUGIN}"
    # Colocated stages compile at the same time, so each gets its own cache folders.
    for name in env.keys() & COMPILE_CACHE_VARIABLES:
        env[name] += f"/{spec.name}"
        Path(env[name]).mkdir(parents=True, exist_ok=True)
    return env
