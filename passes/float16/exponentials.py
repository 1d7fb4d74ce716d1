"""Exp overflows in float16 from 11.09 on. Where it spells a softmax, a sigmoid or the like, it need not."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from onnxfix._evaluate.float16.ranges import SMALLEST_NORMAL
from onnxfix._graph.ir import Node
from onnxfix._rewrite import Builder, Value

from .analysis import Mitigation, RangeAnalysis
from .hazards import Hazard, HazardKind, reaches

_FAINT_SUM = 2.0**-10
_SHIFTED = "the largest exponent is subtracted first"

# The Exp, the safe form of what is made from it, and what that does.
_Match = tuple[Node, Callable[[Builder], Value], str]


def rewrite_exponentials(analysis: RangeAnalysis) -> Iterator[Mitigation]:
    for node in analysis.nodes("Div", "Log", "Reciprocal", "ReduceLogSum", "ReduceLogSumExp"):
        match = _softmax(node, analysis) or _log_of_sum(node, analysis) or _sigmoid_or_softplus(node, analysis)
        if match and (why := _hazard(match[0], analysis)):
            exp, build, cure = match
            g = analysis.builder(node)
            yield Mitigation.of(Hazard(HazardKind.EXPONENTIAL, exp, why, cure), g, build(g))
    for node in analysis.nodes("Log"):
        softmax = analysis.producer(node.inputs[0], "Softmax")
        if softmax and softmax.result in analysis.ranges and analysis.ranges[softmax.result].least < SMALLEST_NORMAL:
            why = "it takes the logarithm of probabilities that vanish in float16"
            fused = replace(softmax, op="LogSoftmax", outputs=node.outputs, name=node.name)
            yield Mitigation(
                [Hazard(HazardKind.UNDERFLOW, node, why, "it is now a LogSoftmax")], {node.result: [fused]}
            )


def _hazard(exp: Node, analysis: RangeAnalysis) -> str:
    exponents = analysis.ranges.get(exp.inputs[0])
    if exponents is None:
        return ""
    sums = [
        node.result
        for node in analysis.readers(exp.result)
        if node.op == "ReduceSum" and node.result in analysis.ranges
    ]
    single = math.exp(min(exponents.most, 700))
    total = max(map(analysis.ranges.peak, sums), default=0.0)
    if exp.op == "ReduceLogSumExp" or any(node.op == "ReduceLogSum" for node in analysis.readers(exp.result)):
        total = single * exponents.size / min(analysis.ranges[name].size for name in _results(exp, analysis))
    if analysis.may_overflow(single) or (exponents.most > 0 and analysis.may_overflow(total)):
        return reaches("its exponentials reach", max(single, total))
    if single < _FAINT_SUM or any(analysis.ranges[name].least < _FAINT_SUM for name in sums):
        return "its exponentials vanish in float16"
    return ""


def _results(exp: Node, analysis: RangeAnalysis) -> list[str]:
    names = [exp.result, *(node.result for node in analysis.readers(exp.result) if exp.op == "Exp")]
    return [name for name in names if name in analysis.ranges] or [exp.inputs[0]]


def _axes(reduction: Node, analysis: RangeAnalysis) -> list[int] | None:
    return list(analysis.operands(reduction).get("axes") or ()) or None


def _has_plain_axes(reduction: Node, analysis: RangeAnalysis) -> bool:
    operands = analysis.operands(reduction)
    return not operands.is_unknown("axes") and not (operands.get("noop_with_empty_axes") and not operands.get("axes"))


def _softmax(node: Node, analysis: RangeAnalysis) -> _Match | None:
    exp = analysis.producer(node.inputs[0], "Exp")
    total = analysis.producer(node.inputs[-1], "ReduceSum")
    if not (node.op == "Div" and exp and total and _has_plain_axes(total, analysis)):
        return None
    twin = analysis.producer(total.inputs[0], "Exp")
    if not twin or twin.inputs != exp.inputs or not analysis.operands(total).get("keepdims"):
        return None

    def build(g: Builder) -> Value:
        x = g.value(exp.inputs[0])
        axes = _axes(total, analysis)
        shifted = g.Exp(x - g.ReduceMax(x, axes))
        return shifted / g.ReduceSum(shifted, axes)

    return twin, build, _SHIFTED


def _log_of_sum(node: Node, analysis: RangeAnalysis) -> _Match | None:
    total = analysis.producer(node.inputs[0], "ReduceSum") if node.op == "Log" else node
    if not total or not total.op.startswith("Reduce") or not _has_plain_axes(total, analysis):
        return None
    exp = total if total.op == "ReduceLogSumExp" else analysis.producer(total.inputs[0], "Exp")
    if not exp:
        return None

    def build(g: Builder) -> Value:
        x = g.value(exp.inputs[0])
        axes = _axes(total, analysis)
        keepdims = analysis.operands(total).get("keepdims")
        largest = g.ReduceMax(x, axes)
        rest = g.Log(g.ReduceSum(g.Exp(x - largest), axes, keepdims=keepdims))
        return rest + (largest if keepdims else g.ReduceMax(x, axes, keepdims=0))

    return exp, build, _SHIFTED


def _sigmoid_or_softplus(node: Node, analysis: RangeAnalysis) -> _Match | None:
    """The logarithm of 1 + Exp(x), or a division by it."""
    one_more = analysis.producer(node.inputs[-1], "Add")
    guard = one_more and analysis.guard(one_more)
    exp = analysis.producer(guard[0], "Exp") if guard and guard[1] == 1 else None
    if (
        not exp
        or node.op.startswith("Reduce")
        or analysis.facts[exp.result].rank != analysis.facts[node.inputs[-1]].rank
    ):
        return None

    def build(g: Builder) -> Value:
        x = g.value(exp.inputs[0])
        if node.op == "Log":
            return g.Relu(x) + g.Log(g.Exp(-g.Abs(x)) + 1)
        if node.op == "Div" and node.inputs[0] == exp.result:
            return g.Sigmoid(x)
        return g.Sigmoid(-x) * (g.value(node.inputs[0]) if node.op == "Div" else 1)

    return exp, build, "the exponent is never positive" if node.op == "Log" else "it is now a Sigmoid"
