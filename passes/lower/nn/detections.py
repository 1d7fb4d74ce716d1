"""TensorRT's plugins for non-maximum suppression. Each step of a Scan takes the best box that is left."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from onnxfix._toolkit.cases import GraphCase
from onnxfix._toolkit.graph import FLOAT, INT32, INT64, Tensor
from onnxfix._toolkit.rules import Builder, Burden, Condition, Outputs, Value, lower, require

from ...idioms import arange, clamp, dim, dims, filled, number, product, reshape, take, transpose, widened
from ..math.sorting import picked

# TensorRT finds a plugin by its name alone. Exporters put it in one of these domains.
_DOMAINS = ("", "TRT.", "trt.", "trt.plugins.")
_OF_EVERY_PLUGIN = ("plugin_version", "plugin_namespace")
_CONDITIONS = (Condition.FINITE, Condition.MODERATE, Condition.NOT_EMPTY)
# EfficientNMS looks at only so many of an image's best scores.
_CANDIDATES = 4096

# From the sides of the intersections, which are negative between boxes that do not meet, to their areas.
_SharedArea = Callable[[Builder, Value], Value]


@dataclass(frozen=True)
class _Candidates:
    """Pairs of a box and a class, each as [batch, candidates], and the corners with a last axis of 4."""

    corners: Value
    # Minus infinity for a pair that is ruled out.
    scores: Value
    classes: Value


def _in_any_domain(*names: str) -> str:
    return " ".join(domain + name for name in names for domain in _DOMAINS)


def _operands(g: Builder, boxes: Value, scores: Value, background: int) -> tuple[Value, Value]:
    """As [batch, boxes, 1 or classes, 4] and [batch, boxes, classes], with the background ruled out."""
    attrs = g.node.attrs
    require(attrs.get("plugin_version", "1") == "1" and not attrs.get("plugin_namespace"), "it is not NVIDIA's plugin")
    require(not any(isinstance(value, Tensor) for value in attrs.values()), "one of its settings is a tensor")
    require(boxes.rank in (3, 4) and scores.rank in (3, 4), "its boxes and its scores must have three or four axes")
    for condition in _CONDITIONS:
        g.exact_for(condition)
    boxes = g.Unsqueeze(boxes, [2]) if boxes.rank == 3 else boxes
    scores = widened(g.Squeeze(scores, [3]) if scores.rank == 4 else scores)
    if background >= 0:
        is_background = g.Equal(arange(g, dim(g, scores, 2)), background)
        scores = scores + g.Unsqueeze(g.Where(is_background, g.const(-np.inf), 0), [0, 1])
    return widened(boxes), scores


def _halves(g: Builder, boxes: Value) -> tuple[Value, Value]:
    return take(g, boxes, -1, 0, 2), take(g, boxes, -1, 2, 4)


def _ordered(g: Builder, boxes: Value) -> tuple[Value, Value]:
    first, second = _halves(g, boxes)
    return g.Min(first, second), g.Max(first, second)


def _area(g: Builder, sides: Value) -> Value:
    return take(g, sides, 1, 0, 1) * take(g, sides, 1, 1, 2)


def _best(g: Builder, scores: Value, count: int) -> tuple[Value, Value]:
    """Of each row, at most so many of the best scores, and their positions."""
    rows, length = dims(g, scores)
    if (known := number(length)) is not None and known <= count:
        return scores, g.Expand(g.Unsqueeze(arange(g, length), [0]), g.Shape(scores))
    if known is None:
        scores = g.Concat(scores, filled(g, -np.inf, scores.dtype, rows, count), axis=1)
    best, places = g.multi("TopK", 2, scores, [count], axis=1)
    return best, places if known else g.Min(places, length - 1)


def _candidates(g: Builder, boxes: Value, scores: Value, places: Value, classes: Value) -> _Candidates:
    batch, count, shares, _ = dims(g, boxes)
    rows = places if boxes.shape[2] == 1 else places * shares + g.Min(classes, shares - 1)
    return _Candidates(picked(g, reshape(g, boxes, batch, count * shares, 4), rows), scores, classes.cast(FLOAT))


def _detections(
    g: Builder,
    each: _Candidates,
    steps: int,
    threshold: float,
    is_by_class: bool,
    margin: int,
    shared_area: _SharedArea,
) -> tuple[Value, Value, _Candidates]:
    """Their number, a mask of the rows that hold one, and the rows. `margin` is added to each side of a box."""
    low, high = (transpose(g, corner, [0, 2, 1]) for corner in _ordered(g, each.corners))
    area = _area(g, high - low + margin)
    label = g.Unsqueeze(each.classes, [1])
    table = g.Concat(low, high, area, label, axis=1)
    numbers = g.Unsqueeze(arange(g, dim(g, each.scores, 1)).cast(FLOAT), [0])
    outer = low, high, area, label, table, numbers

    def step(g: Builder, left: Value, _: Value) -> list[Value]:
        low, high, area, label, table, numbers = (g.value(value.name) for value in outer)
        taken = g.ArgMax(left, axis=1)
        box = g.GatherElements(table, g.Tile(g.Unsqueeze(taken, [1]), [1, 6, 1]), axis=2)
        shared = shared_area(g, g.Min(high, take(g, box, 1, 2, 4)) - g.Max(low, take(g, box, 1, 0, 2)))
        if is_by_class:
            shared = shared * g.Equal(label, take(g, box, 1, 5, 6)).cast(FLOAT)
        # Two boxes without an area give NaN, which exceeds no threshold.
        overlap = g.Squeeze(shared / (area + take(g, box, 1, 4, 5) - shared), [1])
        place = taken.cast(FLOAT)
        is_out = (overlap > threshold) | g.Equal(numbers, place)
        return [g.Where(is_out, -np.inf, left), g.Concat(place, g.ReduceMax(left, [1]), axis=1)]

    g.makes(
        Burden.SLOWER,
        f"{g.node.op} became {steps} steps of some 25 nodes each, which all run whatever the scores are. "
        "Suppressing outside the model, after --cut-at, is faster.",
    )
    _, rows = g.scan(step, [each.scores], g.const(np.zeros((steps, 1), np.float32)))
    batch = dim(g, each.scores, 0)
    rows = transpose(g, rows, [1, 0, 2])
    places, scores = (reshape(g, take(g, rows, 2, index, index + 1), batch, steps) for index in range(2))
    is_found = scores > -np.inf
    found = picked(g, g.Concat(each.corners, g.Unsqueeze(each.classes, [2]), axis=2), places.cast(INT64))
    corners = g.Where(g.Unsqueeze(is_found, [2]), take(g, found, 2, 0, 4), 0)
    count = g.ReduceSum(is_found.cast(FLOAT), [1]).cast(INT32)
    return count, is_found, _Candidates(corners, scores, reshape(g, take(g, found, 2, 4, 5), batch, steps))


def _plain_area(g: Builder, sides: Value) -> Value:
    return _area(g, g.Relu(sides))


def _caffe_area(g: Builder, sides: Value) -> Value:
    """Both ends of a side count, and the kernel gives boxes that do not meet one pixel in common."""
    return g.Where(g.ReduceMin(sides, [1]) < 0, 1, _area(g, sides + 1))


def _decoded(g: Builder, boxes: Value, anchors: Value | None, is_centred: bool) -> Value:
    if not is_centred:
        return g.Concat(*_ordered(g, boxes), axis=3) + g.Concat(*_ordered(g, anchors), axis=3) if anchors else boxes
    centres, sizes = _halves(g, boxes)
    if anchors:
        offsets, scales = _halves(g, anchors)
        centres, sizes = centres * scales + offsets, g.Exp(sizes) * scales
    return g.Concat(centres - sizes * 0.5, centres + sizes * 0.5, axis=3)


def _case(call: str) -> GraphCase:
    """Of two boxes that are equal, one is kept."""
    text = "opset 13 (float[1,2,1,4] b = {0,0,1,1}, float[1,2,1] s = {0.5,0.75}) => (float[1,2] y)"
    return GraphCase(
        f"{text} {{ n, c, y, k = TRT.{call}(b, s) }}",
        means=f"{text} <float[1,2] kept = {{0.75,0}}> {{ y = Identity(kept) }}",
    )


@lower(
    _in_any_domain("EfficientNMS_TRT"),
    _case("EfficientNMS_TRT<score_threshold = 0.25, iou_threshold = 0.5, max_output_boxes = 2>"),
    ignores=_OF_EVERY_PLUGIN,
    conditions=_CONDITIONS,
    burdens=[Burden.SLOWER],
)
def efficient_nms(
    g: Builder,
    inputs: list[Value],
    score_threshold: float | None,
    iou_threshold: float | None,
    max_output_boxes: int | None,
    background_class: int = -1,
    score_activation: int = 0,
    class_agnostic: int = 0,
    box_coding: int = 0,
) -> Outputs:
    """TopK finds the 4,096 best scores. A Scan takes one box at each step, and strikes out those that overlap it."""
    require(len(inputs) in (2, 3) and all(inputs), "it needs boxes and scores")
    require(score_threshold is not None and iou_threshold and max_output_boxes, "one of its settings is missing")
    assert score_threshold is not None and iou_threshold and max_output_boxes
    boxes, scores = _operands(g, inputs[0], inputs[1], background_class)
    boxes = _decoded(g, boxes, g.Unsqueeze(widened(inputs[2]), [2]) if inputs[2:] else None, bool(box_coding))
    batch, count, classes = dims(g, scores)
    scores, positions = _best(g, reshape(g, scores, batch, count * classes), _CANDIDATES)
    least = np.float32(score_threshold)
    with np.errstate(all="ignore"):
        least = np.log(least / (1 - least)) if score_activation else least
    places = positions / classes
    each = _candidates(g, boxes, g.Where(scores < least, -np.inf, scores), places, positions - places * classes)
    # An overlap that just equals the threshold suppresses too.
    threshold = float(np.nextafter(np.float32(iou_threshold), np.float32(0)))
    total, is_found, found = _detections(g, each, max_output_boxes, threshold, not class_agnostic, 0, _plain_area)
    scores = g.Where(is_found, g.Sigmoid(found.scores) if score_activation else found.scores, 0)
    dtype = inputs[0].dtype
    return [total, found.corners.cast(dtype), scores.cast(dtype), g.Where(is_found, found.classes, 0).cast(INT32)]


@lower(
    _in_any_domain("BatchedNMS_TRT", "BatchedNMSDynamic_TRT"),
    _case("BatchedNMS_TRT<scoreThreshold = 0.25, iouThreshold = 0.5, topK = 2, keepTopK = 2>"),
    # The shapes tell the first two, and the last only shortens a sort.
    ignores=["sharelocation", "numclasses", "scorebits", *_OF_EVERY_PLUGIN],
    conditions=_CONDITIONS,
    burdens=[Burden.SLOWER],
)
def batched_nms(
    g: Builder,
    inputs: list[Value],
    scorethreshold: float | None,
    iouthreshold: float | None,
    topk: int | None,
    keeptopk: int | None,
    backgroundlabelid: int = -1,
    isnormalized: int = 1,
    clipboxes: int = 1,
    caffesemantics: int = 1,
) -> Outputs:
    """TopK finds the best scores of each class. The rest is as in efficient-nms."""
    require(len(inputs) == 2 and all(inputs), "it needs boxes and scores")
    require(None not in (scorethreshold, iouthreshold) and topk and keeptopk, "one of its settings is missing")
    assert iouthreshold is not None and topk and keeptopk
    boxes, scores = _operands(g, inputs[0], inputs[1], backgroundlabelid)
    batch, count, classes = dims(g, scores)
    scores, places = _best(g, reshape(g, transpose(g, scores, [0, 2, 1]), batch * classes, count), topk)
    each_class = dim(g, scores, 1)
    scores, places = (reshape(g, each, batch, classes * each_class) for each in (scores, places))
    labels = g.Expand(g.Unsqueeze(arange(g, product(g, [classes, each_class])) / each_class, [0]), g.Shape(scores))
    each = _candidates(g, boxes, g.Where(scores > scorethreshold, scores, -np.inf), places, labels)
    shared_area = _caffe_area if caffesemantics and not isnormalized else _plain_area
    total, is_found, found = _detections(g, each, keeptopk, iouthreshold, True, int(not isnormalized), shared_area)
    corners = clamp(g, found.corners, 0, 1) if clipboxes else found.corners
    tables = corners, g.Where(is_found, found.scores, 0), g.Where(is_found, found.classes, -1)
    total = g.Squeeze(total, [1]) if g.node.op == "BatchedNMS_TRT" else total
    return [total, *(table.cast(inputs[0].dtype) for table in tables)]
