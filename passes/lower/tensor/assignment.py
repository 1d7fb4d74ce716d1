"""An assignment to a slice, such as `y[..., ::2] = u`, which PyTorch exports as a ScatterND over a grid."""

from __future__ import annotations

import numpy as np

from onnxfix._toolkit.cases import F32, Case, GraphCase
from onnxfix._toolkit.graph import Array
from onnxfix._toolkit.rules import Builder, Declined, Value, applies, lower

from ...idioms import in_shape, static_shape


def _before_broadcast(g: Builder, x: Value) -> Array:
    """The constant that x repeats, with x's rank."""
    if x.known is not None:
        return x.known
    source = g.producer(x)
    if source is None or source.node.kind not in ("Expand", "Unsqueeze"):
        raise Declined
    small = _before_broadcast(g, g.value(source.node.inputs[0]))
    if source.node.op == "Expand":
        return small.reshape((1,) * (x.rank - small.ndim) + small.shape)
    applies(not source.is_unknown("axes"))
    return np.expand_dims(small, source.get("axes"))


def _grid(g: Builder, indices: Value) -> list[Array]:
    """The positions along each indexed axis, if the indices list all their combinations in order."""
    *sizes, depth = static_shape(indices)
    source = g.producer(indices)
    if indices.known is None and source and source.node.kind == "Concat":
        applies(indices.axis(source.get("axis")) == len(sizes))
        parts = [_before_broadcast(g, g.value(name)) for name in source.node.inputs]
    else:
        parts = [_before_broadcast(g, indices)]
    columns = [part[..., index] for part in parts for index in range(part.shape[-1])]
    applies(len(columns) == depth)
    grid = []
    followed = []
    for column in columns:
        varying = [axis for axis in range(column.ndim) if np.diff(column, axis=axis).any()]
        applies(len(varying) < 2)
        followed += varying
        grid.append(np.ravel(column[tuple(slice(None) if axis in varying else 0 for axis in range(column.ndim))]))
    applies(followed == [axis for axis, size in enumerate(sizes) if size > 1])
    return grid


def _assigned(g: Builder, x: Value, updates: Value, cuts: list[tuple[int, Array]]) -> Value:
    if not cuts:
        return updates
    (axis, positions), *later = cuts
    if later:
        updates = _assigned(g, g.Gather(x, positions.astype(np.int32), axis=axis), updates, later)
    sources = np.arange(x.size(axis), dtype=np.int32)
    sources[positions] = x.size(axis) + np.arange(positions.size)
    return g.Gather(g.Concat(x, updates, axis=axis), sources, axis=axis)


@lower(
    "ScatterND",
    Case(F32(2, 4, 3), [[[0, 0], [0, -2]], [[1, 0], [1, -2]]], F32(2, 2, 3), static=True),
    Case(F32(3, 4), [[2, 3], [2, 1]], F32(2), static=True),
    GraphCase("""opset 13 (float[400,500] x, float[200,2] u) => (y)
        <int64 zero = {0}, int64 two = {2}, int64 end = {400}, int64[2] b = {7,1}, int64[2] both = {200,2},
        int64[1] one = {1}, int64[1] last = {-1}> {
        r = Range(zero, end, two)  a = Unsqueeze(r, one)  rows = Expand(a, both)  columns = Expand(b, both)
        p = Unsqueeze(rows, last)  q = Unsqueeze(columns, last)  i = Concat<axis = -1>(p, q)
        y = ScatterND(x, i, u) }"""),
    priority=26,
)
def assign_by_gather(g: Builder, x: Value, indices: Value, updates: Value) -> Value:
    """For a grid of constant positions: along each axis that it cuts, join the data and the updates, and Gather."""
    sizes = static_shape(x)
    grid = _grid(g, indices)
    applies(all(((-size <= each) & (each < size)).all() for each, size in zip(grid, sizes, strict=False)))
    grid = [each % size for each, size in zip(grid, sizes, strict=False)]
    cuts = [(axis, each) for axis, each in enumerate(grid) if not np.array_equal(each, np.arange(sizes[axis]))]
    return _assigned(g, x, in_shape(g, updates, [*map(len, grid), *sizes[len(grid) :]]), cuts)
