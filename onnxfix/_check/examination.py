"""Check the regions of one change: each distinct one on real values and noise, and each distinct form at its edges."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxfix._check.diff import Diff
from onnxfix._check.probes import edge_values
from onnxfix._check.probes.comparison import Agreement, NewSideInvalid, ProbeOutcome, RegionComparison
from onnxfix._check.probes.edge_values import Recipe
from onnxfix._check.probes.filling import filled
from onnxfix._check.probes.probe import Probe, ProbeKind
from onnxfix._check.probes.quantized import ONE_STEP
from onnxfix._check.probes.reachable_sizes import ReachableSizes, shares_sizes
from onnxfix._check.probes.search import EdgeCaseSearch
from onnxfix._check.trial import Trial
from onnxfix._evaluate.crashes import CrashLog
from onnxfix._evaluate.evaluator import CannotRun, Feed, RunFailed, quantizes_activations
from onnxfix._evaluate.tolerance import Difference, Tolerance, worst
from onnxfix._evaluate.verdict import FAILED, PASSED, UNCHECKED, Verdict, unchecked
from onnxfix._graph.caveats import Condition
from onnxfix._graph.ir import Scope
from onnxfix._inputs.capture import Capture, noise
from onnxfix._inputs.shapes import Shapes

INT8_ACTIVATIONS = "but for the original's rounding of activations to int8"
# How much of the tensors between nodes to hold at once.
CAPTURE_BYTES = 1 << 28
# As a key of `Change.conditions`: for every node.
EVERY_NODE = ""
# Unit noise hides a dropped epsilon and a missing upper bound. Large inputs get the other scales on a small copy.
_FURTHER_SCALES = (1e-3, 30.0)
_FURTHER_MEANS = (0.5, 10.0, -10.0, 300.0)
_SMALL_BYTES = 1 << 16
# A quantized model has a form for each scale. After so many, the rest are probed only at their own constants.
_FORMS_OF_A_FAMILY = 4


@dataclass(frozen=True)
class Change:
    """What one pass did to a model, with the terms on which it is checked."""

    diff: Diff
    tolerance: Tolerance
    # The name, at this point, of each input of the original that was renamed.
    renamed: Mapping[str, str]
    # By the output of a rewritten node: the conditions under which its rewrite is exact.
    conditions: Mapping[str, Collection[Condition]] = field(default_factory=dict)


@dataclass(frozen=True)
class Inputs:
    """The model's inputs, under the names that they have in a change."""

    samples: Sequence[Feed]
    # Makes inputs of other shapes, or None for shapes that the user has ruled out.
    feed_in: Callable[[Shapes], Feed | None]


class Examination:
    """The check of one change's regions."""

    def __init__(self, change: Change, crashes: CrashLog, seconds: float | None, searches_edges: bool) -> None:
        self.change = change
        self._crashes = crashes
        self._seconds = seconds
        self._trials = [Trial(change.diff, region) for region in change.diff.regions]
        # Of rewrites that are the same to the last constant and size, the first stands for the rest.
        first: dict[Hashable, Trial] = {}
        for trial in self._trials:
            first.setdefault(self._case(trial), trial)
        self.distinct = list(first.values())
        self._searches = self._search_for_each_form() if searches_edges else {}

    def _conditions(self, trial: Trial) -> frozenset[Condition]:
        stated = self.change.conditions
        if not stated:
            return frozenset()
        names = [EVERY_NODE, *(name for node in trial.old_nodes for name in node.outputs)]
        return frozenset(condition for name in names for condition in stated.get(name, ()))

    def _case(self, trial: Trial) -> Hashable:
        return trial.key, self._conditions(trial)

    def _form(self, trial: Trial) -> Hashable:
        return trial.form, self._conditions(trial)

    def _search_for_each_form(self) -> dict[Trial, Callable[[EdgeCaseSearch], ProbeOutcome | None]]:
        """The cheapest region of a form stands for it."""
        cheapest: dict[Hashable, Trial] = {}
        for trial in sorted(self.distinct, key=lambda trial: trial.input_bytes + trial.weight_bytes):
            cheapest.setdefault(self._form(trial), trial)
        searches_edges: dict[Trial, Callable[[EdgeCaseSearch], ProbeOutcome | None]] = {}
        counts: collections.Counter[Hashable] = collections.Counter()
        for trial in cheapest.values():
            family = (trial.family, self._conditions(trial))
            counts[family] += 1
            is_early = counts[family] <= _FORMS_OF_A_FAMILY
            searches_edges[trial] = (
                EdgeCaseSearch.first_difference if is_early else EdgeCaseSearch.first_difference_at_constants
            )
        return searches_edges

    def needs(self) -> set[str]:
        """The tensors of the main graph that the trials start from."""
        capture = Capture(self.change.diff.before, {}, self._seconds)
        return {name for trial in self.distinct for name in capture.outer_needs(trial.region.scope, trial.needs)}

    def verdicts(self, inputs: Inputs, known: Sequence[Mapping[str, Any]]) -> list[Verdict]:
        """One for each region. `known` has, for each sample, the tensors whose values are at hand."""
        by_case: dict[Hashable, Verdict] = {}
        by_form: dict[Hashable, Verdict] = {}
        for trial, captured in self._with_real_inputs(known):
            verdict, failure_at_edge = self._examine(trial, captured, inputs)
            by_case[self._case(trial)] = verdict
            if failure_at_edge:
                by_form[self._form(trial)] = failure_at_edge
        for trial in self.distinct if by_form else ():
            by_case[self._case(trial)] = by_form.get(self._form(trial), by_case[self._case(trial)])
        return [by_case[self._case(trial)] for trial in self._trials]

    def _with_real_inputs(self, known: Sequence[Mapping[str, Any]]) -> Iterator[tuple[Trial, list[dict[str, Any]]]]:
        for batch in _batches(self.distinct):
            captures = [Capture(self.change.diff.before, dict(values), self._seconds) for values in known]
            by_scope: dict[Scope, list[Trial]] = collections.defaultdict(list)
            for trial in batch:
                by_scope[trial.region.scope].append(trial)
            for capture in captures:
                capture.values((), {n for t in batch for n in capture.outer_needs(t.region.scope, t.needs)})
            for scope, group in by_scope.items():
                together = [capture.values(scope, {name for t in group for name in t.needs}) for capture in captures]
                for trial in group:
                    # An untaken branch may fail halfway on this sample, and still reach this region.
                    if scope and not all(name in feed for feed in together for name in trial.needs):
                        yield trial, [capture.values(scope, trial.needs) for capture in captures]
                    else:
                        yield trial, together

    def _examine(self, trial: Trial, captured: Sequence[Feed], inputs: Inputs) -> tuple[Verdict, Verdict | None]:
        """The region's verdict on ordinary inputs, and its form's if that fails at an edge."""
        feeds = _complete(trial, captured)
        if not feeds:
            return unchecked("its inputs could be neither computed nor made up"), None
        trial.learn_types(feeds[0])
        conditions = self._conditions(trial)
        try:
            comparison = RegionComparison(
                trial, feeds[0], self.change.tolerance, conditions, self._crashes, self._seconds
            )
            feeds = [*filled(comparison, feeds), *feeds]
            verdict = _on_ordinary_inputs(comparison, feeds)
        except NewSideInvalid as error:
            return Verdict(FAILED, str(error)), None
        except (CannotRun, RunFailed) as error:
            return _without_evidence(trial, str(error)), None
        search = self._searches.get(trial)
        if verdict.state is UNCHECKED and self._searches:
            search = EdgeCaseSearch.first_difference  # Other values or sizes may give results.
        if verdict.state is FAILED or search is None:
            return verdict, None
        reach = ReachableSizes(comparison, inputs.samples, inputs.feed_in, self._crashes)
        if finding := search(EdgeCaseSearch(comparison, feeds, reach.confirms, shares_sizes(trial.diff.before))):
            return verdict, Verdict(FAILED, finding.reason, finding.difference, comparison.evaluators, finding.way_out)
        if verdict.state is PASSED:
            return verdict, None
        if comparison.unproven or not comparison.has_agreed:
            return _without_evidence(trial, verdict.reason, comparison.has_agreed), None
        return Verdict(PASSED, "on edge values and other sizes", evaluators=comparison.evaluators), None


def _without_evidence(trial: Trial, reason: str, has_agreed: bool = False) -> Verdict:
    """Unchecked, unless no input could have shown more."""
    if has_agreed and all(0 in (trial.facts[name].shape or ()) for name in trial.inputs):
        return Verdict(PASSED, "on the only values that it can have")
    index = trial.diff.before.graph.index
    if trial.region.scope and any(
        node.result in trial.facts.errors for node in index.upstream(trial.old.output_names) if not node.bodies
    ):
        return Verdict(PASSED, "in a branch that the original cannot run")
    return unchecked(reason)


def _batches(trials: Sequence[Trial]) -> list[list[Trial]]:
    batches: list[list[Trial]] = []
    held = 0
    for trial in trials:
        held += trial.input_bytes
        if not batches or held >= CAPTURE_BYTES:
            batches.append([])
            held = trial.input_bytes
        batches[-1].append(trial)
    return batches


def _complete(trial: Trial, captured: Sequence[Feed]) -> list[Feed]:
    """The samples that reach the region, or else one with noise for what is missing."""
    feeds = [feed for feed in captured if all(name in feed for name in trial.inputs)]
    if feeds:
        return [{name: feed[name] for name in trial.needs if name in feed} for feed in feeds]
    feed = {name: captured[0][name] if name in captured[0] else noise(trial.facts[name]) for name in trial.inputs}
    return [] if any(value is None for value in feed.values()) else [feed]


def _ordinary_probes(comparison: RegionComparison, feeds: Sequence[Feed]) -> Iterator[Probe]:
    trial = comparison.trial
    rng = np.random.default_rng(0)
    data = edge_values.data_inputs(trial.domains)
    for feed in feeds:
        yield Probe(ProbeKind.REAL, feed)
        if not data:
            continue
        scales = [1.0]
        if feed is feeds[0] and (comparison.unproven or trial.input_bytes + trial.weight_bytes <= _SMALL_BYTES):
            scales += _FURTHER_SCALES
        for scale in scales:
            yield Recipe(ProbeKind.NOISE, edge_values.scaled_noise(scale), data).probe(feed, trial.domains, rng)
    # A threshold or a logarithm may let nothing through that is centred on zero.
    for mean in _FURTHER_MEANS:
        if data and comparison.unproven:
            yield Recipe(ProbeKind.NOISE, edge_values.scaled_noise(abs(mean) / 4, mean), data).probe(
                feeds[0], trial.domains, rng
            )


def _on_ordinary_inputs(comparison: RegionComparison, feeds: Sequence[Feed]) -> Verdict:
    agreed: list[Difference] = []
    excuse = ""
    refusal = ""
    for probe in _ordinary_probes(comparison, feeds):
        finding = comparison.judge(probe)
        if finding.result is Agreement.DIFFERS:
            return Verdict(FAILED, finding.reason, finding.difference, comparison.evaluators)
        if finding.result is Agreement.UNSTABLE:
            excuse = finding.reason
        elif finding.difference:
            agreed.append(finding.difference)
        else:
            refusal = finding.reason or refusal
    if not comparison.has_agreed:
        return unchecked(f"the original nodes do not run on any probe: {refusal}")
    if comparison.unproven:
        return unchecked("the results were empty or all NaN")
    largest = worst(agreed)
    reason = "" if largest.informative else excuse
    if comparison.quantized.stepped:
        reason = ONE_STEP
    if sum(map(quantizes_activations, comparison.trial.old_nodes)) > sum(
        map(quantizes_activations, comparison.trial.new.all_nodes())
    ):
        reason = INT8_ACTIVATIONS
    return Verdict(PASSED, reason, largest if agreed else None, comparison.evaluators)
