"""onnxruntime's CPU has MultiHeadAttention only for a query, keys and values that come apart."""

from __future__ import annotations

import numpy as np

from onnxfix._graph.edits import map_graphs
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Graph, Model, Node
from onnxfix._graph.tensor import Tensor

_ATTENTION = "com.microsoft.MultiHeadAttention"
# Batch, sequence, heads, the packed tensors, and a head's size.
_PACKED_RANK = 5
_PACKED_AXIS = 3


def with_unpacked_attention(model: Model) -> Graph:
    if all(node.kind != _ATTENTION for node in model.graph.all_nodes()):
        return model.graph
    facts = facts_of(model)

    def unpacked(graph: Graph) -> Graph:
        nodes = []
        constants = {}
        for node in graph.nodes:
            ranks = [facts[name].rank for name in node.inputs[:2]]
            if node.kind == _ATTENTION and _PACKED_RANK in ranks:
                first = ranks.index(_PACKED_RANK)
                packed = node.inputs[first]
                for index in range(first, 3):
                    name = f"{node.result}\x01{index}"
                    constants[f"{name}at"] = Tensor(np.array(index - first, np.int64))
                    constants[f"{name}shape"] = Tensor(np.array([0, 0, -1], np.int64))
                    nodes.append(
                        Node("Gather", (packed, f"{name}at"), (f"{name}heads",), {"axis": _PACKED_AXIS}, model.opset)
                    )
                    nodes.append(Node("Reshape", (f"{name}heads", f"{name}shape"), (name,), {}, model.opset))
                    node = node.with_input(index, name)
            nodes.append(node)
        return graph.with_nodes(nodes, constants)

    return map_graphs(model.graph, unpacked)
