"""Parakeet TDT: a Conformer encoder, and greedy token-and-duration transducer decoding in batches.

transformers' `generate` is not used, because it waits for the device at every token and reports no
log probabilities.
"""

import asyncio
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor
from transformers import AutoTokenizer, FeatureExtractionMixin
from transformers.audio_utils import mel_filter_bank

from omnistage_runtime import EngineConfig, Segment, Word
from omnistage_runtime.engines.asr.jobs import Job, JobQueue, due_now, next_batches
from omnistage_runtime.engines.asr.recognizer import DecodeOptions, Recognizer, WindowResult
from omnistage_runtime.engines.asr.words import (
    Token,
    fit_to_speech,
    group_words,
    logprobs_of,
    text_of,
    words_after,
)
from omnistage_runtime.inference.devices import disable_cudnn_attention

BATCH_SECONDS = {"cpu": 30, "accelerator": 240}
WORKING_VALUES = 768 * 2**20
"""An accelerator's batch holds about this many activations, most in the first convolution."""
STEPS_PER_SYNC = 16
MIN_SECONDS = 0.2
"""Shorter audio is padded, as features are normalized by their variance over time."""


class FeatureSettings(msgspec.Struct):
    """The feature extractor's settings. The extractor itself needs librosa in some releases."""

    feature_size: int = 80
    sampling_rate: int = 16_000
    hop_length: int = 160
    n_fft: int = 512
    win_length: int = 400
    preemphasis: float | None = 0.97

    def mel_filters(self) -> np.ndarray:
        bins, rate = self.n_fft // 2 + 1, self.sampling_rate
        filters: np.ndarray = mel_filter_bank(
            bins, self.feature_size, 0, rate / 2, rate, norm="slaney", mel_scale="slaney"
        )
        return filters


class TransduceJob(Job[list[Token]]):
    def __init__(self, samples: np.ndarray, delay: float) -> None:
        super().__init__(delay)
        self.samples = samples


class ParakeetRecognizer(Recognizer):
    def __init__(
        self, model: Any, folder: Path, config: EngineConfig, on_step: Callable[[], None]
    ) -> None:
        self._model, self._device = model, model.device
        settings = FeatureExtractionMixin.get_feature_extractor_dict(folder)[0]
        self._extractor = extractor = msgspec.convert(settings, FeatureSettings)
        tokenizer = AutoTokenizer.from_pretrained(folder)
        self.rate = extractor.sampling_rate
        on_cpu = self._device.type == "cpu"
        # Unlike Whisper's, a pass costs in proportion to its audio, which a CPU feels.
        self.live_context_seconds = 4.0 if on_cpu else 12.0
        self._budget = BATCH_SECONDS["cpu" if on_cpu else "accelerator"] * self.rate
        config.working_bytes = 0 if on_cpu else WORKING_VALUES * model.dtype.itemsize
        subsampling = model.config.encoder_config.subsampling_factor
        self._frame_seconds: float = subsampling * extractor.hop_length / self.rate
        self._durations = torch.tensor(model.config.durations, device=self._device)
        self._filters = torch.tensor(extractor.mel_filters().T, device=self._device).float()
        self._window = torch.hann_window(extractor.win_length, periodic=False, device=self._device)
        special = set(tokenizer.all_special_tokens)
        self._pieces: dict[int, bytes] = {
            token: piece.replace("▁", " ").encode()
            for piece, token in tokenizer.get_vocab().items()
            if piece not in special and not piece.startswith("<|")
        }
        self._pieces.pop(model.config.blank_token_id, None)
        disable_cudnn_attention()
        self._jobs = JobQueue(self._step, on_step)

    async def transcribe(
        self,
        samples: np.ndarray,
        decoding: DecodeOptions,
        previous: str | None = None,
        spoken: Sequence[Word] = (),
    ) -> WindowResult:
        padded = np.pad(samples, (0, max(0, int(MIN_SECONDS * self.rate) - len(samples))))
        tokens = await self._jobs.run(TransduceJob(padded, decoding.delay))
        return await asyncio.to_thread(self._result, tokens, samples, spoken)

    def _result(
        self, tokens: list[Token], samples: np.ndarray, spoken: Sequence[Word]
    ) -> WindowResult:
        """Each sentence becomes a segment."""
        seconds, sentences = len(samples) / self.rate, list[list[Token]]()
        for token in tokens:
            ended = bool(sentences) and sentences[-1][-1].data.endswith((b".", b"?", b"!"))
            if not sentences or (ended and token.data.startswith(b" ")):
                sentences.append([])
            sentences[-1].append(token)
        grouped = [group_words(sentence) for sentence in sentences]
        heard = fit_to_speech([word for words in grouped for word in words], samples, self.rate)
        if spoken:
            words = words_after(spoken, heard)
            return WindowResult(
                [Segment(0, seconds, "", words)], seconds, None, logprobs_of(tokens)
            )
        segments = []
        for sentence, count in zip(sentences, map(len, grouped), strict=True):
            words, heard = heard[:count], heard[count:]
            segments.append(
                Segment(
                    words[0].start,
                    words[-1].end,
                    text_of(sentence),
                    words,
                    [token.id for token in sentence],
                    fmean(token.logprob for token in sentence),
                    temperature=0,
                )
            )
        return WindowResult(segments, seconds, logprobs=logprobs_of(tokens))

    def _step(self, jobs: list[TransduceJob]) -> dict[TransduceJob, list[Token]]:
        results: dict[TransduceJob, list[Token]] = {}
        for batch in next_batches(due_now(jobs), lambda job: len(job.samples), self._budget):
            features, mask = self._log_mel([job.samples for job in batch])
            encoded = self._model.get_audio_features(
                input_features=features, attention_mask=mask, output_attention_mask=True
            )
            rows = self._decode(encoded.pooler_output, encoded.attention_mask.sum(-1))
            results.update(zip(batch, rows, strict=True))
        return results

    def _log_mel(self, clips: list[np.ndarray]) -> tuple[Tensor, Tensor]:
        """Computes the feature extractor's output on the model's device, with the frames' mask."""
        extractor, device = self._extractor, self._device
        audio = torch.zeros(len(clips), max(map(len, clips)), device=device)
        for row, clip in zip(audio, clips, strict=True):
            samples = torch.tensor(clip, device=device)
            row[: len(clip)] = samples
            row[1 : len(clip)] -= (extractor.preemphasis or 0) * samples[:-1]
        spectra = torch.stft(
            audio,
            extractor.n_fft,
            extractor.hop_length,
            extractor.win_length,
            self._window,
            pad_mode="constant",
            return_complex=True,
        )
        mel = (self._filters @ spectra.abs().square() + 2**-24).log().transpose(1, 2)
        frames = torch.tensor([[len(c) // extractor.hop_length] for c in clips], device=device)
        mask = torch.arange(mel.shape[1], device=device) < frames
        valid, count = mask[..., None], frames[..., None]
        centered = (mel - (mel * valid).sum(1, keepdim=True) / count) * valid
        deviation = (centered.square().sum(1, keepdim=True) / (count - 1)).sqrt()
        return (centered / (deviation + 1e-5)).to(self._model.dtype), mask

    def _decode(self, encoded: Tensor, lengths: Tensor) -> list[list[Token]]:
        """At each step, a row predicts a token or a blank, and how many frames to skip."""
        model, config = self._model, self._model.config
        rows = torch.arange(len(encoded), device=self._device)
        frame, repeats = torch.zeros_like(rows), torch.zeros_like(rows)
        predicted, state = self._predict(torch.full_like(rows, config.blank_token_id), None)
        steps: list[Tensor] = []
        while len(steps) % STEPS_PER_SYNC or bool((frame < lengths).any()):
            current = encoded[rows, frame.clamp(max=encoded.shape[1] - 1)]
            logits = model.joint(decoder_hidden_states=predicted, encoder_hidden_states=current)
            logprob, token = logits[:, : config.vocab_size].float().log_softmax(-1).max(-1)
            skip = self._durations[logits[:, config.vocab_size :].argmax(-1)]
            emitted = (token != config.blank_token_id) & (frame < lengths)
            stuck = ~emitted | (repeats + 1 >= config.max_symbols_per_step)
            skip = torch.where(stuck, skip.clamp(min=1), skip)
            # A token comes out about one frame after its sound begins.
            start = (frame - 1).clamp(min=0)
            end = torch.minimum(frame + skip.clamp(min=1), lengths) - 1
            steps.append(torch.stack([x.float() for x in (emitted, token, logprob, start, end)], 1))
            new, new_state = self._predict(token, state)
            keep = emitted[:, None]
            predicted = torch.where(keep, new, predicted)
            state = tuple(torch.where(keep, a, b) for a, b in zip(new_state, state, strict=True))
            frame, repeats = frame + skip, torch.where(skip > 0, 0, repeats + 1)
        scale = self._frame_seconds
        return [
            [
                Token(int(token), self._pieces[int(token)], logprob, start * scale, end * scale)
                for emitted, token, logprob, start, end in row
                if emitted and int(token) in self._pieces
            ]
            for row in torch.stack(steps, 1).tolist()
        ]

    def _predict(
        self, tokens: Tensor, state: tuple[Tensor, ...] | None
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        decoder = self._model.decoder
        output, new_state = decoder.lstm(decoder.embedding(tokens[:, None]), state)
        return decoder.decoder_projector(output[:, 0]), new_state
