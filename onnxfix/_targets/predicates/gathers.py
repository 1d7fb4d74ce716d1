"""Predicates on several Gathers from one tensor."""

from __future__ import annotations

from onnxfix._graph.op_classes import RESHAPES
from onnxfix._targets.predicates.registry import predicate
from onnxfix._targets.subject import Subject


@predicate()
def gathered_twice(node: Subject) -> bool:
    """Another Gather or GatherND reads the same data with other indices, also by way of Reshapes."""
    data, indices = node.node.inputs
    views = [node.index.source(data, RESHAPES)]
    for view in views:
        for reader in (each for each in node.index.readers(view) if each.inputs[0] == view):
            if reader.kind in ("Gather", "GatherND") and reader.inputs[1] != indices:
                return True
            if reader.kind in RESHAPES:
                views.append(reader.result)
    return False
