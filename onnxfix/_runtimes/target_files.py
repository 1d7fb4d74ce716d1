"""The head of a target file that is written from a runtime's answers."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from onnxfix._files.save import require_writable
from onnxfix._pipeline.options import Options
from onnxfix._runtimes.runtime import Runtime
from onnxfix._support.errors import InputError
from onnxfix._targets import catalogue
from onnxfix._targets.target import Target


def require_target_file(flag: str, path: Path) -> None:
    """Fail before the runs instead of after them."""
    if path.suffix.lower() != ".toml":
        raise InputError(f"{flag} takes a file that ends in .toml, not {os.fspath(path)!r}.")
    require_writable(path)
    if path.exists() and path.stat().st_size:
        catalogue.resolve(path)


def heading(runtime: Runtime, how: str) -> str:
    return f"What {runtime.title} refuses or miscomputes, as found by onnxfix {how}. Pass this file as --target."


def settings_for(path: Path, target: Target, options: Options, runtime: Runtime) -> dict[str, Any]:
    """The file extends the target that was used. It never holds a command, a host or an interpreter."""
    is_file = os.path.isfile(target.name)
    settings = {"extends": os.path.relpath(target.name, path.parent) if is_file else target.name}
    if not target.is_specification:
        settings["title"] = target.title
    if options.runtime_command is None and target.is_specification:
        release = ".".join(runtime.release.split(".")[:2])
        settings |= {"title": runtime.title, "runtime": target.runtime, "runtime_releases": release}
    return settings
