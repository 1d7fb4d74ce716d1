"""The graph index: which node writes each tensor, and which nodes read it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnxfix._graph.ir import Node

# The tensors that a walk goes on to from a node, given the result by which it arrived.
Sources = Callable[["Node", str], Iterable[str]]


def _all_reads(node: Node, result: str) -> Iterable[str]:
    return node.reads


class GraphIndex:
    """The connections between some nodes, which are in the order of their graph. `Graph.index` has a graph's own."""

    def __init__(self, nodes: Iterable[Node], outputs: Iterable[str] = ()) -> None:
        self.nodes = list(nodes)
        self.outputs = set(outputs)

    def producer(self, name: str) -> Node | None:
        """None for an input or a constant."""
        return self._producers.get(name)

    def readers(self, name: str) -> list[Node]:
        """The nodes that have the tensor as an input, in subgraphs too."""
        return self._readers.get(name, [])

    def position(self, node: Node) -> int:
        return self._positions[node]

    def is_output(self, name: str) -> bool:
        """Of the graph, or of a subgraph."""
        return name in self.outputs

    def is_read(self, name: str) -> bool:
        return name in self.outputs or name in self._readers

    def is_inside(self, node: Node, op: str) -> bool:
        """Whether the node stands in a subgraph of this operator, at any depth."""
        return (op, node.result) in self._nested

    def walk_back(self, names: Iterable[str], sources: Sources = _all_reads) -> Iterator[str]:
        """These tensors and all that they are computed from, once each, for as long as `sources` leads on."""
        pending = list(names)
        seen = {""}
        while pending:
            if (name := pending.pop()) not in seen:
                seen.add(name)
                yield name
                if producer := self.producer(name):
                    pending += sources(producer, name)

    def source(self, name: str, through: Container[str]) -> str:
        """The tensor that operators in `through` make this one of, along their first inputs; else itself."""
        while (producer := self.producer(name)) and producer.kind in through:
            name = producer.inputs[0]
        return name

    def upstream(self, names: Iterable[str], sources: Sources = _all_reads) -> list[Node]:
        """The nodes that compute the tensors of `walk_back`, in order."""
        return sorted(set(filter(None, map(self.producer, self.walk_back(names, sources)))), key=self.position)

    def downstream(self, names: Iterable[str], stop_at: Container[str] = ()) -> set[str]:
        """These tensors, and all that are computed from them other than through the operators in `stop_at`."""
        found = set(names)
        for node in self.nodes:
            if node.kind not in stop_at and not found.isdisjoint(node.reads):
                found.update(filter(None, node.outputs))
        return found

    @functools.cached_property
    def _producers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    @functools.cached_property
    def _readers(self) -> dict[str, list[Node]]:
        readers: dict[str, list[Node]] = {}
        for node in self.nodes:
            for name in dict.fromkeys(filter(None, node.inputs)):
                readers.setdefault(name, []).append(node)
        return readers

    @functools.cached_property
    def _positions(self) -> dict[Node, int]:
        return {node: position for position, node in enumerate(self.nodes)}

    @functools.cached_property
    def _nested(self) -> set[tuple[str, str]]:
        bodies = ((owner, body) for owner in self.nodes for body in owner.bodies.values())
        return {(owner.op, node.result) for owner, body in bodies for node in body.all_nodes()}
