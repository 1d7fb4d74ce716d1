"""The float16 pass. Most repairs need only its advice, so the rest is imported on demand."""

from __future__ import annotations

from onnxfix._toolkit.graph import Model, dtypes
from onnxfix._toolkit.numbers import Ranges
from onnxfix._toolkit.passes import Context, Outcome

from .analysis import RangeAnalysis
from .norms import find_norms, tensors_of

NEAR_TIES = "near-ties"


def prepare_for_float16(model: Model, context: Context) -> Outcome | None:
    """With --fp16 or --to-fp16: rewrite what would overflow or vanish in float16, and find what must stay float32.

    The check runs the model with every tensor rounded to float16.
    """
    options = context.options
    runs_in_half = options.fp16 or context.target.computes_in == dtypes.FLOAT16
    if "float16" in context.skipped:
        return None
    if not (runs_in_half or options.to_fp16):
        return _advice_on_new_norms(model, context)
    from .preparing import prepared

    return prepared(model, context, runs_in_half)


def _advice_on_new_norms(model: Model, context: Context) -> Outcome | None:
    """Without the options, only say so where an earlier pass has made a hazard."""
    if model is context.original:
        return None
    users_tensors = tensors_of(context.original)
    if not any(norm.is_new(users_tensors) for norm in find_norms(RangeAnalysis(model, Ranges(), 1))):
        return None
    warning = "A normalization was taken apart. Its squares can overflow in an FP16 engine: for one, pass --fp16."
    return Outcome(model, warnings=(warning,))
