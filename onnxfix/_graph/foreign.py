"""Put back the details that another tool dropped from a model."""

from __future__ import annotations

from dataclasses import replace

from onnx import AttributeProto

from onnxfix._graph.edits import map_graphs
from onnxfix._graph.ir import Graph, Model, Node, Port


def with_original_details(edited: Model, original: Model) -> Model:
    """Metadata, doc strings, unusual attributes and types, wherever the name still exists."""
    nodes = {node.result: node for node in original.graph.all_nodes()}
    ports = {port.name: port for graph in original.graph.graphs() for port in (*graph.inputs, *graph.outputs)}
    hints = {name: port for graph in original.graph.graphs() for name, port in graph.hints.items()}

    def restore_node(node: Node) -> Node:
        old = nodes.get(node.result)
        if old is None or old.kind != node.kind:
            return node
        unusual = {name: value for name, value in old.attrs.items() if isinstance(value, AttributeProto)}
        return replace(node, attrs={**unusual, **node.attrs}, notes=old.notes)

    def restore_port(port: Port) -> Port:
        old = ports.get(port.name)
        return port if old is None else replace(port, source=old.source) if old.fact.dtype else old

    def restore(graph: Graph) -> Graph:
        return replace(
            graph,
            nodes=tuple(map(restore_node, graph.nodes)),
            inputs=tuple(map(restore_port, graph.inputs)),
            outputs=tuple(map(restore_port, graph.outputs)),
            hints={name: hints[name] for name in graph.own_names if name in hints},
        )

    graph = replace(map_graphs(edited.graph, restore), header=original.graph.header)
    return replace(original, graph=graph, domains={**original.domains, **edited.domains})
