"""Quantization that the opset or the target cannot hold as it is.

The *levels* of a quantized tensor are its integers, held in float32.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from onnxfix._toolkit.cases import F32, I8, U8, Case, const
from onnxfix._toolkit.graph import Array, dtypes
from onnxfix._toolkit.rules import Builder, Burden, Condition, Outputs, Stage, Value, applies, lower, require

from ...idioms import along, arange, dim, reshape, take, widened

_SLOWER = "{} was spelled out in floats: the numbers are the same, but the target will not run that part in int8."
# float32 holds whole numbers up to this one.
EXACT_SUM = 1 << 24
# The largest distance between a byte and its zero point.
BYTE_SPAN = 255
_SIGN_SHIFT = 128
_SUB_BYTE_RANGES = {"int4": (-8, 7), "uint4": (0, 15), "int2": (-2, 1), "uint2": (0, 3)}


def level_range(dtype: int) -> tuple[int, int]:
    """The lowest and the highest value of a type that tensors are quantized to."""
    if dtypes.name(dtype) in _SUB_BYTE_RANGES:
        return _SUB_BYTE_RANGES[dtypes.name(dtype)]
    require(dtype in dtypes.INTEGERS, f"no other operator rounds to {dtypes.name(dtype)}")
    limits = np.iinfo(dtypes.to_numpy(dtype))
    return int(limits.min), int(limits.max)


def spread(g: Builder, x: Value, parameter: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or zero point, shaped to broadcast against x."""
    if block_size:
        return g.Gather(parameter, arange(g, dim(g, x, axis)) / block_size, axis=x.axis(axis))
    if parameter.fact.shape in ((), (1,)):
        return reshape(g, parameter) if parameter.rank else parameter
    return along(g, parameter, axis, x.rank) if parameter.rank == 1 else parameter


def centred(g: Builder, x: Value, zero_point: Value | None, axis: int, block_size: int = 0) -> Value:
    """The distance of each level from the zero point."""
    if zero_point is None or (zero_point.known is not None and not zero_point.known.any()):
        return x.cast(dtypes.FLOAT)
    return x.cast(dtypes.FLOAT) - spread(g, x, zero_point.cast(dtypes.FLOAT), axis, block_size)


def state_range(g: Builder, scale: Value) -> None:
    """ONNX does not say which integer a NaN becomes. With several scales, onnxruntime also wraps huge values around."""
    g.exact_for(Condition.NO_NAN if scale.known is not None else Condition.FINITE)
    if scale.fact.shape not in ((), (1,)):
        g.exact_for(Condition.MODERATE)


def quantized_levels(
    g: Builder, x: Value, scale: Value, zero_point: Value | None, dtype: int, axis: int = 1, block_size: int = 0
) -> Value:
    """The levels of what QuantizeLinear makes of x."""
    low, high = level_range(dtype)
    state_range(g, scale)
    y = g.Round(x.cast(dtypes.FLOAT) / spread(g, x, scale.cast(dtypes.FLOAT), axis, block_size))
    if zero_point:
        y = y + spread(g, x, zero_point.cast(dtypes.FLOAT), axis, block_size)
    return g.Clip(y, low, high)


def dynamic_levels(g: Builder, x: Value) -> tuple[Value, Value, Value]:
    """What DynamicQuantizeLinear makes of x: the levels, the scale, and the level of the zero point."""
    g.exact_for(Condition.FINITE)
    g.exact_for(Condition.NOT_EMPTY)
    low = g.Min(g.ReduceMin(x, keepdims=0), 0)
    span = g.Max(g.ReduceMax(x, keepdims=0), 0) - low
    scale = g.Where(span > 0, span / BYTE_SPAN, 1)
    zero_point = g.Round(g.Clip(-low / scale, 0, BYTE_SPAN))
    return quantized_levels(g, x, scale, zero_point, dtypes.UINT8), scale, zero_point


def exact_stretches(bounds: Array) -> list[tuple[int, int]]:
    """Cut a sum into stretches that float32 adds exactly. `bounds` has the largest size of each term, by result."""
    running = np.cumsum(bounds, axis=0, dtype=np.float64)
    stretches = []
    start = 0
    while start < len(running):
        before = running[start - 1] if start else 0
        fitting = int(np.searchsorted((running[start:] - before).max(axis=1, initial=0), EXACT_SUM, side="right"))
        require(fitting, "its sums are too large for float32 to hold exactly")
        stretches.append((start, start + fitting))
        start += fitting
    return stretches


def summed_in_stretches(stretches: list[tuple[int, int]], part: Callable[[int, int], Value]) -> Value:
    """The int32 total of the float sums that `part` gives for each stretch."""
    applies(stretches)
    total, *others = (part(start, end).cast(dtypes.INT32) for start, end in stretches)
    for other in others:
        total = total + other
    return total


def whole_product(g: Builder, left: Value, right: Value, magnitudes: Array | None = None) -> Value:
    """The exact int32 product of two matrices of centred bytes. `magnitudes` bound a right one that is no constant."""
    inner_axis = -2 if right.rank > 1 else 0
    known = right.known if magnitudes is None else magnitudes
    if known is not None and known.size:
        bounds = np.abs(np.moveaxis(known, inner_axis, 0)).reshape(right.size(inner_axis), -1)
    else:
        bounds = np.full((right.size(inner_axis), 1), BYTE_SPAN)
    return summed_in_stretches(
        exact_stretches(bounds * BYTE_SPAN),
        lambda start, end: take(g, left, -1, start, end) @ take(g, right, inner_axis, start, end),
    )


@lower(
    "DequantizeLinear",
    Case(const([100000, -3], "int32"), const([0.5, 0.25]), axis=0),
    Case(I8(2, 3), const([0.5, 1, 2]), const([1, 0, -1], "int8")),
    Case(U8(2, 4), const([[0.5, 1], [2, 3]]), block_size=2),
    ignores=["output_dtype"],
    burdens=[Burden.SLOWER],
)
def dequantize(g: Builder, x: Value, x_scale: Value, x_zero_point: Value | None, axis: int, block_size: int) -> Value:
    """Cast and multiply. An int32 bias so becomes a float constant, and the int8 pairs around it stay."""
    if x.dtype != dtypes.INT32:
        g.makes(Burden.SLOWER, _SLOWER.format("DequantizeLinear"))
    if x.dtype not in dtypes.PLAIN and x.known is not None:  # Not even Cast reads the type at an older opset.
        x = g.const(x.known.astype(np.int8 if "int" in dtypes.name(x.dtype) else np.float32))
        if x_zero_point:
            require(x_zero_point.known is not None, "its zero point is computed when the model runs")
            x_zero_point = g.const(np.asarray(x_zero_point.known).astype(np.float32))
    scale = spread(g, x, widened(x_scale), axis, block_size)
    return (centred(g, x, x_zero_point, axis, block_size) * scale).cast(g.result().dtype)


@lower(
    "QuantizeLinear",
    Case(F32(2, 3), const([0.5, 0.01, 2]), const([1, 0, -1], "int8")),
    Case(F32(2, 4), const([[0.5, 0.1], [2, 3]]), const([[1, 9], [0, 99]], "uint8"), block_size=2),
    ignores=["output_dtype", "saturate"],
    conditions=[Condition.FINITE, Condition.MODERATE, Condition.NO_NAN],
    burdens=[Burden.SLOWER],
)
def quantize(g: Builder, x: Value, y_scale: Value, y_zero_point: Value | None, axis: int, block_size: int) -> Value:
    """Divide, round, clip and cast."""
    dtype = g.result().dtype
    require(dtype in dtypes.INTEGERS, f"no other operator rounds to {dtypes.name(dtype)}")
    g.makes(Burden.SLOWER, _SLOWER.format("QuantizeLinear"))
    # This saturates, as ONNX says. Its reference evaluator, which judges the newest opsets, wraps around instead.
    g.exact_for(Condition.MODERATE)
    return quantized_levels(g, x, y_scale, y_zero_point, dtype, axis, block_size).cast(dtype)


def _unsigned(g: Builder, value: Value) -> Value:
    if value.known is not None:
        return g.weights((value.known.astype(np.int16) + _SIGN_SHIFT).astype(np.uint8))
    return (value.cast(dtypes.INT32) + _SIGN_SHIFT).cast(dtypes.UINT8)


_SIGNED_WEIGHTS = const(np.arange(-108, 108, 4).reshape(3, 2, 3, 3), "int8")
# Where each operator has its quantized operands and their zero points. The QLinear ones end with the result's.
_OPERANDS = {"ConvInteger": ((0, 2), (1, 3)), "MatMulInteger": ((0, 2), (1, 3))}
_QLINEAR_OPERANDS = ((0, 2), (3, 5))
_RESULT_ZERO_POINT = 7


@lower(
    "ConvInteger MatMulInteger QLinearConv QLinearMatMul",
    Case(U8(1, 2, 5, 5), _SIGNED_WEIGHTS, const(3, "uint8")),
    Case(I8(2, 3), _SIGNED_WEIGHTS[0, 0], const(-5, "int8"), const(2, "int8"), op="MatMulInteger"),
    Case(
        *(I8(2, 3), const(0.0213), const(-5, "int8")),
        *(_SIGNED_WEIGHTS[0, 0], const(0.003), const(0, "int8")),
        *(const(0.0571), const(7, "int8")),
        op="QLinearMatMul",
    ),
    ignores="*",
    priority=10,
)
def unsigned_operands(g: Builder, inputs: list[Value | None]) -> Outputs:
    """Add 128 to int8 operands and to their zero points, for a runtime that has only the uint8 kernel."""
    applies(any(value and value.dtype == dtypes.INT8 for value in inputs))
    shifted = [*inputs, None, None][: max(len(inputs), 4)]
    for data, zero_point in _OPERANDS.get(g.node.op, _QLINEAR_OPERANDS):
        if (operand := shifted[data]) and operand.dtype == dtypes.INT8:
            shifted[data] = _unsigned(g, operand)
            shifted[zero_point] = _unsigned(g, shifted[zero_point] or g.const(0, dtypes.INT8))
    result_zero_point = None if g.node.op in _OPERANDS else shifted[_RESULT_ZERO_POINT]
    if not result_zero_point or result_zero_point.dtype != dtypes.INT8:
        return g.at(g.node.opset, g.node.op, 1, *shifted, **g.node.attrs)
    shifted[_RESULT_ZERO_POINT] = _unsigned(g, result_zero_point)
    (y,) = g.at(g.node.opset, g.node.op, 1, *shifted, **g.node.attrs)
    return [(y.cast(dtypes.INT32) - _SIGN_SHIFT).cast(dtypes.INT8)]


@lower(
    "MatMulInteger",
    Case(U8(2, 300), const(np.arange(900).reshape(300, 3) % 250, "uint8"), const(3, "uint8")),
    Case(U8(2, 600, low=250), U8(600, 2, low=250), static=True),
    burdens=[Burden.SLOWER],
)
def matmul_integer(g: Builder, x: Value, b: Value, a_zero_point: Value | None, b_zero_point: Value | None) -> Value:
    """Multiply in float32, in stretches short enough for the sums to be exact."""
    g.makes(Burden.SLOWER, _SLOWER.format("MatMulInteger"))
    return whole_product(g, centred(g, x, a_zero_point, -2), centred(g, b, b_zero_point, -1))


@lower("DequantizeLinear", Case(I8(2, 3), const(0.5)), ignores="*", stage=Stage.SPELLING, priority=90)
def dequantize_with_zero_point(g: Builder, x: Value, x_scale: Value, x_zero_point: Value | None) -> Outputs:
    """Write out the zero point of 0."""
    applies(x_zero_point is None and x.dtype in dtypes.INTEGERS)
    return g.kept(x_zero_point=g.const(np.zeros(x_scale.sizes), x.dtype))
