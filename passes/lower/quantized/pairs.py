"""A QuantizeLinear that a DequantizeLinear undoes at once."""

from __future__ import annotations

import numpy as np

from onnxfix._toolkit.cases import GraphCase
from onnxfix._toolkit.graph import FLOAT, dtypes
from onnxfix._toolkit.rules import Builder, Condition, Pattern, Value, applies, lower


@lower(
    Pattern.parse("DequantizeLinear(QuantizeLinear(real, constant(step), constant(zero)), _, _)"),
    GraphCase("""opset 13 (float[n,3] a) => (y) <float s = {0.0137}, int8 z = {-100}> {
        q = QuantizeLinear(a, s, z)  y = DequantizeLinear(q, s, z) }"""),
    ignores="*",
    priority=40,
    conditions=[Condition.FINITE],
)
def requantize_in_floats(
    g: Builder, real: Value, step: Value, zero: Value, x_scale: Value, x_zero_point: Value
) -> Value:
    """Clip, and round to the steps in floats, so that no quantized tensor lies between."""
    assert step.known is not None and zero.known is not None
    applies(step.known.size == 1 and zero.dtype in dtypes.PLAIN and real.dtype == step.dtype == FLOAT)
    applies(np.array_equal(step.known, np.asarray(x_scale.known)) and g.result().dtype == FLOAT)
    applies(np.array_equal(zero.known, np.asarray(x_zero_point.known)))
    g.exact_for(Condition.FINITE)
    limits = np.iinfo(zero.known.dtype)
    low, high = (float(end - zero.known.item()) for end in (limits.min, limits.max))
    size = float(step.known.item())
    applies(size > 0)
    return g.Round(g.Clip(real, low * size, high * size) / size) * size
