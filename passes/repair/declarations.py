"""What the file declares about shapes and types, against what its nodes compute."""

from __future__ import annotations

import re
from dataclasses import replace

from onnxfix._toolkit.graph import (
    Dim,
    Fact,
    Graph,
    Model,
    Namer,
    Port,
    declared_size,
    facts_of,
    map_graphs,
    schemas,
    shapes_clash,
)
from onnxfix._toolkit.passes import InputError

from .wording import some


def _is_negative(size: Dim) -> bool:
    return isinstance(size, int) and size < 0


def repair_input_sizes(model: Model, found: list[str]) -> Model:
    """A dimension of -1 gets a name. Each gets its own, as nothing says that two of them are equal."""
    fixed = []
    names = Namer(size for port in model.graph.inputs for size in port.fact.shape or () if isinstance(size, str))

    def named(port: Port, is_input: bool) -> Port:
        if not any(map(_is_negative, port.fact.shape or ())):
            return port
        fixed.append(port.name)
        stem = re.sub(r"^(?![A-Za-z])", "d", re.sub(r"\W", "_", port.name, flags=re.ASCII))
        shape = list(port.fact.shape or ())
        for axis, size in enumerate(shape):
            if _is_negative(size):
                shape[axis] = names.fresh(f"{stem}_dim{axis}") if is_input else None
        return replace(port, fact=replace(port.fact, shape=tuple(shape)))

    def fix(graph: Graph) -> Graph:
        count = len(fixed)
        is_main = graph.inputs is model.graph.inputs and graph.header is model.graph.header
        inputs = tuple(named(port, is_main) for port in graph.inputs)
        outputs = tuple(named(port, False) for port in graph.outputs)
        hints = {name: named(port, False) for name, port in graph.hints.items()}
        return graph if len(fixed) == count else replace(graph, inputs=inputs, outputs=outputs, hints=hints)

    for port in model.graph.inputs:
        if not port.fact.dtype and not port.fact.container:
            raise InputError(f"The input {port.name!r} has no type. Correct this where the model is made.")
    graph = map_graphs(model.graph, fix)
    if fixed:
        found.append(f"turned dimensions of -1 into dynamic ones in {some(fixed)}")
    return model.with_graph(graph)


def _is_stale(declared: Fact, inferred: Fact) -> bool:
    if declared.container or inferred.container:
        return bool(declared.dtype or inferred.dtype)
    if declared.dtype and inferred.dtype and declared.dtype != inferred.dtype:
        return True
    # A fixed size where the input's is dynamic: the input was edited, and this was not.
    pinned = any(
        isinstance(old, int) and isinstance(declared_size(new), str)
        for old, new in zip(declared.shape or (), inferred.shape or (), strict=False)
    )
    return pinned or shapes_clash(declared.shape, inferred.shape)


def _misleads(hint: Fact, inferred: Fact) -> bool:
    """Runtimes take a constant's shape from its value, so a wrong one beside it is dropped without a word."""
    return _is_stale(Fact(hint.dtype) if inferred.stored and hint.dtype else hint, inferred)


def _is_confirmed(declared: Fact, inferred: Fact) -> bool:
    known = inferred.shape or (None,) * (declared.rank or 0)
    unproven = any(isinstance(old, int) and old != new for old, new in zip(declared.shape or (), known, strict=False))
    return not unproven and not _is_stale(declared, inferred)


def confirmed_hints(model: Model) -> Graph:
    """Keep the value_info that inference bears out, and that of custom operators, which nothing else can give."""
    facts = facts_of(model)

    def keep(graph: Graph) -> Graph:
        if not graph.hints:
            return graph
        custom = {name for node in graph.nodes if not schemas.of(node) for name in node.outputs}
        inner = set(graph.own_names) - {*graph.input_names, *graph.output_names}
        hints = {
            n: p for n, p in graph.hints.items() if n in inner and (n in custom or _is_confirmed(p.fact, facts[n]))
        }
        return graph if len(hints) == len(graph.hints) else replace(graph, hints=hints)

    return map_graphs(model.graph, keep)


def repair_declarations(model: Model, found: list[str]) -> Model:
    facts = facts_of(model)
    stale = []
    untyped = []

    def corrected(port: Port, is_main: bool) -> Port:
        old = port.fact
        new = facts[port.name].declaration()
        if _is_stale(old, facts[port.name]):
            stale.append(port.name)
        elif (
            is_main
            and not old.container
            and ((new.dtype and not old.dtype) or (old.shape is None and new.shape is not None))
        ):
            untyped.append(port.name)
        else:
            return port
        if old.shape is not None and new.shape is not None and old.rank == new.rank:
            # The author's names for dynamic sizes are kept.
            names = (a if b is None and isinstance(a, str) else b for a, b in zip(old.shape, new.shape, strict=True))
            new = Fact(new.dtype, tuple(names))
        return replace(port, fact=new if new.shape is not None or new.container else old.with_dtype(new.dtype))

    def fix(graph: Graph) -> Graph:
        is_main = graph.inputs is model.graph.inputs and graph.header is model.graph.header
        stale.extend(name for name, port in graph.hints.items() if _misleads(port.fact, facts[name]))
        inputs = tuple(corrected(port, False) for port in graph.inputs)
        outputs = tuple(corrected(port, is_main) for port in graph.outputs)
        return (
            graph
            if (inputs, outputs) == (graph.inputs, graph.outputs)
            else replace(graph, inputs=inputs, outputs=outputs)
        )

    model = model.with_graph(map_graphs(model.graph, fix))
    if stale:
        found.append(f"replaced stale shapes or types of {some(stale)}")
    if untyped:
        found.append(f"declared the type and rank of {some(untyped)}")
    return model.with_graph(confirmed_hints(model))
