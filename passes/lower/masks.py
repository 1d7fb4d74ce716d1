"""Booleans and integers by way of floats, for runtimes that have little else."""

from __future__ import annotations

import numpy as np

from onnxfix._graph import dtypes
from onnxfix._graph.dtypes import FLOAT
from onnxfix._rules import BOOL, F32, I32, Builder, Case, Condition, Stage, Value, applies, const, lower

from .retyping import wrapped_like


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
    "Cast", Case(F32(2, 3), to=dtypes.BOOL), Case(I32(2, 3, low=-2, high=2), to=dtypes.BOOL), ignores="*", priority=30
)
def cast_by_comparison(g: Builder, x: Value, to: int) -> Value:
    """True is whatever does not equal zero."""
    applies(to == dtypes.BOOL and x.dtype in dtypes.FLOATS | dtypes.INTEGERS)
    return ~g.Equal(x, 0)


def truncated(g: Builder, x: Value) -> Value:
    return g.Floor(g.Relu(x)) - g.Floor(g.Relu(-x))


@lower("Cast", Case(F32(2, 3), to=dtypes.INT32), ignores="*", priority=20)
def cast_after_truncating(g: Builder, x: Value, to: int) -> Value:
    """Cut the fraction off with Floor first, for a runtime whose Cast leaves it."""
    applies(to in dtypes.INTEGERS and x.dtype in dtypes.FLOATS)
    return g.kept(x=truncated(g, x)).first


@lower("Cast", Case(I32(2, 3, low=-300, high=300), to=dtypes.INT8), ignores="*", priority=10)
def cast_after_wrapping(g: Builder, x: Value, to: int) -> Value:
    """Bring integers into the range of a small type first, for a runtime whose Cast does not wrap around."""
    applies(x.dtype in dtypes.INTEGERS and to in dtypes.INTEGERS and dtypes.bits(to) <= 16)
    wide = x.cast(dtypes.INT32 if dtypes.bits(x.dtype) <= 16 else x.dtype)
    applies(wide.dtype in dtypes.SIGNED)
    return wrapped_like(g, wide, to).cast(FLOAT).cast(to)


@lower(
    "Add Gather Mul Sub",
    Case(I32(2, 3), I32(3)),
    Case(I32(4, 3), I32(2, low=0, high=3), op="Gather"),
    stage=Stage.NARROWING,
    ignores="*",
    conditions=[Condition.INTEGERS_BELOW_2_24],
)
def integers_in_floats(g: Builder, x: Value, inputs: list[Value]) -> Value:
    """Compute wide integers in float32, where the target has no other type."""
    applies(x.dtype in dtypes.INTEGERS and dtypes.bits(x.dtype) > 16)
    g.exact_for(Condition.INTEGERS_BELOW_2_24)
    second = inputs[1] if g.node.op == "Gather" else inputs[1].cast(FLOAT)
    return g.op(g.node.op, x.cast(FLOAT), second, **g.node.attrs).cast(x.dtype)


@lower("Div", Case(I32(2, 3), I32(3, low=1, high=9)), priority=20, conditions=[Condition.INTEGERS_BELOW_2_24])
def integer_div_in_floats(g: Builder, x: Value, b: Value) -> Value:
    """Divide in float32, and cut the fraction off."""
    applies(x.dtype in dtypes.INTEGERS)
    if dtypes.bits(x.dtype) > 16:
        g.exact_for(Condition.INTEGERS_BELOW_2_24)
    return truncated(g, x.cast(FLOAT) / b.cast(FLOAT)).cast(x.dtype)


@lower("Sqrt", Case(F32(2, 3, low=0)), priority=10)
def sqrt_as_power(g: Builder, x: Value) -> Value:
    """Pow with a half. Adding 0 * Relu(-x) keeps the NaN of minus infinity."""
    return g.Pow(x, 0.5) + g.Relu(-x) * 0
