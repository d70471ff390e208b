"""The VAE is in other stages than the pipeline that calls it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, NoReturn

import torch
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from diffusers.models.modeling_outputs import AutoencoderKLOutput

from omnistage_runtime.engines.diffusion.checkpoint import Checkpoint


class Denoised(Exception):
    """Ends a pipeline's `__call__` where it would decode."""

    def __init__(self, latents: torch.Tensor) -> None:
        self.latents = latents


class AbsentVae(torch.nn.Module):
    """Stands in for the VAE, with its config and no weights.

    So the pipeline's own code samples, scales, packs and unpacks latents, and a family needs none.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.config = checkpoint.config_of("vae")
        self.temperal_downsample = self.config.get("temperal_downsample")  # diffusers' spelling
        self.device = checkpoint.device
        self.dtype = checkpoint.vae_dtype
        self.posterior: torch.Tensor | None = None
        """What the real VAE made of the request's image."""

    def encode(self, image: torch.Tensor) -> Any:
        """Inpainting also encodes the masked image, but only a model made for it reads that."""
        assert self.posterior is not None
        moments = self.posterior.to(self.device, image.dtype)
        return AutoencoderKLOutput(latent_dist=DiagonalGaussianDistribution(moments))

    def decode(self, latents: torch.Tensor, **_: Any) -> NoReturn:
        raise Denoised(latents)


def keep_half(vae: Any, half: Literal["encoder", "decoder"]) -> None:
    setattr(vae, "decoder" if half == "encoder" else "encoder", torch.nn.Identity())


@contextmanager
def forgetting_frames(vae: Any) -> Iterator[None]:
    """A video VAE that is stopped midway would keep each layer's last frames on the device."""
    try:
        yield
    finally:
        if hasattr(vae, "clear_cache"):
            vae.clear_cache()
