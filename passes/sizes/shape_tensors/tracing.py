"""Follow size arithmetic element by element, back to the tensors that the target takes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import helper

from onnxfix._toolkit.graph import (
    INT64,
    REARRANGE,
    SIZED_BY_VALUES,
    Array,
    Model,
    Node,
    Operands,
    dtypes,
    facts_of,
    symbolic,
)
from onnxfix._toolkit.rules import Declined, applies
from onnxfix._toolkit.targets import Target, tensor_fault

from .terms import CONSTANT, ELEMENT, FUNCTIONS, Term, applied, constant, maximum, minimum

# TensorRT's own limit for a shape tensor.
_MOST_ELEMENTS = 64
_HIGHEST_POWER = 8
_MOST_CANDIDATES = 16

# Operators that only move elements, and the inputs that those come from.
_MOVES = {
    **dict.fromkeys((REARRANGE - SIZED_BY_VALUES) | {"Trilu"}, (0,)),
    **dict.fromkeys(("Pad", "ScatterElements", "ScatterND"), (0, 2)),
    "Concat": range(_MOST_ELEMENTS),
}
_REDUCTIONS: dict[str, Callable[[Term, Term], Term]] = {
    "ReduceMax": maximum,
    "ReduceMean": operator.add,
    "ReduceMin": minimum,
    "ReduceProd": operator.mul,
    "ReduceSum": operator.add,
}


class Tracer:
    """Gives tensors as object arrays of Term. It declines what it cannot follow."""

    def __init__(self, model: Model, target: Target) -> None:
        self._target = target
        self._facts = facts_of(model)
        self._index = model.graph.index
        self._traced: dict[str, Array] = {}

    def results(self, node: Node) -> list[Array]:
        operands = Operands(node, self._facts)
        applies(not node.domain)
        if node.op in _MOVES and all(map(self._is_known, _steering_inputs(node))):
            return self._moved(node)
        inputs = [self._tensor(name) if name else None for name in node.inputs]
        result = np.asarray(_computed(operands, inputs), object)
        return [result.reshape(operands.output().static_shape or result.shape)]

    def _is_known(self, name: str) -> bool:
        return self._facts[name].tensor is not None

    def _tensor(self, name: str) -> Array:
        if name not in self._traced:
            self._traced[name] = self._trace(name)
        return self._traced[name]

    def _trace(self, name: str) -> Array:
        fact = self._facts[name]
        shape = fact.static_shape
        if shape is None or np.prod(shape) > _MOST_ELEMENTS or fact.dtype not in dtypes.PLAIN:
            raise Declined
        if fact.tensor:
            terms = [constant(value, fact.dtype) for value in fact.tensor.array.ravel()]
        elif not tensor_fault(self._target, fact):
            terms = [self._element(name, position) for position in range(int(np.prod(shape)))]
        elif producer := self._index.producer(name):
            return self.results(producer)[producer.outputs.index(name)]
        else:
            raise Declined
        return np.array(terms, object).reshape(shape)

    def _element(self, name: str, position: int) -> Term:
        fact = self._facts[name]
        size = None if fact.symbols is None else fact.symbols.flat[position]
        if isinstance(size, int):
            return replace(constant(size, fact.dtype), tensor=name, position=position)
        return Term(
            ELEMENT, fact.dtype, tensor=name, position=position, never_negative=not symbolic.may_be_negative(size)
        )

    def _moved(self, node: Node) -> list[Array]:
        """Run the node on the numbers of its elements, to see where each ends up. Number 0 is a filled-in zero."""
        from onnx.reference import ReferenceEvaluator  # Slow to import, and seldom needed.

        applies(node.attrs.get("reduction", "none") == "none" and not node.attrs.get("value"))
        terms = [constant(0, self._facts[node.inputs[0]].dtype)]
        names = [name and f"input{index}" for index, name in enumerate(node.inputs)]
        feed = {}
        for index, name in enumerate(node.inputs):
            if name and index in _MOVES[node.op]:
                elements = self._tensor(name)
                feed[names[index]] = len(terms) + np.arange(elements.size).reshape(elements.shape)
                terms += elements.flat
            elif name and (tensor := self._facts[name].tensor):
                feed[names[index]] = tensor.array
        outputs = [f"output{index}" for index in range(len(node.outputs))]
        graph = helper.make_graph(
            [helper.make_node(node.op, names, outputs, **node.attrs)],
            "move",
            [helper.make_empty_tensor_value_info(name) for name in feed],
            [helper.make_empty_tensor_value_info(name) for name in outputs],
        )
        try:
            numbers = ReferenceEvaluator(graph, opsets={"": node.opset}).run(None, feed)
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            raise Declined from error
        return [np.array(np.array(terms, object)[np.asarray(each)], object) for each in numbers]


def _steering_inputs(node: Node) -> list[str]:
    """The inputs that say where the elements go."""
    return [name for index, name in enumerate(node.inputs) if name and index not in _MOVES[node.op]]


def _each(formula: Callable[..., Term], *arrays: Any) -> Any:
    return np.frompyfunc(formula, len(arrays), 1)(*arrays)


def _computed(node: Operands, inputs: list[Any]) -> Any:
    op = node.node.op
    if op in _REDUCTIONS:
        return _reduced(node, inputs[0])
    if op in _FORMULAS:
        return _each(functools.partial(_FORMULAS[op], node), *inputs)
    if op in _WHOLE_TENSORS:
        return _WHOLE_TENSORS[op](node, *inputs)
    applies(op in FUNCTIONS)
    return _each(functools.partial(applied, op), *inputs)


def _reduced(node: Operands, x: Array) -> Any:
    applies(x.size and not node.is_unknown("axes") and not node.get("noop_with_empty_axes"))
    combine = np.frompyfunc(_REDUCTIONS[node.node.op], 2, 1)
    result = x
    for axis in node.get("axes") or range(x.ndim):
        result = combine.reduce(result, axis=axis, keepdims=True)
    return result / (x.size // result.size) if node.node.op == "ReduceMean" else result


def _chosen(condition: Term, then: Term, otherwise: Term) -> Term:
    if condition.op == CONSTANT:
        return then if condition.value else otherwise
    return applied("Where", condition, then, otherwise)


def _is_position(index: Term, position: int, size: int) -> Term:
    index = index.cast(INT64)
    from_front = applied("Equal", index, constant(position))
    if index.never_negative:
        return from_front
    return applied("Or", from_front, applied("Equal", index, constant(position - size)))


def _clip(node: Operands, x: Term, low: Term | None = None, high: Term | None = None) -> Term:
    attributes = {name: constant(value, x.dtype) for name, value in node.node.attrs.items() if name in ("min", "max")}
    low = low or attributes.get("min")
    high = high or attributes.get("max")
    # Exporters write the ends of the type's range for a bound that is not there.
    if low and not (low.op == CONSTANT and low.value <= -(2**31)):
        x = maximum(x, low)
    if high and not (high.op == CONSTANT and high.value >= 2**31 - 1):
        x = minimum(x, high)
    return x


def _power(node: Operands, x: Term, exponent: Term) -> Term:
    applies(exponent.op == CONSTANT)
    if exponent.value == 0.5 and x.dtype in dtypes.FLOATS:
        return applied("Sqrt", x)
    applies(exponent.value in range(_HIGHEST_POWER + 1))
    product: Term = functools.reduce(operator.mul, [x] * int(exponent.value), x.like(1))
    return product


def _remainder(node: Operands, x: Term, divisor: Term) -> Term:
    quotient = x / divisor
    if x.dtype in dtypes.FLOATS:
        quotient = quotient.cast(INT64).cast(x.dtype)
    rest = x - quotient * divisor
    if node.get("fmod") or (x.never_negative and divisor.never_negative):
        return rest
    return _chosen(applied("Less", rest * divisor, x.like(0)), rest + divisor, rest)


def _sign(node: Operands, x: Term) -> Term:
    return applied("Greater", x, x.like(0)).cast(x.dtype) - applied("Less", x, x.like(0)).cast(x.dtype)


def _gather(node: Operands, x: Array, indices: Array) -> Any:
    """With computed indices, and so a choice among all the rows."""
    applies(x.ndim == 1 and x.size)

    def lookup(index: Term) -> Term:
        found: Term = x[0]
        for position in range(1, x.size):
            found = _chosen(_is_position(index, position, x.size), x[position], found)
        return found

    return _each(lookup, indices)


def _one_hot(node: Operands, indices: Array, depth: Array, values: Array) -> Any:
    count = depth.flat[0]
    applies(count.op == CONSTANT and 0 < count.value * indices.size <= _MOST_ELEMENTS)
    size = int(count.value)
    off, on = values

    def entry(index: Term, position: int) -> Term:
        return _chosen(_is_position(index, position, size), on, off)

    return np.moveaxis(_each(entry, indices[..., None], np.arange(size)), -1, node.get("axis"))


def _running_sum(node: Operands, x: Array, axis: Array) -> Any:
    applies(axis.flat[0].op == CONSTANT)
    along = int(axis.flat[0].value)
    ordered = np.flip(x, along) if node.get("reverse") else x
    sums = np.cumsum(ordered, along)
    if node.get("exclusive"):
        sums = sums - ordered
    return np.flip(sums, along) if node.get("reverse") else sums


def _position_of_extreme(node: Operands, x: Array) -> Any:
    applies(x.size and x.shape[node.get("axis")] <= _MOST_CANDIDATES)
    rows = np.moveaxis(x, node.get("axis"), 0)
    order = range(len(rows))[::-1] if node.get("select_last_index") else range(len(rows))
    comparison, extreme = ("Greater", maximum) if node.node.op == "ArgMax" else ("Less", minimum)

    def search(*candidates: Term) -> Term:
        best = candidates[order[0]]
        found = constant(order[0])
        for position in order[1:]:
            found = _chosen(applied(comparison, candidates[position], best), constant(position), found)
            best = extreme(best, candidates[position])
        return found

    return _each(search, *rows)


def _product(node: Operands, a: Array, b: Array) -> Any:
    applies(a.size and b.size)
    return a @ b


_FORMULAS: dict[str, Callable[..., Term]] = {
    "Cast": lambda node, x: x.cast(node.output().dtype),
    "Clip": _clip,
    "GreaterOrEqual": lambda node, a, b: applied("Not", applied("Less", a, b)),
    "LessOrEqual": lambda node, a, b: applied("Not", applied("Greater", a, b)),
    "Max": lambda node, *terms: functools.reduce(maximum, terms),
    "Min": lambda node, *terms: functools.reduce(minimum, terms),
    "Mod": _remainder,
    "Neg": lambda node, x: -x,
    "Pow": _power,
    "Reciprocal": lambda node, x: x.like(1) / x,
    "Relu": lambda node, x: maximum(x, 0),
    "Sign": _sign,
    "Sum": lambda node, *terms: functools.reduce(operator.add, terms),
    "Where": lambda node, *terms: _chosen(*terms),
}
_WHOLE_TENSORS: dict[str, Callable[..., Any]] = {
    "ArgMax": _position_of_extreme,
    "ArgMin": _position_of_extreme,
    "CumSum": _running_sum,
    "Gather": _gather,
    "MatMul": _product,
    "OneHot": _one_hot,
}
