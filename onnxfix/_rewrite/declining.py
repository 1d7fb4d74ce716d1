"""How a rule says no."""

from __future__ import annotations

from onnxfix._targets.objections import Objection


class Declined(Exception):
    """The node cannot be made legal this way. An empty reason means that the rule is not about this node."""

    def __init__(self, reason: str = "", advice: str = "", objection: Objection | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.advice = advice
        # What the target or the opset has against the node, which decides the rules that are worth a try.
        self.objection = objection or Objection(reason, advice)
        # Why each rule that was tried did not help.
        self.details: list[str] = []


def require(condition: object, reason: str) -> None:
    """Decline with a sentence that the user will read."""
    if not condition:
        raise Declined(reason)


def applies(condition: object) -> None:
    """Decline in silence: the rule is for another form of this operator."""
    if not condition:
        raise Declined
