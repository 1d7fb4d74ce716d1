"""Gather, as the operator that it is a special case of."""

from __future__ import annotations

import math

from onnxfix._toolkit.cases import F32, I64, Case
from onnxfix._toolkit.rules import Builder, Value, applies, lower

from ...idioms import as_result, expanded, in_shape, static_shape


@lower(
    "Gather",
    Case(F32(2, 4, 3), I64(2, 5, low=-4, high=3), axis=1, static=True),
    priority=-10,
    avoids=["gather-elements"],
)
def gather_by_elements(g: Builder, x: Value, indices: Value, axis: int) -> Value:
    """Repeat computed indices along the other axes, for GatherElements."""
    applies(indices.known is None)
    axis = x.axis(axis)
    sizes = static_shape(x)
    sizes[axis] = math.prod(indices.sizes)
    line = in_shape(g, indices, [size if each == axis else 1 for each, size in enumerate(sizes)])
    return as_result(g, g.GatherElements(x, expanded(g, line, sizes), axis=axis))
