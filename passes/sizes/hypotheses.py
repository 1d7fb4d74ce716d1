"""What would be known of a tensor if some dynamic sizes had certain values."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from onnxfix._toolkit.graph import Dim, Fact, Size, Tensor, dtypes, symbolic

# For a name or an unknown of a `Size`: its value, or None to leave it open.
Sizes = Callable[[Hashable], int | None]


def only(atoms: Iterable[Hashable], value: int) -> Sizes:
    """These sizes, and those of other inputs that bear their names."""

    def named(each: Any) -> Dim:
        return symbolic.by_name(symbolic.as_dim(Size.of(each)))

    names = set(map(named, atoms))
    return lambda other: value if named(other) in names else None


def at_sizes(fact: Fact, sizes: Sizes) -> Fact:
    def fixed(size: Dim) -> Dim:
        return symbolic.computed(lambda formula: formula.substituted(sizes), size)

    if fact.symbols is not None:
        values = [fixed(each) for each in fact.symbols.flat]
        if all(isinstance(each, int) for each in values):
            return Fact.of(Tensor(np.array(values).astype(dtypes.to_numpy(fact.dtype)).reshape(fact.symbols.shape)))
    return replace(fact, shape=fact.shape and tuple(map(fixed, fact.shape)), symbols=None)
