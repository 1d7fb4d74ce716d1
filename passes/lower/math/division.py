"""Remainders, and quotients that must come out whole."""

from __future__ import annotations

import itertools

import numpy as np

from onnxfix._toolkit.cases import F16, F32, I32, I64, Case, GraphCase, const
from onnxfix._toolkit.graph import FLOAT, REARRANGE, dtypes
from onnxfix._toolkit.rules import Builder, Condition, Declined, Outputs, Pattern, Stage, Value, applies, lower

from ...idioms import truncated, widened

_SPLITTER = (1 << 12) + 1


def _floored(g: Builder, rest: Value, b: Value) -> Value:
    """From the remainder with the dividend's sign to the one with the divisor's."""
    return g.Where(((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)), rest + b, rest)


@lower(
    "Mod",
    Case(I64(3, 4), const([7, -7, 3, -1], "int64")),
    Case(I32(3, 4), const(7, "int32")),
    Case(I32(3, 4), I32(4, low=1), fmod=1),
    priority=40,
)
def integer_mod(g: Builder, x: Value, b: Value, fmod: int) -> Value:
    """a - a / b * b, moved to the divisor's sign unless fmod is set."""
    applies(x.dtype in dtypes.INTEGERS)
    rest = x - x / b * b
    if fmod or x.dtype in dtypes.UNSIGNED:
        return rest
    if b.known is not None and (np.abs(b.known.astype(np.float64)) < 1 << (dtypes.bits(x.dtype) - 2)).all():
        shifted = rest + b
        return shifted - shifted / b * b
    return _floored(g, rest, b)


@lower("Mod", Case(F32(3, 4), F32(4, low=0.5)), priority=30)
def float_mod_to_fmod(g: Builder, x: Value, b: Value, fmod: int) -> Value:
    """Take the truncated remainder, and move it to the divisor's sign."""
    applies(x.dtype in dtypes.FLOATS and not fmod)
    return _floored(g, g.Mod(x, b, fmod=1), b)


@lower(
    "Mod",
    Case(F32(3, 4), const(0.75), fmod=1),
    Case(F32(3, 4, low=-2000, high=2000), const(0.1), fmod=1),
    Case(F16(3, 4), const(-2, "float16")),
    priority=20,
    conditions=[Condition.MODERATE, Condition.NOT_TINY],
)
def float_mod(g: Builder, x: Value, b: Value, fmod: int) -> Value:
    """Subtract the whole multiples. This loses digits where the quotient is very large."""
    applies(x.dtype in dtypes.FLOATS)
    if b.known is None or (np.abs(np.frexp(b.known.astype(np.float64))[0]) != 0.5).any():
        g.exact_for(Condition.MODERATE)
        g.warn(
            f"Mod {g.node.label!r} is computed from its quotient, and loses as many digits as that has. "
            "If the quotient can pass 10,000, take the remainder outside the model."
        )
    if b.known is None:
        g.exact_for(Condition.NOT_TINY)
    a = widened(x)
    divisor = widened(b)
    size = g.Abs(a)
    step = g.Abs(divisor)
    multiples = g.Floor(size / step)
    rest = size
    for part in _short_parts(g, step):
        rest = rest - multiples * part
    rest = g.Where(size < step, size, rest)
    rest = g.Where(rest < 0, rest + step, rest)
    rest = g.Where(a < 0, -rest, rest)
    return (rest if fmod else _floored(g, rest, divisor)).cast(x.dtype)


def _short_parts(g: Builder, step: Value) -> list[Value]:
    """A float32 constant as a sum of parts of 8 bits, whose products with numbers below 2^16 are exact."""
    if step.known is None or step.dtype != dtypes.FLOAT or not (np.isfinite(step.known) & (step.known > 0)).all():
        return [step]
    parts = []
    rest = np.asarray(step.known)
    while rest.any():
        fraction, exponent = np.frexp(rest)
        part = np.ldexp(np.floor(fraction * 256), exponent - 8)
        parts.append(g.const(part, dtypes.FLOAT))
        rest = rest - part
    return parts or [step]


def _halves(x: Value) -> tuple[Value, Value]:
    """Two floats of 12 bits that add up to x, so that a product of two such parts is exact (Veltkamp's split)."""
    spread = x * _SPLITTER
    high = spread - (spread - x)
    return high, x - high


@lower(
    Pattern.parse("(Cast | Ceil | Floor | Round)(x)"),
    GraphCase("opset 13 (float[n,3] a = {6, 7, -9}) => (y) <float b = {3}> { q = Div(a, b)  y = Floor(q) }"),
    GraphCase("""opset 13 (float[n,3] a = {6, 7, -9}) => (y) <float b = {3}> {
        q = Div(a, b)  t = Transpose(q)  y = Ceil(t) }"""),
    stage=Stage.SPELLING,
    ignores="*",
    priority=90,
)
def refine_quotient(g: Builder, x: Value) -> Outputs:
    """Correct a quotient by its exact remainder before it is rounded, for a runtime that divides only nearly right."""
    applies(x.fact.dtype == dtypes.FLOAT)
    return g.kept(x=_refined(g, x))


def _refined(g: Builder, x: Value) -> Value:
    """The nodes that rearrange the quotient are repeated on the corrected one."""
    source = g.producer(x)
    if source is None or source.node.kind not in REARRANGE | {"Div"}:
        raise Declined
    node = source.node
    rest, *others = (g.value(name) for name in node.inputs)
    if node.kind != "Div":
        moved = g.at(node.opset, node.op, len(node.outputs), _refined(g, rest), *others, **node.attrs)
        return moved[node.outputs.index(x.name)]
    (divisor,) = others
    for first, second in itertools.product(_halves(x), _halves(divisor)):
        rest = rest - first * second
    refined = x + rest / divisor
    # An infinity among the operands leaves NaN here.
    return g.Where(g.Abs(refined) < np.inf, refined, x)


@lower("Div", Case(I32(2, 3, low=-9, high=9), const([2, 4, 3], "int32")), stage=Stage.SPELLING, priority=5)
def divide_by_negated(g: Builder, x: Value, b: Value) -> Value:
    """Divide by the negated constant and negate the quotient, for a runtime that shifts the bits, which rounds down."""
    applies(x.dtype in dtypes.SIGNED and b.known is not None and (b.known > 1).all())
    return 0 - g.kept(b=-b).first


@lower("Div", Case(I32(2, 3), I32(3, low=1, high=9)), priority=20, conditions=[Condition.INTEGERS_BELOW_2_24])
def integer_div_in_floats(g: Builder, x: Value, b: Value) -> Value:
    """Divide in float32, and cut the fraction off."""
    applies(x.dtype in dtypes.INTEGERS)
    if dtypes.bits(x.dtype) > 16:
        g.exact_for(Condition.INTEGERS_BELOW_2_24)
    return truncated(g, x.cast(FLOAT) / b.cast(FLOAT)).cast(x.dtype)
