"""What the commands that need the engine share: their options, and how they print."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from onnxfix._cli.commands import Command
from onnxfix._cli.config import settings_of, with_settings
from onnxfix._cli.streams import printed
from onnxfix._pipeline.options import Options
from onnxfix._report.text import printable
from onnxfix._support import progress, tracing
from onnxfix._support.errors import InputError


def options_for(command: Command, arguments: Mapping[str, Any]) -> Options:
    """The flags that were given, and the settings for those that were not."""
    model = arguments.get("IN") or arguments.get("A")
    settings = settings_of(command, arguments)
    options, origin = with_settings(command, arguments, settings, model)
    for path in filter(None, (arguments.get("OUT"), options.rest, options.report, options.learn)):
        if settings and os.path.exists(path) and settings.path.samefile(path):
            raise InputError(f"{path} holds the settings of this run. Choose another path.")
    if origin and not options.json:
        print(printable(origin), file=sys.stderr)
    return options


@contextlib.contextmanager
def working(options: Options) -> Iterator[None]:
    """Show the trace if it was asked for, or else progress."""
    # A program that asks for JSON may well read both streams as one.
    is_quiet = options.trace or (options.json and not sys.stderr.isatty())
    with tracing.shown(options.trace), contextlib.nullcontext() if is_quiet else progress.shown_on(sys.stderr):
        yield


def show(report: object, text: str, options: Options) -> None:
    """The answer of a command that writes no file. A reader that has gone away does not change its verdict."""
    try:
        print(_form(report, text, options), flush=True)
    except BrokenPipeError:
        printed("", sys.stdout, end="")


def show_summary(report: object, text: str, options: Options) -> None:
    """Once OUT is written, a full log or a reader that has gone away must not turn success into failure."""
    if not printed(_form(report, text, options), sys.stdout):
        printed("onnxfix: the work is done, but standard output did not take its summary.", sys.stderr)


def _form(report: object, text: str, options: Options) -> str:
    return json.dumps(report, indent=2) if options.json else text
