"""Pure functions that turn a recorded run and its replay into a trace.

The recording gives a trace its shape: which chunks a stage gave, and how much of its input each one
waited for. The replay gives the times, because there the stage had the device to itself.
"""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from omnistage_cli.profiling.format import Trace
from omnistage_cli.profiling.recording import Exchange, Output

EXACT_STEPS, MERGED_STEPS = 8, 24
"""The first chunks decide the time to first output, so each is a step. Later ones are merged, which
keeps the file small and the simulation fast."""

Parents = Mapping[str, Sequence[str]]


def outputs_of(exchange: Exchange, stage: str) -> list[Output]:
    return [output for run in exchange.runs.get(stage, ()) for output in run.outputs]


def make_trace(
    exchange: Exchange, stage: str, parents: Parents, replayed: Sequence[Output], start: float = 0
) -> Trace:
    """`start` is when the replay began."""
    outputs = outputs_of(exchange, stage)
    if not outputs:  # The master skipped the stage for this request.
        return Trace(seconds=[0], given=[1])
    times = _replayed_times(outputs, replayed)
    work = np.diff([start, *times]).tolist()
    ends = _step_ends(exchange, stage, parents)
    steps = [slice(start, end) for start, end in pairwise([0, *ends])]
    needs = {}
    for parent in parents[stage]:
        if total := len(outputs_of(exchange, parent)):
            counts = _needs(exchange, stage, parent, work)
            needs[parent] = [_fraction(counts[end - 1], total) for end in ends]
    texts = [sum(output.text for output in outputs[step]) for step in steps]
    audio = [round(sum(output.audio for output in outputs[step]), 4) for step in steps]
    return Trace(
        seconds=[round(sum(work[step]), 4) for step in steps],
        given=[_fraction(end, len(outputs)) for end in ends],
        needs=needs,
        texts=texts if any(texts) else [],
        audio=audio if any(audio) else [],
    )


def _fraction(count: int, total: int) -> float:
    return round(count / total, 4)


def _replayed_times(outputs: Sequence[Output], replayed: Sequence[Output]) -> list[float]:
    """When the replay had got as far as each recorded output.

    A replay may cut its output differently, as a vocoder does when all of its input is there.
    """
    times = [output.time for output in replayed]
    if len(times) == len(outputs):
        return times
    wanted, known = positions(outputs), positions(replayed)
    return [float(time) for time in np.interp(wanted / wanted[-1], known / known[-1], times)]


def positions(outputs: Sequence[Output]) -> np.ndarray:
    """How far a run has got with each output: in seconds of audio if it has any, else in chunks."""
    return np.cumsum([output.audio + 1e-6 for output in outputs])


def _needs(exchange: Exchange, stage: str, parent: str, work: Sequence[float]) -> list[int]:
    """How many of the parent's outputs each of the stage's outputs depends on.

    It is at most what the stage had read. An engine that reads ahead has read more than it used, so
    input that arrived in the second half of the output's own computation does not count.
    """
    arrivals = [output.time for output in outputs_of(exchange, parent)]
    counts: list[int] = []
    least = 1
    for run in exchange.runs[stage]:
        starts = [each.start for each in exchange.runs[parent]]
        earlier = exchange.runs[parent][: max(0, bisect_right(starts, run.start) - 1)]
        offset = sum(len(each.outputs) for each in earlier)
        for output in run.outputs:
            count = bisect_right(arrivals, output.time - work[len(counts)] / 2)
            if parent in output.read:
                count = min(count, offset + output.read[parent])
            counts.append(least := max(least, count))
    return counts


def _step_ends(exchange: Exchange, stage: str, parents: Parents) -> list[int]:
    """The number of outputs after each step.

    A step also ends wherever a later stage has the input for one of its first chunks. Merging past
    that point would delay the chunk, and the simulation would see an underrun that never happens.
    """
    outputs = outputs_of(exchange, stage)
    total = len(outputs)
    size = math.ceil(max(1, total - EXACT_STEPS) / MERGED_STEPS)
    ends = {*range(1, EXACT_STEPS), *range(EXACT_STEPS, total, size), total - 1, total}
    ends |= {next((n for n, each in enumerate(outputs, 1) if each.audio), 1)}
    ends |= {next((n for n, each in enumerate(outputs, 1) if each.text), 1)}
    for child, runs in exchange.runs.items():
        if stage in parents[child]:
            ends |= {each.read.get(stage, 1) for each in runs[0].outputs[:EXACT_STEPS]}
    return sorted(end for end in ends if 1 <= end <= total)
