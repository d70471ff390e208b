"""Resamples a stream of audio to one rate, with no clicks at the boundaries of its pieces."""

import numpy as np
import soxr
from numpy.typing import NDArray

from omnistage_runtime import Audio

Samples = NDArray[np.float32]
NO_SAMPLES: Samples = np.empty(0, np.float32)


class Resampler:
    def __init__(self, rate: int, quality: str = "HQ") -> None:
        self.rate, self._quality = rate, quality
        self._source_rate = rate
        self._stream: soxr.ResampleStream | None = None

    def push(self, audio: Audio) -> Samples:
        """Returns the samples that are ready. NaN and infinity become 0, or they would spread."""
        if audio.rate != self._source_rate:
            tail = self.flush()
            self._source_rate = audio.rate
            if audio.rate != self.rate:
                self._stream = soxr.ResampleStream(audio.rate, self.rate, 1, quality=self._quality)
            return np.concatenate([tail, self.push(audio)])
        samples = np.asarray(audio.samples, np.float32)
        samples = np.where(np.isfinite(samples), samples, np.float32(0))
        return samples if self._stream is None else self._stream.resample_chunk(samples)

    def flush(self) -> Samples:
        stream, self._stream, self._source_rate = self._stream, None, self.rate
        return NO_SAMPLES if stream is None else stream.resample_chunk(NO_SAMPLES, last=True)
