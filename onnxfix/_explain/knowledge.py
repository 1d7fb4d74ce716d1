"""The known errors: those in data/, and one for each message of a built-in target's restrictions.

docs/contributing.md lists the keys of those files. Nothing here imports onnx, so that `explain` answers at once.
"""

from __future__ import annotations

import enum
import functools
import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnxfix._explain.log import Log, plain
from onnxfix._targets import families
from onnxfix._targets.families import Family, Table

_DATA = Path(__file__).parent / "data"
_WILDCARD = ".{0,200}?"
_END_OF_WORD = "(?!(?<=[a-z])[a-z_])"


class Precision(enum.IntEnum):
    """How much a match says about the cause. Of two matches on one error, the more precise is reported."""

    # It can only repeat the runtime's own words.
    VAGUE = 1
    # It knows the kind of fault, whatever the operator.
    KIND = 2
    RESTRICTION = 3
    EXACT = 4


class Rewritable(enum.StrEnum):
    """Whether rewriting the file can help."""

    YES = "yes"
    MAYBE = "maybe"
    NO = "no"


@dataclass(frozen=True, eq=False)
class Reporter:
    """A program whose errors are known, and how its log names the program, its release and a node."""

    title: str
    target: str = ""
    signs: str = ""
    releases: list[str] = field(default_factory=list)
    # For a setting of the target's releases, the words in which a log states its value.
    ceilings: Mapping[str, str] = field(default_factory=dict)
    # Related families, with the signs of each.
    variants: Mapping[str, str] = field(default_factory=dict)
    places: list[str] = field(default_factory=list)
    unknown_release: str = ""


@dataclass(frozen=True, eq=False)
class KnownError:
    """An error message that `explain` knows, as its data states it."""

    reporter: Reporter
    id: str
    match: list[str]
    cause: str
    cure: str
    rewrite: Rewritable
    precision: Precision = Precision.EXACT
    context: str = ""
    follow_on: bool = False
    supersedes: list[str] = field(default_factory=list)
    lacks_operator: bool = False
    release: str = ""
    run: str = ""
    flags: str = ""
    call: str = ""
    note: str = ""
    ops: str = ""
    objection: str = ""

    @property
    def is_plain_repair(self) -> bool:
        """Whether the cure is a repair with no flags, and for no release in particular."""
        return self.rewrite is not Rewritable.NO and not (self.release or self.run or self.flags or self.lacks_operator)


@dataclass(frozen=True, eq=False)
class RestrictionRow:
    """A row of a family's data."""

    family: Family
    row: Table

    @property
    def operators(self) -> tuple[str, ...]:
        return tuple(name for name in words(self.row.get("ops", "")) if name != "*")

    @property
    def releases(self) -> list[str]:
        """Empty for a family that has none."""
        if "releases" in self.row:
            return self.family.within(self.row["releases"])
        return list(self.family.releases)

    def is_about(self, operator: str) -> bool:
        return operator in (name.rpartition(".")[2] for name in self.operators)

    def is_named_in(self, text: str) -> bool:
        return not self.operators or any(name.lower() in text.lower() for name in self.operators)


def words(value: Any) -> list[str]:
    return value.replace(",", " ").split() if isinstance(value, str) else list(value)


def _listed(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value


@functools.cache
def _read_data() -> tuple[list[Reporter], list[KnownError]]:
    reporters = []
    errors = []
    for path in sorted(_DATA.glob("*.toml")):
        data = tomllib.loads(path.read_text(encoding="utf-8"))
        entries = data.pop("error")
        reporters.append(Reporter(**data))
        for entry in entries:
            entry["match"] = _listed(entry["match"])
            entry["rewrite"] = Rewritable(entry["rewrite"])
            entry["precision"] = Precision[entry.get("precision", "exact").upper()]
            errors.append(KnownError(reporters[-1], **entry))
    return reporters, errors


def reporters() -> list[Reporter]:
    return _read_data()[0]


def known_errors() -> list[KnownError]:
    return _read_data()[1]


def reporter_of(family: Family) -> Reporter:
    """A family needs no file here: its restrictions' messages are enough."""
    for reporter in reporters():
        if family.name == reporter.target or family.name in reporter.variants:
            return reporter
    return Reporter(family.title, family.name)


def restrictions() -> Iterator[RestrictionRow]:
    for family in families.all_families():
        for row in family.restrictions:
            yield RestrictionRow(family, row)


def restrictions_quoted_in(log: Log) -> Iterator[tuple[RestrictionRow, re.Match[str]]]:
    """A message is literal, with `...` where a name or a number varies."""
    for restriction in restrictions():
        for message in _listed(restriction.row.get("message", [])):
            pieces = [piece.strip() for piece in plain(message).rstrip("!.").split("...") if piece.strip()]
            # Looking for the words first spares compiling hundreds of patterns.
            if pieces and all(piece.lower() in log.lower_case for piece in pieces):
                pattern = _WILDCARD.join(map(re.escape, pieces)) + _END_OF_WORD
                for match in re.finditer(pattern, log.text, re.IGNORECASE):
                    yield restriction, match
