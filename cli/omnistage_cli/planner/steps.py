"""Joins the steps of a request's traces that nothing waits between, to make the simulation faster.

This changes no result: the later steps of a stage all run at one speed, so two in a row end when
one of their total length does.
"""

from bisect import bisect_left
from collections.abc import Iterable, Mapping
from itertools import pairwise

from omnistage_cli.profiling.format import Trace


def joined(traces: Mapping[str, Trace]) -> dict[str, Trace]:
    """`traces` has one request's trace at each stage."""
    return {
        name: _join(trace, {need for each in traces.values() for need in each.needs.get(name, ())})
        for name, trace in traces.items()
    }


def _join(trace: Trace, awaited: Iterable[float]) -> Trace:
    """`awaited` has the fractions of this stage's output that later stages wait for."""
    count = len(trace.seconds)
    with_text = [step for step, chunks in enumerate(trace.texts) if chunks]
    lasts = {0, count - 1, *with_text[:1], *with_text[-1:]}
    lasts |= {step for step, seconds in enumerate(trace.audio) if seconds}
    lasts |= {bisect_left(trace.given, fraction) for fraction in awaited}
    for needs in trace.needs.values():
        lasts |= {step for step in range(count - 1) if needs[step] != needs[step + 1]}
    spans = [slice(before + 1, last + 1) for before, last in pairwise([-1, *sorted(lasts)])]
    return Trace(
        seconds=[sum(trace.seconds[span]) for span in spans],
        given=[trace.given[span][-1] for span in spans],
        needs={name: [needs[span][0] for span in spans] for name, needs in trace.needs.items()},
        texts=[sum(trace.texts[span]) for span in spans],
        audio=[sum(trace.audio[span]) for span in spans],
    )
