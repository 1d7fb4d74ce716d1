"""The built-in families of targets, as their files state them. This module does not import onnx, so it loads at once.

A family is data/NAME.toml, or a folder data/NAME of TOML files that together read as one.
"""

from __future__ import annotations

import functools
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

DATA = Path(__file__).parent / "data"
Table = Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Family:
    """A runtime product with all its releases, as its data states it.

    Each field but `name` and `settings` is a key of the family's file.
    """

    name: str
    # What every release starts from: the other keys, which are those of any target file.
    settings: Table
    # A name in another family's style, such as "tensorrt:rtx".
    published_as: str = ""
    aliases: list[str] = field(default_factory=list)
    # Its place in listings.
    position: int = 100
    # The releases that `onnxfix check` tries without a target, or true for the plain name.
    overview: list[str] | bool = False
    extends: str = ""
    is_specification: bool = False
    # Where a release that carries another target keeps the program of that target's usage.
    program_folder: str = ""
    # A table in data/, written by tools/measure_kernels.py.
    missing_kernels: str = ""
    # The releases that the name means by itself, and the settings that it then has.
    plain: Table = field(default_factory=dict)
    # Oldest first. Each inherits from the one before it, unless it extends another target.
    releases: Mapping[str, Table] = field(default_factory=dict)
    restrictions: list[Table] = field(default_factory=list)

    @property
    def published_name(self) -> str:
        return self.published_as or self.name

    @property
    def title(self) -> str:
        return str(self.settings.get("title", self.name))

    @property
    def needs_release(self) -> bool:
        return bool(self.releases) and not self.plain

    def target_name(self, release: str) -> str:
        return f"{self.name}:{release}" if release else self.published_name

    def within(self, spans: str) -> list[str]:
        """The releases in spans such as "7.0-8.4,10.1" or "8.6-"."""
        known = list(self.releases)
        found: list[str] = []
        for span in spans.replace(",", " ").split():
            first, dash, last = span.partition("-")
            if dash and not last:
                last = known[-1]
            found += known[known.index(first) : known.index(last or first) + 1]
        return found


def _merged(paths: list[Path]) -> dict[str, Any]:
    whole: dict[str, Any] = {}
    for path in paths:
        for key, value in tomllib.loads(path.read_text(encoding="utf-8")).items():
            if key == "restrictions":
                whole.setdefault(key, []).extend(value)
            elif key in whole:
                raise ValueError(f"{path} states {key} a second time")
            else:
                whole[key] = value
    return whole


def _family(name: str, paths: list[Path]) -> Family:
    data = _merged(paths)
    own = {key.name: data.pop(key.name) for key in fields(Family) if key.name in data}
    return Family(name, data, **own)


@functools.cache
def _paths() -> dict[str, Path]:
    paths = [path for path in DATA.iterdir() if path.suffix == ".toml" or any(path.glob("*.toml"))]
    return {path.stem: path for path in paths if not path.name.startswith(("_", "."))}


@functools.cache
def _read(name: str) -> Family:
    path = _paths()[name]
    return _family(name, sorted(path.glob("*.toml")) if path.is_dir() else [path])


@functools.cache
def outline(name: str) -> Family:
    """A family that has a folder, without the restrictions, which take most of the time to read."""
    return _family(name, [_paths()[name] / "releases.toml"])


@functools.cache
def all_families() -> tuple[Family, ...]:
    return tuple(sorted(map(_read, _paths()), key=lambda family: (family.position, family.name)))


def find(name: str) -> tuple[Family, str] | None:
    """The family and the release, as typed, in a name such as "TRT:8.6.1"."""
    head, _, release = name.lower().partition(":")
    release = release.strip()
    if head in _paths() and not release[:1].isalpha():
        return _read(head), release  # The usual names need no other family's files.
    for family in all_families():
        if head == family.name or head in family.aliases:
            published = [other for other in all_families() if other.published_as == f"{family.name}:{release}"]
            return (published[0], "") if published else (family, release.removeprefix("v"))
    return None
