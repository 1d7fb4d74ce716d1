"""The pipes to one server process, with deadlines."""

from __future__ import annotations

import io
import json
import subprocess
import threading
import time
from collections.abc import Callable, Mapping
from concurrent import futures
from typing import IO, Any, TypeVar, cast

from onnxfix._runtimes import protocol
from onnxfix._runtimes.transports import Transport
from onnxfix._support import progress
from onnxfix._support.errors import brief

_T = TypeVar("_T")
_FAREWELL_SECONDS = 5.0
_TICK_SECONDS = 0.1
_ERROR_BYTES = 1 << 16
_WRITE_BYTES = 1 << 16


class Broken(Exception):
    """The other side has gone, or is silent. The message says how."""


class Troubled(Broken):
    """The other side could not do its work, through no fault of the model: its disk is full, or its device busy."""


class _Pipe(io.RawIOBase):
    """One end of a pipe, which reports each time that something has moved."""

    def __init__(self, file: IO[bytes], moved: Callable[[], None]) -> None:
        self._file = cast(io.FileIO, file)
        self._moved = moved

    def readable(self) -> bool:
        return True

    def writable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int | None:
        count = self._file.readinto(buffer)
        self._moved()
        return count

    def write(self, data: Any) -> int:
        rest = memoryview(data)
        while rest:
            rest = rest[self._file.write(rest[:_WRITE_BYTES]) :]
            self._moved()
        return len(data)


class Channel:
    """The pipes to one server process, with deadlines. A thread does the waiting, as Windows cannot poll a pipe."""

    def __init__(self, transport: Transport, patience: float) -> None:
        """`patience` is how long a transfer may stand still."""
        self._errors = protocol.Tail(_ERROR_BYTES)
        try:
            self._process = subprocess.Popen(
                transport.words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._errors.write_end, bufsize=0
            )
        except OSError as error:
            raise Broken(f"{transport.words[0]} does not start: {error.strerror}") from None
        finally:
            self._errors.start()
        assert self._process.stdin and self._process.stdout
        self._pipes = (self._process.stdin, self._process.stdout)
        self._patience = patience
        self._last_move = 0.0
        self._outgoing = cast(IO[bytes], _Pipe(self._process.stdin, self._moved))
        self._replies = io.BufferedReader(_Pipe(self._process.stdout, self._moved))

    def send_line(self, content: object) -> None:
        self._watched(lambda: self._outgoing.write(json.dumps(content).encode("ascii") + b"\n"))

    def send(self, message: Mapping[str, Any], files: Mapping[str, str]) -> None:
        self._watched(lambda: protocol.send(self._outgoing, message, files))

    def receive(self, seconds: float) -> tuple[dict[str, Any], list[bytes]]:
        """The next message, which must begin within this time, and the contents of its files."""
        message = self._watched(lambda: protocol.receive(self._replies), time.monotonic() + seconds)
        if "trouble" in message:
            raise Troubled(brief(message["trouble"]).rstrip("."))
        return message, self._watched(lambda: [self._content(size) for _, size in message["files"]])

    def _content(self, size: int) -> bytes:
        content = io.BytesIO()
        protocol.copy_file(self._replies, size, content)
        return content.getvalue()

    def _moved(self) -> None:
        self._last_move = time.monotonic()

    def _watched(self, transfer: Callable[[], _T], deadline: float | None = None) -> _T:
        """Give up at the deadline, or without one when nothing moves any more."""
        self._moved()
        outcome = _in_background(transfer)
        while not futures.wait([outcome], _TICK_SECONDS).done:
            if time.monotonic() > (deadline or self._last_move + self._patience):
                raise Broken("there was no answer in time")
            progress.tick()
        try:
            return outcome.result()
        except (EOFError, OSError, ValueError) as error:  # Windows calls a broken pipe an invalid argument.
            if isinstance(error, OSError) and error.filename:
                raise Troubled(f"{error.filename} cannot be read: {error.strerror}") from None
            raise Broken(self._last_words()) from None

    def _last_words(self) -> str:
        self.close()
        lines = self._errors.text().strip().splitlines()
        if lines and lines[0].startswith("Traceback"):
            lines = lines[-1:]
        code = self._process.returncode
        crash = protocol.crash_name(code)
        ending = f"it was killed by {crash}" if crash else f"it exited with code {code}"
        return brief(" ".join(lines[-4:])).rstrip(".") or ending

    def close(self) -> None:
        """The closing of its pipes tells the server to stop its run and remove its files."""
        for pipe in self._pipes:
            _in_background(pipe.close)  # On Windows this waits for a transfer that was given up.
        try:
            self._process.wait(_FAREWELL_SECONDS)
        except subprocess.TimeoutExpired:
            pass
        finally:
            self._process.kill()
            self._process.wait()


def _in_background(job: Callable[[], _T]) -> futures.Future[_T]:
    """Unlike an executor's thread, this one does not keep Python from exiting."""
    outcome: futures.Future[_T] = futures.Future()

    def run() -> None:
        try:
            outcome.set_result(job())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome
