"""Element-wise arithmetic."""

from __future__ import annotations

import functools
import math
import operator

import numpy as np

from onnxfix._toolkit.cases import F16, F32, I32, I64, Case, const
from onnxfix._toolkit.graph import dtypes
from onnxfix._toolkit.rules import Builder, Condition, Stage, Value, applies, lower, require

from ...idioms import widened


@lower("Sum Mean", Case(F32(2, 3), F32(3), F32(2, 1)), Case(F32(2, 3), F32(3), op="Mean"))
def sum_to_add(g: Builder, inputs: list[Value]) -> Value:
    """A chain of Add."""
    total: Value = functools.reduce(operator.add, inputs)
    return total / len(inputs) if g.node.op == "Mean" else total


@lower("Max Min", Case(F32(2, 3), const(0.5)), priority=40)
def min_max_to_clip(g: Builder, inputs: list[Value]) -> Value:
    """Clip, where one of two floats is a constant number."""
    applies(len(inputs) == 2 and inputs[0].dtype in dtypes.FLOATS)
    x, bound = inputs if inputs[1].known is not None else inputs[::-1]
    applies(bound.known is not None and bound.known.size == 1 and bound.rank <= x.rank)
    limit = np.asarray(bound.known).item()
    applies(not math.isnan(limit))
    return g.Clip(x, limit, np.inf) if g.node.op == "Max" else g.Clip(x, -np.inf, limit)


@lower("Min", Case(F32(2, 3), F32(3), F32(2, 1)), priority=30)
def min_by_max(g: Builder, inputs: list[Value]) -> Value:
    """Negate the Max of the negated floats."""
    applies(inputs[0].dtype in dtypes.FLOATS)
    largest = g.Max(*(-value for value in inputs))
    g.final.add(largest.name)  # What would replace the Max can replace the Min as well.
    return -largest


@lower("Max Min", Case(I64(2, 3), I64(3), I64(2, 1)), Case(F32(2, 3), F32(2, 3), op="Min"), priority=20)
def min_max_to_where(g: Builder, inputs: list[Value]) -> Value:
    """Compare and select, which is exact for integers of any size."""
    best, *others = inputs
    for other in others:
        wins = best < other if g.node.op == "Max" else best > other
        if other.dtype in dtypes.FLOATS and other.known is None:
            wins = wins | g.IsNaN(other)
        best = g.Where(wins, other, best)
    return best


@lower("Neg", Case(I32(2, 3)), priority=10)
def negate(g: Builder, x: Value) -> Value:
    """Multiply by -1."""
    return x * -1


@lower("Abs", Case(I32(2, 3)), priority=10)
def absolute(g: Builder, x: Value) -> Value:
    """Max(x, -x)."""
    return x if x.dtype in dtypes.UNSIGNED else g.Max(x, -x)


@lower("Reciprocal", Case(F32(2, 3)), priority=10)
def reciprocal(g: Builder, x: Value) -> Value:
    """1 / x."""
    return 1 / x


@lower("Div", Case(const(1.0), F32(2, 3, low=0.5)), priority=30)
def one_over(g: Builder, x: Value, b: Value) -> Value:
    """Reciprocal, where the dividend is 1."""
    applies(x.dtype in dtypes.FLOATS and x.known is not None and x.known.size == 1 and x.rank <= b.rank)
    applies(np.all(x.known == 1))
    return g.Reciprocal(b)


@lower("Sign", Case(F32(2, 3)), Case(I32(2, 3)), priority=10)
def sign(g: Builder, x: Value) -> Value:
    """The difference of two comparisons."""
    result = (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)
    # Clipping keeps NaN and tames infinity, so this adds NaN to NaN alone.
    return result + g.Clip(x, -1, 1) * 0 if x.dtype in dtypes.FLOATS else result


@lower("Round", Case(F32(3, 4)), Case(const([0.5, 1.5, -2.5, 0.49999997, 8388609])), priority=10)
def round_to_even(g: Builder, x: Value) -> Value:
    """Floor, plus one above a half and at a half after an odd number."""
    below = g.Floor(x)
    rest = x - below
    is_odd = g.Floor(below * 0.5) * 2 < below
    return below + ((rest > 0.5) | (~(rest < 0.5) & is_odd)).cast(x.dtype)


@lower("Pow", Case(I32(2, 3, low=-9, high=9), const(3, "int32")), Case(F32(2, 3), const(2, "int64")), priority=30)
def power_by_multiplying(g: Builder, x: Value, y: Value) -> Value:
    """Multiply out a small whole exponent."""
    exponent = y.known.item() if y.known is not None and y.known.size == 1 and y.rank <= x.rank else 0
    applies(exponent in (1, 2, 3, 4))
    result: Value = functools.reduce(operator.mul, [x] * int(exponent))
    return result


@lower(
    "Pow",
    Case(F32(2, 3, low=0.1), I64(2, 3, low=-3, high=3)),
    Case(I32(2, 3, low=1, high=6), I32(2, 3, low=0, high=5)),
    priority=20,
    conditions=[Condition.INTEGERS_BELOW_2_53],
)
def power_in_one_type(g: Builder, x: Value, y: Value) -> Value:
    """Give the base and the exponent one float type."""
    if x.dtype in dtypes.FLOATS:
        applies(x.dtype != y.dtype)
        common = dtypes.DOUBLE if dtypes.DOUBLE in (x.dtype, y.dtype) else dtypes.FLOAT
        return g.Pow(x.cast(common), y.cast(common)).cast(x.dtype)
    if x.dtype == dtypes.INT64:
        g.exact_for(Condition.INTEGERS_BELOW_2_53)
    return g.Pow(x.cast(dtypes.DOUBLE), y.cast(dtypes.DOUBLE)).cast(x.dtype)


@lower("Log1p", Case(F32(2, 3, low=-0.9)), Case(F16(2, 3, low=-1e-3, high=1e-3)), priority=10)
def log1p(g: Builder, x: Value) -> Value:
    """Log(1 + x), with a series near 0, where the sum would round x away."""
    y = widened(x)
    # The terms of 2 * atanh(y / (2 + y)) fall fast enough for float64.
    ratio = y / (y + 2)
    series = _polynomial(ratio * ratio, [2 / n for n in range(1, 11 if y.dtype == dtypes.DOUBLE else 7, 2)]) * ratio
    return g.Where(g.Abs(y) < 0.06, series, g.Log(y + 1)).cast(x.dtype)


@lower("Expm1", Case(F32(2, 3)), Case(F32(2, 3, low=-1e-6, high=1e-6)), priority=10)
def expm1(g: Builder, x: Value) -> Value:
    """Exp(x) - 1, with a series near 0, where the difference would cancel."""
    y = widened(x)
    series = _polynomial(y, [1 / math.factorial(n) for n in range(1, 10 if y.dtype == dtypes.DOUBLE else 6)]) * y
    return g.Where(g.Abs(y) < 0.1, series, g.Exp(y) - 1).cast(x.dtype)


def _polynomial(x: Value, coefficients: list[float]) -> Value:
    result = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        result = result * x + coefficient
    return result


@lower("Sinh Cosh", Case(F32(2, 3)), Case(F32(2, 3), op="Cosh"), priority=10)
def hyperbolic(g: Builder, x: Value) -> Value:
    """From Exp and Tanh."""
    y = widened(x)
    cosh = g.Exp(y - math.log(2)) + g.Exp(-y - math.log(2))
    return (cosh if g.node.op == "Cosh" else g.Tanh(y) * cosh).cast(x.dtype)


@lower("Sin", Case(F32(2, 3)), priority=10)
def sine(g: Builder, x: Value) -> Value:
    """Tan * Cos, which keeps its precision near 0."""
    require(x.dtype != dtypes.FLOAT16, "the tangent would overflow float16")
    return g.Tan(x) * g.Cos(x)


@lower("Exp", Case(F32(2, 3)), stage=Stage.SPELLING, priority=90)
def exp_around_nan(g: Builder, x: Value) -> Value:
    """Lead NaN past the node, for a kernel that makes a number of it."""
    is_number = g.Equal(x, x)
    return g.Where(is_number, g.kept(x=g.Where(is_number, x, 0)).first, x)


@lower("Sqrt", Case(F32(2, 3, low=0)), priority=10)
def sqrt_as_power(g: Builder, x: Value) -> Value:
    """Pow with a half. Adding 0 * Relu(-x) keeps the NaN of minus infinity."""
    return g.Pow(x, 0.5) + g.Relu(-x) * 0
