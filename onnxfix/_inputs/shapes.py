"""Sizes to try for a model's dynamic dimensions, the most telling first."""

from __future__ import annotations

import collections
import enum
import itertools
import random
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from onnxfix._graph.ir import Port
from onnxfix._graph.symbolic import Dim
from onnxfix._inputs.constraints import SizeConstraints
from onnxfix._inputs.following import value_of

Shapes = dict[str, tuple[int, ...]]
# By input: the smallest and the largest shape.
Ranges = Mapping[str, tuple[tuple[int, ...], tuple[int, ...]]]
# Sizes to hand out in turn: one row for the first sample, and one for the second.
Rows = tuple[tuple[int, ...], tuple[int, ...]]

# Distinct sizes above 1 expose swapped and dropped axes, and odd ones expose padding, so the round and equal sizes
# that many models demand come later.
_LENGTHS: Rows = ((5, 7, 11, 4, 13, 6, 9, 8), (9, 6, 4, 7, 10, 13, 5, 11))
_ODD_EXTENTS: Rows = ((37, 45, 21), (50, 41, 26))
_ROUND_EXTENTS: tuple[Rows, ...] = (
    ((64, 96, 32), (96, 32, 64)),
    ((48, 320, 16), (48, 160, 16)),
    ((128, 192, 64), (256, 128, 64)),
    ((32,), (64,)),
    ((224,), (256,)),
    ((512,), (640,)),
    ((1,), (2,)),
    ((16000,), (24000,)),
)
# For an axis that the model cuts into patches: how many of them.
_PATCH_COUNTS: Rows = ((3, 5, 2), (4, 2, 3))
# A smaller patch is a stride like any other, which odd sizes test better.
_SMALLEST_PATCH = 7
_MODEST_EXTENT = 96
_USUAL_SQUARES = (224, 28, 32, 256, 384, 518, 112, 299, 227, 448, 512, 640, 1024)
_BATCH = "batch"


class Tie(enum.Enum):
    """Which sizes a plan makes equal, besides those that the graph demands."""

    BY_NAME = enum.auto()
    # The same axis of all inputs of one rank.
    BY_AXIS = enum.auto()
    # All last axes are one size, and all others the batch.
    ALL_BUT_LAST = enum.auto()


class FirstAxis(enum.Enum):
    """What a plan takes the first axis for. The values are its sizes in the two samples."""

    SEVERAL = (2, 3)
    ONE = (1, 1)
    NO_BATCH = ()


@dataclass(frozen=True)
class Plan:
    """One way to choose the dynamic sizes of a model's inputs."""

    # For the axes of an image, and for the others.
    extents: Rows
    lengths: Rows
    batch: FirstAxis = FirstAxis.SEVERAL
    tie: Tie = Tie.BY_NAME
    # Whether an axis that the model cuts into patches gets a few whole ones, instead of an extent.
    in_patches: bool = False

    @property
    def is_modest(self) -> bool:
        return max(self.extents[0]) <= _MODEST_EXTENT


class Chooser:
    """Turns plans into shapes. `given` has the shapes that are settled."""

    def __init__(self, ports: Sequence[Port], demands: SizeConstraints, given: Shapes, ranges: Ranges) -> None:
        self._ports = ports
        self._demands = demands
        self._given = given
        self._ranges = ranges
        places = [(port, axis) for port in ports for axis, size in enumerate(self._declared(port))]
        dynamic = [(port, axis) for port, axis in places if not isinstance(self._declared(port)[axis], int)]
        self._settled = [(port, axis) for port, axis in dynamic if port.name in given]
        still_open = [(port, axis) for port, axis in dynamic if port.name not in given]
        self._open = sorted(still_open, key=self._turn)
        self._patch = max((demands.step(port.name, axis) for port, axis in self._open), default=1)

    def _turn(self, place: tuple[Port, int]) -> tuple[bool, bool]:
        """Demanded sizes come first, since others may share them. One such as "past + sequence" follows from those."""
        port, axis = place
        return self._demanded(port, axis) is None, self._demands.formula(port.name, axis) is not None

    @property
    def has_choice(self) -> bool:
        return bool(self._open)

    @property
    def has_image(self) -> bool:
        return any(_is_image(self._declared(port)) for port, _ in self._open)

    def plans(self) -> Iterator[Plan]:
        sizes = [(_ODD_EXTENTS, _LENGTHS, False), *((rows, rows, False) for rows in _ROUND_EXTENTS)]
        if self._patch > 1:
            sizes.insert(0 if self._patch >= _SMALLEST_PATCH else 1, (_ODD_EXTENTS, _LENGTHS, True))
        for (extents, lengths, in_patches), batch, tie in itertools.product(sizes, FirstAxis, Tie):
            yield Plan(extents, lengths, batch, tie, in_patches)

    def squares(self, largest: int) -> Iterator[Plan]:
        """For a model that takes one size only: every size in whole patches, the usual ones first."""
        for size in dict.fromkeys([*_USUAL_SQUARES, *range(1, largest + 1)]):
            if size % self._patch == 0:
                rows = ((size,), (size,))
                yield from (Plan(rows, rows, batch) for batch in (FirstAxis.SEVERAL, FirstAxis.ONE))

    def shapes(self, plan: Plan, sample: int) -> Shapes:
        """The shapes for the first sample, which is number 0, or for the second."""
        chosen = {self._identity(plan.tie, p, axis): self._given[p.name][axis] for p, axis in self._settled}
        by_name = {self._declared(port)[axis]: self._given[port.name][axis] for port, axis in self._settled}
        offers = _Offers(plan, sample)
        sizes: dict[tuple[str, int], int] = {}
        for port, axis in self._open:
            declared = self._declared(port)[axis]
            identity = self._identity(plan.tie, port, axis)
            size = self._demanded(port, axis) or self._following(port, axis, by_name)
            if size is None:
                size = chosen[identity] if identity in chosen else self._offered(offers, port, axis, identity)
            size = self._within_range(port.name, axis, size)
            chosen.setdefault(identity, size)
            by_name.setdefault(declared, size)
            sizes[port.name, axis] = size
        return self._filled(sizes)

    def guesses(self, pool: Sequence[int]) -> Iterator[Shapes]:
        """The last resort, for sizes that are declared dynamic and are not: draw them from the model's own numbers."""
        rng = random.Random(0)
        while True:
            drawn: dict[Hashable, int] = collections.defaultdict(lambda: rng.choice(pool))
            sizes = {}
            for port, axis in self._open:
                size = self._demanded(port, axis) or drawn[self._declared(port)[axis] or axis]
                sizes[port.name, axis] = self._within_range(port.name, axis, size)
            yield self._filled(sizes)

    def pattern(self, port: Port) -> list[int | str]:
        """An input's shape, with a capital word for each size that the graph leaves to choose."""
        pattern: list[int | str] = []
        for axis, size in enumerate(self._declared(port)):
            word = size.upper() if isinstance(size, str) and size.isidentifier() else f"SIZE{axis}"
            pattern.append(size if isinstance(size, int) else self._demanded(port, axis) or word)
        return pattern

    def _declared(self, port: Port) -> tuple[Dim, ...]:
        if port.fact.shape is not None:
            return port.fact.shape
        if port.name in self._given:
            return self._given[port.name]
        if port.name in self._ranges:
            return (None,) * len(self._ranges[port.name][0])
        return () if port.fact.container else (None,) * (self._demands.rank(port.name) or 2)

    def _demanded(self, port: Port, axis: int) -> int | None:
        return self._demands.size(port.name, axis, len(self._declared(port)))

    def _following(self, port: Port, axis: int, known: Mapping[Dim, int]) -> int | None:
        """A size that the graph only broadcasts against another is left to the plan."""
        links = self._demands.links(port.name, axis)
        formula = self._demands.formula(port.name, axis)
        formulas = [formula] if formula else [link.formula for link in links if not link.broadcasts]
        return next((value for each in formulas if (value := value_of(each, known)) is not None), None)

    def _identity(self, tie: Tie, port: Port, axis: int) -> Hashable:
        """The same for the axes that get one size."""
        rank = len(self._declared(port))
        if tie is Tie.BY_AXIS:
            return _BATCH if axis == 0 else (axis, rank)
        if tie is Tie.ALL_BUT_LAST:
            return "last" if 0 < axis == rank - 1 else _BATCH
        # The first axis with this symbol speaks for all that the graph needs equal.
        symbol = self._demands.symbol(port.name, axis)
        places = (*self._settled, *self._open)
        port, axis = next(place for place in places if self._demands.symbol(place[0].name, place[1]) == symbol)
        size = self._declared(port)[axis]
        if isinstance(size, str) and size[0].isalpha():
            return size
        return _BATCH if axis == 0 else (port.name, axis)

    def _offered(self, offers: _Offers, port: Port, axis: int, identity: Hashable) -> int:
        shape = self._declared(port)
        is_time = re.search("seq|len|time", str(shape[axis]), re.IGNORECASE)
        if identity == _BATCH or (axis == 0 and not is_time):
            return offers.batch()
        step = self._demands.step(port.name, axis)
        if offers.plan.in_patches and step > 1:
            return step * next(offers.patch_counts)
        return next(offers.extents if _is_image(shape) else offers.lengths)

    def _within_range(self, name: str, axis: int, size: int) -> int:
        if name not in self._ranges:
            return size
        smallest, largest = self._ranges[name]
        return min(max(size, smallest[axis]), largest[axis])

    def _filled(self, sizes: Mapping[tuple[str, int], int]) -> Shapes:
        shapes = {}
        for port in self._ports:
            declared = self._given.get(port.name, self._declared(port))
            numbered = enumerate(declared)
            shapes[port.name] = tuple(size if isinstance(size, int) else sizes[port.name, i] for i, size in numbered)
        return shapes


class _Offers:
    """A plan's sizes for one sample, handed out in turn."""

    def __init__(self, plan: Plan, sample: int) -> None:
        self.plan = plan
        self._sample = sample
        self.extents = itertools.cycle(plan.extents[sample])
        self.lengths = self.extents if plan.lengths == plan.extents else itertools.cycle(plan.lengths[sample])
        self.patch_counts = itertools.cycle(_PATCH_COUNTS[sample])

    def batch(self) -> int:
        sizes: tuple[int, ...] = self.plan.batch.value
        return next(self.extents) if self.plan.batch is FirstAxis.NO_BATCH else sizes[self._sample]


def _is_image(shape: Sequence[Dim]) -> bool:
    return len(shape) > 3 and sum(not isinstance(size, int) for size in shape[1:]) > 1
