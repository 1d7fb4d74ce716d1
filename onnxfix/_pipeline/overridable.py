"""Initializers that are listed as inputs. Passes take them for constants, but a caller may feed other values."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from onnxfix._graph import dtypes
from onnxfix._graph.facts import Fact
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Model, Node, Port
from onnxfix._graph.op_classes import SHAPE_READERS
from onnxfix._graph.shape_tensors import value_sources
from onnxfix._pipeline.interface import SampleMap
from onnxfix._targets.objections import QUANTIZERS

# Before this IR version every initializer is listed, and none can be overridden.
OVERRIDING_IR_VERSION = 4
_SIZED_BY_FLOATS = ("Range", "Resize", "Upsample")


def as_inputs(model: Model, names: Collection[str]) -> Model:
    """With these initializers as plain inputs, after the others."""
    if not names:
        return model
    constants = dict(model.graph.constants)
    ports = []
    for name in names:
        tensor = constants.pop(name)
        ports.append(Port(name, Fact(tensor.dtype, tensor.shape)))
    graph = replace(model.graph, inputs=(*model.graph.inputs, *ports), constants=constants)
    return replace(model, graph=graph, listed_weights=tuple(p for p in model.listed_weights if p.name not in names))


def as_initializers(model: Model, names: Collection[str], original: Model) -> Model:
    """Undoes `as_inputs`."""
    if not names:
        return model
    constants = {**model.graph.constants, **{name: original.graph.constants[name] for name in names}}
    inputs = tuple(port for port in model.graph.inputs if port.name not in names)
    listed = {port.name: port for port in model.listed_weights}
    in_order = {port.name: port for port in original.listed_weights if port.name in names or port.name in listed}
    graph = replace(model.graph, inputs=inputs, constants=constants)
    return replace(model, graph=graph, listed_weights=tuple((in_order | listed).values()))


def deciding_outputs(model: Model) -> tuple[str, ...]:
    """The listed initializers behind outputs that no other input has a part in. Such an output is not constant."""
    listed = [port.name for port in model.listed_weights]
    if not listed:
        return ()
    graph = model.graph
    varying = graph.index.downstream(graph.input_names, stop_at=SHAPE_READERS)
    behind = set(graph.index.walk_back(set(graph.output_names) - varying, value_sources))
    return tuple(name for name in listed if name in behind)


def built_into(result: Model, original: Model, samples: SampleMap) -> set[str]:
    """The listed initializers of the original whose present value the result relies on."""
    listed = {port.name for port in original.listed_weights}
    constants = result.graph.constants
    built_in = {name for name in listed if constants.get(name) is not original.graph.constants.get(name)}
    heirs = {node.result: node for node in result.graph.all_nodes()}
    changed = [node for node in original.graph.all_nodes() if not _is_unchanged(node, heirs, samples)]
    if not changed:
        return built_in
    sources = _known_through(original, listed)
    for node in changed:
        heir = heirs.get(samples.name(node.result))
        for index, name in enumerate(node.inputs):
            if name in listed and not (heir and heir.kind == node.kind and heir.inputs[index : index + 1] == (name,)):
                built_in.add(name)
        for name in (*node.inputs, *node.outputs):
            built_in.update(sources.get(name, ()))
    return built_in


def _is_unchanged(node: Node, heirs: dict[str, Node], samples: SampleMap) -> bool:
    heir = heirs.get(samples.name(node.result))
    if heir is None or heir.kind != node.kind or heir.inputs != tuple(map(samples.name, node.inputs)):
        return False
    return heir.attrs is node.attrs or bool(node.bodies) or heir.attrs_key == node.attrs_key


def _known_through(model: Model, listed: set[str]) -> dict[str, set[str]]:
    """For each tensor about which something is known only from the values of listed initializers: which those are."""
    small = [name for name, tensor in model.graph.constants.items() if name in listed and not tensor.is_weight]
    known = facts_of(model)
    unknown = facts_of(as_inputs(model, small))
    fixed = set(model.graph.all_constants())
    sources: dict[str, set[str]] = {}
    for node in model.graph.all_nodes():
        read = [name for name in node.inputs if name]
        # A rule may look through these at the constants behind them.
        is_transparent = node.kind in QUANTIZERS or (bool(read) and fixed.issuperset(read))
        if is_transparent and fixed.issuperset(read):
            fixed.update(node.outputs)
        if not is_transparent and all(known[name].key == unknown[name].key for name in node.outputs):
            continue
        found = {source for name in read for source in sources.get(name, ())}
        for name in listed.intersection(read):
            if is_transparent or node.op in _SIZED_BY_FLOATS or not dtypes.is_floating(known[name].dtype):
                found.add(name)
        sources.update(dict.fromkeys(filter(None, node.outputs), found))
    return sources
