"""Normalizations that are spelled out. Their squares overflow from 256 on, and their epsilon may vanish.

The rewrite divides each row by its largest magnitude first, so it holds at any magnitude, measured or not.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from onnxfix._toolkit.graph import Model, Node
from onnxfix._toolkit.numbers import LARGEST, SMALLEST, SMALLEST_NORMAL, vanishes
from onnxfix._toolkit.rules import Builder, Value

from .analysis import Mitigation, RangeAnalysis
from .hazards import Hazard, HazardKind, reaches

_SQUARING = ("ReduceL2", "ReduceSumSquare")
# Below this, a float16 variance has fewer than six bits.
_FAINT = 2.0**-18
_CURE = "each row is divided by its largest magnitude first"


@dataclass(frozen=True)
class _Step:
    """A node between the sum of squares and the division. `degree` is how its result grows with the input's scale."""

    node: Node
    degree: float
    epsilon: float = 0.0


@dataclass(frozen=True)
class Norm:
    """A normalization that is spelled out with several nodes."""

    # The tensor that is squared.
    source: str
    # Empty where the reduction does the squaring.
    squaring: tuple[Node, ...]
    # From the reduction to the root, or to its reciprocal.
    steps: tuple[_Step, ...]
    # The Div or Mul that applies the root to a tensor, or the Log that takes the level of a signal.
    user: Node | None

    @property
    def reduction(self) -> Node:
        return self.steps[0].node

    @property
    def nodes(self) -> list[Node]:
        return [*self.squaring, *(step.node for step in self.steps), *filter(None, [self.user])]

    def is_new(self, users_tensors: Collection[str]) -> bool:
        """Whether onnxfix spelled it out, from a fused operator that the target lacks."""
        return self.reduction.result not in users_tensors


def tensors_of(model: Model) -> set[str]:
    return {name for graph in model.graph.graphs() for name in graph.own_names}


def find_norms(analysis: RangeAnalysis) -> Iterator[Norm]:
    for node in analysis.nodes("ReduceMean", "ReduceSum", *_SQUARING):
        operands = analysis.operands(node)
        if operands.is_unknown("axes") or (operands.get("noop_with_empty_axes") and not operands.get("axes")):
            continue
        square = None if node.op in _SQUARING else analysis.producer(node.inputs[0])
        if (node.op in _SQUARING or (square and _is_square(square, analysis))) and (steps := _steps(node, analysis)):
            source = (square or node).inputs[0]
            yield Norm(source, (square,) if square else (), steps, _user(source, steps[-1], analysis))


def _is_square(node: Node, analysis: RangeAnalysis) -> bool:
    if node.kind == "Pow":
        return analysis.number(node.inputs[1]) == 2
    return node.kind == "Mul" and node.inputs[0] == node.inputs[1]


def _steps(reduction: Node, analysis: RangeAnalysis) -> tuple[_Step, ...]:
    steps = [_Step(reduction, 1 if reduction.op == "ReduceL2" else 2)]
    while (reader := analysis.sole_reader(steps[-1].node.result)) and (step := _next_step(steps[-1], reader, analysis)):
        steps.append(step)
    if reader and reader.kind == "Log":
        return tuple(steps)
    while steps and abs(steps[-1].degree) != 1:
        steps.pop()
    return tuple(steps)


def _next_step(last: _Step, node: Node, analysis: RangeAnalysis) -> _Step | None:
    name = last.node.result
    others = [other for other in node.inputs if other != name]
    if (guard := analysis.guard(node)) and last.degree in (1, 2):
        return _Step(node, last.degree, guard[1])
    if node.kind in ("Sqrt", "Reciprocal"):
        return _Step(node, last.degree / 2 if node.op == "Sqrt" else -last.degree)
    if node.kind == "Pow" and node.inputs[0] == name and (power := analysis.number(node.inputs[1])) in (0.5, -0.5, -1):
        return _Step(node, last.degree * power)
    if node.kind == "Expand":
        return _Step(node, last.degree)
    if node.kind in ("Mul", "Div") and others and (analysis.number(others[0]) or others[0] in analysis.sizes):
        is_divisor = node.op == "Div" and node.inputs[1] == name
        return _Step(node, -last.degree if is_divisor else last.degree)
    return None


def _user(source: str, last: _Step, analysis: RangeAnalysis) -> Node | None:
    node = analysis.sole_reader(last.node.result)
    if node and node.kind == "Log":
        return node
    if node and last.degree == 1 and node.kind == "Div" and node.inputs[0] != last.node.result:
        return node
    return node if node and last.degree == -1 and node.kind == "Mul" and source in node.inputs else None


def norm_hazard(norm: Norm, analysis: RangeAnalysis, users_tensors: Collection[str]) -> str:
    """Why the normalization is not safe in float16, if it is not."""
    square = analysis.ranges.peak(norm.source) ** 2
    total = analysis.ranges.get(norm.reduction.result)
    # The least and the largest sum or mean of squares.
    power = 2 / norm.steps[0].degree
    least, most = (total.least**power, total.peak**power) if total else (1.0, 0.0)
    guards = [step for step in norm.steps if step.epsilon]
    if max(square, most) > LARGEST:
        return reaches("the squares in this normalization reach", max(square, most))
    if analysis.may_overflow(square) or 2 * most > LARGEST:
        return reaches("the squares in this normalization come close: they reach", max(square, most))
    if lost := [step.epsilon for step in guards if vanishes(step.epsilon) and norm.user]:
        return f"the epsilon of this normalization, {lost[0]:.3g}, is 0 in float16, so a row of zeros gives NaN"
    if 0 < least < _FAINT and all(step.epsilon ** (2 / step.degree) < _FAINT for step in guards):
        return f"the squares in this normalization are as small as {least:.3g}, and vanish in float16"
    if norm.is_new(users_tensors):
        return "this normalization was taken apart for the target, and its squares overflow from 256 on"
    return ""


def rewrite_norms(analysis: RangeAnalysis, users_tensors: Collection[str]) -> Iterator[Mitigation]:
    """The user had a fused operator where onnxfix spelled one out, so those are rewritten whatever was measured."""
    for norm in find_norms(analysis):
        if why := norm_hazard(norm, analysis, users_tensors):
            g = analysis.builder(norm.user or norm.steps[-1].node)
            yield Mitigation.of(
                Hazard(HazardKind.NORMALIZATION, norm.reduction, why, _CURE), g, _scaled(g, norm, analysis)
            )


def _scaled(g: Builder, norm: Norm, analysis: RangeAnalysis) -> Value:
    operands = analysis.operands(norm.reduction)
    axes = list(operands.get("axes") or ()) or None
    keepdims = operands.get("keepdims")
    x = g.value(norm.source)
    # With a scale of at least epsilon's own size, epsilon never grows past 1.
    sizes = [SMALLEST_NORMAL, *(step.epsilon ** (1 / step.degree) for step in norm.steps if step.epsilon)]
    floor = 2.0 ** math.ceil(math.log2(max(sizes)))
    magnitudes = g.Abs(x)
    row_scale = g.Max(g.ReduceMax(magnitudes, axes), floor)
    scale = row_scale if keepdims else g.Max(g.ReduceMax(magnitudes, axes, keepdims=0), floor)
    unit = x / row_scale
    reduction = "ReduceMean" if norm.reduction.op == "ReduceMean" else "ReduceSum"
    value = g.op(reduction, unit * unit, axes, keepdims=keepdims)
    if norm.reduction.op == "ReduceL2":
        value = g.Sqrt(value)
    for last, step in zip(norm.steps, norm.steps[1:], strict=False):
        if step.epsilon:
            value = g.op("Add" if step.node.op == "Add" else "Max", value, _epsilon(step, floor, scale))
        else:
            inputs: list[Any] = [value if name == last.node.result else g.value(name) for name in step.node.inputs]
            value = g.op(step.node.op, *inputs)
    if norm.user is None:
        return value * scale if norm.steps[-1].degree == 1 else value / scale
    if norm.user.op == "Log":
        return g.Log(value) + g.Log(scale) * float(norm.steps[-1].degree)
    if norm.user.op == "Mul":
        return unit * value if keepdims else x / scale * value
    numerator = norm.user.inputs[0]
    return (unit if numerator == norm.source and keepdims else g.value(numerator) / scale) / value


def _epsilon(step: _Step, floor: float, scale: Value) -> Value:
    """Epsilon over the scale to the step's degree, from factors that float16 can hold.

    One that is still too small is raised, to at most 4e-9 on the input's scale. float16 holds no number that small.
    """
    ratio = floor / scale
    least = SMALLEST_NORMAL if step.degree == 1 else 2 * SMALLEST
    factor = max(step.epsilon / floor**step.degree, least)
    return (ratio if step.degree == 1 else ratio * ratio) * factor
