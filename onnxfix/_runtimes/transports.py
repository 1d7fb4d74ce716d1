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
from onnxfix._runtimes.protocol import BOOTSTRAP
from onnxfix._support.errors import InputError

_HOST = re.compile(r"(ssh://)?(\w[\w.@+-]*@)?[\w\[:][\w.:%\[\]-]*")
# Outside a URI, ssh would take the port for a part of the name.
_HOST_AND_PORT = re.compile(r"([^:]*|[^:]*\[.*\]):\d+")
_SSH_OPTIONS = ("-T", "-o", "ServerAliveInterval=15", "-o", "RemoteCommand=none")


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
        return Transport((sys.executable, "-c", BOOTSTRAP), "in onnxfix's own Python", is_own_interpreter=True)
    found = shutil.which(os.path.expanduser(python))
    if found is None:
        raise InputError(f"--runtime-python {python!r} is not a program. Name the interpreter, as in env/bin/python.")
    return Transport((os.path.abspath(found), "-c", BOOTSTRAP), f"in {python}")


def _through_ssh(host: str, python: str) -> Transport:
    if not _HOST.fullmatch(host):
        raise InputError(f"--runtime-ssh takes [USER@]HOST, not {host!r}. Ports and keys go in ~/.ssh/config.")
    if _HOST_AND_PORT.fullmatch(host):
        raise InputError(f"--runtime-ssh takes a port only as ssh://{host}. Ports and keys also go in ~/.ssh/config.")
    if python.startswith("-"):
        raise InputError(f"--runtime-python takes the path of an interpreter, not {python!r}.")
    ssh = shutil.which("ssh")
    if ssh is None:
        raise InputError("--runtime-ssh needs the program ssh, which is not on the PATH.")
    # The quotes keep the other shell from expanding a tilde, but it starts in the home folder.
    path = f".{python[1:]}" if python.startswith("~/") else python
    remote = f"exec {shlex.join([path, '-c', BOOTSTRAP])}"
    return Transport((ssh, *_SSH_OPTIONS, "--", host, remote), f"in {python} on {host}")


def command_words(command: str | Sequence[str]) -> list[str]:
    """--runtime-command, split as a shell would."""
    try:
        words = _split(command) if isinstance(command, str) else [os.fspath(word) for word in command]
    except (ValueError, TypeError) as error:
        raise InputError(f"--runtime-command {command!r} cannot be split into words: {error}.") from None
    if not words:
        raise InputError("--runtime-command is empty. Name a program that takes MODEL.onnx IN.npz OUT.npz.")
    if "\0" in "".join(words) or shutil.which(words[0]) is None:
        raise InputError(f"--runtime-command starts with {words[0]!r}, which is not a program. No shell is used.")
    return words


def _split(command: str) -> list[str]:
    lexer = shlex.shlex(command, posix=True)
    lexer.whitespace_split = True
    lexer.commenters = ""
    # On Windows a backslash parts folders, and escapes nothing.
    lexer.escape = lexer.escape.replace(os.sep, "")
    return list(lexer)


def _text(flag: str, value: object) -> str | None:
    if value is None:
        return None
    text = os.fspath(value) if isinstance(value, str | os.PathLike) else ""
    if not text or "\0" in text:
        raise InputError(f"{flag} takes a name, not {value!r}.")
    return text
