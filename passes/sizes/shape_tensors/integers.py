"""Restate a formula with Add, Sub, Mul, Div, Max and Min on integers alone.

A float becomes a fraction, and a truth value 0 or 1. Floats round and fractions do not, so each step from a float to
an integer is either proved or tried on every size up to a bound.
"""

from __future__ import annotations

import enum
import functools
import math
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from onnxfix._toolkit.graph import DOUBLE, FLOAT, INT32, INT64, Array, dtypes
from onnxfix._toolkit.rules import Declined, applies

from .terms import COMPARISONS, CONSTANT, ELEMENT, Term, applied, constant, evaluated, maximum, minimum, parts

# float32 holds every integer below this.
PROVED_BELOW = 1 << 24
_TRIED_BELOW = 1 << 20
# A formula that differs from the model's for a smaller size is of no use.
_LEAST_BOUND = 1 << 13
# Numerators are multiplied by these, and must still fit int32.
_DENOMINATORS = (10, 100, 1000, 10_000, 1 << 15)
_NEWTON_STEPS = 14


class _Rounding(enum.Enum):
    """How the model's float relates to the fraction."""

    NONE = enum.auto()
    # One division of exact values, which cannot round across an integer.
    ONCE = enum.auto()
    UNKNOWN = enum.auto()


@dataclass(frozen=True)
class _Ratio:
    top: Term
    # Always positive.
    bottom: Term
    rounding: _Rounding = _Rounding.NONE


def _whole(term: Term) -> _Ratio:
    return _Ratio(term, constant(1))


def _unsigned(term: Term) -> Term:
    """For a formula that cannot be negative, although its parts do not show it."""
    return term if term.op == ELEMENT else replace(term, never_negative=True)


def _is_less(a: Term, b: Term) -> Term:
    return _unsigned(minimum(maximum(b - a, 0), 1))


def _floor(top: Term, bottom: Term) -> Term:
    truncated = top / bottom
    if top.never_negative or bottom.equals(1):
        return truncated
    # The remainder is negative just where truncation rounded up.
    return truncated + (top - truncated * bottom + bottom) / bottom - 1


def _round_to_even(top: Term, bottom: Term) -> Term:
    doubled = top * 2 + bottom
    above = _floor(doubled, bottom * 2)
    is_tie = 1 - minimum(doubled - above * bottom * 2, 1)
    is_odd = above - _floor(above, constant(2)) * 2
    return above - is_tie * is_odd


def _root(number: Term) -> Term:
    """The integer square root below 2^24, by Newton's method."""
    root = constant(math.isqrt(PROVED_BELOW))
    for _ in range(_NEWTON_STEPS):
        root = (root + number / root + 1) / 2
    return _unsigned(root - _is_less(number, root * root))


def _fraction(value: Array) -> _Ratio:
    """The simplest fraction that the float stands for, such as 7/10 for 0.69999999."""
    applies(abs(float(value)) < 1 << 31)
    exact = Fraction(float(value))
    candidates = [exact.limit_denominator(limit) for limit in _DENOMINATORS]
    simplest = next((each for each in candidates if value.dtype.type(float(each)) == value), candidates[-1])
    rounding = _Rounding.NONE if simplest == exact and exact.denominator <= 1000 else _Rounding.UNKNOWN
    return _Ratio(constant(simplest.numerator), constant(simplest.denominator), rounding)


def _over_one_bottom(a: _Ratio, b: _Ratio) -> tuple[Term, Term, Term]:
    """Both numerators, and their common denominator."""
    if a.bottom.op == b.bottom.op == CONSTANT:
        bottom = constant(np.lcm(a.bottom.value, b.bottom.value))
        return a.top * (bottom / a.bottom), b.top * (bottom / b.bottom), bottom
    return a.top * b.bottom, b.top * a.bottom, a.bottom * b.bottom


def _quotient(a: _Ratio, b: _Ratio) -> _Ratio:
    top = a.top * b.bottom
    bottom = a.bottom * b.top
    if not bottom.never_negative:
        sign = 1 - _is_less(bottom, constant(0)) * 2
        top = top * sign
        bottom = _unsigned(bottom * sign)
    if not a.rounding is b.rounding is _Rounding.NONE:
        rounding = _Rounding.UNKNOWN
    elif b.top.op == CONSTANT and abs(int(b.top.value)).bit_count() == 1:
        rounding = _Rounding.NONE
    else:
        rounding = _Rounding.ONCE
    # Where the floats would divide by zero there is no size to match, but integers must not trap.
    return _Ratio(top, maximum(bottom, 1), rounding)


def _combined(op: str, a: _Ratio, b: _Ratio) -> _Ratio:
    rounding = _Rounding.NONE if a.rounding is b.rounding is _Rounding.NONE else _Rounding.UNKNOWN
    if op == "Mul":
        return _Ratio(a.top * b.top, a.bottom * b.bottom, rounding)
    first, second, bottom = _over_one_bottom(a, b)
    formulas = {"Add": Term.__add__, "Sub": Term.__sub__, "Max": maximum, "Min": minimum}
    return _Ratio(formulas[op](first, second), bottom, rounding)


def _compared(op: str, a: _Ratio, b: _Ratio) -> Term:
    first, second, _ = _over_one_bottom(a, b)
    if op == "Less":
        return _is_less(first, second)
    if op == "Greater":
        return _is_less(second, first)
    return _unsigned(1 - _is_less(first, second) - _is_less(second, first))


def _logical(op: str, a: Term, b: Term | None = None) -> Term:
    if b is None:
        return _unsigned(1 - a)
    return _unsigned({"And": a * b, "Or": a + b - a * b, "Xor": a + b - a * b * 2}[op])


def _rounded(op: str, x: _Ratio) -> Term:
    """A Cast truncates."""
    if x.bottom.equals(1):
        return x.top
    if op == "Ceil":
        return _floor(x.top + _unsigned(x.bottom - 1), x.bottom)
    if op == "Round":
        return _round_to_even(x.top, x.bottom)
    return _floor(x.top, x.bottom) if op == "Floor" else x.top / x.bottom


class IntegerForms:
    """Gives the integer form of formulas, and keeps the bound below which all of them are exact."""

    def __init__(self) -> None:
        # None until a float has been restated.
        self.exact_below: int | None = None
        self._ratio = functools.cache(self._restated)
        self._tried: dict[str, int] = {}

    def of(self, term: Term) -> Term:
        applies(term.dtype not in dtypes.FLOATS)
        whole = self._ratio(term).top
        return applied("Greater", whole, constant(0)) if term.dtype == dtypes.BOOL else whole.cast(term.dtype)

    def _restated(self, term: Term) -> _Ratio:
        applies(term.dtype in (dtypes.BOOL, INT32, INT64, FLOAT, DOUBLE))
        if term.op == CONSTANT:
            return _fraction(term.value) if term.dtype in dtypes.FLOATS else _whole(term.cast(INT64))
        if term.op == ELEMENT:
            applies(term.dtype not in dtypes.FLOATS)
            return _whole(
                applied("Where", term, constant(1), constant(0)) if term.dtype == dtypes.BOOL else term.cast(INT64)
            )
        if term.op in ("Cast", "Ceil", "Floor", "Round"):
            return self._converted(term, term.operands[0])
        operands = [self._ratio(operand) for operand in term.operands]
        if term.op in COMPARISONS:
            is_proved = all(operand.rounding is _Rounding.NONE for operand in operands)
            return self._settled(term, _compared(term.op, *operands), is_proved)
        return self._arithmetic(term, operands)

    def _arithmetic(self, term: Term, operands: list[_Ratio]) -> _Ratio:
        x = operands[0]
        if term.op in ("And", "Not", "Or", "Xor"):
            return _whole(_logical(term.op, *(operand.top for operand in operands)))
        if term.op == "Abs":
            return replace(x, top=_unsigned(maximum(x.top, -x.top)))
        if term.op == "Where":
            otherwise = _whole(_logical("Not", x.top))
            return _combined("Add", _combined("Mul", x, operands[1]), _combined("Mul", otherwise, operands[2]))
        if term.op == "Div":
            return _quotient(*operands) if term.dtype in dtypes.FLOATS else _whole(x.top / operands[1].top)
        applies(term.op in ("Add", "Max", "Min", "Mul", "Sub"))
        return _combined(term.op, *operands)

    def _converted(self, term: Term, operand: Term) -> _Ratio:
        truncates = term.op == "Cast" and term.dtype in dtypes.INTEGERS
        if operand.op == "Sqrt" and (truncates or term.op == "Floor"):
            square = self._ratio(operand.operands[0])
            applies(square.bottom.equals(1))
            return self._settled(term, _root(square.top), square.rounding is _Rounding.NONE)
        x = self._ratio(operand)
        if term.dtype == dtypes.BOOL:
            is_zero = _compared("Equal", x, _whole(constant(0)))
            return self._settled(term, _logical("Not", is_zero), x.rounding is not _Rounding.UNKNOWN)
        if term.op == "Cast" and not truncates:
            self.exact_below = self.exact_below or PROVED_BELOW
            return x
        is_proved = x.rounding is _Rounding.NONE or (x.rounding is _Rounding.ONCE and term.op != "Round")
        return self._settled(term, _rounded(term.op, x), is_proved)

    def _settled(self, term: Term, whole: Term, is_proved: bool) -> _Ratio:
        if not is_proved:
            if len(term.elements) > 1:
                raise Declined("its floats round in a way that depends on several sizes")
            key = _text(term)
            if key not in self._tried:
                self._tried[key] = _first_difference(term, whole)
            if self._tried[key] < _LEAST_BOUND:
                raise Declined("no integer formula rounds as its floats do")
            self.exact_below = min(self.exact_below or PROVED_BELOW, self._tried[key])
        return _whole(whole)


def _text(term: Term) -> str:
    """The same for formulas that differ only in which element they read."""
    numbers = {part: number for number, part in enumerate(parts(term))}
    return repr([(p.op, p.dtype, p.value, p.never_negative, [numbers[o] for o in p.operands]) for p in numbers])


def _first_difference(term: Term, whole: Term) -> int:
    """The smallest magnitude of the one element at which the integers, held in int32, differ from the floats."""
    is_signed = not all(element.never_negative for element in term.elements)
    for start in range(0, _TRIED_BELOW, _LEAST_BOUND):
        numbers = np.arange(start, start + _LEAST_BOUND)
        if is_signed:
            numbers = np.concatenate([numbers, -numbers])
        floats = evaluated(term, numbers)
        integers = evaluated(whole, numbers)
        differs = integers[whole] != floats[term]
        for values in integers.values():
            differs |= np.abs(values) >= 1 << 31
        for values in floats.values():
            differs &= np.isfinite(values)
        if differs.any():
            return int(np.abs(numbers[differs]).min())
    return _TRIED_BELOW
