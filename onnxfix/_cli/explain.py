"""`onnxfix explain`."""

from __future__ import annotations

import json
import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxfix._cli.commands import Command
from onnxfix._explain.diagnose import Diagnosis
from onnxfix._explain.finding import Clues, Finding, Lead
from onnxfix._explain.knowledge import Rewritable
from onnxfix._explain.places import Place
from onnxfix._files.text import decode, how_to_convert, read_bytes
from onnxfix._report.text import printable, wrapped
from onnxfix._support.errors import InputError
from onnxfix._support.wording import first_few

if TYPE_CHECKING:
    from onnxfix._commands.locate import ErrorLocator

_LOG_NAME = re.compile(r"[^\s'\"()]+\.(log|txt|out|err)", re.IGNORECASE)
_MODEL_NAME = re.compile(r"\S+\.onnx", re.IGNORECASE)
_INDENT = " " * 8
_NODES_SHOWN = 8
_SUSPECTS_SHOWN = 6


def run(command: Command, arguments: dict[str, Any]) -> int:
    model, words = _split(arguments.get("LOG", []))
    target = arguments.get("target")
    if target is not None:
        # Only a target or a model is worth the second that onnx takes to import.
        from onnxfix._targets import catalogue

        catalogue.resolve(target)
    log = _read_log(words, model)
    diagnosis = Diagnosis(log, model, target)
    findings = diagnosis.findings()
    if not findings and "\0" in log:
        raise InputError(f"The log is not UTF-8 text. {how_to_convert(next(iter(words), '-'))}")
    lead = None if findings else diagnosis.lead()
    nodes: list[dict[str, Any]] = []
    locator = _locator(model, findings) if model else None
    if locator:
        findings = [replace(each, nodes=tuple(locator.nodes_for(each.clues, each.target))) for each in findings]
        nodes = locator.nodes_for(Clues(lead.place), lead.target) if lead else []
    if arguments.get("json"):
        print(json.dumps(_report(findings, lead, nodes), indent=2))
    elif lead:
        print("\n".join(_lead_lines(lead, nodes)))
    else:
        print(_findings_text(findings, model if locator else None))
    return 0 if findings else 1


def _locator(model: str, findings: Sequence[Finding]) -> ErrorLocator | None:
    from onnxfix._commands.locate import ErrorLocator

    try:
        return ErrorLocator(model)
    except InputError as error:
        if not (findings and os.path.isfile(model)):
            raise
        # The log may be about this very fault, so it is still explained.
        print("onnxfix:", printable(error), file=sys.stderr)
        return None


def _split(words: list[str]) -> tuple[str | None, list[str]]:
    """The model among the arguments, and the others. A message without quotes may mention a model too."""
    is_prose = len(words) > 2 and not all(word == "-" or os.path.exists(word) for word in words)
    models = [
        word
        for word in words
        if word.lower().endswith(".onnx") and (os.path.isfile(word) or (_MODEL_NAME.fullmatch(word) and not is_prose))
    ]
    if len(models) > 1:
        raise InputError("explain takes one model. For several, use: onnxfix check " + shlex.join(models))
    return next(iter(models), None), [word for word in words if word not in models]


def _read_log(words: list[str], model: str | None) -> str:
    if words in ([], ["-"]):
        log = _standard_input(is_asked_for=bool(words), model=model)
    elif all(os.path.exists(word) for word in words):
        log = "\n".join(decode(read_bytes(Path(word))) for word in words)
    elif len(words) == 1 and _LOG_NAME.fullmatch(words[0]):
        raise InputError(f"{words[0]} does not exist. Check the path.")
    else:
        log = " ".join(words).replace("\r\n", "\n").replace("\r", "\n")
    if log.strip():
        return log
    if model:
        raise InputError(f"explain reads error messages. For a model alone, use: onnxfix check {shlex.quote(model)}")
    raise InputError("There is no text to explain. Pass a log file or the message, or pipe it in.")


def _standard_input(is_asked_for: bool, model: str | None) -> str:
    if sys.stdin is None:
        return ""
    if sys.stdin.isatty() and not is_asked_for:
        if model:
            return ""
        end = "Ctrl-Z and Enter" if os.name == "nt" else "Ctrl-D"
        print(f"Paste the error, then press {end}.", file=sys.stderr)
    try:
        return decode(sys.stdin.buffer.read())
    except OSError:
        return ""


def _report(findings: Sequence[Finding], lead: Lead | None, nodes: list[dict[str, Any]]) -> dict[str, Any]:
    unknown = None
    if lead:
        unknown = {
            "target": lead.target,
            "operator": lead.place.op or None,
            "node": lead.place.node or None,
            "nodes": nodes,
            "suspects": lead.suspects,
            "next": [command for command, _ in lead.steps],
        }
    return {"version": 1, "errors": [finding.to_dict() for finding in findings], "unknown": unknown}


def _findings_text(findings: Sequence[Finding], model: str | None) -> str:
    roots = [finding for finding in findings if not finding.follow_on] or findings[:1]
    blocks = ["\n".join(_finding_lines(finding, model)) for finding in roots]
    for finding in findings[len(roots) :]:
        blocks.append(wrapped(f"{finding.text} (it only follows from the above)", "Ignore: "))
    return "\n\n".join(blocks)


def _finding_lines(finding: Finding, model: str | None) -> list[str]:
    lines = [wrapped(finding.text, "Error:  "), wrapped(finding.cause, "Cause:  ")]
    lines += _node_lines(finding.clues.place, finding.nodes)
    if model and not finding.nodes and (finding.clues.place.op or finding.clues.operators):
        lines.append(wrapped(f"{model} has no such node. Is the log from this file?", "Model:  "))
    if finding.rewrite is Rewritable.NO:
        lines.append(wrapped(f"No rewrite of the file can help. {finding.cure}", "Cure:   "))
    else:
        lines.append(wrapped(finding.cure, "Cure:   "))
    if finding.command:
        lines.append(f"Run:    {printable(finding.command)}")
    if finding.note:
        lines.append(wrapped(finding.note, _INDENT))
    return lines


def _node_lines(place: Place, nodes: Sequence[Mapping[str, Any]]) -> list[str]:
    if not nodes:
        return [wrapped(f"{place.op} {place.node!r}".strip(), "Node:   ")] if place.node else []
    by_objection: dict[tuple[Any, ...], list[str]] = {}
    for row in nodes:
        by_objection.setdefault((row["operator"], row["why"], row["repairable"], row["advice"]), []).append(row["node"])
    lines = []
    for (operator, why, is_repairable, advice), labels in by_objection.items():
        names = f"{operator} {first_few(list(map(repr, labels)), _NODES_SHOWN)}".strip()
        if why is None:
            lines.append(wrapped(names if len(labels) == 1 else f"one of {names}", "Node:   "))
            continue
        mark = "[repairable]" if is_repairable else "[not repairable]"
        if labels == ["file"]:
            lines.append(wrapped(f"{why.rstrip('.')}. {mark}", "File:   "))
        else:
            lines.append(wrapped(f"{names}: {why.rstrip('.')}. {mark}", "Node:   "))
        if advice:
            lines.append(_INDENT + printable(advice))
    return lines


def _lead_lines(lead: Lead, nodes: Sequence[Mapping[str, Any]]) -> list[str]:
    lines = ["No known error was found in this text."]
    if lead.text:
        lines.append(wrapped(lead.text, "Line:   "))
    lines += _node_lines(lead.place, nodes)
    if not any(row["why"] for row in nodes):
        lines += [wrapped(suspect, "Maybe:  ") for suspect in lead.suspects[:_SUSPECTS_SHOWN]]
    for command, purpose in lead.steps:
        lines += [f"Try:    {printable(command)}", wrapped(f"It {purpose}", _INDENT)]
    return lines
