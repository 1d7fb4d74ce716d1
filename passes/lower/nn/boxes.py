"""Operators on boxes: cropping them out of an image, and suppressing those that overlap."""

from __future__ import annotations

import numpy as np

from onnxfix._toolkit.cases import F32, Case, GraphCase, const
from onnxfix._toolkit.graph import INT64, dtypes
from onnxfix._toolkit.rules import Builder, Burden, Condition, Outputs, Stage, Value, applies, lower, require
from onnxfix._toolkit.targets import RAISED

from ...idioms import along, arange, clamp, dim, dims, move_axis, reshape, take, transpose, widened
from ..contrib.fused import MS, padded_inputs

# Adaptive samples lie more than half a pixel apart, so four of them can reach a pixel. The others allow for rounding.
_SAMPLES_NEAR_A_PIXEL = 6
_IMAGES = F32(2, 3, 8, 9)
_BOXES = const([[0, 1, 5, 6], [2, 2, 2.5, 7], [-4, 3, 12, 9], [-30, -20, 41, 33], [5, 5, 5, 2]])
_SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)
# Scores from its inverse to itself stay apart when they are made positive.
_SPREAD = 2.0**60
_NEXT_AFTER_ONE = 1 + float(np.finfo(np.float32).eps)


def _bin_weights(g: Builder, start: Value, extent: Value, bins: int, size: Value) -> Value:
    """Each pixel's share in each bin of each box along one axis, as [boxes, bins, pixels].

    `start` and `extent` are [boxes, 1, 1, 1]. A bin has as many samples as it is pixels long, which has no bound.
    So this goes from each pixel to the few samples near it.
    """
    length = extent / bins
    samples = g.Ceil(length)
    divisor = g.Max(samples, 1)
    spacing = g.Where(samples > 0, length / divisor, 1)
    first = start + length * np.arange(bins).reshape(-1, 1, 1)
    pixels = g.Unsqueeze(arange(g, size).cast(start.dtype), [1])
    numbers = g.Max(g.Floor((pixels - 1 - first) / spacing - 0.5), 0) + np.arange(_SAMPLES_NEAR_A_PIXEL)
    points = first + (numbers + 0.5) * length / divisor
    end = size.cast(start.dtype)
    counts = (numbers < samples) & ~((points < -1) | (points > end))
    shares = g.Relu(1 - g.Abs(clamp(g, points, 0, end - 1) - pixels))
    return g.ReduceSum(g.Where(counts, shares / divisor, 0), [3], keepdims=0)


@lower(
    "RoiAlign",
    Case(_IMAGES, _BOXES, [0, 1, 1, 0, 1], output_height=2, output_width=3),
    Case(
        F32(1, 2, 6, 5),
        F32(4, 4, low=-3, high=15),
        [0, 0, 0, 0],
        output_height=3,
        output_width=2,
        spatial_scale=0.5,
        coordinate_transformation_mode="output_half_pixel",
        static=[0, 1],
    ),
    conditions=[Condition.MODERATE, Condition.NOT_EMPTY, Condition.NO_NAN],
    burdens=[Burden.SLOWER],
)
def roi_align_adaptive(
    g: Builder,
    x: Value,
    rois: Value,
    batch_indices: Value,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str,
) -> Value:
    """For a sampling_ratio of 0: find each row's and column's share in each bin, and apply them with two MatMuls."""
    applies(sampling_ratio <= 0 and mode == "avg")
    g.exact_for(Condition.MODERATE)
    g.exact_for(Condition.NO_NAN)
    g.exact_for(Condition.NOT_EMPTY)
    g.makes(
        Burden.SLOWER,
        "RoiAlign with adaptive sampling now reads the whole image for each box, and holds boxes x output_height x "
        "channels x width numbers. A sampling_ratio of 2 is far cheaper.",
    )
    is_shifted = coordinate_transformation_mode == "half_pixel"
    boxes = g.Unsqueeze(widened(rois) * spatial_scale - (0.5 if is_shifted else 0), [2, 3])
    batch, channels, height, width = dims(g, x)
    count = dim(g, rois, 0)

    def weights_along(first_corner: int, bins: int, size: Value) -> Value:
        start, end = (take(g, boxes, 1, corner, corner + 1) for corner in (first_corner, first_corner + 2))
        return _bin_weights(g, start, end - start if is_shifted else g.Max(end - start, 1), bins, size)

    by_row = weights_along(1, output_height, height)
    by_column = weights_along(0, output_width, width)
    if x.shape[0] != 1:  # The images are stacked, and a box has no share in the rows of the others.
        is_own = g.Equal(along(g, batch_indices, 0, 4), along(g, arange(g, batch), 2, 4))
        by_row = g.Unsqueeze(by_row, [2]) * is_own.cast(by_row.dtype)
    rows = reshape(g, transpose(g, widened(x), [0, 2, 1, 3]), batch * height, channels * width)
    pooled = reshape(g, by_row, count * output_height, batch * height) @ rows
    pooled = reshape(g, pooled, count, channels * output_height, width) @ transpose(g, by_column, [0, 2, 1])
    return transpose(g, reshape(g, pooled, count, output_height, channels, output_width), [0, 2, 1, 3]).cast(x.dtype)


def _crop_points(g: Builder, boxes: Value, corner: int, count: int, last: Value) -> Value:
    """Where each box is sampled along one axis, in pixels, as [boxes, count]."""
    start = take(g, boxes, 1, corner, corner + 1)
    end = take(g, boxes, 1, corner + 2, corner + 3)
    if count == 1:
        return (start + end) * 0.5 * last
    inner = start * last + (end - start) * last / (count - 1) * np.arange(count - 1)
    return g.Concat(inner, end * last, axis=1)


@lower(
    f"{MS}CropAndResize",
    *(
        Case(
            _IMAGES, F32(3, 4, low=-0.2, high=1.2), const([1, 0, 1], "int32"), const(size, "int32"), **attrs, static=[1]
        )
        for size, attrs in (([3, 2], {"extrapolation_value": 7.0}), ([1, 4], {"mode": "nearest"}))
    ),
    conditions=[Condition.MODERATE, Condition.NOT_EMPTY, Condition.NO_NAN],
)
def contrib_crop_and_resize(
    g: Builder, x: Value, inputs: list[Value | None], mode: str = "bilinear", extrapolation_value: float = 0.0
) -> Value:
    """Gather the neighbouring pixels of a regular grid in each box, and weigh them."""
    _, boxes, batch_indices, crop_size = padded_inputs(inputs, 4)
    require(boxes and batch_indices and crop_size and crop_size.known is not None, "its crop_size must be constant")
    assert boxes and batch_indices and crop_size and crop_size.known is not None
    require(x.rank == 4 and crop_size.known.size == 2 and crop_size.known.min() > 0, "it does not crop images")
    g.exact_for(Condition.MODERATE)
    g.exact_for(Condition.NO_NAN)
    g.exact_for(Condition.NOT_EMPTY)
    sizes = dims(g, x)
    rows = along(g, batch_indices.cast(INT64), 0, 5)
    weight = g.const(1, x.dtype)
    is_inside = g.const(True)
    for axis, count in enumerate(crop_size.known.ravel().tolist()):
        last = (sizes[axis + 2] - 1).cast(boxes.dtype)
        points = g.Unsqueeze(_crop_points(g, boxes, axis, count, last), [2, 3, 4] if axis == 0 else [1, 2, 4])
        is_inside = is_inside & ~((points < 0) | (points > last))
        points = clamp(g, points, 0, last)
        if mode == "nearest":
            pixels = g.Floor(points + 0.5)
        else:
            pixels = g.Floor(points) + np.arange(2).reshape([2, 1, 1] if axis == 0 else [2])
            weight = weight * (1 - g.Abs(pixels - points))
        rows = rows * sizes[axis + 2] + g.Min(pixels, last).cast(INT64)
    table = reshape(g, move_axis(g, x, 1, -1), sizes[0] * sizes[2] * sizes[3], sizes[1])
    values = g.Gather(table, rows, axis=0)
    if mode != "nearest":
        values = values * g.Unsqueeze(weight, [5])
    crops = g.ReduceSum(values, [2, 4], keepdims=0)
    return move_axis(g, g.Where(g.Squeeze(is_inside, [2]), crops, extrapolation_value), -1, 1)


@lower(
    "NonMaxSuppression",
    GraphCase("opset 17 (float[1,2,n4] b, float[1,1,2] s) => (y) <int64 k = {5}> { y = NonMaxSuppression(b, s, k) }"),
    ignores="*",
    priority=95,
)
def four_coordinates(g: Builder, x: Value) -> Outputs:
    """Reshape the boxes to a static last axis."""
    applies(not x.is_static(2))
    return g.same(x=g.Reshape(x, [0, 0, 4]))


@lower(
    "NonMaxSuppression",
    Case(F32(1, 6, 4, low=0), F32(1, 2, 6, low=0.1), [4], const([0.25]), static=(2,)),
    stage=Stage.SPELLING,
    ignores="*",
    priority=90,
)
def raise_overlap_threshold(g: Builder, iou_threshold: Value | None) -> Outputs:
    """Raise the threshold to the next float, for a runtime that also suppresses a box whose overlap just equals it."""
    g.mark(RAISED)
    given = iou_threshold or g.const([0.0])
    if given.known is None:
        least = g.const(_SMALLEST_NORMAL)
        return g.kept(iou_threshold=g.Clip(given * _NEXT_AFTER_ONE, least, 1))
    applies((given.known < 1).all())
    raised = np.maximum(np.nextafter(given.known, np.float32(1)), np.float32(_SMALLEST_NORMAL))
    return g.kept(iou_threshold=g.const(raised, dtypes.FLOAT))


@lower(
    "NonMaxSuppression",
    Case(F32(1, 6, 4, low=0), F32(1, 2, 6), [4], const([0.25]), static=(2,)),
    stage=Stage.SPELLING,
    ignores="*",
    priority=85,
    conditions=[Condition.MODERATE, Condition.NOT_TINY],
)
def positive_scores(g: Builder, scores: Value, score_threshold: Value | None) -> Outputs:
    """Map the scores to positive numbers in the same order, for a runtime that drops a score of 0 or less."""
    applies(score_threshold is None)
    g.exact_for(Condition.MODERATE)
    g.exact_for(Condition.NOT_TINY)
    # Positive scores are scaled past 1, and the others become inverses below it. A Sigmoid would tie large ones.
    below = (1 / _SPREAD) / (g.Clip(-scores, 0, _SPREAD) + 1 / _SPREAD)
    return g.kept(scores=g.Relu(scores) * _SPREAD + below, score_threshold=g.const([0.0]))
