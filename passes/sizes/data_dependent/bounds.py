"""A Slice or Range whose bounds follow the values of an input, such as a decoder's position, as a selection."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

import numpy as np

from onnxfix._toolkit.graph import SHAPE_READERS, Array, Node, Size, dtypes, size_operands
from onnxfix._toolkit.passes import Editor
from onnxfix._toolkit.rules import Condition, Value, require

from ...idioms import arange, clamp, from_front, take
from .flow import Flow
from .padded import Padded, first_rows
from .sizes import described, followed


class BoundFormulas:
    """The bounds as formulas, in which each number that only the run gives is an unknown."""

    def __init__(self, g: Editor, nodes: Iterable[Node], ranges: Mapping[str, tuple[float, float]]) -> None:
        self._g = g
        self._ranges = ranges
        self._formulas: dict[str, Array] = {}
        names = (name for node in nodes if node.kind in BY_BOUNDS for name in size_operands(node, g.facts))
        self._leading_there = set(g.graph.index.walk_back(names, self._sources))

    def _sources(self, node: Node, result: str) -> list[str]:
        is_integer = self._g.facts[result].dtype in dtypes.INTEGERS
        return list(node.inputs) if is_integer and node.kind not in SHAPE_READERS else []

    def of(self, x: Value) -> Array | None:
        """None for a tensor that is not a short list of whole numbers."""
        if x.name in self._formulas or x.known is not None:
            return described(self._g, x, self._formulas)
        elements = described(self._g, x, {})
        if elements is None:
            return None
        least, most = self._ranges.get(x.name, (-math.inf, math.inf))
        for index, element in np.ndenumerate(elements):
            if not isinstance(element, Size):
                elements[index] = Size.between((x.name, index), least, most)
        return self._formulas.setdefault(x.name, elements)

    def follow(self) -> None:
        """Work out the results of the editor's node, if they lead to a bound."""
        g = self._g
        if self._leading_there.isdisjoint(g.node.outputs) or not self._sources(g.node, g.node.result):
            return
        for x in filter(None, g.inputs):
            self.of(x)
        if results := followed(g, self._formulas):
            for name, result in zip(g.node.outputs, results, strict=True):
                self._formulas[name] = result
                g.relies_on(name)

    def operand(self, name: str) -> list[tuple[Size, Value]]:
        """Each entry as a formula, and as a tensor of one element."""
        g = self._g
        x = g.value(g.operands.tensor_name(name))
        if not self._ranges.keys().isdisjoint(g.graph.index.walk_back([x.name], self._sources)):
            g.exact_for(Condition.WITHIN_VALUES)
        formulas = self.of(x)
        require(formulas is not None, f"its {name} are not whole numbers")
        assert formulas is not None
        vector = (x if x.rank else g.Unsqueeze(x, [0])).cast(dtypes.INT64)
        return [
            (each, g.const([each.offset]) if each.is_fixed else take(g, vector, 0, index, index + 1))
            for index, each in enumerate(formulas.ravel())
        ]


def _position(flow: Flow, bound: Size, value: Value, length: int) -> tuple[Size, Value]:
    """Where a bound of a Slice lies on its axis."""
    g = flow.g
    whole = Size.of(length)
    if bound.least >= 0:
        position = bound.smaller(whole)
    elif bound.most < 0:
        position = (bound + length).larger(Size.of(0))
    else:
        position = Size.between(("position", bound, length), 0, length)
    if position.is_fixed:
        return position, g.const([position.offset])
    return position, clamp(g, value if bound.least >= 0 else from_front(g, value, g.const([length])), 0, length)


def _first(flow: Flow, x: Value, axis: int, count: Size, value: Value) -> Padded | Value:
    """The first `count` rows of x. `value` computes that number."""
    if count == Size.of(x.size(axis)):
        return x
    key = "bounded", count, x.size(axis)
    if key not in flow.rows:
        flow.rows[key] = first_rows(flow.g, count, value, flow.g.const([x.size(axis)]))
    return Padded(x, axis, flow.rows[key])


def _slice(flow: Flow, bounds: BoundFormulas) -> Padded | Value:
    g = flow.g
    x = g.value(g.node.inputs[0])
    require(not any(map(g.operands.is_unknown, ("axes", "steps"))), "its axes or steps are computed")
    starts = bounds.operand("starts")
    axes = g.operands.get("axes") or range(len(starts))
    steps = g.operands.get("steps") or [1] * len(starts)
    cuts = list(zip(map(x.axis, axes), starts, bounds.operand("ends"), steps, strict=True))
    varying = []
    for axis, (start, first), (end, last), step in cuts:
        if start.is_fixed and end.is_fixed:
            x = g.Slice(x, first, last, [axis], [step])
            continue
        require(step == 1, "it has a computed bound and a step")
        length = x.size(axis)
        # Wherever the bounds lie, they enclose no more rows than their difference, if that is known.
        most = min(length, (end - start).offset) if (end - start).is_fixed else length
        start, first = _position(flow, start, first, length)
        end, last = _position(flow, end, last, length)
        count = (end - start).larger(Size.of(0)).smaller(Size.of(most))
        most = int(count.most)
        require(most > 0, "it selects nothing")
        if start.is_fixed:
            x = take(g, x, axis, start.offset, start.offset + most)
        else:
            x = g.Gather(x, g.Min(first + arange(g, most), length - 1), axis=axis)
        if not count.is_fixed:
            varying.append((axis, count, last - first))
    require(len(varying) < 2, "its length depends on the data along two axes")
    return _first(flow, x, *varying[0]) if varying else x


def _range(flow: Flow, bounds: BoundFormulas) -> Padded | Value:
    g = flow.g
    require(not g.operands.is_unknown("delta"), "its step is computed")
    ((start, first),), ((limit, last),) = bounds.operand("start"), bounds.operand("limit")
    step = g.operands.get("delta")
    if (limit - start).is_fixed:
        count = Size.of(len(range(0, (limit - start).offset, step)))
    else:
        require(step == 1, "it has a computed length and a step")
        count = (limit - start).larger(Size.of(0))
    require(0 < count.most < math.inf, "its length has no bound: state the inputs' values with --value-range")
    numbers = (first + arange(g, int(count.most)) * step).cast(g.result().dtype)
    return _first(flow, numbers, 0, count, last - first)


BY_BOUNDS = {"Range": _range, "Slice": _slice}
