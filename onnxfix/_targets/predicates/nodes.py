"""Predicates on a node and its own operands."""

from __future__ import annotations

import math

import numpy as np

from onnxfix._graph import dtypes
from onnxfix._graph.edits import read_names
from onnxfix._graph.facts import Fact, shapes_clash
from onnxfix._graph.operands import Operands
from onnxfix._graph.shapes import listed
from onnxfix._targets.predicates.registry import predicate


def _inputs(node: Operands) -> list[Fact]:
    return [node.facts[name] for name in node.node.inputs if name]


def _changed_axes(node: Operands) -> set[int] | None:
    """The axes that a Pad or Resize may change, counted from the end (-1 is the last); None if unknown."""
    before = node.input(0).shape
    after = node.output().shape
    if before is None or node.is_unknown("axes"):
        return None
    rank = len(before)
    axes = [axis % rank for axis in node.get("axes") or range(rank)]
    if node.node.op == "Pad":
        pads = listed(node, "pads") or [None] * 2 * len(axes)
        return {axis - rank for axis, a, b in zip(axes, pads, pads[len(axes) :], strict=False) if (a, b) != (0, 0)}
    if scales := node.get("scales"):
        return {axis - rank for axis, scale in zip(axes, scales, strict=False) if scale != 1}
    return {axis - rank for axis in axes if after is None or before[axis] != after[axis]}


def _beyond_last(node: Operands, count: int) -> bool:
    axes = _changed_axes(node)
    return axes is None or min(axes, default=0) < -count


@predicate()
def changes_more_than_last_two_axes(node: Operands) -> bool:
    """A Pad or Resize may change an axis before the last two."""
    return _beyond_last(node, 2)


@predicate()
def changes_more_than_last_three_axes(node: Operands) -> bool:
    """A Pad or Resize may change an axis before the last three."""
    return _beyond_last(node, 3)


@predicate()
def changes_more_than_two_axes(node: Operands) -> bool:
    """A Pad or Resize may change more than two axes."""
    axes = _changed_axes(node)
    return axes is None or len(axes) > 2


@predicate()
def resizes_batch_or_channels(node: Operands) -> bool:
    """A Resize changes axis 0 or 1."""
    before = node.input(0).shape or ()
    after = node.output().shape or ()
    return set(node.get("scales", ())[:2]) - {1} != set() or shapes_clash(before[:2], after[:2] if after else None)


@predicate()
def wide_pads(node: Operands) -> bool:
    """A border that is wider than the axis it copies from."""
    shape = node.input(0).shape or ()
    pads = node.get("pads") or ()
    sizes = [shape[axis] for axis in node.get("axes") or range(len(shape))] * 2
    return any(isinstance(size, int) and amount > size for size, amount in zip(sizes, pads, strict=False))


@predicate()
def empty_operand(node: Operands) -> bool:
    """An input is a constant without elements."""
    return any(fact.stored and 0 in (fact.shape or ()) for fact in _inputs(node))


@predicate()
def empty_tensor(node: Operands) -> bool:
    """The first input or a result has no elements."""
    results = [node.output(index) for index in range(len(node.node.outputs))]
    return any(0 in (fact.shape or ()) for fact in (node.input(0), *results))


@predicate()
def mixed_types(node: Operands) -> bool:
    """The inputs differ in their element types."""
    return len({fact.dtype for fact in _inputs(node)}) > 1


@predicate()
def vector_operand(node: Operands) -> bool:
    """One input is a vector, and another is not."""
    ranks = {fact.rank for fact in _inputs(node)}
    return 1 in ranks and len(ranks) > 1


@predicate()
def touches_batch_axis(node: Operands) -> bool:
    """The node works along axis 0, or moves it."""
    op = node.node.op
    rank = node.output().rank if op == "Unsqueeze" else node.input(0).rank
    if op == "Transpose":
        return bool(node.get("perm", (1,))[0] != 0)
    if op == "Reshape":
        before = node.input(0).shape
        after = node.output().shape
        return not before or not after or before[0] != after[0]
    axes = node.get("axes", node.get("axis"))
    axes = axes if isinstance(axes, tuple) else (0,) if axes is None else (axes,)
    return any(axis == 0 or (rank is not None and axis == -rank) for axis in axes)


@predicate()
def slice_not_spelled_out(node: Operands) -> bool:
    """Anything but every non-batch axis, in order, with bounds that are in range and not negative."""
    shape = node.input(0).shape
    starts = node.get("starts")
    ends = node.get("ends")
    if shape is None or starts is None or ends is None or node.get("axes") != tuple(range(1, len(shape))):
        return True
    bounds = zip(shape[1:], starts, ends, strict=False)
    return not all(isinstance(size, int) and 0 <= start <= end <= size for size, start, end in bounds)


@predicate()
def reverse_slice_out_of_range(node: Operands) -> bool:
    """A Slice steps backwards, with a bound that may lie outside the axis."""
    shape = node.input(0).shape
    steps = node.get("steps")
    if not node.is_unknown("steps") and min(steps or (1,)) > 0:
        return False
    starts = node.get("starts")
    ends = node.get("ends")
    if shape is None or steps is None or starts is None or ends is None:
        return True
    for axis, start, end, step in zip(node.get("axes") or range(len(steps)), starts, ends, steps, strict=False):
        size = shape[axis]
        if step < 0 and not (isinstance(size, int) and -size <= min(start, end) and max(start, end) < size):
            return True
    return False


@predicate()
def reduces_nothing(node: Operands) -> bool:
    """A reduction has `noop_with_empty_axes`, and no axes."""
    return bool(node.get("noop_with_empty_axes")) and not node.get("axes")


@predicate()
def uint8_cast_without_float(node: Operands) -> bool:
    """A Cast between uint8 and a type other than float32 and float16."""
    types = {node.input(0).dtype, node.output().dtype}
    return dtypes.UINT8 in types and not types & {dtypes.FLOAT, dtypes.FLOAT16}


@predicate()
def irregular_einsum(node: Operands) -> bool:
    """An ellipsis, a diagonal, or a label that is broadcast."""
    terms = node.get("equation").replace(" ", "").split("->")[0].split(",")
    if any(len(set(term)) < len(term) for term in terms):
        return True
    sizes: dict[str, set[object]] = {}
    for term, fact in zip(terms, _inputs(node), strict=False):
        for label, size in zip(term, fact.shape or (), strict=False):
            sizes.setdefault(label, set()).add(size)
    return any(1 in found and len(found) > 1 for found in sizes.values())


def _branch_results(node: Operands) -> list[tuple[Fact, Fact]]:
    then, otherwise = ([node.facts[name] for name in body.output_names] for body in node.node.bodies.values())
    return list(zip(then, otherwise, strict=False))


@predicate()
def branches_differ_in_rank(node: Operands) -> bool:
    """The branches of an If give results of different ranks."""
    return any(a.rank is not None and b.rank is not None and a.rank != b.rank for a, b in _branch_results(node))


@predicate()
def branches_differ_in_shape(node: Operands) -> bool:
    """The branches of an If give results of different ranks or static sizes."""
    return any(shapes_clash(a.shape, b.shape) for a, b in _branch_results(node))


@predicate()
def state_changes_shape(node: Operands) -> bool:
    """A carried value of a Loop that has a static size at the start, and loses it."""
    for name, port in zip(node.node.inputs[2:], node.node.attrs["body"].inputs[2:], strict=False):
        start = node.facts[name].shape
        inside = node.facts[port.name].shape
        if start is not None and (
            inside is None or any(isinstance(a, int) and a != b for a, b in zip(start, inside, strict=False))
        ):
            return True
    return False


def has_no_trip_count(node: Operands) -> bool:
    """Exporters write the largest integer for none."""
    return not node.given("M") or bool(np.max(node.get("M", 0)) >= 2**31 - 1)


@predicate()
def body_reads_omitted_input(node: Operands) -> bool:
    """A Loop without a trip count whose body reads the counter, or without a condition whose body reads that."""
    body = node.node.attrs["body"]
    omitted = []
    if has_no_trip_count(node):
        omitted += body.input_names[:1]
    if not node.given("cond"):
        omitted += body.input_names[1:2]
    return bool(omitted) and not read_names(body).isdisjoint(omitted)


@predicate()
def channels_from_input(node: Operands) -> bool:
    """A number of channels that one of the model's inputs leaves open."""
    shape = node.input(0).declaration().shape or ()
    return len(shape) > 1 and isinstance(shape[1], str)


@predicate()
def unlike_rotary_sizes(node: Operands) -> bool:
    """A dynamic head size, or positions whose batch and length are not known to be the input's."""
    x = node.input(0).shape
    cache = node.input(1).shape
    positions = node.input(3).shape if node.given("position_ids") else cache
    if not x or not cache or not positions or not (isinstance(x[-1], int) and isinstance(cache[-1], int)):
        return True
    return None in positions[:2] or positions[:2] != (x[0], x[-2])


@predicate()
def inexact_scales(node: Operands) -> bool:
    """Scales that are not the ratio of the output's size to the input's."""
    shape = node.input(0).shape or (None,) * 8
    for axis, scale in zip(node.get("axes") or range(len(shape)), node.get("scales") or (), strict=False):
        size = shape[axis]
        if scale != math.floor(scale) and not (isinstance(size, int) and (size * scale).is_integer()):
            return True
    return False


@predicate()
def resizes_to_one(node: Operands) -> bool:
    """A Resize changes an axis to the size 1."""
    shape = node.output().shape or ()
    return any(shape[axis] == 1 for axis in _changed_axes(node) or ())


@predicate()
def interpolates_before_last_three_axes(node: Operands) -> bool:
    """Only where that is certain: exporters compute the sizes of the batch and channel axes, to keep them."""
    before = node.input(0).shape or ()
    after = node.output().shape or ()
    scaled = node.get("scales") and changes_more_than_last_three_axes(node)
    return bool(scaled) or shapes_clash(before[:-3], after[:-3] if after else None)


@predicate()
def shift_out_of_range(node: Operands) -> bool:
    """The amount of a BitShift is computed, negative, or as large as the type is wide."""
    amounts = node.input(1).tensor
    return not amounts or not ((amounts.array >= 0) & (amounts.array < dtypes.bits(amounts.dtype))).all()


@predicate()
def constant_beyond_int32(node: Operands) -> bool:
    """An int64 constant among the inputs does not fit int32."""
    arrays = [fact.tensor.array for fact in _inputs(node) if fact.tensor and fact.dtype == dtypes.INT64]
    return any((array.astype(np.int32) != array).any() for array in arrays)
