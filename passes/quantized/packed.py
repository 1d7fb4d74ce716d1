"""onnxruntime's operators whose weights are packed in blocks of a few bits: reading them, and their float forms."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection

import numpy as np

from onnxfix._toolkit.graph import Model, Node, dtypes
from onnxfix._toolkit.rules import Builder, Outputs, Value, require

from ..lower.contrib.fused import MS, padded_inputs
from .blocks import BYTE, Blocks, behind_reshapes, constant, unpacked
from .experts import quantized_mixture
from .storage import Storage

_WEIGHTS_AT = {f"{MS}GatherBlockQuantized": 0, f"{MS}MatMulNBits": 1}
# The values of bitsandbytes' four-bit codes, by quant_type: FP4 and NF4.
_FP4_MAGNITUDES = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
_CODE_BOOKS = (
    np.concatenate([_FP4_MAGNITUDES, -_FP4_MAGNITUDES]),
    np.array([
        -1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0,
        0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0,
    ]),
)  # fmt: skip


def tied_to(model: Model, nodes: Collection[Node]) -> set[Node]:
    """The readers of these nodes' packed weights. If one of them stayed as it is, the file would hold those twice."""
    tables = {
        node: behind_reshapes(node.inputs[position], model.graph.index.producer)
        for node in model.graph.all_nodes()
        if (position := _WEIGHTS_AT.get(node.kind, len(node.inputs))) < len(node.inputs)
    }
    read = {tables[node] for node in nodes if node in tables}
    return {node for node, table in tables.items() if table in read}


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
    codes = constant(g, packed, "weights")
    factors = constant(g, scales, "scales")
    require(
        codes.size * BYTE == columns * count * block_size * bits and factors.size == columns * count,
        "the sizes of its weights and scales do not fit K, N and block_size",
    )
    offsets = np.array(1 << (bits - 1))
    if zero_points:
        offsets = constant(g, zero_points, "zero points").reshape(columns, -1)
        offsets = (unpacked(offsets, bits) if zero_points.dtype == dtypes.UINT8 else offsets)[:, :count]
    codes = unpacked(codes.reshape(columns, -1), bits)[:, :inner]
    order = constant(g, groups, "g_idx")[:inner] if groups else None
    return Blocks(codes, factors.reshape(columns, count), offsets, bits, block_size, groups=order), x, bias


def _matmul_n_bits(g: Builder, storage: Storage) -> Outputs:
    blocks, x, bias = multiplied_blocks(g)
    y = storage.product(x, blocks)
    return [y + bias if bias else y]


def _matmul_bnb4(g: Builder, storage: Storage) -> Outputs:
    x, packed, largest = padded_inputs(g.inputs, 3)
    assert x
    inner, columns, block_size = _required(g, "K", "N", "block_size")
    require(g.node.attrs.get("quant_type") in (0, 1), "its quant_type is neither FP4 nor NF4")
    factors = constant(g, largest, "scales").ravel()
    # Here the high half of a byte comes first.
    codes = unpacked(constant(g, packed, "weights").reshape(-1, 1), 4)[:, ::-1].ravel()[: inner * columns]
    require(codes.size == inner * columns <= factors.size * block_size, "it has too few weights or scales")
    values = _CODE_BOOKS[g.node.attrs["quant_type"]].astype(np.float32)[codes]
    matrix = (values * np.repeat(factors, block_size)[: codes.size]).reshape(columns, inner)
    if g.node.attrs.get("transB", 1):
        matrix = matrix.T
    return [x @ g.weights(np.ascontiguousarray(matrix, factors.dtype))]


def gathered_blocks(g: Builder) -> tuple[Blocks, Value]:
    """A GatherBlockQuantized's table, and its indices."""
    data, indices, scales, zero_points = padded_inputs(g.inputs, 4)
    codes = constant(g, data, "table")
    factors = constant(g, scales, "scales")
    assert data and indices
    offsets = constant(g, zero_points, "zero points") if zero_points else np.zeros(())
    axis = g.node.attrs.get("quantize_axis", 1) % codes.ndim
    if data.dtype == dtypes.UINT8:
        bits = g.node.attrs.get("bits", 4)
        codes = unpacked(codes, bits)
        offsets = unpacked(offsets, bits)[..., : factors.shape[-1]] if zero_points else np.array(1 << (bits - 1))
    else:
        require(data.dtype in (dtypes.INT4, dtypes.UINT4), "its table has an unusual type")
        bits = 4
        lowest = -8 if data.dtype == dtypes.INT4 else 0
        codes, offsets = (array.astype(np.int8) - lowest for array in (codes, offsets))
    return Blocks(codes, factors, offsets, bits, g.node.attrs.get("block_size", 128), axis), indices


def _gather_block_quantized(g: Builder, storage: Storage) -> Outputs:
    blocks, indices = gathered_blocks(g)
    return [g.Gather(storage.matrix(blocks), indices, axis=g.node.attrs.get("gather_axis", 0))]


PACKED_WEIGHTS: dict[str, Callable[[Builder, Storage], Outputs]] = {
    f"{MS}MatMulNBits": _matmul_n_bits,
    f"{MS}MatMulBnb4": _matmul_bnb4,
    f"{MS}GatherBlockQuantized": _gather_block_quantized,
    f"{MS}QMoE": lambda g, storage: [quantized_mixture(g, storage.product)],
}
