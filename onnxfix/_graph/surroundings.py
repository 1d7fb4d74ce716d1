"""Where the nodes of a model stand, and which of their results are read."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping

from onnxfix._graph.edits import read_names
from onnxfix._graph.ir import Graph, Node


class Surroundings:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._places: dict[str, str] = {}
        self._names: dict[str, str] = {}

    def stand_in(self, old: Node, nodes: Iterable[Node], names: Mapping[str, str]) -> None:
        """These nodes would take the old one's place, and their results the names that they are mapped to."""
        place = self._places.get(old.result, old.result)
        self._places.update((node.result, place) for node in nodes)
        self._names.update((new, self._names.get(name, name)) for new, name in names.items())

    @functools.cached_property
    def _nested(self) -> set[tuple[str, str]]:
        return {
            (owner.op, node.result)
            for owner in self._graph.all_nodes()
            for body in owner.bodies.values()
            for node in body.all_nodes()
        }

    @functools.cached_property
    def _unread(self) -> set[str]:
        return {name for node in self._graph.all_nodes() for name in node.outputs} - read_names(self._graph)

    def is_inside(self, node: Node, op: str) -> bool:
        return (op, self._places.get(node.result, node.result)) in self._nested

    def is_read(self, name: str) -> bool:
        return bool(name) and self._names.get(name, name) not in self._unread
