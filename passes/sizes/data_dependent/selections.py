"""The operators whose results have a length that depends on the data."""

from __future__ import annotations

import math
from collections.abc import Hashable

from onnxfix._toolkit.graph import INT32, INT64, RESHAPES, Size, dtypes
from onnxfix._toolkit.passes import UNROLLED_STEPS
from onnxfix._toolkit.rules import Builder, Burden, Condition, Value, require

from ...idioms import along, arange, concat, dim, dims, product, reshape, scalar, take, vector
from .flow import Flow, Results, handles
from .padded import Padded, Rows, in_common_rows, kept_so_far, require_whole
from .suppression import suppress

# Exporters compute one mask twice, with at most a few nodes.
_COMPARED_DEPTH = 4


def _identity_of(g: Builder, x: Value, depth: int = _COMPARED_DEPTH) -> Hashable:
    """Equal for two tensors that are computed alike."""
    if x.fact.tensor and not x.fact.tensor.is_weight:
        return x.fact.tensor.key
    producer = g.producer(x)
    if producer is None or not depth or producer.schema is None or len(producer.node.outputs) > 1:
        return x.name
    node = producer.node
    if "Random" in node.op or node.op in ("Bernoulli", "Dropout", "Multinomial") or node.bodies:
        return x.name
    keeps_shape = x.fact.shape is not None and producer.input(0).shape == x.fact.shape
    if keeps_shape and node.op in ("Cast", "Expand", "Identity") and producer.input(0).dtype == x.fact.dtype:
        return _identity_of(g, g.value(node.inputs[0]), depth)
    return node.kind, node.attrs_key, tuple(_identity_of(g, g.value(name), depth - 1) for name in node.inputs)


def _flat(g: Builder, x: Value) -> Value:
    return x if x.rank == 1 else reshape(g, x, product(g, dims(g, x)))


def is_set(g: Builder, x: Value) -> Value:
    return x if x.dtype == dtypes.BOOL else ~g.Equal(x, 0)


def _unshaped(g: Builder, x: Value) -> Value:
    """The tensor that has x's elements in the same order, before any change of shape alone."""
    while (producer := g.producer(x)) and producer.node.kind in RESHAPES:
        x = g.value(producer.node.inputs[0])
    return x


def _before_broadcast(g: Builder, mask: Value) -> tuple[Value, int] | None:
    """If the mask only repeats a smaller one along its last axes: that one, and the first of those axes."""
    producer = g.producer(mask)
    if producer is None or producer.node.kind != "Expand" or producer.input(0).rank != mask.rank:
        return None
    source = g.value(producer.node.inputs[0])
    axis = next((axis for axis in range(mask.rank) if source.shape[axis] != mask.shape[axis]), mask.rank)
    return (source, axis) if all(size == 1 for size in source.shape[axis:]) else None


def _key(g: Builder, mask: Value, within: Rows | None) -> Hashable:
    return _identity_of(g, _unshaped(g, mask)), within


def _rows_under(flow: Flow, mask: Value, within: Rows | None = None) -> Rows:
    """The rows where a mask is set. `within` has the rows of the mask itself, if that is padded."""
    g = flow.g
    if not within and (found := _before_broadcast(g, mask)):
        g.relies_on_both(found[0], mask)
        return flow.repeated(_rows_under(flow, found[0]), mask, found[1])
    key = _key(g, mask, within)
    g.relies_on_both(flow.masks.setdefault(key, mask), mask)
    if key not in flow.rows:
        kept = _flat(g, is_set(g, mask))
        most = kept.size(0) if kept.is_static(0) else math.inf
        if within:
            require_whole(within)
            kept = kept & within.kept
            most = within.count.most
        flow.rows[key] = Rows(kept, Size.between(key, 0, most), length=product(g, dims(g, mask)))
    return flow.rows[key]


def rows_counted(flow: Flow) -> Rows | None:
    """The selection whose mask the editor's node adds up. PyTorch's newer exporter gets its length that way."""
    g = flow.g
    if g.node.kind != "ReduceSum" or g.result().fact.dtype != INT64 or g.result().fact.shape not in ((), (1,)):
        return None
    cast = g.producer(_unshaped(g, g.value(g.node.inputs[0])))
    if cast is None or cast.node.kind != "Cast" or cast.input(0).dtype != dtypes.BOOL:
        return None
    key = _key(g, g.value(cast.node.inputs[0]), None)
    if key in flow.masks:
        g.relies_on_both(flow.masks[key], g.result())
    return flow.rows.get(key)


def coordinates(g: Builder, like: Value) -> list[Value]:
    """For each axis, the position along it of every element, in order."""
    sizes = dims(g, like)
    grids = (along(g, arange(g, size), axis, like.rank) for axis, size in enumerate(sizes))
    return [_flat(g, grid if like.rank == 1 else g.Expand(grid, vector(g, *sizes))) for grid in grids]


@handles("NonZero")
def non_zero(flow: Flow) -> Results:
    g = flow.g
    mask = flow.operand(0)
    if isinstance(mask, Padded):
        require(mask.value.rank == 1, "it selects among the elements of a selected matrix")
        numbers = (kept_so_far(g, mask.rows) - 1).cast(INT64)
        return [Padded(g.Unsqueeze(numbers, [0]), 1, _rows_under(flow, mask.value, mask.rows))]
    assert mask
    require(mask.rank, "its input is a scalar")
    table = concat(g, [g.Unsqueeze(positions, [0]) for positions in coordinates(g, mask)], 0)
    return [Padded(table, 1, _rows_under(flow, mask), grid_of=mask)]


@handles("Compress")
def compress(flow: Flow) -> Results:
    g = flow.g
    x = flow.operand(0)
    condition = flow.operand(1)
    axis = g.operands.get("axis")
    if isinstance(x, Padded) and isinstance(condition, Padded):
        x, condition = in_common_rows(g, [x, condition])
        require(x.axis == x.value.axis(axis or 0) and (axis is not None or x.value.rank == 1), "it selects twice")
        return [Padded(x.value, x.axis, _rows_under(flow, condition.value, x.rows))]
    require(isinstance(x, Value) and isinstance(condition, Value), "only one of its operands is a selection")
    assert isinstance(x, Value) and isinstance(condition, Value)
    x, axis = (_flat(g, x), 0) if axis is None else (x, x.axis(axis))
    if x.shape[axis] != condition.shape[0]:  # Whichever is longer is cut.
        length = g.Min(dim(g, x, axis), dim(g, condition, 0))
        x = take(g, x, axis, 0, length)
        condition = take(g, condition, 0, 0, length)
    return [Padded(x, axis, _rows_under(flow, condition))]


def _candidates(flow: Flow) -> tuple[Value, Value, Rows | None]:
    """The boxes and the scores, and their rows if they were selected before."""
    boxes = flow.operand(0)
    scores = flow.operand(1)
    if isinstance(boxes, Value) and isinstance(scores, Value):
        return boxes, scores, None
    require(isinstance(boxes, Padded) and isinstance(scores, Padded), "only one of its operands is a selection")
    assert isinstance(boxes, Padded) and isinstance(scores, Padded)
    require((boxes.axis, scores.axis) == (1, 2), "its batch or its classes are a selection")
    boxes, scores = in_common_rows(flow.g, [boxes, scores])
    require_whole(boxes.rows)
    return boxes.value, scores.value, boxes.rows


def _setting(flow: Flow, index: int, default: Value) -> Value:
    given = flow.operand(index) or default
    require(isinstance(given, Value), "a setting of it is a selection")
    assert isinstance(given, Value)
    return scalar(flow.g, given)


@handles("NonMaxSuppression")
def non_max_suppression(flow: Flow) -> Results:
    g = flow.g
    boxes, scores, earlier = _candidates(flow)
    require(boxes.rank == scores.rank == 3, "its boxes and scores must have three axes")
    limit = _setting(flow, 2, g.const(0))
    bound = math.inf if limit.known is None else max(int(limit.known), 0)
    if (most_boxes := g.upper_bound(scores.shape[2])) is not None and most_boxes < bound:
        bound = most_boxes
        if not scores.is_static(2):
            g.exact_for(Condition.WITHIN_RANGE)
    read = flow.rows_read.get(g.node.result, math.inf)
    require(
        min(bound, read) <= UNROLLED_STEPS,
        f"it may keep more than {UNROLLED_STEPS} boxes of a class: export it with a lower max_output_boxes_per_class",
    )
    steps = int(min(bound, read))
    require(steps and 0 not in scores.shape, "it selects nothing")
    g.makes(
        Burden.SLOWER,
        f"NonMaxSuppression became {steps} steps of 18 nodes each, which all run whatever the scores are. "
        "Suppressing outside the model, after --cut-at, builds and runs faster.",
    )
    eligible = scores > _setting(flow, 4, g.const(-math.inf))
    if earlier:
        eligible = eligible & earlier.kept
    is_centred = bool(g.operands.get("center_point_box"))
    taken, found = suppress(g, boxes, scores, eligible, _setting(flow, 3, g.const(0.0)), is_centred, steps)
    if limit.known is None:
        found = found & (arange(g, steps) < limit)
    if earlier:  # The result counts among the boxes that were selected before.
        taken = g.Gather(kept_so_far(g, earlier) - 1, taken, axis=0).cast(INT64)
    batches, classes, _ = coordinates(g, taken)
    table = concat(g, [g.Unsqueeze(column, [1]) for column in (batches, classes, _flat(g, taken))], 1)
    is_single = scores.shape[:2] == (1, 1)
    most = table.size(0) if table.is_static(0) and steps == bound else math.inf
    count = Size.between(g.node.result, 0, most)
    rows = Rows(_flat(g, found.cast(INT32)) > 0, count, in_front=is_single, right=math.inf if steps == bound else steps)
    return [Padded(table, 0, rows)]
