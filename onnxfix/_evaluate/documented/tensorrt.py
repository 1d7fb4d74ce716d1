"""TensorRT's plugins for non-maximum suppression.

Their READMEs leave open what happens at a threshold, and what the unused rows hold. There these follow the kernels.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnxfix._evaluate.documented.registry import Attributes, Inputs, documented, padded
from onnxfix._graph.dtypes import Array

# EfficientNMS looks at only so many of an image's best scores.
_CANDIDATES = 4096


def _setting(attrs: Attributes, name: str, default: Any = None) -> Any:
    """Some exporters write a list of one number."""
    value = np.ravel(attrs.get(name, default))
    if value.size != 1 or value.dtype.kind not in "biuf":
        raise NotImplementedError(f"no reference covers this {name}")
    return value.item()


def _ordered(boxes: Array) -> Array:
    return np.concatenate([np.minimum(boxes[..., :2], boxes[..., 2:]), np.maximum(boxes[..., :2], boxes[..., 2:])], -1)


def _overlaps(box: Array, others: Array, area_margin: int = 0, shared_margin: int = 0) -> Array:
    """Intersection over union. A margin of 1 counts the pixels at both ends of a side."""
    sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
    sides[(sides < 0).any(1)] = 0
    shared = (sides + shared_margin).prod(1)
    union = (box[2:] - box[:2] + area_margin).prod() + (others[:, 2:] - others[:, :2] + area_margin).prod(1) - shared
    return np.where(shared > 0, shared / union, 0)


def _survivors(boxes: Array, classes: Array, suppresses: Callable[[Array, Array], Array], most: int) -> list[int]:
    """The positions of the boxes that no better survivor of their class suppresses. The best box comes first."""
    boxes = _ordered(boxes)
    alive = np.ones(len(boxes), bool)
    kept: list[int] = []
    while len(kept) < most and alive.any():
        kept.append(best := int(alive.argmax()))
        alive &= ~(suppresses(boxes[best], boxes) & (classes == classes[best]))
        alive[best] = False
    return kept


def _by_class(boxes: Array, scores: Array) -> tuple[Array, Array]:
    """As [batch, boxes, classes, 4] and [batch, boxes, classes]."""
    scores = scores[..., 0] if scores.ndim == 4 else scores
    return np.broadcast_to(boxes[:, :, None] if boxes.ndim == 3 else boxes, (*scores.shape, 4)), scores


def _tables(images: Sequence[tuple[Array, Array, Array]], rows: int, no_class: int) -> list[Array]:
    """The counts, and the detections of each image in a fixed number of rows."""
    boxes = np.zeros((len(images), rows, 4), np.float32)
    scores = np.zeros((len(images), rows), np.float32)
    classes = np.full((len(images), rows), no_class, np.int32)
    for index, image in enumerate(images):
        for table, found in zip((boxes, scores, classes), image, strict=True):
            table[index, : len(found)] = found
    return [np.array([len(image[0]) for image in images], np.int32).reshape(-1, 1), boxes, scores, classes]


def _corners(boxes: Array, anchors: Array | None, is_centred: bool) -> Array:
    if not is_centred:
        return boxes if anchors is None else _ordered(boxes) + _ordered(anchors)
    centres, sizes = boxes[..., :2], boxes[..., 2:]
    if anchors is not None:
        centres, sizes = centres * anchors[..., 2:] + anchors[..., :2], np.exp(sizes) * anchors[..., 2:]
    return np.concatenate([centres - sizes / 2, centres + sizes / 2], -1)


@documented("*.EfficientNMS_TRT")
def efficient_nms(inputs: Inputs, attrs: Attributes) -> list[Array]:
    given, all_scores, anchors = padded(inputs, 3)
    given = given[:, :, None] if given.ndim == 3 else given
    corners = _corners(given, None if anchors is None else anchors[:, :, None], bool(_setting(attrs, "box_coding", 0)))
    rows = _setting(attrs, "max_output_boxes")
    overlap = np.float32(_setting(attrs, "iou_threshold"))
    least = np.float32(_setting(attrs, "score_threshold"))
    if is_raw := _setting(attrs, "score_activation", 0):
        least = np.log(least / (1 - least))
    images = []
    for boxes, scores in zip(*_by_class(corners, all_scores), strict=True):
        is_object = np.arange(scores.shape[1]) != _setting(attrs, "background_class", -1)
        places, classes = np.nonzero((scores >= least) & is_object)
        best = np.argsort(-scores[places, classes], kind="stable")[:_CANDIDATES]
        places, classes = places[best], classes[best]
        groups = classes * (not _setting(attrs, "class_agnostic", 0))
        kept = _survivors(boxes[places, classes], groups, lambda box, rest: _overlaps(box, rest) >= overlap, rows)
        found = places[kept], classes[kept]
        images.append((boxes[found], 1 / (1 + np.exp(-scores[found])) if is_raw else scores[found], found[1]))
    return _tables(images, rows, no_class=0)


@documented("*.BatchedNMSDynamic_TRT")
def batched_nms(inputs: Inputs, attrs: Attributes) -> list[Array]:
    rows = _setting(attrs, "keepTopK")
    overlap = np.float32(_setting(attrs, "iouThreshold"))
    area_margin = int(not _setting(attrs, "isNormalized", 1))
    shared_margin = area_margin * bool(_setting(attrs, "caffeSemantics", 1))

    def suppresses(box: Array, others: Array) -> Array:
        return _overlaps(box, others, area_margin, shared_margin) > overlap

    images = []
    for boxes, scores in zip(*_by_class(*padded(inputs, 2)), strict=True):
        survivors = []
        for label in set(range(scores.shape[1])) - {_setting(attrs, "backgroundLabelId", -1)}:
            places = np.argsort(-scores[:, label], kind="stable")[: _setting(attrs, "topK")]
            places = places[scores[places, label] > np.float32(_setting(attrs, "scoreThreshold"))]
            kept = _survivors(boxes[places, label], np.zeros(len(places)), suppresses, rows)
            survivors += [(-scores[place, label], label, place) for place in places[kept]]
        classes, places = np.array([each[1:] for each in sorted(survivors)[:rows]], int).reshape(-1, 2).T
        found = boxes[places, classes]
        images.append(
            (found.clip(0, 1) if _setting(attrs, "clipBoxes", 1) else found, scores[places, classes], classes)
        )
    return _tables(images, rows, no_class=-1)


@documented("*.BatchedNMS_TRT")
def batched_nms_of_static_sizes(inputs: Inputs, attrs: Attributes) -> list[Array]:
    counts, *detections = batched_nms(inputs, attrs)
    return [counts[:, 0], *detections]
