"""Exp overflows in float16 from 11.09 on. Where it spells a softmax, a sigmoid or the like, it need not."""

from __future__ import annotations

import math
from collections.abc import Iterator

from onnxfix._toolkit.cases import GraphCase
from onnxfix._toolkit.graph import Node, Operands
from onnxfix._toolkit.numbers import SMALLEST_NORMAL
from onnxfix._toolkit.rules import Builder, Match, Value, applies, rewrite

from .analysis import Mitigation, RangeAnalysis
from .hazards import Hazard, HazardKind, reaches

_FAINT_SUM = 2.0**-10


def _axes(reduction: Operands) -> list[int] | None:
    applies(not reduction.is_unknown("axes") and (reduction.get("axes") or not reduction.get("noop_with_empty_axes")))
    return list(reduction.get("axes") or ()) or None


@rewrite(
    "Div(Exp(x), total := ReduceSum(exp := Exp(x), ...))",
    GraphCase("opset 11 (float[n,5] x) => (y) { e = Exp(x)  s = ReduceSum<axes = [1]>(e)  y = Div(e, s) }"),
)
def shifted_softmax(g: Builder, x: Value, total: Operands) -> Value:
    """The largest exponent is subtracted first."""
    applies(total.get("keepdims"))
    axes = _axes(total)
    shifted = g.Exp(x - g.ReduceMax(x, axes))
    return shifted / g.ReduceSum(shifted, axes)


@rewrite(
    """Log(total := ReduceSum(exp := Exp(x), ...))
    | (total := ReduceLogSum(exp := Exp(x), ...))
    | (exp := (total := ReduceLogSumExp(x, ...)))""",
    GraphCase("opset 11 (float[n,5] x) => (y) { e = Exp(x)  s = ReduceSum<axes = [1]>(e)  y = Log(s) }"),
    GraphCase("opset 13 (float[n,5] x) => (y) { e = Exp(x)  y = ReduceLogSum<keepdims = 0>(e) }"),
    GraphCase("opset 13 (float[n,5] x) => (y) { y = ReduceLogSumExp<axes = [0], keepdims = 0>(x) }"),
)
def shifted_log_of_sum(g: Builder, x: Value, total: Operands) -> Value:
    """The largest exponent is subtracted first."""
    axes = _axes(total)
    keepdims = total.get("keepdims")
    largest = g.ReduceMax(x, axes)
    rest = g.Log(g.ReduceSum(g.Exp(x - largest), axes, keepdims=keepdims))
    return rest + (largest if keepdims else g.ReduceMax(x, axes, keepdims=0))


@rewrite(
    "Log(Add(exp := Exp(x), 1))",
    GraphCase("opset 13 (float[n,5] x) => (y) <float one = {1}> { e = Exp(x)  s = Add(one, e)  y = Log(s) }"),
)
def stable_softplus(g: Builder, x: Value) -> Value:
    """The exponent is never positive."""
    return g.Relu(x) + g.Log(g.Exp(-g.Abs(x)) + 1)


@rewrite(
    "Div(top, Add(exp := Exp(x), 1)) | Reciprocal(Add(exp := Exp(x), 1))",
    GraphCase("opset 13 (float[n,5] x) => (y) <float one = {1}> { e = Exp(x)  s = Add(e, one)  y = Div(e, s) }"),
    GraphCase("opset 13 (float[n,5] x) => (y) <float one = {1}> { e = Exp(x)  s = Add(e, one)  y = Div(x, s) }"),
    GraphCase("opset 13 (float[n,5] x) => (y) <float one = {1}> { e = Exp(x)  s = Add(e, one)  y = Reciprocal(s) }"),
)
def as_sigmoid(g: Builder, x: Value, exp: Value, top: Value | None) -> Value:
    """It is now a Sigmoid."""
    return g.Sigmoid(x) if top and top.name == exp.name else g.Sigmoid(-x) * (top or 1)


@rewrite(
    "Log(softmax := Softmax(x))",
    GraphCase("opset 11 (float[n,5,2] x) => (y) { p = Softmax<axis = 1>(x)  y = Log(p) }"),
)
def as_log_softmax(g: Builder, x: Value, softmax: Operands) -> Value:
    """It is now a LogSoftmax."""
    return g.at(softmax.node.opset, "LogSoftmax", 1, x, **softmax.node.attrs)[0]


def rewrite_exponentials(analysis: RangeAnalysis) -> Iterator[Mitigation]:
    for rule in (shifted_softmax, shifted_log_of_sum, stable_softplus, as_sigmoid, as_log_softmax):
        # The docstring completes the sentence about the hazard.
        cure = rule.summary[0].lower() + rule.summary[1:-1]
        for node in analysis.nodes(*rule.subjects):
            if proposed := analysis.rewriter.propose(rule, node):
                patch, match = proposed
                if hazard := _hazard(match, cure, analysis):
                    yield Mitigation.by_patch(hazard, node, patch)


def _hazard(match: Match, cure: str, analysis: RangeAnalysis) -> Hazard | None:
    if "exp" in match.tensors:
        why = _danger(match.node("exp"), analysis)
        return Hazard(HazardKind.EXPONENTIAL, match.node("exp"), why, cure) if why else None
    probabilities = analysis.ranges.get(match.tensors["softmax"])
    why = "it takes the logarithm of probabilities that vanish in float16"
    is_faint = probabilities and probabilities.least < SMALLEST_NORMAL
    return Hazard(HazardKind.UNDERFLOW, match.nodes[0], why, cure) if is_faint else None


def _danger(exp: Node, analysis: RangeAnalysis) -> str:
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
