"""Remove the tensors whose sizes depend on the data, where the model's results have fixed sizes all the same.

The result of each selection is held at its greatest length, with a mask. The nodes that read it are computed on that,
up to one whose result has a fixed size again: a masked update, a reduction, or a padding to a fixed count.
"""

from __future__ import annotations

from onnxfix._toolkit.graph import SHAPE_READERS, Model, Node, facts_of, size_operands
from onnxfix._toolkit.passes import Context, Outcome

_SELECTIONS = ("Compress", "NonMaxSuppression", "NonZero")


def fix_selected_sizes(model: Model, context: Context) -> Outcome | None:
    """Remove a NonZero, Compress or NonMaxSuppression that the target lacks, if no result's size depends on it.

    A masked update becomes Where. A NonMaxSuppression whose result is padded to a fixed count becomes that many steps.
    The same goes for a Slice or Range whose bounds follow an input's values: a window at an offset becomes a Gather.
    """
    selections = [node for node in model.graph.all_nodes() if node.kind in _SELECTIONS]
    selections += _bounded_by_values(model, selections)
    if not selections:
        return None
    from .walk import without_selections

    return without_selections(model, context, selections)


def _bounded_by_values(model: Model, selections: list[Node]) -> list[Node]:
    """The Slices and Ranges whose lengths depend on the values of an input, other than through a selection."""
    facts = facts_of(model)
    index = model.graph.index
    found = [node for node in index.nodes if node.kind in ("Range", "Slice") and not facts[node.result].static_shape]
    if not found:
        return []
    follow = index.downstream(model.graph.input_names, SHAPE_READERS)
    follow -= index.downstream(node.result for node in selections)
    return [node for node in found if not follow.isdisjoint(size_operands(node, facts))]
