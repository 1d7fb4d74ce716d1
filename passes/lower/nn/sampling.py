"""Operators that read a tensor at computed coordinates."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from dataclasses import dataclass

import numpy as np

from onnxfix._toolkit.cases import F32, Case, const, weights
from onnxfix._toolkit.graph import INT64, schemas
from onnxfix._toolkit.rules import Builder, Condition, Value, applies, lower, require

from ...idioms import (
    along,
    arange,
    clamp,
    dim,
    dims,
    floor_mod,
    move_axis,
    product,
    reshape,
    take,
    vector,
    widened,
)
from .resize import cubic_weights

# With fewer channels, a runtime spends more time on starting each pixel's row than on its numbers.
_SHORTEST_ROW = 16


@dataclass
class _Taps:
    """The pixels that each point reads, and their weights: [N, taps, ...].

    The points' axes come last, since a runtime is slow to broadcast along a short last axis.
    """

    pixels: Value
    # None for the nearest pixel.
    weights: Value | None


def _taps(
    g: Builder, position: Value, size: Value, mode: str, padding: str, align_corners: int, axis: int = 1
) -> _Taps:
    """For positions along one axis of the image. The taps go to their `axis`. Borders lie at -1 and at `size`."""
    weights = None
    if mode == "nearest":
        pixels = g.Round(position)
    else:
        steps = g.const([0, 1] if mode == "linear" else [-1, 0, 1, 2], position.dtype)
        pixels = g.Floor(position) + along(g, steps, axis, position.rank)
        distance = g.Abs(pixels - position)
        weights = 1 - distance if mode == "linear" else cubic_weights(g, distance, -0.75)
    if padding == "reflection":
        period = g.Max(size * 2 - 2, 1) if align_corners else size * 2
        pixels = floor_mod(g, pixels, period)
        pixels = g.Min(pixels, period - (1 - align_corners) - pixels)
    low, high = (-1, size) if padding == "zeros" else (0, size - 1)
    return _Taps(clamp(g, pixels, low, high).cast(INT64), weights)


def _apart(g: Builder, taps: Value) -> list[Value]:
    return [g.Gather(taps, tap, axis=1) for tap in range(taps.size(1))]


def _combined(g: Builder, op: str, by_axis: list[Value]) -> list[Value]:
    """Each combination of one tap along every axis."""
    combined = _apart(g, by_axis[0])
    for taps in by_axis[1:]:
        combined = [g.op(op, *pair) for pair in itertools.product(combined, _apart(g, taps))]
    return combined


def _sampled(
    g: Builder,
    x: Value,
    positions: list[Value],
    mode: str,
    padding: str,
    align_corners: int,
    gain: Value | None = None,
    by_planes: bool = False,
) -> Value:
    """Read [N, C, ...] at positions in pixels, one [N, 1, ...] per spatial axis. The result is [N, C, ...].

    Each tap is read by itself, so that the tensors stay in the cache. It fetches all channels of a pixel as one row,
    or with `by_planes`, which needs the points on one axis, each channel from its own plane.
    """
    batch, channels, *sizes = dims(g, x)
    rank = positions[0].rank
    axes = [
        _taps(g, position, size.cast(position.dtype), mode, padding, align_corners)
        for position, size in zip(positions, sizes, strict=True)
    ]
    # The border is made of real zeros. A weight of zero would turn an infinite pixel into NaN.
    border = int(padding == "zeros")
    if border:
        x = g.Pad(x, ([0, 0] + [1] * len(sizes)) * 2)
    area, *strides = (product(g, [size + 2 * border for size in sizes[axis:]]) for axis in range(len(sizes) + 1))
    start = functools.reduce(operator.add, strides) * border
    if not by_planes:
        start = along(g, arange(g, batch) * area + start, 0, rank)
    first, *others = (taps.pixels * stride for taps, stride in zip(axes, strides, strict=True))
    places = _combined(g, "Add", [first + start, *others])
    if by_planes:
        planes = reshape(g, x, 0, 0, area)
        spread = vector(g, 1, channels, 1)
        values = [
            g.at(schemas.RULE_OPSET, "GatherElements", 1, planes, g.Expand(g.Unsqueeze(each, [1]), spread), axis=2)[0]
            for each in places
        ]
    else:
        table = reshape(g, move_axis(g, x, 1, -1), -1, channels)
        values = [g.Gather(table, each, axis=0) for each in places]
    if weights := [taps.weights for taps in axes if taps.weights]:
        weights[0] = weights[0] * (gain or 1)
        weights = [g.Unsqueeze(each.cast(x.dtype), [2 if by_planes else rank]) for each in weights]
        values = list(map(operator.mul, values, _combined(g, "Mul", weights)))
    total: Value = functools.reduce(operator.add, values)
    return total if by_planes else move_axis(g, total, -1, 1)


def _grid_sample(
    g: Builder, x: Value, grid: Value, mode: str, padding: str, align_corners: int, by_planes: bool
) -> Value:
    count = x.rank - 2
    # Merging the grid's axes keeps the rank low. Dynamic ones stay apart, as no cheap Reshape could split them again.
    merges = all(grid.is_static(axis) for axis in range(1, count + 1))
    applies(merges or not by_planes)
    points = reshape(g, widened(grid), 0, -1, count) if merges else widened(grid)
    units = move_axis(g, points, -1, 1) + 1
    positions = []
    for axis in range(count):
        unit = g.Gather(units, [count - 1 - axis], axis=1)
        size = dim(g, x, axis + 2).cast(points.dtype)
        positions.append(unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2)
    y = _sampled(g, widened(x), positions, mode, padding, align_corners, by_planes=by_planes)
    if merges:
        y = reshape(g, y, 0, 0, *dims(g, grid)[1:-1])
    return y.cast(x.dtype)


_GRID = F32(2, 3, 4, 2, low=-1.4, high=1.4)


@lower(
    "GridSample",
    Case(F32(2, 3, 4, 5), _GRID, static=(1, 2)),
    Case(F32(2, 3, 4, 5), _GRID, mode="nearest", padding_mode="border", static=(1, 2)),
    name="grid-sample",
    priority=10,
    conditions=[Condition.NOT_EMPTY],
)
def grid_sample_by_planes(g: Builder, x: Value, grid: Value, mode: str, padding_mode: str, align_corners: int) -> Value:
    """For an image of few channels, read each plane with GatherElements."""
    applies(x.size(1) < _SHORTEST_ROW)
    return _grid_sample(g, x, grid, mode, padding_mode, align_corners, by_planes=True)


@lower(
    "GridSample",
    Case(F32(2, 3, 4, 5), _GRID),
    Case(F32(2, 3, 4, 5), _GRID, mode="nearest", padding_mode="border", align_corners=1),
    Case(F32(2, 3, 4, 5), _GRID, mode="cubic", padding_mode="reflection"),
    Case(F32(2, 2, 3, 4, 5), F32(2, 2, 3, 2, 3), padding_mode="reflection", align_corners=1),
    conditions=[Condition.NOT_EMPTY],
)
def grid_sample(g: Builder, x: Value, grid: Value, mode: str, padding_mode: str, align_corners: int) -> Value:
    """For any other, gather the neighbouring pixels whole and weigh them, at any rank and in any mode."""
    return _grid_sample(g, x, grid, mode, padding_mode, align_corners, by_planes=False)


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
        positions.append(reshape(g, position, 0, 1, product(g, [taps, *outputs])))
    grouped = reshape(g, widened(x), dim(g, x, 0) * offset_group, channels // offset_group, *dims(g, x)[2:])
    gain = reshape(g, widened(mask), *dims(g, positions[0])) if mask else None
    values = _sampled(g, grouped, positions, "linear", "zeros", 0, gain)
    columns = reshape(g, values, dim(g, x, 0), channels * taps, *outputs).cast(x.dtype)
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
        taps = _taps(g, clamp(g, points, 0, size - 1), size, "linear", "border", 0, 2)
        assert taps.weights
        factor = taps.weights * (~((points < -1) | (points > size))).cast(boxes.dtype) / sampling_ratio
        shape = [0, bins, -1, 1, 1] if axis == 0 else [0, 1, 1, bins, -1]
        rows = rows * sizes[axis + 2] + reshape(g, taps.pixels, *shape)
        weight = weight * reshape(g, factor, *shape) if weight else reshape(g, factor, *shape)
    values = g.Gather(reshape(g, move_axis(g, widened(x), 1, -1), -1, sizes[1]), rows, axis=0) * g.Unsqueeze(
        weight, [5]
    )
    return move_axis(g, g.ReduceSum(values, [2, 4], keepdims=0), -1, 1).cast(x.dtype)
