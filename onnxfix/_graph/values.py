"""The values of the operators that exporters compute shapes with, where they can be known without a run.

An integer tensor that is known in part is an object array of Dim.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from onnxfix._graph import dtypes, symbolic
from onnxfix._graph.dtypes import Array
from onnxfix._graph.facts import Fact
from onnxfix._graph.operands import Operands
from onnxfix._graph.sizes import Size
from onnxfix._graph.symbolic import Dim
from onnxfix._graph.tensor import Tensor

_SYMBOLIC_ELEMENTS = 64
_SIZE_TYPES = (dtypes.INT64, dtypes.INT32, dtypes.BOOL)


def _slice(node: Operands, data: Array, *_: Array) -> Array:
    starts = node.get("starts")
    index = [slice(None)] * data.ndim
    axes = node.get("axes") or range(len(starts))
    steps = node.get("steps") or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, node.get("ends"), steps, strict=True):
        # Stepping backwards, ONNX clamps a start before the beginning to the first element.
        index[axis] = slice(max(start, -data.shape[axis]), end, step)
    return data[tuple(index)]


def _divide(a: Array, b: Array) -> Any:
    if a.dtype.kind == "f":
        return a / b
    if not b.all():
        raise ZeroDivisionError
    return (a - np.fmod(a, b)) // b


def _mod(node: Operands, a: Array, b: Array) -> Any:
    if not b.all():
        raise ZeroDivisionError
    return np.fmod(a, b) if node.get("fmod") else np.mod(a, b)


def _cast(node: Operands, data: Array) -> Array:
    to = dtypes.to_numpy(node.get("to"))
    if data.dtype.kind == "f" and to.kind in "iu":
        limits = np.iinfo(to)
        if not ((data > limits.min - 1.0) & (data < limits.max + 1.0)).all():
            raise OverflowError  # Undefined, so runtimes differ.
    return data.astype(to)


def _fill(node: Operands, shape: Array) -> Array:
    value = node.get("value")
    return np.full(shape, value.array.item() if value else 0)


def _range(node: Operands, start: Array, limit: Array, delta: Array) -> Array:
    if any(value != np.floor(value) for value in (start, delta)):
        raise ArithmeticError  # Runtimes accumulate fractional steps differently.
    return np.arange(start.item(), limit.item(), delta.item())


def _reduce_product(node: Operands, data: Array, *_: Array) -> Any:
    if data.ndim != 1 or data.dtype.kind == "f" or node.get("noop_with_empty_axes"):
        raise ArithmeticError
    return np.array(symbolic.product(data.tolist()), object)


def _reduce_sum(node: Operands, data: Array, *_: Array) -> Any:
    axes = node.get("axes") or (() if node.get("noop_with_empty_axes") else None)
    return data.sum(axes, np.float64 if data.dtype.kind == "f" else None)


def _equal_sizes(a: Dim, b: Dim) -> bool | None:
    return None if a is None or b is None else Size.of(a).equals(Size.of(b))


def _truncated_quotient(a: Size, b: Size) -> Size | None:
    """ONNX's Div rounds toward zero, which is down only where no sign is negative."""
    return a // b if min(a.least, b.least) >= 0 else a.over(b)


def _on_sizes(formula: Callable[[Size, Size], Size | None]) -> Callable[..., Any]:
    pairwise = np.frompyfunc(functools.partial(symbolic.computed, formula), 2, 1)
    return lambda node, *arrays: functools.reduce(pairwise, arrays)


def _each(function: Callable[..., Any], arity: int) -> Callable[..., Any]:
    return lambda node, *arrays: np.frompyfunc(function, arity, 1)(*arrays)


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda node, *arrays: function(*arrays)


def _same_elements(node: Operands, data: Array, *_: Array) -> Array:
    return data


# These move elements without looking at them, so they serve known and partly known tensors alike.
_MOVES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten"), _same_elements),
    "Concat": lambda node, *parts: np.concatenate(parts, node.get("axis")),
    "Expand": lambda node, data, shape: np.broadcast_to(data, np.broadcast_shapes(data.shape, node.get("shape"))),
    "Gather": lambda node, data, indices: np.take(data, indices.astype(np.int64), node.get("axis")),
    "ReduceProd": _reduce_product,
    "Slice": _slice,
    "Tile": lambda node, data, repeats: np.tile(data, repeats.astype(np.int64)),
    "Transpose": lambda node, data: data.transpose(node.get("perm")),
}
_KNOWN: dict[str, Callable[..., Any]] = _MOVES | {
    **{
        op: _plain(getattr(np, op.lower()))
        for op in ["Abs", "Add", "Ceil", "Equal", "Floor", "Greater", "Less", "Sign", "Sqrt", "Where"]
    },
    **{op: _plain(getattr(np, f"logical_{op.lower()}")) for op in ("And", "Not", "Or", "Xor")},
    "Cast": _cast,
    "ConstantOfShape": _fill,
    "Div": _plain(_divide),
    "GreaterOrEqual": _plain(np.greater_equal),
    "LessOrEqual": _plain(np.less_equal),
    "Max": lambda node, *arrays: functools.reduce(np.maximum, arrays),
    "Min": lambda node, *arrays: functools.reduce(np.minimum, arrays),
    "Mod": _mod,
    "Mul": _plain(np.multiply),
    "Neg": _plain(np.negative),
    "Range": _range,
    "ReduceSum": _reduce_sum,
    "Round": _plain(np.rint),
    "Sub": _plain(np.subtract),
}
_PARTLY_KNOWN: dict[str, Callable[..., Any]] = _MOVES | {
    "Add": _on_sizes(operator.add),
    "Cast": lambda node, data: data if node.get("to") != dtypes.BOOL and _fits_int32(data) else None,
    "Div": _on_sizes(_truncated_quotient),
    "Equal": _each(_equal_sizes, 2),
    "Max": _on_sizes(Size.larger),
    "Min": _on_sizes(Size.smaller),
    "Mul": _on_sizes(operator.mul),
    "Neg": _each(functools.partial(symbolic.computed, operator.mul, -1), 1),
    "Sub": _on_sizes(operator.sub),
    "Where": _each(lambda condition, a, b: None if condition is None else a if condition else b, 3),
}


def _fits_int32(data: Array) -> bool:
    return all(abs(item) < 1 << 31 for item in data.flat if isinstance(item, int))


def elements(fact: Fact) -> Array | None:
    """What is known of a small integer tensor, element by element. A symbol among them is never negative."""
    known = formulas(fact)
    if known is None or fact.symbols is None:
        return known
    safe = [None if symbolic.is_symbolic(each) and symbolic.may_be_negative(each) else each for each in known.flat]
    return np.array(safe, object).reshape(known.shape)


def formulas(fact: Fact) -> Array | None:
    """As `elements`, with the formulas that may be negative too."""
    shape = fact.static_shape
    if shape is None or fact.dtype not in _SIZE_TYPES or math.prod(shape) > _SYMBOLIC_ELEMENTS:
        return None
    if fact.tensor:
        return fact.tensor.array.astype(object)
    return np.full(shape, None, object) if fact.symbols is None else fact.symbols


def with_value(node: Operands, result: Fact, limit: int) -> Fact:
    """The node's first result, with its value if that can be known and has at most `limit` elements."""
    op = node.node.op
    if op not in _KNOWN and op not in ("Shape", "Size"):
        return result
    if result.dtype in dtypes.FLOATS and node.input(0).tensor is None:
        return result  # Only integers can be known in part.
    shape = result.static_shape
    if shape is None or math.prod(shape) > limit or result.dtype not in dtypes.PLAIN:
        return result
    try:
        with np.errstate(all="ignore"):
            value = _evaluate(node, result, limit)
            if value is None:
                return result
            array = np.asarray(value, object if isinstance(value, str) else None).reshape(shape)
            if array.dtype == object and not all(isinstance(item, int) for item in array.flat):
                return Fact(result.dtype, shape, symbols=array) if any(x is not None for x in array.flat) else result
            return Fact.of(Tensor(array.astype(dtypes.to_numpy(result.dtype))), stored=False)
    except (ArithmeticError, IndexError, TypeError, ValueError):
        return result  # Invalid or undefined: the runtime decides, or reports it.


def _evaluate(node: Operands, result: Fact, limit: int) -> Any:
    op = node.node.op
    if op in ("Shape", "Size"):
        shape = node.input(0).shape
        if shape is None:
            return None
        return np.array(symbolic.product(shape) if op == "Size" else shape[node.get("start") : node.get("end")], object)
    inputs = [node.input(index) for index, name in enumerate(node.node.inputs) if name]
    tensors = [f.tensor for f in inputs if f.tensor and f.tensor.size <= limit and f.dtype in dtypes.PLAIN]
    if len(tensors) == len(inputs):
        return _KNOWN[op](node, *(tensor.array for tensor in tensors))
    if op not in _PARTLY_KNOWN or result.dtype not in _SIZE_TYPES:
        return None
    if op == "Slice" and any(fact.tensor is None for fact in inputs[1:]):
        return None
    arrays = [array for array in map(formulas, inputs) if array is not None]
    return _PARTLY_KNOWN[op](node, *arrays) if len(arrays) == len(inputs) else None
