"""The types and shapes of the results of onnxruntime's own operators, for which ONNX has no inference."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from onnxfix._graph import dtypes, schemas, symbolic
from onnxfix._graph.facts import UNKNOWN, Fact
from onnxfix._graph.ir import Node
from onnxfix._graph.op_classes import operators
from onnxfix._graph.operands import Operands
from onnxfix._graph.symbolic import Dim, Shape

_LIKE_FIRST_INPUT = operators(
    """BiasAdd BiasGelu FastGelu GatedAdd GatedRMSNorm Gelu GroupNorm MoE MRotaryEmbedding QLinearLeakyRelu
    QLinearSigmoid QLinearSoftmax QMoE QuickGelu RotaryEmbedding"""
)
_SKIP_NORMS = operators("SkipLayerNormalization SkipSimplifiedLayerNormalization")


def contrib_results(node: Operands) -> list[Fact]:
    """As many of the first results as are known."""
    op = node.node.op
    like_x = _like_input(node, 0)
    if node.node.domain != "com.microsoft":
        return [like_x] if node.node.kind == "SimplifiedLayerNormalization" else []
    if op in _LIKE_FIRST_INPUT:
        return [like_x]
    if op in _SKIP_NORMS:
        return [like_x, UNKNOWN, UNKNOWN, like_x]
    if op in ("LinearAttentionGate", "SkipGroupNorm"):
        return [like_x, like_x]
    results = _BY_SIZES[op](node) if op in _BY_SIZES else []
    # Without a shape, what the file declares is worth more.
    return results if results and results[0].shape is not None else []


def cache_width(attention: Operands) -> Dim:
    """Of a GroupQueryAttention, whose cache may hold two numbers in a byte."""
    return symbolic.quotient(_head_width(attention), 2 if attention.get("kv_cache_bit_width") == 4 else 1)


def _head_width(attention: Operands) -> Dim:
    """The first input may hold the keys and values too."""
    shape, heads, shared = attention.input(0).shape, _count(attention, "num_heads"), _count(attention, "kv_num_heads")
    if not (shape and len(shape) == 3 and heads and shared):
        return None
    is_packed = not any(attention.node.inputs[1:2])
    return symbolic.quotient(shape[2], heads + 2 * shared if is_packed else heads)


def _count(node: Operands, name: str, default: int | None = None) -> int | None:
    value = node.node.attrs.get(name, default)
    return value if isinstance(value, int) and value > 0 else None


def _size(node: Operands, index: int, axis: int) -> Dim:
    shape = node.input(index).shape or ()
    return shape[axis] if -len(shape) <= axis < len(shape) else None


def _like_input(node: Operands, index: int) -> Fact:
    return Fact(node.input(index).dtype, node.input(index).shape)


def _with_width(x: Fact, width: Dim) -> Fact:
    return Fact(x.dtype, (*x.shape[:-1], width) if x.shape else None)


def _shape_of(op: str, shapes: list[Shape | None], **attrs: Any) -> Shape | None:
    """What ONNX infers for its own operator, on floats of these shapes."""
    from onnxfix._graph.inference import Facts  # It imports this module.

    facts = Facts({f"x{index}": Fact(dtypes.FLOAT, shape) for index, shape in enumerate(shapes)})
    schema = schemas.find(op, schemas.RULE_OPSET)
    known = {name: value for name, value in attrs.items() if schema and name in schema.attribute_types}
    facts.add(Node(op, tuple(facts), ("y",), known, schemas.RULE_OPSET))
    shape = facts["y"].shape
    if shape is None:
        return None
    # A size that only this inference has named means nothing outside it.
    given = {size for each in shapes for size in each or ()}
    return tuple(size if isinstance(size, int) or size in given else None for size in shape)


def _like(op: str, *positions: int, typed_like: int = 0) -> Callable[[Operands], list[Fact]]:
    """For an operator that is ONNX's `op` on the inputs at these positions, but for the values."""

    def results(node: Operands) -> list[Fact]:
        attrs = node.node.attrs
        if attrs.get("channels_last"):
            return []
        return [Fact(node.input(typed_like).dtype, _shape_of(op, [node.input(i).shape for i in positions], **attrs))]

    return results


def _fused_product(node: Operands) -> list[Fact]:
    shapes = []
    for index, side in enumerate("AB"):
        shape = node.input(index).shape
        if shape and len(shape) > 1 and node.get(f"transBatch{side}"):
            shape = (*shape[1:-1], shape[0], shape[-1])
        if shape and len(shape) > 1 and node.get(f"trans{side}"):
            shape = (*shape[:-2], shape[-1], shape[-2])
        shapes.append(shape)
    return [Fact(node.input(0).dtype, _shape_of("MatMul", shapes))]


def _joined(node: Operands) -> list[Fact]:
    parts = [node.input(index).shape for index in range(2, len(node.node.inputs), 3)]
    return [Fact(node.input(1).dtype, _shape_of("Concat", parts, **node.node.attrs))]


def _gathered(node: Operands) -> list[Fact]:
    table, indices, bits = node.input(0), node.input(1).shape, _count(node, "bits", 4)
    if not table.shape or indices is None or not bits or node.node.attrs.get("gather_axis", 0) != 0:
        return []
    row = list(table.shape[1:])
    if table.dtype == dtypes.UINT8 and row:
        row[-1] = symbolic.product([row[-1], 8 // bits])
    return [Fact(node.input(2).dtype, (*indices, *row))]


def _embedded(node: Operands) -> list[Fact]:
    tokens = Fact(node.input(2).dtype, (_size(node, 0, 0), _size(node, 0, 1), _size(node, 2, 1)))
    return [tokens, Fact(dtypes.INT32, (_size(node, 0, 0),)), tokens]


def _self_attended(node: Operands) -> list[Fact]:
    widths = node.get("qkv_hidden_sizes")
    width = widths[-1] if isinstance(widths, tuple) and widths else symbolic.quotient(_size(node, 1, 1), 3)
    heads = _count(node, "num_heads")
    cache = (2, _size(node, 0, 0), heads, None, symbolic.quotient(width, heads))
    return [_with_width(node.input(0), width), Fact(node.input(0).dtype, cache)]


def _attended(node: Operands) -> list[Fact]:
    """Of MultiHeadAttention. The values are in the last of the first three inputs that is given."""
    x, heads = node.input(0), _count(node, "num_heads")
    last = max((index for index, name in enumerate(node.node.inputs[:3]) if name), default=0)
    is_packed = node.node.op == "PackedMultiHeadAttention"
    if (rank := node.input(last).rank) is None:
        return []
    width = symbolic.product([heads, _size(node, last, -1)]) if rank > 3 else _size(node, last, -1)
    tokens = (_size(node, 0, 0),) if is_packed else (_size(node, 0, 0), _size(node, 0, 1))
    cache = Fact(x.dtype, (_size(node, 0, 0), heads, None, None))
    return [Fact(x.dtype, (*tokens, width)), cache, cache]


def _grouped(node: Operands) -> list[Fact]:
    x, width = node.input(0), _head_width(node)
    if not width:
        return []
    length = _size(node, 3, 2) if node.get("sliding_window_cache") else None
    cache = Fact(
        node.input(3).dtype or x.dtype, (_size(node, 0, 0), _count(node, "kv_num_heads"), length, cache_width(node))
    )
    return [_with_width(x, symbolic.product([width, _count(node, "num_heads")])), cache, cache]


def _recurred(node: Operands) -> list[Fact]:
    queries, states = _count(node, "q_num_heads") or 1, _count(node, "kv_num_heads") or 1
    width = symbolic.product([_size(node, 2, 2), max(queries // states, 1)])
    return [_with_width(node.input(0), width), _like_input(node, 3)]


def _without_padding(node: Operands) -> list[Fact]:
    batch = _size(node, 0, 0)
    counts = ((batch, _size(node, 0, 1)), (symbolic.total([batch, 1]),), (1,))
    return [Fact(node.input(0).dtype, (None, _size(node, 0, 2))), *(Fact(dtypes.INT32, shape) for shape in counts)]


_BY_SIZES: dict[str, Callable[[Operands], list[Fact]]] = {
    "Attention": _self_attended,
    "CausalConvWithState": lambda node: [_like_input(node, 0), _like_input(node, 3)],
    "DynamicQuantizeMatMul": _like("MatMul", 0, 1),
    "EmbedLayerNormalization": _embedded,
    "FusedConv": _like("Conv", 0, 1),
    "FusedGemm": _like("Gemm", 0, 1),
    "FusedMatMul": _fused_product,
    "GatedDeltaNet": lambda node: [_like_input(node, 2), _like_input(node, 6)],
    "GatherBlockQuantized": _gathered,
    "GroupQueryAttention": _grouped,
    "LinearAttention": _recurred,
    "MatMulIntegerToFloat": _like("MatMul", 0, 1, typed_like=2),
    "MatMulNBits": lambda node: [_with_width(node.input(0), _count(node, "N"))],
    "MultiHeadAttention": _attended,
    "PackedAttention": _self_attended,
    "PackedMultiHeadAttention": _attended,
    "QLinearAdd": _like("Add", 0, 3),
    "QLinearConcat": _joined,
    "QLinearGlobalAveragePool": _like("GlobalAveragePool", 0),
    "QLinearMul": _like("Mul", 0, 3),
    "RemovePadding": _without_padding,
    "RestorePadding": lambda node: [
        Fact(node.input(0).dtype, (_size(node, 1, 0), _size(node, 1, 1), _size(node, 0, 1)))
    ],
}
