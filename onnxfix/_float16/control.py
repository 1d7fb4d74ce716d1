"""Loop and Scan, step by step, so that the nodes in their bodies can be watched."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnxfix._evaluate.evaluator import CannotRun
from onnxfix._graph.ir import Node
from onnxfix._support.limits import FLOAT16_ITERATIONS


class Both(NamedTuple):
    """A tensor's value in float32, and in the run that rounds."""

    exact: Any
    rounded: Any
    # Whether `rounded` is known to hold only float16 values.
    is_half: bool = False

    @staticmethod
    def same(value: Any) -> Both:
        return Both(value, value)


Body = Callable[[list[Both]], list[Both]]


def run_loop(node: Node, inputs: Sequence[Both | None], body: Body) -> list[Both] | None:
    """None if the body never runs. The exact values decide when the loop ends."""
    count, condition, *given = [*inputs, None, None][: max(2, len(inputs))]
    state = [value for value in given if value]
    counter_shape, condition_shape = ((1,) * (port.fact.rank or 0) for port in node.attrs["body"].inputs[:2])
    goes_on = bool(condition.exact.item()) if condition else True
    rows = []
    for step in range(count.exact.item()) if count else itertools.count():
        if not goes_on:
            break
        _require_few(step)
        counter = Both.same(np.full(counter_shape, step, np.int64))
        verdict, *results = body([counter, Both.same(np.full(condition_shape, True)), *state])
        goes_on = bool(verdict.exact.item())
        state = results[: len(state)]
        rows.append(results[len(state) :])
    return [*state, *(_stacked(column, 0) for column in zip(*rows, strict=True))] if rows else None


def run_scan(node: Node, inputs: Sequence[Both | None], body: Body) -> list[Both] | None:
    """None if the body never runs."""
    count = node.attrs["num_scan_inputs"]
    given = [value for value in inputs if value]
    state = given[:-count]
    sequences = [
        _rows(value, _entry(node, "scan_input_axes", index))[:: _step(node, "scan_input_directions", index)]
        for index, value in enumerate(given[-count:])
    ]
    rows = []
    for step, row in enumerate(zip(*sequences, strict=True)):
        _require_few(step)
        results = body([*state, *row])
        state = results[: len(state)]
        rows.append(results[len(state) :])
    columns = (
        _stacked(column[:: _step(node, "scan_output_directions", index)], _entry(node, "scan_output_axes", index))
        for index, column in enumerate(zip(*rows, strict=True))
    )
    return [*state, *columns] if rows else None


def _require_few(step: int) -> None:
    if step >= FLOAT16_ITERATIONS:
        raise CannotRun(f"a loop runs more than {FLOAT16_ITERATIONS:,} times")


def _entry(node: Node, attribute: str, index: int) -> int:
    return int(node.attrs[attribute][index]) if node.attrs.get(attribute) else 0


def _step(node: Node, attribute: str, index: int) -> int:
    return -1 if _entry(node, attribute, index) else 1


def _rows(value: Both, axis: int) -> list[Both]:
    pairs = zip(np.moveaxis(value.exact, axis, 0), np.moveaxis(value.rounded, axis, 0), strict=True)
    return [Both(np.array(exact), np.array(rounded), value.is_half) for exact, rounded in pairs]


def _stacked(column: Sequence[Both], axis: int) -> Both:
    return Both(np.stack([row.exact for row in column], axis), np.stack([row.rounded for row in column], axis))
