"""Sizes as formulas, so that `past + new` is the same size wherever it arises.

A formula is kept in a normal form: a sum of products of atoms. An atom is a name, an unknown, or a floor division, a
minimum or a maximum that cannot be worked out. Equal formulas are equal for all values; unequal ones may be too.
"""

from __future__ import annotations

import ast
import functools
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Unknown:
    """A whole number that only a run gives. Two with the same key are equal."""

    key: Hashable
    least: float = 0
    most: float = math.inf


@dataclass(frozen=True)
class _Call:
    """A floor division of sizes that are not negative, a minimum or a maximum."""

    function: str
    operands: tuple[Size, Size]
    least: float = field(compare=False, repr=False)
    most: float = field(compare=False, repr=False)


# A name is that of an input's dynamic size, and so is not negative.
Atom = str | Unknown | _Call
# Each atom with its power.
_Product = frozenset[tuple[Atom, int]]
_ONE: _Product = frozenset()
_Ends = tuple[float, float]


@dataclass(frozen=True, repr=False)
class Size:
    """A whole number as a formula. Python's `+`, `-`, `*` and `//` work on it, also with integers."""

    # Each product with its factor, which is not 0.
    terms: frozenset[tuple[_Product, int]]

    @staticmethod
    def of(value: int | Atom | Size) -> Size:
        if isinstance(value, Size):
            return value
        return _summed([(_ONE, value) if isinstance(value, int) else (frozenset({(value, 1)}), 1)])

    @staticmethod
    def between(key: Hashable, least: float = 0, most: float = math.inf) -> Size:
        return Size.of(int(least) if least == most else Unknown(key, least, most))

    @staticmethod
    def parse(text: str) -> Size | None:
        """A formula as exporters declare one, such as "2*h + 1" or "(n - 1)//2". None for any other text."""
        try:
            return _read(ast.parse(text.strip(), mode="eval").body)
        except (SyntaxError, ValueError, ArithmeticError, RecursionError):
            return None

    @property
    def offset(self) -> int:
        """The term without atoms."""
        return dict(self.terms).get(_ONE, 0)

    @property
    def is_fixed(self) -> bool:
        return all(product == _ONE for product, _ in self.terms)

    @property
    def atoms(self) -> set[Atom]:
        return {atom for product, _ in self.terms for atom, _ in product}

    @property
    def common_factor(self) -> int:
        return math.gcd(*(factor for _, factor in self.terms))

    @functools.cached_property
    def weight(self) -> int:
        """How many numbers and atoms it takes to write."""
        calls = (atom for product, _ in self.terms for atom, _ in product if isinstance(atom, _Call))
        return sum(1 + len(product) for product, _ in self.terms) + sum(
            x.weight for call in calls for x in call.operands
        )

    @functools.cached_property
    def _ends(self) -> _Ends:
        terms = [_ends_of_term(product, factor) for product, factor in self.terms]
        return sum(low for low, _ in terms), sum(high for _, high in terms)

    @property
    def least(self) -> float:
        return self._ends[0]

    @property
    def most(self) -> float:
        return self._ends[1]

    def __add__(self, other: Size | int) -> Size:
        return _summed([*self.terms, *Size.of(other).terms])

    def __sub__(self, other: Size | int) -> Size:
        return self + Size.of(other) * -1

    def __mul__(self, other: Size | int) -> Size:
        pairs = itertools.product(self.terms, Size.of(other).terms)
        return _summed((_times(first, second), a * b) for (first, a), (second, b) in pairs)

    def __floordiv__(self, other: Size | int) -> Size:
        """Raises ArithmeticError unless the divisor is a positive number, or neither side can be negative."""
        divisor = Size.of(other)
        if (exact := self.over(divisor)) is not None:
            return exact
        if divisor.is_fixed and divisor.offset > 0:
            whole = _summed((product, factor // divisor.offset) for product, factor in self.terms)
            rest = self - whole * divisor
            if rest.least >= 0:
                common = math.gcd(rest.common_factor, divisor.offset)
                return whole + _floor(
                    _summed((p, f // common) for p, f in rest.terms), Size.of(divisor.offset // common)
                )
        return _floor(self, divisor)

    def over(self, divisor: Size) -> Size | None:
        """The quotient, if the division leaves no remainder for any values."""
        if not divisor.terms:
            return None
        order = list(self.atoms | divisor.atoms)

        def leading(size: Size) -> tuple[_Product, int]:
            return max(size.terms, key=lambda term: [dict(term[0]).get(atom, 0) for atom in order])

        below, factor = leading(divisor)
        quotient = Size.of(0)
        rest = self
        while rest.terms:
            above, multiple = leading(rest)
            product = _times(above, frozenset((atom, -power) for atom, power in below))
            if multiple % factor or any(power < 0 for _, power in product):
                return None
            step = _summed([(product, multiple // factor)])
            quotient += step
            rest -= step * divisor
        return quotient

    def smaller(self, other: Size) -> Size:
        if (gap := self - other).most <= 0 or gap.least >= 0:
            return self if gap.most <= 0 else other
        return _either("min", self, other, min)

    def larger(self, other: Size) -> Size:
        if (gap := self - other).most <= 0 or gap.least >= 0:
            return other if gap.most <= 0 else self
        return _either("max", self, other, max)

    def equals(self, other: Size) -> bool | None:
        """None if that depends on the values."""
        gap = self - other
        return True if not gap.terms else False if gap.least > 0 or gap.most < 0 else None

    def substituted(self, value_of: Callable[[str | Unknown], Size | int | None]) -> Size:
        """With other values for the names and unknowns. None keeps one."""

        def new(atom: Atom) -> Size:
            if isinstance(atom, _Call):
                return _FUNCTIONS[atom.function](*(operand.substituted(value_of) for operand in atom.operands))
            return Size.of(atom if (value := value_of(atom)) is None else value)

        total = Size.of(0)
        for product, factor in self.terms:
            total += math.prod((new(atom) for atom, power in product for _ in range(power)), start=Size.of(factor))
        return total

    def __repr__(self) -> str:
        """Equal sizes have equal texts."""
        terms = (
            [str(factor), *sorted(f"{atom!r}^{power}" for atom, power in product)] for product, factor in self.terms
        )
        return f"({' + '.join(sorted(map('*'.join, terms)))})"


_FUNCTIONS: dict[str, Callable[[Size, Size], Size]] = {"//": operator.floordiv, "min": Size.smaller, "max": Size.larger}
_OPERATORS: dict[type, Callable[[Size, Size], Size]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


def _summed(terms: Iterable[tuple[_Product, int]]) -> Size:
    factors: dict[_Product, int] = {}
    for product, factor in terms:
        factors[product] = factors.get(product, 0) + factor
    return Size(frozenset(term for term in factors.items() if term[1]))


def _times(first: _Product, second: _Product) -> _Product:
    powers = dict(first)
    for atom, power in second:
        powers[atom] = powers.get(atom, 0) + power
    return frozenset(entry for entry in powers.items() if entry[1])


def _ends_of_term(product: _Product, factor: int) -> _Ends:
    ends: _Ends = (factor, factor)
    for atom, power in product:
        own = (0, math.inf) if isinstance(atom, str) else (atom.least, atom.most)
        for _ in range(power):
            corners = [a * b if a and b else 0 for a in ends for b in own]
            ends = min(corners), max(corners)
    return ends


def _floor(dividend: Size, divisor: Size) -> Size:
    if dividend.least < 0 or divisor.least < 0 or not divisor.terms:
        raise ArithmeticError("a size is divided that may be negative")
    least = 0 if math.isinf(divisor.most) else dividend.least // max(divisor.most, 1)
    most = dividend.most if math.isinf(dividend.most) else dividend.most // max(divisor.least, 1)
    return Size.of(int(least) if least == most else _Call("//", (dividend, divisor), least, most))


def _either(function: str, first: Size, second: Size, choose: Callable[[float, float], float]) -> Size:
    operands = (first, second) if repr(first) < repr(second) else (second, first)
    return Size.of(_Call(function, operands, choose(first.least, second.least), choose(first.most, second.most)))


def _read(part: ast.expr) -> Size:
    match part:
        case ast.Name(id=str() as value) | ast.Constant(value=int() as value):
            return Size.of(value)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_read(left), _read(right))
    raise ValueError(ast.unparse(part))
