"""The metrics of `omnistage bench`, computed from samples with known timings."""

import asyncio
import time
from itertools import pairwise
from statistics import fmean, stdev

import pytest

from omnistage_cli.bench.arrivals import Arrivals
from omnistage_cli.bench.inputs import base_url, parse_objective
from omnistage_cli.bench.samples import Metric, Sample, StageSpan, underruns
from omnistage_cli.bench.summary import summarize


def test_all_metrics_of_a_voice_response():
    audio = [(0.5, 1), (1, 1), (3, 2)]
    sample = Sample(latency=3.1, first_text=0.2, last_text=1.2, reported_tokens=11, audio=audio)
    assert sample.metrics() == pytest.approx(
        {
            "first-token": 0.2,
            "per-token": 0.1,
            "first-audio": 0.5,
            "rtf": 0.75,
            "underruns": 1,
            "silence": 0.5,
            "latency": 3.1,
        }
    )


def test_buffered_audio_prevents_an_underrun_when_a_chunk_is_late():
    assert underruns([(0, 1), (0.1, 5), (6, 1)]) == []
    assert underruns([(0, 1), (2, 1), (2.5, 1), (7, 1)]) == pytest.approx([1, 3])


def test_a_failure_counts_against_goodput_and_not_in_the_percentiles():
    samples = [Sample(latency=seconds) for seconds in (1, 2, 10)]
    samples.append(Sample(latency=0.01, error="HTTP 429"))
    summary = summarize(samples, {Metric.LATENCY: 2}, {})
    assert (summary.requests, summary.succeeded, summary.good) == (4, 3, 2)
    assert (summary.throughput, summary.goodput) == (0.3, 0.2)
    assert summary.metrics[Metric.LATENCY].p50 == 2
    assert (summary.missed, summary.errors) == ({Metric.LATENCY: 1}, {"HTTP 429": 1})


def test_an_empty_answer_misses_its_slo_but_a_one_token_answer_meets_per_token():
    silent, brief = Sample(latency=1), Sample(latency=1, first_text=0.1, text_chunks=1)
    objectives = {Metric.FIRST_TOKEN: 1, Metric.PER_TOKEN: 0.01}
    assert [summarize([each], objectives, {}).good for each in (silent, brief)] == [0, 1]


@pytest.mark.parametrize(
    ("think", "speak", "bottleneck"),
    [
        pytest.param((0, 5, 0, 5), (0.1, 5.2, 0, 0.6), "think", id="one waits for the other"),
        pytest.param((0, 5, 0, 5), (0.1, 7, 0, 6.9), "speak", id="one falls behind"),
        pytest.param((0, 2, 0, 2), (1.5, 2.5, 1.4, 1), "speak", id="one has a queue"),
    ],
)
def test_the_bottleneck_is_the_stage_that_the_request_waits_for(think, speak, bottleneck):
    sample = Sample(latency=7, timeline=[StageSpan("think", *think), StageSpan("speak", *speak)])
    assert summarize([sample], {}, {"speak": ["think"]}).bottleneck == bottleneck


def test_arrivals_at_a_rate_are_a_seeded_poisson_process():
    def times(seed):
        return list(Arrivals(None, 20, None, 500, seed).poisson())

    gaps = [later - earlier for earlier, later in pairwise(times(1))]
    assert (fmean(gaps), stdev(gaps)) == pytest.approx((0.05, 0.05), rel=0.05)
    assert 499 < times(1)[-1] < 500
    assert times(1) == times(1) != times(2)
    assert len(times(1)) == len(times(2)) == 20 * 500


@pytest.mark.parametrize(("concurrency", "rate", "peak"), [(3, None, 3), (None, 1000, 12)])
async def test_only_a_fixed_concurrency_waits_for_the_server(concurrency, rate, peak):
    open_now, counts, full = set(), [], asyncio.Event()

    async def send(number, _):
        open_now.add(number)
        counts.append(len(open_now))
        if len(open_now) == peak:
            asyncio.get_running_loop().call_soon(full.set)
        await full.wait()
        open_now.remove(number)

    await Arrivals(concurrency, rate, 12, None, 0).drive(send, time.monotonic())
    assert (len(counts), max(counts)) == (12, peak)


def test_objectives_and_urls_accept_common_spellings():
    texts = ("first-audio=500ms", "First-Audio = .5 s", "first-audio=0.5s")
    assert set(map(parse_objective, texts)) == {(Metric.FIRST_AUDIO, 0.5)}
    urls = ("localhost:8000", "http://localhost:8000/", "http://localhost:8000/v1/")
    assert set(map(base_url, urls)) == {"http://localhost:8000/v1"}
