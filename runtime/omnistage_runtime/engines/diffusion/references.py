"""Encodes the images of the `reference` mode: an edit's inputs, or a video's first frame.

Each pipeline resizes, crops and pads its images in its own way, inside `__call__`. So the encoder
stage calls the pipeline, with a placeholder for the denoiser, and records what the VAE and any
image encoder return. The denoiser stage makes the same call with blank images of the same sizes,
and is given the recorded results.
"""

import math
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn
from unittest.mock import patch

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from omnistage_runtime.engines.diffusion.checkpoint import DiffusersCheckpoint
from omnistage_runtime.engines.diffusion.vae import tiled_if_needed

MAX_JOINED_PIXELS = 2048 * 2048
"""Several times the area that any pipeline scales its input to."""
MAX_STRETCH = 1.1
"""More than Kontext stretches an image that is between two of the shapes it was trained on."""


class DenoisingReached(Exception):
    """Ends a pipeline's `__call__` at its first step."""


class PlaceholderDenoiser(torch.nn.Module):
    """Takes the denoiser's place in the encoder stage's pipeline. It has only the config."""

    def __init__(self, checkpoint: DiffusersCheckpoint, name: str) -> None:
        super().__init__()
        self.config = checkpoint.config_of(name)
        self.device, self.dtype = checkpoint.device, checkpoint.dtype

    def forward(self, *_: Any, **__: Any) -> NoReturn:
        raise DenoisingReached

    cache_context = forward


@dataclass
class Recording:
    upload_sizes: list[tuple[int, int]]
    """The width and height of each image as the pipeline was given it."""
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    shapes: list[tuple[int, int, int]] = field(default_factory=list)
    """The height, width and channels of each image as the VAE was given it."""
    prompt_images: Any = None
    """The images as the pipeline would show them to its text encoder, if it does."""


def record(
    pipeline: Any, uploads: Sequence[NDArray[np.uint8]], arguments: dict[str, Any]
) -> Recording:
    """Calls the pipeline up to its first step. `arguments` must have prompt embeddings."""
    images = [Image.fromarray(upload) for upload in uploads]
    recording, vae = Recording([image.size for image in images]), pipeline.vae
    encode, encode_prompt = vae.encode, pipeline.encode_prompt

    def record_posterior(pixels: torch.Tensor) -> Any:
        result = tiled_if_needed(vae, lambda: encode(pixels.to(vae.dtype)))
        name = f"posterior_{len(recording.shapes)}"
        recording.tensors[name] = result.latent_dist.parameters.cpu()
        recording.shapes.append((pixels.shape[-2], pixels.shape[-1], 3))
        return result

    def record_prompt_images(**given: Any) -> Any:
        recording.prompt_images = given.get("image")
        return encode_prompt(**given)

    def record_image_embeds(*given: Any) -> Any:
        embeds = type(pipeline).encode_image(pipeline, *given)
        recording.tensors["image_embeds"] = embeds.cpu()
        return embeds

    with ExitStack() as stack, suppress(DenoisingReached):
        stack.enter_context(patch.object(vae, "encode", record_posterior))
        stack.enter_context(patch.object(pipeline, "encode_prompt", record_prompt_images))
        if getattr(pipeline, "image_encoder", None) is not None:
            stack.enter_context(patch.object(pipeline, "encode_image", record_image_embeds))
        pipeline(**arguments, image=image_argument(images), generator=torch.Generator())
    return recording


def image_argument(images: Sequence[Image.Image]) -> Any:
    """A pipeline that takes only one image would take a list for a batch."""
    return images[0] if len(images) == 1 else list(images)


def side_by_side(uploads: Sequence[NDArray[np.uint8]]) -> NDArray[np.uint8]:
    """Joins images from left to right, at the height of the tallest, so that none loses detail."""
    ratios = [each.shape[1] / each.shape[0] for each in uploads]
    height = min(max(map(len, uploads)), int(math.sqrt(MAX_JOINED_PIXELS / sum(ratios))))
    sizes = [(max(1, round(ratio * height)), height) for ratio in ratios]
    return np.hstack([resize(upload, size) for upload, size in zip(uploads, sizes, strict=True)])


def unstretched_size(
    upload: tuple[int, ...], seen: tuple[int, ...], multiple: int
) -> tuple[int, int] | None:
    """Returns the width and height with the upload's aspect ratio, and the area of `seen`.

    `seen` is the shape that the pipeline scaled the upload to. If that has about the right aspect
    ratio already, the result is None.
    """
    ratio = upload[1] / upload[0]
    if 1 / MAX_STRETCH <= ratio * seen[0] / seen[1] <= MAX_STRETCH:
        return None
    height = math.sqrt(seen[0] * seen[1] / ratio)
    columns, rows = (max(1, round(side / multiple)) for side in (height * ratio, height))
    return columns * multiple, rows * multiple


def resize(upload: NDArray[np.uint8], size: tuple[int, int]) -> NDArray[np.uint8]:
    return np.asarray(Image.fromarray(upload).resize(size, Image.Resampling.LANCZOS))
