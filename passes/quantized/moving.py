"""The nodes that quantizers leave on the integers themselves, between one quantized operator and the next."""

from __future__ import annotations

from collections.abc import Callable

from onnxfix._toolkit.graph import SELECT, Node, dtypes
from onnxfix._toolkit.passes import Editor
from onnxfix._toolkit.rules import Value

# Quantizers leave a Resize on the integers too, although it may interpolate.
_MOVERS = SELECT | {"Resize"}


def is_mover(node: Node) -> bool:
    return node.kind in _MOVERS and not (node.op == "MaxPool" and any(node.outputs[1:]))


def interpolates(node: Node) -> bool:
    """Such a Resize computes in floats, and cuts off the fraction."""
    return node.op == "Resize" and node.attrs.get("mode", "nearest") != "nearest"


def writes_zeros(node: Node) -> bool:
    """Whether it may write the integer 0, which stands for the float 0 only if that is the zero point."""
    return node.op in ("Pad", "Relu") or node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"


def moved(g: Editor, node: Node, as_floats: Callable[[Value], Value]) -> list[Value]:
    """The mover's results as floats, given a way to get each quantized input as floats."""
    quantized_type = g.facts[node.result].dtype
    inputs = [g.value(name) if name else None for name in node.inputs]
    return g.again(node, [as_floats(x) if x and x.fact.dtype == quantized_type else x for x in inputs])


def whole_part(x: Value) -> Value:
    return x.cast(dtypes.INT32).cast(dtypes.FLOAT)
