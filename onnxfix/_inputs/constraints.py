"""What a graph demands of its inputs' dynamic sizes: a Conv's channels, a Gemm's inner size, a patch, equal sizes."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from onnxfix._graph import dtypes, op_classes, symbolic, values
from onnxfix._graph.contrib_results import cache_width
from onnxfix._graph.facts import Fact
from onnxfix._graph.inference import Facts, facts_of
from onnxfix._graph.ir import Model, Node
from onnxfix._graph.operands import Operands
from onnxfix._graph.sizes import Size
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


class SizeLink(NamedTuple):
    """A size in terms of the names that the inputs declare."""

    formula: Size
    # Whether the model would run with another size too, at least where the formula is 1.
    broadcasts: bool = False


class SizeConstraints:
    """What a graph demands of its inputs' dynamic sizes.

    Inference carries the inputs' sizes through the graph as symbols, so a node far from an input can bind it.
    """

    def __init__(self, model: Model) -> None:
        self._facts = facts_of(model)
        self._sizes: dict[Dim | Place, int] = {}
        self._required: dict[Dim, int] = {}
        self._steps: dict[Dim, int] = {}
        self._leaders: dict[Dim, Dim] = {}
        self._ranks: dict[str, int] = {}
        self._links: dict[Dim, dict[SizeLink, None]] = collections.defaultdict(dict)
        self._index = model.graph.index
        self._declared = {port.name: port.fact.shape for port in model.graph.inputs}
        dynamic = [port.name for port in model.graph.inputs if port.fact.static_shape is None]
        self._symbols = {
            size for name in dynamic for size in self._facts[name].shape or () if symbolic.is_symbolic(size)
        }
        self._names = {name for size in self._symbols if isinstance(name := symbolic.by_name(size), str)}
        for node in model.graph.all_nodes() if dynamic else ():
            self._note(Operands(node, self._facts))

    def rank(self, name: str) -> int | None:
        """For an input that declares none."""
        return self._ranks.get(name)

    def size(self, name: str, axis: int, rank: int) -> int | None:
        keys = ((name, axis), (name, axis - rank), self.symbol(name, axis))
        return next((self._sizes[key] for key in keys if key in self._sizes), None)

    def required_size(self, name: str, axis: int) -> int | None:
        """As `size`, where not even a size of 1 would do instead."""
        return self._required.get(self._own_symbol(name, axis))

    def step(self, name: str, axis: int) -> int:
        """The patch or block that the axis is cut into."""
        return self._steps.get(self._own_symbol(name, axis), 1)

    def symbol(self, name: str, axis: int) -> Dim:
        """The same for axes that the graph needs equal."""
        return self._leader(self._own_symbol(name, axis))

    def links(self, name: str, axis: int) -> list[SizeLink]:
        """What the axis follows from: its declaration, such as "past + new", and then what the graph demands."""
        size = (self._declared[name] or [None] * (axis + 1))[axis]
        formula = symbolic.computed(Size.of, Size.parse(size)) if isinstance(size, str) else None
        declared = [SizeLink(formula)] if isinstance(formula, Size) else []
        return [*declared, *self._links.get(symbolic.by_name(self._own_symbol(name, axis)), ())]

    def formula(self, name: str, axis: int) -> Size | None:
        """For an axis that is more than equal to another."""
        formulas = (link.formula for link in self.links(name, axis))
        return next((formula for formula in formulas if isinstance(symbolic.as_dim(formula), Size)), None)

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
                if own in self._symbols and demand.against is None and not self._index.is_inside(node.node, "If"):
                    self._required.setdefault(own, demand.size)
            elif own in self._symbols and demand.size in self._symbols:
                self._join(self._leader(own), self._leader(demand.size))
            self._solve(own, demand.size, broadcasts=demand.against is not None)
        for own, size, broadcasts in self._lengths(node):
            self._solve(own, size, broadcasts)
        for axis, step in _steps(node):
            symbol = _size_at(node.input(0), axis)
            self._steps[symbol] = math.lcm(step, self._steps.get(symbol, 1))
        if node.node.kind == "Attention" and node.input(0).rank == 4:
            self._group_heads(*(self._leader(_size_at(node.input(index), 1)) for index in (0, 1)))
        if node.node.op in ("Conv", "ConvTranspose") and node.input(1).rank:
            self._ranks[node.node.inputs[0]] = node.input(1).rank or 0

    def _lengths(self, node: Operands) -> Iterator[tuple[Dim, Dim, bool]]:
        """Sizes that a decoder needs equal, though they are no two axes of one node."""
        if node.node.op == "GroupQueryAttention" and len(node.node.inputs) > 6:
            total = values.elements(node.input(6))
            longest = None if total is None else total.flat[0]
            yield longest, symbolic.total([_size_at(node.input(3), 2), _size_at(node.input(0), 1)]), False
        elif node.node.kind == "Gather":
            source = self._index.producer(node.node.inputs[1])
            if source and source.kind == "Range" and _is_counting(Operands(source, self._facts)):
                axis = _size_at(node.input(0), node.get("axis", 0))
                # An input that is read at every position so far is a mask. Any other tensor may be a longer table.
                if node.input(0).dtype == dtypes.BOOL:
                    yield axis, _size_at(node.input(1), 0), True

    def _solve(self, first: Dim, second: Dim, broadcasts: bool) -> None:
        """Link each input's size for which `first == second` can be solved."""
        if first == second or not (symbolic.is_symbolic(first) and symbolic.is_symbolic(second)):
            return
        gap = symbolic.by_name(symbolic.computed(Size.__sub__, first, second))
        for atom in Size.of(gap).atoms if symbolic.is_symbolic(gap) else ():
            unknown = Size.of(atom)
            for rest in (unknown - Size.of(gap or 0), unknown + Size.of(gap or 0)):
                if rest.atoms and rest.atoms <= self._names - {atom} and rest.least >= 0:
                    self._links[symbolic.as_dim(unknown)][SizeLink(rest, broadcasts)] = None

    def _group_heads(self, of_queries: Dim, of_keys: Dim) -> None:
        """Where both are free, the queries' heads must be a multiple of the keys'."""
        if of_queries != of_keys and {of_queries, of_keys} <= self._symbols - self._sizes.keys():
            self._sizes |= {of_queries: 6, of_keys: 2}

    def _join(self, first: Dim, second: Dim) -> None:
        if first == second:
            return
        self._leaders[first] = second
        if first in self._sizes:
            self._sizes.setdefault(second, self._sizes[first])


def _size_at(fact: Fact, axis: int) -> Dim:
    shape = fact.shape or ()
    return shape[axis] if -len(shape) <= axis < len(shape) else None


def _is_counting(span: Operands) -> bool:
    """Whether a Range is 0, 1, 2 and so on."""
    return [fact.tensor and fact.tensor.array.item() for fact in (span.input(0), span.input(2))] == [0, 1]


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
    elif node.node.kind == "Attention":
        yield from _in_attention(node)
    elif op == "GroupQueryAttention":
        yield from _in_grouped_attention(node)
    elif weight := node.input(1).static_shape:
        yield from _from_weight(node, weight)


def _both_ways(node: Operands, first_axis: int, second_axis: int) -> Iterator[_Equal]:
    yield _Equal(0, first_axis, _size_at(node.input(1), second_axis))
    yield _Equal(1, second_axis, _size_at(node.input(0), first_axis))


def _same_length(node: Operands, key: int, value: int) -> Iterator[_Equal]:
    if value < len(node.node.inputs):
        yield _Equal(value, -2, _size_at(node.input(key), -2))


def _in_grouped_attention(node: Operands) -> Iterator[_Equal]:
    for cache in range(3, min(len(node.node.inputs), 5)):
        yield _Equal(cache, 0, _size_at(node.input(0), 0))
        yield _Equal(cache, 3, cache_width(node))
        if node.get("sliding_window_cache") and isinstance(window := node.get("local_window_size"), int) and window > 0:
            yield _Equal(cache, 2, window, against=cache)  # A longer one would do as well.
    yield from _same_length(node, 3, 4)


def _in_attention(node: Operands) -> Iterator[_Equal]:
    yield from _same_length(node, 1, 2)
    yield from _same_length(node, 4, 5)
    if node.given("attn_mask"):
        earlier = _size_at(node.input(4), 2) if node.given("past_key") else 0
        yield _Equal(3, -1, symbolic.total([earlier, _size_at(node.input(1), -2)]), against=1)
        if (queries := _size_at(node.input(0), -2)) != 1:
            yield _Equal(3, -2, queries, against=0)
        if node.input(3).rank == 4 and (batch := _size_at(node.input(0), 0)) != 1:
            yield _Equal(3, 0, batch, against=0)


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
