"""Attention with a state of fixed size in place of a cache."""

from __future__ import annotations

from onnxfix._toolkit.cases import F32, Case
from onnxfix._toolkit.graph import FLOAT
from onnxfix._toolkit.rules import Builder, Condition, Outputs, Value, applies, lower

from ...idioms import dims, filled, reshape, transpose

_KEYS = F32(2, 3, 4, low=-0.5, high=0.5)
_GATES = (F32(2, 3, 2, low=-1, high=0), F32(2, 3, 2, low=0, high=1))


@lower(
    "LinearAttention",
    Case(F32(2, 3, 8), _KEYS, F32(2, 3, 6), None, *_GATES, q_num_heads=4, kv_num_heads=2, outputs=2, static=[2]),
    ignores=["chunk_size"],
    priority=10,
    conditions=[Condition.NOT_EMPTY],
)
def linear_attention(
    g: Builder,
    x: Value,
    key: Value,
    value: Value,
    past_state: Value | None,
    decay: Value | None,
    beta: Value | None,
    q_num_heads: int,
    kv_num_heads: int,
    v_num_heads: int,
    update_rule: str,
    scale: float,
) -> Outputs:
    """One Scan over the tokens, without the If that ONNX's own definition has for a sequence of none."""
    applies(x.shape[1] != 0)
    g.exact_for(Condition.NOT_EMPTY)
    heads = v_num_heads or kv_num_heads
    batch, time, _ = dims(g, x)
    width, values = x.size(2) // q_num_heads, value.size(2) // heads

    def by_state(part: Value, count: int, numbers: int = 0) -> Value:
        """As [time, batch, heads, rows, numbers], where several states may share what `count` heads have."""
        each = part.size(2) // count
        part = reshape(g, part.cast(FLOAT), batch, time, count, each // (numbers or each), numbers or each)
        if count != heads:
            part = g.Gather(part, [head * count // heads for head in range(heads)], axis=2)
        return transpose(g, part, [1, 0, 2, 3, 4])

    parts = {
        "queries": by_state(x, min(q_num_heads, heads), width) * (scale or width**-0.5),
        "key": by_state(key, kv_num_heads),
        "value": by_state(value, heads),
    }
    if decay and "gated" in update_rule:
        parts["kept"] = g.Exp(by_state(decay, heads, 1))
    if beta and "delta" in update_rule:
        parts["rate"] = by_state(beta, min(beta.size(2), heads))

    def step(body: Builder, state: Value, *rows: Value) -> list[Value]:
        now = dict(zip(parts, rows, strict=True))
        if "kept" in now:
            state = state * now["kept"]
        change = now["rate"] * (now["value"] - now["key"] @ state) if "rate" in now else now["value"]
        state = state + transpose(body, now["key"], [0, 1, 3, 2]) * change
        return [state, now["queries"] @ state]

    first = past_state.cast(FLOAT) if past_state else filled(g, 0, FLOAT, batch, heads, width, values)
    last, y = g.scan(step, [first], *parts.values())
    y = reshape(g, transpose(g, y, [1, 0, 2, 3, 4]), batch, time, max(q_num_heads, heads) * values)
    return [y.cast(x.dtype), last.cast((past_state or x).dtype)]
