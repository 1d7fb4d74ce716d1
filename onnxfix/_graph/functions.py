"""The body of a function as a graph, for one call of it."""

from __future__ import annotations

from collections.abc import Mapping, MutableSequence

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto

from onnxfix._graph.ir import Graph, Node
from onnxfix._graph.reading import Reader, standard_domain
from onnxfix._graph.writing import write_node


def body_for(function: FunctionProto, call: Node, defaults: Mapping[str, AttributeProto] | None = None) -> Graph:
    """Each node of the result has the opset that the function imports."""
    given = {attribute.name: attribute for attribute in (*function.attribute_proto, *write_node(call).attribute)}
    proto = GraphProto(name=function.name, node=function.node)
    _bind_attributes(proto.node, {**(defaults or {}), **given})
    for name in function.input:
        proto.input.add(name=name)
    for name in function.output:
        proto.output.add(name=name)
    return Reader({standard_domain(entry.domain): entry.version for entry in function.opset_import}).graph(proto)


def _bind_attributes(nodes: MutableSequence[NodeProto], given: Mapping[str, AttributeProto]) -> None:
    for node in nodes:
        for index in reversed(range(len(node.attribute))):
            attribute = node.attribute[index]
            name = attribute.name
            if attribute.ref_attr_name in given:
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
            elif attribute.ref_attr_name:
                del node.attribute[index]
            elif attribute.HasField("g"):
                _bind_attributes(attribute.g.node, given)
