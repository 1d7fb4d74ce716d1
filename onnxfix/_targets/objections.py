"""What a target has against a node or a model. `check`, the driver and the final survey all ask here."""

from __future__ import annotations

import shlex
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from onnxfix._graph import dtypes, schemas
from onnxfix._graph.facts import Fact
from onnxfix._graph.index import GraphIndex
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Model, Node
from onnxfix._graph.op_classes import CONTROL_FLOW
from onnxfix._graph.shape_tensors import reads_data
from onnxfix._targets import conditions
from onnxfix._targets.importers import import_faults
from onnxfix._targets.remedy import Remedies
from onnxfix._targets.shape_tensors import size_objections
from onnxfix._targets.subject import Subject
from onnxfix._targets.target import Restriction, Target
from onnxfix._targets.wiring import shared_constants, unread_inputs

QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")
_IR_VERSION_OF_TYPES = {9: "float8", 10: "int4", 11: "float4", 12: "e8m0", 13: "int2", 14: "float6e"}


@dataclass(frozen=True)
class Objection:
    """Why a target refuses a node, and what could help."""

    why: str
    advice: str = ""
    # The element type at fault, where computing in another one would help.
    dtype: int = 0
    # Operands that would have to be constants.
    constants: tuple[str, ...] = ()
    remedies: Remedies = Remedies.ANY
    # Whether it is to some forms of the operator only, so that another spelling could escape it.
    of_form: bool = False
    # Whether it depends on the nodes before this one.
    is_fused: bool = False


@dataclass(frozen=True)
class Problem:
    """An objection and its place: a node, an input, an output, or the file."""

    place: str
    operator: str
    why: str
    advice: str = ""
    # The node's first output, or "" for other places.
    tensor: str = ""
    # A word or two for a problem of the file.
    topic: str = ""

    @staticmethod
    def of_file(topic: str, why: str, advice: str = "") -> Problem:
        return Problem("file", "", why, advice, topic=topic)

    @staticmethod
    def at(node: Node, why: str, advice: str = "") -> Problem:
        return Problem(node.label, node.kind, why, advice, node.result)


def is_allowed(node: Node, allowed: Collection[str]) -> bool:
    return bool(allowed) and any(name in allowed for name in (node.op, node.kind, f"{node.domain}::{node.op}"))


def type_misfits(node: Node, schema: schemas.Schema, facts: Mapping[str, Fact]) -> Iterator[Objection]:
    for formal, name in schema.typed_operands(node):
        if not formal.takes(fact := facts[name]):
            kind = str(fact) if fact.container else dtypes.name(fact.dtype)
            yield Objection(
                f"{schema} does not take {kind} as {formal.name}", dtype=fact.dtype, remedies=Remedies.EXACT
            )


def missing_kernels(target: Target, node: Node, facts: Mapping[str, Fact]) -> Iterator[Objection]:
    if target.missing_kernels and not node.domain and (schema := schemas.of(node)):
        for index, name in enumerate(node.inputs):
            dtype = facts[name].dtype
            if name and (str(schema), schema.input(index).parameter, dtype) in target.missing_kernels:
                yield Objection(f"{target.title} has no {dtypes.name(dtype)} kernel for {schema}", dtype=dtype)
                return


def is_supported(target: Target, node: Node) -> bool:
    """Whether the target has the operator. Where any passes, one that claims to be standard must still exist."""
    if target.operators is None:
        return bool(node.domain) or schemas.is_standard(node)
    return node.kind in target.operators


def node_objections(target: Target, node: Node, facts: Mapping[str, Fact], index: GraphIndex) -> Iterator[Objection]:
    if not is_supported(target, node):
        plugin = f"If a plugin provides it, pass --allow-op {shlex.quote(node.op)}; otherwise export without it."
        yield Objection(f"{target.title} has no {node.kind} operator", "" if schemas.is_standard(node) else plugin)
        return
    if restrictions := target.restrictions_for(node.kind):
        subject = Subject(node, facts, index)
        for restriction in restrictions:
            if conditions.hold(subject, restriction):
                yield _stated(target, restriction, subject)
    yield from missing_kernels(target, node, facts)
    if target.absent_types or target.boundary_types or target.max_rank or not target.sequences:
        yield from _tensor_objections(target, node, facts, index)
    if target.refuses_fallbacks:
        yield from fallback_reasons(target, node, facts, index)


def fallback_reasons(target: Target, node: Node, facts: Mapping[str, Fact], index: GraphIndex) -> Iterator[Objection]:
    """Why the target leaves a node to the CPU. Arithmetic on shapes belongs there, and needs no reason."""
    subject = Subject(node, facts, index)
    reasons = [
        _stated(target, row, subject) for row in target.fallbacks_for(node.kind) if conditions.hold(subject, row)
    ]
    if target.accelerated_operators is not None and node.kind not in target.accelerated_operators:
        reasons.append(Objection(f"{target.title} has no {node.kind} on the {target.accelerator}"))
    if reasons and reads_data(node, facts, index):
        yield from reasons


def _tensor_objections(target: Target, node: Node, facts: Mapping[str, Fact], index: GraphIndex) -> Iterator[Objection]:
    used = [facts[name] for name in (*node.inputs, *node.outputs) if name]
    for dtype in dict.fromkeys(fact.dtype for fact in used):
        if dtype in target.absent_types:
            yield Objection(f"{target.title} has no {dtypes.name(dtype)} tensors")
        elif dtype in target.boundary_types and node.op != "Cast":
            yield Objection(_boundary_only(target, dtype), dtype=dtype)
        elif dtype in target.boundary_types and any(index.is_inside(node, op) for op in CONTROL_FLOW):
            yield Objection(f"{target.title} takes no {dtypes.name(dtype)} inside a subgraph", remedies=Remedies.NONE)
    if not target.sequences and any(fact.container for fact in used):
        yield Objection(f"{target.title} has no sequences or optionals")
    if target.max_rank and any((fact.rank or 0) > target.max_rank for fact in used):
        yield Objection(f"{target.title} takes at most {target.max_rank} dimensions", of_form=True)


def _boundary_only(target: Target, dtype: int) -> str:
    return f"{target.title} takes {dtypes.name(dtype)} only as an input or output, next to a Cast"


def _stated(target: Target, restriction: Restriction, node: Subject) -> Objection:
    why = f"{target.title} {restriction.why}"
    if restriction.miscomputes:
        why += ", and gives wrong results without an error"
    remedies = Remedies.ANY if restriction.rewrite else Remedies.NONE
    return Objection(
        why,
        restriction.advice,
        conditions.type_at_fault(node, restriction),
        conditions.computed(node, restriction),
        remedies,
        of_form=bool(restriction.conditions),
        is_fused=conditions.is_fused(restriction),
    )


def needed_ir_version(model: Model) -> int:
    """The oldest IR version that can hold the model. Types are the only features that an old reader cannot skip."""
    used = {dtypes.name(fact.dtype) for fact in facts_of(model).values()}
    for_types = [version for version, part in _IR_VERSION_OF_TYPES.items() if any(part in name for name in used)]
    return max([8 if model.header.functions else 3, *for_types])


def shared_placeholders(model: Model) -> set[str]:
    """Names such as "?", which an exporter put on several input sizes to mean "unknown"."""
    names = [size for port in model.graph.inputs for size in port.fact.shape or () if isinstance(size, str)]
    return {name for name in names if name.lower() in ("?", "-1", "none", "unk") and names.count(name) > 1}


def misleading_size_names(target: Target, model: Model) -> set[str]:
    """The names of dynamic sizes that make the target take different sizes for equal."""
    names = shared_placeholders(model) if target.ties_sizes_by_name else set()
    nodes = [node for node in model.graph.all_nodes() if node.kind in target.keeps_size_names_through]
    if any(_may_change_a_dynamic_size(node, facts_of(model)) for node in nodes):
        ports = (*model.graph.inputs, *model.graph.outputs)
        names.update(size for port in ports for size in port.fact.shape or () if isinstance(size, str))
    return names


def _may_change_a_dynamic_size(node: Node, facts: Mapping[str, Fact]) -> bool:
    before = facts[node.inputs[0]].shape
    after = facts[node.result].shape
    if before is None or after is None:
        return True
    return any(not isinstance(old, int) and old != new for old, new in zip(before, after, strict=False))


def fitted_domains(target: Target, model: Model) -> dict[str, int]:
    """The model's other opsets, each lowered to the target's ceiling where that changes no operator."""
    domains = dict(model.domains)
    for domain, ceiling in target.max_domain_opsets.items():
        stamp = domains.get(domain, 0)
        if stamp <= ceiling:
            continue
        ops = {node.op for node in model.graph.all_nodes() if node.domain == domain}
        versions = [(schemas.find(op, stamp, domain), schemas.find(op, ceiling, domain)) for op in ops]
        if all(newer is not None and newer is older for newer, older in versions):
            domains[domain] = ceiling
    return domains


def _file_problems(target: Target, model: Model) -> Iterator[Problem]:
    graph = model.graph
    title = target.title
    if not target.min_opset <= model.opset <= target.max_opset:
        limits = f"{max(target.min_opset, schemas.OLDEST_OPSET)} to {target.max_opset}"
        yield Problem.of_file("opset", f"the opset is {model.opset}, and {title} takes {limits}")
    if target.max_ir_version and model.ir_version > target.max_ir_version:
        yield Problem.of_file(
            "IR version", f"the IR version is {model.ir_version}, and {title} reads {target.max_ir_version}"
        )
    if target.weights_as_inputs and graph.constants.keys() - {port.name for port in model.listed_weights}:
        yield Problem.of_file("unlisted weights", f"{title} finds weights only if they are listed as graph inputs")
    if model.external_data and not target.external_data:
        yield Problem.of_file(
            "external data", f"{title} does not read external data", "The weights must fit one 2 GB file."
        )
    for domain, ceiling in target.max_domain_opsets.items():
        if model.domains.get(domain, 0) > ceiling:
            why = f"the opset of {domain} is {model.domains[domain]}, and {title} takes up to {ceiling}"
            yield Problem.of_file(f"opset of {domain}", why, f"Export with opset {ceiling} for {domain}.")
    if not target.value_info and any(each.hints for each in graph.graphs()):
        yield Problem.of_file("value_info", f"{title} does not take declared shapes of inner tensors (value_info)")
    if not target.shared_constants and (shared := shared_constants(graph)):
        yield Problem.of_file("shared constants", f"{title} misreads a constant that nodes share, as {shared[0]!r}")
    if not target.unread_inputs and (unread := unread_inputs(graph)):
        yield Problem.of_file("unread inputs", f"{title} cannot be fed an input that no node reads, as {unread[0]!r}")
    if names := misleading_size_names(target, model):
        why = f"{title} takes sizes for equal that need not be, because of the name {min(names)!r}"
        yield Problem.of_file("names of sizes", why)


def model_problems(target: Target, model: Model) -> Iterator[Problem]:
    """The objections that are not about one node."""
    yield from _file_problems(target, model)
    graph = model.graph
    facts = facts_of(model)
    title = target.title
    for node in (node for node in graph.all_nodes() if node.kind == "Cast"):
        dtype = facts[node.result].dtype
        if dtype in target.boundary_types and node.result not in graph.output_names:
            yield Problem.at(node, _boundary_only(target, dtype))
    if target.folds_at_import:
        for node in dict.fromkeys(import_faults(target, model)):
            yield Problem.at(node, f"{title} cannot work out a size here while it imports the model")
    for node, why, advice in size_objections(target, model):
        yield Problem.at(node, why, advice)
    for side, ports in (("input", graph.inputs), ("output", graph.outputs)):
        for port in ports:
            for why, advice in _port_objections(target, model, side, port.name, facts[port.name]):
                yield Problem(f"{side} {port.name}", "", f"{title} {why}", advice)


def _port_objections(target: Target, model: Model, side: str, name: str, fact: Fact) -> Iterator[tuple[str, str]]:
    absent_here = target.absent_input_types if side == "input" else target.absent_output_types
    if fact.dtype in target.absent_types or fact.dtype in absent_here:
        yield f"takes no {dtypes.name(fact.dtype)} {side}s", "Export the model with another type there."
    if fact.container and not target.sequences:
        yield f"takes only tensors as {side}s", "Export the model with plain tensors there."
    if side == "output":
        if fact.stored and (not target.constant_outputs or fact.dtype in target.boundary_types):
            yield "takes no constant outputs", "Remove it with --drop-output."
        if fact.stored and 0 in (fact.shape or ()) and not target.empty_outputs:
            yield "takes no constant outputs without elements", "Remove it with --drop-output."
        if name in model.graph.input_names and not target.passthrough_outputs:
            yield "renames an input that is also an output", "Remove that output with --drop-output."
        return
    if target.identifier_inputs and not (name.isascii() and name.isidentifier()):
        yield "renames an input whose name is not an identifier", "Allow the renaming, or use --rename."
    if fact.shape is None and target.needs_input_ranks and not fact.container:
        yield "needs the rank of each input", "State the input's shape with --fix-shape."
    elif target.static_sizes and fact.static_shape is None and not fact.container:
        yield "needs every size of an input to be static", "State the input's shape with --fix-shape."
    elif target.implicit_batch and not 1 <= (fact.rank or 0) <= 7:
        yield "needs inputs of rank 1 to 7, with the batch first", "Export the model with a batch axis."
    elif target.implicit_batch and not all(isinstance(size, int) for size in (fact.shape or ())[1:]):
        yield "lets only the batch size vary", "Make the other sizes static with --fix-shape."


def problems(target: Target, model: Model, allowed: Collection[str] = ()) -> Iterator[Problem]:
    yield from model_problems(target, model)
    facts = facts_of(model)
    index = model.graph.index
    functions = {(function.domain, function.name) for function in model.header.functions}
    for node in model.graph.all_nodes():
        if is_allowed(node, allowed):
            continue
        if (node.domain, node.op) not in functions:
            for objection in node_objections(target, node, facts, index):
                yield Problem.at(node, objection.why, objection.advice)
        elif not target.local_functions:
            yield Problem.at(node, f"{target.title} does not read model-local functions")


def cautions(target: Target, model: Model) -> Iterator[str]:
    """A sentence for each restriction that only warns, if some node meets it."""
    index = model.graph.index
    for restriction in (each for each in target.restrictions if each.warns):
        subjects = (
            Subject(node, facts_of(model), index) for node in model.graph.all_nodes() if restriction.is_on(node.kind)
        )
        if found := next((subject.node for subject in subjects if conditions.hold(subject, restriction)), None):
            place = f"{found.op} {found.label!r}"
            yield f"{target.title} {restriction.why} (first at {place}). {restriction.advice}".strip()
