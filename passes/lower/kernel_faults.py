"""Ways round a kernel that a runtime has, and that is wrong on some values."""

from __future__ import annotations

import itertools

import numpy as np

from onnxfix._graph import dtypes
from onnxfix._graph.ir import Node
from onnxfix._rules import F32, I32, Builder, Burden, Case, Outputs, Stage, Value, applies, const, lower
from onnxfix._targets.kernel_forms import LARGEST_EXPONENT, RAISED, bytes_behind

_SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)
_NEXT_AFTER_ONE = 1 + float(np.finfo(np.float32).eps)
_SPLITTER = (1 << 12) + 1


@lower(
    "Greater GreaterOrEqual",
    Case(F32(2, 3), F32(3)),
    Case(F32(2, 3), const([np.nan, 0, 1]), op="GreaterOrEqual"),
    stage=Stage.SPELLING,
    priority=90,
)
def greater_as_less(g: Builder, x: Value, b: Value) -> Value:
    """Swap the operands, and ask the opposite way round."""
    return g.at(g.node.opset, g.node.op.replace("Greater", "Less"), 1, b, x)[0]


@lower("Exp", Case(F32(2, 3)), stage=Stage.SPELLING, priority=90)
def exp_around_nan(g: Builder, x: Value) -> Value:
    """Lead NaN past the node, for a kernel that makes a number of it."""
    is_number = g.Equal(x, x)
    return g.Where(is_number, g.kept(x=g.Where(is_number, x, 0)).first, x)


@lower("Softplus", Case(F32(2, 3, low=-200, high=200)), stage=Stage.SPELLING, priority=90)
def softplus_below_overflow(g: Builder, x: Value) -> Value:
    """Clip the operand, for a kernel whose exponential overflows. Above that bound, the result is the operand."""
    applies(x.dtype == dtypes.FLOAT)
    return g.Max(x, g.kept(x=g.Clip(x, -np.inf, LARGEST_EXPONENT)).first)


@lower("Conv ConvTranspose Gemm MatMul", stage=Stage.BARRIER, ignores="*", priority=30, burdens=[Burden.SLOWER])
def product_in_floats(g: Builder, x: Value) -> Outputs:
    """Take Max(x, x) of the data, so that a runtime multiplies dequantized floats, and not the bytes behind them."""

    def producer_of(name: str) -> Node | None:
        producer = g.producer(g.value(name))
        return producer.node if producer else None

    applies(bytes_behind(x.name, g.facts, producer_of))
    g.makes(Burden.SLOWER, "Quantized products will run in floats, since the target's integer kernels get them wrong.")
    return g.kept(x=g.Max(x, x))


@lower(
    "NonMaxSuppression",
    Case(F32(1, 6, 4, low=0), F32(1, 2, 6, low=0.1), [4], const([0.25]), static=(2,)),
    stage=Stage.SPELLING,
    ignores="*",
    priority=90,
)
def raise_overlap_threshold(g: Builder, iou_threshold: Value | None) -> Outputs:
    """Raise the threshold to the next float, for a runtime that also suppresses a box whose overlap just equals it."""
    given = iou_threshold or g.const([0.0])
    if given.known is None:
        least = g.const(_SMALLEST_NORMAL, stem=RAISED)
        return g.kept(iou_threshold=g.Clip(given * _NEXT_AFTER_ONE, least, 1))
    applies((given.known < 1).all())
    raised = np.maximum(np.nextafter(given.known, np.float32(1)), np.float32(_SMALLEST_NORMAL))
    return g.kept(iou_threshold=g.const(raised, dtypes.FLOAT, stem=RAISED))


@lower(
    "BitShift",
    Case(I32(2, 3), I32(2, 3, low=-2, high=34), direction="LEFT"),
    Case(I32(2, 3), I32(2, 3, low=-2, high=34), direction="RIGHT"),
    stage=Stage.SPELLING,
    ignores="*",
    priority=90,
)
def shift_within_width(g: Builder, x: Value, y: Value, direction: str) -> Value:
    """Clip the amount, and give what is left once every bit is shifted out, for a runtime that wraps the amount."""
    clipped = g.Clip(y, 0, dtypes.bits(x.dtype) - 1)
    shifted = g.kept(y=clipped).first
    keeps_sign = direction == "RIGHT" and x.dtype in dtypes.SIGNED
    return g.Where(g.Equal(clipped, y), shifted, -(x < 0).cast(x.dtype) if keeps_sign else 0)


def _halves(x: Value) -> tuple[Value, Value]:
    """Two floats of 12 bits that add up to x, so that a product of two such parts is exact (Veltkamp's split)."""
    spread = x * _SPLITTER
    high = spread - (spread - x)
    return high, x - high


@lower("Cast Ceil Floor Round", stage=Stage.SPELLING, ignores="*", priority=90)
def refine_quotient(g: Builder, x: Value) -> Outputs:
    """Correct a quotient by its exact remainder before it is rounded, for a runtime that divides only nearly right."""
    division = g.producer(x)
    applies(division and division.node.kind == "Div" and x.dtype == dtypes.FLOAT)
    assert division
    rest, divisor = map(g.value, division.node.inputs)
    for first, second in itertools.product(_halves(x), _halves(divisor)):
        rest = rest - first * second
    refined = x + rest / divisor
    # An infinity among the operands leaves NaN here.
    return g.kept(x=g.Where(g.Abs(refined) < np.inf, refined, x))
