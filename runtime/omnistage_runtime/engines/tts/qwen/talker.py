"""`qwen-tts-talker`: text in, whole or as it is written; frames of codes out."""

from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing
from dataclasses import replace

import numpy as np
from transformers import Qwen2Tokenizer

from omnistage_api.engines.qwen_tts import TALKER, TtsTalkerOptions
from omnistage_runtime import Audio, Chunk, Engine, Request, RequestError
from omnistage_runtime.engines.tts.phrases import phrases
from omnistage_runtime.engines.tts.qwen import cloning
from omnistage_runtime.engines.tts.qwen.checkpoint import FRAMES_PER_SECOND, TtsCheckpoint
from omnistage_runtime.engines.tts.qwen.params import (
    AUTO,
    LANGUAGE_TAGS,
    Language,
    VoiceParams,
    find_language,
    language_code,
    speaker_code,
    voice_names,
)
from omnistage_runtime.engines.tts.qwen.passages import PassageReader
from omnistage_runtime.engines.tts.qwen.prompt import PromptBuilder, SpeechExample, Style
from omnistage_runtime.engines.tts.qwen.reading import Reading, TalkerParts
from omnistage_runtime.engines.tts.qwen.sequence import PassageSequence
from omnistage_runtime.engines.tts.qwen.talker_model import TtsTalkerModel
from omnistage_runtime.inference.overload import has_deadlines
from omnistage_runtime.inference.paged.scheduler import Scheduler
from omnistage_runtime.inference.params import read_params
from omnistage_runtime.inference.speech.vocoder import SAMPLE_RATE

WORKING_BYTES = 2**30
"""For the graphs and their activations."""


class TtsTalker(Engine, tasks=TALKER.tasks, params=TALKER.params, resumes=True, streams_input=True):
    def load(self) -> None:
        self._options = options = TtsTalkerOptions(**self.config.options)
        checkpoint = TtsCheckpoint(self.config, options)
        self._model_config = config = checkpoint.config
        self.config.voices = voice_names(config.talker_config, options.voice)
        self._default_language = find_language(config.talker_config, options.language)
        model = TtsTalkerModel(checkpoint, options)
        self._cloner = cloning.VoiceCloner(checkpoint) if config.tts_model_type == "base" else None
        self.config.unsupported_params = [
            *(() if self._cloner else ("ref_audio", "ref_text")),
            *(() if config.follows_instructions else ("instructions",)),
        ]
        self.scheduler = Scheduler(
            model,
            checkpoint.acceleration,
            self.config,
            options.context_tokens,
            options.cache_fraction,
        )
        prompts = PromptBuilder(config, Qwen2Tokenizer.from_pretrained(checkpoint.folder))
        self.parts = TalkerParts(self.scheduler, prompts, model.format, options.max_frames)
        self.seconds_per_step = 1 / FRAMES_PER_SECOND if has_deadlines(checkpoint.device) else None
        self.config.working_bytes = WORKING_BYTES + (cloning.WORKING_BYTES if self._cloner else 0)
        self._text_threads = ThreadPoolExecutor(self.config.max_concurrency, "text")

    async def warm_up(self) -> None:
        self.scheduler.allocate()
        for tag in LANGUAGE_TAGS.values():
            list(phrases(["1 km, $2"], tag))  # Loads the language's rules.
        if self._cloner:
            silence = Audio(np.zeros(SAMPLE_RATE, np.float32), SAMPLE_RATE)
            await self._cloner.clone(silence, "", with_frames=True)
        prompt = self.parts.prompts.build(Style(), [], text_first=True)
        sequence = PassageSequence(Request(id="warm-up"), self.parts.format, prompt, 0, 2)
        sequence.end_text()
        await self.scheduler.warm_up(sequence)

    async def generate(
        self, request: Request, inputs: AsyncIterator[Chunk]
    ) -> AsyncIterator[Chunk]:
        defaults = {"voice": self.config.voices[0], "instructions": self._options.instructions}
        params = read_params(VoiceParams, request.params, **defaults)
        language = self._language(params, request)
        style = await self._style(params, language, request.tenant)
        seconds_per_step = self.seconds_per_step and self.seconds_per_step / params.speed
        with closing(PassageReader(inputs, language.tag, self._text_threads)) as reader:
            reading = Reading(self.parts, request, reader, style, seconds_per_step)
            async with aclosing(reading.chunks()) as chunks:
                async for chunk in chunks:
                    yield chunk

    def _language(self, params: VoiceParams, request: Request) -> Language:
        """In a chat, `language` is that of the question, which the talker need not know."""
        if params.language is None:
            return self._default_language
        try:
            return find_language(self._model_config.talker_config, params.language)
        except RequestError:
            if request.task == "speech":
                raise
            return AUTO

    async def _style(self, params: VoiceParams, language: Language, tenant: str) -> Style:
        config = self._model_config
        style = Style(
            instructions=params.instructions if config.follows_instructions else "",
            language_code=language_code(config.talker_config, language, params.voice),
        )
        if params.ref_audio is None:
            return replace(style, speaker_code=speaker_code(config.talker_config, params.voice))
        if self._cloner is None:
            raise RequestError(
                f"{self.config.model} cannot clone a voice: that needs a Base checkpoint",
                param="ref_audio",
            )
        words = self.parts.prompts.tokenize(params.ref_text.strip())
        voice = await self._cloner.clone(params.ref_audio, tenant, with_frames=bool(words))
        example = SpeechExample(words, voice.frames)
        return replace(style, speaker_vector=voice.speaker, example=example)
