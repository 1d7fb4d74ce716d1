"""GroupQueryAttention, as onnxruntime-genai's builder writes it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from onnxfix._toolkit.cases import F32, I8, U8, Case, GraphCase, const, weights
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
    # Whether the padding among the new tokens enters the cache too.
    keeps_padding: bool

    @staticmethod
    def of(g: Builder, last: Value, longest: Value, new: Value, past: Value | None, counts: Value | None) -> _Timeline:
        length = reshape(g, last.cast(dtypes.INT64), -1, 1) + 1
        if counts:
            earlier = length - reshape(g, counts.cast(dtypes.INT64), -1, 1)
        else:  # A prompt begins at 0, however short the sample is.
            earlier = (length - new) * (longest > new).cast(dtypes.INT64)
        room = g.Max(longest, dim(g, past, 2)) if past else longest
        return _Timeline(earlier, length, earlier + arange(g, new), room, not counts)

    def without_first(self, evicted: Value, room: Value) -> _Timeline:
        return _Timeline(self.earlier - evicted, self.length - evicted, self.positions - evicted, room, False)


def _rows(g: Builder, parts: list[Value], source: Value) -> Value:
    """For each sample, those rows of the joined parts. The one past their end is zeros."""
    batch, heads, _, width = dims(g, parts[-1])
    rows = concat(g, [*parts, filled(g, 0, parts[-1].dtype, batch, heads, 1, width)], 2)
    if number(batch) == 1:
        return g.Gather(rows, g.Squeeze(source, [0]), axis=2)
    # One Gather of whole rows, since an index for each element would be as large as the cache.
    starts = reshape(g, arange(g, batch * heads) * dim(g, rows, 2), batch, heads, 1)
    return g.Gather(reshape(g, rows, batch * heads * dim(g, rows, 2), width), starts + g.Unsqueeze(source, [1]), axis=0)


def _either(condition: Value, first: Value, second: Value) -> Value:
    """Not by Where, which some runtimes compute in floats."""
    return second + condition.cast(first.dtype) * (first - second)


def _updated(g: Builder, past: Value | None, new: Value, time: _Timeline) -> Value:
    """The cache with the new rows behind each sample's own, and zeros after those."""
    count = dim(g, new, 2)
    place = arange(g, time.room)
    among_new = g.Min(place - time.earlier, count)
    if not time.keeps_padding:
        among_new = _either(place < time.length, among_new, count)
    if not past:
        return _rows(g, [new], among_new)
    return _rows(g, [past, new], _either(place < time.earlier, place, dim(g, past, 2) + among_new))


def _evicted(g: Builder, length: Value, capacity: Value, window: int) -> Value:
    """How many tokens a cache for a window has dropped. When it is full, it drops all that the window can spare."""
    step = capacity - (window - 1)
    return (g.Max(length - capacity, 0) + step - 1) / step * step


@dataclass(frozen=True)
class _Quantizer:
    """How a cache stores its numbers. The stored ones are carried as floats."""

    scale: Value
    bits: int

    @staticmethod
    def of(g: Builder, past: Value | None, scale: Value | None, bits: int) -> _Quantizer | None:
        if not scale:
            return None
        require(past and (past.dtype, bits) in ((dtypes.INT8, 8), (dtypes.UINT8, 4)), "its cache has an unusual type")
        g.exact_for(Condition.MODERATE)
        heads = g.node.attrs["kv_num_heads"] if math.prod(scale.sizes) > 1 else 1
        return _Quantizer(reshape(g, scale, heads, 1, math.prod(scale.sizes) // heads), bits)

    def stored(self, g: Builder, x: Value) -> Value:
        middle = 1 << (self.bits - 1)
        levels = g.Clip(g.Round(x.cast(dtypes.FLOAT) / self.scale), -middle, middle - 1)
        if self.bits == 8:
            return levels
        return (take(g, levels, 3, 0, step=2) + middle) + (take(g, levels, 3, 1, step=2) + middle) * (2 * middle)

    def read(self, g: Builder, stored: Value) -> Value:
        if self.bits == 8:
            return stored * self.scale
        high = g.Floor(stored / 16)
        pairs = concat(g, [g.Unsqueeze(half, [4]) for half in (stored - high * 16, high)], 4)
        return (reshape(g, pairs, *dims(g, stored)[:3], dim(g, stored, 3) * 2) - 8) * self.scale


def _cached(
    g: Builder, past: Value | None, new: Value, time: _Timeline, quantizer: _Quantizer | None, kept: Value | None
) -> tuple[Value, Value]:
    """All the keys or values to attend to, and the new cache, which may keep only some rows of them."""
    if quantizer and past:
        rows = _updated(g, past.cast(dtypes.FLOAT), quantizer.stored(g, new), time)
    else:
        rows = _updated(g, past, new, time)
    present = _rows(g, [rows], kept) if kept else rows
    return (quantizer.read(g, rows) if quantizer else rows).cast(new.dtype), present.cast((past or new).dtype)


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


def _quantized_case(cache: object, scale: object, mode: str, bits: int) -> Case:
    operands = (F32(2, 1, 64), F32(2, 1, 32), F32(2, 1, 32), cache, cache, *_lengths(5, 3), *[None] * 5, scale, scale)
    modes = {"k_quant_type": mode, "v_quant_type": mode, "kv_cache_bit_width": bits}
    return Case(*operands, num_heads=4, kv_num_heads=2, outputs=3, static=True, **modes)  # type: ignore[arg-type]


_STEP = """opset 17 (float[1,n2,16] q, float[1,n2,16] k, float[1,1,n3,16] p) => (float[1,n2,16] y)
<int32[1] last = {4}, int32 total = {5}, float[16] g, float[16] h> { """
_CALL = f"y, u, v = {MS}GroupQueryAttention<num_heads=1, kv_num_heads=1>({{}}, k, p, p, last, total{{}}) }}}}"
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
    _case(3, 0, 3, 2, more=(*_ANGLES, [[7, 2, 4], [1, 5, 3]]), do_rotary=1),
    _case(1, 5, 8, 5, more=_ANGLES, do_rotary=1, local_window_size=3, sliding_window_cache=1),
    _case(8, 4, 8, local_window_size=3, sliding_window_cache=1),
    _quantized_case(I8(2, 2, 4, 16), const([0.02]), "PER_TENSOR", 8),
    _quantized_case(U8(2, 2, 4, 8), weights(1, 2, 1, 16) / 9 + 0.4, "PER_CHANNEL", 4),
    GraphCase(
        _STEP + _CALL.format("q, k", ", " + '"", ' * 7 + "g, h"),
        _STEP
        + "a = SimplifiedLayerNormalization<epsilon=1e-6>(q, g)  b = SimplifiedLayerNormalization<epsilon=1e-6>(k, h) "
        + _CALL.format("a, b", ""),
    ),
    ignores=["k_quant_type", "v_quant_type"],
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
    kv_cache_bit_width: int = 8,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float = 0.0,
    k_norm_epsilon: float = 0.0,
) -> Outputs:
    """The cache's update and a mask for each sample's length, around ONNX's RotaryEmbedding and Attention."""
    _, key, value, past_key, past_value, last, longest, cos, sin, positions, *later = padded_inputs(inputs, 17)
    score_bias, sinks, key_scale, value_scale, query_gain, key_gain, counts = later
    require(num_heads > 0 and kv_num_heads > 0 and last and longest, "it lacks its numbers of heads, or its lengths")
    require(not g.wants(3), "it returns its scores")
    assert last and longest
    if key and value:
        q, k, v = split_heads(g, x, num_heads), split_heads(g, key, kv_num_heads), split_heads(g, value, kv_num_heads)
    else:
        ends = (0, num_heads, num_heads + kv_num_heads, num_heads + 2 * kv_num_heads)
        packed = split_heads(g, x, ends[3])
        q, k, v = (take(g, packed, 1, ends[index], ends[index + 1]) for index in range(3))
    if query_gain and key_gain:
        q = g.RMSNormalization(q, query_gain, epsilon=q_norm_epsilon or qk_norm_epsilon)
        k = g.RMSNormalization(k, key_gain, epsilon=k_norm_epsilon or qk_norm_epsilon)
    new, longest = dim(g, x, 1), reshape(g, longest.cast(dtypes.INT64), 1)
    time = _Timeline.of(g, last, longest, new, past_key, counts)
    if do_rotary:
        require(cos and sin, "it has no angles to rotate by")
        assert cos
        g.exact_for(Condition.MODERATE)  # A query and a key that turn together cancel, all but their rounding.
        if positions and not counts:  # Of a prompt's, only the very first counts.
            positions = g.Where(
                longest > new, positions, take(g, take(g, positions, 0, 0, 1), 1, 0, 1) + arange(g, new)
            )
        turning = {"interleaved": rotary_interleaved, "rotary_embedding_dim": 2 * cos.size(1)}
        q, k = (g.RotaryEmbedding(part, cos, sin, positions or time.positions, **turning) for part in (q, k))
    kept = None
    if sliding_window_cache:
        require(past_key and local_window_size > 0 and not score_bias, "its sliding cache has an unusual form")
        assert past_key
        capacity = dim(g, past_key, 2)
        before, after = (_evicted(g, length, capacity, local_window_size) for length in (time.earlier, time.length))
        time = time.without_first(before, capacity + new)
        kept = g.Min(arange(g, capacity) + (after - before), time.room)
    k, present_key = _cached(g, past_key, k, time, _Quantizer.of(g, past_key, key_scale, kv_cache_bit_width), kept)
    v, present_value = _cached(
        g, past_value, v, time, _Quantizer.of(g, past_value, value_scale, kv_cache_bit_width), kept
    )

    g.exact_for(Condition.FINITE)  # A hidden key's NaN is masked here, and never read there.
    if score_bias:
        score_bias = g.Gather(score_bias, g.Min(arange(g, time.room), dim(g, score_bias, 3) - 1), axis=3)
    visible, sees_any = _visible(g, time, bool(causal), local_window_size)
    if counts:
        sees_any = g.Unsqueeze(time.positions < time.length, [1, 3])
    bias = g.Where(visible, score_bias or g.const(0, q.dtype), -math.inf)
    if sinks or smooth_softmax:
        k, v, bias = _with_sinks(g, k, v, bias, sinks or g.const([0], q.dtype))
    y = g.Attention(q, k, v, bias, softcap=softcap, **({"scale": scale} if scale else {}))
    return [merge_heads(g, y * sees_any.cast(y.dtype) if sees_any else y), present_key, present_value]
