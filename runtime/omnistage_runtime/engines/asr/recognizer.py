"""The interface of a speech recognition model: transcribe one window of audio."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated

import numpy as np
from pydantic import BaseModel, BeforeValidator, Field

from omnistage_runtime import RequestError, Segment, TokenLogprob, Word

Strings = Annotated[
    tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
]


class DecodeOptions(BaseModel, frozen=True):
    language: str | None = None
    languages: Strings = ()
    """Detection chooses among these. If there are none, it chooses among all of the model's."""
    prompt: str = ""
    keywords: Strings = ()
    temperature: float = Field(0, ge=0, le=2)
    timestamps: bool = False
    word_timestamps: bool = False
    token_logprobs: bool = False
    # The engine sets the rest.
    translate: bool = False
    seed: int = 0
    delay: float = 0
    """For how many seconds other requests' work may overtake this one's."""
    live: bool = False
    partial: bool = False
    """Another pass can follow this one, so a recognizer that is in doubt may return no text."""


@dataclass(frozen=True)
class WindowResult:
    segments: list[Segment]
    """Their times are relative to the window. A text keeps any space that precedes it."""
    seconds: float
    """How much of the window was consumed. The next window starts there."""
    language: str | None = None
    logprobs: list[TokenLogprob] = field(default_factory=list)


class Recognizer:
    """The defaults describe a model that takes neither a language nor a prompt."""

    rate: int
    """The sample rate that the model expects."""
    multilingual = False
    """Whether the model detects the language, and decodes differently for each."""
    times_words = True
    """Whether the model can time each word. Live captions need that."""
    live_context_seconds = 12.0
    """How much of the latest audio each pass of live captions decodes again."""
    approximates_partial = False
    """Whether a `partial` pass is faster and less accurate than an ordinary one."""

    def validate(self, decoding: DecodeOptions) -> tuple[DecodeOptions, set[str]]:
        """Returns the options in normalized form, and the names of those that have no effect."""
        if decoding.translate:
            raise RequestError("this model cannot translate: only Whisper models can")
        return decoding, {"keywords", "language", "languages", "prompt", "temperature"}

    async def warm_up(self, decoding: DecodeOptions) -> None:
        await self.transcribe(np.zeros(self.rate, np.float32), decoding)

    async def detect_language(
        self, samples: np.ndarray, decoding: DecodeOptions
    ) -> dict[str, float]:
        """Returns a quick estimate of each language's probability."""
        return {}

    async def transcribe(
        self,
        samples: np.ndarray,
        decoding: DecodeOptions,
        previous: str | None = None,
        spoken: Sequence[Word] = (),
    ) -> WindowResult:
        """`previous` is the language so far, which is kept unless the audio shows another.

        `spoken` are the window's first words, which live captions have already shown. The result
        holds only the words that follow them.
        """
        raise NotImplementedError
