"""Operators that read a tensor at computed coordinates."""

from __future__ import annotations

import math

import numpy as np

from onnxfix._graph.dtypes import INT64
from onnxfix._rules import F32, Builder, Case, Value, const, lower, require, weights

from ..idioms import (
    along,
    arange,
    clamp,
    dim,
    dims,
    floor_mod,
    move_axis,
    reshape,
    take,
    transpose,
    widened,
)
from .resize import cubic_weights


def _taps(
    g: Builder, position: Value, size: Value, mode: str, padding: str, align_corners: int
) -> tuple[Value, Value | None]:
    """For positions [N, P, 1] along one axis: the pixels to read, as [N, P, taps], and their weights."""
    weight = None
    if mode == "nearest":
        pixels = g.Round(position)
    else:
        pixels = g.Floor(position) + ([0, 1] if mode == "linear" else [-1, 0, 1, 2])
        distance = g.Abs(pixels - position)
        weight = 1 - distance if mode == "linear" else cubic_weights(g, distance, -0.75)
    if padding == "reflection":
        period = g.Max(size * 2 - 2, 1) if align_corners else size * 2
        pixels = floor_mod(g, pixels, period)
        pixels = g.Min(pixels, period - (1 - align_corners) - pixels)
    inside = clamp(g, pixels, 0, size - 1)
    if padding == "zeros":
        is_inside = g.Max(1 - g.Abs(pixels - inside), 0)
        weight = weight * is_inside if weight else is_inside
    return inside.cast(INT64), weight


def _sampled(g: Builder, x: Value, positions: list[Value], mode: str, padding: str, align_corners: int) -> Value:
    """Read [N, C, ...] at positions in pixels, one [N, P, 1] per spatial axis. The result is [N, P, C]."""
    sizes = dims(g, x)
    rows, weight = along(g, arange(g, sizes[0]), 0, 3), None
    for index, (position, size) in enumerate(zip(positions, sizes[2:], strict=True)):
        pixels, factor = _taps(g, position, size.cast(position.dtype), mode, padding, align_corners)
        if index == 0:
            rows, weight = rows * size + pixels, factor
            continue
        # Every tap so far pairs with every tap of this axis.
        rows = reshape(g, g.Unsqueeze(rows * size, [3]) + g.Unsqueeze(pixels, [2]), 0, 0, -1)
        if weight and factor:
            weight = reshape(g, g.Unsqueeze(weight, [3]) * g.Unsqueeze(factor, [2]), 0, 0, -1)
    values = g.Gather(reshape(g, move_axis(g, x, 1, -1), -1, sizes[1]), rows, axis=0)
    if weight:
        values = values * g.Unsqueeze(weight.cast(x.dtype), [3])
    return g.Squeeze(values, [2]) if mode == "nearest" else g.ReduceSum(values, [2], keepdims=0)


_GRID = F32(2, 3, 4, 2, low=-1.4, high=1.4)


@lower(
    "GridSample",
    Case(F32(2, 3, 4, 5), _GRID),
    Case(F32(2, 3, 4, 5), _GRID, mode="nearest", padding_mode="border", align_corners=1),
    Case(F32(2, 3, 4, 5), _GRID, mode="cubic", padding_mode="reflection"),
    Case(F32(2, 2, 3, 4, 5), F32(2, 2, 3, 2, 3), padding_mode="reflection", align_corners=1),
)
def grid_sample(g: Builder, x: Value, grid: Value, mode: str, padding_mode: str, align_corners: int) -> Value:
    """Gather the neighbouring pixels and weigh them, for any rank and mode."""
    count = x.rank - 2
    points, positions = reshape(g, widened(grid), 0, -1, count), []
    for axis in range(count):
        unit, size = take(g, points, 2, count - 1 - axis, count - axis) + 1, dim(g, x, axis + 2).cast(points.dtype)
        positions.append(unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2)
    values = _sampled(g, widened(x), positions, mode, padding_mode, align_corners)
    return reshape(g, transpose(g, values, [0, 2, 1]), 0, 0, *dims(g, grid)[1:-1]).cast(x.dtype)


@lower("AffineGrid", Case(F32(2, 2, 3), [2, 1, 4, 5]), Case(F32(2, 3, 4), [2, 1, 3, 4, 2], align_corners=1))
def affine_grid(g: Builder, x: Value, size: Value, align_corners: int) -> Value:
    """Scale each column of the matrix by the coordinates along its axis, and add them."""
    count, theta = size.size(0) - 2, widened(x)

    def column(index: int) -> Value:
        return reshape(g, take(g, theta, 2, index, index + 1), 0, *[1] * count, count)

    grid = column(count)
    for axis in range(count):
        pixels = take(g, size, 0, axis + 2, axis + 3)
        steps, length = arange(g, pixels).cast(theta.dtype), pixels.cast(theta.dtype)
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
    kernel, count, outputs = w.sizes[2:], x.rank - 2, dims(g, offset)[2:]
    taps, channels = math.prod(kernel), w.size(1) * group
    shifts, positions = reshape(g, widened(offset), -1, taps, count, *outputs), []
    for axis, within in enumerate(np.indices(kernel)):
        tap = within.reshape(-1, *[1] * (count + 1)) * (dilations or [1] * count)[axis] - (pads or [0] * count)[axis]
        start = along(g, arange(g, outputs[axis]) * (strides or [1] * count)[axis], axis, count)
        positions.append(reshape(g, take(g, shifts, 2, axis, axis + 1) + (start + tap).cast(shifts.dtype), 0, -1, 1))
    grouped = reshape(g, widened(x), -1, channels // offset_group, *dims(g, x)[2:])
    values = _sampled(g, grouped, positions, "linear", "zeros", 0)
    if mask:
        values = values * reshape(g, widened(mask), dim(g, values, 0), -1, 1)
    columns = reshape(g, transpose(g, values, [0, 2, 1]), -1, channels * taps, *outputs).cast(x.dtype)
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
    shifted, sizes = coordinate_transformation_mode == "half_pixel", dims(g, x)
    boxes = widened(rois) * spatial_scale - 0.5 * shifted
    rows, weight = along(g, batch_indices, 0, 5), None
    for axis, bins in enumerate((output_height, output_width)):
        start, end = (take(g, boxes, 1, index, index + 1) for index in (1 - axis, 3 - axis))
        extent, size = end - start if shifted else g.Max(end - start, 1), sizes[axis + 2].cast(boxes.dtype)
        points = g.Unsqueeze(start + extent * ((np.arange(bins * sampling_ratio) + 0.5) / (bins * sampling_ratio)), [2])
        pixels, factor = _taps(g, clamp(g, points, 0, size - 1), size, "linear", "border", 0)
        assert factor
        factor = factor * (~((points < -1) | (points > size))).cast(boxes.dtype) / sampling_ratio
        shape = [0, bins, -1, 1, 1] if axis == 0 else [0, 1, 1, bins, -1]
        rows = rows * sizes[axis + 2] + reshape(g, pixels, *shape)
        weight = weight * reshape(g, factor, *shape) if weight else reshape(g, factor, *shape)
    values = g.Gather(reshape(g, move_axis(g, widened(x), 1, -1), -1, sizes[1]), rows, axis=0) * g.Unsqueeze(
        weight, [5]
    )
    return move_axis(g, g.ReduceSum(values, [2, 4], keepdims=0), -1, 1).cast(x.dtype)
