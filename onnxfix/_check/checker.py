"""Check the passes of one run against the original. Everything that runs a model happens in a child process."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxfix._check.diff import Diff
from onnxfix._check.examination import CAPTURE_BYTES, INT8_ACTIVATIONS, Change, Examination, Inputs
from onnxfix._check.probes.quantized import ONE_STEP, spells_quantized
from onnxfix._check.whole import ModelPair
from onnxfix._evaluate.compare import UNINFORMATIVE, Comparison
from onnxfix._evaluate.crashes import CrashLog, guarded
from onnxfix._evaluate.evaluator import (
    ONNXRUNTIME,
    CannotRun,
    Evaluator,
    Feed,
    RunFailed,
    computed_types,
    has_plugins,
    quantizes_activations,
)
from onnxfix._evaluate.tolerance import Tolerance
from onnxfix._evaluate.verdict import FAILED, PASSED, UNCHECKED, Verdict, unchecked
from onnxfix._graph.edits import rename_clear
from onnxfix._graph.extract import with_outputs
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Model
from onnxfix._inputs.capture import without_plugins
from onnxfix._inputs.sampler import Sample, Sampler
from onnxfix._inputs.shapes import Shapes
from onnxfix._inputs.specification import InputSpec
from onnxfix._support.errors import InputError, VerificationError
from onnxfix._support.limits import SINGLE_FILE_BYTES


@dataclass
class _Baseline:
    samples: list[Sample]
    evaluator: str = ""
    # Why the original cannot be run whole, if it cannot.
    obstacle: str = ""
    # The CPU time of each sample, if onnxruntime ran it.
    seconds: tuple[float, ...] = ()


def _invalid(error: RunFailed) -> InputError:
    return InputError(f"The model is invalid, and onnxfix has no repair for this. onnxruntime: {error}")


def require_loadable(model: Model, seconds: float | None) -> None:
    """Where inference objects to a node, onnxruntime decides: it runs some models that inference refuses."""

    def load() -> None:
        try:
            Evaluator(model, seconds)
        except CannotRun:
            pass
        except RunFailed as error:
            raise _invalid(error) from None

    if facts_of(model).errors:
        guarded(load, "the original")


class Checker:
    """Checks the passes of one run against the original, region by region and as a whole."""

    def __init__(self, original: Model, given: InputSpec, seconds: float | None) -> None:
        given.validate(original.graph.inputs)
        self.original = original
        self._given = given
        self._seconds = seconds
        self._baseline: _Baseline | None = None
        self._crashes = CrashLog()
        # The last change that spelled quantized operators in floats, which may move each result by one step.
        self._requantized: Change | None = None

    @property
    def baseline(self) -> _Baseline:
        if self._baseline is None:
            self._baseline = guarded(lambda: self._run_original([])[0], "the original")
        return self._baseline

    @functools.cached_property
    def _sampler(self) -> Sampler:
        return Sampler(self.original, self._given)

    def check_regions(self, changes: Sequence[Change]) -> list[list[Verdict]]:
        """A verdict for each region of each change."""
        self._baseline, verdicts = self._crashes.guarded(
            lambda: self._examine(changes, searches_edges=True), "the passes"
        )
        for change, found in zip(changes, verdicts, strict=True):
            if spells_quantized(change.diff) and all(verdict.state is not FAILED for verdict in found):
                self._requantized = change
        return verdicts

    def check_whole(
        self, result: Model, renamed: Mapping[str, str], dropped: Mapping[str, Any], tolerance: Tolerance
    ) -> Verdict:
        baseline = self.baseline
        if baseline.obstacle and has_plugins(self.original):
            return unchecked(baseline.obstacle)

        @functools.cache
        def parts_agree() -> bool:
            original = self.original.with_graph(rename_clear(self.original.graph, renamed)[0])
            # A user's pass may keep the name of an inner tensor and change its value.
            changes = (Change(Diff(original, result, coarse), tolerance, renamed) for coarse in (False, True))
            examined = (self._examine([change], searches_edges=False)[1][0] for change in changes)
            return any(all(verdict.state is not FAILED for verdict in verdicts) for verdicts in examined)

        def check() -> Verdict:
            if baseline.obstacle:
                reason = f"part by part, since the whole cannot be run: {baseline.obstacle}"
                return Verdict(PASSED, reason) if parts_agree() else Verdict(FAILED, "a part of it differs")
            overall = tolerance.after(computed_types(self.original))
            pair = ModelPair(self.original, result, renamed, overall, self._seconds, parts_agree)
            verdict = pair.check(baseline.samples, dropped)
            # Near ties at each quantized operator are what the pass itself has stated.
            if (verdict.state is not PASSED or verdict.reason) and self._requantized:
                verdict = self._against_requantized(self._requantized, pair, dropped)
            if verdict.reason == UNINFORMATIVE and parts_agree():
                return replace(verdict, state=PASSED, reason="part by part, since the outputs were empty or all NaN")
            if verdict.state is UNCHECKED and not has_plugins(result):
                return replace(verdict, state=FAILED)
            return self._with_hints_taken(verdict, pair) if verdict.state is PASSED else verdict

        verdict = guarded(check, "the result")
        return replace(verdict, evaluators=verdict.evaluators | {baseline.evaluator})

    def _with_hints_taken(self, verdict: Verdict, pair: ModelPair) -> Verdict:
        """A result that no longer rounds activations to int8 is more exact than the original. This says by how much."""
        sides = (pair.first, pair.second)
        before, after = (sum(map(quantizes_activations, side.graph.all_nodes())) for side in sides)
        if after >= before:
            return verdict
        if max(side.graph.weight_bytes for side in sides) > SINGLE_FILE_BYTES // 2:
            return replace(verdict, reason=INT8_ACTIVATIONS)
        feed = self.baseline.samples[0].feed
        first, second = (Evaluator(side, self._seconds, takes_hints=True) for side in sides)
        want = pair.translated(first.outputs(feed))
        largest = Comparison.by_name(want, second.outputs(pair.translated(feed)), pair.tolerance).largest
        if not largest.exceeded:
            return verdict
        moved = largest.detail or f"an error of {largest.error:.2g}"
        return replace(verdict, reason=f"{INT8_ACTIVATIONS} ({moved})")

    def _against_requantized(self, change: Change, pair: ModelPair, dropped: Mapping[str, Any]) -> Verdict:
        """One step in an early layer spreads through the rest, so the model after that change is the measure."""
        model = change.diff.after
        evaluator = Evaluator(model, self._seconds)
        feeds = [_renamed(sample.feed, change.renamed) for sample in self.baseline.samples]
        samples = [Sample(feed, evaluator.run(feed)) for feed in feeds]
        since = {change.renamed.get(old, old): new for old, new in pair.renamed.items()}
        verdict = ModelPair(model, pair.second, since, pair.tolerance, self._seconds).check(samples, dropped)
        return (
            replace(verdict, reason=f"{ONE_STEP} for each quantized operator") if verdict.state is PASSED else verdict
        )

    def check_expected(self, expected: Mapping[str, Any], tolerance: Tolerance) -> Verdict:
        """The original, as repaired, against outputs that came from elsewhere."""
        baseline = self.baseline
        if baseline.obstacle:
            return unchecked(baseline.obstacle)
        tolerance = replace(tolerance, retyped=True).after(computed_types(self.original))
        got = dict(zip(self.original.graph.output_names, baseline.samples[0].results, strict=True))
        comparison = Comparison.by_name({name: np.asarray(want) for name, want in expected.items()}, got, tolerance)
        largest = comparison.largest
        evaluators = frozenset({baseline.evaluator})
        if comparison.wrong:
            return replace(comparison.failure(), evaluators=evaluators)
        return Verdict(PASSED, "", largest, evaluators) if largest.informative else unchecked("the outputs are empty")

    def _run_original(self, extra: Sequence[str]) -> tuple[_Baseline, list[dict[str, Any]]]:
        """Find the samples. The same runs capture the `extra` tensors, which saves a run of a large model."""
        outputs = self.original.graph.output_names
        stand_in = without_plugins(self.original)
        is_stand_in = stand_in is not self.original
        taken: dict[int, float] = {}

        def run(feed: Feed) -> list[Any]:
            results = evaluator.run(feed)
            taken[id(feed)] = evaluator.run_seconds
            return results

        try:
            evaluator = Evaluator(with_outputs(stand_in, [*outputs, *extra]), self._seconds)
            found = self._sampler.find(run, len(outputs))
        except (CannotRun, RunFailed, InputError, VerificationError) as error:
            if not is_stand_in and isinstance(error, RunFailed):
                raise _invalid(error) from None
            if not is_stand_in and not isinstance(error, CannotRun):
                raise
            unrun = self._sampler.find(lambda feed: [], 0)
            return _Baseline(unrun, obstacle=self._obstacle() or str(error)), [dict(sample.feed) for sample in unrun]
        known = [dict(zip([*outputs, *extra], sample.results, strict=True)) | dict(sample.feed) for sample in found]
        samples = [Sample(sample.feed, sample.results[: len(outputs)]) for sample in found]
        seconds = tuple(taken[id(sample.feed)] for sample in found if evaluator.name == ONNXRUNTIME)
        return _Baseline(samples, evaluator.name, self._obstacle() if is_stand_in else "", seconds), known

    def _obstacle(self) -> str:
        """Why the original does not load, if it does not."""
        try:
            Evaluator(self.original, self._seconds)
        except (CannotRun, RunFailed) as error:
            return str(error)
        return ""

    def _examine(self, changes: Sequence[Change], searches_edges: bool) -> tuple[_Baseline, list[list[Verdict]]]:
        examinations = [Examination(change, self._crashes, self._seconds, searches_edges) for change in changes]
        if self._baseline is None:
            baseline, known = self._run_original(self._worth_capturing(examinations))
        else:
            baseline = self._baseline
            known = [dict(sample.feed) for sample in baseline.samples]
        verdicts = []
        for examination in examinations:
            renamed = examination.change.renamed
            feeds = [_renamed(sample.feed, renamed) for sample in baseline.samples]
            for values, feed in zip(known, feeds, strict=True):
                values.update(feed)
            resized = functools.partial(self._resized, baseline.samples[0].feed, renamed)
            verdicts.append(examination.verdicts(Inputs(feeds, resized), known))
        return baseline, verdicts

    def _resized(self, feed: Feed, renamed: Mapping[str, str], shapes: Shapes) -> Feed | None:
        resized = self._sampler.resized(feed, {name: shapes[renamed.get(name, name)] for name in feed})
        return None if resized is None else _renamed(resized, renamed)

    def _worth_capturing(self, examinations: Sequence[Examination]) -> list[str]:
        if sum(trial.input_bytes for each in examinations for trial in each.distinct) > CAPTURE_BYTES:
            return []
        wanted = {name for each in examinations for name in each.needs()} - set(self.original.graph.output_names)
        return [name for node in self.original.graph.nodes for name in node.outputs if name in wanted]


def _renamed(feed: Feed, names: Mapping[str, str]) -> Feed:
    return {names.get(name, name): value for name, value in feed.items()}
