"""Local response normalization."""

from __future__ import annotations

import functools
import operator

from onnxfix._toolkit.cases import F32, Case
from onnxfix._toolkit.rules import Builder, Condition, Value, lower

from ...idioms import END, take, widened


@lower(
    "LRN",
    Case(F32(2, 7, 2, 3), size=5, alpha=0.5),
    Case(F32(1, 3, 2, 2), size=17, alpha=2.0, beta=0.5, bias=2.0),
    conditions=[Condition.FINITE],
)
def local_response_norm(g: Builder, x: Value, size: int, alpha: float, beta: float, bias: float) -> Value:
    """Add up the squares of the neighbouring channels as shifted slices."""
    # onnxruntime keeps a running sum, which an infinity spoils for all later channels.
    g.exact_for(Condition.FINITE)
    wide = widened(x)
    pads = [0] * 2 * x.rank
    pads[1] = (size - 1) // 2
    pads[x.rank + 1] = size // 2
    squares = g.Pad(wide * wide, pads)
    shifted = [take(g, squares, 1, start, start + 1 - size or END) for start in range(size)]
    total: Value = functools.reduce(operator.add, shifted)
    return (wide / g.Pow(total * (alpha / size) + bias, g.const(beta, wide.dtype))).cast(x.dtype)
