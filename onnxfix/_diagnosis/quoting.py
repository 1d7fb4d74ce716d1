"""A runtime's words, as a target file that may be published can hold them."""

from __future__ import annotations

import os
import re
import tempfile

_TRACE = re.compile(r"(Traceback \(most recent call last\)|Stack trace|File \"[^\"]*\", line \d+)", re.IGNORECASE)
_EXCEPTION = re.compile(r"(?<!\S)[\w.]*(?:Error|Exception|Exit|Fail\w*|Invalid\w+|NotImplemented): ")
_START = r"(?:~?/|[A-Za-z]:[\\/]|\\\\|\.\.?[\\/])"
_PATH = re.compile(
    rf"(?<=['\"]){_START}[^'\"]+(?=['\"])|(?<![\w)\]]){_START}[^\s'\",;:()]+|[\w.-]+(?:[\\/][\w.-]+){{2,}}"
)


def quotable(said: str) -> str:
    """Of a stack trace only the error is kept, and each path becomes three dots."""
    if trace := _TRACE.search(said):
        errors = list(_EXCEPTION.finditer(said, trace.end()))
        said = said[: trace.start()] + (said[errors[-1].start() :] if errors else "")
    # These may have spaces in their names.
    for folder in sorted((os.getcwd(), tempfile.gettempdir(), os.path.expanduser("~")), key=len, reverse=True):
        said = said.replace(folder, folder.replace(" ", "_"))
    return _PATH.sub("...", said).strip()
