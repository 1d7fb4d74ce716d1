"""Reductions, running sums and selections along an axis."""

from __future__ import annotations

import math

import numpy as np

from onnxfix._toolkit.cases import F16, F32, I32, I64, Case, const
from onnxfix._toolkit.graph import REDUCTIONS, dtypes
from onnxfix._toolkit.rules import Builder, Burden, Condition, Outputs, Value, applies, lower, require

from ...idioms import END, arange, concat, dim, dims, extreme, filled, flip, largest_finite, scalar, take, widened

# These cover a length of 2^30, with shifts that fit int32.
_RADIX = 8
_ROUNDS = 10


@lower(
    REDUCTIONS,
    *(Case(F32(2, 3), noop_with_empty_axes=1, op=op) for op in ("ReduceSum", "ReduceL2", "ReduceSumSquare")),
    ignores=["keepdims"],
    priority=50,
)
def reduce_nothing(g: Builder, x: Value, axes: list[int] | None, noop_with_empty_axes: int) -> Value:
    """Without axes, only the element-wise part of a reduction is left."""
    applies(noop_with_empty_axes and not axes)
    if g.node.op == "ReduceSumSquare":
        return x * x
    step = {"ReduceL1": "Abs", "ReduceL2": "Abs", "ReduceLogSum": "Log"}.get(g.node.op)
    return g.op(step, x) if step else x


@lower(REDUCTIONS, Case(F32(2, 3), const([], "int64"), op="ReduceSum"), ignores="*", priority=40)
def reduce_without_empty_axes(g: Builder, axes: list[int] | None) -> Outputs:
    """Leave out an empty list of axes, which means the same as none."""
    applies(axes == [])
    return g.same(axes=None)


@lower(
    REDUCTIONS - {"ReduceMean"},
    *(Case(F32(2, 0, 3), [1], op=op, static=True) for op in ("ReduceMax", "ReduceProd", "ReduceL2", "ReduceLogSum")),
    ignores="*",
    priority=30,
)
def reduce_empty(g: Builder, x: Value) -> Value:
    """A reduction of no elements is a constant."""
    op = g.node.op
    applies(0 in x.shape)
    is_extreme = op in ("ReduceMax", "ReduceMin") or "Log" in op
    value = extreme(x.dtype, highest=op == "ReduceMin") if is_extreme else int(op == "ReduceProd")
    return filled(g, value, x.dtype, *g.result().sizes)


@lower(
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceSumSquare",
    *(Case(F32(2, 3, low=0.1), [1], op=op) for op in ("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceSumSquare")),
    Case(F16(2, 3, low=5, high=15), [0], keepdims=0, op="ReduceLogSumExp"),
    priority=20,
)
def reduce_by_sum(g: Builder, x: Value, axes: Value | None, keepdims: int) -> Value:
    """ReduceSum with the element-wise steps around it."""
    op = g.node.op
    y = widened(x)
    require(x.dtype in dtypes.FLOATS or op in ("ReduceL1", "ReduceSumSquare"), "its input is not a float")

    def total(terms: Value) -> Value:
        return g.ReduceSum(terms, axes, keepdims=keepdims)

    if op == "ReduceLogSumExp":
        # An infinite maximum would turn the difference into NaN.
        largest = g.ReduceMax(y, axes)
        largest = g.Where(g.IsInf(largest), 0, largest)
        return (g.Log(total(g.Exp(y - largest))) + total(largest)).cast(x.dtype)
    if op == "ReduceL1":
        return total(g.Abs(y)).cast(x.dtype)
    if op == "ReduceLogSum":
        return g.Log(total(y)).cast(x.dtype)
    squares = total(y * y)
    return (g.Sqrt(squares) if op == "ReduceL2" else squares).cast(x.dtype)


@lower(
    "GlobalAveragePool GlobalMaxPool GlobalLpPool", Case(F32(2, 3, 4, 5)), Case(F32(2, 3, 4), p=3, op="GlobalLpPool")
)
def global_pool(g: Builder, x: Value, p: int | None) -> Value:
    """Reduce over the spatial axes."""
    axes = list(range(2, x.rank))
    if p is None:
        return g.op("ReduceMax" if g.node.op == "GlobalMaxPool" else "ReduceMean", x, axes)
    require(p > 0, "its p is not positive")
    y = widened(x)
    total = g.ReduceSum(g.Pow(g.Abs(y), g.const(p, y.dtype)), axes)
    return g.Pow(total, g.const(1 / p, y.dtype)).cast(x.dtype)


def _last_best(g: Builder, op: str, x: Value, axis: int, keepdims: int) -> Value:
    last = g.Squeeze(dim(g, x, axis) - 1, [0])
    return last - g.op(op, flip(g, x, axis), axis=axis, keepdims=keepdims)


@lower("ArgMax ArgMin", Case(F32(3, 6), axis=1, select_last_index=1, op="ArgMin"), name="arg-last-index", priority=10)
def arg_last_index_of_floats(g: Builder, x: Value, axis: int, keepdims: int, select_last_index: int) -> Value:
    """Find the last float that equals the extreme one. As in the node, a NaN wins only in the first place."""
    applies(select_last_index and x.dtype in dtypes.FLOATS)
    first = g.Gather(x, [0], axis=x.axis(axis))
    best = g.op(g.node.op.replace("Arg", "Reduce"), g.Where(g.IsNaN(x), first, x), [axis])
    place = _last_best(g, "ArgMax", g.Equal(x, best).cast(dtypes.FLOAT), axis, keepdims)
    return g.Where(g.IsNaN(first if keepdims else g.Squeeze(first, [axis])), 0, place)


@lower(
    "ArgMax ArgMin",
    Case(I32(3, 6, low=0, high=2), axis=1, select_last_index=1, keepdims=0),
    conditions=[Condition.NO_NAN],
)
def arg_last_index(g: Builder, x: Value, axis: int, keepdims: int, select_last_index: int) -> Value:
    """Otherwise search the flipped axis."""
    applies(select_last_index)
    if x.dtype in dtypes.FLOATS:
        g.exact_for(Condition.NO_NAN)
    return _last_best(g, g.node.op, x, axis, keepdims)


@lower("TopK", Case(F32(3, 6), [2], largest=0, outputs=2), name="top-k-plain", ignores="*", priority=50)
def smallest_floats(g: Builder, x: Value, axis: int, largest: int) -> Outputs:
    """Find the smallest floats as the largest of the negated ones, with NaN last."""
    applies(not largest and x.dtype in dtypes.FLOATS)
    y = widened(x)
    # Halving makes room for infinity at the lowest finite number, and so for NaN below that.
    keys = g.Where(g.IsNaN(y), -math.inf, g.Max(y * -0.5, -largest_finite(y.dtype)))
    places = g.same(x=keys, largest=None, sorted=None)[1]
    return [g.GatherElements(x, places, axis=axis), places]


@lower(
    "TopK",
    Case(I32(3, 6), [2], largest=0, outputs=2),
    Case(F32(3, 6), [2], largest=0, outputs=2),
    ignores="*",
    priority=40,
    conditions=[Condition.NO_NAN],
)
def top_k_plain(g: Builder, x: Value, largest: int, sorted: int) -> Outputs:
    """Otherwise always sort, and negate the values for the smallest."""
    applies(not largest or not sorted)
    if largest:
        return g.same(sorted=None)
    require(x.dtype not in dtypes.UNSIGNED, "unsigned values cannot be negated")
    if x.dtype in dtypes.FLOATS:
        g.exact_for(Condition.NO_NAN)

    def mirrored(value: Value) -> Value:
        return -value if x.dtype in dtypes.FLOATS else -1 - value  # The lowest integer has no negative.

    results = g.same(x=mirrored(x), largest=None, sorted=None)
    return [mirrored(results.first), results[1]]


@lower("CumSum", Case(F32(2, 5), const(1, "int64")), ignores="*", priority=20)
def cum_sum_int32_axis(g: Builder, axis: Value) -> Outputs:
    """Give the axis as int32, the only type that onnxruntime 1.0 and 1.1 read."""
    applies(axis.dtype == dtypes.INT64)
    return g.same(axis=axis.cast(dtypes.INT32))


def _doubling(length: int) -> list[int]:
    """1, 2, 4 and so on, below the length."""
    return [1 << power for power in range(max(length - 1, 0).bit_length())]


def _running_total_of_any_length(g: Builder, x: Value, axis: int, exclusive: int, reverse: int) -> Value:
    """Each round joins eight of the totals of the round before. Reading past the start finds a neutral element."""
    is_sum = g.node.op == "CumSum"
    g.makes(Burden.SLOWER, f"{g.node.op} over a dynamic length now reads its input {_ROUNDS * _RADIX} times.")
    sizes = dims(g, x)
    neutral = filled(g, 0 if is_sum else 1, x.dtype, *sizes[:axis], 1, *sizes[axis + 1 :])
    totals = concat(g, [x, neutral] if reverse else [neutral, x], axis)
    places = g.Unsqueeze(arange(g, sizes[axis] + 1), [1])
    shifts = (_RADIX ** np.arange(_ROUNDS))[:, None, None] * np.arange(_RADIX)
    sources = g.Min(places + shifts, sizes[axis]) if reverse else g.Max(places - shifts, 0)
    for index in range(_ROUNDS):
        terms = g.Gather(totals, g.Gather(sources, index, axis=0), axis=axis)
        totals = g.op("ReduceSum" if is_sum else "ReduceProd", terms, [axis + 1], keepdims=0)
    return take(g, totals, axis, 1) if bool(exclusive) == bool(reverse) else take(g, totals, axis, 0, -1)


@lower(
    "CumSum CumProd",
    Case(F32(2, 5), const(1, "int64"), exclusive=1),
    Case(I32(5, 2, low=-3, high=3), const(-2, "int32"), reverse=1, op="CumProd"),
    priority=10,
    burdens=[Burden.SLOWER],
)
def running_total(g: Builder, x: Value, axis: int, exclusive: int, reverse: int) -> Value:
    """Combine with shifted copies, doubling the shift; for a dynamic length, in ten rounds of eight shifts each."""
    axis = x.axis(axis)
    y = widened(x)
    is_sum = g.node.op == "CumSum"
    neutral = 0 if is_sum else 1
    if not x.is_static(axis):
        return _running_total_of_any_length(g, y, axis, exclusive, reverse).cast(x.dtype)

    def shifted(value: Value, by: int) -> Value:
        sizes = dims(g, value)
        gap = filled(g, neutral, value.dtype, *sizes[:axis], by, *sizes[axis + 1 :])
        if by == x.size(axis):
            return gap
        return concat(g, [take(g, value, axis, by, END), gap] if reverse else [gap, take(g, value, axis, 0, -by)], axis)

    if exclusive and x.size(axis):
        y = shifted(y, 1)
    for shift in _doubling(x.size(axis)):
        y = g.op("Add" if is_sum else "Mul", y, shifted(y, shift))
    return y.cast(x.dtype)


@lower("LogCumSumExp", Case(F32(2, 5, low=-200, high=200), axis=1, static=[1]))
def log_cum_sum_exp(g: Builder, x: Value, axis: int) -> Value:
    """Combine with shifted copies, doubling the shift, each time relative to the larger of the two."""
    y = widened(x)
    for step in _doubling(x.size(axis)):
        earlier = take(g, y, axis, 0, -step)
        later = take(g, y, axis, step)
        larger = g.Where(earlier > later, earlier, later)
        base = g.Where(g.IsInf(larger), 0, larger)
        joined = g.Log(g.Exp(earlier - base) + g.Exp(later - base)) + base
        y = concat(g, [take(g, y, axis, 0, step), joined], axis)
    return y.cast(x.dtype)


@lower("CumSum", Case(F32(2, 3, 4), I64(low=-3, high=2), exclusive=1), ignores="*", burdens=[Burden.SLOWER])
def cum_sum_along_every_axis(g: Builder, x: Value, axis: Value) -> Value:
    """For an axis that is computed: sum along each, and select."""
    applies(axis.known is None)
    chosen = scalar(g, axis)
    y = g.same(axis=g.const(0)).first
    for other in range(1, x.rank):
        is_chosen = g.Equal(chosen, other) | g.Equal(chosen, other - x.rank)
        y = g.Where(is_chosen, g.same(axis=g.const(other)).first, y)
    if x.rank > 1:
        g.makes(Burden.SLOWER, "CumSum is computed along every axis, since the model computes which one it needs.")
    return y
