"""Transcribes one window with Whisper: its language, temperature fallback, segments and words.

transformers' `generate` is not used, because it encodes the audio a second time to detect the
language, samples from the global generator, does not report how much of the window it consumed,
and cannot take a window into a batch that is running.
"""

import asyncio
import dataclasses
import zlib
from collections.abc import Callable, Sequence
from itertools import islice, pairwise
from statistics import fmean
from typing import Any

import numpy as np
from msgspec.structs import replace

from omnistage_runtime import EngineConfig, RequestError, Segment, Word
from omnistage_runtime.engines.asr.jobs import JobQueue
from omnistage_runtime.engines.asr.languages import LIKELY, challenger
from omnistage_runtime.engines.asr.recognizer import DecodeOptions, Recognizer, WindowResult
from omnistage_runtime.engines.asr.silence import speech_follows
from omnistage_runtime.engines.asr.whisper.alignment import alignment_heads, first_frames
from omnistage_runtime.engines.asr.whisper.decoder import DecodeJob, Generation, Hypothesis
from omnistage_runtime.engines.asr.whisper.encoder import Encoding
from omnistage_runtime.engines.asr.whisper.network import WhisperNetwork
from omnistage_runtime.engines.asr.whisper.runner import (
    AlignJob,
    EncodeJob,
    WhisperRunner,
)
from omnistage_runtime.engines.asr.whisper.vocabulary import Vocabulary
from omnistage_runtime.engines.asr.words import (
    Token,
    fit_to_speech,
    group_words,
    logprobs_of,
    text_of,
)
from omnistage_runtime.media.language_codes import language_code

TIMESTAMP_SECONDS = 0.02
"""The time between two consecutive timestamp tokens, and between two of the encoder's frames."""
DETECTION_PADDING_SECONDS = 1
ATTENTION_LAG_SECONDS = 0.06
"""Attention moves on to a word about this long after the word begins."""
# These four are Whisper's usual settings for long audio.
FALLBACK_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
COMPRESSION_RATIO_THRESHOLD = 2.4
NO_SPEECH_THRESHOLD = 0.6
LOGPROB_THRESHOLD = -1.0
LIVE_TOKENS_PER_SECOND = 30
"""No speech needs more. The limit ends a pass quickly if the model loops on a cut-off word."""
LIVE_RESERVED_TOKENS = 100
PARTIAL_PADDING_SECONDS, PARTIAL_MIN_SECONDS = 3, 15
"""Padded to only 10 seconds, a short sentence is often transcribed twice."""
UNSURE_PROBABILITY, UNSURE_SECONDS = 0.7, 3
"""Captions wait for up to this much audio while no language reaches this probability."""

TimedTokens = tuple[float, float, list[Token]]


class WhisperRecognizer(Recognizer):
    def __init__(
        self, model: Any, processor: Any, config: EngineConfig, on_step: Callable[[], None]
    ) -> None:
        self._network = network = WhisperNetwork(model, processor.feature_extractor)
        self._vocabulary = vocabulary = Vocabulary(model, processor.tokenizer)
        self._max_tokens: int = model.config.max_target_positions
        self._max_frames = network.window_samples // network.frame_samples
        heads = alignment_heads(
            getattr(model.generation_config, "alignment_heads", None),
            model.config.decoder_layers,
            model.config.decoder_attention_heads,
        )
        runner = WhisperRunner(network, processor.feature_extractor, vocabulary, heads, config)
        self._jobs = JobQueue(runner.step, on_step)
        self.rate = processor.feature_extractor.sampling_rate
        self.multilingual = bool(vocabulary.languages)
        self.approximates_partial = network.device.type == "cpu"

    def validate(self, decoding: DecodeOptions) -> tuple[DecodeOptions, set[str]]:
        known = list(self._vocabulary.languages) or ["en"]
        choices = tuple(code for code in known if code in map(language_code, decoding.languages))
        ignored = {"languages"} if decoding.language or not choices else set()
        code = None
        if language := decoding.language or (None if choices else self._vocabulary.own_language):
            if (code := language_code(language)) not in known:
                raise RequestError(
                    f"language {language[:100]!r} is not one of this model's: {', '.join(known)}",
                    param="language",
                )
        elif len(choices) == 1:
            code = choices[0]
        return decoding.model_copy(update={"language": code, "languages": choices}), ignored

    async def warm_up(self, decoding: DecodeOptions) -> None:
        """Runs each kind of pass, since `transcribe` may stop early on silence."""
        silence = np.zeros(self.rate, np.float32)
        encoding = await self._jobs.run(EncodeJob(silence, self._max_frames, 0))
        prefix = [self._vocabulary.start, self._vocabulary.no_timestamps]
        generation = Generation(
            prefix=prefix, max_length=4, timestamps=False, temperature=0, seed=0
        )
        await self._jobs.run(DecodeJob(encoding.frames, generation, 0))
        await self._jobs.run(AlignJob(encoding.frames, prefix, 50, 0))

    async def detect_language(
        self, samples: np.ndarray, decoding: DecodeOptions
    ) -> dict[str, float]:
        """Runs the encoder on the audio's own length, and not on 30 seconds.

        That is a little less accurate, and a window's stretches together cost about one pass.
        """
        frames = self._frames(len(samples) + DETECTION_PADDING_SECONDS * self.rate)
        encoding = await self._jobs.run(EncodeJob(samples, frames, decoding.delay))
        return self._language_probabilities(encoding, decoding.languages)

    async def transcribe(
        self,
        samples: np.ndarray,
        decoding: DecodeOptions,
        previous: str | None = None,
        spoken: Sequence[Word] = (),
    ) -> WindowResult:
        seconds = len(samples) / self.rate
        job = EncodeJob(samples, self._encoder_frames(seconds, decoding), decoding.delay)
        encoding = await self._jobs.run(job)
        forced = self._vocabulary.encode("".join(word.word for word in spoken))
        forced = forced[LIVE_RESERVED_TOKENS - self._max_tokens :]
        new_seconds = max(0, seconds - (spoken[-1].end if spoken else 0))
        budget = int(LIVE_TOKENS_PER_SECOND * (new_seconds + 0.5)) if decoding.live else None
        hypotheses = {
            language: hypothesis
            for language in self._candidates(encoding, samples, decoding, previous)
            if (hypothesis := await self._decode(encoding, decoding, language, forced, budget))
        }
        if not hypotheses:
            return WindowResult([], seconds)
        # The sum is compared, since a script of many tokens per letter has a high average.
        language = max(hypotheses, key=lambda each: hypotheses[each].logprob)
        parts, consumed = self._split(hypotheses[language], samples)
        segments = [
            Segment(
                start,
                end,
                text_of(tokens),
                tokens=[token.id for token in tokens],
                avg_logprob=fmean(token.logprob for token in tokens),
                no_speech_prob=encoding.no_speech,
                temperature=hypotheses[language].temperature,
            )
            for start, end, tokens in parts
        ]
        tokens = [token for *_, part in parts for token in part]
        if decoding.word_timestamps and tokens:
            prefix = [*self._task(decoding, language), self._vocabulary.no_timestamps, *forced]
            heard = samples[: round(consumed * self.rate)]
            ids, frames = prefix + [token.id for token in tokens], self._frames(len(heard))
            attention = await self._jobs.run(AlignJob(encoding.frames, ids, frames, decoding.delay))
            attention = attention[len(prefix) - len(forced) - 1 :]
            segments = await asyncio.to_thread(self._with_words, segments, tokens, attention, heard)
        logprobs = logprobs_of(tokens) if decoding.token_logprobs else []
        return WindowResult(segments, consumed, language, logprobs)

    def _frames(self, samples: int) -> int:
        return min(self._max_frames, max(1, samples // self._network.frame_samples))

    def _encoder_frames(self, seconds: float, decoding: DecodeOptions) -> int:
        """Whisper was trained on audio padded to 30 seconds, and is most accurate on that.

        A CPU is too slow to encode so much twice a second, so captions' passes pad less.
        """
        if not (decoding.partial and self.approximates_partial):
            return self._max_frames
        padded = max(PARTIAL_MIN_SECONDS, seconds + PARTIAL_PADDING_SECONDS)
        return self._frames(int(padded * self.rate))

    def _language_probabilities(
        self, encoding: Encoding, choices: Sequence[str] = ()
    ) -> dict[str, float]:
        codes = list(self._vocabulary.languages)
        if not codes:
            return {"en": 1}
        logits = encoding.language_logits[[codes.index(code) for code in choices] or slice(None)]
        odds = np.exp(logits - logits.max())
        return dict(zip(choices or codes, (odds / odds.sum()).tolist(), strict=True))

    def _candidates(
        self, encoding: Encoding, samples: np.ndarray, decoding: DecodeOptions, previous: str | None
    ) -> list[str]:
        """Returns the languages to decode in. When there are two, the likelier text wins."""
        # Skips a click or a cough, which Whisper would transcribe as "you".
        unlike_any = max(self._language_probabilities(encoding).values()) < 0.5
        if encoding.no_speech > NO_SPEECH_THRESHOLD and unlike_any:
            return []
        if decoding.language:
            return [decoding.language]
        probabilities = self._language_probabilities(encoding, decoding.languages)
        language = previous or max(probabilities, key=probabilities.__getitem__)
        just_begun = decoding.partial and not previous and len(samples) < UNSURE_SECONDS * self.rate
        if just_begun and probabilities[language] < UNSURE_PROBABILITY:
            return []
        if new := challenger(samples, self.rate, probabilities, language):
            return [new] if probabilities[new] >= LIKELY else [language, new]
        return [language]

    async def _decode(
        self,
        encoding: Encoding,
        decoding: DecodeOptions,
        language: str,
        forced: list[int],
        budget: int | None,
    ) -> Hypothesis | None:
        """Raises the temperature while the text repeats itself. None means there is no speech."""
        prefix = self._prefix(decoding, language, forced)
        fallbacks = [each for each in FALLBACK_TEMPERATURES if each > decoding.temperature]
        for temperature in (decoding.temperature, *fallbacks):
            generation = Generation(
                prefix=prefix,
                max_length=min(self._max_tokens, len(prefix) + (budget or self._max_tokens)),
                timestamps=decoding.timestamps,
                temperature=temperature,
                seed=decoding.seed,
            )
            hypothesis = await self._jobs.run(
                DecodeJob(encoding.frames, generation, decoding.delay)
            )
            unlikely = hypothesis.avg_logprob < LOGPROB_THRESHOLD
            if encoding.no_speech > NO_SPEECH_THRESHOLD and unlikely:
                return None
            text = b"".join(map(self._vocabulary.data, hypothesis.tokens))
            if len(text) <= COMPRESSION_RATIO_THRESHOLD * len(zlib.compress(text)):
                break
            if decoding.partial:  # the next pass has more audio, which helps more than a retry
                return None
        return hypothesis

    def _task(self, decoding: DecodeOptions, language: str) -> list[int]:
        vocabulary, task = self._vocabulary, "translate" if decoding.translate else "transcribe"
        if not vocabulary.languages:
            return [vocabulary.start]
        return [vocabulary.start, vocabulary.languages[language], vocabulary.tasks[task]]

    def _prefix(self, decoding: DecodeOptions, language: str, forced: list[int]) -> list[int]:
        """The keywords come before the prompt, and take up to half the room if both are long."""
        vocabulary, room = self._vocabulary, self._max_tokens // 2 - 1
        if forced:
            room = min(room, self._max_tokens - LIVE_RESERVED_TOKENS - len(forced))
        listed = ", ".join(filter(None, map(str.strip, decoding.keywords)))[:4096]
        keywords = vocabulary.encode(f" {listed}.") if listed else []
        text = decoding.prompt.strip()[-4096:]
        prompt = vocabulary.encode(f" {text}") if text else []
        keywords = keywords[: max(room // 2, room - len(prompt))]
        hints = keywords + prompt[max(0, len(prompt) + len(keywords) - room) :]
        prefix = [vocabulary.previous, *hints] if hints else []
        prefix += self._task(decoding, language)
        return prefix if decoding.timestamps else [*prefix, vocabulary.no_timestamps, *forced]

    def _split(
        self, hypothesis: Hypothesis, samples: np.ndarray
    ) -> tuple[list[TimedTokens], float]:
        """Splits the tokens into segments at the timestamps. Also returns the seconds consumed."""
        seconds, first = len(samples) / self.rate, self._vocabulary.first_timestamp
        parts, text, start = list[TimedTokens](), list[Token](), 0.0
        for token, logprob in zip(hypothesis.tokens, hypothesis.logprobs, strict=False):
            if token < first:
                text.append(Token(token, self._vocabulary.data(token), logprob))
                continue
            now = min((token - first) * TIMESTAMP_SECONDS, seconds)
            if text:
                parts.append((start, now, text))
            text, start = [], now
        closed = parts[-1][1] if parts else 0
        unfinished = bool(text) or min(hypothesis.tokens[-2:], default=0) >= first
        if closed >= 1 and (unfinished or speech_follows(samples, self.rate, closed)):
            return parts, closed  # The rest is decoded again.
        if text:
            parts.append((start, seconds, text))
        return parts, seconds

    def _with_words(
        self,
        segments: list[Segment],
        tokens: list[Token],
        attention: np.ndarray,
        samples: np.ndarray,
    ) -> list[Segment]:
        """`attention` ends with a row for each token, and one for the end of the text."""
        frames = first_frames(attention)[-len(tokens) - 1 :]
        starts = [max(0, TIMESTAMP_SECONDS * frame - ATTENTION_LAG_SECONDS) for frame in frames]
        timed = (
            dataclasses.replace(token, start=start, end=end)
            for token, (start, end) in zip(tokens, pairwise(starts), strict=True)
        )
        grouped = [group_words(list(islice(timed, len(each.tokens)))) for each in segments]
        fitted = iter(fit_to_speech([w for words in grouped for w in words], samples, self.rate))
        return [
            replace(segment, start=words[0].start, end=words[-1].end, words=words)
            for segment, count in zip(segments, map(len, grouped), strict=True)
            if (words := list(islice(fitted, count)))
        ]
