"""Give each reader of a constant its own copy, and each input a reader, where the target needs that."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from onnxfix._toolkit.graph import Model, Namer, Node
from onnxfix._toolkit.passes import Context, Outcome, counted, first_few
from onnxfix._toolkit.targets import constant_uses, shared_constants, unread_inputs


def copy_shared_constants(model: Model, context: Context) -> Outcome | None:
    graph = model.graph
    if context.target.shared_constants or not (shared := shared_constants(graph)):
        return None
    namer = Namer.for_tensors(graph)
    constants = dict(graph.constants)
    copies: dict[str, dict[Hashable, str]] = {name: {} for name in shared}
    inputs = {node: list(node.inputs) for node in graph.nodes}
    for node, position, key in constant_uses(graph):
        name = node.inputs[position]
        if name not in copies:
            continue
        if key not in copies[name]:
            copies[name][key] = namer.fresh(name) if copies[name] else name
            constants[copies[name][key]] = constants[name]
        inputs[node][position] = copies[name][key]
    nodes = tuple(replace(node, inputs=tuple(names)) for node, names in inputs.items())
    summary = f"gave the readers of {counted(len(shared), 'constant')} their own copies"
    return Outcome(model.with_graph(replace(graph, nodes=nodes, constants=constants)), summary)


def read_every_input(model: Model, context: Context) -> Outcome | None:
    graph = model.graph
    if context.target.unread_inputs or not (unread := unread_inputs(graph)):
        return None
    namer = Namer.for_tensors(graph)
    # They stand first, as a runtime may take the last node for the model's result.
    readers = [Node("Identity", (name,), (namer.fresh(f"{name}_unread"),), {}, model.opset) for name in unread]
    summary = f"put Identity behind {first_few(unread)}, which no node read"
    return Outcome(model.with_graph(replace(graph, nodes=(*readers, *graph.nodes))), summary)
