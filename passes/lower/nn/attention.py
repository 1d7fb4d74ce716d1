"""Attention and rotary position embeddings."""

from __future__ import annotations

import numpy as np

from onnxfix._toolkit.cases import BOOL, F16, F32, I64, Case, weights
from onnxfix._toolkit.graph import dtypes
from onnxfix._toolkit.rules import Builder, Condition, Outputs, Value, lower, require

from ...idioms import along, arange, concat, dim, dims, filled, number, reshape, take, transpose, widened


def split_heads(g: Builder, x: Value, heads: int) -> Value:
    """[batch, time, heads * width] to [batch, heads, time, width]."""
    return transpose(g, reshape(g, x, 0, 0, heads, dim(g, x, 2) / heads), [0, 2, 1, 3])


def merge_heads(g: Builder, x: Value) -> Value:
    return reshape(g, transpose(g, x, [0, 2, 1, 3]), 0, 0, dim(g, x, 1) * dim(g, x, 3))


def _grouped_product(g: Builder, a: Value, b: Value) -> Value:
    """Where several query heads share a key head, they are stacked along time, so that keys are not copied."""
    if a.shape[1] == b.shape[1] or b.shape[1] == 1:
        return a @ b
    _, heads, time, width = dims(g, a)
    shared = dim(g, b, 1)
    return reshape(g, reshape(g, a, 0, shared, heads / shared * time, width) @ b, 0, heads, time, dim(g, b, 3))


def _blocked(g: Builder, queries: Value, keys: Value, offset: Value, left: int, right: int) -> list[Value]:
    """Masks of the keys outside each query's window."""
    position = g.Unsqueeze(arange(g, queries), [1]) + offset
    key = arange(g, keys)
    masks = []
    if right >= 0:
        masks.append(key > position + right)
    if left >= 0:
        masks.append(key < position - left)
    return masks


def _mask_bias(g: Builder, mask: Value, keys: Value, dtype: int) -> Value:
    bias = g.Where(mask, g.const(0, dtype), -np.inf) if mask.dtype == dtypes.BOOL else mask.cast(dtype)
    given = dim(g, mask, -1)
    last = mask.rank - 1
    if number(keys - given) == 0:
        return bias
    # A short mask hides the keys past its end. Gathering avoids a padding of no elements, which TVM refuses.
    padded = concat(g, [bias, filled(g, -np.inf, dtype, *dims(g, mask)[:-1], 1)], last)
    return g.Gather(padded, g.Min(arange(g, keys), given), axis=last)


def _zero_where_blind(g: Builder, shares: Value, bias: Value) -> Value:
    if bias.known is not None:
        sees = (bias.known > -np.inf).any(axis=-1, keepdims=True)
        return shares if sees.all() else g.Where(g.const(sees), shares, 0)
    return g.Where(g.ReduceMax((bias > -np.inf).cast(shares.dtype), [bias.rank - 1]) > 0, shares, 0)


_Q = F32(2, 4, 3, 8)
_K = F32(2, 2, 5, 8)


@lower(
    "Attention",
    Case(_Q, _K, _K, BOOL(3, 5)),
    Case(
        _Q,
        _K,
        _K,
        F32(2, 1, 3, 9),
        F32(2, 2, 4, 8),
        F32(2, 2, 4, 8),
        is_causal=1,
        softcap=2.0,
        outputs=4,
        qk_matmul_output_mode=2,
    ),
    Case(F16(2, 3, 16), F16(2, 5, 8), F16(2, 5, 12), q_num_heads=4, kv_num_heads=2, scale=0.1, static=[2]),
    Case(_Q, _K, _K, None, None, None, I64(2, low=2, high=5), is_causal=1, left_window_size=1),
    conditions=[Condition.FINITE],
)
def attention(
    g: Builder,
    x: Value,
    k: Value,
    v: Value,
    attn_mask: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    nonpad_kv_seqlen: Value | None,
    q_num_heads: int,
    kv_num_heads: int,
    scale: float | None,
    softcap: float,
    is_causal: int,
    left_window_size: int,
    right_window_size: int,
    qk_matmul_output_mode: int,
    softmax_precision: int | None,
) -> Outputs:
    """MatMul, masks, Softmax and MatMul, with grouped heads, windows and the key-value cache."""
    q = x
    if x.rank == 3:
        require(q_num_heads and kv_num_heads, "it does not state its numbers of heads")
        q = split_heads(g, x, q_num_heads)
        k = split_heads(g, k, kv_num_heads)
        v = split_heads(g, v, kv_num_heads)
    queries = dim(g, q, 2)
    offset = g.const([0])
    if past_key and past_value:
        k = g.Concat(past_key, k, axis=2)
        v = g.Concat(past_value, v, axis=2)
        offset = dim(g, past_key, 2)
    keys = dim(g, k, 2)
    q = widened(q)
    q = q * scale if scale else q / g.Sqrt(dim(g, q, 3).cast(q.dtype))
    stages = [_grouped_product(g, q, transpose(g, widened(k), [0, 1, 3, 2]))]
    stages.append(g.Tanh(stages[0] / softcap) * softcap if softcap > 0 else stages[0])

    blocked = []
    if nonpad_kv_seqlen:
        lengths = along(g, nonpad_kv_seqlen, 0, 4)
        blocked.append(~(arange(g, keys) < lengths))
        offset = lengths - queries
    blocked += _blocked(g, queries, keys, offset, left_window_size, 0 if is_causal else right_window_size)
    bias = _mask_bias(g, attn_mask, keys, q.dtype) if attn_mask else None
    for mask in blocked:
        bias = g.Where(mask, -np.inf, bias or g.const(0, q.dtype))
    if bias:
        g.exact_for(Condition.FINITE)  # Whether a hidden key's NaN reaches the result is up to each kernel.
    stages.append(stages[1] + bias if bias else stages[1])

    scores = stages[2].cast(dtypes.DOUBLE) if softmax_precision == dtypes.DOUBLE else stages[2]
    shares = g.Softmax(scores, axis=3).cast(q.dtype)
    if bias and (attn_mask or nonpad_kv_seqlen or left_window_size >= 0):
        # A query that may see no key gets zeros, not the NaN of Softmax.
        shares = _zero_where_blind(g, shares, bias)
    stages.append(shares)
    y = _grouped_product(g, shares, v.cast(q.dtype)).cast(x.dtype)
    return [merge_heads(g, y) if x.rank == 3 else y, k, v, stages[qk_matmul_output_mode].cast(x.dtype)]


@lower(
    "RotaryEmbedding",
    Case(F32(2, 3, 4, 8), weights(10, 4), weights(10, 4) / 2, I64(2, 4, low=0, high=9)),
    Case(F32(2, 4, 24), F32(2, 4, 2), F32(2, 4, 2), num_heads=3, interleaved=1, rotary_embedding_dim=4),
)
def rotary_embedding(
    g: Builder,
    x: Value,
    cos_cache: Value,
    sin_cache: Value,
    position_ids: Value | None,
    interleaved: int,
    num_heads: int,
    rotary_embedding_dim: int,
) -> Value:
    """Rotate pairs of features by the angles in the caches."""
    y = reshape(g, x, 0, 0, num_heads, dim(g, x, 2) / num_heads) if x.rank == 3 else x
    cos, sin = (
        g.Unsqueeze(g.Gather(cache, position_ids, axis=0) if position_ids else cache, [2 if x.rank == 3 else 1])
        for cache in (cos_cache, sin_cache)
    )
    width = g.const([rotary_embedding_dim]) if rotary_embedding_dim else dim(g, y, 3)
    half = width / 2 if width.known is not None else dim(g, cos_cache, -1)
    if interleaved:
        pairs = reshape(g, take(g, y, 3, 0, width), 0, 0, 0, half, 2)
        first, second = (g.Gather(pairs, index, axis=4) for index in (0, 1))
    else:
        first = take(g, y, 3, 0, half)
        second = take(g, y, 3, half, half * 2)
    parts = [first * cos - second * sin, first * sin + second * cos]
    if interleaved:
        parts = [reshape(g, concat(g, [g.Unsqueeze(part, [4]) for part in parts], 4), 0, 0, 0, width)]
    if rotary_embedding_dim and y.shape[3] != rotary_embedding_dim:
        parts.append(take(g, y, 3, rotary_embedding_dim))
    y = concat(g, parts, 3)
    return reshape(g, y, 0, 0, dim(g, x, 2)) if x.rank == 3 else y
