"""What onnxruntime-genai's builder writes for models that mix attention with recurrent layers, or text with images."""

from __future__ import annotations

import numpy as np

from onnxfix._toolkit.cases import F32, I64, Case, weights
from onnxfix._toolkit.graph import FLOAT
from onnxfix._toolkit.rules import Builder, Condition, Outputs, Value, lower, require

from ...idioms import dim, dims, reshape, reshape_like, transpose, widened
from .fused import MS, given_inputs, padded_inputs

_TOKENS = F32(2, 3, 8)
_L2_EPSILON = 1e-12


@lower(f"{MS}GatedAdd", Case(_TOKENS, _TOKENS, F32(2, 3, 1)))
def contrib_gated_add(g: Builder, inputs: list[Value | None]) -> Value:
    """Mul and Add."""
    x, y, gate = given_inputs(inputs, 3)
    return x + y * gate


@lower(
    f"{MS}GatedRMSNorm", Case(_TOKENS, weights(4), _TOKENS), Case(_TOKENS, weights(8), _TOKENS, activation="sigmoid")
)
def contrib_gated_norm(
    g: Builder, inputs: list[Value | None], activation: str = "silu", epsilon: float = 1e-5
) -> Value:
    """RMSNormalization of each head, times the activated gate."""
    x, scale, gate = map(widened, given_inputs(inputs, 3))
    by_head = reshape(g, x, *dims(g, x)[:-1], dim(g, x, -1) / dim(g, scale, 0), dim(g, scale, 0))
    y = reshape_like(g, g.RMSNormalization(by_head, scale, epsilon=epsilon), x)
    return (y * (g.Sigmoid(gate) if activation == "sigmoid" else g.Swish(gate))).cast(g.result().dtype)


@lower(f"{MS}LinearAttentionGate", Case(_TOKENS, weights(8), weights(8) - 1, _TOKENS, outputs=2))
def contrib_decay_gate(g: Builder, x: Value, inputs: list[Value | None]) -> Outputs:
    """Softplus in float32, and Sigmoid."""
    _, bias, scale, rate = padded_inputs(inputs, 4)
    require(bias and scale, "it lacks an input")
    return [(g.Softplus(widened(x) + bias) * scale).cast(x.dtype), g.Sigmoid(rate) if rate else None]


@lower(
    f"{MS}CausalConvWithState",
    Case(F32(2, 3, 5), weights(3, 1, 3), weights(3), F32(2, 3, 2), activation="silu", ndim=1, outputs=2),
)
def contrib_causal_conv(
    g: Builder,
    inputs: list[Value | None],
    activation: str = "none",
    dilation: int = 1,
    ndim: int = 1,
    state_window: int = 0,
) -> Outputs:
    """ONNX's operator of the same name."""
    require(ndim == 1 and not state_window, "it has several axes, or a window of states")
    return g.multi("CausalConvWithState", 2, *padded_inputs(inputs, 4), activation=activation, dilation=dilation)


def _state_limits(g: Builder) -> None:
    """A state that grows without bound overflows in other places with another order of the sums."""
    g.exact_for(Condition.FINITE)
    g.exact_for(Condition.MODERATE)


_GATE = F32(2, 3, 2, low=-1, high=0)
_RATE = F32(2, 3, 2, low=0, high=1)
_KEYS = F32(2, 3, 4, low=-0.5, high=0.5)


@lower(
    f"{MS}LinearAttention",
    Case(
        _KEYS, _KEYS, F32(2, 3, 6), F32(2, 2, 2, 3), _GATE, _RATE, q_num_heads=2, kv_num_heads=2, outputs=2, static=[2]
    ),
    Case(_KEYS, _KEYS, F32(2, 3, 6), None, _GATE, _RATE, q_num_heads=1, kv_num_heads=2, outputs=2, static=[2]),
    ignores=["chunk_size"],
    conditions=[Condition.FINITE, Condition.MODERATE],
)
def contrib_linear_attention(
    g: Builder,
    inputs: list[Value | None],
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    state_window: int = 0,
) -> Outputs:
    """ONNX's operator of the same name."""
    require(q_num_heads > 0 and kv_num_heads > 0 and not state_window, "it lacks its heads, or has a window of states")
    q, k, *rest = padded_inputs(inputs, 6)
    require(q and k, "it lacks an input")
    assert q and k
    _state_limits(g)
    # Here kv_num_heads counts the states. The keys may have fewer heads.
    key_heads = k.size(2) * q_num_heads // q.size(2)
    heads = {"q_num_heads": q_num_heads, "kv_num_heads": key_heads}
    if key_heads != kv_num_heads:
        require(key_heads == q_num_heads, "its queries, keys and values all differ in their numbers of heads")
        heads["v_num_heads"] = kv_num_heads
    return g.multi("LinearAttention", 2, q, k, *rest, update_rule=update_rule, scale=scale, **heads)


@lower(
    f"{MS}GatedDeltaNet",
    Case(
        *(
            F32(2, 3, 1, 4),
            F32(2, 3, 1, 4),
            F32(2, 3, 2, 4),
            None,
            _GATE,
            _RATE,
            F32(2, 2, 4, 4),
            weights(2),
            weights(2),
        ),
        gate_activation="softplus",
        beta_activation="sigmoid",
        qk_l2_norm=1,
        outputs=2,
        static=[2, 3],
    ),
    ignores=["chunk_size"],
    conditions=[Condition.FINITE, Condition.MODERATE],
)
def contrib_gated_delta_net(
    g: Builder,
    inputs: list[Value | None],
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    gate_activation: str = "none",
    beta_activation: str = "none",
    qk_l2_norm: int = 0,
    gate_lower_bound: float = -5.0,
) -> Outputs:
    """The gates' activations and the norms, before ONNX's LinearAttention."""
    q, k, v, starts, decay, rate, state, log_speed, decay_bias = padded_inputs(inputs, 9)
    require(q and k and v and q.rank == 4 and not starts, "its samples are not a batch of equal lengths")
    assert q and k and v
    dtype = q.dtype
    q, k, v = map(widened, (q, k, v))
    _state_limits(g)
    if qk_l2_norm:
        q, k = (part / g.Sqrt(g.ReduceSum(part * part, [3]) + _L2_EPSILON) for part in (q, k))
    if decay and gate_activation != "none":
        require(log_speed and decay_bias and decay.rank == 3, "its decay has an unusual form")
        speed, shifted = g.Exp(log_speed), widened(decay) + decay_bias
        is_bounded = gate_activation in ("sigmoid", "kda")
        decay = g.Sigmoid(speed * shifted) * gate_lower_bound if is_bounded else g.Softplus(shifted) * -speed
    if rate and beta_activation == "sigmoid":
        rate = g.Sigmoid(widened(rate))

    def packed(x: Value | None) -> Value | None:
        return x and (reshape(g, x, 0, 0, dim(g, x, 2) * dim(g, x, 3)) if x.rank == 4 else x).cast(FLOAT)

    heads = {"q_num_heads": q.size(2), "kv_num_heads": k.size(2), "v_num_heads": v.size(2)}
    operands = (*map(packed, (q, k, v)), state and transpose(g, state, [0, 1, 3, 2]), packed(decay), packed(rate))
    y, last = g.multi("LinearAttention", 2, *operands, update_rule=update_rule, scale=scale, **heads)
    return [reshape_like(g, y, v).cast(dtype), transpose(g, last, [0, 1, 3, 2])]


_TURNED = (F32(2, 3, 24), I64(3, 2, 3, low=0, high=9), weights(10, 6), weights(10, 6) / 2)


@lower(
    f"{MS}MRotaryEmbedding",
    Case(*_TURNED, mrope_section=[1, 2, 3], num_heads=2, static=True),
    Case(*_TURNED, mrope_section=[3, 2, 1], mrope_layout=1, interleaved=1, num_heads=2, static=True),
)
def contrib_multimodal_rotary(
    g: Builder,
    inputs: list[Value | None],
    mrope_section: list[int] | None,
    mrope_layout: int = 0,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Value:
    """Each angle from the position in time, height or width, and ONNX's RotaryEmbedding."""
    x, positions, cos, sin = given_inputs(inputs, 4)
    count = cos.size(1)
    require(mrope_section and len(mrope_section) == 3 and sum(mrope_section) == count, "its sections do not fit")
    require(not is_packed_batching and scale == 1, "its samples are packed, or it has a scale")
    assert mrope_section
    streams = np.repeat(np.arange(3), mrope_section)
    if mrope_layout:
        streams = np.array([i % 3 if i // 3 < mrope_section[i % 3] else 0 for i in range(count)])
    places = g.Gather(transpose(g, positions, [1, 2, 0]), streams, axis=2) * count + np.arange(count)
    cos, sin = (g.Gather(reshape(g, table, -1), places, axis=0) for table in (cos, sin))
    if x.rank == 3 and not num_heads:
        num_heads = x.size(2) // (2 * count)
    turning = {"interleaved": interleaved, "num_heads": num_heads, "rotary_embedding_dim": rotary_embedding_dim}
    return g.RotaryEmbedding(x, cos, sin, **turning)
