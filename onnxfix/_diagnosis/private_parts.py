"""What a model holds that must not leave in a bug report: its weights, and the notes of its exporter."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from google.protobuf.message import Message
from onnx import AttributeProto, FunctionProto, ModelProto, NodeProto, SparseTensorProto, TensorProto

from onnxfix._graph import dtypes
from onnxfix._graph.ir import Model
from onnxfix._graph.reading import read_model, standard_domain
from onnxfix._graph.tensor import Tensor
from onnxfix._graph.writing import write_model

_WEIGHT_TYPES = dtypes.FLOATS | {dtypes.INT8, dtypes.UINT8}
# Scales and bounds are this short. Longer constants of other types than these are tables, which count as weights too.
_SETTING_ELEMENTS = 64
# A string attribute of this length is packed data, such as a compiled engine.
_PACKED_BYTES = 1024
# The inputs that hold settings although they are floats, and those that hold weights although they are int32.
_FLOAT_SETTINGS = {"Resize": (1, 2), "Upsample": (1,), "OneHot": (2,)}
_INTEGER_WEIGHTS: dict[str, tuple[int, ...]] = {"QLinearConv": (8,), "DequantizeLinear": (0,)}
_ML = "ai.onnx.ml"


def noise_like(value: Any) -> Any:
    """Noise within the range of the values, so that a variance stays positive and an index valid."""
    if not isinstance(value, np.ndarray) or value.size < 2:
        return value
    rng = np.random.default_rng(value.size)
    if value.dtype.kind in "OUS":
        return np.full(value.shape, "text", object)
    numbers = value.astype(np.float64)
    finite = numbers[np.isfinite(numbers)]
    low, high = (finite.min(), finite.max()) if finite.size else (0.0, 1.0)
    if value.dtype.kind in "biu":
        return rng.integers(int(low), int(high), value.shape, endpoint=True).astype(value.dtype)
    return np.asarray(rng.uniform(low, high, value.shape)).astype(value.dtype)


def has_weights(model: Model) -> bool:
    return any(True for _ in _weights(write_model(model))) or has_tables(model)


def has_tables(model: Model) -> bool:
    """Whether attributes hold learned data that noise would make invalid: trees, vocabularies or packed weights."""
    for node, attribute in _attributes(write_model(model, lambda name, tensor: None)):
        is_learned = node.domain == _ML and (node.op_type.startswith("Tree") or len(attribute.strings) > 1)
        length = len(attribute.ints) + len(attribute.strings)
        if is_learned or length > _SETTING_ELEMENTS or len(attribute.s) > _PACKED_BYTES:
            return True
    return False


def with_other_weights(model: Model) -> Model:
    """Noise in place of the weights, be they constants or attributes, in the graph or in a function."""
    proto = write_model(model)
    for weight in list(_weights(proto)):
        if isinstance(weight, TensorProto):
            weight.CopyFrom(Tensor(noise_like(Tensor(weight).array)).to_proto(weight.name))
        else:
            values = np.array(weight.floats)
            weight.floats[:] = (noise_like(values) if values.size > 1 else np.sign(values)).tolist()
    return _read(proto, model)


def with_notes(model: Model, change: Callable[[str], str]) -> Model:
    """Change each doc string and metadata value, where exporters put paths and source lines. Empty ones are removed."""
    proto = write_model(model)
    has_notes = False
    messages: list[Any] = list(_messages(proto))
    for message in messages:
        if getattr(message, "doc_string", ""):
            has_notes = True
            message.doc_string = change(message.doc_string)
        if getattr(message, "metadata_props", None):
            has_notes = True
            entries = [(entry.key, change(entry.value)) for entry in message.metadata_props]
            message.ClearField("metadata_props")
            for key, value in entries:
                if value:
                    message.metadata_props.add(key=key, value=value)
    return _read(proto, model) if has_notes else model


def without_unused(model: Model) -> Model:
    """Without the functions that nothing calls, and without the graphs for training."""
    functions = model.header.functions
    called = {(node.domain, node.op) for node in model.graph.all_nodes()}
    used: list[FunctionProto] = []
    while len(used) < len(reached := [each for each in functions if (each.domain, each.name) in called]):
        used = reached
        called |= {(node.domain, node.op_type) for each in used for node in _nodes(each)}
    if len(used) == len(functions) and not model.header.training_info:
        return model
    header = ModelProto()
    header.CopyFrom(model.header)
    header.ClearField("training_info")
    header.ClearField("functions")
    header.functions.extend(used)
    return replace(model, header=header)


def _read(proto: ModelProto, model: Model) -> Model:
    return replace(read_model(proto), external_data=model.external_data)


def _messages(message: Message) -> Iterator[Message]:
    """The message, and all those inside it."""
    yield message
    if not isinstance(message, TensorProto):
        for field, value in message.ListFields():
            if field.message_type:
                for inner in [value] if isinstance(value, Message) else value:
                    yield from _messages(inner)


def _nodes(message: Message) -> list[NodeProto]:
    return [inner for inner in _messages(message) if isinstance(inner, NodeProto)]


def _attributes(proto: ModelProto) -> Iterator[tuple[NodeProto, AttributeProto]]:
    """Each attribute with its node. A function's defaults are given a call of it."""
    for function in proto.functions:
        call = NodeProto(op_type=function.name, domain=function.domain)
        yield from ((call, attribute) for attribute in function.attribute_proto)
    yield from ((node, attribute) for node in _nodes(proto) for attribute in node.attribute)


def _weights(proto: ModelProto) -> Iterator[TensorProto | AttributeProto]:
    """The tensors, and the attributes with a list of floats, that are weights."""
    nodes = _nodes(proto)
    settings = _operands(nodes, _FLOAT_SETTINGS)
    integers = _operands(nodes, _INTEGER_WEIGHTS)
    tensors = [(each.name, each) for graph in _messages(proto) for each in getattr(graph, "initializer", ())]
    for node, attribute in _attributes(proto):
        name = node.output[0] if node.op_type == "Constant" and node.output else None
        sparse: list[SparseTensorProto] = [attribute.sparse_tensor, *attribute.sparse_tensors]
        tensors += [(name, each) for each in (attribute.t, *attribute.tensors, *(each.values for each in sparse))]
        # In the standard domain, other lists of floats are settings, such as the scales of an Upsample.
        may_be_learned = name or standard_domain(node.domain) or attribute.name == "weights"
        fewest = 1 if node.domain == _ML else 2
        if may_be_learned and name not in settings and len(attribute.floats) >= fewest:
            yield attribute
    for name, tensor in tensors:
        is_weight_type = tensor.data_type in _WEIGHT_TYPES or name in integers
        if name not in settings and Tensor(tensor).size > (1 if is_weight_type else _SETTING_ELEMENTS):
            yield tensor


def _operands(nodes: list[NodeProto], positions: dict[str, tuple[int, ...]]) -> set[str]:
    return {name for node in nodes for index, name in enumerate(node.input) if index in positions.get(node.op_type, ())}
