"""For `onnxfix explain` with a model: the nodes that an error is about, and what the target has against them."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from onnxfix._commands.check import survey
from onnxfix._explain.finding import Clues
from onnxfix._explain.places import Place
from onnxfix._files.load import load
from onnxfix._graph.ir import Node
from onnxfix._pipeline.options import Options
from onnxfix._support.errors import InputError, VerificationError


class ErrorLocator:
    """Finds the nodes of a model that an error message is about."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._graph = load(path).graph
        self._nodes = list(self._graph.all_nodes())
        self.problems = functools.cache(self._problems)

    def _problems(self, target: str | None) -> list[Mapping[str, Any]]:
        try:
            return list(survey(self._path, Options(target=target))["problems"])
        except (InputError, VerificationError):
            return []  # The log may well be about the fault that stops the survey.

    def nodes_for(self, clues: Clues, target: str | None) -> list[dict[str, Any]]:
        """The node that the log names; else those that the target objects to in this way; else all of their kind."""
        problems = self.problems(target)
        if named := self._named(clues.place):
            return [row for node in named for row in _rows(node, problems)]
        operators = [clues.place.op] if clues.place.op else clues.operators
        of_kind = [node for node in self._nodes if node.op in operators or node.kind in operators]
        labels = {node.label for node in of_kind}
        objected = [problem for problem in problems if problem["node"] in labels]
        pool = objected if operators else problems
        objected = [each for each in pool if any(words in each["why"] for words in clues.objections)] or objected
        if not (objected or operators or clues.objections):
            objected = [problem for problem in problems if problem["operator"] and clues.is_about_a_node]
        if objected:
            return [_row(problem["node"], problem["operator"], problem) for problem in objected]
        return [_row(node.label, node.kind, {}) for node in of_kind]

    def _named(self, place: Place) -> list[Node]:
        candidates = [node for node in self._nodes if place.op in ("", node.op)]
        if place.node and (found := [node for node in candidates if node.name == place.node]):
            return found
        # Runtimes call a node without a name after its output.
        tensor = place.tensor or place.node.removeprefix("node_of_")
        return [node for node in candidates if tensor and tensor in node.outputs]


def _rows(node: Node, problems: list[Mapping[str, Any]]) -> list[dict[str, Any]]:
    objections = [problem for problem in problems if problem["node"] == node.label]
    return [_row(node.label, node.kind, problem) for problem in objections or [{}]]


def _row(label: str, operator: str, problem: Mapping[str, Any]) -> dict[str, Any]:
    return {"node": label, "operator": operator} | {key: problem.get(key) for key in ("why", "advice", "repairable")}
