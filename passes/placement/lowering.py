"""Rewrite the nodes that would fall back to the CPU, with the driver and its rules."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import NamedTuple

from onnxfix._toolkit.graph import SUMS_OF_PRODUCTS, Model, Node, facts_of
from onnxfix._toolkit.passes import CONVERSION, Context, Goal, Legalized, Outcome, Patch, legalize, to_one_opset
from onnxfix._toolkit.rules import Condition, rules
from onnxfix._toolkit.targets import fallbacks, partitions, problems, without_cpu

from ..integers import survey_of
from ..legalize import described, may_fuse
from .int32 import with_int32_data
from .ranges import SureRanges

# How often a node may get another rule, after one whose result was not worth having.
_TRIES = 4
# Up to this many nodes of one form are each searched for.
_FEW = 3


class _Rank(NamedTuple):
    """What makes one result worse than another, the weightiest first. Of equals, the earlier stays."""

    faults: int
    on_cpu: int
    partitions: int
    retyped_ports: int
    lowered_nodes: int


class _Attempted(NamedTuple):
    start: Outcome
    outcome: Outcome
    cost: _Rank


def keep_on_accelerator(model: Model, context: Context) -> Outcome | None:
    """Rewrite nodes that the target would leave to the CPU, where an exact form keeps them on its accelerator.

    It tries int32 for int64 data, the rules, and the target's other opsets.
    """
    if not fallbacks(context.target, model):
        return None
    unchanged = Outcome(model)
    starts = [each for each in (unchanged, with_int32_data(model, context)) if each]
    best = _Attempted(unchanged, unchanged, _cost(unchanged, context))
    for opset in _opsets(model, context):
        hopeless: set[Hashable] = set()
        candidates = (_lowered(start, opset, context, hopeless) for start in starts)
        best = min((best, *filter(None, candidates)), key=lambda candidate: candidate.cost)
        # Another opset may have a kernel for what was lowered here.
        if not (best.cost.on_cpu or best.cost.lowered_nodes):
            break
        if best.start is not unchanged:  # Then int32 is the better start in the other opsets too.
            starts = [best.start]
    return best.outcome if best.outcome.parts else None


def _opsets(model: Model, context: Context) -> list[int]:
    target = context.target
    if context.options.opset is not None or CONVERSION in context.skipped:
        return [model.opset]
    others = (opset for opset in target.other_opsets if target.min_opset <= opset <= target.max_opset)
    return list(dict.fromkeys([model.opset, *others]))


def _lowered(start: Outcome, opset: int, context: Context, hopeless: set[Hashable]) -> _Attempted | None:
    model = start.model
    result = _in_opset(model, opset, context, hopeless)
    if result is None:
        return None
    # In the model's own opset, only the nodes that were just written have been converted.
    rewrites = [each for each in result.rewrites if each[1].rule != CONVERSION or opset != model.opset]
    outcome = start.then(described(replace(result, blockers=[], rewrites=rewrites), model.opset))
    lowered = sum(len(patch.nodes) for _, patch in rewrites if patch.rule != CONVERSION and not patch.fused)
    return _Attempted(start, outcome, _cost(outcome, context, lowered))


def _in_opset(model: Model, opset: int, context: Context, hopeless: set[Hashable]) -> Legalized | None:
    """A node that no rule helps stays, and is no blocker. `hopeless` gathers the forms of those in this opset."""
    ranges = functools.cache(functools.partial(SureRanges, model, context))
    goal = Goal(
        opset,
        without_cpu(context.target),
        context.options.allow_op,
        skipped=context.skipped,
        bounds=context.bounds(model),
        fuses=may_fuse(context),
    )
    forms = _by_form(model, context)
    undone = {tensor: dict(failures) for tensor, failures in context.undone.items()}
    every_rule = dict.fromkeys(rules().names, "no rule helps its form")
    for attempt in range(_TRIES + 1):
        # A search that fails is the slowest, so at first one node of each form is tried for all.
        waiting = [] if attempt else [form for form, nodes in forms.items() if len(nodes) > _FEW]
        left_out = [node for form in hopeless for node in forms.get(form, ())]
        left_out += (node for form in waiting for node in forms[form][1:])
        result = legalize(model, replace(goal, undone=undone | {node.result: every_rule for node in left_out}))
        blocked = {each.tensor for each in result.blockers} - undone.keys()
        for form, nodes in forms.items():
            if blocked.issuperset(node.result for node in nodes):
                hopeless.add(form)
        if not result.uniform:
            rest = to_one_opset(result.model, [opset])
            if not rest.uniform:
                return None
            result = replace(rest, rewrites=result.rewrites + rest.rewrites)
        unwanted = [(node, patch) for node, patch in result.rewrites if not _is_worth_having(node, patch, ranges)]
        if not unwanted and hopeless.issuperset(waiting):
            return result
        for node, patch in unwanted:
            undone.setdefault(node.result, {})[patch.rule] = "it is not worth its price"
        if attempt == _TRIES - 1:
            goal = replace(goal, skipped={*goal.skipped, *(patch.rule for _, patch in unwanted)})
    return None


def _by_form(model: Model, context: Context) -> dict[Hashable, list[Node]]:
    """The nodes that fall back, in groups that differ only in their sizes and constants."""
    facts = facts_of(model)
    on_cpu = {problem.tensor for problem in fallbacks(context.target, model)}
    forms: dict[Hashable, list[Node]] = {}
    for node in model.graph.index.nodes:
        if node.result in on_cpu:
            inputs = (facts[name] for name in node.inputs)
            operands = tuple((each.dtype, each.rank, each.stored, each.static_shape is None) for each in inputs)
            forms.setdefault((node.kind, node.attrs_key, operands), []).append(node)
    return forms


def _is_worth_having(node: Node, patch: Patch, ranges: Callable[[], SureRanges]) -> bool:
    """The node is right on the CPU, so its rewrite may give up neither values nor digits, and must not be costly."""
    # In a sum of products, a value that is not finite spoils the result anyway.
    is_sum = node.op in SUMS_OF_PRODUCTS or node.op.endswith("Attention")
    bounds = [each.integer_bound for each in patch.conditions if not (each is Condition.FINITE and is_sum)]
    is_exact = all(bound and ranges().fit(node, (*node.inputs, *node.outputs), bound) for bound in bounds)
    return is_exact and not patch.costs and not patch.narrowed_to


def _cost(outcome: Outcome, context: Context, lowered_nodes: int = 0) -> _Rank:
    model = outcome.model
    survey = survey_of(model, context)
    objections = [*problems(context.target, model, context.options.allow_op), *survey.integer_problems()]
    on_cpu = {problem.tensor for problem in fallbacks(context.target, model)}
    faults = len(objections) + len(survey.correctable())
    return _Rank(faults, len(on_cpu), partitions(model, on_cpu), len(outcome.warnings), lowered_nodes)
