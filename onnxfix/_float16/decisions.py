"""Decisions: results that the least change of a float can change outright, such as a comparison or an index.

Rounding tips near ties, in any model. The rounding run therefore takes each decision from the exact run, and it is a
fault only if rounding did more than tip a tie.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from onnxfix._evaluate.evaluator import Feed
from onnxfix._float16.kernels import is_single
from onnxfix._graph.ir import Node
from onnxfix._graph.op_classes import COMPARISONS, DECIDING, ROUNDING

# TopK's values follow their input smoothly.
_FLOAT_DECISIONS = (DECIDING - {"TopK"}) | {"DynamicQuantizeLinear"}
_TO_WHOLE_NUMBERS = ROUNDING | {"Cast"}
_COMPARISONS = COMPARISONS | {"Sign"}
# From here on, float16 has no fractions.
_NO_FRACTIONS = 1024
# Near ties are rare. If more results than this share change, they were none.
_TIE_SHARE = 0.05
# Near ties are counted with the rounding error magnified up to this many times, to either side.
MAGNIFICATIONS = (1, -1, 4, -4, 16, -16, 64, -64)
# One decision, such as a classifier's, can change once to each side. More than twice that is a tie in 3% of the runs.
_MOST_CHANGES = 4


def is_decision(node: Node, result: Any) -> bool:
    return node.op in _FLOAT_DECISIONS or (isinstance(result, np.ndarray) and result.dtype.kind in "biu")


def is_no_tie(node: Node, operand: Any, exact: Any, rounded: Any) -> bool:
    """Whether a decision that changed, on operands that are close, is a fault."""
    if node.op in _COMPARISONS or (node.op == "Cast" and exact.dtype == bool):
        return bool(np.mean(exact != rounded) > _TIE_SHARE)
    if node.op in _TO_WHOLE_NUMBERS and is_single(operand):
        tipped = operand[exact != rounded]
        are_counts = np.mean(tipped == np.round(tipped)) > 0.5
        return bool(are_counts or np.any(np.abs(tipped) >= _NO_FRACTIONS))
    return False


def magnified(exact: Feed, rounded: Feed, factor: int) -> Feed:
    """The operands, with their rounding error that many times as large."""

    def moved(name: str) -> Any:
        value = exact[name]
        if not is_single(value) or rounded[name].shape != value.shape:
            return value
        return np.asarray(value + np.nan_to_num(rounded[name] - value, posinf=0, neginf=0) * np.float32(factor))

    return {name: moved(name) for name in exact}


def changes(node: Node, exact: Feed, other: Feed) -> float:
    """How many of the node's decisions are not the same in these two sets of results."""
    count = 0.0
    for name, result in exact.items():
        if isinstance(result, np.ndarray) and is_decision(node, result):
            count += np.count_nonzero(result != other[name]) if result.shape == other[name].shape else math.inf
    return count


def is_often_tipped(changes_to_both_sides: float) -> bool:
    """Given the changes at the largest magnification. A tie at the real error is too rare to wait for."""
    return changes_to_both_sides > _MOST_CHANGES
