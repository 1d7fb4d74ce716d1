"""Operators that pick elements by position."""

from __future__ import annotations

import numpy as np

from onnxfix._toolkit.cases import BOOL, F32, I32, I64, Case, const
from onnxfix._toolkit.graph import INT64, dtypes
from onnxfix._toolkit.rules import Builder, Condition, Outputs, Value, applies, lower, require

from ...idioms import (
    along,
    arange,
    as_result,
    concat,
    dim,
    dims,
    from_front,
    product,
    reshape,
    scalar,
    static_shape,
    take,
)

_MAX_SLICES = 64


def flat_positions(g: Builder, x: Value, indices: Value, axis: int) -> Value:
    """For GatherElements and ScatterElements: where in the flattened x each index points."""
    axis = x.axis(axis)
    flat = None
    for each, size in enumerate(dims(g, x)):
        if each == axis:
            position = from_front(g, indices.cast(INT64), size)
        else:
            position = along(g, arange(g, dim(g, indices, each)), each, x.rank)
        flat = flat * size + position if flat else position
    assert flat
    return flat


def flat_rows(g: Builder, x: Value, indices: Value, batch_dims: int = 0) -> tuple[Value, Value]:
    """For GatherND and ScatterND: x with its indexed axes merged, and the row that each index tuple means."""
    sizes = dims(g, x)
    depth = batch_dims + indices.size(-1)
    rows = g.const(0)
    for axis, size in enumerate(sizes[:depth]):
        if axis < batch_dims:
            position = along(g, arange(g, size), axis, indices.rank - 1)
        else:
            position = from_front(g, g.Gather(indices.cast(INT64), axis - batch_dims, axis=indices.rank - 1), size)
        rows = rows * scalar(g, size) + position if axis else position
    applies(depth)
    return (x if depth == 1 else reshape(g, x, product(g, sizes[:depth]), *sizes[depth:])), rows


@lower(
    "GatherElements",
    Case(F32(3, 4, 2), I64(2, 5, 2, low=-4, high=3), axis=1),
    priority=10,
    conditions=[Condition.NOT_EMPTY],
)
def gather_elements(g: Builder, x: Value, indices: Value, axis: int) -> Value:
    """Gather from the flattened tensor."""
    return g.Gather(reshape(g, x, -1), flat_positions(g, x, indices, axis), axis=0)


@lower(
    "GatherND",
    Case(F32(3, 4, 2), I64(5, 2, low=-3, high=2), static=[1]),
    Case(F32(2, 4, 3), I64(2, 5, 1, low=-4, high=3), batch_dims=1, static=[2]),
)
def gather_nd(g: Builder, x: Value, indices: Value, batch_dims: int) -> Value:
    """Merge the indexed axes, and Gather."""
    return g.Gather(*flat_rows(g, x, indices, batch_dims), axis=0)


@lower("Trilu", Case(F32(2, 3, 4), const(1, "int64")), Case(I64(4, 3), I64(low=-2, high=2), upper=0), Case(BOOL(3, 3)))
def trilu(g: Builder, x: Value, k: Value | None, upper: int) -> Value:
    """Select under a mask of row and column numbers."""
    diagonal = g.Unsqueeze(arange(g, dim(g, x, -2)), [1]) + (k or 0)
    columns = arange(g, dim(g, x, -1))
    outside = columns < diagonal if upper else columns > diagonal
    return ~outside & x if x.dtype == dtypes.BOOL else g.Where(outside, 0, x)


@lower("EyeLike", Case(F32(3, 4), k=1), Case(I32(3, 3), dtype=dtypes.FLOAT))
def eye_like(g: Builder, x: Value, k: int, dtype: int | None) -> Value:
    """Compare row and column numbers."""
    return g.Equal(g.Unsqueeze(arange(g, dim(g, x, 0)), [1]) + k, arange(g, dim(g, x, 1))).cast(dtype or x.dtype)


@lower("OneHot", Case(I64(2, 3, low=-6, high=6), 4, const([1, 3]), axis=1))
def one_hot(g: Builder, x: Value, depth: Value, values: Value, axis: int) -> Value:
    """Compare the indices with 0, 1, 2 and so on."""
    axis = axis % (x.rank + 1)
    count = scalar(g, depth).cast(INT64)
    hot = g.Equal(
        g.Unsqueeze(from_front(g, x.cast(INT64), count), [axis]), along(g, arange(g, count), axis, x.rank + 1)
    )
    return g.Gather(values, hot.cast(INT64), axis=0)


@lower(
    "ReverseSequence",
    Case(F32(4, 3, 2), I64(3, low=1, high=4)),
    Case(F32(3, 4), I64(3, low=0, high=4), batch_axis=0, time_axis=1),
    conditions=[Condition.NOT_EMPTY],
)
def reverse_sequence(g: Builder, x: Value, sequence_lens: Value, batch_axis: int, time_axis: int) -> Value:
    """Gather each step from its mirrored position."""
    steps = along(g, arange(g, dim(g, x, time_axis)), time_axis, 2)
    lengths = along(g, sequence_lens, batch_axis, 2)
    source = g.Where(steps < lengths, lengths - 1 - steps, steps)
    batches = along(g, arange(g, dim(g, x, batch_axis)), batch_axis, 2)
    first, second = (source, batches) if time_axis == 0 else (batches, source)
    return g.Gather(reshape(g, x, -1, *dims(g, x)[2:]), first * dim(g, x, 1) + second, axis=0)


@lower(
    "Compress", Case(F32(3, 4), [True, False, True], axis=1), Case(F32(2, 2), BOOL(4)), conditions=[Condition.NOT_EMPTY]
)
def compress(g: Builder, x: Value, condition: Value, axis: int | None) -> Value:
    """Gather the positions where the condition holds. Those past the end of the axis do not count."""
    if axis is None:
        x = reshape(g, x, -1)
        axis = 0
    size = dim(g, x, axis)
    if condition.known is None:
        if condition.shape != (x.shape[axis],):
            condition = take(g, condition, 0, 0, size)
        return g.Gather(x, g.Squeeze(g.NonZero(condition), [0]), axis=axis)
    counts = g.const(np.cumsum([0, *condition.known], dtype=np.int64))
    count = g.Gather(counts, g.Min(size, condition.known.size), axis=0)
    return g.Gather(x, take(g, g.const(condition.known.nonzero()[0]), 0, 0, count), axis=axis)


@lower(
    "Gather",
    Case(F32(3, 5), [0, 1, 2, -1, 1], axis=1, static=True),
    Case(F32(4), const(-2, "int64"), static=True),
    Case(F32(2, 4, 3), [[0, 2], [3, 3]], axis=-2, static=True),
    priority=20,
)
def gather_by_slices(g: Builder, x: Value, indices: Value, axis: int) -> Value:
    """Join a Slice for each run of constant indices."""
    applies(indices.known is not None and indices.known.size and 0 not in x.sizes)
    axis = x.axis(axis)
    rows = np.ravel(np.asarray(indices.known)) % x.size(axis)
    runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
    require(len(runs) <= _MAX_SLICES, f"it would take more than {_MAX_SLICES} slices")
    joined = concat(g, [take(g, x, axis, int(run[0]), int(run[-1]) + 1) for run in runs], axis)
    return joined if indices.rank == 1 else g.Reshape(joined, g.const(g.result().sizes, INT64))


@lower(
    "Gather",
    Case(F32(4, 3), I32(5, low=-4, high=3), static=True),
    Case(F32(4), I32(2, 3, low=0, high=3), static=True),
    priority=10,
)
def gather_of_matrices(g: Builder, x: Value, indices: Value, axis: int) -> Value:
    """Give the data and the indices two axes at least, for a runtime that has no vectors."""
    applies(static_shape(x) and min(x.rank, indices.rank) < 2)
    table = g.Reshape(x, [-1, 1]) if x.rank == 1 else x
    rows = g.Reshape(indices, [1, -1]) if indices.rank < 2 else indices
    return as_result(g, g.Gather(table, rows, axis=x.axis(axis)))


@lower(
    "Gather GatherElements",
    Case(F32(2, 5), [-1, 2], axis=1),
    Case(F32(2, 3), [[-1], [0]], axis=1, op="GatherElements", static=[0]),
    ignores="*",
)
def gather_from_front(g: Builder, x: Value, indices: Value, axis: int) -> Outputs:
    """Add the size of the axis to negative constant indices, also where that size is dynamic."""
    applies(indices.known is not None and (indices.known < 0).any())
    return g.same(indices=from_front(g, indices, dim(g, x, axis)))
