"""The types and shapes of the results of onnxruntime's own operators, for which ONNX has no inference."""

from __future__ import annotations

from onnxfix._graph import dtypes, symbolic
from onnxfix._graph.facts import UNKNOWN, Fact
from onnxfix._graph.op_classes import operators
from onnxfix._graph.operands import Operands
from onnxfix._graph.symbolic import Dim

_LIKE_FIRST_INPUT = operators("BiasGelu FastGelu Gelu QuickGelu RotaryEmbedding SimplifiedLayerNormalization")
_SKIP_NORMS = operators("SkipLayerNormalization SkipSimplifiedLayerNormalization")


def contrib_results(node: Operands) -> list[Fact]:
    """As many of the first results as are known."""
    op, x = node.node.op, node.input(0)
    like_x = Fact(x.dtype, x.shape)
    if op in _LIKE_FIRST_INPUT:
        return [like_x]
    if op in _SKIP_NORMS:
        return [like_x, UNKNOWN, UNKNOWN, like_x]
    if node.node.domain != "com.microsoft" or not x.shape:
        return []
    if op == "MatMulNBits":
        return [Fact(x.dtype, (*x.shape[:-1], _count(node, "N")))]
    if op == "GatherBlockQuantized":
        return _gathered(node)
    if op == "GroupQueryAttention" and (width := head_width(node)):
        cache = Fact(node.input(3).dtype or x.dtype, (x.shape[0], _count(node, "kv_num_heads"), None, width))
        return [Fact(x.dtype, (*x.shape[:2], symbolic.product([width, _count(node, "num_heads")]))), cache, cache]
    return []


def head_width(attention: Operands) -> Dim:
    """Of a GroupQueryAttention, whose first input may hold the keys and values too."""
    shape, heads, shared = attention.input(0).shape, _count(attention, "num_heads"), _count(attention, "kv_num_heads")
    if not (shape and len(shape) == 3 and heads and shared):
        return None
    is_packed = not any(attention.node.inputs[1:2])
    return symbolic.quotient(shape[2], heads + 2 * shared if is_packed else heads)


def _count(node: Operands, name: str, default: int | None = None) -> int | None:
    value = node.node.attrs.get(name, default)
    return value if isinstance(value, int) and value > 0 else None


def _gathered(node: Operands) -> list[Fact]:
    table, indices, bits = node.input(0), node.input(1).shape, _count(node, "bits", 4)
    if not table.shape or indices is None or not bits or node.node.attrs.get("gather_axis", 0) != 0:
        return []
    row = list(table.shape[1:])
    if table.dtype == dtypes.UINT8 and row:
        row[-1] = symbolic.product([row[-1], 8 // bits])
    return [Fact(node.input(2).dtype, (*indices, *row))]
