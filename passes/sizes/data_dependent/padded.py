"""A tensor whose length along one axis depends on the data, held at the greatest length that it can have.

The positions along that axis are its *rows*. A mask says which rows the real tensor has. The others hold anything.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from onnxfix._toolkit.graph import INT32, INT64, Size
from onnxfix._toolkit.rules import Builder, Condition, Value, require

from ...idioms import along, arange, clamp, concat, dim, filled, scalar, take

# Finding this many rows by comparison is cheaper to run, and more widely supported, than a scatter.
_COMPARED_ROWS = 1024


@dataclass(frozen=True, eq=False)
class Rows:
    """Which positions along a padded axis the real tensor has."""

    # A vector of booleans.
    kept: Value
    count: Size
    # Whether the kept rows come before all the others.
    in_front: bool = False
    # Where a selection was cut short on purpose: how many of the first kept rows are right.
    right: float = math.inf
    # The length of `kept`, where asking for its shape would keep it in the model for that alone.
    length: Value | None = None


@dataclass(frozen=True)
class Padded:
    """A tensor whose length along one axis depends on the data, held at its greatest length."""

    value: Value
    axis: int
    rows: Rows
    # If the rows list all the coordinates of a mask, in order: that mask.
    grid_of: Value | None = None

    def holding(self, value: Value, axis: int | None = None) -> Padded:
        return Padded(value, self.axis if axis is None else axis, self.rows)


def require_whole(rows: Rows) -> None:
    require(rows.right == math.inf, "it reads all that is selected, which has no small bound")


def counted(g: Builder, rows: Rows) -> Value:
    """The number of kept rows, as a size."""
    require_whole(rows)
    return g.ReduceSum(rows.kept.cast(INT32), [0]).cast(INT64)


def first_rows(g: Builder, count: Size, value: Value, capacity: Value | None = None) -> Rows:
    """The first `count` of `capacity` rows. `value` computes that count."""
    if capacity is None:
        require(math.isfinite(count.most), "a size there has no bound")
        capacity = g.const([max(int(count.most), 1)])
    return Rows(arange(g, capacity) < scalar(g, value).cast(INT64), count, in_front=True)


def masked(g: Builder, x: Padded, filler: float | Value) -> Value:
    """With this value in the rows that are not kept."""
    kept = along(g, x.rows.kept, x.axis, x.value.rank)
    return g.Where(kept, x.value, filler)


def kept_so_far(g: Builder, rows: Rows) -> Value:
    """For each row, how many rows up to it and with it are kept."""
    return g.CumSum(rows.kept.cast(INT32), g.const(0, INT32))


def places(g: Builder, rows: Rows, numbers: Value) -> Value:
    """Where the kept rows with these numbers are. A number past the last gives some valid place."""
    capacity = dim(g, rows.kept, 0)
    if not rows.kept.is_static(0):
        g.exact_for(Condition.NOT_EMPTY)
    last = scalar(g, capacity - 1).cast(INT32)
    numbers = clamp(g, numbers.cast(INT32), 0, last)
    if rows.in_front:
        return numbers
    running = kept_so_far(g, rows)
    if (shape := numbers.fact.static_shape) is not None and math.prod(shape) <= _COMPARED_ROWS:
        earlier = running < g.Unsqueeze(numbers + 1, [numbers.rank])
        return g.Min(g.ReduceSum(earlier.cast(INT32), [numbers.rank], keepdims=0), last)
    slots = g.Where(rows.kept, running, 0)  # The other rows all land in slot 0, which is never read.
    table = g.ScatterElements(filled(g, 0, INT32, capacity + 1), slots, arange(g, capacity).cast(INT32))
    return g.Gather(table, numbers + 1, axis=0)


def leading(g: Builder, x: Padded, count: int) -> Value:
    """The first kept rows, and anything after them to make up this count."""
    if x.rows.in_front and x.value.is_static(x.axis) and x.value.size(x.axis) >= count:
        return take(g, x.value, x.axis, 0, count)
    return g.Gather(x.value, places(g, x.rows, arange(g, count)), axis=x.axis)


def in_rows(g: Builder, x: Padded, rows: Rows) -> Padded:
    """The same tensor, laid out like another one. A model that runs gives both as many kept rows."""
    if x.rows is rows:
        return x
    require_whole(x.rows)
    numbers = arange(g, dim(g, rows.kept, 0)) if rows.in_front else kept_so_far(g, rows) - 1
    return Padded(g.Gather(x.value, places(g, x.rows, numbers), axis=x.axis), x.axis, rows)


def in_common_rows(g: Builder, parts: Sequence[Padded]) -> list[Padded]:
    """Rows that are spread out are kept so, since a masked update wants them in the end."""
    rows = min((part.rows for part in parts), key=lambda rows: rows.in_front)
    if any(part.rows is not rows for part in parts):
        require_whole(rows)
    return [in_rows(g, part, rows) for part in parts]


def joined(g: Builder, parts: Sequence[Padded]) -> Padded:
    """One after the other, along their axis."""
    kept = concat(g, [part.rows.kept.cast(INT32) for part in parts], 0) > 0
    count = sum((part.rows.count for part in parts), Size.of(0))
    rows = Rows(kept, count, right=min(part.rows.right for part in parts))
    return Padded(concat(g, [part.value for part in parts], parts[0].axis), parts[0].axis, rows)


def all_kept(g: Builder, x: Value, axis: int) -> Padded:
    """An ordinary tensor."""
    count = Size.of(x.size(axis)) if x.is_static(axis) else Size.between((x.name, axis), 0, math.inf)
    return Padded(x, axis, Rows(filled(g, 1, INT32, dim(g, x, axis)) > 0, count, in_front=True))


def cut_short(g: Builder, x: Padded, limit: int) -> Padded:
    """The first `limit` kept rows, or all if there are fewer."""
    require(limit <= x.rows.right, "it reads more of a selection than another node does")
    whole = replace(x.rows, right=math.inf)
    if x.rows.count.most <= limit:
        return Padded(x.value, x.axis, whole) if x.rows.right < math.inf else x
    rows = first_rows(g, whole.count.smaller(Size.of(limit)), counted(g, whole), g.const([limit]))
    return Padded(leading(g, x, limit), x.axis, rows)
