"""Element-wise arithmetic."""

from __future__ import annotations

import functools
import math
import operator

import numpy as np

from onnxfix._graph import dtypes
from onnxfix._rules import F16, F32, I32, I64, Builder, Case, Condition, Value, applies, const, lower, require

from ..idioms import widened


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
        g.warn("int64 Pow is computed in float64, which is exact only below 2^53.")
    return g.Pow(x.cast(dtypes.DOUBLE), y.cast(dtypes.DOUBLE)).cast(x.dtype)


def _floored(g: Builder, rest: Value, b: Value) -> Value:
    """From the remainder with the dividend's sign to the one with the divisor's."""
    return g.Where(((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)), rest + b, rest)


@lower(
    "Mod",
    Case(I64(3, 4), const([7, -7, 3, -1], "int64")),
    Case(I32(3, 4), const(7, "int32")),
    Case(I32(3, 4), I32(4, low=1), fmod=1),
    priority=40,
)
def integer_mod(g: Builder, x: Value, b: Value, fmod: int) -> Value:
    """a - a / b * b, moved to the divisor's sign unless fmod is set."""
    applies(x.dtype in dtypes.INTEGERS)
    rest = x - x / b * b
    if fmod or x.dtype in dtypes.UNSIGNED:
        return rest
    if b.known is not None and (np.abs(b.known.astype(np.float64)) < 1 << (dtypes.bits(x.dtype) - 2)).all():
        shifted = rest + b
        return shifted - shifted / b * b
    return _floored(g, rest, b)


@lower("Mod", Case(F32(3, 4), F32(4, low=0.5)), priority=30)
def float_mod_to_fmod(g: Builder, x: Value, b: Value, fmod: int) -> Value:
    """Take the truncated remainder, and move it to the divisor's sign."""
    applies(x.dtype in dtypes.FLOATS and not fmod)
    return _floored(g, g.Mod(x, b, fmod=1), b)


@lower(
    "Mod",
    Case(F32(3, 4), const(0.75), fmod=1),
    Case(F32(3, 4, low=-2000, high=2000), const(0.1), fmod=1),
    Case(F16(3, 4), const(-2, "float16")),
    priority=20,
    conditions=[Condition.MODERATE, Condition.NOT_TINY],
)
def float_mod(g: Builder, x: Value, b: Value, fmod: int) -> Value:
    """Subtract the whole multiples. This loses digits where the quotient is very large."""
    applies(x.dtype in dtypes.FLOATS)
    if b.known is None or (np.abs(np.frexp(b.known.astype(np.float64))[0]) != 0.5).any():
        g.exact_for(Condition.MODERATE)
        g.warn("Mod of floats is computed from the quotient, so it loses as many digits as the quotient has.")
    if b.known is None:
        g.exact_for(Condition.NOT_TINY)
    a = widened(x)
    divisor = widened(b)
    size = g.Abs(a)
    step = g.Abs(divisor)
    multiples = g.Floor(size / step)
    rest = size
    for part in _short_parts(g, step):
        rest = rest - multiples * part
    rest = g.Where(size < step, size, rest)
    rest = g.Where(rest < 0, rest + step, rest)
    rest = g.Where(a < 0, -rest, rest)
    return (rest if fmod else _floored(g, rest, divisor)).cast(x.dtype)


def _short_parts(g: Builder, step: Value) -> list[Value]:
    """A float32 constant as a sum of parts of 8 bits, whose products with numbers below 2^16 are exact."""
    if step.known is None or step.dtype != dtypes.FLOAT or not (np.isfinite(step.known) & (step.known > 0)).all():
        return [step]
    parts = []
    rest = np.asarray(step.known)
    while rest.any():
        fraction, exponent = np.frexp(rest)
        part = np.ldexp(np.floor(fraction * 256), exponent - 8)
        parts.append(g.const(part, dtypes.FLOAT))
        rest = rest - part
    return parts or [step]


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
