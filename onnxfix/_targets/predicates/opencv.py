"""Predicates on the runs of quantized nodes that OpenCV makes int8 layers of."""

from __future__ import annotations

import numpy as np

from onnxfix._graph.patterns import Pattern
from onnxfix._targets.predicates.registry import predicate
from onnxfix._targets.subject import Subject

_OPERAND = "DequantizeLinear(bytes, scale, ...)"
_INT8_LAYER = Pattern.parse(
    f"""QuantizeLinear((Add | Mul | Sum)(..., {_OPERAND}, ...) | Relu((Add | Mul | Sum)(..., {_OPERAND}, ...))
    | (Conv | MatMul | Sigmoid)({_OPERAND}, ...), own_scale, ...)"""
)
_WITH_A_BIAS = Pattern.parse(
    """QuantizeLinear(Conv(DequantizeLinear(_, constant(data), ...), DequantizeLinear(_, constant(weights), ...),
    DequantizeLinear(_, constant(bias), ...)), ...)"""
)


@predicate(is_fused=True)
def unlike_quantizers(node: Subject) -> bool:
    """A QuantizeLinear ends a quantized layer whose data and result differ in type, or have several scales."""
    return any(
        node.facts[match.tensors["bytes"]].dtype != node.output().dtype
        or any(node.facts[match.tensors[name]].shape not in ((), (1,)) for name in ("scale", "own_scale"))
        for match in node.matches(_INT8_LAYER)
    )


@predicate(is_fused=True)
def bias_of_another_scale(node: Subject) -> bool:
    """A QuantizeLinear ends a quantized Conv whose bias does not have the product of the other two scales."""
    for match in node.matches(_WITH_A_BIAS):
        scales = [node.facts[match.tensors[name]].tensor for name in ("data", "weights", "bias")]
        data, weights, bias = (scale.array.ravel() for scale in scales if scale)
        sizes = {weights.size, bias.size} - {1}
        if data.size > 1 or len(sizes) > 1 or not np.allclose(data * weights, bias, rtol=1e-5, atol=0):
            return True
    return False


@predicate(is_fused=True)
def floats_behind_a_quantizer(node: Subject) -> bool:
    """The way back along first inputs meets a QuantizeLinear, and the first reader is no QuantizeLinear."""
    if [reader.kind for reader in node.index.readers(node.node.result)][:1] == ["QuantizeLinear"]:
        return False
    producer = node.index.producer(node.node.inputs[0])
    while producer and producer.inputs and producer.kind != "QuantizeLinear":
        producer = node.index.producer(producer.inputs[0])
    return producer is not None and producer.kind == "QuantizeLinear"
