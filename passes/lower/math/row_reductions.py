"""Reductions restated on the rows of a matrix, for runtimes that miscount axes."""

from __future__ import annotations

import math

import numpy as np

from onnxfix._toolkit.cases import F32, Case
from onnxfix._toolkit.graph import REDUCTIONS, dtypes
from onnxfix._toolkit.rules import Builder, Condition, Value, applies, lower

from ...idioms import as_result, in_shape, static_shape, transpose


def _rows(g: Builder, x: Value, axes: list[int] | None) -> Value:
    """A matrix with one row for each element of a reduction's result."""
    applies(axes)
    shape = static_shape(x)
    reduced = sorted(map(x.axis, axes or ()))
    kept = [axis for axis in range(x.rank) if axis not in reduced]
    sizes = [math.prod(shape[axis] for axis in part) for part in (kept, reduced)]
    return in_shape(g, transpose(g, x, kept + reduced), sizes)


@lower(
    REDUCTIONS,
    Case(F32(2, 3, 4, 5), [0, 2], op="ReduceMax", static=True),
    Case(F32(2, 3), [0, 1], keepdims=0, op="ReduceSum", static=True),
    ignores="*",
    priority=10,
)
def reduce_rows(g: Builder, x: Value, axes: list[int] | None) -> Value:
    """Move the reduced axes to the end, merge them, and reduce the rows of a matrix."""
    rows = _rows(g, x, axes)
    applies(rows is not x)
    return as_result(g, g.kept(x=rows, axes=[1], keepdims=1).first)


@lower(
    "ReduceMean ReduceSum",
    Case(F32(2, 3, 4), [1], static=True),
    Case(F32(2, 3, 4), [0, -1], keepdims=0, op="ReduceSum", static=True),
    ignores="*",
)
def reduce_by_matmul(g: Builder, x: Value, axes: list[int] | None) -> Value:
    """Multiply the rows by a column of ones."""
    applies(x.dtype == dtypes.FLOAT)
    rows = _rows(g, x, axes)
    totals = rows @ g.const(np.ones((rows.size(1), 1)), x.dtype)
    return as_result(g, totals / rows.size(1) if g.node.op == "ReduceMean" else totals)


@lower(
    "ReduceMax ReduceMin",
    Case(F32(2, 3, 4), [1], static=True),
    Case(F32(2, 3, 4), [0, -1], keepdims=0, op="ReduceMin", static=True),
    ignores="*",
    conditions=[Condition.FINITE],
)
def reduce_by_pooling(g: Builder, x: Value, axes: list[int] | None) -> Value:
    """MaxPool with a window as long as a row."""
    applies(x.dtype == dtypes.FLOAT)
    g.exact_for(Condition.FINITE)
    rows = _rows(g, x, axes)
    count, length = rows.sizes
    image = g.Reshape(rows, [1, count, 1, length])
    if g.node.op == "ReduceMax":
        return as_result(g, g.MaxPool(image, kernel_shape=[1, length]))
    return as_result(g, -g.MaxPool(-image, kernel_shape=[1, length]))
