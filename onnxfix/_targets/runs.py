"""The runs of nodes that `fed_by` names, and how they are wired to the rest of the graph."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnxfix._graph.index import GraphIndex
from onnxfix._graph.ir import Node
from onnxfix._targets.subject import Subject


def feeders(node: Node, chain: Sequence[str], index: GraphIndex) -> Iterator[tuple[Node, ...]]:
    """Each way back from the node through these operators, the nearest node first."""
    if not chain:
        yield ()
        return
    for name in dict.fromkeys(filter(None, node.inputs)):
        producer = index.producer(name)
        if producer and chain[0] in (producer.kind, "*"):
            yield from ((producer, *rest) for rest in feeders(producer, chain[1:], index))


def is_tangled(node: Subject, before: Sequence[Node]) -> bool:
    """Whether the run is more than a function of one tensor, with one result."""
    run = (node.node, *before)
    inner = {name for each in before for name in each.outputs if name}
    sources = {name for each in run for name in each.inputs if name and not node.facts[name].stored} - inner
    return len(sources) > 1 or any(_is_read_elsewhere(name, run, node.index) for name in inner)


def _is_read_elsewhere(name: str, run: Sequence[Node], index: GraphIndex) -> bool:
    # Readers are counted, since a rewrite may have put other nodes in their places.
    return index.is_output(name) or len(index.readers(name)) > sum(name in each.inputs for each in run)
