"""One model, from its source to a checked result: what the command line and apply_passes share."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from onnx import ModelProto

from onnxfix._check.checker import Checker, require_loadable
from onnxfix._check.diff import Diff
from onnxfix._commands import asking
from onnxfix._commands.used_files import UsedFiles
from onnxfix._evaluate.evaluator import computed_types
from onnxfix._evaluate.verdict import FAILED, unchecked
from onnxfix._files.load import Source, load, require_unchanged
from onnxfix._files.save import save
from onnxfix._graph import schemas
from onnxfix._graph.ir import Model, Node
from onnxfix._inputs.sampler import Sampler
from onnxfix._pipeline.advice import Advice, Remedy, cutting
from onnxfix._pipeline.attempt import Attempt, tolerance_for
from onnxfix._pipeline.blocker_cut import cut_before_blockers
from onnxfix._pipeline.blockers import Trial, dry_run, remaining_blockers, require_valid
from onnxfix._pipeline.contract import Context, built_in
from onnxfix._pipeline.costs import with_costs
from onnxfix._pipeline.edit_contract import EditBlocked
from onnxfix._pipeline.options import Options, PathOption
from onnxfix._pipeline.origin import origins
from onnxfix._pipeline.original import Original
from onnxfix._pipeline.rest import Rest, check_in_a_row, rest_of
from onnxfix._pipeline.runner import run_passes
from onnxfix._pipeline.selection import plan
from onnxfix._report import outputs as report_outputs
from onnxfix._report.cost import Stored, describe_cost
from onnxfix._report.record import Record, describe_remedy
from onnxfix._report.text import blockers_text
from onnxfix._report.usage import short_usage, usage
from onnxfix._rewrite.registry import rules
from onnxfix._runtimes.candidate import Candidate, Expectation
from onnxfix._support import progress
from onnxfix._support.errors import InputError, OnnxFixError, UnsupportedError, VerificationError
from onnxfix._targets import catalogue
from onnxfix._targets.objections import Problem, problems
from onnxfix._targets.target import Target
from onnxfix._targets.use import Use

_SKIPPED = "the check was skipped with --no-verify"


def _require_possible_opset(opset: object, target: Target) -> None:
    if opset is None:
        return
    low = max(target.min_opset, schemas.OLDEST_OPSET)
    if isinstance(opset, bool | float) or opset not in range(low, target.max_opset + 1):
        who = "onnxfix writes" if target.is_specification else f"{target.title} takes"
        raise InputError(f"--opset {opset!r} is not possible: {who} opsets {low} to {target.max_opset}.")


def _notes_on(target: Target) -> list[str]:
    unknown = [name for name in target.prefer if name not in rules().names]
    return [f"{target.title} prefers the rule {name!r}, which does not exist." for name in unknown]


class Job:
    """The repair of one model, from its source to a checked result.

    The constructor raises what is wrong with the options, or makes the file unreadable. The rest has a report.
    """

    def __init__(self, source: Source, options: Options, command: Sequence[str] = ()) -> None:
        """`command` is the command line without its options, if that is how the job was started."""
        self.options = options
        self.command = command
        self.target = catalogue.resolve(options.target)
        _require_possible_opset(options.opset, self.target)
        self._library = built_in()
        self._planned = plan(self._library, options)
        report_outputs.require_possible(options)
        progress.stage("reading the model")
        self.loaded = load(source)
        name = "" if isinstance(source, ModelProto) else os.fspath(source)
        self._source = Stored.loaded(self.loaded, name)
        self.files = UsedFiles(name, self.loaded, self.target, options)
        self.record = Record(name, self.target, self.loaded, self._library.repair_name)
        self._original: Original | None = None
        self._attempted_target = self.target
        self.record.notes += _notes_on(self.target)

    @functools.cached_property
    def repaired(self) -> Model:
        repaired, repairs = self._library.repair(self.loaded)
        if repairs and self._library.repair_name in self.options.skip:
            raise InputError(f"The model is invalid as saved, and the repair pass is skipped: {repairs[0]}.")
        self.record.repairs = repairs
        require_loadable(repaired, self.options.time_limit)
        return repaired

    @property
    def repairs(self) -> list[str]:
        """What it took to make the file valid."""
        return self.record.repairs if self.repaired else []

    @property
    def original(self) -> Original:
        """With --cut-blockers, that of the last attempt."""
        if self._original is None:
            self._original = self._original_for(self.target)
        return self._original

    def _original_for(self, target: Target) -> Original:
        options = self.options
        if options.cut_blockers:
            progress.stage("finding where to cut")
            options = replace(options, cut_at=cut_before_blockers(self.repaired, options, target).ends)
        if self._original and self._original.options.cut_at == options.cut_at:
            return self._original
        return Original(self.repaired, options)

    @property
    def _checker(self) -> Checker | None:
        return None if self.options.no_verify else self.original.checker

    def for_target(self, name: PathOption) -> Job:
        """The same job for another target. The model is neither read nor repaired again."""
        repaired = self.repaired
        job = copy.copy(self)
        job.options = replace(self.options, target=name)
        job.target = catalogue.resolve(name)
        job.record = replace(self.record, target=job.target, notes=_notes_on(job.target))
        job.repaired = repaired
        if self.options.cut_blockers:
            job._original = None
        return job

    def dry_run(self) -> Trial:
        """The passes without their checks, and the blockers that they leave. Raises if the result is invalid."""
        attempt, blockers = dry_run(self._planned, self.original.context(self.target))
        if not blockers:
            require_valid(attempt.model)
        return attempt, blockers

    def advised(self, blockers: list[Problem]) -> list[Problem]:
        """The blockers, each with the options that were found to remove it."""
        advice = self._advice(blockers, self.target)
        return advice.advised if advice else blockers

    def _advice(self, blockers: list[Problem], target: Target, attempt: Attempt | None = None) -> Advice | None:
        return Advice(blockers, self.original, target, attempt) if blockers and self._may_try else None

    @property
    def _may_try(self) -> bool:
        """Whether other options may be tried. A user's function may count on being called once."""
        return not any(planned.is_users for planned in self._planned)

    def execute(self, destination: Path | None = None) -> Model:
        """Repair and check; with a destination, save too. Reports are written whatever the outcome."""
        if destination:
            self.files.require_free(destination)
            self.record.output = os.fspath(destination)
        try:
            return self._execute(destination)
        except OnnxFixError as error:
            self.record.error = error
            self._write_reports()
            error.report = self.record.to_dict()
            raise

    def _execute(self, destination: Path | None) -> Model:
        options = self.options
        record = self.record
        try:
            record.edits = self.original.edits
        except EditBlocked as blocked:
            record.blockers = [blocked.problem]
            raise self._refusal(cutting(self.repaired, options, self.target) if self._may_try else None) from None
        if options.confirm:
            self._attempt_and_confirm()
        else:
            self._check_source()
            if not self.attempt(self.target) and asking.is_wanted(options, self.target):
                self._confirm_if_at_hand()
        self._settle_blockers()
        model = self._attempt.model
        if options.rest is not None:
            record.rest = rest_of(self.original, self._attempt)
            record.rest_path = os.fspath(options.rest)

        def accept(path: Path | None) -> None:
            require_unchanged(self.loaded)
            saved = load(path) if path else model
            self._check_result(saved)
            self._state_cost(Stored.loaded(saved, path, model))
            self._describe_use(model, path)
            if record.rest:
                self._save_rest(record.rest, saved)
            else:
                self._write_reports()

        if destination:
            progress.stage("writing the model")
            weights = save(model, destination, accept)
            if weights and weights.name != f"{destination.name}.data":
                record.notes.append(f"The weights are in {weights}, since the usual name is taken.")
        else:
            accept(None)
        return model

    def _attempt_and_confirm(self) -> None:
        from onnxfix._commands.confirm import confirm, connected  # The runtime layer is slow to import.

        # A runtime that cannot be reached is an error before the work instead of after it.
        with connected(self.options, self.target) as runtime:
            self.target = self.record.target = runtime.target
            _require_possible_opset(self.options.opset, self.target)
            runtime.use = self._use
            self._check_source()
            blockers = self.attempt(self.target)
            if self.options.allow_partial or not blockers:
                self.record.confirmation = confirm(runtime, self)

    def _confirm_if_at_hand(self) -> None:
        why = None
        if asking.is_by_default(self.options, self.target):
            from onnxfix._commands.confirm import confirm_at_hand  # The runtime layer is slow to import.

            self.record.confirmation, why = confirm_at_hand(self)
        if self.record.confirmation is None:
            self.record.unconfirmed = asking.unconfirmed(self.options, self.target, self.command, why)

    def _settle_blockers(self) -> None:
        """Refuse if there are any, with what would help."""
        record = self.record
        advice = self._advice(record.blockers, self._attempted_target, self._attempt)
        if advice:
            record.blockers = advice.advised
        from_runtime = record.confirmation.blockers if record.confirmation else []
        record.blockers = [*record.blockers, *from_runtime]
        if record.blockers and not self.options.allow_partial:
            raise self._refusal(advice.remedy() if advice and not from_runtime else None)

    def _refusal(self, remedy: Remedy | None) -> UnsupportedError:
        if remedy:
            self.record.remedy = describe_remedy(remedy, self.options, self.command)
        notes = self.record.attempt.given_up if self.record.attempt else []
        return UnsupportedError(blockers_text(self.record.to_dict(), notes))

    def _save_rest(self, rest: Rest, first: Model) -> None:
        """It appears just before the first part does, once the two have been checked in a row."""

        def accept(path: Path) -> None:
            rest.verdict = unchecked(_SKIPPED)
            if self._checker:
                progress.stage("checking the two parts in a row")
                rest.verdict = check_in_a_row(first, load(path), rest, self.original, self._attempt)
            if rest.verdict.state == FAILED:
                raise VerificationError(f"The two parts in a row differ from the original: {rest.verdict.reason}.")
            self._write_reports()

        save(rest.model, Path(self.record.rest_path), accept)

    def _check_source(self) -> None:
        if self.options.expected is not None:
            verdict = self.original.check_expected()
            self.record.expected = verdict
            if verdict.state == FAILED:
                raise VerificationError(f"The model does not give the outputs in --expected: {verdict.reason}.")
        elif self.repairs and self._checker:
            with contextlib.suppress(UnsupportedError, VerificationError):  # An invalid file is no baseline.
                require_valid(self.loaded)
                self.record.repair_check = self.original.check_repair(self.loaded)

    def attempt(self, target: Target) -> list[Problem]:
        """Repair the model afresh for this target, with the check. Returns the blockers."""
        if target is not self._attempted_target:
            self._original = self._original_for(target)
        self.record.edits = self.original.edits
        if self._checker:
            self.original.check_edits()
        context = self.original.context(target)
        self._attempted_target = target
        self._attempt = run_passes(self._planned, context, self._checker)
        self.record.attempt = self._attempt
        self.record.blockers = remaining_blockers(self._attempt, context)
        if self.options.allow_partial or not self.record.blockers:
            require_valid(self._attempt.model)
        return self.record.blockers

    def candidate(self) -> Candidate:
        """The result of the last attempt, with the original's samples in the result's terms."""
        original = self.original.model
        attempt = self._attempt
        if self._checker is None:
            samples = Sampler(original, self.original.given).find(lambda feed: [], 0)
            is_known = False
        else:
            samples = self._checker.baseline.samples
            is_random = any(map(schemas.is_random, original.graph.all_nodes()))
            is_known = not self._checker.baseline.obstacle and not is_random
        examples = []
        for sample in samples:
            want = None
            if is_known:
                results = dict(zip(original.graph.output_names, sample.results, strict=True))
                want = attempt.samples.results(results, attempt.model)
            examples.append(Expectation(attempt.samples.feed(sample.feed, attempt.model), want))
        tolerance = tolerance_for(self.options, attempt.caveats).after(computed_types(original))
        return Candidate(attempt.model, examples, replace(tolerance, retyped=True))

    def users_nodes(self) -> dict[Node, Node]:
        """For each node of the last attempt, the original's node that it is or was written for."""
        return origins(self._attempt, self.original.model)

    def dry_repair(self, model: Model, target: Target) -> tuple[Model, list[Problem]]:
        """Run the built-in passes on another model, such as a part of the result, without the check."""
        options = Options(
            opset=self.options.opset,
            skip=self.options.skip,
            allow_op=self.options.allow_op,
            dequantize=self.options.dequantize,
            keep_io=True,
        )
        context = Context(options, target, model)
        attempt, blockers = dry_run(plan(self._library, options), context)
        return attempt.model, blockers

    def _check_result(self, result: Model) -> None:
        checker = self._checker
        if checker is None:
            self.record.whole = unchecked(_SKIPPED)
            return
        progress.stage("checking the whole model")
        samples = self._attempt.samples
        tolerance = tolerance_for(self.options, self._attempt.caveats)
        verdict = checker.check_whole(result, samples.renamed, samples.dropped, tolerance)
        self.record.whole = verdict
        self.record.sample_shapes = [
            {samples.name(name): getattr(value, "shape", ()) for name, value in sample.feed.items()}
            for sample in checker.baseline.samples
        ]
        if verdict.state == FAILED:
            suspects = [each.planned.pass_.name for each in self._attempt.applied if each.planned.is_users]
            after = f" after {', '.join(suspects)}" if suspects else ""
            raise VerificationError(f"The whole model differs from the original{after}: {verdict.reason}.")

    def _state_cost(self, result: Stored) -> None:
        record = self.record
        assert record.whole
        original = Stored(self.original.model) if record.edits else self._source
        record.attempt = with_costs(self._attempt)
        record.cost = describe_cost(original, result, self._attempt.samples, self._checker, record.whole)

    def _use(self) -> Use:
        """How the result of the last attempt is to be built."""
        ranges = {self._attempt.samples.name(name): ends for name, ends in self.original.given.ranges.items()}
        kept = [name for applied in self._attempt.applied for name in applied.outcome.evidence.kept_in_float32]
        return Use(ranges, self.options.fp16 and not self.options.to_fp16, kept)

    def _describe_use(self, model: Model, staged: Path | None) -> None:
        """Which releases take the result, and the command that loads it."""
        record = self.record
        path = record.output or "model.onnx"
        data_files = [each.name for each in staged.parent.iterdir() if each != staged] if staged else []
        use = replace(self._use(), data_files=data_files)
        record.usage = usage(self.target, model, path, use)
        record.short_usage = short_usage(self.target, model, path, use)
        if not record.blockers:
            record.oldest_release = catalogue.oldest_release(
                self.target, lambda release: not any(problems(release, model, self.options.allow_op))
            )

    def _write_reports(self) -> None:
        if self.options.report and self.record.attempt:
            # The report draws an example of each rewrite, also where no check has looked for them.
            for applied in self.record.attempt.applied:
                if not applied.verdicts and not applied.outcome.samples.renamed:
                    applied.regions = Diff(applied.before, applied.outcome.model).regions
        report_outputs.write(self.record, self.options)
