"""Loads a model's engines in this process, and measures them under a load."""

import importlib
import itertools
import platform
import resource
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import fmean, median

from omnistage_api import catalog, units
from omnistage_api.validation import parse_model
from omnistage_cli.bench.samples import RequestType
from omnistage_cli.profiling.capture import record
from omnistage_cli.profiling.format import (
    KIND,
    VERSION,
    Profile,
    ProfileError,
    StageProfile,
    Subject,
)
from omnistage_cli.profiling.ladder import Ladder, measure_interference
from omnistage_cli.profiling.order import Order
from omnistage_cli.profiling.recording import Recording
from omnistage_cli.profiling.traces import Parents, make_trace
from omnistage_cli.profiling.trials import Replay, ReplayedStage, Trial
from omnistage_runtime import Engine, EngineConfig
from omnistage_runtime.stage import device_memory
from omnistage_runtime.stage.loading import load_engines, thread_count


class _Footprints:
    """The time and memory that each stage adds to the process."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self.memory: Counter[str] = Counter()
        self.weights: dict[str, int] = {}

    @contextmanager
    def loading(self, stage: str) -> Iterator[None]:
        began, allocated = time.monotonic(), device_memory.allocated_bytes()
        with self.running(stage):
            yield
        self.seconds[stage] = self.seconds.get(stage, 0) + time.monotonic() - began
        self.weights.setdefault(stage, device_memory.allocated_bytes() - allocated)

    @contextmanager
    def running(self, stage: str) -> Iterator[None]:
        before = _resident_bytes()
        yield
        self.memory[stage] += max(0, _resident_bytes() - before)

    def device_bytes(self, config: EngineConfig) -> int:
        weights = max(0, self.weights[config.stage])
        working = config.working_bytes or device_memory.default_working_bytes(weights)
        return weights + working + config.cache_bytes if weights else 0


def _resident_bytes() -> int:
    with suppress(OSError):
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS gives bytes


def _import_libraries(order: Order) -> str:
    """Imports what the stages share, so that none is charged for it. Returns the device's name."""
    for stage in order.stages:
        traits = catalog.lookup(stage.engine)
        with suppress(Exception):  # Loading the stage reports the error.
            importlib.import_module((traits.path if traits else stage.engine).partition(":")[0])
    if any(order.devices.values()) and (torch := sys.modules.get("torch")):
        with suppress(Exception):
            backend = torch.get_device_module(torch.accelerator.current_accelerator())
            backend.mem_get_info()  # creates the driver's context
            return str(backend.get_device_name())
    with suppress(OSError, IndexError):
        return Path("/proc/cpuinfo").read_text().split("model name\t: ")[1].partition("\n")[0]
    return platform.machine()


def _conversation_tokens(recording: Recording) -> int:
    load = recording.load
    if load.type is not RequestType.CONVERSATION:
        return 0
    last_turns = recording.exchanges[load.turns - 1 :: load.turns]
    return max(0, round(fmean(each.tokens for each in last_turns)) - load.system_tokens)


class Profiler:
    """Call `load` once. Then `record` and `measure` each load."""

    def __init__(self) -> None:
        self.engines: list[Engine] = []
        self._cores = thread_count()
        self._footprints = _Footprints()

    async def load(self, order: Order) -> None:
        began = time.monotonic()
        self._hardware = _import_libraries(order)
        self._import_seconds, self._process_bytes = time.monotonic() - began, _resident_bytes()
        configs = [
            EngineConfig(
                stage=stage.name,
                model=stage.model,
                model_revision=stage.model_revision,
                options=stage.options,
                max_concurrency=stage.slots,
                devices=max(order.devices.values()),
                threads=self._cores,
            )
            for stage in order.stages
        ]
        stages = list(zip(order.stages, configs, strict=True))
        self.engines = await load_engines(stages, watch=self._footprints.loading)

    async def record(self, order: Order) -> Recording:
        before = _resident_bytes()
        recording = order.recording or await record(order, self.engines)
        self._process_bytes += max(0, _resident_bytes() - before)
        return recording

    async def measure(
        self,
        order: Order,
        recording: Recording,
        on_trial: Callable[[Trial], None] = lambda _: None,
        on_progress: Callable[[Profile, Sequence[Ladder]], None] | None = None,
    ) -> Profile:
        """`on_progress` gets the profile so far, after the stages alone and after each pair."""
        graph = units.graph(parse_model(order.manifest).spec)
        parents = {stage.name: stage.after for stage in graph}
        route = [name for name in parents if any(name in each.runs for each in recording.exchanges)]
        stages = [ReplayedStage(engine, recording) for engine in self.engines]
        ladders = [Ladder(each, order.seconds, on_trial) for each in stages if each.name in route]
        if not ladders:
            raise ProfileError(f"a {order.load.type} request visits only {', '.join(route)}")

        def profile() -> Profile:
            return Profile(
                kind=KIND,
                version=VERSION,
                model=recording.model,
                load=order.load,
                pool=order.pool,
                hardware=self._hardware,
                cores=self._cores,
                process_memory_bytes=self._process_bytes,
                overhead_seconds=round(median(each.overhead for each in recording.exchanges), 4),
                conversation_tokens=_conversation_tokens(recording),
                route=route,
                stages={each.name: self._stage_profile(order, each, parents) for each in ladders},
            )

        for each in ladders:
            with self._footprints.running(each.name):
                await each.climb(is_warm=order.recording is None)
        for pair in [None, *itertools.combinations(ladders, 2)]:
            if pair:
                await measure_interference(*pair)
            if on_progress:
                on_progress(profile(), ladders)
        return profile()

    def _stage_profile(self, order: Order, ladder: Ladder, parents: Parents) -> StageProfile:
        name, config, footprints = ladder.name, ladder.stage.engine.config, self._footprints
        traces = []
        for number, exchange in enumerate(ladder.stage.recording.exchanges):
            alone = ladder.alone.get(number, Replay(number, 0))
            traces.append(make_trace(exchange, name, parents, alone.outputs, alone.start))
        return StageProfile(
            subject=Subject.of(next(stage for stage in order.stages if stage.name == name)),
            commit=config.commit,
            devices=order.devices[name],
            max_concurrency=max(ladder.slowdowns) if ladder.failed_at else config.max_concurrency,
            load_seconds=round(self._import_seconds + footprints.seconds[name], 1),
            memory_bytes=footprints.memory[name],
            device_memory_bytes=footprints.device_bytes(config),
            cache_bytes=config.cache_bytes if order.devices[name] else 0,
            cache_tokens=config.cache_tokens,
            busy_cores=ladder.busy_cores,
            levels=ladder.levels,
            beside=ladder.beside,
            traces=traces,
        )
