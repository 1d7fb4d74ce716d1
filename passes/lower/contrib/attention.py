"""onnxruntime's fused attention, in each of its layouts."""

from __future__ import annotations

import math
from dataclasses import dataclass

from onnxfix._toolkit.cases import F32, I32, I64, Case, const, weights
from onnxfix._toolkit.graph import dtypes
from onnxfix._toolkit.rules import Builder, Condition, Outputs, Value, lower, require

from ...idioms import along, arange, concat, dim, move_axis, reshape, take, transpose
from ..nn.attention import merge_heads, split_heads
from .fused import MS, padded_inputs

# What onnxruntime adds to the score of a masked key, unless the node says otherwise. It is not minus infinity.
MASK_FILTER = -10000.0
_TOKENS = F32(2, 3, 8)
_HEADS_FIRST = [0, 2, 1, 3]


@dataclass(frozen=True)
class Scoring:
    """How queries are matched with keys."""

    mask: Value | None
    bias: Value | None
    is_causal: bool
    # Zero stands for one over the root of the head's width.
    scale: float
    mask_filter: float


def _seen_by_lengths(g: Builder, lengths: Value, batch: Value, keys: Value) -> Value:
    """The mask has the end of each sequence. If it is twice as long as the batch, the starts follow."""
    keys = keys.cast(lengths.dtype)
    given = dim(g, lengths, 0)
    if lengths.is_static(0) and batch.known is not None and lengths.size(0) != 2 * batch.known.item():
        return keys < along(g, take(g, lengths, 0, 0, batch), 0, 4)
    samples = arange(g, batch)
    ends = g.Gather(lengths, samples, axis=0)
    starts = g.Gather(lengths, g.Min(samples + batch, given - 1), axis=0) * g.Equal(given, batch * 2).cast(keys.dtype)
    return (keys < along(g, ends, 0, 4)) & ~(keys < along(g, starts, 0, 4))


def _attended(g: Builder, q: Value, k: Value, v: Value, scoring: Scoring, earlier: Value | None = None) -> Value:
    """The operands are [batch, heads, time, width]. `earlier` is the number of keys that came from a cache."""
    scaled = q * scoring.scale if scoring.scale else q / g.Sqrt(dim(g, q, 3).cast(q.dtype))
    scores = scaled @ move_axis(g, k, 3, 2)
    keys = arange(g, dim(g, k, 2))
    if mask := scoring.mask:
        require(1 <= mask.rank <= 3, "its mask has an unusual layout")
        if mask.rank == 1:
            seen = _seen_by_lengths(g, mask, dim(g, q, 0), keys)
        else:
            seen = g.Unsqueeze(mask > 0, [1, 2][: 4 - mask.rank])
        scores = scores + g.Where(seen, g.const(0, q.dtype), scoring.mask_filter)
    if scoring.bias:
        scores = scores + scoring.bias
    if scoring.is_causal:
        g.exact_for(Condition.FINITE)  # onnxruntime lets a NaN or infinity in a later key reach the earlier queries.
        positions = g.Unsqueeze(arange(g, dim(g, q, 2)), [1])
        scores = g.Where(keys > (positions + earlier if earlier else positions), -math.inf, scores)
    return merge_heads(g, g.Softmax(scores, axis=3) @ v)


def attend_to_itself(
    g: Builder, projected: Value, widths: list[int], heads: int, past: Value | None, scoring: Scoring
) -> Outputs:
    """The result and the new cache, from queries, keys and values that lie side by side."""
    require(heads > 0 and len(widths) == 3, "it needs num_heads, and three widths")
    q, k, v = (
        split_heads(g, take(g, projected, 2, sum(widths[:index]), sum(widths[: index + 1])), heads)
        for index in range(3)
    )
    if past:
        k, v = (concat(g, [g.Gather(past, index, axis=0), new], 2) for index, new in enumerate((k, v)))
    present = concat(g, [g.Unsqueeze(k, [0]), g.Unsqueeze(v, [0])], 0) if g.wants(1) else None
    return [_attended(g, q, k, v, scoring, dim(g, past, 3) if past else None), present]


_PROJECTION = (_TOKENS, weights(8, 24), weights(24))


@lower(
    f"{MS}Attention",
    Case(*_PROJECTION, I32(2, low=1, high=3), num_heads=2),
    Case(*_PROJECTION, const([3, 2, 1, 0], "int32"), num_heads=2),
    Case(*_PROJECTION, num_heads=2, unidirectional=1),
    Case(*_PROJECTION, None, F32(2, 2, 2, 5, 4), num_heads=2, unidirectional=1, outputs=2, static=[0, 1, 2, 4]),
    Case(
        _TOKENS,
        weights(8, 20),
        weights(20),
        const([[1, 1, 0], [1, 0, 1]], "int32"),
        num_heads=2,
        qkv_hidden_sizes=[8, 8, 4],
    ),
    conditions=[Condition.FINITE],
)
def contrib_attention(
    g: Builder,
    x: Value,
    inputs: list[Value | None],
    qkv_hidden_sizes: list[int] | None,
    num_heads: int = 0,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = MASK_FILTER,
) -> Outputs:
    """The packed projection, then attention spelled out."""
    _, packed, bias, mask, past, score_bias = padded_inputs(inputs, 6)
    require(packed, "it has no weights")
    assert packed
    projected = x @ packed + bias if bias else x @ packed
    scoring = Scoring(mask, score_bias, bool(unidirectional), scale, mask_filter_value)
    return attend_to_itself(g, projected, qkv_hidden_sizes or [packed.size(1) // 3] * 3, num_heads, past, scoring)


def _unpacked(g: Builder, packed: Value, count: int) -> list[Value]:
    """From [batch, time, heads, count, width]."""
    require(packed.shape[3] == count or not packed.is_static(3), f"a packed input does not have {count} parts")
    return [transpose(g, g.Gather(packed, index, axis=3), _HEADS_FIRST) for index in range(count)]


def _by_head(g: Builder, query: Value, key: Value | None, value: Value | None, heads: int) -> list[Value]:
    """Queries, keys and values as [batch, heads, time, width], however they are given."""
    if query.rank == 5:
        return _unpacked(g, query, 3)
    require(query.rank == 3 and key, "its query has an unusual layout")
    assert key
    if key.rank == 5:
        return [split_heads(g, query, heads), *_unpacked(g, key, 2)]
    require(value and key.rank == value.rank in (3, 4), "its key and value have an unusual layout")
    assert value
    return [split_heads(g, x, heads) if x.rank == 3 else x for x in (query, key, value)]


@lower(
    f"{MS}MultiHeadAttention",
    Case(_TOKENS, F32(2, 5, 8), F32(2, 5, 8), weights(24), I32(2, low=1, high=5), num_heads=2, static=[2]),
    Case(_TOKENS, F32(2, 5, 8), F32(2, 5, 8), num_heads=2, unidirectional=1, static=[2]),
    Case(_TOKENS, F32(2, 2, 5, 4), F32(2, 2, 5, 4), weights(24), num_heads=2, static=[1, 2, 3]),
    Case(
        *(_TOKENS, _TOKENS, _TOKENS, None, None, None, F32(2, 2, 5, 4), F32(2, 2, 5, 4)),
        num_heads=2,
        unidirectional=1,
        outputs=3,
        static=[1, 3],
    ),
    conditions=[Condition.FINITE],
)
def contrib_multi_head_attention(
    g: Builder,
    x: Value,
    inputs: list[Value | None],
    num_heads: int = 0,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = MASK_FILTER,
) -> Outputs:
    """Attention spelled out, for separate or packed inputs, with or without a key-value cache."""
    _, key, value, bias, mask, score_bias, past_key, past_value = padded_inputs(inputs, 8)
    require(num_heads > 0, "it needs num_heads")
    parts = _by_head(g, x, key, value, num_heads)
    if bias:
        width = dim(g, parts[0], 3) * num_heads
        # Keys and values that come by head are from a cache, and have their bias already.
        for index in range(1 if key and key.rank == 4 else 3):
            share = take(g, bias, 0, width * index, width * index + dim(g, parts[index], 3) * num_heads)
            parts[index] = parts[index] + reshape(g, share, num_heads, 1, dim(g, parts[index], 3))
    q, k, v = parts
    if past_key and past_value:
        k = concat(g, [past_key, k], 2)
        v = concat(g, [past_value, v], 2)
    scoring = Scoring(mask, score_bias, bool(unidirectional), scale, mask_filter_value)
    earlier = dim(g, past_key, 2) if past_key else None
    if unidirectional and parts[0].shape[2] != parts[1].shape[2]:
        # onnxruntime lets the last query see every key, also where there are more keys than queries.
        queries = dim(g, q, 2)
        is_last = g.Unsqueeze(g.Equal(arange(g, queries), queries - 1), [1])
        earlier = is_last.cast(dtypes.INT64) * dim(g, k, 2) + (earlier or 0)
    return [_attended(g, q, k, v, scoring, earlier), k, v]


@lower(
    f"{MS}RotaryEmbedding",
    Case(F32(2, 3, 8), I64(2, 3, low=0, high=9), weights(10, 2), weights(10, 2) / 2, static=[2]),
    Case(F32(2, 2, 3, 4), I64(1, low=0, high=6), weights(10, 2), weights(10, 2) / 2, interleaved=1, static=[1, 3]),
)
def contrib_rotary_embedding(
    g: Builder,
    x: Value,
    inputs: list[Value | None],
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    """ONNX's RotaryEmbedding."""
    _, positions, cos, sin = padded_inputs(inputs, 4)
    require(positions and cos and sin and scale == 1, "it lacks an input, or has a scale")
    assert positions and cos
    if positions.rank < 2:  # The position of the first token.
        positions = g.Expand(positions + arange(g, dim(g, x, -2)), concat(g, [dim(g, x, 0), dim(g, x, -2)], 0))
    if x.rank == 3 and not num_heads:
        num_heads = x.size(2) // (2 * cos.size(1))
    return g.RotaryEmbedding(
        x, cos, sin, positions, interleaved=interleaved, num_heads=num_heads, rotary_embedding_dim=rotary_embedding_dim
    )
