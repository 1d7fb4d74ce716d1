"""The values that a model's constants imply for an input: a mean of 30,000 is not subtracted from numbers near 1."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from onnxfix._evaluate.evaluator import CannotRun, RunFailed
from onnxfix._float16.kernels import Kernels
from onnxfix._graph import dtypes
from onnxfix._graph.dtypes import Array
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Model, Node
from onnxfix._graph.op_classes import ORDERINGS, REARRANGE, SHAPE_READERS
from onnxfix._graph.operands import Operands

_ARITHMETIC = frozenset({"Add", "Div", "Mul", "Sub"})
_BOUNDS = (ORDERINGS - {"Equal"}) | {"Clip", "Min"}
# Made-up inputs reach this far by themselves.
_NEAR_ONE = 4
# A larger bound is an open one, and a larger offset is a mask.
_NO_VALUE = 1e8
_MASK_SIZE = 1e4
# A smaller weight is a dead one.
_LEAST_WEIGHT = 1e-7
_FEW_COLUMNS = 32
_MOST_COLUMNS = 256
# Places are carried as float32.
_MOST_ELEMENTS = 1 << 24


@dataclass(frozen=True)
class Spread:
    """For each element of an input, flattened: the middle of its values, and how far they stray from that."""

    centre: Array
    width: Array

    @property
    def is_wide(self) -> bool:
        return bool((np.abs(self.centre) + self.width).max() > _NEAR_ONE)

    @property
    def is_narrow(self) -> bool:
        """Whether the model magnifies the input, as one does that takes pixels from 0 to 1."""
        return not self.is_wide and bool(0 < self.width.max() <= 0.5)


@dataclass(frozen=True)
class _Affine:
    """A tensor that is `gain * input.flat[places] + offset`. The three have its shape."""

    places: Array
    gain: Array
    offset: Array

    def mapped(self, gain: Array | float, offset: Array | float = 0.0) -> _Affine:
        return _Affine(*np.broadcast_arrays(self.places, self.gain * gain, self.offset * gain + offset))


def implied_spread(model: Model, name: str, shape: tuple[int, ...], kernels: Kernels) -> Spread | None:
    """The values that the first nodes bring near 1, or compare with. None for an empty or a huge input."""
    size = math.prod(shape)
    if not 0 < size <= _MOST_ELEMENTS:
        return None
    centre = np.zeros(size, np.float32)
    width = np.zeros(size, np.float32)
    places = np.arange(size, dtype=np.float32).reshape(shape)
    start = _Affine(places, np.ones_like(places), np.zeros_like(places))
    with np.errstate(all="ignore"):
        for end in _Walk(model, kernels).ends(name, start):
            index = end.places.astype(np.int64).ravel()
            middles = (-end.offset / end.gain).ravel()
            widths = np.abs(1 / end.gain).ravel()
            reach = np.abs(middles) + widths
            further = np.isfinite(reach) & (widths < _NO_VALUE) & (reach > np.abs(centre[index]) + width[index])
            centre[index[further]] = middles[further]
            width[index[further]] = widths[further]
    return Spread(centre, width)


class _Walk:
    """Follows an input through the nodes that move its elements, or shift and scale them by constants."""

    def __init__(self, model: Model, kernels: Kernels) -> None:
        self._index = model.graph.index
        self._facts = facts_of(model)
        self._kernels = kernels

    def ends(self, name: str, tensor: _Affine) -> Iterator[_Affine]:
        """The forms of the input that are taken to be near 1."""
        if self._index.is_output(name):
            yield tensor
        for node in self._index.readers(name):
            results = {}
            with contextlib.suppress(CannotRun, RunFailed):
                results = self._results(node, name, tensor)
            for result, form in results.items():
                yield from self.ends(result, form)
            if not results and node.kind not in SHAPE_READERS:
                yield self._as_used(node, name, tensor)

    def _constants(self, node: Node, name: str) -> dict[str, Array] | None:
        """The node's other inputs, if they are all constants."""
        tensors = {other: self._facts[other].tensor for other in node.inputs if other and other != name}
        arrays = {other: tensor.array for other, tensor in tensors.items() if tensor}
        return arrays if len(arrays) == len(tensors) and node.inputs.count(name) == 1 else None

    def _results(self, node: Node, name: str, tensor: _Affine) -> dict[str, _Affine]:
        is_first = node.inputs[0] == name
        if node.kind == "Cast" and dtypes.is_floating(node.attrs["to"]):
            return {node.result: tensor}
        if node.kind not in REARRANGE | _ARITHMETIC or (constants := self._constants(node, name)) is None:
            return {}
        if node.kind in REARRANGE:
            if not is_first:
                return {}
            parts = (tensor.places, tensor.gain, tensor.offset)
            moved = [self._kernels.run(node, {name: np.array(part, np.float32), **constants}) for part in parts]
            return {result: _Affine(*(each[result] for each in moved)) for result in moved[0]}
        if not dtypes.is_floating(self._facts[name].dtype):
            return {}
        (number,) = (array.astype(np.float32) for array in constants.values())
        if node.kind == "Mul" or (node.kind == "Div" and is_first):
            gain = number if node.kind == "Mul" else 1 / number
            # The ends of a window are faint on purpose. A scaler has few columns, or follows a mean.
            is_window = gain.size > _FEW_COLUMNS and not tensor.offset.any()
            return {node.result: tensor.mapped(np.full_like(gain, np.abs(gain).max()) if is_window else gain)}
        if node.kind == "Div" or (number.min(initial=0) <= -_MASK_SIZE and not number.all()):
            return {}
        if node.kind == "Add":
            return {node.result: tensor.mapped(1.0, number)}
        return {node.result: tensor.mapped(1.0, -number) if is_first else tensor.mapped(-1.0, number)}

    def _as_used(self, node: Node, name: str, tensor: _Affine) -> _Affine:
        """Statistics and bounds tell how far the tensor goes. So do the weights for a table's unscaled columns."""
        if node.kind == "BatchNormalization" and (constants := self._constants(node, name)) and node.inputs[0] == name:
            shape = (-1, *(1,) * (tensor.places.ndim - 2))
            mean, variance = (constants[each].astype(np.float32).reshape(shape) for each in node.inputs[3:])
            return tensor.mapped(1.0, -mean).mapped(1 / np.sqrt(variance))
        if node.kind in _BOUNDS and dtypes.is_floating(self._facts[name].dtype):
            bounds = [
                abs(float(each.item())) for each in (self._constants(node, name) or {}).values() if each.size == 1
            ]
            return tensor.mapped(1 / max([1.0, *(bound for bound in bounds if bound < _NO_VALUE)]))
        if node.kind in ("Gemm", "MatMul") and tensor.places.ndim == 2 and not node.attrs.get("transA"):
            weights = Operands(node, self._facts).input(1).tensor
            if weights and len(weights.shape) == 2 and tensor.places.shape[1] <= _MOST_COLUMNS:
                gains = np.abs(weights.array).max(0 if node.attrs.get("transB") else 1, initial=0).astype(np.float32)
                gains *= math.sqrt(gains.size)
                return tensor.mapped(np.where(gains > _LEAST_WEIGHT, np.minimum(gains, 1), 1))
        return tensor
