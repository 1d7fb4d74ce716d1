"""Connections that some importers get wrong: a constant with several readers, and an input with none."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

from onnxfix._graph.edits import read_names
from onnxfix._graph.ir import Graph, Node

PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def constant_uses(graph: Graph) -> Iterator[tuple[Node, int, Hashable]]:
    """Each node and input position that reads a constant, and a key that is equal where two can share it.

    An importer may reshape a constant in place, or make a layer of it, for each reader. It only copies the weights of a
    product, so those need not be repeated among the nodes of one operator.
    """
    for node in graph.nodes:
        for position, name in enumerate(node.inputs):
            if name in graph.constants:
                is_weight = node.kind in PRODUCTS and position == 1 and len(graph.constants[name].shape) > 1
                yield node, position, node.kind if is_weight else (node.result, position)


def shared_constants(graph: Graph) -> list[str]:
    uses: dict[str, set[Hashable]] = {}
    for node, position, key in constant_uses(graph):
        uses.setdefault(node.inputs[position], set()).add(key)
    return [name for name, keys in uses.items() if len(keys) > 1]


def unread_inputs(graph: Graph) -> list[str]:
    read = read_names(graph)
    return [name for name in graph.input_names if name not in read]
