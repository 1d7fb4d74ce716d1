"""Run a model twice at once, node by node: in float32, and with every tensor rounded to float16.

Each node computes in float32 inside, as a kernel with a wide accumulator does. Its inputs and results are rounded,
unless it is one of the nodes that are kept in float32.
"""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxfix._evaluate.crashes import guarded
from onnxfix._evaluate.evaluator import CannotRun, Feed, RunFailed
from onnxfix._evaluate.tolerance import MASK_SHARE, Difference, Tolerance, worst
from onnxfix._float16.control import Both, run_loop, run_scan
from onnxfix._float16.decisions import MAGNIFICATIONS, changes, is_decision, is_no_tie, is_often_tipped, magnified
from onnxfix._float16.kernels import Kernels, is_single, widened
from onnxfix._float16.operands import Halved, halved, index_arithmetic, mask_sums, short_shape_tensors
from onnxfix._float16.ranges import Ranges
from onnxfix._graph import schemas
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Graph, Model, Node
from onnxfix._graph.op_classes import COMPARISONS, SHAPE_READERS
from onnxfix._inputs.capture import without_plugins
from onnxfix._support import progress
from onnxfix._support.errors import VerificationError

# An output of fewer elements can be near 0 by chance, and then any error is large beside it.
_FEW_ELEMENTS = 16
_REDRAWS = 7

_Values = MutableMapping[str, Both]


@dataclass
class Measurement:
    """What a run with float16's rounding showed: the ranges, the error, and where it arose."""

    # Of the float32 run.
    ranges: Ranges = field(default_factory=Ranges)
    # The largest difference at the outputs.
    difference: Difference = field(default_factory=lambda: Difference(informative=False))
    # By tensor: how an output or a decision went wrong.
    faults: dict[str, str] = field(default_factory=dict)
    # The largest error at an output or a decision, on the tolerance's scale.
    error: float = 0.0
    # The first decision in which rounding tipped a near tie.
    tie: str = ""
    # When counting ties: the decisions that rounding tips in many runs, by their first outputs.
    often_tipped: set[str] = field(default_factory=set)
    # When tipping: the largest share of an integer output that changed.
    changed_share: float = 0.0
    # When locating: the nodes at which the error first passed the tolerance.
    suspects: dict[str, str] = field(default_factory=dict)
    # The nodes that ran and gave values, by their first outputs.
    reached: set[str] = field(default_factory=set)
    evaluators: frozenset[str] = frozenset()
    # Why the run broke off.
    obstacle: str = ""
    # Whether made-up values stood in for a plugin's results.
    has_stand_ins: bool = False

    def add_fault(self, tensor: str, how: str, error: float) -> None:
        self.faults.setdefault(tensor, how)
        self.error = max(self.error, error)


@dataclass(frozen=True)
class Simulator:
    """Runs models with float16's rounding, on fixed inputs and with a fixed tolerance."""

    feeds: Sequence[Feed]
    tolerance: Tolerance
    seconds: float | None
    counts_ties: bool = False
    # The first outputs of decisions that are to fall the other way somewhere. No decision is then set right.
    tipping: frozenset[str] = frozenset()
    # Whether a mask is summed as if all of it were set.
    fills_masks: bool = False
    # Gives other inputs like the feed with a number, for a seed. A small output that misses is judged over several.
    redrawn: Callable[[int, int], Feed] | None = None

    def measure(self, model: Model, kept: Collection[str] = (), locate: bool = False) -> Measurement:
        """`kept` has the first outputs of the nodes that stay float32. Locating starts afresh after each suspect."""
        progress.stage("running the model in float16")
        return guarded(lambda: self._measure(model, kept, locate), "float16")

    def ranges(self, model: Model) -> Ranges | None:
        """Of the float32 run alone, which takes less than half the time. None if that does not reach its end."""
        try:
            measured = self.measure(model, {node.result for node in model.graph.all_nodes()})
        except (VerificationError, MemoryError):
            return None
        return None if measured.obstacle else measured.ranges

    def _measure(self, model: Model, kept: Collection[str], locate: bool) -> Measurement:
        stand_in = without_plugins(model)
        run = _Lockstep(stand_in, self, kept, locate)
        run.found.has_stand_ins = stand_in is not model
        try:
            with np.errstate(all="ignore"):
                for number, feed in enumerate(self.feeds):
                    run.whole(feed, number)
        except (CannotRun, RunFailed) as error:
            run.found.obstacle = str(error)
        return run.finished()


class _Lockstep:
    def __init__(self, model: Model, simulator: Simulator, kept: Collection[str], locate: bool) -> None:
        self._model = model
        self._tolerance = simulator.tolerance
        self._locates = locate
        self._counts_ties = simulator.counts_ties
        self._tipping = simulator.tipping
        self._redrawn = simulator.redrawn
        self._kernels = Kernels(model, simulator.seconds)
        self._constants = model.graph.all_constants()
        facts = facts_of(model)
        wide = short_shape_tensors(model).union(kept)
        nodes = model.graph.all_nodes()
        self._halved = {node.result: Halved() if node.result in wide else halved(node, facts) for node in nodes}
        self._indices = index_arithmetic(model)
        self._filled = mask_sums(model) if simulator.fills_masks else set()
        self._last_reads = {id(graph): _last_reads(graph) for graph in model.graph.graphs()}
        self.found = Measurement()
        # What the branches did that the samples do not take. It counts only where there is nothing better.
        self._untaken = Measurement()
        # By tensor: the floats from which a node selected nothing, as from the boxes of a frame of noise.
        self._unselected: dict[str, Both] = {}

    def whole(self, feed: Feed, number: int) -> None:
        self._unselected.clear()
        outputs = self._outputs(feed)
        for name, value in (outputs | self._pooled(outputs, number)).items():
            self._judge(name, value, f"the output {name!r}")
        if any(_is_empty(value) for value in outputs.values()):
            for name, value in self._unselected.items():
                self._judge(name, value, repr(name))

    def _outputs(self, feed: Feed) -> dict[str, Both]:
        graph = self._model.graph
        inputs = [Both.same(widened(feed[name])) for name in graph.input_names]
        return dict(zip(graph.output_names, self._graph(graph, inputs, {}), strict=True))

    def _pooled(self, outputs: Mapping[str, Both], number: int) -> dict[str, Both]:
        """The small outputs that miss the tolerance, each with its values on other inputs like these."""
        pools = {
            name: [value]
            for name, value in outputs.items()
            if is_single(value.exact) and value.exact.size < _FEW_ELEMENTS
            if self._tolerance.compare(value.exact, value.rounded).exceeded
        }
        if not (pools and self._redrawn):
            return {}
        for seed in range(1, _REDRAWS + 1):
            with self._speculating(Measurement()):
                others = self._outputs(self._redrawn(number, seed))
                for name, pool in pools.items():
                    pool += [others[name]] if others[name].exact.shape == pool[0].exact.shape else []
        return {
            name: Both(np.stack([each.exact for each in pool]), np.stack([each.rounded for each in pool]))
            for name, pool in pools.items()
        }

    def _judge(self, name: str, value: Both, place: str) -> None:
        difference = self._tolerance.compare(value.exact, value.rounded)
        self.found.changed_share = max(self.found.changed_share, difference.share)
        if self._tipping and 0 < difference.share <= MASK_SHARE:
            return
        self.found.difference = worst([self.found.difference, difference])
        self.found.error = max(self.found.error, difference.error)
        if difference.exceeded:
            self.found.add_fault(name, f"in {place}, {difference}", difference.error)

    def finished(self) -> Measurement:
        self.found.ranges = Ranges(self._untaken.ranges | self.found.ranges)
        self.found.reached |= self._untaken.reached
        self.found.evaluators = frozenset(self._kernels.evaluators)
        return self.found

    def _graph(self, graph: Graph, inputs: Sequence[Both], outer: _Values) -> list[Both]:
        own: dict[str, Both] = {}
        values = collections.ChainMap(own, outer)
        self._store(values, dict(zip(graph.input_names, inputs, strict=True)))
        for node, finished in zip(graph.nodes, self._last_reads[id(graph)], strict=True):
            results = self._control(node, values) or self._compute(node, values)
            self._store(values, results)
            is_empty = all(map(_is_empty, results.values()))
            if not is_empty:
                self.found.reached.add(node.result)
            selects_nothing = is_empty or (node.op in COMPARISONS and not results[node.result].exact.any())
            if selects_nothing and self.found is not self._untaken:
                read = {name: values[name] for name in node.inputs if name in values}
                self._unselected |= {n: v for n, v in read.items() if is_single(v.exact) and not _is_empty(v)}
            for name in finished:
                own.pop(name, None)
        return [self._read(name, values) for name in graph.output_names]

    def _store(self, values: _Values, new: Mapping[str, Both]) -> None:
        values.update(new)
        for name, value in new.items():
            if is_single(value.exact):
                self.found.ranges.note(name, value.exact)

    def _read(self, name: str, values: _Values) -> Both:
        if name in values:
            return values[name]
        constant = widened(self._constants[name].array)
        if is_single(constant) and name not in self.found.ranges:
            self.found.ranges.note(name, constant)
        return Both.same(constant)

    def _control(self, node: Node, values: _Values) -> dict[str, Both] | None:
        """None for a node that has to run as a whole."""
        if not node.bodies:
            return None
        inputs = [self._read(name, values) if name else None for name in node.inputs]
        results = None
        if node.kind == "If" and inputs[0]:
            branches = [node.attrs["else_branch"], node.attrs["then_branch"]]
            results = self._graph(branches.pop(bool(inputs[0].exact.item())), [], values)
            first = {inner.result for inner in branches[0].nodes[:1]}
            if first - self.found.reached - self._untaken.reached:
                with self._speculating(self._untaken):
                    self._graph(branches[0], [], values)
        elif node.kind == "Loop" or (node.kind == "Scan" and node.opset > 8):
            run = run_loop if node.op == "Loop" else run_scan
            results = run(node, inputs, lambda given: self._graph(node.attrs["body"], given, values))
        if results is None:
            return None
        return {name: value for name, value in zip(node.outputs, results, strict=False) if name}

    @contextlib.contextmanager
    def _speculating(self, aside: Measurement) -> Iterator[None]:
        found = self.found
        self.found = aside
        try:
            with contextlib.suppress(CannotRun, RunFailed):
                yield
        finally:
            self.found = found

    def _compute(self, node: Node, values: _Values) -> dict[str, Both]:
        half = self._halved[node.result]
        read = {name: self._read(name, values) for name in node.reads}
        if node.result in self._filled:
            read[node.inputs[0]] = Both.same(np.ones_like(read[node.inputs[0]].exact))
        narrowed = {node.inputs[index] for index in half.inputs}
        exact_inputs = {name: value.exact for name, value in read.items()}
        rounded_inputs = {
            name: self._kernels.rounded(value.rounded) if name in narrowed and not value.is_half else value.rounded
            for name, value in read.items()
        }
        exact = self._kernels.run(node, exact_inputs)
        rounded = exact
        is_same = all(rounded_inputs[name] is value for name, value in exact_inputs.items())
        if not (is_same or node.op in SHAPE_READERS or schemas.is_random(node)):
            rounded = self._rounded_results(node, exact_inputs, rounded_inputs, exact)
        results = {}
        for index, name in enumerate(node.outputs):
            if name:
                results[name] = self._result(node, exact[name], rounded[name], index in half.outputs)
        return results

    def _result(self, node: Node, exact: Any, rounded: Any, is_half: bool) -> Both:
        if is_half:
            rounded = self._kernels.rounded(rounded)
        if self._locates and rounded is not exact and (difference := self._tolerance.compare(exact, rounded)).exceeded:
            self.found.suspects.setdefault(node.result, str(difference))
            return Both(exact, exact, is_half)
        return Both(exact, rounded, is_half)

    def _rounded_results(self, node: Node, inputs: Feed, rounded_inputs: Feed, exact: Feed) -> dict[str, Any]:
        try:
            rounded = self._kernels.run(node, rounded_inputs)
        except RunFailed as error:
            self.found.add_fault(node.result, f"{node.op} {node.label!r} fails: {error}", math.inf)
            return dict(exact)
        if self._tipping:
            return self._tipped(node, inputs, rounded_inputs, exact) if node.result in self._tipping else rounded
        if self._counts_ties and any(is_decision(node, result) for result in exact.values()):
            sides = (self._kernels.run(node, magnified(inputs, rounded_inputs, by)) for by in MAGNIFICATIONS[-2:])
            if is_often_tipped(sum(changes(node, exact, side) for side in sides)):
                self.found.often_tipped.add(node.result)
        tipped = [
            name
            for name, result in exact.items()
            if isinstance(result, np.ndarray)
            if result.shape != rounded[name].shape
            or (is_decision(node, result) and not np.array_equal(result, rounded[name], is_single(result)))
        ]
        if tipped:
            difference = worst(self._tolerance.compare(value, rounded_inputs[name]) for name, value in inputs.items())
            operand = inputs[node.inputs[0]]
            if difference.exceeded:
                how = f"in the operands of {node.op} {node.label!r}, {difference}"
                self.found.add_fault(node.result, how, difference.error)
            elif self._is_on_indices(inputs) or is_no_tie(node, operand, exact[tipped[0]], rounded[tipped[0]]):
                self.found.add_fault(node.result, f"{node.op} {node.label!r} gives other results", math.inf)
            else:
                self.found.tie = self.found.tie or f"{node.op} {node.label!r}"
        return rounded | {name: exact[name] for name in tipped}

    def _tipped(self, node: Node, inputs: Feed, rounded_inputs: Feed, exact: Feed) -> dict[str, Any]:
        """The node's results at the least magnification of the rounding error that changes a decision."""
        for factor in MAGNIFICATIONS:
            results = self._kernels.run(node, magnified(inputs, rounded_inputs, factor))
            if changes(node, exact, results):
                return results
        return dict(exact)

    def _is_on_indices(self, inputs: Feed) -> bool:
        floats = [name for name, value in inputs.items() if is_single(value) and name not in self._constants]
        return bool(floats) and self._indices.issuperset(floats)


def _is_empty(value: Both) -> bool:
    return isinstance(value.exact, np.ndarray) and not value.exact.size


def _last_reads(graph: Graph) -> list[list[str]]:
    """For each node, the tensors that nothing needs after it."""
    needed = set(graph.output_names)
    finished = []
    for node in reversed(graph.nodes):
        finished.append([name for name in (*node.reads, *node.outputs) if name not in needed])
        needed.update(node.reads)
    return finished[::-1]
