"""Slice and Split."""

from __future__ import annotations

import itertools

import numpy as np

from onnxfix._toolkit.cases import F32, I64, Case
from onnxfix._toolkit.graph import dtypes
from onnxfix._toolkit.rules import Builder, Outputs, Stage, Value, applies, lower

from ...idioms import END, Length, clamp, dim, from_front, scalar, take


@lower("Slice", Case(F32(4, 5, 6), [1], [3]), ignores="*", priority=20)
def slice_with_axes(g: Builder, starts: Value, axes: Value | None) -> Outputs:
    """Write the default axes out, which TensorRT's parser gets wrong."""
    applies(axes is None)
    return g.same(axes=g.const(np.arange(starts.size(0)), starts.dtype))


@lower("Slice", Case(F32(2, 4, 5, 6), [-2], [END], [3], static=[1, 2, 3]), priority=10)
def slice_spelled_out(
    g: Builder, x: Value, starts: list[int], ends: list[int], axes: list[int] | None, steps: list[int] | None
) -> Value:
    """List every axis but the batch, with bounds in range: TensorRT 6 clamps each bound to the wrong axis otherwise."""
    bounds = dict(zip(map(x.axis, axes or range(len(starts))), zip(starts, ends, strict=True), strict=True))
    applies(set(steps or [1]) == {1})
    first = bounds.get(0, (0, END))
    applies(first[0] == 0 and first[1] >= (x.size(0) if x.is_static(0) else (1 << 31) - 1) and x.rank > 1)
    spans = [range(x.size(axis))[slice(*bounds.get(axis, (0, END)))] for axis in range(1, x.rank)]
    return g.Slice(x, [s.start for s in spans], [max(s.start, s.stop) for s in spans], list(range(1, x.rank)))


@lower(
    "Slice",
    Case(F32(7, 5), [-1, 0], [-END, END], [0, 1], [-2, 3]),
    Case(F32(7, 5), I64(1, low=-9, high=9), I64(1, low=-9, high=9), [0], static=[0]),
)
def slice_by_gather(
    g: Builder, x: Value, starts: Value, ends: Value, axes: list[int] | None, steps: list[int] | None
) -> Value:
    """Gather the rows, for steps and computed bounds that the target's Slice lacks or misreads."""
    for index, axis in enumerate(axes or range(starts.size(0))):
        step = steps[index] if steps else 1
        size = dim(g, x, axis)
        start, end = (take(g, bounds, 0, index, index + 1).cast(dtypes.INT64) for bounds in (starts, ends))
        start, end = (from_front(g, clamp(g, bound, -(1 << 30), 1 << 30), size) for bound in (start, end))
        high = size if step > 0 else size - 1
        rows = g.Range(scalar(g, clamp(g, start, 0, high)), scalar(g, clamp(g, end, -(step < 0), high)), step)
        x = g.Gather(x, rows, axis=x.axis(axis))
    return x


@lower("Split", Case(F32(2, 6), [1, 0, 5], axis=1, outputs=3), Case(F32(7, 2), num_outputs=3, outputs=3))
def split_to_slices(g: Builder, x: Value, split: Value | None, axis: int, num_outputs: int | None) -> Outputs:
    """Cut each part with its own Slice."""
    count = len(g.node.outputs)
    if split is None:
        sizes = [(dim(g, x, axis) + (count - 1)) / count] * count
    else:
        sizes = [take(g, split, 0, index, index + 1) for index in range(count)]
    edges: list[Length] = [0, *(e if e.known is None else int(e.known.item()) for e in itertools.accumulate(sizes))]
    return [take(g, x, axis, start, end) for start, end in itertools.pairwise(edges)]


@lower("Slice", Case(F32(4, 5), [1], [3], [1]), ignores="*", stage=Stage.SPELLING, priority=90)
def slice_with_steps(g: Builder, starts: Value, axes: Value | None, steps: Value | None) -> Outputs:
    """Write out the steps of 1, and the axes before them."""
    applies(steps is None)
    count = starts.size(0)
    return g.kept(axes=axes or g.const(np.arange(count), starts.dtype), steps=g.const(np.ones(count), starts.dtype))
