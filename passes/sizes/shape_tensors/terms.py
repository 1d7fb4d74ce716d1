"""One element of a size tensor, as a formula over the elements of others."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxfix._toolkit.graph import INT64, Array, dtypes

CONSTANT = "constant"
ELEMENT = "element"
COMPARISONS = ("Equal", "Greater", "Less")


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Cast": np.asarray,
    "Ceil": np.ceil,
    "Div": _divide,
    "Equal": np.equal,
    "Floor": np.floor,
    "Greater": np.greater,
    "Less": np.less,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mul": np.multiply,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Round": np.rint,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Where": np.where,
    "Xor": np.logical_xor,
}
_KEEP_SIGN = ("Add", "Cast", "Ceil", "Div", "Floor", "Min", "Mul", "Round", "Sqrt", "Where")


@dataclass(frozen=True, eq=False)
class Term:
    """A constant, an element of a tensor that the model has, or one of FUNCTIONS on other terms."""

    op: str
    dtype: int
    operands: tuple[Term, ...] = ()
    value: Any = None
    # For an element, be its value known or not: its tensor, and its position there in row-major order.
    tensor: str = ""
    position: int = 0
    never_negative: bool = False

    @functools.cached_property
    def elements(self) -> frozenset[Term]:
        """The elements that the formula depends on."""
        if self.op == ELEMENT:
            return frozenset([self])
        return frozenset[Term]().union(*(operand.elements for operand in self.operands))

    def equals(self, number: int) -> bool:
        return self.op == CONSTANT and bool(self.value == number)

    def like(self, other: Term | int) -> Term:
        return other if isinstance(other, Term) else constant(other, self.dtype)

    def cast(self, dtype: int) -> Term:
        return self if dtype == self.dtype else applied("Cast", self, dtype=dtype)

    def __add__(self, other: Term | int) -> Term:
        other = self.like(other)
        if self.equals(0):
            return other
        return self if other.equals(0) else applied("Add", self, other)

    def __sub__(self, other: Term | int) -> Term:
        other = self.like(other)
        return self if other.equals(0) else applied("Sub", self, other)

    def __mul__(self, other: Term | int) -> Term:
        other = self.like(other)
        if self.equals(1):
            return other
        return self if other.equals(1) else applied("Mul", self, other)

    def __truediv__(self, other: Term | int) -> Term:
        """ONNX's Div, which truncates integers toward zero."""
        other = self.like(other)
        return self if other.equals(1) else applied("Div", self, other)

    def __rsub__(self, other: int) -> Term:
        return self.like(other) - self

    def __neg__(self) -> Term:
        return 0 - self


def constant(value: Any, dtype: int = INT64) -> Term:
    number = np.asarray(value).astype(dtypes.to_numpy(dtype))
    return Term(CONSTANT, dtype, value=number, never_negative=bool(number >= 0))


def applied(op: str, *operands: Term, dtype: int = 0) -> Term:
    dtype = dtype or (dtypes.BOOL if op in COMPARISONS else operands[-1].dtype)
    if all(operand.op == CONSTANT for operand in operands):
        with np.errstate(all="ignore"):
            return constant(FUNCTIONS[op](*(operand.value for operand in operands)), dtype)
    signs = [operand.never_negative for operand in operands]
    never_negative = (
        dtype == dtypes.BOOL or op == "Abs" or (op == "Max" and any(signs)) or (op in _KEEP_SIGN and all(signs))
    )
    return Term(op, dtype, operands, never_negative=never_negative)


def maximum(first: Term, second: Term | int) -> Term:
    second = first.like(second)
    return first if first.never_negative and second.equals(0) else applied("Max", first, second)


def minimum(first: Term, second: Term | int) -> Term:
    return applied("Min", first, first.like(second))


def parts(term: Term) -> list[Term]:
    """Each part of a formula once, operands first."""
    found: dict[Term, None] = {}

    def visit(part: Term) -> None:
        if part not in found:
            for operand in part.operands:
                visit(operand)
            found[part] = None

    visit(term)
    return list(found)


def evaluated(term: Term, numbers: Array) -> dict[Term, Array]:
    """What each part of a formula of one element gives for these numbers, in the formula's own types."""
    values: dict[Term, Array] = {}
    with np.errstate(all="ignore"):
        for part in parts(term):
            if part.op == CONSTANT:
                result = part.value
            elif part.op == ELEMENT:
                result = numbers
            else:
                result = FUNCTIONS[part.op](*(values[operand] for operand in part.operands))
            values[part] = np.asarray(result).astype(dtypes.to_numpy(part.dtype), copy=False)
    return values
