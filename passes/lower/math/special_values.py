"""The same node, with the values that a runtime's kernel gets wrong led past it."""

from __future__ import annotations

import math

from onnxfix._toolkit.cases import F32, Case
from onnxfix._toolkit.graph import dtypes
from onnxfix._toolkit.precision import GUARDED
from onnxfix._toolkit.rules import Builder, Stage, Value, applies, lower

# Below this, two terms of the series of Erf are exact in float32.
_NEAR_ZERO = 0.03


@lower(
    "Celu Clip HardSigmoid Max Min Relu",
    Case(F32(2, 3), op="Relu"),
    Case(F32(2, 3), F32(3), op="Max"),
    stage=Stage.SPELLING,
    priority=100,
    ignores="*",
)
def keep_nan(g: Builder, x: Value, inputs: list[Value | None]) -> Value:
    """Hand NaN on beside the node, for a kernel that makes a number of it."""
    applies(x.dtype in dtypes.FLOATS and GUARDED not in g.node.marks)
    g.mark(GUARDED)
    result = g.kept().first
    for value in inputs if g.node.op in ("Max", "Min") else [x]:
        if value and value.known is None:
            result = g.Where(g.Equal(value, value), result, value)
    return result


@lower("Erf", Case(F32(2, 3)), Case(F32(2, 3, low=-0.04, high=0.04)), stage=Stage.SPELLING, priority=100)
def erf_near_zero(g: Builder, x: Value) -> Value:
    """Use a series near 0, for a kernel whose error does not shrink with its input."""
    applies(x.dtype == dtypes.FLOAT and GUARDED not in g.node.marks)
    g.mark(GUARDED)
    slope = 2 / math.sqrt(math.pi)
    return g.Where(g.Abs(x) < _NEAR_ZERO, (x * x * (-slope / 3) + slope) * x, g.kept().first)
