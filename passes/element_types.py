"""Carry the values of an element type that the target lacks in one that it has, throughout the model.

Casting around each node would not do, since the Casts would have the missing type.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from onnxfix._toolkit.graph import (
    Facts,
    Graph,
    Model,
    Namer,
    Node,
    Port,
    Tensor,
    dtypes,
    facts_of,
    map_graphs,
    rename_node,
    schemas,
)
from onnxfix._toolkit.passes import Caveats, Context, Editor, Interface, Outcome, Part, Rewriter
from onnxfix._toolkit.rules import Outputs, applies
from onnxfix._toolkit.targets import QUANTIZERS, Problem, node_objections

from .integers import survey_of
from .interface.port_types import CARRIERS, with_port_types
from .lower.equivalents.retyping import WRAPPING_OPS, wrapped_like

NAME = "element-types"
# In these the type is part of the meaning, so they have to be lowered or refused as they are.
_TYPED_OPS = frozenset(
    {*QUANTIZERS, "BitCast", "BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor", "ConvInteger"}
    | {"DequantizePacked", "DynamicQuantizeLinear", "MatMulInteger", "Pack", "QLinearConv", "QLinearMatMul", "Unpack"}
)
# They are infinite at 1 or -1, and float32 takes the last 2^28 float64 values before that for the point itself.
_WITH_POLES = frozenset({"Atanh", "Log1p"})
_AT_A_POLE = "the target has no float64, and in float32 this would be infinite beside its pole"
_NARROWING_ANYWAY = f"If no value comes that close, pass --passes {NAME},default."


def with_carrier_types(model: Model, context: Context) -> Outcome | None:
    users = _users_of_missing_types(model, context)
    carriers = {
        dtype: _carrier(dtype, nodes, facts_of(model))
        for dtype, nodes in users.items()
        if _should_carry(model, dtype, nodes, context)
    }
    carried = model
    if carriers:
        carried = model.with_graph(_Carrier(model, carriers).whole(kept=context.target.boundary_types))
    tensors = {name for dtype in carriers for node in users[dtype] for name in node.outputs}
    survey = survey_of(model, context)
    narrowed = survey.narrowed_inputs()
    at_ports = with_port_types(carried, context, narrowed)
    poles = _at_poles(users.get(dtypes.DOUBLE, []), context)
    blockers = tuple(Problem.at(node, _AT_A_POLE, _NARROWING_ANYWAY) for node in poles)
    blockers += tuple(survey.integer_problems())
    if not _is_asked_for(context):
        blockers += tuple(survey.float64_problems(f"If 7 digits are enough, pass --passes {NAME},default."))
    if not context.allows(Interface.RETYPE):
        blockers += tuple(_kept_too_wide(name, dtype, context.target.title) for name, dtype in narrowed.items())
    if not carriers and not at_ports.changes:
        return Outcome(model, blockers=blockers) if blockers else None
    changes = carriers | at_ports.changes
    warnings = list(_interface_warnings(model.graph, at_ports.graph, context.target.title, narrowed))
    caveats = Caveats(at_ports.conditions, retyped=True)
    if dtypes.DOUBLE in changes:
        caveats = replace(caveats, narrowed_to=frozenset({dtypes.FLOAT}))
    summary = ", ".join(f"{dtypes.name(old)} -> {dtypes.name(new)}" for old, new in changes.items())
    part = Part(NAME, summary, frozenset(tensors | at_ports.tensors), caveats)
    return Outcome(model.with_graph(at_ports.graph), warnings=tuple(warnings), blockers=blockers, parts=(part,))


def _users_of_missing_types(model: Model, context: Context) -> dict[int, list[Node]]:
    facts = facts_of(model)
    missing = context.target.absent_types | context.target.boundary_types
    present = {fact.dtype for fact in facts.values()}
    carriable = (present & missing & CARRIERS.keys()) - {dtypes.INT64}
    return {
        dtype: [node for node in model.graph.all_nodes() if _uses(node, dtype, facts)] for dtype in sorted(carriable)
    }


def _should_carry(model: Model, dtype: int, nodes: list[Node], context: Context) -> bool:
    target = context.target
    if any(node.op in _TYPED_OPS or not schemas.is_standard(node) for node in nodes):
        return False
    if dtype == dtypes.DOUBLE and _at_poles(nodes, context):
        return False
    if CARRIERS[dtype] in target.absent_types | target.narrowed_types:
        return False
    if dtype in target.boundary_types:
        return dtype in target.absent_types or not _only_at_the_boundary(model, dtype, nodes, context)
    is_in_interface = any(port.fact.dtype == dtype for port in (*model.graph.inputs, *model.graph.outputs))
    return context.allows(Interface.RETYPE) or not is_in_interface


def _is_asked_for(context: Context) -> bool:
    return NAME in (context.chosen or ())


def _at_poles(nodes: list[Node], context: Context) -> list[Node]:
    return [] if _is_asked_for(context) else [node for node in nodes if node.kind in _WITH_POLES]


def _kept_too_wide(name: str, dtype: int, title: str) -> Problem:
    advice = "" if dtype == dtypes.FLOAT else f"If its values fit, say so with --value-range {name}:LOW,HIGH."
    return Problem(f"input {name}", "", f"{title} holds it as {dtypes.name(dtype)}, which its type must say", advice)


def _interface_warnings(before: Graph, after: Graph, title: str, narrowed: Mapping[str, int]) -> Iterator[str]:
    for side, olds, news in (("input", before.inputs, after.inputs), ("output", before.outputs, after.outputs)):
        for old, new in zip(olds, news, strict=True):
            if old.fact.dtype == new.fact.dtype:
                continue
            if old.name in narrowed and old.fact.dtype in dtypes.INTEGERS:
                yield (
                    f"The input {old.name!r} is now {dtypes.name(new.fact.dtype)} instead of "
                    f"{dtypes.name(old.fact.dtype)}, since {title} holds it so. Change the calling code to match, or "
                    f"keep the type with --value-range {old.name}:LOW,HIGH."
                )
            else:
                yield (
                    f"The {side} {old.name!r} is now {dtypes.name(new.fact.dtype)} instead of "
                    f"{dtypes.name(old.fact.dtype)}, which {title} lacks. Change the calling code to match."
                )


def _uses(node: Node, dtype: int, facts: Facts) -> bool:
    return any(facts[name].dtype == dtype for name in (*node.inputs, *node.outputs))


def _carrier(dtype: int, nodes: list[Node], facts: Facts) -> int:
    """An image that is only rearranged and then cast is best fed as float32, which every operator takes."""
    computes = any(
        node.op in WRAPPING_OPS or node.op == "Div" or node.op == "Mod"
        for node in nodes
        if facts[node.result].dtype == dtype
    )
    return dtypes.FLOAT if dtype in dtypes.INTEGERS and dtypes.bits(dtype) <= 16 and not computes else CARRIERS[dtype]


def _only_at_the_boundary(model: Model, dtype: int, nodes: list[Node], context: Context) -> bool:
    facts = facts_of(model)
    interface = {*model.graph.input_names, *model.graph.output_names}
    inner = (name for node in nodes for name in node.outputs if facts[name].dtype == dtype and name not in interface)
    objections = (each for node in nodes for each in node_objections(context.target, node, facts, model.graph.index))
    return not any(inner) and all(node.op == "Cast" for node in nodes) and not any(objections)


class _Carrier:
    def __init__(self, model: Model, carriers: Mapping[int, int]) -> None:
        self._model = model
        self._carriers = carriers
        self._old = facts_of(model)
        self._names = Namer.for_tensors(model.graph)

    def whole(self, kept: frozenset[int]) -> Graph:
        """Inputs and outputs of a `kept` type stay as they are, with a Cast beside each."""
        main = self._model.graph
        rewriter = Rewriter(self._model.with_graph(map_graphs(main, self._graph)))
        rewriter.rewrite_each(self._wrapped)
        graph = rewriter.spliced().graph
        stays = {
            p.name: p for p in (*main.inputs, *main.outputs) if p.fact.dtype in kept and p.fact.dtype in self._carriers
        }
        inner = {name: self._names.fresh(f"{name}/~carried") for name in stays}
        first = [
            node
            for name in main.input_names
            if name in stays
            for node in self._casts(name, inner[name], self._carriers[stays[name].fact.dtype])
        ]
        last = [
            node
            for name in stays
            if name not in main.input_names
            for node in self._casts(inner[name], name, stays[name].fact.dtype)
        ]
        return replace(
            graph,
            nodes=(*first, *(rename_node(node, inner) for node in graph.nodes), *last),
            constants={inner.get(name, name): tensor for name, tensor in graph.constants.items()},
            inputs=tuple(stays.get(port.name, port) for port in graph.inputs),
            outputs=tuple(stays.get(port.name, port) for port in graph.outputs),
        )

    def _casts(self, source: str, result: str, to: int) -> list[Node]:
        """By way of float32, the only partner of uint8 in TensorRT 8.5."""
        if to == dtypes.FLOAT:
            return [Node("Cast", (source,), (result,), {"to": to}, self._model.opset)]
        middle = self._names.fresh(f"{result}/~float")
        return [
            *self._casts(source, middle, dtypes.FLOAT),
            Node("Cast", (middle,), (result,), {"to": to}, self._model.opset),
        ]

    def _tensor(self, tensor: Tensor) -> Tensor:
        to = self._carriers.get(tensor.dtype)
        if to is None:
            return tensor
        array = tensor.array
        if tensor.dtype == dtypes.DOUBLE:  # A mask of the lowest float64 must not turn into infinity.
            array = np.where(
                np.isfinite(array), np.clip(array, np.finfo(np.float32).min, np.finfo(np.float32).max), array
            )
        return Tensor(array.astype(dtypes.to_numpy(to)))

    def _port(self, port: Port) -> Port:
        to = self._carriers.get(port.fact.dtype)
        return replace(port, fact=port.fact.with_dtype(to)) if to else port

    def _graph(self, graph: Graph) -> Graph:
        constants = {name: self._tensor(tensor) for name, tensor in graph.constants.items()}
        nodes = tuple(map(self._node, graph.nodes))
        inputs = tuple(map(self._port, graph.inputs))
        outputs = tuple(map(self._port, graph.outputs))
        return replace(graph, nodes=nodes, constants=constants, inputs=inputs, outputs=outputs)

    def _node(self, node: Node) -> Node:
        if not any(self._old[name].dtype in self._carriers for name in node.outputs + node.inputs):
            return node
        node = node.with_attrs(
            **{
                name: self._carriers.get(node.attrs[name]) or node.attrs[name]
                for name in ("to", "dtype")
                if name in node.attrs
            },
            **{name: self._tensor(value) for name, value in node.attrs.items() if isinstance(value, Tensor)},
        )
        is_needless_cast = node.op == "Cast" and self._new_type(node.inputs[0]) == self._new_type(node.result)
        return replace(node, op="Identity", attrs={}) if is_needless_cast and not self._may_wrap(node) else node

    def _new_type(self, name: str) -> int:
        return self._carriers.get(self._old[name].dtype, self._old[name].dtype)

    def _may_wrap(self, node: Node) -> bool:
        return node.op in WRAPPING_OPS and self._old[node.result].dtype in dtypes.INTEGERS & self._carriers.keys()

    def _wrapped(self, g: Editor) -> Outputs | None:
        """Where the narrow type would have overflowed, the wide one has to wrap around too."""
        applies(self._may_wrap(g.node))
        return [wrapped_like(g, g.again(g.node, g.inputs)[0], self._old[g.node.result].dtype)]
