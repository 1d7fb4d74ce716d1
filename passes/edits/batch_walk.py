"""Follow the samples through a graph, and change each node that has their number built in.

Shapes are inferred at a trial batch, and the axis that has grown is the one that holds the samples. Where a reshape
leaves a choice of axes, the likeliest is taken, and the walk goes back to it if a later node would mix the samples.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from onnxfix._toolkit.graph import SHAPE_READERS, Fact, Facts, Graph, Node, shapes_clash, symbolic
from onnxfix._toolkit.passes import Patch

from .batch_operators import mended, require_apart, with_shared_operands
from .batch_reshapes import RESHAPING, placements_after_reshape, reshaped
from .batch_site import Batch, BatchPlace, Mixed, NodeContext

# How many choices back a failure may have its cause, and how often each node may be visited on average.
_REMEMBERED_CHOICES = 4
_VISITS_PER_NODE = 20
_SPARE_VISITS = 2000


class Stuck(Exception):
    """No choice of axes gets the samples past this node."""

    def __init__(self, node: Node, why: str) -> None:
        super().__init__(why)
        self.node = node


class Walk:
    """Follows the samples through a graph. A place is a node's index, or for an input a negative number."""

    def __init__(self, graph: Graph, batch: Batch, input_axes: Mapping[str, Sequence[int | None]]) -> None:
        """`input_axes` has, for each input, the axes that could hold the samples. None is an input that all share."""
        self._graph = graph
        self._batch = batch
        self._input_axes = input_axes
        self._declared = {**graph.hints, **{port.name: port for port in graph.outputs}}
        self._taken: dict[int, int] = {}
        self._option_counts: dict[int, int] = {}

    def run(self) -> list[Patch]:
        """One for each node."""
        nodes = self._graph.nodes
        done: list[Patch] = []
        furthest: tuple[int, Stuck] | None = None
        self._enter_inputs()
        for _ in range(_VISITS_PER_NODE * len(nodes) + _SPARE_VISITS):
            place = len(done)
            if place == len(nodes):
                return done
            try:
                done.append(self._visit(place, nodes[place]))
                continue
            except Mixed as mixed:
                if furthest is None or place > furthest[0]:
                    furthest = place, Stuck(nodes[place], str(mixed))
            back = self._next_choice((*self._choices_behind(nodes[place]), place))
            if back is None:
                break
            del done[max(back, 0) :]
            if back < 0:
                self._enter_inputs()
        assert furthest
        raise furthest[1]

    def _next_choice(self, suspects: Sequence[int]) -> int | None:
        for place in sorted(suspects, reverse=True):
            taken = self._taken.get(place, 0)
            if taken + 1 < self._option_counts.get(place, 0):
                self._taken = {earlier: option for earlier, option in self._taken.items() if earlier < place}
                self._taken[place] = taken + 1
                return place
        return None

    def _choose(self, place: int, count: int) -> int:
        self._option_counts[place] = count
        return self._taken.get(place, 0)

    def _choices_behind(self, node: Node) -> tuple[int, ...]:
        placements = self._batch.placements
        found = sorted({place for name in node.reads if name in placements for place in placements[name].choices})
        return tuple(place for place in found if place < 0 or place in found[-_REMEMBERED_CHOICES:])

    def _enter_inputs(self) -> None:
        batch = self._batch
        for place, port in enumerate(self._graph.inputs, start=-len(self._graph.inputs)):
            axes = self._input_axes[port.name]
            axis = axes[self._choose(place, len(axes))]
            batch.new[port.name] = batch.old[port.name]
            self._place(port.name, None if axis is None else BatchPlace(axis, 1, (place,)))

    def _place(self, name: str, placement: BatchPlace | None) -> None:
        batch = self._batch
        if placement is None:
            batch.placements.pop(name, None)
            return
        batch.placements[name] = placement
        shape = batch.grown_shape(name, placement.axis)
        if batch.new[name].shape != shape:
            batch.new[name] = Fact(batch.old[name].dtype, shape, batch.old[name].container)

    def _visit(self, place: int, node: Node) -> Patch:
        site = NodeContext(self._batch, node)
        self._option_counts.pop(place, None)
        if site.batched and node.kind in RESHAPING and site.anchor == node.inputs[0]:
            new = self._reshape(place, site)
        else:
            if site.batched:
                require_apart(site)
            new = mended(site) if site.batched else with_shared_operands(site)
            self._infer(site, new)
            for name in filter(None, node.outputs):
                self._place(name, self._placement_of(name, site))
        return Patch([*site.nodes, new], site.constants)

    def _infer(self, site: NodeContext, node: Node) -> None:
        facts: Facts = self._batch.new
        facts.update((name, Fact.of(tensor)) for name, tensor in site.constants.items())
        for each in (*site.nodes, node):
            facts.add(each, self._declared)
        if node.result in facts.errors and node.result not in self._batch.old.errors:
            raise Mixed("has operands that fit only the present number of samples")

    def _reshape(self, place: int, site: NodeContext) -> Node:
        batch = self._batch
        node = site.node
        shape = batch.old[node.result].shape
        batch.new.add(node)
        if shape is None:
            self._place(node.result, batch.placements[site.anchor])
            return node
        options = placements_after_reshape(site)
        if not options:
            raise Mixed("cuts through the samples")
        unaided = [] if node.result in batch.new.errors else self._grown_axes(node.result)
        is_intended = node.kind == "Reshape" and site.follows_batch(node.inputs[1])
        options.sort(key=lambda each: [each.axis] != unaided or not (is_intended or shape[each.axis] == batch.size))
        chosen = options[self._choose(place, len(options))]
        is_unknown = not isinstance(shape[chosen.axis], int) and not unaided and chosen.axis == site.axis
        fits = not shapes_clash(batch.new[node.result].shape, batch.grown_shape(node.result, chosen.axis))
        if not (fits and (unaided == [chosen.axis] or is_unknown)):
            node = reshaped(site, chosen.axis)
            self._infer(site, node)
        choices = self._choices_behind(site.node)
        if len(options) > 1:
            choices += (place,)
        self._place(node.result, replace(chosen, choices=choices))
        return node

    def _grown_axes(self, name: str) -> list[int]:
        old = self._batch.old[name].shape or ()
        new = self._batch.new[name].shape or ()
        pairs = enumerate(zip(old, new, strict=False))
        return [axis for axis, (was, now) in pairs if now != was and now == self._batch.grown(was)]

    def _placement_of(self, name: str, site: NodeContext) -> BatchPlace | None:
        batch = self._batch
        axes = self._grown_axes(name)
        if len(axes) > 1:
            raise Mixed("mixes each sample with every other")
        if not site.batched:
            return BatchPlace(axes[0], None) if axes else None
        if site.node.kind in SHAPE_READERS:
            return None
        axis = axes[0] if axes else self._assumed_axis(name, site)
        if shapes_clash(batch.new[name].shape, batch.grown_shape(name, axis)):
            raise Mixed("gives a size that depends on the number of samples")
        runs = [batch.placements[each].run for each in site.batched]
        run = site.result_run or next(filter(None, runs), None)
        extent = (batch.old[name].shape or (None,) * (axis + 1))[axis]
        if isinstance(extent, int) and isinstance(run, int) and not symbolic.quotient(extent, run * batch.size):
            raise Mixed("cuts through the samples")
        return BatchPlace(axis, run, self._choices_behind(site.node))

    def _assumed_axis(self, name: str, site: NodeContext) -> int:
        """Where inference cannot tell, the samples are taken to stay on their axis. The check has the last word."""
        shape = self._batch.new[name].shape
        if shape is None or (site.axis < len(shape) and not isinstance(shape[site.axis], int)):
            return site.axis
        if site.node.bodies:
            raise Mixed("has the number of samples built into its subgraph")
        raise Mixed("mixes the samples into one result")
