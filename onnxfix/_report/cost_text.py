"""The report's `cost` in words, for the summary and the page."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from onnxfix._support.wording import in_units

Cost = Mapping[str, Any]
# One run of each model says nothing below this time, nor of a ratio below this one.
_SHORTEST_SECONDS = 0.02
_NOISE = 1.5

_WORDS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "bytes": ("size", lambda count: in_units(count, "B")),
    "nodes": ("nodes", "{:,}".format),
    "multiply_adds": ("multiply-adds", in_units),
    "seconds": ("CPU time of one run", lambda seconds: f"{float(f'{1e3 * seconds:.2g}'):,g} ms"),
}


def cost_rows(cost: Cost) -> list[tuple[str, str, str]]:
    """Each figure that both sides have: its title, and its value before and after."""
    known = (key for key in _WORDS if None not in _both(cost, key))
    return [(_WORDS[key][0], *_texts(cost, key)) for key in known]


def cost_sentence(cost: Cost) -> str:
    """A figure that did not change stands once."""
    phrases = [_change(cost, "bytes"), f"{_change(cost, 'nodes')} node{'s' * (_both(cost, 'nodes') != (1, 1))}"]
    if None not in (counts := _both(cost, "multiply_adds")) and any(counts):
        phrases.append(f"{_change(cost, 'multiply_adds')} multiply-adds")
    if None not in (times := _both(cost, "seconds")):
        if max(times) < _SHORTEST_SECONDS:
            time = f"under {1e3 * _SHORTEST_SECONDS:.0f} ms"
        elif max(times) < _NOISE * min(times):
            time = f"about {_texts(cost, 'seconds')[1]} before and after"
        else:
            time = _change(cost, "seconds")
        phrases.append(f"{time} in the check's run")
    return ", ".join(phrases) + "."


def _both(cost: Cost, key: str) -> tuple[Any, Any]:
    return cost["before"][key], cost["after"][key]


def _texts(cost: Cost, key: str) -> tuple[str, str]:
    before, after = map(_WORDS[key][1], _both(cost, key))
    return before, after


def _change(cost: Cost, key: str) -> str:
    return " -> ".join(dict.fromkeys(_texts(cost, key)))
