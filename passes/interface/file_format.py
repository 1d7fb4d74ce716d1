"""The form of the file itself: its IR version, its lists of inputs, types and domains, and where its weights go."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from onnxfix._files.save import exceeds_one_file
from onnxfix._graph import dtypes, schemas
from onnxfix._graph.edits import map_graphs
from onnxfix._graph.facts import Fact, shapes_clash
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Graph, Model, Port
from onnxfix._pipeline.contract import Context, Outcome
from onnxfix._pipeline.interface import Interface
from onnxfix._pipeline.overridable import OVERRIDING_IR_VERSION, built_into
from onnxfix._support.wording import counted, first_few
from onnxfix._targets.objections import cautions, fitted_domains, misleading_size_names, needed_ir_version

from ..repair.declarations import confirmed_hints
from .computed_outputs import compute_outputs
from .wiring import copy_shared_constants, read_every_input


def fit_file_format(model: Model, context: Context) -> Outcome | None:
    """Set the IR version, list weights as inputs for TensorRT 5 and 6, and embed external data where it is not read."""
    outcome = Outcome(model, warnings=(*_narrowing_warnings(model, context), *cautions(context.target, model)))
    for job in (
        compute_outputs,
        copy_shared_constants,
        read_every_input,
        _correct_output_sizes,
        _unname_sizes,
        _set_ir_version,
        _list_weights,
        _place_weights,
        _list_domains,
        _list_inner_types,
    ):
        outcome = outcome.then(job(outcome.model, context))
    return outcome


def _narrowing_warnings(model: Model, context: Context) -> Iterator[str]:
    target = context.target
    ports = (*model.graph.inputs, *model.graph.outputs)
    if dtypes.INT64 in target.narrowed_types and any(port.fact.dtype == dtypes.INT64 for port in ports):
        yield f"{target.narrowed_by or target.title} binds and computes int64 inputs and outputs as int32."
    if dtypes.DOUBLE in target.narrowed_types and any(fact.dtype == dtypes.DOUBLE for fact in facts_of(model).values()):
        yield f"{target.title} binds and computes float64 tensors with 32 bits."


def _correct_output_sizes(model: Model, context: Context) -> Outcome | None:
    """A wrong declaration behind a custom operator shows only once that is lowered."""
    if not context.original.domains or not context.allows(Interface.RESIZE):
        return None
    facts = facts_of(model)
    wrong = [port.name for port in model.graph.outputs if shapes_clash(port.fact.shape, facts[port.name].shape)]
    if not wrong:
        return None
    outputs = (
        replace(port, fact=facts[port.name].declaration()) if port.name in wrong else port
        for port in model.graph.outputs
    )
    graph = replace(model.graph, outputs=tuple(outputs))
    return Outcome(model.with_graph(graph), f"corrected the declared shape of {first_few(wrong)}")


def _unname_sizes(model: Model, context: Context) -> Outcome | None:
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


def _set_ir_version(model: Model, context: Context) -> Outcome | None:
    version = model.ir_version
    if model.opset < context.original.opset:
        version = min(version, max(schemas.ir_version_for(model.opset), OVERRIDING_IR_VERSION))
    elif model.opset > context.original.opset:
        version = max(version, schemas.ir_version_for(model.opset))
    if context.target.max_ir_version:
        version = min(version, context.target.max_ir_version)
    version = max(version, needed_ir_version(model))
    # A subgraph cannot list its initializers as inputs.
    if any(graph.constants for graph in model.graph.graphs() if graph is not model.graph):
        version = max(version, OVERRIDING_IR_VERSION)
    if version == model.ir_version:
        return None
    return Outcome(replace(model, ir_version=version), f"IR version {model.ir_version} -> {version}")


def _list_weights(model: Model, context: Context) -> Outcome | None:
    if model.ir_version < OVERRIDING_IR_VERSION or context.target.weights_as_inputs:
        return _list_every_weight(model)
    if not model.listed_weights:
        return None
    fixed = built_into(model, context.original, context.samples)
    lost = [port.name for port in model.listed_weights if port.name in fixed]
    listed = tuple(port for port in model.listed_weights if port.name not in fixed)
    outcome = Outcome(replace(model, listed_weights=listed))
    if not lost or context.original.ir_version < OVERRIDING_IR_VERSION:
        return outcome
    warning = f"These initializers were listed as inputs, and can no longer be overridden: {first_few(lost)}."
    return replace(outcome, warnings=(warning,))


def _list_every_weight(model: Model) -> Outcome:
    sources = {port.name: port.source for port in model.listed_weights}
    constants = model.graph.constants
    listed = (Port(name, Fact(tensor.dtype, tensor.shape), sources.get(name)) for name, tensor in constants.items())
    added = constants.keys() - sources.keys()
    summary = f"listed {counted(len(added), 'weight')} as graph inputs" if added else ""
    return Outcome(replace(model, listed_weights=tuple(listed)), summary)


def _place_weights(model: Model, context: Context) -> Outcome | None:
    if not model.external_data or context.target.external_data or exceeds_one_file(model):
        return None
    return Outcome(replace(model, external_data=False), "moved the weights into the model file")


def _list_domains(model: Model, context: Context) -> Outcome | None:
    """Lower each domain's version to what the target reads, and drop those whose last operator was rewritten."""
    if not model.domains:
        return None
    domains = fitted_domains(context.target, model)
    if not model.header.functions:
        for domain in _domains_used(context.original) - _domains_used(model):
            domains.pop(domain, None)
    if domains == model.domains:
        return None
    lowered = [f"{name} {model.domains[name]} -> {new}" for name, new in domains.items() if new != model.domains[name]]
    return Outcome(replace(model, domains=domains), ", ".join(lowered))


def _domains_used(model: Model) -> set[str]:
    return {node.domain for node in model.graph.all_nodes()}


def _list_inner_types(model: Model, context: Context) -> Outcome | None:
    if not any(graph.hints for graph in model.graph.graphs()):
        return None
    if context.target.value_info:
        return Outcome(model.with_graph(confirmed_hints(model)))
    graph = map_graphs(model.graph, lambda inner: replace(inner, hints={}))
    return Outcome(model.with_graph(graph), "removed the declared shapes of inner tensors")
