"""`onnxfix IN OUT`."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import Any

from onnxfix._cli.commands import Command
from onnxfix._cli.running import options_for, show_summary, working
from onnxfix._commands.repair import Job
from onnxfix._files.save import require_writable
from onnxfix._pipeline.options import Options
from onnxfix._report.text import summary_text
from onnxfix._support.errors import OnnxFixError


def run(command: Command, arguments: dict[str, Any]) -> int:
    options = options_for(command, arguments)
    with working(options):
        report = _repair(Path(arguments["IN"]), Path(arguments["OUT"]), options, _restated(arguments))
    show_summary(report, summary_text(report, colour=sys.stdout.isatty() and not os.environ.get("NO_COLOR")), options)
    return 0


def _restated(arguments: dict[str, Any]) -> list[str]:
    """The command without its options."""
    paths = [f"./{path}" if path.startswith("-") else path for path in (arguments["IN"], arguments["OUT"])]
    words = ["onnxfix", *paths]
    if arguments.get("no_config"):
        words.append("--no-config")
    return words


def _repair(source: Path, destination: Path, options: Options, restated: list[str]) -> dict[str, Any]:
    require_writable(destination)
    job = Job(source, options, restated)
    try:
        job.execute(destination)
    except OnnxFixError as error:
        if options.json and error.report:
            print(json.dumps(error.report, indent=2))
        raise
    return job.record.to_dict()
