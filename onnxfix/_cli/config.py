"""Options that a repository always uses: [onnxfix] in setup.cfg, or [tool.onnxfix] in pyproject.toml."""

from __future__ import annotations

import configparser
import fnmatch
import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from onnxfix._cli.commands import Command
from onnxfix._files.text import UNREADABLE, how_to_convert, read_text
from onnxfix._pipeline.options import FLAGS, Flag, Options
from onnxfix._support.errors import InputError, brief, unknown_name

_INI_SECTION = re.compile(r"(?:tool[:.])?onnxfix\s*(?::\s*(?P<pattern>.+))?", re.IGNORECASE)
_EVERY_MODEL = ""

# For each pattern of models, in the file's order, its options as they are written.
_Sections = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Settings:
    """The options that a repository's setup.cfg or pyproject.toml states."""

    path: Path
    sections: _Sections

    def for_model(self, model: str | None) -> dict[str, Any]:
        """The common options, overridden by each section whose pattern fits the model."""
        values = dict(self.sections.get(_EVERY_MODEL, {}))
        if model:
            # The model itself may be a link into a cache, so only its folder is resolved.
            located = Path(os.path.realpath(Path(model).parent), Path(model).name)
            # No relative path leads to another drive.
            path = os.path.relpath(located, self.path.parent) if located.drive == self.path.drive else located
            relative = PurePosixPath(Path(path).as_posix())
            for pattern, section in self.sections.items():
                if pattern != _EVERY_MODEL and _fits(relative, pattern):
                    values.update(section)
        return values


def _fits(path: PurePosixPath, pattern: str) -> bool:
    if "/" not in pattern:
        return fnmatch.fnmatchcase(path.name, pattern)
    pattern = pattern.removeprefix("./")
    if pattern.endswith("/"):
        pattern += "*"
    # `**/` also stands for no folder at all.
    return any(fnmatch.fnmatchcase(str(path), each) for each in (pattern, pattern.replace("**/", "")))


def settings_of(command: Command, arguments: Mapping[str, Any]) -> Settings | None:
    """The nearest ones in the current folder or above it, looking no further than the repository's root."""
    if not command.reads_settings or arguments.get("no_config"):
        return None
    for folder in (Path.cwd(), *Path.cwd().parents):
        files = [folder / "setup.cfg", folder / "pyproject.toml"]
        found = [settings for path in files if path.is_file() and (settings := _read(path))]
        if len(found) > 1:
            raise InputError(f"Both {files[0]} and {files[1]} have settings for onnxfix. Keep them in one.")
        if found:
            return found[0]
        if (folder / ".git").exists():
            break
    return None


def with_settings(
    command: Command, arguments: Mapping[str, Any], settings: Settings | None, model: str | None
) -> tuple[Options, str | None]:
    """The flags that were given and the settings for the rest, and a line that names the settings used."""
    keys = [flag.key for flag in command.flags]
    given = {key: arguments[key] for key in keys if key in arguments}
    stored = settings.for_model(model) if settings else {}
    overridden = {*given, *_opposed_to(given)}
    used = {key: stored[key] for key in keys if key in stored and key not in overridden}
    options = Options.parse(used | given)
    if not (settings and used):
        return options, None
    return options, f"From {settings.path}: {', '.join(FLAGS[key].name for key in used)}"


def _opposed_to(given: Mapping[str, Any]) -> list[str]:
    """The settings that say the opposite of these flags."""
    asking = ["confirm", *(flag.key for flag in FLAGS.values() if flag.implies == "confirm")]
    if given.get("no_confirm"):
        return asking
    return ["no_confirm"] if any(map(given.get, asking)) else []


def _read(path: Path) -> Settings | None:
    text = read_text(path)
    try:
        written = _toml_sections(text) if path.suffix == ".toml" else _ini_sections(text)
    except (ValueError, configparser.Error) as error:
        if "onnxfix" not in text.lower():
            return None  # Another tool's mistakes are not ours to report.
        raise InputError(f"{path} cannot be parsed: {brief(error)}") from None
    if UNREADABLE in str(written):
        raise InputError(f"A setting in {path} holds a character that is not UTF-8. {how_to_convert(path)}")
    try:
        sections = {
            pattern: dict(_setting(key, value, path.parent) for key, value in section.items())
            for pattern, section in written.items()
        }
    except InputError as error:
        raise InputError(f"In {path}: {error}") from None
    return Settings(path, sections) if sections else None


def _toml_sections(text: str) -> _Sections:
    tools = tomllib.loads(text).get("tool")
    if not isinstance(tools, dict) or "onnxfix" not in tools:
        return {}
    common = tools["onnxfix"]
    if not isinstance(common, dict):
        raise ValueError("tool.onnxfix must be a table, written as [tool.onnxfix].")
    models = common.pop("models", {})
    if not isinstance(models, dict) or not all(isinstance(section, dict) for section in models.values()):
        raise ValueError('the options of some models go in a table such as [tool.onnxfix.models."*.onnx"].')
    return {**models, _EVERY_MODEL: common}


def _ini_sections(text: str) -> _Sections:
    parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=("#", ";"), default_section="")
    parser.read_string(text)
    sections: _Sections = {}
    for name in parser.sections():
        if ours := _INI_SECTION.fullmatch(name.strip()):
            sections.setdefault(_unquoted(ours["pattern"] or _EVERY_MODEL), dict(parser[name]))
    return sections


def _setting(written: str, value: Any, folder: Path) -> tuple[str, Any]:
    key = written.lower().removeprefix("--").replace("-", "_")
    if key not in FLAGS:
        raise unknown_name("option", written, [flag.name for flag in FLAGS.values()])
    if FLAGS[key].starts_program:
        raise InputError(f"{written} starts a program, so it is taken only from the command line. Remove it here.")
    value = _converted(FLAGS[key], value)
    is_path = FLAGS[key].kind.is_path or (
        key == "target" and (value.lower().endswith(".toml") or (folder / value).is_file())
    )
    return key, str(folder / value) if is_path else value


def _unquoted(text: str) -> str:
    text = text.strip()
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _converted(flag: Flag, value: Any) -> Any:
    if flag.kind.repeats and isinstance(value, str):
        # The commas of a shape do not separate entries.
        entries = re.split(r"\n" if ":" in flag.kind.placeholder else r"[\n,]", value)
        return [_unquoted(entry) for entry in entries if entry.strip()]
    if flag.kind.repeats and (
        isinstance(value, list) or (isinstance(value, dict) and re.search("[:=]", flag.kind.placeholder))
    ):
        return value
    if not flag.kind.placeholder:
        state = configparser.ConfigParser.BOOLEAN_STATES.get(_unquoted(str(value)).lower())
        if state is None:
            raise InputError(f"{flag.name} must be true or false, not {value!r}.")
        return state
    try:
        if isinstance(value, str) or (flag.kind.type is not str and type(value) in (int, flag.kind.type)):
            return flag.kind.type(_unquoted(str(value)))
    except ValueError:
        pass
    wanted = {int: "a whole number", float: "a number"}.get(flag.kind.type, "text")
    raise InputError(f"{flag.name} must be {wanted}, not {value!r}.")
