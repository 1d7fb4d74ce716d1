"""The operators of onnxruntime's own that its optimizers and older exporters leave in a file.

ONNX has no schemas for them, so their inputs come as one list, and their defaults stand in the signatures.
"""

from __future__ import annotations

from onnxfix._toolkit.cases import F32, I32, Case, const, weights
from onnxfix._toolkit.graph import dtypes
from onnxfix._toolkit.rules import Builder, Outputs, Value, lower, require

from ...idioms import arange, dim, move_axis, reshape, scalar

MS = "com.microsoft."
_TOKENS = F32(2, 3, 8)


def padded_inputs(inputs: list[Value | None], count: int) -> list[Value | None]:
    require(not any(inputs[count:]), "it has inputs, such as a key-value cache, that the rewrite does not handle")
    return [*inputs, *[None] * count][:count]


def given_inputs(inputs: list[Value | None], count: int) -> list[Value]:
    """For an operator without optional inputs. A plugin may have the same name and another meaning."""
    given = [value for value in inputs if value]
    require(len(given) == len(inputs) == count, f"the rewrite is for an operator of that name with {count} inputs")
    return given


@lower(
    f"{MS}Gelu {MS}BiasGelu {MS}FastGelu",
    Case(_TOKENS),
    *(Case(_TOKENS, weights(8), op=MS + op) for op in ("BiasGelu", "FastGelu")),
)
def contrib_gelu(g: Builder, x: Value, inputs: list[Value | None]) -> Value:
    """Add and Gelu."""
    bias = padded_inputs(inputs, 2)[1]
    return g.Gelu(x + bias if bias else x, approximate="tanh" if g.node.op == "FastGelu" else None)


@lower(f"{MS}QuickGelu", Case(_TOKENS), Case(_TOKENS, alpha=1.0))
def contrib_quick_gelu(g: Builder, x: Value, alpha: float = 1.702) -> Value:
    """Swish."""
    return g.Swish(x, alpha=alpha)


@lower("SimplifiedLayerNormalization", Case(_TOKENS, weights(8), opset=17), ignores=["stash_type"])
def contrib_rms_norm(g: Builder, inputs: list[Value], axis: int = -1, epsilon: float = 1e-5) -> Value:
    """RMSNormalization."""
    return g.RMSNormalization(*inputs, axis=axis, epsilon=epsilon)


@lower(
    f"{MS}SkipLayerNormalization {MS}SkipSimplifiedLayerNormalization",
    Case(_TOKENS, _TOKENS, weights(8), weights(8), weights(8) / 2),
    Case(_TOKENS, _TOKENS, weights(8), op=f"{MS}SkipSimplifiedLayerNormalization", epsilon=0.1),
)
def contrib_skip_norm(g: Builder, x: Value, inputs: list[Value | None], epsilon: float = 1e-12) -> Outputs:
    """Add, then LayerNormalization or RMSNormalization."""
    is_rms = "Simplified" in g.node.op
    _, skip, *parameters, bias = padded_inputs(inputs, 4 if is_rms else 5)
    total = x + skip + bias if bias else x + skip
    return [
        g.op("RMSNormalization" if is_rms else "LayerNormalization", total, *parameters, epsilon=epsilon),
        None,
        None,
        total,
    ]


@lower(
    f"{MS}EmbedLayerNormalization",
    Case(
        I32(2, 3, low=0, high=9),
        I32(2, 3, low=0, high=1),
        weights(10, 8),
        weights(5, 8),
        weights(2, 8),
        weights(8),
        weights(8),
        I32(2, 3, low=0, high=3),
        outputs=2,
    ),
    ignores=["mask_index_type"],
)
def contrib_embed_norm(g: Builder, x: Value, inputs: list[Value | None], epsilon: float = 1e-12) -> Outputs:
    """Three Gathers, their sum, and LayerNormalization."""
    _, segment_ids, words, positions, segments, scale, bias, mask, position_ids = padded_inputs(inputs, 9)
    total = g.Gather(words, x, axis=0) + g.Gather(positions, position_ids or arange(g, dim(g, x, 1)), axis=0)
    if segment_ids:
        total = total + g.Gather(segments, segment_ids, axis=0)
    lengths = g.ReduceSum(g.Equal(mask, 1).cast(mask.dtype) if mask else x * 0, [1], keepdims=0)
    return [g.LayerNormalization(total, scale, bias, epsilon=epsilon), lengths, total]


@lower(f"{MS}FusedMatMul {MS}TransposeMatMul", Case(F32(2, 3, 4), F32(2, 5, 4), transB=1, alpha=0.5))
def contrib_fused_matmul(
    g: Builder,
    inputs: list[Value],
    transa: int = 0,
    transb: int = 0,
    transbatcha: int = 0,
    transbatchb: int = 0,
    alpha: float = 1.0,
) -> Value:
    """Transpose, MatMul and Mul."""
    operands = []
    for x, swaps, rotates in zip(inputs, (transa, transb), (transbatcha, transbatchb), strict=True):
        x = move_axis(g, x, 0, -2) if rotates else x
        operands.append(move_axis(g, x, -1, -2) if swaps and x.rank > 1 else x)
    return (operands[0] @ operands[1]) * alpha


_FUSED_ACTIVATIONS = frozenset(
    """Clip Elu HardSigmoid HardSwish LeakyRelu Relu Selu Sigmoid Softplus Softsign Tanh
    ThresholdedRelu""".split()  # noqa: SIM905
)
# What the numbers that come with an activation are, in order.
_ACTIVATION_PARAMETERS = {
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    "Clip": ("min", "max"),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


def _activated(g: Builder, y: Value, activation: str, parameters: dict[str, float | None]) -> Value:
    if not activation:
        return y
    require(activation in _FUSED_ACTIVATIONS, f"the rewrite does not handle the activation {activation}")
    return g.op(activation, y, **parameters)


@lower(
    f"{MS}FusedConv",
    Case(F32(2, 2, 4, 4), weights(3, 2, 3, 3), weights(3), activation="Relu", pads=[1, 1, 1, 1]),
    Case(F32(2, 2, 4), weights(3, 2, 1), None, F32(2, 3, 4), activation="Clip", activation_params=[0.0, 2.0]),
    ignores=["auto_pad", "dilations", "group", "kernel_shape", "pads", "strides"],
)
def contrib_fused_conv(
    g: Builder, inputs: list[Value | None], activation_params: list[float] | None, activation: str = ""
) -> Value:
    """Conv, Add and the activation."""
    x, w, bias, residual = padded_inputs(inputs, 4)
    y = g.Conv(x, w, bias, **{name: value for name, value in g.node.attrs.items() if "activation" not in name})
    parameters = dict(zip(_ACTIVATION_PARAMETERS.get(activation, ()), activation_params or (), strict=False))
    return _activated(g, y + residual if residual else y, activation, {**parameters})


@lower(
    f"{MS}FusedGemm",
    Case(F32(2, 3), weights(4, 3), weights(4), transB=1, activation="LeakyRelu", activation_alpha=0.2),
    ignores=["activation_alpha", "activation_beta", "activation_gamma", "alpha", "beta", "transa", "transb"],
)
def contrib_fused_gemm(g: Builder, inputs: list[Value | None], activation: str = "") -> Value:
    """Gemm and the activation."""
    attrs = g.node.attrs
    y = g.Gemm(*padded_inputs(inputs, 3), **{name: value for name, value in attrs.items() if "activation" not in name})
    parameters = {name: attrs.get(f"activation_{name}") for name in _ACTIVATION_PARAMETERS.get(activation, ())}
    return _activated(g, y, activation, parameters)


_GRID_MODES = {"bilinear": "linear", "bicubic": "cubic"}


@lower(
    f"{MS}Trilu {MS}GridSample {MS}GatherND {MS}Range {MS}ExpandDims",
    Case(F32(3, 3), upper=0),
    Case(F32(1, 2, 3, 3), F32(1, 2, 2, 2, low=-1, high=1), mode="bilinear", op=f"{MS}GridSample"),
    Case(F32(3, 4), [[2], [0]], op=f"{MS}GatherND"),
    Case(I32(low=0, high=3), const(9, "int32"), op=f"{MS}Range"),
    Case(F32(3, 4), const(-1, "int32"), op=f"{MS}ExpandDims"),
    ignores=["align_corners", "padding_mode", "upper"],
)
def contrib_forerunner(g: Builder, inputs: list[Value | None], mode: str | None) -> Value:
    """The operator that ONNX has since taken over."""
    op = g.node.op
    operands = [value for value in inputs if value]
    require(len(operands) == len(inputs) > (op != "Trilu"), "it lacks an input")
    if op == "Range":
        return g.Range(*[*(scalar(g, value) for value in operands), 1][:3])
    if op == "ExpandDims":
        return g.Unsqueeze(operands[0], reshape(g, operands[1].cast(dtypes.INT64), 1))
    if op == "GatherND":
        return g.GatherND(operands[0], operands[1].cast(dtypes.INT64))
    return g.op(op, *operands, **{**g.node.attrs, "mode": _GRID_MODES.get(mode or "", mode)})
