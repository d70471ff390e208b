"""Whisper's throughput over HTTP, in times real time, beside transformers' stock pipeline.

    python -m benchmarks.transcription            # large-v3-turbo's shape, on a GPU with 16 GB
    python -m benchmarks.transcription --small    # a small shape, on a CPU

The weights are random, and nothing is downloaded. They are arranged so that every window gives
`--tokens` tokens of text, whoever decodes it, and the benchmark checks that. The audio is bursts of
noise with pauses between them, so that windows are cut and languages detected as for speech. Every
recording is new.

The stock pipeline runs in this process, greedily, on batches of 30 s chunks with no overlap. It is
told the language, and pays for neither HTTP nor decoding the files.
"""

import argparse
import asyncio
import io
import sys
import tempfile
import time
import wave
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import openai
import torch
import transformers

from tests.serving import omnimodel, serving
from tests.speech.whisper_checkpoints import SMALL, TURBO, write_whisper

RATE, WINDOW_SECONDS, STOCK_BATCH = 16_000, 30, 32
WORDS = {"timestamp_granularities": ["word"]}


def speech_like(seconds, seed=0):
    """Returns phrases of two to five seconds, whose loudness varies at the rate of syllables."""
    rng, parts, length = np.random.default_rng(seed), [], 0
    while length < seconds * RATE:
        times = np.arange(int(rng.uniform(2, 5) * RATE)) / RATE
        phrase = rng.normal(0, 0.1, len(times)) * np.sin(4 * np.pi * times) ** 2
        parts.append(np.pad(phrase, (0, int(0.4 * RATE))).astype(np.float32))
        length += len(parts[-1])
    return np.concatenate(parts)[: seconds * RATE]


def as_wav(samples):
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, RATE, 0, "NONE", ""))
        writer.writeframes((samples * 32767).astype("<i2").tobytes())
    return file.getvalue()


async def measure(base_url, seconds, clients, rounds, tokens, **fields):
    """Returns the seconds of audio and the windows that were transcribed in each second."""
    files = [as_wav(speech_like(seconds, seed)) for seed in range(clients * (rounds + 1))]
    async with openai.AsyncOpenAI(base_url=base_url, api_key="none", max_retries=0) as client:

        async def send(count):
            windows = 0
            for _ in range(count):
                response = await client.audio.transcriptions.with_raw_response.create(
                    model="test",
                    file=("a.wav", files.pop()),
                    response_format="verbose_json",
                    **fields,
                )
                segments = response.http_response.json()["segments"]
                assert {len(each["tokens"]) for each in segments} == {tokens}, segments
                windows += len(segments)
            return windows

        await asyncio.gather(*(send(1) for _ in range(clients)))
        started = time.perf_counter()
        windows = await asyncio.gather(*(send(rounds) for _ in range(clients)))
        elapsed = time.perf_counter() - started
    return seconds * clients * rounds / elapsed, sum(windows) / elapsed


def measure_stock(folder, batches, tokens, small):
    batch = 4 if small else STOCK_BATCH
    pipeline = transformers.pipeline(
        "automatic-speech-recognition", str(folder), device="cpu" if small else "cuda", dtype="auto"
    )
    options = {
        "batch_size": batch,
        "return_timestamps": True,
        "generate_kwargs": {"language": "en", "num_beams": 1},
    }
    chunks = [speech_like(WINDOW_SECONDS)] * batch
    pipeline(chunks, **options)
    started = time.perf_counter()
    outputs = pipeline(chunks * batches, **options)
    rate = len(outputs) / (time.perf_counter() - started)
    assert {len(output["text"].split()) for output in outputs} == {tokens}, outputs[0]
    return rate * WINDOW_SECONDS, rate


def report(name, speed, windows):
    print(f"| {name} | {speed:,.0f} | {windows:.1f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--small", action="store_true", help="a small shape, on the CPU")
    parser.add_argument("--tokens", type=int, default=100, help="text tokens in each window")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3, help="recordings that each client sends")
    parser.add_argument("--max-concurrency", type=int, help="the stage's, in place of its default")
    args = parser.parse_args()
    if not args.small and not torch.cuda.is_available():
        parser.error("there is no GPU: pass --small")
    clients, long = args.clients, 240 if args.small else 600
    cases = [
        (f"{clients} clients, 2 minutes each", 120, clients, {}),
        ("The same, with `language`", 120, clients, {"language": "en"}),
        ("The same, with `language` and word times", 120, clients, {"language": "en"} | WORDS),
        (f"{clients} clients, 30 s each", 30, clients, {}),
        (f"One recording of {long // 60} minutes", long, 1, {}),
    ]
    with tempfile.TemporaryDirectory() as name:
        shape, dtype = (SMALL, torch.float32) if args.small else (TURBO, torch.float16)
        folder = write_whisper(Path(name), script_tokens=args.tokens, dtype=dtype, **shape)
        stage = {"name": "listen", "engine": "transformers-asr", "model": str(folder)}
        stage |= {} if args.small else {"pools": ["h100"]}
        stage |= {"maxConcurrency": args.max_concurrency} if args.max_concurrency else {}
        print(f"{'CPU' if args.small else torch.cuda.get_device_name()}, {args.tokens} tokens\n")
        print("| Load | Times real time | Windows/s |\n|---|---|---|")
        table = sys.stdout
        with redirect_stdout(sys.stderr), serving(omnimodel(stage), timeout=900) as server:
            for label, seconds, count, fields in cases:
                load = measure(server.base_url, seconds, count, args.rounds, args.tokens, **fields)
                with redirect_stdout(table):
                    report(label, *asyncio.run(load))
        report("Stock pipeline", *measure_stock(folder, args.rounds, args.tokens, args.small))


if __name__ == "__main__":
    main()
