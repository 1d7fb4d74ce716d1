"""Rewrite the nodes that would fall back to the CPU, with the driver and its rules."""

from __future__ import annotations

from dataclasses import replace

from onnxfix._toolkit.graph import Model, Node
from onnxfix._toolkit.passes import CONVERSION, Context, Goal, Legalized, Outcome, Patch, legalize
from onnxfix._toolkit.targets import fallbacks, partitions, problems, without_cpu

from .. import integers
from ..legalize import described, in_one_opset, may_fuse

# How often a node may get another rule, after one whose result was not worth having.
_TRIES = 4


def keep_on_accelerator(model: Model, context: Context) -> Outcome | None:
    """Rewrite nodes that the target would leave to the CPU, where an exact form keeps them on its accelerator."""
    target = context.target
    if not fallbacks(target, model):
        return None
    opsets = [model.opset]
    if context.options.opset is None and CONVERSION not in context.skipped:
        opsets += [opset for opset in target.other_opsets if target.min_opset <= opset <= target.max_opset]
    best = Legalized(model, [], [], uniform=True)
    lowest = _cost(best, context)
    for opset in dict.fromkeys(opsets):
        result = _in_opset(model, opset, context)
        if result and (cost := _cost(result, context)) < lowest:
            best = result
            lowest = cost
    return None if best.model is model else described(replace(best, blockers=[]), model.opset)


def _in_opset(model: Model, opset: int, context: Context) -> Legalized | None:
    """A node that no rule helps stays, and is no blocker."""
    undone = {tensor: dict(rules) for tensor, rules in context.undone.items()}
    accelerator = without_cpu(context.target)
    allowed = context.options.allow_op
    goal = Goal(opset, accelerator, allowed, skipped=context.skipped, undone=undone, bounds=context.bounds(model))
    goal = replace(goal, fuses=may_fuse(context))
    for attempt in range(_TRIES + 1):
        result = legalize(model, goal)
        if not result.uniform:
            result = in_one_opset(result, model, goal)
        unwanted = _unwanted(model, result, context)
        if not unwanted:
            return result
        for node, patch in unwanted:
            undone.setdefault(node.result, {})[patch.rule] = "it is not worth its price"
        if attempt == _TRIES - 1:
            goal = replace(goal, skipped={*goal.skipped, *(patch.rule for _, patch in unwanted)})
    return None


def _unwanted(model: Model, result: Legalized, context: Context) -> list[tuple[Node, Patch]]:
    """The node is right on the CPU, so its rewrite may give up neither values nor digits, and must not be costly."""
    too_large = {problem.tensor for problem in integers.broken_conditions(model, result.rewrites, context)}
    return [
        (node, patch)
        for node, patch in result.rewrites
        if patch.costs
        or patch.narrowed_to
        or node.result in too_large
        or not all(condition.integer_bound for condition in patch.conditions)
    ]


def _cost(result: Legalized, context: Context) -> tuple[int, ...]:
    model = result.model
    on_cpu = {problem.tensor for problem in fallbacks(context.target, model)}
    objections = sum(1 for _ in problems(context.target, model, context.options.allow_op))
    return objections, len(on_cpu), partitions(model, on_cpu), len(model.graph.index.nodes)
