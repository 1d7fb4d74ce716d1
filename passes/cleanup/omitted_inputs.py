"""Drop the empty names at the end of nodes' inputs."""

from __future__ import annotations

from dataclasses import replace

from onnxfix._toolkit.graph import Model, Node, map_nodes, schemas, without_trailing
from onnxfix._toolkit.passes import Context, Outcome, counted


def drop_omitted_inputs(model: Model, context: Context) -> Outcome | None:
    """Drop empty names at the end of a node's inputs. They are valid, but old parsers take them for tensors."""
    trimmed = {node.result for node in model.graph.all_nodes() if _ends_in_omitted_input(node)}
    if not trimmed:
        return None

    def trim(node: Node) -> Node:
        return replace(node, inputs=without_trailing(node.inputs)) if node.result in trimmed else node

    return Outcome(model.with_graph(map_nodes(model.graph, trim)), f"trimmed {counted(len(trimmed), 'node')}")


def _ends_in_omitted_input(node: Node) -> bool:
    # A Loop must list its first two inputs.
    return node.inputs[-1:] == ("",) and schemas.is_standard(node) and node.op != "Loop"
