"""Apply the float16 rewrites. Each must be legal for the target, and leave the float32 values as they were."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from onnxfix._toolkit.graph import Model
from onnxfix._toolkit.numbers import Range, Ranges, Tolerance
from onnxfix._toolkit.passes import Context, Goal, legalize
from onnxfix._toolkit.simulator import Extremes, Measurement, Simulator
from onnxfix._toolkit.targets import problems

from . import overflows
from .analysis import Mitigation, RangeAnalysis, with_rewrites
from .hazards import Hazard
from .indices import index_computations, index_hazard

# How many times larger than measured a square or an exponential is taken to become.
_MARGIN_ON_DATA = 4
_MARGIN_ON_NOISE = 16
# Each costs a run of the model.
_MOST_TRIES = 5


class Mitigator:
    """Applies mitigations. It holds the model so far, what was measured on it, and the hazards that were cured."""

    def __init__(self, model: Model, context: Context, simulator: Simulator, extremes: Extremes) -> None:
        self._context = context
        self._simulator = simulator
        self.cured: list[Hazard] = []
        self._adopt(model, simulator.measure(model), Ranges())
        self.first_error = self.measured.error
        usual = self.measured.ranges
        # The others would only cost time in each later run.
        telling = [
            extreme
            for extreme in ([] if self.measured.obstacle else extremes.far(usual))
            if _out_of_range(RangeAnalysis(model, extreme.ranges, 1), self.analysis)
        ]
        self.assumptions = list(dict.fromkeys(words for extreme in telling for words in extreme.assumptions))
        self.at_extremes = replace(extremes.simulator, feeds=[extreme.feed for extreme in telling])
        self._adopt(model, self.measured, functools.reduce(Ranges.joined, (each.ranges for each in telling), Ranges()))

    def _adopt(self, model: Model, measured: Measurement, far: Ranges) -> None:
        margin = _MARGIN_ON_NOISE if self._context.options.input_data is None else _MARGIN_ON_DATA
        self.measured = measured
        self.analysis = RangeAnalysis(model, measured.ranges, margin, far)

    def apply(self, proposed: Iterable[Mitigation]) -> None:
        rewrites = _without_overlaps(proposed)
        for _ in range(_MOST_TRIES):
            if not rewrites:
                return
            model, wrong = self._legal(rewrites)
            if not wrong:
                measured = self._simulator.measure(model)
                wrong = self._changing(rewrites, measured)
                if not wrong:
                    far = self.at_extremes.ranges(model) if self.at_extremes.feeds else Ranges()
                    if far is None:
                        return
                    self._adopt(model, measured, far)
                    self.cured += [hazard for rewrite in rewrites for hazard in rewrite.hazards]
                    return
            rewrites = [rewrite for rewrite in rewrites if rewrite not in wrong]

    def _legal(self, rewrites: list[Mitigation]) -> tuple[Model, list[Mitigation]]:
        """The rewritten model in the target's terms, and the rewrites that the target does not take."""
        context = self._context
        before = self.analysis.model
        allowed = (*context.options.allow_op, *(f"{f.domain}.{f.name}" for f in before.header.functions))
        goal = Goal(before.opset, context.target, allowed, skipped=context.skipped, undone=context.undone)
        result = legalize(with_rewrites(before, rewrites), goal)
        blocked = {problem.tensor for problem in result.blockers}
        if blocked:
            blocked -= {problem.tensor for problem in problems(context.target, before, allowed)}
        if result.uniform and not blocked:
            return result.model, []
        refused = [
            rewrite
            for rewrite in rewrites
            if any(node.result in blocked for nodes in rewrite.nodes.values() for node in nodes)
        ]
        return before, refused or rewrites

    def _changing(self, rewrites: list[Mitigation], after: Measurement) -> list[Mitigation]:
        """The rewrite behind the first tensor that changed, since the later ones may only follow from it."""
        if after.obstacle and not self.measured.obstacle:
            return rewrites
        expected = {name for rewrite in rewrites for name in rewrite.changed}
        for name, old in self.measured.ranges.items():
            if name in after.ranges and name not in expected and _differ(old, after.ranges[name]):
                return [rewrite for rewrite in rewrites if name in rewrite.nodes or name in rewrite.results]
        return []


def _out_of_range(far: RangeAnalysis, usual: RangeAnalysis) -> bool:
    """Whether something passes float16's limits at extreme inputs, and goes further than on the samples."""
    indices = (nodes for nodes in index_computations(far) if index_hazard(nodes, far) != index_hazard(nodes, usual))
    return (
        any(far.ranges.peak(name) > usual.ranges.peak(name) for name in overflows.overflowing(far))
        or any(overflows.inner_peak(node, far) > overflows.inner_peak(node, usual) for node in overflows.long_sums(far))
        or any(indices)
    )


def _differ(old: Range, new: Range) -> bool:
    extremes = [np.array([each.least, each.most], np.float32) for each in (old, new)]
    tolerance = Tolerance()
    return (
        old.has_nan != new.has_nan
        or tolerance.compare(*extremes).exceeded
        or tolerance.compare(old.excerpt, new.excerpt).exceeded
    )


def _without_overlaps(rewrites: Iterable[Mitigation]) -> list[Mitigation]:
    taken: set[str] = set()
    chosen = []
    for rewrite in rewrites:
        if taken.isdisjoint(rewrite.nodes):
            taken.update(rewrite.nodes)
            chosen.append(rewrite)
    return chosen
