"""A replica's time to Ready from a compile snapshot, against a cold start.

    python -m benchmarks.compile_cache                 # C++ kernels
    python -m benchmarks.compile_cache --device cuda   # Triton kernels

The stage is `transformers-chat` with `compile: true`. Every start has an empty temporary folder, as
a new pod has. A start that compiles nothing shows how much of the time is only loading.
The model has SmolLM2-135M's shape and random weights, so nothing is downloaded.
"""

import argparse
import statistics
import tempfile
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import torch
import transformers

from tests.qwen.checkpoints import TEMPLATE, write_tokenizer
from tests.serving import omnimodel, serving

TARGET = 0.25


def write_model(folder):
    config = transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    )
    transformers.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)
    write_tokenizer(folder, config.vocab_size, patch_size=16)
    (folder / "chat_template.jinja").write_text(TEMPLATE)


def seconds_to_ready(model, device, volume, *, compiled, expect=""):
    stage = {"name": "think", "engine": "transformers-chat", "options": {"compile": compiled}}
    manifest = omnimodel(stage, model=model, cache={"compile": {"hostPath": volume}})
    flags = ["--cpu"] if device == "cpu" else []
    with (
        tempfile.TemporaryDirectory() as temporary,
        redirect_stdout(None),
        serving(manifest, *flags, env={"TMPDIR": temporary}, timeout=1800) as server,
    ):
        server.wait_for(expect)
        if device != "cpu" and f"computes on 1 {device}" not in server.log:
            raise SystemExit(f"the stage found no {device} device")
        return float(server.wait_for(r"think-0 *\| ready in ([\d.]+)")[1])


def three_starts(model, device):
    with tempfile.TemporaryDirectory() as volume:
        start = partial(seconds_to_ready, model, device, volume)
        return (
            start(compiled=False),
            start(compiled=True, expect="published the compile"),
            start(compiled=True, expect="seeded the compile"),
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as model:
        write_model(Path(model))
        rounds = [three_starts(model, args.device) for _ in range(args.rounds)]
    plain, cold, seeded = map(statistics.median, zip(*rounds, strict=True))

    where = torch.cuda.get_device_name() if args.device == "cuda" else "a CPU"
    print(f"On {where}, with torch {torch.__version__}, medians of {args.rounds}\n")
    print("| Start | Seconds to Ready | Of which compiling |\n|---|---|---|")
    for name, seconds in (("not compiled", plain), ("cold", cold), ("from a snapshot", seeded)):
        print(f"| {name} | {seconds:.1f} | {seconds - plain:.1f} |")
    share = (seeded - plain) / (cold - plain)
    print(f"\nA snapshot leaves {share:.2f} of the cold compile time (target: under {TARGET}).")


if __name__ == "__main__":
    main()
