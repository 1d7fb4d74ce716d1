"""Copies of a region's inputs at other sizes, and what running them would cost."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from onnxfix._check import valid_inputs
from onnxfix._check.probes.edge_sizes import Axis
from onnxfix._check.trial import Trial
from onnxfix._evaluate.evaluator import CannotRun, Evaluator, Feed, RunFailed
from onnxfix._graph import dtypes
from onnxfix._graph.dtypes import Array
from onnxfix._graph.facts import Fact
from onnxfix._graph.inference import Facts, facts_of
from onnxfix._graph.ir import Graph
from onnxfix._graph.symbolic import Dim, is_symbolic
from onnxfix._graph.tensor import Tensor
from onnxfix._inputs.capture import runnable

AxisSizes = Mapping[Axis, int]

_SMALL_VALUE_ELEMENTS = 64
# An input of which only the sizes are read is never written, so it takes only address space.
_MEASURED_DISCOUNT = 16
# No copy is larger than this, unless the real input is.
_MOST_ELEMENTS = 1 << 26
# One axis of their result can be a product of several sizes, far longer than any.
_MADE_TO_SIZE = ("ConstantOfShape", "Expand", "Range", "Tile")


class Copies:
    """Makes copies of a region's inputs at other sizes. `real` has the values that the model gave the region."""

    def __init__(self, trial: Trial, real: Feed, seconds: float | None) -> None:
        self._trial = trial
        self._real = real
        self._seconds = seconds
        self._scatters = any(map(valid_inputs.needs_distinct_indices, trial.old_nodes))

    def resized(self, sizes: AxisSizes) -> Feed | None:
        """Inputs of these sizes, with the data still to be drawn. None if the model could not make them."""
        feed = {**self._real, **self._measured(sizes)}
        for name, domain in self._trial.domains.items():
            real = self._real[name]
            shape = _numbers_for(name, real.shape, sizes)
            if math.prod(shape) > max(_MOST_ELEMENTS, real.size):
                return None
            if not domain.is_setting or not real.size:
                feed[name] = np.zeros(shape, real.dtype)
            elif self._scatters and math.prod(shape) > real.size:
                return None  # Repeated indices would update one place twice, which ONNX leaves undefined.
            else:
                feed[name] = np.resize(real, shape)
        if self._trial.lead_in.nodes:
            try:
                feed.update(zip(self._trial.lead_in.output_names, self._lead_in.run(feed), strict=True))
            except (CannotRun, RunFailed):
                return None
        return feed

    def at_first_index(self, feed: Feed) -> Feed | None:
        """For sizes at which the real indices are out of range."""
        indices = [name for name, domain in self._trial.domains.items() if domain.is_setting and not domain.is_float]
        if not indices or self._scatters:
            return None
        return {**feed, **{name: np.zeros_like(feed[name]) for name in indices}}

    def cropped(self, feed: Feed, sizes: Sequence[int], length: int) -> Feed:
        """Every axis that has one of these sizes, static or not, cut to that length."""

        def crop(value: Array) -> Array:
            return value[(..., *(slice(length if size in sizes else None) for size in value.shape))]

        return {name: crop(value) if name in self._trial.domains else value for name, value in feed.items()}

    def input_elements(self, sizes: AxisSizes) -> int:
        total = 0
        for name, domain in self._trial.domains.items():
            elements = math.prod(_numbers_for(name, self._real[name].shape, sizes))
            total += elements // _MEASURED_DISCOUNT if domain.is_measured else elements
        return total

    def makes_at_most(self, elements: int, sizes: AxisSizes) -> bool:
        """Whether the tensors of each side would hold no more than this in all."""
        trial = self._trial
        if self._estimate(sizes) <= elements:
            return True
        if sum(tensor_sizes(trial.lead_in, self._measured(sizes))) > elements:
            return False
        feed = self.resized(sizes)
        return feed is None or all(sum(tensor_sizes(side, feed)) <= elements for side in (trial.new, trial.old))

    def _estimate(self, sizes: AxisSizes) -> float:
        """Quick, and on the high side: each size that the inputs do not have is taken for their longest."""
        trial = self._trial
        known: dict[Dim, int] = {axis.symbol: size for axis, size in sizes.items()}
        longest = max(sizes.values())
        total = 0
        for model, graph in (
            (trial.diff.before, trial.lead_in),
            (trial.diff.before, trial.old),
            (trial.diff.after, trial.new),
        ):
            facts = facts_of(model)
            for op, name in ((node.kind, name) for node in graph.all_nodes() for name in node.outputs if name):
                shape = facts[name].shape
                if shape is None:
                    return math.inf
                if op in _MADE_TO_SIZE and any(is_symbolic(size) and size not in known for size in shape):
                    return math.inf
                total += math.prod(size if isinstance(size, int) else known.get(size, longest) for size in shape)
        return total

    def _measured(self, sizes: AxisSizes) -> dict[str, Array]:
        real = {node.result: self._real[node.result] for node in self._trial.measures}
        return {
            name: np.array(_numbers_for(name, value.flat, sizes), np.int64).reshape(value.shape)
            for name, value in real.items()
        }

    @functools.cached_property
    def _lead_in(self) -> Evaluator:
        return runnable(self._trial.diff.before, self._trial.lead_in, self._real, self._seconds)


def _numbers_for(holder: str, real: Iterable[int], sizes: AxisSizes) -> list[int]:
    changed = {axis.index: size for axis, size in sizes.items() if axis.holder == holder}
    return [changed.get(index, size) for index, size in enumerate(real)]


def tensor_sizes(graph: Graph, feed: Feed) -> list[int]:
    """The elements of each tensor that running the graph would make, as far as inference can tell."""
    facts = Facts({name: _fact_of(value) for name, value in feed.items() if isinstance(value, np.ndarray)})
    facts.enter(replace(graph, inputs=()), [])
    made = (facts[name].static_shape for node in graph.all_nodes() for name in node.outputs)
    return [math.prod(shape) for shape in made if shape is not None]


def _fact_of(value: Array) -> Fact:
    if value.size <= _SMALL_VALUE_ELEMENTS and value.ndim < 2:
        return Fact.of(Tensor(value))
    return Fact(dtypes.from_numpy(value.dtype), value.shape)
