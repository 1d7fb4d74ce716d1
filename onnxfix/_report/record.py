"""Collects the facts of a run. The JSON report made here is what every other form is drawn from."""

from __future__ import annotations

import math
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnxfix
from onnxfix._check.diff import Region
from onnxfix._evaluate.verdict import FAILED, Verdict, combined, unchecked
from onnxfix._graph import dtypes
from onnxfix._graph.ir import Model, Node, Port
from onnxfix._pipeline.advice import Remedy
from onnxfix._pipeline.attempt import Applied, Attempt
from onnxfix._pipeline.contract import Part
from onnxfix._pipeline.options import Options, flag_words
from onnxfix._pipeline.original import AppliedEdit
from onnxfix._pipeline.rest import Rest
from onnxfix._report.confirmation import Confirmation, Unconfirmed
from onnxfix._report.placement import describe_placement
from onnxfix._report.usage import usage_of_rest
from onnxfix._support.errors import OnnxFixError, UnsupportedError, brief
from onnxfix._targets.objections import Problem
from onnxfix._targets.target import Target

FORMAT_VERSION = 1
_EXAMPLE_NODES = 24
_LISTED_VALUES = 64


@dataclass
class Record:
    """The facts of one run, from which the JSON report is made."""

    source: str
    target: Target
    loaded: Model
    repair_name: str
    repairs: list[str] = field(default_factory=list)
    output: str = ""
    edits: list[AppliedEdit] = field(default_factory=list)
    attempt: Attempt | None = None
    blockers: list[Problem] = field(default_factory=list)
    whole: Verdict | None = None
    expected: Verdict | None = None
    # Of the repair, where the file ran as it was saved.
    repair_check: Verdict | None = None
    confirmation: Confirmation | None = None
    unconfirmed: Unconfirmed | None = None
    sample_shapes: list[dict[str, tuple[int, ...]]] = field(default_factory=list)
    cost: dict[str, Any] | None = None
    remedy: dict[str, Any] | None = None
    rest: Rest | None = None
    rest_path: str = ""
    oldest_release: str | None = None
    usage: str | None = None
    short_usage: str | None = None
    # What a PyTorch module returned besides tensors.
    left_out: dict[str, Any] = field(default_factory=dict)
    # Warnings that come from no pass.
    notes: list[str] = field(default_factory=list)
    error: OnnxFixError | None = None

    @property
    def status(self) -> str:
        if self.error:
            return "refused" if isinstance(self.error, UnsupportedError) else "failed"
        return "partial" if self.blockers else "done"

    @property
    def result(self) -> Model | None:
        return self.attempt.model if self.attempt and self.whole and not self.error else None

    def to_dict(self) -> dict[str, Any]:
        attempt = self.attempt or Attempt(self.loaded)
        result = self.result
        placed = self.confirmation.placed if self.confirmation else None
        return {
            "version": FORMAT_VERSION,
            "onnxfix": onnxfix.__version__,
            "status": self.status,
            "error": str(self.error) if self.error else None,
            "source": self.source or None,
            "output": self.output if result and self.output else None,
            "target": describe_target(self.target) | {"oldest_release": result and self.oldest_release},
            "before": describe_model(self.loaded),
            "after": result and describe_model(result),
            "cost": result and self.cost,
            "repaired_first": bool(self.repairs),
            "passes": list(self._entries(attempt)),
            "check": self.whole and _whole_verdict(self.whole),
            "expected": _verdict(self.expected),
            "checked_shapes": [{name: list(shape) for name, shape in shapes.items()} for shapes in self.sample_shapes],
            "confirmation": self.confirmation and self.confirmation.to_dict(),
            "unconfirmed": result and self.unconfirmed and self.unconfirmed.to_dict(),
            "placement": result and describe_placement(self.target, result, placed),
            **_renames(attempt),
            "removed_outputs": {name: listed(value) for name, value in attempt.samples.dropped.items()},
            "left_out": {name: _literal(value) for name, value in self.left_out.items()},
            "warnings": self._warnings(attempt),
            "blockers": [describe_problem(problem) for problem in self.blockers],
            "remedy": self.remedy,
            "rest": result and self._rest(),
            "usage": result and self.usage,
            "short_usage": result and self.short_usage,
            **{key: value for each in attempt.applied for key, value in each.outcome.evidence.findings.items()},
        }

    def _rest(self) -> dict[str, Any] | None:
        if self.rest is None:
            return None
        return {
            "output": self.rest_path,
            **describe_model(self.rest.model),
            "check": _verdict(self.rest.verdict),
            "usage": usage_of_rest(self.rest.model, self.rest_path),
        }

    def _warnings(self, attempt: Attempt) -> list[str]:
        found = [*self.target.notes, *self.notes]
        for applied in self.edits:
            found += applied.edited.warnings
        found += attempt.warnings
        if self.rest:
            found += self.rest.warnings
        found += [cost.why for cost in attempt.caveats.costs]
        for name, value in self.left_out.items():
            found.append(f"forward returns {name} = {brief(repr(value), 80)}, which is no tensor and was left out.")
        return list(dict.fromkeys(found))

    def _entries(self, attempt: Attempt) -> Iterator[dict[str, Any]]:
        no_baseline = unchecked("the file as saved is no baseline for a repair; --expected can give one")
        verdict = self.expected or self.repair_check or no_baseline
        for text in self.repairs:
            yield _entry(Part(self.repair_name, text), verdict)
        for edit in self.edits:
            yield _entry(Part(edit.name, edit.edited.summary), edit.verdict or self._by_whole_model())
        for applied in attempt.applied:
            yield from (self._part_entry(applied, part) for part in applied.parts if part.summary)

    def _by_whole_model(self) -> Verdict:
        """For a pass that changes no computation, the run of the whole model is the check."""
        if self.whole is None or self.whole.state == FAILED:
            return unchecked("the run stopped before this could be checked")
        return self.whole

    def _part_entry(self, applied: Applied, part: Part) -> dict[str, Any]:
        indices = [index for index, region in enumerate(applied.regions) if applied.part_of(region) is part]
        if applied.outcome.evidence.verdict:
            verdict = applied.outcome.evidence.verdict
        elif indices and applied.verdicts:
            verdict = combined(applied.verdicts[index] for index in indices)
        else:
            verdict = self._by_whole_model()
        # A region in which nodes only vanished makes a poor picture.
        shown = min((applied.regions[index] for index in indices), key=lambda region: not region.new, default=None)
        return _entry(part, verdict, _example(shown, applied) if shown else None)


def _renames(attempt: Attempt) -> dict[str, dict[str, str]]:
    """The two differ only for a tensor that is both an input and an output."""
    graph = attempt.original.graph
    inputs = {name: attempt.samples.name(name) for name in graph.input_names}
    outputs = {name: attempt.samples.output_name(name) for name in graph.output_names}
    inputs = {old: new for old, new in inputs.items() if old != new}
    outputs = {old: new for old, new in outputs.items() if old != new}
    both = inputs | {old: new for old, new in outputs.items() if old not in inputs}
    return {"renamed": both, "renamed_outputs": outputs}


def _literal(value: object) -> object:
    return value if isinstance(value, int | float | str | None) else repr(value)


def _entry(part: Part, verdict: Verdict, example: dict[str, Any] | None = None) -> dict[str, Any]:
    caveats = part.caveats
    conditions = {condition.value for stated in caveats.conditions.values() for condition in stated}
    return {
        "name": part.name,
        "summary": part.summary,
        "check": _verdict(verdict),
        "exact_for": sorted(conditions),
        "computes_in": sorted(map(dtypes.name, caveats.narrowed_to)),
        "costs": [{"makes": cost.burden.value, "why": cost.why} for cost in caveats.costs],
        "example": example,
    }


def _verdict(verdict: Verdict | None) -> dict[str, Any] | None:
    if verdict is None:
        return None
    difference = verdict.difference if verdict.difference and math.isfinite(verdict.difference.error) else None
    return {
        "verdict": verdict.state.value,
        "error": difference and difference.error,
        "tolerance": difference and difference.tolerance,
        "reason": verdict.reason or None,
        "evaluators": sorted(filter(None, verdict.evaluators)),
    }


def _whole_verdict(verdict: Verdict) -> dict[str, Any]:
    outputs = [
        {"name": name, **(_verdict(each) or {}), "changed_share": each.difference and each.difference.share}
        for name, each in verdict.outputs.items()
    ]
    for output in outputs:
        del output["evaluators"]
    return {**(_verdict(verdict) or {}), "outputs": outputs}


def _example(region: Region, applied: Applied) -> dict[str, Any]:
    def side(nodes: list[Node], model: Model) -> dict[str, Any]:
        constants = model.graph.all_constants()
        shown = [
            {
                "op": node.op,
                "inputs": [name for name in node.reads if name not in constants],
                "outputs": [name for name in node.outputs if name],
            }
            for node in nodes[:_EXAMPLE_NODES]
        ]
        return {"nodes": shown, "left_out": len(nodes) - len(shown)}

    return {"before": side(region.old, applied.before), "after": side(region.new, applied.outcome.model)}


def listed(value: dtypes.Array) -> Any:
    """An array as JSON: its values if they are few and finite, otherwise a description."""
    if value.size > _LISTED_VALUES or value.dtype.kind not in "biuf":
        return f"{value.dtype}{list(value.shape)}"
    return value.tolist() if all(math.isfinite(item) for item in value.flat) else str(value.tolist())


def describe_target(target: Target) -> dict[str, Any]:
    return {
        "name": target.name,
        "title": target.title,
        "evidence": target.evidence,
        "is_specification": target.is_specification,
    }


def describe_remedy(remedy: Remedy, given: Options, command: Sequence[str]) -> dict[str, Any]:
    """`command` is the command line without its options, if there was one."""
    words = flag_words(remedy.options)
    leaves_out = any(word.startswith("--") and word not in words for word in flag_words(given))
    if command and leaves_out and "--no-config" not in command:
        command = [*command, "--no-config"]  # What is left out may have come from a settings file.
    return {"how": remedy.how, "options": words, "command": shlex.join([*command, *words]) if command else None}


def describe_problem(problem: Problem) -> dict[str, Any]:
    topic = problem.operator or problem.topic or problem.place
    return {
        "node": problem.place,
        "operator": problem.operator,
        "topic": topic,
        "why": problem.why,
        "advice": problem.advice,
    }


def _port(port: Port) -> dict[str, Any]:
    fact = port.fact.declaration()
    kind = str(fact) if fact.container else dtypes.name(fact.dtype)
    return {"name": port.name, "type": kind, "shape": None if fact.shape is None else list(fact.shape)}


def describe_model(model: Model) -> dict[str, Any]:
    return {
        "opset": model.opset,
        "ir_version": model.ir_version,
        "nodes": sum(1 for _ in model.graph.all_nodes()),
        "inputs": list(map(_port, model.graph.inputs)),
        "outputs": list(map(_port, model.graph.outputs)),
    }
