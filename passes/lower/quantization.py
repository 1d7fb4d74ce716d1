"""Quantization that the opset or the target cannot hold as it is."""

from __future__ import annotations

import numpy as np

from onnxfix._graph import dtypes
from onnxfix._rules import F32, I8, U8, Builder, Case, Value, applies, const, lower, require

from ..idioms import along, arange, dim, reshape, take, widened

_SLOWER = "{} was spelled out in floats: the numbers are the same, but the target will not run that part in int8."
# float32 holds whole numbers up to 2^24, and a product of two centred bytes stays below 2^16.
_EXACT_TERMS = 1 << 8


def _spread(g: Builder, x: Value, parameter: Value, axis: int, block_size: int) -> Value:
    """A scale or zero point, shaped to broadcast against x."""
    if block_size:
        return g.Gather(parameter, arange(g, dim(g, x, axis)) / block_size, axis=x.axis(axis))
    if parameter.fact.shape in ((), (1,)):
        return reshape(g, parameter) if parameter.rank else parameter
    return along(g, parameter, axis, x.rank)


def _centred(g: Builder, x: Value, zero_point: Value | None, axis: int, block_size: int = 0) -> Value:
    if zero_point is None or (zero_point.known is not None and not zero_point.known.any()):
        return x.cast(dtypes.FLOAT)
    return x.cast(dtypes.FLOAT) - _spread(g, x, zero_point.cast(dtypes.FLOAT), axis, block_size)


@lower(
    "DequantizeLinear",
    Case(const([100000, -3], "int32"), const([0.5, 0.25]), axis=0),
    Case(I8(2, 3), const([0.5, 1, 2]), const([1, 0, -1], "int8")),
    Case(U8(2, 4), const([[0.5, 1], [2, 3]]), block_size=2),
    ignores=["output_dtype"],
)
def dequantize(g: Builder, x: Value, x_scale: Value, x_zero_point: Value | None, axis: int, block_size: int) -> Value:
    """Cast and multiply. An int32 bias so becomes a float constant, and the int8 pairs around it stay."""
    if x.dtype != dtypes.INT32:
        g.warn(_SLOWER.format("DequantizeLinear"))
    if x.dtype not in dtypes.PLAIN and x.known is not None:  # Not even Cast reads the type at an older opset.
        x = g.const(x.known.astype(np.int8 if "int" in dtypes.name(x.dtype) else np.float32))
        x_zero_point = x_zero_point and g.const(np.asarray(x_zero_point.known).astype(np.float32))
    scale = _spread(g, x, widened(x_scale), axis, block_size)
    return (_centred(g, x, x_zero_point, axis, block_size) * scale).cast(g.result().dtype)


@lower(
    "QuantizeLinear",
    Case(F32(2, 3), const([0.5, 0.01, 2]), const([1, 0, -1], "int8")),
    Case(F32(2, 4), const([[0.5, 0.1], [2, 3]]), const([[1, 9], [0, 99]], "uint8"), block_size=2),
    ignores=["output_dtype", "saturate"],
)
def quantize(g: Builder, x: Value, y_scale: Value, y_zero_point: Value | None, axis: int, block_size: int) -> Value:
    """Divide, round, clip and cast."""
    dtype = g.result().dtype
    require(dtype in dtypes.INTEGERS, f"no other operator rounds to {dtypes.name(dtype)}")
    g.warn(_SLOWER.format("QuantizeLinear"))
    y = g.Round(x.cast(dtypes.FLOAT) / _spread(g, x, y_scale.cast(dtypes.FLOAT), axis, block_size))
    if y_zero_point:
        y = y + _spread(g, x, y_zero_point.cast(dtypes.FLOAT), axis, block_size)
    limits = np.iinfo(dtypes.to_numpy(dtype))
    return g.Clip(y, limits.min, limits.max).cast(dtype)


@lower("MatMulInteger", Case(U8(2, 300), const(np.arange(900).reshape(300, 3) % 250, "uint8"), const(3, "uint8")))
def matmul_integer(g: Builder, x: Value, b: Value, a_zero_point: Value | None, b_zero_point: Value | None) -> Value:
    """Multiply in float32, in stretches short enough for the sums to be exact."""
    g.warn(_SLOWER.format("MatMulInteger"))
    left, right, total = _centred(g, x, a_zero_point, -2), _centred(g, b, b_zero_point, -1), None
    inner = b.size(-2 if b.rank > 1 else 0)
    for start in range(0, inner, _EXACT_TERMS):
        end = start + _EXACT_TERMS
        part = (take(g, left, -1, start, end) @ take(g, right, -2 if b.rank > 1 else 0, start, end)).cast(dtypes.INT32)
        total = total + part if total else part
    applies(total)
    assert total
    return total
