"""Predicates that QNN's restrictions need, and that a `when` cannot state."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

from onnxfix._graph import dtypes
from onnxfix._graph.index import GraphIndex
from onnxfix._graph.ir import Node
from onnxfix._graph.op_classes import BROADCASTING, REARRANGE, RESHAPES, SUMS_OF_PRODUCTS
from onnxfix._graph.operands import Operands
from onnxfix._graph.patterns import Pattern
from onnxfix._targets.predicates.registry import predicate
from onnxfix._targets.subject import Subject

_PRODUCT = "(Gemm | MatMul)(rows := (Flatten | Reshape)(x, ...), constant(w), ...)"
_BETWEEN_RESHAPES = Pattern.parse(f"_({_PRODUCT} | Add({_PRODUCT}, constant(_)), ...)")
_PADDED = Pattern.parse("_(Pad(..., mode='constant'), ...)")
_FROM_THE_FRONT = Pattern.parse("Add(i, Mul(Cast(Less(i, 0)), constant(_)))")
# A matrix of no more rows is broadcast correctly.
_TILE_ROWS = 8
# The shortest row that was seen to be dilated correctly.
_LONG_ROW = 30
_ARITHMETIC = frozenset({"Add", "Div", "Mul", "Sub"})
# With constants, a runtime folds these into the product before them.
_FOLDED = RESHAPES | _ARITHMETIC | {"BatchNormalization"}
# A runtime merges these into the quantizer behind them.
_CLIPS = ("Clip", "Relu")
_NEVER_NEGATIVE = frozenset({"Abs", "ArgMax", "ArgMin", "NonMaxSuppression", "NonZero", "Relu"})


def _before_reshapes(node: Subject) -> str:
    """The first input, or what Reshapes make it of. A runtime fuses across those."""
    return node.index.source(node.node.inputs[0], RESHAPES)


def _pads(node: Subject, count: int) -> Sequence[int]:
    """Those of a window with `count` axes, and of a Pad with a constant that a runtime merges into it."""
    pads = node.get("pads") or [0] * 2 * count
    for match in node.matches(_PADDED):
        more = Operands(match.nodes[-1], node.facts).get("pads") or ()
        if len(more) == len(pads) + 4:
            pads = list(map(operator.add, pads, [*more[2 : count + 2], *more[count + 4 :]]))
    return list(pads)


@predicate(is_fused=True)
def pads_a_short_dilated_row(node: Subject) -> bool:
    """A dilated Conv pads a single row of fewer than 30 elements, by itself or with a Pad in front."""
    sizes = (node.input(0).static_shape or ())[2:]
    length = (node.output().static_shape or (0,))[-1]
    is_short_row = math.prod(sizes[:-1]) == 1 and length < _LONG_ROW
    return is_short_row and max(node.get("dilations") or [1]) > 1 and any(_pads(node, len(sizes)))


@predicate(is_fused=True)
def pads_off_centre(node: Subject) -> bool:
    """A window of a Conv lies wholly in the padding, or an AveragePool pads unevenly or by half its window.

    A Pad with a constant in front of the node counts as its own padding.
    """
    kernel = node.get("kernel_shape") or (node.input(1).static_shape or ())[2:]
    count = len(kernel)
    pads = _pads(node, count)
    axes = list(zip(kernel, node.get("dilations") or [1] * count, pads, pads[count:], strict=False))
    if node.node.op == "AveragePool":
        return any(before != after or 2 * before >= size for size, _, before, after in axes)
    return max(kernel, default=1) > 1 and any(max(ends) > (size - 1) * step for size, step, *ends in axes)


@predicate(is_fused=True)
def unflattens_a_square_product(node: Subject) -> bool:
    """The input is a product of a square weight and of rows that were merged from several axes."""
    for match in node.matches(_BETWEEN_RESHAPES):
        x, rows, w = (node.facts[match.tensors[name]].shape or (0,) for name in ("x", "rows", "w"))
        if len(rows) == 2 and x[-1] != rows[-1] and w[0] == w[-1]:
            return True
    return False


@predicate(is_fused=True)
def activates_a_product(node: Subject) -> bool:
    """Only reshapes and arithmetic with constants lie between a Conv, Gemm or MatMul and this node."""
    producer = node.index.producer(node.node.inputs[0])
    while producer and producer.kind in _FOLDED:
        computed = [name for name in producer.inputs if name and not node.facts[name].stored]
        producer = node.index.producer(computed[0]) if len(computed) == 1 else None
    return producer is not None and producer.kind in ("Conv", "Gemm", "MatMul")


@predicate(is_fused=True)
def follows_a_broadcast_matrix(node: Subject) -> bool:
    """Arithmetic leads to the first input from one matrix that is broadcast over a stack, as positions over a batch."""
    first = _before_reshapes(node)
    shape = node.facts[first].static_shape or ()
    pending = [first] if math.prod(shape[:-2]) > 1 and shape[-2] > _TILE_ROWS else []
    seen = set()
    while pending:
        seen.add(name := pending.pop())
        own = node.facts[name].static_shape or ()
        producer = node.index.producer(name)
        if own != shape and own[-2:] == shape[-2:]:
            return True
        if own == shape and producer and producer.kind in _ARITHMETIC:
            # A chain goes on only through sums and products, and so ends at a normalization that is spelled out.
            goes_on = producer.kind in ("Add", "Mul")
            pending += {each for each in producer.inputs if goes_on or node.facts[each].static_shape != shape} - seen
    return False


@predicate(is_fused=True)
def follows_a_lossy_cast(node: Subject) -> bool:
    """Reshapes aside, the input is a Cast of floats to integers, or of integers to truth values and now back."""
    cast = node.index.producer(_before_reshapes(node))
    if cast is None or cast.kind != "Cast":
        return False
    first = node.facts[cast.inputs[0]].dtype
    if node.input(0).dtype == dtypes.BOOL:
        return {first, node.output().dtype} <= dtypes.INTEGERS
    return first in dtypes.FLOATS and node.input(0).dtype in dtypes.INTEGERS


@predicate()
def requantizes_between_floats(node: Subject) -> bool:
    """A QuantizeLinear is undone at once, and neither the node before that pair nor all behind it are quantized.

    It also holds where another QuantizeLinear reads the result.
    """
    index = node.index
    quantizer = index.producer(node.node.inputs[0])
    if quantizer is None or quantizer.op != "QuantizeLinear":
        return False
    if any(reader.op == "QuantizeLinear" for reader in index.readers(node.node.result)):
        return True
    source = index.producer(quantizer.inputs[0])
    if source and source.kind in _CLIPS and not _reads_quantized(source, index):
        source = index.producer(source.inputs[0])
    if source and _reads_quantized(source, index):
        return False
    readers = index.readers(node.node.result)
    return not all(_reads_quantized(each, index) and _is_quantized_next(each, index) for each in readers)


def _reads_quantized(node: Node, index: GraphIndex) -> bool:
    data = node.inputs[: 2 if node.kind in BROADCASTING | SUMS_OF_PRODUCTS else 1]
    return all(each and each.op == "DequantizeLinear" for each in map(index.producer, data))


def _is_quantized_next(node: Node, index: GraphIndex) -> bool:
    readers = index.readers(node.result)
    return bool(readers) and all(
        each.op == "QuantizeLinear" or (each.kind in _CLIPS and _is_quantized_next(each, index)) for each in readers
    )


@predicate()
def computed_indices_may_be_negative(node: Subject) -> bool:
    """The second input is no constant, and not a copy of positions or of anything else that is never negative."""
    pending = [] if node.input(1).stored else [node.node.inputs[1]]
    seen = set()
    while pending:
        seen.add(name := pending.pop())
        producer = node.index.producer(name)
        if tensor := node.facts[name].tensor:
            if (tensor.array < 0).any():
                return True
        elif producer is None:
            return True
        elif producer.kind in REARRANGE or producer.kind in ("Cast", "Concat"):
            pending += set(producer.inputs if producer.kind == "Concat" else producer.inputs[:1]) - seen
        elif not (
            producer.kind in _NEVER_NEGATIVE
            or (producer.kind == "TopK" and name != producer.outputs[0])
            or any(_FROM_THE_FRONT.matches(producer, node.facts, node.index.producer))
        ):
            return True
    return False
