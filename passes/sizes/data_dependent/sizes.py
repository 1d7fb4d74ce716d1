"""Follow a size that depends on the data through the arithmetic that exporters do on shapes.

A small integer tensor is described by an array with an entry for each element: a Size, the Value of an ordinary
dynamic size, or None for any other number that does not depend on a selection. An ordinary size is kept apart, as a
target that follows sizes would take one that was cut out of the same vector to depend on the data too.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from onnxfix._toolkit.graph import REARRANGE, Array, Size, dtypes, symbolic
from onnxfix._toolkit.graph import elements as known_elements
from onnxfix._toolkit.passes import Editor
from onnxfix._toolkit.rules import Builder, Value

from ...idioms import take

_SMALL_ELEMENTS = 64
# They rearrange their first input, or for Concat all of them, into a result that is small too.
_MOVERS = (REARRANGE - {"Compress", "Expand", "Tile"}) | {"Concat"}


def _equal(first: Size, second: Size) -> Size:
    answer = first.equals(second)
    return Size.between(("equal", first, second), 0, 1) if answer is None else Size.of(int(answer))


def _choose(condition: Size, first: Size, second: Size) -> Size:
    if condition.is_fixed:
        return first if condition.offset else second
    key = "where", condition, first, second
    return Size.between(key, min(first.least, second.least), max(first.most, second.most))


_ARITHMETIC: dict[str, tuple[int, Callable[..., Size]]] = {
    "Add": (2, operator.add),
    "Sub": (2, operator.sub),
    "Mul": (2, operator.mul),
    "Neg": (1, lambda count: count * Size.of(-1)),
    "Min": (2, Size.smaller),
    "Max": (2, Size.larger),
    "Equal": (2, _equal),
    "Where": (3, _choose),
}


def depends_on_data(element: Size | Value | None) -> bool:
    return isinstance(element, Size) and not element.is_fixed


def described(g: Builder, x: Value, known: Mapping[str, Array]) -> Array | None:
    """None for a tensor that is not a short list of whole numbers."""
    if x.name in known:
        return known[x.name]
    shape = x.fact.static_shape
    if shape is None or math.prod(shape) > _SMALL_ELEMENTS or x.fact.dtype not in (*dtypes.INTEGERS, dtypes.BOOL):
        return None
    elements = np.full(shape, None, object)
    values = x.known if x.known is not None else known_elements(x.fact)
    if values is not None:
        for index, value in np.ndenumerate(values):
            if isinstance(value, int | np.integer | np.bool_):
                elements[index] = Size.of(int(value))
            elif symbolic.is_symbolic(value) and x.dtype == dtypes.INT64 and x.rank < 2:
                elements[index] = take(g, x, 0, index[0], index[0] + 1) if index else g.Unsqueeze(x, [0])
    return elements


def followed(g: Editor, known: Mapping[str, Array]) -> list[Array] | None:
    """The descriptions of the results of the editor's node, or None if they are more than arithmetic on sizes."""
    node = g.node
    inputs = [described(g, x, known) if x else None for x in g.inputs]
    if node.kind == "Cast" and g.result().fact.dtype in (dtypes.INT32, dtypes.INT64) and inputs[0] is not None:
        return [inputs[0]]
    if node.kind in _MOVERS:
        return _moved(g, inputs, known)
    arity, compute = _ARITHMETIC.get(node.kind, (0, _equal))
    if arity != len(inputs) or any(each is None for each in inputs):
        return None

    def element(*operands: Any) -> Size | Value | None:
        if all(isinstance(operand, Size) for operand in operands):
            return compute(*operands)
        # Exporters test each size of an Expand for -1.
        if node.op == "Equal" and isinstance(operands[0], Value) and operands[1] == Size.of(-1):
            return Size.of(0)
        if node.op == "Where" and operands[0] in (Size.of(0), Size.of(1)):
            chosen: Size | Value | None = operands[1] if operands[0].offset else operands[2]
            return chosen
        return Size.between(object(), -math.inf, math.inf) if any(map(depends_on_data, operands)) else None

    spread = np.broadcast_arrays(*(each for each in inputs if each is not None))
    result = np.empty(spread[0].shape, object)
    for index in np.ndindex(result.shape):
        result[index] = element(*(each[index] for each in spread))
    return [result]


def _moved(g: Editor, inputs: list[Array | None], known: Mapping[str, Array]) -> list[Array] | None:
    """Run the node on the numbers of the elements, which the builder does at once."""
    count = len(inputs) if g.node.op == "Concat" else 1
    data = [each for each in inputs[:count] if each is not None]
    if len(data) < count or any(name in known for name in g.node.inputs[count:]):
        return None
    elements = np.concatenate([each.ravel() for each in data])
    starts = np.cumsum([0, *(each.size for each in data)])
    numbers = [
        g.const(start + np.arange(each.size).reshape(each.shape)) for start, each in zip(starts, data, strict=False)
    ]
    results = [result.known for result in g.again(g.node, [*numbers, *g.inputs[count:]])]
    if any(result is None for result in results):
        return None
    return [elements[np.ravel(result)].reshape(np.shape(result)) for result in results if result is not None]
