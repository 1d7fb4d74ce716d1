"""From a node of a result back to the node that the user knows."""

from __future__ import annotations

from onnxfix._graph.ir import Model, Node
from onnxfix._pipeline.attempt import Attempt


def origins(attempt: Attempt, original: Model) -> dict[Node, Node]:
    """For each node of the result that has one, the original's node that it is or was written for.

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
    found: dict[Node, Node] = {}
    for node in reversed(list(attempt.model.graph.all_nodes())):
        readers = [reader for name in node.outputs for reader in index.readers(name)]
        if maker := next(filter(None, [*map(makers.get, node.outputs), *map(found.get, readers)]), None):
            found[node] = maker
    return found
