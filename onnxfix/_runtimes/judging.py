"""Whether a runtime gets a model right."""

from __future__ import annotations

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxfix._evaluate.compare import Comparison
from onnxfix._evaluate.evaluator import CannotRun, Evaluator, Feed, RunFailed, computed_types
from onnxfix._evaluate.rounding import is_within_noise, rounded
from onnxfix._evaluate.tolerance import Difference, Tolerance, worst
from onnxfix._graph import dtypes, schemas
from onnxfix._graph.extract import with_outputs
from onnxfix._graph.ir import Model
from onnxfix._pipeline.options import Options
from onnxfix._runtimes import smoke_models, ties, trouble
from onnxfix._runtimes.candidate import Candidate, Expectation
from onnxfix._runtimes.runtime import Answer, Runtime, Symptom
from onnxfix._runtimes.smoke_models import Versions
from onnxfix._support import progress
from onnxfix._support.isolation import Crashed, isolated
from onnxfix._support.wording import counted

_log = logging.getLogger(__name__)

# The largest error of one operation in each type, on the scale of the tolerance.
_ROUNDING_ERRORS = {dtypes.FLOAT: 2e-5, dtypes.FLOAT16: 4e-3, dtypes.BFLOAT16: 3e-2}
_LAST_BITS = 2e-6
# The rows of the image that hold whole numbers, and those that hold noise.
_ROWS = (slice(2), slice(2, None))
# An excused error this many times the tolerance comes from a tipped tie, and could hide a fault.
_TIPPED = 10


@dataclass(frozen=True)
class Judgement:
    """Whether a runtime got a model right."""

    # None where the runtime got the model right, as far as could be seen.
    symptom: Symptom | None
    # The runtime's own words, or how its outputs differ.
    said: str = ""
    has_run: bool = False
    # The largest difference, if outputs were compared.
    difference: Difference | None = None
    # Whether that is past the tolerance, but no more than rounding makes it.
    is_rounding: bool = False
    # The position of the example that gave wrong outputs.
    example: int | None = None


class Judge:
    """Runs models in a runtime, and compares its outputs with the right ones."""

    def __init__(self, runtime: Runtime, options: Options) -> None:
        self.runtime = runtime
        self.seconds = options.time_limit
        self.skipped = options.skip
        # What the progress line says is going on.
        self.activity = "confirming"
        # The type that the runtime computes float32 tensors in; None until that matters.
        self.precision: int | None = None
        # Whether the measuring of that has seen one node computed right.
        self.computes_something = False
        self._tolerance = Tolerance(options.rtol, options.atol, retyped=True)
        # Whether the runtime has got one model both right and wrong, so that each is run several times.
        self.is_unsteady = False
        # The smallest model that the runtime got right, and whether it got the last one right.
        self._control: Candidate | None = None
        self._was_right = False

    def with_right_outputs(self, model: Model, feeds: Sequence[Feed]) -> Candidate | None:
        """The model with the reference's outputs, where it can give any. None if the model is invalid."""
        wants = _in_child(functools.partial(self._reference_outputs, model, feeds))
        if wants is None:
            return None
        examples = [Expectation(feed, want) for feed, want in zip(feeds, wants, strict=True)]
        return Candidate(model, examples, self._tolerance.after(computed_types(model)))

    def _reference_outputs(self, model: Model, feeds: Sequence[Feed]) -> list[list[Any] | None] | None:
        unknown: list[list[Any] | None] = [None] * len(feeds)
        if any(map(schemas.is_random, model.graph.all_nodes())):
            return unknown
        try:
            evaluator = Evaluator(model, self.seconds)
            return [evaluator.run(feed) for feed in feeds]
        except CannotRun:
            return unknown
        except RunFailed:
            return None

    def try_model(self, model: Model, feeds: Sequence[Feed]) -> Judgement | None:
        """None if the model is invalid, so that a refusal would mean nothing."""
        candidate = self.with_right_outputs(model, feeds)
        return self.judge(candidate) if candidate else None

    def judge(self, candidate: Candidate) -> Judgement:
        def once() -> Judgement:
            return self.weigh(candidate, self.run(candidate.model, [example.feed for example in candidate.examples]))

        judgement = trouble.settled(self.runtime.title, once) if self.is_unsteady else once()
        self._was_right = judgement.symptom is None
        if self._was_right and (self._control is None or _size(candidate.model) < _size(self._control.model)):
            self._control = candidate
        return judgement

    def require_again(self, candidate: Candidate, failure: Judgement) -> None:
        """A fault is believed once it has shown again after a right run. Raises Unsteady if it does not."""
        if not self._was_right and self._control and (control := self.judge(self._control)).symptom:
            raise trouble.Inconclusive(
                self.runtime.title, "now fails on a model that it got right before", control.said
            )
        if self.judge(candidate).symptom is None:
            raise trouble.Unsteady(failure)

    def distrust(self) -> None:
        """From now on, one run proves nothing."""
        self.is_unsteady = True
        self._was_right = False
        self._control = None

    def run(self, model: Model, feeds: Sequence[Feed]) -> Answer:
        size = counted(_size(model), "node")
        progress.milestone(f"{self.activity}: run {self.runtime.runs + 1} of {self.runtime.title}, {size}")
        answer = self.runtime.run(model, feeds)
        if _log.isEnabledFor(logging.DEBUG):
            ops = " ".join(node.op for node in model.graph.nodes[-8:])
            outcome = f"{answer.symptom.value}: {answer.said}" if answer.symptom else "accepted"
            _log.debug("run %d, %s at opset %d, ending in %s: %s", self.runtime.runs, size, model.opset, ops, outcome)
        if answer.symptom and trouble.is_of_the_surroundings(answer.said):
            raise trouble.Inconclusive(self.runtime.title, "has trouble with its machine", answer.said)
        return answer

    def weigh(self, candidate: Candidate, answer: Answer) -> Judgement:
        if answer.symptom or answer.results is None:
            return Judgement(answer.symptom, answer.said)
        pairs = zip(candidate.examples, answer.results, strict=True)
        judgements = [self._compare(candidate, example, got) for example, got in pairs]
        self.runtime.placement = answer.placement  # Comparing may have run other models.
        for position, judgement in enumerate(judgements):
            if judgement.symptom:
                _log.debug("  %s", judgement.said)
                return replace(judgement, example=position)
        differences = [judgement.difference for judgement in judgements if judgement.difference]
        is_rounding = any(judgement.is_rounding for judgement in judgements)
        return Judgement(None, "", True, worst(differences) if differences else None, is_rounding)

    def _compare(self, candidate: Candidate, example: Expectation, got: Sequence[Any]) -> Judgement:
        names = candidate.model.graph.output_names
        if len(got) != len(names):
            return Judgement(Symptom.WRONG, f"it gives {counted(len(got), 'output')} instead of {len(names)}", True)
        if example.want is None:
            return Judgement(None, has_run=True)
        for name, want, value in zip(names, example.want, got, strict=True):
            if _is_of_another_kind(want, value):
                return Judgement(Symptom.WRONG, f"output {name!r}: the type is {value.dtype}", True)
        comparison = Comparison(names, example.want, got, self._tolerance_for(candidate))
        if self.precision is None and comparison.wrong:
            # A builder that may use float16 chooses for each layer, so one node shows nothing about the others.
            is_half = self.runtime.permits_float16(candidate.model)
            self.precision = dtypes.FLOAT16 if is_half else self._measured_precision(Versions.of(candidate.model))
            comparison = replace(comparison, tolerance=self._tolerance_for(candidate))
        largest = comparison.largest
        if not comparison.wrong:
            return Judgement(None, "", True, largest if largest.informative else None)
        failure = comparison.failure()
        wrong = Judgement(Symptom.WRONG, failure.reason, True, failure.difference)
        job = functools.partial(is_within_noise, candidate.model, example.feed, comparison, self.seconds)
        is_tipped = largest.error > _TIPPED * largest.tolerance
        if (comparison.tolerance.is_explicit and not is_tipped) or not _in_child(job):
            return wrong
        if is_tipped and self._is_wrong_between_steps(candidate.model, example.feed):
            return wrong
        return Judgement(None, "", True, largest, is_rounding=True)

    def _tolerance_for(self, candidate: Candidate) -> Tolerance:
        return candidate.tolerance.computed_in(self.precision or dtypes.FLOAT)

    def _is_wrong_between_steps(self, model: Model, feed: Feed) -> bool:
        cut, stands_for = ties.cut_before_steps(model)
        positions = ties.ranked_positions(model)
        names = [*stands_for.values(), *positions]
        reached = self.with_right_outputs(with_outputs(model, names), [feed]) if names else None
        if reached is None or reached.examples[0].want is None:
            return False
        values = dict(zip(names, reached.examples[0].want, strict=True))
        precision = self.precision or dtypes.FLOAT
        fed = {new: rounded(values[old], precision) for new, old in stands_for.items()}
        cut = ties.with_fixed_positions(cut, {name: values[name] for name in positions})
        judgement = self.try_model(cut, [{**feed, **fed}])
        return judgement is not None and judgement.symptom is Symptom.WRONG

    def _measured_precision(self, versions: Versions) -> int:
        """A runtime that rounds gets small whole numbers right but for the last bits; one that miscomputes is not."""
        x = smoke_models.image()
        x[:, :, :2] = np.round(x[:, :, :2] * 4)
        for op in ("Conv", "MatMul", "Mul", "Add"):
            candidate = self.with_right_outputs(smoke_models.one_node(op, versions), [{"x": x}])
            assert candidate and candidate.examples[0].want
            want = candidate.examples[0].want[0]
            results = self.run(candidate.model, [{"x": x}]).results
            got = results[0][0] if results and results[0] else None
            if got is None or np.shape(got) != want.shape:
                continue
            whole, noise = (Tolerance(retyped=True).compare(want[:, :, rows], got[:, :, rows]).error for rows in _ROWS)
            if whole <= _LAST_BITS:
                self.computes_something = True
                return next((dtype for dtype, bound in _ROUNDING_ERRORS.items() if noise <= bound), dtypes.FLOAT)
        return dtypes.FLOAT


def _size(model: Model) -> int:
    return sum(1 for _ in model.graph.all_nodes())


def _is_of_another_kind(want: Any, got: Any) -> bool:
    """A runtime may give any array, also text for numbers."""
    if not isinstance(got, np.ndarray) or not isinstance(want, np.ndarray):
        return False
    return got.dtype.kind not in ("U" if want.dtype.kind in "OUS" else "biuf")


def _in_child(job: Any) -> Any:
    """The job's result, or None if the reference itself crashes on it."""
    try:
        return isolated(job)
    except Crashed:
        return None
