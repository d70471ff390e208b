"""The network of Qwen3-TTS's talker: a dense Qwen3 decoder, and a code predictor."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from omnistage_api.engines.qwen import SamplingTalkerOptions
from omnistage_runtime.engines.tts.qwen.checkpoint import FRAMES_PER_SECOND, TtsCheckpoint
from omnistage_runtime.engines.tts.qwen.sequence import PassageSequence
from omnistage_runtime.inference.speech.code_predictor import NO_CODE, CodePredictor
from omnistage_runtime.inference.speech.frames import FrameFormat, FrameModel
from omnistage_runtime.inference.speech.projection import Projection

PREDICTOR_TEMPERATURE = 0.9


class TtsTalkerModel(FrameModel[PassageSequence]):
    top_k, top_p = 50, 1.0
    max_steps = 4

    def __init__(self, checkpoint: TtsCheckpoint, options: SamplingTalkerOptions) -> None:
        config, weights = checkpoint.config.talker_config, checkpoint.weights("talker")
        predictor, acceleration = config.code_predictor_config, checkpoint.acceleration
        super().__init__(weights, config.decoder(), config.vocab_size, options, acceleration)
        size, text_size, groups = (
            config.hidden_size,
            config.text_hidden_size,
            config.num_code_groups,
        )
        self._pad_token = checkpoint.config.tts_pad_token_id
        self._text = weights.load("model.text_embedding.weight", config.text_vocab_size, text_size)
        self._project = Projection(weights.under("text_projection"), text_size, text_size, size)
        self._predictor = CodePredictor(
            weights.under("code_predictor"),
            predictor.decoder(),
            weights.load("model.codec_embedding.weight", config.vocab_size, size),
            groups,
            predictor.vocab_size,
            acceleration,
        )
        self.format = FrameFormat(
            FRAMES_PER_SECOND,
            config.vocab_size,
            start_frame=[config.codec_bos_id] + [NO_CODE] * (groups - 1),
            end_codes=(config.codec_eos_token_id,),
        )
        self._ban_codes_from(predictor.vocab_size)

    def embed(self, chunks: Sequence[tuple[PassageSequence, range]]) -> list[Tensor]:
        """All the chunks of a prefill pass are embedded together."""
        rows = [[self._token(each, i), *each.codes[i]] for each, tokens in chunks for i in tokens]
        tracks = torch.from_numpy(np.array(rows)).to(self.head.device)
        embedded = self.embed_steps(tracks[:, 0], tracks[:, 1:])
        parts = torch.split(embedded, [len(tokens) for _, tokens in chunks])
        for (sequence, tokens), part in zip(chunks, parts, strict=True):
            vector, index = sequence.prompt.speaker_vector, sequence.prompt.speaker_index
            if vector is not None and index in tokens:
                part[index - tokens.start] += vector.to(part)
        return [part[None] for part in parts]

    def step_text(self, sequences: Sequence[PassageSequence], steps: int) -> Tensor:
        tokens = [each.text[each.length : each.length + steps] for each in sequences]
        padded = [row + [self._pad_token] * (steps - len(row)) for row in tokens]
        return torch.from_numpy(np.array(padded))

    def embed_steps(self, text: Tensor, frames: Tensor) -> Tensor:
        return self._predictor.embed(frames) + self._project(self._text[text])

    def _token(self, sequence: PassageSequence, index: int) -> int:
        return sequence.text[index] if index < len(sequence.text) else self._pad_token

    def _complete_frame(
        self, hidden: Tensor, first: Tensor, seeds: Tensor, steps: Tensor
    ) -> Tensor:
        def sample(logits: Tensor, group: int) -> Tensor:
            settings = PREDICTOR_TEMPERATURE, self.top_k, self.top_p
            return self._sample(logits, seeds, steps[group], *settings)

        return self._predictor.complete(hidden, first, sample)
