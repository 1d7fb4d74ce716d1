"""`onnxfix check`: every problem that a model has for a target, and which of them the passes would repair."""

from __future__ import annotations

import enum
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from onnxfix._commands.repair import Job
from onnxfix._files.load import Source
from onnxfix._graph.value_ranges import Declared
from onnxfix._pipeline.attempt import Attempt
from onnxfix._pipeline.options import Options
from onnxfix._report.placement import describe_placement
from onnxfix._report.record import FORMAT_VERSION, describe_problem, describe_target
from onnxfix._support import progress
from onnxfix._support.errors import UnsupportedError, VerificationError
from onnxfix._targets import catalogue
from onnxfix._targets.objections import Problem, problems
from onnxfix._targets.precision import PrecisionSurvey
from onnxfix._targets.target import Target

NOT_RUN_IN_FLOAT16 = "Float16 was NOT measured, as the model is large. Name this target with --target for that."
# Running a model takes several times the memory of its weights, which an overview otherwise leaves on the disk.
_OVERVIEW_RUN_BYTES = 1 << 25


class Readiness(enum.StrEnum):
    """Whether a target takes a model, from best to worst."""

    AS_IT_IS = "as it is"
    AFTER_REPAIR = "after repair"
    NOT_AT_ALL = "not at all"


def survey(source: Source, options: Options) -> dict[str, Any]:
    """A dry run: the same passes as a repair, without the numeric check."""
    job = Job(source, options)
    try:
        return _survey(job, with_advice=True)
    except UnsupportedError as error:
        return _report(job.target, [_invalid(error)], [])


def overview(source: Source, options: Options) -> dict[str, Any]:
    """A survey for each of the commonest targets, from one reading of the model."""
    names = catalogue.overview()
    job = Job(source, replace(options, no_verify=True))
    try:
        surveys = [_brief_survey(job.for_target(name)) for name in names]
    except UnsupportedError as error:
        surveys = [_report(catalogue.resolve(name), [_invalid(error)], []) for name in names]
    return {"version": FORMAT_VERSION, "targets": surveys}


def _brief_survey(job: Job) -> dict[str, Any]:
    """Without advice, which takes several more runs of the passes."""
    weight_bytes = job.loaded.graph.weight_bytes
    if job.target.computes_in and weight_bytes > _OVERVIEW_RUN_BYTES:
        job.target = replace(job.target, computes_in=None, notes=(*job.target.notes, NOT_RUN_IN_FLOAT16))
    try:
        return _survey(job, with_advice=False)
    except VerificationError as error:
        # A target that computes in float16 has to run the model. That must not cost the other targets their rows.
        return _report(job.target, [Problem.of_file("needs --input-data", str(error))], _objections(job))


def _survey(job: Job, with_advice: bool) -> dict[str, Any]:
    progress.stage(f"checking for {job.target.name}")
    objections = _objections(job)
    try:
        attempt, blockers = job.dry_run()
    except UnsupportedError as error:
        return _report(job.target, [_invalid(error)], objections)
    if not with_advice:
        return _report_with_float16(job, attempt, blockers, objections)
    placements = {
        "placement": describe_placement(job.target, job.original.model),
        "placement_after_repair": None if blockers else describe_placement(job.target, attempt.model),
    }
    return _report_with_float16(job, attempt, job.advised(blockers), objections) | placements


def _report_with_float16(
    job: Job, attempt: Attempt, blockers: list[Problem], objections: list[Problem]
) -> dict[str, Any]:
    findings = (applied.outcome.evidence.findings for applied in attempt.applied)
    float16 = next((found["float16"] for found in findings if "float16" in found), None)
    if float16 is None:
        return _report(job.target, blockers, objections)
    blocked = set(map(_identity, blockers))
    hazards = [hazard for hazard in float16["hazards"] if hazard["tensor"] not in blocked]
    blockers += [_hazard_problem(hazard, float16["flags"]) for hazard in hazards if not hazard["rewrite"]]
    objections += [_hazard_problem(hazard, float16["flags"]) for hazard in hazards if hazard["rewrite"]]
    report = _report(job.target, blockers, objections)
    return report | {"notes": [*report["notes"], *_float16_notes(float16)], "float16": float16}


def _hazard_problem(hazard: Mapping[str, Any], flags: Sequence[str]) -> Problem:
    advice = ""
    if hazard["rewrite"]:
        advice = f"The repair: {hazard['rewrite']}."
    elif flags:
        advice = "Keep it in float32, with the flags in the note."
    return Problem(hazard["node"], hazard["operator"], f"in float16, {hazard['why']}", advice, hazard["tensor"])


def _float16_notes(float16: Mapping[str, Any]) -> list[str]:
    notes = []
    if float16["unmeasured"]:
        notes.append(f"Float16 was NOT measured: {float16['unmeasured']}.")
    elif float16["measured_on"] != "--input-data":
        notes.append("The ranges for float16 come from made-up inputs. Pass real ones with --input-data.")
    if float16["flags"]:
        notes.append(f"To keep those nodes in float32, build with: {shlex.join(float16['flags'])}")
    return notes


def _objections(job: Job) -> list[Problem]:
    """What is wrong with the file as it is."""
    model = job.repaired
    options = job.options
    found = [Problem.of_file("faulty file", f"it is faulty as saved (the repair: {text})") for text in job.repairs]
    found += problems(job.target, replace(model, ir_version=job.loaded.ir_version), options.allow_op)
    context = job.original.context(job.target)
    declared = Declared(context.value_ranges, context.bounds(context.original))
    found += PrecisionSurvey(job.target, context.original, declared).repairable_problems()
    if options.opset not in (None, model.opset):
        found.append(Problem.of_file("opset", f"the opset is {model.opset}, not {options.opset}"))
    return list(dict.fromkeys(found))


def _invalid(error: UnsupportedError) -> Problem:
    return Problem.of_file("invalid file", str(error))


def _identity(problem: Problem) -> str:
    if problem.tensor:
        return problem.tensor
    return problem.why if problem.place == "file" else problem.place


def _report(target: Target, blockers: list[Problem], objections: list[Problem]) -> dict[str, Any]:
    # A blocker's wording also says why no rule helps, so it replaces the plain objection.
    blocked = set(map(_identity, blockers))
    repairable = [problem for problem in objections if _identity(problem) not in blocked]
    if blockers:
        readiness = Readiness.NOT_AT_ALL
    elif repairable:
        readiness = Readiness.AFTER_REPAIR
    else:
        readiness = Readiness.AS_IT_IS
    described = [describe_problem(problem) | {"repairable": False} for problem in blockers]
    described += [describe_problem(problem) | {"repairable": True} for problem in repairable]
    return {
        "version": FORMAT_VERSION,
        "target": describe_target(target),
        "notes": list(target.notes),
        "verdict": readiness.value,
        "problems": described,
    }
