"""Make onnxruntime itself round a float16 model as a GPU does. Unlike the lockstep run, this takes one session."""

from __future__ import annotations

from dataclasses import replace

from onnxfix._graph import dtypes
from onnxfix._graph.edits import Namer, map_graphs
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Graph, Model, Node


def rounding_after_each_node(model: Model) -> Model:
    """On a CPU, onnxruntime runs a chain of float16 nodes in float32, which hides overflow and most rounding.

    It has a float16 kernel for Identity, so one after each node makes it round there, as a GPU does.
    """
    facts = facts_of(model)
    names = Namer.for_tensors(model.graph)

    def rounded(graph: Graph) -> Graph:
        nodes = []
        for node in graph.nodes:
            halves = [name for name in node.outputs if name and facts[name].dtype == dtypes.FLOAT16]
            unrounded = {name: names.fresh(f"{name}_unrounded") for name in halves if not facts[name].container}
            nodes.append(replace(node, outputs=tuple(unrounded.get(name, name) for name in node.outputs)))
            nodes += [Node("Identity", (source,), (name,), {}, model.opset) for name, source in unrounded.items()]
        return graph.with_nodes(nodes)

    return model.with_graph(map_graphs(model.graph, rounded))
