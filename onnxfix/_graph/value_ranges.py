"""The range of each tensor's values, worked out from constants, sizes, the tables that it indexes, and the user's word.

Nothing bounds most inputs, so the analysis takes a magnitude for those and shows what the model's constants make of it.
The result tells a hash from a position. It proves nothing, so no rewrite may rely on it for exactness.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from onnxfix._graph import dtypes, op_classes, symbolic
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Graph, Model, Node
from onnxfix._graph.operands import Operands
from onnxfix._graph.sizes import Size
from onnxfix._graph.symbolic import Dim
from onnxfix._graph.values import formulas

# Taken for a dynamic size without a range, and for a float that nothing bounds.
_USUAL_SIZE = 1 << 12
_USUAL_FLOAT = 1 << 8
# Float weights with more elements are not read.
_LARGEST_READ = 1 << 20
# Exporters write these for "to the end", "keep all" and "lower than any", and a narrower type keeps that meaning.
_SENTINELS = (1 << 31) - 1, -(1 << 31), 1 - (1 << 31)
_SENTINELS_FROM = (1 << 63) - (1 << 32)
_TAKING_SENTINELS = op_classes.SELECT | op_classes.ORDERINGS | {"NonMaxSuppression"}
# Every element of the first input is an element of the result.
_COVERING = op_classes.RESHAPES | {"Expand", "Tile", "Transpose"}
_INDEXING = op_classes.operators("Gather GatherElements Scatter ScatterElements")
_POSITIONS = op_classes.operators("ArgMax ArgMin NonMaxSuppression NonZero")


@dataclass(frozen=True)
class Interval:
    """The lowest and the highest value of a tensor."""

    low: float
    high: float
    # Whether it rests on a usual magnitude, in place of a bound.
    is_assumed: bool = False
    # The inputs without a range whose magnitude it rests on.
    inputs: frozenset[str] = frozenset()

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)


@dataclass(frozen=True)
class Declared:
    """What the user has said about a model's inputs."""

    values: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    sizes: Mapping[Dim, tuple[int, int]] = field(default_factory=dict)


_ANY_SIZE = Interval(0, _USUAL_SIZE, is_assumed=True)
_ANY_FLOAT = Interval(-_USUAL_FLOAT, _USUAL_FLOAT, is_assumed=True)
_UNIT = Interval(0, 1)
_SIGNED_UNIT = Interval(-1, 1)


def _spanning(ends: Iterable[float], *sources: Interval) -> Interval:
    numbers = [end for end in ends if not math.isnan(end)] or [0]
    inputs = frozenset(name for each in sources for name in each.inputs)
    return Interval(min(numbers), max(numbers), any(each.is_assumed for each in sources), inputs)


def _union(*parts: Interval) -> Interval:
    return _spanning((end for each in parts for end in (each.low, each.high)), *parts)


def _negated(x: Interval) -> Interval:
    return replace(x, low=-x.high, high=-x.low)


def _sum(a: Interval, b: Interval) -> Interval:
    if a.is_assumed and b.is_assumed:
        # Or a long chain, in which nothing grows, would double the assumed magnitude at each step.
        largest = max(a.magnitude, b.magnitude)
        return _spanning((max(a.low + b.low, -largest), min(a.high + b.high, largest)), a, b)
    return _spanning((a.low + b.low, a.high + b.high), a, b)


def _product(a: Interval, b: Interval) -> Interval:
    corners = [x * y for x in (a.low, a.high) for y in (b.low, b.high)]
    if a.is_assumed and b.is_assumed:
        # Two factors are seldom both as large as assumed. Two inputs that are crossed do outgrow each.
        largest = max(a.magnitude, b.magnitude) * (16 if a.inputs and b.inputs and a.inputs != b.inputs else 1)
        corners = [max(-largest, min(corner, largest)) for corner in corners]
    return _spanning(corners, a, b)


def _larger(a: Interval, b: Interval) -> Interval:
    return _spanning((max(a.low, b.low), max(a.high, b.high)), a, b)


def _smaller(a: Interval, b: Interval) -> Interval:
    return _negated(_larger(_negated(a), _negated(b)))


def _quotient(a: Interval, b: Interval) -> Interval:
    # A divisor that varies, and may be tiny, is taken to be so only with its dividend, as in a normalization.
    if b.low <= 0 <= b.high or (b.low != b.high and b.low < 1 and b.high > -1):
        return _spanning((0 if min(a.low, b.low) >= 0 else -a.magnitude, a.magnitude), a, b)
    return _spanning((x / y for x in (a.low, a.high) for y in (b.low, b.high)), a, b)


def _remainder(a: Interval, b: Interval) -> Interval:
    is_positive = min(a.low, b.low) >= 0
    if is_positive and a.high < b.low:
        return a
    return _spanning((0 if is_positive else -b.magnitude, b.magnitude), b)


def _power(a: Interval, b: Interval) -> Interval:
    if a.is_assumed or b.is_assumed:
        return _union(a, _UNIT)
    largest = 2.0 ** min(math.log2(max(a.magnitude, 1)) * max(b.high, 0), 1000)
    return Interval(0 if a.low >= 0 else -largest, largest)


def _bits_of_both(a: Interval, b: Interval) -> Interval:
    masks = [each for each in (a, b) if each.low >= 0]
    return replace(min(masks, key=lambda each: each.high), low=0) if masks else _bits_of_either(a, b)


def _bits_of_either(a: Interval, b: Interval) -> Interval:
    both = _union(a, b)
    largest = 2.0 ** math.frexp(min(max(both.high, -both.low - 1), 2.0**64))[1]
    return replace(both, low=0 if both.low >= 0 else -largest, high=largest - 1)


_FOLDS: dict[str, Callable[[Interval, Interval], Interval]] = {
    **dict.fromkeys(("Add", "Sum"), _sum),
    **dict.fromkeys(("BitwiseOr", "BitwiseXor"), _bits_of_either),
    **dict.fromkeys(("Concat", "Mean"), _union),
    "BitwiseAnd": _bits_of_both,
    "Div": _quotient,
    "Max": _larger,
    "Min": _smaller,
    "Mod": _remainder,
    "Mul": _product,
    "Pow": _power,
    "Sub": lambda a, b: _sum(a, _negated(b)),
}
_MAPS: dict[str, Callable[[Interval], Interval]] = {
    **dict.fromkeys(
        op_classes.REARRANGE | op_classes.operators("Cast CastLike MaxPool ReduceMax ReduceMin Resize"),
        lambda x: x,
    ),
    **dict.fromkeys(op_classes.ROUNDING, lambda x: replace(x, low=np.floor(x.low), high=np.ceil(x.high))),
    **dict.fromkeys(("HardSigmoid", "Sigmoid", "Softmax"), lambda x: _UNIT),
    **dict.fromkeys(("Cos", "Erf", "Sign", "Sin", "Softsign", "Tanh"), lambda x: _SIGNED_UNIT),
    **dict.fromkeys(("Pad", "Trilu"), lambda x: _union(x, _UNIT)),
    "Abs": lambda x: replace(x, low=0, high=x.magnitude),
    "BitwiseNot": lambda x: replace(x, low=-x.high - 1, high=-x.low - 1),
    "Neg": _negated,
    "ReduceMean": lambda x: _ANY_FLOAT if x.is_assumed else x,
    "Relu": lambda x: _larger(x, Interval(0, 0)),
}


class ValueRanges:
    """The interval of each tensor, if each wide integer or float64 input without a range reaches `magnitude`."""

    def __init__(self, model: Model, declared: Declared, magnitude: float) -> None:
        self._facts = facts_of(model)
        self._index = model.graph.index
        self._declared = declared
        self._found: dict[str, Interval] = {}
        self._tables = dict(self._indexed_tables(model.graph))
        for port in model.graph.inputs:
            if port.name in declared.values:
                self._found[port.name] = Interval(*declared.values[port.name])
            elif _is_wide(port.fact.dtype):
                self._record(port.name, Interval(-magnitude, magnitude, True, frozenset({port.name})))
        self._walk(model.graph)

    def __getitem__(self, name: str) -> Interval:
        if name not in self._found:
            self._found[name] = self._without_a_rule(name)
        return self._found[name]

    def operand(self, node: Node, name: str) -> Interval:
        """As the node reads it: a sentinel counts only in arithmetic."""
        tensor = self._facts[name].tensor
        if tensor and tensor.dtype in dtypes.SIGNED and node.kind in _TAKING_SENTINELS:
            values = tensor.array.astype(np.int64)
            return _of_array(values[~np.isin(values, _SENTINELS) & (np.abs(values / _SENTINELS_FROM) < 1)])
        if tensor and tensor.dtype in dtypes.FLOATS and node.kind == "Where" and self[name].magnitude > 1e30:
            return _UNIT
        return self[name]

    def _without_a_rule(self, name: str) -> Interval:
        fact = self._facts[name]
        is_large_table = (
            fact.tensor and fact.tensor.size > _LARGEST_READ and fact.dtype in dtypes.HALVES | {dtypes.FLOAT}
        )
        if fact.tensor and fact.dtype in dtypes.PLAIN and not is_large_table:
            return _of_array(fact.tensor.array)
        if fact.dtype == dtypes.BOOL:
            return _UNIT
        if fact.dtype in dtypes.INTEGERS and not _is_wide(fact.dtype):
            return _of_type(fact.dtype)
        return _ANY_FLOAT

    def _indexed_tables(self, graph: Graph) -> Iterator[tuple[str, Interval]]:
        """Each tensor whose every element is an index in each run, with the indices that the model can run on."""
        limits: dict[str, Interval] = {}
        for node in reversed(graph.nodes):
            operands = Operands(node, self._facts)
            if node.kind in _INDEXING:
                shape = operands.input(0).shape or ()
                axis = operands.get("axis")
                rows = self._of_size(shape[axis] if -len(shape) <= axis < len(shape) else None)
                limits[node.inputs[1]] = replace(rows, low=-rows.high)
            elif node.kind == "com.microsoft.EmbedLayerNormalization":
                limits.update(dict.fromkeys(node.inputs[:2], _ANY_SIZE))
            elif node.result in limits and (node.kind in _COVERING or node.kind == "Cast"):
                limits.setdefault(node.inputs[0], limits[node.result])
        yield from limits.items()

    def _record(self, name: str, interval: Interval) -> None:
        dtype = self._facts[name].dtype
        if (table := self._tables.get(name)) and (interval.inputs or interval.magnitude > table.high):
            # A table of unknown size says nothing against a bound that is known.
            interval = interval if table.is_assumed and not interval.is_assumed else table
        if dtype == dtypes.BOOL:
            interval = _UNIT
        elif dtype in dtypes.INTEGERS and not _is_wide(dtype):
            limits = _of_type(dtype)
            fits = limits.low <= interval.low and interval.high <= limits.high and not interval.is_assumed
            interval = interval if fits else limits
        elif dtype in dtypes.UNSIGNED and interval.is_assumed:
            interval = replace(interval, low=0, high=interval.magnitude)
        self._found[name] = interval

    def _walk(self, graph: Graph) -> None:
        for node in graph.nodes:
            results = self._of_bodies(node) if node.bodies else self._of_node(node)
            for name, interval in zip(node.outputs, results, strict=False):
                if name and not self._facts[name].tensor:
                    self._record(name, interval)

    def _of_bodies(self, node: Node) -> Sequence[Interval]:
        if node.kind not in ("Loop", "Scan"):
            for body in node.bodies.values():
                self._walk(body)
            branches = ([self[name] for name in body.output_names] for body in node.bodies.values())
            return [_union(*results) for results in zip(*branches, strict=False)]
        body = node.attrs["body"]
        entering = [self[name] for name in node.inputs]
        first = 2 if node.op == "Loop" else 0
        carried = len(node.inputs) - node.attrs.get("num_scan_inputs", 0)
        if first:
            entering[:2] = _ANY_SIZE, _UNIT
        # A few iterations show what grows by a factor, as a rolling hash does.
        for _ in range(3):
            for name, interval in zip(body.input_names, entering, strict=False):
                self._record(name, interval)
            self._walk(body)
            results = [self[name] for name in body.output_names[first // 2 :]]
            entering[first:carried] = map(_union, entering[first:carried], results)
        return results

    def _of_node(self, node: Node) -> Sequence[Interval]:
        if not node.inputs or self._facts[node.result].tensor:
            return []
        kind = node.kind
        if (sizes := self._of_sizes(node)) is not None:
            return [sizes]

        def read(index: int) -> Interval:
            return self.operand(node, node.inputs[index])

        if kind in _FOLDS:
            return [functools.reduce(_FOLDS[kind], map(read, range(len(node.inputs))))]
        if kind in _POSITIONS or kind in op_classes.SHAPE_READERS:
            return [self._of_positions(node)]
        if kind in _MAPS:
            return [_MAPS[kind](read(0))] * (len(node.outputs) if kind == "Split" else 1)
        return self._of_other(node, read)

    def _of_other(self, node: Node, read: Callable[[int], Interval]) -> Sequence[Interval]:
        kind = node.kind
        match kind:
            case "Where":
                return [_union(read(1), read(2))]
            case "Range":
                return [_union(read(0), read(1))]
            case "ScatterElements" | "ScatterND":
                return [_union(read(0), read(2))]
            case "TopK" | "Unique":
                return [read(0), *[self._of_positions(node)] * 3]
            case "Clip":
                return [self._clipped(node, read(0))]
            case "BitShift" if node.attrs.get("direction") == "LEFT":
                return [_product(read(0), _power(Interval(2, 2), read(1)))]
            case "BitShift":
                return [_union(_quotient(read(0), Interval(*[2.0 ** min(max(read(1).low, 0), 64)] * 2)), _UNIT)]
        if self._facts[node.result].dtype not in dtypes.INTEGERS:
            return []
        if kind in ("CumSum", "ReduceL1", "ReduceSum"):
            return [self._total(read(0), node)]
        if kind in ("Einsum", "Gemm", "MatMul") and len(node.inputs) > 1:
            return [_product(read(0), read(1))]
        return []

    def _clipped(self, node: Node, x: Interval) -> Interval:
        for name, bounded in (("min", _larger), ("max", _smaller)):
            if name in node.attrs:
                x = bounded(x, Interval(node.attrs[name], node.attrs[name]))
            elif tensor := Operands(node, self._facts).tensor_name(name):
                x = bounded(x, self[tensor])
        return x

    def _total(self, x: Interval, node: Node) -> Interval:
        operands = Operands(node, self._facts)
        if x.is_assumed:
            return x
        if node.op == "CumSum":
            count = self._of_positions(node)
        else:
            before, after = (symbolic.product(fact.shape or [None]) for fact in (operands.input(0), operands.output()))
            count = self._of_size(symbolic.quotient(before, after))
        return _product(x, replace(count, low=0))

    def _of_positions(self, node: Node) -> Interval:
        return _union(_UNIT, *map(self._of_size, self._facts[node.inputs[0]].shape or [None]))

    def _of_sizes(self, node: Node) -> Interval | None:
        """For arithmetic on sizes, the formulas tell the entries of a shape apart."""
        fact = self._facts[node.result]
        entries = None if fact.symbols is None else formulas(fact)
        if entries is None or not entries.size or None in list(entries.flat):
            return None
        sizes = [self._of_size(int(each) if isinstance(each, int | np.integer) else each) for each in entries.flat]
        is_from_data = any(self[name].inputs for name in node.inputs if name and node.op != "Shape")
        is_scaled = node.kind in _FOLDS and any(self[name].magnitude > 1 << 16 for name in node.inputs)
        return None if is_from_data or (is_scaled and node.op != "Concat") else _union(*sizes)

    def _of_size(self, size: Dim) -> Interval:
        if isinstance(size, int):
            return Interval(0, 0) if abs(size) >= _SENTINELS_FROM or size in _SENTINELS else Interval(size, size)
        least = 0 if size is None else max(Size.of(size).least, -_USUAL_SIZE)
        most = symbolic.upper_bound(size, self._declared.sizes)
        if most is None:
            return Interval(least, max(least, _USUAL_SIZE), is_assumed=True)
        return Interval(min(least, most), most)


def _is_wide(dtype: int) -> bool:
    return dtype == dtypes.DOUBLE or (dtype in dtypes.INTEGERS and dtypes.bits(dtype) > 16)


def _of_type(dtype: int) -> Interval:
    limits = np.iinfo(dtypes.to_numpy(dtype))
    return Interval(limits.min, limits.max)


def _of_array(values: dtypes.Array) -> Interval:
    return _spanning((float(values.min()), float(values.max())) if values.size else ())
