"""The padding of a convolution or a pool, written another way."""

from __future__ import annotations

import functools

import numpy as np

from onnxfix._toolkit.cases import F32, Case, weights
from onnxfix._toolkit.rules import Builder, Outputs, Stage, Value, applies, lower

from ...idioms import take


def stated_pads(g: Builder, x: Value, kernel: list[int]) -> list[int]:
    """The node's pads, also where auto_pad implies them."""
    node = g.operands
    count = len(kernel)
    mode = node.get("auto_pad")
    if not mode.startswith("SAME"):
        return list(node.get("pads") or [0] * 2 * count)
    strides = node.get("strides") or [1] * count
    dilations = node.get("dilations") or [1] * count
    smaller = []
    larger = []
    for axis in range(count):
        size = x.size(axis + 2)
        last_start = (size - 1) // strides[axis] * strides[axis]
        total = max(last_start + (kernel[axis] - 1) * dilations[axis] + 1 - size, 0)
        smaller.append(total // 2)
        larger.append(total - total // 2)
    return smaller + larger if mode == "SAME_UPPER" else larger + smaller


@lower(
    "Conv MaxPool",
    Case(F32(1, 2, 6, 5), weights(3, 2, 2, 3), auto_pad="SAME_LOWER", strides=[1, 2], static=True),
    Case(F32(1, 2, 5, 6), op="MaxPool", kernel_shape=[2, 3], auto_pad="SAME_UPPER", static=True),
    stage=Stage.SPELLING,
    ignores="*",
    priority=10,
)
def explicit_pads(g: Builder, x: Value, auto_pad: str, kernel_shape: list[int] | None) -> Outputs:
    """Write out the pads that auto_pad implies for static sizes."""
    applies(auto_pad.startswith("SAME") and not g.operands.get("ceil_mode"))
    kernel = kernel_shape or g.value(g.node.inputs[1]).sizes[2:]
    return g.kept(auto_pad=None, pads=stated_pads(g, x, kernel), kernel_shape=kernel)


def _padded(g: Builder, x: Value, pads: list[int]) -> Value:
    count = len(pads) // 2
    return g.Pad(x, [0, 0, *pads[:count], 0, 0, *pads[count:]])


def _shares_inside(size: int, before: int, after: int, kernel: int, stride: int) -> np.ndarray:
    """For each window along one axis, the part of it that is not padding."""
    starts = np.arange(-before, size + after - kernel + 1, stride)
    return np.asarray((np.minimum(starts + kernel, size) - np.maximum(starts, 0)) / kernel)


@lower(
    "AveragePool",
    Case(F32(1, 2, 6, 5), kernel_shape=[3, 3], pads=[1, 0, 1, 2], count_include_pad=1),
    Case(F32(1, 2, 6, 5), kernel_shape=[3, 2], strides=[2, 1], auto_pad="SAME_LOWER", static=True),
    stage=Stage.SPELLING,
    ignores="*",
    priority=10,
)
def pad_before_averaging(
    g: Builder, x: Value, kernel_shape: list[int], strides: list[int] | None, count_include_pad: int
) -> Value:
    """Pad with zeros first. Where the padding must not count, scale the averages at the border up."""
    applies(not g.operands.get("ceil_mode") and max(g.operands.get("dilations") or [1]) == 1)
    pads = stated_pads(g, x, kernel_shape)
    applies(any(pads))
    count = len(kernel_shape)
    before = pads[:count]
    after = pads[count:]
    averages = g.kept(x=_padded(g, x, pads), auto_pad=None, pads=None, count_include_pad=None).first
    if count_include_pad:
        return averages
    sizes = [x.size(axis) for axis in range(2, x.rank)]
    shares = map(_shares_inside, sizes, before, after, kernel_shape, strides or [1] * count)
    inside = functools.reduce(np.multiply.outer, shares)
    applies(inside.all())
    return averages * g.const(1 / inside[None, None], x.dtype)


@lower(
    "Conv",
    Case(F32(1, 2, 6, 5), weights(3, 2, 3, 3), pads=[1, 0, 1, 2], strides=[2, 1]),
    Case(F32(1, 2, 1, 5), weights(2, 1, 3, 3), group=2, auto_pad="SAME_LOWER", static=True),
    stage=Stage.SPELLING,
    ignores="*",
)
def pad_before_convolving(g: Builder, x: Value, w: Value) -> Outputs:
    """Pad with zeros first."""
    kernel = w.sizes[2:]
    pads = stated_pads(g, x, kernel)
    applies(any(pads))
    return g.kept(x=_padded(g, x, pads), auto_pad=None, pads=None, kernel_shape=kernel)


@lower(
    "Conv",
    Case(F32(1, 2, 6, 5), weights(3, 2, 1, 1), strides=[2, 3]),
    Case(F32(1, 2, 5, 5), weights(3, 2, 1, 1), strides=[2, 1], pads=[1, 0, 1, 2]),
    ignores="*",
    priority=10,
)
def slice_before_convolving(g: Builder, x: Value, w: Value, strides: list[int] | None) -> Outputs:
    """For a kernel of one pixel, take the strides as the steps of a Slice."""
    kernel = w.sizes[2:]
    applies(strides and max(strides) > 1 and max(kernel) == 1)
    pads = stated_pads(g, x, kernel)
    if any(pads):
        x = _padded(g, x, pads)
    for axis, stride in enumerate(strides or (), 2):
        if stride > 1:
            x = take(g, x, axis, 0, step=stride)
    return g.kept(x=x, auto_pad=None, pads=None, strides=None)
