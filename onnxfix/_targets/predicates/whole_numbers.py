"""A predicate for a runtime that holds every tensor as floats, so that its Cast changes no value."""

from __future__ import annotations

import numpy as np

from onnxfix._graph import dtypes
from onnxfix._graph.op_classes import REARRANGE, ROUNDING
from onnxfix._targets.predicates.registry import predicate
from onnxfix._targets.predicates.values import WHOLE
from onnxfix._targets.subject import Subject

_ROUNDING = ROUNDING | {"Sign"}
# Given whole numbers in their first inputs, or in all, these give whole numbers.
_KEEPING_FIRST = REARRANGE | {"Abs", "Cast", "Neg", "ReduceMax", "ReduceMin", "ReduceSum", "Relu"}
_KEEPING_ALL = frozenset({"Add", "Clip", "Concat", "MatMul", "Max", "Min", "Mod", "Mul", "Sub", "Where"})
_DEEPEST = 12


def _is_whole(node: Subject, name: str, depth: int = 0) -> bool:
    fact = node.facts[name]
    if fact.dtype and not dtypes.is_floating(fact.dtype):
        return True
    if fact.tensor:
        return bool(np.all(fact.tensor.array == np.trunc(fact.tensor.array)))
    producer = node.index.producer(name)
    if producer is None or depth == _DEEPEST:
        return False
    if producer.kind in _KEEPING_FIRST | _KEEPING_ALL:
        inputs = producer.inputs[:1] if producer.kind in _KEEPING_FIRST else producer.inputs
        return all(_is_whole(node, each, depth + 1) for each in inputs if each)
    return producer.kind in _ROUNDING


@predicate()
def cast_of_fractions(node: Subject) -> bool:
    """To an integer type, from floats that are not known to be whole."""
    is_to_integers = node.output().dtype in dtypes.INTEGERS
    return is_to_integers and WHOLE not in node.node.marks and not _is_whole(node, node.node.inputs[0])
