"""Operators that rearrange or make tensors without computing on their values."""

from __future__ import annotations

import numpy as np

from onnxfix._graph import dtypes
from onnxfix._graph.shapes import listed
from onnxfix._graph.tensor import Tensor
from onnxfix._rules import BOOL, F32, I64, Builder, Case, Outputs, Value, applies, const, lower, require

from ..idioms import END, Size, arange, concat, dim, dims, filled, product, reshape, scalar, take, transpose, vector


@lower("Squeeze", Case(F32(2, 1, 3), static=True), ignores="*")
def squeeze_with_axes(g: Builder, x: Value, axes: Value | None) -> Value:
    """Name the axes of size 1."""
    applies(axes is None)
    ones = [axis for axis, size in enumerate(x.sizes) if size == 1]
    return g.Squeeze(x, ones) if ones else x


@lower(
    "Reshape Squeeze Unsqueeze Flatten",
    Case(F32(2, 3, 4), [2], op="Unsqueeze", static=[2]),
    Case(F32(2, 3, 4), axis=2, op="Flatten", static=[2]),
    ignores="*",
)
def reshape_to_constant(g: Builder, x: Value) -> Value:
    """Reshape to a constant shape, with 0 for a size that stays and -1 for the one that is left."""
    old = x.fact.shape or ()
    wanted = g.result().shape
    applies(0 not in wanted)
    sizes = [size if isinstance(size, int) else 0 if old[i : i + 1] == (size,) else -1 for i, size in enumerate(wanted)]
    require(sizes.count(-1) < 2, "more than one size of the result is not static")
    return reshape(g, x, *sizes)


@lower(
    "Squeeze Unsqueeze Flatten",
    Case(F32(2, 1, 4), [1], op="Squeeze"),
    Case(F32(2, 4), [0, -1], op="Unsqueeze"),
    Case(F32(2, 3, 4), axis=-1, op="Flatten"),
)
def reshape_to_computed(g: Builder, x: Value, axes: list[int] | None, axis: int | None) -> Value:
    """Reshape to a shape that is computed from the input's."""
    sizes: list[Size] = [*dims(g, x)]
    if axis is not None:
        return reshape(g, x, product(g, sizes[:axis]), product(g, sizes[axis:]))
    applies(axes)
    if g.node.op == "Squeeze":
        return reshape(g, x, *(size for i, size in enumerate(sizes) if i not in map(x.axis, axes or ())))
    for position in sorted(each % (x.rank + len(axes or ())) for each in axes or ()):
        sizes.insert(position, 1)
    return reshape(g, x, *sizes)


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


@lower("Expand", Case(F32(3, 1), [2, 1, 4], static=True))
def expand_to_tile(g: Builder, x: Value, shape: Value) -> Value:
    """Tile along the axes that grow."""
    wanted = g.result().shape
    x = g.Unsqueeze(x, list(range(len(wanted) - x.rank))) if len(wanted) > x.rank else x
    asked = [1] * (len(wanted) - shape.size(0)) + (listed(g.operands, "shape") or [])
    repeats: list[Size] = []
    for axis, (old, new) in enumerate(zip(x.shape, wanted, strict=True)):
        if old == new or asked[axis] == 1 or (isinstance(old, int) and old != 1):
            repeats.append(1)
        else:
            size = new if isinstance(new, int) else take(g, shape, 0, axis - len(wanted), axis - len(wanted) + 1 or END)
            repeats.append(size if old == 1 else g.Max(vector(g, size) / dim(g, x, axis), 1))
    return x if all(isinstance(count, int) and count == 1 for count in repeats) else g.Tile(x, vector(g, *repeats))


@lower("Tile", Case(F32(2, 3), [2, 3]))
def tile_to_concat(g: Builder, x: Value, repeats: list[int]) -> Value:
    """Concatenate the copies."""
    require(min(repeats, default=1) > 0 and max(repeats, default=1) <= 1024, "it makes no copies, or over 1,024")
    for axis, count in enumerate(repeats):
        x = concat(g, [x] * count, axis)
    return x


@lower(
    "Range", Case(const(1, "int64"), I64(low=4, high=9), const(2, "int64")), Case(const(0.5), F32(low=2), const(0.25))
)
def range_from_count(g: Builder, x: Value, limit: Value, delta: Value) -> Value:
    """Count the steps, and scale a list of whole numbers."""
    steps = g.Max(g.Ceil((limit - x).cast(dtypes.FLOAT) / delta.cast(dtypes.FLOAT)), 0).cast(dtypes.INT64)
    if x.dtype in dtypes.FLOATS:
        return arange(g, steps).cast(x.dtype) * delta + x
    ones = filled(g, 1, dtypes.FLOAT, reshape(g, steps, 1))
    return g.Squeeze(g.NonZero(ones), [0]).cast(x.dtype) * delta + x


@lower("DepthToSpace", Case(F32(1, 8, 2, 3), blocksize=2, mode="CRD"), Case(F32(2, 8, 2, 3), blocksize=2))
def depth_to_space(g: Builder, x: Value, blocksize: int, mode: str) -> Value:
    """Reshape, Transpose, Reshape."""
    _, channels, height, width = dims(g, x)
    depth = channels / blocksize**2
    if mode == "CRD":
        blocks = transpose(g, reshape(g, x, 0, depth, blocksize, blocksize, height, width), [0, 1, 4, 2, 5, 3])
    else:
        blocks = transpose(g, reshape(g, x, 0, blocksize, blocksize, depth, height, width), [0, 3, 4, 1, 5, 2])
    return reshape(g, blocks, 0, depth, height * blocksize, width * blocksize)


@lower("SpaceToDepth", Case(F32(1, 2, 4, 6), blocksize=2, mode="CRD"), Case(F32(2, 2, 4, 6), blocksize=2))
def space_to_depth(g: Builder, x: Value, blocksize: int, mode: str) -> Value:
    """Reshape, Transpose, Reshape."""
    _, channels, height, width = dims(g, x)
    blocks = reshape(g, x, 0, 0, height / blocksize, blocksize, width / blocksize, blocksize)
    blocks = transpose(g, blocks, [0, 1, 3, 5, 2, 4] if mode == "CRD" else [0, 3, 5, 1, 2, 4])
    return reshape(g, blocks, 0, channels * blocksize**2, height / blocksize, width / blocksize)


@lower("CenterCropPad", Case(F32(5, 4, 3), [2, 7], axes=[0, -2]))
def center_crop_pad(g: Builder, x: Value, shape: Value, axes: list[int] | None) -> Value:
    """One Pad, whose negative amounts crop."""
    before: list[Size] = [0] * x.rank
    after = list(before)
    for index, axis in enumerate(axes or range(x.rank)):
        growth = take(g, shape, 0, index, index + 1).cast(dtypes.INT64) - dim(g, x, axis)
        before[axis], after[axis] = growth / 2, growth - growth / 2
    return g.Pad(x, vector(g, *before, *after))


@lower("Dropout", Case(F32(2, 3), const(0.5), outputs=2), ignores=["ratio", "seed"])
def dropout_for_inference(g: Builder, x: Value, training_mode: int | None) -> Outputs:
    """Outside training, Dropout passes its input on."""
    require(not training_mode, "it is in training mode")
    return [x, filled(g, True, dtypes.BOOL, g.Shape(x)) if g.wants(1) else None]


@lower("CastLike", Case(F32(2, 3), BOOL(1)), ignores="*")
def cast_like(g: Builder, x: Value, target_type: Value) -> Value:
    """Cast to the type that the other operand has."""
    return x if x.dtype == target_type.dtype else g.Cast(x, to=target_type.dtype, **g.node.attrs)


@lower("Cast", Case(F32(2, 3), to=dtypes.FLOAT), ignores="*")
def needless_cast(g: Builder, x: Value, to: int) -> Value:
    """Leave out a Cast to the type that its input has."""
    applies(x.dtype == to)
    return x


@lower("Cast", Case(I64(2, 3, low=0), to=dtypes.UINT8), ignores="*")
def cast_through_float(g: Builder, x: Value, to: int) -> Value:
    """Cast uint8 by way of float32, its only partner in TensorRT 8.5."""
    applies(dtypes.UINT8 in (x.dtype, to) and not {x.dtype, to} & dtypes.FLOATS)
    if to == dtypes.UINT8 and x.dtype != dtypes.BOOL:
        x = g.Mod(x, 256)
    return x.cast(dtypes.FLOAT).cast(to)
