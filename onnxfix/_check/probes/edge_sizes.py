"""The sizes at which rewrites go wrong: 0, 1, odd, several thousand, and unequal where the samples had them equal."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from onnxfix._graph.symbolic import Dim

# A size as the samples had it, one number for each. Axes that agree in this are varied together.
Observed = tuple[int, ...]
Sizes = Mapping[Observed, int]

# Primes past the usual lengths of tables, the longest first.
LONG_SIZES = (5003, 2053, 521, 131)
_ODD_SIZES = (3, 13, 7, 5, 9)
# Every remainder by the usual strides, and sizes at which the usual ratios land on exact halves.
_SWEPT_SIZES = (3, 4, 6, 8, 12, 17, 48, 192)
_SMALL_SIZE = 12
_MOST_SIZES_ALONE = 4
_MOST_CONSTANTS = 3


@dataclass(frozen=True)
class Axis:
    """A dynamic axis that a region reads, as an input's or through a Shape node."""

    # The input or the result of the Shape node, and the position in its shape or its value.
    holder: str
    index: int
    # The tensor that has the axis, and what inference calls its size.
    tensor: str
    symbol: Dim
    # Whether the symbol is a name that the model's inputs declare.
    is_named: bool
    observed: Observed


@dataclass(frozen=True)
class _Formula:
    """A size that the samples show to be a multiple of a product of others, or the sum of two."""

    parts: tuple[Observed, ...]
    factor: int = 1
    is_sum: bool = False

    def value(self, sizes: Sizes) -> int:
        values = [sizes[part] for part in self.parts]
        return sum(values) if self.is_sum else self.factor * math.prod(values)


def _formula_for(size: Observed, others: Sequence[Observed]) -> _Formula | None:
    usable = [other for other in others if min(other) > 0 and max(other) > 1]
    for count in (3, 2, 1):
        for parts in itertools.combinations(usable, count):
            quotients = {value / math.prod(column) for value, *column in zip(size, *parts, strict=True)}
            if len(quotients) == 1 and (factor := quotients.pop()).is_integer():
                return _Formula(parts, int(factor))
    for parts in itertools.combinations(usable, 2):
        if size == tuple(map(sum, zip(*parts, strict=True))):
            return _Formula(parts, is_sum=True)
    return None


class SizeSpace:
    """The dynamic sizes of a region: those that are free, and those that follow from them."""

    def __init__(self, axes: Sequence[Axis]) -> None:
        self.axes = axes
        self.free: list[Observed] = []
        self._formulas: dict[Observed, _Formula] = {}
        named = {axis.observed for axis in axes if axis.is_named}
        for size in sorted({axis.observed for axis in axes}):
            formula = None if size in named else _formula_for(size, self.free)
            if formula:
                self._formulas[size] = formula
            else:
                self.free.append(size)

    def real(self) -> Sizes:
        return {size: size[0] for size in self.free}

    def small(self) -> Sizes:
        return {size: min(size[0], _SMALL_SIZE + index) or 2 for index, size in enumerate(self.free)}

    def by_axis(self, sizes: Sizes) -> dict[Axis, int]:
        every = {**sizes, **{size: formula.value(sizes) for size, formula in self._formulas.items()}}
        return {axis: every[axis.observed] for axis in self.axes}

    def edges(self, usual: Sizes) -> Iterator[Sizes]:
        """Each size at 0 and at 1, then all at 1, at 2, equal, and odd."""
        for edge in (0, 1):
            yield from ({**usual, size: edge} for size in self.free[:_MOST_SIZES_ALONE])
        for edge in (1, 2, 7):
            yield dict.fromkeys(self.free, edge)
        yield dict(zip(self.free, itertools.cycle(_ODD_SIZES)))

    def sweep(self, numbers: Iterable[float]) -> Iterator[tuple[Observed, int]]:
        """For a region that computes with its sizes: more values for each, and those at and beside its constants."""
        constants = [int(abs(number)) for number in numbers if number == int(number) and 2 < abs(number) < 8000]
        near = [number + step for number in list(dict.fromkeys(constants))[:_MOST_CONSTANTS] for step in (-1, 0, 1)]
        for value in dict.fromkeys([*_SWEPT_SIZES, *near]):
            yield from ((size, value) for size in self.free[-_MOST_SIZES_ALONE:])

    def unequal(self, usual: Sizes, by_tensor: bool) -> Iterator[dict[Axis, int]]:
        """Axes that were equal, with some of them set apart. `by_tensor` also parts those that have one symbol."""
        equal: dict[Observed, list[Axis]] = collections.defaultdict(list)
        for axis in self.axes:
            equal[axis.observed].append(axis)
        sizes = self.by_axis(usual)
        for group in equal.values():
            parts = [frozenset(other for other in group if other.symbol == axis.symbol) for axis in group]
            if by_tensor:
                parts += [frozenset(other for other in group if other.tensor == axis.tensor) for axis in group]
            for part in list(dict.fromkeys(parts))[:_MOST_SIZES_ALONE]:
                if len(part) < len(group):
                    yield sizes | dict.fromkeys(part, sizes[group[0]] + 3)
                    yield sizes | dict.fromkeys(part, 1)
