"""Resize: first the plainer forms of the same node, then the interpolation spelled out."""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import dataclass

import numpy as np

from onnxfix._toolkit.cases import F16, F32, I32, Case, GraphCase, const
from onnxfix._toolkit.graph import FLOAT, INT64, Array, dtypes, symbolic
from onnxfix._toolkit.rules import Builder, Condition, Declined, Outputs, Value, applies, lower, require

from ...idioms import END, along, arange, clamp, concat, dim, dims, move_axis, reshape, take, widened

_IMAGE = F32(1, 2, 4, 5)
# onnxruntime takes a coordinate this close to a half for a tie.
_TIE_WIDTH = 1e-6


def _given(value: Value | None) -> Value | None:
    """Opset 11 marks an unused operand by an empty tensor."""
    return value if value and value.fact.shape != (0,) else None


def exact_scales(g: Builder, x: Value) -> Value:
    """The scales that give the very sizes that this Resize was given."""
    scales = []
    for old, new in zip(x.shape, g.result().shape, strict=True):
        if isinstance(old, int) and isinstance(new, int):
            require(old, "its input is empty")
            scales.append(np.float32(new) / np.float32(old))
            require(int(scales[-1] * np.float32(old)) == new, f"no float32 scale turns {old} into {new}")
        elif isinstance(ratio := symbolic.quotient(new, old), int):
            scales.append(np.float32(ratio))
        else:
            raise Declined("the ratio of its sizes is not static")
    return g.const(np.array(scales, np.float32))


@lower(
    "Resize",
    Case(_IMAGE, None, const([2, 1.5]), axes=[3, 2]),
    Case(_IMAGE, None, None, [7], axes=[-1]),
    ignores="*",
    priority=60,
)
def resize_every_axis(
    g: Builder, x: Value, roi: Value | None, scales: Value | None, sizes: Value | None, axes: list[int] | None
) -> Outputs:
    """List every axis instead of naming some."""
    applies(axes and (not _given(sizes) or g.operands.get("keep_aspect_ratio_policy") == "stretch"))
    named = [x.axis(axis) for axis in axes or ()]

    def whole(values: Value, defaults: list[Value], offset: int = 0) -> list[Value]:
        for index, axis in enumerate(named, offset):
            defaults[axis] = take(g, values, 0, index, index + 1)
        return defaults

    if roi := _given(roi):
        zeros, ones = ([g.const([edge], roi.dtype)] * x.rank for edge in (0, 1))
        roi = concat(g, whole(roi, zeros) + whole(roi, ones, len(named)), 0)
    if sizes := _given(sizes):
        return g.same(roi=roi, scales=None, sizes=concat(g, whole(sizes, dims(g, x)), 0), axes=None)
    assert scales
    return g.same(roi=roi, scales=concat(g, whole(scales, [g.const([1.0])] * x.rank), 0), sizes=None, axes=None)


@lower("Resize", Case(_IMAGE, const([]), const([]), [1, 2, 8, 7]), ignores="*", priority=50)
def resize_without_empty_operands(g: Builder, roi: Value | None, scales: Value | None) -> Outputs:
    """Leave out the empty tensors that opset 11 uses for operands that are not given."""
    applies((roi and not _given(roi)) or (scales and not _given(scales)))
    return g.same(roi=_given(roi), scales=_given(scales))


@lower("Resize", Case(_IMAGE, None, const([1, 1, 2, 3])), ignores="*", priority=40)
def resize_nearest_asymmetric(
    g: Builder, x: Value, mode: str, nearest_mode: str, coordinate_transformation_mode: str
) -> Outputs:
    """Enlarging by a whole factor repeats each pixel, in the half-pixel modes as in the asymmetric one."""
    applies(
        mode == "nearest" and not g.operands.given("axes") and g.operands.get("keep_aspect_ratio_policy") == "stretch"
    )
    applies(coordinate_transformation_mode in ("half_pixel", "pytorch_half_pixel"))
    applies(nearest_mode in ("round_prefer_floor", "round_prefer_ceil"))
    scales = g.operands.get("scales") or np.asarray(exact_scales(g, x).known)
    applies(all(scale == int(scale) for scale in scales))
    return g.same(coordinate_transformation_mode="asymmetric", nearest_mode="floor")


@lower("Resize", Case(_IMAGE, None, const([1, 1, 2, 2]), mode="linear"), ignores="*", priority=30)
def resize_to_sizes(g: Builder, x: Value, scales: list[float] | None) -> Outputs:
    """Give sizes in place of whole-number scales."""
    applies(scales and not g.operands.given("axes") and all(scale == int(scale) for scale in scales))
    return g.same(scales=None, sizes=g.Shape(x) * np.array(scales, np.int64))


@lower("Resize", Case(_IMAGE, None, None, [1, 2, 8, 15], mode="linear", static=True), ignores="*", priority=20)
def resize_to_scales(g: Builder, x: Value, sizes: Value | None, keep_aspect_ratio_policy: str) -> Outputs:
    """Give constant scales in place of sizes."""
    applies(_given(sizes) and keep_aspect_ratio_policy == "stretch" and not g.operands.given("axes"))
    return g.same(scales=exact_scales(g, x), sizes=None)


@dataclass
class _Axis:
    """Each member is a float32 tensor of one element."""

    index: int
    old: Value
    new: Value
    scale: Value
    roi: tuple[Value, Value] | None

    @property
    def stays(self) -> bool:
        is_whole = self.roi is None or (self.roi[0].known == 0 and self.roi[1].known == 1)
        return bool(is_whole and self.scale.known == 1)


def _axes(
    g: Builder, x: Value, roi: Value | None, scales: Value | None, sizes: Value | None, named: list[int], policy: str
) -> list[_Axis]:
    def entry(values: Value, index: int) -> Value:
        return take(g, values, 0, index, index + 1).cast(FLOAT)

    olds = [dim(g, x, axis).cast(FLOAT) for axis in named]
    if sizes:
        result = g.result().fact.shape or (None,) * x.rank
        news = [entry(sizes, index) for index in range(len(named))]
        ratios = [new / old for new, old in zip(news, olds, strict=True)]
        if policy == "stretch":
            ratios = [g.const([1.0]) if result[a] == x.shape[a] else r for a, r in zip(named, ratios, strict=True)]
        else:
            ratios = [g.op("Min" if policy == "not_larger" else "Max", *ratios)] * len(named)
            news = [g.Floor(ratios[0] * old + 0.5) for old in olds]
    else:
        assert scales
        ratios = [entry(scales, index) for index in range(len(named))]
        news = [g.Floor(old * ratio) for old, ratio in zip(olds, ratios, strict=True)]
    spans = [(entry(roi, index), entry(roi, index + len(named))) if roi else None for index in range(len(named))]
    return [_Axis(*members) for members in zip(named, olds, news, ratios, spans, strict=True)]


def _coordinates(g: Builder, axis: _Axis, mode: str) -> Value:
    """Where in the input each output pixel lies."""
    pixels = arange(g, axis.new.cast(INT64)).cast(FLOAT)
    steps = g.Max(axis.new - 1, 1)
    has_steps = g.Min(axis.new - 1, 1)
    if mode == "asymmetric":
        return pixels / axis.scale
    if mode == "align_corners":
        return pixels * (axis.old - 1) / steps
    if mode == "tf_half_pixel_for_nn":
        return (pixels + 0.5) / axis.scale
    if mode == "tf_crop_and_resize":
        start, end = axis.roi or (g.const([0.0]), g.const([1.0]))
        first = start * has_steps + (start + end) * 0.5 * (1 - has_steps)
        cropped = first * (axis.old - 1) + pixels * (end - start) * (axis.old - 1) / steps
        # onnxruntime does not crop an axis that keeps its size.
        changes = g.Min(g.Abs(axis.new - axis.old), 1)
        return cropped * changes + pixels * (1 - changes)
    centres = (pixels + 0.5) / axis.scale - 0.5
    if mode == "half_pixel_symmetric":
        return centres + axis.old / 2 * (1 - axis.new / (axis.scale * axis.old))
    require(mode in ("half_pixel", "pytorch_half_pixel"), f"the coordinate mode {mode!r} is unknown")
    return centres * has_steps if mode == "pytorch_half_pixel" else centres


def _nearest(g: Builder, centres: Value, nearest_mode: str) -> Value:
    if nearest_mode == "floor":
        return centres  # They are clamped at 0 next, so the Cast to an index rounds down.
    if nearest_mode == "ceil":
        return g.Ceil(centres)
    below = g.Floor(centres)
    past_half = centres - below - 0.5
    if nearest_mode == "round_prefer_floor":
        return below + g.Ceil(past_half - _TIE_WIDTH)
    return below + g.Floor(past_half + _TIE_WIDTH) + 1


def cubic_weights(g: Builder, distance: Value, a: float) -> Value:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = g.Min(distance, 2)
    return g.Where(distance < 1, near, ((a * far - 5 * a) * far + 8 * a) * far - 4 * a)


def _resizes(g: Builder, axes: list[_Axis]) -> Value:
    """1 if some size changes, and 0 where onnxruntime only copies the input."""
    if any(axis.scale.known is not None and abs(axis.scale.known.item() - 1) >= 1 for axis in axes):
        return g.const([1.0])
    return g.Min(functools.reduce(operator.add, (g.Abs(axis.new - axis.old) for axis in axes)), 1)


def _two_taps(g: Builder, axis: _Axis, centres: Value, resizes: Value) -> tuple[Value, Value]:
    """The plain linear case of `_taps`. An infinity spreads as far as it does in onnxruntime."""
    centres = g.Unsqueeze(clamp(g, centres, 0, axis.old - 1), [1])
    wanted = g.Floor(centres) + np.arange(2)
    pixels = g.Min(g.Floor(centres) + resizes * np.arange(2), axis.old - 1)
    # The last pixel is read twice, at half weight each. So is every pixel where no size changes.
    at_end = g.ReduceSum(wanted - pixels, [1])
    return pixels, 1 - g.Abs(wanted - centres - at_end * 0.5)


def _taps(
    g: Builder, axis: _Axis, centres: Value, mode: str, a: float, antialias: int, exclude_outside: int
) -> tuple[Value, Value]:
    """The input pixels that each output pixel mixes, and their weights, both as [pixels, taps]."""
    shrink = 1.0
    if antialias:
        if axis.scale.known is None:
            raise Declined("antialiasing needs a static scale")
        shrink = min(1.0, float(axis.scale.known.item()))
    reach = math.ceil((2 if mode == "cubic" else 1) / shrink)
    centres = g.Unsqueeze(centres, [1])
    pixels = g.Floor(centres) + np.arange(1 - reach, reach + 1)
    distance = g.Abs(pixels - centres) * shrink
    weights = cubic_weights(g, distance, a) if mode == "cubic" else g.Max(1 - distance, 0)
    inside = clamp(g, pixels, 0, axis.old - 1)
    if exclude_outside:
        weights = weights * g.Max(1 - g.Abs(pixels - inside), 0)
    return inside, weights / g.ReduceSum(weights, [1]) if exclude_outside or antialias else weights


def _phase_weights(g: Builder, factor: int, coordinates: str, a: float) -> dict[int, Array]:
    """The weights as [tap, phase] of the pixels that one input pixel becomes, by the offset of their first tap."""
    phases = np.arange(factor)
    centres = phases / factor if coordinates == "asymmetric" else (phases + 0.5) / factor - 0.5
    groups = {}
    for first, members in ((-2, centres[centres < 0]), (-1, centres[centres >= 0])):
        if members.size:
            distance = g.const(np.abs(np.arange(first, first + 4)[:, None] - members), FLOAT)
            groups[first] = np.asarray(cubic_weights(g, distance, a).known)
    return groups


def _enlarged(g: Builder, x: Value, axis: int, groups: dict[int, Array]) -> Value:
    first = take(g, x, axis, 0, 1)
    last = take(g, x, axis, -1)
    padded = g.Unsqueeze(concat(g, [first, first, x, last, last], axis), [axis + 1])
    shifted = {offset: take(g, padded, axis, offset + 2, offset - 2 or END) for offset in range(-2, 3)}
    parts = []
    for start, weights in groups.items():
        rows = (along(g, g.const(row, x.dtype), axis + 1, x.rank + 1) for row in weights)
        terms = [g.Mul(shifted[offset], row) for offset, row in enumerate(rows, start)]
        parts.append(functools.reduce(operator.add, terms))
    sizes = dims(g, x)
    sizes[axis] = sizes[axis] * sum(weights.shape[1] for weights in groups.values())
    return reshape(g, concat(g, parts, axis + 1), *sizes)


@lower(
    "Resize",
    GraphCase("""opset 13 (float[1,2,n5,n6] x) => (y) <float[4] s = {1, 1, 2, 4}> {
        y = Resize<mode = "cubic">(x, "", s) }"""),
    ignores=("roi", "nearest_mode", "extrapolation_value"),
    priority=10,
    conditions=[Condition.FINITE],
)
def resize_by_phases(
    g: Builder, x: Value, scales: Value | None, mode: str, coordinate_transformation_mode: str, cubic_coeff_a: float
) -> Value:
    """Enlarge dynamic sizes cubically by whole factors, with shifted slices and constant weights."""
    factors = [] if scales is None or scales.known is None else scales.known.tolist()
    # Other factors give coordinates that onnxruntime rounds.
    applies(factors and all(factor in (1, 2, 4, 8, 16) for factor in factors))
    applies(mode == "cubic" and x.dtype in dtypes.FLOATS)
    applies(any(factor > 1 and not x.is_static(axis) for axis, factor in enumerate(factors)))
    applies(coordinate_transformation_mode in ("asymmetric", "half_pixel", "pytorch_half_pixel"))
    g.exact_for(Condition.FINITE)
    y = widened(x)
    for axis, factor in enumerate(factors):
        if factor > 1:
            y = _enlarged(g, y, axis, _phase_weights(g, int(factor), coordinate_transformation_mode, cubic_coeff_a))
    return y.cast(x.dtype)


@lower(
    "Resize",
    Case(_IMAGE, None, const([1, 1, 2, 1.7]), mode="linear"),
    Case(F16(1, 2, 4, 5), None, None, [1, 2, 7, 3], mode="linear", coordinate_transformation_mode="align_corners"),
    Case(
        _IMAGE,
        None,
        None,
        [1, 2, 1, 9],
        mode="cubic",
        exclude_outside=1,
        coordinate_transformation_mode="pytorch_half_pixel",
    ),
    Case(F32(1, 2, 8, 9), None, const([0.4, 0.6]), axes=[2, 3], mode="linear", antialias=1),
    Case(I32(1, 2, 4, 5), None, None, [7, 7], axes=[2, 3], keep_aspect_ratio_policy="not_larger"),
    Case(
        _IMAGE,
        const([0.2, 0.1, 1.3, 0.8]),
        None,
        [5, 3],
        axes=[2, 3],
        mode="linear",
        coordinate_transformation_mode="tf_crop_and_resize",
        extrapolation_value=9.0,
    ),
    conditions=[Condition.FINITE],
)
def resize_by_gather(
    g: Builder,
    x: Value,
    roi: Value | None,
    scales: Value | None,
    sizes: Value | None,
    axes: list[int] | None,
    mode: str,
    nearest_mode: str,
    coordinate_transformation_mode: str,
    cubic_coeff_a: float,
    antialias: int,
    exclude_outside: int,
    extrapolation_value: float,
    keep_aspect_ratio_policy: str,
) -> Value:
    """Interpolate one axis at a time with Gather and a table of weights. This serves every mode."""
    require(mode == "nearest" or x.dtype in dtypes.FLOATS, "runtimes round interpolated integers in different ways")
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    named = [x.axis(axis) for axis in axes or range(x.rank)]
    y = x if mode == "nearest" else widened(x)
    outside = []
    region = _given(roi) if crops else None
    every = _axes(g, x, region, _given(scales), _given(sizes), named, keep_aspect_ratio_policy)
    changed = [axis for axis in every if not axis.stays]
    has_two_taps = mode == "linear" and not antialias
    image = [axis for axis in every if axis.index in (2, 3)]
    is_plain_image = x.rank == 4 and len(image) == 2 and all(axis.index in (2, 3) for axis in changed) and not crops
    if changed and is_plain_image and mode != "nearest" and not antialias:
        changed = image  # A kernel mixes pixels along both axes, and an infinity spreads even at a weight of zero.
    if mode != "nearest" and not (has_two_taps and is_plain_image):
        # Which weights of zero meet an infinite pixel, and make NaN of it, is up to each kernel.
        g.exact_for(Condition.FINITE)
    for axis in changed:
        centres = _coordinates(g, axis, coordinate_transformation_mode)
        if crops:
            outside.append(along(g, (centres < 0) | (centres > axis.old - 1), axis.index, x.rank))
        if mode == "nearest":
            nearest = clamp(g, _nearest(g, centres, nearest_mode), 0, axis.old - 1)
            y = g.Gather(y, nearest.cast(INT64), axis=axis.index)
            continue
        if has_two_taps:
            pixels, weights = _two_taps(g, axis, centres, g.const([1.0]) if crops else _resizes(g, changed))
        else:
            pixels, weights = _taps(g, axis, centres, mode, cubic_coeff_a, antialias, exclude_outside)
        # Along the last axis, Gather copies one element at a time. Two Transposes cost far less than that.
        place = axis.index - 1 if axis.index == x.rank - 1 and len(changed) > 1 else axis.index
        if trailing := x.rank - 1 - place:
            weights = g.Unsqueeze(weights, list(range(2, 2 + trailing)))
        mixed = g.Gather(move_axis(g, y, axis.index, place), pixels.cast(INT64), axis=place) * weights.cast(y.dtype)
        y = move_axis(g, g.ReduceSum(mixed, [place + 1], keepdims=0), place, axis.index)
    for mask in outside:
        y = g.Where(mask, g.const(extrapolation_value, y.dtype), y)
    return y.cast(x.dtype)
