"""`diffusers-encoder`, the first stage: resolves parameters, and encodes prompts and images."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray
from PIL import Image

from omnistage_api.engines.diffusion import ENCODER, EncoderOptions
from omnistage_runtime import Chunk, Request
from omnistage_runtime.engines.diffusion.base import DiffusionEngine
from omnistage_runtime.engines.diffusion.embeds import blank_embeds
from omnistage_runtime.engines.diffusion.families import FROM_TEXT
from omnistage_runtime.engines.diffusion.lora.adapters import LoraAdapters
from omnistage_runtime.engines.diffusion.masks import pack_overlay, resize_upload
from omnistage_runtime.engines.diffusion.meta import DiffusionMeta
from omnistage_runtime.engines.diffusion.params import (
    GenerationParams,
    check_uploads,
    resolve_params,
)
from omnistage_runtime.engines.diffusion.processors import mark_image_tokens
from omnistage_runtime.engines.diffusion.references import (
    PlaceholderDenoiser,
    Recording,
    record,
    resize,
    side_by_side,
    unstretched_size,
)
from omnistage_runtime.engines.diffusion.vae import (
    PlaceholderVae,
    keep_only,
    statistics_of,
    tiled_if_needed,
)


class DiffusionEncoder(DiffusionEngine, tasks=ENCODER.tasks, params=ENCODER.params):
    def load(self) -> None:
        self.options = EncoderOptions.model_validate(self.config.options)
        checkpoint = self.open_checkpoint(self.options)
        self.device, self.dtype = checkpoint.device, checkpoint.dtype
        self.family = checkpoint.family
        components = checkpoint.load(checkpoint.components_of("encoder"))
        if "vae" in components:
            keep_only(components["vae"], "encoder")
        self.pipeline = checkpoint.pipeline(
            self.family.main_mode, {"vae": PlaceholderVae(checkpoint)} | components
        )
        if "reference" in self.family.pipelines:
            others = {name: PlaceholderDenoiser(checkpoint, name) for name in checkpoint.denoisers}
            self.reference_pipeline = checkpoint.pipeline(
                "reference", components | others | {"scheduler": checkpoint.new_scheduler()}
            )
        if self.family.references.in_prompt:
            mark_image_tokens(self.pipeline.text_encoder)
        self.spec = checkpoint.spec(self.pipeline)
        self.embed_shapes = self.family.embeds(checkpoint.config_of(checkpoint.denoisers[0]))
        self.max_sequence_length = self._max_sequence_length()
        encoders = {name: components[name] for name in checkpoint.components_named("text_encoder")}
        self.adapters = LoraAdapters(self.config, self.options.loras, encoders)
        self.adapters.load_into_text_encoders()
        self.pipeline.to(self.device)

    def _max_sequence_length(self) -> int | None:
        """Returns None for a model with only CLIP, whose length is fixed."""
        default: int | None = self.spec.defaults[self.family.main_mode].get("max_sequence_length")
        # Wan 2.1 finds an image's tokens by counting 512 back from the end of the text.
        fixed = default is None or getattr(self.pipeline, "image_encoder", None) is not None
        if self.options.max_sequence_length and fixed:
            raise ValueError(
                "this model reads a fixed number of tokens: remove max_sequence_length"
            )
        return self.options.max_sequence_length or default

    def warm_up(self) -> None:
        """Also fails the start if the stage's `defaults` option does not suit the model."""
        request, chunks = Request(id="warm-up", task=self.family.task), [Chunk(text="a picture")]
        if self.family.main_mode != FROM_TEXT:
            chunks.append(Chunk(image=np.zeros((64, 64, 3), np.uint8)))
            if self.family.video:
                request.params["num_frames"] = 1
        list(self.generate(request, iter(chunks)))

    def generate(self, request: Request, inputs: Iterator[Chunk]) -> Iterator[Chunk]:
        chunks = list(inputs)
        prompt = "".join(chunk.text for chunk in chunks)
        uploads = [chunk.image for chunk in chunks if chunk.image is not None]
        resolved = self._resolve(request, uploads[0].shape if uploads else None)
        check_uploads([upload.shape for upload in uploads], self.family)
        if len(uploads) > 1 and self.family.references.joined:
            uploads = [side_by_side(uploads)]
        yield self.run_serially(request, lambda: self._encode(request, prompt, uploads, resolved))

    def _resolve(self, request: Request, upload: tuple[int, ...] | None) -> GenerationParams:
        return resolve_params(request.task, request.params, upload, self.spec, self.options)

    def _encode(
        self,
        request: Request,
        prompt: str,
        uploads: list[NDArray[np.uint8]],
        resolved: GenerationParams,
    ) -> Chunk:
        self.adapters.activate(request.params)
        tensors: dict[str, Any] = statistics_of(self.pipeline.vae)
        images, overlay, sizes = None, None, []
        if resolved.mode == "reference":
            recording, resolved = self._encode_references(request, uploads, resolved)
            tensors |= recording.tensors
            images, sizes = recording.prompt_images, recording.upload_sizes
        elif uploads:
            tensors["posterior"] = self._encode_image(uploads[0], resolved)
            if resolved.mode == "inpaint":
                resized = resize_upload(uploads[0], resolved.width, resolved.height)
                tensors["mask"], overlay = 255 - resized[..., 3], pack_overlay(resized)
        embeds = self._encode_prompts(prompt, resolved, images)
        meta = DiffusionMeta(
            params=resolved,
            encoder_has_lora=request.params.get("lora") in self.adapters.listed,
            revised_prompt=self._truncated_prompt(prompt),
            overlay=overlay,
            reference_sizes=tuple(sizes),
        )
        return Chunk(tensors={k: x.cpu() for k, x in embeds.items()} | tensors, meta=meta.to_dict())

    def _encode_references(
        self, request: Request, uploads: list[NDArray[np.uint8]], resolved: GenerationParams
    ) -> tuple[Recording, GenerationParams]:
        """Also resolves the request again: an edit takes the size at which the model sees it."""
        references, recording = self.family.references, self._record(request, uploads, resolved)
        if self.family.video:
            return recording, resolved
        seen, more = recording.shapes[references.shape_from], {}
        if references.resize_argument and (
            size := unstretched_size(uploads[0].shape, seen, self.spec.multiple)
        ):
            more = {references.resize_argument: False}
            recording = self._record(request, [resize(uploads[0], size)], resolved, **more)
            [seen] = recording.shapes
        resolved = self._resolve(request, seen)
        return recording, replace(resolved, arguments=resolved.arguments | more)

    def _record(
        self,
        request: Request,
        uploads: list[NDArray[np.uint8]],
        resolved: GenerationParams,
        **more: Any,
    ) -> Recording:
        """The embeddings are stand-ins, because the real ones may depend on the resized images."""
        embeds = blank_embeds(self.embed_shapes, resolved.guided)
        arguments: dict[str, Any] = {k: x.to(self.device, self.dtype) for k, x in embeds.items()}
        arguments |= resolved.arguments | {"width": resolved.width, "height": resolved.height}
        encoder = self.pipeline.vae.encoder
        with encoder.register_forward_hook(lambda *_: self.report_progress(request, 0)):
            return record(self.reference_pipeline, uploads, arguments | more)

    def _encode_prompts(
        self, prompt: str, resolved: GenerationParams, images: Any
    ) -> dict[str, Any]:
        positives = list(self.embed_shapes)
        negatives = [f"negative_{name}" for name in positives]
        if self.family.guidance == "batched":
            names = [name for pair in zip(positives, negatives, strict=True) for name in pair]
            both = self._embed(
                prompt,
                negative_prompt=resolved.negative_prompt,
                do_classifier_free_guidance=resolved.guided,
            )
            if self.family.ragged:
                both = [torch.stack(each) if each else None for each in both]
            return {name: x for name, x in zip(names, both, strict=True) if x is not None}
        seen = {} if images is None else {"image": images}
        tensors = _with_masks(positives, self._embed(prompt, **seen))
        if resolved.guided:
            tensors |= _with_masks(negatives, self._embed(resolved.negative_prompt or "", **seen))
        return tensors

    def _embed(self, prompt: str, **more: Any) -> Any:
        if self.max_sequence_length:
            more["max_sequence_length"] = self.max_sequence_length
        if not self.family.ragged:
            more["num_videos_per_prompt" if self.family.video else "num_images_per_prompt"] = 1
        if self.family.references.in_prompt:
            # The processor would look for an image or a video to put in place of each such token.
            prompt, processor = self._truncated_prompt(prompt) or prompt, self.pipeline.processor
            prompt = prompt.replace(processor.image_token, " ").replace(processor.video_token, " ")
        return self.pipeline.encode_prompt(prompt=prompt, device=self.device, **more)

    def _truncated_prompt(self, prompt: str) -> str | None:
        """Returns the part of the prompt that the text encoder reads, or None if it reads all."""
        tokenizer = getattr(self.pipeline, self.family.tokenizer)
        limit = self.max_sequence_length or tokenizer.model_max_length
        max_tokens = limit - self._template_tokens(tokenizer)
        if max_tokens < 1:
            raise ValueError(f"a max_sequence_length of {limit} leaves no room for a prompt")
        spans = tokenizer(
            prompt, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        ).offset_mapping
        return prompt[: spans[max_tokens - 1][1]] if len(spans) > max_tokens else None

    def _template_tokens(self, tokenizer: Any) -> int:
        """Counts the tokens that take room from a prompt. A chat template's end is cut first."""
        if not self.family.chat_template:
            return int(tokenizer.num_special_tokens_to_add())
        turns = {"system": getattr(self.pipeline, "system_message", None), "user": "\0"}
        messages = [{"role": role, "content": text} for role, text in turns.items() if text]
        start, _, _ = tokenizer.apply_chat_template(messages, tokenize=False).partition("\0")
        return len(tokenizer(start, add_special_tokens=False).input_ids)

    def _encode_image(self, upload: NDArray[np.uint8], resolved: GenerationParams) -> Any:
        """Returns the parameters of the image's latent distribution.

        The denoiser samples the latents, so that all of a request's noise comes from one generator,
        as in the unsplit pipeline.
        """
        vae = self.pipeline.vae
        pixels = self.pipeline.image_processor.preprocess(
            Image.fromarray(upload[..., :3]), height=resolved.height, width=resolved.width
        ).to(self.device, vae.dtype)
        # A video VAE takes an image as a single frame. "temperal" is how diffusers spells it.
        if "temperal_downsample" in vae.config:
            pixels = pixels.unsqueeze(2)
        return tiled_if_needed(vae, lambda: vae.encode(pixels).latent_dist.parameters.cpu())


def _with_masks(names: list[str], outputs: tuple[Any, ...]) -> dict[str, Any]:
    """Names the outputs of `encode_prompt`, and fills in a missing attention mask.

    diffusers returns None for a mask of all ones, but warns when the pipeline is given None.
    """
    full_mask = torch.ones(outputs[0].shape[:2], dtype=torch.long)
    return {name: full_mask if x is None else x for name, x in zip(names, outputs, strict=False)}
