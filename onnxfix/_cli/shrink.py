"""`onnxfix shrink`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnxfix._cli.commands import Command
from onnxfix._cli.running import options_for, show_summary, working
from onnxfix._commands.shrink import shrink
from onnxfix._report.faults import VERBS
from onnxfix._report.text import wrapped
from onnxfix._support.wording import counted, first_few


def run(command: Command, arguments: dict[str, Any]) -> int:
    options = options_for(command, arguments)
    with working(options):
        report = shrink(Path(arguments["IN"]), Path(arguments["OUT"]), options)
    show_summary(report, "\n".join(map(wrapped, _sentences(report))), options)
    return 0 if report["output"] else 1


def _sentences(report: Mapping[str, Any]) -> list[str]:
    runtime = report["runtime"][0].upper() + report["runtime"][1:]
    if not report["output"]:
        outcome = "gets {} right" if report["ran"] else "accepts {}, without running it"
        return [f"{runtime} {outcome.format(report['source'])}, so there is nothing to shrink."]
    places = first_few([node["node"] for node in report["nodes"]], 8)
    arrays = "inputs and right outputs" if report["has_outputs"] else "inputs (no evaluator can give its outputs)"
    sentences = [
        f"{runtime} {VERBS[report['symptom']]} {report['what']}{f', at {places}' if places else ''}.",
        f"{'The difference' if report['symptom'] == 'wrong' else 'Its words'}: {report['said'] or 'none'}",
        f"{report['output']} shows it with {counted(report['size'], 'node')}, and {report['arrays']} has its {arrays}. "
        f"That took {counted(report['runs'], 'run')}.",
    ]
    if report["holds_weights"]:
        sentences.append("It still holds some of your weights: no others were found that show the fault.")
    else:
        sentences.append("It holds none of your weights.")
    if report["holds_notes"]:
        sentences.append("It still holds your doc strings and metadata: with others, the fault goes away.")
    if report["holds_values"]:
        sentences.append("Its inputs are values from inside your model: with others, the fault goes away.")
    return sentences
