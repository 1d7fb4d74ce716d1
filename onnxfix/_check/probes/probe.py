"""A probe: one set of inputs for a region, chosen to expose one kind of fault."""

from __future__ import annotations

import enum
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxfix._evaluate.evaluator import Feed
from onnxfix._graph.caveats import Condition
from onnxfix._graph.dtypes import Array

_MODERATE_MAGNITUDE = 1e4


class ProbeKind(enum.Enum):
    """What a probe aims at. Each value completes "it differs on ..."."""

    REAL = "the sample's values"
    NOISE = "noise"
    TIES = "ties and exact halves"
    ZEROS = "zeros and constant rows"
    CONSTANTS = "values at and beside its constants"
    INFINITY = "infinities"
    NAN = "NaN"
    LARGE = "large magnitudes"
    TINY = "tiny magnitudes"
    BIG_INTEGERS = "large integers"
    SETTINGS = "other indices, counts or scales"
    EMPTY = "empty inputs"
    SIZES = "other sizes"
    UNEQUAL_SIZES = "sizes that need not be equal"

    @property
    def is_exact(self) -> bool:
        """Whether the values are meant to the last digit, so that a step must fall on the same side of them."""
        return self in (
            ProbeKind.TIES,
            ProbeKind.ZEROS,
            ProbeKind.CONSTANTS,
            ProbeKind.SETTINGS,
            ProbeKind.INFINITY,
            ProbeKind.NAN,
        )

    @property
    def way_out(self) -> Condition | None:
        """The condition that leaves out probes of this kind."""
        return _WAYS_OUT.get(self)

    @property
    def is_of_sizes(self) -> bool:
        return self in (ProbeKind.EMPTY, ProbeKind.SIZES, ProbeKind.UNEQUAL_SIZES)


_WAYS_OUT = {
    ProbeKind.INFINITY: Condition.FINITE,
    ProbeKind.NAN: Condition.NO_NAN,
    ProbeKind.LARGE: Condition.MODERATE,
    ProbeKind.TINY: Condition.NOT_TINY,
    ProbeKind.BIG_INTEGERS: Condition.INTEGERS_BELOW_2_24,
    ProbeKind.EMPTY: Condition.NOT_EMPTY,
}


@dataclass(frozen=True)
class Probe:
    """One set of inputs for a region, chosen to expose one kind of fault."""

    kind: ProbeKind
    feed: Feed

    def meets(self, conditions: Collection[Condition], results: Sequence[Any]) -> bool:
        """Whether a rewrite claims to be exact for this probe, on which the original gave these results."""
        if self.kind is ProbeKind.REAL or not conditions:
            return True
        inputs = list(_arrays(list(self.feed.values())))
        outputs = list(_arrays(results))
        return all(self._meets(condition, inputs, outputs) for condition in conditions)

    def _meets(self, condition: Condition, inputs: list[Array], outputs: list[Array]) -> bool:
        floats = [array for array in inputs if array.dtype.kind in "fV"]
        if bound := condition.integer_bound:
            integers = [array for array in (*inputs, *outputs) if array.dtype.kind in "iu" and array.size]
            return all(-bound < int(array.min()) and int(array.max()) < bound for array in integers)
        if condition is Condition.NOT_EMPTY:
            return self.kind is not ProbeKind.EMPTY
        if condition is Condition.WITHIN_VALUES:  # The other probes keep the samples' positions, which are in range.
            return self.kind is not ProbeKind.SETTINGS
        if condition is Condition.NOT_TINY:
            return self.kind is not ProbeKind.TINY
        if condition is Condition.NO_NAN:
            return not any(np.isnan(array).any() for array in floats)
        if condition is Condition.MODERATE:
            return not any((np.abs(array) >= _MODERATE_MAGNITUDE).any() for array in floats)
        if condition is Condition.FINITE:
            return all(np.isfinite(array).all() for array in floats)
        return True


def _arrays(values: Sequence[Any]) -> Iterator[Array]:
    for value in values:
        if isinstance(value, list):
            yield from _arrays(value)
        elif isinstance(value, np.ndarray):
            yield value
