"""`onnxfix measure`: write a target file from what a real runtime does with the forms of each operator."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxfix._diagnosis.measure import findings, probes
from onnxfix._diagnosis.measure.limits import limits, working_form_in
from onnxfix._diagnosis.measure.probe_models import ProbeModel, prepare
from onnxfix._diagnosis.measure.runner import ProbeRunner, journal_at
from onnxfix._diagnosis.trait import Row
from onnxfix._evaluate.tolerance import Tolerance
from onnxfix._graph import dtypes, schemas
from onnxfix._pipeline.options import Options
from onnxfix._report.record import FORMAT_VERSION, describe_target
from onnxfix._runtimes import target_files
from onnxfix._runtimes.judging import Judge
from onnxfix._runtimes.runtime import connect
from onnxfix._support import progress
from onnxfix._support.errors import InputError, unknown_name
from onnxfix._targets import catalogue, writing
from onnxfix._targets.objections import problems
from onnxfix._targets.placement import fallbacks
from onnxfix._targets.settings import applied
from onnxfix._targets.target import Target

# The probes are tiny, so a run that takes longer has hung.
_RUN_SECONDS = 60.0
# An operator counts as absent once its ordinary form and this many others have been refused.
_SECOND_CHANCES = 6
_USUAL_OPSETS = (17, 13, 11)


def measure(path: Path, options: Options, ops: Sequence[str] = (), no_run: bool = False) -> dict[str, Any]:
    """The file extends the target, and holds only what the target does not know."""
    target_files.require_target_file("measure", path)
    # What is added to a file must come from that file's runtime.
    is_added_to = path.exists() and path.stat().st_size > 0
    target = catalogue.resolve(options.target or (path if is_added_to else None))
    chosen = _chosen(ops)
    opsets = _opsets(target)
    if options.opset is not None:
        if options.opset not in opsets:
            raise InputError(f"--opset must be from {opsets[0]} to {opsets[-1]} for {target.title}.")
        opsets = range(options.opset, options.opset + 1)
    options = replace(options, time_limit=options.time_limit or _RUN_SECONDS)
    with connect(target, options) as runtime:
        target = runtime.target
        opsets = _opsets(target) if options.opset is None else opsets
        where = [options.runtime_command, options.runtime_ssh, str(options.runtime_python)]
        asked = repr([runtime.title, *where, no_run])
        with journal_at(path.with_name(f"{path.name}.progress"), asked) as journal:
            runner = ProbeRunner(Judge(runtime, options), journal, Tolerance(retyped=True), no_run)
            working = working_form_in(runner, target, opsets)
            settings = limits(working, target, opsets)
            runtime.target = applied(target, settings)
            trials = _try_operators(runner, runtime.target, chosen)
            working.require_still_working()
            absent, rows = _findings(runner, trials)
            settings |= _further_settings(runner, runtime.target, absent, rows)
            has_run = any(result.has_run for result in runner.results.values())
            how = "running" if has_run else "building, not running,"
            head = target_files.settings_for(path, target, options, runtime)
            head["evidence"] = f"measured by {how} one-node models in {runtime.title}"
            writing.write(path, head | settings, rows, target_files.heading(runtime, "measure"))
    return {
        "version": FORMAT_VERSION,
        "file": str(path),
        "target": describe_target(target),
        "runtime": runtime.title,
        "outputs_compared": has_run,
        "runs": runtime.runs,
        "resumed": journal.resumed,
        "operators": sorted(trials),
        "not_measured": [] if ops else _not_measured(applied(target, settings)),
        "forms": len(runner.results),
        "failed": sum(1 for result in runner.results.values() if result.symptom),
        "on_cpu": sum(places) if (places := _places(runner)) else None,
        "settings": settings,
        "restrictions": rows,
    }


def _places(runner: ProbeRunner) -> list[bool]:
    """For each form whose place the runtime told, whether that is the CPU."""
    return [result.falls_back for result in runner.results.values() if result.falls_back is not None]


def _chosen(ops: Sequence[str]) -> list[str]:
    names = [name for text in ops for name in text.replace(",", " ").split()]
    if ops and not names:
        raise InputError("--ops needs the names of operators, such as --ops Conv,Resize.")
    for name in names:
        if name in schemas.operators() and name not in probes.operators():
            raise InputError(f"onnxfix has no forms of {name} to try.")
        if name not in probes.operators():
            raise unknown_name("operator", name, probes.operators())
    return list(dict.fromkeys(names)) or probes.operators()


def _opsets(target: Target) -> range:
    return range(max(target.min_opset, schemas.OLDEST_OPSET), target.max_opset + 1)


def _not_measured(target: Target) -> list[str]:
    others = (schemas.operators() if target.operators is None else target.operators) - {"Constant", *probes.operators()}
    return sorted(op for op in others if any(schemas.find(op, opset) for opset in _opsets(target)))


def _try_operators(runner: ProbeRunner, target: Target, ops: Sequence[str]) -> dict[str, list[ProbeModel]]:
    """The trials of each operator, without those that the target objects to already."""
    trials = {}
    for index, op in enumerate(ops):
        progress.stage(f"working out the right outputs: operator {index + 1} of {len(ops)}")
        if target.operators is None or op in target.operators:
            prepared = prepare(probes.probes_of(op, _opsets(target)), target)
            if own := [trial for trial in prepared if not _is_known(target, trial)]:
                trials[op] = own
    runner.settle([own[0] for own in trials.values()], "measuring the ordinary forms")
    present = [own for own in trials.values() if _is_present(runner, own)]
    runner.settle([trial for own in present for trial in own], "measuring the other forms")
    return trials


def _is_known(target: Target, trial: ProbeModel) -> bool:
    left = (problem for problem in fallbacks(target, trial.model) if problem.operator == trial.probe.op)
    return any(problems(target, trial.model)) or any(left)


def _is_present(runner: ProbeRunner, trials: list[ProbeModel]) -> bool:
    ordinary = {trial.probe.opset: trial for trial in reversed(trials)}
    spread = trials[:: max(1, len(trials) // _SECOND_CHANCES)]
    for trial in dict.fromkeys([trials[0], *ordinary.values(), *spread]):
        runner.settle([trial], "looking for a form that works")
        if not findings.is_absent([runner.results[trial]]):
            return True
    return False


def _findings(runner: ProbeRunner, trials: dict[str, list[ProbeModel]]) -> tuple[list[str], list[Row]]:
    absent = []
    rows: list[Row] = []
    for op, own in trials.items():
        progress.stage(f"describing the failures of {op}")
        results = {trial: runner.results[trial] for trial in own if trial in runner.results}
        if findings.is_absent(list(results.values())):
            absent.append(op)
        else:
            rows += [*findings.restrictions(op, results), *findings.fallbacks(op, results)]
    return absent, findings.joined(rows)


def _further_settings(runner: ProbeRunner, target: Target, absent: list[str], rows: list[Row]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    if absent:
        settings["remove_operators"] = absent
    if any("opsets" in row for row in rows) and not target.other_opsets:
        settings["other_opsets"] = [opset for opset in _USUAL_OPSETS if opset in _opsets(target)]
    if runner.judge.precision in dtypes.HALVES and not target.computes_in:
        settings["computes_in"] = dtypes.name(runner.judge.precision or dtypes.FLOAT16)
    return settings
