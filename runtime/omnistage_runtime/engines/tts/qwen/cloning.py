"""Derives what the talker needs to clone a voice from a clip: a speaker vector, and its frames."""

import asyncio
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from weakref import WeakValueDictionary

import numpy as np
import soxr
import torch
import xxhash
from torch import Tensor
from torch.nn import functional
from transformers.audio_utils import mel_filter_bank
from transformers.models.qwen2_5_omni.modeling_qwen2_5_omni import ECAPA_TimeDelayNet

from omnistage_runtime import Audio
from omnistage_runtime.engines.tts.qwen.checkpoint import TtsCheckpoint
from omnistage_runtime.engines.tts.qwen.codec_encoder import CodecEncoder
from omnistage_runtime.inference.encoder_cache import EncoderCache
from omnistage_runtime.inference.speech.vocoder import SAMPLE_RATE

FFT_SAMPLES, HOP_SAMPLES = 1024, 256
CACHE_BYTES = 64 * 2**20
"""In host memory. A voice with a clip of ten seconds takes 24 KiB."""
WORKING_BYTES = 2**30
"""For the encoders' activations on the longest clip."""


@dataclass(frozen=True)
class ClonedVoice:
    speaker: Tensor
    """It takes the place of a built-in speaker's embedding."""
    frames: list[list[int]]


class VoiceCloner:
    """The encoders run in float32, since a rounded vector would be given another code."""

    def __init__(self, checkpoint: TtsCheckpoint) -> None:
        self._device = checkpoint.device
        speaker_config = checkpoint.config.speaker_encoder_config
        weights = replace(checkpoint.weights("speaker_encoder"), dtype=torch.float32)
        with self._device:
            self._speaker_encoder = weights.fill(ECAPA_TimeDelayNet(speaker_config))
        self._codec = CodecEncoder(
            replace(checkpoint.codec_weights("encoder"), dtype=torch.float32),
            checkpoint.codec.encoder_config,
            checkpoint.config.talker_config.num_code_groups,
        )
        filters = mel_filter_bank(
            *(FFT_SAMPLES // 2 + 1, speaker_config.mel_dim, 0, SAMPLE_RATE / 2, SAMPLE_RATE),
            norm="slaney",
            mel_scale="slaney",
        )
        self._mel_filters = torch.tensor(filters, dtype=torch.float32, device=self._device)
        self._cache = EncoderCache(CACHE_BYTES)
        self._locks: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="cloner")

    async def clone(self, clip: Audio, tenant: str, *, with_frames: bool) -> ClonedVoice:
        """A voice that is cached never waits behind one that must be encoded."""
        samples = np.ascontiguousarray(clip.samples)
        digest = xxhash.xxh3_128_digest(samples.data, seed=clip.rate)
        speaker = await self._derive((tenant, digest, "speaker"), self._speaker, clip)
        if not with_frames:
            return ClonedVoice(speaker, [])
        frames = await self._derive((tenant, digest, "frames"), self._frames, clip)
        return ClonedVoice(speaker, frames.tolist())

    async def _derive(
        self, key: Hashable, encode: Callable[[Audio], Tensor], clip: Audio
    ) -> Tensor:
        """Requests that bring the same new voice at once wait for the first one to encode it.

        A request that is cancelled takes its clip out of the thread's queue.
        """
        if (found := self._cache.get(key)) is not None:
            return found
        async with self._locks.setdefault(key, asyncio.Lock()):
            if (found := self._cache.get(key)) is None:
                found = await asyncio.get_running_loop().run_in_executor(self._thread, encode, clip)
                self._cache.put(key, found)
        return found

    def _samples(self, clip: Audio) -> Tensor:
        samples = clip.samples
        if clip.rate != SAMPLE_RATE:
            samples = soxr.resample(samples, clip.rate, SAMPLE_RATE)
        return torch.tensor(samples, device=self._device)[None]

    def _speaker(self, clip: Audio) -> Tensor:
        margin = (FFT_SAMPLES - HOP_SAMPLES) // 2
        padded = functional.pad(self._samples(clip), (margin, margin), mode="reflect")
        window = torch.hann_window(FFT_SAMPLES, device=self._device)
        spectrum = padded.stft(
            FFT_SAMPLES, HOP_SAMPLES, window=window, center=False, return_complex=True
        )
        magnitudes = (torch.view_as_real(spectrum).square().sum(-1) + 1e-9).sqrt()
        mels = (magnitudes.mT @ self._mel_filters).clamp(min=1e-5).log()
        speaker: Tensor = self._speaker_encoder(mels)[0].cpu()
        return speaker

    def _frames(self, clip: Audio) -> Tensor:
        return self._codec(self._samples(clip)).cpu()
