"""Shape tensors: those that are computed from shapes, and those whose values decide a shape."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping

from onnxfix._graph.facts import Fact
from onnxfix._graph.index import GraphIndex
from onnxfix._graph.ir import Graph, Node
from onnxfix._graph.op_classes import SHAPE_READERS
from onnxfix._graph.operands import Operands

# The operands whose values decide the size of a result.
_SIZE_OPERANDS = {
    "BlackmanWindow": ("size",),
    "ConstantOfShape": ("input",),
    "Expand": ("shape",),
    "HammingWindow": ("size",),
    "HannWindow": ("size",),
    "OneHot": ("depth",),
    "Pad": ("pads",),
    "Range": ("start", "limit", "delta"),
    "Reshape": ("shape",),
    "Resize": ("scales", "sizes"),
    "Slice": ("starts", "ends", "steps"),
    "Split": ("split",),
    "Tile": ("repeats",),
    "TopK": ("k",),
    "Upsample": ("scales",),
}
# What `reads_data` has found out about the tensors of each graph.
_HOLDS_DATA: weakref.WeakKeyDictionary[GraphIndex, dict[str, bool]] = weakref.WeakKeyDictionary()


def size_operands(node: Node, facts: Mapping[str, Fact]) -> list[str]:
    """The inputs whose values decide the size of the node's result."""
    if node.kind == "Loop" and len(node.outputs) > len(node.inputs) - 2:
        return [node.inputs[0]]  # The trip count is the length of the scan outputs.
    if node.kind not in _SIZE_OPERANDS:
        return []
    operands = Operands(node, facts)
    return [operands.tensor_name(name) for name in _SIZE_OPERANDS[node.kind]]


def value_sources(node: Node, result: str) -> list[str]:
    """The tensors whose values this result is computed from."""
    if node.kind in SHAPE_READERS:
        return []
    if node.kind == "If":
        index = node.outputs.index(result)
        return [*node.inputs, *(name for body in node.bodies.values() for name in body.output_names[index : index + 1])]
    return [name for name in node.inputs if name]


def deciding_shapes(
    graph: Graph,
    facts: Mapping[str, Fact],
    operands_of: Callable[[Node, Mapping[str, Fact]], Iterable[str]] = size_operands,
) -> set[str]:
    """The tensors, other than constants, whose values a size in this graph depends on."""
    operands = (name for node in graph.all_nodes() for name in operands_of(node, facts))
    return {name for name in graph.index.walk_back(operands, value_sources) if not facts[name].stored}


def from_shapes(
    graph: Graph, facts: Mapping[str, Fact], counts: Callable[[Node], bool] = lambda node: True
) -> set[str]:
    """The tensors that nodes compute from shapes and constants alone. Past Shape and Size, each node must count."""
    found: set[str] = set()
    for node in graph.all_nodes():
        is_free_of_data = all(name in found or facts[name].stored for name in node.inputs if name)
        if node.kind in SHAPE_READERS or (is_free_of_data and not node.bodies and counts(node)):
            found.update(filter(None, node.outputs))
    return found


def reads_data(node: Node, facts: Mapping[str, Fact], index: GraphIndex) -> bool:
    """Whether a node depends on the values of an input. Unlike `from_data`, it knows the nodes that a rule emits."""
    known = _HOLDS_DATA.setdefault(index, {})
    pending = [name for name in node.inputs if name]
    while pending:
        name = pending.pop()
        if name in known:
            continue
        producer = index.producer(name)
        if producer is None or producer.bodies or producer.kind in SHAPE_READERS:
            known[name] = bool(producer.bodies) if producer else not facts[name].stored
        elif missing := [source for source in producer.inputs if source and source not in known]:
            pending += [name, *missing]
        else:
            known[name] = any(known[source] for source in producer.inputs if source)
    return node.kind not in SHAPE_READERS and (bool(node.bodies) or any(known[name] for name in node.inputs if name))


def from_data(graph: Graph) -> set[str]:
    """The tensors that depend on the values of an input, and not only on its shape."""
    inputs = (name for inner in graph.graphs() for name in inner.input_names)
    return graph.index.downstream(inputs, stop_at=SHAPE_READERS)
