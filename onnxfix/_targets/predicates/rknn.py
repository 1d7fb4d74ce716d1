"""Predicates that RKNN's restrictions need, and that a `when` cannot state."""

from __future__ import annotations

from onnxfix._targets.predicates.registry import predicate
from onnxfix._targets.subject import Subject


@predicate()
def writes_an_output(node: Subject) -> bool:
    """The result is an output of the model."""
    return node.index.is_output(node.node.result)


@predicate()
def beside_a_recurrent_layer(node: Subject) -> bool:
    """An LSTM or GRU reads the first input too."""
    return any(reader.kind in ("GRU", "LSTM") for reader in node.index.readers(node.node.inputs[0]))
