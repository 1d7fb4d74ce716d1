"""Choose the nodes that stay float32: by their measured ranges, and then by where the rounding error grows."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from onnxfix._toolkit.graph import SELECT, SHAPE_READERS, Node
from onnxfix._toolkit.numbers import halved
from onnxfix._toolkit.simulator import Measurement, Simulator

from . import overflows
from .analysis import RangeAnalysis
from .epsilons import lost_epsilons
from .hazards import Hazard, HazardKind, reaches
from .indices import index_computations, index_hazard

# Each costs a run of the model.
_MOST_RETRIES = 4
# Beyond this share of the nodes, no few nodes are to blame.
_FEW_SHARE = 0.25
_FEW_NODES = 24
_WEIGHTED = frozenset({"Conv", "ConvTranspose", "Einsum", "GRU", "Gather", "Gemm", "LSTM", "MatMul", "RNN"})


@dataclass
class Kept:
    """The nodes that stay float32, by their first outputs, and the hazards that they stay for."""

    nodes: dict[str, Node] = field(default_factory=dict)
    hazards: list[Hazard] = field(default_factory=list)

    def add(self, hazard: Hazard | None, nodes: Iterable[Node]) -> None:
        new = {node.result: node for node in nodes if node.result not in self.nodes and node.op not in SHAPE_READERS}
        self.nodes |= new
        if new and hazard:
            self.hazards.append(hazard)

    def copy(self) -> Kept:
        return Kept(dict(self.nodes), list(self.hazards))


class Float32Search:
    """The search for the nodes that must stay float32.

    `kept` grows from step to step, and `measured` is the run with those nodes in float32.
    """

    def __init__(self, analysis: RangeAnalysis, simulator: Simulator, all_in_half: Measurement) -> None:
        self._analysis = analysis
        self._simulator = simulator
        self.kept = Kept()
        self._runs = {frozenset[str](): all_in_half}

    @property
    def measured(self) -> Measurement:
        return self._run(self.kept)

    @property
    def few_nodes(self) -> int:
        return max(_FEW_NODES, int(_FEW_SHARE * sum(1 for _ in self._analysis.model.graph.all_nodes())))

    def tighten(self) -> None:
        """From now on, ask for clearly less error than there is."""
        tolerance = self._simulator.tolerance
        difference = self.measured.difference
        share = 0.8 * difference.error / difference.tolerance
        atol = tolerance.atol and tolerance.atol * share
        self._simulator = replace(
            self._simulator, tolerance=replace(tolerance, rtol=difference.tolerance * share, atol=atol)
        )
        self._runs.clear()

    def _run(self, kept: Kept) -> Measurement:
        key = frozenset(kept.nodes)
        if key not in self._runs:
            self._runs[key] = self._simulator.measure(self._analysis.model, key)
        return self._runs[key]

    def _is_done(self) -> bool:
        return not self.measured.faults or bool(self.measured.obstacle)

    def keep_by_range(self) -> None:
        analysis = self._analysis
        for names, nodes in overflows.groups(overflows.overflowing(analysis), analysis):
            if computing := [node for node in nodes if node.result not in analysis.sizes]:
                self.kept.add(Hazard(HazardKind.OVERFLOW, computing[0], overflows.why(names, analysis)), computing)
        for node in overflows.long_sums(analysis):
            why = reaches("its sum reaches", overflows.inner_peak(node, analysis))
            self.kept.add(Hazard(HazardKind.SUM, node, why), [node])
        for computation in index_computations(analysis):
            if hazard := index_hazard(computation, analysis):
                self.kept.add(hazard, computation)
        for lost in lost_epsilons(analysis):
            self.kept.add(Hazard(HazardKind.EPSILON, lost.guard, lost.why), [lost.guard, *lost.nodes])

    def keep_unmeasured(self) -> None:
        """The arithmetic behind a selection that was empty on every input tried."""
        analysis = self._analysis
        reached = self._runs[frozenset()].reached
        nodes = (node for node in analysis.model.graph.all_nodes() if node.result not in reached)
        if found := [node for node in nodes if node.kind not in SELECT and halved(node, analysis.facts).outputs]:
            why = "no input tried gave it any values, so its range is not known; --input-data can show it"
            self.kept.add(Hazard(HazardKind.OVERFLOW, found[0], why), found)

    def keep_until_met(self) -> None:
        """From the cheapest remedy to the dearest. Each does nothing once the tolerance is met."""
        self.keep_by_error(self.few_nodes)
        self.keep_all_but_weights()
        self.keep_first_layers()

    def keep_all_but_weights(self) -> None:
        """Against an error that builds up everywhere. Most of the time and the size are in the nodes with weights."""
        if self._is_done():
            return
        facts = self._analysis.facts

        def has_weights(node: Node) -> bool:
            tensors = (facts[name].tensor for name in node.inputs)
            return node.op in _WEIGHTED and any(tensor and len(tensor.shape) > 1 for tensor in tensors)

        nodes = self._analysis.model.graph.all_nodes()
        others = [node for node in nodes if any(halved(node, facts)) and not has_weights(node)]
        if others:
            why = "the rounding of float16 builds up past the tolerance, so only nodes with weights can be float16"
            self.kept.add(Hazard(HazardKind.ROUNDING, others[-1], why), others)

    def keep_first_layers(self) -> None:
        """The last resort: bisect how much of the front stays float32, since later layers magnify its errors."""
        if self._is_done():
            return
        analysis = self._analysis
        nodes = [node for node in analysis.model.graph.all_nodes() if any(halved(node, analysis.facts))]
        left = [node for node in nodes if node.result not in self.kept.nodes]

        def with_first(count: int) -> Kept:
            trial = self.kept.copy()
            why = "the rounding of float16 up to here moves the outputs past the tolerance"
            trial.add(Hazard(HazardKind.ROUNDING, left[count - 1], why) if count else None, left[:count])
            return trial

        too_few = 0
        enough = len(left)
        while enough - too_few > max(1, len(left) // 16):
            middle = (too_few + enough) // 2
            if self._run(with_first(middle)).faults:
                too_few = middle
            else:
                enough = middle
        self.kept = with_first(enough)

    def keep_by_error(self, most_nodes: float) -> None:
        """Keep the nodes where the error passes the tolerance, and ever more of what feeds them, until it is met.

        Nothing changes if that takes more than `most_nodes` further nodes.
        """
        if self._is_done():
            return
        located = self._simulator.measure(self._analysis.model, self.kept.nodes, locate=True).suspects
        decisions = [name for name in self.measured.faults if not self._analysis.is_float(name)]
        suspects = self._writers([*located, *decisions] if located else self.measured.faults)
        depth = 0
        while len((trial := self._with_cones(suspects, depth)).nodes) - len(self.kept.nodes) <= most_nodes:
            measured = self._run(trial)
            if not measured.faults:
                self.kept = self._trimmed(suspects, depth)
                return
            depth = 2 * depth or 1
            if len(self._with_cones(suspects, depth).nodes) == len(trial.nodes):
                more = self._writers([*(node.result for node in suspects), *measured.faults])
                if len(more) == len(suspects) and depth > len(self._analysis.facts):
                    return
                suspects = more

    def _trimmed(self, suspects: list[Node], depth: int) -> Kept:
        """An error on the way need not reach the outputs, so try without the suspects of each operator."""
        for op, _ in collections.Counter(node.op for node in suspects).most_common(_MOST_RETRIES):
            fewer = [node for node in suspects if node.op != op]
            if not self._run(self._with_cones(fewer, depth)).faults:
                suspects = fewer
        return self._with_cones(suspects, depth)

    def _with_cones(self, suspects: Iterable[Node], depth: int) -> Kept:
        trial = self.kept.copy()
        for suspect in suspects:
            why = "the rounding of float16 grows past the tolerance here"
            trial.add(Hazard(HazardKind.ROUNDING, suspect, why), self._cone(suspect, depth))
        return trial

    def _cone(self, node: Node, depth: int) -> list[Node]:
        """The node, and the nodes that compute floats for it, up to `depth` steps back."""
        found = {node.result: node}
        front = [node]
        while front and depth:
            read = [name for each in front for name in _sources(each) if self._analysis.is_float(name)]
            front = [feeder for feeder in self._writers(read) if feeder.result not in found]
            found.update((feeder.result, feeder) for feeder in front)
            depth -= 1
        return [each for each in found.values() if each.result not in self._analysis.sizes]

    def _writers(self, names: Iterable[str]) -> list[Node]:
        """The input of a body comes from the node that owns the body."""
        nodes = (self._analysis.producer(name) or self._owners.get(name) for name in names)
        return list(dict.fromkeys(filter(None, nodes)))

    @functools.cached_property
    def _owners(self) -> dict[str, Node]:
        nodes = self._analysis.model.graph.all_nodes()
        return {name: node for node in nodes for body in node.bodies.values() for name in body.input_names}


def _sources(node: Node) -> list[str]:
    return [*node.inputs, *(name for body in node.bodies.values() for name in body.output_names)]
