"""Whether the conditions of a restriction hold for a node."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from onnxfix._graph.facts import Fact
from onnxfix._graph.index import GraphIndex
from onnxfix._graph.ir import Node
from onnxfix._graph.patterns import Pattern
from onnxfix._targets.expressions import Expression
from onnxfix._targets.predicates.registry import predicates
from onnxfix._targets.subject import Subject
from onnxfix._targets.target import Restriction

# The keys whose value is a Pattern.
OF_SEVERAL_NODES = ("fed_by", "pattern")


def is_fused(restriction: Restriction) -> bool:
    """Whether it depends on the nodes before the one that it objects to."""
    form = restriction.conditions.get("form")
    return any(key in restriction.conditions for key in OF_SEVERAL_NODES) or bool(form and predicates()[form].is_fused)


def hold(node: Subject, restriction: Restriction) -> bool:
    for key, wanted in restriction.conditions.items():
        if key in _ON_THE_NODE and not _ON_THE_NODE[key](node, wanted):
            return False
        if key in OF_SEVERAL_NODES and not _is_matched(node, wanted, restriction.conditions):
            return False
        if key in _ON_TENSORS and not _ON_TENSORS[key](_tensors(node, restriction), wanted):
            return False
    return True


def type_at_fault(node: Subject, restriction: Restriction) -> int:
    types = restriction.conditions.get("types", ())
    return next((fact.dtype for fact in _tensors(node, restriction) if fact.dtype in types), 0)


def computed(node: Subject, restriction: Restriction) -> tuple[str, ...]:
    """The tensors that would have to be constants."""
    return _computed(node, restriction.conditions.get("computed", ()))


def _computed(node: Subject, names: Sequence[str]) -> tuple[str, ...]:
    return tuple(node.tensor_name(name) for name in names if (fact := node.fact(name)) and not fact.stored)


def _tensors(node: Subject, restriction: Restriction) -> list[Fact]:
    operand = restriction.conditions.get("operand")
    if operand == "*":
        return [node.facts[name] for name in (*node.node.inputs, *node.node.outputs) if name]
    fact = node.fact(operand) if operand else node.input(0)
    return [fact] if fact else []


def _known_values(node: Subject, name: str) -> list[Any]:
    return [] if node.is_unknown(name) else node.entries(name) or []


def _is(node: Subject, wanted: Mapping[str, Sequence[Any]]) -> bool:
    return all(any(value in wanted[name] for value in _known_values(node, name)) for name in wanted)


def _is_not(node: Subject, wanted: Mapping[str, Sequence[Any]]) -> bool:
    return all(
        node.is_unknown(name) or any(value not in wanted[name] for value in _known_values(node, name))
        for name in wanted
    )


def _is_matched(node: Subject, pattern: Pattern, conditions: Mapping[str, Any]) -> bool:
    return any(
        all(_ON_THE_RUN[key](node, match.nodes[1:], conditions[key]) for key in conditions if key in _ON_THE_RUN)
        for match in node.matches(pattern)
    )


def _holds_for_a_feeder(node: Subject, before: Sequence[Node], expressions: Mapping[str, Expression]) -> bool:
    subjects = (Subject(each, node.facts, node.index) for each in before if each.kind in expressions)
    return any(expressions[subject.node.kind].holds(subject) for subject in subjects)


def _is_tangled(node: Subject, before: Sequence[Node]) -> bool:
    """Whether the run is more than a function of one tensor, with one result."""
    run = (node.node, *before)
    inner = {name for each in before for name in each.outputs if name}
    sources = {name for each in run for name in each.inputs if name and not node.facts[name].stored} - inner
    return len(sources) > 1 or any(_is_read_elsewhere(name, run, node.index) for name in inner)


def _is_read_elsewhere(name: str, run: Sequence[Node], index: GraphIndex) -> bool:
    # Readers are counted, since a rewrite may have put other nodes in their places.
    return index.is_output(name) or len(index.readers(name)) > sum(name in each.inputs for each in run)


# These look at the nodes that `fed_by` or `pattern` matched.
_ON_THE_RUN: dict[str, Callable[[Subject, Sequence[Node], Any], bool]] = {
    "tangled": lambda node, before, wanted: _is_tangled(node, before) == wanted,
    "feeder_when": _holds_for_a_feeder,
}
_ON_THE_NODE: dict[str, Callable[[Subject, Any], bool]] = {
    "is": _is,
    "is_not": _is_not,
    "computed": lambda node, names: bool(_computed(node, names)),
    "given": lambda node, names: any(map(node.given, names)),
    "omitted": lambda node, names: not all(map(node.given, names)),
    "opsets": lambda node, bounds: bounds[0] <= node.node.opset <= bounds[1],
    "extra_outputs": lambda node, wanted: any(node.node.outputs[1:]) == wanted,
    "first_output_read": lambda node, wanted: node.index.is_read(node.node.outputs[0]) == wanted,
    "inside": lambda node, ops: any(node.index.is_inside(node.node, op) for op in ops),
    "form": lambda node, name: predicates()[name].holds(node),
    "when": lambda node, expression: expression.holds(node),
}
# These look at the tensors that `operand` names.
_ON_TENSORS: dict[str, Callable[[list[Fact], Any], bool]] = {
    "types": lambda facts, types: any(fact.dtype in types for fact in facts),
    "rank_outside": lambda facts, bounds: any(
        fact.rank is not None and not bounds[0] <= fact.rank <= bounds[1] for fact in facts
    ),
    "dynamic": lambda facts, wanted: any(fact.static_shape is None for fact in facts) == wanted,
}
