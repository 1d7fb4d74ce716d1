"""Remove nodes that do nothing."""

from __future__ import annotations

from onnxfix._toolkit.graph import Graph, Model, map_graphs, prune, rename
from onnxfix._toolkit.passes import Context, Outcome, counted


def _size(graph: Graph) -> tuple[int, int]:
    return sum(1 for _ in graph.all_nodes()), len(graph.all_constants())


def remove_identities(model: Model, context: Context) -> Outcome | None:
    """Remove Identity nodes, which hide constants from the parsers of TensorRT 7 and 8."""
    names: dict[str, str] = {}

    def source(name: str) -> str:
        trail = []
        while name in names:
            trail.append(name)
            name = names[name]
        names.update(dict.fromkeys(trail, name))
        return name

    def bypass(graph: Graph) -> Graph:
        outputs = set(graph.output_names)
        written: set[str] = set()
        kept = []
        for node in graph.nodes:
            if node.kind != "Identity":
                written.update(node.outputs)
            elif node.result not in outputs:
                names[node.result] = source(node.inputs[0])
                continue
            elif (origin := source(node.inputs[0])) in written and origin not in outputs:
                names[origin] = node.result  # The output keeps its name, so the node before takes it.
                continue
            kept.append(node)
        return graph.with_nodes(kept)

    graph = map_graphs(model.graph, bypass)
    if not names:
        return None
    graph = rename(graph, {name: source(name) for name in list(names)})
    return Outcome(model.with_graph(graph), f"removed {counted(len(names), 'Identity node')}")


def remove_dead_code(model: Model, context: Context) -> Outcome | None:
    """Remove the nodes and weights that no output depends on. Inputs stay."""
    graph = prune(model.graph)
    if graph is model.graph:
        return None
    nodes, constants = (before - after for before, after in zip(_size(model.graph), _size(graph), strict=True))
    parts = [counted(count, kind) for count, kind in ((nodes, "node"), (constants, "constant")) if count]
    return Outcome(model.with_graph(graph), f"removed {' and '.join(parts)}")
