"""onnxruntime's operators whose weights are packed in blocks of a few bits, with the weights unpacked to floats."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from onnxfix._toolkit.graph import Array, dtypes
from onnxfix._toolkit.rules import Builder, Outputs, Value, require

from ..lower.contrib.fused import MS, padded_inputs

_BYTE = 8
# The values of bitsandbytes' four-bit codes, by quant_type: FP4 and NF4.
_FP4_MAGNITUDES = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
_CODE_BOOKS = (
    np.concatenate([_FP4_MAGNITUDES, -_FP4_MAGNITUDES]),
    np.array([
        -1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0,
        0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0,
    ]),
)  # fmt: skip


def broadcast_parameter(parameter: Array, shape: tuple[int, ...], axis: int, block_size: int) -> Array:
    """A constant scale or zero point, shaped to broadcast against a tensor of this shape."""
    if parameter.size == 1:
        return parameter.reshape(())
    if block_size:
        return np.take(parameter, np.arange(shape[axis]) // block_size, axis)
    if parameter.ndim == 1:
        return parameter.reshape(-1, *[1] * (len(shape) - 1 - axis % len(shape)))
    return parameter


def _constant(value: Value | None, what: str) -> Array:
    require(value and value.known is not None, f"its {what} must be constant")
    assert value and value.known is not None
    return value.known


def _unpacked(packed: Array, bits: int) -> Array:
    """The numbers in the bytes along the last axis, the lowest bits first."""
    require(bits in (2, 4, 8), f"numbers of {bits} bits do not fill a byte")
    numbers = (packed[..., None] >> np.arange(0, _BYTE, bits, dtype=np.uint8)) & ((1 << bits) - 1)
    return np.asarray(numbers.reshape(*packed.shape[:-1], -1))


def _required(g: Builder, *names: str) -> list[int]:
    for name in names:
        require(isinstance(g.node.attrs.get(name), int) and g.node.attrs[name] > 0, f"it needs a positive {name}")
    return [g.node.attrs[name] for name in names]


def _matmul_n_bits(g: Builder) -> Outputs:
    x, packed, scales, zero_points, groups, bias = padded_inputs(g.inputs, 6)
    assert x
    require(not g.node.attrs.get("weight_prepacked"), "its weights are laid out for one kind of GPU")
    inner, columns, block_size = _required(g, "K", "N", "block_size")
    bits = g.node.attrs.get("bits", 4)
    blocks = math.ceil(inner / block_size)
    codes = _constant(packed, "weights")
    factors = _constant(scales, "scales")
    require(
        codes.size * _BYTE == columns * blocks * block_size * bits and factors.size == columns * blocks,
        "the sizes of its weights and scales do not fit K, N and block_size",
    )
    block_of = _constant(groups, "g_idx")[:inner] if groups else np.arange(inner) // block_size
    matrix = _unpacked(codes.reshape(columns, -1), bits)[:, :inner].astype(np.float32)
    if zero_points:
        offsets = _constant(zero_points, "zero points").reshape(columns, -1)
        matrix -= (_unpacked(offsets, bits) if zero_points.dtype == dtypes.UINT8 else offsets)[:, block_of]
    else:
        matrix -= 1 << (bits - 1)
    matrix *= factors.reshape(columns, blocks)[:, block_of]
    y = x @ g.weights(np.ascontiguousarray(matrix.T, factors.dtype))
    return [y + bias if bias else y]


def _matmul_bnb4(g: Builder) -> Outputs:
    x, packed, largest = padded_inputs(g.inputs, 3)
    assert x
    inner, columns, block_size = _required(g, "K", "N", "block_size")
    require(g.node.attrs.get("quant_type") in (0, 1), "its quant_type is neither FP4 nor NF4")
    factors = _constant(largest, "scales").ravel()
    # Here the high half of a byte comes first.
    codes = _unpacked(_constant(packed, "weights").reshape(-1, 1), 4)[:, ::-1].ravel()[: inner * columns]
    require(codes.size == inner * columns <= factors.size * block_size, "it has too few weights or scales")
    values = _CODE_BOOKS[g.node.attrs["quant_type"]].astype(np.float32)[codes]
    matrix = (values * np.repeat(factors, block_size)[: codes.size]).reshape(columns, inner)
    if g.node.attrs.get("transB", 1):
        matrix = matrix.T
    return [x @ g.weights(np.ascontiguousarray(matrix, factors.dtype))]


def _gather_block_quantized(g: Builder) -> Outputs:
    data, indices, scales, zero_points = padded_inputs(g.inputs, 4)
    codes = _constant(data, "table")
    factors = _constant(scales, "scales")
    offsets = _constant(zero_points, "zero points") if zero_points else np.zeros(())
    axis = g.node.attrs.get("quantize_axis", 1)
    block_size = g.node.attrs.get("block_size", 128)
    if codes.dtype == np.uint8:
        bits = g.node.attrs.get("bits", 4)
        codes = _unpacked(codes, bits)
        offsets = _unpacked(offsets, bits) if zero_points else np.array(1 << (bits - 1))
    table = codes.astype(np.float32) - broadcast_parameter(offsets.astype(np.float32), codes.shape, axis, block_size)
    table *= broadcast_parameter(factors.astype(np.float32), codes.shape, axis, block_size)
    return [g.Gather(g.weights(table.astype(factors.dtype)), indices, axis=g.node.attrs.get("gather_axis", 0))]


PACKED_WEIGHTS: dict[str, Callable[[Builder], Outputs]] = {
    f"{MS}MatMulNBits": _matmul_n_bits,
    f"{MS}MatMulBnb4": _matmul_bnb4,
    f"{MS}GatherBlockQuantized": _gather_block_quantized,
}
