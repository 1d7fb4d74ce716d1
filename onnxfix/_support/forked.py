"""Run a job in a forked child, where a crash or a hang becomes an exception and imports are already paid for."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import os
import pickle
import select
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NoReturn, TypeVar, cast

from onnxfix._support import progress
from onnxfix._support.crashed import Crashed

assert sys.platform != "win32"

_T = TypeVar("_T")

_TICK_MILLISECONDS = 100
_LONGEST_TIMER_SECONDS = 1e8
_PR_SET_PDEATHSIG = 1
# Looked up now: after a fork, another thread may have left the loader locked.
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
_in_child = False


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """In a child, end it if the block takes longer."""
    if not _in_child:
        yield
        return
    enclosing, _ = signal.setitimer(signal.ITIMER_REAL, min(seconds, _LONGEST_TIMER_SECONDS))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, enclosing)


def _die_with(parent: int) -> None:
    """In a new child: on Linux, have the kernel kill it when the thread that started it ends, however that ends."""
    if _prctl:
        _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)


def call(job: Callable[[], _T]) -> _T:
    """The job must not raise."""
    child, read_end = _start(job)
    try:
        with os.fdopen(read_end, "rb") as pipe:
            answer = _receive(pipe)
    except BaseException:
        with contextlib.suppress(ProcessLookupError):
            os.kill(child, signal.SIGKILL)
        raise
    finally:
        exit_code = _wait(child)
    if answer is None:
        raise _crash(exit_code)
    return cast(_T, answer[0])


def _start(job: Callable[[], object]) -> tuple[int, int]:
    """The child's id, and the descriptor on which it answers."""
    parent = os.getpid()
    read_end, write_end = os.pipe()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # The child touches no lock of the caller's threads.
            child = os.fork()
        if child == 0:
            os.close(read_end)
            _serve(job, parent, write_end)
    except OSError as error:
        os.close(read_end)
        raise Crashed(f"could not be started ({error.strerror})") from None
    finally:
        os.close(write_end)
    return child, read_end


def _receive(pipe: BinaryIO) -> tuple[Any] | None:
    poller = select.poll()
    poller.register(pipe)
    while not poller.poll(_TICK_MILLISECONDS):
        progress.tick()
    try:
        return (pickle.load(pipe),)
    except (EOFError, pickle.UnpicklingError):
        return None


def _wait(child: int) -> int | None:
    """The exit code, unless the host program ignores SIGCHLD or collects every child itself."""
    try:
        _, status = os.waitpid(child, 0)
    except ChildProcessError:
        return None
    return os.waitstatus_to_exitcode(status)


def _crash(exit_code: int | None) -> Crashed:
    if exit_code is None:
        return Crashed("crashed or went past the time limit", timed_out=True)
    if exit_code == -signal.SIGALRM:
        return Crashed("went past the time limit", timed_out=True)
    if exit_code < 0:
        names = {number.value: number.name for number in signal.Signals}
        return Crashed(f"was killed by {names.get(-exit_code, f'signal {-exit_code}')}")
    return Crashed(f"exited with code {exit_code}")


def _serve(job: Callable[[], object], parent: int, write_end: int) -> NoReturn:
    global _in_child
    status = 1
    try:
        _in_child = True
        _die_with(parent)
        faulthandler.disable()  # A crash here is reported as a message.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
        # In a host that has closed its standard streams, the pipe has one of their numbers.
        while write_end <= 2:
            write_end = os.dup(write_end)
        _silence()
        answer = job()
        with os.fdopen(write_end, "wb") as pipe:
            pickle.dump(answer, pipe, pickle.HIGHEST_PROTOCOL)
        status = 0
    finally:
        os._exit(status)


def _silence() -> None:
    progress.silence()
    warnings.simplefilter("ignore")
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for stream in (1, 2):
        os.dup2(nowhere, stream)
