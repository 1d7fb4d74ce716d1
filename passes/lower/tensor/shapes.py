"""Operators that rearrange or make tensors without computing on their values."""

from __future__ import annotations

import numpy as np

from onnxfix._toolkit.cases import F32, I64, Case, const
from onnxfix._toolkit.graph import Tensor, dtypes, listed
from onnxfix._toolkit.rules import Builder, Outputs, Value, lower, require

from ...idioms import (
    END,
    Length,
    arange,
    concat,
    copies,
    dim,
    dims,
    filled,
    product,
    reshape,
    scalar,
    take,
    transpose,
    vector,
    widened,
)


@lower("Shape", Case(F32(2, 3, 4), start=1, end=-1))
def shape_then_slice(g: Builder, x: Value, start: int, end: int | None) -> Value:
    """Take the whole shape and cut it."""
    return take(g, g.Shape(x), 0, start, END if end is None else end)


@lower("Size", Case(F32(2, 3)))
def size_from_shape(g: Builder, x: Value) -> Value:
    """Multiply the sizes."""
    return scalar(g, product(g, dims(g, x)))


@lower("ConstantOfShape", Case(I64(2, low=1, high=3), static=True))
def constant_of_shape(g: Builder, x: Value, value: Tensor | None) -> Value:
    """Expand the value to the shape."""
    fill = g.const(value.array.reshape(()) if value else 0.0)
    return g.const(np.full(x.known, fill.known)) if x.known is not None else g.Expand(fill, x)


def _repeats(g: Builder, old: Value, asked: Value) -> Value:
    """How often an axis is repeated in a broadcast. Either size may be 0 or 1."""
    return g.Max(asked / g.Max(old, 1), g.Min(asked, 1))


@lower("Expand", Case(F32(3, 1), [2, 1, 4], static=True))
def expand_to_tile(g: Builder, x: Value, shape: Value) -> Value:
    """Tile along the axes that grow."""
    wanted = g.result().shape
    x = g.Unsqueeze(x, list(range(len(wanted) - x.rank))) if len(wanted) > x.rank else x
    asked = [1] * (len(wanted) - shape.size(0)) + (listed(g.operands, "shape") or [])
    repeats: list[Length] = []
    for axis, (old, new) in enumerate(zip(x.shape, wanted, strict=True)):
        if old == new or asked[axis] == 1 or (isinstance(old, int) and old != 1):
            repeats.append(1)
        else:
            size = new if isinstance(new, int) else take(g, shape, 0, axis - len(wanted), axis - len(wanted) + 1 or END)
            repeats.append(size if old == 1 else _repeats(g, dim(g, x, axis), vector(g, size)))
    return x if all(isinstance(count, int) and count == 1 for count in repeats) else g.Tile(x, vector(g, *repeats))


@lower("Tile", Case(F32(2, 3), [2, 3]), Case(F32(2, 3), [0, 4200]))
def tile_to_concat(g: Builder, x: Value, repeats: list[int]) -> Value:
    """Concatenate the copies."""
    for axis, count in enumerate(repeats):
        x = concat(g, copies(g, x, count, axis), axis) if count else take(g, x, axis, 0, 0)
    return x


@lower(
    "Range",
    Case(const(1, "int64"), I64(low=4, high=9), const(2, "int64")),
    Case(I64(low=-9, high=9), I64(low=-9, high=9), I64(low=-3, high=-1)),
    Case(const(0, "int64"), I64(low=10**8 + 1, high=10**8 + 1), const(10**6, "int64")),
    Case(const(0.5), F32(low=2), const(0.25)),
)
def range_from_count(g: Builder, x: Value, limit: Value, delta: Value) -> Value:
    """Count the steps, and scale a list of whole numbers."""
    if x.dtype in dtypes.FLOATS:
        return arange(g, _float_steps(g, x, limit, delta)).cast(x.dtype) * delta + x
    start, end, step = (value.cast(dtypes.INT64) for value in (x, limit, delta))
    ones = filled(g, 1, dtypes.FLOAT, reshape(g, _whole_steps(g, start, end, step), 1))
    return (g.Squeeze(g.NonZero(ones), [0]) * step + start).cast(x.dtype)


def _whole_steps(g: Builder, start: Value, limit: Value, delta: Value) -> Value:
    return g.Max((limit - start + (delta - g.Sign(delta))) / delta, 0)


def _float_steps(g: Builder, start: Value, limit: Value, delta: Value) -> Value:
    """Exporters cast sizes to floats for a Range. Counting in integers keeps floats out of the size arithmetic."""
    whole = [integer for value in (start, limit, delta) if (integer := _as_integer(g, value))]
    if len(whole) == 3:
        return _whole_steps(g, *whole)
    return g.Max(g.Ceil(widened(limit - start) / widened(delta)), 0).cast(dtypes.INT64)


def _as_integer(g: Builder, value: Value) -> Value | None:
    if value.known is not None:
        number = float(value.known.item())
        return g.const(int(number)) if number.is_integer() and abs(number) < 1 << 24 else None
    source = g.producer(value)
    if source and source.node.kind == "Cast" and source.input(0).dtype in dtypes.SIGNED:
        return g.value(source.node.inputs[0]).cast(dtypes.INT64)
    return None


@lower("DepthToSpace", Case(F32(1, 8, 2, 3), blocksize=2, mode="CRD"), Case(F32(2, 8, 2, 3), blocksize=2))
def depth_to_space(g: Builder, x: Value, blocksize: int, mode: str) -> Value:
    """Reshape, Transpose, Reshape."""
    _, channels, height, width = dims(g, x)
    depth = channels / blocksize**2
    if mode == "CRD":
        blocks = transpose(g, reshape(g, x, 0, depth, blocksize, blocksize, height, width), [0, 1, 4, 2, 5, 3])
    else:
        blocks = transpose(g, reshape(g, x, 0, blocksize, blocksize, depth, height, width), [0, 3, 4, 1, 5, 2])
    return reshape(g, blocks, 0, 0, height * blocksize, width * blocksize)


@lower("SpaceToDepth", Case(F32(1, 2, 4, 6), blocksize=2, mode="CRD"), Case(F32(2, 2, 4, 6), blocksize=2))
def space_to_depth(g: Builder, x: Value, blocksize: int, mode: str) -> Value:
    """Reshape, Transpose, Reshape."""
    _, channels, height, width = dims(g, x)
    blocks = reshape(g, x, 0, 0, height / blocksize, blocksize, width / blocksize, blocksize)
    blocks = transpose(g, blocks, [0, 1, 3, 5, 2, 4] if mode == "CRD" else [0, 3, 5, 1, 2, 4])
    return reshape(g, blocks, 0, channels * blocksize**2, *dims(g, blocks)[4:])


@lower("CenterCropPad", Case(F32(5, 4, 3), [2, 7], axes=[0, -2]))
def center_crop_pad(g: Builder, x: Value, shape: Value, axes: list[int] | None) -> Value:
    """One Pad, whose negative amounts crop."""
    before: list[Length] = [0] * x.rank
    after = list(before)
    for index, axis in enumerate(axes or range(x.rank)):
        growth = take(g, shape, 0, index, index + 1).cast(dtypes.INT64) - dim(g, x, axis)
        before[axis] = growth / 2
        after[axis] = growth - growth / 2
    return g.Pad(x, vector(g, *before, *after))


@lower("Dropout", Case(F32(2, 3), const(0.5), outputs=2), ignores=["ratio", "seed"])
def dropout_for_inference(g: Builder, x: Value, training_mode: int | None) -> Outputs:
    """Outside training, Dropout passes its input on."""
    require(not training_mode, "it is in training mode")
    return [x, filled(g, True, dtypes.BOOL, g.Shape(x)) if g.wants(1) else None]
