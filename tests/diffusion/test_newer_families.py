"""Z-Image and the families with reference images, in this process. test_parity.py has the rest."""

import json
import shutil

import numpy as np
import pytest
import torch

from omnistage_runtime import Chunk, Request, RequestError
from omnistage_runtime.engines.diffusion.defaults import published_defaults
from omnistage_runtime.engines.diffusion.encoder import DiffusionEncoder
from omnistage_runtime.engines.diffusion.params import resolve_params
from omnistage_runtime.engines.diffusion.references import side_by_side, unstretched_size
from tests.diffusion.plain import distance
from tests.diffusion.split import SplitPipeline
from tests.speech.driving import loaded

PHOTO = np.random.default_rng(0).integers(0, 256, (64, 288, 3), dtype=np.uint8)


@pytest.mark.parametrize(
    ("index", "scheduler", "expected"),
    [
        ({"_class_name": "ZImagePipeline"}, {"shift": 3.0}, (8, 0, "1024x1024")),
        ({"_class_name": "ZImagePipeline"}, {"shift": 6.0}, (50, 4, "1024x1024")),
        ({"_class_name": "Flux2KleinPipeline", "is_distilled": True}, {}, (4, 1, None)),
        ({"_class_name": "WanImageToVideoPipeline"}, {"flow_shift": 3.0}, (40, None, "832x480")),
        ({"_class_name": "WanImageToVideoPipeline"}, {"flow_shift": 5.0}, (40, None, "1280x720")),
    ],
)
def test_the_makers_settings(index, scheduler, expected):
    defaults = published_defaults(index, {}, scheduler)
    assert tuple(map(defaults.get, ["num_inference_steps", "guidance_scale", "size"])) == expected


def test_a_distilled_klein_equals_the_plain_pipeline_and_refuses_guidance(checkpoint):
    split = SplitPipeline(checkpoint("klein"))
    assert distance(split.generate(num_inference_steps=None), split.plain(guidance_scale=1)) <= 1
    with pytest.raises(RequestError, match="no use for a guidance_scale above 1"):
        split.generate(guidance_scale=4)


def test_a_video_has_its_first_frames_shape_and_the_models_area(checkpoint):
    encoder = loaded(DiffusionEncoder, checkpoint("wan-ti2v"))
    for shape, size in [((100, 100, 3), (928, 928)), ((4000, 2200, 3), (704, 1280))]:
        resolved = resolve_params("video", {}, shape, encoder.spec, encoder.options)
        assert (resolved.width, resolved.height) == size


@pytest.mark.parametrize(
    ("upload", "seen", "size"),
    [
        ((1080, 1920), (752, 1392), None),
        ((3000, 12000), (672, 1568), (2048, 512)),
        ((2556, 852), (1568, 672), (592, 1776)),
    ],
)
def test_kontext_keeps_the_shape_of_an_image_that_it_would_stretch(upload, seen, size):
    assert unstretched_size(upload, seen, 16) == size


def test_a_small_image_does_not_shrink_those_that_it_is_joined_with():
    logo, photo, panorama = (np.zeros((*s, 3), np.uint8) for s in [(8, 8), (90, 120), (900, 7200)])
    assert side_by_side([logo, photo]).shape == (90, 210, 3)
    assert side_by_side([logo, panorama]).shape == (682, 6138, 3)


def test_qwens_text_encoder_gets_the_rows_and_columns_of_an_images_tokens(checkpoint):
    encoder, positions = loaded(DiffusionEncoder, checkpoint("qwen-edit")), []
    rotary = encoder.pipeline.text_encoder.model.language_model.rotary_emb
    rotary.register_forward_pre_hook(lambda _, inputs: positions.append(inputs[1]))
    chunks = [Chunk(text="a cat"), Chunk(image=PHOTO[:, :64])]
    list(encoder.generate(Request(id="r", task="image-edit"), iter(chunks)))
    assert len(positions) == 2  # the prompt and the negative prompt
    assert not any(rows.equal(columns) for _, rows, columns in positions)


@pytest.mark.parametrize("family", ["z-image", "flux2", "qwen-edit"])
def test_the_revised_prompt_is_exactly_what_the_text_encoder_reads(checkpoint, family):
    encoder = loaded(DiffusionEncoder, checkpoint(family), max_sequence_length=300)

    def encode(prompt):
        chunks = [Chunk(text=prompt), Chunk(image=PHOTO[:, :64])]
        [chunk] = encoder.generate(Request(id="r", task="image-edit"), iter(chunks))
        return chunk.tensors["prompt_embeds"], chunk.meta["revised_prompt"]

    embeds, revised = encode("a" * 400)
    assert encode(revised + "b")[0].equal(embeds)
    assert not encode(revised[:-1] + "b" * 9)[0].equal(embeds)


@pytest.mark.parametrize(
    ("family", "stage"),
    [("klein", "encoder"), ("wan-i2v", "encoder"), ("z-image", "decoder")],
)
def test_a_vae_that_runs_out_of_memory_works_in_tiles(checkpoint, family, stage):
    split = SplitPipeline(checkpoint(family))
    fields = {"image": PHOTO, "size": "288x64"} | ({"num_frames": 1} if split.video else {})
    whole, vae = split.generate(**fields), getattr(split, stage).pipeline.vae

    def exhaust(_, inputs):
        if inputs[0].shape[-1] in (288, 288 // 8):
            raise torch.OutOfMemoryError

    getattr(vae, stage).register_forward_pre_hook(exhaust)
    tiled = split.generate(**fields)
    assert distance(tiled, whole) > 0
    assert not vae.use_tiling
    vae.enable_tiling()
    assert distance(tiled, split.generate(**fields)) == 0


def test_the_step_cache_works_with_a_reference_image(checkpoint):
    split = SplitPipeline(checkpoint("kontext"), step_cache=1e-6)
    cached = split.generate(image=PHOTO[:, :64])
    assert distance(cached, SplitPipeline(split.folder).generate(image=PHOTO[:, :64])) <= 1


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction"])
def test_a_partial_image_is_the_schedulers_own_prediction(checkpoint, tmp_path, prediction):
    folder = shutil.copytree(checkpoint("sdxl"), tmp_path / "model")
    file = folder / "scheduler/scheduler_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"prediction_type": prediction}))
    split, predictions = SplitPipeline(folder), []
    scheduler = split.denoiser.pipelines["draw"].scheduler

    def recording(*given, step=scheduler.step, **named):
        predictions.append((result := step(*given, **named))[1])
        return result

    scheduler.step = recording
    split.decoder.generate = lambda request, chunks: chunks
    partial, _ = split.chunks(partial_images=1)
    expected = predictions[1] / split.denoiser.vae.config.scaling_factor
    assert (partial.tensors["latents"] - expected).abs().max() < 1e-3 * expected.abs().max()
