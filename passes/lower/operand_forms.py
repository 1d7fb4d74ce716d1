"""The same operator with an operand that the target can read."""

from __future__ import annotations

import string

import numpy as np

from onnxfix._graph import dtypes
from onnxfix._graph.dtypes import BOOL as BOOLEAN
from onnxfix._rules import BOOL, F32, I8, I64, Builder, Burden, Case, Outputs, Stage, Value, applies, const, lower

from ..idioms import dim, from_front, scalar


@lower(
    "Einsum",
    Case(F32(2, 3), F32(3, 4), equation="iJ,Jk->ik"),
    ignores="*",
    stage=Stage.SPELLING,
    priority=90,
)
def einsum_small_labels(g: Builder, equation: str) -> Outputs:
    """Label the axes with small letters, in the order that an implicit result has."""
    labels = sorted({label for label in equation if label.isalpha()})
    applies(equation != equation.lower() and len(labels) <= len(string.ascii_lowercase))
    return g.kept(equation=equation.translate(str.maketrans("".join(labels), string.ascii_lowercase[: len(labels)])))


@lower("DequantizeLinear", Case(I8(2, 3), const(0.5)), ignores="*", stage=Stage.SPELLING, priority=90)
def dequantize_with_zero_point(g: Builder, x: Value, x_scale: Value, x_zero_point: Value | None) -> Outputs:
    """Write out the zero point of 0."""
    applies(x_zero_point is None and x.dtype in dtypes.INTEGERS)
    return g.kept(x_zero_point=g.const(np.zeros(x_scale.sizes), x.dtype))


@lower(
    "Gather GatherElements",
    Case(F32(2, 5), [-1, 2], axis=1),
    Case(F32(2, 3), [[-1], [0]], axis=1, op="GatherElements", static=[0]),
    ignores="*",
)
def gather_from_front(g: Builder, x: Value, indices: Value, axis: int) -> Outputs:
    """Add the size of the axis to negative constant indices, also where that size is dynamic."""
    applies(indices.known is not None and (indices.known < 0).any())
    return g.same(indices=from_front(g, indices, dim(g, x, axis)))


@lower("Slice", Case(F32(4, 5), [1], [3], [1]), ignores="*", stage=Stage.SPELLING, priority=90)
def slice_with_steps(g: Builder, starts: Value, axes: Value | None, steps: Value | None) -> Outputs:
    """Write out the steps of 1, and the axes before them."""
    applies(steps is None)
    count = starts.size(0)
    return g.kept(axes=axes or g.const(np.arange(count), starts.dtype), steps=g.const(np.ones(count), starts.dtype))


@lower(
    "ArgMax ArgMin Hardmax LogSoftmax Softmax",
    Case(F32(5)),
    Case(F32(5), op="Softmax"),
    ignores="*",
    stage=Stage.SPELLING,
    priority=90,
)
def vector_as_row(g: Builder, x: Value) -> Value:
    """Work on a matrix of one row in place of a vector."""
    applies(x.fact.rank == 1)
    return g.Squeeze(g.kept(x=g.Unsqueeze(x, [0]), axis=1).first, [0])


@lower("CumSum", Case(F32(2, 3, 4), I64(low=-3, high=2), exclusive=1), ignores="*", burdens=[Burden.SLOWER])
def cum_sum_along_every_axis(g: Builder, x: Value, axis: Value) -> Value:
    """For an axis that is computed: sum along each, and select."""
    applies(axis.known is None)
    chosen = scalar(g, axis)
    y = g.same(axis=g.const(0)).first
    for other in range(1, x.rank):
        is_chosen = g.Equal(chosen, other) | g.Equal(chosen, other - x.rank)
        y = g.Where(is_chosen, g.same(axis=g.const(other)).first, y)
    if x.rank > 1:
        g.makes(Burden.SLOWER, "CumSum is computed along every axis, since the model computes which one it needs.")
    return y


@lower(
    "Where And Or Xor",
    Case(const([[1, 0, 0], [0, 1, 1]], "bool"), F32(2, 3), const(2.0), static=True),
    Case(BOOL(2, 3), const([1, 0, 1], "bool"), op="And", static=True),
)
def computed_mask(g: Builder, inputs: list[Value]) -> Value:
    """Store a boolean constant as floats, and compare those when the model runs."""
    computed = [value for value in inputs if value.known is None]
    is_mask = [value.dtype == BOOLEAN and value.known is not None for value in inputs]
    applies(computed and any(is_mask))
    # Nothing is below itself. These zeros keep the comparison from being folded into a boolean constant again.
    numbers = computed[0].cast(dtypes.FLOAT)
    zeros = (numbers < numbers).cast(dtypes.FLOAT)
    operands = [
        value.cast(dtypes.FLOAT) > zeros if mask else value for value, mask in zip(inputs, is_mask, strict=True)
    ]
    return g.op(g.node.op, *operands)
