"""Activations."""

from __future__ import annotations

import math

import numpy as np

from onnxfix._toolkit.cases import F16, F32, I32, I64, Case, const, weights
from onnxfix._toolkit.graph import dtypes
from onnxfix._toolkit.rules import Builder, Condition, Label, Outputs, Stage, Value, applies, lower, require
from onnxfix._toolkit.targets import LARGEST_EXPONENT

from ...idioms import along, arange, clip_bounds, concat, dim, widened


@lower("Gelu", Case(F32(2, 3)), Case(F16(2, 3), approximate="tanh"), priority=10, labels=[Label.FUSED_AGAIN])
def gelu(g: Builder, x: Value, approximate: str) -> Value:
    """The formula with Erf, or with Tanh where the node asks for that, in the form that runtimes fuse again."""
    y = widened(x)
    if approximate == "tanh":
        cubic = y + g.Pow(y, g.const(3, y.dtype)) * 0.044715
        return (y * 0.5 * (g.Tanh(cubic * math.sqrt(2 / math.pi)) + 1)).cast(x.dtype)
    return (y * (g.Erf(y / math.sqrt(2)) + 1) * 0.5).cast(x.dtype)


@lower("HardSwish", Case(F32(2, 3, low=-5, high=5)), priority=10)
def hard_swish(g: Builder, x: Value) -> Value:
    """x * HardSigmoid(x)."""
    return x * g.HardSigmoid(x, alpha=1 / 6, beta=0.5)


@lower("HardSigmoid", Case(F32(2, 3), alpha=0.4), priority=10)
def hard_sigmoid(g: Builder, x: Value, alpha: float, beta: float) -> Value:
    """A line, clipped to [0, 1]."""
    return g.Clip(x * alpha + beta, 0, 1)


@lower("Mish", Case(F32(2, 3)), priority=10)
def mish(g: Builder, x: Value) -> Value:
    """x * Tanh(Softplus(x))."""
    return x * g.Tanh(g.Softplus(x))


@lower("Swish", Case(F32(2, 3), alpha=1.5), priority=10)
def swish(g: Builder, x: Value, alpha: float) -> Value:
    """x * Sigmoid(alpha * x)."""
    return x * g.Sigmoid(x * alpha)


@lower("SwiGLU GeGLU", Case(F32(2, 3), F32(2, 3), alpha=2.0), Case(F16(2, 3), F16(2, 3), op="GeGLU"), ignores="*")
def gated_unit(g: Builder, x: Value, b: Value) -> Value:
    """The activation of one input times the other."""
    return (g.op("Swish" if g.node.op == "SwiGLU" else "Gelu", widened(x), **g.node.attrs) * widened(b)).cast(x.dtype)


@lower("Celu", Case(F32(2, 3), alpha=2.0), priority=10)
def celu(g: Builder, x: Value, alpha: float) -> Value:
    """A scaled Elu."""
    return g.Elu(x / alpha) * alpha if alpha > 0 else g.Relu(x) + g.Min(g.Expm1(x / alpha) * alpha, 0)


@lower("Elu Selu", Case(F32(2, 3), alpha=2.0), Case(F32(2, 3), op="Selu"), priority=10)
def elu(g: Builder, x: Value, alpha: float, gamma: float = 1.0) -> Value:
    """Relu plus the exponential part."""
    return (g.Relu(x) + g.Expm1(g.Min(x, 0)) * alpha) * gamma


@lower("PRelu", Case(F32(2, 3), F32(3)), name="leaky-relu", priority=20)
def leaky_relu_by_selecting(g: Builder, x: Value, slope: Value) -> Value:
    """A comparison and Where, for a slope that is computed."""
    applies(slope.known is None and x.dtype in dtypes.FLOATS)
    return g.Where(x < 0, x * slope, x)


@lower(
    "LeakyRelu PRelu",
    Case(F32(2, 3), alpha=0.1),
    Case(F32(2, 3), weights(3), op="PRelu"),
    priority=10,
    conditions=[Condition.FINITE],
)
def leaky_relu(g: Builder, x: Value, slope: Value | None, alpha: float | None) -> Value:
    """Relu(x) - slope * Relu(-x)."""
    if slope and slope.known is None and x.dtype in dtypes.FLOATS:
        g.exact_for(Condition.FINITE)
    return g.Relu(x) - g.Relu(-x) * (slope or alpha)


@lower("Relu", Case(I64(2, 3)), priority=10)
def relu(g: Builder, x: Value) -> Value:
    """Max(x, 0)."""
    return g.Max(x, 0)


@lower("Softplus", Case(F32(2, 3)), priority=10)
def softplus(g: Builder, x: Value) -> Value:
    """Relu(x) + Log1p(Exp(-|x|)), which does not overflow."""
    return g.Relu(x) + g.Log1p(g.Exp(-g.Abs(x)))


@lower("Softsign", Case(F32(2, 3)), priority=10)
def softsign(g: Builder, x: Value) -> Value:
    """x / (1 + |x|)."""
    return x / (g.Abs(x) + 1)


@lower("ThresholdedRelu", Case(F32(2, 3), alpha=0.5), priority=10)
def thresholded_relu(g: Builder, x: Value, alpha: float) -> Value:
    """A comparison and Where."""
    return g.Where(x > alpha, x, 0)


@lower("Shrink", Case(F32(2, 3), bias=0.3), priority=10)
def shrink(g: Builder, x: Value, bias: float, lambd: float) -> Value:
    """Two comparisons and Where."""
    require(x.dtype in dtypes.FLOATS, "its input is not a float")
    return g.Where(x < -lambd, x + bias, g.Where(x > lambd, x - bias, 0))


@lower("Clip", Case(F32(2, 3), None, const(1)), ignores="*", priority=20)
def clip_with_both_bounds(g: Builder, x: Value, min: Value | None, max: Value | None) -> Outputs:
    """Fill in a missing lower bound."""
    applies(min is None and max is not None)
    return g.same(min=clip_bounds(g, x, min, max)[0])


@lower("Clip", Case(I32(2, 3), const(-9, "int32"), const(9, "int32")), Case(F32(2, 3), F32()), priority=10)
def clip_to_min_max(g: Builder, x: Value, min: Value | None, max: Value | None) -> Value:
    """Max, then Min."""
    if x.dtype in dtypes.FLOATS:
        min, max = clip_bounds(g, x, min, max)
    x = g.Max(x, min) if min else x
    return g.Min(x, max) if max else x


@lower("Softmax LogSoftmax", Case(F32(2, 3, 4), axis=1), Case(F16(2, 3), op="LogSoftmax"))
def softmax(g: Builder, x: Value, axis: int) -> Value:
    """Subtract the maximum, exponentiate and normalize."""
    shifted = widened(x) - widened(g.ReduceMax(x, [axis]))
    powers = g.Exp(shifted)
    total = g.ReduceSum(powers, [axis])
    return (powers / total if g.node.op == "Softmax" else shifted - g.Log(total)).cast(x.dtype)


@lower("Hardmax", Case(F32(2, 3, 4), axis=1))
def hardmax(g: Builder, x: Value, axis: int) -> Value:
    """Compare each position with ArgMax."""
    searched = x
    if not (x.is_static(axis) and x.size(axis)):
        # ArgMax refuses an empty axis. A copy of the maximum at its end never wins.
        searched = concat(g, [x, g.ReduceMax(x, [axis])], x.axis(axis))
    is_best = g.Equal(g.ArgMax(searched, axis=axis), along(g, arange(g, dim(g, x, axis)), axis, x.rank))
    # A row that starts with NaN has no maximum.
    return (is_best & ~g.IsNaN(g.Gather(searched, [0], axis=x.axis(axis)))).cast(x.dtype)


@lower("Softplus", Case(F32(2, 3, low=-200, high=200)), stage=Stage.SPELLING, priority=90)
def softplus_below_overflow(g: Builder, x: Value) -> Value:
    """Clip the operand, for a kernel whose exponential overflows. Above that bound, the result is the operand."""
    applies(x.dtype == dtypes.FLOAT)
    return g.Max(x, g.kept(x=g.Clip(x, -np.inf, LARGEST_EXPONENT)).first)
