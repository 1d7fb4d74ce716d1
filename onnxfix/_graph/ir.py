"""Nodes, graphs and models. All are immutable: a pass returns a new model that shares what it left alone.

After the repair pass, nodes are sorted and every tensor name is unique across all subgraphs.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, ValueInfoProto

from onnxfix._graph.facts import Fact
from onnxfix._graph.index import GraphIndex
from onnxfix._graph.tensor import Tensor

_MARK = "onnxfix."


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """One use of an operator."""

    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    # Numbers, strings, tuples of those, Tensor, Graph, or the AttributeProto of anything else.
    attrs: Mapping[str, Any]
    # The opset whose form and meaning this node has. It differs from the model's only inside a pass.
    opset: int
    name: str = ""
    domain: str = ""
    # The doc string, metadata and overload.
    notes: NodeProto | None = None

    @property
    def kind(self) -> str:
        return f"{self.domain}.{self.op}" if self.domain else self.op

    @property
    def result(self) -> str:
        """The first output, which identifies the node from pass to pass."""
        for name in self.outputs:
            if name:
                return name
        return ""

    @property
    def label(self) -> str:
        return self.name or f"-> {self.result}"

    @property
    def bodies(self) -> dict[str, Graph]:
        if not self.attrs:
            return {}
        return {name: value for name, value in self.attrs.items() if type(value) is Graph}

    @property
    def reads(self) -> list[str]:
        """The inputs, and the outer tensors that subgraphs use."""
        names = [name for name in self.inputs if name]
        for value in self.attrs.values():
            if type(value) is Graph:
                names += value.free_names
        return names

    @property
    def attrs_key(self) -> Hashable:
        if not self.attrs:
            return ()
        return tuple(sorted((name, _attribute_key(value)) for name, value in self.attrs.items()))

    def with_attrs(self, **changes: Any) -> Node:
        """A copy with attributes set, or removed by None."""
        return replace(self, attrs={k: v for k, v in {**self.attrs, **changes}.items() if v is not None})

    @property
    def marks(self) -> list[str]:
        """What earlier rewrites recorded in the node's metadata, since nothing else in the model shows it."""
        entries = self.notes.metadata_props if self.notes else ()
        return [entry.key.removeprefix(_MARK) for entry in entries if entry.key.startswith(_MARK)]

    def with_marks(self, marks: Iterable[str]) -> Node:
        if not (new := [mark for mark in marks if mark not in self.marks]):
            return self
        notes = NodeProto()
        notes.MergeFrom(self.notes or NodeProto())
        for mark in new:
            notes.metadata_props.add(key=_MARK + mark, value="true")
        return replace(self, notes=notes)

    def with_input(self, index: int, name: str) -> Node:
        return replace(self, inputs=(*self.inputs[:index], name, *self.inputs[index + 1 :]))

    def map_bodies(self, change: Callable[[Graph], Graph]) -> Node:
        changed = {name: new for name, body in self.bodies.items() if (new := change(body)) is not body}
        return self.with_attrs(**changed) if changed else self


def _attribute_key(value: Any) -> Hashable:
    if isinstance(value, AttributeProto):
        return value.SerializeToString()
    # The text tells 1 from 1.0, and lets NaN equal itself.
    return value.key if isinstance(value, Tensor) else value if isinstance(value, Graph) else repr(value)


@dataclass(frozen=True, eq=False, slots=True)
class Port:
    """A declared input, output or inner value."""

    name: str
    fact: Fact
    source: ValueInfoProto | None = None


@dataclass(frozen=True, eq=False)
class Graph:
    """The main graph of a model, or a subgraph of a node."""

    nodes: tuple[Node, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    constants: Mapping[str, Tensor]
    # The file's value_info. It is believed only where nothing can be inferred.
    hints: Mapping[str, Port] = field(default_factory=dict)
    # The name, doc string, metadata and quantization annotations.
    header: GraphProto = field(default_factory=lambda: GraphProto(name="graph"))

    @functools.cached_property
    def own_names(self) -> list[str]:
        written = (name for node in self.nodes for name in node.outputs if name)
        return [*(port.name for port in self.inputs), *self.constants, *written]

    @functools.cached_property
    def free_names(self) -> list[str]:
        own = set(self.own_names)
        read = [*(name for node in self.nodes for name in node.reads), *self.output_names]
        return [name for name in dict.fromkeys(read) if name not in own]

    @property
    def input_names(self) -> list[str]:
        return [port.name for port in self.inputs]

    @property
    def output_names(self) -> list[str]:
        return [port.name for port in self.outputs]

    @functools.cached_property
    def _inner_graphs(self) -> list[Graph]:
        bodies = (value for node in self.nodes for value in node.attrs.values() if type(value) is Graph)
        return [graph for body in bodies for graph in body.graphs()]

    @functools.cached_property
    def index(self) -> GraphIndex:
        """Of the nodes in this graph and in every one inside it."""
        return GraphIndex(self.all_nodes(), (name for graph in self.graphs() for name in graph.output_names))

    def graphs(self) -> Iterator[Graph]:
        """This graph and every one inside it."""
        return itertools.chain([self], self._inner_graphs)

    def all_nodes(self) -> Iterator[Node]:
        return itertools.chain.from_iterable(graph.nodes for graph in self.graphs())

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.all_constants().values())

    def all_constants(self) -> dict[str, Tensor]:
        return {name: tensor for graph in self.graphs() for name, tensor in graph.constants.items()}

    def with_nodes(self, nodes: list[Node], constants: Mapping[str, Tensor] | None = None) -> Graph:
        """A copy with these nodes and these further constants; the graph itself if that changes nothing."""
        if not constants and tuple(nodes) == self.nodes:
            return self
        return replace(self, nodes=tuple(nodes), constants={**self.constants, **(constants or {})})


@dataclass(frozen=True, eq=False)
class Model:
    """A graph, with all else that its file holds."""

    graph: Graph
    # Zero where the file names none.
    opset: int
    ir_version: int
    domains: Mapping[str, int] = field(default_factory=dict)
    # The producer, metadata and local functions.
    header: ModelProto = field(default_factory=ModelProto)
    # Initializers that the file also lists as graph inputs.
    listed_weights: tuple[Port, ...] = ()
    external_data: bool = False
    # The files of external data that it was loaded from, which a save must leave alone.
    data_files: frozenset[Path] = frozenset()

    def with_graph(self, graph: Graph) -> Model:
        return self if graph is self.graph else replace(self, graph=graph)

    def with_metadata(self, key: str, value: str) -> Model:
        header = ModelProto()
        header.CopyFrom(self.header)
        entry = next((entry for entry in header.metadata_props if entry.key == key), None)
        (entry or header.metadata_props.add(key=key)).value = value
        return replace(self, header=header)


# The way into a subgraph: each node on the way, and the attribute that holds the next graph.
Scope = tuple[tuple[Node, str], ...]
