"""Sizes that depend on the data, as formulas, so that `count + (100 - count)` is known to be 100."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass


@dataclass(frozen=True)
class Unknown:
    """A whole number that only a run gives. Two with the same key are equal."""

    key: Hashable
    least: float = -math.inf
    most: float = math.inf


@dataclass(frozen=True)
class Count:
    """offset + factor * unknown."""

    offset: int = 0
    factor: int = 0
    unknown: Unknown | None = None

    @staticmethod
    def between(key: Hashable, least: float, most: float) -> Count:
        return Count(int(least)) if least == most else Count(0, 1, Unknown(key, least, most))

    @property
    def is_fixed(self) -> bool:
        return self.unknown is None

    @property
    def least(self) -> float:
        return min(self._ends)

    @property
    def most(self) -> float:
        return max(self._ends)

    @property
    def _ends(self) -> tuple[float, float]:
        if self.unknown is None:
            return self.offset, self.offset
        return self.offset + self.factor * self.unknown.least, self.offset + self.factor * self.unknown.most

    def __add__(self, other: Count) -> Count:
        if self.unknown and other.unknown and self.unknown != other.unknown:
            return Count.between(("sum", frozenset((self, other))), self.least + other.least, self.most + other.most)
        factor = self.factor + other.factor
        return Count(self.offset + other.offset, factor, (self.unknown or other.unknown) if factor else None)

    def __sub__(self, other: Count) -> Count:
        return self + other * Count(-1)

    def __mul__(self, other: Count) -> Count:
        if self.unknown and other.unknown:
            return Count.between(("product", self, other), -math.inf, math.inf)
        if other.unknown:
            return other * self
        return Count(self.offset * other.offset, self.factor * other.offset, self.unknown if other.offset else None)

    def smaller(self, other: Count) -> Count:
        if (self - other).most <= 0:
            return self
        if (self - other).least >= 0:
            return other
        key = "min", frozenset((self, other))
        return Count.between(key, min(self.least, other.least), min(self.most, other.most))

    def larger(self, other: Count) -> Count:
        return self + other - self.smaller(other)

    def equals(self, other: Count) -> bool | None:
        """None if that depends on the data."""
        difference = self - other
        if difference.is_fixed:
            return difference.offset == 0
        return False if difference.least > 0 or difference.most < 0 else None
