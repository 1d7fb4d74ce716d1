"""Predicates on how quantized tensors are read."""

from __future__ import annotations

from onnxfix._graph.op_classes import QUANTIZED_WEIGHTS
from onnxfix._targets.predicates.registry import predicate
from onnxfix._targets.subject import Subject


@predicate()
def quantized_beyond_products(node: Subject) -> bool:
    """A DynamicQuantizeLinear whose results do more than feed integer products and scale them.

    Behind a product, a tie that is rounded the other way is no more than one that the last bit of the input tips.
    """
    for position, name in enumerate(node.node.outputs):
        allowed = {*QUANTIZED_WEIGHTS, "Mul"} if position == 1 else QUANTIZED_WEIGHTS
        if name and (node.index.is_output(name) or any(each.kind not in allowed for each in node.index.readers(name))):
            return True
    return False
