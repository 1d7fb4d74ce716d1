"""Operators that exporters spell out, as one node again. That is faster, and its squares cannot overflow float16."""

from __future__ import annotations

import math

import numpy as np

from onnxfix._toolkit.cases import GraphCase
from onnxfix._toolkit.graph import Operands, dtypes, schemas
from onnxfix._toolkit.rules import Builder, Outputs, Pattern, Stage, Value, applies, lower

from ...idioms import in_shape

# Some exporters write the root of 2 with six digits.
_CLOSE = 4e-6

_ERF = "Erf(Div(x, constant(root)) | Mul(x, constant(inverse_root)))"
_CUBIC = "Mul(constant(slope), Add(x, Mul(constant(cubic), Pow(x, 3) | Mul(x, Mul(x, x)))))"
_FACTORED_CUBIC = "Mul(Mul(x, constant(slope)), Add(1, Mul(Mul(constant(cubic), x), x)))"
_GATE = f"Add({_ERF} | Tanh({_CUBIC} | {_FACTORED_CUBIC}), 1)"


def _is_near(value: Value | None, number: float) -> bool:
    """True also for a constant that the match does not have."""
    if value is None:
        return True
    known = value.known
    assert known is not None
    return known.size == 1 and math.isclose(known.item(), number, rel_tol=max(_CLOSE, np.finfo(known.dtype).eps))


def _require_fusable(x: Value) -> None:
    """The fused operators compute float64 in float32, or have no kernel for it."""
    applies(x.dtype in (dtypes.FLOAT, dtypes.FLOAT16) and x.rank)


@lower(
    Pattern.parse(f"Mul(Mul(x, {_GATE}), 0.5) | Mul(Mul(x, 0.5), {_GATE}) | Mul(x, Mul({_GATE}, 0.5))"),
    GraphCase("""opset 20 (float[n,3] x) => (y) <float root = {1.4142135}, float one = {1}, float half = {0.5}> {
        a = Div(x, root)  b = Erf(a)  c = Add(b, one)  d = Mul(x, c)  y = Mul(d, half) }"""),
    GraphCase("""opset 20 (float[n,3] x) => (y)
        <float k = {0.044715}, float r = {0.79788456}, float one = {1}, float half = {0.5}, float three = {3}> {
        a = Pow(x, three)  b = Mul(a, k)  c = Add(x, b)  d = Mul(c, r)  t = Tanh(d)  u = Add(t, one)
        v = Mul(x, half)  y = Mul(v, u) }"""),
    stage=Stage.FUSION,
    ignores="*",
    priority=30,
    into="Gelu",
)
def fuse_gelu(
    g: Builder, x: Value, root: Value | None, inverse_root: Value | None, slope: Value | None, cubic: Value | None
) -> Outputs:
    """One Gelu for its formula with Erf or with Tanh."""
    _require_fusable(x)
    applies(_is_near(root, math.sqrt(2)) and _is_near(inverse_root, math.sqrt(0.5)))
    applies(_is_near(slope, math.sqrt(2 / math.pi)) and _is_near(cubic, 0.044715))
    return g.at(schemas.RULE_OPSET, "Gelu", 1, x, approximate="tanh" if cubic else None)


def _normalized(first: str, again: str) -> str:
    """The pattern of a tensor over its root mean square. `again` matches what `first` did, in fewer words."""
    squares = f"Pow({again}, 2) | Mul({again}, {again})"
    root = f"Sqrt(Add(variance := ReduceMean({squares}, ..., keepdims=1), constant(epsilon)))"
    return f"(Div({first}, {root}) | Mul({first}, Reciprocal({root}) | Div(1, {root})))"


_STANDARDIZED = _normalized("Sub(x, mean := ReduceMean(x, ..., keepdims=1))", "Sub(x, mean)")
_SCALED = f"Mul({_STANDARDIZED}, constant(scale))"


def _row(x: Value, *means: Operands) -> list[int]:
    """The sizes of the last axes, over which all these means must run."""
    axes = {tuple(sorted(map(x.axis, mean.get("axes") or ()))) for mean in means}
    first = x.rank - len(min(axes))
    applies(axes == {tuple(range(first, x.rank))} and first < x.rank)
    sizes = [x.size(axis) for axis in range(first, x.rank)]
    applies(0 not in sizes)
    return sizes


def _per_element(g: Builder, parameter: Value | None, row: list[int], x: Value) -> Value:
    """A scale or a bias in the shape of a row. Without a scale, that is ones."""
    if parameter is None:
        return g.const(np.ones(row), x.dtype)
    applies(parameter.sizes[-len(row) :] == row and math.prod(parameter.sizes) == math.prod(row))
    return in_shape(g, parameter, row)


def _number(epsilon: Value) -> float:
    known = epsilon.known
    assert known is not None
    applies(known.size == 1 and known.item() >= 0)
    return float(known.item())


@lower(
    Pattern.parse(f"Add({_SCALED}, constant(bias)) | {_SCALED} | {_STANDARDIZED}"),
    GraphCase("""opset 17 (float[n,3,4] x) => (y) <float two = {2}, float e = {0.001}, float[4] w, float[1,1,4] b> {
        m = ReduceMean<axes = [-1]>(x)  c = Sub(x, m)  p = Pow(c, two)  v = ReduceMean<axes = [2]>(p)
        a = Add(v, e)  s = Sqrt(a)  d = Div(c, s)  u = Mul(d, w)  y = Add(u, b) }"""),
    stage=Stage.FUSION,
    ignores="*",
    priority=20,
    into="LayerNormalization",
)
def fuse_layer_norm(
    g: Builder, x: Value, mean: Operands, variance: Operands, epsilon: Value, scale: Value | None, bias: Value | None
) -> Outputs:
    """One LayerNormalization for its formula over the last axes."""
    _require_fusable(x)
    row = _row(x, mean, variance)
    parameters = [_per_element(g, scale, row, x), *([_per_element(g, bias, row, x)] if bias else [])]
    return g.at(schemas.RULE_OPSET, "LayerNormalization", 1, x, *parameters, axis=-len(row), epsilon=_number(epsilon))


@lower(
    Pattern.parse(f"Mul({_normalized('x', 'x')}, constant(scale)) | {_normalized('x', 'x')}"),
    GraphCase("""opset 23 (float[n,4] x) => (y) <float e = {0.001}, float[4] w, int64[1] last = {-1}> {
        p = Mul(x, x)  v = ReduceMean(p, last)  a = Add(v, e)  s = Sqrt(a)  r = Reciprocal(s)  d = Mul(x, r)
        y = Mul(w, d) }"""),
    stage=Stage.FUSION,
    ignores="*",
    priority=10,
    into="RMSNormalization",
)
def fuse_rms_norm(g: Builder, x: Value, variance: Operands, epsilon: Value, scale: Value | None) -> Outputs:
    """One RMSNormalization for its formula over the last axes."""
    _require_fusable(x)
    row = _row(x, variance)
    scale = _per_element(g, scale, row, x)
    return g.at(schemas.RULE_OPSET, "RMSNormalization", 1, x, scale, axis=-len(row), epsilon=_number(epsilon))
