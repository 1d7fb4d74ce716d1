"""Operators that read or write by position, where the positions or the data are a selection."""

from __future__ import annotations

import numpy as np

from onnxfix._toolkit.graph import INT64, Dim
from onnxfix._toolkit.rules import Builder, Condition, Value, require

from ...idioms import concat, dim, dims, filled, number, product, reshape, scalar, take
from ...lower.tensor.indexing import flat_rows
from .flow import Flow, Results, handles
from .padded import Padded, counted, in_common_rows, in_rows, masked, places, require_whole
from .selections import is_set

_COMBINERS = {"none": None, "add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}


def _covers(indices: Padded, sizes: tuple[Dim, ...]) -> bool:
    """Whether the indices list every position of a tensor that begins with these sizes, in order."""
    return indices.grid_of is not None and indices.grid_of.shape == sizes[: indices.grid_of.rank]


def _is_table(indices: Padded, x: Value) -> bool:
    """As `_covers`, for indices with a row for each position, as GatherND and ScatterND take them."""
    return indices.axis == 0 and indices.value.rank == 2 and _covers(indices, x.shape)


def _safe(g: Builder, indices: Padded | Value, x: Value, axis: int) -> Value:
    """Rows that are not kept read position 0."""
    if isinstance(indices, Value):
        return indices
    if not x.is_static(axis):
        g.exact_for(Condition.NOT_EMPTY)
    return masked(g, indices, 0)


def _among_kept(g: Builder, x: Padded, numbers: Value) -> Value:
    """Where the kept rows with these numbers are. Negative ones count from the last."""
    require_whole(x.rows)
    if numbers.known is None or (numbers.known < 0).any():
        numbers = numbers.cast(INT64)
        numbers = g.Where(numbers < 0, numbers + scalar(g, counted(g, x.rows)), numbers)
    return places(g, x.rows, numbers)


@handles("Gather")
def gather(flow: Flow) -> Results:
    g = flow.g
    x = flow.operand(0)
    indices = flow.operand(1)
    assert x and indices
    data = x.value if isinstance(x, Padded) else x
    axis = data.axis(g.operands.get("axis"))
    if isinstance(x, Padded) and x.axis != axis:
        require(isinstance(indices, Value), "both its data and its indices are selections, along different axes")
        assert isinstance(indices, Value)
        y = g.Gather(data, indices, axis=axis)
        return [x.holding(y, x.axis if x.axis < axis else x.axis + indices.rank - 1)]
    if isinstance(x, Padded):
        positions = _among_kept(g, x, indices.value if isinstance(indices, Padded) else indices)
    elif isinstance(indices, Padded) and indices.value.rank == 1 and _covers(indices, data.shape[axis : axis + 1]):
        return [indices.holding(data, axis)]
    else:
        positions = _safe(g, indices, data, axis)
    y = g.Gather(data, positions, axis=axis)
    return [indices.holding(y, axis + indices.axis) if isinstance(indices, Padded) else y]


@handles("GatherND")
def gather_nd(flow: Flow) -> Results:
    g = flow.g
    x = flow.operand(0)
    indices = flow.operand(1)
    require(isinstance(indices, Padded) and not g.operands.get("batch_dims"), "only its data is a selection")
    assert x and isinstance(indices, Padded)
    require(indices.axis < indices.value.rank - 1, "the length of each index is a selection")
    if isinstance(x, Padded):
        require(x.axis == 0 and indices.value.size(-1) == 1, "it reads single elements of a selected matrix")
        numbers = g.Squeeze(indices.value, [indices.value.rank - 1])
        return [indices.holding(g.Gather(x.value, _among_kept(g, x, numbers), axis=0))]
    if not _is_table(indices, x):
        return [indices.holding(g.GatherND(x, _safe(g, indices, x, 0)))]
    depth = indices.value.size(1)
    sizes = dims(g, x)
    return [indices.holding(x if depth == 1 else reshape(g, x, product(g, sizes[:depth]), *sizes[depth:]))]


@handles("ScatterND")
def scatter_nd(flow: Flow) -> Results:
    g = flow.g
    x, indices, updates = (flow.operand(index) for index in range(3))
    require(isinstance(x, Value), "it writes into a selection")
    require(isinstance(indices, Padded) and isinstance(updates, Padded), "its updates have a fixed length")
    assert isinstance(x, Value) and isinstance(indices, Padded) and isinstance(updates, Padded)
    require(indices.axis == updates.axis < indices.value.rank - 1, "its indices and updates are selected differently")
    require_whole(indices.rows)
    reduction = g.operands.get("reduction", "none")
    if indices.grid_of and _is_table(indices, x) and reduction in _COMBINERS:
        return [_masked_update(g, x, indices.grid_of, in_rows(g, updates, indices.rows).value, reduction)]
    indices, updates = in_common_rows(g, [indices, updates])
    table, rows = flat_rows(g, x, indices.value)
    length = dim(g, table, 0)
    is_every_row = rows.known is not None and np.array_equal(rows.known, np.arange(rows.known.size))
    if is_every_row and rows.size(0) == number(length) and reduction in _COMBINERS:
        return [reshape(g, _masked_update(g, table, indices.rows.kept, updates.value, reduction), *dims(g, x))]
    # The rows that are not kept are written to a spare row, which is then cut off.
    rows = g.Unsqueeze(masked(g, indices.holding(rows), scalar(g, length)), [rows.rank])
    longer = concat(g, [table, filled(g, 0, x.dtype, 1, *dims(g, table)[1:])], 0)
    written = g.ScatterND(longer, rows, updates.value, reduction=None if reduction == "none" else reduction)
    return [reshape(g, take(g, written, 0, 0, length), *dims(g, x))]


def _masked_update(g: Builder, x: Value, mask: Value, updates: Value, reduction: str) -> Value:
    """`mask` covers the first axes of x, and `updates` has a row for each of its elements."""
    chosen = is_set(g, mask)
    if mask.rank < x.rank:
        chosen = g.Unsqueeze(chosen, list(range(mask.rank, x.rank)))
    new = updates if mask.rank == 1 else reshape(g, updates, *dims(g, x))
    if combiner := _COMBINERS[reduction]:
        new = g.op(combiner, x, new)
    return g.Where(chosen, new, x)
