"""What can go wrong in float16, and where."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any

from onnxfix._toolkit.graph import Node


class HazardKind(enum.StrEnum):
    """What can go wrong in float16. The values are those of the JSON report, and are nouns that can be counted."""

    NORMALIZATION = "normalization"
    MASK = "mask"
    EPSILON = "epsilon"
    EXPONENTIAL = "exponential"
    SUM = "long sum"
    INDEX = "index computation"
    OVERFLOW = "overflow"
    UNDERFLOW = "underflow"
    ROUNDING = "rounding error"


@dataclass(frozen=True)
class Hazard:
    """One thing that would go wrong in float16, at one node."""

    kind: HazardKind
    node: Node
    why: str
    # What the rewrite does. Empty where the node has to stay float32.
    cure: str = ""

    def to_dict(self) -> dict[str, Any]:
        return {
            "kind": self.kind.value,
            "node": self.node.label,
            "operator": self.node.kind,
            "tensor": self.node.result,
            "why": self.why,
            "rewrite": self.cure or None,
        }


def reaches(subject: str, peak: float) -> str:
    return f"{subject} {peak:.3g}, and float16 ends at 65,504"
