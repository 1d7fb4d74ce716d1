"""Steps that are about axes: negative ones came with opset 11, and axes moved into inputs at 13 and 18."""

from __future__ import annotations

import numpy as np

from onnxfix._toolkit.cases import BOOL, F32, I64, Case, GraphCase, const
from onnxfix._toolkit.graph import dtypes
from onnxfix._toolkit.rules import Builder, Outputs, Value, downgrade, require, upgrade

from ..idioms import END, dim, from_front, scalar, take, vector

_REDUCTIONS = "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSumSquare"


def _each(ops: str, version: int) -> str:
    return " ".join(f"{op}-{version}" for op in ops.split())


@downgrade(
    _each("ArgMax ArgMin Compress Concat Flatten Hardmax LogSoftmax Softmax Split", 11),
    Case(F32(2, 3, 4), axis=-2, op="ArgMax"),
    Case(F32(2, 3), F32(2, 4), axis=-1, op="Concat"),
    Case(F32(2, 3, 4), axis=-1, op="Flatten"),
    Case(F32(2, 4), axis=-1, outputs=2, op="Split"),
)
def axis_from_front(g: Builder, x: Value, axis: int | None) -> Outputs:
    # Flatten's axis may also be the one past the last.
    return g.older(axis=axis if axis is None or axis >= 0 else x.axis(axis))


@downgrade(
    _each(f"{_REDUCTIONS} ReduceSum Squeeze", 11),
    Case(F32(2, 3, 4), axes=[-1, 0], op="ReduceMean"),
    Case(F32(2, 1, 4), axes=[-2], op="Squeeze"),
)
def axes_from_front(g: Builder, x: Value, axes: list[int] | None) -> Outputs:
    return g.older(axes=sorted(map(x.axis, axes)) if axes else None)


@downgrade("Unsqueeze-11", Case(F32(2, 3), axes=[-1, 1]))
def new_axes_from_front(g: Builder, x: Value, axes: list[int]) -> Outputs:
    return g.older(axes=sorted(axis if axis >= 0 else axis + x.rank + len(axes) for axis in axes))


@downgrade("Gather-11", Case(F32(5, 3), I64(4, low=-5, high=4)), Case(F32(2, 3), -1, axis=-1))
def indices_from_front(g: Builder, x: Value, indices: Value, axis: int) -> Outputs:
    return g.older(indices=from_front(g, indices, dim(g, x, axis)), axis=x.axis(axis))


@downgrade("OneHot-11", Case(I64(4, 5, low=-7, high=6), 4, const([0, 2]), axis=-2))
def hot_indices_from_front(g: Builder, x: Value, depth: Value, axis: int) -> Outputs:
    """Before opset 11 a negative index is out of range, and only the last axis may be written as negative."""
    count = scalar(g, depth).cast(dtypes.INT64)
    indices = from_front(g, x.cast(dtypes.INT64), count)
    # Runtimes count from the end at every opset, so what is still negative has to be out of range at the top.
    return g.older(x=g.Where(indices < 0, count, indices), axis=axis if axis >= -1 else axis + x.rank + 1)


@downgrade("ScatterElements-11", Case(F32(2, 5), [[-1], [2]], F32(2, 1), axis=-1))
def scatter_elements_to_scatter(g: Builder, x: Value, indices: Value, updates: Value, axis: int) -> Outputs:
    return g.at(10, "Scatter", 1, x, from_front(g, indices, dim(g, x, axis)), updates, axis=x.axis(axis))


@upgrade("Scatter-11", Case(F32(2, 5), [[4], [2]], F32(2, 1), axis=1))
def scatter_to_scatter_elements(g: Builder, x: Value, indices: Value, updates: Value, axis: int) -> Value:
    return g.ScatterElements(x, indices, updates, axis=axis)


@downgrade("TopK-11", Case(F32(3, 6), [2], axis=-1, outputs=2))
def top_k_always_sorted(g: Builder, x: Value, axis: int) -> Outputs:
    """Sorted results are one of the orders that sorted=0 allows."""
    return g.older(axis=axis if axis == -1 else x.axis(axis), sorted=None)


@downgrade(
    "Scan-11",
    GraphCase("""opset 11 (float[3,2] x) => (float[2,3] y) {
        y = Scan<num_scan_inputs = 1, scan_input_axes = [1],
            body = b (float[3] row) => (float[3] t) { t = Neg(row) }>(x) }"""),
)
def scan_axes_from_front(g: Builder, scan_input_axes: list[int] | None, scan_output_axes: list[int] | None) -> Outputs:
    require(min([0, *(scan_input_axes or ()), *(scan_output_axes or ())]) == 0, "Scan-9 takes no negative axes")
    return g.older()


@downgrade("Slice-11", Case(F32(4, 5), [1], [-1], [-1]))
def slice_axes_from_front(g: Builder, x: Value, axes: Value | None) -> Outputs:
    if axes is None or (axes.known is not None and (axes.known >= 0).all()):
        return g.older()
    return g.older(axes=from_front(g, axes, g.const([x.rank])))


@downgrade(
    "Slice-10",
    Case(F32(4, 5), [1, 0], [END, 3], [1, 0], [1, 1]),
    Case(F32(4, 5), [0], [5], [1], [2], declines="steps"),
)
def slice_bounds_to_attributes(g: Builder, steps: list[int] | None) -> Outputs:
    require(set(steps or [1]) == {1}, "Slice-1 has no steps")
    return g.older(steps=None)


@downgrade(
    f"ReduceSum-13 {_each(_REDUCTIONS, 18)}",
    Case(F32(4, 5), [1], keepdims=0, op="ReduceMean"),
    Case(F32(4, 5), op="ReduceSum"),
    Case(BOOL(4, 5), [1], op="ReduceMax", opset=20),
    Case(F32(4, 5), noop_with_empty_axes=1, op="ReduceL1", declines="noop_with_empty_axes"),
)
def reduce_axes_to_attribute(g: Builder, axes: list[int] | None, noop_with_empty_axes: int) -> Outputs:
    require(axes or not noop_with_empty_axes, "older reductions have no noop_with_empty_axes")
    return g.older(noop_with_empty_axes=None)


@downgrade("Shape-15", Case(F32(2, 3, 4), start=1), Case(F32(2, 3, 4), start=-3, end=-1))
def shape_to_sliced_shape(g: Builder, start: int, end: int | None) -> Value:
    whole = g.older(start=None, end=None).first
    return whole if not start and end is None else take(g, whole, 0, start, END if end is None else end)


@downgrade(
    "Split-18",
    Case(F32(7, 2), num_outputs=3, outputs=3),
    Case(F32(2, 6), num_outputs=2, axis=1, outputs=2),
    Case(F32(2, 6), [2, 4], axis=-1, outputs=2),
)
def split_count_to_sizes(g: Builder, x: Value, axis: int, num_outputs: int | None) -> Outputs:
    """Only opset 18 lets the last part be smaller."""
    if num_outputs is None or (x.is_static(axis) and x.size(axis) % num_outputs == 0):
        return g.older(num_outputs=None)
    size = dim(g, x, axis)
    part = (size + (num_outputs - 1)) / num_outputs
    return g.older(num_outputs=None, split=vector(g, *[part] * (num_outputs - 1), size - part * (num_outputs - 1)))


@upgrade("Split-18", Case(F32(2, 6), axis=1, outputs=3), Case(F32(2, 6), split=[2, 4], axis=1, outputs=2, opset=11))
def split_with_count(g: Builder) -> Outputs:
    return g.same() if g.operands.given("split") else g.same(num_outputs=len(g.node.outputs))


@downgrade("DFT-20", Case(F32(2, 6, 4, 1), None, np.int64(1)), Case(F32(2, 3, 4, 2)))
def dft_axis_to_attribute(g: Builder, x: Value, axis: int | None) -> Outputs:
    """The default axis went from 1 to -2."""
    return g.at(17, "DFT", 1, *g.inputs[:2], **g.node.attrs, axis=x.axis(-2 if axis is None else axis))


@upgrade("DFT-20", Case(F32(2, 3, 4, 2)))
def dft_axis_to_input(g: Builder, axis: int) -> Outputs:
    return g.same(axis=axis)
