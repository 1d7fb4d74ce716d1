"""The limits of float16, and the values that a tensor was measured to take."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from onnxfix._graph.dtypes import Array

LARGEST = 65504.0
SMALLEST_NORMAL = 2.0**-14
SMALLEST = 2.0**-24
# Other inputs than the measured ones may reach twice as far.
SAFE = LARGEST / 2
# The tolerance for a whole model in float16. Rounding alone moves the outputs of T5-small by about half of this.
WHOLE_RTOL = 2e-2

_EXCERPT_SIZE = 512
# A prime, so that an excerpt meets every row and column.
_EXCERPT_STRIDE = 1_000_003


@dataclass(frozen=True)
class Range:
    """The values that one tensor was measured to take."""

    # These two may be infinite.
    least: float
    most: float
    # The largest finite magnitude.
    peak: float
    has_nan: bool
    size: int
    # Some of the values from the first time that the tensor was computed.
    excerpt: Array

    @staticmethod
    def of(array: Array) -> Range:
        """For an array that is not empty."""
        least = float(array.min())
        most = float(array.max())
        has_nan = math.isnan(least)
        if has_nan:
            least = float(np.nanmin(array, initial=math.inf))
            most = float(np.nanmax(array, initial=-math.inf))
        peak = max(-least, most)
        if math.isinf(peak):
            peak = float(np.abs(array[np.isfinite(array)]).max(initial=0))
        places = np.arange(min(array.size, _EXCERPT_SIZE)) * _EXCERPT_STRIDE % array.size
        return Range(least, most, peak, has_nan, array.size, array.ravel()[places])

    def __or__(self, later: Range) -> Range:
        return Range(
            min(self.least, later.least),
            max(self.most, later.most),
            max(self.peak, later.peak),
            self.has_nan or later.has_nan,
            max(self.size, later.size),
            self.excerpt,
        )


class Ranges(dict[str, Range]):
    """The measured ranges, by tensor. One that was never computed, or is no float, has none."""

    def note(self, name: str, array: Array) -> None:
        if array.size:
            self[name] = self[name] | Range.of(array) if name in self else Range.of(array)

    def joined(self, later: Ranges) -> Ranges:
        return Ranges(later | self | {name: self[name] | later[name] for name in self.keys() & later.keys()})

    def peak(self, name: str) -> float:
        return self[name].peak if name in self else 0.0


def vanishes(number: float) -> bool:
    return 0 < abs(number) <= SMALLEST / 2
