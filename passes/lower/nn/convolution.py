"""Convolutions."""

from __future__ import annotations

import numpy as np

from onnxfix._toolkit.cases import F16, F32, Case, GraphCase, weights
from onnxfix._toolkit.rules import Builder, Condition, Declined, Outputs, Stage, Value, applies, lower

from ...idioms import END, along, concat, dims, filled, take, widened

_IMAGE = F32(1, 2, 4, 5)


@lower("Conv ConvTranspose", Case(_IMAGE, weights(3, 2, 2, 3)), ignores="*", stage=Stage.SPELLING, priority=90)
def conv_with_kernel_shape(g: Builder, w: Value, kernel_shape: list[int] | None) -> Outputs:
    """Write out the kernel_shape that the weights imply."""
    applies(not kernel_shape)
    return g.kept(kernel_shape=[w.size(axis) for axis in range(2, w.rank)])


@lower(
    "ConvTranspose",
    Case(_IMAGE, weights(2, 1, 3, 3), strides=[2, 2], auto_pad="VALID", output_padding=[1, 0]),
    Case(_IMAGE, weights(2, 1, 3, 4), strides=[2, 3], auto_pad="SAME_UPPER"),
    Case(_IMAGE, weights(2, 1, 3, 2), strides=[2, 2], auto_pad="SAME_LOWER", dilations=[1, 2]),
    ignores="*",
    priority=30,
)
def conv_transpose_without_auto_pad(g: Builder, w: Value, auto_pad: str, output_shape: list[int] | None) -> Outputs:
    """State the pads that auto_pad stands for."""
    applies(auto_pad != "NOTSET" and not output_shape)
    if auto_pad == "VALID":
        return g.same(auto_pad=None)
    kernel = np.array([w.size(axis) for axis in range(2, w.rank)])
    reach = (kernel - 1) * g.operands.get("dilations", 1) + 1
    total = np.maximum(reach + g.operands.get("output_padding", 0) - g.operands.get("strides", 1), 0)
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return g.same(auto_pad=None, pads=[*before, *(total - before)])


@lower(
    "ConvTranspose",
    Case(F32(1, 1, 2, 3, 2), weights(1, 2, 3, 3, 3), strides=[2, 2, 2], pads=[1] * 6, output_padding=[1, 1, 1]),
    Case(_IMAGE, weights(2, 3, 2, 2), weights(3), strides=[2, 3], pads=[1, 0, 0, 0], output_padding=[0, 2]),
    ignores="*",
    priority=20,
)
def conv_transpose_then_crop(
    g: Builder, x: Value, b: Value | None, pads: list[int] | None, output_padding: list[int] | None
) -> Value:
    """Compute the whole result, then cut the pads off and add the output_padding."""
    count = x.rank - 2
    pads = pads or [0] * 2 * count
    extra = output_padding or [0] * count
    applies((any(pads) or any(extra)) and g.operands.get("auto_pad") == "NOTSET")
    applies(not g.operands.given("output_shape"))
    surplus = [after - more for after, more in zip(pads[count:], extra, strict=True)]
    grows = min(surplus) < 0
    y = g.same(pads=None, output_padding=None, b=None if grows else b).first
    if grows:
        y = g.Pad(y, [0] * (x.rank + 2) + [max(-amount, 0) for amount in surplus])
    for axis, (before, after) in enumerate(zip(pads, surplus, strict=False), 2):
        if before or after > 0:
            y = take(g, y, axis, before, -after if after > 0 else END)
    return y + along(g, b, 1, y.rank) if b and grows else y


@lower(
    "ConvTranspose",
    Case(_IMAGE, weights(2, 1, 3, 2), strides=[2, 2], dilations=[2, 3], pads=[1] * 4),
    ignores="*",
    priority=10,
    conditions=[Condition.FINITE],
)
def conv_transpose_undilated(g: Builder, w: Value, dilations: list[int] | None) -> Outputs:
    """Spread constant weights out with zeros, in place of dilating them."""
    kernel = w.known
    if kernel is None or dilations is None or max(dilations) == 1:
        raise Declined
    reach = [(taps - 1) * dilation + 1 for taps, dilation in zip(kernel.shape[2:], dilations, strict=True)]
    spread = np.zeros([*kernel.shape[:2], *reach], kernel.dtype)
    spread[:, :, *(slice(None, None, dilation) for dilation in dilations)] = kernel
    g.exact_for(Condition.FINITE)
    return g.same(w=g.weights(spread), dilations=None, kernel_shape=reach)


@lower("Conv ConvTranspose", Case(F32(1, 2, 4, 4), weights(3, 2, 2, 2), F32(3)), ignores="*", priority=60)
def conv_bias_to_add(g: Builder, b: Value | None) -> Value:
    """Add a computed bias afterwards."""
    applies(b and not b.fact.stored)
    assert b
    y = g.same(b=None).first
    return y + along(g, b, 1, y.rank)


@lower(
    "ConvTranspose",
    GraphCase("opset 13 (float[1,n2,3,3] x) => (y) <float[2,3,2,2] w> { y = ConvTranspose(x, w) }"),
    ignores="*",
    priority=50,
)
def state_channels(g: Builder, x: Value, w: Value) -> Outputs:
    """Reshape a dynamic number of channels to the one that the weights dictate."""
    applies(x.shape and not isinstance(x.shape[1], int))
    return g.kept(x=g.Reshape(x, [0, w.size(0), *[0] * (x.rank - 2)]))


@lower(
    "ConvTranspose",
    Case(F32(1, 1, 3, 3), weights(1, 2, 3, 3), strides=[3, 2], output_shape=[10, 6], static=True),
    ignores="*",
    priority=40,
)
def conv_transpose_with_pads(g: Builder, x: Value, w: Value, output_shape: list[int] | None, auto_pad: str) -> Outputs:
    """State the padding that output_shape implies."""
    applies(output_shape)
    count = x.rank - 2
    strides, dilations = (g.operands.get(name, [1] * count) for name in ("strides", "dilations"))
    extra = list(g.operands.get("output_padding", [0] * count))
    before = []
    after = []
    for axis, wanted in enumerate((output_shape or [])[-count:]):
        total = (
            strides[axis] * (x.size(axis + 2) - 1) + extra[axis] + (w.size(axis + 2) - 1) * dilations[axis] + 1 - wanted
        )
        extra[axis] += max(-total, 0)
        total = max(total, 0)
        before.append(total // 2 if auto_pad == "SAME_UPPER" else total - total // 2)
        after.append(total - before[-1])
    return g.same(output_shape=None, auto_pad=None, pads=before + after, output_padding=extra)


@lower(
    "CausalConvWithState",
    Case(F32(2, 3, 5), weights(3, 1, 3), weights(3), F32(2, 3, 4), dilation=2, activation="silu", outputs=2),
    Case(F16(2, 3, 1), weights(3, 1, 4, dtype="float16"), outputs=2),
)
def causal_conv(
    g: Builder, x: Value, weight: Value, bias: Value | None, past_state: Value | None, dilation: int, activation: str
) -> Outputs:
    """A depthwise Conv over the state and the input joined."""
    history = (weight.size(2) - 1) * dilation
    state = past_state or filled(g, 0, x.dtype, *dims(g, x)[:2], history)
    if x.shape[2] == 0:
        return [x, state]
    joined = concat(g, [state, x], 2) if history else x
    y = g.Conv(widened(joined), widened(weight), bias and widened(bias), group=weight.size(0), dilations=[dilation])
    y = y if activation == "none" else g.Swish(y)
    return [y.cast(x.dtype), take(g, joined, 2, -history) if history else take(g, x, 2, 0, 0)]
