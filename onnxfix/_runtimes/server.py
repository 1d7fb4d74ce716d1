"""The process that holds a runtime, on this machine or another. It is sent there as source, so it is Python 3.6.

It imports the runtime once, and forks for each model, so a crash or a hang costs neither the import nor the connection.
"""

import contextlib
import ctypes
import os
import re
import select
import shutil
import signal
import sys
import tempfile
import time
from typing import IO, Any, Dict, List, Optional, Tuple

from onnxfix._runtimes.protocol import Output, Request, copy_file, load_values, receive, save_values, send

# Writing now and then is how this side learns of a connection that was cut without a word.
_HEARTBEAT_SECONDS = 5.0
_LOG_BYTES = 1 << 22
_REFUSED_EXIT = 97
_CRASHED_EXIT = 98


class _Janitor:
    """A process that outlives the server, however that ends, to stop the run in progress and remove the folder."""

    def __init__(self, folder: str, inherited: List[int]) -> None:
        read_end, self.pipe = os.pipe()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                os.setsid()
                for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                    signal.signal(each, signal.SIG_IGN)
                for descriptor in (self.pipe, *inherited):
                    os.close(descriptor)
                self._wait_and_clean(read_end, folder)
            finally:
                os._exit(0)
        os.close(read_end)

    @staticmethod
    def _wait_and_clean(read_end: int, folder: str) -> None:
        group = 0
        for line in os.fdopen(read_end):
            group = int(line)
        if group:
            _kill_group(group)
        shutil.rmtree(folder, ignore_errors=True)

    def watch(self, group: int) -> None:
        """Name the process group of the run in progress, or 0 for none."""
        os.write(self.pipe, f"{group}\n".encode("ascii"))

    def finish(self) -> None:
        os.close(self.pipe)
        os.waitpid(self._pid, 0)


def _kill_group(group: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def _end_of(path: str) -> str:
    if not os.path.exists(path):
        return ""
    with open(path, "rb") as file:
        file.seek(max(0, os.path.getsize(path) - _LOG_BYTES))
        return file.read().decode("utf-8", "replace")


class _Server:
    def __init__(self, adapter: Any, settings: Dict[str, Any]) -> None:
        self._adapter = adapter
        self._settings = settings
        self._requests = sys.stdin.buffer
        # A runtime that prints must not write into the replies.
        self._replies: IO[bytes] = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        self._root = tempfile.mkdtemp(prefix="onnxfix-")
        self._janitor = _Janitor(self._root, [0, 1, 2, self._replies.fileno()])

    def serve(self, start_seconds: float) -> None:
        try:
            signal.alarm(int(start_seconds) + 1)
            greeting = self._greeting()
            signal.alarm(0)
            send(self._replies, greeting)
            while True:
                self._wait(None, None)
                self._answer(receive(self._requests))
        except (EOFError, BrokenPipeError, KeyboardInterrupt):
            pass
        finally:
            self._janitor.finish()

    def _greeting(self) -> Dict[str, Any]:
        try:
            return {"release": str(self._adapter.release())}
        except Exception as error:
            return {"missing": f"{type(error).__name__}: {error}"}

    def _wait(self, worker: Optional[int], deadline: Optional[float]) -> Optional[int]:
        """Without a worker, wait for a request. With one, give its status, or None once the deadline has passed."""
        pause = 0.002 if worker else _HEARTBEAT_SECONDS
        beat = time.monotonic()
        while True:
            if select.select([self._requests], [], [], pause)[0]:
                if worker:  # onnxfix says nothing during a run, so it has gone.
                    raise EOFError
                return None
            if worker:
                pid, status = os.waitpid(worker, os.WNOHANG)
                if pid:
                    return status
                pause = min(0.05, pause * 1.2)
            if deadline and time.monotonic() > deadline:
                return None
            if time.monotonic() - beat >= _HEARTBEAT_SECONDS:
                beat = time.monotonic()
                self._replies.write(b"\n")
                self._replies.flush()

    def _answer(self, message: Dict[str, Any]) -> None:
        folder = tempfile.mkdtemp(dir=self._root)
        for name, size in message["files"]:
            path = os.path.join(folder, name)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "wb") as file:
                copy_file(self._requests, size, file)
        symptom, said = self._outcome(self._run_worker(folder, message), folder)
        results = [f"results{index}.npz" for index in range(len(message["feeds"]))]
        files = {name: os.path.join(folder, name) for name in results}
        has_run = not symptom and all(map(os.path.exists, files.values()))
        send(self._replies, {"symptom": symptom, "said": said}, files if has_run else None)
        shutil.rmtree(folder, ignore_errors=True)

    def _run_worker(self, folder: str, message: Dict[str, Any]) -> Optional[int]:
        """The worker's wait status, or None if it went past the time limit."""
        worker = os.fork()
        if worker == 0:
            code = _CRASHED_EXIT
            try:
                self._detach(folder)
                code = self._work(folder, message)
            finally:
                os._exit(code)
        status = None
        try:
            status = self._wait(worker, time.monotonic() + message["seconds"])
        finally:
            if status is None:
                os.kill(worker, signal.SIGKILL)
                os.waitpid(worker, 0)
            _kill_group(worker)  # Whatever it started.
            self._janitor.watch(0)
        return status

    def _detach(self, folder: str) -> None:
        """In the worker: a process group of its own, and nothing of the connection."""
        os.setsid()
        self._janitor.watch(os.getpid())
        os.close(self._janitor.pipe)
        os.close(self._replies.fileno())
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        log = os.open(os.path.join(folder, "log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        # A runtime that is killed cannot remove its own temporary files.
        tempfile.tempdir = os.environ["TMPDIR"] = tempfile.mkdtemp(dir=folder)

    def _work(self, folder: str, message: Dict[str, Any]) -> int:
        feeds = [load_values(_read(os.path.join(folder, name))) for name in message["feeds"]]
        request = Request(
            os.path.join(folder, message["model"]),
            [dict(zip(message["inputs"], values)) for values in feeds],
            [Output(*output) for output in message["outputs"]],
            message["runnable"],
            dict(self._settings, **message.get("settings", {})),
        )
        try:
            for index, values in enumerate(self._adapter.run(request) or ()):
                save_values(os.path.join(folder, f"results{index}.npz"), values)
        except Exception as error:
            with open(os.path.join(folder, "error"), "w", encoding="utf-8", errors="replace") as file:
                file.write(_described(error))
            return _CRASHED_EXIT if isinstance(error, ChildProcessError) else _REFUSED_EXIT
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            ctypes.CDLL(None).fflush(None)  # What native code has printed.
        return 0

    def _outcome(self, status: Optional[int], folder: str) -> Tuple[Optional[str], str]:
        """What went wrong, if anything, and the runtime's own words."""
        log = _end_of(os.path.join(folder, "log"))
        error = _end_of(os.path.join(folder, "error"))
        if status is None:
            return "hung", ""
        if status == 0:
            refusal = re.search(getattr(self._adapter, "REFUSAL_IN_LOG", "(?!)"), log)
            return ("refused", refusal.group()) if refusal else (None, "")
        said = error or log
        if hasattr(self._adapter, "reason"):
            said = self._adapter.reason(error, log)
        if os.WIFSIGNALED(status):
            return "crashed", f"{signal.Signals(os.WTERMSIG(status)).name} {said}"
        return ("refused" if os.WEXITSTATUS(status) == _REFUSED_EXIT else "crashed"), said


def _described(error: Exception) -> str:
    """The type adds nothing to a runtime's own message, but a bare KeyError means nothing without it."""
    is_message = type(error) in (RuntimeError, ChildProcessError) or type(error).__module__ != "builtins"
    return str(error) if is_message and str(error) else f"{type(error).__name__}: {error}"


def main(adapter: str, settings: Dict[str, Any], start_seconds: float) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    _Server(sys.modules[adapter], settings).serve(start_seconds)
    # Some runtimes hang or crash while Python shuts down.
    os._exit(0)
