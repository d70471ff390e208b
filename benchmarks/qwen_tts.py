"""Measures Qwen3-TTS over HTTP: first audio at 20 requests a second, and audio with no underrun.

    python -m benchmarks.qwen_tts [--small] [--makers FOLDER]

It serves the 1.7B Base shapes with random weights. Random weights never end their speech, so
`max_frames` cuts each request off at 8 seconds. Every other option has its default. The test
tokenizer has a token for each byte, so a prompt has as many characters as a real one has tokens.
"""

import argparse
import asyncio
import io
import json
import os
import subprocess
import sys
import tempfile
import time
import wave
from contextlib import aclosing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import openai

from omnistage_cli.bench.arrivals import Arrivals
from omnistage_cli.bench.client import ApiClient, connect
from omnistage_cli.bench.measure import Workload, measure
from omnistage_cli.bench.processes import Report, run_in_processes
from omnistage_cli.bench.samples import RequestType, Sample, underruns
from tests.models.qwen_tts.configs import write_configs
from tests.serving import omnimodel, serving

RATE = 24_000
CLIP_SECONDS = 8
CLIP_WORDS = "These are the clip's words."


@dataclass(frozen=True)
class Plan:
    size: str = "1b7"
    frames: int = 100
    rate: float = 20
    seconds: float = 15
    ramp_seconds: float = 2
    processes: int = 8
    concurrencies: tuple[int, ...] = (64, 256)
    makers_batch: int = 32


SMALL = Plan(
    "small",
    frames=12,
    rate=2,
    seconds=3,
    ramp_seconds=0.5,
    processes=2,
    concurrencies=(2,),
    makers_batch=2,
)


@dataclass
class Speakers:
    """The clients of one process. Independent Poisson arrivals add up to Poisson arrivals."""

    workload: Workload
    arrivals: Arrivals
    delay: float

    def prepare(self) -> None:
        pass

    async def run(self, client: ApiClient, began: float, report: Report) -> None:
        async def send(number: int, due: float) -> None:
            prompt = f"Read {letters(self.arrivals.seed)} {letters(number)} out loud."
            sample = await measure(client, self.workload, prompt, due)
            sample.due = due - began
            report(sample)

        await asyncio.sleep(began + self.delay - time.monotonic())
        await self.arrivals.drive(send, began + self.delay)


def letters(number: int) -> str:
    """Makes each prompt unique. Digits would be spelled out, and so change its length."""
    return "".join(chr(ord("a") + int(digit)) for digit in f"{number:04}")


async def load(url: str, workload: Workload, plan: Plan, concurrency: int = 0) -> list[Sample]:
    """Keeps `concurrency` requests open or, without it, sends at the plan's rate."""
    count = plan.processes
    share = (concurrency // count, None) if concurrency else (None, plan.rate / count)
    # All requests are equally long, so clients that started together would stay in step.
    delays = np.linspace(0, plan.ramp_seconds, count, endpoint=False)
    groups = [
        Speakers(workload, Arrivals(*share, None, plan.seconds, seed), delay)
        for seed, delay in enumerate(delays.tolist())
    ]
    async with aclosing(run_in_processes(url, None, groups)) as samples:
        return [sample async for sample in samples]


def describe(samples: list[Sample], plan: Plan) -> tuple[str, float]:
    """Returns a line of figures, and the audio a second, or 0 after a failure or underrun."""
    good = [sample for sample in samples if sample.error is None]
    if not good:
        return f"every request failed: {samples[0].error}", 0
    median, p95 = np.percentile([1000 * sample.audio[0][0] for sample in good], [50, 95])
    # Audio counts if it arrives while all the clients are sending.
    start, end = plan.ramp_seconds, plan.seconds
    heard = (seconds for s in good for at, seconds in s.audio if start <= s.due + at < end)
    speed = sum(heard) / (end - start)
    failed, underran = len(samples) - len(good), sum(bool(underruns(s.audio)) for s in good)
    line = (
        f"first audio p50 {median:.0f} ms, p95 {p95:.0f} ms; {speed:.0f} audio s/s; "
        f"{len(samples)} requests, {failed} failed, {underran} with an underrun"
    )
    return line, 0 if failed or underran else speed


def upload_voice(url: str) -> str:
    samples = np.random.default_rng(0).integers(-8000, 8000, CLIP_SECONDS * RATE, np.int16)
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, RATE, 0, "NONE", ""))
        writer.writeframes(samples.tobytes())
    return (
        openai.OpenAI(base_url=url, api_key="none")
        .audio.voices.create(
            name="noise",
            consent="synthetic",
            audio_sample=("noise.wav", file.getvalue()),
            extra_body={"ref_text": CLIP_WORDS},
        )
        .id
    )


async def measure_stages(url: str, plan: Plan) -> list[str]:
    voice, lines, best = upload_voice(url), [], 0.0
    async with connect(url, None) as client:
        fields = {"stream_format": "audio"}
        plain = Workload(RequestType.SPEECH, await client.find_model(None), fields, None, RATE, 600)
        cloned = replace(plain, fields=fields | {"voice": voice})
        for workload in (plain, cloned):
            if error := (await measure(client, workload, "Warm up.", time.monotonic())).error:
                raise SystemExit(f"a warm-up request failed: {error}")
    for name, workload in {"no clip (target 45 ms)": plain, "stored voice (60 ms)": cloned}.items():
        line, _ = describe(await load(url, workload, plan), plan)
        lines.append(f"{plan.rate:g} requests/s, {name}: {line}")
    for concurrency in plan.concurrencies:
        line, speed = describe(await load(url, plain, plan, concurrency), plan)
        lines.append(f"{concurrency} at once: {line}")
        best = max(best, speed)
    return [*lines, f"Most audio with no underrun (target 1,000): {best:.0f} s/s"]


def measure_makers(folder: Path, plan: Plan, packages: Path | None) -> list[str]:
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    if packages:
        environment["PYTHONPATH"] = str(packages.absolute())
    arguments = map(str, (folder, plan.frames, plan.makers_batch))
    command = [sys.executable, "-m", "benchmarks.qwen_tts_makers", *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        return [f"The makers' package did not run: {done.stderr.strip().splitlines()[-1:]}"]
    return [
        f"The makers' package, {batch} at once: first audio {1000 * took:.0f} ms, as it does not "
        f"stream; {audio / took:.1f} audio s/s"
        for batch, took, audio in json.loads(done.stdout.splitlines()[-1])
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--small", action="store_true", help="a tiny model, to try it on a CPU")
    parser.add_argument(
        "--makers", type=Path, help="a folder with tests/models/qwen_tts/reference-requirements.txt"
        " installed, if this environment cannot import qwen_tts"
    )  # fmt: skip
    arguments = parser.parse_args()
    plan = SMALL if arguments.small else Plan()
    with tempfile.TemporaryDirectory() as scratch:
        folder, random = write_configs(Path(scratch), "base", plan.size), {"random_weights": True}
        talker = {"engine": "qwen-tts-talker", "options": random | {"max_frames": plan.frames}}
        code2wav = {"engine": "qwen-tts-code2wav", "options": random, "colocateWith": "talker"}
        stages = {"name": "talker"} | talker, {"name": "code2wav"} | code2wav
        with serving(omnimodel(*stages, model=scratch), timeout=1800) as server:
            lines = asyncio.run(measure_stages(server.base_url, plan))
        print(*lines, sep="\n", flush=True)
        print(*measure_makers(folder, plan, arguments.makers), sep="\n")


if __name__ == "__main__":
    main()
