"""Phrases that rules share. Each gives constants where sizes are static, and nodes where they are not."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from onnxfix._graph import dtypes
from onnxfix._rules import Builder, Value

END = (1 << 63) - 1
# A size: a number, or an int64 tensor of one element.
Size = int | Value


def dim(g: Builder, x: Value, axis: int) -> Value:
    if x.is_static(axis):
        return g.const([x.size(axis)])
    return g.Gather(g.Shape(x), [axis if x.fact.shape is None else x.axis(axis)], axis=0)


def dims(g: Builder, x: Value) -> list[Value]:
    return [dim(g, x, axis) for axis in range(x.rank)]


def vector(g: Builder, *parts: Size) -> Value:
    return concat(g, [g.const([part]) if isinstance(part, int) else part for part in parts] or [g.const([])], 0)


def product(g: Builder, sizes: Iterable[Size]) -> Value:
    return functools.reduce(operator.mul, (vector(g, size) for size in sizes), g.const([1]))


def number(value: Value) -> int | None:
    return None if value.known is None else int(value.known.item())


def concat(g: Builder, parts: Sequence[Value], axis: int) -> Value:
    return parts[0] if len(parts) == 1 else g.Concat(*parts, axis=axis)


def reshape(g: Builder, x: Value, *sizes: Size) -> Value:
    """A 0 keeps that axis as it is."""
    return g.Reshape(x, vector(g, *sizes))


def reshape_like(g: Builder, x: Value, like: Value) -> Value:
    return g.Reshape(x, g.Shape(like))


def scalar(g: Builder, value: Size) -> Value:
    if isinstance(value, int):
        return g.const(value)
    return value if value.fact.rank == 0 else g.Squeeze(value, list(range(value.rank)))


def arange(g: Builder, count: Size) -> Value:
    return g.Range(0, scalar(g, count), 1)


def along(g: Builder, values: Value, axis: int, rank: int) -> Value:
    """A vector, shaped to broadcast along one axis of a tensor of this rank."""
    trailing = rank - 1 - axis % rank
    return g.Unsqueeze(values, list(range(1, trailing + 1))) if trailing else values


def take(g: Builder, x: Value, axis: int, start: Size, end: Size = END, step: int = 1) -> Value:
    if x.is_static(axis) and isinstance(start, int) and isinstance(end, int) and step > 0:
        # Bounds in range are the ones that every parser reads alike.
        start, end, _ = slice(start, end).indices(x.size(axis))
        if (start, end, step) == (0, x.size(axis), 1):
            return x
    axis = axis if x.fact.shape is None else x.axis(axis)
    return g.Slice(x, vector(g, start), vector(g, end), [axis], None if step == 1 else [step])


def flip(g: Builder, x: Value, axis: int) -> Value:
    if x.is_static(axis):
        return g.Gather(x, np.arange(x.size(axis))[::-1].copy(), axis=x.axis(axis))
    return take(g, x, axis, -1, -END, -1)


def transpose(g: Builder, x: Value, order: Iterable[int]) -> Value:
    order = list(order)
    return x if order == sorted(order) else g.Transpose(x, perm=order)


def move_axis(g: Builder, x: Value, source: int, destination: int) -> Value:
    order = [axis for axis in range(x.rank) if axis != x.axis(source)]
    order.insert(x.axis(destination), x.axis(source))
    return transpose(g, x, order)


def filled(g: Builder, value: Any, dtype: int, *sizes: Size) -> Value:
    return g.Expand(g.const(value, dtype), vector(g, *sizes))


def widened(x: Value) -> Value:
    """Sums and exponentials of half-precision values are done in float32."""
    return x.cast(dtypes.FLOAT) if x.dtype in dtypes.HALVES else x


def clamp(g: Builder, x: Value, low: Any, high: Any) -> Value:
    return g.Min(g.Max(x, low), high)


def floor_mod(g: Builder, x: Value, divisor: Any) -> Value:
    """For floats that hold whole numbers."""
    return g.Sub(x, g.Floor(x / divisor) * divisor)


def from_front(g: Builder, indices: Value, size: Value) -> Value:
    """Indices without negative ones."""
    if indices.known is not None and (indices.known >= 0).all():
        return indices
    size = (scalar(g, size) if size.fact.shape == (1,) else size).cast(indices.dtype)
    return indices + g.Less(indices, 0).cast(indices.dtype) * size


def extreme(dtype: int, highest: bool) -> Any:
    if dtype in dtypes.FLOATS:
        return np.inf if highest else -np.inf
    if dtype == dtypes.BOOL:
        return highest
    limits = np.iinfo(dtypes.to_numpy(dtype))
    return limits.max if highest else limits.min
