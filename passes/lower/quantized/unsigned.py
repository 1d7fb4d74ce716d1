"""Quantized products with uint8 weights. Adding 128 to int8 weights and to their zero point changes no result."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from onnxfix._toolkit.cases import U8, Case, GraphCase, const
from onnxfix._toolkit.graph import INT8, INT32, UINT8, UNKNOWN, Graph, Port
from onnxfix._toolkit.precision import QUANTIZED_WEIGHTS
from onnxfix._toolkit.rules import Builder, Burden, Declined, Outputs, Stage, Value, applies, lower

_OFFSET = 128
_SLOWER = (
    "The int8 weights are now uint8, whose products are right on any processor and can be slower. For a processor with "
    "VNNI, --target onnxruntime:vnni or openvino:vnni keeps int8."
)


def _raised(g: Builder, x: Value) -> Value:
    if x.known is not None:
        return g.weights(np.asarray(x.known.astype(np.int16) + _OFFSET).astype(np.uint8))
    return (x.cast(INT32) + _OFFSET).cast(UINT8)


def _with_inputs(g: Builder, inputs: list[Value | None]) -> Outputs:
    """The node, of any domain, reading other tensors. It is final."""
    names = tuple(f"in{index}" if value else "" for index, value in enumerate(inputs))
    ports = [tuple(Port(name, UNKNOWN) for name in side if name) for side in (names, g.node.outputs)]
    body = Graph((replace(g.node, inputs=names),), ports[0], ports[1], {})
    results = dict(zip(body.output_names, g.inline(body, [value for value in inputs if value]), strict=True))
    for name, value in results.items():
        g.facts[value.name] = g.facts[name]
    g.final.add(results[g.node.result].name)
    return [results.get(name) for name in g.node.outputs]


@lower(
    " ".join(QUANTIZED_WEIGHTS),
    Case(U8(2, 3), const([[127, -128], [5, 0], [-9, 70]], "int8"), op="MatMulInteger", static=[1]),
    stage=Stage.SPELLING,
    ignores="*",
    priority=95,
    burdens=[Burden.SLOWER],
)
def unsigned_weights(g: Builder, x: Value) -> Outputs:
    """Add 128 to int8 weights and their zero point, for a runtime whose products of uint8 and int8 saturate."""
    applies(x.fact.dtype != INT8)
    inputs = g.inputs
    pairs = [pair for pair in QUANTIZED_WEIGHTS[g.node.kind] if g.facts[g.node.inputs[pair[0]]].dtype == INT8]
    applies(pairs)
    g.makes(Burden.SLOWER, _SLOWER)
    for weights, zero_point in pairs:
        inputs += [None] * (zero_point + 1 - len(inputs))
        for index in (weights, zero_point):
            inputs[index] = _raised(g, inputs[index] or g.const(0, INT8))
    return _with_inputs(g, inputs)


def _from_unsigned(g: Builder, x: Value) -> Value:
    """The same tensor, from quantizers of uint8."""
    producer = g.producer(x)
    if x.dtype == INT8 and not (producer and producer.node.kind == "QuantizeLinear"):
        applies(x.known is not None)
        return _raised(g, x)
    if producer is None:
        raise Declined
    node = producer.node
    first, *others = (g.value(name) if name else None for name in node.inputs)
    assert first
    if node.kind in ("Reshape", "Transpose"):
        return g.op(node.op, _from_unsigned(g, first), *others, **node.attrs)
    applies(node.kind in ("DequantizeLinear", "QuantizeLinear"))
    scale, zero_point = [*others, None][:2]
    assert scale
    zero_point = _raised(g, zero_point or g.const(np.zeros(scale.sizes), INT8))
    if node.op == "QuantizeLinear":
        return g.QuantizeLinear(first, scale, zero_point, **{**node.attrs, "output_dtype": None})
    applies(first.dtype == INT8)
    return g.DequantizeLinear(_from_unsigned(g, first), scale, zero_point, **node.attrs)


@lower(
    "Conv Gemm MatMul",
    GraphCase("""opset 13 (float[n,2] x) => (y) <float scale = {0.5}, int8[2,2] w = {127, -128, 3, 0}> {
        d = DequantizeLinear(w, scale)  y = MatMul(x, d) }"""),
    name="unsigned-weights",
    stage=Stage.BARRIER,
    ignores="*",
    priority=40,
    burdens=[Burden.SLOWER],
)
def unsigned_factor(g: Builder, inputs: list[Value | None]) -> Outputs:
    """Dequantize the second factor from uint8, so that a runtime that fuses the product takes its exact kernel."""
    assert inputs[1] and g.operands.schema
    g.makes(Burden.SLOWER, _SLOWER)
    return g.kept(**{g.operands.schema.inputs[1].name.lower(): _from_unsigned(g, inputs[1])})
