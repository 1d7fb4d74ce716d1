"""Steps at which an operator gained a mode, a value or an operand that the older version cannot express."""

from __future__ import annotations

import numpy as np

from onnxfix._toolkit.cases import F16, F32, I8, I32, U8, Case, GraphCase, const, weights
from onnxfix._toolkit.graph import Graph, dtypes, listed, shapes_clash, zero_hazards
from onnxfix._toolkit.rules import Builder, Condition, Declined, Outputs, Value, downgrade, require, upgrade

from ..idioms import clip_bounds, dim, filled, reshape


@downgrade(
    "Max-8 Min-8 Mean-8 Sum-8", Case(F32(2, 3), F32(2, 3), static=True), Case(F32(2, 3), F32(3), declines="broadcast")
)
def without_broadcasting(g: Builder, inputs: list[Value]) -> Outputs:
    require(len({value.shape for value in inputs}) == 1, f"{g.node.op}-6 does not broadcast")
    return g.older()


@downgrade(
    "Scan-9",
    GraphCase(
        """opset 9 (float[3,2] x) => (float[3,2] y) {
        y = Scan<num_scan_inputs = 1, body = b (float[2] row) => (float[2] t) { t = Neg(row) }>(x) }""",
        declines="batch axis",
    ),
)
def scan_with_batch_axis(g: Builder) -> Outputs:
    raise Declined("Scan-8 has a batch axis that later versions dropped")


@upgrade(
    "Scan-9",
    GraphCase(
        """opset 8 (float[1,3,2] x) => (float[1,3,2] y) {
        y = Scan<num_scan_inputs = 1, body = b (float[2] row) => (float[2] t) { t = Neg(row) }>("", x) }""",
        declines="batch axis",
    ),
)
def scan_without_batch_axis(g: Builder) -> Outputs:
    raise Declined("Scan-8 has a batch axis that later versions dropped")


@downgrade(
    "If-11",
    GraphCase("""opset 11 (float[2] x, bool c) => (float[2] y) {
        y = If<then_branch = t () => (float[2] a) { a = Neg(x) },
            else_branch = e () => (float[2] b) { b = Exp(x) }>(c) }"""),
)
def if_with_equal_branches(g: Builder, then_branch: Graph, else_branch: Graph) -> Outputs:
    pairs = zip(then_branch.output_names, else_branch.output_names, strict=True)
    differ = any(shapes_clash(g.facts[a].shape, g.facts[b].shape) for a, b in pairs)
    require(not differ, "If-1 needs branches whose results have the same shape")
    return g.older()


@downgrade(
    "Loop-11",
    GraphCase("""opset 11 (float[2] x) => (float[2] y) <int64 turns = {3}, bool yes = {1}> {
        y = Loop<body = b (int64 i, bool go, float[2] s) => (bool again, float[2] t) {
            again = Identity(go)  f = Cast<to = 1>(i)  t = Add(s, f) }>(turns, yes, x) }"""),
)
def loop_with_state(g: Builder, inputs: list[Value | None]) -> Outputs:
    require(len(inputs) > 2, "Loop-1 needs a carried value")
    return g.older()


@downgrade(
    "MaxPool-10 LpPool-18 AveragePool-19",
    Case(F32(1, 2, 6, 6), kernel_shape=[2, 2], dilations=[1, 1], op="MaxPool"),
    Case(F32(1, 2, 6, 6), kernel_shape=[2, 2], dilations=[2, 2], op="AveragePool", declines="dilations"),
)
def pool_without_dilations(g: Builder, dilations: list[int] | None) -> Outputs:
    return g.older(dilations=None if set(dilations or [1]) == {1} else dilations)


@downgrade(
    "AveragePool-22 MaxPool-22",
    Case(F32(1, 1, 5, 5), kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1),
    Case(F32(1, 1, 2, 2), kernel_shape=[1, 1], strides=[2, 2], ceil_mode=1, op="MaxPool", declines="last window"),
)
def pool_with_every_window(
    g: Builder, x: Value, ceil_mode: int, kernel_shape: list[int], strides: list[int] | None, pads: list[int] | None
) -> Outputs:
    """Opset 22 drops a last window that would start in the padding."""
    count = len(kernel_shape)
    for axis, kernel in enumerate(kernel_shape if ceil_mode else ()):
        stride = strides[axis] if strides else 1
        before, after = pads[axis::count] if pads else (0, 0)
        reach = (kernel - 1) * g.operands.get("dilations", [1] * count)[axis] + 1
        overhang = -(x.size(axis + 2) + before + after - reach) % stride if x.is_static(axis + 2) else stride - 1
        require(after + overhang < reach, "before opset 22, ceil_mode keeps a last window that lies in the padding")
    return g.older()


@downgrade("Clip-12", Case(F16(2, 3), const(-1, "float16")))
def clip_with_stated_half_bounds(g: Builder, x: Value, min: Value | None, max: Value | None) -> Outputs:
    """onnxruntime computes an older float16 Clip in float32, whose default bounds are infinite in float16."""
    if x.fact.dtype != dtypes.FLOAT16:
        return g.older()
    low, high = clip_bounds(g, x, min, max)
    return g.older(min=low, max=high)


@downgrade("Clip-11", Case(F32(2, 3), const(-1), const(1)), Case(F32(2, 3), None, const(1)))
def clip_bounds_to_attributes(g: Builder, x: Value, min: Value | None, max: Value | None) -> Outputs:
    """The older default bounds are the limits of float32, whatever the type."""
    low, high = clip_bounds(g, x, min, max)
    return g.older(min=low, max=high)


@downgrade("Gemm-11", Case(F32(2, 3), weights(3, 4)))
def gemm_with_bias(g: Builder, x: Value, c: Value | None) -> Outputs:
    return g.older(c=c or g.const([0], x.dtype))


@downgrade("Gemm-29", Case(F32(2, 3), weights(3, 4)), Case(F32(2, 2, 3), weights(3, 4), declines="matrices"))
def gemm_of_matrices(g: Builder, x: Value) -> Outputs:
    require(x.rank == 2, "Gemm-13 takes only matrices")
    return g.older()


@downgrade("Dropout-12", Case(F32(2, 3), const(0.3), False))
def dropout_for_inference(g: Builder, training_mode: int | None) -> Outputs:
    require(not training_mode, "Dropout-10 has no training mode")
    require(not g.wants(1), "Dropout-10 does not define its mask")
    return g.older(training_mode=None, seed=None, ratio=None)


@downgrade(
    "Reshape-14",
    Case(F32(2, 6), [3, -1], allowzero=1),
    Case(F32(0, 3), [3, 0], allowzero=1),
)
def reshape_without_allowzero(g: Builder, x: Value, shape: Value, allowzero: int) -> Outputs | Value:
    """Without allowzero, a 0 in the shape copies the input's size."""
    if not allowzero:
        return g.older(allowzero=None)
    sizes = listed(g.operands, "shape")
    if sizes is not None and 0 in sizes:
        return filled(g, 0, x.dtype, shape)
    # Beside a -1, no size may be 0.
    if sizes is not None and (-1 in sizes or not zero_hazards(x.fact.shape, sizes)):
        return g.older(allowzero=None)
    if sizes is not None and sum(not isinstance(size, int) for size in sizes) == 1:
        return g.older(allowzero=None, shape=g.const([size if isinstance(size, int) else -1 for size in sizes]))
    require(x.fact.static_shape is not None and 0 not in x.sizes, "Reshape-13 has no allowzero")
    return g.older(allowzero=None)


@downgrade("Pad-19", Case(F32(2, 3), [0, 1, 0, 1]), Case(F32(2, 3), [0, 1, 0, 1], mode="wrap", declines="wrap"))
def pad_without_wrap(g: Builder, mode: str) -> Outputs:
    require(mode != "wrap", "Pad-18 has no wrap mode")
    return g.older()


@downgrade(
    "ScatterElements-18 ScatterND-18 ScatterElements-29 ScatterND-29",
    Case(F32(4, 3), [[1], [1]], F32(2, 3), reduction="add", op="ScatterND"),
)
def scatter_with_older_reduction(g: Builder, indices: Value, reduction: str) -> Outputs:
    newer = ("mean",) if g.node.opset >= 29 else ("max", "min")
    require(reduction not in newer, f"older versions of {g.node.op} have no reduction {reduction!r}")
    return g.older()


@downgrade("Cast-19 CastLike-19 Cast-24 CastLike-24", Case(F32(2, 3), to=dtypes.INT32, saturate=1, op="Cast"))
def cast_without_float8_options(g: Builder) -> Outputs:
    """Both options are only about float8 results, which the type check has already ruled out."""
    return g.older(round_mode=None) if g.node.opset >= 24 else g.older(saturate=None)


@downgrade(
    "QuantizeLinear-13 DequantizeLinear-13",
    Case(I8(2, 3), const([0.5]), const([1], "int8"), axis=0, op="DequantizeLinear"),
    Case(F32(2, 3), const([0.5, 1, 2]), const([0, 0, 0], "int8"), op="QuantizeLinear", declines="per axis"),
)
def quantize_per_tensor(g: Builder, inputs: list[Value]) -> Outputs:
    require(inputs[1].sizes in ([], [1]), f"{g.node.op}-10 does not quantize per axis")
    return g.at(10, g.node.op, 1, inputs[0], *(reshape(g, value) if value.rank else value for value in inputs[1:]))


@downgrade("QuantizeLinear-19", Case(F32(2, 3), const(0.1), const(0, "int8"), saturate=0))
def quantize_without_saturate(g: Builder) -> Outputs:
    return g.older(saturate=None)


@downgrade("QuantizeLinear-21", Case(F32(2, 3), const(0.1), output_dtype=dtypes.INT8))
def quantize_type_by_zero_point(g: Builder, y_scale: Value, y_zero_point: Value | None, output_dtype: int) -> Outputs:
    if output_dtype and y_zero_point is None:
        y_zero_point = g.const(np.zeros(y_scale.sizes), output_dtype)
    return g.older(y_zero_point=y_zero_point, output_dtype=None)


@downgrade("DequantizeLinear-23", Case(I8(2, 3), const(0.5), output_dtype=dtypes.FLOAT))
def dequantize_to_the_scales_type(g: Builder, x_scale: Value, output_dtype: int) -> Value:
    return g.older(output_dtype=None).first.cast(output_dtype or x_scale.dtype)


_GROUPED = F32(2, 4, 3, 3)


@downgrade("GroupNormalization-21", Case(_GROUPED, weights(4), weights(4), num_groups=2, declines="per group"))
def group_norm_per_group(g: Builder) -> Outputs:
    raise Declined("GroupNormalization-18 scales per group instead of per channel, and was withdrawn")


@upgrade(
    "GroupNormalization-21", Case(_GROUPED, weights(2), weights(2), num_groups=2), conditions=[Condition.NOT_EMPTY]
)
def group_norm_per_channel(g: Builder, x: Value, scale: Value, bias: Value, num_groups: int) -> Outputs:
    def per_channel(values: Value) -> Value:
        return reshape(g, g.Expand(reshape(g, values, -1, 1), dim(g, x, 1) / dim(g, values, 0)), -1)

    return g.same(scale=per_channel(scale), bias=per_channel(bias))


@downgrade("Attention-24", Case(F32(1, 2, 3, 4), F32(1, 2, 5, 4), F32(1, 2, 5, 4)))
def attention_with_whole_mask(g: Builder, k: Value, attn_mask: Value | None, past_key: Value | None) -> Outputs:
    if attn_mask:
        total = k.size(-2) + past_key.size(2) if past_key else k.shape[-2]
        require(attn_mask.shape[-1] == total, "Attention-23 does not pad a short mask")
    return g.older()


@downgrade("MeanVarianceNormalization-29", Case(F32(2, 3, 2, 2), declines="one pass"))
def mean_variance_in_one_pass(g: Builder) -> Outputs:
    raise Declined("MeanVarianceNormalization-13 takes the variance in one pass, which can give NaN")


@downgrade("Mod-28", Case(I32(2, 3), const(7, "int32")), Case(F32(2, 3), const(2), declines="fmod=1"))
def mod_of_floats_truncates(g: Builder, x: Value, fmod: int) -> Outputs:
    require(fmod or x.dtype in dtypes.INTEGERS, "Mod-13 needs fmod=1 for floats")
    return g.older()


@downgrade("BitShift-28", Case(U8(2, 3), const(3, "uint8"), direction="LEFT"))
def shift_within_the_width(g: Builder, x: Value, y: Value) -> Outputs:
    within = y.known is not None and (y.known < dtypes.bits(x.dtype)).all()
    require(within, "BitShift-11 does not define a shift by the type's width or more")
    return g.older()
