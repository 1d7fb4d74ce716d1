"""Where the nodes of a model stand, what feeds them, and which of their results are read."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from onnxfix._graph.edits import read_names
from onnxfix._graph.ir import Graph, Node


class Surroundings:
    """A graph's connections. The driver keeps them current as it rewrites the graph from front to back."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._places: dict[str, str] = {}
        self._names: dict[str, str] = {}
        self._read_in_patches: set[str] = set()
        # For each rewritten tensor, the nodes that have computed it, the present one last. None is a constant.
        self._successors: dict[str, list[Node | None]] = {}
        self._journal: list[str] = []

    def producer(self, name: str) -> Node | None:
        """The node that computes a tensor after the rewrites so far. None for an input or a constant."""
        successors = self._successors.get(name)
        return successors[-1] if successors else self._producers.get(name)

    def readers(self, name: str) -> list[Node]:
        """The nodes that read a tensor, or the one that it would replace, as they were before any rewrite."""
        return self._readers.get(self._names.get(name, name), [])

    def settle(self, nodes: Iterable[Node], constants: Iterable[str] = ()) -> None:
        """From now on these nodes compute their outputs, and these tensors are constants."""
        for node in nodes:
            for name in filter(None, node.outputs):
                self._hand_over(name, node)
        for name in constants:
            self._hand_over(name, None)

    def _hand_over(self, name: str, producer: Node | None) -> None:
        self._successors.setdefault(name, []).append(producer)
        self._journal.append(name)

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """If the block raises, forget what was settled in it."""
        start = len(self._journal)
        try:
            yield
        except BaseException:
            while len(self._journal) > start:
                self._successors[self._journal.pop()].pop()
            raise

    def stand_in(self, old: Node, nodes: Sequence[Node], names: Mapping[str, str]) -> None:
        """These nodes would take the old one's place, and their results the names that they are mapped to."""
        place = self._places.get(old.result, old.result)
        self._places.update((node.result, place) for node in nodes)
        self._names.update((new, self._names.get(name, name)) for new, name in names.items())
        self._read_in_patches.update(name for node in nodes for name in node.reads if name in names)
        self._read_in_patches.update(new for new, name in names.items() if name in self._read_in_patches)

    @functools.cached_property
    def _producers(self) -> dict[str, Node]:
        return {name: node for node in self._graph.all_nodes() for name in node.outputs if name}

    @functools.cached_property
    def _readers(self) -> dict[str, list[Node]]:
        readers: dict[str, list[Node]] = {}
        for node in self._graph.all_nodes():
            for name in dict.fromkeys(filter(None, node.inputs)):
                readers.setdefault(name, []).append(node)
        return readers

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

    @functools.cached_property
    def _outputs(self) -> set[str]:
        return {name for graph in self._graph.graphs() for name in graph.output_names}

    def is_output(self, name: str) -> bool:
        return self._names.get(name, name) in self._outputs

    def is_inside(self, node: Node, op: str) -> bool:
        return (op, self._places.get(node.result, node.result)) in self._nested

    def is_read(self, name: str) -> bool:
        return name in self._read_in_patches or (bool(name) and self._names.get(name, name) not in self._unread)
