"""--confirm: run the result in the real runtime, learn from each failure, repair again, until the runtime agrees."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from onnxfix._diagnosis.fallbacks import unexpected_fallbacks
from onnxfix._diagnosis.file_faults import RunsNothing
from onnxfix._diagnosis.learning import Learner
from onnxfix._diagnosis.trait import phrase
from onnxfix._graph import dtypes
from onnxfix._graph.ir import Model, Node
from onnxfix._inputs.sampler import shape_flags
from onnxfix._pipeline.options import Options
from onnxfix._report.confirmation import Confirmation, Fault
from onnxfix._report.faults import VERBS
from onnxfix._runtimes import at_hand
from onnxfix._runtimes.candidate import Candidate
from onnxfix._runtimes.judging import Judge, Judgement
from onnxfix._runtimes.placed import Placed
from onnxfix._runtimes.runtime import Runtime, Symptom, connect
from onnxfix._runtimes.target_files import heading, require_target_file, settings_for
from onnxfix._runtimes.trouble import STEADY_RUNS, Inconclusive, Unsteady
from onnxfix._support.errors import InputError
from onnxfix._targets import writing
from onnxfix._targets.objections import Problem
from onnxfix._targets.target import Target

# A rewrite for one fallback may end in another that the target did not know of.
_PLACEMENT_ROUNDS = 4


class Repairer(Protocol):
    """What confirming needs from the repair that it belongs to."""

    options: Options
    target: Target

    def attempt(self, target: Target) -> list[Problem]:
        """Repair the model afresh for this target, with the check. Returns the blockers."""

    def candidate(self) -> Candidate:
        """The result of the last attempt."""

    def users_nodes(self) -> dict[Node, Node]:
        """For each node of the last attempt, the original's node that it is or was written for."""

    def dry_repair(self, model: Model, target: Target) -> tuple[Model, list[Problem]]:
        """Run the built-in passes on another model, such as a part of the result, without the check."""


@contextlib.contextmanager
def connected(options: Options, target: Target) -> Iterator[Runtime]:
    if options.learn is not None:
        if options.no_retry:
            raise InputError("--learn needs the search that --no-retry leaves out. Leave one out.")
        require_target_file("--learn", Path(options.learn))
    with connect(target, options) as runtime:
        yield runtime


def confirm_at_hand(repairer: Repairer) -> tuple[Confirmation | None, str | None]:
    """Confirm in a runtime that nobody asked for. Gives what was found, or else why the runtime cannot start."""
    target = repairer.target
    with contextlib.ExitStack() as stack:
        try:
            runtime = stack.enter_context(connect(target, repairer.options))
        except InputError as error:
            return None, str(error)
        if not at_hand.is_targets_release(target, runtime.release):
            return None, f"{runtime.title} is installed, which is not the release of {target.title}."
        try:
            return confirm(runtime, repairer), None
        except RunsNothing as error:
            return None, str(error)
        except InputError as error:
            raise InputError(f"{error} With --no-confirm, the runtime is not asked.") from None


def confirm(runtime: Runtime, repairer: Repairer) -> Confirmation:
    judge = Judge(runtime, repairer.options)
    try:
        return _confirm_with(judge, repairer)
    except Unsteady as unsteady:
        doubted = unsteady.failure
    # Whatever was concluded from single runs may be chance, so it starts afresh.
    judge.distrust()
    repairer.attempt(repairer.target)
    try:
        confirmation = _confirm_with(judge, repairer)
    except Unsteady as unsteady:
        raise Inconclusive(runtime.title, "answers differently from run to run", unsteady.failure.said) from None
    if doubted.symptom is Symptom.WRONG and confirmation.accepted and not confirmation.faults:
        raise Inconclusive(runtime.title, "gave wrong outputs that did not show again", doubted.said)
    if confirmation.accepted:
        confirmation.text += f". Since a failure came and went, it had to do so {STEADY_RUNS} times in a row"
    return confirmation


def _confirm_with(judge: Judge, repairer: Repairer) -> Confirmation:
    options = repairer.options
    learner = Learner(judge, repairer.target, repairer.dry_repair, is_stored=options.learn is not None)
    origins: dict[Node, Node] = {}
    try:
        judgement, blockers = _try_until_right(judge, learner, repairer, origins)
        placed = None if judgement.symptom else judge.runtime.placement
        learner.settle_doubts()
        if placed and not options.no_retry:
            judgement, placed = _learn_placement(judge, learner, repairer, judgement, placed)
    except (Unsteady, Inconclusive):
        raise
    except BaseException:
        # What took minutes to find must not be lost to Ctrl-C or a dropped connection.
        for key in (key for fault in learner.doubted for key in fault.settings):
            learner.learned.settings.pop(key, None)
        if learner.learned.settings or learner.learned.rows():
            _write_learned(learner, judge.runtime, repairer)
        raise
    confirmation = _described(judge, judgement)
    confirmation.faults = list(_faults(learner, blockers, origins))
    confirmation.placed = placed
    confirmation.learned = _write_learned(learner, judge.runtime, repairer)
    if judgement.symptom and not blockers:
        confirmation.blockers = _unexplained(confirmation.text, learner, repairer)
    return confirmation


def _try_until_right(
    judge: Judge, learner: Learner, repairer: Repairer, origins: dict[Node, Node]
) -> tuple[Judgement, list[Problem]]:
    """The runtime's last judgement, and the blockers that its faults have led to.

    `origins` gets the user's node for each node of the models that failed.
    """
    while True:
        candidate = repairer.candidate()
        judge.activity = "confirming"
        judgement = judge.judge(candidate)
        if judgement.symptom is None:
            return judgement, []
        if repairer.options.no_retry:
            # A runtime that runs nothing at all has not refused this model.
            if judgement.symptom is not Symptom.WRONG:
                learner.prober.working_stamps(candidate.model)
            return judgement, []
        is_new = learner.learn(candidate, judgement)
        # The search for further faults goes on in this attempt's model, after other attempts have replaced it.
        origins.update(repairer.users_nodes())
        blockers = repairer.attempt(learner.learned.target()) if is_new else []
        while blockers and learner.learn_the_rest():
            blockers = repairer.attempt(learner.learned.target())
        if not is_new:
            judge.require_again(candidate, judgement)
        if blockers or not is_new:
            return judgement, blockers


def _learn_placement(
    judge: Judge, learner: Learner, repairer: Repairer, judgement: Judgement, placed: Placed
) -> tuple[Judgement, Placed]:
    """Repair again for each unexpected fallback. The model is right already, so a result that is not is given up."""
    learned = learner.learned
    judge.activity = "confirming the placement"
    for _ in range(_PLACEMENT_ROUNDS):
        before = repairer.candidate().model
        rows = unexpected_fallbacks(learned.target(), before, placed, judge.runtime.title)
        if not rows:
            break
        earlier = learned.target()
        learned.fallbacks += rows
        blockers = repairer.attempt(learned.target())
        candidate = repairer.candidate()
        if _outline(candidate.model) == _outline(before):
            break
        again = None if blockers else judge.judge(candidate)
        now = judge.runtime.placement
        if again is None or again.symptom or now is None or now.count > placed.count:
            for row in rows:
                row["rewrite"] = False
            repairer.attempt(earlier)
            break
        judgement = again
        placed = now
    return judgement, placed


def _outline(model: Model) -> object:
    return model.opset, [(node.kind, node.inputs, node.outputs) for node in model.graph.all_nodes()]


def _write_learned(learner: Learner, runtime: Runtime, repairer: Repairer) -> str | None:
    options = repairer.options
    if options.learn is None:
        return None
    path = Path(options.learn)
    settings = settings_for(path, repairer.target, options, runtime) | learner.learned.settings
    writing.write(path, settings, learner.learned.rows(), heading(runtime, "--learn"))
    return os.fspath(path)


def _described(judge: Judge, judgement: Judgement) -> Confirmation:
    runtime = judge.runtime
    difference = judgement.difference
    error = difference.error if difference and math.isfinite(difference.error) else None
    text = f"{runtime.title} {_outcome(judge, judgement)}"
    is_accepted = judgement.symptom is None
    return Confirmation(is_accepted, text, runtime.title, runtime.runs, judgement.has_run, bool(difference), error)


def _outcome(judge: Judge, judgement: Judgement) -> str:
    adapter = judge.runtime.adapter
    if judgement.symptom is Symptom.WRONG:
        return f"runs it, but gives other outputs: {judgement.said}"
    if judgement.symptom:
        return f"{VERBS[judgement.symptom.value]} the model: {judgement.said}"
    if not judgement.has_run:
        return f"{adapter.BUILT}, which was not run, so its outputs were not compared"
    difference = judgement.difference
    if difference is None:
        return f"{adapter.RAN}; its outputs were not compared, for want of right ones that would prove anything"
    if judgement.is_rounding:
        agreement = "differ from the original's only as far as rounding or a near tie can move them"
    elif difference.tolerance:
        agreement = (
            f"match the original's, with an error of {difference.error:.2g} of {difference.tolerance:.2g} allowed"
        )
    else:
        agreement = "equal the original's"
    is_coarse = judge.precision not in (None, dtypes.FLOAT)
    precision = f" in {dtypes.name(judge.precision or dtypes.FLOAT)}" if is_coarse else ""
    return f"{adapter.RAN}{precision}, and its outputs {agreement}"


def _faults(learner: Learner, blockers: Sequence[Problem], origins: Mapping[Node, Node]) -> Iterator[Fault]:
    is_file_blocked = any(not blocker.tensor for blocker in blockers)
    for file_fault in learner.file_faults:
        assert file_fault.judgement.symptom
        cure = None if is_file_blocked else "the model was rewritten without"
        yield Fault(file_fault.judgement.symptom.value, file_fault.what, None, [], file_fault.judgement.said, cure)
    blocked = {blocker.operator for blocker in blockers}
    for fault in learner.learned.faults:
        forms = [f"{fault.kind}{phrase(each.traits)}" for each in learner.learned.descriptions(fault)]
        cure = ", ".join(fault.cure) or None
        users = [origins.get(node, node) for node in fault.nodes]
        sources = [user.kind for user, node in zip(users, fault.nodes, strict=True) if user.kind != node.kind]
        if sources and len(sources) == len(users):
            forms[-1] += f", which onnxfix wrote for {' and '.join(dict.fromkeys(sources))}"
        if not users:
            forms[-1] += ", which a rewrite would have needed"
            cure = cure or "another rewrite"
        elif not blocked.isdisjoint([fault.kind, *sources]):
            cure = None
        elif not blockers:
            cure = cure or "the rewrites above"
        labels = list(dict.fromkeys(node.label for node in users))
        yield Fault(fault.symptom.value, ", or ".join(forms), fault.kind, labels, fault.judgement.said, cure)


def _unexplained(text: str, learner: Learner, repairer: Repairer) -> list[Problem]:
    """The runtime's last word, where no restriction could be made of it."""
    candidate = repairer.candidate()
    ports = [
        port for port in candidate.model.graph.inputs if port.fact.static_shape is None and not port.fact.container
    ]
    advice = []
    if ports and candidate.examples:
        feed = candidate.examples[0].feed
        tried = shape_flags("--test-shape", {port.name: feed[port.name].shape for port in ports})
        advice.append(f"The sizes tried were {tried}; pass your own if they differ.")
    if repairer.options.no_retry:
        advice.append("Without --no-retry, onnxfix looks for the nodes at fault and rewrites them.")
    if learner.culprit:
        origins = repairer.users_nodes()
        users = dict.fromkeys(origins.get(node, node) for node in learner.culprit.nodes)
        return [Problem.at(node, text, " ".join(advice)) for node in users]
    return [Problem.of_file("runtime", text, " ".join(advice))]
