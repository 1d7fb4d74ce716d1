"""The operators that onnxruntime's optimizer writes into diffusion models for a GPU."""

from __future__ import annotations

from onnxfix._toolkit.cases import GraphCase
from onnxfix._toolkit.rules import Builder, Outputs, Value, lower, require

from ...idioms import along, dim, move_axis, take
from .fused import MS, given_inputs, padded_inputs

_TOKENS = "opset 20 (float[n2,n3,8] x, float[n2,n3,8] s) => (float[n2,n3,{}] y) <float[8] b, float[8,8] w> "
_IMAGE = "opset 21 (float[n2,n3,n5,4] x, float[n2,4] s) => (float[n2,?,?,4] y) <float[4] b, float[4,3,2,2] w> "


@lower(
    f"{MS}BiasAdd",
    GraphCase(_TOKENS.format(8) + f"{{ y = {MS}BiasAdd(x, b, s) }}", _TOKENS.format(8) + "{ y = Sum(x, b, s) }"),
)
def contrib_bias_add(g: Builder, inputs: list[Value | None]) -> Value:
    """Two Adds."""
    x, bias, skip = given_inputs(inputs, 3)
    return x + bias + skip


@lower(
    f"{MS}BiasSplitGelu",
    GraphCase(
        _TOKENS.format(4) + f"{{ y = {MS}BiasSplitGelu(x, b) }}",
        _TOKENS.format(4) + "{ t = Add(x, b)  l, r = Split<axis=2, num_outputs=2>(t)  a = Gelu(r)  y = Mul(l, a) }",
    ),
)
def contrib_split_gelu(g: Builder, inputs: list[Value | None]) -> Value:
    """One half of the sum, times the Gelu of the other."""
    x, bias = given_inputs(inputs, 2)
    half = dim(g, bias, 0) / 2
    total = x + bias
    return take(g, total, -1, 0, half) * g.Gelu(take(g, total, -1, half))


@lower(
    f"{MS}GemmFastGelu",
    GraphCase(
        _TOKENS.format(8) + f"{{ y = {MS}GemmFastGelu(x, w, b) }}",
        _TOKENS.format(8) + f"{{ p = MatMul(x, w)  y = {MS}FastGelu(p, b) }}",
    ),
)
def contrib_gemm_gelu(g: Builder, x: Value, inputs: list[Value | None]) -> Value:
    """MatMul, Add and Gelu."""
    _, w, bias = padded_inputs(inputs, 3)
    require(w, "it has no weights")
    return g.Gelu(x @ w + bias if bias else x @ w, approximate="tanh")


@lower(
    f"{MS}GroupNorm {MS}SkipGroupNorm",
    GraphCase(
        _IMAGE + f"{{ y = {MS}SkipGroupNorm<groups=2, activation=1>(x, b, b, s, b) }}",
        _IMAGE
        + """{ a = Constant<value_ints=[1,2]>()  u = Unsqueeze(s, a)  t = Sum(x, u, b)
        c = Transpose<perm=[0,3,1,2]>(t)  n = GroupNormalization<num_groups=2>(c, b, b)
        l = Transpose<perm=[0,2,3,1]>(n)  e = Sigmoid(l)  y = Mul(l, e) }""",
    ),
)
def contrib_group_norm(
    g: Builder,
    x: Value,
    inputs: list[Value | None],
    groups: int = 0,
    activation: int = 0,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Outputs:
    """Add, GroupNormalization with the channels first, and Swish."""
    _, scale, shift, skip, bias = padded_inputs(inputs, 5)
    require(scale and shift and groups > 0 and x.rank == 4, "it needs an image, its groups, a scale and a shift")
    assert scale and shift
    axis = 3 if channels_last else 1
    total = x
    if skip:
        total = total + (g.Unsqueeze(skip, [1, 2] if channels_last else [2, 3]) if skip.rank == 2 else skip)
    if bias:
        total = total + along(g, bias, axis, 4)
    parameters = (scale.cast(x.dtype), shift.cast(x.dtype))
    y = g.GroupNormalization(move_axis(g, total, axis, 1), *parameters, num_groups=groups, epsilon=epsilon)
    return [move_axis(g, g.Swish(y) if activation else y, 1, axis), total]


@lower(
    f"{MS}NhwcConv",
    *(
        GraphCase(
            _IMAGE + f"{{ y = {MS}NhwcConv<group=2, {window}>(x, w, b) }}",
            _IMAGE
            + f"""{{ c = Transpose<perm=[0,3,1,2]>(x)  k = Transpose<perm=[0,3,1,2]>(w)
            r = Conv<group=2, {window}>(c, k, b)  y = Transpose<perm=[0,2,3,1]>(r) }}""",
        )
        for window in ("pads=[1,0,2,1], strides=[2,1], dilations=[1,2]", 'auto_pad="SAME_LOWER"')
    ),
    ignores=["auto_pad", "dilations", "group", "kernel_shape", "pads", "strides"],
)
def contrib_nhwc_conv(g: Builder, x: Value, inputs: list[Value | None]) -> Value:
    """Conv between two Transposes."""
    _, w, bias = padded_inputs(inputs, 3)
    require(w, "it has no weights")
    assert w
    return move_axis(g, g.Conv(move_axis(g, x, -1, 1), move_axis(g, w, -1, 1), bias, **g.node.attrs), 1, -1)
