"""Phrases that rules share. Each gives constants where sizes are static, and nodes where they are not."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from onnxfix._toolkit.graph import SIZED_BY_VALUES, Dim, Size, dtypes, elements, symbolic, zero_hazards
from onnxfix._toolkit.rules import Builder, Condition, Declined, Value, applies, require

END = (1 << 63) - 1
# Some runtimes take time in proportion to the square of a Concat's number of inputs.
_CONCAT_INPUTS = 64
# A size: a number, or an int64 tensor of one element.
Length = int | Value


def dim(g: Builder, x: Value, axis: int) -> Value:
    if x.is_static(axis):
        return g.const([x.size(axis)])
    return g.Gather(g.Shape(x), [axis if x.fact.shape is None else x.axis(axis)], axis=0)


def dims(g: Builder, x: Value) -> list[Value]:
    return [dim(g, x, axis) for axis in range(x.rank)]


def vector(g: Builder, *parts: Length) -> Value:
    return concat(g, [g.const([part]) if isinstance(part, int) else part for part in parts] or [g.const([])], 0)


def product(g: Builder, sizes: Iterable[Length]) -> Value:
    factors = [vector(g, size) for size in sizes]
    # With the static factors together, they become one constant.
    static = math.prod(int(factor.known.item()) for factor in factors if factor.known is not None)
    dynamic = [factor for factor in factors if factor.known is None]
    if not dynamic:
        return g.const([static])
    total: Value = functools.reduce(operator.mul, dynamic)
    return total * static


def number(value: Value) -> int | None:
    return None if value.known is None else int(value.known.item())


def concat(g: Builder, parts: Sequence[Value], axis: int) -> Value:
    return parts[0] if len(parts) == 1 else g.Concat(*parts, axis=axis)


def copies(g: Builder, x: Value, count: int, axis: int) -> list[Value]:
    """Few tensors that join up to this many copies of x."""
    if count <= _CONCAT_INPUTS:
        return [x] * count
    blocks, rest = divmod(count, _CONCAT_INPUTS)
    return [*copies(g, concat(g, [x] * _CONCAT_INPUTS, axis), blocks, axis), *[x] * rest]


def reshape(g: Builder, x: Value, *sizes: Length) -> Value:
    """A literal 0 keeps that axis as it is, and -1 is what is left. The result is exact for empty tensors too."""
    plain = vector(g, *sizes)
    spelled_out: list[Length] = []
    for size in sizes:
        axis = sum(1 if isinstance(part, int) else part.size(0) for part in spelled_out)
        spelled_out.append(dim(g, x, axis) if isinstance(size, int) and size == 0 else size)
    if -1 in sizes:
        others = _sizes_in(vector(g, *(size for size in spelled_out if size != -1)))
        if all(isinstance(size, int) and size for size in others):
            return g.Reshape(x, plain)
        # No runtime can work out a -1 once another size is 0.
        rest = _size_left(g, x, others)
        if rest is None:
            needs_elements(g, x)
            return g.Reshape(x, plain)
        spelled_out[sizes.index(-1)] = rest
        plain = vector(g, *(rest if size == -1 else size for size in sizes))
    shape = vector(g, *spelled_out)
    if x.fact.shape is not None and not zero_hazards(x.shape, _sizes_in(shape)):
        return g.Reshape(x, plain)
    return g.Reshape(x, shape, allowzero=1)


def needs_elements(g: Builder, x: Value) -> None:
    """For a form that fails on an empty tensor. It declines where a selection, such as of boxes, can leave one."""
    for size in x.fact.shape or ():
        for atom in Size.of(size).atoms if symbolic.is_symbolic(size) else ():
            origin = g.producer(g.value(symbolic.origin(atom)))
            if origin and origin.node.kind in SIZED_BY_VALUES:
                raise Declined(f"its other form would fail where {origin.node.op} {origin.node.label!r} finds nothing")
    g.exact_for(Condition.NOT_EMPTY)


def _sizes_in(shape: Value) -> list[Dim]:
    known = elements(shape.fact)
    return [None] if known is None else list(known.flat)


def _size_left(g: Builder, x: Value, others: list[Dim]) -> Value | None:
    """The number of elements of x over the product of the other sizes, if that needs no dynamic divisor."""
    left = symbolic.quotient(symbolic.product(x.fact.shape or [None]), symbolic.product(others))
    if left is None:
        return None
    divisor = 1
    parts = []
    for axis, size in enumerate(x.shape):
        factor = Size.of(size).common_factor if symbolic.is_symbolic(size) else 0
        if factor and (rest := symbolic.quotient(left, symbolic.quotient(size, factor))) is not None:
            left = rest
            divisor *= factor
            parts.append(dim(g, x, axis))
    if not isinstance(left, int):
        return None
    common = math.gcd(left, divisor)
    return product(g, parts) * (left // common) / (divisor // common)


def reshape_like(g: Builder, x: Value, like: Value) -> Value:
    is_safe = like.fact.shape is not None and not zero_hazards(x.fact.shape, like.shape)
    return g.Reshape(x, g.Shape(like), allowzero=None if is_safe else 1)


def scalar(g: Builder, value: Length) -> Value:
    if isinstance(value, int):
        return g.const(value)
    return value if value.fact.rank == 0 else g.Squeeze(value, list(range(value.rank)))


def arange(g: Builder, count: Length) -> Value:
    return g.Range(0, scalar(g, count), 1)


def along(g: Builder, values: Value, axis: int, rank: int) -> Value:
    """A vector, shaped to broadcast along one axis of a tensor of this rank."""
    require(rank, "an operand is a scalar")
    trailing = rank - 1 - axis % rank
    return g.Unsqueeze(values, list(range(1, trailing + 1))) if trailing else values


def take(g: Builder, x: Value, axis: int, start: Length, end: Length = END, step: int = 1) -> Value:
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


def filled(g: Builder, value: Any, dtype: int, *sizes: Length) -> Value:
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


def largest_finite(dtype: int) -> float:
    if dtype == dtypes.BFLOAT16:
        return (2 - 2.0**-7) * 2.0**127
    return float(np.finfo(dtypes.to_numpy(dtype)).max)


def clip_bounds(g: Builder, x: Value, low: Value | None, high: Value | None) -> tuple[Value, Value]:
    """Both bounds of a Clip. The default ones are the type's finite limits, so they do change an infinity."""
    if x.dtype in dtypes.FLOATS:
        lowest = -largest_finite(x.dtype)
        highest = largest_finite(x.dtype)
    else:
        lowest = extreme(x.dtype, highest=False)
        highest = extreme(x.dtype, highest=True)
    return low or g.const(lowest, x.dtype), high or g.const(highest, x.dtype)


def extreme(dtype: int, highest: bool) -> Any:
    if dtype in dtypes.FLOATS:
        return np.inf if highest else -np.inf
    if dtype == dtypes.BOOL:
        return highest
    require(dtype in dtypes.INTEGERS, f"{dtypes.name(dtype)} has no extreme values")
    limits = np.iinfo(dtypes.to_numpy(dtype))
    return limits.max if highest else limits.min


def static_shape(x: Value) -> list[int]:
    """Declines unless the tensor has static sizes and some elements."""
    shape = x.fact.static_shape
    applies(shape is not None and 0 not in shape)
    return list(shape or ())


def in_shape(g: Builder, x: Value, shape: list[int]) -> Value:
    return x if x.fact.static_shape == tuple(shape) else g.Reshape(x, g.const(shape, dtypes.INT64))


def as_result(g: Builder, x: Value) -> Value:
    return in_shape(g, x, static_shape(g.result()))


def expanded(g: Builder, x: Value, shape: list[int]) -> Value:
    return x if x.fact.static_shape == tuple(shape) else g.Expand(x, shape)


def truncated(g: Builder, x: Value) -> Value:
    return g.Floor(g.Relu(x)) - g.Floor(g.Relu(-x))
