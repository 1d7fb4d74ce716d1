"""A trait: one condition on a node, as a learned restriction states it."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from onnxfix._runtimes.runtime import Symptom
from onnxfix._targets import conditions
from onnxfix._targets.settings import restriction_of
from onnxfix._targets.subject import Subject
from onnxfix._targets.target import Restriction

# How unlikely a trait is as a cause. A particular one says nothing about other models, and is the last resort.
LIKELY, PLAUSIBLE, UNLIKELY, PARTICULAR = 2, 3, 5, 8


@dataclass(frozen=True)
class Trait:
    """One condition on a node. Two are equal if their words and their clauses are."""

    # The condition as a `when`, if it can be one.
    clause: str
    # What follows "with" in a sentence.
    words: str
    cost: int = field(default=LIKELY, compare=False)
    # The condition as keys of a restriction, which read better and tell the driver what could help.
    keys: Mapping[str, Any] = field(default_factory=dict, compare=False)
    # Whether it is unusual enough to be suspected without evidence.
    is_striking: bool = field(default=False, compare=False)
    # The attribute, or the computed input, without which the node would not have it.
    operand: str = field(default="", compare=False)
    # Whether it is among those that tell the node from every other way to write it.
    is_defining: bool = field(default=False, compare=False)

    @functools.cached_property
    def _restriction(self) -> Restriction:
        return restriction_of({"ops": "*", "why": "", **conditions_of([self])})

    def holds(self, node: Subject) -> bool:
        return conditions.hold(node, self._restriction)


def conditions_of(traits: Iterable[Trait]) -> dict[str, Any]:
    """The keys of a restriction that holds where all the traits do. A key can stand once, so the rest are clauses."""
    row: dict[str, Any] = {}
    clauses = []
    for trait in traits:
        keys = {*row, *trait.keys}
        # `operand` would also turn `dynamic` to that operand.
        if trait.keys and len(keys) == len(row) + len(trait.keys) and not {"operand", "dynamic"} <= keys:
            row |= trait.keys
        elif "opsets" in trait.keys:
            firsts, lasts = zip(row["opsets"], trait.keys["opsets"], strict=True)
            row["opsets"] = [max(firsts), min(lasts)]
        elif trait.clause:
            clauses.append(trait.clause)
    if clauses:
        row["when"] = " and ".join(f"({each})" if " or " in each and clauses[1:] else each for each in clauses)
    return row


# A restriction, as a target file states it.
Row = dict[str, Any]
_VERBS = {
    Symptom.REFUSED: "refuses",
    Symptom.CRASHED: "crashes on",
    Symptom.HUNG: "hangs on",
    Symptom.WRONG: "mishandles",
}


def phrase(traits: Sequence[Trait]) -> str:
    """What follows an operator's name, as in " with a negative axis"."""
    return f" with {' and '.join(trait.words for trait in traits)}" if traits else ""


def restriction_row(kind: str, traits: Sequence[Trait], symptom: Symptom, what: str = "this operator") -> Row:
    row = {"ops": kind, **conditions_of(traits), "why": f"{_VERBS[symptom]} {what}{phrase(traits)}"}
    return row | {"miscomputes": True} if symptom is Symptom.WRONG else row
