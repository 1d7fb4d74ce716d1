"""Printing where a full disk or a closed pipe must not change the exit code."""

from __future__ import annotations

import os
from typing import TextIO


def printed(text: str, stream: TextIO, end: str = "\n") -> bool:
    """Whether the stream took the text. If not, it is discarded from now on, or Python would fail on it at exit."""
    try:
        print(text, file=stream, end=end, flush=True)
    except OSError:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        return False
    return True
