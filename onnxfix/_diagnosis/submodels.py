"""Cut parts out of a model, each with the values that the whole model feeds it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import ModelProto

from onnxfix._evaluate.evaluator import Feed
from onnxfix._graph import dtypes
from onnxfix._graph.edits import Namer, map_graphs, read_names, rename_node
from onnxfix._graph.extract import fragment
from onnxfix._graph.facts import Fact
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Graph, Model, Node, Port, Scope
from onnxfix._graph.shape_tensors import from_data
from onnxfix._graph.tensor import Tensor
from onnxfix._inputs.capture import Capture
from onnxfix._runtimes.smoke_models import with_listed_weights
from onnxfix._support.isolation import Crashed, isolated


@dataclass(frozen=True)
class Submodel:
    """A model or a part of one, with inputs to run it on."""

    model: Model
    feeds: Sequence[Feed]


# Whether the runtime takes this element type as an "input" or an "output".
TakesPort = Callable[[int, str], bool]


class FaultyModel:
    """A model that a runtime gets wrong, and the feeds on which it does.

    A part must not bring a fault of its own, so its inputs and outputs are float tensors wherever that is possible.
    """

    def __init__(self, whole: Submodel, takes_port: TakesPort, seconds: float | None) -> None:
        self.whole = whole
        self.model = whole.model
        self.graph = whole.model.graph
        self.facts = facts_of(whole.model)
        self.takes_port = takes_port
        self.seconds = seconds
        self.varying = from_data(self.graph)
        self._inputs = {port.name: port for port in self.graph.inputs}
        self._known = [dict(feed) for feed in whole.feeds]
        self._is_dynamic = any(port.fact.static_shape is None for port in self.graph.inputs)

    def is_plain(self, name: str) -> bool:
        """Whether a part can begin or end at this tensor in any runtime."""
        fact = self.facts[name]
        return name in self.varying and fact.dtype in dtypes.FLOATS and (fact.rank is None or fact.rank > 1)

    @functools.cached_property
    def anchors(self) -> list[Node]:
        """The nodes that a part can end with."""
        outputs = set(self.graph.output_names)
        return [node for node in self.graph.nodes if any(self.is_plain(n) or n in outputs for n in node.outputs)]

    def with_context(self, nodes: Iterable[Node], depth: int, shunned: Collection[Node] = ()) -> list[Node]:
        """The nodes, those up to `depth` plain tensors before them, and whatever lies between plain tensors."""
        reached: dict[Node, int] = {}
        pending = [(node, depth) for node in nodes]
        while pending:
            node, left = pending.pop()
            if reached.get(node, -1) >= left or node in shunned:
                continue
            reached[node] = left
            for name in node.reads:
                if producer := self.graph.index.producer(name):
                    pending.append((producer, left - 1 if self.is_plain(name) else left))
        return sorted(reached, key=self.graph.index.position)

    def values(self, names: Collection[str], scope: Scope = ()) -> list[Feed] | None:
        """These tensors on each feed. None if they cannot be computed."""

        def capture() -> list[dict[str, Any]]:
            return [Capture(self.model, dict(known), self.seconds).values(scope, names) for known in self._known]

        if any(name not in known for known in self._known for name in names):
            try:
                for known, values in zip(self._known, isolated(capture), strict=True):
                    known.update(values)
            except Crashed:
                return None
        if any(name not in known for known in self._known for name in names):
            return None
        return [{name: known[name] for name in names} for known in self._known]

    def part(self, nodes: Sequence[Node], shown: Collection[Node] = (), feed_sizes: bool = False) -> Submodel | None:
        """A model of these nodes. What they need from before becomes an input, or a constant if only sizes decide it.

        Its outputs are the results that none of the nodes reads. An inner tensor is an output only if the whole model
        has it as one or its node is in `shown`, since a runtime does not fuse across an output.
        """
        inside = {*nodes, *(inner for node in nodes for body in node.bodies.values() for inner in body.all_nodes())}
        results = [name for node in nodes for name in node.outputs if self._leaves(name, inside, node in shown)]
        cut = fragment(self.model, nodes, results, self.graph.constants)
        values = self.values(cut.free_names)
        if values is None or not results:
            return None
        draft = _Draft(self, values, dict(cut.constants))
        for name in values[0]:
            if not draft.supply(name, self._inputs.get(name), feed_sizes or name in self.varying):
                return None
        draft.nodes += [rename_node(node, draft.renamed) for node in nodes]
        return draft.finished() if all(map(draft.show, results)) else None

    def _leaves(self, name: str, inside: set[Node], is_shown: bool) -> bool:
        if name in self.graph.output_names:
            return True
        is_read_inside = [reader in inside for reader in self.graph.index.readers(name)]
        if is_shown and self.is_plain(name):
            return not all(is_read_inside)
        return bool(is_read_inside) and not any(is_read_inside)

    def body(self, owner: Node, attribute: str) -> Submodel | None:
        """A subgraph as a model of its own, on the values of its first iteration."""
        body = owner.attrs[attribute]
        constants = {name: self.graph.constants[name] for name in body.free_names if name in self.graph.constants}
        read = read_names(body)
        needed = [name for name in (*body.input_names, *body.free_names) if name in read and name not in constants]
        values = self.values(needed, ((owner, attribute),))
        written = {name for node in body.nodes for name in node.outputs}
        outputs = [Port(name, self.facts[name].declaration()) for name in body.output_names if name in written]
        if values is None or not outputs:
            return None
        inputs = [Port(name, self.declared(name, [feed[name] for feed in values], {})) for name in needed]
        graph = Graph(body.nodes, tuple(inputs), tuple(outputs), {**constants, **body.constants})
        return Submodel(self.holding(graph), values)

    def declared(self, name: str, values: Sequence[Any], symbols: dict[object, str]) -> Fact:
        """The type of an input for this tensor: dynamic where the whole model has it so, and nowhere else."""
        fact = self.facts[name]
        if not isinstance(values[0], np.ndarray):
            return fact.declaration()
        inferred = fact.shape if fact.rank == values[0].ndim else (None,) * values[0].ndim
        shape: list[int | str] = []
        for axis, size in enumerate(inferred or ()):
            seen = {value.shape[axis] for value in values}
            if len(seen) == 1 and (isinstance(size, int) or not self._is_dynamic):
                shape.append(seen.pop())
            else:
                shape.append(symbols.setdefault(size or (name, axis), f"size_{len(symbols)}"))
        return Fact(fact.dtype or dtypes.from_numpy(values[0].dtype), tuple(shape))

    def holding(self, graph: Graph) -> Model:
        """A model with this one's stamps, and nothing else of its file."""
        header = ModelProto()
        used = {node.domain for node in graph.all_nodes()}
        if any(function.domain in used for function in self.model.header.functions):
            header.functions.extend(self.model.header.functions)
            used = set(self.model.domains)
        domains = {domain: version for domain, version in self.model.domains.items() if domain in used}
        graph = map_graphs(graph, lambda inner: replace(inner, hints={}))
        model = Model(graph, self.model.opset, self.model.ir_version, domains, header)
        lists_weights = self.model.ir_version < 4 or len(self.model.listed_weights) == len(self.graph.constants) > 0
        return with_listed_weights(model) if lists_weights else model


class _Draft:
    """A part while its ends are being made."""

    def __init__(self, faulty: FaultyModel, values: Sequence[Feed], constants: dict[str, Tensor]) -> None:
        self._faulty = faulty
        self._values = values
        self._constants = constants
        self._names = Namer.for_tensors(faulty.graph)
        self._symbols: dict[object, str] = {}
        self._inputs: list[Port] = []
        self._outputs: list[Port] = []
        self._feeds: list[dict[str, Any]] = [{} for _ in values]
        self.nodes: list[Node] = []
        self.renamed: dict[str, str] = {}

    def supply(self, name: str, declared: Port | None, is_fed: bool) -> bool:
        values = [feed[name] for feed in self._values]
        if not all(isinstance(value, np.ndarray) for value in values) and declared is None:
            return False
        if not is_fed and all(np.array_equal(value, values[0]) for value in values):
            self._constants[name] = Tensor(values[0])
            return True
        fact = self._faulty.declared(name, values, self._symbols)
        port = Port(self._names.fresh("input"), fact)
        if fact.container or self._faulty.takes_port(fact.dtype, "input"):
            self.renamed[name] = port.name
        else:
            port = Port(port.name, fact.with_dtype(dtypes.FLOAT))
            values = [value.astype(np.float32) for value in values]
            self.nodes.append(Node("Cast", (port.name,), (name,), {"to": fact.dtype}, self._faulty.model.opset))
        self._inputs.append(port)
        for feed, value in zip(self._feeds, values, strict=True):
            feed[port.name] = value
        return True

    def show(self, name: str) -> bool:
        faulty = self._faulty
        fact = faulty.facts[name]
        if not fact.container and (not fact.dtype or fact.static_shape is None):
            values = faulty.values([name])
            if values is None:
                return False
            fact = faulty.declared(name, [feed[name] for feed in values], self._symbols)
        if name not in faulty.graph.output_names:
            if fact.container:
                return False
            if not faulty.takes_port(fact.dtype, "output"):
                cast = Node("Cast", (name,), (self._names.fresh("output"),), {"to": dtypes.FLOAT}, faulty.model.opset)
                self.nodes.append(cast)
                name = cast.result
                fact = fact.with_dtype(dtypes.FLOAT)
        self._outputs.append(Port(name, fact.declaration()))
        return True

    def finished(self) -> Submodel:
        graph = Graph(tuple(self.nodes), tuple(self._inputs), tuple(self._outputs), self._constants)
        return Submodel(self._faulty.holding(graph), self._feeds)
