"""How likely a node is to be the one at fault. This only decides the order of the runs, never what is found."""

from __future__ import annotations

import collections
import re
from collections.abc import Container, Hashable, Mapping, Sequence

from onnxfix._graph import dtypes
from onnxfix._graph.facts import Fact
from onnxfix._graph.ir import Node
from onnxfix._graph.op_classes import operators

# What a runtime implements first, and nearly every model tests.
_BASIC = operators("Add Exp Identity Mul Neg Relu Reshape Sigmoid Sub Tanh")
# What is left of the weight of a node that is basic, whose operator has worked, and whose very form has.
_IF_BASIC = 0.05
_IF_OPERATOR_WORKS = 0.5
_IF_FORM_WORKS = 0.5
_SETTING_ELEMENTS = 16


def own_form(node: Node, facts: Mapping[str, Fact]) -> Hashable:
    """Equal for nodes that differ only in names and weights."""
    operands = []
    for name in (*node.inputs, *node.outputs):
        fact = facts[name]
        setting = fact.tensor.key if fact.tensor and fact.tensor.size <= _SETTING_ELEMENTS else None
        operands.append((fact.declaration().key, fact.stored, setting))
    bodies = tuple(tuple(own_form(inner, facts) for inner in body.nodes) for body in node.bodies.values())
    plain = node.with_attrs(**dict.fromkeys(node.bodies)) if bodies else node
    return node.kind, node.opset, plain.attrs_key, bodies, tuple(operands)


def named_in(said: str, nodes: Sequence[Node]) -> list[Node]:
    """The nodes that a runtime's message names, or else those whose operator it names."""
    words = {*re.findall(r"[\w/.:~-]*\w", said), *re.findall(r"\w+", said)}
    return [node for node in nodes if node.name in words] or [node for node in nodes if node.op in words]


def is_basic(node: Node, facts: Mapping[str, Fact]) -> bool:
    return node.kind in _BASIC and facts[node.result].dtype == dtypes.FLOAT


def weights(
    nodes: Sequence[Node], facts: Mapping[str, Fact], working_kinds: Container[str], has_worked: Container[Node]
) -> dict[Node, float]:
    """The nodes of one operator share one weight. It is less where the operator is basic, or has been seen to work."""
    counts = collections.Counter(node.kind for node in nodes)
    return {
        node: _IF_BASIC ** is_basic(node, facts)
        * _IF_OPERATOR_WORKS ** (node.kind in working_kinds)
        * _IF_FORM_WORKS ** (node in has_worked)
        / counts[node.kind]
        for node in nodes
    }


def heaviest(weight_of: Mapping[Node, float], share: float) -> list[Node]:
    """The likeliest nodes, whose weights add up to about this share of all. Of equals, the later come first."""
    left = share * sum(weight_of.values())
    group: list[Node] = []
    for node in sorted(reversed(list(weight_of)), key=lambda node: -weight_of[node]):
        if group and weight_of[node] > 1.5 * left:
            break
        group.append(node)
        left -= weight_of[node]
    return group
