"""Remove the tensors whose sizes depend on the data, where the model's results have fixed sizes all the same.

The result of each selection is held at its greatest length, with a mask. The nodes that read it are computed on that,
up to one whose result has a fixed size again: a masked update, a reduction, or a padding to a fixed count.
"""

from __future__ import annotations

from onnxfix._toolkit.graph import Model
from onnxfix._toolkit.passes import Context, Outcome

_SELECTIONS = ("Compress", "NonMaxSuppression", "NonZero")


def fix_selected_sizes(model: Model, context: Context) -> Outcome | None:
    """Remove a NonZero, Compress or NonMaxSuppression that the target lacks, if no result's size depends on it.

    A masked update becomes Where. A NonMaxSuppression whose result is padded to a fixed count becomes that many steps.
    """
    selections = [node for node in model.graph.all_nodes() if node.kind in _SELECTIONS]
    if not selections:
        return None
    from .walk import without_selections

    return without_selections(model, context, selections)
