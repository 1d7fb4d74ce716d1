"""Run a job in a thread that is given up when it hangs, for systems without fork."""

from __future__ import annotations

import contextlib
import ctypes
import math
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from onnxfix._support import progress
from onnxfix._support.crashed import Crashed

_T = TypeVar("_T")
_TICK_SECONDS = 0.1
_UNWINDING_SECONDS = 2.0


class _GivenUp(BaseException):
    """Raised in a job that nothing waits for any more. It is no Exception, so that the job does not handle it."""


class _Worker(threading.Thread, Generic[_T]):
    def __init__(self, job: Callable[[], _T]) -> None:
        super().__init__(daemon=True)
        self._job = job
        self.results: list[_T] = []
        # When the innermost time limit ends, and what stops its native code.
        self.limit: tuple[float, Callable[[], None] | None] = (math.inf, None)

    def run(self) -> None:
        with contextlib.suppress(_GivenUp):
            self.results.append(self._job())

    def give_up(self) -> None:
        """Python code stops at once, and native code when it returns."""
        _, stop = self.limit
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self.ident or 0), ctypes.py_object(_GivenUp))
        if stop:
            stop()
        self.join(_UNWINDING_SECONDS)


def call(job: Callable[[], _T]) -> _T:
    """The job must not raise."""
    worker = _Worker(job)
    with warnings.catch_warnings(action="ignore"):
        worker.start()
        try:
            while worker.is_alive():
                if time.monotonic() > worker.limit[0]:
                    raise Crashed("went past the time limit", timed_out=True)
                progress.tick()
                worker.join(_TICK_SECONDS)
        except BaseException:
            worker.give_up()
            raise
    if not worker.results:
        raise Crashed("exited")
    return worker.results[0]


def is_stuck() -> bool:
    """Whether a job that was given up is still in native code, which can abort Python as it shuts down."""
    return any(isinstance(thread, _Worker) for thread in threading.enumerate())


@contextlib.contextmanager
def time_limit(seconds: float, stop: Callable[[], None] | None) -> Iterator[None]:
    """In a job's thread, have it given up if the block takes longer."""
    worker = threading.current_thread()
    if not isinstance(worker, _Worker):
        yield
        return
    deadline, enclosing_stop = worker.limit
    left = deadline - time.monotonic()
    worker.limit = (time.monotonic() + seconds, stop)
    try:
        yield
    finally:
        worker.limit = (time.monotonic() + left, enclosing_stop)
