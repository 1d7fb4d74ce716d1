"""Check one region: the old nodes against the new, on real values and on values chosen to expose faults."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from onnxfix._check.capture import fragment, noise, runnable
from onnxfix._check.evaluator import CannotRun, Evaluator, Feed, RunFailed
from onnxfix._check.regions import Diff, Region
from onnxfix._check.tolerance import Difference, Tolerance, nudged, worst
from onnxfix._check.verdict import FAILED, PASSED, Verdict, unchecked
from onnxfix._graph import dtypes, schemas
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Graph

# Unit noise hides a dropped epsilon and a missing upper bound.
_SCALES = (1.0, 1e-3, 30.0)
_NOISE_MARGIN = 4
# Float operands that decide a shape or must be positive keep their real values.
_SETTINGS = frozenset(
    [
        "indices",
        "scales",
        "roi",
        "start",
        "limit",
        "delta",
        "depth",
        "ratio",
        "y_scale",
        "x_scale",
        "a_scale",
        "b_scale",
        "w_scale",
        "var",
        "input_var",
        "rois",
    ]
)
# Integer inputs are redrawn only where no node could take them for a size or an index.
_ARITHMETIC = frozenset(
    [
        "Abs",
        "Add",
        "ArgMax",
        "ArgMin",
        "BitShift",
        "BitwiseAnd",
        "BitwiseNot",
        "BitwiseOr",
        "BitwiseXor",
        "Cast",
        "Clip",
        "CumSum",
        "Equal",
        "Greater",
        "GreaterOrEqual",
        "Less",
        "LessOrEqual",
        "Max",
        "Min",
        "Mod",
        "Mul",
        "Neg",
        "ReduceMax",
        "ReduceMin",
        "Relu",
        "Sign",
        "Sub",
        "Where",
    ]
)
# These refuse or define every index, negative ones too. The number counts their inputs up to the indices.
_TAKE_ANY_INDEX = {"OneHot": 1, "Gather": 2, "GatherElements": 2, "GatherND": 2}


class Trial:
    """A region as two small graphs that can be run."""

    def __init__(self, diff: Diff, region: Region) -> None:
        self.diff, self.region = diff, region
        # A tensor that was folded is checked in its own region, and is a constant to all the others.
        self.old = fragment(diff.before, region.old, [old for old, _ in region.pairs], diff.for_old_side)
        self.new = fragment(diff.after, region.new, [new for _, new in region.pairs], diff.for_new_side)
        self.inputs = list(dict.fromkeys([*self.old.free_names, *self.new.free_names]))

    @functools.cached_property
    def key(self) -> Hashable:
        """Equal for regions that differ only in names and in the weights that both sides read."""
        facts, numbers = facts_of(self.diff.before), dict[str, int]()

        def number(name: str) -> int:
            return numbers.setdefault(name, len(numbers))

        def describe(graph: Graph, other: Graph) -> Hashable:
            nodes = tuple(
                (n.kind, n.opset, n.attrs_key, tuple(map(number, n.inputs)), tuple(map(number, n.outputs)))
                for n in graph.nodes
            )
            constants = tuple(
                (number(name), (t.dtype, t.shape) if t.is_weight and other.constants.get(name) is t else t.key)
                for name, t in graph.constants.items()
            )
            return nodes, constants, tuple(map(number, graph.output_names))

        sides = describe(self.old, self.new), describe(self.new, self.old)
        # Integers are sizes and indices, so they make each use of a rewrite its own case.
        inputs = [(number(name), facts[name].declaration().key) for name in self.inputs]
        return sides, tuple(inputs), tuple(name for name in self.inputs if facts[name].dtype not in dtypes.FLOATS)

    @property
    def input_bytes(self) -> int:
        shapes = (facts_of(self.diff.before)[name].shape or (None,) * 3 for name in self.inputs)
        return sum(4 * math.prod(size if isinstance(size, int) else 32 for size in shape) for shape in shapes)

    def check(self, captured: Sequence[Feed], tolerance: Tolerance, seconds: float | None) -> Verdict:
        feeds = self._complete(captured)
        if not feeds:
            return unchecked("its inputs could be neither computed nor made up")
        facts = facts_of(self.diff.before)
        tolerance = tolerance.after(
            facts[name].dtype for node in self.region.old for name in (*node.outputs, *node.inputs[:1])
        )
        try:
            old = runnable(self.diff.before, self.old, feeds[0], seconds)
            try:
                new = runnable(self.diff.after, self.new, feeds[0], seconds)
            except RunFailed as error:
                return Verdict(FAILED, f"the new nodes do not load: {error}")
            return self._compare(old, new, feeds, tolerance)
        except (CannotRun, RunFailed) as error:
            return unchecked(str(error))

    def _complete(self, captured: Sequence[Feed]) -> list[Feed]:
        if feeds := [feed for feed in captured if all(name in feed for name in self.inputs)]:
            return feeds
        facts = facts_of(self.diff.before)
        feed = {name: captured[0][name] if name in captured[0] else noise(facts[name]) for name in self.inputs}
        return [] if any(value is None for value in feed.values()) else [feed]

    def _compare(self, old: Evaluator, new: Evaluator, feeds: list[Feed], tolerance: Tolerance) -> Verdict:
        evaluators = frozenset({old.name, new.name})
        agreed: list[Difference] = []
        excuse = "the results were empty or all NaN"
        for feed, is_real in self._probes(feeds):
            try:
                want = old.run(feed)
            except RunFailed as error:
                excuse = f"the original nodes do not run on any probe: {error}" if not agreed else excuse
                continue
            try:
                got = new.run(feed)
            except RunFailed as error:
                return Verdict(FAILED, f"the new nodes fail to run: {error}", evaluators=evaluators)
            difference = worst(map(tolerance.compare, want, got))
            if not difference.exceeded:
                agreed.append(difference)
            elif (is_real and tolerance.is_explicit) or not self._is_noise(old, feed, want, got, tolerance):
                return Verdict(FAILED, str(difference), difference, evaluators)
            else:
                excuse = "rounding alone moves the results by more than the tolerance"
        largest = worst(agreed)
        return Verdict(PASSED, "", largest, evaluators) if largest.informative else unchecked(excuse)

    def _is_noise(self, old: Evaluator, feed: Feed, want: list[Any], got: list[Any], tolerance: Tolerance) -> bool:
        """Whether moving the inputs by one unit in the last place moves the old results about as far."""
        rng, wobble = np.random.default_rng(1), [0.0] * len(want)
        for _ in range(3):
            try:
                moved = old.run({name: nudged(feed[name], rng) if name in self._data else feed[name] for name in feed})
            except RunFailed:
                return False
            wobble = [max(size, tolerance.compare(a, b).error) for size, a, b in zip(wobble, want, moved, strict=True)]
        differences = map(tolerance.compare, want, got)
        return all(
            not d.exceeded or d.error <= _NOISE_MARGIN * size for d, size in zip(differences, wobble, strict=True)
        )

    @functools.cached_property
    def _data(self) -> set[str]:
        """The inputs that may take any value."""
        facts, nodes = facts_of(self.diff.before), list(self.old.all_nodes())
        settings = {
            name
            for node in nodes
            if (schema := schemas.of(node)) and schema.inputs
            for index, name in enumerate(node.inputs)
            if schema.input(index).name in _SETTINGS or schema.input(index).dtypes <= {dtypes.INT32, dtypes.INT64}
        }
        arithmetic = all(node.op in _ARITHMETIC for node in nodes) or (len(nodes) == 1 and nodes[0].op != "Pow")
        if len(nodes) == 1 and nodes[0].op in _TAKE_ANY_INDEX:
            settings.difference_update(nodes[0].inputs[: _TAKE_ANY_INDEX[nodes[0].op]])
        return {
            name
            for name in self.inputs
            if name not in settings and facts[name].tensor is None and facts[name].symbols is None
            if arithmetic or facts[name].dtype not in dtypes.INTEGERS
        }

    def _probes(self, feeds: list[Feed]) -> Iterator[tuple[Feed, bool]]:
        rng = np.random.default_rng(0)
        only_shapes = all(
            node.op in ("Shape", "Size") for node in self.old.nodes if self._data.intersection(node.reads)
        )
        for index, feed in enumerate(feeds):
            feed = {name: feed[name] for name in self.inputs}
            yield feed, True
            for scale in () if only_shapes else _SCALES[: 1 if index else None]:
                yield (
                    feed | {name: _redrawn(feed[name], scale, rng) for name in self.inputs if name in self._data},
                    False,
                )


def _redrawn(value: Any, scale: float, rng: np.random.Generator) -> Any:
    if not isinstance(value, np.ndarray) or value.dtype.kind in "OUS":
        return value
    if value.dtype == bool:
        return np.asarray(~value if scale == 1 else rng.random(value.shape) < 0.5)
    if value.dtype.kind == "i" and scale < 1 and value.min(initial=0) >= 0:
        return np.asarray(-1 - value)  # An index that was in range still is.
    if value.dtype.kind in "iu":
        size = rng.integers(1, 120 if scale > 1 else 9, value.shape)
        return np.asarray(size * rng.choice([1, -1] if value.dtype.kind == "i" else [1], value.shape), value.dtype)
    return np.asarray(rng.standard_normal(value.shape, np.float32) * scale).astype(value.dtype)
