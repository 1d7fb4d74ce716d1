"""--dequantize: float arithmetic for the quantization that the target lacks, with the original's rounding."""

from __future__ import annotations

import numpy as np

from onnxfix._toolkit.graph import FLOAT, Array, Model, Node, dtypes, facts_of
from onnxfix._toolkit.passes import Caveats, Context, Cost, Editor, Outcome, Rewriter, Rewritten, richer_opsets, tally
from onnxfix._toolkit.rules import Burden, Declined, Outputs, Value, applies, require

from ..idioms import take, widened
from ..lower.contrib.fused import padded_inputs
from ..lower.quantized.quantization import (
    BYTE_SPAN,
    centred,
    dynamic_levels,
    exact_stretches,
    level_range,
    quantized_levels,
    spread,
    state_range,
    summed_in_stretches,
    whole_product,
)
from .blocks import broadcast_parameter
from .moving import interpolates, is_mover, moved, whole_part
from .packed import PACKED_WEIGHTS, tied_to
from .storage import Storage, refused_as_bytes

NAME = "quantized-to-float"
_INTEGER_PRODUCTS = ("ConvInteger", "MatMulInteger")
_KINDS = {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", *_INTEGER_PRODUCTS, *PACKED_WEIGHTS}
# They read the levels as well as the integers, and their results are not quantized.
_READERS = ("ArgMax", "ArgMin", "Shape", "Size")
_MUCH_LARGER = 1.5
_SLOWER = (
    "--dequantize: the target will run these parts in floats, without the speed of int8. They keep the "
    "quantized values, so the float model that they were made from would be both faster and more accurate."
)


def compute_in_floats(model: Model, context: Context) -> Outcome | None:
    """With --dequantize, compute in floats the quantized operators that the target lacks.

    Activations are still rounded and clipped as before, so the results stay the same. Weights stay bytes where the
    target widens those itself, and otherwise become floats.
    """
    if not context.options.dequantize or not any(node.kind in _KINDS for node in model.graph.all_nodes()):
        return None
    objects = context.objector(model)
    refused = {
        node
        for node in model.graph.all_nodes()
        if node.kind in _KINDS and objects(node) and not context.is_undone(NAME, node.result)
    }
    if all(node.op == "DequantizeLinear" and facts_of(model)[node.inputs[0]].dtype == dtypes.INT32 for node in refused):
        return None  # The lowering makes a float of such a bias, at no cost.
    chosen = refused | _weights_beside(model, refused) | tied_to(model, refused)
    outcome, in_floats = _rewritten(model, context, chosen, set())
    return _rewritten(model, context, chosen, in_floats)[0] if in_floats else outcome


def _rewritten(
    model: Model, context: Context, chosen: set[Node], in_floats: set[str]
) -> tuple[Outcome | None, set[str]]:
    """The outcome, and the further nodes whose weights the target does not take as bytes."""
    declined: list[str] = []
    owners: dict[str, str] = {}
    rewriter = Rewriter(model, context.bounds(model))
    for g in rewriter.editors():
        storage = Storage(g, context.target, in_floats)
        g.walk(_Floats(g, storage, chosen, declined).rewrite)
        owners |= storage.owners
    edited = rewriter.finish(richer_opsets(model, context.target))
    if edited is None:
        return Outcome(model, warnings=tuple(declined)) if declined else None, set()
    outcome = described(model, edited, [node for node in edited.replaced if node in chosen], declined)
    return outcome, refused_as_bytes(edited.model, owners, context.objector(edited.model))


def described(model: Model, edited: Rewritten, replaced: list[Node], declined: list[str]) -> Outcome:
    """The outcome of computing these nodes in floats, with what that costs."""
    before = model.graph.weight_bytes
    after = edited.model.graph.weight_bytes
    ops = tally(node.op for node in replaced)
    summary = f"{ops} -> floats; the weights take {_megabytes(after)} instead of {_megabytes(before)}"
    caveats = edited.caveats | Caveats(costs=(Cost(Burden.SLOWER, _SLOWER),))
    if after > _MUCH_LARGER * before > 0:
        growth = f"--dequantize makes the weights {after / before:.1f} times as large."
        caveats |= Caveats(costs=(Cost(Burden.LARGER, growth),))
    return Outcome(edited.model, summary, (*declined, *edited.warnings), caveats=caveats)


def _weights_beside(model: Model, refused: set[Node]) -> set[Node]:
    """Quantized weights help only beside quantized activations, and alone they make some builders fail."""
    constants = model.graph.all_constants()
    index = model.graph.index
    weights = {
        node.result: node
        for node in model.graph.all_nodes()
        if node.kind == "DequantizeLinear" and node.inputs[0] in constants
    }
    activations = (node for node in refused if node.kind == "DequantizeLinear" and node.result not in weights)
    readers = (reader for node in activations for reader in index.readers(node.result))
    return {weights[name] for reader in readers for name in reader.inputs if name in weights}


def _megabytes(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e5 else f"{count / 1e3:.1f} kB"


class _Floats:
    """Each quantized tensor is replaced by its levels. The integers stay only where another operator reads them."""

    def __init__(self, g: Editor, storage: Storage, chosen: set[Node], declined: list[str]) -> None:
        self._g = g
        self._storage = storage
        self._chosen = chosen
        self._declined = declined
        self._levels: dict[str, Value] = {}
        # For a tensor with one constant zero point: that, and the levels' distances from it.
        self._distances: dict[str, tuple[float, Value]] = {}

    def rewrite(self) -> Outputs | None:
        node = self._g.node
        try:
            if node in self._chosen:
                return self._spelled_out(node)
            if any(name in self._levels for name in node.inputs):
                return self._on_levels(node)
        except Declined as declined:
            if declined.reason:
                self._declined.append(f"--dequantize leaves {node.op} {node.label!r} as it is: {declined.reason}.")
        return None

    def _spelled_out(self, node: Node) -> Outputs:
        if node.kind in PACKED_WEIGHTS:
            return PACKED_WEIGHTS[node.kind](self._g, self._storage)
        if node.op == "QuantizeLinear":
            return [self._quantize()]
        if node.op == "DequantizeLinear":
            return [self._dequantize()]
        if node.op == "DynamicQuantizeLinear":
            levels, scale, zero_point = dynamic_levels(self._g, self._g.value(node.inputs[0]))
            return [self._result(0, levels), scale, self._result(2, zero_point)]
        total = self._convolve() if node.op == "ConvInteger" else self._multiply()
        if (cast := self._g.producer(total)) and cast.node.op == "Cast":
            self._levels[node.result] = self._g.value(cast.node.inputs[0])
        return [total]

    def _on_levels(self, node: Node) -> Outputs | None:
        g = self._g
        x = g.value(node.inputs[0])
        if node.kind == "Cast" and g.result().dtype in dtypes.FLOATS:
            return [self.levels(x).cast(g.result().dtype)]
        if node.kind in _READERS:
            return g.again(node, [self.levels(x)])
        if is_mover(node) and g.result().dtype != dtypes.INT32:
            return [self._result(index, self.levels(g.result(index))) for index in range(len(node.outputs))]
        return None

    def _result(self, index: int, levels: Value) -> Value | None:
        if not self._g.wants(index):
            return None
        result = self._g.result(index)
        self._levels[result.name] = levels
        return levels.cast(result.dtype)

    def levels(self, x: Value) -> Value:
        g = self._g
        if x.name in self._levels:
            return self._levels[x.name]
        if x.known is not None:
            self._levels[x.name] = self._storage.centred(x.known)
            return self._levels[x.name]
        producer = g.producer(x)
        if producer is None or not is_mover(producer.node) or x.dtype == dtypes.INT32:
            return x.cast(FLOAT)
        for name, levels in zip(producer.node.outputs, moved(g, producer.node, self.levels), strict=True):
            self._levels[name] = whole_part(levels) if interpolates(producer.node) else levels
        return self._levels[x.name]

    def _centred(self, x: Value, zero_point: Value | None, axis: int, block_size: int = 0) -> Value:
        g = self._g
        if (offsets := _constant_offsets(x, zero_point, axis, block_size)) is not None:
            return self._storage.centred(np.asarray(x.known), offsets)
        if x.name in self._distances and self._distances[x.name][0] == _single_number(zero_point):
            return self._distances[x.name][1]
        return centred(g, self.levels(x), self.levels(zero_point) if zero_point else None, axis, block_size)

    def _quantize(self) -> Value | None:
        g = self._g
        x, scale, zero_point = padded_inputs(g.inputs, 3)
        assert x and scale
        axis = g.operands.get("axis", 1)
        block_size = g.operands.get("block_size", 0)
        dtype = g.result().dtype
        offset = _single_number(zero_point)
        if offset is None:
            assert zero_point
            return self._result(0, quantized_levels(g, x, scale, self.levels(zero_point), dtype, axis, block_size))
        low, high = level_range(dtype)
        state_range(g, scale)
        steps = g.Round(x.cast(FLOAT) / spread(g, x, scale.cast(FLOAT), axis, block_size))
        distances = g.Clip(steps, low - offset, high - offset)
        self._distances[g.node.result] = offset, distances
        return self._result(0, distances + offset)

    def _dequantize(self) -> Value:
        g = self._g
        x, scale, zero_point = padded_inputs(g.inputs, 3)
        assert x and scale
        axis = g.operands.get("axis", 1)
        block_size = g.operands.get("block_size", 0)
        dtype = g.result().dtype
        offsets = _constant_offsets(x, zero_point, axis, block_size)
        if x.known is not None and scale.known is not None and offsets is not None:
            factors = broadcast_parameter(scale.known, x.known.shape, axis, block_size)
            if not block_size:
                return self._storage.scaled(x.known, offsets, factors, dtype)
            return g.weights(np.asarray((x.known.astype(np.float32) - offsets) * factors, dtypes.to_numpy(dtype)))
        distances = self._centred(x, zero_point, axis, block_size)
        return (distances * spread(g, x, widened(scale), axis, block_size)).cast(dtype)

    def _multiply(self) -> Value:
        a, b, a_zero_point, b_zero_point = padded_inputs(self._g.inputs, 4)
        assert a and b
        left, right = self._centred(a, a_zero_point, -2), self._centred(b, b_zero_point, -1)
        return whole_product(self._g, left, right, _magnitudes(b, b_zero_point, -1))

    def _convolve(self) -> Value:
        g = self._g
        x, w, x_zero_point, w_zero_point = padded_inputs(g.inputs, 4)
        assert x and w
        require(0 not in w.sizes, "it has no weights")
        data = self._centred(x, x_zero_point, 1)
        kernel = self._centred(w, w_zero_point, 0)
        if (sizes := _magnitudes(w, w_zero_point, 0)) is None:
            sizes = np.full(w.sizes, BYTE_SPAN)
        stretches = exact_stretches(sizes.reshape(w.size(0), w.size(1), -1).sum(axis=2).T * BYTE_SPAN)
        applies(stretches)
        firsts = np.arange(g.operands.get("group"))[:, None] * w.size(1)

        def convolve_channels(start: int, end: int) -> Value:
            part = data if len(stretches) == 1 else g.Gather(data, (firsts + np.arange(start, end)).ravel(), axis=1)
            return g.Conv(part, take(g, kernel, 1, start, end), **g.node.attrs)

        return summed_in_stretches(stretches, convolve_channels)


def _single_number(zero_point: Value | None) -> float | None:
    """The zero point, if it is one constant for the whole tensor."""
    if zero_point is None:
        return 0.0
    if zero_point.known is None:
        return None
    values = np.unique(zero_point.known.astype(np.float32))
    return float(values[0]) if values.size == 1 else None


def _constant_offsets(x: Value, zero_point: Value | None, axis: int, block_size: int = 0) -> Array | None:
    """The zero point, shaped to broadcast against x, if both are constants."""
    if x.known is None or (zero_point and zero_point.known is None):
        return None
    known = np.asarray(zero_point.known if zero_point else 0).astype(np.float32)
    return broadcast_parameter(known, x.known.shape, axis, block_size)


def _magnitudes(x: Value, zero_point: Value | None, axis: int) -> Array | None:
    offsets = _constant_offsets(x, zero_point, axis)
    return None if offsets is None else np.abs(np.asarray(x.known).astype(np.float32) - offsets)
