"""Lowering and opset conversion, as one pass: choose the opset, run the driver, and say what it did."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from dataclasses import replace

from onnxfix._toolkit.graph import Model, Node
from onnxfix._toolkit.passes import (
    CONVERSION,
    Caveats,
    Context,
    Goal,
    Legalized,
    Outcome,
    Part,
    Patch,
    counted,
    first_few,
    legalize,
    tally,
)
from onnxfix._toolkit.rules import rules
from onnxfix._toolkit.targets import catalogue

from . import element_types, integers

LOWER = "lower"
OPSET = CONVERSION
# Opsets that brought operators which many rules need.
_RICHER_OPSETS = (11, 13)
_WIDELY_READ_OPSET = 17

_Rewrites = Sequence[tuple[Node, Patch]]


def legalize_for_target(model: Model, context: Context) -> Outcome | None:
    """Spell what the target refuses or miscomputes with operators that it takes, using the rules."""
    goal = _goal(model, context)
    minds_types = _is_wanted(LOWER, context) or element_types.NAME in (context.chosen or ())
    minds_types &= element_types.NAME not in context.skipped
    carried = element_types.with_carrier_types(model, context) if minds_types else None
    start = carried or Outcome(model)
    result = _in_best_opset(start.model, goal, context)
    if not result.uniform:
        result = _in_one_opset(result, start.model, goal)
    corrected = None
    if minds_types and not start.blockers:
        result.blockers += integers.broken_conditions(start.model, result.rewrites, context)
        result.blockers += integers.survey_of(result.model, context).large_tables()
        corrected = integers.with_corrections(result.model, context, element_types.NAME)
    if not (carried or corrected or result.rewrites or result.blockers) and result.model.opset == model.opset:
        return None
    return start.then(described(result, model.opset)).then(corrected)


def _is_wanted(name: str, context: Context) -> bool:
    return name not in context.skipped and (context.chosen is None or name in context.chosen)


def may_fuse(context: Context) -> bool:
    """A fusion could undo a rule that the user named."""
    names_a_rule = any(name in (context.options.passes or ()) for name in rules().names)
    return not (context.target.is_specification or names_a_rule)


def _goal(model: Model, context: Context) -> Goal:
    named_rules = [name for name in context.chosen or () if name not in (LOWER, OPSET)]
    local_functions = [f"{function.domain}.{function.name}" for function in model.header.functions]
    goal = Goal(
        opset=model.opset,
        target=context.target,
        allowed_ops=(*context.options.allow_op, *local_functions),
        preferred=named_rules,
        skipped=context.skipped,
        undone=context.undone,
        bounds=context.bounds(model),
    )
    if _is_wanted(LOWER, context):
        return replace(goal, preferred=(*named_rules, *context.target.prefer), fuses=may_fuse(context))
    if not named_rules:
        goal = replace(goal, target=catalogue.resolve(None))
    if not _is_wanted(OPSET, context):
        goal = replace(goal, only=named_rules)
    return goal


def _in_one_opset(mixed: Legalized, start: Model, goal: Goal) -> Legalized:
    """Blocked nodes stay in the old opset. Convert them as they are, or else leave the whole model there."""
    rest = legalize(mixed.model, Goal(mixed.model.opset, catalogue.resolve(None), goal.allowed_ops))
    if rest.uniform:
        return replace(mixed, model=rest.model, rewrites=mixed.rewrites + rest.rewrites, uniform=True)
    unconverted = legalize(start, goal)
    if unconverted.uniform:
        return replace(unconverted, blockers=mixed.blockers)
    return replace(mixed, model=start, rewrites=[], uniform=True)


def _in_best_opset(model: Model, goal: Goal, context: Context) -> Legalized:
    """The opset changes only if the target needs that, or if a rule needs operators from another one."""
    if not _is_wanted(OPSET, context):
        return legalize(model, goal)
    if context.options.opset is not None:
        return legalize(model, replace(goal, opset=int(context.options.opset)))
    target = context.target
    nearest = max(min(model.opset, target.max_opset), target.min_opset)
    best = legalize(model, replace(goal, opset=nearest))
    others = [opset for opset in target.other_opsets if opset < nearest]
    if best.blockers:
        newer = (*target.other_opsets, *_RICHER_OPSETS, min(_WIDELY_READ_OPSET, target.max_opset))
        others += [opset for opset in newer if nearest < opset <= target.max_opset]
    elif all(patch.rule == CONVERSION for _, patch in best.rewrites):
        return best
    for opset in dict.fromkeys(others):
        other = legalize(model, replace(goal, opset=opset))
        if _cost(other) < _cost(best):
            best = other
    return best


def _cost(result: Legalized) -> tuple[int, int, int, int]:
    """An exact result beats a smaller one, and so does one without a stated cost, such as float weights."""
    inexact = sum(1 for _, patch in result.rewrites if patch.conditions)
    costly = sum(1 for _, patch in result.rewrites if patch.costs)
    return len(result.blockers), inexact, costly, sum(1 for _ in result.model.graph.all_nodes())


def described(result: Legalized, old_opset: int) -> Outcome:
    """What the driver did, with a part for each rule."""
    by_rule: dict[str, list[tuple[Node, Patch]]] = collections.defaultdict(list)
    for node, patch in result.rewrites:
        by_rule[patch.rule].append((node, patch))
    converted = by_rule.pop(CONVERSION, [])
    parts = [_part(rule, _rule_summary(rewrites), rewrites) for rule, rewrites in by_rule.items()]
    if converted or old_opset != result.model.opset:
        summary = f"{old_opset} -> {result.model.opset}, {counted(len(converted), 'node')} converted"
        parts.append(_part(OPSET, summary, converted))
    warnings = dict.fromkeys(warning for _, patch in result.rewrites for warning in patch.warnings)
    return Outcome(result.model, warnings=tuple(warnings), blockers=tuple(result.blockers), parts=tuple(parts))


def _rule_summary(rewrites: _Rewrites) -> str:
    new = collections.Counter(node.op for _, patch in rewrites for node in patch.nodes)
    were = tally(node.op for node, _ in rewrites)
    if fused := sum(len(patch.fused) for _, patch in rewrites):
        return f"{counted(fused + len(rewrites), 'node')} -> {tally(new.elements())}"
    became = first_few([op for op, _ in new.most_common()]) or "constants"
    return f"{were} -> {became}"


def _part(name: str, summary: str, rewrites: _Rewrites) -> Part:
    caveats = Caveats(
        conditions={node.result: frozenset(patch.conditions) for node, patch in rewrites if patch.conditions},
        narrowed_to=frozenset(dtype for _, patch in rewrites for dtype in patch.narrowed_to),
        costs=tuple(dict.fromkeys(cost for _, patch in rewrites for cost in patch.costs)),
    )
    return Part(name, summary, frozenset(output for node, _ in rewrites for output in node.outputs), caveats)
