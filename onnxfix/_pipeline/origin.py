"""From a node of a result back to the node that the user knows."""

from __future__ import annotations

from onnxfix._graph.ir import Model, Node
from onnxfix._pipeline.attempt import Attempt


def origin_of(node: Node, attempt: Attempt, original: Model) -> Node:
    """The original's node that a node of the result is or was written for, or else the node itself.

    A rewrite keeps the names of its node's results, so the first such name on the way down tells.
    """
    samples = attempt.samples
    makers = {
        name: maker
        for maker in original.graph.all_nodes()
        for old in filter(None, maker.outputs)
        for name in (samples.name(old), samples.output_name(old))
    }
    index = attempt.model.graph.index
    reached = [node]
    for each in reached:
        if maker := next(filter(None, map(makers.get, each.outputs)), None):
            return maker
        reached += [reader for name in each.outputs if name for reader in index.readers(name) if reader not in reached]
    return node
