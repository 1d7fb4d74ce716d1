"""From what the user typed after --target to a target."""

from __future__ import annotations

import functools
import json
import os
import re
import tomllib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxfix._files.text import read_text
from onnxfix._graph import dtypes, schemas
from onnxfix._support.errors import InputError, unknown_name
from onnxfix._targets import families
from onnxfix._targets.families import Family
from onnxfix._targets.migration import migrated
from onnxfix._targets.settings import applied
from onnxfix._targets.target import Target

FILE_FORMAT = 1
DEFAULT = "generic"


def releases(family: str) -> list[str]:
    found = families.find(family)
    return list(found[0].releases) if found else []


def names() -> list[str]:
    listed = []
    for family in families.all_families():
        if not family.needs_release:
            listed.append(family.published_name)
        listed += map(family.target_name, family.releases)
    return listed


def overview() -> list[str]:
    """The targets that `onnxfix check` tries when it is given none."""
    listed: list[str] = []
    for family in families.all_families():
        if isinstance(family.overview, list):
            listed += map(family.target_name, family.overview)
        elif family.overview:
            listed.append(family.published_name)
    return listed


def is_open(target: Target) -> bool:
    """Whether the name stands for several releases, and leaves it to onnxfix to find the ones that matter."""
    found = families.find(target.name)
    return bool(found and not target.release and found[0].plain.get("search_older"))


def of_release(family: str, release: str) -> Target | None:
    """The target for a version such as "8.2.1.9", as a runtime reports it."""
    numbers = re.match(r"\d+\.\d+", release)
    try:
        return resolve(f"{family}:{numbers.group()}") if numbers else None
    except InputError:
        return None


def carriers(target: Target) -> list[str]:
    """The targets that only carry this one, as a JetPack carries a TensorRT."""
    return [
        family.target_name(release)
        for family in families.all_families()
        for release, own in family.releases.items()
        if own.get("extends") == f"{target.family}:{target.runtime_releases}"
    ]


def oldest_release(target: Target, accepts: Callable[[Target], bool]) -> str | None:
    """For a name that stands for several releases: the one from which on all accept, searching back from those.

    The target itself must accept. Each older release comes with only the restrictions that no newer one had.
    """
    found = families.find(target.name)
    if not found or not is_open(target):
        return None
    family = found[0]
    known = list(family.releases)
    accepted = _meant(family, "")
    for release in reversed(known[: known.index(accepted[0])]):
        rows = [row for row in family.restrictions if _is_in(family, row, [release])]
        further = [row for row in rows if not _is_in(family, row, accepted)]
        if not accepts(_restricted(_unrestricted(family, release), further)):
            break
        accepted.insert(0, release)
    return accepted[0]


def kernels_of(family: str) -> Target:
    """A target that can say only which kernels the family lacks."""
    return _unrestricted(families.outline(family), "")


def resolve(spec: str | os.PathLike[str] | None, _seen: tuple[Path, ...] = ()) -> Target:
    if not isinstance(spec, str | os.PathLike | None):
        raise InputError(f"The target must be a name or a path, not a {type(spec).__name__}.")
    text = os.fspath(spec or DEFAULT).strip()
    if found := families.find(text):
        if text.endswith(":"):
            raise unknown_name("target", text, names())
        return _named(*found)
    if os.path.isfile(text) or text.lower().endswith(".toml"):
        return _from_file(Path(text), _seen)
    raise unknown_name("target", text, names())


def _numbers(release: str) -> tuple[int, ...]:
    return (*map(int, release.split(".")), 0, 0)[:3]


def _nearest(family: Family, typed: str) -> str:
    """The newest known release that is no newer than the typed one."""
    if typed in family.releases:
        return typed
    numbered = [name for name in family.releases if name[0].isdigit()]
    if re.fullmatch(r"\d{1,4}(\.\d{1,4}){0,3}", typed):
        older = [name for name in numbered if _numbers(name) <= _numbers(typed)]
        if older and _numbers(typed)[0] <= _numbers(numbered[-1])[0] + 1:
            return older[-1]
    siblings = [name for name in names() if name.startswith(f"{family.name}:")]
    raise unknown_name("target", f"{family.name}:{typed}", siblings or names())


@functools.cache
def _named(family: Family, typed: str) -> Target:
    if not typed and not family.needs_release:
        return _built_in(family, "")
    release = _nearest(family, typed)
    target = _built_in(family, release)
    if not typed[0].isdigit():
        return target
    if "extends" not in family.releases[release]:
        target = replace(target, runtime_releases=".".join(typed.split(".")[:2]))
    if _numbers(release)[:2] != _numbers(typed)[:2]:
        note = f"{family.name}:{typed} is not a release that onnxfix knows; it uses the rules of {release}."
        target = replace(target, notes=(*target.notes, note))
    return target


@functools.cache
def _built_in(family: Family, release: str) -> Target:
    chosen = _meant(family, release)
    rows = [row for row in family.restrictions if _is_in(family, row, chosen)]
    return _restricted(_unrestricted(family, release), rows)


def _meant(family: Family, release: str) -> list[str]:
    """Without a release, a family means the span in its file: the oldest's limits, and everyone's restrictions."""
    return [release] if release else family.within(family.plain.get("releases", ""))


def _is_in(family: Family, row: families.Table, releases: list[str]) -> bool:
    return "releases" not in row or not set(releases).isdisjoint(family.within(row["releases"]))


def _restricted(target: Target, rows: list[families.Table]) -> Target:
    return applied(target, {"restrictions": [_without(row, "releases") for row in rows]})


@functools.cache
def _unrestricted(family: Family, release: str) -> Target:
    """The target without the family's own restrictions."""
    chosen = _meant(family, release)
    own = dict(family.releases[release] if release else family.plain)
    if "extends" in own:
        target = _carried(family, release, own)
    else:
        target = _with_settings_up_to(family, chosen[0] if chosen else "")
        if release:
            own = {"title": f"{family.title} {release}"} | _only(own, "title", "note")
        target = replace(target, release=release)
    if chosen and family.missing_kernels:
        target = _with_kernels(target, family, chosen[0])
    target = applied(target, _without(own, "releases", "search_older", "extends", "note"))
    if "note" in own:
        target = replace(target, notes=(*target.notes, own["note"]))
    return replace(target, name=family.target_name(release))


def _only(table: families.Table, *keys: str) -> dict[str, Any]:
    return {key: value for key, value in table.items() if key in keys}


def _without(table: families.Table, *keys: str) -> dict[str, Any]:
    return {key: value for key, value in table.items() if key not in keys}


def _carried(family: Family, release: str, own: families.Table) -> Target:
    """A release that only carries another family's, as a JetPack carries a TensorRT."""
    base = resolve(own["extends"])
    usage = replace(base.usage, text=family.program_folder + base.usage.text)
    return replace(base, title=f"{family.title} {release} ({base.title})", notes=(), usage=usage)


def _with_settings_up_to(family: Family, release: str) -> Target:
    target = Target(family.name, family.name, family.title, is_specification=family.is_specification)
    if family.extends:
        base = resolve(family.extends)
        target = replace(base, family=family.name, title=family.title, runtime_releases="", notes=())
    target = applied(target, family.settings)
    known = list(family.releases)
    for name in known[: known.index(release) + 1] if release else ():
        target = applied(target, _without(family.releases[name], "note"))
    return target


@functools.cache
def _kernel_table(file: str) -> Any:
    return json.loads((families.DATA / file).read_text(encoding="utf-8"))


def _with_kernels(target: Target, family: Family, release: str) -> Target:
    table = _kernel_table(family.missing_kernels)
    covers = functools.cache(lambda spans: release in family.within(spans))
    missing = frozenset(
        (operator, parameter, dtypes.BY_NAME[name])
        for operator, row in table["missing"].items()
        for parameter, cells in row.items()
        for name, spans in cells.items()
        if covers(spans)
    )
    extra = {operator for operator, spans in table["extra_operators"].items() if covers(spans)}
    return replace(target, missing_kernels=missing, operators=schemas.operators() | extra)


def _from_file(path: Path, seen: tuple[Path, ...]) -> Target:
    if path.resolve() in seen:
        raise InputError(f"The target file {path} extends itself.")
    try:
        return from_settings(tomllib.loads(read_text(path)), path, seen)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"The target file {path} is not valid TOML: {error}.") from None
    except InputError as error:
        raise InputError(f"In the target file {path}: {error}") from None


def from_settings(stated: families.Table, path: Path, seen: tuple[Path, ...] = ()) -> Target:
    """The target of a file at this path with these settings."""
    settings, notes = migrated(stated)
    version = settings.pop("format", FILE_FORMAT)
    if type(version) is not int or version < FILE_FORMAT:
        raise InputError(f"format must be the number {FILE_FORMAT}, without quotes, not {version!r}.")
    if version > FILE_FORMAT:
        raise InputError(f"It has format {version!r}, and this onnxfix reads format {FILE_FORMAT}. Upgrade onnxfix.")
    if not settings:
        raise InputError("It has no settings.")
    parent = str(settings.pop("extends", DEFAULT))
    beside = path.parent / parent
    base = resolve(beside if beside.is_file() else parent, (*seen, path.resolve()))
    if base.is_specification:  # The runtime that stands for the specification does not stand for this file.
        base = replace(base, runtime="", is_specification=False)
    own = {"title": path.stem, "evidence": f"taken from {path.name}"}
    target = applied(
        replace(base, name=str(path), release="", narrowed_by="", notes=(*base.notes, *notes)), own | settings
    )
    if not schemas.OLDEST_OPSET <= target.max_opset <= schemas.NEWEST_OPSET:
        raise InputError(f"max_opset must be from {schemas.OLDEST_OPSET} to {schemas.NEWEST_OPSET}.")
    if settings.get("min_opset", 1) > target.max_opset:
        raise InputError("min_opset is above max_opset.")
    return replace(target, min_opset=min(target.min_opset, target.max_opset))
