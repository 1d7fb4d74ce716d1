"""From protobuf messages to the graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np
from google.protobuf.message import Message
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto, ValueInfoProto

from onnxfix._graph import dtypes, schemas
from onnxfix._graph.facts import Fact
from onnxfix._graph.ir import Graph, Model, Node, Port
from onnxfix._graph.tensor import Blob, Tensor
from onnxfix._support.errors import InputError, brief
from onnxfix._support.limits import DENSE_BYTES, SUBGRAPH_DEPTH

Locate = Callable[[TensorProto], Blob]
_M = TypeVar("_M", bound=Message)

_SIMPLE_FIELDS: dict[int, str] = {
    AttributeProto.INT: "i",
    AttributeProto.FLOAT: "f",
    AttributeProto.STRING: "s",
    AttributeProto.INTS: "ints",
    AttributeProto.FLOATS: "floats",
    AttributeProto.STRINGS: "strings",
}
_LITERAL_TYPES = {"value_int": np.int64, "value_float": np.float32, "value_string": object}


def _no_folder(proto: TensorProto) -> Blob:
    raise InputError(
        f"The data of {proto.name!r} is in an external file, and a ModelProto does not say in which folder. "
        "Pass the model's path instead."
    )


def copy_without(message: _M, *left_out: str) -> _M:
    copy = type(message)()
    for field, value in message.ListFields():
        if field.name in left_out:
            continue
        if isinstance(value, str | bytes | int | float):
            setattr(copy, field.name, _text(value) if field.type == field.TYPE_STRING else value)
        else:
            getattr(copy, field.name).MergeFrom(value)
    return copy


def _text(value: Any) -> str:
    # Protobuf hands back bytes where a string field is not UTF-8.
    if not isinstance(value, str):
        raise InputError(f"The model is damaged: the name {value[:40]!r} is not UTF-8. Copy or export it again.")
    return value


def standard_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else _text(domain)


def read_model(proto: ModelProto, locate: Locate = _no_folder) -> Model:
    imports = {standard_domain(entry.domain): entry.version for entry in proto.opset_import}
    if not all(-1 <= version < 1 << 31 for version in imports.values()):
        raise InputError("The model is damaged: an opset number is out of range. Copy or export it again.")
    graph = Reader(imports, locate).graph(proto.graph)
    return Model(
        graph,
        imports.get("", 0),
        proto.ir_version,
        {domain: version for domain, version in imports.items() if domain},
        copy_without(proto, "graph", "opset_import", "ir_version"),
        tuple(_port(info) for info in proto.graph.input if info.name in graph.constants),
    )


def _port(info: ValueInfoProto) -> Port:
    fact = Fact.from_proto(info.type)
    if fact.dtype and fact.dtype not in dtypes.KNOWN:
        raise InputError(f"{info.name!r} has the element type {fact.dtype}, which this onnx does not know.")
    for size in fact.shape or ():
        if isinstance(size, bytes):
            _text(size)
    return Port(_text(info.name), fact, info)


class Reader:
    """Turns the graph messages of one file into graphs."""

    def __init__(self, imports: dict[str, int], locate: Locate = _no_folder) -> None:
        self._imports = imports
        self._locate = locate

    def graph(self, proto: GraphProto, depth: int = 0) -> Graph:
        if depth > SUBGRAPH_DEPTH:
            raise InputError(f"Subgraphs are nested more than {SUBGRAPH_DEPTH} deep, which is the limit.")
        stored = [(_text(tensor.name), self._tensor(tensor)) for tensor in proto.initializer]
        stored += [(_text(sparse.values.name), self._dense(sparse)) for sparse in proto.sparse_initializer]
        initializers = {name for name, _ in stored}
        constants = _distinct(stored)
        nodes = [self._node(node, depth) for node in proto.node]
        nodes = self._absorb_constants(nodes, constants, {info.name for info in proto.input})
        inputs = tuple(_port(info) for info in proto.input if info.name not in initializers)
        header = copy_without(proto, "node", "initializer", "sparse_initializer", "input", "output", "value_info")
        header.name = header.name or "graph"
        hints = {port.name: port for port in map(_port, proto.value_info)}
        return Graph(tuple(nodes), inputs, tuple(map(_port, proto.output)), constants, hints, header)

    def _absorb_constants(self, nodes: list[Node], constants: dict[str, Tensor], inputs: set[str]) -> list[Node]:
        """Constant nodes become initializers, so that passes know one kind of constant."""
        writes: dict[str, int] = {}
        for node in nodes:
            for name in node.outputs:
                writes[name] = writes.get(name, 0) + 1
        kept = []
        for node in nodes:
            if node.kind != "Constant":
                kept.append(node)
            elif writes.get(node.result, 0) > 1 or node.result in constants or node.result in inputs:
                # A name that is written twice is for the repair pass to settle, in file order.
                private = f"{node.result}_value_{len(constants)}"
                constants[private] = self._literal(node)
                kept.append(Node("Identity", (private,), node.outputs, {}, node.opset, node.name))
            else:
                constants[node.result] = self._literal(node)
        return kept

    def _literal(self, node: Node) -> Tensor:
        for name, value in node.attrs.items():
            if isinstance(value, Tensor):
                return value
            if isinstance(value, AttributeProto) and value.HasField("sparse_tensor"):
                return self._dense(value.sparse_tensor)
            if dtype := _LITERAL_TYPES.get(name.removesuffix("s")):
                return Tensor(np.array(() if isinstance(value, AttributeProto) else value, dtype))
        raise InputError(f"The Constant node {node.label!r} has no value. Export the model again.")

    def _node(self, proto: NodeProto, depth: int) -> Node:
        domain = standard_domain(proto.domain)
        notes = None
        if proto.doc_string or proto.metadata_props or proto.overload or proto.device_configurations:
            notes = copy_without(proto, "input", "output", "name", "op_type", "domain", "attribute")
        return Node(
            _text(proto.op_type),
            tuple(map(_text, proto.input)),
            tuple(map(_text, proto.output)),
            {_text(attribute.name): self._attribute(attribute, depth) for attribute in proto.attribute},
            self._imports.get(domain, 0),
            _text(proto.name),
            domain,
            notes,
        )

    def _attribute(self, proto: AttributeProto, depth: int) -> Any:
        if proto.HasField("g"):
            return self.graph(proto.g, depth + 1)
        if proto.HasField("t"):
            return self._tensor(proto.t)
        # Some writers leave the type out, or state one that the filled field contradicts.
        filled = [field.name for field, _ in proto.ListFields() if field.name in _SIMPLE_FIELDS.values()]
        stated = _SIMPLE_FIELDS.get(proto.type)
        field = filled[0] if filled and stated not in filled else stated
        if field in ("i", "f", "s"):
            return schemas.plain(getattr(proto, field))
        return schemas.plain(list(getattr(proto, field))) if field and filled else proto

    def _tensor(self, proto: TensorProto) -> Tensor:
        if proto.data_type not in dtypes.KNOWN or min(proto.dims, default=0) < 0:
            raise InputError(f"The tensor {proto.name!r} has an impossible type or shape. Copy or export it again.")
        tensor = Tensor(proto, self._locate(proto) if proto.data_location == TensorProto.EXTERNAL else None)
        try:
            if tensor.blob and tensor.dtype in dtypes.PLAIN:
                needed = tensor.size * dtypes.bits(tensor.dtype) // 8
                if needed != tensor.blob.length:
                    raise ValueError(f"it needs {needed} bytes and has {tensor.blob.length}")
            elif not tensor.blob:
                _ = tensor.array
        except (ValueError, TypeError, OverflowError) as error:
            raise InputError(
                f"The data of {proto.name!r} does not fit its shape {list(proto.dims)}: {brief(error)}. "
                "Copy or export the model again."
            ) from None
        return tensor

    def _dense(self, sparse: SparseTensorProto) -> Tensor:
        values = self._tensor(sparse.values).array
        indices = self._tensor(sparse.indices).array
        if math.prod(sparse.dims) * values.itemsize > DENSE_BYTES:
            raise InputError(f"The sparse tensor {sparse.values.name!r} would take more than 2 GB as a dense one.")
        try:
            dense = np.zeros(sparse.dims, values.dtype)
            if indices.ndim == 1:
                dense.flat[indices] = values
            else:
                dense[tuple(indices.T)] = values
        except (IndexError, ValueError) as error:
            raise InputError(f"The sparse tensor {sparse.values.name!r} is damaged: {brief(error)}") from None
        return Tensor(dense)


def _distinct(stored: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    constants: dict[str, Tensor] = {}
    for name, tensor in stored:
        first = constants.setdefault(name, tensor)
        if first is not tensor and first.to_proto(name) != tensor.to_proto(name):
            raise InputError(
                f"Two different initializers are called {name!r}: its readers could mean the first or the second. "
                "Rename one where the model is made."
            )
    return constants
