"""Inline model-local functions where that is needed."""

from __future__ import annotations

from onnxfix._toolkit.graph import Model
from onnxfix._toolkit.passes import Context, Outcome, counted
from onnxfix._toolkit.targets import problems

from ..legalize import legalize_for_target
from ..repair.inlining import inlined


def inline_functions(model: Model, context: Context) -> Outcome | None:
    """Replace calls of model-local functions by their bodies, if the target or another pass needs that."""
    flat, calls = inlined(model, context.options.allow_op)
    if not calls:
        return None
    needed = context.chosen or any(problems(context.target, model, context.options.allow_op))
    if not needed and legalize_for_target(flat, context) is None:
        return None
    return Outcome(flat, f"inlined {counted(calls, 'call')}")
