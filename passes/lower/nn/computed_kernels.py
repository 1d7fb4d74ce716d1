"""Convolutions whose kernel is computed from the inputs, as in a tracker's correlation or a modulated generator."""

from __future__ import annotations

import math

import numpy as np

from onnxfix._toolkit.cases import F32, Case, weights
from onnxfix._toolkit.rules import Builder, Burden, Condition, Value, applies, lower

from ...idioms import along, arange, dims, flip, product, reshape, transpose
from .window_pads import stated_pads


def _follows_the_inputs(g: Builder, w: Value) -> bool:
    """Weights that only pass through some nodes, such as a DequantizeLinear, are better folded."""
    pending = [w.name]
    seen = {""}
    while pending:
        if (name := pending.pop()) in seen or g.facts[name].tensor:
            continue
        seen.add(name)
        if (source := g.producer(g.value(name))) is None:
            return True
        pending += source.node.reads
    return False


def _padded(g: Builder, x: Value, before: list[int], after: list[int]) -> Value:
    return g.Pad(x, [0, 0, *before, 0, 0, *after]) if any(before + after) else x


@lower(
    "Conv",
    Case(F32(2, 4, 7, 6), F32(6, 2, 3, 2), weights(6), group=2, dilations=[2, 1], pads=[1, 0, 2, 1], static=True),
    Case(F32(3, 2, 9), F32(4, 2, 3), strides=[2], auto_pad="SAME_LOWER", static=True),
    Case(F32(3, 2, 6, 5, 4), F32(4, 2, 1, 1, 1), strides=[2, 1, 3], static=[1]),
    ignores=["auto_pad", "pads"],
    priority=-20,
    conditions=[Condition.NOT_EMPTY],
    burdens=[Burden.SLOWER],
)
def conv_by_matmul(
    g: Builder,
    x: Value,
    w: Value,
    b: Value | None,
    group: int,
    kernel_shape: list[int] | None,
    strides: list[int] | None,
    dilations: list[int] | None,
) -> Value:
    """For a computed kernel: gather the window of each result into a column, and multiply with the kernel's rows."""
    applies(_follows_the_inputs(g, w))
    count = x.rank - 2
    kernel = kernel_shape or [w.size(axis) for axis in range(2, w.rank)]
    pads = stated_pads(g, x, kernel)
    x = _padded(g, x, pads[:count], pads[count:])
    batch, channels, *sizes = dims(g, x)
    # In the flattened image: where each window starts, and how far each tap lies from there.
    starts = offsets = g.const([0])
    lengths = []
    for size, taps, stride, gap in zip(sizes, kernel, strides or [1] * count, dilations or [1] * count, strict=True):
        lengths.append((size - ((taps - 1) * gap + 1)) / stride + 1)
        starts = g.Reshape(g.Unsqueeze(starts * size, [1]) + arange(g, lengths[-1]) * stride, [-1])
        offsets = g.Reshape(g.Unsqueeze(offsets * size, [1]) + np.arange(taps) * gap, [-1])
    if not all(map(x.is_static, range(x.rank))):
        g.exact_for(Condition.NOT_EMPTY)
    if (taps := math.prod(kernel)) > 1:
        g.makes(Burden.SLOWER, f"A Conv with a computed kernel now copies its input up to {taps} times, for a MatMul.")
    columns = g.Gather(reshape(g, x, batch, channels, product(g, sizes)), g.Unsqueeze(offsets, [1]) + starts, axis=2)
    filters, depth, *_ = dims(g, w)
    rows = reshape(g, w, 1, group, filters / group, depth * taps)
    y = rows @ reshape(g, columns, batch, group, depth * taps, product(g, lengths))
    y = reshape(g, y, batch, filters, *lengths)
    return y + along(g, b, 1, y.rank) if b else y


@lower(
    "ConvTranspose",
    Case(F32(2, 4, 3, 4), F32(4, 3, 3, 2), weights(6), group=2, strides=[2, 3], pads=[1, 0, 0, 2], static=True),
    Case(F32(1, 2, 5), F32(2, 1, 3), strides=[2], dilations=[2], output_padding=[1], static=True),
    ignores=["kernel_shape"],
    priority=-20,
    conditions=[Condition.FINITE],
    burdens=[Burden.SLOWER],
)
def conv_transpose_as_conv(
    g: Builder,
    x: Value,
    w: Value,
    b: Value | None,
    group: int,
    pads: list[int] | None,
    strides: list[int] | None,
    dilations: list[int] | None,
    output_padding: list[int] | None,
) -> Value:
    """For a computed kernel: spread the input out with zeros, and convolve it with the mirrored kernel."""
    applies(_follows_the_inputs(g, w))
    channels, filters, *kernel = w.sizes
    count = len(kernel)
    steps = np.array(strides or [1] * count)
    for axis, step in enumerate(steps.tolist(), 2):
        if step > 1:
            sizes = dims(g, x)
            rows = reshape(g, x, product(g, sizes[:axis]), sizes[axis], 1, product(g, sizes[axis + 1 :]))
            spread = _padded(g, rows, [0, 0], [step - 1, 0])
            x = reshape(g, spread, *sizes[:axis], sizes[axis] * step, *sizes[axis + 1 :])
    if (growth := int(steps.prod())) > 1:
        g.makes(Burden.SLOWER, f"A ConvTranspose with a computed kernel now takes {growth} times the multiply-adds.")
    g.exact_for(Condition.FINITE)
    reach = (np.array(kernel) - 1) * (dilations or 1)
    before, after = reach - np.reshape(pads or [0] * 2 * count, (2, count))
    x = _padded(g, x, before.tolist(), (after + (output_padding or 0) - (steps - 1)).tolist())
    mirrored = flip(g, reshape(g, w, group, channels // group, filters, math.prod(kernel)), 3)
    w = reshape(g, transpose(g, mirrored, [0, 2, 1, 3]), group * filters, channels // group, *kernel)
    return g.Conv(x, w, b, group=group, dilations=dilations, kernel_shape=kernel)
