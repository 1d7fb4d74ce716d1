"""The driver's trace: which rules were tried on a node, and why each declined."""

from __future__ import annotations

import logging
import traceback

from onnxfix._graph import schemas
from onnxfix._graph.ir import Node
from onnxfix._rewrite import declining
from onnxfix._rewrite.declining import Declined

_LOGGER = logging.getLogger("onnxfix.rules")


def say(depth: int, message: str, *arguments: object) -> None:
    """A line, indented by the number of rules that led to it. It is formatted only if the trace is on."""
    if _LOGGER.isEnabledFor(logging.DEBUG):
        _LOGGER.debug("%s%s", "    " * depth, message % arguments)


def objection(depth: int, node: Node, declined: Declined) -> None:
    if _LOGGER.isEnabledFor(logging.DEBUG):
        say(depth, "%s %r: %s", schemas.of(node) or node.kind, node.name or node.result, _why(declined))


def decline(depth: int, rule: str, declined: Declined) -> None:
    if _LOGGER.isEnabledFor(logging.DEBUG):
        say(depth, "  %s declined: %s", rule, _why(declined))


def _why(declined: Declined) -> str:
    """A silent decline has no sentence, so the rule's own test stands for one."""
    if declined.reason:
        return declined.reason
    if declined.__cause__:
        return "what it emits cannot be made legal"
    frames = [frame for frame in traceback.extract_tb(declined.__traceback__) if frame.filename != declining.__file__]
    return f"it does not apply, by `{frames[-1].line}` in {frames[-1].name}"
