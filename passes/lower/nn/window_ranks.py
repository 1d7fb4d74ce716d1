"""Convolutions and pools over one or three axes, for runtimes that have them only for images."""

from __future__ import annotations

from typing import Any

from onnxfix._toolkit.cases import F32, Case, weights
from onnxfix._toolkit.rules import Builder, Stage, Value, applies, lower

# What each attribute says about an axis that the window leaves alone.
_NEUTRAL = {"kernel_shape": 1, "strides": 1, "dilations": 1, "output_padding": 0, "output_shape": 1}


def _for_axes(g: Builder, axes: list[int | None], count: int) -> dict[str, Any]:
    """The node's attributes for a window over these of its `count` spatial axes. None is an axis to leave alone."""

    def picked(values: list[int], neutral: int) -> list[int]:
        return [neutral if axis is None else values[axis] for axis in axes]

    given = g.node.attrs
    attributes = {name: picked(list(given[name]), neutral) for name, neutral in _NEUTRAL.items() if name in given}
    if "pads" in given:
        pads = list(given["pads"])
        attributes["pads"] = picked(pads[:count], 0) + picked(pads[count:], 0)
    return attributes


@lower(
    "Conv ConvTranspose",
    Case(F32(2, 2, 5), weights(2, 3, 4), weights(3), op="ConvTranspose", strides=[2], pads=[1, 2], output_padding=[1]),
    Case(F32(2, 2, 7), weights(3, 2, 3), op="Conv", dilations=[2], pads=[2, 1]),
    ignores="*",
)
def convolve_one_row(g: Builder, x: Value, w: Value) -> Value:
    """Treat a sequence as an image of one row."""
    applies(x.rank == 3 and not g.refused_type)
    kernel = g.Unsqueeze(w, [2]) if w.known is None else g.weights(w.known[:, :, None])
    return g.Squeeze(g.same(x=g.Unsqueeze(x, [2]), w=kernel, **_for_axes(g, [None, 0], 1)).first, [2])


@lower(
    "AveragePool MaxPool",
    Case(F32(2, 2, 4, 5, 6), kernel_shape=[2, 3, 2], strides=[2, 1, 2], pads=[1, 1, 0, 0, 1, 1], static=True),
    Case(F32(1, 2, 5, 4, 4), op="MaxPool", kernel_shape=[3, 2, 2], strides=[2, 2, 2], static=True),
    stage=Stage.SPELLING,
    ignores="*",
)
def pool_planes_then_depth(g: Builder, x: Value) -> Value:
    """Pool each plane of a volume, and then pool across the planes."""
    applies(x.rank == 5 and not any(g.node.outputs[1:]))
    batch, channels, depth, *plane = x.sizes
    planes = g.kept(x=g.Reshape(x, [batch, channels * depth, *plane]), **_for_axes(g, [1, 2], 3)).first
    columns = g.Reshape(planes, [batch, channels, depth, -1])
    return g.Reshape(g.kept(x=columns, **_for_axes(g, [0, None], 3)).first, g.result().sizes)
