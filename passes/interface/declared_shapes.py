"""The shapes that a file declares, where a target would be misled by them."""

from __future__ import annotations

import collections
from collections.abc import Collection
from dataclasses import replace

from onnxfix._toolkit.graph import Dim, Graph, Model, Namer, Port, facts_of, map_graphs, shapes_clash
from onnxfix._toolkit.passes import Context, Interface, Outcome, first_few
from onnxfix._toolkit.targets import misleading_size_names

from ..repair.declarations import confirmed_hints


def correct_output_sizes(model: Model, context: Context) -> Outcome | None:
    """A wrong declaration behind a custom operator shows only once that is lowered."""
    if not context.original.domains or not context.allows(Interface.RESIZE):
        return None
    facts = facts_of(model)
    wrong = [port.name for port in model.graph.outputs if shapes_clash(port.fact.shape, facts[port.name].shape)]
    if not wrong:
        return None
    return Outcome(_redeclared(model, wrong), f"corrected the declared shape of {first_few(wrong)}")


def declare_fixed_sizes(model: Model, context: Context) -> Outcome | None:
    """Sizes may reach the ends of a cut only once all is folded, and pass a custom operator once that is lowered."""
    options = context.options
    are_fixed = context.original.domains and (options.fix_shape or options.fix_size)
    ends = set(map(context.samples.output_name, context.pinned))
    vague = [p.name for p in model.graph.outputs if p.fact.static_shape is None and (are_fixed or p.name in ends)]
    known = [name for name in vague if facts_of(model)[name].static_shape]
    if not known or not context.allows(Interface.RESIZE):
        return None
    return Outcome(_redeclared(model, known), f"declared the static shape of {first_few(known)}")


def _redeclared(model: Model, names: Collection[str]) -> Model:
    facts = facts_of(model)
    outputs = (replace(p, fact=facts[p.name].declaration()) if p.name in names else p for p in model.graph.outputs)
    return model.with_graph(replace(model.graph, outputs=tuple(outputs)))


def unname_sizes(model: Model, context: Context) -> Outcome | None:
    misleading = misleading_size_names(context.target, model) if context.allows(Interface.RESIZE) else set()
    if not misleading:
        return None

    def unnamed(port: Port) -> Port:
        if port.fact.shape is None:
            return port
        shape = tuple(None if size in misleading else size for size in port.fact.shape)
        return replace(port, fact=replace(port.fact, shape=shape))

    def unname(graph: Graph) -> Graph:
        hints = {name: unnamed(port) for name, port in graph.hints.items()}
        inputs = tuple(map(unnamed, graph.inputs))
        return replace(graph, inputs=inputs, outputs=tuple(map(unnamed, graph.outputs)), hints=hints)

    names = first_few([repr(name) for name in sorted(misleading)])
    return Outcome(model.with_graph(map_graphs(model.graph, unname)), f"took the names {names} off dynamic sizes")


def untie_branch_sizes(model: Model, context: Context) -> Outcome | None:
    """A merged decoder gets an empty cache for the branch that is not taken, whatever the names of its sizes say."""
    if not context.target.ties_sizes_by_name or not context.allows(Interface.RESIZE):
        return None
    graph = model.graph
    branches = _branches_that_read(graph)
    namer = Namer(size for port in graph.inputs for size in port.fact.shape or () if isinstance(size, str))
    # For each name of a size, its name in the inputs of each branch. The first of those keeps it.
    names: dict[str, dict[Graph | None, str]] = collections.defaultdict(dict)

    def untied(size: Dim, branch: Graph | None) -> Dim:
        if isinstance(size, str) and branch not in names[size]:
            names[size][branch] = namer.fresh(size) if names[size] else size
        return names[size][branch] if isinstance(size, str) else size

    def redeclared(port: Port) -> Port:
        if not port.fact.shape:
            return port
        batch, *others = port.fact.shape
        shape = (batch, *(untied(size, branches.get(port.name)) for size in others))
        return replace(port, fact=replace(port.fact, shape=shape))

    inputs = tuple(map(redeclared, graph.inputs))
    if not (split := [name for name, by_branch in names.items() if len(by_branch) > 1]):
        return None
    summary = f"gave {first_few(split)} another name in the inputs of a branch"
    return Outcome(model.with_graph(replace(graph, inputs=inputs)), summary)


def _branches_that_read(graph: Graph) -> dict[str, Graph | None]:
    """For each tensor, the branch of an If that alone reads it, if there is one."""
    found: dict[str, Graph | None] = dict.fromkeys(graph.output_names)
    for node in graph.nodes:
        found |= dict.fromkeys(node.inputs if node.kind == "If" else node.reads)
        for branch in node.bodies.values() if node.kind == "If" else ():
            found |= {name: None if name in found else branch for name in branch.free_names}
    return found


def list_inner_types(model: Model, context: Context) -> Outcome | None:
    if not any(graph.hints for graph in model.graph.graphs()):
        return None
    if context.target.value_info:
        return Outcome(model.with_graph(confirmed_hints(model)))
    graph = map_graphs(model.graph, lambda inner: replace(inner, hints={}))
    return Outcome(model.with_graph(graph), "removed the declared shapes of inner tensors")
