"""Whole-graph edits that many passes need. Each takes time in proportion to the graph."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from onnx import GraphProto

from onnxfix._graph.ir import Graph, Node, Port
from onnxfix._graph.tensor import Tensor

_T = TypeVar("_T")


class Namer:
    """Hands out names that nothing in a graph has yet."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._counts: dict[str, int] = {}

    @staticmethod
    def for_tensors(graph: Graph) -> Namer:
        return Namer(name for inner in graph.graphs() for name in inner.own_names)

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name


def without_trailing(items: Sequence[_T]) -> tuple[_T, ...]:
    """Drop the empty names at the end of a node's inputs or outputs."""
    end = len(items)
    while end and items[end - 1] == "":
        end -= 1
    return tuple(items[:end])


def map_graphs(graph: Graph, change: Callable[[Graph], Graph]) -> Graph:
    """Apply a change to every subgraph, innermost first, and then to the graph itself."""
    nodes = [node.map_bodies(lambda body: map_graphs(body, change)) if node.attrs else node for node in graph.nodes]
    return change(graph.with_nodes(nodes))


def map_nodes(graph: Graph, change: Callable[[Node], Node]) -> Graph:
    return map_graphs(graph, lambda inner: inner.with_nodes([change(node) for node in inner.nodes]))


def rename_node(node: Node, names: Mapping[str, str]) -> Node:
    node = node.map_bodies(lambda body: rename(body, names))
    if not any(name in names for name in (*node.inputs, *node.outputs)):
        return node
    inputs, outputs = (tuple(names.get(name, name) for name in side) for side in (node.inputs, node.outputs))
    return replace(node, inputs=inputs, outputs=outputs)


def rename(graph: Graph, names: Mapping[str, str]) -> Graph:
    """Rename tensors, all at once, wherever they are written or read."""

    def ports(old: Iterable[Port]) -> tuple[Port, ...]:
        return tuple(replace(port, name=names[port.name]) if port.name in names else port for port in old)

    nodes = tuple(rename_node(node, names) for node in graph.nodes)
    declared = [*graph.input_names, *graph.output_names, *graph.constants]
    if nodes == graph.nodes and not any(name in names for name in declared):
        return graph
    constants = {names.get(name, name): tensor for name, tensor in graph.constants.items()}
    hints = {port.name: port for port in ports(graph.hints.values())}
    return Graph(nodes, ports(graph.inputs), ports(graph.outputs), constants, hints, _annotated(graph.header, names))


def rename_clear(graph: Graph, names: Mapping[str, str]) -> tuple[Graph, dict[str, str]]:
    """Rename, moving aside any other tensor that has one of the new names. Returns all the renames too."""
    taken = {name for inner in graph.graphs() for name in inner.own_names}
    namer = Namer([*taken, *names.values()])
    aside = {name: namer.fresh(name) for name in names.values() if name in taken and name not in names}
    return rename(graph, {**aside, **names}), {**aside, **names}


def _annotated(header: GraphProto, names: Mapping[str, str]) -> GraphProto:
    if not header.quantization_annotation:
        return header
    copy = GraphProto()
    copy.CopyFrom(header)
    for annotation in copy.quantization_annotation:
        annotation.tensor_name = names.get(annotation.tensor_name, annotation.tensor_name)
        for entry in annotation.quant_parameter_tensor_names:
            entry.value = names.get(entry.value, entry.value)
    return copy


def prune(graph: Graph, keep: Collection[str] = ()) -> Graph:
    """Remove the nodes and constants that no output, and no tensor in `keep`, depends on."""
    live = set(graph.output_names)
    for annotation in graph.header.quantization_annotation:
        live.update(entry.value for entry in annotation.quant_parameter_tensor_names)
    nodes = []
    for node in reversed(graph.nodes):
        if any(name in live or name in keep for name in node.outputs):
            node = node.map_bodies(lambda body: prune(body, keep))
            live.update(node.reads)
            nodes.append(node)
    nodes.reverse()
    constants = {name: tensor for name, tensor in graph.constants.items() if name in live or name in keep}
    if tuple(nodes) == graph.nodes and len(constants) == len(graph.constants):
        return graph
    return replace(graph, nodes=tuple(nodes), constants=constants)


def read_names(graph: Graph) -> set[str]:
    return graph.index.outputs.union(name for node in graph.index.nodes for name in node.inputs if name)


def prune_orphans(graph: Graph, before: Graph) -> Graph:
    """Remove what an edit left unused, but not what was dead before it."""
    if graph is before:
        return graph
    read = read_names(before)
    dead = {name for node in before.all_nodes() if read.isdisjoint(node.outputs) for name in node.outputs if name}
    return prune(graph, dead | (before.all_constants().keys() - read))


def instantiate(
    body: Graph, arguments: Sequence[str], fresh: Callable[[str], str]
) -> tuple[tuple[Node, ...], Mapping[str, Tensor], list[str]]:
    """A private copy of a body that reads the arguments: its nodes, its constants and its results."""
    bound = dict(zip(body.input_names, [*arguments, *[""] * len(body.inputs)], strict=False))
    names = {name: fresh(name) for inner in body.graphs() for name in inner.own_names if name not in bound}
    copy = rename(body, names | bound)
    return copy.nodes, copy.constants, copy.output_names
