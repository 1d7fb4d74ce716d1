"""How --dequantize keeps weights in the file: as bytes where the target widens those itself, and each only once."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping

import numpy as np

from onnxfix._toolkit.graph import FLOAT, Array, Fact, Model, Node, dtypes
from onnxfix._toolkit.rules import Builder, Value
from onnxfix._toolkit.targets import Target

from ..idioms import dims, product, reshape, take
from .blocks import Blocks

_WIDENERS = ("Cast", "DequantizeLinear")
# Fewer weights than this are not worth a node.
_FEWEST = 1 << 14
_BYTE = np.iinfo(np.int8)


class Storage:
    """Makes the float weights of one graph. Those of the nodes in `in_floats`, by first output, are stored as such."""

    def __init__(self, g: Builder, target: Target, in_floats: Collection[str]) -> None:
        self._g = g
        self._widener = next((op for op in _WIDENERS if op in target.widens_weights_by), None)
        self._in_floats = in_floats
        self._matrices: dict[Hashable, Value] = {}
        # For each tensor of bytes, the first output of the node that it was stored for.
        self.owners: dict[str, str] = {}

    def centred(self, levels: Array, zero_points: Array | int = 0) -> Value:
        """The distances of integers from their zero points, as float32."""
        g = self._g
        distances = levels.astype(np.float32)
        distances -= np.asarray(zero_points, np.float32)
        if not self._keeps_bytes(levels):
            return g.weights(distances)
        if (stored := _as_bytes(distances)) is not None:
            return self._widened(stored)
        lowest = levels.astype(np.float32).min()
        if (stored := _as_bytes(levels.astype(np.float32) - lowest + _BYTE.min)) is None:
            return g.weights(distances)
        return self._widened(stored) + g.weights(np.asarray(lowest - _BYTE.min - zero_points, np.float32))

    def scaled(self, levels: Array, zero_points: Array, scales: Array, dtype: int) -> Value:
        """Both parameters broadcast against the levels."""
        g = self._g
        zero_points, scales = zero_points.astype(np.float32), scales.astype(np.float32)
        if self._keeps_bytes(levels):
            return (self.centred(levels, zero_points) * g.weights(scales)).cast(dtype)
        return g.weights(np.asarray((levels.astype(np.float32) - zero_points) * scales, dtypes.to_numpy(dtype)))

    def matrix(self, blocks: Blocks) -> Value:
        if blocks.key not in self._matrices:
            self._matrices[blocks.key] = self._unblocked(blocks)
        return self._matrices[blocks.key]

    def product(self, x: Value, blocks: Blocks) -> Value:
        """x times the transposed matrix. A table that is stored already serves as it lies."""
        g = self._g
        if blocks.key not in self._matrices:
            return x @ self.matrix(blocks.transposed())
        *outer, width = dims(g, x)
        y = g.Gemm(reshape(g, x, product(g, outer), width), self._matrices[blocks.key], transB=1)
        return reshape(g, y, *outer, len(blocks.codes))

    def _unblocked(self, blocks: Blocks) -> Value:
        g = self._g
        if blocks.groups is not None or not self._keeps_bytes(blocks.codes):
            return g.weights(np.ascontiguousarray(blocks.floats()))
        axis, shape = blocks.axis, blocks.codes.shape
        missing = -shape[axis] % blocks.size
        codes = np.pad(blocks.codes, [(0, missing * (each == axis)) for each in range(len(shape))], "edge")
        by_block = codes.reshape(*shape[:axis], -1, blocks.size, *shape[axis + 1 :])
        parameters = (np.expand_dims(p, axis + 1) if p.ndim else p for p in (blocks.zero_points, blocks.scales))
        values = self.scaled(by_block, next(parameters), next(parameters), dtypes.from_numpy(blocks.scales.dtype))
        return take(g, reshape(g, values, *codes.shape), axis, 0, shape[axis])

    def _keeps_bytes(self, levels: Array) -> bool:
        is_chosen = self._widener is not None and self._g.node.result not in self._in_floats
        return is_chosen and levels.size >= _FEWEST and levels.dtype.itemsize == 1

    def _widened(self, stored: Array) -> Value:
        g = self._g
        weights = g.weights(stored)
        g.facts[weights.name] = Fact(dtypes.INT8, stored.shape)  # The builder would fold the Cast of what it knows.
        self.owners[weights.name] = g.node.result
        if self._widener == "Cast":
            return weights.cast(FLOAT)
        return g.DequantizeLinear(weights, g.const(1.0), g.const(0, dtypes.INT8))


def _as_bytes(numbers: Array) -> Array | None:
    stored = np.ascontiguousarray(np.clip(np.nan_to_num(numbers), _BYTE.min, _BYTE.max), np.int8)
    return stored if np.array_equal(stored, numbers) else None


def refused_as_bytes(model: Model, owners: Mapping[str, str], objects: Callable[[Node], bool]) -> set[str]:
    """The owners of the bytes on whose way to the data, or at whose meeting with it, the target objects to a node."""
    constants = model.graph.all_constants()
    behind = {name: {owner} for name, owner in owners.items()}
    refused: set[str] = set()
    for node in model.graph.all_nodes():
        if sources := {owner for name in node.inputs for owner in behind.get(name, ())}:
            refused |= sources if objects(node) else set()
            if all(name in behind or name in constants for name in node.inputs if name):
                behind.update(dict.fromkeys(node.outputs, sources))
    return refused
