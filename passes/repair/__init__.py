"""Repairs for files that are invalid as saved. They run before anything that needs a valid model."""

from __future__ import annotations

from onnxfix._toolkit.graph import Model

from .declarations import repair_declarations, repair_input_sizes
from .exporter_faults import repair_exporter_faults
from .inlining import inlined
from .mxnet import repair_mxnet_faults
from .node_forms import repair_forms
from .operand_types import repair_operand_types
from .structure import repair_structure
from .versions import repair_stamps

_NODE_REPAIRS = (
    repair_input_sizes,
    repair_mxnet_faults,
    repair_forms,
    repair_operand_types,
    repair_exporter_faults,
    repair_declarations,
)


def repair(model: Model) -> tuple[Model, list[str]]:
    """Make an invalid file valid: order, names, stamps, node forms, operand types and stale shapes."""
    found: list[str] = []
    model = repair_stamps(repair_structure(model, found), found)
    flat, calls = inlined(model)
    if calls:
        # Faults inside a function can be repaired only in its copies. Without any, the functions stay.
        inside: list[str] = []
        flat = _repair_nodes(repair_stamps(repair_structure(flat, inside), inside), inside)
        if inside:
            return flat, found + inside
    return _repair_nodes(model, found), found


def _repair_nodes(model: Model, found: list[str]) -> Model:
    for step in _NODE_REPAIRS:
        model = step(model, found)
    return model
