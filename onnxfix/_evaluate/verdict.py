"""The outcome of a check."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from onnxfix._evaluate.tolerance import Difference, worst
from onnxfix._graph.caveats import Condition


class State(enum.StrEnum):
    """Whether a check passed. From the best to the worst. The values are those of the JSON report."""

    PASSED = "passed"
    UNCHECKED = "unchecked"
    FAILED = "failed"


PASSED = State.PASSED
UNCHECKED = State.UNCHECKED
FAILED = State.FAILED


@dataclass(frozen=True)
class Verdict:
    """The outcome of a check."""

    state: State
    # Why it failed or is unchecked; for a verdict that passed, what the check had to allow for.
    reason: str = ""
    difference: Difference | None = None
    evaluators: frozenset[str] = frozenset()
    # For a failure at an edge: a condition that would have left out the probe, if there is one.
    way_out: Condition | None = None
    # For a whole model: the verdict on each output.
    outputs: Mapping[str, Verdict] = field(default_factory=dict, hash=False)
    # For a whole model that passed in onnxruntime: the CPU time of each run.
    seconds: tuple[float, ...] = field(default=(), compare=False)


def unchecked(reason: str) -> Verdict:
    return Verdict(UNCHECKED, reason)


def combined(verdicts: Iterable[Verdict]) -> Verdict:
    """The worst state, with the largest error."""
    found = list(verdicts)
    first = max(found, key=lambda verdict: (list(State).index(verdict.state), bool(verdict.reason)))
    reason = first.reason
    unchecked_count = sum(verdict.state is UNCHECKED for verdict in found)
    if first.state is UNCHECKED and unchecked_count < len(found):
        reason = f"{unchecked_count} of {len(found)} places: {reason}"
    differences = [verdict.difference for verdict in found if verdict.difference]
    evaluators = frozenset(name for verdict in found for name in verdict.evaluators)
    return Verdict(first.state, reason, worst(differences) if differences else None, evaluators)
