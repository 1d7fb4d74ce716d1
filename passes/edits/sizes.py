"""--fix-shape and --fix-size: make dynamic sizes static."""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping
from dataclasses import replace

from onnxfix._toolkit.graph import Dim, Fact, Graph, Model, Node, Port, Shape, facts_of, map_graphs, shapes_clash
from onnxfix._toolkit.passes import (
    DYNAMIC,
    EditContext,
    Edited,
    InputError,
    Narrower,
    following_sizes,
    require_size_names,
    unknown_name,
)


def fix_sizes(model: Model, context: EditContext) -> Edited | None:
    """A named size gets its value in every input and output that has it, and so do the sizes that follow."""
    options = context.options
    if not options.fix_shape and not options.fix_size:
        return None
    shapes = _asked_shapes(model, options.fix_shape)
    require_size_names(model.graph.inputs, options.fix_size)
    values = _named_values(model, shapes, options.fix_size)
    following = following_sizes(model, values) if options.fix_size else {}

    def fixed(port: Port) -> Port:
        shape = port.fact.shape and tuple(following.get((port.name, i), size) for i, size in enumerate(port.fact.shape))
        return _with_values(_with_shape(port, shapes.get(port.name, shape)), values)

    narrowed = model.with_graph(replace(model.graph, inputs=tuple(map(fixed, model.graph.inputs))))
    _require_consistent(model, narrowed, "--fix-shape" if options.fix_shape else "--fix-size")
    changes = [
        f"{new.name} is now {_shown(new.fact)}"
        for old, new in zip(model.graph.inputs, narrowed.graph.inputs, strict=True)
        if new.name in shapes or old.fact.shape != new.fact.shape
    ]
    return Edited(_with_known_sizes(narrowed, values), ", ".join(changes), Narrower())


def _shown(fact: Fact) -> str:
    return "[" + ", ".join("?" if size is None else str(size) for size in fact.shape or ()) + "]"


def _with_shape(port: Port, shape: Shape | None) -> Port:
    return replace(port, fact=replace(port.fact, shape=shape))


def _with_values(port: Port, values: Mapping[Dim, int]) -> Port:
    return _with_shape(port, port.fact.shape and tuple(values.get(size, size) for size in port.fact.shape))


def _asked_shapes(model: Model, asked: Mapping[str, tuple[int, ...]]) -> dict[str, Shape]:
    """With the declared size in place of each -1."""
    declared = {port.name: port.fact for port in model.graph.inputs}
    shapes = {}
    for name, sizes in asked.items():
        if name not in declared:
            raise unknown_name("input", name, declared)
        fact = declared[name]
        given = tuple(None if size == DYNAMIC else size for size in sizes)
        if fact.container or shapes_clash(given, fact.shape):
            raise InputError(f"--fix-shape gives {name!r} the shape {list(sizes)}, but it is {fact}.")
        old = fact.shape or (None,) * len(sizes)
        if any(new is None and isinstance(size, int) for new, size in zip(given, old, strict=True)):
            raise InputError(
                f"--fix-shape has a -1 where the size of {name!r} is static: it is {fact}. "
                "Only a batch can be made dynamic; for another size, export the model again."
            )
        shapes[name] = tuple(size if new is None else new for new, size in zip(given, old, strict=True))
    return shapes


def _named_values(model: Model, shapes: Mapping[str, Shape], asked: Mapping[str, int]) -> dict[Dim, int]:
    """What --fix-size says, and what --fix-shape implies where it gives a name only one value."""
    implied: dict[str, set[int]] = collections.defaultdict(set)
    for port in model.graph.inputs:
        for size, value in zip(port.fact.shape or (), shapes.get(port.name, ()), strict=False):
            if isinstance(size, str) and isinstance(value, int):
                implied[size].add(value)
    for name, value in asked.items():
        if other := implied[name] - {value}:
            raise InputError(f"--fix-size makes {name!r} {value}, and --fix-shape makes it {min(other)}.")
    # A name such as "?" only says that a size is unknown.
    values: dict[Dim, int] = {name: min(all_) for name, all_ in implied.items() if len(all_) == 1 and name[0].isalpha()}
    values.update(asked.items())
    return values


def changes_element_count(node: Node, model: Model) -> bool:
    """ONNX's inference lets such a Reshape pass."""
    if node.kind != "Reshape":
        return False
    old = facts_of(model)[node.inputs[0]].static_shape
    new = facts_of(model)[node.result].static_shape
    return old is not None and new is not None and math.prod(old) != math.prod(new)


def _require_consistent(before: Model, after: Model, flag: str) -> None:
    errors = facts_of(after).errors
    for node in after.graph.nodes:
        why = errors.get(node.result)
        if changes_element_count(node, after):
            why = f"{facts_of(after)[node.inputs[0]]} cannot become {facts_of(after)[node.result]}."
        if why and node.result not in facts_of(before).errors:
            raise InputError(f"The model does not take the sizes in {flag}: at {node.op} {node.label!r}, {why}")


def _with_known_sizes(model: Model, values: Mapping[Dim, int]) -> Model:
    """Declare each size that has become known, wherever the file declares a shape."""
    facts = facts_of(model)

    def refined(port: Port) -> Port:
        old = port.fact.shape
        if not old:
            return port
        inferred = facts[port.name].shape
        if inferred is None or len(inferred) != len(old):
            inferred = (None,) * len(old)
        # An exporter may have reused an input's name for a size that differs, so such a name gives no value.
        shape = tuple(
            known if isinstance(known, int) else None if size in values else size
            for size, known in zip(old, inferred, strict=True)
        )
        return _with_shape(port, shape)

    def refine(graph: Graph) -> Graph:
        hints = {name: refined(port) for name, port in graph.hints.items()}
        return replace(graph, outputs=tuple(map(refined, graph.outputs)), hints=hints)

    return model.with_graph(map_graphs(model.graph, refine))
