"""What MXNet's exporter gets wrong in the form of a node."""

from __future__ import annotations

from onnxfix._toolkit.graph import Facts, Model, Node, facts_of, map_nodes

from .wording import some

_PARAMETERS = slice(1, 5)


def repair_mxnet_faults(model: Model, found: list[str]) -> Model:
    """MXNet writes spatial=0, which asks for parameters for each pixel, beside parameters for each channel.

    This runs before the repair of forms, which would take the attribute at its word.
    """
    if not any("spatial" in node.attrs for node in model.graph.all_nodes()):
        return model
    facts = facts_of(model)
    fixed = []

    def fix(node: Node) -> Node:
        if node.kind != "BatchNormalization" or node.attrs.get("spatial") != 0 or not _is_per_channel(node, facts):
            return node
        fixed.append(node.label)
        return node.with_attrs(spatial=None)

    graph = map_nodes(model.graph, fix)
    if fixed:
        found.append(f"removed spatial=0 from BatchNormalization with parameters for each channel: {some(fixed)}")
    return model.with_graph(graph)


def _is_per_channel(node: Node, facts: Facts) -> bool:
    return all(facts[name].rank == 1 for name in node.inputs[_PARAMETERS])
