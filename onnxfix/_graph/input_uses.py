"""What a model does with the integers of an input: whether a large one would change a result, or only stop the run."""

from __future__ import annotations

import enum
import math

from onnxfix._graph import dtypes, op_classes
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Model, Node
from onnxfix._graph.value_ranges import ValueRanges

# Each input is data. Any other operator has its data first, and then indices, sizes and settings.
_OF_SEVERAL = op_classes.BROADCASTING | op_classes.operators("Clip Concat Einsum Gemm MatMul")
_SIZED_BY_FIRST = op_classes.SHAPE_READERS | op_classes.operators(
    "BlackmanWindow ConstantOfShape HammingWindow HannWindow Loop MelWeightMatrix OneHot Range"
)
# They make small integers of large ones.
_SHRINKING = op_classes.RANKING | op_classes.operators("BitShift BitwiseAnd BitwiseOr BitwiseXor Div Mod Unique")
_COPIES = op_classes.COPY | {"Cast"}
# Models that stretch their context slow every angle, down to this.
_SLOWEST_TURN = 1 / 32


class Reliance(enum.Flag):
    """How the values count. An index, a size and a mask are none of these."""

    NONE = 0
    # As floats, or in a comparison with a bound.
    MAGNITUDE = enum.auto()
    # With every digit.
    EXACT = enum.auto()


def reliance_on(name: str, model: Model, ranges: ValueRanges) -> Reliance:
    if _is_mask(name, model, ranges):
        return Reliance.NONE
    facts = facts_of(model)
    index = model.graph.index
    found = Reliance.NONE
    carriers = {name}
    for node in index.nodes:
        if carriers.isdisjoint(_data(node)):
            continue
        dtype = facts[node.result].dtype
        if node.kind in op_classes.ORDERINGS:
            found |= _comparison(node, carriers, ranges)
        elif dtype in dtypes.INTEGERS:
            carriers.add(node.result)
            if node.kind in _SHRINKING and node.kind != "Div":
                found |= Reliance.EXACT
            elif node.kind in ("Clip", "Div", "Max", "Min"):
                found |= Reliance.MAGNITUDE
        elif dtype != dtypes.BOOL and not _only_turns(node.result, model):
            found |= Reliance.MAGNITUDE
    return found | Reliance.EXACT if any(map(index.is_output, carriers)) else found


def _only_turns(name: str, model: Model) -> bool:
    """Whether floats become nothing but angles, some of their own magnitude, as the positions of tokens do.

    An angle past 2^31 is only rounding, so the model is of no use for such values in any runtime.
    """
    index = model.graph.index
    gains = {name: 1.0}
    fastest = 0.0
    for node in index.nodes:
        reached = [gains[each] for each in node.reads if each in gains]
        if not reached or node.kind in op_classes.SHAPE_READERS:
            continue
        if node.kind in ("Cos", "Sin"):
            fastest = max(fastest, *reached)
        elif node.kind in _COPIES:
            gains.update(dict.fromkeys(node.outputs, max(reached)))
        elif node.kind in ("Einsum", "MatMul", "Mul"):
            gains[node.result] = math.prod(gains.get(each) or _largest(each, model) for each in node.inputs)
        else:
            return False
    return fastest >= _SLOWEST_TURN and not any(map(index.is_output, gains))


def _largest(name: str, model: Model) -> float:
    """The largest magnitude in a constant, also behind copies; 0 for any other tensor."""
    while not (tensor := facts_of(model)[name].tensor):
        source = model.graph.index.producer(name)
        if source is None or source.kind not in _COPIES or not source.inputs:
            return 0
        name = source.inputs[0]
    return float(abs(tensor.array).max(initial=0))


def _data(node: Node) -> tuple[str, ...]:
    if node.kind == "Loop":
        return node.inputs[2:]
    if node.kind in _SIZED_BY_FIRST:
        return ()
    return node.inputs if node.kind in _OF_SEVERAL else node.inputs[:1]


def _comparison(node: Node, carriers: set[str], ranges: ValueRanges) -> Reliance:
    """Against 0 or 1 it is a mask, and against a position a length."""
    others = [ranges[name] for name in node.inputs if name not in carriers]
    if not others or others[0].inputs:
        return Reliance.EXACT
    return Reliance.NONE if others[0].is_assumed or others[0].magnitude <= 1 else Reliance.MAGNITUDE


def _is_mask(name: str, model: Model, ranges: ValueRanges) -> bool:
    """Whether the model takes it from 1, or for truth values, and takes no remainder of it."""
    copies = {name}
    is_shown = False
    for node in model.graph.index.nodes:
        if copies.isdisjoint(_data(node)):
            continue
        if node.kind in _SHRINKING - {"Div"} or (node.kind == "Equal" and all(ranges[x].inputs for x in node.inputs)):
            return False
        if node.kind == "Cast" and node.attrs["to"] == dtypes.BOOL:
            is_shown = True
        elif node.kind == "Sub" and node.inputs[1] in copies:
            is_shown |= ranges[node.inputs[0]].low == ranges[node.inputs[0]].high == 1
        elif node.kind in op_classes.COPY or node.kind == "Cast":
            copies.add(node.result)
    return is_shown
