"""What `explain` says about one error."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from onnxfix._explain.knowledge import Rewritable
from onnxfix._explain.places import Place


@dataclass(frozen=True)
class Clues:
    """What leads to the nodes at fault, given the model."""

    place: Place = field(default_factory=Place)
    # The operators that give this error.
    operators: tuple[str, ...] = ()
    # Words that the target's objection to such a node has.
    objections: tuple[str, ...] = ()
    # Whether the error is known to be some node's, even where nothing says which.
    is_about_a_node: bool = False


@dataclass(frozen=True)
class Finding:
    """One error in a log, with its cause and its cure."""

    id: str
    line: int
    text: str
    cause: str
    cure: str
    rewrite: Rewritable
    command: str | None
    note: str | None
    follow_on: bool
    target: str | None
    clues: Clues
    # From the model: `node`, `operator`, and the target's `why`, `advice` and `repairable` where it objects.
    nodes: tuple[dict[str, Any], ...] = ()

    def to_dict(self) -> dict[str, Any]:
        fields = asdict(self)
        place = fields.pop("clues")["place"]
        return fields | {"operator": place["op"] or None, "node": place["node"] or None}


@dataclass(frozen=True)
class Lead:
    """What the log still says about an error that is not known, and how to go on."""

    target: str | None
    place: Place
    line: int
    text: str
    # What the target's data has against the operator that the log names.
    suspects: list[str]
    # Each command, and what it is for.
    steps: list[tuple[str, str]]
