"""The entry point: parse, dispatch, and turn errors into a message and an exit code."""

from __future__ import annotations

import atexit
import gc
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence

from onnxfix._cli.arguments import parse
from onnxfix._cli.streams import printed
from onnxfix._report.text import printable
from onnxfix._support import threaded
from onnxfix._support.bugs import InternalError
from onnxfix._support.errors import OnnxFixError, disk_guard, memory_guard

# As a shell reports SIGINT and SIGPIPE.
_INTERRUPTED = 130
_PIPE_CLOSED = 141


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    if argv is not None:
        return _run(argv)
    # The graph has no cycles to collect, and looking for them gets slower as it grows.
    gc.set_threshold(200_000, 50, 100)
    # Python's last collections would take a sixth of a small repair's time. Without fork, onnxsim runs in this
    # process, and reports leaks unless they take place.
    if hasattr(os, "fork"):
        atexit.register(gc.freeze)
    # Unwinding removes a half-written file, which dying at once would leave behind.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    code = _run(sys.argv[1:])
    if threaded.is_stuck():
        os._exit(code)
    return code


def _run(argv: Sequence[str]) -> int:
    try:
        command, arguments = parse(list(argv))
        with memory_guard(), disk_guard():
            code: int = importlib.import_module(f"onnxfix._cli.{command.name}").run(command, arguments)
            sys.stdout.flush()
        return code
    except OnnxFixError as error:
        return _ended(printable(error, keep="\n" if error.exit_code == 1 else ""), error.exit_code)
    except InternalError as error:
        return _ended(printable(error), error.exit_code)
    except KeyboardInterrupt:
        return _ended("interrupted.", _INTERRUPTED)
    except BrokenPipeError:
        printed("", sys.stdout, end="")
        return _PIPE_CLOSED


def _ended(message: str, code: int) -> int:
    printed("", sys.stdout, end="")
    printed(f"onnxfix: {message}", sys.stderr)
    return code
