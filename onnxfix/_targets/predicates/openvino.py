"""Predicates that OpenVINO's restrictions need. It fuses nodes also across Reshapes and negations."""

from __future__ import annotations

from onnxfix._graph.edits import read_names
from onnxfix._graph.op_classes import RESHAPES
from onnxfix._targets.predicates.registry import predicate
from onnxfix._targets.predicates.wiring import source_of
from onnxfix._targets.subject import Subject


@predicate(is_fused=True)
def as_many_heads_as_queries(node: Subject) -> bool:
    """The first factor comes from a Softmax of four axes, whose second and third have the same static size above 1."""
    source = source_of(node, node.node.inputs[0], RESHAPES | {"Mul", "Neg"})
    if source is None or source.node.kind != "Softmax" or source.output().rank != 4:
        return False
    _, heads, queries, _ = source.output().shape or ()
    return isinstance(heads, int) and heads == queries and heads > 1


@predicate(is_fused=True)
def weights_scaled_along_the_sum(node: Subject) -> bool:
    """The second factor is a quantized matrix with a scale for each term of the product's sums."""
    is_transposed = bool(node.get("transB"))
    source = source_of(node, node.node.inputs[1], RESHAPES)
    if source and source.node.kind == "Transpose":
        is_transposed = not is_transposed
        source = source_of(node, source.node.inputs[0], RESHAPES)
    if source is None or source.node.kind != "DequantizeLinear" or not source.input(0).stored:
        return False
    has_many_scales = source.input(1).rank == 1 and source.input(1).shape != (1,)
    return has_many_scales and source.input(0).rank == 2 and source.get("axis", 1) % 2 == int(is_transposed)


@predicate()
def body_reads_more_or_less(node: Subject) -> bool:
    """The body of a Scan reads a constant, a tensor from outside, or not each of its own inputs."""
    body = node.node.attrs["body"]
    return bool(body.free_names or body.constants) or not read_names(body) >= set(body.input_names)


@predicate()
def inverse_is_unread(node: Subject) -> bool:
    """Nothing reads the third result of a Unique."""
    return not any(name and node.index.is_read(name) for name in node.node.outputs[2:3])
