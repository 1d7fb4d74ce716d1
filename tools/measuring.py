"""Time and memory of a command, its child processes included. For Linux."""

from __future__ import annotations

import contextlib
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

CACHE = Path(__file__).parent.parent / ".cache"
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


@dataclass(frozen=True)
class Run:
    code: int
    said: str
    seconds: float
    # With that of the child processes that it waited for.
    cpu_seconds: float
    # The larger of the peak of any one process, and the sampled sum over all of them. Mapped files count.
    peak_mb: float
    # The sampled sum of anonymous memory, which leaves mapped files out.
    private_mb: float


def program(name: str) -> str:
    return str(Path(sys.executable).with_name(name))


def _kilobytes(process: psutil.Process) -> tuple[int, int]:
    """Resident and anonymous memory. Pages that a forked child shares with its parent count twice."""
    resident = private = highest = 0
    with contextlib.suppress(psutil.Error, OSError):
        for member in (process, *process.children(recursive=True)):
            fields = dict(line.split(":", 1) for line in Path(f"/proc/{member.pid}/status").read_text().splitlines())
            resident += int(fields.get("VmRSS", "0 kB").split()[0])
            highest = max(highest, int(fields.get("VmHWM", "0 kB").split()[0]))
            private += int(fields.get("RssAnon", "0 kB").split()[0])
    return max(resident, highest), private


def measure(command: Sequence[object]) -> Run:
    with tempfile.TemporaryFile("w+") as log:
        start, peak, private = time.perf_counter(), 0, 0
        child = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
        watched = psutil.Process(child.pid)
        while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
            peak, private = map(max, (peak, private), _kilobytes(watched))
            time.sleep(0.02)
        seconds, child.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(ended[1])
        log.seek(0)
        cpu_seconds = ended[2].ru_utime + ended[2].ru_stime
        return Run(child.returncode, log.read(), seconds, cpu_seconds, peak / 1024, private / 1024)


def hardware() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    name = next((line.split(": ")[1] for line in lines if line.startswith("model name")), platform.machine())
    memory = psutil.virtual_memory().total / 2**30
    return f"{os.cpu_count()} cores of {name}, {memory:.0f} GB, Python {platform.python_version()}"


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_head(*cells: str) -> None:
    print()
    print_row(*cells)
    print("|" + "---|" * len(cells))
