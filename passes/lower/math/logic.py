"""Comparisons and boolean operators."""

from __future__ import annotations

import numpy as np

from onnxfix._toolkit.cases import BOOL, F32, I64, Case, const
from onnxfix._toolkit.graph import FLOAT, dtypes
from onnxfix._toolkit.rules import Builder, Condition, Stage, Value, applies, lower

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
    """NaN is the one value whose magnitude is not above a negative bound. That is far off, so no tie is near."""
    return ~(g.Abs(x) > -(2**14))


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


@lower(
    "Greater GreaterOrEqual",
    Case(F32(2, 3), F32(3)),
    Case(F32(2, 3), const([np.nan, 0, 1]), op="GreaterOrEqual"),
    stage=Stage.SPELLING,
    priority=90,
)
def greater_as_less(g: Builder, x: Value, b: Value) -> Value:
    """Swap the operands, and ask the opposite way round."""
    return g.at(g.node.opset, g.node.op.replace("Greater", "Less"), 1, b, x)[0]


@lower(
    "And Or Xor",
    Case(BOOL(2, 3), BOOL(3)),
    Case(BOOL(2, 3), [True, False, True], op="Or"),
    Case(BOOL(2, 3), BOOL(2, 1), op="Xor"),
    priority=10,
)
def logic_by_arithmetic(g: Builder, x: Value, b: Value) -> Value:
    """Add the masks as floats, and compare the sum."""
    total = x.cast(FLOAT) + b.cast(FLOAT)
    if g.node.op == "Xor":
        return total * (2 - total) > 0.5
    return total > (1.5 if g.node.op == "And" else 0.5)


@lower("Not", Case(BOOL(2, 3)), priority=10)
def not_by_comparison(g: Builder, x: Value) -> Value:
    """The mask as floats is below a half."""
    return x.cast(FLOAT) < 0.5


@lower(
    "Where",
    Case([[True, False, True]], F32(2, 3), const(-np.inf), static=(1,)),
    priority=20,
    conditions=[Condition.NO_NAN],
)
def where_by_bounds(g: Builder, inputs: list[Value]) -> Value:
    """For a constant mask: push the value that is not chosen down to minus infinity with Min, and take the Max."""
    condition, chosen, other = inputs
    # A computed mask is often there to hide a NaN, which this would let through.
    applies(chosen.dtype in dtypes.FLOATS and condition.known is not None)
    g.exact_for(Condition.NO_NAN)
    bound = g.const(np.where(np.asarray(condition.known), np.inf, -np.inf), chosen.dtype)
    return g.Max(g.Min(chosen, bound), g.Min(other, -bound))


@lower(
    "Where And Or Xor",
    Case(const([[1, 0, 0], [0, 1, 1]], "bool"), F32(2, 3), const(2.0), static=True),
    Case(BOOL(2, 3), const([1, 0, 1], "bool"), op="And", static=True),
)
def computed_mask(g: Builder, inputs: list[Value]) -> Value:
    """Store a boolean constant as floats, and compare those when the model runs."""
    computed = [value for value in inputs if value.known is None]
    is_mask = [value.dtype == dtypes.BOOL and value.known is not None for value in inputs]
    applies(computed and any(is_mask))
    # Nothing is below itself. These zeros keep the comparison from being folded into a boolean constant again.
    numbers = computed[0].cast(dtypes.FLOAT)
    zeros = (numbers < numbers).cast(dtypes.FLOAT)
    operands = [
        value.cast(dtypes.FLOAT) > zeros if mask else value for value, mask in zip(inputs, is_mask, strict=True)
    ]
    return g.op(g.node.op, *operands)
