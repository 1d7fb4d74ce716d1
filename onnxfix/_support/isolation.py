"""Run native code where a crash or a hang becomes an exception: in a forked child, or without fork in a thread."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any, TypeVar, cast

from onnxfix._support import threaded
from onnxfix._support.crashed import Crashed
from onnxfix._support.errors import OnnxFixError

if sys.platform != "win32":
    from onnxfix._support import forked

__all__ = ["Crashed", "isolated", "time_limit"]

_T = TypeVar("_T")


def isolated(job: Callable[[], _T]) -> _T:
    """The job's result, or its exception. A thread keeps the time limit, but does not survive a native crash."""
    call = threaded.call
    if sys.platform != "win32" and hasattr(os, "fork"):
        call = forked.call
    succeeded, result = call(lambda: _answer(job))
    if not succeeded:
        raise result
    return cast(_T, result)


def time_limit(seconds: float, stop: Callable[[], None] | None = None) -> contextlib.AbstractContextManager[None]:
    """Inside `isolated`, end the job if the block takes longer. An enclosing limit pauses meanwhile.

    A thread cannot be killed, so `stop` asks the block's native code to return.
    """
    if sys.platform != "win32" and hasattr(os, "fork"):
        return forked.time_limit(seconds)
    return threaded.time_limit(seconds, stop)


def _answer(job: Callable[[], object]) -> tuple[bool, Any]:
    """Whether the job succeeded, and its result or its exception."""
    try:
        return True, job()
    except (OnnxFixError, Crashed) as error:
        return False, error
    except MemoryError:
        return False, Crashed("ran out of memory")
    except Exception:
        return False, RuntimeError(f"in an isolated job:\n{traceback.format_exc()}")
