"""Arithmetic on sizes that may be symbols. A symbol is a product, such as 12 x batch x time."""

from __future__ import annotations

import collections
from collections.abc import Iterable

from onnxfix._graph.facts import INVENTED, Dim

_TIMES = INVENTED + "*"


def _factors(dim: int | str) -> tuple[int, collections.Counter[str]]:
    if isinstance(dim, int):
        return dim, collections.Counter()
    parts = dim.split(_TIMES)
    return (1, collections.Counter(parts)) if len(parts) == 1 else (int(parts[0]), collections.Counter(parts[1:]))


def _join(number: int, names: collections.Counter[str]) -> Dim:
    parts = sorted(names.elements())
    if not parts or number == 0:
        return number
    if number < 0:  # A symbol promises that it is not negative.
        return None
    return parts[0] if number == 1 and len(parts) == 1 else _TIMES.join([str(number), *parts])


def product(dims: Iterable[Dim]) -> Dim:
    number, names = 1, collections.Counter[str]()
    for dim in dims:
        if dim is None:
            return None
        factor, more = _factors(dim)
        number, names = number * factor, names + more
    return _join(number, names)


def quotient(dividend: Dim, divisor: Dim) -> Dim:
    """The quotient, where the division leaves no remainder."""
    if dividend is None or divisor is None:
        return None
    (above, above_names), (below, below_names) = _factors(dividend), _factors(divisor)
    if below == 0 or above % below or below_names - above_names:
        return None
    return _join(above // below, above_names - below_names)
