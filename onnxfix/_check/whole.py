"""Compare two whole models, and find where they part."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxfix._check.diff import same_tensor
from onnxfix._evaluate.compare import Comparison, verify
from onnxfix._evaluate.evaluator import Evaluator, Feed, values_of
from onnxfix._evaluate.rounding import Sensitivity, nudged
from onnxfix._evaluate.tolerance import Difference, Tolerance
from onnxfix._evaluate.verdict import Verdict, unchecked
from onnxfix._graph import dtypes, op_classes
from onnxfix._graph.edits import map_graphs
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
        """Why outputs that differ prove nothing, or else where the models part."""
        first_names = {self.renamed.get(name, name): name for name in self.first.graph.output_names}
        missed = replace(missed, names=[first_names[name] for name in missed.names])
        divergences = self.divergences(feed)
        if divergences and all(self._is_tie(divergence.node) for divergence in divergences):
            node = divergences[0].node
            return unchecked(f"the models agree up to {node.op} {node.label!r}, where rounding tips a near tie")
        if not self.tolerance.is_explicit:
            sensitivity = Sensitivity.measured(missed, functools.partial(self._run_nudged, feed, missed.names))
            if sensitivity.explains_the_difference:
                return unchecked("rounding alone moves the original's outputs as far as they differ")
            if sensitivity.exceeds_the_tolerance and self.parts_agree():
                return unchecked(
                    "rounding alone moves the original's outputs past the tolerance; part by part, the models agree"
                )
        failure = missed.failure()
        parted = "".join(f"; the models part at {each.tensor!r}" for each in divergences[:1])
        return replace(failure, reason=failure.reason + parted)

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
