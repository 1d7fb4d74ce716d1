"""Nodes that pass the checker and fail when run, where the exporter's intent is known."""

from __future__ import annotations

import numpy as np

from onnxfix._toolkit.graph import (
    Graph,
    Model,
    Namer,
    Node,
    Operands,
    Tensor,
    facts_of,
    listed,
    map_graphs,
    prune_orphans,
)

from .wording import some


def repair_exporter_faults(model: Model, found: list[str]) -> Model:
    if model.header.producer_name == "pytorch" and model.header.producer_version.split(".")[:2] == ["1", "3"]:
        model = _with_whole_resize_sizes(model, found)
    return _with_per_channel_slopes(model, found)


def _with_whole_resize_sizes(model: Model, found: list[str]) -> Model:
    """PyTorch 1.3 writes 1 for the batch and the channels in Resize's sizes. Its interpolate never changes those."""
    facts = facts_of(model)
    names = Namer.for_tensors(model.graph)
    fixed = []

    def fix(graph: Graph) -> Graph:
        nodes = []
        constants: dict[str, Tensor] = {}
        for node in graph.nodes:
            operands = Operands(node, facts)
            sizes = listed(operands, "sizes") if node.kind == "Resize" and model.opset == 11 else None
            if sizes and sizes[:2] == [1, 1] and (operands.input(0).shape or ())[:2] != (1, 1):
                zero, two, end, shape, kept, spatial, whole = (names.fresh(f"{node.result}/~sizes") for _ in range(7))
                constants |= {
                    name: Tensor(np.array([n], np.int64)) for name, n in ((zero, 0), (two, 2), (end, len(sizes)))
                }
                nodes += [
                    Node("Shape", node.inputs[:1], (shape,), {}, node.opset),
                    Node("Slice", (shape, zero, two, zero), (kept,), {}, node.opset),
                    Node("Slice", (node.inputs[3], two, end, zero), (spatial,), {}, node.opset),
                    Node("Concat", (kept, spatial), (whole,), {"axis": 0}, node.opset),
                ]
                node = node.with_input(3, whole)
                fixed.append(node.label)
            nodes.append(node)
        return graph.with_nodes(nodes, constants)

    graph = map_graphs(model.graph, fix)
    if fixed:
        found.append(f"kept the batch and channels that PyTorch 1.3 tells Resize to shrink to 1: {some(fixed)}")
    return model.with_graph(graph)


def _with_per_channel_slopes(model: Model, found: list[str]) -> Model:
    """A slope of shape [C] lines up with the last axis. Where it does fit there, the model is valid and stays."""
    if not any(node.op == "PRelu" for node in model.graph.all_nodes()):
        return model
    facts = facts_of(model)
    names = Namer.for_tensors(model.graph)
    fixed = []
    has_dynamic_sizes = any(not isinstance(size, int) for p in model.graph.inputs for size in (p.fact.shape or ())[1:])

    def is_misaligned(node: Node) -> bool:
        shape = facts[node.inputs[0]].shape or ()
        slope = facts[node.inputs[1]].static_shape
        if len(shape) < 3 or slope is None or len(slope) != 1 or slope[0] == 1 or shape[1] != slope[0]:
            return False
        return shape[-1] != slope[0] and (isinstance(shape[-1], int) or has_dynamic_sizes)

    def fix(graph: Graph) -> Graph:
        nodes = []
        constants = {}
        for node in graph.nodes:
            if node.kind == "PRelu" and is_misaligned(node):
                shape = np.array([-1] + [1] * ((facts[node.inputs[0]].rank or 0) - 2), np.int64)
                wanted = names.fresh(f"{node.result}/~shape")
                slope = names.fresh(f"{node.inputs[1]}/~per_channel")
                if tensor := facts[node.inputs[1]].tensor:
                    constants[slope] = Tensor(tensor.array.reshape(shape))
                else:
                    constants[wanted] = Tensor(shape)
                    nodes.append(Node("Reshape", (node.inputs[1], wanted), (slope,), {}, node.opset))
                node = node.with_input(1, slope)
                fixed.append(node.label)
            nodes.append(node)
        return graph.with_nodes(nodes, constants)

    graph = prune_orphans(map_graphs(model.graph, fix), model.graph)
    if fixed:
        found.append(f"aligned PRelu's slope with the channels: {some(fixed)}")
    return model.with_graph(graph)
