"""Where a rewrite falls short of the original: the inputs that it is not exact for, and what it costs."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field

# In `Caveats.conditions`, stands for each node that the pass changed.
EVERY_NODE = ""


class Condition(enum.Enum):
    """What must hold of a node's inputs for its rewrite to be exact. Each value completes "exact for ..."."""

    FINITE = "finite inputs"
    NO_NAN = "inputs without NaN"
    MODERATE = "magnitudes below 10^4"
    NOT_TINY = "inputs that are not tiny"
    NOT_EMPTY = "inputs that are not empty"
    WITHIN_RANGE = "sizes within --shape-range"
    WITHIN_VALUES = "positions and lengths within --value-range"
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


@dataclass(frozen=True)
class Caveats:
    """Where a rewrite falls short of the original. They reach the check, the summary and the report."""

    # By a rewritten node's first output: what must hold of its inputs for the rewrite to be exact.
    conditions: Mapping[str, frozenset[Condition]] = field(default_factory=dict)
    # The float types, with fewer digits, that values now pass through.
    narrowed_to: frozenset[int] = frozenset()
    # Whether tensors changed their element type and kept their names.
    retyped: bool = False
    costs: tuple[Cost, ...] = ()
    # The default tolerance, for a change whose rounding adds up over the whole model.
    rtol: float | None = None

    def __or__(self, other: Caveats) -> Caveats:
        conditions = dict(self.conditions)
        for tensor, stated in other.conditions.items():
            conditions[tensor] = conditions.get(tensor, frozenset()) | stated
        return Caveats(
            conditions,
            self.narrowed_to | other.narrowed_to,
            self.retyped or other.retyped,
            tuple(dict.fromkeys(self.costs + other.costs)),
            max(filter(None, (self.rtol, other.rtol)), default=None),
        )
