"""Weights that are packed in blocks stay packed, behind a DequantizeLinear, for a target that reads that."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from onnxfix._toolkit.graph import Array, Model, Node, dtypes
from onnxfix._toolkit.passes import Context, Editor, Outcome, Rewriter, tally
from onnxfix._toolkit.rules import Condition, Outputs, Value, require

from ..idioms import dims, reshape
from ..lower.contrib.fused import MS
from .blocks import Blocks
from .experts import quantized_mixture
from .packed import gathered_blocks, multiplied_blocks, tied_to

NAME = "blocked-weights"
_BLOCKED_OPSET = 21
_PRODUCT = f"{MS}MatMulNBits"
_LOOKUP = f"{MS}GatherBlockQuantized"
_EXPERTS = f"{MS}QMoE"
# By the number of bits.
_SIGNED = {4: dtypes.INT4, 8: dtypes.INT8}
_UNSIGNED = {4: dtypes.UINT4, 8: dtypes.UINT8}


def restate_as_blocked(model: Model, context: Context) -> Outcome | None:
    """Give MatMulNBits, GatherBlockQuantized and QMoE a blocked DequantizeLinear, which keeps the weights small."""
    opset = max(model.opset, _BLOCKED_OPSET)
    newest = context.options.opset or context.target.max_opset
    if not context.target.blocked_weights or newest < _BLOCKED_OPSET:
        return None
    objects = context.objector(model)
    refused = {node for node in model.graph.all_nodes() if node.kind in (_PRODUCT, _LOOKUP, _EXPERTS) and objects(node)}
    chosen = {node for node in refused | tied_to(model, refused) if not context.is_undone(NAME, node.result)}
    old = {node.result for node in model.graph.all_nodes()}
    for is_plain in (False, True) if chosen else ():
        rewriter = Rewriter(model, context.bounds(model))
        for g in rewriter.editors():
            g.walk(_Dequantizer(g, chosen, is_plain).rewrite)
        edited = rewriter.finish([opset])
        if edited is None:
            return None
        new = (node for node in edited.model.graph.all_nodes() if node.result not in old)
        if not any(map(context.objector(edited.model), (node for node in new if node.op == "DequantizeLinear"))):
            summary = f"{tally(node.op for node in edited.replaced)} -> DequantizeLinear in blocks, at opset {opset}"
            return Outcome(edited.model, summary, edited.warnings, caveats=edited.caveats)
    return None


class _Dequantizer:
    """Rewrites the packed operators of one graph. A table that is also a matrix is dequantized once.

    The plain form has positive scales and no zero point. What those would add to each block is added afterwards.
    """

    def __init__(self, g: Editor, chosen: set[Node], is_plain: bool) -> None:
        self._g = g
        self._chosen = chosen
        self._is_plain = is_plain
        self._matrices: dict[Hashable, tuple[Value, Value | None]] = {}

    def rewrite(self) -> Outputs | None:
        node = self._g.node
        if node not in self._chosen:
            return None
        if node.kind == _EXPERTS:
            return [quantized_mixture(self._g, self._product)]
        if node.kind == _LOOKUP:
            return [self._lookup()]
        blocks, x, bias = multiplied_blocks(self._g)
        y = self._product(x, blocks)
        return [y + bias if bias else y]

    def _product(self, x: Value, blocks: Blocks) -> Value:
        g = self._g
        matrix, offsets = self._matrix(blocks)
        y = x @ g.Transpose(matrix)
        if offsets:
            g.exact_for(Condition.FINITE)
            sums = g.ReduceSum(reshape(g, x, *dims(g, x)[:-1], offsets.size(1), blocks.size), [x.rank], keepdims=0)
            y = y + sums @ g.Transpose(offsets)
        return y

    def _lookup(self) -> Value:
        g = self._g
        blocks, indices = gathered_blocks(g)
        require(blocks.codes.ndim == 2 and blocks.axis == 1 and g.node.attrs.get("gather_axis", 0) == 0, "")
        matrix, offsets = self._matrix(blocks)
        rows = g.Gather(matrix, indices, axis=0)
        if not offsets:
            return rows
        block_of = g.const(np.arange(blocks.codes.shape[1]) // blocks.size)
        return rows + g.Gather(g.Gather(offsets, indices, axis=0), block_of, axis=indices.rank)

    def _matrix(self, blocks: Blocks) -> tuple[Value, Value | None]:
        """The dequantized rows, and what is still to be added to each of their blocks."""
        require(blocks.bits in _SIGNED and blocks.groups is None, "")
        if blocks.key not in self._matrices:
            self._matrices[blocks.key] = self._dequantized(blocks)
        return self._matrices[blocks.key]

    def _dequantized(self, blocks: Blocks) -> tuple[Value, Value | None]:
        g = self._g
        middle = 1 << (blocks.bits - 1)
        codes, scales = blocks.codes.astype(np.int16) - middle, blocks.scales
        # The weights are (codes + shifts) * scales.
        shifts = middle - np.broadcast_to(blocks.zero_points, scales.shape).astype(np.float32)
        options = {"axis": 1, "block_size": blocks.size}
        if not self._is_plain and shifts.any() and np.array_equal(shifts, np.round(shifts)):
            require(((-middle < shifts) & (shifts <= middle)).all(), "")
            stored = (_stored(g, array, _UNSIGNED[blocks.bits]) for array in (blocks.codes, middle - shifts))
            return g.DequantizeLinear(next(stored), g.weights(scales), next(stored), **options), None
        if self._is_plain:
            # -1 - c is in range wherever c is, which -c is not.
            codes = np.where(blocks.spread(scales < 0), -1 - codes, codes) * blocks.spread(scales != 0)
            shifts = np.where(scales < 0, 1 - shifts, shifts) * (scales != 0)
            scales = np.where(scales == 0, 1, np.abs(scales)).astype(scales.dtype)
        matrix = g.DequantizeLinear(_stored(g, codes, _SIGNED[blocks.bits]), g.weights(scales), **options)
        require(not shifts.any() or codes.shape[1] % blocks.size == 0, "")
        return matrix, g.weights((shifts * scales).astype(scales.dtype)) if shifts.any() else None


def _stored(g: Editor, array: Array, dtype: int) -> Value:
    return g.weights(array.astype(np.int16).astype(dtypes.to_numpy(dtype)))
