"""Arithmetic with a constant, laid out for a runtime that broadcasts only one number for each channel."""

from __future__ import annotations

import math

from onnxfix._toolkit.cases import F32, Case, weights
from onnxfix._toolkit.rules import Builder, Outputs, Stage, Value, applies, lower

from ...idioms import as_result, in_shape, static_shape
from .operands import as_they_are


@lower(
    "Add Div Mul Sub",
    Case(F32(2, 3, 4), weights(4), static=True),
    Case(weights(1, 3, 4), F32(2, 3, 4), op="Mul", static=True),
    Case(F32(2, 3, 4, 5), weights(4, 1), op="Sub", static=True),
    Case(weights(4), F32(2, 3, 4), op="Sub", static=True),
    stage=Stage.SPELLING,
    ignores="*",
    priority=25,
)
def constant_per_channel(g: Builder, inputs: list[Value]) -> Outputs:
    """Merge the axes along which a constant operand varies into the channel axis, between two Reshapes."""
    op = g.node.op
    x, constant = inputs
    if x.fact.tensor and op != "Div":
        constant, x = inputs
        if op == "Sub":
            x = x * -1
            op = "Add"
    shape = static_shape(g.result())
    applies(constant.fact.tensor and static_shape(x) == shape)
    varying = [axis for axis, size in enumerate(constant.sizes, len(shape) - constant.rank) if size > 1]
    applies(varying)
    before = math.prod(shape[: varying[0]])
    channels = math.prod(constant.sizes)
    after = math.prod(shape[varying[-1] + 1 :])
    applies(before * channels * after == math.prod(shape))
    rest = [after, 1] if after > 1 else []
    operands = [in_shape(g, x, [before, channels, *rest]), in_shape(g, constant, [channels, *[1] * len(rest)])]
    return as_they_are(g, [as_result(g, g.op(op, *operands))])
