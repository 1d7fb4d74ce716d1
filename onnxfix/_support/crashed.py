"""The error for an isolated job that did not return."""

from __future__ import annotations


class Crashed(Exception):
    """An isolated job died or hung."""

    def __init__(self, how: str, timed_out: bool = False) -> None:
        super().__init__(how)
        self.timed_out = timed_out
