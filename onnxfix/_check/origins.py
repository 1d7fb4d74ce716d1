"""What the rest of a model says about a region's inputs: which follow from sizes alone, and which are bounded."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Iterable
from dataclasses import dataclass

from onnxfix._check import valid_inputs
from onnxfix._graph import dtypes, op_classes, schemas
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Model, Node
from onnxfix._graph.operands import Operands
from onnxfix._graph.shape_tensors import from_shapes, value_sources


@dataclass(frozen=True)
class Bounds:
    """The values that a tensor can hold."""

    low: float = -math.inf
    high: float = math.inf
    # Floats that were cast from integers are whole, and finite.
    whole: bool = False


_NOT_NEGATIVE = Bounds(low=0)
_BOUNDS_BY_OPERATOR = {
    **dict.fromkeys(("Abs", "Exp", "ReduceL1", "ReduceL2", "Relu", "Softplus", "Sqrt"), _NOT_NEGATIVE),
    **dict.fromkeys(("HardSigmoid", "Sigmoid", "Softmax"), Bounds(0, 1)),
    **dict.fromkeys(("Cos", "Erf", "Sin", "Softsign", "Tanh"), Bounds(-1, 1)),
    **dict.fromkeys(("ArgMax", "ArgMin", "NonMaxSuppression", "NonZero"), Bounds(0, (1 << 31) - 1)),
}
# How many nodes to look back through. Without a limit, long chains would cost quadratic time.
_LOOK_BACK = 8
_by_model: weakref.WeakKeyDictionary[Model, Origins] = weakref.WeakKeyDictionary()


def origins_of(model: Model) -> Origins:
    if model not in _by_model:
        _by_model[model] = Origins(model)
    return _by_model[model]


def _is_repeatable(node: Node) -> bool:
    return bool(schemas.of(node)) and not schemas.is_random(node)


class Origins:
    """What a model's graph shows about where each tensor's values come from."""

    def __init__(self, model: Model) -> None:
        self._facts = facts_of(model)
        self._index = model.graph.index
        self._free_of_data = from_shapes(model.graph, self._facts, _is_repeatable)
        shapes = (node.result for node in self._index.nodes if node.kind in op_classes.SHAPE_READERS)
        # The tensors that follow the sizes of others, and no values.
        self.from_sizes = self._free_of_data & self._index.downstream(shapes)

    def size_arithmetic(self, names: Iterable[str]) -> list[Node]:
        """The nodes that compute these tensors of `from_sizes`, from the Shape and Size nodes on."""
        return self._index.upstream(names, value_sources)

    @functools.cached_property
    def sized_by_values(self) -> set[str]:
        """The tensors whose sizes may depend on the inputs' values, and not only on their sizes."""
        found: set[str] = set()
        for node in self._index.nodes:
            if self._sizes_its_result(node) or not found.isdisjoint(node.reads):
                found.update(filter(None, node.outputs))
                found.update(name for body in node.bodies.values() for name in body.input_names)
        return found

    def _sizes_its_result(self, node: Node) -> bool:
        if node.op in op_classes.SIZED_BY_VALUES or node.op == "Loop":
            return True
        if node.domain or node.op.startswith(("Gather", "Scatter")):
            return False
        return any(
            valid_inputs.is_setting(node, index, self._facts[name].dtype)
            for index, name in enumerate(node.inputs)
            if name and not self._facts[name].stored and name not in self._free_of_data
        )

    def bounds(self, name: str) -> Bounds:
        for _ in range(_LOOK_BACK):
            if not (node := self._index.producer(name)):
                break
            if node.kind not in op_classes.REARRANGE:
                return self._bounds_of_result(node)
            name = node.inputs[0]
        return Bounds()

    def _bounds_of_result(self, node: Node) -> Bounds:
        operands = Operands(node, self._facts)
        if node.kind == "Clip":
            low = operands.get("min", -math.inf)
            high = operands.get("max", math.inf)
            is_known = isinstance(low, int | float) and isinstance(high, int | float)
            return Bounds(low, high) if is_known and low <= high else Bounds()
        if node.kind == "Cast" and operands.input(0).dtype == dtypes.BOOL:
            return Bounds(0, 1, whole=True)
        if node.kind == "Cast" and operands.input(0).dtype == dtypes.UINT8 and node.attrs["to"] != dtypes.INT8:
            return Bounds(0, 255, whole=True)
        if node.kind == "Cast" and operands.input(0).dtype in dtypes.INTEGERS:
            return Bounds(whole=True)
        return _BOUNDS_BY_OPERATOR.get(node.kind, Bounds())
