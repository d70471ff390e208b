"""Finds the highest load that meets an objective, by doubling and then bisecting."""

import math
from dataclasses import dataclass

MAX_HALVINGS, MAX_DOUBLINGS = 6, 14


@dataclass
class LoadSearch:
    start: float
    whole: bool
    """Whether the load counts callers."""
    precision: float
    stride: float = 2
    """The factor between loads, until one has met the objective and one has missed it. After its
    first use it grows towards 2, in case the start was far off."""
    highest: float = 0
    """The highest load that met the objective."""
    lowest_failed: float = math.inf

    def next(self) -> float | None:
        """Returns the load to try, or None when the search has ended."""
        low, high = self.highest, self.lowest_failed
        if high == math.inf:
            higher = math.ceil(low * self.stride) if self.whole else low * self.stride
            return None if low >= self.start * 2**MAX_DOUBLINGS else higher or self.start
        if high <= low * (1 + self.precision) or (not low and high <= self.start / 2**MAX_HALVINGS):
            return None
        middle = (low + high) / 2 if low else high / self.stride
        middle = math.floor(middle) if self.whole else middle
        return middle if middle > low else None

    def report(self, load: float, *, met: bool) -> None:
        if load != self.start:
            self.stride = min(2, self.stride**2)
        if met:
            self.highest = load
        else:
            self.lowest_failed = load
