"""One passage's state in the talker: the two tracks that `prompt.py` describes."""

import sys
import time
from array import array
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from omnistage_runtime import Chunk, Request
from omnistage_runtime.engines.tts.qwen.handover import CodesMeta
from omnistage_runtime.engines.tts.qwen.prompt import Prompt, SpeechExample
from omnistage_runtime.inference.speech.frames import FrameFormat, FrameSequence

MIN_FRAMES = 2
"""The makers allow no end code before this many frames."""
AHEAD_SECONDS, FRAMES_PER_CHUNK = 1.5, 8
"""While the listener has this much in hand, frames are sent in groups, which costs less."""


class PassageSequence(FrameSequence):
    """While it waits for more text, it leaves the batch but keeps its KV cache pages."""

    def __init__(
        self, request: Request, format: FrameFormat, prompt: Prompt, passage: int, max_frames: int
    ) -> None:
        super().__init__(request, format)
        self.prompt = prompt
        self.text, self.codes = list(prompt.text), list(prompt.codes)
        self.last_frame = self.codes[-1]
        self.ended = self.text_ended = self.cut_off = False
        self._passage = passage
        self._max_frames = max_frames
        self._unsent: list[list[int]] = []

    @property
    def length(self) -> int:
        return len(self.codes) - 1

    @property
    def position(self) -> int:
        return self.length

    @property
    def finished(self) -> bool:
        """Whether it must leave the batch: it has ended, or it lacks its next token of text."""
        return self.ended or not (self.text_ended or len(self.text) > self.length)

    @property
    def steps_before_end(self) -> int:
        """An end code before the last word has been read would drop the rest of the text."""
        if not self.text_ended:
            return sys.maxsize
        return max(len(self.text) - 1 - self.length, MIN_FRAMES - self.frame_count, 0)

    def end_text(self) -> None:
        self.text.append(self.prompt.end_token)
        self.text_ended = True

    def follow(self, previous: "PassageSequence") -> None:
        """The listener still has the previous passage's speech to play."""
        self.first_step = previous.first_step + previous.frame_count + 1
        self._played_until = previous._played_until

    def restore(self, delivered: CodesMeta) -> None:
        """Adds frames that a lost replica has sent."""
        for codes in delivered.codes:
            self.add_frame(codes)
        self.ended = self.cut_off = delivered.cut_off

    def as_example(self) -> SpeechExample:
        words = self.text[self.prompt.passage_start : -1]
        return SpeechExample(words, self.codes[len(self.prompt.codes) :])

    def positions(self, tokens: range) -> Tensor:
        return torch.from_numpy(np.arange(tokens.start, tokens.stop)[:, None].repeat(3, 1))

    def content(self, tokens: range) -> bytes | None:
        """Requests can share pages of long instructions. What follows those is each one's own."""
        if tokens.stop > self.prompt.speaker_index:
            return None
        span = slice(tokens.start, tokens.stop)
        return array("q", chain(self.text[span], *self.codes[span])).tobytes()

    def add_frame(self, codes: list[int]) -> None:
        super().add_frame(codes)
        self.codes.append(codes)

    def accept(self, *outputs: Tensor) -> Chunk | None:
        codes, groups = outputs[0].tolist(), len(self.last_frame)
        self._accept_frame(codes[:groups])
        for start in range(groups, len(codes), groups):
            if self.finished:
                break
            self.count_step()
            self._accept_frame(codes[start : start + groups])
        ahead = (self.slack(time.monotonic()) or 0) > AHEAD_SECONDS
        can_wait = ahead and not self.finished and len(self._unsent) < FRAMES_PER_CHUNK
        if can_wait or not self._unsent:
            return None
        frames, self._unsent = self._unsent, []
        meta = CodesMeta(codes=frames, passage=self._passage, cut_off=self.cut_off)
        return Chunk(meta=meta.to_dict())

    def _accept_frame(self, codes: list[int]) -> None:
        if codes[0] in self.format.end_codes:
            self.ended = True
            return
        self.add_frame(codes)
        self._unsent.append(codes)
        limit = self.format.frame_limit(len(self.text) - self.prompt.passage_start)
        self.ended = self.cut_off = self.frame_count >= min(limit, self._max_frames)
