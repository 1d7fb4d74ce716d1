"""Computed indices that count from the end."""

from __future__ import annotations

from onnxfix._toolkit.cases import F32, I64, Case
from onnxfix._toolkit.rules import Builder, Outputs, Stage, Value, applies, lower


@lower(
    "GatherElements ScatterElements ScatterND",
    Case(F32(3, 4), I64(3, 2, low=-4, high=3), axis=1, static=True),
    Case(F32(3, 4), I64(3, 1, low=-4, high=3), F32(3, 1), axis=-1, op="ScatterElements", static=True),
    Case(F32(3, 4), I64(1, 2, low=-3, high=2), F32(1), op="ScatterND", static=True),
    stage=Stage.SPELLING,
    ignores="*",
    priority=5,
)
def computed_indices_from_front(g: Builder, x: Value, indices: Value) -> Outputs:
    """Add the size of the axis to each computed index that is negative."""
    applies(indices.known is None)
    axes = range(indices.size(-1)) if g.node.op == "ScatterND" else [x.axis(g.operands.get("axis"))]
    sizes = g.const([x.size(axis) for axis in axes], indices.dtype)
    return g.kept(indices=indices + g.Less(indices, 0).cast(indices.dtype) * sizes)
