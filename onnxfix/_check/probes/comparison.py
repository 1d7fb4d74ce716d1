"""Run a region's old and new nodes on one probe, and judge the difference."""

from __future__ import annotations

import contextlib
import enum
import functools
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxfix._check import valid_inputs
from onnxfix._check.probes.edge_values import data_inputs
from onnxfix._check.probes.probe import Probe, ProbeKind
from onnxfix._check.probes.quantized import QuantizedResults
from onnxfix._check.probes.undefined import without_undefined
from onnxfix._check.probes.weights import with_weights_computed
from onnxfix._check.trial import Trial
from onnxfix._evaluate.arbiter import NEAR_FLOAT64, Arbiter
from onnxfix._evaluate.compare import Comparison
from onnxfix._evaluate.crashes import CrashLog
from onnxfix._evaluate.evaluator import REFERENCE, Evaluator, Feed, RunFailed
from onnxfix._evaluate.rounding import WITHIN_ROUNDING, Sensitivity, nudged
from onnxfix._evaluate.tolerance import Difference, Tolerance, example_of
from onnxfix._graph import dtypes, op_classes
from onnxfix._graph.caveats import Condition
from onnxfix._inputs.capture import as_model

# The share of the tolerance that is allowed as an absolute error: in float32, a few roundings of a number near 1.
_ROUNDING_FLOOR = 0.01
_LARGEST_EPSILON = 0.01
# Sums over an axis of this length collect so much more rounding.
_LONG_AXIS = 500
_LONG_AXIS_SLACK = 10


class Agreement(enum.Enum):
    """How the two sides of a region did on one probe."""

    AGREES = enum.auto()
    DIFFERS = enum.auto()
    # The original does not take the probe, or the rewrite states that it is not exact there.
    LEFT_OUT = enum.auto()
    # They differ, by no more than rounding moves the original, or than that is off itself.
    UNSTABLE = enum.auto()
    # They differ, at sizes that the model cannot give the region.
    UNREACHABLE = enum.auto()


@dataclass(frozen=True)
class ProbeOutcome:
    """The result of one probe, with the difference or the reason."""

    result: Agreement
    difference: Difference | None = None
    reason: str = ""
    way_out: Condition | None = None


def _is_beyond_float32(value: Any) -> bool:
    if not isinstance(value, np.ndarray) or value.dtype != np.float64:
        return False
    return bool((np.abs(value[np.isfinite(value)]) > np.finfo(np.float32).max).any())


class NewSideInvalid(Exception):
    """The new nodes do not load, although the old ones do."""


class RegionComparison:
    """The two sides of a region, loaded and ready for probes. `feed` shows the types and ranks to come."""

    def __init__(
        self,
        trial: Trial,
        feed: Feed,
        tolerance: Tolerance,
        conditions: Collection[Condition],
        crashes: CrashLog,
        seconds: float | None,
    ) -> None:
        self.trial = trial
        self.seconds = seconds
        self.conditions = conditions
        self._crashes = crashes
        self._is_narrowed = dtypes.FLOAT in tolerance.through
        types = (trial.facts[name].dtype for node in trial.region.old for name in (*node.outputs, *node.inputs[:1]))
        self._tolerance = tolerance.after(types)
        old = as_model(trial.diff.before, trial.old, feed)
        self._old = Evaluator(with_weights_computed(old, seconds), seconds)
        # Inference can find a length after the rewrite that it could not before, and the probes still vary it.
        varied = {name for name in trial.inputs if trial.facts[name].static_shape is None}
        new = as_model(trial.diff.after, trial.new, feed, varied)
        try:
            self._new = Evaluator(with_weights_computed(new, seconds), seconds)
        except RunFailed as error:
            raise NewSideInvalid(f"the new nodes do not load: {error}") from None
        self.evaluators = frozenset({self._old.name, self._new.name})
        self.quantized = QuantizedResults(trial, seconds)
        self._arbiter = Arbiter(old, new, seconds)
        # The results that no probe has shown to be right yet. One that can hold no value needs none.
        shapes = (trial.facts[name].shape or () for name in trial.old.output_names)
        self.unproven = {position for position, shape in enumerate(shapes) if 0 not in shape}
        self.has_agreed = False

    def judge(self, probe: Probe) -> ProbeOutcome:
        if probe.kind.is_of_sizes and not self._has_defined_sizes(probe):
            return ProbeOutcome(Agreement.LEFT_OUT)
        try:
            want = self._run(self._old, probe)
        except RunFailed as error:
            return ProbeOutcome(Agreement.LEFT_OUT, reason=str(error))
        if not probe.meets(self.conditions, want) or self._is_taken_by_accident(probe, want):
            return ProbeOutcome(Agreement.LEFT_OUT)
        if self._is_narrowed and probe.kind is not ProbeKind.REAL and any(map(_is_beyond_float32, want)):
            return ProbeOutcome(Agreement.LEFT_OUT)
        try:
            got = self._run(self._new, probe)
        except RunFailed as error:
            return ProbeOutcome(Agreement.DIFFERS, reason=f"the new nodes fail to run: {error}")
        comparison = Comparison(self.trial.old.output_names, want, got, self._tolerance_for(probe))
        if comparison.wrong:
            got = self.quantized.within_one_step(probe.feed, want, got)
            got = [without_undefined(self.trial, probe.kind, a, b) for a, b in zip(want, got, strict=True)]
            comparison = replace(comparison, got=got)
        difference = comparison.largest
        excuse = self._rounding_excuse(probe, comparison) if comparison.wrong else ""
        if excuse or not comparison.wrong:
            self.has_agreed = True
            self.unproven -= {i for i, each in enumerate(comparison.differences) if each.informative}
            return (
                ProbeOutcome(Agreement.UNSTABLE, reason=excuse)
                if excuse
                else ProbeOutcome(Agreement.AGREES, difference)
            )
        index = comparison.wrong[0]
        example = "" if probe.kind is ProbeKind.REAL else example_of(want[index], got[index])
        return ProbeOutcome(Agreement.DIFFERS, difference, f"{difference}{example}")

    def _has_defined_sizes(self, probe: Probe) -> bool:
        nodes = self.trial.old_nodes
        if probe.kind is ProbeKind.EMPTY and any(
            valid_inputs.is_undefined_if_empty(node, self.trial.facts) for node in nodes
        ):
            return False
        shapes = {name: getattr(value, "shape", None) for name, value in probe.feed.items()}
        return all(valid_inputs.takes_shapes(node, [shapes.get(name) for name in node.inputs]) for node in nodes)

    def _is_taken_by_accident(self, probe: Probe, want: list[Any]) -> bool:
        """The reference evaluator tests no sizes: where onnxruntime would refuse them, it returns nothing."""
        if self._old.name != REFERENCE or not probe.kind.is_of_sizes:
            return False
        return probe.kind is ProbeKind.EMPTY or any(np.size(value) == 0 for value in want)

    def _run(self, side: Evaluator, probe: Probe) -> list[Any]:
        risk: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if probe.kind is not ProbeKind.REAL:
            graph = self.trial.old if side is self._old else self.trial.new
            shapes = [getattr(probe.feed[name], "shape", None) for name in graph.free_names]
            risk = self._crashes.risking(f"{side is self._old} {graph.output_names} {probe.kind} {shapes}")
        with risk:
            return side.run(probe.feed)

    def _tolerance_for(self, probe: Probe) -> Tolerance:
        """Where the right result is 0, rounding is no small share of it, so an absolute error is allowed too."""
        kind = probe.kind
        if kind in (ProbeKind.REAL, ProbeKind.NOISE) or (kind is ProbeKind.TINY and not self._is_absolutely_precise):
            return self._tolerance
        tolerance = replace(self._tolerance, floor=_ROUNDING_FLOOR)
        data = [probe.feed[name] for name in data_inputs(self.trial.domains)]
        if kind is ProbeKind.SIZES and any(size > _LONG_AXIS for value in data for size in value.shape):
            return replace(tolerance, slack=_LONG_AXIS_SLACK)
        if kind is ProbeKind.LARGE and len(data) > 1 and self._is_absolutely_precise and self._is_elementwise:
            # One input may multiply the absolute error that another one's gate has.
            largest = max(float(np.abs(value).max(initial=1)) for value in data)
            return replace(tolerance, floor=_ROUNDING_FLOOR * largest)
        return tolerance

    @property
    def _is_elementwise(self) -> bool:
        return all(node.op in op_classes.ELEMENTWISE for node in self.trial.new.all_nodes())

    @functools.cached_property
    def _is_absolutely_precise(self) -> bool:
        """Whether tiny inputs pass through numbers near 1, and lose their last digits there."""
        if any(node.op in op_classes.PRECISE_NEAR_ZERO for node in self.trial.old_nodes):
            return False
        sums = [node for node in self.trial.old_nodes if node.op in ("Add", "Sub")]
        terms = [self.trial.facts[name].tensor for node in sums for name in node.inputs]
        if any(term and term.size == 1 and abs(term.array.item()) > _LARGEST_EPSILON for term in terms):
            return True
        return not self.trial.ops.isdisjoint(op_classes.ABSOLUTELY_PRECISE)

    def _may_be_rounding(self, kind: ProbeKind) -> bool:
        if kind is ProbeKind.REAL:
            return not self._tolerance.is_explicit
        # Moving a tie by its last digit would excuse whatever a step function makes of it.
        return not (kind.is_exact and any(map(op_classes.is_step, self.trial.old_nodes)))

    def _rounding_excuse(self, probe: Probe, comparison: Comparison) -> str:
        if not self._may_be_rounding(probe.kind):
            return ""
        if self._is_rounding(probe, comparison):
            return WITHIN_ROUNDING
        with contextlib.suppress(RunFailed), self._crashes.risking(f"float64 {comparison.names} {probe.kind}"):
            excused = self._arbiter.excused(probe.feed, probe.feed, comparison, probe.kind is ProbeKind.LARGE)
            if excused == set(comparison.wrong):
                return NEAR_FLOAT64
            # Two evaluators round differently, which says nothing about the nodes.
            if self._old.name != self._new.name and self._arbiter.agree(probe.feed, comparison):
                return "in float64"
        return ""

    def _is_rounding(self, probe: Probe, comparison: Comparison) -> bool:
        data = data_inputs(self.trial.domains)

        def run_nudged(rng: np.random.Generator) -> list[Any]:
            feed = {name: nudged(value, rng) if name in data else value for name, value in probe.feed.items()}
            return self._run(self._old, Probe(probe.kind, feed))

        return Sensitivity.measured(comparison, run_nudged).explains_the_difference
