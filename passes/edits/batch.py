"""--dynamic-batch: free the first axis of the inputs, with the constants that had it built in."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from onnxfix._toolkit.graph import (
    Dim,
    Facts,
    Graph,
    Model,
    Namer,
    Operands,
    Port,
    Tensor,
    facts_of,
    map_graphs,
    symbolic,
)
from onnxfix._toolkit.passes import (
    BatchAxis,
    Batched,
    EditBlocked,
    EditContext,
    Edited,
    InputError,
    Options,
    counted,
    first_few,
    splice,
    unknown_name,
)
from onnxfix._toolkit.targets import Problem

from ..repair.inlining import inlined
from .batch_site import Batch
from .batch_walk import Stuck, Walk
from .sizes import changes_element_count

_BATCH_NAME = "batch"


def free_batch(model: Model, context: EditContext) -> Edited | None:
    if not context.options.dynamic_batch and not _asks_for_another_batch(model, context.options):
        return None
    model = inlined(model, context.options.allow_op)[0]
    first = _first_input(model.graph)
    declared = _first_size(first)
    static = model if isinstance(declared, int) else _at_its_real_batch(model, first)
    size = _first_size(_first_input(static.graph))
    if not isinstance(size, int) or size == 0:
        raise InputError(f"The input {first.name!r} has no samples: it is {first.fact}.")
    name = declared if isinstance(declared, str) and declared.isidentifier() else _unused_name(static.graph)
    if unsqueezed := _with_batch_axis_kept(static, size):
        with contextlib.suppress(Stuck):
            return _freed(unsqueezed, static, size, name)
    try:
        return _freed(static, static, size, name)
    except Stuck as stuck:
        raise EditBlocked(Problem.at(stuck.node, f"the batch cannot be changed, as this node {stuck}")) from None


def _freed(model: Model, before: Model, size: int, name: str) -> Edited:
    """`model` is `before`, except that its outputs may have gained a first axis."""
    first = _first_input(model.graph)
    old = facts_of(model)
    batch = Batch(size, model.opset, old, Facts(old), Namer.for_tensors(model.graph), {}, first.name)
    input_axes = {port.name: _possible_axes(port, first, size) for port in model.graph.inputs}
    visited = zip(model.graph.nodes, Walk(model.graph, batch, input_axes).run(), strict=True)
    patches = {node.result: patch for node, patch in visited if patch.nodes[-1] is not node}
    graph = _redeclared(splice(model, patches).graph, batch, name)
    axes = _axes([*graph.input_names, *graph.output_names], batch)
    results = [name for node in model.graph.nodes for name in node.outputs]
    inner = _axes([name for name in results if old[name].rank == facts_of(before)[name].rank], batch)
    warnings = list(_warnings(model.graph, batch))
    for was, now in zip(before.graph.outputs, graph.outputs, strict=True):
        if was.fact.rank != now.fact.rank:
            axes[now.name] = BatchAxis(0, is_added=True)
            warnings.append(f"The output {now.name!r} gains a first axis for the batch, which had been squeezed away.")
    freed = [port.name for port in graph.inputs if port.name in batch.placements]
    changed = counted(len(patches), "node")
    summary = f"{first_few(freed)}: batch {size} -> any; {changed} had it built in"
    return Edited(model.with_graph(graph), summary, Batched(size, axes, inner), tuple(warnings))


def _with_batch_axis_kept(model: Model, size: int) -> Model | None:
    """A Squeeze without axes removes a batch of 1 too, and would keep any other. None if that makes no sense here."""
    facts = facts_of(model)
    namer = Namer.for_tensors(model.graph)
    nodes = []
    constants = {}
    for node in model.graph.nodes:
        squeezes_all = node.kind == "Squeeze" and not Operands(node, facts).given("axes")
        shape = facts[node.inputs[0]].static_shape if squeezes_all else None
        if size == 1 and shape and shape[0] == 1 and len(shape) > 1:
            sizes = namer.fresh(f"{node.result}/~shape")
            constants[sizes] = Tensor(np.array([1, *(each for each in shape if each != 1)], np.int64))
            node = replace(node, op="Reshape", inputs=(node.inputs[0], sizes), attrs={})
        nodes.append(node)
    if not constants:
        return None
    kept = model.with_graph(model.graph.with_nodes(nodes, constants))
    if facts_of(kept).errors.keys() - facts.errors.keys():
        return None
    outputs = []
    for port in model.graph.outputs:
        was = facts[port.name].shape
        now = facts_of(kept)[port.name].shape
        if now != was and (was is None or now != (1, *was)):
            return None
        outputs.append(port if now == was else replace(port, fact=facts_of(kept)[port.name].declaration()))
    return kept.with_graph(replace(kept.graph, outputs=tuple(outputs)))


def _first_size(port: Port) -> Dim:
    return port.fact.shape[0] if port.fact.shape else None


def _asks_for_another_batch(model: Model, options: Options) -> bool:
    ports = {port.name: port for port in model.graph.inputs}
    for name, asked in options.fix_shape.items():
        if name not in ports:
            raise unknown_name("input", name, ports)  # A cut may yet make it one.
        size = _first_size(ports[name])
        if asked and isinstance(size, int) and len(asked) == ports[name].fact.rank and asked[0] != size:
            return True
    return False


def _first_input(graph: Graph) -> Port:
    """The one whose first axis is surely the batch. A vector may be a list of settings."""
    ranked = [port for port in graph.inputs if port.fact.rank]
    if not ranked:
        raise InputError("A dynamic batch needs an input of known rank, 1 or more, and this model has none.")
    return next((port for port in ranked if port.fact.rank != 1), ranked[0])


def _at_its_real_batch(model: Model, first: Port) -> Model:
    """A file can call its batch dynamic and still have one built in, which its Reshapes give away."""
    declared = _first_size(first)
    facts = facts_of(model)
    shapes = (facts[node.inputs[1]].tensor for node in model.graph.nodes if node.kind == "Reshape")
    leading = {int(tensor.array[0]) for tensor in shapes if tensor and tensor.size}

    def at(size: int) -> Model:
        def fixed(port: Port) -> Port:
            shape = port.fact.shape
            if not shape:
                return port
            sizes = [size if each == declared and declared is not None else each for each in shape]
            if sizes[0] is None or port is first:
                sizes[0] = size
            return replace(port, fact=replace(port.fact, shape=tuple(sizes)))

        return model.with_graph(replace(model.graph, inputs=tuple(map(fixed, model.graph.inputs))))

    for size in sorted({1, *(size for size in leading if size > 0)})[:8]:
        static = at(size)
        is_worse = facts_of(static).errors.keys() - facts.errors.keys()
        if not is_worse and not any(changes_element_count(node, static) for node in static.graph.nodes):
            return static
    return at(1)


def _possible_axes(port: Port, first: Port, size: int) -> list[int | None]:
    if port.name == first.name:
        return [0]
    if _first_size(port) != size:
        return [None]
    if port.fact.rank == 1:
        return [0, None]  # It may be a setting.
    # A recurrent state has its layers first.
    return [axis for axis, each in enumerate(port.fact.shape or ()) if each == size]


def _unused_name(graph: Graph) -> str:
    taken = (size for port in graph.inputs for size in port.fact.shape or () if isinstance(size, str))
    return Namer(taken).fresh(_BATCH_NAME)


def _extent(port: Port, batch: Batch) -> int | None:
    """The old size of the axis that holds the samples. Behind a custom operator, only the declaration tells."""
    axis = batch.placements[port.name].axis
    sizes = (batch.extent(port.name), *(port.fact.shape or ())[axis : axis + 1])
    return next((size for size in sizes if isinstance(size, int)), None)


def _redeclared(graph: Graph, batch: Batch, name: str) -> Graph:
    def freed(port: Port) -> Port:
        placement = batch.placements.get(port.name)
        shape = list(port.fact.shape or ())
        if placement is None or placement.axis >= len(shape):
            return port
        per_sample = symbolic.quotient(_extent(port, batch), batch.size)
        shape[placement.axis] = None
        if isinstance(per_sample, int):
            shape[placement.axis] = name if per_sample == 1 else f"{per_sample}*{name}"
        return replace(port, fact=replace(port.fact, shape=tuple(shape)))

    def loosened(port: Port) -> Port:
        """In a subgraph, only the sizes that the trial batch left alone stay."""
        new = batch.new[port.name].shape
        if not port.fact.shape or new is None or len(new) != len(port.fact.shape):
            return port
        shape = tuple(old if old == now else None for old, now in zip(port.fact.shape, new, strict=True))
        return replace(port, fact=replace(port.fact, shape=shape))

    def loosen(body: Graph) -> Graph:
        hints = {key: loosened(port) for key, port in body.hints.items()}
        inputs = tuple(map(loosened, body.inputs))
        return replace(body, inputs=inputs, outputs=tuple(map(loosened, body.outputs)), hints=hints)

    return replace(
        graph,
        nodes=tuple(node.map_bodies(lambda body: map_graphs(body, loosen)) for node in graph.nodes),
        inputs=tuple(map(freed, graph.inputs)),
        outputs=tuple(map(freed, graph.outputs)),
        hints={key: freed(port) for key, port in graph.hints.items()},
    )


def _axes(names: Iterable[str], batch: Batch) -> dict[str, BatchAxis]:
    axes = {}
    for name in names:
        if name in batch.placements:
            repeats = batch.repeats(name)
            axes[name] = BatchAxis(batch.placements[name].axis, repeats if isinstance(repeats, int) else 1)
    return axes


def _warnings(graph: Graph, batch: Batch) -> Iterator[str]:
    for side, ports in (("input", graph.inputs), ("output", graph.outputs)):
        for port in ports:
            placement = batch.placements.get(port.name)
            if placement is None and port.fact.rank:
                yield f"The {side} {port.name!r} has no batch axis: all samples share it."
            elif placement and _extent(port, batch) not in (batch.size, None):
                yield f"The {side} {port.name!r} has the samples on axis {placement.axis}, merged with another size."
            elif placement and placement.axis != 0:
                yield f"The {side} {port.name!r} has the samples on axis {placement.axis}."
