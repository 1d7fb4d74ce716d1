"""ScatterElements of any sizes, where the target has no scatter or not its reduction."""

from __future__ import annotations

import math

from onnxfix._toolkit.cases import F32, I32, I64, Case
from onnxfix._toolkit.graph import dtypes
from onnxfix._toolkit.rules import Builder, Burden, Value, applies, lower, require

from ...idioms import along, arange, concat, dim, dims, extreme, filled, from_front, take

_MASK_ELEMENTS = 1 << 24
_REDUCERS = {
    "add": ("ReduceSum", "Add"),
    "mul": ("ReduceProd", "Mul"),
    "max": ("ReduceMax", "Max"),
    "min": ("ReduceMin", "Min"),
}
_OPERANDS = F32(3, 4), I64(3, 5, low=-4, high=3), F32(3, 5)


def _grown(g: Builder, values: Value, axis: int, size: Value, filler: int) -> Value:
    """One element too many is added and cut off again, since not every runtime can expand to nothing."""
    sizes = dims(g, values)
    sizes[axis] = size - sizes[axis] + 1
    return take(g, concat(g, [values, filled(g, filler, values.dtype, *sizes)], axis), axis, 0, size)


@lower(
    "ScatterElements",
    *(Case(*_OPERANDS, axis=1, reduction=name) for name in _REDUCERS),
    Case(I32(4, 3), I64(5, 2, low=0, high=3), I32(5, 2)),
    burdens=[Burden.SLOWER],
)
def scatter_along_axis(g: Builder, x: Value, indices: Value, updates: Value, axis: int, reduction: str) -> Value:
    """Compare each update's index with every position along the axis, and reduce the matches."""
    applies(reduction == "none" or reduction in _REDUCERS)
    axis = x.axis(axis)
    # Dynamic sizes count as 1, so this is the least that it takes.
    cost = math.prod(size for size in (*x.shape, updates.shape[axis]) if isinstance(size, int))
    require(cost <= _MASK_ELEMENTS, f"comparing every update with every position would take {cost:,} elements")
    if updates.shape[axis] != 1:
        g.makes(Burden.SLOWER, "ScatterElements now takes a copy of its input for each update along its axis.")
    places = from_front(g, indices.cast(dtypes.INT64), dim(g, x, axis))
    for other in range(x.rank):
        if other != axis and indices.shape[other] != x.shape[other]:
            places = _grown(g, places, other, dim(g, x, other), -1)
            updates = _grown(g, updates, other, dim(g, x, other), 0)
    # The axis is split in two: the updates, then the positions.
    positions = along(g, arange(g, dim(g, x, axis)), axis + 1, x.rank + 1)
    hits = g.Equal(g.Unsqueeze(places, [axis + 1]), positions)
    if reduction == "none":
        numbers = along(g, arange(g, dim(g, places, axis)).cast(dtypes.FLOAT) + 1, axis, x.rank + 1)
        last = g.Max(g.ReduceMax(hits.cast(dtypes.FLOAT) * numbers, [axis], keepdims=0), 0)
        # Number 0 stands for no update. The padding gives it something to read.
        sizes = dims(g, updates)
        padded = concat(g, [filled(g, 0, x.dtype, *sizes[:axis], 1, *sizes[axis + 1 :]), updates], axis)
        return g.Where(last > 0, g.GatherElements(padded, last.cast(dtypes.INT64), axis=axis), x)
    reducer, combiner = _REDUCERS[reduction]
    neutral = {"add": 0, "mul": 1}.get(reduction, extreme(x.dtype, highest=reduction == "min"))
    terms = g.Where(hits, g.Unsqueeze(updates, [axis + 1]), neutral)
    if updates.shape[axis] == 1:
        return g.op(combiner, x, g.Squeeze(terms, [axis]))
    return g.op(combiner, x, g.op(reducer, terms, [axis], keepdims=0))
