"""What a target allows among shape tensors.

TensorRT works them out on the host, with fewer operators and types than it has for data.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from onnxfix._graph import dtypes
from onnxfix._graph.facts import Fact
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Model, Node
from onnxfix._graph.op_classes import SHAPE_READERS
from onnxfix._graph.shape_tensors import deciding_shapes, from_shapes, value_sources
from onnxfix._targets.target import Target

_ADVICE = "Compute this size from Shape with integer arithmetic, or make it static."


def size_inputs(model: Model) -> list[str]:
    """The model's inputs whose values are sizes."""
    short = [port for port in model.graph.inputs if port.fact.static_shape is not None and (port.fact.rank or 0) <= 1]
    names = [port.name for port in short if port.fact.dtype in dtypes.INTEGERS]
    sizes = deciding_shapes(model.graph, facts_of(model)) if names else set()
    return [name for name in names if name in sizes]


def tensor_fault(target: Target, fact: Fact) -> str:
    """Why a size cannot be computed from such a tensor, or "" if it can."""
    if target.size_types and fact.dtype and fact.dtype not in target.size_types:
        return f"cannot compute a size with {dtypes.name(fact.dtype)} values"
    if target.size_max_rank and (fact.rank or 0) > target.size_max_rank:
        return f"computes sizes only with tensors of rank {target.size_max_rank} or less"
    return ""


def takes_operator(target: Target, op: str) -> bool:
    is_listed = target.size_operators is None or op in target.size_operators
    return is_listed and op not in target.size_refused_operators


def _node_fault(target: Target, node: Node, facts: Mapping[str, Fact], needs_static_lengths: bool) -> str:
    if not takes_operator(target, node.kind):
        return f"cannot compute a size with {node.kind}"
    results = [name for name in node.outputs if name]
    operands = [] if node.bodies else value_sources(node, node.result)
    for name in (*operands, *results):
        if fault := tensor_fault(target, facts[name]):
            return fault
    if needs_static_lengths and any(facts[name].static_shape is None for name in (*operands, *results)):
        return "computes sizes only with tensors of a static length"
    return ""


def _has_limits(target: Target) -> bool:
    lists = (target.size_refused_operators, target.size_types, target.size_max_rank)
    return target.size_operators is not None or any(lists) or not target.sizes_from_data


def size_faults(target: Target, model: Model) -> Iterator[tuple[Node, str]]:
    """Each node that computes a size in a way that the target lacks, with the rest of a sentence about it."""
    if not _has_limits(target):
        return
    facts = facts_of(model)
    sizes = deciding_shapes(model.graph, facts)
    if not sizes:
        return
    if target.sizes_from_data:
        sizes &= from_shapes(model.graph, facts)
    nodes = [node for node in model.graph.all_nodes() if not sizes.isdisjoint(node.outputs)]
    # Behind a plugin a rank may be unknown here, and with it the length of a Shape, although the target knows both.
    knows_ranks = all(facts[node.inputs[0]].rank is not None for node in nodes if node.kind == "Shape")
    for node in nodes:
        if fault := _node_fault(target, node, facts, knows_ranks and not target.sizes_from_data):
            yield node, fault


def size_objections(target: Target, model: Model) -> Iterator[tuple[Node, str, str]]:
    """The node, the sentence and the advice for each fault. A chain of faults is named once, at its last node."""
    faults = dict(size_faults(target, model))
    feeding_faults = {name for node in faults if node.kind not in SHAPE_READERS for name in node.inputs if name}
    for node, fault in faults.items():
        if feeding_faults.isdisjoint(node.outputs):
            yield node, f"{target.title} {fault}", _ADVICE
