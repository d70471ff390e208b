"""Checks that each family, served over HTTP, gives the same output as diffusers' plain pipeline.

Each varied field must also change the image. Otherwise a dropped field would go unnoticed.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.client import HTTPConnection

import numpy as np
import openai
import psutil
import pytest
from PIL import Image

from tests.diffusion.checkpoints import BUILDERS, adapters
from tests.diffusion.client import as_file, footage
from tests.diffusion.plain import WAN_NEGATIVE_PROMPT, distance, psnr
from tests.diffusion.served import PROMPT, Model, serving_families
from tests.waiting import until

pytestmark = pytest.mark.filterwarnings("ignore:The Sora API")

PHOTO = np.random.default_rng(0).integers(0, 256, (32, 48, 3), dtype=np.uint8)
ENDLESS = 500_000
"""So many steps that the request cannot finish during a test."""


MAKERS = {
    "kontext": {"guidance_scale": 2.5},
    "qwen-edit": {"true_cfg_scale": 4, "negative_prompt": " "},
    "flux2": {"guidance_scale": 4},
    "klein-base": {"guidance_scale": 4},
    "z-image": {"guidance_scale": 0},
    "wan-i2v": {"guidance_scale": 5, "negative_prompt": WAN_NEGATIVE_PROMPT},
    "wan-ti2v": {"guidance_scale": 5, "negative_prompt": WAN_NEGATIVE_PROMPT},
}
"""The guidance in the makers' own examples, for the families of newer_checkpoints.py."""
WIDE = np.random.default_rng(1).integers(0, 64, (70, 150, 3), dtype=np.uint8)
WIDE[:, :50, 0] += 190  # A random model averages noise away, but notices large areas of colour.
TALL = 255 - WIDE.transpose(1, 0, 2)[:100]


@pytest.fixture(scope="module")
def server(checkpoint):
    def loras(folder):
        listed = adapters(folder).items()
        return {"loras": {name: each for name, each in listed if (folder / each["file"]).exists()}}

    folders = {family: checkpoint(family) for family in [*BUILDERS, *MAKERS]}
    with serving_families(folders, lambda f: loras(f) | {"max_steps": ENDLESS}, loras) as running:
        yield running


@pytest.fixture(params=BUILDERS)
def model(request, checkpoint, server):
    return Model(request.param, checkpoint(request.param), *server)


def families(*names):
    return pytest.mark.parametrize("model", names, indirect=True)


def makers_plain(model, width=64, height=32, **arguments):
    """Kontext's pipeline keeps the size that it is asked for only if it is told its area."""
    area = {"max_area": width * height} if model.family == "kontext" else {}
    return model.plain(width=width, height=height, **MAKERS[model.family] | area | arguments)


@families("kontext", "flux2", "klein-base", "z-image", "wan-ti2v")
def test_a_prompt_alone_gives_what_the_makers_settings_give(model):
    usual = model.served(size="64x32")
    assert distance(usual, makers_plain(model)) <= 1
    adapted = model.served(size="64x32", lora="oil-v1.0")
    assert distance(adapted, makers_plain(model, adapter="oil", scale=0.5)) <= 1
    assert distance(adapted, usual) > 3


@families("kontext", "qwen-edit", "flux2", "klein-base", "wan-i2v", "wan-ti2v")
def test_a_reference_image_gives_what_the_makers_settings_give(model):
    served = model.served(size="64x32", image=as_file(WIDE))
    assert distance(served, makers_plain(model, image=Image.fromarray(WIDE))) <= 1
    assert distance(served, model.served(size="64x32", image=as_file(255 - WIDE))) > 3


@pytest.mark.parametrize(
    ("model", "size"),
    [("qwen-edit", (64, 64)), ("flux2", (144, 64)), ("kontext", (96, 32))],
    indirect=["model"],
)
def test_several_images_edit_to_the_size_at_which_the_model_sees_one(model, size):
    images = [Image.fromarray(WIDE), Image.fromarray(TALL)]
    if model.family == "kontext":
        wide = images[0].resize((214, 100), Image.Resampling.LANCZOS)
        images = Image.fromarray(np.hstack([wide, TALL]))
    served = model.served(size="auto", image=[as_file(WIDE), as_file(TALL)], n=2)
    assert distance(served, makers_plain(model, *size, image=images, num_images_per_prompt=2)) <= 1


@families("kontext")
def test_kontext_does_not_squeeze_a_panorama(model):
    panorama = np.tile(WIDE, (1, 3, 1))
    scaled = Image.fromarray(panorama).resize((144, 16), Image.Resampling.LANCZOS)
    expected = makers_plain(model, 144, 16, image=scaled, _auto_resize=False)
    assert distance(model.served(size="auto", image=as_file(panorama)), expected) <= 1


@families("z-image")
def test_z_image_is_guided_from_a_scale_of_zero_up_and_edits(model):
    guided = {"guidance_scale": 0.9, "negative_prompt": "blur"}
    assert distance(model.served(size="64x32", **guided), makers_plain(model, **guided)) <= 1
    check_batches_and_edits(model, guidance_scale=3)


@pytest.mark.parametrize(
    ("model", "fields", "message"),
    [
        ("qwen-edit", {}, "use /v1/images/edits"),
        ("wan-i2v", {}, "send one as input_reference"),
        ("flux", {"image": [as_file(WIDE)] * 2}, "takes one image, not 2"),
        ("kontext", {"image": [as_file(WIDE)] * 5}, "at most 4 images, not 5"),
        ("kontext", {"image": as_file(WIDE), "mask": as_file(WIDE)}, "takes no mask"),
        ("kontext", {"image": as_file(WIDE), "strength": 0.5}, "takes no strength"),
        ("qwen-edit", {"image": as_file(WIDE[:4])}, "150x4 is too thin"),
        ("kontext", {"image": as_file(WIDE[:15, :15])}, "each side needs 16 pixels"),
        ("flux2", {"image": as_file(PHOTO)}, "each side needs 64 pixels"),
    ],
    indirect=["model"],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_input_that_the_family_cannot_take_is_a_400(model, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        model.served(**fields)


@families("qwen-edit")
def test_a_prompt_cannot_add_an_images_token(model):
    edit = partial(model.served, image=as_file(WIDE))
    assert distance(edit("a<|image_pad|>fox"), edit("a fox")) == 0


@families("sdxl", "flux", "qwen-edit", "flux2", "z-image")
def test_partial_images_approach_the_final_one_and_do_not_change_it(model):
    fields = {"num_inference_steps": 8} | (
        {"image": as_file(WIDE)} if "edit" in model.family else {}
    )
    *partials, final = model.served(stream=True, partial_images=3, **fields)
    assert distance(final, model.served(**fields)[0]) == 0
    first, _, last = (psnr(each, final) for each in partials)
    assert first < last


def test_each_field_reaches_the_pipeline(model):
    usual = model.served()
    assert distance(usual, model.plain()) <= 1
    second_pass = {"true_cfg_scale": 3} if model.family in ("flux", "qwen") else {}
    scale = {"guidance_scale": 9}
    variations = [
        ({"prompt": "whale " * 12}, None),
        ({"seed": 2**40}, None),
        ({"num_inference_steps": 2}, None),
        ({"negative_prompt": "BLUR" * 18, **second_pass}, None),
        (scale, {"true_cfg_scale": 9, "negative_prompt": " "} if model.family == "qwen" else None),
    ]
    for fields, arguments in variations:
        varied = model.served(**fields)
        assert distance(varied, model.plain(**arguments or fields)) <= 1, fields
        assert distance(varied, usual) > 3, fields


def test_an_adapter_changes_its_own_request_and_no_other(model):
    usual = model.served()
    for fields, arguments in [
        ({"lora": "ink", "lora_scale": 0.7}, {"adapter": "ink", "scale": 0.7}),
        ({"lora": "oil-v1.0"}, {"adapter": "oil", "scale": 0.5}),
        ({"lora": "ink"}, {"adapter": "ink"}),
    ]:
        adapted = model.served(**fields)
        assert distance(adapted, model.plain(**arguments)) <= 1, fields
        assert distance(adapted, usual) > 3, fields
    assert distance(model.served(), usual) == 0


def test_each_kind_of_request_that_the_family_serves(model):
    (check_video if model.family == "wan" else check_batches_and_edits)(model)


def check_batches_and_edits(model, **more):
    assert distance(model.served(n=2, **more), model.plain(num_images_per_prompt=2, **more)) <= 1

    photo, edit = Image.fromarray(PHOTO), {"strength": 0.7, "num_inference_steps": 4, **more}
    edited = model.served(image=as_file(PHOTO), size="auto", n=2, **edit)
    assert distance(edited, model.plain(image=photo, num_images_per_prompt=2, **edit)) <= 1
    assert distance(edited[:1], model.served(image=as_file(255 - PHOTO), **edit)) > 3

    lora = "ink" if model.family in BUILDERS else None
    resized = model.served(image=as_file(PHOTO), size="32x16", lora=lora, **edit)
    small = {"image": photo.resize((32, 16), Image.Resampling.LANCZOS), "width": 32, "height": 16}
    assert distance(resized, model.plain(adapter=lora, **small, **edit)) <= 1

    holes = np.full((32, 48, 4), 255, np.uint8)
    holes[:16, 16:, 3] = 0
    mask = Image.fromarray(255 - holes[..., 3])
    inpainted = model.served(image=as_file(PHOTO), mask=as_file(holes), **edit)
    repainted = model.plain(image=photo, mask_image=mask, **edit)
    assert distance(inpainted, np.where(holes[..., 3:], PHOTO, repainted)) <= 1
    assert distance(inpainted, edited[:1]) > 3


def check_video(model):
    fields = {"family": "wan", "fps": 8, "seed": 5, "num_inference_steps": 3}
    job = model.client.videos.create(prompt=PROMPT, size="48x32", seconds="1", extra_body=fields)
    frames, rate = footage(model.client, job)
    assert rate == 8
    # Random weights give noise, of which H.264 keeps the luma but not the colour.
    luma = [0.299, 0.587, 0.114]
    assert psnr(frames @ luma, model.plain(num_frames=9) @ luma) > 30


def test_concurrent_requests_each_get_their_own_image(model):
    requests = [{"seed": 1}, {"seed": 2, "lora": "ink"}, {"seed": 3}]
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda fields: model.served(**fields), requests))
    for fields, result in zip(requests, results, strict=True):
        assert distance(result, model.plain(seed=fields["seed"], adapter=fields.get("lora"))) <= 1


def test_what_the_model_cannot_make_is_a_400_that_names_the_limit(model):
    refusals = [
        ({"size": "50x50"}, "multiples of (8|16)"),
        ({"size": "4096x4096"}, "4194304 pixels"),
        ({"num_inference_steps": ENDLESS + 1}, f"to {ENDLESS}"),
        ({"lora": str(model.folder / "ink.safetensors")}, "this model has: ink, oil-v1.0"),
    ]
    if model.family == "wan":
        refusals.append(({"num_frames": 1001}, "limit is 361"))
    for fields, message in refusals:
        with pytest.raises(openai.BadRequestError, match=message):
            model.served(**fields)


@pytest.mark.parametrize("model", ["flux"], indirect=True)
def test_the_encoder_is_free_while_the_denoiser_works_and_a_disconnect_cancels_the_request(model):
    denoiser = psutil.Process(model.server.pid("denoise"))
    idle = denoiser.cpu_times().user
    connection = HTTPConnection(model.server.url.removeprefix("http://"))
    body = {"family": "flux", "prompt": PROMPT, "size": "32x32", "num_inference_steps": ENDLESS}
    connection.request("POST", "/v1/images/generations", json.dumps(body))
    until(lambda: denoiser.cpu_times().user > idle + 0.5)
    with pytest.raises(openai.BadRequestError, match="stage encode"):
        model.served(size="50x50")

    connection.close()
    assert distance(model.served(), model.plain()) <= 1
    assert model.server.pid("denoise") == denoiser.pid
