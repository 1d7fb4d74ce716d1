"""The padding of a convolution, where a runtime cannot merge it back."""

from __future__ import annotations

from onnxfix._toolkit.cases import F32, Case, weights
from onnxfix._toolkit.rules import Builder, Outputs, Stage, Value, applies, lower

from ..equivalents.operands import negated_twice


@lower(
    "Conv", Case(F32(1, 2, 6, 5), weights(3, 2, 3, 3), pads=[3, 0, 1, 4]), stage=Stage.BARRIER, ignores="*", priority=7
)
def pad_apart_from_convolving(g: Builder, x: Value, pads: list[int] | None) -> Outputs:
    """Pad with zeros first, and negate that twice."""
    applies(pads and any(pads))
    assert pads
    count = len(pads) // 2
    return g.kept(x=negated_twice(g, g.Pad(x, [0, 0, *pads[:count], 0, 0, *pads[count:]])), pads=None)
