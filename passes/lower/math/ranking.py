"""TopK with a k above the target's limit, as several rounds, each on what the rounds before have left."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from onnxfix._toolkit.cases import F32, I32, Case
from onnxfix._toolkit.graph import INT32, INT64, dtypes
from onnxfix._toolkit.rules import Builder, Burden, Condition, Outputs, Value, applies, lower

from ...idioms import along, arange, concat, dim, extreme, take, widened

# The limits on k that runtimes have, the most generous first.
_LIMITS = (3840, 1024)
# A scatter that compares every index with every position costs far more than the rule that needs none.
_SCATTERS_BY_MASK = ("scatter-by-mask", "scatter-along-axis")

_CONDITIONS = (Condition.NO_NAN, Condition.INTEGERS_BELOW_2_24, Condition.INTEGERS_BELOW_2_53)
# Given the keys, the values and indices of a round, and the key for what is taken: the keys for the next round.
_Removal = Callable[[Value, Value, Value, float], Value]


def _with_a_spare_value(x: Value) -> Value:
    """x in a type whose extremes it is unlikely to hold, since one of those marks what is taken."""
    if x.dtype in dtypes.FLOATS:
        return widened(x)
    return x.cast(INT32 if dtypes.bits(x.dtype) < 32 or x.dtype == INT32 else INT64)


def _in_rounds(g: Builder, x: Value, k: int, axis: int, largest: int, limit: int, without: _Removal) -> Outputs:
    applies(k > limit)
    keys = _with_a_spare_value(x)
    taken = extreme(keys.dtype, highest=not largest)
    if x.dtype in dtypes.FLOATS:
        g.exact_for(Condition.NO_NAN)
        # An infinity of the input's own must rank before what is taken.
        finite = np.finfo(dtypes.to_numpy(keys.dtype)).max
        keys = g.Max(keys, -finite) if largest else g.Min(keys, finite)
    elif dtypes.bits(x.dtype) >= 32:
        g.exact_for(Condition.INTEGERS_BELOW_2_24 if dtypes.bits(x.dtype) == 32 else Condition.INTEGERS_BELOW_2_53)
    starts = range(0, k, limit)
    g.makes(Burden.SLOWER, f"TopK with a k of {k:,} now takes {len(starts)} rounds over its input.")
    rounds = []
    for start in starts:
        values, indices = g.multi("TopK", 2, keys, [min(limit, k - start)], axis=axis, largest=largest)
        rounds.append(indices)
        if start + limit < k:
            keys = without(keys, values, indices, taken)
    indices = concat(g, rounds, axis)
    return [g.GatherElements(x, indices, axis=axis), indices]


def _register(limit: int, priority: int) -> None:
    cases = [
        Case(F32(2, limit + 90), [limit + 50], outputs=2),
        Case(I32(2 * limit + 9, 2, low=0, high=5), [2 * limit + 5], axis=0, largest=0, outputs=2),
    ]

    @lower(
        "TopK",
        *cases[: 2 if limit == _LIMITS[-1] else 1],
        name="top-k-in-rounds",
        ignores=["sorted"],
        avoids=_SCATTERS_BY_MASK,
        priority=priority + 10,
        conditions=_CONDITIONS,
        burdens=[Burden.SLOWER],
    )
    def top_k_in_rounds(g: Builder, x: Value, k: int, axis: int, largest: int) -> Outputs:
        """Take as many as the target allows, strike those out, and repeat."""

        def struck_out(keys: Value, values: Value, indices: Value, taken: float) -> Value:
            marks = g.Expand(g.const(taken, keys.dtype), g.Shape(indices))
            return g.ScatterElements(keys, indices, marks, axis=x.axis(axis))

        return _in_rounds(g, x, k, x.axis(axis), largest, limit, struck_out)

    @lower(
        "TopK",
        *cases[1:],
        name="top-k-in-rounds",
        ignores=["sorted"],
        priority=priority,
        conditions=_CONDITIONS,
        burdens=[Burden.SLOWER],
    )
    def top_k_past_the_last(g: Builder, x: Value, k: int, axis: int, largest: int) -> Outputs:
        """Take as many as the target allows, strike those out, and repeat."""
        axis = x.axis(axis)

        # For a target without a scatter. It relies on equal values coming in the order of their indices.
        def after_the_last(keys: Value, values: Value, indices: Value, taken: float) -> Value:
            last, last_index = (take(g, each, axis, limit - 1) for each in (values, indices))
            is_later = along(g, arange(g, dim(g, x, axis)), axis, x.rank) > last_index
            is_left = (keys < last if largest else keys > last) | (g.Equal(keys, last) & is_later)
            return g.Where(is_left, keys, taken)

        return _in_rounds(g, x, k, axis, largest, limit, after_the_last)


_register(_LIMITS[0], priority=20)
_register(_LIMITS[1], priority=0)
