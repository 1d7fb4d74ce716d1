"""Unique, written another way."""

from __future__ import annotations

from onnxfix._toolkit.cases import I32, Case
from onnxfix._toolkit.rules import Builder, Outputs, Stage, Value, applies, lower

from ..equivalents.operands import again


@lower("Unique", Case(I32(2, 3), sorted=0), stage=Stage.SPELLING, ignores="*", priority=90)
def unique_of_a_vector(g: Builder, x: Value, axis: int | None) -> Outputs:
    """Flatten the data, and name its one axis."""
    applies(axis is None)
    return again(g, [g.Reshape(x, [-1])], axis=0)
