"""The files that a run uses, so that none of its outputs replaces one."""

from __future__ import annotations

import contextlib
import os
import tomllib
from collections.abc import Iterator
from pathlib import Path

from onnxfix._files.save import require_writable
from onnxfix._files.text import read_text
from onnxfix._graph.ir import Model
from onnxfix._pipeline.options import Options
from onnxfix._support.errors import InputError
from onnxfix._targets.target import Target

_SOURCE = "the model itself"
_TARGET = "a target file"


def _is_same_file(first: Path, second: Path) -> bool:
    """Through links, and in any spelling where the file system ignores case."""
    with contextlib.suppress(OSError, ValueError):
        return os.path.realpath(first) == os.path.realpath(second) or first.samefile(second)
    return False


class UsedFiles:
    """The files that a run reads, and those that its options make it write. The constructor refuses a clash."""

    def __init__(self, source: str, model: Model, target: Target, options: Options) -> None:
        """`source` is empty for a model that came from memory."""
        self._uses = [(path.absolute(), use) for path, use in _read(source, model, target, options)]
        self._claim("--learn", options.learn, may_be=_TARGET)
        self._claim("--report", options.report)
        self._claim("--rest", options.rest)
        if options.rest is not None:
            require_writable(Path(options.rest))
            self._uses.append((Path(f"{options.rest}.data").absolute(), "the weights of --rest"))

    def require_free(self, destination: Path, in_place: bool = True) -> None:
        """Raises InputError unless the model can be written there."""
        self._require_unused("OUT", destination, _SOURCE if in_place else "")
        require_writable(destination)

    def _claim(self, flag: str, path: str | os.PathLike[str] | None, may_be: str = "") -> None:
        if path is not None:
            self._require_unused(flag, Path(path), may_be)
            self._uses.append((Path(path).absolute(), flag))

    def _require_unused(self, flag: str, path: Path, may_be: str) -> None:
        for other, use in self._uses:
            if use != may_be and _is_same_file(path, other):
                raise InputError(f"{flag} names {path}, which this run uses as {use}. Choose another path.")


def _read(source: str, model: Model, target: Target, options: Options) -> Iterator[tuple[Path, str]]:
    if source:
        yield Path(source), _SOURCE
    yield from ((path, f"the weights of {source}") for path in model.data_files)
    yield from ((path, _TARGET) for path in _target_files(Path(target.name)))
    for key in ("input_data", "expected", "runtime_python"):
        if isinstance(path := getattr(options, key), str | os.PathLike):
            yield Path(path), f"--{key.replace('_', '-')}"
    if options.runtime_command is not None:
        from onnxfix._runtimes.transports import command_words

        words = filter(os.path.isfile, command_words(options.runtime_command))
        yield from ((Path(word), "a part of --runtime-command") for word in words)


def _target_files(path: Path) -> Iterator[Path]:
    """The target's file, if it has one, and those that it extends."""
    seen = set()
    with contextlib.suppress(InputError, tomllib.TOMLDecodeError):  # A file that only shares a built-in target's name.
        while os.path.isfile(path) and path.resolve() not in seen:
            seen.add(path.resolve())
            yield path
            parent = str(tomllib.loads(read_text(path)).get("extends", ""))
            path = path.parent / parent if os.path.isfile(path.parent / parent) else Path(parent)
