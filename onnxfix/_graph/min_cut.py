"""A minimum cut: the split of a graph into a front and a rest that the fewest tensors cross."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence

from onnxfix._graph.ir import Node

_SOURCE = object()
_SINK = object()


def rest_of_min_cut(
    nodes: Sequence[Node], front: Iterable[Node], rest: Iterable[Node], prices: Mapping[str, float]
) -> set[Node] | None:
    """The nodes of the rest, which are as few as can be. None if every split has an infinite price.

    The nodes in `front` and `rest` keep their sides. `prices` says what it costs for a tensor to cross, if anything.
    """
    # The capacity that is left on each edge. A tensor is a vertex, between the node that writes it and its readers.
    room: dict[Hashable, dict[Hashable, float]] = collections.defaultdict(lambda: collections.defaultdict(float))
    writers = {name: node for node in nodes for name in node.outputs if name}
    for node in nodes:
        for name in filter(writers.__contains__, node.reads):
            room[writers[name]][name] = prices.get(name, 0)
            room[name][node] = math.inf
            room[node][writers[name]] = math.inf  # Nothing crosses back.
    room[_SOURCE].update(dict.fromkeys(front, math.inf))
    for node in rest:
        room[node][_SINK] = math.inf
    while _SOURCE in (towards := _ways_to_sink(room)):
        path = [_SOURCE]
        while path[-1] is not _SINK:
            path.append(towards[path[-1]])
        edges = list(itertools.pairwise(path))
        flow = min(room[tail][head] for tail, head in edges)
        if flow == math.inf:
            return None
        for tail, head in edges:
            room[tail][head] -= flow
            room[head][tail] += flow
    return {node for node in nodes if node in towards}


def _ways_to_sink(room: Mapping[Hashable, Mapping[Hashable, float]]) -> dict[Hashable, Hashable]:
    """For each vertex that can reach the sink, the next one on a shortest way."""
    tails = collections.defaultdict(list)
    for tail, heads in room.items():
        for head, left in heads.items():
            if left > 0:
                tails[head].append(tail)
    towards: dict[Hashable, Hashable] = {_SINK: _SINK}
    pending = [_SINK]
    for head in pending:
        for tail in tails[head]:
            if tail not in towards:
                towards[tail] = head
                pending.append(tail)
    return towards
