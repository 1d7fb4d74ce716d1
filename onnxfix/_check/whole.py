"""Compare two whole models, and find where they part."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxfix._check.diff import same_tensor
from onnxfix._evaluate.arbiter import NEAR_FLOAT64, Arbiter
from onnxfix._evaluate.compare import Comparison, verify
from onnxfix._evaluate.evaluator import Evaluator, Feed, values_of
from onnxfix._evaluate.near_ties import at_near_ties, changes_too_much
from onnxfix._evaluate.rounding import WITHIN_ROUNDING, Sensitivity, nudged
from onnxfix._evaluate.tolerance import Difference, Tolerance
from onnxfix._evaluate.verdict import PASSED, Verdict
from onnxfix._graph import dtypes, op_classes
from onnxfix._graph.edits import map_graphs
from onnxfix._graph.extract import with_outputs
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Graph, Model, Node
from onnxfix._graph.tensor import Tensor
from onnxfix._inputs.sampler import Sample


@dataclass(frozen=True)
class Divergence:
    """A tensor at which two models part."""

    node: Node
    tensor: str
    difference: Difference


@dataclass
class ModelPair:
    """Two models, and the second one's name for each tensor of the first that was renamed."""

    first: Model
    second: Model
    renamed: Mapping[str, str]
    tolerance: Tolerance
    seconds: float | None
    # Whether every part in which the two differ agrees when it is given the first model's own values.
    parts_agree: Callable[[], bool] = lambda: False

    def translated(self, feed: Feed) -> Feed:
        return {self.renamed.get(name, name): value for name, value in feed.items()}

    def divergences(self, feed: Feed) -> list[Divergence]:
        """The tensors of one name that differ, in order, leaving out those that merely follow from an earlier one."""
        written = {name for node in self.second.graph.nodes for name in node.outputs if name}
        names = [
            name for node in self.first.graph.nodes for name in node.outputs if self.renamed.get(name, name) in written
        ]
        if not names:
            return []
        theirs = [self.renamed.get(name, name) for name in names]
        want = values_of(self.first, names, feed, self.seconds)
        got = values_of(self.second, theirs, self.translated(feed), self.seconds)
        compared = Comparison(names, list(want.values()), [got[name] for name in theirs], self.tolerance)
        differences = dict(zip(names, compared.differences, strict=True))
        found = []
        tainted: set[str] = set()
        for node in self.first.graph.nodes:
            wrong = [name for name in node.outputs if name in differences and differences[name].exceeded]
            follows = not tainted.isdisjoint(node.reads)
            if wrong and not follows:
                found.append(Divergence(node, wrong[0], differences[wrong[0]]))
            if wrong or follows:
                tainted.update(node.outputs)
        return found

    def check(self, samples: Sequence[Sample], dropped: Mapping[str, Any]) -> Verdict:
        """`dropped` has the values that were reported for outputs that the second model lacks."""
        runs = []
        for sample in samples:
            want = dict(zip(self.first.graph.output_names, sample.results, strict=True))
            if (recorded := Comparison.by_name(want, dropped, self.tolerance)).wrong:
                return recorded.failure()
            kept = {name: value for name, value in want.items() if name not in dropped}
            runs.append((self.translated(sample.feed), self.translated(kept)))
        return verify(
            self.second, runs, self.tolerance, self.seconds, lambda n, missed: self._explain(samples[n].feed, missed)
        )

    def _explain(self, feed: Feed, missed: Comparison) -> Verdict:
        """Passed if each wrong output is shown to be rounding or a near tie. Else says where the models part."""
        first_names = {self.renamed.get(name, name): name for name in self.first.graph.output_names}
        second_names = missed.names
        missed = replace(missed, names=[first_names[name] for name in second_names])
        reasons = at_near_ties(self.first, feed, missed, self.seconds)
        if not self.tolerance.is_explicit and not self.tolerance.overall:
            sides = (with_outputs(self.first, missed.names), with_outputs(self.second, second_names))
            excused = Arbiter(*sides, self.seconds).excused(feed, self.translated(feed), missed)
            reasons |= {missed.names[position]: NEAR_FLOAT64 for position in excused}
        left = missed.only([position for position in missed.wrong if missed.names[position] not in reasons])
        divergences = self.divergences(feed) if left.names else []
        if left.names and (reason := self._excuse(feed, left, divergences)):
            for name, difference in zip(left.names, left.differences, strict=True):
                reasons[name] = (
                    f"{reason}, in {100 * difference.share:.2g}% of {name!r}" if difference.share else reason
                )
        outputs = {self.renamed.get(name, name): Verdict(PASSED, reason) for name, reason in reasons.items()}
        if reasons.keys() >= set(left.names):
            return Verdict(PASSED, "; ".join(dict.fromkeys(reasons.values())), outputs=outputs)
        failure = left.failure()
        parted = "".join(f"; the models part at {each.tensor!r}" for each in divergences[:1])
        return replace(failure, reason=failure.reason + parted, outputs=outputs)

    def _excuse(self, feed: Feed, missed: Comparison, divergences: Sequence[Divergence]) -> str:
        """Where the outputs themselves settle nothing, the parts have to."""
        if divergences and all(self._is_tie(divergence.node) for divergence in divergences):
            # In float16 every part differs, and its pass has followed each of them past the ties.
            if self.tolerance.overall:
                holds = not any(changes_too_much(self.first, missed, position) for position in missed.wrong)
            else:
                holds = self.parts_agree()
            node = divergences[0].node
            return f"but for a near tie at {node.op} {node.label!r}" if holds else ""
        if self.tolerance.is_explicit:
            return ""
        sensitivity = Sensitivity.measured(missed, functools.partial(self._run_nudged, feed, missed.names))
        # A tie that the nudges tip would explain any difference.
        if sensitivity.explains_the_difference and all(map(math.isfinite, sensitivity.errors)):
            return WITHIN_ROUNDING
        if (sensitivity.explains_the_difference or sensitivity.exceeds_the_tolerance) and self.parts_agree():
            return "part by part, since rounding alone moves the original's outputs past the tolerance"
        return ""

    def _is_tie(self, node: Node) -> bool:
        """A step function that both models compute alike, on inputs that agree."""
        result = self.renamed.get(node.result, node.result)
        twin = next((other for other in self.second.graph.nodes if other.result == result), None)
        if not op_classes.is_step(node) or twin is None or twin.op != node.op:
            return False
        ours = facts_of(self.first)
        theirs = facts_of(self.second)
        for name, other in zip(node.inputs, twin.inputs, strict=False):
            first = ours[name].tensor
            second = theirs[other].tensor
            if self.renamed.get(name, name) != other or (first and not (second and same_tensor(first, second))):
                return False
        return ours[node.inputs[0]].dtype in dtypes.FLOATS and node.inputs[0] not in self.first.graph.input_names

    def _run_nudged(self, feed: Feed, names: Sequence[str], rng: np.random.Generator) -> list[Any]:
        """A model that reads only token ids has no float input to move, so its biases and gains move too."""

        def shaken(graph: Graph) -> Graph:
            vectors = {n: t for n, t in graph.constants.items() if not t.is_weight and t.size > 8 and len(t.shape) == 1}
            return graph.with_nodes(list(graph.nodes), {n: Tensor(nudged(t.array, rng)) for n, t in vectors.items()})

        evaluator = Evaluator(self.first.with_graph(map_graphs(self.first.graph, shaken)), self.seconds)
        moved = evaluator.outputs({n: nudged(v, rng) if np.size(v) > 8 else v for n, v in feed.items()})
        return [moved[name] for name in names]
