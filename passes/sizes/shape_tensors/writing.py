"""Write formulas as nodes, with tensors of one element."""

from __future__ import annotations

import functools

import numpy as np

from onnxfix._toolkit.graph import Array, dtypes
from onnxfix._toolkit.rules import Builder, Value

from ...idioms import concat
from .terms import CONSTANT, ELEMENT, Term

_INTEGER_MAX_SINCE = 12


def written(g: Builder, terms: Array, dtype: int) -> Value:
    """A tensor that holds these terms."""
    flat: list[Term] = list(terms.flat)
    if all(term.op in (CONSTANT, ELEMENT) for term in flat):
        vector = _rearranged(g, flat, dtype)
    else:
        vector = concat(g, list(map(_Writer(g).value, flat)), 0)
    if terms.ndim == 0:
        return g.Gather(vector, 0, axis=0)
    return vector if terms.ndim == 1 else g.Reshape(vector, list(terms.shape))


def _as_vector(g: Builder, name: str) -> Value:
    value = g.value(name)
    return value if value.rank == 1 else g.Reshape(value, [int(np.prod(value.sizes))])


def _rearranged(g: Builder, terms: list[Term], dtype: int) -> Value:
    """One Gather from the tensors that the terms are elements of, with the constants behind them."""
    sources: list[Value] = []
    offsets: dict[str, int] = {}
    length = 0
    for name in dict.fromkeys(term.tensor for term in terms if term.tensor):
        sources.append(_as_vector(g, name))
        offsets[name] = length
        length += sources[-1].size(0)
    numbers = list(dict.fromkeys(term.value.item() for term in terms if not term.tensor))
    if numbers or not sources:
        sources.append(g.const(numbers, dtype))
    positions = [
        offsets[term.tensor] + term.position if term.tensor else length + numbers.index(term.value.item())
        for term in terms
    ]
    return g.Gather(concat(g, sources, 0), np.array(positions, np.int64), axis=0)


class _Writer:
    def __init__(self, g: Builder) -> None:
        self._g = g
        self.value = functools.cache(self._write)

    def _write(self, term: Term) -> Value:
        g = self._g
        if term.op == CONSTANT:
            return g.const([term.value], term.dtype)
        if term.op == ELEMENT:
            vector = _as_vector(g, term.tensor)
            return vector if vector.size(0) == 1 else g.Gather(vector, [term.position], axis=0)
        operands = [self.value(operand) for operand in term.operands]
        if term.op == "Cast":
            return operands[0].cast(term.dtype)
        if term.op in ("Max", "Min") and term.dtype in dtypes.INTEGERS and g.node.opset < _INTEGER_MAX_SINCE:
            return g.op(f"Reduce{term.op}", g.Concat(*operands, axis=0), [0])
        return g.op(term.op, *operands)
