"""The messages between onnxfix and the process that holds a runtime. Both sides run this file, so it is Python 3.6.

A message is a marked line of JSON, followed by the bytes of the files that it lists.
"""

import io
import json
import os
import shutil
import signal
import threading
from typing import IO, Any, Dict, List, Mapping, NamedTuple, Optional, Sequence

import numpy as np

# Whatever else a login script prints is skipped.
MARK = b"\x1eonnxfix "
# Reads modules as source from standard input, and starts the server. Nothing need be installed on the other side.
# It is one line without single quotes, so that any login shell passes it on.
# On a Jetson, numpy 1.19.5 dies of SIGILL unless OpenBLAS is told the processor's type.
BOOTSTRAP = (
    "import sys; "
    'sys.path[:] = filter(None, sys.path); sys.version_info >= (3, 6) or sys.exit("Python 3.6 or later is needed"); '
    "import json, os, platform; "
    'platform.machine() == "aarch64" and os.environ.setdefault("OPENBLAS_CORETYPE", "ARMV8"); '
    "given = json.loads(sys.stdin.buffer.readline().decode()); "
    '[eval(compile(text, name, "exec"), vars(sys.modules.setdefault(name, type(sys)(name)))) '
    'for name, text in given["modules"]]; '
    'vars(sys.modules["onnxfix._runtimes.server"])[given.get("entry", "main")](given["modules"], *given["arguments"])'
)
PLACEMENT_SUFFIX = ".placement"
_CHUNK_BYTES = 1 << 20
_LINE_BYTES = 1 << 25
# From here on, an exit code of Windows is the status of an exception, such as an access violation.
_WINDOWS_EXCEPTIONS = 0x80000000


class Trouble(Exception):
    """An adapter's error for what is wrong with the machine and not with the model, such as a busy device."""


class Output(NamedTuple):
    """One output of the model, as an adapter is told of it."""

    name: str
    rank: Optional[int]


class CpuNode(NamedTuple):
    """A node that a runtime has left to the CPU."""

    # The node's name, or one of its outputs.
    name: str
    op: str
    reason: str = ""
    # They tell what a node of the runtime's own making stands for.
    outputs: Sequence[str] = ()


class Placement(NamedTuple):
    """Where a runtime with an accelerator has put the nodes."""

    on_cpu: List[CpuNode]
    # How many parts the accelerator got, if the runtime counts them.
    partitions: Optional[int] = None


class Request(NamedTuple):
    """What an adapter's `run` is given."""

    # The path of the model, in a folder that is the adapter's to write in.
    model: str
    # Each has a value for every input, in the model's order.
    feeds: List[Dict[str, Any]]
    outputs: List[Output]
    # False where numpy cannot hold the inputs or outputs, so that the model can only be built.
    runnable: bool
    settings: Dict[str, Any]

    def place(self, placement: Placement) -> None:
        """Report the placement, once the model is built."""
        with open(self.model + PLACEMENT_SUFFIX, "w") as file:
            json.dump(placement, file)


class Tail:
    """A pipe for a process to print to. Only the last bytes are kept, so a flood fills neither memory nor disk."""

    def __init__(self, limit: int) -> None:
        self._read_end, self.write_end = os.pipe()
        self._limit = limit
        self._kept = bytearray()
        self._reader = threading.Thread(target=self._drain, daemon=True)

    def start(self) -> None:
        """Call this once the process has been given `write_end`."""
        os.close(self.write_end)
        self._reader.start()

    def _drain(self) -> None:
        for chunk in iter(lambda: os.read(self._read_end, 1 << 16), b""):
            self._kept += chunk
            del self._kept[: -self._limit]
        os.close(self._read_end)

    def text(self) -> str:
        """After the process has ended. What it left running may hold the pipe open, and is not waited for."""
        self._reader.join(1.0)
        return bytes(self._kept).decode("utf-8", "replace")


def crash_name(exit_code: int) -> str:
    """The signal or the exception that ended a process, or nothing if it exited by itself."""
    if exit_code < 0:
        return {each.value: each.name for each in signal.Signals}.get(-exit_code, f"signal {-exit_code}")
    return f"exception 0x{exit_code:X}" if exit_code >= _WINDOWS_EXCEPTIONS else ""


def send(stream: IO[bytes], message: Mapping[str, Any], files: Optional[Mapping[str, str]] = None) -> None:
    """`files` maps the name that each file gets on the other side to its path here."""
    files = files or {}
    sizes = [[name, os.path.getsize(path)] for name, path in files.items()]
    stream.write(b"\n" + MARK + json.dumps(dict(message, files=sizes)).encode("ascii") + b"\n")
    for path in files.values():
        with open(path, "rb") as file:
            shutil.copyfileobj(file, stream, _CHUNK_BYTES)
    stream.flush()


def receive(stream: IO[bytes]) -> Dict[str, Any]:
    """The next message. The caller then reads each of its files with `copy_file`."""
    for line in iter(lambda: stream.readline(_LINE_BYTES), b""):
        if line.startswith(MARK):
            return dict(json.loads(line[len(MARK) :].decode("ascii")))
    raise EOFError


def copy_file(stream: IO[bytes], size: int, destination: IO[bytes]) -> None:
    while size:
        chunk = stream.read(min(size, _CHUNK_BYTES))
        if not chunk:
            raise EOFError
        destination.write(chunk)
        size -= len(chunk)


def save_values(path: str, values: Sequence[Any]) -> None:
    """Tensors become arr_0, arr_1 and so on. Sequences, maps and absent optionals add an array `layout`."""
    arrays: List[Any] = []

    def describe(value: Any) -> Any:
        if value is None:
            return None
        if isinstance(value, list):
            return [describe(item) for item in value]
        if isinstance(value, dict):
            return {"pairs": list(value.items())}
        array = np.asarray(value)
        arrays.append(array.astype(str) if array.dtype == object else array)
        return len(arrays) - 1

    layout = [describe(value) for value in values]
    extra: Dict[str, Any] = {} if layout == list(range(len(arrays))) else {"layout": json.dumps(layout)}
    with open(path, "wb") as file:
        np.savez(file, *arrays, **extra)


def load_values(content: bytes) -> List[Any]:
    with np.load(io.BytesIO(content), allow_pickle=False) as stored:

        def build(entry: Any) -> Any:
            if isinstance(entry, list):
                return [build(item) for item in entry]
            if isinstance(entry, dict):
                return dict(entry["pairs"])
            return None if entry is None else stored[f"arr_{entry}"]

        layout = json.loads(str(stored["layout"])) if "layout" in stored.files else range(len(stored.files))
        return [build(entry) for entry in layout]
