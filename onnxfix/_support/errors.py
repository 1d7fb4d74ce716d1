"""The errors that users catch, and the wording that their messages share."""

from __future__ import annotations

import contextlib
import difflib
import errno
from collections.abc import Iterable, Iterator
from typing import Any


class OnnxFixError(Exception):
    """The base of every error that onnxfix raises on purpose.

    ``report`` is the JSON report of the run so far, or None if the run did not start.
    """

    exit_code = 2

    def __init__(self, message: str, report: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.report = report


class UnsupportedError(OnnxFixError):
    """The target objects to something that no pass can repair."""

    exit_code = 1


class InputError(OnnxFixError):
    """An option or a file cannot be used."""

    exit_code = 2


class VerificationError(OnnxFixError):
    """The numeric check failed, or needs inputs that could not be made up."""

    exit_code = 3


@contextlib.contextmanager
def memory_guard() -> Iterator[None]:
    """Turn running out of memory into one of our errors."""
    try:
        yield
    except MemoryError as error:
        detail = f" ({brief(error)})" if str(error) else ""
        raise InputError(
            f"There is not enough memory for this model{detail}. Nothing was written. "
            "Free some memory, or run onnxfix on a larger machine: the result works anywhere."
        ) from None


@contextlib.contextmanager
def disk_guard() -> Iterator[None]:
    """Turn a full disk into one of our errors, where nothing nearer knows which file it was."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise InputError(
            f"{error.filename or 'A temporary file or the output'} cannot be written: {error.strerror}. "
            "Make room, or set TMPDIR to a folder on another disk."
        ) from None


def unknown_name(kind: str, name: object, valid: Iterable[str]) -> InputError:
    choices = list(valid)
    close = difflib.get_close_matches(str(name), choices, 1)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    return InputError(f"There is no {kind} {name!r}.{guess} Choose from: {', '.join(choices) or '(none)'}.")


def brief(error: object, limit: int = 400) -> str:
    """A library's error text on one line."""
    text = " ".join(str(error).split())
    return text if len(text) <= limit else f"{text[: limit // 3]} ... {text[-2 * limit // 3 :]}"
