"""The process that holds a runtime, on this machine or another. It is sent there as source, so it is Python 3.6.

Each model runs in a child, so a crash or a hang does not cost the connection. A forked child shares the import too.
"""

import contextlib
import ctypes
import errno
import faulthandler
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from typing import Any, Dict, List, NoReturn, Optional, Sequence

from onnxfix._runtimes.protocol import (
    BOOTSTRAP,
    PLACEMENT_SUFFIX,
    Output,
    Request,
    Tail,
    Trouble,
    copy_file,
    crash_name,
    load_values,
    receive,
    save_values,
    send,
)

# The name and the source of each module that was sent.
_Modules = List[List[str]]

# Writing now and then is how this side learns that onnxfix has gone, or that the connection was cut without a word.
_HEARTBEAT_SECONDS = 0.25
_LOG_BYTES = 1 << 22
_TROUBLE_EXIT = 96
_REFUSED_EXIT = 97
_CRASHED_EXIT = 98
_FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class _Child:
    """A function of this module, running in a process group of its own with nothing of the connection."""

    def __init__(self, entry: str, modules: _Modules, arguments: List[Any], log: int, private: Sequence[int]) -> None:
        """It prints to `log`, and reads what `tell` writes. The descriptors in `private` are closed in it."""
        read_end, self.pipe = os.pipe()
        self._process: Optional[subprocess.Popen[bytes]] = None
        self._code: Optional[int] = None
        if sys.platform != "win32" and hasattr(os, "fork"):
            self.pid = os.fork()
            if self.pid == 0:
                try:
                    os.setsid()
                    for source, stream in ((read_end, 0), (log, 1), (log, 2)):
                        os.dup2(source, stream)
                    for descriptor in (read_end, self.pipe, log, *private):
                        os.close(descriptor)
                    globals()[entry](modules, *arguments)
                finally:
                    os._exit(_CRASHED_EXIT)
            os.close(read_end)
        else:
            words = [sys.executable, "-c", BOOTSTRAP]
            self._process = subprocess.Popen(words, stdin=read_end, stdout=log, stderr=log, start_new_session=True)
            self.pid = self._process.pid
            os.close(read_end)
            self.tell(json.dumps({"entry": entry, "modules": modules, "arguments": arguments}))

    def tell(self, line: object) -> None:
        with open(self.pipe, "wb", closefd=False) as pipe:
            pipe.write(f"{line}\n".encode("ascii"))

    def wait(self, seconds: float) -> Optional[int]:
        """The exit code, which is negative for a signal, or None if it still runs after this time."""
        deadline = time.monotonic() + seconds
        pause = 0.002
        while self._poll() is None and time.monotonic() < deadline:
            time.sleep(pause)
            pause = min(0.05, pause * 1.2)
        return self._code

    def _poll(self) -> Optional[int]:
        if self._process:
            self._code = self._process.poll()
        elif sys.platform != "win32" and self._code is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            if pid:
                self._code = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
        return self._code

    def stop(self) -> None:
        """End it, and whatever it started."""
        os.close(self.pipe)
        _kill_group(self.pid)
        if self._poll() is None:  # It may not have its group yet.
            with contextlib.suppress(OSError):
                os.kill(self.pid, signal.SIGTERM)
        self.wait(5.0)


def _kill_group(leader: int) -> None:
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            words = ["taskkill", "/F", "/T", "/PID", str(leader)]
            subprocess.call(words, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        else:
            os.kill(-leader, signal.SIGKILL)


def clean_up(modules: _Modules, folder: str) -> NoReturn:
    """The janitor: it outlives the server, however that ends, to stop the run in progress and remove the folder.

    Each line of its input names the process of the run in progress, or 0 for none.
    """
    for each in (signal.SIGINT, signal.SIGTERM):
        signal.signal(each, signal.SIG_IGN)
    worker = 0
    for line in sys.stdin.buffer:
        worker = int(line)
    if worker:
        _kill_group(worker)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def work(modules: _Modules, adapter: str, settings: Dict[str, Any], folder: str, message: Dict[str, Any]) -> NoReturn:
    """The worker: it runs one model, and leaves the results or the error in the folder."""
    code = 0
    try:
        _run(sys.modules[adapter], settings, folder, message)
    except Exception as error:
        code = _CRASHED_EXIT if isinstance(error, ChildProcessError) else _REFUSED_EXIT
        if isinstance(error, Trouble) or (isinstance(error, OSError) and error.errno in _FULL_DISK):
            code = _TROUBLE_EXIT
        try:
            with open(os.path.join(folder, "error"), "w", encoding="utf-8", errors="replace") as file:
                file.write(_described(error))
        except OSError as second:
            code = _TROUBLE_EXIT
            print(second)
    sys.stdout.flush()
    sys.stderr.flush()
    ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None).fflush(None)  # What native code has printed.
    os._exit(code)


def _run(adapter: Any, settings: Dict[str, Any], folder: str, message: Dict[str, Any]) -> None:
    # A runtime that is killed cannot remove its own temporary files.
    tempfile.tempdir = tempfile.mkdtemp(dir=folder)
    os.environ.update(dict.fromkeys(("TMPDIR", "TEMP", "TMP"), tempfile.tempdir))
    feeds = [load_values(_read(os.path.join(folder, name))) for name in message["feeds"]]
    request = Request(
        os.path.join(folder, message["model"]),
        [dict(zip(message["inputs"], values)) for values in feeds],
        [Output(*output) for output in message["outputs"]],
        message["runnable"],
        dict(settings, **message.get("settings", {})),
    )
    for index, values in enumerate(adapter.run(request) or ()):
        save_values(os.path.join(folder, f"results{index}.npz"), values)


def _described(error: Exception) -> str:
    """The type adds nothing to a runtime's own message, but a bare KeyError means nothing without it."""
    is_message = type(error) in (RuntimeError, ChildProcessError) or type(error).__module__ != "builtins"
    return str(error) if is_message and str(error) else f"{type(error).__name__}: {error}"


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
    def __init__(self, modules: _Modules, adapter: str, settings: Dict[str, Any]) -> None:
        self._modules = modules
        self._adapter: Any = sys.modules[adapter]
        self._settings = settings
        self._requests = sys.stdin.buffer
        # A runtime that prints must not write into the replies.
        self._replies = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        self._replying = threading.Lock()
        self._ending = threading.Lock()
        self._root = tempfile.mkdtemp(prefix="onnxfix-")
        with open(os.devnull, "wb") as nowhere:
            self._janitor = _Child("clean_up", modules, [self._root], nowhere.fileno(), [self._replies.fileno()])

    def serve(self, start_seconds: float) -> NoReturn:
        try:
            send(self._replies, self._greeting(start_seconds))
            threading.Thread(target=self._beat, daemon=True).start()
            while True:
                self._answer(receive(self._requests))
        except (EOFError, KeyboardInterrupt):
            pass
        except Exception as error:  # Such as a full disk. onnxfix quotes the last lines.
            print(_described(error), file=sys.stderr, flush=True)
        finally:
            self._end()

    def _beat(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                time.sleep(_HEARTBEAT_SECONDS)
                with self._replying:
                    self._replies.write(b"\n")
                    self._replies.flush()
        self._end()

    def _end(self) -> NoReturn:
        with self._ending:
            os.close(self._janitor.pipe)
            self._janitor.wait(60.0)
            os._exit(0)  # Some runtimes hang or crash while Python shuts down.

    def _greeting(self, seconds: float) -> Dict[str, Any]:
        faulthandler.dump_traceback_later(seconds + 1, exit=True)  # It also ends an import that hangs in native code.
        try:
            return {"release": str(self._adapter.release())}
        except Exception as error:
            return {"missing": f"{type(error).__name__}: {error}"}
        finally:
            faulthandler.cancel_dump_traceback_later()

    def _answer(self, message: Dict[str, Any]) -> None:
        folder = tempfile.mkdtemp(dir=self._root)
        for name, size in message["files"]:
            path = os.path.join(folder, name)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "wb") as file:
                copy_file(self._requests, size, file)
        log = Tail(_LOG_BYTES)
        code = self._run_worker(folder, message, log)
        printed = log.text()
        reply = self._outcome(code, _end_of(os.path.join(folder, "error")), printed)
        if code == 0:
            reply["placement"] = self._placement(os.path.join(folder, message["model"] + PLACEMENT_SUFFIX), printed)
        results = [f"results{index}.npz" for index in range(len(message["feeds"]))]
        files = {name: os.path.join(folder, name) for name in results}
        has_run = code == 0 and not reply["symptom"] and all(map(os.path.exists, files.values()))
        with self._replying:
            send(self._replies, reply, files if has_run else None)
        shutil.rmtree(folder, ignore_errors=True)

    def _run_worker(self, folder: str, message: Dict[str, Any], log: Tail) -> Optional[int]:
        """The worker's exit code, or None if it went past the time limit."""
        arguments = [self._adapter.__name__, self._settings, folder, message]
        with self._ending:
            private = [self._replies.fileno(), self._janitor.pipe]
            worker = _Child("work", self._modules, arguments, log.write_end, private)
            self._janitor.tell(worker.pid)
        log.start()
        try:
            return worker.wait(message["seconds"])
        finally:
            worker.stop()
            with self._ending:
                self._janitor.tell(0)

    def _placement(self, path: str, log: str) -> Any:
        if os.path.exists(path):
            return json.loads(_read(path).decode("ascii"))
        return self._adapter.placement_in(log) if hasattr(self._adapter, "placement_in") else None

    def _outcome(self, code: Optional[int], error: str, log: str) -> Dict[str, Any]:
        """What went wrong, if anything, and the runtime's own words."""
        if code is None:
            return {"symptom": "hung", "said": ""}
        if code == 0:
            refusal = re.search(getattr(self._adapter, "REFUSAL_IN_LOG", "(?!)"), log)
            return {"symptom": "refused" if refusal else None, "said": refusal.group() if refusal else ""}
        if code == _TROUBLE_EXIT or crash_name(code) == "SIGXFSZ":
            return {"trouble": error or log or "a file grew past the limit on its size"}
        said = self._adapter.reason(error, log) if hasattr(self._adapter, "reason") else error or log
        symptom = "refused" if code == _REFUSED_EXIT else "crashed"
        return {"symptom": symptom, "said": f"{crash_name(code)} {said}".lstrip()}


def main(modules: _Modules, adapter: str, settings: Dict[str, Any], start_seconds: float) -> NoReturn:
    if hasattr(signal, "SIGCHLD"):  # Where it is ignored, the exit code of a child is lost.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    _Server(modules, adapter, settings).serve(start_seconds)
