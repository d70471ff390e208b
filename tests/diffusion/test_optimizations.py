"""The denoiser's options for speed. The tests of FP8 and of real graphs need a CUDA device."""

from dataclasses import replace
from types import SimpleNamespace

import diffusers
import pytest
import torch

from omnistage_api.engines.diffusion import DenoiserOptions
from omnistage_runtime import EngineConfig
from omnistage_runtime.engines.diffusion import graphed_forward, optimizations
from omnistage_runtime.engines.diffusion.denoiser import Denoiser
from omnistage_runtime.engines.diffusion.group_norm import use_channels_last
from tests.diffusion.plain import distance, psnr
from tests.diffusion.split import PHOTO, SplitPipeline
from tests.speech.driving import loaded

MIN_FP8_PSNR, MIN_KERNELS_PSNR = 25, 35
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def parameters(split):
    return sum(weight.numel() for model in split.denoiser.models for weight in model.parameters())


@pytest.mark.parametrize("family", ["flux", "klein", "wan-i2v"])
def test_fused_projections_give_the_same_image_and_take_no_more_memory(checkpoint, family):
    split, image = SplitPipeline(checkpoint(family)), PHOTO if family == "wan-i2v" else None
    before, size = split.generate(image=image), parameters(split)
    split.denoiser = loaded(Denoiser, split.folder, fuse_projections=True)
    assert any(name.endswith("to_qkv") for name, _ in split.denoiser.models[0].named_modules())
    assert distance(split.generate(image=image), before) <= 1
    assert parameters(split) == size


@pytest.mark.parametrize(
    ("family", "option", "message"),
    [
        ("flux", {"fp8_compute": True}, "needs a GPU with FP8 units"),
        ("flux", {"cuda_graphs": True}, "a CUDA device"),
        ("qwen", {"fuse_projections": True}, "only with FLUX and Wan"),
        ("sd", {"fuse_projections": True}, "only with FLUX and Wan"),
        ("z-image", {"step_cache": 0.1}, "no step cache for ZImage"),
        ("klein", {"step_cache": 0.1}, "no step cache for Flux2"),
        ("flux", {"attention": "quick"}, "must be one of"),
    ],
)
def test_an_option_that_cannot_work_fails_the_start(checkpoint, family, option, message):
    with pytest.raises(ValueError, match=message):
        loaded(Denoiser, checkpoint(family), **option)


def test_options_that_would_drop_an_adapter_are_refused():
    for name in ("fuse_projections", "cuda_graphs"):
        with pytest.raises(ValueError, match=f"{name} does not work with loras"):
            DenoiserOptions(**{name: True}, loras={"ink": {"model": "x"}})


@pytest.mark.parametrize("family", ["kontext", "qwen-edit", "flux2", "z-image", "wan-i2v"])
def test_a_newer_family_warms_up_alone(checkpoint, family, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    denoiser = loaded(Denoiser, checkpoint(family), compile=True)
    denoiser.config.max_concurrency = 2
    spec = denoiser.checkpoint.spec(denoiser.pipelines[denoiser.family.main_mode])
    monkeypatch.setattr(denoiser.checkpoint, "spec", lambda _: replace(spec, size=(32, 32)))
    calls = []
    denoiser.models[0].register_forward_hook(lambda *_: calls.append(1))
    denoiser.warm_up()
    assert len(calls) >= 2


class ReplayingRunner:
    """Stands in for CUDA graphs. As they do, it writes every result to the same tensors."""

    def __init__(self, function, device):
        self.function, self.outputs = function, {}

    def __call__(self, *inputs):
        results = self.function(*inputs)
        outputs = self.outputs.setdefault(tuple(x.shape for x in inputs), results)
        return [output.copy_(result) for output, result in zip(outputs, results, strict=True)]


def test_a_graphs_output_survives_the_second_pass_and_graphs_are_bounded(checkpoint, monkeypatch):
    monkeypatch.setattr(graphed_forward, "CudaGraphRunner", ReplayingRunner)
    monkeypatch.setattr(graphed_forward, "MAX_GRAPHS", 1)
    split = SplitPipeline(checkpoint("flux"))
    model = split.denoiser.models[0]
    model.forward = graphed_forward.GraphedForward(model.forward, model.device)
    guided = {"true_cfg_scale": 3, "negative_prompt": "blur"}
    assert distance(split.generate(**guided), split.plain(**guided)) <= 1
    assert distance(split.generate(size="48x32"), split.plain(width=48)) <= 1
    assert len(model.forward._runner.outputs) == 1


def on_the_gpu(split, **options):
    split.denoiser = Denoiser()
    split.denoiser.config = EngineConfig(
        stage="test", model=str(split.folder), options=options, devices=1
    )
    split.denoiser.load()
    return split.generate(size="256x256", num_inference_steps=8)


@needs_cuda
@pytest.mark.parametrize("family", ["kontext", "klein"])
def test_a_cuda_graph_gives_the_same_image(checkpoint, family):
    split = SplitPipeline(checkpoint(family))
    assert distance(on_the_gpu(split, cuda_graphs=True), on_the_gpu(split)) <= 1


@needs_cuda
@pytest.mark.timeout(600)
@pytest.mark.parametrize("family", ["kontext", "z-image"])
def test_fp8_arithmetic_stays_close_to_bfloat16(checkpoint, family):
    pytest.importorskip("torchao")
    split = SplitPipeline(checkpoint(family))
    fp8 = on_the_gpu(split, fp8_compute=True, compile=True)
    assert any("Float8" in type(x).__name__ for x in split.denoiser.models[0].parameters())
    assert psnr(fp8, on_the_gpu(split)) > MIN_FP8_PSNR


@pytest.mark.parametrize("lacking", [None, "triton", "a compiler", "a new GPU"])
def test_flux_keeps_diffusers_blocks_where_the_kernels_cannot_be_built(monkeypatch, lacking):
    flux = SimpleNamespace(
        denoisers=["transformer"],
        device=torch.device("cuda"),
        dtype=torch.bfloat16,
        class_of=lambda _: diffusers.FluxTransformer2DModel,
        config_of=lambda _: {"attention_head_dim": 128},
    )
    capability = (7, 5) if lacking == "a new GPU" else (9, 0)
    stand_ins = {
        "_builds_kernels": optimizations._builds_kernels.__wrapped__,
        "shutil": SimpleNamespace(which=lambda _: lacking != "a compiler"),
        "importlib": SimpleNamespace(util=SimpleNamespace(find_spec=lambda _: lacking != "triton")),
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(optimizations, name, stand_in)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.delenv("CC", raising=False)
    assert optimizations.runs_on_kernels(DenoiserOptions(), flux) == (lacking is None)


@needs_cuda
@pytest.mark.parametrize("options", [{}, {"fp8": True}, {"step_cache": 0.01}], ids=str)
def test_the_kernels_give_the_image_of_diffusers_own_blocks(checkpoint, options):
    split = SplitPipeline(checkpoint("kontext"))
    stock = on_the_gpu(split, triton_kernels=False, **options)
    assert psnr(on_the_gpu(split, **options), stock) > MIN_KERNELS_PSNR


@needs_cuda
@torch.no_grad()
def test_a_vae_gives_the_same_image_with_channels_last():
    blocks = {
        "down_block_types": ["DownEncoderBlock2D"] * 2,
        "up_block_types": ["UpDecoderBlock2D"] * 2,
    }
    decoder = diffusers.AutoencoderKL(block_out_channels=(64, 128), **blocks).decoder.cuda()
    latents = torch.randn(1, 4, 24, 16, device="cuda") + 3
    expected = decoder(latents)
    use_channels_last(decoder)
    torch.testing.assert_close(decoder(latents), expected, atol=5e-3, rtol=0)
