"""NonMaxSuppression as a fixed number of steps, each of which takes the best box that is left."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnxfix._toolkit.graph import INT64
from onnxfix._toolkit.rules import Builder, Condition, Value

from ...idioms import along, arange, concat, dim, take


@dataclass(frozen=True)
class _Boxes:
    """Each is [batch, 1, boxes, ...], or the same for one chosen box of each class."""

    low: Value
    high: Value
    area: Value


def _corners(g: Builder, boxes: Value, is_centred: bool) -> _Boxes:
    boxes = g.Unsqueeze(boxes, [1])
    first = take(g, boxes, 3, 0, 2)
    second = take(g, boxes, 3, 2, 4)
    if is_centred:
        low = first - second / 2
        high = first + second / 2
    else:
        low = g.Min(first, second)
        high = g.Max(first, second)
    return _Boxes(low, high, g.ReduceProd(high - low, [3], keepdims=0))


def _overlap(g: Builder, boxes: _Boxes, chosen: _Boxes) -> Value:
    """Intersection over union. Boxes that do not meet get 0 or NaN, and neither exceeds a threshold."""
    sides = g.Relu(g.Min(boxes.high, chosen.high) - g.Max(boxes.low, chosen.low))
    shared = g.ReduceProd(sides, [3], keepdims=0)
    return shared / (boxes.area + chosen.area - shared)


def suppress(
    g: Builder, boxes: Value, scores: Value, eligible: Value, iou_threshold: Value, is_centred: bool, steps: int
) -> tuple[Value, Value]:
    """For each batch, class and step: the box that is taken, and whether there was one left."""
    g.exact_for(Condition.FINITE)
    if not scores.is_static(2):
        g.exact_for(Condition.NOT_EMPTY)
    each = _corners(g, boxes, is_centred)
    count = dim(g, scores, 2)
    total = dim(g, scores, 0) * count
    lows, highs = (g.Reshape(corner, concat(g, [total, g.const([2])], 0)) for corner in (each.low, each.high))
    areas = g.Reshape(each.area, total)
    first_of_batch = along(g, arange(g, dim(g, scores, 0)) * count, 0, 3)
    numbers = arange(g, count)
    remaining = g.Where(eligible, scores, -np.inf)
    taken = []
    best = []
    for _ in range(steps):
        taken.append(g.ArgMax(remaining, axis=2))
        best.append(g.ReduceMax(remaining, [2]))
        place = taken[-1] if scores.shape[0] == 1 else taken[-1] + first_of_batch
        chosen = _Boxes(*(g.Gather(table, place, axis=0) for table in (lows, highs, areas)))
        is_out = (_overlap(g, each, chosen) > iou_threshold) | g.Equal(numbers, taken[-1].cast(INT64))
        remaining = g.Where(is_out, -np.inf, remaining)
    return concat(g, taken, 2), concat(g, best, 2) > -np.inf
