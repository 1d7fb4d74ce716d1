"""Operators that compute on padded tensors: row by row, or over all the kept rows."""

from __future__ import annotations

import math

from onnxfix._toolkit.graph import BROADCASTING, UNARY, Size, dtypes
from onnxfix._toolkit.rules import Builder, Burden, Condition, Value, require

from ...idioms import arange, extreme, scalar
from .flow import Flow, Results, handles
from .padded import Padded, counted, first_rows, in_common_rows, kept_so_far, leading, masked, places, require_whole

_ALL_ROWS = "{} now runs on every row that could be selected, and not only on those that are."


def _broadcast(g: Builder, x: Padded, operands: list[Padded | Value | None]) -> Padded | Value:
    """Beside an operand of fixed length, a model that runs has selected that many rows, or one."""
    from_end = x.axis - x.value.rank
    lengths = (each.shape[from_end] for each in operands if isinstance(each, Value) and each.rank >= -from_end)
    length = next((size for size in lengths if isinstance(size, int) and size > 1), None)
    if length is None:
        return x
    numbers = arange(g, length).cast(dtypes.INT32) * (counted(g, x.rows) > 1).cast(dtypes.INT32)
    return g.Gather(x.value, places(g, x.rows, numbers), axis=x.axis)


@handles(UNARY | BROADCASTING | {"Identity"})
def element_wise(flow: Flow) -> Results:
    g = flow.g
    operands = [flow.operand(index) for index in range(len(g.node.inputs))]
    operands = [_broadcast(g, x, operands) if isinstance(x, Padded) else x for x in operands]
    if not any(isinstance(x, Padded) for x in operands):
        return g.again(g.node, [x if isinstance(x, Value) else None for x in operands])
    padded = [x for x in operands if isinstance(x, Padded)]
    # One of them could have a single row, and be broadcast.
    require(len({x.rows.count for x in padded}) == 1, "it joins two selections that need not be equally long")
    aligned = iter(in_common_rows(g, padded))
    operands = [next(aligned) if isinstance(x, Padded) else x for x in operands]
    first = next(x for x in operands if isinstance(x, Padded))
    from_end = first.axis - first.value.rank
    values: list[Value | None] = []
    for index, x in enumerate(operands):
        if not isinstance(x, Padded):
            require(
                not x or x.rank < -from_end or x.shape[from_end] == 1,
                "it joins a selection to a tensor of fixed length",
            )
            values.append(x)
            continue
        require(x.axis - x.value.rank == from_end, "it pairs each selected row with each other one")
        is_divisor = g.node.op in ("Div", "Mod") and index == 1 and x.value.dtype in dtypes.INTEGERS
        values.append(masked(g, x, 1) if is_divisor else x.value)
    (y,) = g.again(g.node, values)
    keeps_grid = g.node.op in ("Cast", "Identity", "Max") and len(operands) == 1 and y.dtype == dtypes.INT64
    return [Padded(y, y.rank + from_end, first.rows, first.grid_of if keeps_grid else None)]


@handles("AveragePool BatchNormalization Conv ConvTranspose GlobalAveragePool GlobalMaxPool MaxPool")
def by_sample(flow: Flow) -> Results:
    x = flow.only_padded()
    require(x.axis == 0 and len(flow.g.node.outputs) == 1, "it works across the selected rows")
    flow.g.makes(Burden.SLOWER, _ALL_ROWS.format(flow.g.node.op))
    return [x.holding(flow.again(x.value)[0])]


@handles("Gemm MatMul")
def matrix_product(flow: Flow) -> Results:
    g = flow.g
    right = flow.operand(1)
    left = flow.operand(0)
    if g.node.op == "MatMul" and isinstance(left, Value) and isinstance(right, Padded):
        require(right.axis == max(right.value.rank - 2, 0), "the columns of its second operand are a selection")
        require_whole(right.rows)
        return [left @ leading(g, right, left.size(-1))]  # A model that runs has selected just that many.
    x = flow.only_padded()
    right = g.value(g.node.inputs[1])
    bias = flow.operand(2)
    is_row_wise = x.axis < x.value.rank - 1 and right.rank <= 2 and not g.operands.get("transA")
    require(is_row_wise, "it sums over the selected rows")
    require(not isinstance(bias, Value) or bias.rank < 2 or bias.shape[0] == 1, "its bias has a fixed number of rows")
    g.makes(Burden.SLOWER, _ALL_ROWS.format(g.node.op))
    return [x.holding(flow.again(x.value)[0])]


@handles("RoiAlign")
def roi_align(flow: Flow) -> Results:
    g = flow.g
    image, boxes, batches = (flow.operand(index) for index in range(3))
    require(
        isinstance(image, Value) and isinstance(boxes, Padded) and isinstance(batches, Padded), "its image is selected"
    )
    assert isinstance(image, Value) and isinstance(boxes, Padded) and isinstance(batches, Padded)
    boxes, batches = in_common_rows(g, [boxes, batches])
    require(boxes.axis == 0, "the corners of its boxes are a selection")
    g.makes(Burden.SLOWER, _ALL_ROWS.format(g.node.op))
    return [boxes.holding(flow.again(image, masked(g, boxes, 0), masked(g, batches, 0))[0])]


@handles("Hardmax LayerNormalization LogSoftmax LpNormalization Softmax")
def along_later_axes(flow: Flow) -> Results:
    x = flow.only_padded()
    require(x.axis < x.value.axis(flow.g.operands.get("axis")), "it normalizes across the selected rows")
    return [x.holding(y) for y in flow.again(x.value)]


def _after_reduction(x: Padded, y: Value, axes: list[int]) -> Padded:
    removed = sum(axis < x.axis for axis in axes) if y.rank < x.value.rank else 0
    return x.holding(y, x.axis - removed)


@handles("ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare")
def reduction(flow: Flow) -> Results:
    g = flow.g
    x = flow.only_padded()
    require(not g.operands.is_unknown("axes"), "its axes are computed when the model runs")
    axes = [x.value.axis(axis) for axis in g.operands.get("axes") or ()]
    if not axes and not g.operands.get("noop_with_empty_axes"):
        axes = list(range(x.value.rank))
    if x.axis not in axes:
        return [_after_reduction(x, flow.again(x.value)[0], axes)]
    require_whole(x.rows)
    op = g.node.op
    dtype = x.value.dtype
    if op in ("ReduceMax", "ReduceMin"):
        return flow.again(masked(g, x, extreme(dtype, highest=op == "ReduceMin")))
    if op != "ReduceMean":
        return flow.again(masked(g, x, 1 if op == "ReduceProd" else 0))
    require(dtype in dtypes.FLOATS, "it takes the mean of selected integers")
    # As in onnxruntime, the mean of nothing is 0.
    share = g.Max(counted(g, x.rows), 1).cast(dtypes.FLOAT) / g.Max(flow.capacity(x.rows), 1).cast(dtypes.FLOAT)
    return [(flow.again(masked(g, x, 0))[0].cast(dtypes.FLOAT) / scalar(g, share)).cast(dtype)]


@handles("ArgMax ArgMin")
def best_position(flow: Flow) -> Results:
    x = flow.only_padded()
    axis = x.value.axis(flow.g.operands.get("axis"))
    require(axis != x.axis, "it searches the selected rows, of which there may be none")
    return [_after_reduction(x, flow.again(x.value)[0], [axis])]


@handles("TopK")
def top_k(flow: Flow) -> Results:
    g = flow.g
    x = flow.only_padded()
    axis = x.value.axis(g.operands.get("axis"))
    if axis != x.axis:
        return [x.holding(y) for y in flow.again(x.value)]
    require_whole(x.rows)
    k = flow.size("k")
    require(k.count and math.isfinite(k.count.most), "its k has no bound")
    assert k.count
    most = int(min(k.count.most, x.value.size(axis)))
    require(x.value.dtype in dtypes.FLOATS and most > 0, "it sorts selected integers, or nothing")
    g.exact_for(Condition.FINITE)
    largest = g.operands.get("largest", 1)
    filled_up = masked(g, x, extreme(x.value.dtype, highest=not largest))
    values, indices = g.multi("TopK", 2, filled_up, [most], axis=axis, largest=largest)
    if not x.rows.in_front:
        indices = g.Gather(kept_so_far(g, x.rows) - 1, indices, axis=0).cast(dtypes.INT64)
    if k.count == Size.of(most):
        return [values, indices]
    rows = first_rows(g, k.count, k.value, g.const([most]))
    return [Padded(values, axis, rows), Padded(indices, axis, rows)]
