"""A Conv without its dilations, its groups or its window."""

from __future__ import annotations

from onnxfix._toolkit.cases import F32, Case, weights
from onnxfix._toolkit.rules import Builder, Condition, Outputs, Value, applies, lower

from ...idioms import reshape, take
from .convolution import conv_transpose_undilated

# With more, the nodes cost more than the convolution.
_MOST_GROUPS = 32


@lower(
    "Conv",
    Case(F32(1, 2, 7, 6), weights(3, 2, 3, 2), dilations=[2, 3], pads=[2, 0, 1, 1]),
    ignores="*",
    priority=-5,
    conditions=[Condition.FINITE],
)
def conv_undilated(g: Builder, w: Value, dilations: list[int] | None) -> Outputs:
    """Spread constant weights out with zeros, in place of dilating them."""
    return conv_transpose_undilated(g, w, dilations)


@lower(
    "Conv", Case(F32(1, 4, 5, 6), weights(6, 2, 3, 2), weights(6), group=2, strides=[1, 2]), ignores="*", priority=-10
)
def conv_by_groups(g: Builder, x: Value, w: Value, b: Value | None, group: int) -> Value:
    """Convolve each group of channels by itself."""
    applies(1 < group <= _MOST_GROUPS and w.fact.stored)
    results = w.size(0) // group
    parts = []
    for index in range(group):
        data = take(g, x, 1, index * w.size(1), (index + 1) * w.size(1))
        kernel, bias = (each and take(g, each, 0, index * results, (index + 1) * results) for each in (w, b))
        parts.append(g.same(x=data, w=kernel, b=bias, group=None).first)
    return g.Concat(*parts, axis=1)


@lower("Conv", Case(F32(2, 3, 1), weights(4, 3, 1), weights(4), static=(1, 2)), ignores="*", priority=5)
def conv_of_one_position(g: Builder, x: Value, w: Value, b: Value | None, group: int) -> Value:
    """A sequence of length 1 is a row of a MatMul."""
    applies(group == 1 and all((fact.shape or ())[2:] == (1,) for fact in (x.fact, w.fact, g.result())))
    applies(not any(g.operands.get("pads") or ()))
    results, channels, _ = w.sizes
    rows = reshape(g, x, -1, channels) @ g.Transpose(reshape(g, w, results, channels))
    return reshape(g, rows + b if b else rows, -1, results, 1)
