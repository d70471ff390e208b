"""`diffusers-decoder`, the last stage: the VAE decodes latents to images or video frames."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from diffusers.models.autoencoders.vae import Decoder as ImageDecoder
from numpy.typing import NDArray

from omnistage_api.engines.diffusion import DECODER, DecoderOptions
from omnistage_runtime import Chunk, Request, Video
from omnistage_runtime.engines.diffusion.base import DiffusionEngine
from omnistage_runtime.engines.diffusion.group_norm import use_channels_last
from omnistage_runtime.engines.diffusion.masks import apply_overlay
from omnistage_runtime.engines.diffusion.meta import DiffusionImageMeta, DiffusionMeta
from omnistage_runtime.engines.diffusion.vae import keep_only, tiled_if_needed

CHUNK_BYTES = 8 * 2**20
"""A video is sent in chunks of about this size, so that a master never holds all its pixels."""


class VaeDecoder(DiffusionEngine, tasks=DECODER.tasks, params=DECODER.params):
    def load(self) -> None:
        options = DecoderOptions.model_validate(self.config.options)
        checkpoint = self.open_checkpoint(options)
        self.device = checkpoint.device
        names = checkpoint.components_of("decoder")
        self.pipeline = checkpoint.pipeline(checkpoint.family.main_mode, checkpoint.load(names))
        self.vae = self.pipeline.vae
        keep_only(self.vae, "decoder")
        self.pipeline.to(self.device)
        if self.device.type == "cuda" and isinstance(self.vae.decoder, ImageDecoder):
            use_channels_last(self.vae.decoder)
        if options.tiling:
            self.vae.enable_tiling()

    def generate(self, request: Request, inputs: Iterator[Chunk]) -> Iterator[Chunk]:
        for chunk in inputs:
            received = DiffusionMeta.from_chunk(chunk)
            resolved = received.params
            for index, latents in enumerate(chunk.tensors["latents"].split(1)):
                done = index / resolved.count
                work = partial(self._decode, latents, request, done)
                frames, flagged = self.run_serially(request, work, done)
                meta = DiffusionImageMeta(
                    revised_prompt=received.revised_prompt,
                    finish_reason="content_filter" if flagged else None,
                    partial=received.partial,
                ).to_dict()
                if resolved.ignored:
                    meta["ignored"] = list(resolved.ignored)
                if resolved.fps is None:
                    image = frames[0]
                    if received.overlay and not flagged:
                        image = apply_overlay(image, received.overlay)
                    yield Chunk(image=image, meta=meta)
                    continue
                step = max(1, CHUNK_BYTES // frames[0].nbytes)
                for start in range(0, len(frames), step):
                    yield Chunk(video=Video(frames[start : start + step], resolved.fps), meta=meta)

    def _decode(
        self, latents: torch.Tensor, request: Request, fraction_done: float
    ) -> tuple[NDArray[np.uint8], bool]:
        """Decodes one image or video to an array shaped (frames, height, width, 3).

        Also returns whether the safety checker flagged it, in which case the array is black.
        """

        def after_frame_or_tile(*_: Any) -> None:
            self.report_progress(request, fraction_done)

        latents = latents.to(self.device, self.vae.dtype)
        with self.vae.decoder.register_forward_hook(after_frame_or_tile):
            [pixels] = tiled_if_needed(self.vae, lambda: self.vae.decode(latents).sample)
        if not pixels.isfinite().all():
            raise FloatingPointError("the model's output is not finite: try a wider dtype")
        frames = pixels.transpose(0, 1) if pixels.ndim == 4 else pixels[None]
        rgb = (frames * 0.5 + 0.5).clamp_(0, 1).float().mul_(255).round_().byte()
        if flagged := self._is_flagged(frames):
            rgb.zero_()
        return rgb.permute(0, 2, 3, 1).contiguous().cpu().numpy(), flagged

    def _is_flagged(self, images: torch.Tensor) -> bool:
        """Runs Stable Diffusion's safety checker, if the checkpoint has one."""
        checker = getattr(self.pipeline, "safety_checker", None)
        if checker is None:
            return False
        _, flags = self.pipeline.run_safety_checker(images, self.device, checker.dtype)
        return any(flags)
