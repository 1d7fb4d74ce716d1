"""Restate quantized tensors in the other 8-bit type, where the target takes that one and no value changes.

Subtracting 128 from a uint8 tensor and from its zero point gives an int8 tensor that stands for the same floats.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from onnxfix._toolkit.graph import INT8, UINT8, Array, Model, Node, Operands, dtypes
from onnxfix._toolkit.passes import Context, Editor, Outcome, Rewriter, richer_opsets, tally
from onnxfix._toolkit.rules import Declined, Outputs, Value, applies
from onnxfix._toolkit.targets import QUANTIZERS, node_objections

from ..idioms import reshape
from .moving import interpolates, is_mover, moved, whole_part, writes_zeros

NAME = "signedness"
_SHIFTS = {UINT8: -128, INT8: 128}


def change_signedness(model: Model, context: Context) -> Outcome | None:
    """Turn uint8 quantization into int8, or the reverse, where the target needs that and the values stay the same.

    Weights whose distances from their zero point fit int8 become symmetric. An operator that works on the integers
    themselves, such as MaxPool, gets a pair of quantizers around it.
    """
    if not any(node.kind in QUANTIZERS for node in model.graph.all_nodes()):
        return None
    objects = context.objector(model)
    rewriter = Rewriter(model, context.bounds(model))
    for g in rewriter.editors():
        g.walk(_Requantizer(g, context, objects).rewrite)
    edited = rewriter.finish(richer_opsets(model, context.target))
    if edited is None:
        return None
    return Outcome(
        edited.model, f"restated {tally(node.op for node in edited.replaced)} in the form that the target takes"
    )


@dataclass(frozen=True)
class _Grid:
    """The floats that a quantized tensor can stand for."""

    scale: Value
    # In the tensor's own type.
    zero_point: Array
    attrs: dict[str, int]

    @property
    def key(self) -> tuple[str, bytes, str]:
        return self.scale.name, self.zero_point.tobytes(), str(self.attrs)


class _Requantizer:
    def __init__(self, g: Editor, context: Context, objects: Callable[[Node], bool]) -> None:
        self._g = g
        self._context = context
        self._objects = objects
        self._index = g.graph.index
        self._quantized: dict[str, Value] = {}
        self._real: dict[tuple[str, tuple[str, bytes, str]], Value] = {}

    def rewrite(self) -> Outputs | None:
        g = self._g
        if g.node.kind not in QUANTIZERS or self._context.is_undone(NAME, g.node.result):
            return None
        try:
            if g.node.op == "QuantizeLinear":
                return [self._for_other_readers()] if self._objects(g.node) else None
            x = g.value(g.node.inputs[0])
            applies(x.dtype in _SHIFTS and (self._objects(g.node) or self._has_refused_mover(x)))
            return [self._floats(x, self._grid(g.operands, x.dtype))]
        except Declined:
            return None

    def _has_refused_mover(self, x: Value) -> bool:
        producer = self._g.producer(x)
        if producer is None or not is_mover(producer.node):
            return False
        sources = (self._g.value(name) for name in producer.node.inputs if self._g.facts[name].dtype == x.dtype)
        return self._objects(producer.node) or any(map(self._has_refused_mover, sources))

    def _grid(self, quantizer: Operands, dtype: int) -> _Grid:
        applies(dtype in _SHIFTS)
        scale = self._g.value(quantizer.node.inputs[1])
        zero_point = quantizer.input(2).tensor
        applies(zero_point or not any(quantizer.node.inputs[2:]))
        attrs = {name: value for name, value in quantizer.node.attrs.items() if name in ("axis", "block_size")}
        if any(size != 1 for size in scale.shape):
            attrs.setdefault("axis", 1)
        return _Grid(scale, zero_point.array if zero_point else np.zeros(scale.sizes, dtypes.to_numpy(dtype)), attrs)

    def _for_other_readers(self) -> Value:
        """The old integers, from the new ones. They stay only if something other than a DequantizeLinear reads them."""
        g = self._g
        old = g.result()
        restated = self._restated(old)
        levels = g.DequantizeLinear(restated, g.const(1.0), g.const(0, restated.dtype))
        return (levels - _shift(old.dtype, restated.dtype)).cast(old.dtype)

    def _restated(self, x: Value) -> Value:
        """The result of a QuantizeLinear, in a type that the target takes."""
        if x.name not in self._quantized:
            quantizer = self._g.producer(x)
            assert quantizer
            if self._objects(quantizer.node):
                source = self._g.value(quantizer.node.inputs[0])
                self._quantized[x.name] = self._quantize(source, self._grid(quantizer, x.dtype))
            else:
                self._quantized[x.name] = x
        return self._quantized[x.name]

    def _floats(self, x: Value, grid: _Grid) -> Value:
        """What x stands for, as the result of a DequantizeLinear that the target takes."""
        key = x.name, grid.key
        if key not in self._real:
            self._real[key] = self._dequantize(self._integers(x, grid), x, grid)
        return self._real[key]

    def _integers(self, x: Value, grid: _Grid) -> Value:
        g = self._g
        producer = g.producer(x)
        if x.known is not None:
            return self._symmetric_weights(x.known, grid)
        if producer and producer.node.kind == "QuantizeLinear":
            return self._restated(x)
        # From here on the integers are made again from floats, which one positive float32 scale gives back exactly.
        scale = grid.scale.known
        applies(scale is not None and scale.size == 1 and scale.dtype == np.float32 and scale.item() > 0)
        zero_point = int(grid.zero_point.item())
        if producer is None or not is_mover(producer.node):
            return self._quantize((x.cast(dtypes.FLOAT) - zero_point) * grid.scale, grid)
        node = producer.node
        if interpolates(node) or (zero_point and writes_zeros(node)):
            (levels,) = moved(g, node, lambda source: self._levels(source, grid))
            levels = whole_part(levels) if interpolates(node) else levels
            return self._quantize((levels - zero_point) * grid.scale, grid)
        results = moved(g, node, lambda source: self._moved_operand(source, grid))
        return self._quantize(results[node.outputs.index(x.name)], grid)

    def _levels(self, x: Value, grid: _Grid) -> Value:
        if x.known is not None:
            return x.cast(dtypes.FLOAT)
        return self._g.Round(self._floats(x, grid) / grid.scale) + int(grid.zero_point.item())

    def _moved_operand(self, x: Value, grid: _Grid) -> Value:
        if x.known is not None and x.known.size == 1:  # Such as a bound of Clip, which must stay a constant.
            return (x.cast(dtypes.FLOAT) - int(grid.zero_point.item())) * reshape(self._g, grid.scale)
        return self._floats(x, grid)

    def _symmetric_weights(self, weights: Array, grid: _Grid) -> Value:
        zero_point = grid.zero_point.astype(np.int16)
        if zero_point.size > 1:
            applies(not grid.attrs.get("block_size"))
            zero_point = zero_point.reshape(-1, *[1] * (weights.ndim - 1 - grid.attrs.get("axis", 1) % weights.ndim))
        distances = weights.astype(np.int16) - (zero_point if zero_point.size > 1 else zero_point.item())
        applies(np.array_equal(distances, distances.astype(np.int8)))
        return self._g.weights(distances.astype(np.int8))

    def _quantize(self, x: Value, grid: _Grid) -> Value:
        own = dtypes.from_numpy(grid.zero_point.dtype)
        for dtype in (own, INT8 if own == UINT8 else UINT8):
            zero_point = self._g.const(grid.zero_point.astype(np.int16) + _shift(own, dtype), dtype)
            result = self._g.QuantizeLinear(x, grid.scale, zero_point, **grid.attrs)
            if self._is_taken(result):
                return result
        raise Declined

    def _dequantize(self, integers: Value, old: Value, grid: _Grid) -> Value:
        zero_point = grid.zero_point.astype(np.int16) + _shift(old.dtype, integers.dtype)
        if old.known is not None:
            zero_point = np.zeros_like(zero_point)
        g = self._g
        result = g.DequantizeLinear(integers, grid.scale, g.const(zero_point, integers.dtype), **grid.attrs)
        applies(self._is_taken(result))
        return result

    def _is_taken(self, result: Value) -> bool:
        producer = self._g.producer(result)
        assert producer
        node = replace(producer.node, opset=self._g.node.opset)
        return not any(node_objections(self._context.target, node, self._g.facts, self._index))


def _shift(old: int, new: int) -> int:
    return 0 if old == new else _SHIFTS[old]
