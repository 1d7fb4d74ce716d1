"""GroupQueryAttention, as onnxruntime-genai's builder writes it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from onnxfix._toolkit.cases import F32, Case, const, weights
from onnxfix._toolkit.graph import dtypes
from onnxfix._toolkit.rules import Builder, Condition, Outputs, Value, lower, require

from ...idioms import along, arange, concat, dim, dims, filled, number, reshape, take, vector
from ..nn.attention import merge_heads, split_heads
from .fused import MS, padded_inputs


@dataclass(frozen=True)
class _Timeline:
    """Where each sample's new tokens go. Samples are padded at their ends, so their lengths differ."""

    # Both [batch, 1]: the tokens that were in the cache, and all of them.
    earlier: Value
    length: Value
    # [batch, new]
    positions: Value
    # The length of the new cache: the longest sample's, or that of a cache with room to spare.
    room: Value

    @staticmethod
    def of(g: Builder, last: Value, longest: Value, new: Value, past: Value | None) -> _Timeline:
        longest = reshape(g, longest.cast(dtypes.INT64), 1)
        length = reshape(g, last.cast(dtypes.INT64), -1, 1) + 1
        # A prompt begins at 0, however short the sample is.
        earlier = (length - new) * (longest > new).cast(dtypes.INT64)
        room = g.Max(longest, dim(g, past, 2)) if past else longest
        return _Timeline(earlier, length, earlier + arange(g, new), room)


def _updated(g: Builder, past: Value | None, new: Value, time: _Timeline) -> Value:
    """The cache with the new rows behind each sample's own, and zeros after those."""
    batch, heads, count, width = dims(g, new)
    rows = concat(g, [*([past] if past else []), new, filled(g, 0, new.dtype, batch, heads, 1, width)], 2)
    first_new = dim(g, past, 2) if past else g.const([0])
    place = arange(g, time.room)
    source = g.Where(place < time.earlier, place, first_new + g.Min(place - time.earlier, count))
    if number(batch) == 1:
        return g.Gather(rows, g.Squeeze(source, [0]), axis=2)
    # One Gather of whole rows, since an index for each element would be as large as the cache.
    starts = reshape(g, arange(g, batch * heads) * dim(g, rows, 2), batch, heads, 1)
    return g.Gather(reshape(g, rows, batch * heads * dim(g, rows, 2), width), starts + g.Unsqueeze(source, [1]), axis=0)


def _visible(g: Builder, time: _Timeline, is_causal: bool, window: int) -> tuple[Value, Value | None]:
    """The keys that each query sees, as [batch, 1, new, room], and with a window the queries that see any."""
    key = arange(g, time.room)
    position = g.Unsqueeze(time.positions, [1, 3])
    last = g.Unsqueeze(time.length - 1, [1, 3])
    visible = ~(key > (g.Min(position, last) if is_causal else last))
    if window < 0:
        return visible, None
    # The window of a padded token may hold no key. It is shown the last one, since runtimes differ on an empty row.
    return visible & (key > g.Min(position - window, last - 1)), position - window < last


def _with_sinks(g: Builder, k: Value, v: Value, bias: Value, sinks: Value) -> tuple[Value, Value, Value]:
    """A sink takes its share of the Softmax and adds nothing: it is one more key and value of zeros."""
    batch, heads, _, width = dims(g, k)
    zeros = filled(g, 0, k.dtype, batch, heads, 1, width)
    by_head = along(g, sinks, 1, 4)
    bias = g.Expand(bias, vector(g, 1, dim(g, sinks, 0), 1, 1))
    column = g.Expand(by_head, vector(g, *dims(g, bias)[:3], 1))
    return concat(g, [k, zeros], 2), concat(g, [v, zeros], 2), concat(g, [bias, column], 3)


def _lengths(*lengths: int) -> tuple[object, object]:
    return const([length - 1 for length in lengths], "int32"), const(max(lengths), "int32")


def _case(new: int, past: int, *lengths: int, more: tuple[object, ...] = (), **attrs: Any) -> Case:
    batch = len(lengths)
    cache = F32(batch, 2, past, 16)
    operands = (F32(batch, new, 64), F32(batch, new, 32), F32(batch, new, 32), cache, cache, *_lengths(*lengths))
    return Case(*operands, *more, num_heads=4, kv_num_heads=2, outputs=3, static=True, **attrs)


_ANGLES = (weights(12, 8), weights(12, 8) / 2)


@lower(
    f"{MS}GroupQueryAttention",
    _case(5, 0, 5, 2, more=_ANGLES, do_rotary=1, local_window_size=2),
    _case(1, 5, 6, 3, more=_ANGLES, do_rotary=1),
    _case(3, 4, 7, more=_ANGLES, do_rotary=1, rotary_interleaved=1, local_window_size=3),
    _case(1, 9, 4, 2, softcap=2.0, scale=0.3),
    _case(2, 3, 5, smooth_softmax=1),
    _case(1, 4, 5, 5, more=(None, None, None, F32(2, 1, 1, 5), weights(4))),
    Case(F32(1, 3, 64), None, None, None, None, *_lengths(3), num_heads=2, kv_num_heads=1, outputs=3, static=True),
    conditions=[Condition.FINITE, Condition.MODERATE],
)
def group_query_attention(
    g: Builder,
    x: Value,
    inputs: list[Value | None],
    num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float = 0.0,
    softcap: float = 0.0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    local_window_size: int = -1,
    causal: int = 1,
    smooth_softmax: int = 0,
    sliding_window_cache: int = 0,
) -> Outputs:
    """The cache's update and a mask for each sample's length, around ONNX's RotaryEmbedding and Attention."""
    _, key, value, past_key, past_value, last, longest, cos, sin, positions, score_bias, sinks = padded_inputs(
        inputs, 12
    )
    require(num_heads > 0 and kv_num_heads > 0 and last and longest, "it lacks its numbers of heads, or its lengths")
    require(not sliding_window_cache and not g.wants(3), "it evicts from its cache, or returns its scores")
    assert last and longest
    if key and value:
        q, k, v = split_heads(g, x, num_heads), split_heads(g, key, kv_num_heads), split_heads(g, value, kv_num_heads)
    else:
        ends = (0, num_heads, num_heads + kv_num_heads, num_heads + 2 * kv_num_heads)
        packed = split_heads(g, x, ends[3])
        q, k, v = (take(g, packed, 1, ends[index], ends[index + 1]) for index in range(3))
    time = _Timeline.of(g, last, longest, dim(g, x, 1), past_key)
    if do_rotary:
        require(cos and sin, "it has no angles to rotate by")
        assert cos
        g.exact_for(Condition.MODERATE)  # A query and a key that turn together cancel, all but their rounding.
        turning = {"interleaved": rotary_interleaved, "rotary_embedding_dim": 2 * cos.size(1)}
        q, k = (g.RotaryEmbedding(part, cos, sin, positions or time.positions, **turning) for part in (q, k))
    present_key = k = _updated(g, past_key, k, time)
    present_value = v = _updated(g, past_value, v, time)

    g.exact_for(Condition.FINITE)  # A hidden key's NaN is masked here, and never read there.
    if score_bias:
        score_bias = g.Gather(score_bias, g.Min(arange(g, time.room), dim(g, score_bias, 3) - 1), axis=3)
    visible, sees_any = _visible(g, time, bool(causal), local_window_size)
    bias = g.Where(visible, score_bias or g.const(0, q.dtype), -math.inf)
    if sinks or smooth_softmax:
        k, v, bias = _with_sinks(g, k, v, bias, sinks or g.const([0], q.dtype))
    y = g.Attention(q, k, v, bias, softcap=softcap, **({"scale": scale} if scale else {}))
    return [merge_heads(g, y * sees_any.cast(y.dtype) if sees_any else y), present_key, present_value]
