"""Write a target file, or add to one. Its comments and layout stay, and so does every row that it has."""

from __future__ import annotations

import os
import re
import tempfile
import textwrap
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import AoT

from onnxfix._files.text import read_text
from onnxfix._support.errors import InputError
from onnxfix._targets.catalogue import FILE_FORMAT, from_settings
from onnxfix._targets.settings import CONDITION_KEYS

Table = Mapping[str, Any]
_WIDTH = 116
_FIRST_SETTINGS = ("format", "title", "extends", "evidence")
_EFFECTS = ("miscomputes", "falls_back", "rewrite")
_ROW_ORDER = ("id", "ops", *CONDITION_KEYS, *_EFFECTS, "why", "advice", "evidence", "message", "example")
# The settings that are sets of names, so that a second finding adds to the first.
_NAME_SETS = re.compile(r"(add|remove)_operators|\w+_types|prefer|avoid")


def write(path: Path, settings: Table, restrictions: Iterable[Table] = (), comment: str = "") -> None:
    """Create the file, or add to it. A file that could not be loaded afterwards is not written."""
    before = read_text(path) if path.exists() else ""
    try:
        text = added_to(before, settings, restrictions, comment)
        from_settings(tomllib.loads(text), path)
    except (TOMLKitError, InputError) as error:
        raise InputError(f"The target file {path} was not written: {error}") from None
    real = path.resolve()
    try:
        with tempfile.TemporaryDirectory(dir=real.parent, prefix=".onnxfix-") as folder:
            draft = Path(folder, real.name)
            draft.write_text(text, encoding="utf-8")
            if real.exists():
                draft.chmod(real.stat().st_mode)
            os.replace(draft, real)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from None


def added_to(text: str, settings: Table, restrictions: Iterable[Table] = (), comment: str = "") -> str:
    """The text of a target file with these settings and restrictions. `comment` heads a new file.

    A file keeps its title and what it extends. Sets of names are joined, and other settings replaced.
    """
    document = tomlkit.parse(text)
    is_new = not document
    if is_new:
        for line in textwrap.wrap("".join(char if char.isprintable() else " " for char in comment), _WIDTH):
            document.add(tomlkit.comment(line))
        settings = {"format": FILE_FORMAT, **settings}
    present = document.unwrap()
    for key in _ordered(settings, _FIRST_SETTINGS):
        value = settings[key]
        if key == "restrictions" or (key in _FIRST_SETTINGS and not is_new):
            continue
        if _NAME_SETS.fullmatch(key) and key in present:
            if set(_names(value)) <= set(_names(present[key])):
                continue
            value = list(dict.fromkeys([*_names(present[key]), *_names(value)]))
        elif isinstance(value, Mapping) and isinstance(present.get(key), dict):
            value = {**present[key], **value}
        if present.get(key) != value:
            document[key] = _item(value)
    _add_rows(document, [*settings.get("restrictions", ()), *restrictions])
    return tomlkit.dumps(document)


def _add_rows(document: tomlkit.TOMLDocument, rows: list[Table]) -> None:
    known = [_identity(row) for row in document.unwrap().get("restrictions", ())]
    for row in rows:
        if _identity(row) in known:
            continue
        known.append(_identity(row))
        array = document.setdefault("restrictions", tomlkit.aot())
        table = tomlkit.table() if isinstance(array, AoT) else tomlkit.inline_table()
        for key in _ordered(row, _ROW_ORDER):
            table[key] = _item(row[key])
        array.append(table)
        if isinstance(array, AoT):
            table.trivia.indent = "\n"


def _ordered(table: Table, first: tuple[str, ...]) -> list[str]:
    return sorted(table, key=lambda key: first.index(key) if key in first else len(first))


def _names(value: Any) -> list[str]:
    return value.replace(",", " ").split() if isinstance(value, str) else list(value)


def _identity(row: Table) -> dict[str, Any]:
    """What a row applies to. Two rows with one identity differ only in their words."""
    identity = {key: value for key, value in row.items() if key in CONDITION_KEYS}
    identity["falls_back"] = row.get("falls_back", False)
    for key in ("ops", "types", "computed", "given", "omitted", "inside"):
        if key in row:
            identity[key] = set(_names(row[key]))
    return identity


def _item(value: Any) -> Any:
    if isinstance(value, Mapping):
        table = tomlkit.inline_table()
        table.update(value)
        return table
    if isinstance(value, list | tuple):
        words = [word for word in value if isinstance(word, str) and re.fullmatch(r"[\w.-]+", word, re.ASCII)]
        if len(words) == len(value) and len(" ".join(words)) > _WIDTH // 2:
            lines = textwrap.fill(" ".join(words), _WIDTH, break_on_hyphens=False, break_long_words=False)
            return tomlkit.string(f"\n{lines}", multiline=True)
        return list(value)
    if not isinstance(value, str):
        return value
    # A runtime's words may hold bytes that are no text.
    text = value.encode("utf-8", "replace").decode("utf-8")
    reads_better_raw = text.isprintable() and "'" not in text and ('"' in text or "\\" in text)
    return tomlkit.string(text, literal=reads_better_raw)
