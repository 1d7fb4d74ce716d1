"""The last pass: what a target needs of a model's connections, declarations and file, whatever its nodes compute."""

from __future__ import annotations

from onnxfix._toolkit.graph import Model
from onnxfix._toolkit.passes import Context, Outcome
from onnxfix._toolkit.targets import cautions

from .computed_outputs import compute_outputs
from .declared_shapes import (
    correct_output_sizes,
    declare_fixed_sizes,
    list_inner_types,
    unname_sizes,
    untie_branch_sizes,
)
from .file_format import list_domains, list_weights, place_weights, set_ir_version
from .wiring import copy_shared_constants, read_every_input


def finish(model: Model, context: Context) -> Outcome | None:
    """Set the IR version, list weights as inputs for TensorRT 5 and 6, and embed external data where it is not read."""
    outcome = Outcome(model, warnings=tuple(cautions(context.target, model)))
    for job in (
        compute_outputs,
        copy_shared_constants,
        read_every_input,
        correct_output_sizes,
        declare_fixed_sizes,
        unname_sizes,
        untie_branch_sizes,
        set_ir_version,
        list_weights,
        place_weights,
        list_domains,
        list_inner_types,
    ):
        outcome = outcome.then(job(outcome.model, context))
    return outcome
