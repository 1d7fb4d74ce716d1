"""Convolutions of volumes, for a runtime that has them only for images."""

from __future__ import annotations

import functools
import operator

from onnxfix._toolkit.cases import F32, Case, weights
from onnxfix._toolkit.rules import Builder, Value, applies, lower

from ...idioms import END, along, dim, dims, move_axis, reshape, take


@lower(
    "Conv",
    Case(F32(2, 3, 5, 4, 6), weights(3, 1, 3, 2, 3), weights(3), group=3, pads=[1, 0, 1, 2, 1, 1], strides=[2, 1, 2]),
    Case(F32(1, 4, 6, 3, 5), weights(2, 2, 2, 1, 3), group=2, dilations=[3, 1, 2], auto_pad="VALID"),
    ignores=["kernel_shape"],
    priority=-15,
)
def conv_by_planes(
    g: Builder,
    x: Value,
    w: Value,
    b: Value | None,
    group: int,
    auto_pad: str,
    pads: list[int] | None,
    strides: list[int] | None,
    dilations: list[int] | None,
) -> Value:
    """Sum a 2-D Conv for each plane of a grouped 3-D kernel, with the depth in the batch."""
    applies(x.rank == 5 and group > 1 and auto_pad in ("NOTSET", "VALID"))
    front, top, left, back, bottom, right = pads or [0] * 6
    stride, *plane_strides = strides or [1] * 3
    dilation, *plane_dilations = dilations or [1] * 3
    planes = move_axis(g, x, 2, 1)
    if front or back:
        planes = g.Pad(planes, [0, front, 0, 0, 0, 0, back, 0, 0, 0])
    settings = {"pads": [top, left, bottom, right], "strides": plane_strides, "dilations": plane_dilations}
    terms = []
    for tap in range(w.size(2)):
        part = take(g, planes, 1, tap * dilation, (tap + 1 - w.size(2)) * dilation or END, stride)
        batch, depth, *image = dims(g, part)
        terms.append(g.Conv(reshape(g, part, batch * depth, *image), g.Gather(w, tap, axis=2), group=group, **settings))
    y = functools.reduce(operator.add, terms)
    y = y + along(g, b, 1, 4) if b else y
    return move_axis(g, reshape(g, y, batch, depth, *(dim(g, y, axis) for axis in (1, 2, 3))), 1, 2)
