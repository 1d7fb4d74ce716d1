"""onnxruntime's packing mode, in which the tokens of a batch lie in rows without their padding."""

from __future__ import annotations

from onnxfix._toolkit.cases import GraphCase
from onnxfix._toolkit.graph import INT64, dtypes
from onnxfix._toolkit.rules import Builder, Condition, Outputs, Value, lower, require

from ...idioms import (
    along,
    arange,
    concat,
    dim,
    dims,
    filled,
    largest_finite,
    move_axis,
    product,
    reshape,
    take,
    transpose,
)
from ..nn.attention import merge_heads
from .fused import MS, given_inputs, padded_inputs

ATTENTIONS = (f"{MS}PackedAttention", f"{MS}PackedMultiHeadAttention")


def _by_head(g: Builder, rows: Value, heads: int) -> Value:
    return reshape(g, rows, dim(g, rows, 0), heads, dim(g, rows, 1) / heads)


def projections(g: Builder, inputs: list[Value | None]) -> tuple[list[Value], Value, Value, Value | None]:
    """A packed attention's queries, keys and values as [rows, heads, width], its offsets, its starts and its bias."""
    heads = g.node.attrs.get("num_heads", 0)
    require(heads > 0, "it needs num_heads")
    if g.node.op == "PackedAttention":
        x, packed, bias, offsets, starts, score_bias = padded_inputs(inputs, 6)
        require(x and packed and bias, "it lacks an input")
        assert x and packed
        widths = g.node.attrs.get("qkv_hidden_sizes", [packed.size(1) // 3] * 3)
        projected = x @ packed + bias
        parts = [_by_head(g, take(g, projected, 1, sum(widths[:i]), sum(widths[: i + 1])), heads) for i in range(3)]
    else:
        x, key, value, bias, offsets, starts, score_bias = padded_inputs(inputs, 7)
        require(x and (x.rank == 4 or (key and value)), "it lacks an input")
        assert x
        given = [_by_head(g, part, heads) for part in (x, key, value) if part and x.rank == 2]
        parts = given or [g.Gather(x, index, axis=2) for index in range(3)]
        start = g.const([0])
        for index, part in enumerate(parts if bias else ()):
            assert bias
            end = start + dim(g, part, 2) * heads
            parts[index] = part + reshape(g, take(g, bias, 0, start, end), heads, dim(g, part, 2))
            start = end
    require(offsets and starts, "it lacks the offsets or the lengths")
    assert offsets and starts
    return parts, offsets, starts, score_bias


def attended(g: Builder, parts: list[Value], is_token: Value, score_bias: Value | None) -> Value:
    """Attention on a row for each place of the batch. `is_token` is [batch, time]."""
    batch, time = dims(g, is_token)
    q, k, v = (transpose(g, reshape(g, part, batch, time, *dims(g, part)[1:]), [0, 2, 1, 3]) for part in parts)
    scale: float | None = g.node.attrs.get("scale")
    scores = (q * scale if scale else q / g.Sqrt(dim(g, q, 3).cast(q.dtype))) @ move_axis(g, k, 3, 2)
    g.exact_for(Condition.FINITE)
    # Not minus infinity, which would leave NaN in a sample without tokens.
    scores = g.Where(g.Unsqueeze(is_token, [1, 2]), scores + (score_bias or 0), -largest_finite(q.dtype))
    y = merge_heads(g, g.Softmax(scores, axis=3) @ v)
    return reshape(g, y, batch * time, dim(g, y, 2))


def token_places(g: Builder, lengths: Value, time: Value) -> Value:
    return arange(g, time) < along(g, lengths.cast(INT64), 0, 2)


def _spread(g: Builder, rows: Value, offsets: Value) -> Value:
    """The rows at their places in the batch, with zeros between."""
    places = reshape(g, offsets.cast(INT64), product(g, dims(g, offsets)))
    source = g.ScatterElements(places, places, arange(g, dim(g, places, 0)), axis=0)
    padded = concat(g, [rows, filled(g, 0, rows.dtype, 1, *dims(g, rows)[1:])], 0)
    return g.Gather(padded, g.Min(source, dim(g, rows, 0)), axis=0)


# Two samples, of two tokens and of one.
_BATCH = """<int32[2,2] o = {0,1,2,3}, int32[3] s = {0,2,3}, int32[2] n = {2,1}, float[8,24] w, float[24] b,
int64[2,2] i = {0,1,2,2}, int64[3] j = {0,1,2}, int64[2] flat = {4,8}, float[2,2,1] real = {1,1,1,0}> { """
_ROWS = "opset 17 (float[n3,8] x) => (float[{},8] y) "


@lower(
    " ".join(ATTENTIONS),
    *(
        GraphCase(
            f"{_ROWS.format('?')}{_BATCH} y = {MS}Packed{call}, b, o, s) }}",
            f"{_ROWS.format('?')}{_BATCH} p = Gather(x, i)  a = {MS}{call.replace('x', 'p')}, b, n)"
            " r = Reshape(a, flat)  y = Gather(r, j) }",
        )
        for call in ("Attention<num_heads=2>(x, w", "MultiHeadAttention<num_heads=2, scale=0.3>(x, x, x")
    ),
    ignores=["mask_filter_value", "num_heads", "qkv_hidden_sizes", "scale"],
    conditions=[Condition.FINITE],
)
def packed_attention(g: Builder, inputs: list[Value | None]) -> Value:
    """Pad the samples again, attend under a mask, and pick the rows of the tokens."""
    parts, offsets, starts, score_bias = projections(g, inputs)
    is_token = token_places(g, take(g, starts, 0, 1) - take(g, starts, 0, 0, -1), dim(g, offsets, 1))
    y = attended(g, [_spread(g, part, offsets) for part in parts], is_token, score_bias)
    return g.Gather(y, g.Gather(reshape(g, offsets, dim(g, y, 0)), arange(g, dim(g, parts[0], 0)), axis=0), axis=0)


@lower(
    f"{MS}RestorePadding",
    GraphCase(
        f"{_ROWS.format('2,2')}{_BATCH} y = {MS}RestorePadding(x, o) }}",
        f"{_ROWS.format('2,2')}{_BATCH} p = Gather(x, i)  y = Mul(p, real) }}",
    ),
)
def restore_padding(g: Builder, inputs: list[Value | None]) -> Value:
    """Gather each place's row, or one of zeros."""
    rows, offsets = given_inputs(inputs, 2)
    return reshape(g, _spread(g, rows, offsets), *dims(g, offsets), dim(g, rows, 1))


@lower(
    f"{MS}RemovePadding",
    GraphCase(
        f"opset 17 (float[n2,n2,8] x) => (float[?,8] y, int32[?,?] p, int32[?] t) {_BATCH}"
        f" y, p, t, m = {MS}RemovePadding(x, n) }}",
        f"opset 17 (float[n2,n2,8] x) => (y, p, t) {_BATCH}"
        " r = Reshape(x, flat)  y = Gather(r, j)  p = Identity(o)  t = Identity(s) }",
    ),
)
def remove_padding(g: Builder, inputs: list[Value | None]) -> Outputs:
    """Count where each place goes, and gather those of the tokens. The number of rows depends on the data."""
    x, lengths = given_inputs(inputs, 2)
    batch, time, width = dims(g, x)
    counts = lengths.cast(INT64)
    starts = concat(g, [g.const([0]), g.CumSum(counts, 0)], 0)
    total = take(g, starts, 0, -1)
    places = reshape(g, arange(g, batch * time), batch, time)
    before = along(g, take(g, starts, 0, 0, -1), 0, 2)
    padding_rank = total + places - before - along(g, counts, 0, 2)
    ranks = reshape(g, g.Where(token_places(g, counts, time), before + arange(g, time), padding_rank), batch * time)
    offsets = g.ScatterElements(ranks, ranks, arange(g, batch * time), axis=0)
    rows = g.Gather(reshape(g, x, batch * time, width), take(g, offsets, 0, 0, total), axis=0)
    return [
        rows,
        *(each.cast(dtypes.INT32) for each in (reshape(g, offsets, batch, time), starts, g.ReduceMax(counts))),
    ]
