"""Operators for which ONNX's own definition in simpler operators serves well."""

from __future__ import annotations

from onnx import FunctionProto

from onnxfix._toolkit.cases import F32, I64, Case, const
from onnxfix._toolkit.graph import UNKNOWN, body_for, write_node
from onnxfix._toolkit.rules import Builder, Declined, Outputs, Value, lower

_OPS = """Bernoulli BlackmanWindow DynamicQuantizeLinear HammingWindow HannWindow LinearAttention
NegativeLogLikelihoodLoss Pack SoftmaxCrossEntropyLoss Unpack"""


@lower(
    _OPS,
    Case(
        F32(2, 3, 8),
        F32(2, 3, 4),
        F32(2, 3, 6),
        q_num_heads=4,
        kv_num_heads=2,
        update_rule="linear",
        op="LinearAttention",
        outputs=2,
    ),
    Case(F32(3, 5), I64(3, low=0, high=4), op="SoftmaxCrossEntropyLoss"),
    Case(const(6, "int64"), op="HannWindow"),
    ignores="*",
)
def function_body(g: Builder, inputs: list[Value | None]) -> Outputs:
    """The body that the ONNX specification gives for the operator."""
    assert g.operands.schema
    native = g.operands.schema.native
    version = g.operands.schema.version
    try:
        if native.has_context_dependent_function:
            types = [
                (value.fact.declaration() if value else UNKNOWN).to_proto().SerializeToString() for value in inputs
            ]
            body = native.get_context_dependent_function_with_opset_version(
                version, write_node(g.node).SerializeToString(), types
            )
        else:
            body = native.get_function_with_opset_version(version)
    except (RuntimeError, ValueError, IndexError):
        body = b""
    if not body:
        raise Declined("ONNX defines no body for this form of it")
    defaults = {
        name: attribute.default_value for name, attribute in native.attributes.items() if attribute.default_value.type
    }
    return g.inline(body_for(FunctionProto.FromString(body), g.node, defaults), inputs)
