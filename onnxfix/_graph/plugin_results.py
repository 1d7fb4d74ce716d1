"""The types and shapes of the results of TensorRT's plugins for non-maximum suppression."""

from __future__ import annotations

from onnxfix._graph import dtypes
from onnxfix._graph.facts import Fact
from onnxfix._graph.operands import Operands

# The attribute that gives the number of rows.
_ROWS = {"EfficientNMS_TRT": "max_output_boxes", "BatchedNMS_TRT": "keepTopK", "BatchedNMSDynamic_TRT": "keepTopK"}


def plugin_results(node: Operands) -> list[Fact]:
    """The count, the boxes, the scores and the classes. TensorRT finds a plugin by its name, in any domain."""
    op, boxes = node.node.op, node.input(0)
    stated = node.node.attrs.get(_ROWS.get(op, ""))
    rows = stated[0] if isinstance(stated, tuple) and stated else stated
    if not isinstance(rows, int) or rows < 1:
        return []
    batch = boxes.shape[0] if boxes.shape else None
    return [
        Fact(dtypes.INT32, (batch,) if op == "BatchedNMS_TRT" else (batch, 1)),
        Fact(boxes.dtype, (batch, rows, 4)),
        Fact(boxes.dtype, (batch, rows)),
        Fact(dtypes.INT32 if op == "EfficientNMS_TRT" else boxes.dtype, (batch, rows)),
    ]
