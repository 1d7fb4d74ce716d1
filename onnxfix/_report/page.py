"""The report as one web page, with no script and nothing to fetch."""

from __future__ import annotations

import html
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from onnxfix._report.cost_text import cost_rows
from onnxfix._report.drawing import drawing
from onnxfix._report.faults import confirmation_sentences, fault_sentences
from onnxfix._report.placement_text import placement_sentence
from onnxfix._report.text import (
    Report,
    by_cause,
    check_rows,
    condition_notes,
    next_steps,
    port_type,
    printable,
    remedy_lines,
    unchecked_notes,
    verdict_text,
)

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_SHOWN_PLACES = 8
_UNFINISHED_TITLES = {"partial": "Partly repaired", "refused": "Refused", "failed": "Failed"}


def _text(value: object) -> str:
    return html.escape(printable(value, keep="\n"))


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are HTML already."""
    body = "".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows)
    return f"<table><tr>{''.join(f'<th>{title}</th>' for title in head)}</tr>{body}</table>"


def _headline(report: Report) -> tuple[str, str]:
    """Its style and its words."""
    if report["status"] != "done":
        return "failed", _UNFINISHED_TITLES[report["status"]]
    if unchecked_notes(report):
        return "unchecked", "Done, with parts unchecked"
    return "passed", "Done, and checked"


def _verdict(report: Report) -> str:
    style, title = _headline(report)
    lines = [verdict_text(report)]
    if report["error"] and not (report["status"] == "refused" and report["blockers"]):
        lines.append(report["error"])
    lines += [*fault_sentences(report), *confirmation_sentences(report)]
    paragraphs = "".join(f"<p>{_text(line)}</p>" for line in lines)
    return f'<div class="verdict {style}"><strong>{title}</strong>{paragraphs}</div>'


def _places(nodes: Sequence[str]) -> str:
    shown = f"<code>{_text(', '.join(nodes[:_SHOWN_PLACES]))}</code>"
    if rest := nodes[_SHOWN_PLACES:]:
        shown += f"<details><summary>{len(rest):,} more</summary><code>{_text(', '.join(rest))}</code></details>"
    return shown


def _blockers(report: Report) -> str:
    rows = [(*map(_text, cause), _places(nodes)) for cause, nodes in by_cause(report["blockers"]).items()]
    if not rows:
        return ""
    section = "<h2>Remaining blockers</h2>" + _table(("Operator", "Why", "What to do", "Where"), rows)
    if report["remedy"]:
        lead, paste = remedy_lines(report["remedy"])
        section += f"<p>{_text(lead)}</p><pre>{_text(paste)}</pre>"
    return section


def _placement(report: Report) -> str:
    if not (placement := report["placement"]):
        return ""
    rows = [(*map(_text, cause), _places(nodes)) for cause, nodes in by_cause(placement["nodes"]).items()]
    table = _table(("Operator", "Why", "What to do", "Where"), rows) if rows else ""
    return f"<h2>Placement</h2><p>{_text(placement_sentence(placement))}</p>{table}"


def _figure(number: float | None) -> str:
    return "" if number is None else f'<span class="nowrap">{number:.2g}</span>'


def _check_cell(check: Report) -> str:
    words = check["verdict"]
    if words == "passed" and check["reason"]:
        words += f", {check['reason']}"
    return f'<span class="{check["verdict"]}">{_text(words)}</span>'


def _passes(report: Report) -> str:
    rows = [
        (
            f'<strong class="nowrap">{_text(name)}</strong>',
            _text(summary),
            _check_cell(check),
            _figure(check["error"]),
            _figure(check["tolerance"]),
        )
        for name, summary, check in check_rows(report)
    ]
    if not rows:
        return ""
    table = _table(("Pass", "What it did", "Check", "Error", "Tolerance"), rows)
    if not report["after"]:
        return f"<h2>Passes that were tried</h2>{table}"
    notes = [f"Unchecked: {note}" for note in unchecked_notes(report)]
    notes += [*condition_notes(report), *report["warnings"]]
    listed = "".join(f"<li>{_text(note)}</li>" for note in notes)
    return f"<h2>Passes</h2>{table}<ul>{listed}</ul>"


def _port_cell(port: Report) -> str:
    return f'<code>{_text(port["name"])}</code> <span class="faint">{_text(port_type(port))}</span>'


def _port_rows(report: Report, side: str, renamed: Report) -> Iterator[tuple[str, str, str]]:
    after = report["after"]
    unmatched = {port["name"]: port for port in after[f"{side}s"]} if after else {}
    for port in report["before"][f"{side}s"]:
        name = port["name"]
        heir = unmatched.pop(renamed.get(name, name), None)
        if heir:
            fate = _port_cell(heir)
        elif name in report["removed_outputs"]:
            fate = f'<span class="faint">removed; it is always {_text(report["removed_outputs"][name])}</span>'
        else:
            fate = '<span class="faint">removed</span>'
        yield side, _port_cell(port), fate if after else ""
    for port in unmatched.values():
        yield side, "", _port_cell(port)


def _interface(report: Report) -> str:
    before = report["before"]
    after = report["after"]
    renamed_inputs = {old: new for old, new in report["renamed"].items() if _is_input(new, after)}
    rows = [*_port_rows(report, "input", renamed_inputs), *_port_rows(report, "output", report["renamed_outputs"])]
    for title, key in (("opset", "opset"), ("IR version", "ir_version"), ("nodes", "nodes")):
        rows.append((title, f"{before[key]:,}", f"{after[key]:,}" if after else ""))
    return "<h2>Interface</h2>" + _table(("", "Before", "After"), rows)


def _cost(report: Report) -> str:
    return "<h2>Cost</h2>" + _table(("", "Before", "After"), cost_rows(report["cost"])) if report["cost"] else ""


def _is_input(name: str, model: Report | None) -> bool:
    return model is not None and any(port["name"] == name for port in model["inputs"])


def _examples(report: Report) -> str:
    def figure(entry: Report, side: str) -> str:
        picture = drawing(entry["example"][side], f"{side} {entry['name']}")
        return f"<figure><figcaption>{side}</figcaption>{picture}</figure>"

    parts = [
        f'<h3>{_text(entry["name"])}</h3><div class="pair">{figure(entry, "before")}{figure(entry, "after")}</div>'
        for entry in report["passes"]
        if entry["example"]
    ]
    if not parts:
        return ""
    return '<h2>One example of each rewrite</h2><p class="faint">Constants are left out.</p>' + "".join(parts)


def page(report: Report) -> str:
    title = _text(f"{Path(report['source'] or 'model').name} for {report['target']['name']}")
    style = Path(__file__).with_name("page.css").read_text(encoding="utf-8")
    usage = "".join(f"<h2>{step}</h2><pre>{_text(code)}</pre>" for step, code in next_steps(report))
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<title>onnxfix: {title}</title>
<style>{style}</style>
</head>
<body>
<h1>{title}</h1>
<div class="faint">onnxfix {_text(report["onnxfix"])}</div>
{_verdict(report)}
{_blockers(report)}
{_placement(report)}
{_interface(report)}
{_cost(report)}
{_passes(report)}
{usage}
{_examples(report)}
</body>
</html>
"""
