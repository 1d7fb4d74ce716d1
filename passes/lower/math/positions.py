"""Positions as int32, for a device on which only a Gather reads int64."""

from __future__ import annotations

from onnxfix._toolkit.cases import F32, Case
from onnxfix._toolkit.graph import INT32, INT64
from onnxfix._toolkit.rules import Builder, Stage, Value, applies, lower

from ...idioms import arange, dim

# Positions along a longer axis are not worth a table.
_LONGEST_TABLE = 1 << 20


def looked_up(g: Builder, positions: Value, ranked: Value, axis: int) -> Value:
    """Positions along an axis of `ranked`, as int32 without a Cast: each looks itself up in a table."""
    applies((g.upper_bound(ranked.shape[axis]) or 0) <= _LONGEST_TABLE)
    return g.Gather(arange(g, dim(g, ranked, ranked.axis(axis))).cast(INT32), positions)


@lower("ArgMax ArgMin", Case(F32(2, 3, 4, 5), axis=1), ignores="*", stage=Stage.SPELLING, priority=5)
def unsqueeze_positions(g: Builder, x: Value, axis: int, keepdims: int) -> Value:
    """Drop the axis, and put it back while the positions are int32."""
    applies(keepdims)
    return g.Unsqueeze(looked_up(g, g.kept(keepdims=0).first, x, axis), [x.axis(axis)]).cast(INT64)
