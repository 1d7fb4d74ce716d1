"""Bitwise operators, by integer arithmetic."""

from __future__ import annotations

import numpy as np

from onnxfix._toolkit.cases import I8, I32, I64, U8, Case, const
from onnxfix._toolkit.graph import dtypes
from onnxfix._toolkit.rules import Builder, Stage, Value, lower, require

from ...idioms import clamp
from ..equivalents.retyping import wrapped_like


def _roomy(x: Value) -> Value:
    require(x.dtype != dtypes.UINT64, "no signed type holds uint64")
    return x.cast(dtypes.INT32 if dtypes.bits(x.dtype) < 32 else dtypes.INT64)


def _floor_divide(x: Value, divisor: Value) -> Value:
    """For a positive divisor."""
    quotient = x / divisor
    return quotient - (quotient * divisor > x).cast(x.dtype)


@lower("BitwiseNot", Case(I32(2, 3)), Case(U8(2, 3)), priority=10)
def bitwise_not(g: Builder, x: Value) -> Value:
    """Subtract from the number whose bits are all set."""
    return g.Sub(np.array(-1).astype(dtypes.to_numpy(x.dtype)), x)


@lower(
    "BitwiseAnd BitwiseOr BitwiseXor",
    Case(I32(2, 3), I32(3)),
    Case(U8(2, 3), U8(2, 1), op="BitwiseXor"),
    Case(I64(2, 3), I64(3), op="BitwiseOr"),
)
def bitwise(g: Builder, x: Value, b: Value) -> Value:
    """Split both operands into their bits along a new axis, combine those, and add them up."""
    first = _roomy(x)
    second = _roomy(b)
    width = dtypes.bits(x.dtype)
    signed = x.dtype in dtypes.SIGNED
    powers = g.const(1 << np.arange(width - signed), first.dtype)

    def digits(value: Value) -> Value:
        shifted = _floor_divide(g.Unsqueeze(value, [-1]), powers)
        return g.Abs(shifted - shifted / 2 * 2)

    # Summed in halves, since some runtimes add integers in floating point.
    parts = digits(first) * digits(second) * powers
    both = _sum_last(g, parts, width - signed)
    if signed:
        both = both + ((first < 0) & (second < 0)).cast(first.dtype) * -(1 << (width - 1))
    result = {"BitwiseAnd": both, "BitwiseOr": first - both + second, "BitwiseXor": first - both + (second - both)}
    return result[g.node.op].cast(x.dtype)


def _sum_last(g: Builder, parts: Value, count: int) -> Value:
    if count <= 52:
        return g.ReduceSum(parts, [-1], keepdims=0)
    low, high = g.multi("Split", 2, parts, [32, count - 32], axis=-1)
    return g.ReduceSum(low, [-1], keepdims=0) + g.ReduceSum(high, [-1], keepdims=0)


@lower(
    "BitShift",
    Case(U8(2, 3), U8(2, 3, high=9), direction="LEFT"),
    Case(I8(2, 3), I8(2, 3, low=-1, high=9), direction="RIGHT"),
    Case(I32(2, 3), const(30, "int32"), direction="LEFT"),
    Case(I64(2, 4), const([0, 3, 63, 64], "int64"), direction="RIGHT"),
)
def bit_shift(g: Builder, x: Value, y: Value, direction: str) -> Value:
    """Multiply or divide by a power of two from a table."""
    value = _roomy(x)
    amount = _roomy(y)
    width = dtypes.bits(x.dtype)
    # A negative amount, like one of the type's width or more, shifts every bit out.
    amount = clamp(g, amount, -1, width)
    amount = amount + (amount < 0).cast(amount.dtype) * (width + 1)
    if direction == "LEFT":
        factors = np.array([1 << n for n in range(width)] + [0], np.uint64).astype(np.int64)
        result = value * g.Gather(g.const(factors, value.dtype), amount, axis=0)
        return (wrapped_like(g, result, x.dtype) if width < 64 else result).cast(x.dtype)
    # 2^63 does not fit int64, so the widest shifts take two steps.
    steps = [np.minimum(np.arange(width + 1), 62)]
    if width == 64:
        steps.append(np.arange(width + 1) - steps[0])
    for step in steps:
        value = _floor_divide(value, g.Gather(g.const(1 << step, value.dtype), amount, axis=0))
    return value.cast(x.dtype)


@lower(
    "BitShift",
    Case(I32(2, 3), I32(2, 3, low=-2, high=34), direction="LEFT"),
    Case(I32(2, 3), I32(2, 3, low=-2, high=34), direction="RIGHT"),
    stage=Stage.SPELLING,
    ignores="*",
    priority=90,
)
def shift_within_width(g: Builder, x: Value, y: Value, direction: str) -> Value:
    """Clip the amount, and give what is left once every bit is shifted out, for a runtime that wraps the amount."""
    clipped = g.Clip(y, 0, dtypes.bits(x.dtype) - 1)
    shifted = g.kept(y=clipped).first
    keeps_sign = direction == "RIGHT" and x.dtype in dtypes.SIGNED
    return g.Where(g.Equal(clipped, y), shifted, -(x < 0).cast(x.dtype) if keeps_sign else 0)
