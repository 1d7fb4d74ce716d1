"""A log as one plain text, whatever a terminal, a browser or a mail program did to it."""

from __future__ import annotations

import bisect
import collections
import html
import itertools
import re
from dataclasses import dataclass

from onnxfix._files.text import UNREADABLE

_COLOURS = re.compile(r"(?:\x1b|\\x1b|\\033|\u241b)\[[0-9;?]*[A-Za-z]|\[[0-9;]+m")
_ESCAPED_QUOTE = re.compile(r"""\\+(?=['"])""")
# Each of these is one character for one, so that a position in the text is a position in the line as shown.
_TYPOGRAPHY = str.maketrans(
    dict.fromkeys(f'"`\u2018\u2019\u201a\u2032\u201c\u201d\u201e{UNREADABLE}', "'")
    | dict.fromkeys("\u2013\u2212", "-")
    # Chinese and Japanese keyboards type ASCII's characters in their full-width forms.
    | {chr(code + 0xFEE0): chr(code) for code in range(0x21, 0x7F)}
)
_TROUBLE = re.compile(r"err|fail|assert|except|support|warn|invalid|\[[ew]\]|^e |version|running|\.onnx")
_LINE_LIMIT = 4000
# Of a longer log, only the lines that tell of trouble and their neighbours are searched.
_SHORT_LOG_LINES = 500
_NEIGHBOURS = 4
_REPEATS = 10
# TensorRT prints its tactics in hexadecimal, and others their addresses.
_NUMBER = re.compile(r"0[xX][0-9a-fA-F]+|\d+")
_QUOTE_BEFORE = 100
_QUOTE_LENGTH = 240


@dataclass(frozen=True)
class Span:
    """A stretch of a log's text."""

    start: int
    end: int

    def distance(self, other: Span) -> int:
        """Negative where the two overlap."""
        return max(self.start - other.end, other.start - self.end)


def plain(text: str) -> str:
    """With one kind of quote and single spaces, as patterns see it."""
    return " ".join(text.split()).translate(_TYPOGRAPHY)


class Log:
    """A log as one plain text, which remembers its lines."""

    def __init__(self, written: str) -> None:
        cleaned = _ESCAPED_QUOTE.sub("", html.unescape(_COLOURS.sub("", written)).replace("\u200b", ""))
        lines = [" ".join(line.lstrip("> \t").split()) for line in cleaned.split("\n")]
        self._lines: list[str] = []
        self._numbers: list[int] = []
        for index in _worth_reading(lines):
            for start in range(0, len(lines[index]), _LINE_LIMIT):
                self._lines.append(lines[index][start : start + _LINE_LIMIT])
                self._numbers.append(index + 1)
        self._starts = [0, *itertools.accumulate(len(line) + 1 for line in self._lines)]
        # One text, so that a message that was wrapped is still found.
        self.text = " ".join(self._lines).translate(_TYPOGRAPHY)
        self.lower_case = self.text.lower()

    def _index(self, position: int) -> int:
        return min(bisect.bisect_right(self._starts, position), len(self._lines)) - 1

    def line_number(self, position: int) -> int:
        return self._numbers[self._index(position)]

    def lines_apart(self, first: Span, second: Span) -> int:
        """Zero for spans that share a line."""
        earlier, later = sorted((first, second), key=lambda span: span.start)
        return max(0, self._index(later.start) - self._index(earlier.end - 1))

    def quote(self, position: int) -> str:
        """The line at a position, or the part of a long one around it."""
        index = self._index(position)
        line = self._lines[index]
        if len(line) <= _QUOTE_LENGTH:
            return line
        start = max(0, position - self._starts[index] - _QUOTE_BEFORE)
        return line[start : start + _QUOTE_LENGTH]


def _worth_reading(lines: list[str]) -> list[int]:
    if len(lines) <= _SHORT_LOG_LINES:
        return list(range(len(lines)))
    kept: set[int] = set()
    seen: collections.Counter[str] = collections.Counter()
    for index, line in enumerate(lines):
        if not _TROUBLE.search(line.lower()):
            continue
        wording = _NUMBER.sub("", line)
        seen[wording] += 1
        if seen[wording] <= _REPEATS:
            kept.update(range(max(0, index - _NEIGHBOURS), min(len(lines), index + _NEIGHBOURS + 1)))
    return sorted(kept)
