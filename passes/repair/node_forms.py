"""Nodes whose attributes or inputs do not have the form that the file's opset defines."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from onnx import AttributeProto

from onnxfix._toolkit.graph import (
    MOVED,
    Facts,
    Graph,
    Model,
    Node,
    Tensor,
    facts_of,
    map_nodes,
    schemas,
    without_trailing,
)
from onnxfix._toolkit.passes import InputError, UnsupportedError, counted, to_one_opset

from .meanings import change_of_meaning, fits, fitting_opsets
from .wording import ambiguous, some

_ELEMENT_KINDS: dict[int, type] = {
    **dict.fromkeys((AttributeProto.INT, AttributeProto.INTS), int),
    **dict.fromkeys((AttributeProto.FLOAT, AttributeProto.FLOATS), float),
    **dict.fromkeys((AttributeProto.STRING, AttributeProto.STRINGS), str),
}
_OBJECT_KINDS: dict[int, type] = {AttributeProto.GRAPH: Graph, AttributeProto.TENSOR: Tensor}
_LISTS = (AttributeProto.INTS, AttributeProto.FLOATS, AttributeProto.STRINGS)


def repair_forms(model: Model, found: list[str]) -> Model:
    retyped: list[str] = []
    trimmed: list[str] = []
    model = model.with_graph(map_nodes(model.graph, lambda node: _tidied(node, retyped, trimmed)))
    if retyped:
        found.append(f"stored {some(retyped)} with the right attribute type")
    if trimmed:
        found.append(f"removed trailing empty inputs of {some(trimmed)}")
    strays = {n for n in model.graph.all_nodes() if schemas.is_standard(n) and (n.opset != model.opset or not fits(n))}
    if not strays:
        return model
    facts = facts_of(model)
    placed = {node: _in_its_own_opset(node, facts) for node in strays}
    by_result = {node.result: new for node, new in placed.items()}

    def place(node: Node) -> Node:
        new = by_result.get(node.result)
        return replace(new, attrs={**new.attrs, **node.bodies}) if new else node

    stated = some(sorted({str(schemas.of(node)) for node in placed.values()}))
    found.append(f"converted {counted(len(strays), 'node')} in the form of {stated} to opset {model.opset}")
    return in_one_opset(model.with_graph(map_nodes(model.graph, place)))


def in_one_opset(model: Model) -> Model:
    """Convert the nodes that carry another opset than the model; failing that, convert the model to theirs."""
    strays = {node.result: node for node in model.graph.all_nodes() if node.opset != model.opset and not node.domain}
    if not strays:
        return model
    result = to_one_opset(model, (model.opset, max(node.opset for node in strays.values())))
    if result.uniform:
        needed = schemas.ir_version_for(result.model.opset) if result.model.opset > model.opset else 4
        return replace(result.model, ir_version=max(model.ir_version, 4, needed))
    blocker = result.blockers[0]
    raise UnsupportedError(f"The nodes belong to different opsets, and {blocker.place!r} cannot follow: {blocker.why}.")


def _may_omit_last_input(node: Node) -> bool:
    schema = schemas.of(node)
    last = len(node.inputs) - 1
    return node.op == "Loop" or (schema is not None and last < len(schema.inputs) and schema.inputs[last].optional)


def _tidied(node: Node, retyped: list[str], trimmed: list[str]) -> Node:
    if not schemas.is_standard(node):
        return node
    if node.inputs[-1:] == ("",) and not _may_omit_last_input(node):
        trimmed.append(f"{node.op} {node.label}")
        node = replace(node, inputs=without_trailing(node.inputs))
    for name, value in node.attrs.items():
        kinds = (
            s.attribute_types[name]
            for s in (schemas.of(node), *schemas.history(node.op))
            if s and name in s.attribute_types
        )
        if (kind := next(kinds, None)) and (right := _with_type(node, name, value, kind)) is not value:
            retyped.append(f"{node.op}'s {name}")
            node = node.with_attrs(**{name: right})
    return node


def _with_type(node: Node, name: str, value: Any, kind: int) -> Any:
    element = _ELEMENT_KINDS.get(kind)
    is_list = kind in _LISTS
    if isinstance(value, AttributeProto) and (value.type == kind or (is_list and value.type in _LISTS)):
        return value if value.type == kind else ()
    if element is None and type(value) is _OBJECT_KINDS.get(kind):
        return value
    if element is None and kind == AttributeProto.TENSOR and type(value) in (int, float):
        return Tensor(np.array([value], np.int64 if type(value) is int else np.float32))
    items = value if isinstance(value, tuple) else (value,)
    if isinstance(value, tuple) == is_list and all(type(item) is element for item in items):
        return value
    items = tuple(value.array.ravel().tolist()) if isinstance(value, Tensor) and not value.is_weight else items
    what = f"The attribute {name} of {node.op} {node.label!r}"
    if element is int and any(isinstance(item, float) and item % 1 > 0 for item in items):
        raise ambiguous(f"{what} must be a whole number, and is {value}", "it rounds down", "it rounds up")
    try:
        if element is None or (element is str and not all(isinstance(item, str) for item in items)):
            raise ValueError
        converted = tuple(element(item) for item in items)
        (single,) = (converted,) if is_list else converted
    except (TypeError, ValueError, OverflowError):
        wanted = AttributeProto.AttributeType.Name(kind).lower()
        raise InputError(f"{what} must have the type {wanted}. Correct this where the model is made.") from None
    return single


def _in_its_own_opset(node: Node, facts: Facts) -> Node:
    if fits(node):
        return node
    node = _without_doubled_operands(node, facts)
    if not (opsets := fitting_opsets(node)):
        why = (schemas.of(node) or schemas.history(node.op)[-1]).misfit(node)
        raise InputError(
            f"{node.op} {node.label!r} has the form of no opset: {why}. Correct this where the model is made."
        )
    if version := change_of_meaning(node, opsets[0], opsets[-1], facts):
        raise ambiguous(
            f"{node.op} {node.label!r} does not exist in that form at opset {node.opset}",
            f"it means what it does at opset {version - 1}",
            f"what it does at opset {version}",
        )
    return replace(node, opset=min(opsets, key=lambda opset: abs(opset - node.opset)))


def _without_doubled_operands(node: Node, facts: Facts) -> Node:
    """A half-done conversion leaves an operand both as an attribute and as an input."""
    positions = schemas.history(node.op)[-1].positions
    for name, value in node.attrs.items():
        index = positions.get(MOVED.get((node.op, name), name))
        if index is None or index >= len(node.inputs) or not node.inputs[index]:
            continue
        tensor = facts[node.inputs[index]].tensor
        if tensor is None or not np.array_equal(tensor.array.ravel(), np.ravel(value)):
            given = tensor.array.tolist() if tensor else repr(node.inputs[index])
            shown = list(value) if isinstance(value, tuple) else value
            raise ambiguous(
                f"{node.op} {node.label!r} has {name} twice", f"the attribute {shown} counts", f"the input {given}"
            )
        node = node.with_attrs(**{name: None})
    return node
