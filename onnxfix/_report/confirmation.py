"""What --confirm found, as a part of the report."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any

from onnxfix._targets.objections import Problem

if TYPE_CHECKING:
    from onnxfix._runtimes.placed import Placed


@dataclass(frozen=True)
class Fault:
    """One thing that the runtime got wrong, as the report states it."""

    # "refused", "crashed", "hung" or "wrong".
    symptom: str
    # What the runtime objects to: an operator and its form, or something about the file.
    what: str
    operator: str | None
    nodes: list[str]
    # The runtime's own words.
    said: str
    # None if there is none.
    cure: str | None


@dataclass
class Confirmation:
    """What --confirm found."""

    accepted: bool
    text: str
    runtime: str
    runs: int
    ran: bool = False
    # Whether the outputs were compared with the original's, and the largest error.
    compared: bool = False
    error: float | None = None
    faults: list[Fault] = field(default_factory=list)
    # The target file that --learn wrote.
    learned: str | None = None
    # What the runtime has against the result, beyond the blockers of the last attempt.
    blockers: list[Problem] = field(default_factory=list)
    # Where it put the nodes of the result. The report has that under `placement`.
    placed: Placed | None = None

    def to_dict(self) -> dict[str, Any]:
        stated = asdict(replace(self, placed=None))
        return {key: value for key, value in stated.items() if key not in ("blockers", "placed")}


@dataclass(frozen=True)
class Unconfirmed:
    """Why the target's runtime has not seen the result, and what would make it."""

    # What kept a runtime that is at hand from starting. None if it was not asked.
    why: str | None
    # The options to add, and the whole command line if the run had one. Capitals are for the user to fill in.
    options: list[str]
    command: str | None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)
