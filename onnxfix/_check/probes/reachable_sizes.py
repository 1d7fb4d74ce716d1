"""Whether a model can bring a region to sizes at which it differs. Only inputs that the whole model takes count."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from onnxfix._check.origins import origins_of
from onnxfix._check.probes.comparison import Agreement, RegionComparison
from onnxfix._check.probes.copies import tensor_sizes
from onnxfix._check.probes.edge_sizes import Axis
from onnxfix._check.probes.edge_values import with_noise
from onnxfix._check.probes.probe import Probe, ProbeKind
from onnxfix._evaluate.crashes import CrashLog
from onnxfix._evaluate.evaluator import CannotRun, Evaluator, Feed, RunFailed
from onnxfix._graph.caveats import Condition
from onnxfix._graph.extract import with_outputs
from onnxfix._graph.ir import Model
from onnxfix._inputs.capture import Capture
from onnxfix._inputs.constraints import Place
from onnxfix._inputs.shapes import Shapes

_LARGEST_TENSOR = 1 << 27


def shares_sizes(model: Model) -> bool:
    """Whether two inputs give one name to a size, which promises nothing to onnxruntime."""
    names = [{size for size in port.fact.shape or () if isinstance(size, str)} for port in model.graph.inputs]
    return sum(map(len, names)) > len(set[str]().union(*names))


class ReachableSizes:
    """Finds out whether a model can bring a region to given sizes.

    `samples` are inputs that the model ran on. `feed_in` makes others, or None for shapes that are ruled out.
    """

    def __init__(
        self,
        comparison: RegionComparison,
        samples: Sequence[Feed],
        feed_in: Callable[[Shapes], Feed | None],
        crashes: CrashLog,
    ) -> None:
        self._comparison = comparison
        self._trial = comparison.trial
        self._model = comparison.trial.diff.before
        self._samples = samples
        self._feed_in = feed_in
        self._crashes = crashes
        self._tried: set[frozenset[tuple[Place, int]]] = set()

    def confirms(self, kind: ProbeKind, sizes: Mapping[Axis, int]) -> bool:
        """Where the model cannot be asked, a size stands, unless the probe parted sizes that were always equal."""
        stands = kind is not ProbeKind.UNEQUAL_SIZES
        is_bounded = Condition.WITHIN_RANGE in self._comparison.conditions
        by_values = origins_of(self._model).sized_by_values
        if stands and not is_bounded and any(axis.tensor in by_values for axis in sizes):
            return True
        for changes in self._candidates(kind, sizes):
            if frozenset(changes.items()) in self._tried:
                continue
            self._tried.add(frozenset(changes.items()))
            try:
                if self._differs_at(kind, changes):
                    return True
            except CannotRun:
                return stands
        return False

    @functools.cached_property
    def _groups(self) -> list[list[Place]]:
        """The dynamic axes of the model's inputs, with those together that were equal in every sample."""
        groups: dict[tuple[int, ...], list[Place]] = collections.defaultdict(list)
        for port in self._model.graph.inputs:
            shapes = [getattr(sample.get(port.name), "shape", ()) for sample in self._samples]
            for axis, observed in enumerate(zip(*shapes, strict=False)):
                if port.fact.shape is None or not isinstance(port.fact.shape[axis], int):
                    groups[observed].append((port.name, axis))
        return list(groups.values())

    def _size_at(self, place: Place) -> int:
        return int(self._samples[0][place[0]].shape[place[1]])

    def _candidates(self, kind: ProbeKind, sizes: Mapping[Axis, int]) -> Iterator[dict[Place, int]]:
        """Sizes for the model's inputs that may lead to these, the likeliest first."""
        places = [place for group in self._groups for place in group]
        direct = {
            (axis.tensor, axis.index): size for axis, size in sizes.items() if (axis.tensor, axis.index) in places
        }
        by_real_size = {axis.observed[0]: size for axis, size in sizes.items()}
        yield {place: by_real_size.get(self._size_at(place), self._size_at(place)) for place in places} | direct
        moves = {(axis.observed[0], size) for axis, size in sizes.items() if size != axis.observed[0]}
        parts = list(self._groups)
        if kind is ProbeKind.UNEQUAL_SIZES:
            parts += [[place] for group in self._groups if len(group) > 1 for place in group]
        else:
            parts += [[place for place in places if place[1] > 0], places]
        for real, wanted in sorted(moves, key=lambda move: move[1]):
            for scaled in (_unchanged, _by_stride, _by_offset):
                for part in parts:
                    yield {place: scaled(self._size_at(place), real, wanted) for place in part}

    def _differs_at(self, kind: ProbeKind, changes: Mapping[Place, int]) -> bool:
        shapes = {
            name: tuple(changes.get((name, axis), size) for axis, size in enumerate(getattr(value, "shape", ())))
            for name, value in self._samples[0].items()
        }
        feed = self._feed_in(shapes)
        if feed is None:
            return False
        if max(tensor_sizes(self._model.graph, feed), default=0) > _LARGEST_TENSOR:
            raise CannotRun("the run would take too much memory")
        values = self._region_inputs(feed, str(shapes))
        if values is None:
            return False
        noisy = Probe(kind, with_noise(values, self._trial.domains, np.random.default_rng(0)))
        return any(self._comparison.judge(probe).result is Agreement.DIFFERS for probe in (Probe(kind, values), noisy))

    @functools.cached_property
    def _whole(self) -> tuple[list[str], Evaluator]:
        """The model, with the tensors that lead into the region as further outputs."""
        seconds = self._comparison.seconds
        needs = Capture(self._model, {}, seconds).outer_needs(self._trial.region.scope, self._trial.inputs)
        graph = self._model.graph
        names = list(dict.fromkeys([*graph.output_names, *sorted(needs - set(graph.input_names))]))
        try:
            return names, Evaluator(with_outputs(self._model, names), seconds)
        except RunFailed as error:
            raise CannotRun(str(error)) from None

    def _region_inputs(self, feed: Feed, description: str) -> Feed | None:
        """None if the model does not take the feed."""
        names, evaluator = self._whole
        try:
            with self._crashes.risking(description):
                known = dict(zip(names, evaluator.run(feed), strict=True)) | dict(feed)
                capture = Capture(self._model, known, self._comparison.seconds)
                values = capture.values(self._trial.region.scope, self._trial.inputs)
        except RunFailed:
            return None
        return values if len(values) == len(self._trial.inputs) else None


def _unchanged(size: int, real: int, wanted: int) -> int:
    """The input size that gives the region `wanted`, where `size` gave it `real`; so too the next two."""
    return wanted


def _by_stride(size: int, real: int, wanted: int) -> int:
    return math.ceil(wanted * 2.0 ** round(math.log2(max(size, 1) / max(real, 1))))


def _by_offset(size: int, real: int, wanted: int) -> int:
    return max(size + wanted - real, 0)
