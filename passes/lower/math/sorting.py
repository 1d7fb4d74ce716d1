"""TopK for a target without it: an element's place is the number of elements that beat it.

Comparing every pair costs the square of the length. So on a long axis the k-th best value is found first, digit by
digit, by counting the elements below some thresholds. Only the k elements that reach it are then compared.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from onnxfix._toolkit.cases import F32, I32, Case
from onnxfix._toolkit.graph import FLOAT, INT32, INT64, dtypes
from onnxfix._toolkit.rules import Builder, Burden, Condition, Outputs, Value, applies, lower, require

from ...idioms import dim, dims, filled, move_axis, number, product, reshape

# The comparisons that one TopK may make for each row, and in all. Each takes a few passes over a float.
_MOST_IN_A_ROW = 1 << 24
_MOST = 1 << 26
# Up to this length, comparing all pairs is about as fast as the nodes of a search.
_SHORT = 256
# Positions are counted in float32.
_LONGEST = 1 << 24
# Where each run of evenly spaced float32 numbers begins, and how wide it is. Each run has 2^23 numbers.
_POWERS = 2.0 ** np.arange(-126, 128)
_STARTS = np.array([-np.inf, np.finfo(np.float32).min, *-_POWERS[::-1], 0, *_POWERS, np.inf], np.float32)
_WIDTHS = np.array([0, *_POWERS[::-1], _POWERS[0], _POWERS[0], *_POWERS, 0], np.float32)
# The base of each digit of a run's number, and of a position in that run.
_RUN_DIGITS = (4, 4, 4, 4, 2)
_POSITION_DIGITS = (4,) * 11 + (2,)


def _best_of(g: Builder, keys: Value, places: Value, k: int) -> Value:
    """The places of the k largest keys of each row, in order. Of equal keys, the one with the lower place wins."""
    key, rival = g.Unsqueeze(keys, [1]), g.Unsqueeze(keys, [2])
    place, rival_place = g.Unsqueeze(places, [1]), g.Unsqueeze(places, [2])
    loses = (key < rival).cast(FLOAT) + g.Equal(key, rival).cast(FLOAT) * (rival_place < place).cast(FLOAT)
    is_nth = g.Equal(g.ReduceSum(loses, [1]), np.arange(k, dtype=np.float32).reshape(1, k, 1))
    return g.ReduceSum(is_nth.cast(FLOAT) * place, [2], keepdims=0)


def picked(g: Builder, table: Value, places: Value) -> Value:
    """From [rows, length, width] and places as [rows, k], the entries as [rows, k, width]."""
    rows, length, width = dims(g, table)
    if table.shape[0] == 1:
        return g.Gather(reshape(g, table, length, width), places.cast(INT32), axis=0)
    firsts = g.Unsqueeze(g.Range(0, g.Squeeze(rows, [0]), 1) * length, [1])
    return g.Gather(reshape(g, table, rows * length, width), places.cast(INT64) + firsts, axis=0)


def _kth_best(g: Builder, keys: Value, k: int) -> Value:
    """The greatest float32 that k keys of a row reach, as [rows, 1]."""
    spare = keys.size(1) - k + 0.5
    keys = g.Unsqueeze(keys, [1])

    def search(at: Value, width: Value, bases: tuple[int, ...], threshold: Callable[[Value], Value]) -> Value:
        for base in bases:
            width = width * (1 / base)
            tried = at + width * np.arange(1, base).reshape(1, -1, 1)
            below = g.ReduceSum((keys < threshold(tried)).cast(FLOAT), [2])
            at = at + width * g.ReduceSum((below < spare).cast(FLOAT), [1])
        return at

    def entry(table: np.ndarray, run: Value) -> Value:
        return g.Squeeze(g.Gather(g.const(table[:, None]), run.cast(INT32), axis=0), [3])

    run = search(g.const([[[0.0]]]), g.const(float(_STARTS.size)), _RUN_DIGITS, lambda run: entry(_STARTS, run))
    return g.Squeeze(search(entry(_STARTS, run), entry(_WIDTHS, run), _POSITION_DIGITS, lambda value: value), [2])


def _places_of_the_best(g: Builder, keys: Value, k: int) -> Value:
    """The positions, as floats and in their own order, of the k largest keys of each row."""
    rows = dim(g, keys, 0)
    width = math.isqrt(keys.size(1))
    if spare := -keys.size(1) % width:
        keys = g.Concat(keys, filled(g, -np.inf, FLOAT, rows, spare), axis=1)
    last = _kth_best(g, keys, k)
    above = (last < keys).cast(FLOAT)
    # So far along the row: all that beat the k-th best, and the first of its equals until there are k.
    equals = g.CumSum(g.Equal(keys, last).cast(FLOAT), g.const(1, INT32))
    taken = g.CumSum(above, g.const(1, INT32)) + g.Min(equals, g.Relu(k - g.ReduceSum(above, [1])))
    # The n-th lies where that count reaches n: first find its block, and then its place there.
    blocks = reshape(g, taken, rows, keys.size(1) // width, width)
    nth = np.arange(1, k + 1).reshape(1, k, 1)
    block = g.ReduceSum((g.Unsqueeze(g.ReduceMax(blocks, [2], keepdims=0), [1]) < nth).cast(FLOAT), [2], keepdims=0)
    return block * width + g.ReduceSum((picked(g, blocks, block) < nth).cast(FLOAT), [2], keepdims=0)


def _needs_search(length: int, k: int) -> bool:
    return length > max(_SHORT, 1.25 * k)


def _comparisons(length: int, k: int) -> int:
    if not _needs_search(length, k):
        return length * (length + k)
    return length * sum(base - 1 for base in _RUN_DIGITS + _POSITION_DIGITS) + 2 * k * (k + math.isqrt(length))


def _winners(g: Builder, keys: Value, k: int) -> Value:
    """The positions, as floats, of the k largest keys of each row, the best first."""
    length = keys.size(1)
    if _needs_search(length, k):
        require(keys.dtype == FLOAT, "only float32 is searched")
        g.exact_for(Condition.NOT_TINY)  # A runtime may flush the steps between them to 0.
        places = _places_of_the_best(g, keys, k)
        return _best_of(g, g.Squeeze(picked(g, g.Unsqueeze(keys, [2]), places), [2]), places, k)
    places = g.const(np.arange(length, dtype=np.float32)[None])
    if length > _SHORT // 2:  # Nothing is below itself. These zeros keep a table of all pairs out of the file.
        places = (keys < keys).cast(FLOAT) + places
    return _best_of(g, keys, places, k)


@lower(
    "TopK",
    Case(F32(3, 5, 2), [1], axis=1, outputs=2),
    Case(I32(4, 6, low=0, high=2), [1], largest=0, outputs=2),
    ignores=["sorted"],
    priority=-10,
    conditions=[Condition.NO_NAN],
)
def top_one(g: Builder, x: Value, k: int, axis: int, largest: int) -> Outputs:
    """For a k of 1: ReduceMax and ArgMax."""
    applies(k == 1)
    g.exact_for(Condition.NO_NAN)
    end = "Max" if largest else "Min"
    return [g.op(f"Reduce{end}", x, [x.axis(axis)]), g.op(f"Arg{end}", x, axis=x.axis(axis))]


@lower(
    "TopK",
    Case(F32(2, 7, 3), [4], axis=1, outputs=2, static=[1]),
    Case(I32(3, 1000, low=0, high=90), [50], largest=0, outputs=2, static=[1]),
    Case(F32(1, 9000), [4000], outputs=2, static=True, declines="comparisons"),
    ignores=["sorted"],
    priority=-20,
    conditions=[Condition.NO_NAN, Condition.NOT_EMPTY, Condition.NOT_TINY, Condition.INTEGERS_BELOW_2_24],
    burdens=[Burden.SLOWER],
)
def top_k_by_comparison(g: Builder, x: Value, k: int, axis: int, largest: int) -> Outputs:
    """Find the k-th best value by counting, and rank the elements that reach it. Up to 16 million comparisons a row."""
    length = x.size(axis)
    applies(0 < k <= length < _LONGEST)
    x = move_axis(g, x, axis, -1)
    others = dims(g, x)[:-1]
    rows = product(g, others)
    comparisons = _comparisons(length, k) * math.prod(size for size in x.shape[:-1] if isinstance(size, int))
    is_small = _comparisons(length, k) <= _MOST_IN_A_ROW and comparisons <= _MOST
    require(is_small, f"without it, the {k:,} best of {length:,} would take {comparisons:,} comparisons")
    g.exact_for(Condition.NO_NAN if x.dtype in dtypes.FLOATS else Condition.INTEGERS_BELOW_2_24)
    if number(rows) is None:
        g.exact_for(Condition.NOT_EMPTY)
    g.makes(
        Burden.SLOWER,
        f"TopK now makes {comparisons:,} comparisons to find the {k:,} best of {length:,}. "
        "Sorting outside the model, after --cut-at, is faster.",
    )
    table = reshape(g, x, rows, length)
    keys = table if x.dtype == dtypes.DOUBLE else table.cast(FLOAT)
    places = _winners(g, keys if largest else -keys, k)
    results = picked(g, g.Unsqueeze(table, [2]), places), places.cast(INT64)
    return [move_axis(g, reshape(g, each, *others, k), -1, axis) for each in results]
