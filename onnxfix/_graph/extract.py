"""Cutting a subgraph out of a model."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from onnxfix._graph import dtypes
from onnxfix._graph.edits import Namer, prune, read_names
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Graph, Model, Node, Port
from onnxfix._graph.tensor import Tensor


def fragment(model: Model, nodes: Collection[Node], outputs: Collection[str], constants: Mapping[str, Tensor]) -> Graph:
    """A graph of these nodes and the constants that they read. It has no inputs: its free names must be fed."""
    graph = Graph(tuple(nodes), (), _ports(model, outputs), {})
    return replace(graph, constants={name: constants[name] for name in graph.free_names if name in constants})


def _ports(model: Model, names: Iterable[str]) -> tuple[Port, ...]:
    return tuple(Port(name, facts_of(model)[name]) for name in names)


def with_outputs(model: Model, names: Sequence[str]) -> Model:
    """All the nodes and inputs, with these tensors as the outputs."""
    return model.with_graph(replace(model.graph, outputs=_ports(model, names)))


def front_of(model: Model, names: Sequence[str]) -> Model:
    """Only the nodes that lead to these tensors, with all the inputs."""
    return model.with_graph(prune(with_outputs(model, names).graph))


def between(model: Model, starts: Sequence[Port], ends: Sequence[Port]) -> Model:
    """What it takes to compute `ends`, given `starts` and the model's own inputs. Unread inputs are left out."""
    graph = model.graph
    given = {port.name: port for port in starts}
    constants = {**graph.constants, **_known_without(model, given)}
    nodes = [node for node in graph.nodes if node.result not in constants]
    graph = replace(graph, nodes=tuple(nodes), constants=constants, outputs=tuple(ends))
    graph = prune(_without_writers(graph, given))
    read = read_names(graph)
    candidates = given | {port.name: port for port in graph.inputs if port.name not in given}
    graph = replace(graph, inputs=tuple(port for port in candidates.values() if port.name in read))
    inner = set(graph.own_names) - {*graph.input_names, *graph.output_names}
    graph = replace(graph, hints={name: port for name, port in graph.hints.items() if name in inner})
    used = {node.domain for node in graph.all_nodes()}
    domains = {name: version for name, version in model.domains.items() if name in used or model.header.functions}
    listed = tuple(port for port in model.listed_weights if port.name in graph.constants)
    return replace(model, graph=graph, domains=domains, listed_weights=listed)


def _known_without(model: Model, starts: Collection[str]) -> dict[str, Tensor]:
    """A static size or an empty tensor from before the new start is no reason to keep all that leads to it."""
    if not starts:
        return {}
    later = model.graph.index.downstream(starts)
    found = {}
    for node in model.graph.nodes:
        fact = facts_of(model)[node.result]
        if node.result in later or len(node.outputs) > 1:
            continue
        if fact.tensor:
            found[node.result] = fact.tensor
        elif fact.dtype and 0 in (fact.static_shape or ()):
            found[node.result] = Tensor(np.zeros(fact.static_shape or (), dtypes.to_numpy(fact.dtype)))
    return found


def _without_writers(graph: Graph, names: Mapping[str, Port]) -> Graph:
    """A node that is still needed for another result writes these under names that nothing reads."""
    namer = Namer.for_tensors(graph)
    nodes = []
    for node in graph.nodes:
        if any(name in names for name in node.outputs):
            outputs = (namer.fresh(f"{name}/~unused") if name in names else name for name in node.outputs)
            node = replace(node, outputs=tuple(outputs))
        nodes.append(node)
    return graph.with_nodes(nodes)
