"""Operators that write elements by position."""

from __future__ import annotations

import math

import numpy as np

from onnxfix._toolkit.cases import F32, I32, I64, Case
from onnxfix._toolkit.graph import INT64, dtypes
from onnxfix._toolkit.rules import Builder, Condition, Outputs, Value, applies, lower, require

from ...idioms import (
    along,
    arange,
    as_result,
    clamp,
    dim,
    dims,
    extreme,
    product,
    reshape,
    reshape_like,
    static_shape,
    widened,
)
from .indexing import flat_positions, flat_rows

# A scatter without the operator compares every update with every row.
_MASK_ELEMENTS = 1 << 24
# A list of this many rows may be stored, however few of them are written.
_LISTED_ROWS = 1 << 16
_REDUCERS = {
    "add": ("ReduceSum", "Add"),
    "mul": ("ReduceProd", "Mul"),
    "max": ("ReduceMax", "Max"),
    "min": ("ReduceMin", "Min"),
}


@lower(
    "ScatterND ScatterElements",
    Case(F32(4, 3), [[1], [3]], F32(2, 3), reduction="none", static=[0, 1]),
    ignores="*",
    priority=30,
)
def scatter_without_attribute(g: Builder, reduction: str) -> Outputs:
    """Leave out reduction="none", which some releases of TensorRT 10 refuse."""
    applies(reduction == "none" and "reduction" in g.node.attrs)
    return g.same(reduction=None)


def _as_rows(g: Builder, x: Value, indices: Value, updates: Value, axis: int | None) -> tuple[Value, Value, Value]:
    """A matrix, a vector of row numbers, and a matrix of the rows to write."""
    if axis is None:
        table, rows = flat_rows(g, x, indices)
        width = product(g, dims(g, table)[1:])
    else:
        table = x
        rows = flat_positions(g, x, indices, axis)
        width = g.const([1])
    return reshape(g, table, -1, width), reshape(g, rows, -1), reshape(g, updates, -1, width)


@lower(
    "ScatterND ScatterElements",
    Case(F32(2, 4, 3), [[[0, 0], [0, 2]], [[1, 0], [1, -2]]], F32(2, 2, 3), static=True),
    Case(F32(2, 4), [[3, 0], [1, 2]], F32(2, 2), axis=1, op="ScatterElements", static=True),
    priority=25,
)
def scatter_at_constants(
    g: Builder, x: Value, indices: Value, updates: Value, reduction: str, axis: int | None
) -> Value:
    """For constant positions: join the data and the updates, and Gather each row."""
    applies(reduction == "none" and indices.known is not None and static_shape(x) and static_shape(updates))
    table, rows, written = _as_rows(g, x, indices, updates, axis)
    applies(rows.known is not None and table.size(0) <= max(_LISTED_ROWS, 4 * math.prod(indices.sizes)))
    sources = np.arange(table.size(0), dtype=np.int32)
    sources[rows.known] = table.size(0) + np.arange(written.size(0))
    return as_result(g, g.Gather(g.Concat(table, written, axis=0), g.const(sources), axis=0))


@lower(
    "ScatterND",
    Case(F32(4, 3, 2), [[1, -1], [3, 0]], F32(2, 2), static=[0, 1]),
    ignores="*",
    priority=20,
    conditions=[Condition.NOT_EMPTY],
)
def scatter_nd_to_elements(g: Builder, x: Value, indices: Value, updates: Value, reduction: str) -> Value:
    """Merge the indexed axes, and use ScatterElements."""
    table, rows, written = _as_rows(g, x, indices, updates, None)
    places = g.Expand(g.Unsqueeze(rows, [1]), g.Shape(written))
    return reshape_like(
        g, g.ScatterElements(table, places, written, reduction=None if reduction == "none" else reduction), x
    )


@lower(
    "ScatterND ScatterElements",
    Case(F32(4, 3), [[1], [-1]], F32(2, 3), static=True),
    *(Case(F32(4, 3), I64(5, 1, low=-4, high=3), F32(5, 3), reduction=name, static=True) for name in _REDUCERS),
    Case(I32(2, 4), I64(2, 3, low=0, high=3), I32(2, 3), reduction="mean", axis=1, op="ScatterElements", static=True),
    priority=10,
    conditions=[Condition.NOT_EMPTY],
)
def scatter_by_mask(g: Builder, x: Value, indices: Value, updates: Value, reduction: str, axis: int | None) -> Value:
    """Compare every update's position with every row, and reduce the matches. For static sizes within a limit."""
    table, rows, written = _as_rows(g, x, indices, updates, axis)
    cost = table.size(0) * written.size(0) * (1 if reduction == "none" else table.size(1))
    require(cost <= _MASK_ELEMENTS, f"comparing every update with every row would take {cost:,} elements")
    hits = g.Equal(g.Unsqueeze(rows, [1]), arange(g, table.size(0)))
    if reduction == "none":
        numbers = g.const(np.arange(1, written.size(0) + 1, dtype=np.float32)[:, None])
        last = g.ReduceMax(hits.cast(dtypes.FLOAT) * numbers, [0], keepdims=0)
        chosen = g.Gather(written, g.Max(last - 1, 0).cast(INT64), axis=0)
        return reshape_like(g, g.Where(g.Unsqueeze(last > 0, [1]), chosen, table), x)
    if reduction == "mean":  # The sum must not overflow where the mean does not.
        table, written = (widened(part) if x.dtype in dtypes.FLOATS else part.cast(INT64) for part in (table, written))
    reducer, combiner = _REDUCERS.get(reduction, _REDUCERS["add"])
    neutral = {"Add": 0, "Mul": 1}.get(combiner, extreme(x.dtype, highest=combiner == "Min"))
    terms = g.Where(g.Unsqueeze(hits, [2]), g.Unsqueeze(written, [1]), neutral)
    y = g.op(combiner, table, g.op(reducer, terms, [0], keepdims=0))
    if reduction == "mean":
        count = g.Unsqueeze(g.ReduceSum(hits.cast(dtypes.FLOAT), [0], keepdims=0) + 1, [1]).cast(y.dtype)
        y = (y / count if x.dtype in dtypes.FLOATS else (y - g.Mod(y, count)) / count).cast(x.dtype)
    return reshape_like(g, y, x)


@lower(
    "TensorScatter",
    Case(F32(2, 3, 5, 2), F32(2, 3, 2, 2), I64(2, low=0, high=3)),
    Case(F32(2, 5, 2), F32(2, 3, 2), I64(2, low=3, high=9), mode="circular"),
    conditions=[Condition.NOT_EMPTY],
)
def tensor_scatter(g: Builder, x: Value, update: Value, write_indices: Value | None, axis: int, mode: str) -> Value:
    """For each position of the cache, select the update that lands there, if any."""
    axis = x.axis(axis)
    start = along(g, write_indices, 0, x.rank) if write_indices else 0
    source = along(g, arange(g, dim(g, x, axis)), axis, x.rank) - start
    if not update.is_static(axis):
        g.exact_for(Condition.NOT_EMPTY)
    source = g.Mod(source, dim(g, x, axis)) if mode == "circular" else source
    inside = clamp(g, source, 0, dim(g, update, axis) - 1)
    return g.Where(g.Equal(source, inside), g.GatherElements(update, g.Expand(inside, g.Shape(x)), axis=axis), x)
