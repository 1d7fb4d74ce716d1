"""Rewrite the nodes that would fall back to the CPU, with the driver and its rules."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

from onnxfix._toolkit.graph import SUMS_OF_PRODUCTS, Model, Node
from onnxfix._toolkit.passes import CONVERSION, Context, Goal, Legalized, Outcome, Patch, legalize, to_one_opset
from onnxfix._toolkit.rules import Condition
from onnxfix._toolkit.targets import fallbacks, partitions, problems, without_cpu

from ..integers import survey_of
from ..legalize import described, may_fuse
from .int32 import with_int32_data
from .ranges import SureRanges

# How often a node may get another rule, after one whose result was not worth having.
_TRIES = 4


def keep_on_accelerator(model: Model, context: Context) -> Outcome | None:
    """Rewrite nodes that the target would leave to the CPU, where an exact form keeps them on its accelerator.

    It tries int32 for int64 data, the rules, and the target's other opsets.
    """
    if not fallbacks(context.target, model):
        return None
    best = min(_candidates(model, context), key=lambda outcome: _cost(outcome, context))
    return best if best.parts else None


def _candidates(model: Model, context: Context) -> Iterator[Outcome]:
    target = context.target
    opsets = [model.opset]
    if context.options.opset is None and CONVERSION not in context.skipped:
        opsets += [opset for opset in target.other_opsets if target.min_opset <= opset <= target.max_opset]
    yield Outcome(model)
    for start in filter(None, (Outcome(model), with_int32_data(model, context))):
        ranges = functools.cache(functools.partial(SureRanges, start.model, context))
        for opset in dict.fromkeys(opsets):
            if result := _in_opset(start.model, opset, context, ranges):
                # In the model's own opset, only the nodes that were just written have been converted.
                rewrites = [each for each in result.rewrites if each[1].rule != CONVERSION or opset != model.opset]
                yield start.then(described(replace(result, blockers=[], rewrites=rewrites), model.opset))


def _in_opset(model: Model, opset: int, context: Context, ranges: Callable[[], SureRanges]) -> Legalized | None:
    """A node that no rule helps stays, and is no blocker."""
    undone = {tensor: dict(rules) for tensor, rules in context.undone.items()}
    goal = Goal(
        opset,
        without_cpu(context.target),
        context.options.allow_op,
        skipped=context.skipped,
        undone=undone,
        bounds=context.bounds(model),
        fuses=may_fuse(context),
    )
    for attempt in range(_TRIES + 1):
        result = legalize(model, goal)
        if not result.uniform:
            rest = to_one_opset(result.model, [opset])
            if not rest.uniform:
                return None
            result = replace(rest, rewrites=result.rewrites + rest.rewrites)
        unwanted = [(node, patch) for node, patch in result.rewrites if not _is_worth_having(node, patch, ranges)]
        if not unwanted:
            return result
        for node, patch in unwanted:
            undone.setdefault(node.result, {})[patch.rule] = "it is not worth its price"
        if attempt == _TRIES - 1:
            goal = replace(goal, skipped={*goal.skipped, *(patch.rule for _, patch in unwanted)})
    return None


def _is_worth_having(node: Node, patch: Patch, ranges: Callable[[], SureRanges]) -> bool:
    """The node is right on the CPU, so its rewrite may give up neither values nor digits, and must not be costly."""
    # In a sum of products, a value that is not finite spoils the result anyway.
    is_sum = node.op in SUMS_OF_PRODUCTS or node.op.endswith("Attention")
    bounds = [each.integer_bound for each in patch.conditions if not (each is Condition.FINITE and is_sum)]
    is_exact = all(bound and ranges().fit(node, (*node.inputs, *node.outputs), bound) for bound in bounds)
    return is_exact and not patch.costs and not patch.narrowed_to


def _cost(outcome: Outcome, context: Context) -> tuple[int, ...]:
    """Fewer nodes are no reason to change a model whose placement stays as it was."""
    model = outcome.model
    survey = survey_of(model, context)
    objections = [*problems(context.target, model, context.options.allow_op), *survey.integer_problems()]
    on_cpu = {problem.tensor for problem in fallbacks(context.target, model)}
    placement = len(on_cpu), partitions(model, on_cpu)
    changes = len(outcome.warnings), bool(outcome.parts), len(model.graph.index.nodes)
    return len(objections) + len(survey.correctable()), *placement, *changes
