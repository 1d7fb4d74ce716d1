"""Pooling with dilations, ceil_mode or indices, and its inverses."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from onnxfix._toolkit.cases import F32, Case
from onnxfix._toolkit.rules import Builder, Condition, Outputs, Value, applies, lower, require

from ...idioms import along, arange, clamp, dim, dims, extreme, filled, product, reshape, take, vector, widened


@dataclass
class _Windows:
    """The windows along one axis."""

    axis: int
    kernel: int
    stride: int
    dilation: int
    size: Value
    before: Value
    after: Value
    count: Value

    @property
    def reach(self) -> int:
        return (self.kernel - 1) * self.dilation + 1


def _windows(g: Builder, x: Value) -> Iterator[_Windows]:
    get = g.operands.get
    kernels = get("kernel_shape")
    ones = [1] * len(kernels)
    pads = get("pads") or [0] * 2 * len(kernels)
    for index, (kernel, stride, dilation) in enumerate(
        zip(kernels, get("strides", ones), get("dilations", ones), strict=True)
    ):
        size = dim(g, x, index + 2)
        reach = (kernel - 1) * dilation + 1
        before, after = (g.const([amount]) for amount in pads[index :: len(kernels)])
        if get("auto_pad").startswith("SAME"):
            count = (size + (stride - 1)) / stride
            total = g.Max((count - 1) * stride + reach - size, 0)
            before = total / 2 if get("auto_pad") == "SAME_UPPER" else total - total / 2
            after = total - before
        elif get("ceil_mode"):
            count = g.Min((size + before + after - reach + (stride - 1)) / stride, (size + before - 1) / stride) + 1
        else:
            count = (size + before + after - reach) / stride + 1
        yield _Windows(index + 2, kernel, stride, dilation, size, before, after, count)


@lower(
    "MaxPool AveragePool",
    Case(F32(1, 2, 6, 7), kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1, static=[2, 3]),
    ignores="*",
    priority=10,
)
def pool_ceil_to_pads(g: Builder, x: Value, ceil_mode: int, count_include_pad: int | None) -> Outputs:
    """Pad the end by what ceil_mode adds."""
    applies(ceil_mode)
    windows = list(_windows(g, x))
    ends = [g.Max((w.count - 1) * w.stride + w.reach - w.size - w.before, 0) for w in windows]
    pads = vector(g, *(w.before for w in windows), *ends).known
    require(pads is not None, "the spatial sizes are not static")
    # The overhang never counts towards an average, so it cannot sit beside padding that does.
    applies(not count_include_pad or not any(g.operands.get("pads") or ()))
    return g.same(ceil_mode=None, auto_pad=None, pads=pads, count_include_pad=None)


def _gathered(g: Builder, x: Value, w: _Windows) -> tuple[Value, Value, Value]:
    """x with the axis split into [windows, kernel]; the positions read; and those positions kept inside."""
    positions = g.Unsqueeze(arange(g, w.count) * w.stride - w.before, [1]) + np.arange(w.kernel) * w.dilation
    inside = clamp(g, positions, 0, w.size - 1)
    return g.Gather(x, inside, axis=w.axis), positions, inside


def _trailing(g: Builder, table: Value, count: int) -> Value:
    return g.Unsqueeze(table, list(range(table.rank, table.rank + count))) if count else table


def _masked(g: Builder, values: Value, keep: Value, axis: int, neutral: float) -> Value:
    if keep.known is not None and keep.known.all():
        return values
    return g.Where(_trailing(g, keep, values.rank - axis - 2), values, neutral)


@lower(
    "MaxPool",
    Case(F32(2, 2, 6, 7), kernel_shape=[2, 3], dilations=[2, 1], strides=[1, 2], pads=[1, 0, 1, 1], ceil_mode=1),
    Case(F32(2, 2, 5, 4), kernel_shape=[2, 2], auto_pad="SAME_LOWER", outputs=2),
    Case(F32(1, 2, 5, 4), kernel_shape=[2, 2], strides=[2, 2], storage_order=1, outputs=2),
    ignores="*",
)
def max_pool_by_gather(g: Builder, x: Value, storage_order: int) -> Outputs:
    """Gather the windows of one axis at a time, and take their maxima."""
    y = x
    places = None
    if g.wants(1):
        sizes = dims(g, x)
        spatial = range(2, x.rank)
        order = [0, 1, *(reversed(spatial) if storage_order else spatial)]
        places = g.Transpose(reshape(g, arange(g, product(g, sizes)), *(sizes[axis] for axis in order)), perm=order)
    # The last axis goes first, so that of equal values the first in memory wins.
    for w in reversed(list(_windows(g, x))):
        values, positions, inside = _gathered(g, y, w)
        values = _masked(g, values, g.Equal(positions, inside), w.axis, extreme(x.dtype, highest=False))
        y = g.ReduceMax(values, [w.axis + 1], keepdims=0)
        if places:
            best = g.ArgMax(values, axis=w.axis + 1)
            places = g.Squeeze(
                g.GatherElements(g.Gather(places, inside, axis=w.axis), best, axis=w.axis + 1), [w.axis + 1]
            )
    return [y, places]


@lower(
    "AveragePool LpPool",
    Case(
        F32(1, 2, 7, 6),
        kernel_shape=[2, 3],
        dilations=[2, 1],
        strides=[2, 2],
        pads=[1, 1, 0, 1],
        ceil_mode=1,
        count_include_pad=1,
    ),
    Case(F32(1, 2, 7), kernel_shape=[3], auto_pad="SAME_UPPER", strides=[2]),
    Case(F32(1, 2, 5, 5), kernel_shape=[2, 2], dilations=[2, 2], p=3, op="LpPool"),
    ignores="*",
)
def sum_pool_by_gather(g: Builder, x: Value, p: int | None, count_include_pad: int | None) -> Value:
    """Gather the windows of one axis at a time, and add them up."""
    y = widened(x)
    y = g.Pow(g.Abs(y), g.const(p, y.dtype)) if p else y
    for w in _windows(g, x):
        values, positions, inside = _gathered(g, y, w)
        is_inside = g.Equal(positions, inside)
        y = g.ReduceSum(_masked(g, values, is_inside, w.axis, 0), [w.axis + 1], keepdims=0)
        if not p:
            counted = positions < w.size + w.after if count_include_pad else is_inside
            y = y / along(g, g.ReduceSum(counted.cast(y.dtype), [1], keepdims=0), w.axis, x.rank)
    return (g.Pow(y, g.const(1 / p, y.dtype)) if p else y).cast(x.dtype)


@lower(
    "MaxUnpool",
    Case(F32(1, 1, 2, 2), [[[[5, 7], [13, 15]]]], kernel_shape=[2, 2], strides=[2, 2]),
    conditions=[Condition.NOT_EMPTY],
)
def max_unpool(
    g: Builder,
    x: Value,
    i: Value,
    output_shape: Value | None,
    kernel_shape: list[int],
    strides: list[int] | None,
    pads: list[int] | None,
) -> Value:
    """Scatter into a flat tensor of zeros."""
    count = len(kernel_shape)
    sizes = dims(g, x)
    for axis, kernel in enumerate(kernel_shape):
        padding = sum((pads or [0] * 2 * count)[axis::count])
        sizes[axis + 2] = (sizes[axis + 2] - 1) * (strides or [1] * count)[axis] + (kernel - padding)
    if output_shape:
        sizes = [take(g, output_shape, 0, axis, axis + 1) for axis in range(x.rank)]
    flat = g.ScatterElements(filled(g, 0, x.dtype, product(g, sizes)), reshape(g, i, -1), reshape(g, x, -1))
    return reshape(g, flat, *sizes)


@lower(
    "Col2Im",
    Case(F32(2, 12, 12), [4, 5], [2, 2]),
    Case(F32(1, 6, 9), [5, 4], [2, 3], strides=[2, 1], pads=[1, 1, 1, 0], dilations=[2, 1]),
)
def col2im(
    g: Builder,
    x: Value,
    image_shape: Value,
    block_shape: list[int],
    strides: list[int] | None,
    pads: list[int] | None,
    dilations: list[int] | None,
) -> Value:
    """Along one axis at a time, gather the entries of the blocks that cover each pixel, and add them up."""
    count = len(block_shape)
    sizes = [take(g, image_shape, 0, axis, axis + 1) for axis in range(count)]
    windows = []
    for axis, (size, kernel) in enumerate(zip(sizes, block_shape, strict=True)):
        stride = strides[axis] if strides else 1
        dilation = dilations[axis] if dilations else 1
        before, after = (g.const([amount]) for amount in (pads or [0] * 2 * count)[axis::count])
        blocks = (size + (before + after - (kernel - 1) * dilation - 1)) / stride + 1
        windows.append(_Windows(axis + 1, kernel, stride, dilation, size, before, after, blocks))
    channels = dim(g, x, 1) / math.prod(block_shape)
    y = reshape(g, widened(x), dim(g, x, 0) * channels, *block_shape, *(w.count for w in windows))
    y = g.Transpose(y, perm=[0, *(axis for index in range(count) for axis in (1 + index, 1 + count + index))])
    y = reshape(g, y, 0, *(dim(g, y, 2 * w.axis) * w.kernel for w in windows))
    for w in windows:
        # For each pixel and each place in a block: where that block would start.
        starts = g.Unsqueeze(arange(g, w.size) + w.before, [1]) - np.arange(w.kernel) * w.dilation
        block = clamp(g, starts / w.stride, 0, w.count - 1)
        entries = g.Gather(y, block + w.count * np.arange(w.kernel), axis=w.axis)
        y = g.ReduceSum(_masked(g, entries, g.Equal(block * w.stride, starts), w.axis, 0), [w.axis + 1], keepdims=0)
    return reshape(g, y, dim(g, x, 0), channels, *dims(g, y)[1:]).cast(x.dtype)
