"""Where the documented operators are registered."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from onnxfix._graph import schemas
from onnxfix._graph.dtypes import Array
from onnxfix._graph.ir import Node
from onnxfix._support.listing import import_all

MS = "com.microsoft."
Inputs = Sequence[Any]
Attributes = Mapping[str, Any]
# From the inputs, with None for each that is left out, and the attributes. Half precision arrives as float32.
Meaning = Callable[[Inputs, Attributes], Sequence[Array]]
_MEANINGS: dict[str, tuple[Meaning, Callable[[Node], bool]]] = {}


def documented(*kinds: str, when: Callable[[Node], bool] = lambda node: True) -> Callable[[Meaning], Meaning]:
    """Register what these operators compute. "*.Name" stands for that name in any domain.

    `when` picks the forms that need it, where onnxruntime runs the others. The function raises NotImplementedError
    for a form that it does not cover.
    """

    def register(meaning: Meaning) -> Meaning:
        _MEANINGS.update(dict.fromkeys(kinds, (meaning, when)))
        return meaning

    return register


@functools.cache
def _meanings() -> Mapping[str, tuple[Meaning, Callable[[Node], bool]]]:
    import_all(__name__.rpartition(".")[0])
    return _MEANINGS


def meaning_of(node: Node) -> Meaning | None:
    if schemas.of(node):
        return None
    found = _meanings().get(node.kind) or _meanings().get(f"*.{node.op}")
    return found[0] if found and found[1](node) else None


def padded(inputs: Inputs, count: int) -> list[Any]:
    if any(value is not None for value in inputs[count:]):
        raise NotImplementedError(f"no reference covers more than {count} of its inputs")
    return [*inputs, *[None] * count][:count]
