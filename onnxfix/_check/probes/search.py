"""Search for inputs on which a region's new nodes differ from the old, on small copies of its inputs."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from onnxfix._check.probes import edge_values
from onnxfix._check.probes.comparison import Agreement, ProbeOutcome, RegionComparison
from onnxfix._check.probes.copies import AxisSizes, Copies
from onnxfix._check.probes.edge_sizes import LONG_SIZES, Observed, Sizes, SizeSpace
from onnxfix._check.probes.probe import Probe, ProbeKind
from onnxfix._evaluate.evaluator import CannotRun, Feed
from onnxfix._graph import op_classes
from onnxfix._graph.ir import Node

# Whether the model can give the region inputs like these, on which it then differs. It gets the sizes that failed.
Confirm = Callable[[ProbeKind, AxisSizes], bool]

# Inputs of this many elements are small enough as they are. Larger ones are cut to `_CROPPED_SIZE` on each axis.
_SMALL_ELEMENTS = 1 << 12
_CROPPED_SIZE = 9
_MOST_CROPS = 8
# An input too small to hold a recipe's values at once gets the recipe several times.
_ELEMENTS_FOR_A_RECIPE = 48
_MOST_ROUNDS = 6
# The elements to spend on one region's values. One that cannot be made small gets each kind of value once.
_VALUE_BUDGET = 1 << 21
_FEWEST_RECIPES = 10
# The elements that a probe with a long axis may make, and those of the inputs of any other probe of sizes.
_LONG_ELEMENTS = 1 << 22
_SWEEP_ELEMENTS = 1 << 16
# Beside a size up to this, the others stay as they usually are. Up to the second, no estimate of the cost is needed.
_SHORT_SIZE = 20
_UNMEASURED_SIZE = 200
_LONGEST_LOOP = 10_000


class EdgeCaseSearch:
    """Searches edge values and sizes for an input on which a region's two sides differ.

    `feeds` have the region's real inputs, one for each sample.
    """

    def __init__(
        self, comparison: RegionComparison, feeds: Sequence[Feed], confirm: Confirm, names_shared: bool
    ) -> None:
        self._comparison = comparison
        self._trial = comparison.trial
        self._real = {name: feeds[0][name] for name in self._trial.needs if name in feeds[0]}
        self._space = SizeSpace(self._trial.dynamic_axes(feeds))
        self._copies = Copies(self._trial, self._real, comparison.seconds)
        self._tried: set[tuple[int, ...]] = set()
        self._confirm = confirm
        self._names_shared = names_shared
        self._data = edge_values.data_inputs(self._trial.domains)
        self._rng = np.random.default_rng(0)

    def first_difference(self) -> ProbeOutcome | None:
        if any(map(self._may_not_end, self._trial.old_nodes)):
            return None
        with np.errstate(all="ignore"):
            findings = itertools.chain(self._at_edge_values(), self._at_other_settings(), self._at_edge_sizes())
            return next((finding for finding in findings if finding.result is Agreement.DIFFERS), None)

    def first_difference_at_constants(self) -> ProbeOutcome | None:
        """For a form that has been searched in full with other float constants."""
        if any(map(self._may_not_end, self._trial.old_nodes)):
            return None
        with np.errstate(all="ignore"):
            findings = self._at_edge_values((ProbeKind.CONSTANTS,))
            return next((finding for finding in findings if finding.result is Agreement.DIFFERS), None)

    def _may_not_end(self, node: Node) -> bool:
        """A loop that only its condition ends could run for ever on NaN."""
        if node.op != "Loop":
            return False
        trips = self._trial.facts[node.inputs[0]].tensor
        return not node.inputs[0] or (trips is not None and trips.array.item() > _LONGEST_LOOP)

    def _judge(self, probe: Probe) -> ProbeOutcome:
        try:
            finding = self._comparison.judge(probe)
        except (CannotRun, MemoryError):
            return ProbeOutcome(Agreement.LEFT_OUT)
        where = probe.kind.value
        if finding.result is Agreement.DIFFERS and probe.kind.is_of_sizes:
            shapes = (str(list(probe.feed[name].shape)) for name in self._trial.domains)
            where += f" ({', '.join(shapes)})" if self._trial.domains else ""
        return replace(finding, reason=f"on {where}, {finding.reason}", way_out=probe.kind.way_out)

    def _with_noise(self, feed: Feed) -> Feed:
        return edge_values.with_noise(feed, self._trial.domains, self._rng)

    def _works(self, feed: Feed | None) -> bool:
        """Whether both sides take inputs of these sizes, and agree on them."""
        if feed is None:
            return False
        finding = self._judge(Probe(ProbeKind.NOISE, self._with_noise(feed)))
        return finding.result is Agreement.AGREES and bool(finding.difference and finding.difference.informative)

    def _elements(self, feed: Feed) -> int:
        return max((feed[name].size for name in self._data), default=0)

    # Values

    def _at_edge_values(self, kinds: Collection[ProbeKind] = tuple(ProbeKind)) -> Iterator[ProbeOutcome]:
        trial = self._trial
        if not self._data or trial.ops <= op_classes.COPY | op_classes.SHAPE_READERS:
            return
        small = self._small_copy()
        elements = max(self._elements(small), 1)
        rank = max(small[name].ndim for name in self._data)
        recipes = edge_values.recipes(trial.old, trial.new, trial.domains, rank)
        recipes = [recipe for recipe in recipes if recipe.kind in kinds]
        rounds = min(math.ceil(_ELEMENTS_FOR_A_RECIPE / elements), _MOST_ROUNDS)
        affordable = max(_VALUE_BUDGET // (elements + trial.weight_bytes // 16), _FEWEST_RECIPES)
        for recipe in (recipes * rounds)[:affordable]:
            finding = self._judge(recipe.probe(small, trial.domains, self._rng))
            if finding.result is Agreement.DIFFERS and small is not self._real:
                # The new nodes may rely on the real sizes, so only a difference at those counts.
                for _ in range(_MOST_ROUNDS):
                    yield self._judge(recipe.probe(self._real, trial.domains, self._rng))
            else:
                yield finding

    def _small_copy(self) -> Feed:
        """The smallest inputs that both sides take. The real ones, if they are small or nothing else works."""
        feed: Feed = self._real
        if self._elements(feed) > _SMALL_ELEMENTS and self._usual_sizes != self._space.real():
            feed = self._copies.resized(self._space.by_axis(self._usual_sizes)) or feed
        if self._elements(feed) <= _SMALL_ELEMENTS:
            return feed
        large = sorted({size for name in self._data for size in feed[name].shape if size > _CROPPED_SIZE})
        subsets = (part for count in range(len(large)) for part in itertools.combinations(large, count + 1))
        crops = sorted(
            (self._copies.cropped(feed, sizes, _CROPPED_SIZE) for sizes in itertools.islice(subsets, 64)),
            key=self._elements,
        )
        return next(filter(self._works, crops[:_MOST_CROPS]), feed)

    def _at_other_settings(self) -> Iterator[ProbeOutcome]:
        trial = self._trial
        if any(domain.is_setting for domain in trial.domains.values()):
            constants = {name: tensor.array for name, tensor in trial.old.constants.items() if tensor.size == 1}
            feed = {**constants, **self._with_noise(self._real)}
            yield from map(self._judge, edge_values.other_settings(feed, trial.old_nodes, trial.domains))

    # Sizes

    @functools.cached_property
    def _usual_sizes(self) -> Sizes:
        """What the other sizes are while one is varied."""
        small = self._space.small()
        if small == self._space.real() or self._works(self._copies.resized(self._space.by_axis(small))):
            return small
        return self._space.real()

    def _at_edge_sizes(self) -> Iterator[ProbeOutcome]:
        space = self._space
        trial = self._trial
        if not space.axes or self._is_one_input_elementwise:
            return
        usual = self._usual_sizes
        for sizes in space.edges(usual):
            yield self._at(ProbeKind.SIZES, space.by_axis(sizes))
        if all(map(self._tests_its_sizes, trial.old_nodes)):
            for by_axis in space.unequal(usual, self._names_shared):
                yield self._at(ProbeKind.UNEQUAL_SIZES, by_axis)
        if not self._takes_any_length:
            for size, length in space.sweep(edge_values.numbers_in([trial.old, trial.new])):
                yield self._at_smallest(size, [length], _SWEEP_ELEMENTS)
        for size in space.free:
            elements = _SWEEP_ELEMENTS if self._takes_any_length else _LONG_ELEMENTS
            yield self._at_smallest(size, LONG_SIZES, elements)

    def _at_smallest(self, size: Observed, lengths: Sequence[int], input_elements: int) -> ProbeOutcome:
        """One size at the first of the lengths that is affordable. The others are as small as the original allows."""
        usual = self._usual_sizes
        others = [usual]
        if lengths[0] > _SHORT_SIZE:
            others = [dict.fromkeys(usual, 1), dict.fromkeys(usual, 3), usual]
        finding = ProbeOutcome(Agreement.LEFT_OUT)
        for rest in others:
            choices = (self._space.by_axis({**rest, size: length}) for length in lengths)
            sizes = next((each for each in choices if self._is_affordable(each, input_elements)), None)
            if sizes is None:
                break
            finding = self._at(ProbeKind.SIZES, sizes)
            if finding.result is not Agreement.LEFT_OUT:
                break
        return finding

    def _is_affordable(self, sizes: AxisSizes, input_elements: int) -> bool:
        if self._copies.input_elements(sizes) > input_elements:
            return False
        return max(sizes.values()) <= _UNMEASURED_SIZE or self._copies.makes_at_most(_LONG_ELEMENTS, sizes)

    def _at(self, kind: ProbeKind, sizes: AxisSizes) -> ProbeOutcome:
        key = tuple(sizes.values())
        feed = None if key in self._tried else self._copies.resized(sizes)
        self._tried.add(key)
        if feed is None:
            return ProbeOutcome(Agreement.LEFT_OUT)
        if 0 in key:
            kind = ProbeKind.EMPTY
        finding = self._judge(Probe(kind, self._with_noise(feed)))
        if finding.result is Agreement.LEFT_OUT and (first := self._copies.at_first_index(feed)):
            finding = self._judge(Probe(kind, self._with_noise(first)))
        if finding.result is Agreement.DIFFERS and not self._confirm(kind, sizes):
            return ProbeOutcome(Agreement.UNREACHABLE)
        return finding

    def _tests_its_sizes(self, node: Node) -> bool:
        variables = [name for name in node.inputs if name and self._trial.facts[name].tensor is None]
        return node.op in op_classes.TEST_THEIR_SIZES or len(variables) < 2

    @property
    def _takes_any_length(self) -> bool:
        return self._trial.ops <= op_classes.ANY_LENGTH and not self._trial.measures

    @property
    def _is_one_input_elementwise(self) -> bool:
        """Then nothing is broadcast, and no size can matter."""
        trial = self._trial
        constants = (*trial.old.constants.values(), *trial.new.constants.values())
        has_one_input = len(trial.inputs) == 1 and all(tensor.size == 1 for tensor in constants)
        return has_one_input and trial.ops <= op_classes.ELEMENTWISE and not trial.measures
