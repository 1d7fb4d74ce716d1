"""Cut a model at its step functions, so that a tie which a runtime tips hides no fault behind it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from onnxfix._graph import dtypes
from onnxfix._graph.edits import Namer, rename_node
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Model, Port
from onnxfix._graph.op_classes import DECIDING, QUANTIZING, RANKING
from onnxfix._graph.shape_tensors import from_data
from onnxfix._graph.tensor import Tensor


def cut_before_steps(model: Model) -> tuple[Model, Mapping[str, str]]:
    """End the model before each step function, and begin it again there with a new input.

    A tipped tie would hide any fault behind it. Given the reference's own values, both sides decide alike.
    Returns the tensor that each new input stands for, too.
    """
    facts = facts_of(model)
    graph = model.graph
    names = Namer.for_tensors(graph)
    computed = from_data(graph) - set(graph.input_names)
    fed: dict[str, str] = {}
    nodes = []
    for node in graph.nodes:
        is_truncation = node.op == "Cast" and facts[node.result].dtype not in dtypes.FLOATS
        if node.op in DECIDING | QUANTIZING or is_truncation:
            for name in node.inputs:
                if name in computed and name not in fed and facts[name].dtype in dtypes.FLOATS:
                    fed[name] = names.fresh("decided")
            node = replace(node, inputs=tuple(fed.get(name, name) for name in node.inputs))
        nodes.append(node)
    inputs = [Port(new, facts[old].declaration()) for old, new in fed.items()]
    outputs = [Port(old, facts[old].declaration()) for old in fed if old not in graph.output_names]
    graph = replace(graph, nodes=tuple(nodes), inputs=(*graph.inputs, *inputs), outputs=(*graph.outputs, *outputs))
    return model.with_graph(graph), {new: old for old, new in fed.items()}


def ranked_positions(model: Model) -> list[str]:
    """The indices that a ranking gives and other nodes read. Among equal values they may be any."""
    facts = facts_of(model)
    read = {name for node in model.graph.nodes for name in node.reads}
    results = [name for node in model.graph.nodes if node.op in RANKING for name in node.outputs]
    return [name for name in results if name in read and facts[name].dtype == dtypes.INT64]


def with_fixed_positions(model: Model, positions: Mapping[str, Any]) -> Model:
    """The readers of these indices get the reference's own, and the runtime's become outputs."""
    facts = facts_of(model)
    graph = model.graph
    names = Namer.for_tensors(graph)
    fixed = {name: names.fresh("positions") for name in positions}
    nodes = tuple(replace(rename_node(node, fixed), outputs=node.outputs) for node in graph.nodes)
    shown = [Port(name, facts[name].declaration()) for name in positions if name not in graph.output_names]
    constants = {**graph.constants, **{fixed[name]: Tensor(value) for name, value in positions.items()}}
    return model.with_graph(replace(graph, nodes=nodes, outputs=(*graph.outputs, *shown), constants=constants))
