"""Weights with a scale for each block, and how they are read from a node's constants."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

import numpy as np

from onnxfix._toolkit.graph import Array, Node
from onnxfix._toolkit.rules import Builder, Value, require

BYTE = 8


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

    @functools.cached_property
    def key(self) -> Hashable:
        """The same for the same weights, whichever operator reads them."""
        arrays = (self.codes, self.scales, self.zero_points.astype(np.float32), np.asarray(self.groups, np.float32))
        return self.size, self.axis, *((array.shape, hashlib.sha256(array.tobytes()).digest()) for array in arrays)

    def transposed(self) -> Blocks:
        """Of a matrix."""
        return replace(
            self, codes=self.codes.T, scales=self.scales.T, zero_points=self.zero_points.T, axis=1 - self.axis
        )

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


def constant(g: Builder, value: Value | None, what: str) -> Array:
    def producer_of(name: str) -> Node | None:
        source = g.producer(g.value(name))
        return source.node if source else None

    known = g.value(behind_reshapes(value.name, producer_of)).known if value else None
    require(known is not None, f"its {what} must be constant")
    assert value and known is not None
    return known.reshape(value.sizes)


def unpacked(packed: Array, bits: int) -> Array:
    """The numbers in the bytes along the last axis, the lowest bits first."""
    require(bits in (2, 4, 8), f"numbers of {bits} bits do not fill a byte")
    numbers = (packed[..., None] >> np.arange(0, BYTE, bits, dtype=np.uint8)) & ((1 << bits) - 1)
    return np.asarray(numbers.reshape(*packed.shape[:-1], -1))
