"""The talker's network, whose input is the thinker's rows."""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from omnistage_runtime.engines.qwen_omni.talker_sequence import TalkerSequence
from omnistage_runtime.inference.speech.frames import FrameModel


class TalkerModel(FrameModel[TalkerSequence]):
    text_size: int
    """The length of a row from the thinker."""
    lead_in: int
    """The number of tokens between the thinker's prompt and the first decode step."""

    @abstractmethod
    def embed_prompt(self, rows: Tensor, is_media: Tensor) -> Tensor:
        """The transformer's input for some of the thinker's rows."""

    @abstractmethod
    def embed_lead_in(self, marks: Tensor, voice: int) -> Tensor:
        """The transformer's input for the tokens that follow those rows, and choose the voice."""

    def embed(self, chunks: Sequence[tuple[TalkerSequence, range]]) -> list[Tensor]:
        return [self._embed_chunk(sequence, tokens)[None] for sequence, tokens in chunks]

    def _embed_chunk(self, sequence: TalkerSequence, tokens: range) -> Tensor:
        """A sequence is its prompt, then the lead-in, and then one token for each step so far."""
        prompt, like, parts = sequence.prompt, self.head, []
        span = slice(tokens.start, tokens.stop)
        if len(rows := prompt["prompt"][span]):
            parts.append(self.embed_prompt(rows.to(like), prompt["media"][span].to(like.device)))
        start, stop = (max(0, end - len(prompt["prompt"])) for end in (span.start, span.stop))
        if start < min(stop, self.lead_in):
            parts.append(self.embed_lead_in(prompt["marks"].to(like), sequence.voice)[start:stop])
        if steps := range(max(0, start - self.lead_in), stop - self.lead_in):
            text = torch.stack([sequence.text_row(step) for step in steps]).to(like)
            frames = torch.tensor(sequence.frames[steps.start : steps.stop], device=like.device)
            parts.append(self.embed_steps(text, frames))
        return torch.cat(parts)

    def step_text(self, sequences: Sequence[TalkerSequence], steps: int) -> Tensor:
        rows = [s.text_row(s.frame_count + step) for s in sequences for step in range(steps)]
        return torch.stack(rows).to(self.head.dtype).view(len(sequences), steps, -1)
