"""`onnxfix measure`."""

from __future__ import annotations

import json
import shlex
import sys
from pathlib import Path
from typing import Any

from onnxfix._cli.commands import Command
from onnxfix._cli.running import options_for, show_summary, working
from onnxfix._commands.measure import measure
from onnxfix._report.text import printable, wrapped
from onnxfix._support.wording import counted

_ROWS_SHOWN = 20


def run(command: Command, arguments: dict[str, Any]) -> int:
    options = options_for(command, arguments)
    try:
        with working(options):
            report = measure(
                Path(arguments["OUT"]), options, arguments.get("ops") or (), arguments.get("no_run", False)
            )
    except KeyboardInterrupt:
        print("Run the same command again to go on from here.", file=sys.stderr)
        raise
    show_summary(report, _summary(report), options)
    return 0


def _summary(report: dict[str, Any]) -> str:
    tried = f"{counted(report['forms'], 'form')} of {counted(len(report['operators']), 'operator')}"
    lines = [f"Tried {tried} in {counted(report['runs'], 'run')} of {report['runtime']}; {report['failed']} failed."]
    if report["on_cpu"] is not None:
        lines.append(f"It left {report['on_cpu']} to the CPU.")
    if report["resumed"]:
        lines.append(f"{counted(report['resumed'], 'answer')} came from the run that was cut short.")
    if report["forms"] and not report["outputs_compared"]:
        lines.append("It built the models without running them, so wrong results could not be seen.")
    lines += [f"  {key} = {json.dumps(value)}" for key, value in report["settings"].items()]
    rows = report["restrictions"]
    lines += [f"  {row['ops']}: it {row['why']}" for row in rows[:_ROWS_SHOWN]]
    if len(rows) > _ROWS_SHOWN:
        lines.append(f"  ... and {counted(len(rows) - _ROWS_SHOWN, 'more restriction')}")
    if report["not_measured"]:
        lines.append(f"Not measured, for want of forms to try: {', '.join(report['not_measured'])}.")
    wrote = printable(f"Wrote {report['file']}. Use it with --target {shlex.quote(report['file'])}")
    return "\n".join([*map(wrapped, lines), wrote])
