"""`onnxfix check`."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxfix._cli.commands import Command
from onnxfix._cli.config import settings_of, with_settings
from onnxfix._cli.running import show, working
from onnxfix._commands.check import NOT_RUN_IN_FLOAT16, Readiness, overview, survey
from onnxfix._pipeline.options import Options
from onnxfix._report.placement_text import gain_sentence
from onnxfix._report.record import FORMAT_VERSION
from onnxfix._report.text import by_cause, cause_lines, placement_lines, printable, table, wrapped
from onnxfix._support.errors import InputError, OnnxFixError, memory_guard
from onnxfix._support.wording import counted, first_few
from onnxfix._targets import catalogue


@dataclass(frozen=True)
class _Checked:
    path: str
    report: dict[str, Any]
    exit_code: int
    # What is printed for it.
    lines: list[str]
    # Its cells in the summary of several models: the target, the verdict and the causes.
    row: tuple[str, str, str]

    def entry(self) -> dict[str, Any]:
        return {"source": self.path, "exit_code": self.exit_code, "error": None} | self.report


def run(command: Command, arguments: dict[str, Any]) -> int:
    settings = settings_of(command, arguments)
    paths = list(dict.fromkeys(path for given in arguments["IN"] for path in _models_in(given)))
    is_one_file = len(paths) == 1 and not os.path.isdir(arguments["IN"][0])
    # A mistake in the options is an error before any of the work.
    plans = [(path, *with_settings(command, arguments, settings, path)) for path in paths]
    for _, options, _ in plans:
        catalogue.resolve(options.target)
    common = plans[0][1]
    for origin in dict.fromkeys(origin for _, _, origin in plans if origin and not common.json):
        print(printable(origin), file=sys.stderr)
    flags = _flags_given(command, arguments)
    check = _check if is_one_file else _check_among_others
    with working(common):
        results = [check(path, options, flags) for path, options, _ in plans]
    exit_code = max(result.exit_code for result in results)
    report = {"version": FORMAT_VERSION, "exit_code": exit_code, "models": [result.entry() for result in results]}
    if is_one_file:
        show(results[0].report | report, "\n".join(results[0].lines), common)
    else:
        show(report, _summary(results), common)
    return exit_code


def _models_in(given: str) -> list[str]:
    """The file itself, or the models in a folder and below it, hidden ones aside. Links are followed."""
    if not os.path.isdir(given):
        return [given]
    found = []
    seen = set()
    for folder, subfolders, files in os.walk(given, onerror=_unreadable, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            subfolders.clear()
            continue
        seen.add(real)
        # Links come last, so that a folder beside its link keeps its own name.
        visible = sorted(name for name in subfolders if not name.startswith("."))
        subfolders[:] = sorted(visible, key=lambda name: Path(folder, name).is_symlink())
        found += [Path(folder, name) for name in files if name.lower().endswith(".onnx") and not name.startswith(".")]
    if not found:
        raise InputError(f"{given} is a directory with no .onnx file in it. Name the models.")
    return list(map(str, sorted(found)))


def _unreadable(error: OSError) -> None:
    raise InputError(f"{error.filename} cannot be read: {error.strerror}.")


def _flags_given(command: Command, arguments: Mapping[str, Any]) -> list[str]:
    """The options of this check, for a command that has to do the same. Settings apply to that command anyway."""
    words = []
    for flag in command.flags:
        if flag.key not in arguments or flag.name in ("json", "trace"):
            continue
        if not flag.kind.placeholder:
            words.append(f"--{flag.name}")
            continue
        for value in map(str, arguments[flag.key] if flag.kind.repeats else [arguments[flag.key]]):
            words += [f"--{flag.name}={value}"] if value.startswith("-") else [f"--{flag.name}", value]
    if arguments.get("no_config"):
        words.append("--no-config")
    return words


def _as_argument(path: str) -> str:
    return f"./{path}" if path.startswith("-") else path


def _check_among_others(path: str, options: Options, flags: list[str]) -> _Checked:
    """One model that cannot be read must not hide what is wrong with the others."""
    try:
        with memory_guard():
            return _check(path, options, flags)
    except OnnxFixError as error:
        lines = [printable(f"{path}: not checked"), wrapped(str(error), "  ")]
        row = (os.fspath(options.target or ""), "not checked", "the error above")
        return _Checked(path, {"error": str(error)}, error.exit_code, lines, row)


def _check(path: str, options: Options, flags: list[str]) -> _Checked:
    if options.target is None and options.opset is None and not (options.fp16 or options.to_fp16):
        return _for_every_target(path, options, flags)
    report = survey(path, options)
    target = report["target"]
    found = report["problems"]
    lines = [printable(f"{path} for {target['name']}: {counted(len(found), 'problem') if found else 'no problems'}")]
    for is_repairable, mark in ((False, "[not repairable]"), (True, "[repairable]")):
        causes = by_cause(problem for problem in found if problem["repairable"] == is_repairable)
        lines += [line for cause, places in causes.items() for line in cause_lines(*cause, places, mark)]
    lines += placement_lines(report.get("placement"))
    if gain := gain_sentence(report.get("placement"), report.get("placement_after_repair")):
        lines.append(wrapped(gain))
    # A note can hold flags to copy, so it stays on one line.
    lines += [printable(f"Note: {note}") for note in report["notes"]]
    if report["verdict"] == Readiness.AS_IT_IS:
        lines.append(wrapped(f"No known objection from {target['title']} (rules {target['evidence']})."))
    if gain or report["verdict"] == Readiness.AFTER_REPAIR:
        source = _as_argument(path)
        repair = shlex.join(["onnxfix", source, f"{os.path.splitext(source)[0]}.fixed.onnx", *flags])
        lines.append(printable(f"To repair and check it: {repair}"))
    return _Checked(path, report, 1 if found else 0, lines, _row(report))


def _row(report: Mapping[str, Any]) -> tuple[str, str, str]:
    deciding = report["problems"]
    if report["verdict"] == Readiness.NOT_AT_ALL:
        deciding = [problem for problem in deciding if not problem["repairable"]]
    causes = list(dict.fromkeys(problem["topic"] for problem in deciding))
    if NOT_RUN_IN_FLOAT16 in report["notes"]:
        causes.insert(0, "(float16 not measured)")
    return report["target"]["name"], report["verdict"], first_few(causes)


def _for_every_target(path: str, options: Options, flags: list[str]) -> _Checked:
    report = overview(path, options)
    surveys = report["targets"]
    details = shlex.join(["onnxfix", "check", _as_argument(path), *flags, "--target", "TARGET"])
    lines = table([(f"target for {path}", "takes the model", "because of"), *map(_row, surveys)], "")
    lines.append(printable(f"For the details: {details}"))
    verdicts = [each["verdict"] for each in surveys]
    best = next(readiness for readiness in Readiness if readiness in verdicts)
    row = (f"{verdicts.count(best)} of {len(surveys)} targets", best, "")
    return _Checked(path, report, 0 if best is Readiness.AS_IT_IS else 1, lines, row)


def _summary(results: list[_Checked]) -> str:
    failing = [result for result in results if result.exit_code]
    blocks = ["\n".join(result.lines) for result in failing]
    rows = [("model", "target", "takes the model", "because of"), *((each.path, *each.row) for each in results)]
    notes = dict.fromkeys(note for each in results if not each.exit_code for note in each.report.get("notes", ()))
    total = f"{len(results) - len(failing)} of {counted(len(results), 'model')} without a known objection."
    blocks.append("\n".join([*table(rows, ""), *(wrapped(note, "Note: ") for note in notes), total]))
    return "\n\n".join(blocks)
