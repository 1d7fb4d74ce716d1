"""Small pieces of the sentences that users read."""

from __future__ import annotations

import collections
import shlex
import sys
from collections.abc import Iterable, Sequence


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def in_units(count: int, unit: str = "") -> str:
    """With three digits at most, as in "4.09 G" or "102 MB"."""
    rounded = float(f"{count:.3g}")
    power = min((len(f"{rounded:.0f}") - 1) // 3, 4)
    return f"{rounded / 1000**power:g} {('', 'k', 'M', 'G', 'T')[power]}{unit}".rstrip()


def first_few(items: Sequence[str], limit: int = 4) -> str:
    shown = ", ".join(items[:limit])
    return f"{shown}, ..." if len(items) > limit else shown


def tally(words: Iterable[str]) -> str:
    """As in "3 Conv, 1 Add"."""
    return ", ".join(f"{count:,} {word}" for word, count in collections.Counter(words).items())


def install_command(*packages: str) -> str:
    """The command that adds packages to the interpreter that onnxfix runs in."""
    return shlex.join([sys.executable, "-m", "pip", "install", *packages])
