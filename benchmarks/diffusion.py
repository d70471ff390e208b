"""Compares FLUX in three stages with diffusers' plain pipeline, and times each stage of Wan.

    python -m benchmarks.diffusion           # the real sizes: needs an 80 GB GPU, and torchao
    python -m benchmarks.diffusion --tiny    # only shows that this script works, on a CPU

The weights are random and are created on the device, so nothing is downloaded. They take as long to
run as real weights. They cannot measure the step cache, whose savings depend on a trained model.
The exit status is 1 if a variant fails, or if its image is too far from the plain pipeline's.
"""

import argparse
import base64
import gc
import io
import json
import statistics
import sys
import tempfile
import time
import traceback
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path

import diffusers
import numpy as np
import torch
import transformers
from PIL import Image

from omnistage_api.engines.diffusion import WeightOptions
from omnistage_runtime import Chunk, EngineConfig, Request
from omnistage_runtime.engines.diffusion.checkpoint import DiffusersCheckpoint
from omnistage_runtime.engines.diffusion.denoiser import Denoiser
from omnistage_runtime.engines.diffusion.encoder import DiffusionEncoder
from omnistage_runtime.engines.diffusion.vae_decoder import VaeDecoder
from omnistage_runtime.media.image_encoding import encode_image
from tests.diffusion import checkpoints, newer_checkpoints
from tests.serving import omnimodel, serving

PROMPT = "a lighthouse on a cliff at dawn, in oils"
_STOCK = {"triton_kernels": False}
_FUSED = {"fuse_projections": True, "cuda_graphs": True}
VARIANTS = {
    "default": {},
    "fp8_compute": {"fp8_compute": True},
    "fused": _FUSED,
    "fused+fp8_compute": _FUSED | {"fp8_compute": True},
    "fp8": {"fp8": True},
    "stock": _STOCK,
    "stock+compile": _STOCK | {"compile": True},
    "stock+compile+fp8_compute": _STOCK | {"compile": True, "fp8_compute": True},
}
"""`stock` runs diffusers' own blocks, as every family but FLUX.1 does."""
MIN_PSNR = 25
"""In decibels, to the plain pipeline's image. The report shows what an unrelated image scores."""
FLUX_DEV = {
    "transformer": {
        "in_channels": 64, "num_layers": 19, "num_single_layers": 38, "attention_head_dim": 128,
        "num_attention_heads": 24, "joint_attention_dim": 4096, "pooled_projection_dim": 768,
        "axes_dims_rope": [16, 56, 56],
    },
    "text_encoder": {
        "vocab_size": 49408, "hidden_size": 768, "intermediate_size": 3072,
        "num_hidden_layers": 12, "num_attention_heads": 12,
    },
    "text_encoder_2": {
        "vocab_size": 32128, "d_model": 4096, "d_kv": 64, "d_ff": 10240, "num_layers": 24,
        "num_heads": 64, "feed_forward_proj": "gated-gelu", "is_gated_act": True,
        "dense_act_fn": "gelu_new",
    },
    "vae": {
        "block_out_channels": [128, 256, 512, 512], "layers_per_block": 2, "latent_channels": 16,
        "down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4,
        "norm_num_groups": 32, "sample_size": 1024, "use_quant_conv": False,
        "use_post_quant_conv": False,
    },
}  # fmt: skip
WAN_5B = {
    "transformer": {
        "num_attention_heads": 24,
        "text_dim": 4096,
        "ffn_dim": 14336,
        "num_layers": 30,
    },
    "text_encoder": FLUX_DEV["text_encoder_2"] | {"vocab_size": 256384},
    "vae": {"base_dim": 160, "decoder_base_dim": 256, "num_res_blocks": 2},
}


def write_configs(folder, real_sizes, tiny):
    """Removes the weights of a small checkpoint, and gives its configs the real sizes."""
    for weights in list(folder.rglob("*.safetensors")):
        weights.unlink()
    for name, sizes in {} if tiny else real_sizes.items():
        file = folder / name / "config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | sizes))


class RandomCheckpoint(DiffusersCheckpoint):
    def load(self, names):
        return {name: self._make(name) for name in names}

    def _make(self, name):
        library, class_name = self._listed[name]
        component = getattr(diffusers if library == "diffusers" else transformers, class_name)
        path = self.folder / name
        if not issubclass(component, torch.nn.Module):
            return component.from_pretrained(path)
        torch.manual_seed(0)
        torch.set_default_dtype(self.vae_dtype if name == "vae" else self.dtype)
        try:
            with self.device:
                if library == "diffusers":
                    return component.from_config(component.load_config(path)).eval()
                return component(component.config_class.from_pretrained(path)).eval()
        finally:
            torch.set_default_dtype(torch.float32)


class WithRandomWeights:
    def open_checkpoint(self, options):
        return RandomCheckpoint(self.config, options)


class RandomEncoder(WithRandomWeights, DiffusionEncoder):
    pass


class RandomDecoder(WithRandomWeights, VaeDecoder):
    pass


class RandomDenoiser(WithRandomWeights, Denoiser):
    """Records its weights' size and its busy intervals, in files in the checkpoint's folder."""

    def load(self):
        super().load()
        kinds = (diffusers.ModelMixin, transformers.PreTrainedModel)
        models = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
        held = {
            type(m).__name__: sum(getattr(p, "qdata", p).nbytes for p in m.parameters())
            for m in models
        }
        Path(self.config.model, "held.json").write_text(json.dumps(held))

    def run_batch(self, jobs):
        start = time.monotonic()
        # The latents are on the CPU, so the device has finished.
        latents = super().run_batch(jobs)
        with Path(self.config.model, "spans").open("a") as spans:
            print(start, time.monotonic(), file=spans)
        return latents


def median_seconds(work, repeats):
    work()
    seconds = []
    for _ in range(repeats):
        start = time.monotonic()
        work()
        seconds.append(time.monotonic() - start)
    return statistics.median(seconds)


def measure_plain(folder, args):
    """Returns the seconds to make an image and to encode it as a PNG, and two seeds' images."""
    config = EngineConfig(stage="plain", model=str(folder), devices=args.devices)
    config.threads = torch.get_num_threads()
    checkpoint = RandomCheckpoint(config, WeightOptions())
    pipeline = checkpoint.pipeline("draw", checkpoint.load(checkpoint.components_named("")))
    images = []

    def draw(seed=0):
        size = {"width": args.side, "height": args.side}
        generator = torch.Generator().manual_seed(seed)
        images[:] = pipeline(PROMPT, num_inference_steps=args.steps, generator=generator, **size)[0]

    drawing = median_seconds(draw, args.repeats)
    image = np.asarray(images[0])
    draw(seed=1)
    png = median_seconds(lambda: encode_image(image, "png", 100), 3)
    return drawing, png, image, np.asarray(images[0])


def manifest(folder, options, devices):
    def stage(name, engine, takes, gives, **more):
        fields = {"takes": [takes], "gives": [gives], "maxConcurrency": 1, **more}
        return {"name": name, "engine": f"benchmarks.diffusion:{engine}", **fields}

    place = {"pools": ["h100"]} if devices else {}  # `omnistage run` gives a pool's stage its GPU.
    return omnimodel(
        stage("encode", "RandomEncoder", "text", "tensors", **place),
        stage("denoise", "RandomDenoiser", "tensors", "tensors", options=options, **place),
        stage("decode", "RandomDecoder", "tensors", "image", colocateWith="encode"),
        model=str(folder),
    )


def measure_split(folder, options, args):
    """Returns a request's latency, the denoiser's utilization and weight sizes, and an image."""
    model = manifest(folder, options, args.devices)
    with redirect_stdout(sys.stderr), serving(model, timeout=1800) as server:

        def draw(seed=0):
            body = {"prompt": PROMPT, "size": f"{args.side}x{args.side}", "seed": seed}
            request = urllib.request.Request(
                f"{server.base_url}/images/generations",
                json.dumps(body | {"num_inference_steps": args.steps}).encode(),
                {"Content-Type": "application/json"},
            )
            with urllib.request.urlopen(request) as response:
                return base64.b64decode(json.load(response)["data"][0]["b64_json"])

        seconds = median_seconds(draw, args.repeats)
        (folder / "spans").unlink()
        with ThreadPoolExecutor(args.clients) as clients:
            png, *_ = clients.map(draw, range(args.clients))
    spans = np.loadtxt(folder / "spans")
    busy = np.diff(spans).sum() / np.ptp(spans)
    held = json.loads((folder / "held.json").read_text())
    return seconds, busy, held, np.asarray(Image.open(io.BytesIO(png)))


def psnr(first, second):
    error = np.mean((first.astype(float) - second) ** 2)
    return 10 * np.log10(255**2 / error) if error else np.inf


def free_memory(args):
    gc.collect()
    if args.devices:
        torch.get_device_module().empty_cache()
        torch.get_device_module().reset_peak_memory_stats()


def run_flux(folder, args):
    """Prints each row as it is measured, and goes on after a failure. Returns if all passed."""
    write_configs(checkpoints.build("flux", folder), FLUX_DEV, args.tiny)
    plain, png, reference, unrelated = measure_plain(folder, args)
    free_memory(args)
    model = "A tiny FLUX" if args.tiny else "FLUX.1-dev's size"
    print(f"\n{model}, {args.side}x{args.side}, {args.steps} steps, on {args.device_name}.")
    print(f"The plain pipeline takes {plain:.3f} s, and {plain + png:.3f} s with its PNG.")
    print(f"Its image for another seed has a PSNR of {psnr(reference, unrelated):.1f} dB.\n")
    print("| Variant | Seconds | To plain | PSNR to plain | Denoiser busy | Denoiser holds |")
    print("|---|---|---|---|---|---|", flush=True)
    passed = True
    for name in args.variants:
        try:
            seconds, busy, held, image = measure_split(folder, VARIANTS[name], args)
        except Exception:
            traceback.print_exc()
            print(f"| {name} | failed | | | | |", flush=True)
            passed = False
            continue
        weights = ", ".join(f"{model} {size / 2**30:.2f} GiB" for model, size in held.items())
        decibels = psnr(image, reference)
        passed &= bool(decibels > MIN_PSNR)
        figures = f"{seconds:.3f} | {seconds / plain:.3f} | {decibels:.1f} dB | {busy:.1%}"
        print(f"| {name} | {figures} | {weights} |", flush=True)
    print("\nTargets, to plain: 0.70 in bfloat16, and 0.48 with FP8.")
    print(f"The PSNR must be above {MIN_PSNR} dB.")
    return passed


def run_wan(folder, args):
    """Runs the stages of examples/wan.yaml one after another, on a video with a first frame.

    Every step takes the same time, so only a few are run. Each stage's figure is for its first
    request, apart from the time of a step.
    """
    write_configs(newer_checkpoints.build("wan-ti2v", folder), WAN_5B, args.tiny)
    params = {"num_inference_steps": 3} | ({"size": "64x32", "num_frames": 5} if args.tiny else {})
    chunks = [Chunk(text=PROMPT), Chunk(image=np.full((704, 1280, 3), 99, np.uint8))]
    model = "A tiny Wan" if args.tiny else "Wan 2.2 TI2V-5B's size, 1280x704, 121 frames"
    print(f"\n{model}, on {args.device_name}.\n\n| Stage | Seconds | Peak memory |\n|---|---|---|")
    stages = {"encode": RandomEncoder, "denoise": RandomDenoiser, "decode": RandomDecoder}
    for name, engine_class in stages.items():
        free_memory(args)
        engine, times = engine_class(), []
        engine.config = EngineConfig(stage=name, model=str(folder), devices=args.devices)
        engine.config.options = {"tiling": True} if name == "decode" else {}
        engine.load()
        engine.warm_up()

        def note_time(_, times=times):
            if args.devices:
                torch.accelerator.synchronize()
            times.append(time.monotonic())

        request = Request(id="r", task="video", params=params, progress=note_time)
        chunks = list(engine.generate(request, iter(chunks)))
        seconds = f"{time.monotonic() - times[0]:.2f}"
        if name == "denoise":
            step = times[-1] - times[-2]
            seconds = f"{step:.2f} a step, so {50 * step:.0f} for 50"
        peak = torch.get_device_module().max_memory_allocated() if args.devices else 0
        print(f"| {name} | {seconds} | {peak / 2**30:.1f} GiB |", flush=True)
        del engine
    return True


def main():
    runs = {"flux": run_flux, "wan": run_wan}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--steps", type=int, default=28)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--clients", type=int, default=2)
    parser.add_argument("--models", nargs="+", choices=runs, default=list(runs))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS)
    args = parser.parse_args()
    args.side, args.devices = 32 if args.tiny else 1024, int(torch.accelerator.is_available())
    if not (args.devices or args.tiny):
        parser.error("the real size needs an accelerator: use --tiny")
    args.device_name = torch.get_device_module().get_device_name() if args.devices else "a CPU"
    args.variants = args.variants or ["default", *["fp8_compute"] * args.devices]
    with tempfile.TemporaryDirectory() as scratch:
        passed = [runs[model](Path(scratch, model), args) for model in args.models]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
