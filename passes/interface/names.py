"""Stable names for inputs and outputs."""

from __future__ import annotations

import re

from onnxfix._toolkit.graph import Graph, Model, Namer, rename_clear
from onnxfix._toolkit.passes import Context, InputError, Interface, Outcome, SampleMap, first_few, unknown_name

# A counter, PyTorch's suffix on a commonplace variable, or a name made from a node's.
_GENERATED = re.compile(
    r"\d+|(input|inputs?\d*|output|out|x\d*|y|z|t|tensor|data|result|ret|self|argument_\d+)\.[1-9]\d*|(input|x)\.0"
    r"|(onnx|aten|prim)::.*|.*/.*_output_\d+"
)


def stabilize_names(model: Model, context: Context) -> Outcome | None:
    """Call exporter-made inputs and outputs, such as input.1 and 135, input_0 and output_0 by position.

    Names that a person chose stay, unless the target cannot bind them.
    """
    interface = list(dict.fromkeys([*model.graph.input_names, *model.graph.output_names]))
    asked = context.options.rename
    for name in asked:
        if name not in interface:
            raise unknown_name("input or output", name, interface)
    final = [asked.get(name, name) for name in interface]
    if clashes := [name for name in asked.values() if final.count(name) > 1]:
        raise InputError(f"--rename would give two inputs or outputs the name {clashes[0]!r}.")
    if not context.allows(Interface.RENAME):
        return None
    stems = _better_names(model.graph, context)
    namer = Namer(final)
    renames = {name: namer.fresh(stems[name]) for name in interface if name in stems and name not in asked}
    renames |= {old: new for old, new in asked.items() if old != new}
    if not renames:
        return None
    graph, every = rename_clear(model.graph, renames)
    summary = first_few([f"{old} -> {new}" for old, new in renames.items()])
    return Outcome(model.with_graph(graph), summary, samples=SampleMap(renamed=every))


def _better_names(graph: Graph, context: Context) -> dict[str, str]:
    def is_generated(name: str) -> bool:
        return bool(_GENERATED.fullmatch(name)) and name not in context.pinned

    better = {name: f"output_{index}" for index, name in enumerate(graph.output_names) if is_generated(name)}
    for index, name in enumerate(graph.input_names):
        if is_generated(name):
            better[name] = f"input_{index}"
        elif context.target.identifier_inputs and not (name.isascii() and name.isidentifier()):
            better[name] = re.sub(r"^(?=\d)", "input_", re.sub(r"\W", "_", name, flags=re.ASCII))
    return better
