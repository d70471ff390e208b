"""A seeded discrete-event simulation of requests that stream through a deployment's stages.

A request follows its recorded traces. As on a real replica, a stage takes a slot when its first
input arrives, keeps it while it waits for more, and works only when its next step has its input.
The requests become the same samples that `omnistage bench` records.
"""

import heapq
import itertools
import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from omnistage_cli.bench.arrivals import Arrivals
from omnistage_cli.bench.conversation import Conversations
from omnistage_cli.bench.samples import RequestType, Sample
from omnistage_cli.bench.summary import misses
from omnistage_cli.planner.deployment import Demand, Deployment, Mix, Prediction
from omnistage_cli.planner.measurements import Measured, Measurements
from omnistage_cli.planner.replica import Lane, SimulatedReplica
from omnistage_cli.planner.steps import joined
from omnistage_cli.planner.unit import SimulatedUnit
from omnistage_cli.profiling.format import Trace

REQUESTS = 2400
"""The least number of requests in a simulation. With a quarter of them, the 95th percentile of a
busy queue is often wrong by a fifth."""
CLEARLY = 3
"""A simulation may stop after a quarter of its requests, if the share that missed is this many
times more or less than what is allowed."""
LIFETIMES = 6
"""Arrivals last at least this many times a request's own work, so that queues can build up."""
LEAST_TURNS = 5
"""Each caller asks at least this often, as in `omnistage bench`."""
DEMAND_SECONDS = 2
"""The autoscaler sees a stage's demand as a mean over about this long."""
CHATS = (RequestType.TEXT, RequestType.VOICE, RequestType.CONVERSATION)
"""The loads whose requests have an affinity key."""


class _State(Enum):
    NEW = auto()
    """No input has arrived."""
    QUEUED = auto()
    STARVED = auto()
    """It holds a slot, and waits for more input."""
    WORKING = auto()
    DONE = auto()


_NEW, _QUEUED, _STARVED, _WORKING, _DONE = _State


@dataclass(eq=False, slots=True)
class _Request:
    load: RequestType
    sample: Sample
    number: int
    """Chooses its traces."""
    turn: int
    runs: list["_Run"] = field(default_factory=list)
    unfinished: int = 0


@dataclass(eq=False, slots=True)
class _Run:
    """One request at one stage."""

    request: _Request
    name: str
    unit: SimulatedUnit["_Run"]
    index: int
    """The stage's position in its unit."""
    trace: Trace
    gives_text: bool
    gives_audio: bool
    parents: list[tuple["_Run", list[float]]] = field(default_factory=list)
    """Each earlier run, and the fraction of its output that each step needs."""
    children: list["_Run"] = field(default_factory=list)
    is_placed: bool = False
    replica: SimulatedReplica["_Run"] = field(init=False)
    lane: Lane["_Run"] = field(init=False)
    step: int = 0
    given: float = 0
    since: float = 0
    state: _State = _NEW


class _Simulation:
    def __init__(self, measurements: Measurements, deployment: Deployment, demand: Demand) -> None:
        self._measurements, self._demand = measurements, demand
        units = [SimulatedUnit[_Run](u, measurements, demand.mix, demand.seed) for u in deployment]
        self._units = {name: unit for unit in units for name in unit.plan.stages}
        self._routes: dict[RequestType, dict[str, Measured]] = {
            load: {s: measurements.get(load, self._units[s].plan.pool, s) for s in profile.route}
            for load, profile in measurements.by_load.items()
        }
        self._joined: dict[tuple[object, ...], dict[str, Trace]] = {}
        master = measurements.model.spec.master
        self._max_queue = master.replicas * master.max_queue
        self._events: list[tuple[float, int, _Request | SimulatedReplica[_Run], int]] = []
        """A heap of arrivals, and of replicas' next step ends with the replica's version."""
        self._order = itertools.count()
        self._touched: dict[SimulatedReplica[_Run], None] = {}
        self._queued: Counter[str] = Counter()
        self._slot_seconds: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        self._now = 0.0
        self._turns, self._until_checkpoint = 1, 0
        self._early_verdict: bool | None = None
        self._totals: Counter[RequestType] = Counter()
        self.prediction = Prediction()

    def schedule(self, requests: int, times: Sequence[float] | None) -> None:
        demand, rng = self._demand, random.Random(self._demand.seed)
        if demand.closed:
            callers = max(1, round(demand.amount))
            turns = max(profile.load.turns for profile in self._measurements.by_load.values())
            self._turns = turns * math.ceil(max(requests / callers, LEAST_TURNS) / turns)
            ramp = Conversations.ramp + demand.pause
            times = Conversations(callers=callers, ramp=ramp, seed=demand.seed).arrival_times()
            settled = callers * LEAST_TURNS
        else:
            slowest = max(sum(m.seconds(1) for m in r.values()) for r in self._routes.values())
            settled = math.ceil(demand.amount * slowest * LIFETIMES)
            arrivals = Arrivals(None, demand.amount, max(requests, settled), None, demand.seed)
            times = list(arrivals.poisson()) if times is None else times
        self._until_checkpoint = max(settled, requests // 4)
        numbers = rng.sample(range(len(times)), len(times))  # Each trace is used equally often.
        for time, number, load in zip(times, numbers, _interleaved(demand.mix), strict=False):
            self._totals[load] += self._turns
            self.prediction.requests += self._turns
            self._ask(time, load, number, 0)

    def _ask(self, time: float, load: RequestType, number: int, turn: int) -> None:
        request = _Request(load, Sample(due=time), number, turn)
        delay = self._measurements.by_load[load].overhead_seconds
        heapq.heappush(self._events, (time + delay, next(self._order), request, 0))

    def run(self, *, stop_early: bool) -> Prediction:
        events, prediction = self._events, self.prediction
        while events:
            if stop_early and self._early_verdict is not None:
                prediction.met = self._early_verdict
                break
            self._now, _, subject, version = heapq.heappop(events)
            if isinstance(subject, _Request):
                self._arrive(subject)
            elif version == subject.version:
                self._touch(subject)
                self._end_step(subject.pop())
            for each in self._touched:
                if (end := each.next_end()) < math.inf:
                    heapq.heappush(events, (end, next(self._order), each, each.version))
            self._touched.clear()
        for name, windows in self._slot_seconds.items():
            prediction.peak_demand[name] = max(windows.values()) / DEMAND_SECONDS
        return prediction

    def _touch(self, replica: SimulatedReplica[_Run]) -> None:
        """Call before changing a replica's steps. Its next event is renewed after this one."""
        replica.advance(self._now)
        self._touched[replica] = None

    def _traces(self, request: _Request) -> dict[str, Trace]:
        route, number = self._routes[request.load], request.number
        if self._demand.closed:  # A caller goes through the recorded conversations in order.
            number = number * self._measurements.by_load[request.load].load.turns + request.turn
        indexes = {name: number % len(each.stage.traces) for name, each in route.items()}
        if (key := (request.load, *indexes.values())) not in self._joined:
            self._joined[key] = joined({n: route[n].stage.traces[i] for n, i in indexes.items()})
        return self._joined[key]

    def _arrive(self, request: _Request) -> None:
        traces, graph = self._traces(request), self._measurements.graph
        if any(self._queued[name] > self._max_queue for name in traces):
            request.sample.error = "the queue is full"
            self._finish(request)
            return
        exits = {kind: name for name in traces for kind in graph[name].gives}
        runs: dict[str, _Run] = {}
        for name, trace in traces.items():
            unit = self._units[name]
            text, audio = exits.get("text") == name, exits.get("audio") == name
            index = unit.plan.stages.index(name)
            runs[name] = run = _Run(request, name, unit, index, trace, text, audio)
            for parent, needs in trace.needs.items():
                run.parents.append((runs[parent], needs))
                runs[parent].children.append(run)
        request.runs, request.unfinished = list(runs.values()), len(runs)
        for run in [run for run in request.runs if not run.parents]:
            self._enqueue(run)

    def _enqueue(self, run: _Run) -> None:
        run.state, run.since = _QUEUED, self._now
        self._queued[run.name] += 1
        if not run.is_placed:
            replica = run.unit.choose(run.index, by_affinity=run.request.load in CHATS)
            if replica is None:
                run.unit.queues[run.index].append(run)
                return
            self._place(run, replica)
        self._take_slot(run)

    def _place(self, run: _Run, replica: SimulatedReplica[_Run]) -> None:
        """The request's other runs in this unit go to the same replica."""
        unit = run.unit
        together = [each for each in run.request.runs if each.unit is unit]
        for each in together:
            each.is_placed, each.replica, each.lane = True, replica, replica.lanes[each.index]
            unit.count(replica, each.index, 1)
        for each in together:
            if each is not run and each.state is _QUEUED:
                unit.queues[each.index].remove(each)
                self._take_slot(each)

    def _take_slot(self, run: _Run) -> None:
        if not run.lane.has_room:
            run.lane.queue.append(run)
            return
        self._queued[run.name] -= 1
        self._charge(run, 0)
        run.lane.occupied += 1
        self._continue(run)

    def _continue(self, run: _Run) -> None:
        step = run.step
        for parent, needs in run.parents:
            if parent.given < needs[step]:
                run.state = _STARVED
                return
        run.state, run.since = _WORKING, self._now
        self._touch(run.replica)
        run.replica.begin(run.lane, run, run.trace.seconds[step], first=not step)

    def _charge(self, run: _Run, own: float) -> None:
        """Counts the time since `run.since` as demand, and what exceeds `own` as a delay."""
        start, now, windows = run.since, self._now, self._slot_seconds[run.name]
        self.prediction.delays[run.name] += now - start - own
        window = int(start / DEMAND_SECONDS)
        while (edge := (window + 1) * DEMAND_SECONDS) < now:
            windows[window] += edge - start
            start, window = edge, window + 1
        windows[window] += now - start

    def _end_step(self, run: _Run) -> None:
        trace, step, sample = run.trace, run.step, run.request.sample
        run.lane.working -= 1
        self._charge(run, trace.seconds[step])
        run.step, run.given, elapsed = step + 1, trace.given[step], self._now - sample.due
        if run.gives_text and trace.texts[step]:
            sample.first_text, sample.last_text = sample.first_text or elapsed, elapsed
            sample.text_chunks += trace.texts[step]
        if run.gives_audio and trace.audio[step]:
            sample.audio.append((elapsed, trace.audio[step]))
        for child in run.children:
            if child.state is _STARVED:
                self._continue(child)
            elif child.state is _NEW:
                self._enqueue(child)
        if run.step < len(trace.seconds):
            self._continue(run)
        else:
            self._release(run)

    def _release(self, run: _Run) -> None:
        lane, request, unplaced = run.lane, run.request, run.unit.queues[run.index]
        run.state = _DONE
        lane.occupied -= 1
        run.unit.count(run.replica, run.index, -1)
        if lane.queue:
            self._take_slot(lane.queue.popleft())
        elif unplaced:
            self._place(waiting := unplaced.popleft(), run.replica)
            self._take_slot(waiting)
        request.unfinished -= 1
        if not request.unfinished:
            self._finish(request)

    def _finish(self, request: _Request) -> None:
        sample, load, prediction = request.sample, request.load, self.prediction
        sample.latency = self._now - sample.due
        prediction.samples[load].append(sample)
        if sample.error or misses(sample, self._demand.objectives_of(load)):
            prediction.missed[load] += 1
            if prediction.missed[load] > (1 - self._demand.attainment) * self._totals[load] + 1e-9:
                prediction.met = self._early_verdict = False
        self._until_checkpoint -= 1
        if not self._until_checkpoint and prediction.met:
            missed, allowed = 1 - prediction.attainment, 1 - self._demand.attainment
            if not allowed / CLEARLY < missed <= allowed * CLEARLY:
                self._early_verdict = missed <= allowed
        if request.turn + 1 < self._turns:
            heard = max(self._now, sample.due + sample.playback_end if sample.audio else 0)
            self._ask(heard + self._demand.pause, load, request.number, request.turn + 1)


def _interleaved(mix: Mix) -> Iterator[RequestType]:
    """Yields loads in the mix's exact proportions, starting with one of each."""
    counts = dict.fromkeys(mix, 0)
    while True:
        load = min(mix, key=lambda each: counts[each] / mix[each])
        counts[load] += 1
        yield load


def simulate(
    measurements: Measurements,
    deployment: Deployment,
    demand: Demand,
    *,
    stop_early: bool = False,
    requests: int = REQUESTS,
    arrivals: Sequence[float] | None = None,
) -> Prediction:
    """With `stop_early`, the simulation ends as soon as it is clear whether the demand is met.

    For a rate, `arrivals` gives each request's time, in place of Poisson arrivals.
    """
    simulation = _Simulation(measurements, deployment, demand)
    simulation.schedule(requests, arrivals)
    return simulation.run(stop_early=stop_early)
