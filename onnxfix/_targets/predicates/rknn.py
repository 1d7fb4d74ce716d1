"""Predicates that RKNN's restrictions need, and that a `when` cannot state."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from onnxfix._graph.op_classes import RESHAPES
from onnxfix._targets.predicates.registry import predicate
from onnxfix._targets.predicates.wiring import source_of
from onnxfix._targets.subject import Subject

# The toolkit moves or merges these before it looks for an attention.
_MOVES = RESHAPES | {"Neg", "Transpose"}
_SCALES = frozenset({"Div", "Mul"})


class _Attention(NamedTuple):
    """The nodes that lead up to an attention's second product."""

    scores: Subject
    # Whether a scale or a mask lies between the scores and their Softmax.
    is_adjusted: bool


def _attentions(node: Subject) -> Iterator[_Attention]:
    for name in node.node.inputs:
        softmax = source_of(node, name, _MOVES | _SCALES)
        if softmax and softmax.node.kind == "Softmax" and softmax.output().rank == 4:
            yield from _scores(node, softmax.node.inputs[0], False)


def _scores(node: Subject, name: str, is_adjusted: bool) -> Iterator[_Attention]:
    source = source_of(node, name, _MOVES)
    if source and source.node.kind == "MatMul":
        yield _Attention(source, is_adjusted)
    elif source and (source.node.kind in _SCALES or (source.node.kind == "Add" and not is_adjusted)):
        for each in source.node.inputs:
            if node.facts[each].shape == source.output().shape:
                yield from _scores(node, each, True)


def _is_folded(node: Subject, name: str) -> bool:
    source = source_of(node, name, _MOVES | _SCALES | {"Add", "Expand", "Tile"})
    return all(node.facts[each].stored for each in (source.node.inputs if source else [name]) if each)


@predicate(is_fused=True)
def attention_with_a_constant(node: Subject) -> bool:
    """The second product of an attention of four axes whose queries, keys or values are constants."""
    factors = (name for each in _attentions(node) for name in (*node.node.inputs, *each.scores.node.inputs))
    return any(_is_folded(node, name) for name in factors)


@predicate(is_fused=True)
def bare_attention(node: Subject) -> bool:
    """The same, with no scale or mask on the scores, unless it is Softmax, MatMul, and a Transpose or Reshape."""
    weights = node.index.producer(node.node.inputs[0])
    readers = [reader.kind for reader in node.index.readers(node.node.result)]
    is_moved = readers in (["Reshape"], ["Transpose"]) and not node.index.is_output(node.node.result)
    usual = weights.inputs if is_moved and weights and weights.kind == "Softmax" else ()
    return any(not each.is_adjusted and each.scores.node.result not in usual for each in _attentions(node))


@predicate()
def writes_an_output(node: Subject) -> bool:
    """The result is an output of the model."""
    return node.index.is_output(node.node.result)


@predicate()
def beside_a_recurrent_layer(node: Subject) -> bool:
    """An LSTM or GRU reads the first input too."""
    return any(reader.kind in ("GRU", "LSTM") for reader in node.index.readers(node.node.inputs[0]))
