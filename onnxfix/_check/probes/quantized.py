"""The one step by which a quantized operator and its spelling in floats may differ."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnxfix._check.diff import Diff
from onnxfix._check.trial import Trial
from onnxfix._evaluate.evaluator import Feed
from onnxfix._graph import op_classes
from onnxfix._graph.dtypes import Array
from onnxfix._graph.extract import fragment
from onnxfix._inputs.capture import runnable

ONE_STEP = "within one quantization step"
# In steps: how near to a half a value must lie to count as a tie.
_NEAR_TIE = 2e-3
# Kernels that use tables miss a few other values too. A wrong way of rounding would miss half.
_MISSED_SHARE = 0.05
_MISSED_COUNT = 2


def spells_quantized(diff: Diff) -> bool:
    """Whether a change leaves fewer quantized operators than it found."""
    old = sum(op_classes.is_quantized(node) for region in diff.regions for node in region.old)
    new = sum(op_classes.is_quantized(node) for region in diff.regions for node in region.new)
    return new < old


class QuantizedResults:
    """The results of a region that quantized operators computed before the rewrite."""

    def __init__(self, trial: Trial, seconds: float | None) -> None:
        self._trial = trial
        self._seconds = seconds
        self._names = {node.result for node in trial.region.old if op_classes.is_quantized(node)}
        # Whether some probe needed the step.
        self.stepped = False

    def within_one_step(self, feed: Feed, want: list[Any], got: list[Any]) -> list[Any]:
        """The new results, with the old ones in place of those that are within the step."""
        settled = list(got)
        for index, (old_name, new_name) in enumerate(self._trial.region.pairs):
            if old_name in self._names and self._is_within(feed, new_name, want[index], got[index]):
                settled[index] = want[index]
                self.stepped = True
        return settled

    def _is_within(self, feed: Feed, name: str, want: Array, got: Array) -> bool:
        if want.shape != got.shape or want.dtype != got.dtype or want.dtype.kind not in "iu":
            return False
        steps = np.abs(want.astype(np.int64) - got.astype(np.int64))
        if steps.max(initial=0) != 1:
            return False
        missed = np.count_nonzero((steps > 0) & ~self._ties(feed, name, want.shape))
        return bool(missed <= max(_MISSED_COUNT, _MISSED_SHARE * want.size))

    def _ties(self, feed: Feed, name: str, shape: tuple[int, ...]) -> Array:
        """Where the float that the new nodes round lies at a half."""
        trial = self._trial
        last = next((node for node in trial.new.nodes if node.result == name), None)
        if last is None or last.op != "QuantizeLinear":
            return np.zeros(shape, bool)
        part = fragment(trial.diff.after, trial.new.nodes, last.inputs[:2], trial.new.constants)
        value, scale = runnable(trial.diff.after, part, feed, self._seconds).run(feed)
        if scale.size != 1:
            return np.zeros(shape, bool)
        return np.asarray(np.abs(value.astype(np.float64) / scale.item() % 1 - 0.5) < _NEAR_TIE)
