"""How the process that holds a runtime is started: with this interpreter, with another, or through ssh."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from onnxfix._pipeline.options import Options
from onnxfix._support.errors import InputError

# Reads modules as source from standard input, and starts the server. Nothing need be installed on the other side.
# It is one line without single quotes, so that any login shell passes it on.
_BOOTSTRAP = (
    "import sys; "
    'sys.path[:] = filter(None, sys.path); sys.version_info >= (3, 6) or sys.exit("Python 3.6 or later is needed"); '
    "import json; given = json.loads(sys.stdin.buffer.readline().decode()); "
    '[eval(compile(text, name, "exec"), vars(sys.modules.setdefault(name, type(sys)(name)))) '
    'for name, text in given["modules"]]; '
    'sys.modules["onnxfix._runtimes.server"].main(*given["arguments"])'
)
_HOST = re.compile(r"(ssh://)?(\w[\w.@+-]*@)?[\w\[:][\w.:%\[\]-]*")


@dataclass(frozen=True)
class Transport:
    """The command that starts the process which holds a runtime."""

    words: tuple[str, ...]
    # Where the runtime is, for messages: "in /opt/env/bin/python on jetson".
    place: str
    is_own_interpreter: bool = False


def transport_for(options: Options) -> Transport:
    python = _text("--runtime-python", options.runtime_python)
    host = _text("--runtime-ssh", options.runtime_ssh)
    if host is not None:
        return _through_ssh(host, python or "python3")
    if python is None:
        return Transport((sys.executable, "-c", _BOOTSTRAP), "in onnxfix's own Python", is_own_interpreter=True)
    found = shutil.which(os.path.expanduser(python))
    if found is None:
        raise InputError(f"--runtime-python {python!r} is not a program. Name the interpreter, as in env/bin/python.")
    return Transport((os.path.abspath(found), "-c", _BOOTSTRAP), f"in {python}")


def _through_ssh(host: str, python: str) -> Transport:
    if not _HOST.fullmatch(host):
        raise InputError(f"--runtime-ssh takes [USER@]HOST, not {host!r}. Ports and keys go in ~/.ssh/config.")
    if python.startswith("-"):
        raise InputError(f"--runtime-python takes the path of an interpreter, not {python!r}.")
    ssh = shutil.which("ssh")
    if ssh is None:
        raise InputError("--runtime-ssh needs the program ssh, which is not on the PATH.")
    # The quotes keep the other shell from expanding a tilde, but it starts in the home folder.
    path = f".{python[1:]}" if python.startswith("~/") else python
    remote = f"exec {shlex.join([path, '-c', _BOOTSTRAP])}"
    return Transport((ssh, "-T", "-o", "ServerAliveInterval=15", "--", host, remote), f"in {python} on {host}")


def command_words(command: str | Sequence[str]) -> list[str]:
    """--runtime-command, split as a shell would."""
    try:
        words = shlex.split(command) if isinstance(command, str) else [os.fspath(word) for word in command]
    except (ValueError, TypeError) as error:
        raise InputError(f"--runtime-command {command!r} cannot be split into words: {error}.") from None
    if not words:
        raise InputError("--runtime-command is empty. Name a program that takes MODEL.onnx IN.npz OUT.npz.")
    if "\0" in "".join(words) or shutil.which(words[0]) is None:
        raise InputError(f"--runtime-command starts with {words[0]!r}, which is not a program. No shell is used.")
    return words


def _text(flag: str, value: object) -> str | None:
    if value is None:
        return None
    text = os.fspath(value) if isinstance(value, str | os.PathLike) else ""
    if not text or "\0" in text:
        raise InputError(f"{flag} takes a name, not {value!r}.")
    return text
