"""Placement: the nodes that a target leaves to the CPU. The model is right all the same, so they refuse nothing."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Graph, Model, Node
from onnxfix._graph.shape_tensors import reads_data
from onnxfix._targets.objections import Problem, fallback_reasons, is_supported
from onnxfix._targets.target import Target


def without_cpu(target: Target) -> Target:
    """The target's accelerator by itself, which refuses what the target leaves to the CPU."""
    return replace(target, refuses_fallbacks=True, prefer=())


def fallbacks(target: Target, model: Model) -> list[Problem]:
    """One problem for each node that falls back, arithmetic on shapes aside."""
    if not target.accelerator:
        return []
    facts = facts_of(model)
    index = model.graph.index
    nodes = (node for node in index.nodes if is_supported(target, node))
    reasons = ((node, next(fallback_reasons(target, node, facts, index), None)) for node in nodes)
    return [Problem.at(node, reason.why, reason.advice) for node, reason in reasons if reason]


def partitions(model: Model, on_cpu: Collection[str]) -> int:
    """The fewest stretches in which the accelerator can run its nodes. `on_cpu` has the others' first outputs."""
    facts = facts_of(model)
    index = model.graph.index

    def count(graph: Graph) -> int:
        # For each tensor, how many partitions must have ended before the accelerator can read it.
        waits: dict[str, int] = {}
        # The last partition that each tensor depends on, counted from 1.
        lasts: dict[str, int] = {}

        def visit(node: Node) -> int:
            wait = max((waits.get(name, 0) for name in node.reads), default=0)
            last = max((lasts.get(name, 0) for name in node.reads), default=0)
            if node.result in on_cpu:
                wait = last
            else:
                last = wait + 1
            waits.update(dict.fromkeys(node.outputs, wait))
            lasts.update(dict.fromkeys(node.outputs, last))
            return last

        return max((visit(node) for node in graph.nodes if reads_data(node, facts, index)), default=0)

    outside = (body for node in index.nodes if node.result in on_cpu for body in node.bodies.values())
    return sum(map(count, (model.graph, *outside)))
