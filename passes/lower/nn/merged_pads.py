"""A Pad that becomes the padding of the node behind it."""

from __future__ import annotations

import numpy as np

from onnxfix._toolkit.cases import GraphCase
from onnxfix._toolkit.graph import Operands
from onnxfix._toolkit.rules import Builder, Outputs, Pattern, Stage, Value, applies, lower

from .window_pads import stated_pads


@lower(
    Pattern.parse("Conv(border := Pad(image, ..., mode='constant'), ...)"),
    GraphCase("""opset 13 (float[n,2,6,5] x) => (y) <int64[8] p = {0,0,1,0,0,0,2,1}, float[3,2,3,3] w> {
        a = Pad(x, p)  y = Conv<pads = [0,1,1,0], strides = [2,1]>(a, w) }"""),
    stage=Stage.SPELLING,
    ignores="*",
    priority=15,
)
def pad_within_convolution(g: Builder, image: Value, border: Operands, w: Value, auto_pad: str) -> Outputs:
    """Let a Conv add the zeros that a Pad before it adds."""
    applies(not auto_pad.startswith("SAME") and not border.given("axes"))
    applies(not any(map(border.is_unknown, ("pads", "constant_value"))) and not np.any(border.get("constant_value", 0)))
    amounts = np.reshape(border.get("pads"), (2, -1))
    applies(amounts.min() >= 0 and not amounts[:, :2].any())
    pads = amounts[:, 2:].ravel() + stated_pads(g, image, w.sizes[2:])
    return g.kept(x=image, auto_pad=None, pads=pads.tolist())
