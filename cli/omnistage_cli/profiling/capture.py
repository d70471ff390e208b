"""Records a load: serves the loaded engines behind a real master, one request at a time."""

import asyncio
import faulthandler
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import aiohttp
import msgspec
import numpy as np

from omnistage_api.launch import Addresses, ReplicaLaunch
from omnistage_api.validation import parse_model
from omnistage_cli.bench import inputs
from omnistage_cli.bench.client import ApiClient, connect
from omnistage_cli.bench.clips import find_speech
from omnistage_cli.bench.conversation import converse
from omnistage_cli.bench.measure import Workload, measure
from omnistage_cli.bench.samples import RequestType, Sample
from omnistage_cli.bench.system_prompt import fit_system_prompt
from omnistage_cli.local import process_specs
from omnistage_cli.local.process_specs import Folder, Settings
from omnistage_cli.local.processes import Process, log, process_group
from omnistage_cli.local.supervisor import write_files
from omnistage_cli.profiling.format import ProfileError
from omnistage_cli.profiling.order import Order
from omnistage_cli.profiling.recording import Exchange, RecordedRun, Recording
from omnistage_cli.profiling.tap import tapped
from omnistage_runtime import Engine
from omnistage_runtime.stage.replica import Replica
from omnistage_runtime.transport.addresses import own_host
from omnistage_runtime.transport.blocks import default_cache_bytes
from omnistage_runtime.transport.endpoint import Endpoint

REQUEST_SECONDS = 1800
SAMPLE_RATE = 24_000
MAX_FAILURES = 3
"""The recording is given up when its failures outnumber its successes by this many."""

Ask = Callable[[int, int], AsyncIterator[Sample]]
"""Sends the request or conversation with this number, for this many turns."""


async def record(order: Order, engines: Sequence[Engine]) -> Recording:
    """A request that fails is left out with its whole conversation, and another takes its place."""
    runs: dict[str, list[RecordedRun]] = {}
    exchanges: list[Exchange] = []
    failures, wanted = 0, order.requests + 1  # The first is the warm-up.
    async with (
        serving(order, [tapped(engine, runs) for engine in engines]) as (url, folder),
        connect(url, None) as client,
    ):
        ask = await _prepare(order, client, folder)
        while (kept := len(exchanges)) < wanted:
            runs.clear()
            async for sample in ask(kept + failures - 1, order.load.turns if kept else 1):
                if sample.error is None:
                    exchanges.append(_exchange(dict(runs), sample))
                    runs.clear()
                    log("profile", f"recorded request {len(exchanges)} of {wanted}")
                    continue
                del exchanges[kept:]
                failures += 1
                if failures >= MAX_FAILURES + kept // order.load.turns:
                    kind = order.load.type
                    raise ProfileError(f"{failures} {kind} requests failed: {sample.error}")
                log("profile", f"a request failed, and is left out: {sample.error}")
    name = order.manifest["metadata"]["name"]
    return Recording(name, order.checkpoints, order.load, exchanges[0], exchanges[1:])


def _exchange(runs: dict[str, list[RecordedRun]], sample: Sample) -> Exchange:
    every = [run for each in runs.values() for run in each]
    span = max(run.outputs[-1].time for run in every) - min(run.start for run in every)
    tokens = sample.prompt_tokens + sample.tokens if sample.prompt_tokens else 0
    return Exchange(runs, max(0, sample.latency - span), tokens)


async def _prepare(order: Order, client: ApiClient, folder: Path) -> Ask:
    load, audio = order.load, None
    if order.audio is not None:
        (audio := folder / f"audio.{order.audio_format}").write_bytes(order.audio)
    converses = load.type is RequestType.CONVERSATION
    question = inputs.read_recording(audio) if audio and not converses else None
    model = await client.find_model(None)
    workload = Workload(load.type, model, load.fields, question, SAMPLE_RATE, REQUEST_SECONDS)
    if not converses:
        prompts = order.prompts or inputs.default_prompts(load.type)

        async def ask(number: int, turns: int) -> AsyncIterator[Sample]:
            yield await measure(client, workload, prompts[number % len(prompts)], time.monotonic())

        return ask
    system = await fit_system_prompt(client, workload, load.system_tokens)
    speech = await find_speech(client, workload, audio, order.prompts)
    rng = np.random.default_rng(0)
    return lambda _, turns: converse(
        client, workload, system.messages, [speech.question(rng) for _ in range(turns)]
    )


@asynccontextmanager
async def serving(order: Order, engines: list[Engine]) -> AsyncIterator[tuple[str, Path]]:
    """Runs a master as a child, and the replica in this process. Yields a URL and a folder."""
    folder = Folder(Path(tempfile.mkdtemp(prefix="omnistage-")))
    model, settings = parse_model(order.manifest), Settings(port=0, has_store=False)
    with process_group(folder.path) as group:
        write_files(folder, model, settings)
        master = Process(process_specs.master(model, settings, folder), group)
        launch = next(iter(process_specs.replicas(model, settings, folder, 0))).launch
        assert isinstance(launch, ReplicaLaunch)
        launch = msgspec.structs.replace(launch, ready_socket=None)
        endpoint = Endpoint(launch, own_host(), (0, 0), default_cache_bytes())
        replica = asyncio.create_task(Replica(launch, endpoint, engines).run())
        try:
            while not (url := await _healthy_url(folder)):
                if not master.running:
                    raise ProfileError(f"the master could not start: {master.exit_reason()}")
                if replica.done():
                    raise ProfileError(f"the replica stopped: {replica.exception()}")
                await asyncio.sleep(0.1)
            yield url, folder.path
        finally:
            master.kill()
            replica.cancel()
            await asyncio.wait([replica])
            faulthandler.cancel_dump_traceback_later()  # the replica's watchdog
            endpoint.close()


async def _healthy_url(folder: Folder) -> str | None:
    for file in folder.masters.glob("*.json"):
        with suppress(OSError, msgspec.DecodeError, aiohttp.ClientError):
            url = f"http://{msgspec.json.decode(file.read_bytes(), type=Addresses).http}"
            async with aiohttp.request("GET", f"{url}/health") as response:
                return f"{url}/v1" if response.ok else None
    return None
