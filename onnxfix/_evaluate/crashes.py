"""Run the check in a child process, and go on where onnxruntime dies on a probe, as it does on some empty tensors."""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Callable, Iterator
from typing import TypeVar

from onnxfix._evaluate.evaluator import RunFailed
from onnxfix._support.errors import VerificationError
from onnxfix._support.isolation import Crashed, isolated

_T = TypeVar("_T")
_NOWHERE = bytes(8)
_MOST_CRASHES = 30


def guarded(job: Callable[[], _T], subject: str) -> _T:
    try:
        return isolated(job)
    except Crashed as crash:
        raise _explained(crash, subject) from None


def _explained(crash: Crashed, subject: str) -> VerificationError:
    advice = "Allow more with --time-limit SECONDS, pass" if crash.timed_out else "Pass"
    return VerificationError(
        f"While checking {subject}, onnxruntime {crash}. {advice} realistic inputs with --input-data, "
        "or skip the check with --no-verify."
    )


class CrashLog:
    """A record of the runs that killed the check's child process.

    The child notes each risky run in memory that it shares with its parent, which so learns what killed it.
    """

    def __init__(self) -> None:
        self._current = mmap.mmap(-1, len(_NOWHERE))
        self._fatal: dict[bytes, str] = {}

    @contextlib.contextmanager
    def risking(self, description: str) -> Iterator[None]:
        """In the child. A run of this description that killed an earlier child fails like any other."""
        mark = hash(description).to_bytes(len(_NOWHERE), "little", signed=True)  # Forked children hash alike.
        if mark in self._fatal:
            raise RunFailed(f"onnxruntime {self._fatal[mark]}")
        self._current[:] = mark
        try:
            yield
        except Exception:  # Not what ends a thread that hung: that leaves the mark, as a killed child does.
            self._current[:] = _NOWHERE
            raise
        self._current[:] = _NOWHERE

    def guarded(self, job: Callable[[], _T], subject: str) -> _T:
        """The job's result. It starts again after each crash in a risky run."""
        while True:
            self._current[:] = _NOWHERE
            try:
                return isolated(job)
            except Crashed as crash:
                mark = self._current[:]
                if mark == _NOWHERE or len(self._fatal) >= _MOST_CRASHES:
                    raise _explained(crash, subject) from None
                self._fatal[mark] = str(crash)
