"""Operators that read a tensor at computed coordinates."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from onnxfix._toolkit.cases import F32, Case, const, weights
from onnxfix._toolkit.graph import INT64
from onnxfix._toolkit.rules import Builder, Condition, Value, lower, require

from ...idioms import (
    along,
    arange,
    clamp,
    concat,
    dim,
    dims,
    filled,
    floor_mod,
    move_axis,
    product,
    reshape,
    take,
    transpose,
    widened,
)
from .resize import cubic_weights


@dataclass
class _Taps:
    """The pixels that each point reads. The members have the points' axes, and one more for the taps."""

    pixels: Value
    # None for the nearest pixel.
    weights: Value | None
    # 1 or 0 as int64, where a pixel can lie in a border of zeros.
    is_inside: Value | None


def _taps(g: Builder, position: Value, size: Value, mode: str, padding: str, align_corners: int) -> _Taps:
    """For positions along one axis of the image, with a last axis of size 1."""
    weights = None
    if mode == "nearest":
        pixels = g.Round(position)
    else:
        pixels = g.Floor(position) + ([0, 1] if mode == "linear" else [-1, 0, 1, 2])
        distance = g.Abs(pixels - position)
        weights = 1 - distance if mode == "linear" else cubic_weights(g, distance, -0.75)
    if padding == "reflection":
        period = g.Max(size * 2 - 2, 1) if align_corners else size * 2
        pixels = floor_mod(g, pixels, period)
        pixels = g.Min(pixels, period - (1 - align_corners) - pixels)
    inside = clamp(g, pixels, 0, size - 1)
    if padding != "zeros":
        return _Taps(inside.cast(INT64), weights, None)
    return _Taps(inside.cast(INT64), weights, g.Max(1 - g.Abs(pixels - g.Max(inside, 0)), 0).cast(INT64))


def _paired(g: Builder, op: str, first: Value, second: Value) -> Value:
    """Combine every tap so far with every tap of one more axis."""
    last = first.rank - 1
    count = first.size(last) * second.size(last)
    if count == 1:
        return g.op(op, first, second)
    pairs = g.op(op, g.Unsqueeze(first, [last + 1]), g.Unsqueeze(second, [last]))
    return reshape(g, pairs, *[0] * last, count)


def _sampled(g: Builder, x: Value, positions: list[Value], mode: str, padding: str, align_corners: int) -> Value:
    """Read [N, C, ...] at positions in pixels, one [N, ..., 1] per spatial axis. The result is [N, ..., C]."""
    batch, channels, *sizes = dims(g, x)
    last = positions[0].rank - 1
    first, *others = (
        _taps(g, position, size.cast(position.dtype), mode, padding, align_corners)
        for position, size in zip(positions, sizes, strict=True)
    )
    rows = along(g, arange(g, batch), 0, last + 1) * sizes[0] + first.pixels
    weights = first.weights
    is_inside = first.is_inside
    for taps, size in zip(others, sizes[1:], strict=True):
        rows = _paired(g, "Add", rows * size, taps.pixels)
        if weights and taps.weights:
            weights = _paired(g, "Mul", weights, taps.weights)
        if is_inside and taps.is_inside:
            is_inside = _paired(g, "Mul", is_inside, taps.is_inside)
    table = reshape(g, move_axis(g, x, 1, -1), -1, channels)
    if is_inside:
        # The border reads a row of zeros. A weight of zero would turn an infinite pixel into NaN.
        table = concat(g, [filled(g, 0, x.dtype, 1, channels), table], 0)
        rows = (rows + 1) * is_inside
    values = g.Gather(table, rows, axis=0)
    if weights is None:
        return g.Squeeze(values, [last])
    return g.ReduceSum(values * g.Unsqueeze(weights.cast(x.dtype), [last + 1]), [last], keepdims=0)


_GRID = F32(2, 3, 4, 2, low=-1.4, high=1.4)


@lower(
    "GridSample",
    Case(F32(2, 3, 4, 5), _GRID),
    Case(F32(2, 3, 4, 5), _GRID, mode="nearest", padding_mode="border", align_corners=1),
    Case(F32(2, 3, 4, 5), _GRID, mode="cubic", padding_mode="reflection"),
    Case(F32(2, 2, 3, 4, 5), F32(2, 2, 3, 2, 3), padding_mode="reflection", align_corners=1),
    conditions=[Condition.NOT_EMPTY],
)
def grid_sample(g: Builder, x: Value, grid: Value, mode: str, padding_mode: str, align_corners: int) -> Value:
    """Gather the neighbouring pixels and weigh them, for any rank and mode."""
    count = x.rank - 2
    # Merging the grid's axes keeps the rank low. Dynamic ones stay apart, as no cheap Reshape could split them again.
    merges = all(grid.is_static(axis) for axis in range(1, count + 1))
    points = reshape(g, widened(grid), 0, -1, count) if merges else widened(grid)
    positions = []
    for axis in range(count):
        unit = g.Gather(points, [count - 1 - axis], axis=points.rank - 1) + 1
        size = dim(g, x, axis + 2).cast(points.dtype)
        positions.append(unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2)
    y = move_axis(g, _sampled(g, widened(x), positions, mode, padding_mode, align_corners), -1, 1)
    if merges:
        y = reshape(g, y, 0, 0, *dims(g, grid)[1:-1])
    return y.cast(x.dtype)


@lower("AffineGrid", Case(F32(2, 2, 3), [2, 1, 4, 5]), Case(F32(2, 3, 4), [2, 1, 3, 4, 2], align_corners=1))
def affine_grid(g: Builder, x: Value, size: Value, align_corners: int) -> Value:
    """Scale each column of the matrix by the coordinates along its axis, and add them."""
    count = size.size(0) - 2
    theta = widened(x)

    def column(index: int) -> Value:
        return reshape(g, take(g, theta, 2, index, index + 1), 0, *[1] * count, count)

    grid = column(count)
    for axis in range(count):
        pixels = take(g, size, 0, axis + 2, axis + 3)
        steps = arange(g, pixels).cast(theta.dtype)
        length = pixels.cast(theta.dtype)
        unit = steps * 2 / g.Max(length - 1, 1) - 1 if align_corners else (steps * 2 + 1) / length - 1
        grid = grid + column(count - 1 - axis) * along(g, unit, axis + 1, count + 2)
    return grid.cast(x.dtype)


@lower(
    "DeformConv",
    Case(
        F32(2, 4, 5, 5),
        weights(6, 2, 2, 2),
        F32(2, 16, 3, 5),
        weights(6),
        F32(2, 8, 3, 5),
        group=2,
        offset_group=2,
        strides=[2, 1],
        pads=[1, 0, 0, 1],
    ),
    ignores=["kernel_shape"],
    conditions=[Condition.FINITE, Condition.NOT_EMPTY],
)
def deform_conv(
    g: Builder,
    x: Value,
    w: Value,
    offset: Value,
    b: Value | None,
    mask: Value | None,
    strides: list[int] | None,
    pads: list[int] | None,
    dilations: list[int] | None,
    group: int,
    offset_group: int,
) -> Value:
    """Sample the input at the shifted taps, then multiply by the weights with a 1x1 Conv."""
    g.exact_for(Condition.FINITE)  # Which weights of zero meet an infinite pixel is up to each kernel.
    count = x.rank - 2
    kernel = w.sizes[2:]
    taps = math.prod(kernel)
    channels = w.size(1) * group
    outputs = dims(g, offset)[2:]
    images = dim(g, offset, 0) * offset_group
    shifts = reshape(g, widened(offset), images, taps, count, *outputs)
    positions = []
    for axis, within in enumerate(np.indices(kernel)):
        tap = within.reshape(-1, *[1] * count) * (dilations or [1] * count)[axis] - (pads or [0] * count)[axis]
        start = along(g, arange(g, outputs[axis]) * (strides or [1] * count)[axis], axis, count)
        position = g.Gather(shifts, axis, axis=2) + (start + tap).cast(shifts.dtype)
        positions.append(reshape(g, position, 0, product(g, [taps, *outputs]), 1))
    grouped = reshape(g, widened(x), dim(g, x, 0) * offset_group, channels // offset_group, *dims(g, x)[2:])
    values = _sampled(g, grouped, positions, "linear", "zeros", 0)
    if mask:
        values = values * reshape(g, widened(mask), *dims(g, values)[:2], 1)
    columns = reshape(g, transpose(g, values, [0, 2, 1]), dim(g, x, 0), channels * taps, *outputs).cast(x.dtype)
    return g.Conv(columns, reshape(g, w, 0, -1, *[1] * count), b, group=group, kernel_shape=[1] * count)


@lower(
    "RoiAlign",
    Case(
        F32(2, 3, 8, 9),
        const([[0, 1, 5, 6], [2, 2, 2.5, 7], [-4, 3, 12, 9]]),
        [0, 1, 1],
        output_height=2,
        output_width=3,
        sampling_ratio=2,
    ),
    Case(F32(2, 3, 8, 9), const([[0, 1, 5, 6]]), [0], declines="sampling_ratio"),
    priority=10,
    conditions=[Condition.FINITE, Condition.NOT_EMPTY],
)
def roi_align(
    g: Builder,
    x: Value,
    rois: Value,
    batch_indices: Value,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str,
) -> Value:
    """Sample a regular grid in each box, and average it."""
    require(sampling_ratio > 0, "with a sampling_ratio of 0, each box has its own number of samples")
    require(mode == "avg", "runtimes disagree on what mode max computes")
    # Runtimes give a sample outside the image a weight of zero, and differ in which pixel that multiplies.
    g.exact_for(Condition.FINITE)
    shifted = coordinate_transformation_mode == "half_pixel"
    sizes = dims(g, x)
    boxes = widened(rois) * spatial_scale - (0.5 if shifted else 0)
    rows = along(g, batch_indices, 0, 5)
    weight = None
    for axis, bins in enumerate((output_height, output_width)):
        start, end = (take(g, boxes, 1, index, index + 1) for index in (1 - axis, 3 - axis))
        extent = end - start if shifted else g.Max(end - start, 1)
        size = sizes[axis + 2].cast(boxes.dtype)
        points = g.Unsqueeze(start + extent * ((np.arange(bins * sampling_ratio) + 0.5) / (bins * sampling_ratio)), [2])
        taps = _taps(g, clamp(g, points, 0, size - 1), size, "linear", "border", 0)
        assert taps.weights
        factor = taps.weights * (~((points < -1) | (points > size))).cast(boxes.dtype) / sampling_ratio
        shape = [0, bins, -1, 1, 1] if axis == 0 else [0, 1, 1, bins, -1]
        rows = rows * sizes[axis + 2] + reshape(g, taps.pixels, *shape)
        weight = weight * reshape(g, factor, *shape) if weight else reshape(g, factor, *shape)
    values = g.Gather(reshape(g, move_axis(g, widened(x), 1, -1), -1, sizes[1]), rows, axis=0) * g.Unsqueeze(
        weight, [5]
    )
    return move_axis(g, g.ReduceSum(values, [2, 4], keepdims=0), -1, 1).cast(x.dtype)
