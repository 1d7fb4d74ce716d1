"""The same node behind others that change no value, so that a runtime does not fuse or fold it."""

from __future__ import annotations

from collections.abc import Callable

from onnxfix._toolkit.cases import F32, Case, GraphCase, weights
from onnxfix._toolkit.graph import REARRANGE, Node, dtypes, schemas
from onnxfix._toolkit.rules import Builder, Burden, Outputs, Stage, Value, applies, lower
from onnxfix._toolkit.targets import bytes_behind

from .operands import again, negated_twice, times_minus_one_twice

_PAIR = GraphCase("opset 13 (float[n,3] x) => (y) { s = Sin(x)  y = Add(s, x) }")


def _behind(g: Builder, barrier: Callable[[Value], Value | None]) -> Outputs:
    applies(schemas.is_standard(g.node) and not g.node.bodies)
    inputs = [barrier(value) or value if value and g.producer(value) else value for value in g.inputs]
    applies(any(new is not old for new, old in zip(inputs, g.inputs, strict=True)))
    return again(g, inputs)


@lower("Concat", Case(F32(1, 3), weights(1, 2), axis=1, static=True), stage=Stage.SPELLING, ignores="*", priority=20)
def computed_operands(g: Builder) -> Outputs:
    """Negate the model's inputs twice, for a runtime that expects a node behind each operand."""
    operands = [value for value in g.inputs if value]
    is_input = [value.known is None and not g.producer(value) for value in operands]
    applies(any(is_input))
    pairs = zip(operands, is_input, strict=True)
    inputs = [negated_twice(g, value) or value if is_fed else value for value, is_fed in pairs]
    return g.at(schemas.RULE_OPSET, g.node.op, 1, *inputs, **g.node.attrs)


@lower("*", _PAIR, stage=Stage.BARRIER, ignores="*", priority=20)
def unfuse(g: Builder) -> Outputs:
    """Negate the computed operands twice, so that a runtime cannot fuse this node with those before it."""
    return _behind(g, lambda x: negated_twice(g, x))


@lower("*", _PAIR, stage=Stage.BARRIER, ignores="*", priority=10)
def unfuse_by_product(g: Builder) -> Outputs:
    """Multiply the computed operands by -1 twice, so that a runtime cannot fuse this node with those before it."""
    return _behind(g, lambda x: times_minus_one_twice(g, x))


@lower("*", _PAIR, stage=Stage.BARRIER, ignores="*", priority=5)
def unfuse_behind_constant(g: Builder) -> Outputs:
    """Take -1 * Neg(x) of the computed operands, for a runtime that looks back along the first input of each node."""
    return _behind(g, lambda x: g.Mul(-1, g.Neg(x)) if x.fact.dtype in dtypes.FLOATS | dtypes.SIGNED else None)


@lower("*", _PAIR, stage=Stage.BARRIER, ignores="*")
def unfuse_by_maximum(g: Builder) -> Outputs:
    """Take Max(x, x) of the computed operands, so that a runtime cannot fuse this node with those before it."""
    return _behind(g, lambda x: g.Max(x, x) if x.fact.dtype in dtypes.FLOATS | dtypes.INTEGERS else None)


@lower(
    "MatMul",
    GraphCase(
        "opset 13 (float[n,3,3] x) => (y) { p = Softmax(x)  t = Transpose<perm = [0,2,1]>(p)  y = MatMul(x, t) }"
    ),
    stage=Stage.BARRIER,
    ignores="*",
    priority=25,
)
def unfuse_attention(g: Builder) -> Outputs:
    """Take Max(x, x) of an attention's weights, and leave its values as they are."""

    def is_softmax(x: Value) -> bool:
        source = g.producer(x)
        while source and source.node.kind in REARRANGE:
            source = g.producer(g.value(source.node.inputs[0]))
        return source is not None and source.node.kind == "Softmax"

    return _behind(g, lambda x: g.Max(x, x) if is_softmax(x) else None)


@lower(
    "Conv ConvTranspose Gemm MatMul",
    GraphCase("""opset 13 (uint8[n,3] x) => (y) <float scale = {0.5}, float[3,2] w> {
        d = DequantizeLinear(x, scale)  y = MatMul(d, w) }"""),
    stage=Stage.BARRIER,
    ignores="*",
    priority=30,
    burdens=[Burden.SLOWER],
)
def product_in_floats(g: Builder, x: Value) -> Outputs:
    """Take Max(x, x) of the data, so that a runtime multiplies dequantized floats, and not the bytes behind them."""

    def producer_of(name: str) -> Node | None:
        producer = g.producer(g.value(name))
        return producer.node if producer else None

    applies(bytes_behind(x.name, g.facts, producer_of))
    g.makes(Burden.SLOWER, "Quantized products will run in floats, since the target's integer kernels get them wrong.")
    return g.kept(x=g.Max(x, x))
