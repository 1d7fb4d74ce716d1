"""The form of the file itself: its IR version, its lists of inputs and domains, and where its weights go."""

from __future__ import annotations

from dataclasses import replace

from onnxfix._toolkit.graph import Fact, Model, Port, schemas
from onnxfix._toolkit.passes import (
    OVERRIDING_IR_VERSION,
    Context,
    Outcome,
    built_into,
    counted,
    exceeds_one_file,
    first_few,
)
from onnxfix._toolkit.targets import fitted_domains, needed_ir_version


def set_ir_version(model: Model, context: Context) -> Outcome | None:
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


def list_weights(model: Model, context: Context) -> Outcome | None:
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


def place_weights(model: Model, context: Context) -> Outcome | None:
    if not model.external_data or context.target.external_data or exceeds_one_file(model):
        return None
    return Outcome(replace(model, external_data=False), "moved the weights into the model file")


def list_domains(model: Model, context: Context) -> Outcome | None:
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
