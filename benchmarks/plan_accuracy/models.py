"""The models that can be measured, each with the loads to profile and the sweep to check."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from omnistage_cli.bench.samples import RequestType
from omnistage_cli.profiling.format import Load
from tests.serving import ROOT, omnimodel

NAMES = ("sleeping", "voice", "qwen3", "flux")
RANDOM = "random/weights"
"""Stands in kept files for the temporary folder of a checkpoint with random weights."""

_QUESTIONS = ("What is {}, in a sentence?", "Briefly, what causes {}?", "Tell me about {}.")
_TOPICS = [
    "the tide", "a rainbow", "thunder", "an echo", "a volcano", "snow", "magnetism", "fog",
    "an eclipse", "rust", "the wind", "a shadow", "an earthquake", "hail", "a fever", "lightning",
    "a drought", "gravity", "a mirage", "frost", "a hiccup", "a flood", "friction", "a comet",
    "dew", "a sunset", "an avalanche", "a tornado",
]  # fmt: skip
PROFILED_PROMPTS, SWEPT_PROMPTS = (
    [_QUESTIONS[n % 3].format(topic) for n, topic in enumerate(_TOPICS[half::2] * 3)]
    for half in (0, 1)
)


@dataclass(frozen=True)
class Setup:
    manifest: dict
    loads: dict[str, tuple[Load, int]]
    """Each profile's load, and its number of recorded requests."""
    level_seconds: float
    slo: list[str] = field(default_factory=list)
    """Without an objective, the model is only profiled."""
    step_seconds: float = 0
    clients: int = 0
    """If set, this many clients first saturate the model, and the sweep starts near their rate.
    Otherwise, or for a mix, it starts at the predicted capacity."""
    needs_gpu: bool = False
    swept: Sequence[str] = ("voice",)
    """The loads that are sent, in equal shares."""


def setup_of(name: str, checkpoint: str, *, small: bool) -> Setup:
    if name == "sleeping":
        engines = "benchmarks.plan_accuracy.sleeping_engines"
        think = {"name": "think", "engine": f"{engines}:Think"}
        speak = {"name": "speak", "engine": f"{engines}:Speak", "gives": ["audio"]}
        loads = {"voice": (Load(type=RequestType.VOICE), 14)}
        return Setup(omnimodel(think, speak, name=name), loads, 3, ["first-audio=2.5s"], 60)
    if name == "voice":
        manifest = yaml.safe_load((ROOT / "examples/voice-assistant.yaml").read_bytes())
        loads = {
            "voice": (Load(type=RequestType.VOICE, fields={"max_tokens": 24}), 42),
            "text": (Load(type=RequestType.TEXT, fields={"max_tokens": 24}), 3),
        }
        return Setup(manifest, loads, 4, ["first-audio=4s", "silence=1s"], 100)
    return (_qwen3 if name == "qwen3" else _flux)(checkpoint, small)


def _qwen3(checkpoint: str, small: bool) -> Setup:
    """A spoken answer is 40 tokens and 10 s. A written one is 100 tokens."""
    stages = [
        {"name": name, "engine": f"qwen-omni-{name}", "options": {"random_weights": True}}
        | ({"maxConcurrency": 4} if small else {})
        for name in ("thinker", "talker", "code2wav")
    ]
    stages[1]["options"]["max_frames"] = 6 if small else 125

    def load(kind: RequestType, tokens: int) -> Load:
        # Sampling spreads the answers over the experts, where a greedy random model repeats itself.
        return Load(type=kind, fields={"max_tokens": 4 if small else tokens, "temperature": 1})

    return Setup(
        omnimodel(*stages, name="qwen3-omni", model=checkpoint),
        {"voice": (load(RequestType.VOICE, 40), 7), "text": (load(RequestType.TEXT, 100), 3)},
        level_seconds=0.2 if small else 1.2,
        slo=["first-audio=500ms"],
        step_seconds=2 if small else 15,
        clients=4 if small else 64,
        needs_gpu=not small,
    )


def _flux(checkpoint: str, small: bool) -> Setup:
    """FLUX.1-schnell takes 4 steps, and FLUX.1-dev 28."""
    stages = [
        {"name": name, "engine": f"benchmarks.diffusion:{engine}", "maxConcurrency": 1}
        | {"takes": [takes], "gives": [gives]}
        for name, engine, takes, gives in (
            ("encode", "RandomEncoder", "text", "tensors"),
            ("denoise", "RandomDenoiser", "tensors", "tensors"),
            ("decode", "RandomDecoder", "tensors", "image"),
        )
    ]
    size = "32x32" if small else "1024x1024"
    loads = {
        f"{n}-steps": (
            Load(type=RequestType.IMAGE, fields={"size": size, "num_inference_steps": n}),
            1,
        )
        for n in (4, 28)
    }
    manifest = omnimodel(*stages, name="flux", model=checkpoint)
    return Setup(manifest, loads, level_seconds=1, needs_gpu=not small)


def write_checkpoint(name: str, folder: Path, *, small: bool) -> None:
    """Imports torch, so only the process that runs the engines calls it."""
    if name == "qwen3":
        from benchmarks.conversation import server

        server.write_checkpoint(folder, "qwen3", small)
    elif name == "flux":
        from benchmarks import diffusion
        from tests.diffusion import checkpoints

        diffusion.write_configs(checkpoints.build("flux", folder), diffusion.FLUX_DEV, small)
