"""Parsers expect a node of its own behind each result of a subgraph, and some expect one behind each output."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from onnxfix._toolkit.graph import Graph, Model, Namer, Node, Tensor, map_graphs, prune_orphans
from onnxfix._toolkit.passes import Context, Interface, Outcome, SampleMap


def compute_outputs(model: Model, context: Context) -> Outcome | None:
    target = context.target
    shield = _Shield(model, context)
    graph = shield.subgraph_results(model.graph)
    if not target.constant_outputs and not target.implicit_batch:
        graph = shield.constant_outputs(graph)
    renamed: dict[str, str] = {}
    if not target.passthrough_outputs and context.allows(Interface.RENAME):
        graph, renamed = shield.passed_inputs(graph)
    if graph is model.graph:
        return None
    return Outcome(
        model.with_graph(graph),
        "put Identity before outputs that no node computed",
        tuple(f"The output {old!r} is also an input, so it is now called {new!r}." for old, new in renamed.items()),
        SampleMap(renamed_outputs=renamed),
    )


class _Shield:
    def __init__(self, model: Model, context: Context) -> None:
        self._objects = context.objector(model)
        self._constants = model.graph.all_constants()
        self._namer = Namer.for_tensors(model.graph)
        self._opset = model.opset

    def _identity(self, source: str, result: str) -> Node:
        return Node("Identity", (source,), (result,), {}, self._opset)

    def _copy(self, source: str, result: str, constants: dict[str, Tensor]) -> Node:
        """An Identity, or ConstantOfShape for an empty constant that the target would misread."""
        identity = self._identity(source, result)
        tensor = self._constants.get(source)
        if tensor is None or tensor.size or not self._objects(identity):
            return identity
        shape = self._namer.fresh(f"{source}_shape")
        constants[shape] = Tensor(np.array(tensor.shape, np.int64))
        return Node(
            "ConstantOfShape", (shape,), (result,), {"value": Tensor(np.zeros(1, tensor.array.dtype))}, self._opset
        )

    def subgraph_results(self, graph: Graph) -> Graph:
        return graph.with_nodes([node.map_bodies(lambda body: map_graphs(body, self._body)) for node in graph.nodes])

    def _body(self, body: Graph) -> Graph:
        unclaimed = {*body.input_names, *(name for node in body.nodes for name in node.outputs)}
        added = []
        outputs = []
        constants = dict(body.constants)
        for port in body.outputs:
            if port.name in unclaimed:
                unclaimed.remove(port.name)
                outputs.append(port)
            else:
                added.append(self._copy(port.name, self._namer.fresh(f"{port.name}_out"), constants))
                outputs.append(replace(port, name=added[-1].result))
        if not added:
            return body
        shielded = replace(body, nodes=(*body.nodes, *added), outputs=tuple(outputs), constants=constants)
        return prune_orphans(shielded, body)

    def constant_outputs(self, graph: Graph) -> Graph:
        constants = dict(graph.constants)
        added = []
        for name in graph.output_names:
            if name in constants:
                source = self._namer.fresh(f"{name}_value")
                constants[source] = constants.pop(name)
                added.append(self._identity(source, name))
        return replace(graph, nodes=(*added, *graph.nodes), constants=constants) if added else graph

    def passed_inputs(self, graph: Graph) -> tuple[Graph, dict[str, str]]:
        """Outputs that are inputs too. Returns their new names as well."""
        both = [name for name in dict.fromkeys(graph.output_names) if name in graph.input_names]
        renamed = {name: self._namer.fresh(f"{name}_out") for name in both}
        if not renamed:
            return graph, renamed
        added = [self._identity(old, new) for old, new in renamed.items()]
        outputs = tuple(replace(port, name=renamed.get(port.name, port.name)) for port in graph.outputs)
        return replace(graph, nodes=(*graph.nodes, *added), outputs=outputs), renamed
