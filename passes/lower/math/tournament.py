"""TopK for a target without it: an element's place is the number of elements that beat it.

Comparing every pair costs the square of the length. So a long axis is cut into runs, and only the k runs with the best
maxima are compared, since no other can hold one of the k best elements. Finding those runs is a shorter TopK.
"""

from __future__ import annotations

import math

import numpy as np

from onnxfix._toolkit.cases import F32, I32, Case
from onnxfix._toolkit.graph import FLOAT, INT32, INT64, dtypes
from onnxfix._toolkit.rules import Builder, Burden, Condition, Outputs, Value, applies, lower, require

from ...idioms import dim, dims, filled, move_axis, number, product, reshape

# The pairs that one TopK may compare for each row, and in all. Each takes a few passes over a float.
_MOST_PAIRS_IN_A_ROW = 1 << 23
_MOST_PAIRS = 1 << 26
# A round of this many candidates costs about as much as the nodes of one more round.
_FEW = 128
# Positions are counted in float32.
_LONGEST = 1 << 24


def _runs(length: int, k: int) -> list[int]:
    """The length of the runs in each round, from the first."""
    run = max(3, _FEW // k)
    return [] if length <= k * run else [run, *_runs(math.ceil(length / run), k)]


def _pairs(length: int, k: int) -> int:
    runs = _runs(length, k)
    counts = [*(k * run for run in runs), math.ceil(length / math.prod(runs))]
    return sum(count * (count + k) for count in counts)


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


def _winners(g: Builder, keys: Value, k: int) -> Value:
    """The positions, as floats, of the k largest keys of each row."""
    rows = dim(g, keys, 0)
    length = keys.size(1)
    if not (runs := _runs(length, k)):
        places = g.const(np.arange(length, dtype=np.float32)[None])
        if length > _FEW:  # Nothing is below itself. These zeros keep a table of all pairs out of the file.
            places = (keys < keys).cast(FLOAT) + places
        return _best_of(g, keys, places, k)
    run = runs[0]
    if spare := -length % run:
        keys = g.Concat(keys, filled(g, -np.inf, keys.dtype, rows, spare), axis=1)
    table = reshape(g, keys, rows, (length + spare) // run, run)
    best_runs = _winners(g, g.ReduceMax(table, [2], keepdims=0), k)
    places = g.Unsqueeze(best_runs, [2]) * run + np.arange(run, dtype=np.float32).reshape(1, 1, run)
    return _best_of(g, reshape(g, picked(g, table, best_runs), rows, k * run), reshape(g, places, rows, k * run), k)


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
    Case(F32(1, 3000), [2000], outputs=2, static=True, declines="pairs"),
    ignores=["sorted"],
    priority=-20,
    conditions=[Condition.NO_NAN, Condition.NOT_EMPTY, Condition.INTEGERS_BELOW_2_24],
    burdens=[Burden.SLOWER],
)
def top_k_by_comparison(g: Builder, x: Value, k: int, axis: int, largest: int) -> Outputs:
    """Count the elements that beat each one, in rounds that keep k runs each. For up to 8 million pairs a row."""
    length = x.size(axis)
    applies(0 < k <= length < _LONGEST)
    x = move_axis(g, x, axis, -1)
    others = dims(g, x)[:-1]
    rows = product(g, others)
    pairs = _pairs(length, k) * math.prod(size for size in x.shape[:-1] if isinstance(size, int))
    is_small = _pairs(length, k) <= _MOST_PAIRS_IN_A_ROW and pairs <= _MOST_PAIRS
    require(is_small, f"without it, the {k:,} best of {length:,} would take comparing {pairs:,} pairs")
    g.exact_for(Condition.NO_NAN if x.dtype in dtypes.FLOATS else Condition.INTEGERS_BELOW_2_24)
    if number(rows) is None:
        g.exact_for(Condition.NOT_EMPTY)
    g.makes(
        Burden.SLOWER,
        f"TopK now compares {pairs:,} pairs to find the {k:,} best of {length:,}. "
        "Sorting outside the model, after --cut-at, is faster.",
    )
    table = reshape(g, x, rows, length)
    keys = table if x.dtype == dtypes.DOUBLE else table.cast(FLOAT)
    places = _winners(g, keys if largest else -keys, k)
    results = picked(g, g.Unsqueeze(table, [2]), places), places.cast(INT64)
    return [move_axis(g, reshape(g, each, *others, k), -1, axis) for each in results]
