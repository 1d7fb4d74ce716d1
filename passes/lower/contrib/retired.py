"""Operators that a file has under ONNX's own domain, although ONNX retired them or never had them."""

from __future__ import annotations

import math
from collections.abc import Callable

from onnxfix._toolkit.cases import F32, Case, GraphCase
from onnxfix._toolkit.graph import dtypes
from onnxfix._toolkit.rules import Builder, Condition, Value, lower, require

from ...idioms import END, along, concat, take
from .fused import given_inputs

# The last opset at which onnxruntime runs the retired operators.
_RETIRED = 9
_IMAGE = F32(2, 3, 5, 6)


@lower(
    "Affine ParametricSoftplus ScaledTanh",
    *(
        Case(F32(2, 3), alpha=1.5, beta=0.5, op=op, opset=_RETIRED)
        for op in ("Affine", "ParametricSoftplus", "ScaledTanh")
    ),
)
def retired_activation(g: Builder, inputs: list[Value | None], alpha: float | None, beta: float | None) -> Value:
    """alpha * x + beta, alpha * Softplus(beta * x), or alpha * Tanh(beta * x)."""
    (x,) = given_inputs(inputs, 1)
    if g.node.op == "Affine":
        return x * (1.0 if alpha is None else alpha) + (beta or 0.0)
    require(alpha is not None and beta is not None, "it needs alpha and beta")
    return g.op("Tanh" if g.node.op == "ScaledTanh" else "Softplus", x * beta) * alpha


@lower(
    "ImageScaler Scale",
    Case(_IMAGE, scale=0.5, bias=[1.0, 2.0, 3.0], opset=_RETIRED),
    Case(_IMAGE, scale=0.5, op="Scale", opset=_RETIRED),
)
def retired_scaler(g: Builder, inputs: list[Value | None], bias: list[float] | None, scale: float = 1.0) -> Value:
    """Mul, and Add of a bias for each channel."""
    (x,) = given_inputs(inputs, 1)
    if not bias:
        return x * scale
    require(x.rank > 1, "its input has no channels")
    return x * scale + along(g, g.const(bias, x.dtype), 1, x.rank)


@lower(
    "Crop",
    Case(_IMAGE, border=[1, 2, 0, 1], opset=_RETIRED),
    Case(_IMAGE, border=[1, 2, 0, 0], scale=[2, 3], opset=_RETIRED),
)
def retired_crop(g: Builder, inputs: list[Value | None], border: list[int] | None, scale: list[int] | None) -> Value:
    """Slice."""
    (x,) = given_inputs(inputs, 1)
    require(x.rank == 4 and len(border or ()) == 4 and len(scale or ()) in (0, 2), "it needs an image and four borders")
    left, top, right, bottom = border or (0, 0, 0, 0)
    if scale:
        return take(g, take(g, x, 2, top, top + scale[0]), 3, left, left + scale[1])
    return take(g, take(g, x, 2, top, -bottom if bottom else END), 3, left, -right if right else END)


@lower("DynamicSlice", Case(_IMAGE, [1, 0], [4, -1], [2, 3], opset=_RETIRED))
def retired_slice(g: Builder, inputs: list[Value | None]) -> Value:
    """Slice."""
    return g.Slice(*given_inputs(inputs, 4 if len(inputs) == 4 else 3))


@lower(
    "ConstantFill",
    GraphCase(
        "opset 9 (float[n,3] x) => (float[n,3] y) { y = ConstantFill<value = 2.0>(x) }",
        means="opset 9 (float[n,3] x) => (y) { s = Shape(x)  y = ConstantOfShape<value = float[1] {2}>(s) }",
    ),
)
def retired_fill(
    g: Builder,
    inputs: list[Value | None],
    shape: list[int] | None,
    extra_shape: list[int] | None,
    dtype: int = dtypes.FLOAT,
    input_as_shape: int = 0,
    value: float = 0.0,
) -> Value:
    """Expand a constant. PyTorch 0.4 and 1.0 wrote this for the first state of a recurrent layer."""
    require(dtype in dtypes.PLAIN and len(inputs) == (shape is None), "it needs a shape or an input, and a plain type")
    if shape is not None:
        sizes = g.const(shape, dtypes.INT64)
    else:
        (x,) = given_inputs(inputs, 1)
        sizes = x.cast(dtypes.INT64) if input_as_shape else g.Shape(x)
    return g.Expand(g.const(value, dtype), concat(g, [sizes, g.const(extra_shape)], 0) if extra_shape else sizes)


def _erfc(g: Builder, x: Value) -> Value:
    g.warn("Erfc became 1 - Erf: values below about 1e-7, which it has past x = 3.8, come out as 0.")
    return 1 - g.Erf(x)


def _log1p(g: Builder, x: Value) -> Value:
    """The rounding of 1 + x is the same in the logarithm and in the divisor, and so cancels."""
    whole = x + 1
    added = whole - 1
    near_zero = g.Where(g.Abs(added) > 0, g.Log(whole) * (x / added), x)
    return g.Where(g.Abs(x) < 0.5, near_zero, g.Log(whole))


def _atan2(g: Builder, y: Value, x: Value) -> Value:
    g.exact_for(Condition.FINITE)

    def has_minus(value: Value) -> Value:
        return (value < 0) | (1 / value < 0)

    angle = g.Atan(g.Where(g.Abs(y) > 0, y / x, y))
    return g.Where(has_minus(x), angle + g.Where(has_minus(y), g.const(-math.pi, x.dtype), math.pi), angle)


def _zero_where_zero(g: Builder, test: Value, y: Value) -> Value:
    return g.Where(g.Equal(test, 0), 0, y)


def _squared(x: Value) -> Value:
    return x * x


_TENSORFLOW_UNARY: dict[str, Callable[[Builder, Value], Value]] = {
    "Erfc": _erfc,
    "Expm1": lambda g, x: g.Tanh(x / 2) * (g.Exp(x) + 1),
    "Inv": lambda g, x: 1 / x,
    "IsFinite": lambda g, x: g.Abs(x) < math.inf,
    "L2Loss": lambda g, x: g.ReduceSum(x * x, keepdims=0) / 2,
    "Log1p": _log1p,
    "Relu6": lambda g, x: g.Clip(x, 0, 6),
    "Rint": lambda g, x: g.Round(x),
    "Rsqrt": lambda g, x: 1 / g.Sqrt(x),
    "Square": lambda g, x: _squared(x),
    **dict.fromkeys(("PreventGradient", "Snapshot", "StopGradient"), lambda g, x: x),
}
_TENSORFLOW_BINARY: dict[str, Callable[[Builder, Value, Value], Value]] = {
    "AddV2": lambda g, x, y: g.Add(x, y),
    "Atan2": _atan2,
    "DivNoNan": lambda g, x, y: _zero_where_zero(g, y, x / y),
    "MulNoNan": lambda g, x, y: _zero_where_zero(g, y, x * y),
    "RealDiv": lambda g, x, y: g.Div(x, y),
    "SquaredDifference": lambda g, x, y: _squared(x - y),
    "Xdivy": lambda g, x, y: _zero_where_zero(g, x, x / y),
    "Xlog1py": lambda g, x, y: _zero_where_zero(g, x, x * _log1p(g, y)),
    "Xlogy": lambda g, x, y: _zero_where_zero(g, x, x * g.Log(y)),
}
_TAKE_INTEGERS = ("AddV2", "PreventGradient", "Relu6", "Snapshot", "Square", "SquaredDifference", "StopGradient")
# tf2onnx leaves an operator in ONNX's domain, or with --custom-ops puts it in one of these.
_TENSORFLOW_DOMAINS = ("", "ai.onnx.converters.tensorflow.", "ai.onnx.contrib.")


@lower(
    " ".join(domain + op for domain in _TENSORFLOW_DOMAINS for op in (*_TENSORFLOW_UNARY, *_TENSORFLOW_BINARY)),
    GraphCase(
        "opset 13 (float[n,3] x, float[3] b) => (float[n,3] y) { y = SquaredDifference(x, b) }",
        means="opset 13 (float[n,3] x, float[3] b) => (y) { d = Sub(x, b)  y = Mul(d, d) }",
    ),
    ignores=["t", "message"],
    conditions=[Condition.FINITE],
)
def tensorflow_leftover(g: Builder, inputs: list[Value | None]) -> Value:
    """The formula of an element-wise TensorFlow operator that tf2onnx left as it was."""
    op = g.node.op
    operands = given_inputs(inputs, 1 if op in _TENSORFLOW_UNARY else 2)
    require(operands[0].dtype in dtypes.FLOATS or op in _TAKE_INTEGERS, "its input is not a float")
    return _TENSORFLOW_UNARY[op](g, *operands) if op in _TENSORFLOW_UNARY else _TENSORFLOW_BINARY[op](g, *operands)
