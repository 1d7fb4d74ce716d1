"""Where a real runtime has put the nodes of a model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from onnxfix._graph.edits import Namer, map_nodes
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Model, Node
from onnxfix._graph.shape_tensors import reads_data
from onnxfix._runtimes.protocol import CpuNode


@dataclass(frozen=True)
class Placed:
    """The nodes that a runtime has left to the CPU, arithmetic on shapes aside."""

    # Each with the runtime's reason, if it gave one.
    on_cpu: dict[Node, str]
    # Those that the runtime's optimizer made, and that stand for no one node of the model.
    unmatched: list[CpuNode]
    # None where the runtime does not count them.
    partitions: int | None

    @property
    def count(self) -> int:
        return len(self.on_cpu) + len(self.unmatched)

    @staticmethod
    def read(model: Model, sent: Model, reported: Sequence[Any]) -> Placed:
        """From an adapter's `Placement`, as JSON gives it. `sent` is the model with the names that the runtime saw."""
        index = model.graph.index
        by_name = {node.name: index.producer(node.result) for node in sent.graph.all_nodes() if node.name}
        entries, partitions = reported
        on_cpu: dict[Node, str] = {}
        unmatched = []
        for entry in (CpuNode(*each) for each in entries):
            candidates = (by_name.get(entry.name), *map(index.producer, (entry.name, *entry.outputs)))
            node = next(filter(None, candidates), None)
            if node is None:
                unmatched.append(entry)
            elif reads_data(node, facts_of(model), index):
                on_cpu.setdefault(node, entry.reason)
        return Placed(dict(sorted(on_cpu.items(), key=lambda pair: index.position(pair[0]))), unmatched, partitions)


def with_node_names(model: Model) -> Model:
    """The model with a name of its own for every node, since runtimes report placement by name."""
    names = Namer(node.name for node in model.graph.all_nodes())
    seen = {""}

    def named(node: Node) -> Node:
        if node.name in seen:
            return replace(node, name=names.fresh(f"unnamed_{node.op}"))
        seen.add(node.name)
        return node

    return model.with_graph(map_nodes(model.graph, named))
