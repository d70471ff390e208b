"""Reads audio of any length in windows. A window ends at a pause, so that no word is split."""

from collections.abc import Iterable, Iterator

import numpy as np

from omnistage_runtime import Audio
from omnistage_runtime.media.resampler import NO_SAMPLES, Resampler, Samples

WINDOW_SECONDS = 30
PAUSE_SEARCH_SECONDS = 10
FRAME_SECONDS = 0.02
PAUSE_FRAMES = 10
MIN_LEVEL = 3e-4
"""A frame below this level, -70 dB, is silent."""
MIN_RATIO_TO_BACKGROUND = 1.6
"""The level of speech varies by far more than this ratio, even in noise. Hum and hiss do not."""


class Recording:
    def __init__(self, audio: Iterable[Audio], rate: int) -> None:
        self.rate = rate
        self.position = 0
        """The index of the window's first sample in the whole recording."""
        self._pieces = _resampled(audio, rate)
        self._buffer = NO_SAMPLES

    def window(self, seconds: int = WINDOW_SECONDS) -> Samples:
        """Returns up to `seconds` of samples from `position`, or none at the end of the audio."""
        self._read_ahead(seconds * self.rate + 1)
        return first_window(self._buffer, self.rate, seconds)

    def advance(self, samples: int) -> None:
        while samples and (len(self._buffer) or self._read_ahead(1)):
            taken = min(samples, len(self._buffer))
            self._buffer = self._buffer[taken:]
            self.position += taken
            samples -= taken

    def _read_ahead(self, samples: int) -> int:
        pieces, count = [self._buffer], len(self._buffer)
        while count < samples and (piece := next(self._pieces, None)) is not None:
            pieces.append(piece)
            count += len(piece)
        self._buffer = np.concatenate(pieces)
        return count


def first_window(samples: Samples, rate: int, seconds: int = WINDOW_SECONDS) -> Samples:
    """Cuts audio that is longer than a window at the quietest point of its last 10 seconds."""
    size = seconds * rate
    if len(samples) <= size:
        return samples
    earliest = size - PAUSE_SEARCH_SECONDS * rate
    return samples[: earliest + quietest(samples[earliest:size], rate)]


def loudness(samples: np.ndarray, rate: int, frames: int) -> np.ndarray:
    """Returns the RMS level over a sliding window of `frames` frames, at each frame's offset."""
    size = int(FRAME_SECONDS * rate)
    if len(samples) < size * frames:
        return np.empty(0)
    rows = samples[: len(samples) // size * size].reshape(-1, size)
    rows = rows - np.einsum("ij->i", rows)[:, None] / size  # several times as fast as `var`
    power = np.einsum("ij,ij->i", rows, rows) / size
    levels: np.ndarray = np.convolve(power, np.full(frames, 1 / frames), "valid") ** 0.5
    return levels


def active_frames(samples: np.ndarray, rate: int) -> np.ndarray:
    """Returns, for each frame, whether it is louder than the background."""
    levels = loudness(samples, rate, frames=2)
    background = float(np.percentile(levels, 20)) if len(levels) else 0
    return levels > max(MIN_LEVEL, MIN_RATIO_TO_BACKGROUND * background)


def active_spans(active: np.ndarray, pause_seconds: float) -> list[tuple[float, float]]:
    """Groups active frames into spans with no longer pause. Returns their start and end times."""
    times = np.flatnonzero(active) * FRAME_SECONDS
    runs = np.split(times, np.flatnonzero(np.diff(times) > pause_seconds) + 1)
    return [(float(run[0]), float(run[-1]) + FRAME_SECONDS) for run in runs if len(run)]


def quietest(samples: Samples, rate: int) -> int:
    """Returns the index of the last of the quietest moments, in one channel or across several."""
    levels = np.sum([loudness(each, rate, PAUSE_FRAMES) for each in np.atleast_2d(samples)], axis=0)
    if not len(levels):
        return int(samples.shape[-1])
    last = len(levels) - 1 - int(levels[::-1].argmin())
    return int((last + PAUSE_FRAMES / 2) * FRAME_SECONDS * rate)


def short_pieces(audio: Audio) -> Iterator[Audio]:
    """Splits audio for resampling, so that a long recording is never copied whole."""
    step = audio.rate * WINDOW_SECONDS
    for start in range(0, len(audio.samples), step):
        yield Audio(audio.samples[start : start + step], audio.rate)


def _resampled(audio: Iterable[Audio], rate: int) -> Iterator[Samples]:
    resampler = Resampler(rate)
    for each in audio:
        yield from map(resampler.push, short_pieces(each))
    yield resampler.flush()
