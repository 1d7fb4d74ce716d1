"""The index of a graph that the driver is rewriting from front to back."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

from onnxfix._graph.index import GraphIndex
from onnxfix._graph.ir import Graph, Node


class LiveIndex(GraphIndex):
    """A graph index whose producers follow the rewrites so far. Readers are those from before any rewrite."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph.index.nodes, graph.index.outputs)
        self._original = graph.index
        # For each emitted node and tensor, the one of the graph that it stands in for.
        self._places: dict[str, Node] = {}
        self._names: dict[str, str] = {}
        self._read_in_patches: set[str] = set()
        # For each rewritten tensor, the nodes that have computed it, the present one last. None is a constant.
        self._successors: dict[str, list[Node | None]] = {}
        self._journal: list[str] = []

    def producer(self, name: str) -> Node | None:
        successors = self._successors.get(name)
        return successors[-1] if successors else self._original.producer(name)

    def readers(self, name: str) -> list[Node]:
        return self._original.readers(self._names.get(name, name))

    def is_output(self, name: str) -> bool:
        return self._original.is_output(self._names.get(name, name))

    def is_read(self, name: str) -> bool:
        """A tensor that a rule emitted for its own use counts as read."""
        old = self._names.get(name, name)
        is_new = bool(old) and self._original.producer(old) is None
        return name in self._read_in_patches or is_new or self._original.is_read(old)

    def is_inside(self, node: Node, op: str) -> bool:
        return self._original.is_inside(self._places.get(node.result, node), op)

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
        place = self._places.get(old.result, old)
        self._places.update((node.result, place) for node in nodes)
        self._names.update((new, self._names.get(name, name)) for new, name in names.items())
        self._read_in_patches.update(name for node in nodes for name in node.reads if name in names)
        self._read_in_patches.update(new for new, name in names.items() if name in self._read_in_patches)
