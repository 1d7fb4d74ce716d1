"""Which values and sizes an operator is defined on, so that a probe gives it no others."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from onnxfix._graph import dtypes, schemas
from onnxfix._graph.facts import Fact
from onnxfix._graph.ir import Node
from onnxfix._graph.op_classes import COPY, ELEMENTWISE, PICK_BY_ORDER, RECURRENT, SCATTERS, operators
from onnxfix._graph.operands import Operands
from onnxfix._graph.shapes import listed

# onnxruntime kills the process on some of their empty inputs.
_FATAL_IF_EMPTY = RECURRENT | operators("Einsum InstanceNormalization")
# Operands that are no indices or sizes by their type, but decide a shape or must be positive.
_SETTING_NAMES = operators(
    """a_scale b_scale delta depth indices input_var iou_threshold limit ratio roi rois scales start var w_scale x_scale
    y_scale"""
)
_INDEX_TYPES = frozenset({dtypes.INT32, dtypes.INT64})


def is_setting(node: Node, index: int, dtype: int) -> bool:
    """Whether an input steers the node, as a size, an index or a scale does, so that most values are invalid there."""
    schema = schemas.of(node)
    if schema is None or not schema.inputs or node.bodies:
        return dtype in _INDEX_TYPES
    if node.op == "OneHot" and index == 0:  # Every index has a meaning.
        return False
    if node.op in ("Pow", "BitShift") and index == 1:
        return dtype in dtypes.INTEGERS
    formal = schema.input(index)
    return formal.name in _SETTING_NAMES or bool(formal.dtypes and formal.dtypes <= _INDEX_TYPES)


def is_undefined_on_nan(node: Node, index: int) -> bool:
    if node.op == "Clip":
        return index > 0
    return node.op in PICK_BY_ORDER or "Quant" in node.op or node.attrs.get("reduction") in ("max", "min")


def is_undefined_if_empty(node: Node, facts: Mapping[str, Fact]) -> bool:
    if node.op == "Reshape" and node.attrs.get("allowzero"):
        # ONNX forbids a size of 0 beside a -1.
        return -1 in (listed(Operands(node, facts), "shape") or ())
    return node.op in _FATAL_IF_EMPTY


def takes_shapes(node: Node, shapes: Sequence[Sequence[int] | None]) -> bool:
    """False for shapes of inputs that ONNX rules out and a kernel takes all the same. None is an unknown shape."""
    if node.op == "ScatterElements":
        return None in shapes[1:] or shapes[1] == shapes[2]
    return not shapes or shapes[0] is None or _fits_window(node, shapes[0])


def _fits_window(node: Node, shape: Sequence[int]) -> bool:
    """False for a pooling whose window is larger than its padded input, where the opsets disagree."""
    kernel = node.attrs.get("kernel_shape")
    if not node.op.endswith("Pool") or not kernel or node.attrs.get("auto_pad", "").startswith("SAME"):
        return True
    pads = node.attrs.get("pads") or (0,) * 2 * len(kernel)
    dilations = node.attrs.get("dilations") or (1,) * len(kernel)
    return all(
        size > 0 and size + pads[axis] + pads[axis + len(kernel)] > (kernel[axis] - 1) * dilations[axis]
        for axis, size in enumerate(shape[2:])
    )


def needs_distinct_indices(node: Node) -> bool:
    """ONNX does not say which of two updates of one place wins."""
    return node.op in SCATTERS and node.attrs.get("reduction", "none") == "none"


def may_sum(node: Node) -> bool:
    """Whether the node may add or multiply many elements, so that large integers overflow."""
    if node.op in SCATTERS:
        return node.attrs.get("reduction") in ("add", "mul")
    return node.op not in ELEMENTWISE and node.op not in COPY and node.op not in PICK_BY_ORDER
