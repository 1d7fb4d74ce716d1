"""Run the planned passes, hold each to its contract, check what it changed, and undo what fails."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from onnxfix._check.checker import Checker
from onnxfix._check.diff import Diff, Region
from onnxfix._check.examination import Change
from onnxfix._evaluate.evaluator import is_plugin
from onnxfix._evaluate.verdict import FAILED, UNCHECKED, Verdict
from onnxfix._graph.edits import rename_clear
from onnxfix._graph.invariants import broken_invariant
from onnxfix._graph.ir import Model
from onnxfix._inputs.specification import InputSpec
from onnxfix._pipeline.attempt import Applied, Attempt, tolerance_for
from onnxfix._pipeline.batch_checks import check_batched, freed_batch
from onnxfix._pipeline.contract import Context, Outcome, Pass
from onnxfix._pipeline.edit_checks import WAYS_TO_CHECK, require_evidence
from onnxfix._pipeline.interface import Interface, changes_between
from onnxfix._pipeline.overridable import as_initializers, as_inputs
from onnxfix._pipeline.selection import Planned
from onnxfix._support import progress
from onnxfix._support.errors import VerificationError

_UNDO_ROUNDS = 6
_log = logging.getLogger("onnxfix")


def run_passes(planned: Sequence[Planned], context: Context, checker: Checker | None) -> Attempt:
    return _Runner(planned, context, checker, _used_up(planned, context)).run()


def _used_up(planned: Sequence[Planned], context: Context) -> list[str]:
    """Of the initializers that must stay overridable, those that the passes would not leave so."""
    built_in = [each for each in planned if not each.is_users]
    found: list[str] = []
    while len(found) < len(context.overridable):
        attempt = _Runner(built_in, context, None, found).run()
        listed = {port.name for port in attempt.model.listed_weights if port.name in attempt.model.graph.constants}
        lost = [name for name in context.overridable if name not in listed]
        if not lost:
            break
        found += lost
    return found


def _stretches(planned: Sequence[Planned]) -> Iterator[list[Planned]]:
    """Built-in passes share one check, so that a large model is run as seldom as possible."""
    stretch: list[Planned] = []
    for each in planned:
        if stretch and (each.pass_.foreign or stretch[-1].pass_.foreign):
            yield stretch
            stretch = []
        stretch.append(each)
    if stretch:
        yield stretch


@dataclass(frozen=True)
class _Failure:
    applied: Applied
    region: Region
    verdict: Verdict

    @property
    def name(self) -> str:
        return self.applied.part_of(self.region).name

    @property
    def place(self) -> str:
        nodes = self.region.old or self.region.new
        return f"{nodes[-1].op} {nodes[-1].label!r}" if nodes else repr(self.region.pairs[0][0])

    @property
    def message(self) -> str:
        if self.verdict.state is UNCHECKED:
            return f"The pass {self.name} cannot be checked at {self.place}: {self.verdict.reason}. {WAYS_TO_CHECK}"
        message = f"The pass {self.name} changes the results at {self.place}: {self.verdict.reason}."
        way_out = self.verdict.way_out
        if way_out and self.applied.planned.is_users:
            setting = f'{self.name}.exact_for = ["{way_out.name.lower()}"]'
            message += f" If the pass is meant only for {way_out.value}, set {setting}."
        return message


class _Runner:
    """Models are immutable, so undoing is running again without what failed."""

    def __init__(
        self, planned: Sequence[Planned], context: Context, checker: Checker | None, shown_as_inputs: Sequence[str]
    ) -> None:
        self.attempt = Attempt(context.original)
        self._planned = planned
        self._shown_as_inputs = shown_as_inputs
        self._context = context
        self._checker = checker
        self._last_uses = {each.pass_: each for each in planned}
        self._skipped = set(context.options.skip)
        self._left_out: set[Pass] = set()
        self._undone: dict[str, dict[str, str]] = {}

    def run(self) -> Attempt:
        for stretch in _stretches(self._planned):
            self._run_until_right(stretch)
        return self.attempt

    def _run_until_right(self, stretch: Sequence[Planned]) -> None:
        start = len(self.attempt.applied)
        for rounds_left in reversed(range(_UNDO_ROUNDS)):
            del self.attempt.applied[start:]
            for planned in stretch:
                self._apply(planned)
            failures = self._failures(self.attempt.applied[start:])
            if not failures:
                self._check_freed_batch(self.attempt.applied[start:])
                _require_own_checks(
                    self.attempt.applied[start:], self._checker is not None and not self.attempt.blockers
                )
                return
            first = failures[0]
            if first.applied.planned.is_users or not rounds_left:
                raise VerificationError(first.message)
            self._undo([failure for failure in failures if failure.applied is first.applied])

    def _apply(self, planned: Planned) -> None:
        if planned.pass_ in self._left_out:
            return
        progress.stage(planned.pass_.name)
        model = self.attempt.model
        context = replace(
            self._context,
            chosen=planned.chosen,
            allowed=Interface.KEEP if self._context.options.keep_io else planned.pass_.changes,
            skipped=frozenset(self._skipped),
            undone=self._undone,
            samples=self.attempt.samples,
        )
        outcome = planned.pass_.run(as_inputs(model, self._shown_as_inputs), context)
        if outcome is None:
            return
        outcome = replace(outcome, model=as_initializers(outcome.model, self._shown_as_inputs, context.original))
        _require_contract(planned.pass_, model, outcome, context)
        if planned is not self._last_uses[planned.pass_]:
            outcome = replace(outcome, blockers=())  # Its later use may remove them.
        applied = Applied(planned, model, outcome, context.samples.then(outcome.samples))
        self.attempt.applied.append(applied)
        for part in applied.parts:
            if part.summary:
                _log.debug("%s: %s", part.name, part.summary)

    def _failures(self, stretch: Sequence[Applied]) -> list[_Failure]:
        is_refused = self.attempt.blockers and not self._context.options.allow_partial
        if self._checker is None or is_refused:
            return []
        stretch = [applied for applied in stretch if applied.outcome.evidence.verdict is None]
        failures = self._check(stretch, self._checker, coarse=False)
        if failures and stretch[0].planned.pass_.foreign:
            return self._check(stretch, self._checker, coarse=True)
        return failures

    def _check(self, stretch: Sequence[Applied], checker: Checker, coarse: bool) -> list[_Failure]:
        progress.stage("checking the passes")
        changes = [self._change(applied, coarse) for applied in stretch]
        for applied, change in zip(stretch, changes, strict=True):
            applied.regions = change.diff.regions
            applied.verdicts = []
        if not any(applied.regions for applied in stretch):
            return []
        failures = []
        for applied, verdicts in zip(stretch, checker.check_regions(changes), strict=True):
            applied.verdicts = verdicts
            for region, verdict in zip(applied.regions, verdicts, strict=True):
                if verdict.state is FAILED or (verdict.state is UNCHECKED and not _meets_a_plugin(applied, region)):
                    failures.append(_Failure(applied, region, verdict))
        return failures

    def _change(self, applied: Applied, coarse: bool) -> Change:
        diff = Diff(_renamed(applied), applied.outcome.model, coarse)
        tolerance = tolerance_for(self._context.options, applied.caveats)
        return Change(diff, tolerance, applied.samples.renamed, applied.caveats.conditions)

    def _check_freed_batch(self, stretch: Sequence[Applied]) -> None:
        """The original's samples all have the old batch, so they cannot show whether a new one works."""
        options = self._context.options
        for applied in stretch:
            if self._checker is None or not applied.planned.is_users:
                continue
            before = _renamed(applied)
            after = applied.outcome.model
            batched = freed_batch(before, after)
            if batched is None:
                continue
            given = InputSpec(applied.samples.feed(self._context.original_feeds()[0], before))
            tolerance = tolerance_for(options, applied.caveats)
            verdict = check_batched(before, after, batched, given, tolerance, options.time_limit)
            if verdict.state == FAILED:
                raise VerificationError(
                    f"The pass {applied.planned.pass_.name} makes the batch dynamic, but with another batch "
                    f"{verdict.reason}. The option dynamic_batch changes the constants too."
                )
            require_evidence(verdict, f"The dynamic batch of the pass {applied.planned.pass_.name}", before)

    def _undo(self, failures: Sequence[_Failure]) -> None:
        """At the failing nodes if the pass can go round them, else the part that failed, else the whole pass."""
        failed = failures[0].applied.planned.pass_
        earlier = {tensor: set(names) for tensor, names in self._undone.items()}
        was_skipped = set(self._skipped)
        for failure in failures:
            name = failure.name
            tensors = [node.result for node in failure.region.old]
            is_new = any(name not in earlier.get(tensor, ()) for tensor in tensors)
            if failed.avoids_failures and is_new:
                for tensor in tensors:
                    self._undone.setdefault(tensor, {})[name] = failure.verdict.reason
            elif name != failed.name and name not in was_skipped:
                self._skipped.add(name)
            else:
                self._left_out.add(failed)
            extent = " there" if failed.avoids_failures and is_new else ""
            self.attempt.undone.append(
                f"{name} failed its check at {failure.place} and was undone{extent}: {failure.verdict.reason}."
            )


def _renamed(applied: Applied) -> Model:
    """The model before a pass, with the names that it gave."""
    renamed = applied.outcome.samples.renamed
    if not renamed:
        return applied.before
    return applied.before.with_graph(rename_clear(applied.before.graph, renamed)[0])


def _meets_a_plugin(applied: Applied, region: Region) -> bool:
    """Whether the region holds an operator that nothing here can run, or gets its inputs from one."""
    for model, nodes in ((applied.before, region.old), (applied.outcome.model, region.new)):
        index = model.graph.index
        plugins = (node for node in index.nodes if is_plugin(node, model))
        behind = index.downstream(name for node in plugins for name in node.outputs if name)
        owners = [owner for owner, _ in region.scope]
        inner = [each for node in nodes for body in node.bodies.values() for each in body.all_nodes()]
        if any(node.result in behind for node in (*owners, *nodes, *inner)):
            return True
    return False


def _require_own_checks(stretch: Sequence[Applied], needs_evidence: bool) -> None:
    for applied in stretch:
        verdict = applied.outcome.evidence.verdict
        if verdict and verdict.state == FAILED and not applied.outcome.blockers:
            raise VerificationError(f"The pass {applied.planned.pass_.name} changes the results: {verdict.reason}.")
        if verdict and needs_evidence:
            require_evidence(verdict, f"The pass {applied.planned.pass_.name}", applied.before)


def _require_contract(ran: Pass, before: Model, outcome: Outcome, context: Context) -> None:
    after = outcome.model
    if after.graph is before.graph and after.opset == before.opset:
        return
    if broken := broken_invariant(after):
        raise VerificationError(f"The pass {ran.name} leaves an invalid model: {broken}.")
    for change, words in changes_between(before.graph, after.graph, outcome.samples):
        if change not in ran.changes:
            raise VerificationError(f"The pass {ran.name} {words}, so the model no longer computes what it did.")
        if not context.allows(change):
            raise VerificationError(f"The pass {ran.name} {words}, which --keep-io forbids.")
