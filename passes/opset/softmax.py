"""Before opset 13, Softmax and its kin flatten everything from `axis` on; from 13 they work along that one axis."""

from __future__ import annotations

from onnxfix._toolkit.cases import F32, Case
from onnxfix._toolkit.rules import Builder, Value, downgrade, upgrade

from ..idioms import move_axis, reshape_like

_BOUNDARIES = "Softmax-13 LogSoftmax-13 Hardmax-13"


def _is_innermost(x: Value, axis: int) -> bool:
    return axis == -1 or all(size == 1 for size in x.shape[x.axis(axis) + 1 :])


@downgrade(_BOUNDARIES, Case(F32(2, 3, 4), axis=1), Case(F32(2, 3, 4)), Case(F32(2, 3, 4), axis=0, op="Hardmax"))
def softmax_on_last_axis(g: Builder, x: Value, axis: int) -> Value:
    if _is_innermost(x, axis):
        return g.older(axis=axis).first
    return move_axis(g, g.older(x=move_axis(g, x, axis, -1), axis=-1).first, -1, axis)


@upgrade(_BOUNDARIES, Case(F32(2, 3, 4)), Case(F32(2, 3, 4), axis=2), Case(F32(2, 3, 4), axis=0, op="LogSoftmax"))
def softmax_on_flattened_axes(g: Builder, x: Value, axis: int) -> Value:
    if axis == -1 or (x.fact.shape is not None and _is_innermost(x, axis)):
        return g.op(g.node.op, x, axis=axis)
    return reshape_like(g, g.op(g.node.op, g.Flatten(x, axis=axis), axis=1), x)
