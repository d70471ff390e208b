"""A diffusers pipeline in three pods."""

from e2e.manifests import ONE_MASTER, omnimodel
from tests.diffusion.checkpoints import build
from tests.diffusion.client import pictures
from tests.diffusion.plain import distance, plain


def test_three_pods_draw_what_the_plain_pipeline_draws(deploy, cluster, tmp_path):
    folder = build("flux", tmp_path)
    model = deploy(
        omnimodel(
            {"name": "encode", "engine": "diffusers-encoder"},
            {"name": "denoise", "engine": "diffusers-denoiser"},
            {"name": "decode", "engine": "diffusers-decoder"},
            model=cluster.share(folder, "flux-tiny"),
            master=ONE_MASTER,
        )
    )
    assert len(model.pods()) == 3

    fields = {"seed": 5, "num_inference_steps": 3}
    drawn = model.client.images.generate(
        model=model.name, prompt="a fox", size="48x32", extra_body=fields
    )
    expected = plain(folder, prompt="a fox", width=48, height=32, **fields)
    assert distance(pictures(drawn), expected) <= 1
