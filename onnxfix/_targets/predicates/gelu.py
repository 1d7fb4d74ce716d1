"""The Erf of a Gelu that an exporter has spelled out."""

from __future__ import annotations

from onnxfix._graph.patterns import Pattern
from onnxfix._targets.predicates.registry import predicate
from onnxfix._targets.subject import Subject

_GATE = Pattern.parse("Add(Erf((Div | Mul)(_, constant(_))), 1)")


@predicate()
def erf_outside_a_gelu(node: Subject) -> bool:
    """Anything but 1 + Erf(x / constant), which a runtime fuses into a Gelu."""
    readers = node.index.readers(node.node.result)
    return not (readers and all(any(_GATE.matches(each, node.facts, node.index.producer)) for each in readers))
