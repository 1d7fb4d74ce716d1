"""Which integers surely fit a narrower type. The model is right as it is, so a likely range is not enough."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from onnxfix._toolkit.graph import ORDERINGS, SELECT, SHAPE_READERS, Model, Node, dtypes, facts_of, operators
from onnxfix._toolkit.passes import Context
from onnxfix._toolkit.precision import Declared, Reliance, ValueRanges, reliance_on

# They give positions along an axis of their first input, in their last output.
POSITIONS = operators("ArgMax ArgMin TopK")
# On integers, their results are exact in any type that holds them, and their ranges are followed.
FOLLOWED = (SELECT | ORDERINGS | POSITIONS | SHAPE_READERS) | operators(
    "Abs Add Cast CumSum Div Mod Mul Neg Range ReduceSum ScatterElements ScatterND Sign Sub Trilu"
)
# Taken for an input that serves only as an index, a size or a mask.
_INDEX_MAGNITUDE = 1 << 22
_ANY_INT64 = float(1 << 63)


def _is_cut_to_int32(name: str, model: Model) -> bool:
    """Whether the model itself keeps no more of an input, as one does that onnxruntime has optimized."""
    readers = [node for node in model.graph.index.readers(name) if node.kind not in SHAPE_READERS]
    is_cast = all(node.kind == "Cast" and node.attrs["to"] == dtypes.INT32 for node in readers)
    return is_cast and not model.graph.index.is_output(name)


class SureRanges:
    """The ranges of a model's integers, if each input takes any value that its type and its uses allow."""

    def __init__(self, model: Model, context: Context) -> None:
        self._facts = facts_of(model)
        values = dict(context.value_ranges)
        bounds = context.bounds(model)
        large = ValueRanges(model, Declared(values, bounds), _ANY_INT64)
        for name in model.graph.input_names:
            dtype = self._facts[name].dtype
            if dtype in dtypes.INTEGERS and name not in values and reliance_on(name, model, large) != Reliance.NONE:
                limits = np.iinfo(dtypes.to_numpy(dtypes.INT32 if _is_cut_to_int32(name, model) else dtype))
                values[name] = (limits.min, limits.max)
        self._ranges = ValueRanges(model, Declared(values, bounds), _INDEX_MAGNITUDE)
        index = model.graph.index
        guessed = (name for node in index.nodes if not self._is_followed(node) for name in self._assumed(node.outputs))
        self._guessed = index.downstream(guessed, stop_at=SHAPE_READERS | {"ArgMax", "ArgMin"})

    def _is_followed(self, node: Node) -> bool:
        if node.kind == "Cast":
            return self._facts[node.inputs[0]].dtype not in dtypes.FLOATS
        return node.kind in FOLLOWED | {"ConstantOfShape", "NonMaxSuppression", "NonZero"}

    def _assumed(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self._facts[name].dtype in dtypes.INTEGERS and self._ranges[name].is_assumed]

    def fit(self, node: Node, names: Iterable[str], bound: int) -> bool:
        """Whether the integers among these inputs and outputs of the node stay below the bound."""
        integers = [name for name in names if name and self._facts[name].dtype in dtypes.INTEGERS]
        intervals = (self._ranges.operand(node, name) for name in integers)
        is_guessed = not self._guessed.isdisjoint(self._assumed(integers))
        return not is_guessed and all(-bound <= each.low and each.high < bound for each in intervals)
