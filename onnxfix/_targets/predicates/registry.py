"""The one registry of predicates. They are found by listing this folder."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from onnxfix._support.listing import import_all
from onnxfix._targets.expressions import Expression
from onnxfix._targets.subject import Subject

_F = TypeVar("_F", bound=Callable[[Subject], bool])


@dataclass(frozen=True)
class Predicate:
    """A named test of a node."""

    holds: Callable[[Subject], bool]
    # For the page of target files.
    about: str
    # Whether it is about the nodes before the node, so that a barrier in front of that can end it.
    is_fused: bool = False


_PREDICATES: dict[str, Predicate] = {}


def predicate(is_fused: bool = False) -> Callable[[_F], _F]:
    """Register a function under its name with dashes. Its docstring describes it to users."""

    def register(function: _F) -> _F:
        about = " ".join((function.__doc__ or "").split())
        _PREDICATES[function.__name__.replace("_", "-")] = Predicate(function, about, is_fused)
        return function

    return register


def expression(name: str, when: str) -> None:
    """Register a predicate that a `when` can state."""
    _PREDICATES[name] = Predicate(Expression(when).holds, f"`{when}`")


@functools.cache
def predicates() -> Mapping[str, Predicate]:
    import_all(__name__.rpartition(".")[0])
    return _PREDICATES
