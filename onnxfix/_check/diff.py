"""Diff two models into regions: old nodes and new nodes that must compute the same tensors from the same inputs."""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import numpy as np

from onnxfix._graph import schemas
from onnxfix._graph.facts import shapes_clash
from onnxfix._graph.index import GraphIndex
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Graph, Model, Node, Scope
from onnxfix._graph.op_classes import SHAPE_READERS
from onnxfix._graph.tensor import Tensor

_LINK_DEPTH = 4


@dataclass(eq=False)
class Region:
    """A subgraph in which two models differ: old nodes and new nodes that must compute the same."""

    scope: Scope
    old: list[Node] = field(default_factory=list)
    new: list[Node] = field(default_factory=list)
    # Tensors to compare: the old name and the new one, which differ only for a graph's outputs.
    pairs: list[tuple[str, str]] = field(default_factory=list)
    # Unchanged nodes that are run in front of both sides.
    links: list[Node] = field(default_factory=list)


def same_tensor(first: Tensor, second: Tensor) -> bool:
    if first is second or (first.blob and first.blob == second.blob and first.shape == second.shape):
        return first.dtype == second.dtype
    if first.is_weight and (first.dtype, first.shape) == (second.dtype, second.shape):
        ours, theirs = (np.ascontiguousarray(t.array).reshape(-1).view(np.uint8) for t in (first, second))
        return np.array_equal(ours, theirs)
    return first.key == second.key


def _reshaped(before: Model, after: Model) -> set[str]:
    """An optimizer may keep a name for an inner tensor that it has given another shape."""
    old = facts_of(before)
    new = facts_of(after)
    clashing = {name for name in old if shapes_clash(old[name].shape, new[name].shape)}
    return clashing - {*before.graph.input_names, *before.graph.output_names}


def _body_ends(node: Node) -> dict[str, tuple[list[str], int]]:
    return {name: (body.input_names, len(body.outputs)) for name, body in node.bodies.items()}


class Diff:
    """The regions in which two models differ.

    With `coarse`, a tensor that only changed nodes read is free to change its value.
    """

    def __init__(self, before: Model, after: Model, coarse: bool = False) -> None:
        self.before = before
        self.after = after
        self._coarse = coarse
        self.old_constants = before.graph.all_constants()
        self.new_constants = after.graph.all_constants()
        self.for_old_side = self.new_constants | self.old_constants
        self.for_new_side = self.old_constants | self.new_constants
        self._altered = {
            name
            for name in self.old_constants.keys() & self.new_constants.keys()
            if not same_tensor(self.old_constants[name], self.new_constants[name])
        }
        self._reshaped = _reshaped(before, after) if coarse else set()
        shared = set(before.graph.input_names) & set(after.graph.input_names)
        self.regions = list(self._regions(before.graph, after.graph, (), [shared]))

    def _same_shell(self, old: Node, new: Node) -> bool:
        """Equal but for what is inside their subgraphs."""
        if not self._altered.isdisjoint(new.inputs) or not self._reshaped.isdisjoint((*new.inputs, *new.outputs)):
            return False
        if old is new:
            return True
        if (old.kind, old.inputs, old.outputs) != (new.kind, new.inputs, new.outputs):
            return False
        if not old.bodies:
            return schemas.of(old) is schemas.of(new) and old.attrs_key == new.attrs_key
        no_bodies = dict.fromkeys(old.bodies)
        same_attributes = old.with_attrs(**no_bodies).attrs_key == new.with_attrs(**no_bodies).attrs_key
        return same_attributes and _body_ends(old) == _body_ends(new)

    def _regions(self, before: Graph, after: Graph, scope: Scope, outer: list[set[str]]) -> Iterator[Region]:
        old_names = {name for node in before.nodes for name in node.outputs if name}
        new_names = {name for node in after.nodes for name in node.outputs if name}
        shared = (old_names & new_names) | (old_names & self.new_constants.keys())
        shared |= (new_names & self.old_constants.keys()) | set(before.input_names)
        shared -= self._reshaped
        visible = [*outer, shared]
        old_by_result = {node.result: node for node in before.nodes}
        kept: set[str] = set()
        for new in after.nodes:
            old = old_by_result.get(new.result)
            if old and self._same_shell(old, new) and self._can_enter(old, new, visible):
                kept.add(new.result)
                for name, body in new.bodies.items():
                    if old.attrs[name] is not body or self._altered:
                        yield from self._regions(old.attrs[name], body, (*scope, (old, name)), visible)
        removed = [node for node in before.nodes if node.result not in kept]
        added = [node for node in after.nodes if node.result not in kept]
        written = (name for node in (*removed, *added) for name in node.outputs if name in shared)
        pairs = {(name, name): None for name in written}
        if self._coarse:
            read = {name for node in after.nodes if node.result in kept for name in node.reads}
            pairs = {pair: None for pair in pairs if pair[0] in read or pair[0] in after.output_names}
        if scope:
            ends = list(zip(before.output_names, after.output_names, strict=True))
        else:
            ends = [(name, name) for name in after.output_names if name in before.output_names]
        pairs |= {pair: None for pair in ends if pair[0] != pair[1] or pair[0] in self._altered}
        links = _Links([node for node in before.nodes if node.result in kept], self.for_old_side.keys())
        for region in _group(scope, removed, added, list(pairs)):
            region.links = links.of(region)
            yield region

    def _can_enter(self, old: Node, new: Node, visible: list[set[str]]) -> bool:
        """Subgraphs are compared on their own only if all that they read from outside exists on both sides."""
        sides = ((old, self.old_constants), (new, self.new_constants))
        return all(
            name in constants or any(name in names for names in visible)
            for node, constants in sides
            for body in node.bodies.values()
            for name in body.free_names
        )


class _Links:
    """The unchanged nodes that tie a region's inputs to one another, as `x - mean` is tied to `x` and `mean`.

    A rewrite that reads other tensors than the original may rely on them, so they are run with the region.
    """

    def __init__(self, kept: list[Node], constants: Collection[str]) -> None:
        self._index = GraphIndex(node for node in kept if node.op not in SHAPE_READERS)
        self._constants = constants

    def of(self, region: Region) -> list[Node]:
        old_inputs = self._inputs(region.old, [old for old, _ in region.pairs])
        new_inputs = self._inputs(region.new, [new for _, new in region.pairs])
        if old_inputs == new_inputs or len(old_inputs | new_inputs) < 2:
            return []
        cones = [self._cone(name) for name in old_inputs | new_inputs]
        counts = collections.Counter(name for cone in cones for name in cone)
        shared = {name for name, count in counts.items() if count > 1}
        candidates = sorted(set(filter(None, map(self._index.producer, counts))), key=self._index.position)
        nodes = []
        for node in candidates:
            # A node that all the inputs come through is no link between them.
            if not shared.isdisjoint(node.reads) and min(counts[name] or 1 for name in node.outputs) < len(cones):
                nodes.append(node)
                shared.update(node.outputs)
        return nodes

    def _inputs(self, nodes: list[Node], results: list[str]) -> set[str]:
        read = {name for node in nodes for name in node.reads}.union(results)
        written = {name for node in nodes for name in node.outputs}
        return {name for name in read - written if name not in self._constants}

    def _cone(self, name: str) -> set[str]:
        """The tensor, and those a few unchanged nodes before it."""
        cone = {name}
        for _ in range(_LINK_DEPTH):
            producers = list(filter(None, map(self._index.producer, cone)))
            cone.update(read for node in producers for read in node.reads if read not in self._constants)
        return cone


def _group(scope: Scope, removed: list[Node], added: list[Node], pairs: list[tuple[str, str]]) -> Iterator[Region]:
    """Pairs belong together where the changed nodes behind them overlap, short of another pair."""
    cut = {old for old, new in pairs if old == new}
    leader = list(range(len(pairs)))

    def find(index: int) -> int:
        while leader[index] != index:
            leader[index] = leader[leader[index]]
            index = leader[index]
        return index

    owners: list[dict[Node, int]] = []
    for side, nodes in enumerate((removed, added)):
        changed = GraphIndex(nodes)
        owner: dict[Node, int] = {}
        for index, pair in enumerate(pairs):
            pending = [pair[side]]
            while pending:
                if (node := changed.producer(pending.pop())) is None:
                    continue
                if node in owner:
                    leader[find(index)] = find(owner[node])
                else:
                    owner[node] = index
                    pending += [name for name in node.reads if name not in cut]
        owners.append(owner)
    regions: dict[int, Region] = collections.defaultdict(lambda: Region(scope))
    for index, pair in enumerate(pairs):
        regions[find(index)].pairs.append(pair)
    for node in removed:
        if node in owners[0]:
            regions[find(owners[0][node])].old.append(node)
    for node in added:
        if node in owners[1]:
            regions[find(owners[1][node])].new.append(node)
    yield from regions.values()
