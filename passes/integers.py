"""Integers that outgrow what the target holds: correct what it does in floats, and refuse what no rewrite helps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnxfix._toolkit.graph import INT64, Model, Node, dtypes
from onnxfix._toolkit.passes import Context, Editor, Outcome, Part, Patch, Rewriter, richer_opsets, tally
from onnxfix._toolkit.precision import CORRECTED, Declared, PrecisionSurvey
from onnxfix._toolkit.rules import Condition, Outputs, Value, applies
from onnxfix._toolkit.targets import Problem

from .lower.math.logic import where_of_integers


def survey_of(model: Model, context: Context) -> PrecisionSurvey:
    return PrecisionSurvey(context.target, model, Declared(context.value_ranges, context.bounds(model)))


def broken_conditions(model: Model, rewrites: Sequence[tuple[Node, Patch]], context: Context) -> Iterator[Problem]:
    """The rewritten nodes whose integers outgrow the type that their rule computes in."""
    survey = survey_of(model, context)
    for condition in Condition:
        if bound := condition.integer_bound:
            nodes = (node for node, patch in rewrites if condition in patch.conditions)
            why = f"the form that {context.target.title} takes is exact only for {condition.value}"
            yield from survey.beyond(nodes, bound, why)


def with_corrections(model: Model, context: Context, name: str) -> Outcome | None:
    """For a target that divides or selects integers as floats, and multiplies and subtracts them exactly."""
    inexact = {node.result for node, _ in survey_of(model, context).correctable()}
    if not inexact:
        return None

    def correct(g: Editor) -> Outputs:
        applies(g.node.result in inexact)
        operands = [g.value(name) for name in g.node.inputs]
        result = where_of_integers(g, operands) if g.node.op == "Where" else _divided(g, *operands)
        g.nodes = [node.with_marks([CORRECTED]) for node in g.nodes]
        return [result]

    rewriter = Rewriter(model, context.bounds(model))
    rewriter.rewrite_each(correct)
    rewritten = rewriter.finish([model.opset, *richer_opsets(model, context.target)])
    if rewritten is None:
        return None
    summary = f"{tally(node.op for node in rewritten.replaced)} -> integer arithmetic that the target does exactly"
    return Outcome(rewritten.model, parts=(Part(name, summary, frozenset(inexact), rewritten.caveats),))


def _divided(g: Editor, a: Value, b: Value) -> Value:
    dtype = a.dtype
    if dtype in dtypes.UNSIGNED:
        g.exact_for(Condition.INTEGERS_BELOW_2_31)
        a = a.cast(INT64)
        b = b.cast(INT64)
    # The first quotient is off by up to 256, and the second by one in either direction.
    quotient = a / b
    quotient = quotient + (a - quotient * b) / b
    sign = g.Sign(a)
    step = sign * g.Sign(b)
    quotient = quotient - step * ((a - quotient * b) * sign < 0).cast(a.dtype)
    quotient = quotient + step * ((a - quotient * b) * sign - g.Abs(b) > -1).cast(a.dtype)
    if g.node.op == "Div":
        return quotient.cast(dtype)
    rest = a - quotient * b
    if not g.operands.get("fmod"):  # A Where would go through floats.
        rest = rest + b * (rest * g.Sign(b) < 0).cast(a.dtype)
    return rest.cast(dtype)
