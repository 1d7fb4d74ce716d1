"""How many multiply-adds each product of tensors takes, by the textbook's count."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from onnxfix._graph.ir import Node

Sizes = Sequence[int]
# Gives the sizes of a node's input by its position, or of its first result for None.
SizesOf = Callable[[int | None], Sizes]


def _convolution(weight: int) -> Callable[[Node, SizesOf], int]:
    return lambda node, sizes: math.prod(sizes(None)) * math.prod(sizes(weight)[1:])


def _transposed_convolution(node: Node, sizes: SizesOf) -> int:
    return math.prod(sizes(0)) * math.prod(sizes(1)[1:])


def _matrix_product(node: Node, sizes: SizesOf) -> int:
    return math.prod(sizes(None)) * sizes(0)[-2 if node.attrs.get("transA") else -1]


def _einsum(node: Node, sizes: SizesOf) -> int:
    lengths: dict[str, int] = {}
    stacks = 1
    for position, term in enumerate(node.attrs["equation"].replace(" ", "").partition("->")[0].split(",")):
        shape = sizes(position)
        front, _, back = term.partition("...")
        end = len(shape) - len(back)
        for letter, size in zip(front + back, (*shape[: len(front)], *shape[end:]), strict=False):
            lengths[letter] = max(size, lengths.get(letter, 0))
        stacks = max(stacks, math.prod(shape[len(front) : end]))
    return stacks * math.prod(lengths.values()) * (len(node.inputs) - 1)


def _recurrent(node: Node, sizes: SizesOf) -> int:
    return math.prod(sizes(0)[:2]) * (math.prod(sizes(1)) + math.prod(sizes(2)))


def _attending(past: int) -> Callable[[Node, SizesOf], int]:
    """For queries, keys and values as the first inputs. The length is the last axis but one, with or without heads."""

    def count(node: Node, sizes: SizesOf) -> int:
        keys = sizes(1 if node.inputs[1] else 0)[-2] + (sizes(past)[-2] if any(node.inputs[past : past + 1]) else 0)
        return 2 * math.prod(sizes(None)) * keys

    return count


def _self_attention(node: Node, sizes: SizesOf) -> int:
    return math.prod(sizes(0)) * sizes(1)[-1] + 2 * math.prod(sizes(None)) * sizes(0)[-2]


def _for_each(kinds: str, count: Callable[[Node, SizesOf], int]) -> dict[str, Callable[[Node, SizesOf], int]]:
    return dict.fromkeys(kinds.replace("ms.", "com.microsoft.").split(), count)


COUNTS = {
    **_for_each("Conv ConvInteger DeformConv ms.FusedConv ms.NhwcConv", _convolution(1)),
    **_for_each("QLinearConv ms.QLinearConv", _convolution(3)),
    **_for_each("ConvTranspose", _transposed_convolution),
    **_for_each("Gemm MatMul MatMulInteger QLinearMatMul ms.FusedGemm ms.FusedMatMul ms.QGemm", _matrix_product),
    **_for_each("ms.DynamicQuantizeMatMul ms.MatMulBnb4 ms.MatMulIntegerToFloat ms.MatMulNBits", _matrix_product),
    **_for_each("Einsum", _einsum),
    **_for_each("GRU LSTM RNN ms.DynamicQuantizeLSTM", _recurrent),
    **_for_each("Attention", _attending(4)),
    **_for_each("ms.GroupQueryAttention", _attending(3)),
    **_for_each("ms.MultiHeadAttention", _attending(6)),
    **_for_each("ms.Attention ms.QAttention", _self_attention),
}
