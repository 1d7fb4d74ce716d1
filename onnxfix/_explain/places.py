"""The node that an error in a log is about."""

from __future__ import annotations

import bisect
import re
from dataclasses import dataclass

from onnxfix._explain.knowledge import Reporter, reporters
from onnxfix._explain.log import Log, Span

# TensorRT prints a whole node between the line that names it and the error.
_LINES_BEFORE = 25
_NEAREST = 8


@dataclass(frozen=True)
class Place:
    """The node that a log names, as far as it does. The fields are the groups in a reporter's patterns."""

    op: str = ""
    node: str = ""
    tensor: str = ""


class Places:
    """Every mention of a node in a log."""

    def __init__(self, log: Log, reporter: Reporter) -> None:
        self._log = log
        # Runtimes pass on the words of the libraries that have no signs of their own.
        patterns = [pattern for each in reporters() if each is reporter or not each.signs for pattern in each.places]
        matches = [match for pattern in patterns for match in re.finditer(pattern, log.text)]
        matches.sort(key=re.Match.start)
        self.mentions = [(Span(*match.span()), groups(match)) for match in matches]
        self._starts = [span.start for span, _ in self.mentions]

    def of(self, error: Span, stated: dict[str, str]) -> Place:
        """What the message itself states, and then the mentions on its line and before it, while they agree."""
        split = bisect.bisect_left(self._starts, error.end)
        after = [each for each in self.mentions[split : split + _NEAREST] if not self._log.lines_apart(each[0], error)]
        before = self.mentions[max(0, split - _NEAREST) : split][::-1]
        nearby = sorted([*before, *after], key=lambda each: self._log.lines_apart(each[0], error))
        known = {key: value for key, value in stated.items() if key in Place.__annotations__}
        for span, mention in nearby:
            disagrees = any(known.get(key, value) != value for key, value in mention.items())
            if self._log.lines_apart(span, error) > _LINES_BEFORE:
                break
            if disagrees and self._log.lines_apart(span, error):
                break
            if not disagrees:
                known.update(mention)
        return Place(**known)


def groups(match: re.Match[str]) -> dict[str, str]:
    return {name: value for name, value in match.groupdict().items() if value}
