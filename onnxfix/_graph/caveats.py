"""Where a rewrite falls short of the original: the inputs that it is not exact for, and what it costs."""

from __future__ import annotations

import enum
from dataclasses import dataclass


class Condition(enum.Enum):
    """What must hold of a node's inputs for its rewrite to be exact. Each value completes "exact for ..."."""

    FINITE = "finite inputs"
    NO_NAN = "inputs without NaN"
    MODERATE = "magnitudes below 10^4"
    NOT_TINY = "inputs that are not tiny"
    NOT_EMPTY = "inputs that are not empty"
    WITHIN_RANGE = "sizes within --shape-range"
    INTEGERS_BELOW_2_24 = "integers below 2^24"
    INTEGERS_BELOW_2_31 = "integers below 2^31"
    INTEGERS_BELOW_2_53 = "integers below 2^53"

    @property
    def integer_bound(self) -> int | None:
        """The magnitude that the node's integers must stay below, its results among them."""
        return _INTEGER_BOUNDS.get(self)


_INTEGER_BOUNDS = {
    Condition.INTEGERS_BELOW_2_24: 1 << 24,
    Condition.INTEGERS_BELOW_2_31: 1 << 31,
    Condition.INTEGERS_BELOW_2_53: 1 << 53,
}


class Burden(enum.Enum):
    """What a costly rewrite makes of the model."""

    LARGER = "larger"
    SLOWER = "slower"


@dataclass(frozen=True)
class Cost:
    """A rewrite makes the model much larger or much slower."""

    burden: Burden
    # A whole sentence for the user.
    why: str
