"""Compare two whole models, and find where they part."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxfix._check.diff import same_tensor
from onnxfix._evaluate.evaluator import CannotRun, Evaluator, Feed, RunFailed
from onnxfix._evaluate.tolerance import Difference, Tolerance, nudged, worst
from onnxfix._evaluate.verdict import FAILED, PASSED, Verdict, unchecked
from onnxfix._graph import dtypes, op_classes
from onnxfix._graph.edits import map_graphs
from onnxfix._graph.extract import with_outputs
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Graph, Model, Node
from onnxfix._graph.tensor import Tensor
from onnxfix._inputs.sampler import Sample

_NOISE_MARGIN = 4


def computed_types(model: Model) -> set[int]:
    facts = facts_of(model)
    return {facts[name].dtype for node in model.graph.all_nodes() for name in node.outputs}


@dataclass(frozen=True)
class Divergence:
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
        want = Evaluator(with_outputs(self.first, names), self.seconds).run(feed)
        second = with_outputs(self.second, [self.renamed.get(name, name) for name in names])
        got = Evaluator(second, self.seconds).run(self.translated(feed))
        differences = dict(zip(names, map(self.tolerance.compare, want, got), strict=True))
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
        try:
            evaluator = Evaluator(self.second, self.seconds)
            runs = [evaluator.run(self.translated(sample.feed)) for sample in samples]
        except CannotRun as error:
            return unchecked(str(error))
        except RunFailed as error:
            return Verdict(FAILED, f"the result does not {'load' if error.loading else 'run'}: {error}")
        agreed = []
        excuse = ""
        for sample, results in zip(samples, runs, strict=True):
            got = dict(zip(self.second.graph.output_names, results, strict=True))
            differences = {
                name: self.tolerance.compare(want, got.get(self.renamed.get(name, name), dropped.get(name)))
                for name, want in zip(self.first.graph.output_names, sample.results, strict=True)
                if self.renamed.get(name, name) in got or name in dropped
            }
            wrong = {name: difference for name, difference in differences.items() if difference.exceeded}
            agreed += [d for name, d in differences.items() if name not in wrong and name not in dropped]
            if not wrong:
                continue
            excuse = self._excuse(sample, wrong, dropped)
            if not excuse:
                name, difference = next(iter(wrong.items()))
                parted = "".join(f"; the models part at {p.tensor!r}" for p in self.divergences(sample.feed)[:1])
                return Verdict(
                    FAILED, f"output {name!r}: {difference}{parted}", difference, frozenset({evaluator.name})
                )
        largest = worst(agreed)
        if excuse or not largest.informative:
            return unchecked(excuse or "the outputs were empty or all NaN on the inputs tried; pass --input-data")
        return Verdict(PASSED, "", largest, frozenset({evaluator.name}))

    def _excuse(self, sample: Sample, wrong: Mapping[str, Difference], dropped: Mapping[str, Any]) -> str:
        """Why outputs that differ prove nothing, if they do not."""
        if not dropped.keys().isdisjoint(wrong):
            return ""
        divergences = self.divergences(sample.feed)
        if divergences and all(self._is_tie(divergence.node) for divergence in divergences):
            node = divergences[0].node
            return f"the models agree up to {node.op} {node.label!r}, where rounding tips a near tie"
        wobble = {} if self.tolerance.is_explicit else self._wobble(sample, wrong)
        if wobble and all(wrong[name].error <= _NOISE_MARGIN * size for name, size in wobble.items()):
            return "rounding alone moves the original's outputs as far as they differ"
        # Where the original cannot meet the tolerance against itself, its outputs can settle nothing.
        if wobble and all(size > wrong[name].tolerance for name, size in wobble.items()) and self.parts_agree():
            return "rounding alone moves the original's outputs past the tolerance; part by part, the models agree"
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

    def _wobble(self, sample: Sample, wrong: Mapping[str, Difference]) -> dict[str, float]:
        """How far each of these outputs of the original moves when its inputs move by one unit in the last place."""
        rng = np.random.default_rng(1)
        wobble = dict.fromkeys(wrong, 0.0)

        # A model that reads only token ids has no float input to move, so its biases and gains move too.
        def shaken(graph: Graph) -> Graph:
            vectors = {n: t for n, t in graph.constants.items() if not t.is_weight and t.size > 8 and len(t.shape) == 1}
            return replace(
                graph, constants={**graph.constants, **{n: Tensor(nudged(t.array, rng)) for n, t in vectors.items()}}
            )

        for _ in range(3):
            try:
                evaluator = Evaluator(self.first.with_graph(map_graphs(self.first.graph, shaken)), self.seconds)
                moved = evaluator.run({n: nudged(v, rng) if np.size(v) > 8 else v for n, v in sample.feed.items()})
            except RunFailed:
                break
            for name, want, got in zip(self.first.graph.output_names, sample.results, moved, strict=True):
                if name in wobble:
                    wobble[name] = max(wobble[name], self.tolerance.compare(want, got).error)
            if all(wrong[name].error <= _NOISE_MARGIN * size for name, size in wobble.items()):
                break
        return wobble
