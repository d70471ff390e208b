"""`diffusers-denoiser`, the second stage: runs the denoising loop, from embeddings to latents."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from msgspec.structs import replace
from PIL import Image

from omnistage_api.engines.diffusion import DENOISER, DenoiserOptions, EncoderOptions
from omnistage_runtime import Chunk, Request, RequestError
from omnistage_runtime.engines.diffusion.batching import DenoisingJob
from omnistage_runtime.engines.diffusion.embeds import blank_embeds, stack_embeds
from omnistage_runtime.engines.diffusion.families import FROM_TEXT
from omnistage_runtime.engines.diffusion.job_queue import BatchingEngine
from omnistage_runtime.engines.diffusion.lora.adapters import LoraAdapters
from omnistage_runtime.engines.diffusion.meta import DiffusionMeta
from omnistage_runtime.engines.diffusion.optimizations import (
    check_optimizations,
    optimize,
    runs_on_kernels,
)
from omnistage_runtime.engines.diffusion.params import GenerationParams, resolve_params
from omnistage_runtime.engines.diffusion.partial_images import (
    CleanLatents,
    for_the_vae,
    partial_steps,
)
from omnistage_runtime.engines.diffusion.references import image_argument
from omnistage_runtime.engines.diffusion.vae import VAE_TENSORS, DenoisingDone, PlaceholderVae

RECOMPILE_LIMIT = 8
"""The compilations allowed per block and adapter. Beyond that, torch runs the block eagerly."""
CLIP_IMAGE_TOKENS = 257


class Denoiser(BatchingEngine, tasks=DENOISER.tasks, params=DENOISER.params):
    def load(self) -> None:
        self.options = DenoiserOptions.model_validate(self.config.options)
        self.checkpoint = checkpoint = self.open_checkpoint(self.options)
        self.family = checkpoint.family
        check_optimizations(self.options, checkpoint)
        self.vae = PlaceholderVae(checkpoint)
        components = checkpoint.load(checkpoint.components_of("denoiser")) | {"vae": self.vae}
        denoisers = {name: components[name] for name in checkpoint.denoisers}
        self.models: list[Any] = list(denoisers.values())
        self.pipelines = {
            mode: checkpoint.pipeline(mode, components) for mode in self.family.pipelines
        }
        self.adapters = LoraAdapters(self.config, self.options.loras, denoisers)
        self.adapters.load_into_denoisers(self.pipelines[self.family.main_mode])
        for model in self.models:
            optimize(model, self.options, checkpoint)
        # The step cache decides for a whole batch, and DPM++ SDE has one seed for a whole batch.
        if not (self.options.step_cache or hasattr(components["scheduler"], "noise_sampler_seed")):
            self.max_batch_pixels = self.options.max_batch_pixels

    def warm_up(self) -> None:
        """Compiles by running two steps at the default size, with no adapter and then with each."""
        options = self.options
        if not (
            options.compile or options.cuda_graphs or runs_on_kernels(options, self.checkpoint)
        ):
            return
        family = self.family
        spec = self.checkpoint.spec(self.pipelines[family.main_mode])
        upload = None if family.main_mode == FROM_TEXT else (*spec.size[::-1], 3)
        fields = {"num_inference_steps": 2}
        resolved = resolve_params(family.task, fields, upload, spec, EncoderOptions())
        config = self.checkpoint.config_of(self.checkpoint.denoisers[0])
        tensors = blank_embeds(family.embeds(config), resolved.guided)
        if config.get("image_dim"):
            tensors["image_embeds"] = torch.ones(1, CLIP_IMAGE_TOKENS, config["image_dim"])
        sizes = (spec.size,) if upload else ()
        runs = [resolved]
        if (
            self.config.max_concurrency > 1
            and self.max_batch_pixels
            and not (upload or family.video)
        ):
            # torch compiles apart for a batch of one, and once for all larger batches.
            side = spec.size[0] // 2 // spec.multiple * spec.multiple
            runs += [] if self.options.static_shapes else [replace(resolved, count=2, width=side)]
        for run in runs:
            meta = DiffusionMeta(
                params=run, encoder_has_lora=True, revised_prompt=None, reference_sizes=sizes
            )
            chunk = Chunk(tensors=tensors, meta=meta.to_dict())
            for params in [{}, *({"lora": name} for name in self.adapters.listed)]:
                request = Request(id="warm-up", task=family.task, params=params)
                list(self.generate(request, iter([chunk])))

    def generate(self, request: Request, inputs: Iterator[Chunk]) -> Iterator[Chunk]:
        for chunk in inputs:
            meta = DiffusionMeta.from_chunk(chunk)
            self._check(request.params.get("lora"), meta.encoder_has_lora, meta.params)
            any_length = self.family.ragged or "prompt_embeds_mask" in chunk.tensors
            for output in self.submit(DenoisingJob(request, meta, chunk.tensors, any_length)):
                yield Chunk(tensors=output.tensors, meta=chunk.meta | output.meta)

    def _check(
        self, adapter: str | None, encoder_has_lora: bool, resolved: GenerationParams
    ) -> None:
        self.adapters.check(adapter)
        if adapter in self.adapters.with_text_weights and not encoder_has_lora:
            raise RequestError(
                f"adapter {adapter} also changes a text encoder: "
                "the manifest must list it in the encoder's `loras` too",
                param="lora",
            )
        if self._needs_cache_context(resolved) and resolved.guided:
            raise RequestError(
                "with step_cache on, this model cannot edit with a true_cfg_scale above 1",
                param="true_cfg_scale",
            )

    def _needs_cache_context(self, resolved: GenerationParams) -> bool:
        """Whether the step cache needs a context that this pipeline does not set itself.

        The context tells the cache which guidance pass is running. From outside the pipeline, only
        one can be set for the whole call, so such a request cannot have a second pass.
        """
        return bool(self.options.step_cache) and resolved.mode in self.family.without_cache_context

    def run_batch(self, jobs: list[DenoisingJob]) -> list[Chunk]:
        first = jobs[0]
        pipeline, arguments = self.pipelines[first.meta.params.mode], self._arguments(jobs)
        clean = CleanLatents(pipeline.scheduler)

        def after_step(_: Any, step: int, timestep: Any, state: dict[str, Any]) -> dict[str, Any]:
            self.report_step(jobs, (step + 1) / pipeline.num_timesteps)
            if step + 1 in partial_steps(first.partial_images, pipeline.num_timesteps):
                latents = for_the_vae(pipeline, arguments, clean.predict(state["latents"]))
                first.outbox.put(Chunk(tensors={"latents": latents}, meta={"partial": True}))
            return {}

        generators = [torch.Generator().manual_seed(job.request.seed) for job in jobs]
        with self._prepared(pipeline, first) as stack:
            if first.partial_images:
                stack.enter_context(clean.watching())
            try:
                pipeline(
                    **arguments,
                    generator=generators if len(jobs) > 1 else generators[0],
                    callback_on_step_end=after_step,
                )
            except DenoisingDone as done:
                results = done.latents.cpu().chunk(len(jobs))
                return [Chunk(tensors={"latents": latents}) for latents in results]
        raise AssertionError(f"{type(pipeline).__name__} never called its VAE")

    @contextmanager
    def _prepared(self, pipeline: Any, job: DenoisingJob) -> Iterator[ExitStack]:
        """Sets the state that a request keeps on the models, the scheduler and the placeholders."""
        self.adapters.activate(job.request.params)
        if hasattr(pipeline.scheduler, "noise_sampler_seed"):  # DPM++ SDE ignores the generator.
            pipeline.scheduler.noise_sampler_seed = job.request.seed
        self.vae.use(job.tensors)
        with ExitStack() as stack:
            stack.callback(pipeline.maybe_free_model_hooks)  # Empties the step cache.
            # Set on the compute thread, because torch keeps this setting per thread.
            if self.options.compile:
                limit = RECOMPILE_LIMIT * (1 + len(self.adapters.listed))
                stack.enter_context(torch._dynamo.config.patch(recompile_limit=limit))
            if self._needs_cache_context(job.meta.params):
                stack.enter_context(self.models[0].cache_context("cond"))
            if "image_embeds" in job.tensors:  # Wan refuses them as an argument beside the image.
                embeds = job.tensors["image_embeds"].to(self.checkpoint.device)
                stack.enter_context(patch.object(pipeline, "encode_image", lambda *_: embeds))
            yield stack

    def _arguments(self, jobs: list[DenoisingJob]) -> dict[str, Any]:
        first = jobs[0]
        resolved, copies = first.meta.params, first.meta.params.count
        arguments = resolved.arguments | self._image_arguments(first)
        if self.family.references.in_prompt:
            arguments["num_images_per_prompt"], copies = copies, 1
        for name in first.tensors:
            if not name.startswith((*VAE_TENSORS, "mask", "image_embeds")):
                rows = [self._on_device(job.tensors[name][0]) for job in jobs] * copies
                arguments[name] = stack_embeds(rows, self.family.ragged)
        return arguments

    def _image_arguments(self, job: DenoisingJob) -> dict[str, Any]:
        """Returns the size, image and mask arguments for the pipeline.

        The images are blank: the encoder has already encoded the real ones, so the pipeline uses
        only their sizes. One-bit images are the quickest for it to resize.
        """
        resolved = job.meta.params
        arguments: dict[str, Any] = {"width": resolved.width, "height": resolved.height}
        if resolved.mode == "reference":
            blanks = [Image.new("1", size) for size in job.meta.reference_sizes]
            arguments["image"] = image_argument(blanks)
        elif resolved.mode != FROM_TEXT:
            arguments["image"] = Image.new("RGB", (resolved.width, resolved.height))
        if resolved.mode == "inpaint":
            arguments["mask_image"] = Image.fromarray(job.tensors["mask"])
        return arguments

    def _on_device(self, embeds: torch.Tensor) -> torch.Tensor:
        dtype = self.checkpoint.dtype if embeds.is_floating_point() else embeds.dtype
        return embeds.to(self.checkpoint.device, dtype)
