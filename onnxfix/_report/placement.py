"""The report's `placement`: the nodes that run on the CPU instead of the target's accelerator, and why."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from onnxfix._graph.ir import Model
from onnxfix._targets.objections import Problem
from onnxfix._targets.placement import fallbacks, partitions
from onnxfix._targets.target import Target

if TYPE_CHECKING:
    from onnxfix._runtimes.placed import Placed


def describe_placement(target: Target, model: Model, placed: Placed | None = None) -> dict[str, Any] | None:
    """As the runtime placed the nodes, or else as the target's data says. None for a target without an accelerator."""
    if not (target.accelerator or placed):
        return None
    found = fallbacks(target, model)
    if placed:
        found = _as_placed(target, placed, {problem.tensor: problem for problem in found})
    count = placed.partitions if placed else None
    return {
        "accelerator": target.accelerator or "accelerator",
        "source": "runtime" if placed else "rules",
        "partitions": partitions(model, {problem.tensor for problem in found}) if count is None else count,
        "nodes": [
            {"node": each.place, "operator": each.operator, "why": each.why, "advice": each.advice} for each in found
        ],
    }


def _as_placed(target: Target, placed: Placed, expected: Mapping[str, Problem]) -> list[Problem]:
    def why(reason: str, what: str) -> str:
        return f"{target.title} left {what} to the CPU" + (f": {reason}" if reason else "")

    own = [expected.get(node.result) or Problem.at(node, why(said, "it")) for node, said in placed.on_cpu.items()]
    made = [Problem(each.name, each.op, why(each.reason, "this node of its own making")) for each in placed.unmatched]
    return own + made
