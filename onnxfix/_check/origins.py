"""What the rest of a model says about a region's inputs: which follow from sizes alone, and which are bounded."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Iterable
from dataclasses import dataclass

from onnxfix._graph import dtypes, op_classes, schemas
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Model, Node
from onnxfix._graph.operands import Operands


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


class Origins:
    def __init__(self, model: Model) -> None:
        self._facts = facts_of(model)
        self._nodes = list(model.graph.all_nodes())
        self._positions = {name: index for index, node in enumerate(self._nodes) for name in node.outputs if name}
        self._constants = set(model.graph.all_constants())
        # The tensors that are computed from sizes and constants alone.
        self.from_sizes: set[str] = set()
        for node in self._nodes:
            self._classify(node)

    def _classify(self, node: Node) -> None:
        inputs = [name for name in node.inputs if name]
        if node.kind in op_classes.SHAPE_READERS:
            self.from_sizes.add(node.result)
        elif all(name in self._constants or name in self.from_sizes for name in inputs):
            if node.bodies or schemas.is_random(node) or not schemas.of(node):
                return
            group = self._constants if self.from_sizes.isdisjoint(inputs) else self.from_sizes
            group.update(filter(None, node.outputs))

    def size_arithmetic(self, names: Iterable[str]) -> list[Node]:
        """The nodes that compute these tensors of `from_sizes`, from the Shape and Size nodes on."""
        needed: set[int] = set()
        pending = list(names)
        while pending:
            position = self._positions.get(pending.pop())
            if position is None or position in needed:
                continue
            needed.add(position)
            if self._nodes[position].kind not in op_classes.SHAPE_READERS:
                pending += self._nodes[position].inputs
        return [self._nodes[position] for position in sorted(needed)]

    @functools.cached_property
    def sized_by_values(self) -> set[str]:
        """The tensors whose sizes may depend on the inputs' values, and not only on their sizes."""
        found: set[str] = set()
        for node in self._nodes:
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
            op_classes.is_setting(node, index, self._facts[name].dtype)
            for index, name in enumerate(node.inputs)
            if name and name not in self._constants and name not in self.from_sizes
        )

    def bounds(self, name: str) -> Bounds:
        for _ in range(_LOOK_BACK):
            if name not in self._positions:
                break
            node = self._nodes[self._positions[name]]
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
