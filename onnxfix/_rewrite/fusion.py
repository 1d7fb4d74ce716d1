"""Fusions: the driver's step that turns several nodes into one operator, where the target takes that operator."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from onnxfix._graph import schemas
from onnxfix._graph.ir import Graph, Node
from onnxfix._rewrite.declining import Declined
from onnxfix._rewrite.patch import Goal, Patch
from onnxfix._rewrite.registry import Rule, rules
from onnxfix._rewrite.search import Search


def fusions_in(graph: Graph, goal: Goal, search_for: Callable[[Node], Search]) -> dict[Node, Patch]:
    """By the last node of each run that is fused: its patch. The search goes backwards, so the longest run wins."""
    wanted = [rule for rule in rules().fusions if _is_wanted(rule, goal)]
    present = {node.kind for node in graph.nodes} if wanted else set()
    wanted = [rule for rule in wanted if rule.pattern and rule.pattern.may_fit(present)]
    found: dict[Node, Patch] = {}
    gone: set[Node] = set()
    for node in reversed(graph.nodes) if wanted else ():
        if node not in gone:
            attempts = (_fused(graph, rule, search_for(node)) for rule in wanted if rule.is_for(node.kind))
            if patch := next(filter(None, attempts), None):
                found[node] = patch
                gone.update(patch.fused)
    return found


def _fused(graph: Graph, rule: Rule, search: Search) -> Patch | None:
    for run in _closed_runs(graph, rule, search):
        try:
            with search.index.attempt():
                patch = search.start_with(rule)
                read = {name for node in patch.nodes for name in node.inputs}
                # The rule may have declined this match and taken another.
                if any(node.result in read for node in run):
                    raise Declined
        except Declined:
            continue
        patch.fused = run
        return patch
    return None


def _closed_runs(graph: Graph, rule: Rule, search: Search) -> Iterator[list[Node]]:
    """The nodes before the last of each match, if nothing else needs them. Otherwise the work would be done twice."""
    assert rule.pattern
    index = graph.index
    for match in rule.pattern.matches(search.subject, search.space.facts, index.producer):
        nodes = set(match.nodes)
        inner = sorted(nodes - {search.subject}, key=index.position)
        if all(not index.is_output(node.result) and nodes.issuperset(index.readers(node.result)) for node in inner):
            yield inner


def _is_wanted(rule: Rule, goal: Goal) -> bool:
    """Not where the goal lacks the fused operator altogether, or asks to have it spelled out."""
    operators = goal.target.operators
    exists = schemas.find(rule.into, goal.opset) and (operators is None or rule.into in operators)
    if not exists or any(lowering.name in goal.preferred for lowering in rules().lowerings_for(rule.into)):
        return False
    return goal.fuses or rule.name in goal.preferred
