"""onnxruntime's operators whose weights are packed in blocks of a few bits: reading them, and their float forms."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from onnxfix._toolkit.graph import Array, Node, dtypes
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


@dataclass(frozen=True)
class Blocks:
    """Weights as unsigned codes, with a scale and a zero point for each block along one axis."""

    codes: Array
    scales: Array
    zero_points: Array
    bits: int
    size: int
    axis: int = 1
    # The block of each position along the axis, where they are not in order.
    groups: Array | None = None

    def spread(self, parameter: Array) -> Array:
        """One number for each block, shaped to broadcast against the codes."""
        if self.groups is not None and parameter.size > 1:
            return np.take(parameter, self.groups, self.axis)
        return broadcast_parameter(parameter, self.codes.shape, self.axis, self.size)

    def floats(self) -> Array:
        values = self.codes.astype(np.float32)
        values -= self.spread(self.zero_points)
        values *= self.spread(self.scales)
        return values.astype(self.scales.dtype, copy=False)


def behind_reshapes(name: str, producer_of: Callable[[str], Node | None]) -> str:
    """The tensor behind any Reshapes, which is how tied weights are shared."""
    while (source := producer_of(name)) and source.kind == "Reshape":
        name = source.inputs[0]
    return name


def _constant(g: Builder, value: Value | None, what: str) -> Array:
    def producer_of(name: str) -> Node | None:
        source = g.producer(g.value(name))
        return source.node if source else None

    known = g.value(behind_reshapes(value.name, producer_of)).known if value else None
    require(known is not None, f"its {what} must be constant")
    assert value and known is not None
    return known.reshape(value.sizes)


def _unpacked(packed: Array, bits: int) -> Array:
    """The numbers in the bytes along the last axis, the lowest bits first."""
    require(bits in (2, 4, 8), f"numbers of {bits} bits do not fill a byte")
    numbers = (packed[..., None] >> np.arange(0, _BYTE, bits, dtype=np.uint8)) & ((1 << bits) - 1)
    return np.asarray(numbers.reshape(*packed.shape[:-1], -1))


def _required(g: Builder, *names: str) -> list[int]:
    for name in names:
        require(isinstance(g.node.attrs.get(name), int) and g.node.attrs[name] > 0, f"it needs a positive {name}")
    return [g.node.attrs[name] for name in names]


def multiplied_blocks(g: Builder) -> tuple[Blocks, Value, Value | None]:
    """A MatMulNBits' weights, as [N, K], its input and its bias."""
    x, packed, scales, zero_points, groups, bias = padded_inputs(g.inputs, 6)
    assert x
    require(not g.node.attrs.get("weight_prepacked"), "its weights are laid out for one kind of GPU")
    inner, columns, block_size = _required(g, "K", "N", "block_size")
    bits = g.node.attrs.get("bits", 4)
    count = math.ceil(inner / block_size)
    codes = _constant(g, packed, "weights")
    factors = _constant(g, scales, "scales")
    require(
        codes.size * _BYTE == columns * count * block_size * bits and factors.size == columns * count,
        "the sizes of its weights and scales do not fit K, N and block_size",
    )
    offsets = np.array(1 << (bits - 1))
    if zero_points:
        offsets = _constant(g, zero_points, "zero points").reshape(columns, -1)
        offsets = (_unpacked(offsets, bits) if zero_points.dtype == dtypes.UINT8 else offsets)[:, :count]
    codes = _unpacked(codes.reshape(columns, -1), bits)[:, :inner]
    order = _constant(g, groups, "g_idx")[:inner] if groups else None
    return Blocks(codes, factors.reshape(columns, count), offsets, bits, block_size, groups=order), x, bias


def _matmul_n_bits(g: Builder) -> Outputs:
    blocks, x, bias = multiplied_blocks(g)
    y = x @ g.weights(np.ascontiguousarray(blocks.floats().T))
    return [y + bias if bias else y]


def _matmul_bnb4(g: Builder) -> Outputs:
    x, packed, largest = padded_inputs(g.inputs, 3)
    assert x
    inner, columns, block_size = _required(g, "K", "N", "block_size")
    require(g.node.attrs.get("quant_type") in (0, 1), "its quant_type is neither FP4 nor NF4")
    factors = _constant(g, largest, "scales").ravel()
    # Here the high half of a byte comes first.
    codes = _unpacked(_constant(g, packed, "weights").reshape(-1, 1), 4)[:, ::-1].ravel()[: inner * columns]
    require(codes.size == inner * columns <= factors.size * block_size, "it has too few weights or scales")
    values = _CODE_BOOKS[g.node.attrs["quant_type"]].astype(np.float32)[codes]
    matrix = (values * np.repeat(factors, block_size)[: codes.size]).reshape(columns, inner)
    if g.node.attrs.get("transB", 1):
        matrix = matrix.T
    return [x @ g.weights(np.ascontiguousarray(matrix, factors.dtype))]


def gathered_blocks(g: Builder) -> tuple[Blocks, Value]:
    """A GatherBlockQuantized's table, and its indices."""
    data, indices, scales, zero_points = padded_inputs(g.inputs, 4)
    codes = _constant(g, data, "table")
    factors = _constant(g, scales, "scales")
    assert data and indices
    offsets = _constant(g, zero_points, "zero points") if zero_points else np.zeros(())
    axis = g.node.attrs.get("quantize_axis", 1) % codes.ndim
    if data.dtype == dtypes.UINT8:
        bits = g.node.attrs.get("bits", 4)
        codes = _unpacked(codes, bits)
        offsets = _unpacked(offsets, bits)[..., : factors.shape[-1]] if zero_points else np.array(1 << (bits - 1))
    else:
        require(data.dtype in (dtypes.INT4, dtypes.UINT4), "its table has an unusual type")
        bits = 4
        lowest = -8 if data.dtype == dtypes.INT4 else 0
        codes, offsets = (array.astype(np.int8) - lowest for array in (codes, offsets))
    return Blocks(codes, factors, offsets, bits, g.node.attrs.get("block_size", 128), axis), indices


def _gather_block_quantized(g: Builder) -> Outputs:
    blocks, indices = gathered_blocks(g)
    return [g.Gather(g.weights(blocks.floats()), indices, axis=g.node.attrs.get("gather_axis", 0))]


PACKED_WEIGHTS: dict[str, Callable[[Builder], Outputs]] = {
    f"{MS}MatMulNBits": _matmul_n_bits,
    f"{MS}MatMulBnb4": _matmul_bnb4,
    f"{MS}GatherBlockQuantized": _gather_block_quantized,
}
