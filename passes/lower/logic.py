"""Comparisons and boolean operators."""

from __future__ import annotations

import numpy as np

from onnxfix._graph import dtypes
from onnxfix._rules import BOOL, F32, I64, Builder, Case, Value, applies, const, lower

_SPECIAL = const([np.nan, np.inf, -np.inf, 1, 0])


@lower("GreaterOrEqual LessOrEqual", Case(I64(2, 3), I64(3)), Case(F32(2, 5), _SPECIAL, op="LessOrEqual"), priority=20)
def or_equal(g: Builder, x: Value, b: Value) -> Value:
    """The opposite comparison negated; for floats, where NaN breaks that, the strict one or Equal."""
    low, high = (b, x) if g.node.op == "GreaterOrEqual" else (x, b)
    return (low < high) | g.Equal(low, high) if x.dtype in dtypes.FLOATS else ~(low > high)


@lower("Equal", Case(F32(2, 5), _SPECIAL), priority=20)
def equal_by_order(g: Builder, x: Value, b: Value) -> Value:
    """Neither less nor greater, and not NaN."""
    applies(x.dtype in dtypes.FLOATS)
    return ~((x < b) | (x > b) | g.IsNaN(x) | g.IsNaN(b))


@lower("IsNaN", Case(F32(2, 3)), Case(_SPECIAL), priority=10)
def is_nan(g: Builder, x: Value) -> Value:
    """NaN is the one value that is neither below 1 nor above 0."""
    return ~((x < 1) | (x > 0))


@lower("IsInf", Case(_SPECIAL), Case(_SPECIAL, detect_positive=0), priority=10)
def is_inf(g: Builder, x: Value, detect_negative: int, detect_positive: int) -> Value:
    """Compare with the largest finite number."""
    x = x if x.dtype == dtypes.DOUBLE else x.cast(dtypes.FLOAT)
    largest = float(np.finfo(dtypes.to_numpy(x.dtype)).max)
    if detect_negative and detect_positive:
        return g.Abs(x) > largest
    return x < -largest if detect_negative else x > (largest if detect_positive else np.inf)


@lower("Xor", Case(BOOL(2, 3), BOOL(3)), priority=20)
def exclusive_or(g: Builder, x: Value, b: Value) -> Value:
    """Or, but not And."""
    return (x | b) & ~(x & b)


@lower("Where", Case(BOOL(2, 3), BOOL(3), BOOL(2, 1)), priority=40)
def where_of_booleans(g: Builder, inputs: list[Value]) -> Value:
    """And and Or, for boolean values."""
    condition, chosen, other = inputs
    applies(chosen.dtype == dtypes.BOOL)
    return (condition & chosen) | (~condition & other)


@lower("Where", Case(BOOL(2, 3), I64(3), I64(2, 1)), priority=30)
def where_of_integers(g: Builder, inputs: list[Value]) -> Value:
    """Multiply by the condition, which is exact for integers."""
    condition, chosen, other = inputs
    applies(chosen.dtype in dtypes.INTEGERS)
    flag = condition.cast(chosen.dtype)
    return flag * chosen + (1 - flag) * other
