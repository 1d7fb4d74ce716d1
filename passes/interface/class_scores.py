"""scikit-learn's converter ends a classifier in a ZipMap, which most targets cannot hand back."""

from __future__ import annotations

from dataclasses import replace

from onnxfix._toolkit.graph import Fact, Model, Node, Operands, Port, dtypes, facts_of
from onnxfix._toolkit.passes import Caveats, Context, Interface, Outcome, brief

from ..lower.ml.scores import ML


def unzip_class_scores(model: Model, context: Context) -> Outcome | None:
    """Give a classifier's scores as a matrix, where the target lacks the ZipMap that makes a list of dictionaries."""
    graph = model.graph
    maps = [node for node in graph.nodes if node.kind == f"{ML}ZipMap" and node.result in graph.output_names]
    if not maps or not context.allows(Interface.RETYPE):
        return None
    objects = context.objector(model)
    index = graph.index
    facts = facts_of(model)
    maps = [node for node in maps if objects(node) and not index.readers(node.result)]
    if not maps:
        return None
    copies = {node: Node("Identity", node.inputs, node.outputs, {}, model.opset, node.name) for node in maps}
    ports = {node.result: _matrix_port(Operands(node, facts)) for node in maps}
    graph = replace(
        graph,
        nodes=tuple(copies.get(node, node) for node in graph.nodes),
        outputs=tuple(ports.get(port.name, port) for port in graph.outputs),
        hints={name: hint for name, hint in graph.hints.items() if name not in ports},
    )
    warnings = tuple(
        f"The output {node.result!r} is now a matrix instead of a list of dictionaries, which {context.target.title} "
        f"lacks. Its columns are the classes {brief(str(_classes(Operands(node, facts))), 80)}."
        for node in maps
    )
    summary = f"removed the ZipMap of {', '.join(ports)}"
    return Outcome(model.with_graph(graph), summary, warnings, caveats=Caveats(retyped=True))


def _matrix_port(zip_map: Operands) -> Port:
    """An output must have a rank, and ONNX infers none for the scores of most classifiers."""
    shape = zip_map.input(0).declaration().shape or (None, len(_classes(zip_map)))
    return Port(zip_map.node.result, Fact(dtypes.FLOAT, shape))


def _classes(zip_map: Operands) -> list[int | str]:
    return list(zip_map.get("classlabels_strings") or zip_map.get("classlabels_int64s") or ())
