"""Epsilons that are 0 in float16, and so no longer keep a division or a logarithm away from zero."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from onnxfix._toolkit.graph import Node
from onnxfix._toolkit.numbers import SMALLEST, vanishes

from .analysis import MOVERS, Mitigation, RangeAnalysis
from .hazards import Hazard, HazardKind


@dataclass(frozen=True)
class LostEpsilon:
    """An epsilon that is 0 in float16, with the nodes that it was to guard."""

    guard: Node
    tensor: str
    epsilon: float
    # From the guard to the nodes that need it, those included.
    nodes: tuple[Node, ...]

    @property
    def why(self) -> str:
        return f"its epsilon, {self.epsilon:.3g}, is 0 in float16, so a zero gives infinity or NaN"


def lost_epsilons(analysis: RangeAnalysis) -> Iterator[LostEpsilon]:
    for node in analysis.nodes("Add", "Clip", "Max"):
        if lost := lost_epsilon(node, analysis):
            yield lost


def lost_epsilon(node: Node, analysis: RangeAnalysis, factor: float = 1.0) -> LostEpsilon | None:
    """`factor` is what a rewrite would multiply the epsilon by."""
    guard = analysis.guard(node)
    if guard and vanishes(guard[1] * factor) and (nodes := _way_to_poles(node.result, analysis)):
        return LostEpsilon(node, *guard, tuple(nodes))
    return None


def only_divides(lost: LostEpsilon, analysis: RangeAnalysis, through: Collection[str] = MOVERS) -> bool:
    """Under a division, epsilon serves to make 0/0 zero, and any small number does that. A logarithm needs its own."""
    return all(
        node.kind in through or (node.kind == "Div" and not analysis.number(node.inputs[0])) for node in lost.nodes
    )


def _way_to_poles(name: str, analysis: RangeAnalysis) -> list[Node]:
    """The nodes that are infinite where this tensor is zero, and the nodes on the way to them."""
    found = []
    for node in analysis.readers(name):
        power = analysis.number(node.inputs[1]) if node.kind == "Pow" and node.inputs[0] == name else None
        if node.kind in ("Log", "Reciprocal") or (node.kind == "Div" and node.inputs[1] == name) or (power or 0) < 0:
            found.append(node)
        elif (node.kind in MOVERS | {"Sqrt"} or power) and (further := _way_to_poles(node.result, analysis)):
            found += [node, *further]
    return found


def rewrite_epsilons(analysis: RangeAnalysis) -> Iterator[Mitigation]:
    for lost in lost_epsilons(analysis):
        if only_divides(lost, analysis):
            g = analysis.builder(lost.guard)
            result = g.op("Add" if lost.guard.op == "Add" else "Max", g.value(lost.tensor), SMALLEST)
            cure = f"it is now {SMALLEST:.1g}, which shows only in a division by less than 0.001"
            rewrite = Mitigation.of(Hazard(HazardKind.EPSILON, lost.guard, lost.why, cure), g, result)
            rewrite.changed = {node.result for node in (lost.guard, *lost.nodes) if node.op != "Div"}
            rewrite.results = {node.result for node in lost.nodes if node.op == "Div"}
            yield rewrite
