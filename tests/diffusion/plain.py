"""The reference for the split pipeline: diffusers' own pipeline, run in the test's process."""

import inspect
import json
from functools import cache

import diffusers
import numpy as np
import torch

from omnistage_runtime.engines.diffusion.processors import PROCESSOR_LOADERS

torch.set_num_threads(1)  # The stages use one thread too. More would only slow such small models.

EDITING = {
    "image": diffusers.AutoPipelineForImage2Image,
    "mask_image": diffusers.AutoPipelineForInpainting,
}
WAN_NEGATIVE_PROMPT = (
    "色调艳丽，过曝，静态，细节模糊不清，字幕，风格，作品，画作，画面，静止，整体发灰，最差质量，"
    "低质量，JPEG压缩残留，丑陋的，残缺的，多余的手指，画得不好的手部，画得不好的脸部，畸形的，"
    "毁容的，形态畸形的肢体，手指融合，静止不动的画面，杂乱的背景，三条腿，背景人很多，倒着走"
)


def _as_published(pipeline, arguments):
    """Adds the arguments that the makers' own examples pass."""
    if isinstance(pipeline, diffusers.QwenImagePipeline):
        return {"negative_prompt": " "} | arguments
    if isinstance(pipeline, diffusers.WanPipeline) and pipeline.transformer_2:
        scales = {} if "guidance_scale" in arguments else {"guidance_scale_2": 3}
        return {"negative_prompt": WAN_NEGATIVE_PROMPT, "guidance_scale": 4, **scales} | arguments
    return arguments


def _pass_on_token_types(pipeline):
    """Qwen-Image-Edit's pipelines drop this output of the processor, which transformers 5 needs."""
    processor, forward, latest = pipeline.processor, pipeline.text_encoder.forward, {}

    def process(**given):
        latest.update(result := processor(**given))
        return result

    vars(pipeline)["processor"] = process
    pipeline.text_encoder.forward = lambda **given: forward(
        **given | {"mm_token_type_ids": latest["mm_token_type_ids"]}
    )


@cache
def _load_pipeline(folder, adapter, bfloat16):
    dtype = {"default": torch.float32} | dict.fromkeys(bfloat16, torch.bfloat16)
    # Without torchvision, transformers cannot load these processors itself.
    index = json.loads((folder / "model_index.json").read_text())
    loaders = {
        name: PROCESSOR_LOADERS[entry[1]]
        for name, entry in index.items()
        if isinstance(entry, list) and entry[1] in PROCESSOR_LOADERS
    }
    missing = dict.fromkeys(loaders)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, dtype=dtype, **missing)
    pipeline.register_modules(**{name: load(folder / name) for name, load in loaders.items()})
    if "processor" in loaders:
        _pass_on_token_types(pipeline)
    if adapter:
        pipeline.load_lora_weights(folder, weight_name=f"{adapter}.safetensors", adapter_name="a")
    return pipeline


def plain(folder, *, seed, adapter=None, scale=1.0, bfloat16=(), **arguments):
    """Returns the images, or the video's frames, shaped (count, height, width, 3).

    `bfloat16` names the components to run in that type.
    """
    pipeline = _load_pipeline(folder, adapter, bfloat16)
    arguments = _as_published(pipeline, arguments)
    if adapter:
        pipeline.set_adapters("a", scale)
    kinds = [kind for name, kind in EDITING.items() if name in arguments]
    if kinds and isinstance(pipeline, diffusers.WanPipeline):
        pipeline = diffusers.WanImageToVideoPipeline(**pipeline.components, expand_timesteps=True)
    elif kinds and "image" not in inspect.signature(pipeline.__call__).parameters:
        pipeline = kinds[-1].from_pipe(pipeline)
    pipeline.set_progress_bar_config(disable=True)
    generator = torch.Generator().manual_seed(seed)
    pixels = np.asarray(pipeline(generator=generator, output_type="np", **arguments)[0])
    return (pixels.reshape(-1, *pixels.shape[-3:]) * 255).round().astype(np.uint8)


def distance(first, second):
    """Returns the largest difference between two pixel values, on a scale of 0 to 255."""
    assert first.shape == second.shape
    return np.abs(first.astype(int) - second).max()


def psnr(first, second):
    return 10 * np.log10(255**2 / np.mean((first.astype(float) - second) ** 2))
