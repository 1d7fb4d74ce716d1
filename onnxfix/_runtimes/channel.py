"""The pipes to one server process, with deadlines."""

from __future__ import annotations

import contextlib
import io
import json
import os
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from typing import IO, Any, cast

from onnxfix._runtimes import protocol
from onnxfix._runtimes.transports import Transport
from onnxfix._support import progress
from onnxfix._support.errors import brief

_FAREWELL_SECONDS = 5.0


class Broken(Exception):
    """The other side has gone, or is silent. The message says how."""


class _Pipe(io.RawIOBase):
    """One end of a pipe that gives up once nothing has moved for `patience` seconds, or at `deadline`."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.patience = 0.0
        self.deadline: float | None = None
        os.set_blocking(file.fileno(), False)

    def readable(self) -> bool:
        return True

    def writable(self) -> bool:
        return True

    def _wait_for(self, event: int) -> None:
        poller = select.poll()
        poller.register(self._file, event)
        deadline = self.deadline or time.monotonic() + self.patience
        while time.monotonic() < deadline:
            if poller.poll(100):
                return
            progress.tick()
        raise TimeoutError

    def readinto(self, buffer: Any) -> int:
        self._wait_for(select.POLLIN)
        return os.readv(self._file.fileno(), [buffer])

    def write(self, data: Any) -> int:
        rest = memoryview(data)
        while rest:
            self._wait_for(select.POLLOUT)
            rest = rest[os.write(self._file.fileno(), rest) :]
        return len(data)


class Channel:
    """The pipes to one server process, with deadlines."""

    def __init__(self, transport: Transport, patience: float) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the channel)
        try:
            self._process = subprocess.Popen(
                transport.words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._errors, bufsize=0
            )
        except OSError as error:
            self._errors.close()
            raise Broken(f"{transport.words[0]} does not start: {error.strerror}") from None
        assert self._process.stdin and self._process.stdout
        self._pipes = (self._process.stdin, self._process.stdout)
        self._outgoing = _Pipe(self._process.stdin)
        self._incoming = _Pipe(self._process.stdout)
        self._outgoing.patience = self._incoming.patience = patience
        self._replies = io.BufferedReader(self._incoming)

    def send_line(self, content: object) -> None:
        with self._watched():
            self._outgoing.write(json.dumps(content).encode("ascii") + b"\n")

    def send(self, message: Mapping[str, Any], files: Mapping[str, str]) -> None:
        with self._watched():
            protocol.send(cast(IO[bytes], self._outgoing), message, files)

    def receive(self, seconds: float) -> tuple[dict[str, Any], list[bytes]]:
        """The next message, which must begin within this time, and the contents of its files."""
        with self._watched():
            self._incoming.deadline = time.monotonic() + seconds
            message = protocol.receive(self._replies)
            self._incoming.deadline = None
            contents = []
            for _, size in message["files"]:
                content = io.BytesIO()
                protocol.copy_file(self._replies, size, content)
                contents.append(content.getvalue())
            return message, contents

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise Broken("there was no answer in time") from None
        except (EOFError, BrokenPipeError, json.JSONDecodeError):
            raise Broken(self._last_words()) from None

    def _last_words(self) -> str:
        self._stop()
        self._errors.seek(0)
        lines = self._errors.read().decode("utf-8", "replace").strip().splitlines()
        if lines and lines[0].startswith("Traceback"):
            lines = lines[-1:]
        code = self._process.returncode
        ending = f"it was killed by {signal.Signals(-code).name}" if code < 0 else f"it exited with code {code}"
        return brief(" ".join(lines[-4:])).rstrip(".") or ending

    def _stop(self) -> None:
        """The end of its input tells the server to stop its run and remove its files."""
        for pipe in self._pipes:
            pipe.close()
        try:
            self._process.wait(_FAREWELL_SECONDS)
        except subprocess.TimeoutExpired:
            pass
        finally:
            self._process.kill()
            self._process.wait()

    def close(self) -> None:
        self._stop()
        self._errors.close()
