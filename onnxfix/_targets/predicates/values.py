"""Predicates for kernels that are wrong on some values. Each looks back at the nodes that decide which arrive."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from onnxfix._graph import dtypes, op_classes
from onnxfix._graph.facts import Fact
from onnxfix._graph.ir import Node
from onnxfix._graph.patterns import Pattern
from onnxfix._targets.predicates.registry import predicate
from onnxfix._targets.subject import Subject

# The mark on a NonMaxSuppression whose threshold was raised. Nothing else tells that from one that was meant so.
RAISED = "raised_threshold"
# The mark on a node whose result is not used for the values that it gets wrong.
GUARDED = "guarded"
# The mark on the Cast behind an input that held integers, and now holds them as floats.
WHOLE = "whole_numbers"
_BEHIND_A_GUARD = Pattern.parse("_(Where(Equal(x, x), x, constant(_)), ...)")
_CLIPPED = Pattern.parse("_(clip := Clip(...), ...)")
# Its exponential fits float32.
LARGEST_EXPONENT = 80
# Two products of a byte and such a weight still fit int16.
_SEVEN_BITS = 64
# A runtime moves a dequantization past these, so that the node behind them gets the bytes.
_PASSING_BYTES = frozenset(
    """AveragePool Cast Clip Concat DepthToSpace DequantizeLinear Dropout Expand Flatten Gather GlobalAveragePool
    GlobalMaxPool Identity LeakyRelu MaxPool Neg Pad PRelu ReduceMax ReduceMean ReduceMin Relu Reshape Resize Slice
    SpaceToDepth Split Squeeze Tile Transpose Unsqueeze Upsample""".split()  # noqa: SIM905
)
# A runtime does not merge these into the node before them.
_KERNELS_OF_THEIR_OWN = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul", "Softmax", "Transpose"})
_KEEPING_NAN = op_classes.ELEMENTWISE | op_classes.COPY | op_classes.REDUCTIONS
_SCALING = frozenset({"Add", "Div", "Mul", "Sub"})
_CLAMP = Pattern.parse("Clip(x, ...) | Min(Max(x, constant(a)), constant(b)) | Max(Min(x, constant(a)), constant(b))")


def bytes_behind(name: str, facts: Mapping[str, Fact], producer_of: Callable[[str], Node | None]) -> list[Fact]:
    """The 8-bit tensors that this one is only a scaled or rearranged copy of."""
    found = []
    seen = set()
    pending = [name]
    while pending:
        name = pending.pop()
        if name in seen:
            continue
        seen.add(name)
        if facts[name].dtype in (dtypes.INT8, dtypes.UINT8):
            found.append(facts[name])
        elif producer := producer_of(name):
            computed = [each for each in producer.inputs if each and not facts[each].stored]
            if producer.kind in _PASSING_BYTES:
                pending += producer.inputs if producer.kind == "Concat" else producer.inputs[:1]
            elif producer.kind in _SCALING and len(computed) == 1:
                pending += computed
    return found


def _factors(node: Subject) -> list[Fact]:
    """The bytes that a product multiplies bytes by."""
    data, *others = node.node.inputs
    factor = others[2] if node.node.op.startswith("QLinear") else others[0]
    factors = bytes_behind(factor, node.facts, node.index.producer)
    return factors if factors and bytes_behind(data, node.facts, node.index.producer) else []


@predicate(is_fused=True)
def bytes_times_full_int8(node: Subject) -> bool:
    """A product of quantized tensors whose int8 factor may need all 8 bits."""
    return any(map(_is_full_int8, _factors(node)))


def _is_full_int8(fact: Fact) -> bool:
    if fact.dtype != dtypes.INT8:
        return False
    return not fact.tensor or bool((np.abs(fact.tensor.array.astype(np.int16)) > _SEVEN_BITS).any())


@predicate()
def uint8_times_full_int8(node: Subject) -> bool:
    """A quantized operator whose data is uint8, or becomes so, and whose int8 weights may need all 8 bits."""
    weights = (node.input(index) for index, _ in op_classes.QUANTIZED_WEIGHTS.get(node.node.kind, ()))
    return node.input(0).dtype != dtypes.INT8 and any(map(_is_full_int8, weights))


@predicate(is_fused=True)
def bytes_times_uint8(node: Subject) -> bool:
    """A product of quantized tensors whose second factor is uint8."""
    return any(fact.dtype == dtypes.UINT8 for fact in _factors(node))


@predicate(is_fused=True)
def dequantized_data(node: Subject) -> bool:
    """The first input is floats that are only a scaled or rearranged copy of bytes."""
    return dtypes.is_floating(node.input(0).dtype) and bool(
        bytes_behind(node.node.inputs[0], node.facts, node.index.producer)
    )


@predicate(is_fused=True)
def clamps_bytes(node: Subject) -> bool:
    """A Clip, or Max and Min with constants, of a dequantized tensor. Its result is not only quantized again."""
    readers = {reader.kind for reader in node.index.readers(node.node.result)}
    if readers == {"QuantizeLinear"} and not node.index.is_output(node.node.result):
        return False
    behind = (bytes_behind(match.tensors["x"], node.facts, node.index.producer) for match in node.matches(_CLAMP))
    return dtypes.is_floating(node.output().dtype) and any(behind)


@predicate()
def nan_may_arrive(node: Subject) -> bool:
    """The first input is anything but Where(Equal(x, x), x, constant)."""
    return not any(node.matches(_BEHIND_A_GUARD))


@predicate()
def nan_is_looked_for(node: Subject) -> bool:
    """A later node tests the result for NaN, behind element-wise steps, reductions and copies. No guard is there."""
    if GUARDED in node.node.marks or node.output().dtype not in dtypes.FLOATS:
        return False
    pending = [node.node.result]
    seen = set(pending)
    while pending:
        for reader in node.index.readers(pending.pop()):
            if reader.kind == "IsNaN" or _tests_itself(reader, node):
                return True
            is_float = node.facts[reader.result].dtype in dtypes.FLOATS
            if reader.kind in _KEEPING_NAN and is_float and reader.result not in seen:
                seen.add(reader.result)
                pending.append(reader.result)
    return False


def _tests_itself(test: Node, node: Subject) -> bool:
    """Equal(x, x), other than in a guard that hands the NaN on."""
    if test.kind != "Equal" or test.inputs[0] != test.inputs[1]:
        return False
    return not any(each.kind == "Where" and each.inputs[2] in test.inputs for each in node.index.readers(test.result))


@predicate()
def small_result_would_show(node: Subject) -> bool:
    """No guard is there, and something else reads the result than a sum, in which a small error is lost."""
    result = node.node.result
    is_shown = node.index.is_output(result) or any(x.kind not in ("Add", "Sub") for x in node.index.readers(result))
    return is_shown and GUARDED not in node.node.marks


@predicate()
def overflow_would_show(node: Subject) -> bool:
    """No Clip keeps the exponential finite, and not only a Tanh reads the result, which makes 1 of infinity."""
    for match in node.matches(_CLIPPED):
        highest = Subject(match.node("clip"), node.facts, node.index).entries("max") or [None]
        if highest[0] is not None and highest[0] <= LARGEST_EXPONENT:
            return False
    result = node.node.result
    return node.index.is_output(result) or {reader.kind for reader in node.index.readers(result)} != {"Tanh"}


@predicate()
def rounds_a_quotient(node: Subject) -> bool:
    """The node rounds a float32 quotient, also a rearranged one, whose divisor is not known to be a power of two."""
    source = node.index.producer(node.index.source(node.node.inputs[0], op_classes.REARRANGE))
    if source is None or source.kind != "Div" or node.input(0).dtype != dtypes.FLOAT:
        return False
    if node.node.op == "Cast" and node.output().dtype not in dtypes.INTEGERS:
        return False
    divisor = node.facts[source.inputs[1]].tensor
    return not divisor or bool((np.abs(np.frexp(divisor.array)[0]) != 0.5).any())


@predicate()
def shift_not_clipped(node: Subject) -> bool:
    """An amount that may be negative, or reach the width of the type."""
    width = dtypes.bits(node.input(0).dtype)
    amounts = [node.input(1)]
    clip = node.index.producer(node.node.inputs[1])
    if clip and clip.kind == "Clip" and len(clip.inputs) == 3:
        amounts = [node.facts[name] for name in clip.inputs[1:]]
    return not all(fact.tensor and ((fact.tensor.array >= 0) & (fact.tensor.array < width)).all() for fact in amounts)


@predicate()
def overlap_threshold_as_given(node: Subject) -> bool:
    """No rewrite has raised the overlap threshold of a NonMaxSuppression."""
    return RAISED not in node.node.marks


@predicate(is_fused=True)
def follows_reduced_sequences(node: Subject) -> bool:
    """Only steps on one computed tensor lie between this node and a reduction of several [channels, length] items."""
    step: Node | None = node.node
    while step and step.kind not in _KERNELS_OF_THEIR_OWN:
        computed = [name for name in step.inputs if name and not node.facts[name].stored]
        if len(computed) != 1:
            return False
        if step.kind.startswith(("Reduce", "Global")):
            shape = node.facts[computed[0]].shape or ()
            return len(shape) == 3 and shape[0] != 1
        step = node.index.producer(computed[0])
    return False
