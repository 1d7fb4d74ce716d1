"""The sizes in a shape: numbers, names, formulas, or nothing. Arithmetic on them gives None where it cannot tell."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeGuard

from onnxfix._graph.sizes import Atom, Size, Unknown

# A `Size` that is only a number or a name stands as that.
Dim = int | str | Size | None
Shape = tuple[Dim, ...]
# A longer formula is of no use, and long chains of nodes would make ever longer ones.
_HEAVIEST = 60
# A formula crosses ONNX's own inference as its text, which starts with this. It never reaches a file.
_NOT_A_NAME = "\x00"
_by_text: weakref.WeakValueDictionary[str, Size] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class _Twin:
    """The key of an input's size whose name an earlier input has too. Runtimes do not hold the two equal."""

    name: str
    position: int


def as_dim(size: Size) -> Dim:
    if size.is_fixed:
        return size.offset
    name = next(iter(size.atoms))
    return name if isinstance(name, str) and size == Size.of(name) else size if size.weight <= _HEAVIEST else None


def computed(formula: Callable[..., Size | None], *dims: Dim) -> Dim:
    """A formula on `Size`s, applied to dims."""
    try:
        size = None if None in dims else formula(*(Size.of(dim) for dim in dims if dim is not None))
    except ArithmeticError:
        return None
    return None if size is None else as_dim(size)


def is_symbolic(dim: object) -> TypeGuard[str | Size]:
    return isinstance(dim, str | Size)


def may_be_negative(dim: Dim) -> bool:
    return dim is None or Size.of(dim).least < 0


def total(dims: Iterable[Dim]) -> Dim:
    return computed(lambda *sizes: sum(sizes, Size.of(0)), *dims)


def product(dims: Iterable[Dim]) -> Dim:
    return computed(lambda *sizes: math.prod(sizes, start=Size.of(1)), *dims)


def quotient(dividend: Dim, divisor: Dim) -> Dim:
    """The quotient, where the division leaves no remainder."""
    return computed(Size.over, dividend, divisor)


def clipped(dim: Dim) -> Dim:
    """With 0 in place of negative values, as the length of an axis has it."""
    return computed(Size.larger, dim, 0)


def vanishes_with(size: Dim, other: Dim) -> bool:
    """Whether the other size is certainly 0 whenever this one is."""
    if other == 0 or (size is not None and Size.of(size).equals(Size.of(0)) is False):
        return True
    if not is_symbolic(size):
        return False
    formula = Size.of(size)
    factors = map(Size.of, formula.atoms) if len(formula.terms) == 1 else [formula // formula.common_factor]
    return all(quotient(other, factor) is not None for factor in factors)


def upper_bound(dim: Dim, bounds: Mapping[Dim, tuple[int, int]]) -> int | None:
    """The largest value, given the smallest and the largest of some names and unknowns."""

    def bounded(atom: Atom) -> Size | None:
        ends = bounds.get(as_dim(Size.of(atom)))
        return Size.between(atom, *ends) if ends else None

    most = math.inf if dim is None else Size.of(dim).substituted(bounded).most
    return None if math.isinf(most) else int(most)


def origin(atom: Atom) -> str:
    """The tensor in whose shape an unknown size first stood, or "" for any other atom."""
    return str(atom.key[0]) if isinstance(atom, Unknown) and isinstance(atom.key, tuple) else ""


def twin(name: str, position: int) -> Size:
    return Size.between(_Twin(name, position))


def _twins_name(atom: Atom) -> str | None:
    return atom.key.name if isinstance(atom, Unknown) and isinstance(atom.key, _Twin) else None


def by_name(dim: Dim) -> Dim:
    """With each twin taken for the size whose name it has."""
    if not isinstance(dim, Size) or not any(map(_twins_name, dim.atoms)):
        return dim
    return as_dim(dim.substituted(lambda atom: Size.of(name) if (name := _twins_name(atom)) else None))


def twin_positions(dim: str | Size) -> list[int]:
    keys = (atom.key for atom in Size.of(dim).atoms if isinstance(atom, Unknown))
    return sorted(key.position for key in keys if isinstance(key, _Twin))


def declared_size(dim: Dim) -> int | str | None:
    """A size as a file can state it."""
    return None if isinstance(named := by_name(dim), Size) else named


def as_parameter(dim: str | Size) -> str:
    """The `dim_param` that stands for a size."""
    if isinstance(dim, str):
        return dim
    _by_text.setdefault(text := f"{_NOT_A_NAME}{dim!r}", dim)
    return text


def from_parameter(text: str) -> Dim:
    return _by_text.get(text) if text.startswith(_NOT_A_NAME) else text or None
