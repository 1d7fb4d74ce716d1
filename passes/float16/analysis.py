"""A model with its measured ranges, as the float16 rewrites see it, and the rewrites that they propose."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from onnxfix._toolkit.graph import REARRANGE, Model, Node, Operands, Tensor, facts_of
from onnxfix._toolkit.numbers import LARGEST, SINGLE_OR_HALF, Ranges, short_shape_tensors
from onnxfix._toolkit.passes import Patch, Rewriter, splice
from onnxfix._toolkit.rules import Builder, Value

from .hazards import Hazard

# Operators that only move the elements of their first input, or put zeros in their place.
MOVERS = REARRANGE | {"Trilu"}


@dataclass(eq=False)
class Mitigation:
    """A proposed rewrite that removes some float16 hazards."""

    hazards: list[Hazard]
    # By a node's first output: the nodes that take its place, in any opset.
    nodes: dict[str, list[Node]] = field(default_factory=dict)
    constants: dict[str, Tensor] = field(default_factory=dict)
    # The tensors that keep their names and take other values.
    changed: set[str] = field(default_factory=set)
    # The tensors that must keep their values, besides the results of the nodes that were replaced.
    results: set[str] = field(default_factory=set)

    @staticmethod
    def of(hazard: Hazard, g: Builder, result: Value) -> Mitigation:
        """The builder's nodes in place of its node."""
        return Mitigation.by_patch(hazard, g.node, Patch.of(g, [result]))

    @staticmethod
    def by_patch(hazard: Hazard, node: Node, patch: Patch) -> Mitigation:
        return Mitigation([hazard], {node.result: patch.nodes}, patch.constants)


class RangeAnalysis:
    """A model with the ranges that were measured on it."""

    def __init__(self, model: Model, ranges: Ranges, margin: float, far: Ranges | None = None) -> None:
        """`margin` is how many times larger than measured a square or an exponential is taken to become."""
        self.model = model
        # Of the samples alone, and of the extreme inputs too.
        self.usual = ranges
        self.ranges = ranges.joined(far) if far else ranges
        self.facts = facts_of(model)
        self._margin = margin
        self._index = model.graph.index
        self.rewriter = Rewriter(model)
        self.space = self.rewriter.space
        # The inputs and outputs of the model and of its subgraphs.
        self.ports = {name for graph in model.graph.graphs() for name in (*graph.input_names, *graph.output_names)}

    @functools.cached_property
    def sizes(self) -> set[str]:
        return short_shape_tensors(self.model)

    def nodes(self, *ops: str) -> Iterator[Node]:
        """The nodes of these kinds that compute floats."""
        return (node for node in self.model.graph.all_nodes() if node.kind in ops and self.is_float(node.result))

    def is_float(self, name: str) -> bool:
        return self.facts[name].dtype in SINGLE_OR_HALF

    def operands(self, node: Node) -> Operands:
        return Operands(node, self.facts)

    def builder(self, node: Node) -> Builder:
        return Builder(self.space, node)

    def producer(self, name: str, *ops: str) -> Node | None:
        """With `ops`, only a node of those kinds."""
        node = self._index.producer(name)
        return node if node and (not ops or node.kind in ops) else None

    def readers(self, name: str) -> list[Node]:
        return self._index.readers(name)

    def sole_reader(self, name: str) -> Node | None:
        readers = [node for node in self.readers(name) if node.op != "Shape"]
        return readers[0] if len(readers) == 1 and name not in self.ports else None

    def number(self, name: str) -> float | None:
        """The value of a constant with one element."""
        tensor = self.facts[name].tensor
        return float(tensor.array.item()) if tensor and tensor.size == 1 else None

    def guard(self, node: Node) -> tuple[str, float] | None:
        """The tensor and the epsilon, for a node that adds a positive number to a tensor or makes that its least."""
        if node.kind == "Clip":
            operands = self.operands(node)
            least = operands.get("min")
            is_open = not operands.is_unknown("max") and operands.get("max", LARGEST) >= LARGEST
            return (node.inputs[0], least) if is_open and isinstance(least, float) and least > 0 else None
        if node.kind in ("Add", "Max") and len(node.inputs) == 2:
            for tensor, constant in (node.inputs, node.inputs[::-1]):
                if (epsilon := self.number(constant) or 0) > 0:
                    return tensor, epsilon
        return None

    def may_overflow(self, peak: float) -> bool:
        return peak * self._margin > LARGEST


def with_rewrites(model: Model, rewrites: Collection[Mitigation]) -> Model:
    """Their constants go into the main graph, since nodes in several graphs may share them."""
    graph = splice(model, {name: Patch(nodes) for each in rewrites for name, nodes in each.nodes.items()}).graph
    constants = {
        name: tensor for each in rewrites for name, tensor in each.constants.items() if graph.index.is_read(name)
    }
    return model.with_graph(graph.with_nodes(list(graph.nodes), constants))
