"""From the graph to protobuf messages."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from onnxfix._graph import dtypes, schemas
from onnxfix._graph.facts import Fact
from onnxfix._graph.ir import Graph, Model, Node, Port
from onnxfix._graph.tensor import Tensor

# Gives the initializer to write for a constant, or None to leave it out.
Store = Callable[[str, Tensor], TensorProto | None]


def inline(name: str, tensor: Tensor) -> TensorProto:
    return tensor.to_proto(name)


def write_model(model: Model, store: Store = inline) -> ModelProto:
    proto = ModelProto()
    proto.CopyFrom(model.header)
    proto.ir_version = model.ir_version
    # Old TVM releases take the first import for the default domain's.
    for domain, version in {"": model.opset, **model.domains}.items():
        proto.opset_import.add(domain=domain, version=version)
    _fill_graph(proto.graph, model.graph, store)
    listed = (port for port in model.listed_weights if port.name in model.graph.constants)
    proto.graph.input.extend(map(write_port, listed))
    return proto


def write_skeleton(model: Model) -> tuple[ModelProto, dict[str, Tensor]]:
    """The model with its weights turned into graph inputs, and those weights."""
    weights: dict[str, Tensor] = {}
    results = {name for graph in model.graph.graphs() for name in graph.output_names}

    def store(name: str, tensor: Tensor) -> TensorProto | None:
        if not tensor.is_weight or tensor.dtype not in dtypes.PLAIN or name in results:
            return tensor.to_proto(name)
        weights[name] = tensor
        return None

    proto = write_model(model, store)
    proto.ir_version = max(proto.ir_version, 4)
    del proto.graph.input[len(model.graph.inputs) :]
    proto.graph.input.extend(write_port(Port(name, Fact.of(tensor))) for name, tensor in weights.items())
    return proto, weights


def _fill_graph(proto: GraphProto, graph: Graph, store: Store) -> None:
    proto.CopyFrom(graph.header)
    proto.input.extend(map(write_port, graph.inputs))
    proto.output.extend(map(write_port, graph.outputs))
    proto.value_info.extend(map(write_port, graph.hints.values()))
    for name, tensor in graph.constants.items():
        if (stored := store(name, tensor)) is not None:
            proto.initializer.append(stored)
    for node in graph.nodes:
        _fill_node(proto.node.add(), node, store)


def write_port(port: Port) -> ValueInfoProto:
    info = ValueInfoProto()
    fact = port.fact.declaration()
    if port.source is not None:
        info.CopyFrom(port.source)
    info.name = port.name
    # An unchanged type keeps its denotations.
    if Fact.from_proto(info.type).key != fact.key:
        info.ClearField("type")
        if fact.dtype or fact.container:
            info.type.CopyFrom(fact.to_proto())
    return info


def write_node(node: Node) -> NodeProto:
    proto = NodeProto()
    _fill_node(proto, node, inline)
    return proto


def _fill_node(proto: NodeProto, node: Node, store: Store) -> None:
    if node.notes is not None:
        proto.CopyFrom(node.notes)
    proto.op_type = node.op
    proto.input.extend(node.inputs)
    proto.output.extend(node.outputs)
    if node.name:
        proto.name = node.name
    if node.domain:
        proto.domain = node.domain
    for name, value in node.attrs.items():
        if isinstance(value, Graph):
            _fill_graph(proto.attribute.add(name=name, type=AttributeProto.GRAPH).g, value, store)
        elif value == () and (schema := schemas.of(node)):
            proto.attribute.add(name=name, type=schema.attribute_types[name])
        else:
            _fill_attribute(proto, name, value)


def _fill_attribute(node: NodeProto, name: str, value: Any) -> None:
    if type(value) is int:
        node.attribute.add(name=name, type=AttributeProto.INT, i=value)
    elif type(value) is tuple and all(type(item) is int for item in value):
        node.attribute.add(name=name, type=AttributeProto.INTS, ints=value)
    elif isinstance(value, AttributeProto):
        node.attribute.append(value)
        node.attribute[-1].name = name
    else:
        node.attribute.append(helper.make_attribute(name, _native(value)))


def _native(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(_native, value))
    if isinstance(value, str):
        return value.encode("utf-8", "surrogateescape")
    return value.to_proto("") if isinstance(value, Tensor) else value
