"""Find the known errors in a log."""

from __future__ import annotations

import collections
import functools
import itertools
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from onnxfix._explain import knowledge, releases
from onnxfix._explain.finding import Clues, Finding, Lead
from onnxfix._explain.knowledge import KnownError, Precision, Reporter, RestrictionRow, Rewritable
from onnxfix._explain.log import Log, Span
from onnxfix._explain.places import Place, Places, groups
from onnxfix._explain.releases import Origin
from onnxfix._support.wording import first_few

_MODEL_FILE = re.compile(r"""(?:^|[\s='(])((?!-)[\w./\\:+-]{1,200}\.onnx)(?![\w.]\w)""")
_PYTHON_MODULE = re.compile(r"(^|[.:])(torch|ai|frontend)\.onnx$")
_ASSERTION_REMARK = re.compile(r"\)? && '([^']{1,300})")
_MATCHES_PER_ERROR = 40
_MOST_REASONS = 3
# Two matches on one line are about one error if they are this close, and so are two that a line break parts.
_SAME_LINE_CHARACTERS = 400
_WRAPPED_CHARACTERS = 12
# Over how many lines a runtime spreads one error.
_ERROR_LINES = 5
_RESTRICTION_CURE = "onnxfix writes the node another way and checks that, or says why it cannot."


@dataclass
class _Match:
    span: Span
    precision: Precision
    finding: Finding
    supersedes: Sequence[str] = ()
    # Whether nothing but a restriction on the same operator could say which releases give this error.
    lacks_release: bool = False

    def learn_from(self, restriction: Finding) -> None:
        clues = self.finding.clues
        objections = (*clues.objections, *restriction.clues.objections)
        self.finding = replace(self.finding, clues=replace(clues, objections=objections))
        if self.lacks_release and clues.place.op:
            self.finding = replace(self.finding, target=restriction.target, command=restriction.command)


class Diagnosis:
    """The search of one log for known errors.

    `model` and `target` are what the user gave; otherwise the log is asked.
    """

    def __init__(self, log: str, model: str | None = None, target: str | None = None) -> None:
        self._log = Log(log)
        self._model = model or _model_named_in(self._log)
        self._target = target
        self._places = functools.cache(lambda reporter: Places(self._log, reporter))
        self._origin = functools.cache(self._find_origin)

    def findings(self) -> list[Finding]:
        """Root errors in the order of the log, then the messages that merely follow from them."""
        matches = [*self._known_errors(), *self._restrictions()]
        superseded = {name for match in matches for name in match.supersedes}
        kept: list[_Match] = []
        for match in sorted(matches, key=lambda match: (-match.precision, match.span.start - match.span.end)):
            if match.finding.id in superseded:
                continue
            better = next((other for other in kept if self._outweighs(other, match)), None)
            if better is None:
                kept.append(match)
            elif match.precision is Precision.RESTRICTION:
                better.learn_from(match.finding)
        kept.sort(key=lambda match: (match.finding.follow_on, match.span.start))
        distinct: dict[tuple[str, str], Finding] = {}
        for match in kept:
            distinct.setdefault((match.finding.id, match.finding.cause), match.finding)
        return list(distinct.values())

    def lead(self) -> Lead:
        """The way on from an error that is not known."""
        reporter = next((each for each in self._reporters if each.target), None)
        origin = self._origin(reporter) if reporter else None
        target = self._target or (releases.target_for(origin, ()) if origin else None)
        steps = _next_steps(self._model, target)
        mentions = self._places(reporter).mentions if reporter else []
        if not (reporter and mentions):
            return Lead(target, Place(), 0, "", [], steps)
        span, stated = mentions[-1]
        place = self._places(reporter).of(span, stated)
        related = [
            restriction
            for restriction in knowledge.restrictions()
            if origin and restriction.is_about(place.op) and _applies(restriction, origin)
        ]
        # What gives an error at all comes first, and then what more releases have.
        related.sort(key=lambda restriction: (restriction.row.get("miscomputes", False), -len(restriction.releases)))
        suspects = [_restriction_cause([restriction], place.op) for restriction in related]
        line = self._log.line_number(span.start)
        return Lead(target, place, line, self._log.quote(span.start), list(dict.fromkeys(suspects)), steps)

    @functools.cached_property
    def _reporters(self) -> list[Reporter]:
        """The programs that the log shows signs of, the one with the most first."""
        counts = {
            reporter: len(re.findall(reporter.signs, self._log.text, re.IGNORECASE))
            for reporter in knowledge.reporters()
            if reporter.signs
        }
        stated = releases.stated_origin(self._target or "")
        first = [knowledge.reporter_of(stated.family)] if stated and not stated.family.is_specification else []
        return [*first, *sorted(filter(counts.__getitem__, counts), key=lambda reporter: -counts[reporter])]

    def _find_origin(self, reporter: Reporter) -> Origin | None:
        stated = releases.stated_origin(self._target or "")
        if stated and knowledge.reporter_of(stated.family).target == reporter.target:
            return stated
        return releases.origin_in(self._log, reporter)

    def _outweighs(self, kept: _Match, other: _Match) -> bool:
        distance = kept.span.distance(other.span)
        if kept.precision is other.precision and kept.finding.id == other.finding.id:
            # One message can list several operators.
            return distance < 0 and kept.span != other.span
        if other.precision is Precision.EXACT or kept.finding.follow_on:
            return distance < 0
        lines = self._log.lines_apart(kept.span, other.span)
        if other.precision is Precision.VAGUE and other.finding.clues.place in (Place(), kept.finding.clues.place):
            return lines <= _ERROR_LINES
        return distance < (_WRAPPED_CHARACTERS if lines else _SAME_LINE_CHARACTERS)

    def _known_errors(self) -> Iterator[_Match]:
        for error in knowledge.known_errors():
            found = (match for each in error.match for match in re.finditer(each, self._log.text, re.IGNORECASE))
            matches = list(itertools.islice(found, _MATCHES_PER_ERROR))
            if matches and not re.search(error.context, self._log.text, re.IGNORECASE):
                continue
            for match in matches:
                span = Span(*match.span())
                stated = groups(match)
                for each in _with_each_operator(stated):
                    finding = self._finding(error, span, each)
                    yield _Match(span, error.precision, finding, error.supersedes, error.is_plain_repair)

    def _finding(self, error: KnownError, span: Span, stated: dict[str, str]) -> Finding:
        place = self._places(error.reporter).of(span, stated)
        reporter = error.reporter
        # A message of ONNX's own libraries, or of several runtimes, takes the target of the runtime in the log.
        if not reporter.signs:
            reporter = next((each for each in self._reporters if each.target), reporter)
        origin = self._origin(reporter)
        values = collections.defaultdict(str, stated, op=place.op, a_node=_a_node(place.op))
        cause = error.cause.format_map(values)
        affected = [error.release] if origin and error.release in origin.family.releases else []
        if error.lacks_operator and origin and place.op:
            history, affected = _operator_history(origin, place.op, affected)
            cause = f"{cause} {history}".strip()
        if "version" in stated and origin and (lacking := releases.without_kernel(origin, place.op, values["version"])):
            affected = lacking
            cause = f"{releases.titled(origin.family, lacking)} has no kernel for this {place.op}, whatever its type."
        target = self._target or (releases.target_for(origin, affected) if origin else None)
        command = error.call or None
        objections = (error.objection,) if error.objection else ()
        notes = [error.note]
        if error.run or not (error.call or error.rewrite is Rewritable.NO):
            flags = [word.format_map(values) for word in error.flags.split()]
            command = _command(error.run or "repair", self._model, target, flags)
            notes.append(self._release_note(reporter))
        return Finding(
            id=error.id,
            line=self._log.line_number(span.start),
            text=self._log.quote(span.start),
            cause=cause,
            cure=error.cure.format_map(values),
            rewrite=error.rewrite,
            command=command,
            note=" ".join(filter(None, notes)) or None,
            follow_on=error.follow_on,
            target=target,
            clues=Clues(place, tuple(error.ops.split()), objections, is_about_a_node="{a_node}" in error.cause),
        )

    def _release_note(self, reporter: Reporter) -> str:
        origin = self._origin(reporter)
        if self._target or origin is None or not origin.family.releases:
            return ""
        if not origin.release:
            return reporter.unknown_release
        if origin.release not in releases.target_for(origin, ()):
            return f"onnxfix has no data for {origin.family.title} {origin.release}, so this takes the nearest release."
        return ""

    def _restrictions(self) -> Iterator[_Match]:
        by_start: dict[int, list[RestrictionRow]] = collections.defaultdict(list)
        ends: dict[int, int] = {}
        counts: collections.Counter[int] = collections.Counter()
        for restriction, match in knowledge.restrictions_quoted_in(self._log):
            counts[id(restriction.row)] += 1
            if counts[id(restriction.row)] <= _MATCHES_PER_ERROR:
                by_start[match.start()].append(restriction)
                ends[match.start()] = max(match.end(), ends.get(match.start(), 0))
        for start, candidates in by_start.items():
            span = Span(start, ends[start])
            if finding := self._restriction_finding(span, candidates):
                yield _Match(span, Precision.RESTRICTION, finding)

    def _restriction_finding(self, span: Span, candidates: list[RestrictionRow]) -> Finding | None:
        """Several restrictions can share a message. The runtime, the operator and the release tell them apart."""
        if self._reporters:
            named = {reporter.target for reporter in self._reporters}
            candidates = [each for each in candidates if _may_have_written(knowledge.reporter_of(each.family), named)]
        if not candidates:
            return None
        reporter = knowledge.reporter_of(candidates[0].family)
        place = self._places(reporter).of(span, {})
        if place.op:
            candidates = [each for each in candidates if each.is_about(place.op) or not each.operators]
        elif remark := _ASSERTION_REMARK.match(self._log.text, span.end):
            # Many operators assert the same condition, and then only the words after it say which one did.
            candidates = [each for each in candidates if each.is_named_in(remark[1])]
        elif len({each.operators for each in candidates}) > _MOST_REASONS:
            return None  # Too common a message to say anything without its operator.
        origin = self._origin(reporter)
        if not candidates or origin is None:
            return None
        candidates = [each for each in candidates if _applies(each, origin)] or candidates
        first = candidates[0]
        candidates = [each for each in candidates if each.family is first.family]
        if first.family is not origin.family and not _applies(first, origin):
            origin = Origin(first.family)
        target = self._target or releases.target_for(origin, first.releases if first.family is origin.family else ())
        operators = tuple(dict.fromkeys(name for each in candidates for name in each.operators))
        return Finding(
            id=first.row.get("id") or "-".join([first.family.name, *first.operators[:1]]).lower(),
            line=self._log.line_number(span.start),
            text=self._log.quote(span.start),
            cause=_restriction_cause(candidates, place.op),
            cure=" ".join(filter(None, [_RESTRICTION_CURE, first.row.get("advice")])),
            rewrite=Rewritable.MAYBE,
            command=_command("repair", self._model, target, []),
            note=self._release_note(reporter) or None if origin is self._origin(reporter) else None,
            follow_on=False,
            target=target,
            clues=Clues(place, operators, tuple(each.row["why"] for each in candidates)),
        )


def _may_have_written(reporter: Reporter, named: set[str]) -> bool:
    """Whether a log that shows signs of the named targets can hold this reporter's errors."""
    return reporter.target in named or not reporter.signs or named == {""}


def _applies(restriction: RestrictionRow, origin: Origin) -> bool:
    if restriction.family is origin.family:
        return not origin.known_release or origin.known_release in restriction.releases
    base = releases.stated_origin(origin.family.extends)
    return base is not None and _applies(restriction, base)


def _restriction_cause(candidates: Sequence[RestrictionRow], operator: str) -> str:
    """One sentence for each distinct reason, with all the releases that have it."""
    by_reason: dict[tuple[str, str], list[str]] = collections.defaultdict(list)
    for each in candidates:
        by_reason[operator or first_few(each.operators), each.row["why"].rstrip(".")] += each.releases
    family = candidates[0].family
    sentences = []
    for (operators, why), affected in by_reason.items():
        sentence = f"{releases.titled(family, list(dict.fromkeys(affected)))} {why}."
        sentences.append(f"{operators}: {sentence}" if operators else sentence)
    return " Or ".join(sentences[:_MOST_REASONS])


def _with_each_operator(stated: dict[str, str]) -> list[dict[str, str]]:
    """A group `ops` lists several operators, perhaps as `domain.Name-13`."""
    if "ops" not in stated:
        return [stated]
    names = [name.rpartition(".")[2] for name in re.findall(r"[A-Za-z_][\w.]*\w", stated["ops"])]
    return [stated | {"op": name} for name in dict.fromkeys(names)]


def _operator_history(origin: Origin, operator: str, affected: list[str]) -> tuple[str, list[str]]:
    """A sentence on the releases that have an operator, and those that lack it."""
    family = origin.family
    having = releases.releases_with(family, operator)
    if having is None:
        return "", affected
    if not having:
        return "No release that onnxfix knows has it.", list(family.releases)
    lacking = [release for release in family.releases if release not in having]
    return f"It is in {releases.titled(family, having)}.", lacking


def _a_node(operator: str) -> str:
    if not operator:
        return "a node"
    return f"an {operator} node" if operator[0] in "AEIO" else f"a {operator} node"


def _model_named_in(log: Log) -> str:
    names = (name for name in _MODEL_FILE.findall(log.text) if not _PYTHON_MODULE.search(name))
    return str(next(names, "model.onnx"))


def _command(kind: str, model: str, target: str | None, flags: Sequence[str]) -> str:
    if model.startswith("-"):
        model = f"./{model}"
    stem = os.path.splitext(model)[0]
    files = {
        "repair": [model, f"{stem}.fixed.onnx"],
        "check": ["check", model],
        "shrink": ["shrink", model, f"{stem}.small.onnx"],
    }
    goal = ["--target", target] if target else []
    return shlex.join(["onnxfix", *files[kind], *goal, *flags])


def _next_steps(model: str, target: str | None) -> list[tuple[str, str]]:
    if target:
        listing = "lists what the target is known to have against the model."
    else:
        listing = "shows what each target has against the model. Give yours as --target, here and below."
    return [
        (_command("check", model, target, []), listing),
        (
            _command("repair", model, target, ["--confirm"]),
            "runs the model in the real runtime, finds the nodes at fault, and writes them another way. Add "
            "--runtime-python, --runtime-ssh or --runtime-command if the runtime is installed elsewhere.",
        ),
        (_command("shrink", model, target, []), "writes the smallest model that still fails there, for a bug report."),
    ]
