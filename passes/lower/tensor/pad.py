"""Pad."""

from __future__ import annotations

import numpy as np

from onnxfix._toolkit.cases import F32, I32, I64, Case, const
from onnxfix._toolkit.graph import listed
from onnxfix._toolkit.rules import Builder, Value, applies, lower, require

from ...idioms import END, Length, arange, concat, copies, dim, dims, filled, flip, take, vector

# Wider borders are cut with one backward Slice, where the target can.
_UNIT_SLICES = 3
_MAX_UNIT_SLICES = 256


def _amounts(g: Builder, x: Value, pads: Value, axes: list[int] | None) -> dict[int, tuple[Length, Length]]:
    """For each axis that may be padded: what is added before and after it."""
    axes = [x.axis(axis) for axis in axes or range(x.rank)]
    known = listed(g.operands, "pads") or [None] * 2 * len(axes)
    sizes = [size if isinstance(size, int) else take(g, pads, 0, i, i + 1) for i, size in enumerate(known)]
    pairs = zip(axes, sizes, sizes[len(axes) :], strict=False)
    return {axis: (before, after) for axis, before, after in pairs if (before, after) != (0, 0)}


def _added(g: Builder, amount: Length) -> Length:
    return max(amount, 0) if isinstance(amount, int) else g.Max(amount, 0)


def _cropped(g: Builder, x: Value, axis: int, before: Length, after: Length) -> Value:
    """Without what the negative amounts remove."""
    if isinstance(before, int) and isinstance(after, int):
        return take(g, x, axis, max(-before, 0), after if after < 0 else END) if min(before, after) < 0 else x
    start, rest = (vector(g, _added(g, amount)) - amount for amount in (before, after))
    return take(g, x, axis, start, dim(g, x, axis) - rest)


def _row(g: Builder, x: Value, axis: int, index: int) -> Value:
    return take(g, x, axis, index, index + 1 or END)


def _mirrored(g: Builder, x: Value, axis: int, amount: Length, at_end: bool, unit_limit: int) -> list[Value]:
    if not isinstance(amount, int):
        # Cutting forwards from a flipped copy needs no special case for a border of nothing.
        backwards = flip(g, x, axis)
        last = dim(g, x, axis) - 1
        return [take(g, backwards, axis, 1, amount + 1) if at_end else take(g, backwards, axis, last - amount, last)]
    require(not x.is_static(axis) or amount < x.size(axis), "the border is wider than the axis that it mirrors")
    if amount <= unit_limit:
        return [_row(g, x, axis, index) for index in (range(-2, -2 - amount, -1) if at_end else range(amount, 0, -1))]
    require(unit_limit < _MAX_UNIT_SLICES, f"the border is over {_MAX_UNIT_SLICES} rows wide")
    return [take(g, x, axis, -2, -2 - amount, -1) if at_end else take(g, x, axis, amount, 0, -1)]


def _repeated(g: Builder, x: Value, axis: int, amount: Length, at_end: bool) -> list[Value]:
    row = _row(g, x, axis, -1 if at_end else 0)
    if isinstance(amount, int):
        return copies(g, row, amount, axis)
    return [g.Tile(row, vector(g, *(amount if each == axis else 1 for each in range(x.rank))))]


def _wrapped(g: Builder, x: Value, axis: int, amount: Length, at_end: bool) -> list[Value]:
    if not isinstance(amount, int) or (amount > _MAX_UNIT_SLICES and not x.is_static(axis)):
        steps = arange(g, amount)
        return [g.Gather(x, g.Mod(steps if at_end else steps - amount, dim(g, x, axis)), axis=axis)]

    def cut(source: Value, count: int) -> Value:
        return take(g, source, axis, 0, count) if at_end else take(g, source, axis, -count)

    if x.is_static(axis):
        require(x.size(axis), "the axis that it wraps is empty")
        turns, rest = divmod(amount, x.size(axis))
        parts = copies(g, x, turns, axis)
        if rest:
            parts.append(cut(x, rest))
        return parts if at_end else parts[::-1]
    # The axis may turn out shorter than the border; copies of the cut make up for that.
    return [cut(concat(g, [cut(x, amount)] * amount, axis), amount) if amount > 1 else cut(x, 1)]


def _block(g: Builder, x: Value, axis: int, amount: Length, value: Value | None) -> list[Value]:
    def rows(count: Length) -> Value:
        return filled(g, value or 0, x.dtype, *dims(g, x)[:axis], count, *dims(g, x)[axis + 1 :])

    if isinstance(amount, int):
        return [rows(amount)] if amount else []
    return [take(g, rows(amount + 1), axis, 1)]  # The amount may be 0, and TVM cannot expand to that.


def _with_borders(g: Builder, x: Value, pads: Value, axes: list[int] | None, mode: str, unit_limit: int) -> Value:
    applies(mode != "constant")
    for axis, amounts in _amounts(g, x, pads, axes).items():
        # The border is taken from what is left after cropping.
        x = _cropped(g, x, axis, *amounts)
        grown = [_added(g, amount) for amount in amounts]
        borders: list[list[Value]] = []
        for amount, at_end in zip(grown, (False, True), strict=True):
            if isinstance(amount, int) and amount == 0:
                borders.append([])
            elif mode == "reflect":
                borders.append(_mirrored(g, x, axis, amount, at_end, unit_limit))
            else:
                borders.append((_repeated if mode == "edge" else _wrapped)(g, x, axis, amount, at_end))
        x = concat(g, [*borders[0], x, *borders[1]], axis)
    return x


@lower(
    "Pad",
    Case(F32(2, 4, 5), [0, 1, 2, 0, 2, 1], mode="reflect"),
    Case(F32(6, 7), [5, 6, 5, 6], mode="reflect"),
    Case(I32(4, 6), [2, -1], None, [-1], mode="reflect"),
    Case(F32(2, 3), [1, 0, 2, 4], mode="edge"),
    Case(F32(2, 3), [0, 70, 0, 4200], mode="edge"),
    Case(F32(2, 3), [1, 2, 0, 7], mode="wrap"),
    Case(F32(2, 3), [0, 400, 0, 0], mode="wrap"),
    *(Case(F32(4, 5), I64(4, low=0, high=2), mode=mode) for mode in ("reflect", "edge", "wrap")),
    ignores=["constant_value"],
    avoids=["slice-by-gather"],
    priority=40,
)
def reflect_pad(g: Builder, x: Value, pads: Value, axes: list[int] | None, mode: str) -> Value:
    """Build the borders of a reflect, edge or wrap Pad with Slice and Concat, for targets that pad only with zeros."""
    return _with_borders(g, x, pads, axes, mode, _UNIT_SLICES)


@lower(
    "Pad", Case(F32(6, 7), [5, 0, 0, 6], mode="reflect"), name="reflect-pad", ignores=["constant_value"], priority=30
)
def reflect_pad_row_by_row(g: Builder, x: Value, pads: Value, axes: list[int] | None, mode: str) -> Value:
    """Where a backward Slice is missing or unreliable, cut one row per Slice."""
    return _with_borders(g, x, pads, axes, mode, _MAX_UNIT_SLICES)


@lower(
    "Pad",
    Case(F32(2, 3, 4), [1, 2, 0, 1], const(2), [2, 0]),
    Case(F32(2, 3), I64(2, low=0), None, [1], static=[0]),
    ignores="*",
    priority=20,
)
def pad_every_axis(g: Builder, x: Value, pads: Value, axes: list[int] | None) -> Value:
    """List the amounts for every axis instead of naming the axes."""
    applies(axes is not None)
    amounts = _amounts(g, x, pads, axes)
    whole = [amounts.get(axis, (0, 0))[side] for side in (0, 1) for axis in range(x.rank)]
    return g.same(pads=vector(g, *whole), axes=None).first


@lower("Pad", Case(F32(4, 5), [-1, 2, 0, -2], const(3)), ignores="*", priority=10)
def pad_crop_first(g: Builder, x: Value, pads: list[int], axes: list[int] | None, mode: str) -> Value:
    """Do the cropping of negative amounts with Slice."""
    applies(min(pads, default=0) < 0)
    amounts = _amounts(g, x, g.const(pads), axes)
    # A constant border comes first, since an axis may be shorter than what is cropped from its other end.
    pads_first = mode == "constant" and any(a * b < 0 for a, b in zip(pads, pads[len(pads) // 2 :], strict=False))
    if pads_first:
        x = g.same(pads=np.maximum(pads, 0)).first
    for axis, pair in amounts.items():
        x = _cropped(g, x, axis, *pair)
    return x if pads_first or max(pads) <= 0 else g.same(x=x, pads=np.maximum(pads, 0)).first


@lower("Pad", Case(F32(2, 3, 4), [1, 0, 2, 0, 1, -1], const(1.5)), Case(I32(2, 3), I64(4, low=0, high=2)))
def pad_by_concat(
    g: Builder, x: Value, pads: Value, constant_value: Value | None, axes: list[int] | None, mode: str
) -> Value:
    """Concatenate blocks of the fill value, for values and axes that the target's Pad lacks."""
    applies(mode == "constant")
    for axis, amounts in _amounts(g, x, pads, axes).items():
        before, after = (_block(g, x, axis, _added(g, amount), constant_value) for amount in amounts)
        x = _cropped(g, concat(g, [*before, x, *after], axis), axis, *amounts)
    return x
