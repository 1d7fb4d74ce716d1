"""Operators that rearrange, cut, join or make a tensor whose length depends on the data."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from onnxfix._toolkit.graph import INT32, Size
from onnxfix._toolkit.rules import Value, require

from ...idioms import arange, dim, dims, number, product, reshape, scalar, vector
from .flow import Flow, Results, SizeOperand, handles
from .padded import (
    Padded,
    Rows,
    all_kept,
    counted,
    cut_short,
    first_rows,
    in_common_rows,
    joined,
    kept_so_far,
    leading,
    masked,
    require_whole,
)

# Exporters write the largest int32 or int64 for "no end".
_TO_THE_END = 2**31 - 1


def _axes(flow: Flow, rank: int) -> list[int] | None:
    require(not flow.g.operands.is_unknown("axes"), "its axes are computed when the model runs")
    axes = flow.g.operands.get("axes")
    return None if axes is None else [axis % rank for axis in axes]


@handles("Transpose")
def transpose(flow: Flow) -> Results:
    x = flow.only_padded()
    order = list(flow.g.operands.get("perm") or reversed(range(x.value.rank)))
    return [replace(x, value=flow.again(x.value)[0], axis=order.index(x.axis))]


@handles("Squeeze")
def squeeze(flow: Flow) -> Results:
    x = flow.only_padded()
    axes = _axes(flow, x.value.rank)
    require(axes and x.axis not in axes, "it removes the selected axis if that has one row")
    return [replace(x, value=flow.again(x.value)[0], axis=x.axis - sum(axis < x.axis for axis in axes or ()))]


@handles("Unsqueeze")
def unsqueeze(flow: Flow) -> Results:
    x = flow.only_padded()
    (y,) = flow.again(x.value)
    added = _axes(flow, y.rank) or ()
    return [replace(x, value=y, axis=[axis for axis in range(y.rank) if axis not in added][x.axis])]


@handles("Split")
def split(flow: Flow) -> Results:
    x = flow.only_padded()
    require(x.value.axis(flow.g.operands.get("axis")) != x.axis, "it splits the selected rows")
    parts = flow.again(x.value)
    return [replace(x, value=parts[0])] if len(parts) == 1 else [x.holding(part) for part in parts]


def _exactly(flow: Flow, x: Padded, count: int) -> Value:
    require(0 < count <= x.rows.right, "it reads more of a selection than another node does")
    return leading(flow.g, x, count)


@handles("Concat")
def concatenate(flow: Flow) -> Results:
    g = flow.g
    operands = [x for index in range(len(g.node.inputs)) if (x := flow.operand(index))]
    padded = [x for x in operands if isinstance(x, Padded)]
    first = padded[0]
    require(all(x.axis == first.axis for x in padded), "it joins selections along different axes")
    if first.value.axis(g.operands.get("axis")) == first.axis:
        return [joined(g, [x if isinstance(x, Padded) else all_kept(g, x, first.axis) for x in operands])]
    if fixed := next((x for x in operands if isinstance(x, Value)), None):
        # A model that runs has selected just that many.
        return flow.again(
            *(_exactly(flow, x, fixed.size(first.axis)) if isinstance(x, Padded) else x for x in operands)
        )
    padded = in_common_rows(g, padded)
    return [padded[0].holding(flow.again(*(x.value for x in padded))[0])]


@handles("Slice")
def cut(flow: Flow) -> Results:
    g = flow.g
    x = flow.operand(0)
    assert x
    data = x.value if isinstance(x, Padded) else x
    starts = flow.size_list("starts") or []
    ends = flow.size_list("ends") or []
    steps = flow.size_list("steps") or [SizeOperand(Size.of(1), g.const([1]))] * len(starts)
    axes = _axes(flow, data.rank) or list(range(len(starts)))
    selected = [axis for axis, end in zip(axes, ends, strict=True) if end.depends_on_data]
    selected += [x.axis] if isinstance(x, Padded) else []
    require(len(set(selected)) == 1, "its start depends on the data, or its end along another axis")
    last = None
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        require(not start.depends_on_data and not step.depends_on_data, "its start or step depends on the data")
        if axis == selected[0]:
            require(start.is_number(0) and step.is_number(1), "it skips some of the selected rows")
            require(end.count and end.count.least >= 0, "its end may count from the last row")
            last = end
        else:
            data = g.Slice(data, start.value, end.value, [axis], step.value)
    if isinstance(x, Padded):
        return [_first_of(flow, x.holding(data), last) if last else x.holding(data)]
    assert last and last.count
    return [_prefix(flow, data, selected[0], last)]


def _prefix(flow: Flow, x: Value, axis: int, end: SizeOperand) -> Padded:
    """The start of an ordinary tensor, up to a length that depends on the data."""
    assert end.count
    length = all_kept(flow.g, x, axis).rows.count
    return Padded(x, axis, first_rows(flow.g, end.count.smaller(length), end.value, dim(flow.g, x, axis)))


def _first_of(flow: Flow, x: Padded, end: SizeOperand) -> Padded:
    g = flow.g
    assert end.count
    if end.count == x.rows.count or end.count.least >= _TO_THE_END:
        return x
    if end.count.is_fixed:
        key = "first", x.rows, end.count
        y = cut_short(g, x, end.count.offset)
        return Padded(y.value, y.axis, flow.rows.setdefault(key, y.rows))
    require_whole(x.rows)
    kept = x.rows.kept & (kept_so_far(g, x.rows) < scalar(g, end.value).cast(INT32) + 1)
    return Padded(x.value, x.axis, Rows(kept, x.rows.count.smaller(end.count), x.rows.in_front))


def _fixed_product(sizes: list[Value], flow: Flow) -> int | None:
    return number(product(flow.g, sizes))


@handles("Flatten")
def flatten(flow: Flow) -> Results:
    g = flow.g
    x = flow.only_padded()
    axis = x.value.axis(g.operands.get("axis"))
    sizes = dims(g, x.value)
    unknown = SizeOperand(Size.of(-1), g.const([-1]))
    if x.axis < axis:
        return [_reshaped(flow, x, [unknown, SizeOperand(None, product(g, sizes[axis:]))], 0)]
    return [_reshaped(flow, x, [SizeOperand(None, product(g, sizes[:axis])), unknown], 1)]


@handles("Reshape")
def reshaped(flow: Flow) -> Results:
    g = flow.g
    require(isinstance(flow.operand(0), Padded), "it gives an ordinary tensor a size that depends on the data")
    x = flow.only_padded()
    sizes = flow.size_list("shape") or []
    if not g.operands.get("allowzero"):
        own = [
            SizeOperand(x.rows.count if axis == x.axis else None, size) for axis, size in enumerate(dims(g, x.value))
        ]
        sizes = [own[axis] if size.is_number(0) and axis < len(own) else size for axis, size in enumerate(sizes)]
    varying = [axis for axis, size in enumerate(sizes) if size.depends_on_data]
    varying = varying or [axis for axis, size in enumerate(sizes) if size.is_number(-1)]
    if not varying and all(size.count and size.count.offset > 0 for size in sizes):
        # A model that runs has selected just as many rows as fill this shape.
        row = math.prod(x.value.size(axis) for axis in range(x.value.rank) if axis != x.axis)
        total = math.prod(size.count.offset for size in sizes if size.count)
        require(row and total % row == 0, "no number of selected rows fills its shape")
        return [reshape(g, _exactly(flow, x, total // row), *(size.value for size in sizes))]
    require(len(varying) == 1, "its shape does not have exactly one size that follows the selection")
    return [_reshaped(flow, x, sizes, varying[0])]


def _reshaped(flow: Flow, x: Padded, sizes: list[SizeOperand], axis: int) -> Padded:
    """Each row must become one row, or several in a run."""
    g = flow.g
    old = dims(g, x.value)
    new = [size.value for size in sizes]
    old_before = _fixed_product(old[: x.axis], flow)
    new_before = _fixed_product(new[:axis], flow)
    old_after = _fixed_product(old[x.axis + 1 :], flow)
    new_after = _fixed_product(new[axis + 1 :], flow)
    same_before = old_before is not None and old_before == new_before
    same_after = old_after is not None and old_after == new_after
    if sizes[axis].count == x.rows.count:
        require(same_before or same_after, "it mixes the selected rows")
        rows = x.rows
    elif new_after == 1:
        require(same_before, "it mixes the selected rows")
        rows = flow.repeated(x.rows, x.value, x.axis + 1)
    else:
        divides = old_after and new_after and new_after > 0 and old_after % new_after == 0
        require(same_before and divides, "it mixes the selected rows")
        assert old_after and new_after
        rows = flow.repeated(x.rows, g.const(np.zeros(old_after // new_after, bool)), 0)
    new[axis] = flow.capacity(rows)
    is_grid = rows is x.rows and x.grid_of and x.grid_of.rank == 1
    return Padded(reshape(g, x.value, *new), axis, rows, x.grid_of if is_grid else None)


def _rows_of_size(flow: Flow, size: SizeOperand) -> Rows:
    """Rows for a tensor that is made with this length. Those of the selection itself save an alignment later."""
    assert size.count
    for x in flow.padded.values():
        if x.rows.count == size.count and x.rows.right == math.inf:
            return x.rows
    return flow.rows.setdefault(size.count, first_rows(flow.g, size.count, size.value))


def _expanded(flow: Flow, x: Padded | Value, sizes: list[SizeOperand]) -> Padded:
    g = flow.g
    varying = [axis - len(sizes) for axis, size in enumerate(sizes) if size.depends_on_data]
    require(len(varying) <= 1, "two of its sizes depend on the data")
    values = [size.value for size in sizes]
    if isinstance(x, Padded):
        from_end = x.axis - x.value.rank
        rows = x.rows
        data = x.value
        if len(sizes) >= -from_end:
            is_own_size = sizes[from_end].count in (rows.count, Size.of(1))
            require(is_own_size and varying in ([], [from_end]), "it expands a selection to another length")
            values[from_end] = g.const([1])
        require(varying in ([], [from_end]), "two of its sizes depend on the data")
    else:
        require(varying, "its shape cannot be followed")
        from_end = varying[0]
        data = x
        require(x.rank < -from_end or x.shape[from_end] == 1, "it expands a fixed length to that of a selection")
        rows = _rows_of_size(flow, sizes[from_end])
        values[from_end] = flow.capacity(rows)
    y = g.Expand(data, vector(g, *values))
    grid_of = x.grid_of if isinstance(x, Padded) and y.fact.shape == data.shape else None
    return Padded(y, y.rank + from_end, rows, grid_of)


@handles("Expand")
def expand(flow: Flow) -> Results:
    x = flow.operand(0)
    assert x
    return [_expanded(flow, x, flow.size_list("shape") or [])]


@handles("ConstantOfShape")
def constant_of_shape(flow: Flow) -> Results:
    given = flow.g.node.attrs.get("value")
    filler = flow.g.const(given.array.reshape(()) if given else 0.0)
    return [_expanded(flow, filler, flow.size_list("input") or [])]


@handles("Range")
def count_up(flow: Flow) -> Results:
    g = flow.g
    start, limit, delta = (flow.size(name) for name in ("start", "limit", "delta"))
    require(start.is_number(0) and delta.is_number(1) and limit.count, "it does not count from 0 in steps of 1")
    assert limit.count
    require(limit.count.least >= 0, "its limit may be negative")
    rows = first_rows(g, limit.count, limit.value)
    return [Padded(arange(g, flow.capacity(rows)).cast(g.result().dtype), 0, rows)]


@handles("Pad")
def pad(flow: Flow) -> Results:
    g = flow.g
    x = flow.only_padded()
    require(g.operands.get("mode") == "constant" and not g.operands.given("axes"), "it pads with more than a constant")
    amounts = flow.size_list("pads") or []
    before = amounts[x.axis]
    after = amounts[x.value.rank + x.axis]
    others = [amount for amount in amounts if amount is not after]
    require(before.is_number(0) and not any(each.depends_on_data for each in others), "it pads in front of a selection")
    require(after.count and after.count.least >= 0, "it may cut rows off a selection")
    assert after.count
    given = flow.operand(2)
    filler = scalar(g, given) if isinstance(given, Value) else g.const(g.operands.get("value", 0), x.value.dtype)
    if not all(amount.is_number(0) for amount in others):
        x = x.holding(g.Pad(x.value, vector(g, *(0 if each is after else each.value for each in amounts)), filler))
    if after.is_number(0):
        return [x]
    total = x.rows.count + after.count
    if total.is_fixed:
        rows = first_rows(g, x.rows.count, counted(g, x.rows), g.const([total.offset]))
        return [masked(g, Padded(leading(g, x, total.offset), x.axis, rows), filler)]
    rows = first_rows(g, after.count, after.value)
    sizes = [flow.capacity(rows) if axis == x.axis else size for axis, size in enumerate(dims(g, x.value))]
    return [joined(g, [x, Padded(g.Expand(filler, vector(g, *sizes)), x.axis, rows)])]
