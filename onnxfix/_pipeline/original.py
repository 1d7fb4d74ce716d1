"""The model that the passes start from and are checked against: the repaired file, with the user's edits."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from onnxfix._check.checker import Checker
from onnxfix._check.diff import Diff
from onnxfix._evaluate.evaluator import has_plugins
from onnxfix._evaluate.verdict import FAILED, PASSED, UNCHECKED, Verdict
from onnxfix._files.arrays import by_port, read_arrays
from onnxfix._graph import schemas
from onnxfix._graph.dtypes import Array
from onnxfix._graph.extract import front_of
from onnxfix._graph.facts import Fact, shapes_clash
from onnxfix._graph.ir import Model
from onnxfix._graph.symbolic import Shape
from onnxfix._inputs.specification import InputSpec
from onnxfix._pipeline import edit_checks
from onnxfix._pipeline.attempt import tolerance_for
from onnxfix._pipeline.batch_checks import check_batched
from onnxfix._pipeline.contract import Context, Feeds, built_in
from onnxfix._pipeline.edit_checks import Reference
from onnxfix._pipeline.edit_contract import Batched, Edit, EditContext, Edited, Excerpt, Specialized
from onnxfix._pipeline.input_specs import given_for, read_given
from onnxfix._pipeline.options import Options
from onnxfix._pipeline.overridable import OVERRIDING_IR_VERSION, deciding_outputs
from onnxfix._support import progress
from onnxfix._support.errors import InputError, UnsupportedError, VerificationError
from onnxfix._targets.target import Target


@dataclass
class AppliedEdit:
    """An edit that did something, with its check."""

    name: str
    before: Model
    edited: Edited
    # None until it is checked, and where the check of the whole model covers it.
    verdict: Verdict | None = None


def _declarations(model: Model) -> list[tuple[str, int, Shape | None]]:
    ports = (*model.graph.inputs, *model.graph.outputs, *model.graph.hints.values())
    return [(port.name, port.fact.dtype, port.fact.shape) for port in ports]


class Original:
    """The model that the passes start from and are checked against: the repaired one, after the edits."""

    def __init__(self, repaired: Model, options: Options) -> None:
        self.options = options
        self.repaired = repaired
        self.model = repaired
        self.edits: list[AppliedEdit] = []
        waiting = []
        for edit in built_in().edits:
            try:
                self._apply(edit)
            except (InputError, UnsupportedError):
                if not edit.may_wait:
                    raise
                waiting.append(edit)
        for edit in waiting:
            self._apply(edit)
        self._asked = read_given(options, repaired, self.model)
        self.given = given_for(self.model, self._asked)

    def _apply(self, edit: Edit) -> None:
        if edited := edit.run(self.model, EditContext(self.options, self._measure)):
            self.edits.append(AppliedEdit(edit.name, self.model, edited))
            self.model = edited.model

    def _measure(self, model: Model, names: Sequence[str]) -> Mapping[str, Fact]:
        try:
            given = given_for(model, read_given(self.options, self.repaired, model))
        except InputError:
            given = InputSpec()  # It may be meant for the model that the edit is about to make.
        return edit_checks.measure(model, names, given, self.options.time_limit)

    def context(self, target: Target) -> Context:
        pinned = frozenset(name for applied in self.edits for name in applied.edited.pinned)
        overridable: tuple[str, ...] = ()
        if self.model.ir_version >= OVERRIDING_IR_VERSION:
            listed = tuple(port.name for port in self.model.listed_weights)
            overridable = listed if self.options.keep_io else deciding_outputs(self.model)
        real = frozenset(self.given.data)
        return Context(self.options, target, self.model, self.feeds, pinned, self.given.ranges, overridable, real)

    @functools.cached_property
    def checker(self) -> Checker:
        return Checker(self.model, given_for(self.model, self._with_inner_values), self.options.time_limit)

    def feeds(self) -> Feeds:
        return [sample.feed for sample in self.checker.baseline.samples]

    @property
    def cut(self) -> AppliedEdit | None:
        return next((each for each in self.edits if isinstance(each.edited.relation, Excerpt)), None)

    @functools.cached_property
    def uncut(self) -> Reference:
        """The tensors at both ends of the cut model, and the old outputs, from runs of the model before the cut."""
        assert self.cut
        before = self.cut.before
        graph = self.cut.edited.model.graph
        names = [*graph.input_names, *graph.output_names, *before.graph.output_names]
        return edit_checks.reference(before, names, given_for(before, self._asked), self.options.time_limit)

    @functools.cached_property
    def _with_inner_values(self) -> InputSpec:
        """A tensor that has become an input is best tried with the values that it had."""
        if self.cut is None:
            return self._asked
        before = self.cut.before
        inputs = self.cut.edited.model.graph.input_names
        inner = [name for name in inputs if name not in before.graph.input_names]
        asked = self._asked
        if not inner or not {*asked.data, *asked.shapes, *asked.ranges, *asked.values}.isdisjoint(inner):
            return asked
        known = self.uncut
        if known.obstacle:
            front = front_of(before, inputs)
            known = edit_checks.reference(front, inputs, given_for(front, self._asked), self.options.time_limit)
        if known.obstacle:
            return self._asked
        return replace(self._asked, data={name: known.samples[0][name] for name in inputs})

    def check_edits(self) -> None:
        for applied in self.edits:
            if applied.verdict is not None:
                continue
            progress.stage(f"checking {applied.name}")
            match applied.edited.relation:
                case Excerpt():
                    applied.verdict = self._check_cut(applied)
                case Specialized(values):
                    applied.verdict = self._check_at(values, applied)
                case Batched() as relation:
                    applied.verdict = self._check_batch(relation, applied)
            if applied.verdict:
                edit_checks.require_evidence(applied.verdict, f"The edit {applied.name}", applied.before)

    def _check_against(self, model: Model, known: Reference) -> Verdict:
        return edit_checks.check_against(model, known, tolerance_for(self.options), self.options.time_limit)

    def _check_cut(self, applied: AppliedEdit) -> Verdict:
        verdict = self._check_against(applied.edited.model, self.uncut)
        if verdict.state == FAILED:
            raise VerificationError(f"The cut model differs from the original: {verdict.reason}.")
        # What is cut off is often what does not run.
        is_open = verdict.state is UNCHECKED and not has_plugins(applied.before)
        if is_open and not Diff(applied.before, applied.edited.model).regions:
            return Verdict(PASSED, "by its nodes, which are the original's")
        return verdict

    def _check_at(self, values: Mapping[str, Array], applied: AppliedEdit) -> Verdict:
        before, after = applied.before, applied.edited.model
        given = given_for(before, replace(self._asked, data={**self._asked.data, **values}))
        names = [*after.graph.input_names, *before.graph.output_names]
        verdict = self._check_against(after, edit_checks.reference(before, names, given, self.options.time_limit))
        if verdict.state == FAILED:
            raise VerificationError(f"With --fix-value, the model differs from the original: {verdict.reason}.")
        return verdict

    def _check_batch(self, relation: Batched, applied: AppliedEdit) -> Verdict:
        is_after_cut = self.cut is not None and self.edits.index(self.cut) < self.edits.index(applied)
        given = self._with_inner_values if is_after_cut else self._asked
        tolerance, seconds = tolerance_for(self.options), self.options.time_limit
        verdict = check_batched(applied.before, applied.edited.model, relation, given, tolerance, seconds)
        if verdict.state == FAILED:
            raise UnsupportedError(
                "The batch cannot be changed: the model mixes its samples, or depends on their number. "
                f"With another batch, against the original run sample by sample, {verdict.reason}. "
                "End the model before the place with --cut-at, or keep its batch."
            )
        return verdict

    def check_repair(self, saved: Model) -> Verdict | None:
        """A valid file that runs is the baseline of its repair. None if it does not run, or gives other results."""
        if _declarations(saved) != _declarations(self.repaired):
            return None  # The evaluator ignores declarations, so it would not run the file as it is.
        if not all(node.domain or schemas.of(node) for node in saved.graph.nodes):
            return None  # Nor one with a retired operator, for which it changes the opset.
        given = given_for(self.repaired, self._asked)
        known = edit_checks.reference(self.repaired, saved.graph.output_names, given, self.options.time_limit)
        verdict = self._check_against(saved, known)
        return verdict if verdict.state is PASSED else None

    def check_expected(self) -> Verdict:
        arrays = read_arrays(self.options.expected, "--expected")
        model = self.repaired if self._is_for_unedited(arrays) else self.model
        expected = by_port(arrays, model.graph.output_names, "output")
        given = given_for(model, self._asked)
        if missing := [name for name in model.graph.input_names if name not in given.data]:
            raise InputError(f"--expected needs every input in --input-data, and {missing[0]!r} is not there.")
        checker = self.checker if model is self.model else Checker(model, given, self.options.time_limit)
        return checker.check_expected(expected, tolerance_for(self.options))

    def _is_for_unedited(self, expected: Collection[str]) -> bool:
        """Whether the given inputs fit the model as it was read, and no output has a name that only an edit made."""
        graph = self.repaired.graph
        data = self._asked.data
        fits = all(
            port.name in data and not shapes_clash(data[port.name].shape, port.fact.shape) for port in graph.inputs
        )
        new_outputs = set(self.model.graph.output_names) - set(graph.output_names)
        return fits and new_outputs.isdisjoint(expected)
