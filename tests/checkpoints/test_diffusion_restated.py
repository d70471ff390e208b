"""Checks tests/diffusion/published_configs.py, and the engines on those configs at real size."""

import pytest
import torch

from omnistage_runtime.engines.diffusion.encoder import DiffusionEncoder
from omnistage_runtime.engines.diffusion.params import resolve_params
from tests.checkpoints.pipelines import on_meta
from tests.diffusion.newer_checkpoints import from_published
from tests.diffusion.published_configs import construct

UMT5_XXL, FLUX_2_VAE = 5_680_910_336, 84_046_115
WAN_I2V = 16_395_083_584 - 40 * 5120
"""The checkpoint also has a `norm_added_q` in each layer, which diffusers does not load."""
PARAMETERS = {
    "z-image": {"text_encoder": 4_022_468_096, "transformer": 6_154_908_736, "vae": 83_819_683},
    "flux2": {"text_encoder": 24_011_361_280, "transformer": 32_223_281_152, "vae": FLUX_2_VAE},
    "klein": {"text_encoder": 8_190_735_360, "transformer": 9_078_581_248, "vae": FLUX_2_VAE},
    "wan-i2v": {"text_encoder": UMT5_XXL, "transformer": WAN_I2V, "vae": 126_892_531}
    | {"image_encoder": 632_076_800},
    "wan-ti2v": {"text_encoder": UMT5_XXL, "transformer": 4_999_787_712, "vae": 704_688_668},
}
DEFAULTS = {
    "z-image": (1024, 1024, 8, 0, None),
    "flux2": (1024, 1024, 50, 4, None),
    "klein": (1024, 1024, 4, 1, None),
    "wan-i2v": (1280, 720, 40, 5, 81),
    "wan-ti2v": (1280, 704, 50, 5, 121),
}
"""The makers' width, height, steps, guidance scale and frames."""


def on_meta_device(component, config):
    with torch.device("meta" if issubclass(component, torch.nn.Module) else "cpu"):
        return construct(component, config)


def save_configs(pipeline, folder):
    pipeline.save_config(folder)
    for name, component in pipeline.components.items():
        if hasattr(component, "save_config"):
            component.save_config(folder / name)
        elif component is not None:
            getattr(component, "config", component).save_pretrained(folder / name)


@pytest.mark.parametrize("family", PARAMETERS)
def test_a_family_has_its_published_size_and_settings(family, tmp_path):
    pipeline = from_published(family, on_meta_device)
    models = {k: x for k, x in pipeline.components.items() if isinstance(x, torch.nn.Module)}
    assert {name: x.num_parameters() for name, x in models.items()} == PARAMETERS[family]

    save_configs(pipeline, tmp_path)
    encoder = on_meta(DiffusionEncoder, tmp_path)
    upload = (2160, 3840, 3) if family == "wan-i2v" else None
    resolved = resolve_params(encoder.family.task, {}, upload, encoder.spec, encoder.options)
    settings = map(resolved.arguments.get, ["num_inference_steps", "guidance_scale", "num_frames"])
    assert (resolved.width, resolved.height, *settings) == DEFAULTS[family]
