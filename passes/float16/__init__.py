"""The float16 pass. Most repairs do not need it, so its modules are imported on demand."""

from __future__ import annotations

from onnxfix._toolkit.graph import Model, dtypes
from onnxfix._toolkit.passes import Context, Outcome

NEAR_TIES = "near-ties"


def prepare_for_float16(model: Model, context: Context) -> Outcome | None:
    """With --fp16 or --to-fp16: rewrite what would overflow or vanish in float16, and find what must stay float32.

    The check runs the model with every tensor rounded to float16.
    """
    options = context.options
    runs_in_half = options.fp16 or context.target.computes_in == dtypes.FLOAT16
    if "float16" in context.skipped or not (runs_in_half or options.to_fp16):
        return None
    from .preparing import prepared

    return prepared(model, context, runs_in_half)
