"""The outcome of a check."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from onnxfix._check.tolerance import Difference, worst

PASSED, UNCHECKED, FAILED = "passed", "unchecked", "failed"


@dataclass(frozen=True)
class Verdict:
    state: str
    reason: str = ""
    difference: Difference | None = None
    evaluators: frozenset[str] = frozenset()


def unchecked(reason: str) -> Verdict:
    return Verdict(UNCHECKED, reason)


def combined(verdicts: Iterable[Verdict]) -> Verdict:
    """The worst state, with the largest error."""
    found = list(verdicts)
    first = max(found, key=lambda verdict: (PASSED, UNCHECKED, FAILED).index(verdict.state))
    differences = [verdict.difference for verdict in found if verdict.difference]
    if first.state == UNCHECKED and (count := sum(verdict.state == UNCHECKED for verdict in found)) < len(found):
        first = replace(first, reason=f"{count} of {len(found)} places: {first.reason}")
    evaluators = frozenset(name for verdict in found for name in verdict.evaluators)
    return Verdict(first.state, first.reason, worst(differences) if differences else None, evaluators)
