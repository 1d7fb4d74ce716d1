"""The values that tensors take on a sample, inside subgraphs too, whether or not the sample goes there."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from onnxfix._evaluate.evaluator import CannotRun, Evaluator, Feed, RunFailed, is_plugin
from onnxfix._graph import dtypes
from onnxfix._graph.edits import map_graphs, prune
from onnxfix._graph.extract import fragment
from onnxfix._graph.facts import Fact
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Graph, Model, Node, Port, Scope
from onnxfix._graph.tensor import Tensor
from onnxfix._inputs.roles import Role
from onnxfix._inputs.values import Style, made_up


def port_for(name: str, fact: Fact, value: Any) -> Port:
    """An input that takes this value, and the tensor's values on other samples."""
    if isinstance(value, np.ndarray) and not fact.container:
        # ONNX's inference takes a list of sizes whose length is unknown for an empty one, and refuses the Resize.
        is_list = value.dtype == np.int64 and value.ndim == 1 and fact.shape == value.shape
        shape = value.shape if is_list else (None,) * value.ndim
        return Port(name, Fact(fact.dtype or dtypes.from_numpy(value.dtype), shape))
    return Port(name, Fact(fact.dtype, container=fact.container))


def runnable(model: Model, graph: Graph, values: Feed, seconds: float | None) -> Evaluator:
    return Evaluator(as_model(model, graph, values), seconds)


def as_model(model: Model, graph: Graph, values: Feed, varied: Container[str] = ()) -> Model:
    """The inputs in `varied` take any sizes, whatever inference finds for them in this model."""
    facts = facts_of(model)
    inputs = tuple(
        port_for(name, replace(facts[name], shape=None) if name in varied else facts[name], values[name])
        for name in graph.free_names
    )
    return replace(model, graph=replace(graph, inputs=inputs), listed_weights=())


def without_plugins(model: Model) -> Model:
    """Stand-ins for the operators that nothing can run, so that the nodes behind them still get inputs."""

    def replaced(graph: Graph) -> Graph:
        declared = {**graph.hints, **{port.name: port for port in graph.outputs}}
        nodes = []
        constants = {}
        for node in graph.nodes:
            if not is_plugin(node, model):
                nodes.append(node)
                continue
            for name in filter(None, node.outputs):
                fact = declared[name].fact if name in declared else Fact()
                if (fact.dtype and fact.static_shape is not None) or not any(node.inputs):
                    constants[name] = Tensor(noise(Fact(fact.dtype or dtypes.FLOAT, fact.shape or ())))
                    continue
                source = next(filter(None, node.inputs))
                if fact.dtype:
                    nodes.append(Node("Cast", (source,), (name,), {"to": fact.dtype}, model.opset))
                else:
                    nodes.append(Node("Identity", (source,), (name,), {}, model.opset))
        return graph.with_nodes(nodes, constants)

    return model.with_graph(map_graphs(model.graph, replaced))


def noise(fact: Fact, seed: int = 0) -> Any:
    """A value of an inferred type, for a tensor that cannot be reached."""
    if fact.tensor:
        return fact.tensor.array
    if not fact.container and (not fact.dtype or fact.shape is None):
        return None
    shape = tuple(size if isinstance(size, int) else 5 + axis + seed for axis, size in enumerate(fact.shape or ()))
    return made_up("", fact, shape, Role(limit=2), Style.NATURAL, 1, np.random.default_rng(seed))


class Capture:
    """Computes the values that a model's tensors take on one sample.

    `known` holds the sample's inputs and whatever was computed before; it is extended.
    """

    def __init__(self, model: Model, known: dict[str, Any], seconds: float | None) -> None:
        self._model = model
        self._known = known
        self._seconds = seconds
        self._constants = model.graph.all_constants()

    def values(self, scope: Scope, names: Collection[str]) -> dict[str, Any]:
        """Those of the tensors that can be computed."""
        try:
            self._compute(scope, names)
        except (CannotRun, RunFailed):
            return {name: self._known[name] for name in names if name in self._known}
        return {name: self._known[name] for name in names}

    def _cone(self, graph: Graph, names: Collection[str]) -> tuple[list[Node], set[str]]:
        """The nodes needed for these names, and what those read from outside the graph."""

        def unknown(tensors: Iterable[str]) -> list[str]:
            return [name for name in tensors if name not in self._known and name not in self._constants]

        nodes = graph.index.upstream(unknown(names), lambda node, _: unknown(node.reads))
        read = unknown([*names, *(name for node in nodes for name in node.reads)])
        return nodes, {name for name in read if not graph.index.producer(name)}

    def outer_needs(self, scope: Scope, names: Collection[str]) -> set[str]:
        """The tensors of the main graph that computing these names starts from."""
        for node, attribute in reversed(scope):
            names = self._cone(node.attrs[attribute], names)[1] - set(node.attrs[attribute].input_names)
            names = names.union(filter(None, node.inputs))
        return {name for name in names if name not in self._constants}

    def _compute(self, scope: Scope, names: Collection[str]) -> None:
        graph = scope[-1][0].attrs[scope[-1][1]] if scope else self._model.graph
        self._known.update({name: self._constants[name].array for name in names if name in self._constants})
        nodes, outside = self._cone(graph, names)
        if outside and not scope:
            raise CannotRun("an input is missing")
        if outside:
            owner = scope[-1][0]
            self._compute(scope[:-1], (outside - set(graph.input_names)).union(filter(None, owner.inputs)))
            self._known.update(self._first_iteration(owner, graph))
        if wanted := [name for name in dict.fromkeys(names) if name not in self._known]:
            part = prune(fragment(self._model, nodes, wanted, self._constants))
            part = without_plugins(self._model.with_graph(replace(part, hints=graph.hints))).graph
            results = runnable(self._model, part, self._known, self._seconds).run(self._known)
            self._known.update(zip(wanted, results, strict=True))

    def _first_iteration(self, owner: Node, body: Graph) -> dict[str, Any]:
        given = [self._known.get(name) for name in owner.inputs]
        if owner.op == "Loop":
            shapes = [facts_of(self._model)[name].static_shape or () for name in body.input_names[:2]]
            given[0] = np.zeros(shapes[0], np.int64)
            given[1] = np.ones(shapes[1], bool)
        elif owner.op == "Scan" and owner.opset > 8:
            count = owner.attrs["num_scan_inputs"]
            rows = zip(given[-count:], owner.attrs.get("scan_input_axes") or [0] * count, strict=True)
            try:
                given[-count:] = [np.asarray(np.take(np.asarray(value), 0, axis)) for value, axis in rows]
            except IndexError:
                raise CannotRun("the sample has no rows to scan") from None
        elif owner.op == "SequenceMap":
            given = [value[0] if isinstance(value, list) and value else value for value in given]
        elif body.inputs:
            raise CannotRun(f"the inputs of a {owner.op} body are not known")
        return dict(zip(body.input_names, given, strict=False))
