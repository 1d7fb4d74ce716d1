"""Operators restated on plain matrices, for runtimes that miscount axes or cannot broadcast."""

from __future__ import annotations

import math

import numpy as np

from onnxfix._graph import dtypes, schemas
from onnxfix._rules import F32, I32, Builder, Case, Condition, Value, applies, lower, weights

from ..idioms import transpose

_REDUCTIONS = """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
ReduceSumSquare"""


def _static_shape(x: Value) -> list[int]:
    """Declines unless the tensor has static sizes and some elements."""
    shape = x.fact.static_shape
    applies(shape is not None and 0 not in shape)
    return list(shape or ())


def _in_shape(g: Builder, x: Value, shape: list[int]) -> Value:
    return x if x.fact.static_shape == tuple(shape) else g.Reshape(x, g.const(shape, dtypes.INT64))


def _as_result(g: Builder, x: Value) -> Value:
    return _in_shape(g, x, _static_shape(g.result()))


def _expanded(g: Builder, x: Value, shape: list[int]) -> Value:
    return x if x.fact.static_shape == tuple(shape) else g.Expand(x, shape)


@lower(
    "Gather",
    Case(F32(4, 3), I32(5, low=-4, high=3), static=True),
    Case(F32(4), I32(2, 3, low=0, high=3), static=True),
    priority=10,
)
def gather_of_matrices(g: Builder, x: Value, indices: Value, axis: int) -> Value:
    """Give the data and the indices two axes at least, for a runtime that has no vectors."""
    applies(_static_shape(x) and min(x.rank, indices.rank) < 2)
    table = g.Reshape(x, [-1, 1]) if x.rank == 1 else x
    rows = g.Reshape(indices, [1, -1]) if indices.rank < 2 else indices
    return _as_result(g, g.Gather(table, rows, axis=x.axis(axis)))


@lower("Reshape Squeeze", Case(F32(1, 1), [0, 1], op="Squeeze", static=True), ignores="*", priority=60)
def scalar_by_reduction(g: Builder, x: Value) -> Value:
    """Make a scalar of a single element with ReduceMean, which needs no empty shape."""
    applies(g.result().fact.rank == 0)
    if x.dtype in dtypes.FLOATS:
        return g.ReduceMean(x, keepdims=0)
    if x.dtype == dtypes.BOOL:
        return g.ReduceMean(x.cast(dtypes.FLOAT), keepdims=0) > 0.5
    return g.ReduceMax(x, keepdims=0)


@lower("Reshape", Case(F32(), [1, 1, 1], static=True), ignores="*", priority=50)
def scalar_by_broadcast(g: Builder, x: Value) -> Value:
    """Give a scalar its axes by multiplying with a matrix of a single 1."""
    applies(x.fact.rank == 0 and x.dtype in dtypes.FLOATS | dtypes.INTEGERS)
    return _as_result(g, g.Mul(x, g.const([[1]], x.dtype)))


def _rows(g: Builder, x: Value, axes: list[int] | None) -> Value:
    """A matrix with one row for each element of a reduction's result."""
    applies(axes)
    shape = _static_shape(x)
    reduced = sorted(map(x.axis, axes or ()))
    kept = [axis for axis in range(x.rank) if axis not in reduced]
    sizes = [math.prod(shape[axis] for axis in part) for part in (kept, reduced)]
    return _in_shape(g, transpose(g, x, kept + reduced), sizes)


@lower(
    _REDUCTIONS,
    Case(F32(2, 3, 4, 5), [0, 2], op="ReduceMax", static=True),
    Case(F32(2, 3), [0, 1], keepdims=0, op="ReduceSum", static=True),
    ignores="*",
    priority=10,
)
def reduce_rows(g: Builder, x: Value, axes: list[int] | None) -> Value:
    """Move the reduced axes to the end, merge them, and reduce the rows of a matrix."""
    rows = _rows(g, x, axes)
    applies(rows is not x)
    return _as_result(g, g.kept(x=rows, axes=[1], keepdims=1).first)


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
    return _as_result(g, totals / rows.size(1) if g.node.op == "ReduceMean" else totals)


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
        return _as_result(g, g.MaxPool(image, kernel_shape=[1, length]))
    return _as_result(g, -g.MaxPool(-image, kernel_shape=[1, length]))


@lower("MatMul", Case(F32(2, 3, 1), F32(1, 4), static=True), priority=20)
def outer_product(g: Builder, x: Value, b: Value) -> Value:
    """A column times a row is a broadcast Mul."""
    applies(min(x.rank, b.rank) > 1 and x.shape[-1] == 1)
    return x * b


@lower("MatMul", Case(weights(3, 4), F32(2, 4, 5), static=True), priority=10)
def matmul_transposed(g: Builder, x: Value, b: Value) -> Value:
    """Transpose both operands and the product, so that a constant matrix comes second."""
    applies(x.known is not None and x.rank == 2 and b.rank > 1)
    order = [*range(b.rank - 2), b.rank - 1, b.rank - 2]
    return transpose(g, transpose(g, b, order) @ transpose(g, x, [1, 0]), order)


@lower("MatMul", Case(F32(2, 1, 3, 4), F32(3, 4, 5), static=True))
def matmul_of_equal_stacks(g: Builder, x: Value, b: Value) -> Value:
    """Expand both operands to the same stack of matrices."""
    applies(min(x.rank, b.rank) > 1 and x.shape[:-2] != b.shape[:-2])
    stack = _static_shape(g.result())[:-2]
    return _expanded(g, x, stack + _static_shape(x)[-2:]) @ _expanded(g, b, stack + _static_shape(b)[-2:])


@lower(
    "Add Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mod Mul Pow Sub Where",
    Case(F32(2, 3, 4), weights(4), op="Mul", static=True),
    Case(F32(3), F32(2, 1), op="Sub", static=True),
    ignores="*",
    priority=10,
)
def in_one_row(g: Builder, inputs: list[Value]) -> Value:
    """Expand the operands of a broadcast, and lay each out as a single row."""
    shape = _static_shape(g.result())
    row = [1, math.prod(shape)]
    applies(any(_static_shape(value) != row for value in inputs))
    operands = [_in_shape(g, _expanded(g, value, shape), row) for value in inputs]
    return _as_result(g, g.at(schemas.DIALECT, g.node.op, 1, *operands, **g.node.attrs)[0])
