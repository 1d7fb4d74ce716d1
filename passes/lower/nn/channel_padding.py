"""Convolutions with further channels of zeros, for kernels that get some numbers of channels wrong."""

from __future__ import annotations

from onnxfix._toolkit.cases import F32, Case, weights
from onnxfix._toolkit.rules import Builder, Outputs, Stage, Value, applies, lower

from ...idioms import END, along, take

# GPU kernels read this many channels as one vector.
_VECTOR = 4


def _padded(g: Builder, x: Value, count: int) -> Value:
    """With this many zeros at the end of axis 1."""
    return g.Pad(x, [0] * (x.rank + 1) + [count] + [0] * (x.rank - 2))


@lower(
    "Conv",
    Case(F32(2, 6, 4, 5), weights(4, 6, 3, 3), weights(4), pads=[1, 0, 1, 2]),
    Case(F32(1, 9, 7), F32(2, 9, 3), strides=[2], static=[1]),
    ignores="*",
    stage=Stage.SPELLING,
    priority=85,
)
def conv_with_padded_channels(g: Builder, x: Value, w: Value, group: int) -> Outputs:
    """Pad the input and the weights with zeros, to a multiple of 4 channels."""
    applies(group == 1 and (missing := -w.size(1) % _VECTOR))
    return g.kept(x=_padded(g, x, missing), w=_padded(g, w, missing))


@lower(
    "ConvTranspose",
    Case(F32(1, 6, 3, 4), weights(6, 1, 3, 2), weights(3), group=3, strides=[2, 1]),
    ignores="*",
    stage=Stage.SPELLING,
    priority=85,
)
def conv_transpose_with_spare_channels(g: Builder, x: Value, w: Value, b: Value | None, group: int) -> Value:
    """Give each group a second output channel, and drop those afterwards."""
    applies(group > 1 and w.size(1) == 1)
    y = take(g, g.kept(w=_padded(g, w, 1), b=None).first, 1, 0, END, 2)
    return y + along(g, b, 1, x.rank) if b else y
