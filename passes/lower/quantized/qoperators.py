"""Operators on quantized tensors, restated as a float operator between DequantizeLinear and QuantizeLinear.

A QOperator sums in integers and rounds once, and its QDQ form sums in floats. So a result that lies next to a tie may
round the other way, by one quantization step. Runtimes differ among themselves in the same way.
"""

from __future__ import annotations

from typing import Any

from onnxfix._toolkit.cases import BOOL, F32, I8, I32, U8, Case, const, weights
from onnxfix._toolkit.graph import dtypes
from onnxfix._toolkit.rules import Builder, Condition, Label, Outputs, Value, lower, require

from ...idioms import arange, dim, move_axis, reshape, reshape_like, widened
from ..contrib.attention import MASK_FILTER, Scoring, attend_to_itself
from ..contrib.fused import MS, padded_inputs


def _scale(value: float) -> Any:
    return const(value)


def _zero(value: int, dtype: str = "uint8") -> Any:
    return const(value, dtype)


def _bytes(*shape: int) -> Any:
    return const(weights(*shape) * 100, "int8")


_IN = (_scale(0.0213), _zero(114))
_OTHER = (_scale(0.0171), _zero(99))
_OUT = (_scale(0.0571), _zero(67))


def _is_single(parameter: Value) -> bool:
    return all(size == 1 for size in parameter.shape)


def _single(g: Builder, parameter: Value) -> Value:
    return reshape(g, parameter) if parameter.rank else parameter


def _real(g: Builder, x: Value | None, scale: Value | None, zero_point: Value | None, axis: int = 1) -> Value:
    """The floats that x stands for. Parameters with several values lie along `axis`."""
    require(x and scale, "it lacks an input or a scale")
    assert x and scale
    scale = widened(scale)
    if _is_single(scale) and (zero_point is None or _is_single(zero_point)):
        return g.DequantizeLinear(x, _single(g, scale), _single(g, zero_point) if zero_point else g.const(0, x.dtype))
    zero_point = zero_point or g.const(0, x.dtype)
    if scale.rank > 1 or zero_point.rank > 1:  # These have the rank of x, which DequantizeLinear cannot express.
        return (x.cast(dtypes.FLOAT) - zero_point.cast(dtypes.FLOAT)) * scale
    count = g.Shape(zero_point if _is_single(scale) else scale)
    return g.DequantizeLinear(x, g.Expand(scale, count), g.Expand(zero_point, count), axis=x.axis(axis))


def _quantized(g: Builder, y: Value, scale: Value | None, zero_point: Value | None, like: Value | None) -> Value:
    """Without a zero point, the result has the type of the input `like`."""
    require(scale and _is_single(scale), "its result needs one scale")
    assert scale and like
    zero_point = _single(g, zero_point) if zero_point else g.const(0, like.dtype)
    return g.QuantizeLinear(y, _single(g, widened(scale)), zero_point)


def _real_bias(bias: Value, first_scale: Value | None, second_scale: Value | None) -> Value:
    assert first_scale and second_scale
    return bias.cast(dtypes.FLOAT) * (widened(first_scale) * widened(second_scale))


def _window(g: Builder) -> dict[str, Any]:
    """The attributes that the float operator has too."""
    return {name: value for name, value in g.node.attrs.items() if name != "channels_last"}


@lower(
    f"QLinearConv {MS}QLinearConv",
    Case(U8(2, 2, 5, 5), *_IN, _bytes(3, 2, 3, 3), _scale(0.002), _zero(0, "int8"), *_OUT, pads=[1, 0, 1, 0]),
    Case(
        I8(2, 4, 7),
        *(_scale(0.0213), _zero(0, "int8")),
        *(_bytes(2, 2, 3), const([0.002, 0.003]), const([0, 0], "int8")),
        *(_scale(0.0571), _zero(0, "int8")),
        const([310, -1168], "int32"),
        group=2,
    ),
    Case(
        U8(2, 5, 5, 2),
        *(*_IN, _bytes(3, 2, 3, 3), _scale(0.002), _zero(0, "int8"), *_OUT),
        channels_last=1,
        op=f"{MS}QLinearConv",
    ),
    ignores="*",
    labels=[Label.TO_QDQ],
)
def qlinear_conv(g: Builder, inputs: list[Value | None]) -> Value:
    """Conv between DequantizeLinear and QuantizeLinear."""
    x, x_scale, x_zero_point, w, w_scale, w_zero_point, y_scale, y_zero_point, b = padded_inputs(inputs, 9)
    channels_last = g.node.attrs.get("channels_last")
    data = _real(g, x, x_scale, x_zero_point)
    if channels_last:
        data = move_axis(g, data, -1, 1)
    bias = _real_bias(b, x_scale, w_scale) if b else None
    y = g.Conv(data, _real(g, w, w_scale, w_zero_point, axis=0), bias, **_window(g))
    return _quantized(g, move_axis(g, y, 1, -1) if channels_last else y, y_scale, y_zero_point, x)


@lower(
    "QLinearMatMul",
    Case(U8(2, 3, 4), *_IN, _bytes(4, 5), _scale(0.002), _zero(0, "int8"), *_OUT),
    Case(U8(3, 4), *_IN, _bytes(4, 2), const([0.002, 0.003]), const([0, 0], "int8"), *_OUT),
    labels=[Label.TO_QDQ],
)
def qlinear_matmul(g: Builder, inputs: list[Value | None]) -> Value:
    """MatMul between DequantizeLinear and QuantizeLinear."""
    a, a_scale, a_zero_point, b, b_scale, b_zero_point, y_scale, y_zero_point = padded_inputs(inputs, 8)
    product = _real(g, a, a_scale, a_zero_point, axis=-2) @ _real(g, b, b_scale, b_zero_point, axis=-1)
    return _quantized(g, product, y_scale, y_zero_point, a)


@lower(
    f"{MS}QGemm",
    Case(U8(3, 4), *_IN, _bytes(2, 4), const([0.002, 0.003]), const([0, 0], "int8"), None, *_OUT, transB=1),
    Case(U8(4, 3), *_IN, _bytes(4, 2), _scale(0.002), _zero(0, "int8"), const([31, -9], "int32"), transA=1, alpha=0.5),
    labels=[Label.TO_QDQ],
)
def qlinear_gemm(g: Builder, inputs: list[Value | None], transa: int = 0, transb: int = 0, alpha: float = 1.0) -> Value:
    """Gemm between DequantizeLinear and QuantizeLinear."""
    a, a_scale, a_zero_point, b, b_scale, b_zero_point, c, y_scale, y_zero_point = padded_inputs(inputs, 9)
    left = _real(g, a, a_scale, a_zero_point)
    right = _real(g, b, b_scale, b_zero_point, axis=0 if transb else 1)
    bias = _real_bias(c, a_scale, b_scale) * alpha if c else None
    y = g.Gemm(left, right, bias, transA=transa, transB=transb, alpha=alpha)
    return _quantized(g, y, y_scale, y_zero_point, a) if y_scale else y


@lower(
    f"{MS}QLinearAdd {MS}QLinearMul",
    Case(U8(2, 3), *_IN, U8(3), *_OTHER, *_OUT),
    Case(U8(2, 3), *_IN, U8(2, 1), *_OTHER, *_OUT, op=f"{MS}QLinearMul"),
    labels=[Label.TO_QDQ],
)
def qlinear_arithmetic(g: Builder, inputs: list[Value | None]) -> Value:
    """Add or Mul between DequantizeLinear and QuantizeLinear."""
    a, a_scale, a_zero_point, b, b_scale, b_zero_point, y_scale, y_zero_point = padded_inputs(inputs, 8)
    operands = _real(g, a, a_scale, a_zero_point), _real(g, b, b_scale, b_zero_point)
    return _quantized(g, g.op(g.node.op.removeprefix("QLinear"), *operands), y_scale, y_zero_point, a)


@lower(
    f"{MS}QLinearSigmoid {MS}QLinearLeakyRelu {MS}QLinearAveragePool {MS}QLinearGlobalAveragePool",
    Case(U8(2, 3), *_IN, _scale(1 / 256), _zero(0)),
    Case(U8(2, 3), *_IN, *_OTHER, alpha=0.1, op=f"{MS}QLinearLeakyRelu"),
    Case(U8(2, 3, 5, 5), *_IN, *_OTHER, kernel_shape=[3, 3], pads=[1, 1, 1, 1], op=f"{MS}QLinearAveragePool"),
    Case(U8(2, 5, 5, 3), *_IN, *_OTHER, channels_last=1, op=f"{MS}QLinearGlobalAveragePool"),
    ignores="*",
    labels=[Label.TO_QDQ],
    conditions=[Condition.NOT_EMPTY],
)
def qlinear_unary(g: Builder, inputs: list[Value | None]) -> Value:
    """The activation or the pooling between DequantizeLinear and QuantizeLinear."""
    x, x_scale, x_zero_point, y_scale, y_zero_point = padded_inputs(inputs, 5)
    op = g.node.op.removeprefix("QLinear")
    data = _real(g, x, x_scale, x_zero_point)
    if "Pool" in op and data.fact.static_shape is None:
        g.exact_for(Condition.NOT_EMPTY)
    if g.node.attrs.get("channels_last"):
        y = move_axis(g, g.op(op, move_axis(g, data, -1, 1), **_window(g)), 1, -1)
    else:
        y = g.op(op, data, **_window(g))
    return _quantized(g, y, y_scale, y_zero_point, x)


def _softmax_case(opset: int) -> Case:
    case = Case(U8(2, 3, 4), *_IN, _scale(1 / 256), _zero(0), axis=1)
    case.attrs["opset"] = opset  # An attribute here, and not the model's opset.
    return case


@lower(f"{MS}QLinearSoftmax", _softmax_case(13), _softmax_case(11), labels=[Label.TO_QDQ])
def qlinear_softmax(g: Builder, inputs: list[Value | None], opset: int = 13, axis: int = -1) -> Value:
    """Softmax between DequantizeLinear and QuantizeLinear."""
    x, x_scale, x_zero_point, y_scale, y_zero_point = padded_inputs(inputs, 5)
    data = _real(g, x, x_scale, x_zero_point)
    if opset < 13 and data.axis(axis) != data.rank - 1:
        y = reshape_like(g, g.Softmax(g.Flatten(data, axis=data.axis(axis)), axis=1), data)
    else:
        y = g.Softmax(data, axis=axis)
    return _quantized(g, y, y_scale, y_zero_point, x)


@lower(f"{MS}QLinearConcat", Case(*_OUT, U8(2, 3), *_IN, U8(2, 4), *_OTHER, axis=1), labels=[Label.TO_QDQ])
def qlinear_concat(g: Builder, inputs: list[Value | None], axis: int) -> Value:
    """Concat between DequantizeLinear and QuantizeLinear."""
    require(len(inputs) >= 5 and len(inputs) % 3 == 2, "each of its inputs needs a scale and a zero point")
    parts = [_real(g, inputs[index], inputs[index + 1], inputs[index + 2]) for index in range(2, len(inputs), 3)]
    return _quantized(g, g.Concat(*parts, axis=axis), inputs[0], inputs[1], inputs[2])


@lower(f"{MS}QLinearWhere", Case(BOOL(2, 3), U8(2, 3), *_IN, U8(3), *_OTHER, *_OUT), labels=[Label.TO_QDQ])
def qlinear_where(g: Builder, inputs: list[Value | None]) -> Value:
    """Where between DequantizeLinear and QuantizeLinear."""
    condition, x, x_scale, x_zero_point, y, y_scale, y_zero_point, z_scale, z_zero_point = padded_inputs(inputs, 9)
    chosen = g.Where(condition, _real(g, x, x_scale, x_zero_point), _real(g, y, y_scale, y_zero_point))
    return _quantized(g, chosen, z_scale, z_zero_point, x)


@lower(
    f"{MS}QuantizeLinear {MS}DequantizeLinear",
    Case(F32(2, 3), *_IN),
    Case(I8(2, 3), const([0.5, 1, 2]), const([1, 0, -1], "int8"), axis=1, op=f"{MS}DequantizeLinear"),
    labels=[Label.TO_QDQ],
)
def contrib_quantizer(g: Builder, inputs: list[Value | None], axis: int | None = None) -> Value:
    """ONNX's operator of the same name."""
    return g.op(g.node.op, *padded_inputs(inputs, 3), axis=axis)


def scaled_product(
    g: Builder, a: Value, b: Value, scales: tuple[Value, Value], zero_points: tuple[Value | None, Value | None]
) -> Value:
    """The product of two quantized matrices, as floats."""
    total = g.MatMulInteger(a, b, *zero_points).cast(dtypes.FLOAT)
    return (total * (widened(scales[0]) * widened(scales[1]))).cast(scales[0].dtype)


@lower(
    f"{MS}MatMulIntegerToFloat",
    Case(U8(2, 3, 4), _bytes(4, 2), _IN[0], const([0.002, 0.003]), _IN[1], const([0, 0], "int8"), weights(2)),
    labels=[Label.TO_QDQ],
)
def contrib_matmul_integer(g: Builder, inputs: list[Value | None]) -> Value:
    """MatMulInteger, Cast and Mul."""
    a, b, a_scale, b_scale, a_zero_point, b_zero_point, bias = padded_inputs(inputs, 7)
    require(a and b and a_scale and b_scale, "it lacks an input or a scale")
    assert a and b and a_scale and b_scale
    y = scaled_product(g, a, b, (a_scale, b_scale), (a_zero_point, b_zero_point))
    return y + bias if bias else y


@lower(
    f"{MS}DynamicQuantizeMatMul",
    Case(F32(2, 3, 4), _bytes(4, 2), _scale(0.002), _zero(0, "int8"), weights(2)),
    labels=[Label.TO_QDQ],
)
def contrib_dynamic_matmul(g: Builder, x: Value, inputs: list[Value | None]) -> Value:
    """DynamicQuantizeLinear, MatMulInteger, Cast and Mul."""
    _, b, b_scale, b_zero_point, bias = padded_inputs(inputs, 5)
    require(b and b_scale, "it lacks an input or a scale")
    assert b and b_scale
    a, a_scale, a_zero_point = g.multi("DynamicQuantizeLinear", 3, x)
    y = scaled_product(g, a, b, (a_scale, b_scale), (a_zero_point, b_zero_point))
    return y + bias if bias else y


@lower(
    f"{MS}QAttention",
    Case(
        U8(2, 3, 8),
        *(_bytes(8, 24), weights(24), _IN[0], _scale(0.002), I32(2, low=1, high=3), _IN[1], _zero(0, "int8")),
        num_heads=2,
    ),
    labels=[Label.TO_QDQ],
    conditions=[Condition.FINITE],
)
def contrib_quantized_attention(
    g: Builder,
    inputs: list[Value | None],
    num_heads: int = 0,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = MASK_FILTER,
) -> Outputs:
    """MatMulInteger for the packed projection, then attention spelled out."""
    x, packed, bias, x_scale, packed_scale, mask, x_zero_point, packed_zero_point, past = padded_inputs(inputs, 9)
    require(x and packed and bias and x_scale and packed_scale, "it lacks an input or a scale")
    assert x and packed and bias and x_scale and packed_scale
    projected = scaled_product(g, x, packed, (x_scale, packed_scale), (x_zero_point, packed_zero_point)) + bias
    scoring = Scoring(mask, None, bool(unidirectional), scale, mask_filter_value)
    return attend_to_itself(g, projected, [packed.size(1) // 3] * 3, num_heads, past, scoring)


@lower(
    f"{MS}QEmbedLayerNormalization",
    Case(
        *(I32(2, 3, low=0, high=9), None, _bytes(10, 8), _bytes(5, 8), None, _bytes(8), _bytes(8), None),
        *(_IN[0], _OTHER[0], None, _scale(0.01), _scale(0.02)),
        *(_zero(3, "int8"), _zero(0, "int8"), None, _zero(-5, "int8"), _zero(0, "int8")),
        outputs=2,
    ),
    labels=[Label.TO_QDQ],
)
def contrib_quantized_embed_norm(g: Builder, x: Value, inputs: list[Value | None], epsilon: float = 1e-12) -> Outputs:
    """Three Gathers and DequantizeLinears, their sum, and LayerNormalization."""
    _, segment_ids, *tables, mask = padded_inputs(inputs, 18)[:8]
    scales = padded_inputs(inputs, 18)[8:13]
    zero_points = padded_inputs(inputs, 18)[13:]
    rows = [x, arange(g, dim(g, x, 1)), segment_ids]
    total, *others = (
        _real(g, g.Gather(table, ids, axis=0), scale, zero_point)
        for ids, table, scale, zero_point in zip(rows, tables, scales, zero_points, strict=False)
        if ids
    )
    for other in others:
        total = total + other
    gain, bias = (_real(g, tables[index], scales[index], zero_points[index]) for index in (3, 4))
    lengths = g.ReduceSum(g.Equal(mask, 1).cast(mask.dtype) if mask else x * 0, [1], keepdims=0)
    return [g.LayerNormalization(total, gain, bias, epsilon=epsilon), lengths]
