"""What a graph demands of its inputs' dynamic sizes: a Conv's channels, a Gemm's inner size, a patch, equal sizes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from onnxfix._graph import op_classes, symbolic
from onnxfix._graph.facts import Fact
from onnxfix._graph.inference import Facts, facts_of
from onnxfix._graph.ir import Model, Node
from onnxfix._graph.operands import Operands
from onnxfix._graph.symbolic import Dim

# An input's name and one of its axes.
Place = tuple[str, int]


class _Equal(NamedTuple):
    """An axis of a node's input, and the size or the symbol that it must have."""

    operand: int
    axis: int
    size: Dim
    # The input that it is broadcast against, if it is, so that 1 would do as well.
    against: int | None = None


class SizeConstraints:
    """What a graph demands of its inputs' dynamic sizes.

    Inference carries the inputs' sizes through the graph as symbols, so a node far from an input can bind it.
    """

    def __init__(self, model: Model) -> None:
        self._facts = facts_of(model)
        self._sizes: dict[Dim | Place, int] = {}
        self._steps: dict[Dim, int] = {}
        self._leaders: dict[Dim, Dim] = {}
        self._ranks: dict[str, int] = {}
        dynamic = [port.name for port in model.graph.inputs if port.fact.static_shape is None]
        self._symbols = {
            size for name in dynamic for size in self._facts[name].shape or () if symbolic.is_symbolic(size)
        }
        for node in model.graph.all_nodes() if dynamic else ():
            self._note(Operands(node, self._facts))

    def rank(self, name: str) -> int | None:
        """For an input that declares none."""
        return self._ranks.get(name)

    def size(self, name: str, axis: int, rank: int) -> int | None:
        keys = ((name, axis), (name, axis - rank), self.symbol(name, axis))
        return next((self._sizes[key] for key in keys if key in self._sizes), None)

    def step(self, name: str, axis: int) -> int:
        """The patch or block that the axis is cut into."""
        return self._steps.get(self._own_symbol(name, axis), 1)

    def symbol(self, name: str, axis: int) -> Dim:
        """The same for axes that the graph needs equal."""
        return self._leader(self._own_symbol(name, axis))

    def _own_symbol(self, name: str, axis: int) -> Dim:
        shape = self._facts[name].shape
        return f"{name}:{axis}" if shape is None else shape[axis]

    def _leader(self, symbol: Dim) -> Dim:
        while symbol in self._leaders:
            symbol = self._leaders[symbol]
        return symbol

    def _note(self, node: Operands) -> None:
        for demand in _equalities(node):
            name = node.node.inputs[demand.operand]
            own = _size_at(node.input(demand.operand), demand.axis)
            if isinstance(demand.size, int) and not isinstance(own, int):
                self._sizes.setdefault((name, demand.axis), demand.size)
                if own in self._symbols:
                    self._sizes.setdefault(self._leader(own), demand.size)
            elif own in self._symbols and demand.size in self._symbols:
                self._join(self._leader(own), self._leader(demand.size))
        for axis, step in _steps(node):
            symbol = _size_at(node.input(0), axis)
            self._steps[symbol] = math.lcm(step, self._steps.get(symbol, 1))
        if node.node.op in ("Conv", "ConvTranspose") and node.input(1).rank:
            self._ranks[node.node.inputs[0]] = node.input(1).rank or 0

    def _join(self, first: Dim, second: Dim) -> None:
        if first == second:
            return
        self._leaders[first] = second
        if first in self._sizes:
            self._sizes.setdefault(second, self._sizes[first])


def _size_at(fact: Fact, axis: int) -> Dim:
    shape = fact.shape or ()
    return shape[axis] if -len(shape) <= axis < len(shape) else None


def _equalities(node: Operands) -> Iterator[_Equal]:
    op = node.node.op
    if len(node.node.inputs) < 2:
        return
    if op in op_classes.ELEMENTWISE:
        yield from _broadcasts(node)
    elif op == "Concat":
        yield from _beside_the_joined_axis(node)
    elif op == "Gemm":
        yield from _both_ways(node, 0 if node.get("transA") else -1, -1 if node.get("transB") else 0)
    elif op in ("MatMul", "MatMulInteger"):
        yield from _both_ways(node, -1, 0 if node.input(1).rank == 1 else -2)
    elif weight := node.input(1).static_shape:
        yield from _from_weight(node, weight)


def _both_ways(node: Operands, first_axis: int, second_axis: int) -> Iterator[_Equal]:
    yield _Equal(0, first_axis, _size_at(node.input(1), second_axis))
    yield _Equal(1, second_axis, _size_at(node.input(0), first_axis))


def _broadcasts(node: Operands) -> Iterator[_Equal]:
    for index, other in itertools.permutations(range(min(len(node.node.inputs), 3)), 2):
        rank = min(node.input(index).rank or 0, node.input(other).rank or 0)
        for axis in range(-rank, 0):
            size = _size_at(node.input(other), axis)
            if size != 1 and node.node.op != "CastLike":
                yield _Equal(index, axis, size, against=other)


def _beside_the_joined_axis(node: Operands) -> Iterator[_Equal]:
    rank = node.input(0).rank or 0
    for axis in range(rank):
        if axis != node.get("axis", 0) % rank:
            for index in range(1, len(node.node.inputs)):
                yield _Equal(index, axis, _size_at(node.input(0), axis))
                yield _Equal(0, axis, _size_at(node.input(index), axis))


def _from_weight(node: Operands, weight: tuple[int, ...]) -> Iterator[_Equal]:
    op = node.node.op
    if op in ("Conv", "ConvInteger") and len(weight) > 1:
        yield _Equal(0, 1, weight[1] * node.get("group", 1))
    elif op in ("BatchNormalization", "ConvTranspose", "InstanceNormalization"):
        yield _Equal(0, 1, weight[0])
    elif op in op_classes.RECURRENT:
        yield _Equal(0, -1, weight[-1])
    elif op in ("LayerNormalization", "RMSNormalization"):
        yield from (_Equal(0, axis - len(weight), size) for axis, size in enumerate(weight) if size > 1)


def _steps(node: Operands) -> Iterator[tuple[int, int]]:
    """The axes that the node cuts into pieces that do not overlap, and the size of a piece."""
    if node.node.op == "SpaceToDepth":
        yield from ((axis, node.get("blocksize", 1)) for axis in (2, 3))
    elif node.node.op == "Conv" and (weight := node.input(1).static_shape):
        for axis, (kernel, stride) in enumerate(zip(weight[2:], node.get("strides") or (), strict=False), 2):
            if kernel == stride > 1:
                yield axis, stride


def first_misfit(model: Model, shapes: Mapping[str, tuple[int, ...]]) -> int | None:
    """The position of the first node that inference shows to refuse inputs of these shapes. Nothing is run."""
    facts = Facts()
    inputs = [
        port.fact if port.fact.container else Fact(port.fact.dtype, shapes[port.name]) for port in model.graph.inputs
    ]
    facts.enter(replace(model.graph, nodes=()), inputs)
    tolerated = facts_of(model).errors
    for position, node in enumerate(model.graph.nodes):
        facts.add(node)
        if (node.result in facts.errors and node.result not in tolerated) or _is_broken(node, facts, facts_of(model)):
            return position
    return None


def _is_broken(node: Node, facts: Facts, symbolic: Facts) -> bool:
    """What ONNX's own inference lets through, and a dynamic size that fits a constant only by being 1."""
    operands = Operands(node, facts)
    for demand in _equalities(operands):
        own = _size_at(operands.input(demand.operand), demand.axis)
        is_known = isinstance(own, int) and isinstance(demand.size, int)
        broadcasts = False
        if own == 1 and demand.against is not None:
            is_always_one = _size_at(symbolic[node.inputs[demand.operand]], demand.axis) == 1
            broadcasts = is_always_one or symbolic[node.inputs[demand.against]].tensor is None
        if is_known and own != demand.size and not broadcasts:
            return True
    before = operands.input(0).static_shape
    after = operands.output().static_shape
    return node.op == "Reshape" and before is not None and after is not None and math.prod(before) != math.prod(after)
