"""Outputs that differ only where rounding tipped a near tie: masks, labels and lists of detections."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxfix._evaluate.compare import Comparison
from onnxfix._evaluate.evaluator import CannotRun, Evaluator, Feed, RunFailed
from onnxfix._evaluate.tolerance import MASK_SHARE, Tolerance
from onnxfix._graph.dtypes import Array
from onnxfix._graph.extract import front_of
from onnxfix._graph.ir import Model, Node
from onnxfix._graph.op_classes import ORDERINGS, RESHAPES

# An output of fewer decisions is a list of labels, whose share of changes says little.
_MASK_ELEMENTS = 1000
_DECISIONS = ORDERINGS - {"Equal"} | {"ArgMax", "ArgMin"}
# Rows are told apart by so many values of each output.
_KEY_COLUMNS = 32
_MOST_ROWS = 10_000
# The share of a list that may give way to others that tie with its last score.
_CUTOFF_SHARE = 0.1


def at_near_ties(model: Model, feed: Feed, comparison: Comparison, seconds: float | None) -> dict[str, str]:
    """The wrong outputs that near ties explain, each with what changed. The names are those of the model's outputs."""
    found = _reordered(model, comparison)
    for position in comparison.wrong:
        name = comparison.names[position]
        share = comparison.differences[position].share
        node = _decision(model, name)
        if share and node and not changes_too_much(model, comparison, position):
            with contextlib.suppress(CannotRun, RunFailed):
                operands = Evaluator(front_of(model, node.inputs), seconds).run(feed)
                if _are_near(node, operands, comparison.want[position], comparison.got[position], comparison.tolerance):
                    found[name] = tipped(name, share)
    return found


def tipped(name: str, share: float) -> str:
    return f"but for near ties in {100 * share:.2g}% of {name!r}"


def changes_too_much(model: Model, comparison: Comparison, position: int) -> bool:
    """Whether this output is a mask, of which more pixels changed than near ties excuse."""
    is_mask = _decision(model, comparison.names[position]) and np.size(comparison.want[position]) >= _MASK_ELEMENTS
    return bool(is_mask) and comparison.differences[position].share > MASK_SHARE


def _decision(model: Model, name: str) -> Node | None:
    """The node that decides each element of this tensor."""
    node = model.graph.index.producer(name)
    while node and (node.kind in RESHAPES or node.kind == "Cast"):
        node = model.graph.index.producer(node.inputs[0])
    return node if node and node.kind in _DECISIONS else None


def _are_near(node: Node, operands: Sequence[Array], want: Array, got: Array, tolerance: Tolerance) -> bool:
    """Whether the operands need move by no more than the tolerance to give the other decisions."""
    if operands[0].dtype.kind != "f":
        return False
    if node.kind in ORDERINGS:
        scores, bound = np.broadcast_arrays(*operands)
        if not np.isin(got, (0, 1)).all():
            return False
        moved = np.where((want != got).reshape(scores.shape), bound, scores)
    else:
        scores = operands[0]
        axis = node.attrs.get("axis", 0) % scores.ndim
        if not np.isin(got, np.arange(scores.shape[axis])).all():
            return False
        shape = (*scores.shape[:axis], 1, *scores.shape[axis + 1 :])
        old, new = (each.astype(np.int64).reshape(shape) for each in (want, got))
        halfway = np.take_along_axis(scores, old, axis) / 2 + np.take_along_axis(scores, new, axis) / 2
        moved = scores.copy()
        np.put_along_axis(moved, old, halfway, axis)
    return not replace(tolerance, overall=False).compare(scores, moved).exceeded


def _reordered(model: Model, comparison: Comparison) -> dict[str, str]:
    """The wrong outputs that hold the right detections in another order. Outputs of as many rows move together."""
    ranked = _behind(model, "TopK")
    suppressed = _behind(model, "NonMaxSuppression")
    lists = [
        position
        for position, name in enumerate(comparison.names)
        if (name in ranked or name in suppressed) and _are_alike(comparison.want[position], comparison.got[position])
    ]
    wrong = [position for position in comparison.wrong if position in lists]
    found = {}
    for rows in {comparison.want[position].shape[:rank] for position in wrong for rank in (1, 2)}:
        group = [position for position in lists if comparison.want[position].shape[: len(rows)] == rows]
        names = [comparison.names[position] for position in group]
        want, got = (
            [side[position].reshape(int(np.prod(rows[:-1])), rows[-1], -1) for position in group]
            for side in (comparison.want, comparison.got)
        )
        if not 1 < rows[-1] <= _MOST_ROWS:
            continue
        aligned = [each.copy() for each in got]
        for image in range(len(want[0])):
            tables = ([each[image] for each in side] for side in (want, aligned))
            _align(*tables, tolerance=comparison.tolerance, needs_scores=not suppressed.issuperset(names))
        if not Comparison(names, want, aligned, comparison.tolerance).wrong:
            for position in set(group).intersection(wrong):
                found[comparison.names[position]] = "as a set of detections, in another order at near ties"
    return found


def _behind(model: Model, op: str) -> set[str]:
    index = model.graph.index
    return index.downstream(name for node in index.nodes if node.op == op for name in node.outputs if name)


def _are_alike(want: Any, got: Any) -> bool:
    if not isinstance(want, np.ndarray) or not isinstance(got, np.ndarray) or want.dtype.kind not in "biuf":
        return False
    return want.shape == got.shape and want.ndim > 0 and want.size > 0


def _align(want: Sequence[Array], got: Sequence[Array], *, tolerance: Tolerance, needs_scores: bool) -> None:
    """Put the rows of `got` in the order of `want`, as far as near ties between their scores allow that."""
    old, new = (np.hstack([table[:, :_KEY_COLUMNS].astype(np.float64) for table in side]) for side in (want, got))
    rtols = np.hstack([[tolerance.compare(t, t).tolerance] * min(t.shape[1], _KEY_COLUMNS) for t in want])
    allowed = rtols * (np.abs(old) + np.sqrt(np.mean(np.square(old), 0))) + np.finfo(np.float32).tiny
    steps = np.diff(old, axis=0)
    # The scores are the floats that fall from row to row most steadily.
    falls = np.where((steps <= 0).all(0) & (rtols > 0), (steps < 0).sum(0), 0)
    score = int(falls.argmax()) if falls.any() else None
    if score is None and needs_scores:
        return
    count = len(old)
    order = np.full(count, -1)
    is_free = np.ones(count, bool)
    for row in range(count):
        is_near = True if score is None else np.abs(old[:, score] - old[row, score]) <= 2 * allowed[row, score]
        candidates = np.flatnonzero(is_free & is_near)
        distances = (np.abs(new[candidates] - old[row]) / allowed[row]).max(1)
        if candidates.size and distances.min() <= 1:
            order[row] = candidates[distances.argmin()]
            is_free[order[row]] = False
    lost = np.flatnonzero(order < 0)
    order[lost] = np.flatnonzero(is_free)
    gave_way = lost[:0]
    if score is not None and len(lost) <= _CUTOFF_SHARE * count:
        last = old[-1, score]
        gaps = np.maximum(np.abs(old[lost, score] - last), np.abs(new[order[lost], score] - last))
        gave_way = lost[gaps <= 2 * allowed[-1, score]]
    for right, table in zip(want, got, strict=True):
        table[:] = table[order]
        table[gave_way] = right[gave_way]
