"""Reports as text for a terminal. Nothing here interprets markup, and control characters are made visible."""

from __future__ import annotations

import collections
import itertools
import re
import shlex
import shutil
import sys
import textwrap
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from onnxfix._report.cost_text import cost_sentence
from onnxfix._report.faults import confirmation_sentences, confirming_line, fault_sentences
from onnxfix._report.placement_text import placement_sentence
from onnxfix._support.wording import counted, first_few

Report = Mapping[str, Any]
_COLOURS = {"passed": "32", "unchecked": "33", "failed": "31", "strong": "1"}
# Where the output is no terminal, and on a very wide one.
_WIDEST = 118
_NARROWEST = 40
_WIDEST_SUMMARY = 60
_NARROWEST_SUMMARY = 20
# A longer one wraps.
_USUAL_VERDICT = len("passed, error 1.2e-07 of 0.00012 allowed")
_LISTED_PORTS = 8
_LISTED_PLACES = 12
_LISTED_NOTES = 3
_BLOCKER_LINES = 30


def _width() -> int:
    """Text for a log or an exception does not depend on the window that it was made in."""
    if not (sys.stdout.isatty() and sys.stderr.isatty()):
        return _WIDEST
    return max(_NARROWEST, min(_WIDEST, shutil.get_terminal_size((_WIDEST, 0)).columns))


def printable(text: object, keep: str = "") -> str:
    """A model's names can hold escape sequences, line breaks and right-to-left marks."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in str(text))


def _painted(text: str, style: str, colour: bool) -> str:
    return f"\x1b[{_COLOURS[style]}m{text}\x1b[0m" if colour else text


def wrapped(text: str, first: str = "", indent: str = "") -> str:
    return textwrap.fill(
        printable(text),
        _width(),
        initial_indent=first,
        subsequent_indent=indent or " " * len(first),
        break_long_words=False,
        break_on_hyphens=False,
    )


def table(rows: Sequence[Sequence[str]], indent: str = "  ") -> list[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def port_type(port: Report) -> str:
    if port["shape"] is None:
        return str(port["type"])
    return f"{port['type']}[{','.join('?' if size is None else str(size) for size in port['shape'])}]"


def check_text(check: Report) -> str:
    if check["verdict"] != "passed":
        return str(check["verdict"])
    if check["reason"]:
        return f"passed, {check['reason']}"
    if not check["tolerance"]:
        return "passed, exact"
    return f"passed, error {check['error']:.2g} of {check['tolerance']:.2g} allowed"


def _is_part_of(check: Report, whole: Report | None) -> bool:
    return whole is not None and check.items() <= whole.items()


def unchecked_notes(report: Report) -> list[str]:
    whole = report["check"]
    checks = [(entry["name"], entry["check"]) for entry in report["passes"] if not _is_part_of(entry["check"], whole)]
    if whole:
        checks.append(("the whole model", whole))
    if report["rest"]:
        checks.append(("the rest", report["rest"]["check"]))
    notes = (f"{name}: {check['reason']}." for name, check in checks if check["verdict"] == "unchecked")
    return list(dict.fromkeys(notes))


def condition_notes(report: Report) -> list[str]:
    stated = (entry for entry in report["passes"] if entry["exact_for"])
    return [f"{entry['name']} is exact for {' and for '.join(entry['exact_for'])}." for entry in stated]


def verdict_text(report: Report) -> str:
    if report["status"] == "refused":
        return "Refused: no model was written."
    if report["status"] == "failed":
        return "Failed: no model was written."
    return f"{_target_sentence(report)} {_check_sentence(report)}"


def _target_sentence(report: Report) -> str:
    target = report["target"]
    if report["status"] == "partial":
        return f"PARTIAL: {target['title']} still objects to this file (--allow-partial)."
    if target["is_specification"]:
        return "Valid ONNX."
    sentence = f"No known objection from {target['title']} (rules {target['evidence']})."
    if target["oldest_release"]:
        sentence += f" The oldest release without one is {target['oldest_release']}."
    return sentence


def _check_sentence(report: Report) -> str:
    if report["check"]["verdict"] != "passed":
        return "The whole model is NOT checked against the original."
    checks = [report["check"], *(entry["check"] for entry in report["passes"])]
    evaluators = " and ".join(sorted({name for check in checks for name in check["evaluators"]}))
    original = "the repaired original" if report["repaired_first"] else "the original"
    if (report["check"]["reason"] or "").startswith("part by part"):
        return f"Each changed part matches {original}'s; the outputs themselves could not be compared."
    return f"The outputs match {original}'s in {evaluators}."


def check_rows(report: Report) -> list[tuple[str, str, Report]]:
    """Each thing that has a verdict: its name, what it is, and the verdict."""
    rows = [(entry["name"], entry["summary"], entry["check"]) for entry in report["passes"]]
    if report["expected"]:
        rows.append(("expected", "the outputs in --expected", report["expected"]))
    if report["check"]:
        about = "against the original" if report["passes"] else "nothing to change"
        rows.append(("whole model", about, report["check"]))
    if rest := report["rest"]:
        rows.append(("rest", f"{rest['output']}, {counted(rest['nodes'], 'node')}; the two in a row", rest["check"]))
    return rows


def _pass_lines(report: Report, colour: bool) -> list[str]:
    rows = [(printable(name), printable(summary), check) for name, summary, check in check_rows(report)]
    name_width = max(len(name) for name, _, _ in rows)
    gaps = len("  ") * 3
    room = _width() - gaps - name_width - min(_USUAL_VERDICT, max(len(check_text(check)) for _, _, check in rows))
    width = min(_WIDEST_SUMMARY, max(room, _NARROWEST_SUMMARY), max(len(summary) for _, summary, _ in rows))
    lines = []
    for name, summary, check in rows:
        parts = textwrap.wrap(printable(check_text(check)), max(_USUAL_VERDICT, _width() - gaps - name_width - width))
        verdict = [_painted(part, check["verdict"], colour) for part in parts]
        columns = ([name], textwrap.wrap(summary, width, break_on_hyphens=False), verdict)
        cells = itertools.zip_longest(*columns, fillvalue="")
        lines += [f"  {left:{name_width}}  {middle:{width}}  {right}".rstrip() for left, middle, right in cells]
    return lines


def _interface_lines(report: Report) -> list[str]:
    rows = []
    for side, renamed in (("input", report["renamed"]), ("output", report["renamed_outputs"])):
        origin = {new: f"was {old}" for old, new in renamed.items()}
        for ports in _series(report["after"][f"{side}s"], origin):
            name = ports[0]["name"]
            remark = f"and {len(ports) - 1} more, to {ports[-1]['name']}" if len(ports) > 1 else origin.get(name, "")
            rows.append((side, name, port_type(ports[0]), remark))
    return table(rows)


def _series(ports: Sequence[Report], renamed: Collection[str]) -> list[list[Report]]:
    """Ports of one type whose names differ only in a number, as a decoder's caches do, share a row if they are many."""
    groups: dict[tuple[str, str], list[Report]] = {}
    for port in ports:
        is_alone = len(ports) <= _LISTED_PORTS or port["name"] in renamed
        stem = port["name"] if is_alone else re.sub(r"\d+", "#", port["name"])
        groups.setdefault((stem, port_type(port)), []).append(port)
    return list(groups.values())


def _heading(report: Report) -> str:
    files = " -> ".join(filter(None, (report["source"] or "model", report["output"])))
    opsets = " -> ".join(map(str, dict.fromkeys((report["before"]["opset"], report["after"]["opset"]))))
    return printable(f"{files} for {report['target']['name']}, opset {opsets}")


def _fault_lines(report: Report) -> list[str]:
    return [wrapped(sentence, "Fault: ") for sentence in fault_sentences(report)]


def next_steps(report: Report) -> list[tuple[str, str]]:
    """A title and the lines to run, for the result and for the rest of a cut."""
    first = report["short_usage"] or report["usage"]
    steps = (("Next", first), ("Then, for the rest", report["rest"] and report["rest"]["usage"]))
    return [(title, code) for title, code in steps if code]


def summary_text(report: Report, colour: bool = False) -> str:
    lines = [_painted(_heading(report), "strong", colour), ""]
    lines += [*_pass_lines(report, colour), ""]
    lines += [*_interface_lines(report), ""]
    lines.append(wrapped(cost_sentence(report["cost"]), "Cost: "))
    lines += _fault_lines(report)
    lines += [wrapped(note, "Unchecked: ") for note in unchecked_notes(report)]
    lines += [wrapped(note, "Condition: ") for note in condition_notes(report)]
    lines += [wrapped(warning, "Warning: ") for warning in report["warnings"]]
    lines += placement_lines(report["placement"])
    lines += _grouped(report["blockers"])
    lines.append(_painted(wrapped(verdict_text(report)), "strong", colour))
    lines += map(wrapped, confirmation_sentences(report))
    for title, code in next_steps(report):
        lines += [f"{title}:", textwrap.indent(printable(code, keep="\n"), "  ")]
    if line := confirming_line(report):
        lines.append(printable(line))
    return "\n".join(lines)


def by_cause(problems: Iterable[Report]) -> dict[tuple[str, str, str], list[str]]:
    groups: dict[tuple[str, str, str], list[str]] = {}
    for problem in problems:
        groups.setdefault((problem["operator"], problem["why"], problem["advice"]), []).append(problem["node"])
    return groups


def cause_lines(operator: str, why: str, advice: str, places: Sequence[str], mark: str = "-") -> list[str]:
    cause = f"{operator}: {why}" if operator else why
    lines = [wrapped(f"{cause.rstrip('.')}.", f"  {mark} ", "    ")]
    if list(places) != ["file"]:
        lines.append(wrapped(first_few(places, _LISTED_PLACES), "    At: "))
    if advice:
        lines.append(f"    {printable(advice)}")  # It holds flags to copy, so it stays on one line.
    return lines


def _grouped(problems: Iterable[Report]) -> list[str]:
    return [line for cause, places in by_cause(problems).items() for line in cause_lines(*cause, places)]


def _on_one_screen(causes: Mapping[tuple[str, str, str], list[str]]) -> list[str]:
    """The first causes in full, and then only the operators of the others."""
    lines: list[str] = []
    others: collections.Counter[str] = collections.Counter()
    for (operator, why, advice), places in causes.items():
        entry = cause_lines(operator, why, advice, places)
        if others or (lines and "\n".join([*lines, *entry]).count("\n") >= _BLOCKER_LINES):
            others[operator or places[0]] += len(places)
        else:
            lines += entry
    if others:
        listed = first_few([f"{count} {operator}" for operator, count in others.items()], _LISTED_PLACES)
        lines.append(wrapped(f"And {listed}. `onnxfix check` and --report give each its reason.", "  - ", "    "))
    return lines


def placement_lines(placement: Report | None) -> list[str]:
    return [wrapped(placement_sentence(placement), "Placement: "), *_grouped(placement["nodes"])] if placement else []


def blockers_text(report: Report, notes: Sequence[str] = ()) -> str:
    count = len(report["blockers"])
    causes = by_cause(report["blockers"])
    remain = "1 blocker remains" if count == 1 else f"{count} blockers remain"
    head = f"{remain} for {report['target']['name']}:"
    lines = [printable(head), *_on_one_screen(causes), *_fault_lines(report)]
    lines += [wrapped(note, "Note: ") for note in notes[:_LISTED_NOTES]]
    if len(notes) > _LISTED_NOTES:
        lines.append(f"Note: The report's warnings have {len(notes) - _LISTED_NOTES} more.")
    ways = "export the model without these, choose a newer target, or pass --allow-partial for the best effort."
    if report["remedy"] is None:
        return "\n".join([*lines, ways.capitalize()])
    lead, paste = remedy_lines(report["remedy"])
    return "\n".join([*lines, wrapped(lead), f"  {printable(paste)}", wrapped(f"Otherwise {ways}")])


def remedy_lines(remedy: Report) -> tuple[str, str]:
    """A sentence, and the line to paste."""
    return f"No blocker remains {remedy['how']}:", remedy["command"] or shlex.join(remedy["options"]) or "(no options)"
