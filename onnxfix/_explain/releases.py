"""Which target a log is about, and what the targets' data says of its releases."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from onnxfix._explain.knowledge import Reporter, words
from onnxfix._explain.log import Log
from onnxfix._targets import families
from onnxfix._targets.families import Family, Table


@dataclass(frozen=True)
class Origin:
    """The runtime that wrote a log. The release is empty if the log does not name it."""

    family: Family
    release: str = ""

    @property
    def known_release(self) -> str:
        """The newest release in the data that is no newer than this one, or else the oldest."""
        known = [name for name in self.family.releases if name[0].isdigit()]
        if not (self.release and known):
            return ""
        older = [name for name in known if _numbers(name) <= _numbers(self.release)]
        return older[-1] if older else known[0]


def _numbers(release: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d{1,9}", release)))


def family_named(name: str) -> Family | None:
    return next((family for family in families.all_families() if family.name == name), None)


def stated_origin(target: str) -> Origin | None:
    """For a --target. A release that only carries another family's, as a JetPack does, stands for that one."""
    found = families.find(target)
    if found is None:
        return None
    origin = Origin(*found)
    carried = origin.family.releases.get(origin.known_release, {}).get("extends")
    return stated_origin(carried) if carried else origin


def origin_in(log: Log, reporter: Reporter) -> Origin | None:
    variants = (name for name, signs in reporter.variants.items() if re.search(signs, log.text, re.IGNORECASE))
    if variant := family_named(next(variants, "")):
        return Origin(variant)
    family = family_named(reporter.target)
    if family is None:
        return None
    for pattern in reporter.releases:
        if match := re.search(pattern, log.text, re.IGNORECASE):
            return Origin(family, ".".join(str(int(part)) for part in match.groups() if part))
    return Origin(family, _release_with_ceilings(log, reporter, family))


def _release_with_ceilings(log: Log, reporter: Reporter, family: Family) -> str:
    """The oldest release with the ceilings that the log states."""
    matches = {key: re.search(pattern, log.text, re.IGNORECASE) for key, pattern in reporter.ceilings.items()}
    stated = {key: int(match[1]) for key, match in matches.items() if match}
    settings = dict(family.settings)
    for release, changes in family.releases.items():
        settings.update(changes)
        if stated and all(settings.get(key) == value for key, value in stated.items()):
            return release
    return ""


def target_for(origin: Origin, affected: Sequence[str]) -> str:
    """The name for --target. `affected` are the releases that give the error, in case the log names none."""
    family = origin.family
    if origin.known_release:
        newest = _numbers(list(family.releases)[-1])
        # The user's own release, where the catalogue can find the nearest one to it.
        is_in_range = _numbers(origin.known_release) <= _numbers(origin.release) <= newest
        return family.target_name(origin.release if is_in_range else origin.known_release)
    covered = family.within(family.plain.get("releases", ""))
    if affected and not set(affected) & set(covered):
        return family.target_name(affected[-1])
    if family.needs_release:
        return family.target_name(list(family.releases)[-1])
    return family.published_name


def releases_with(family: Family, operator: str) -> list[str] | None:
    """The releases whose list of operators has this one. None if the data has no such list for each release."""
    if not family.releases or family.extends:
        return None
    is_listed = _is_listed(family.settings, operator, None)
    found = []
    for release, settings in family.releases.items():
        is_listed = _is_listed(settings, operator, is_listed)
        if is_listed is None:
            return None
        if is_listed:
            found.append(release)
    return found


def without_kernel(origin: Origin, operator: str, version: str) -> list[str]:
    """The releases that run an operator version in no float type. None of them, if the log names another release."""
    family = origin.family
    if not family.missing_kernels:
        return []
    table = json.loads((families.DATA / family.missing_kernels).read_text(encoding="utf-8"))
    spans: dict[str, str] = next(iter(table["missing"].get(f"{operator}-{version}", {}).values()), {})
    if "float" not in spans:
        return []
    lacking = [name for name in family.releases if all(name in family.within(each) for each in spans.values())]
    return lacking if origin.known_release in ("", *lacking) else []


def _is_listed(settings: Table, operator: str, before: bool | None) -> bool | None:
    if operator in words(settings.get("add_operators", "")):
        return True
    if operator in words(settings.get("remove_operators", "")):
        return False
    return operator in words(settings["operators"]) if "operators" in settings else before


def titled(family: Family, releases: Sequence[str]) -> str:
    """Such as "TensorRT 7.0 to 8.4 and 10.1"."""
    known = list(family.releases)
    if not releases or len(releases) == len(known):
        return family.title
    runs: list[list[str]] = []
    for release in sorted(set(releases), key=known.index):
        if runs and known.index(release) == known.index(runs[-1][-1]) + 1:
            runs[-1].append(release)
        else:
            runs.append([release])
    return f"{family.title} " + " and ".join(run[0] if len(run) == 1 else f"{run[0]} to {run[-1]}" for run in runs)
