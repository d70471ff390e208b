"""`qwen-tts-code2wav`: the talker's frames in; speech out."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing

import numpy as np
import xxhash

from omnistage_api.engines.qwen import Code2WavOptions
from omnistage_api.engines.qwen_tts import CODE2WAV
from omnistage_runtime import Audio, Chunk, Request
from omnistage_runtime.engines.tts.qwen.checkpoint import TtsCheckpoint
from omnistage_runtime.engines.tts.qwen.handover import CodesMeta
from omnistage_runtime.engines.tts.qwen.vocoder import TtsVocoder
from omnistage_runtime.engines.tts.tempo import SpeedParams, TempoFilter
from omnistage_runtime.inference.encoder_cache import EncoderCache
from omnistage_runtime.inference.params import read_params
from omnistage_runtime.inference.speech.vocoder import SAMPLE_RATE, Stream
from omnistage_runtime.inference.speech.vocoder_engine import VocodedMeta, VocoderEngine

VOICE_CACHE_BYTES = 256 * 2**20
"""For the vocoder's state at the end of recent clips. Each takes about 3.5 MiB in bfloat16."""


class TtsCode2Wav(VocoderEngine, tasks=CODE2WAV.tasks, params=CODE2WAV.params):
    def load(self) -> None:
        options = Code2WavOptions(**self.config.options)
        checkpoint = TtsCheckpoint(self.config, options)
        self.serve_with(TtsVocoder(checkpoint), checkpoint.device, options)
        self._voice_states = EncoderCache(VOICE_CACHE_BYTES)
        if checkpoint.config.tts_model_type == "base":
            self.config.working_bytes += VOICE_CACHE_BYTES

    def add_frames(self, stream: Stream, chunk: Chunk) -> None:
        meta = CodesMeta.from_chunk(chunk)
        stream.codes += meta.codes
        stream.cut_off = meta.cut_off
        if meta.passage is None:
            stream.reference_frames = len(stream.codes)

    async def decode_reference(self, stream: Stream, tenant: str) -> None:
        key = tenant, xxhash.xxh3_128_digest(np.array(stream.codes).data)
        if (state := self._voice_states.get(key)) is not None:
            stream.state, stream.position = state, stream.reference_frames
            return
        await super().decode_reference(stream, tenant)
        if key not in self._voice_states:
            self._voice_states.put(key, stream.state)

    async def generate(
        self, request: Request, inputs: AsyncIterator[Chunk]
    ) -> AsyncIterator[Chunk]:
        speed = read_params(SpeedParams, request.params).speed
        chunks = self.vocode_stream(request, inputs, speed)
        async with aclosing(chunks if speed == 1 else _at_speed(chunks, speed)) as output:
            async for chunk in output:
                yield chunk


async def _at_speed(chunks: AsyncGenerator[Chunk], speed: float) -> AsyncGenerator[Chunk]:
    """The model has no control of its pace. The filter holds back some tens of milliseconds."""
    tempo, frames = TempoFilter(SAMPLE_RATE, speed), None
    async with aclosing(chunks):
        async for chunk in chunks:
            assert chunk.audio is not None
            samples = await asyncio.to_thread(tempo.add, chunk.audio.samples)
            frames = VocodedMeta.from_chunk(chunk).frames
            yield Chunk(audio=Audio(samples, SAMPLE_RATE), meta=chunk.meta)
    if frames is not None:
        meta = VocodedMeta(frames=frames).to_dict()
        yield Chunk(audio=Audio(tempo.finish(), SAMPLE_RATE), meta=meta)
