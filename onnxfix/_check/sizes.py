"""Sizes to try for a model's dynamic dimensions, the most telling first."""

from __future__ import annotations

import collections
import itertools
import math
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from onnxfix._check.roles import Role
from onnxfix._graph.ir import Port

Shapes = dict[str, tuple[int, ...]]

# Each entry has the sizes for the first and the second sample. Distinct sizes above 1 expose swapped and dropped
# axes, and odd ones expose padding, so the round and equal sizes that many models demand come later.
_LENGTHS = ((5, 7, 11, 4, 13, 6, 9, 8), (9, 6, 4, 7, 10, 13, 5, 11))
_SCALES: tuple[tuple[tuple[int, ...], tuple[int, ...]], ...] = (
    ((37, 45, 21), (50, 41, 26)),
    ((64, 96, 32), (96, 32, 64)),
    ((48, 320, 16), (48, 160, 16)),
    ((128, 192, 64), (256, 128, 64)),
    ((32,), (64,)),
    ((224,), (256,)),
    ((512,), (640,)),
    ((1,), (2,)),
    ((16000,), (24000,)),
)
# Zero stands for a first axis that is no batch.
_BATCHES = ((2, 3), (1, 1), (0, 0))


@dataclass(frozen=True)
class Plan:
    scale: int
    batch: int
    # How sizes without a shared name are made to agree: not at all, by their axis, or all but the last as the batch.
    tie: str

    @property
    def is_modest(self) -> bool:
        return max(_SCALES[self.scale][0]) <= 96

    def shapes(self, ports: Sequence[Port], roles: Mapping[str, Role], given: Shapes, sample: int) -> Shapes:
        bound: dict[object, int] = {}
        for port in ports:
            for axis, size in enumerate(given.get(port.name, ())):
                if port.fact.shape:
                    bound[self._identity(port, axis)] = size
        lengths, extents = itertools.cycle(_LENGTHS[sample]), itertools.cycle(_SCALES[self.scale][sample])
        shapes = {port.name: list(given.get(port.name) or _declared(port)) for port in ports}
        open_axes = [(p, axis) for p in ports for axis, size in enumerate(shapes[p.name]) if not isinstance(size, int)]
        # A size such as "past + sequence" follows from the others, so it comes last.
        for port, axis in sorted(open_axes, key=lambda item: not str(shapes[item[0].name][item[1]]).isidentifier()):
            shape, identity = shapes[port.name], self._identity(port, axis)
            dictated = roles[port.name].sizes
            if implied := dictated.get(axis) or dictated.get(axis - len(shape)) or _formula(shape[axis], bound):
                bound.setdefault(identity, implied)
            elif identity not in bound:
                if (axis == 0 and not re.search("seq|len|time", str(shape[axis]), re.I)) or identity == "batch":
                    bound[identity] = _BATCHES[self.batch][sample] or next(extents)
                else:
                    bound[identity] = next(extents if _is_image(port) or self.scale else lengths)
            shape[axis] = implied or bound[identity]
        return {name: tuple(size for size in shape if isinstance(size, int)) for name, shape in shapes.items()}

    def _identity(self, port: Port, axis: int) -> object:
        shape = _declared(port)
        size = shape[axis]
        if self.tie == "axis":
            return axis, axis > 0 and len(shape)
        if self.tie == "batch":
            return "batch" if axis < len(shape) - 1 or len(shape) == 1 else "last"
        is_name = isinstance(size, str) and size[0].isalpha()
        return size if is_name else "batch" if axis == 0 else (port.name, axis)


def _declared(port: Port) -> tuple[int | str | None, ...]:
    return (None, None) if port.fact.shape is None else port.fact.shape


def _is_image(port: Port) -> bool:
    shape = _declared(port)
    return len(shape) > 3 and sum(not isinstance(size, int) for size in shape[1:]) > 1


def _formula(text: object, bound: Mapping[object, int]) -> int | None:
    """The value of a size such as "2*h + 1", once its names have sizes."""
    if not isinstance(text, str) or not re.search(r"[+*]", text):
        return None
    terms = [[factor.strip() for factor in term.split("*")] for term in text.split("+")]
    if not all(factor.isdecimal() or factor in bound for term in terms for factor in term):
        return None
    return sum(math.prod(int(factor) if factor.isdecimal() else bound[factor] for factor in term) for term in terms)


def plans() -> Iterator[Plan]:
    for scale in range(len(_SCALES)):
        for batch in range(len(_BATCHES)):
            yield from (Plan(scale, batch, tie) for tie in ("", "axis", "batch"))


def guesses(ports: Sequence[Port], roles: Mapping[str, Role], given: Shapes, pool: Sequence[int]) -> Iterator[Shapes]:
    """The last resort, for sizes that are declared dynamic and are not: draw them from the model's own numbers."""
    rng = random.Random(0)
    while True:
        drawn: dict[object, int] = collections.defaultdict(lambda: rng.choice(pool))
        shapes = {}
        for port in ports:
            shape, dictated = _declared(port), roles[port.name].sizes
            shapes[port.name] = given.get(port.name) or tuple(
                size
                if isinstance(size, int)
                else dictated.get(axis) or dictated.get(axis - len(shape)) or drawn[size or axis]
                for axis, size in enumerate(shape)
            )
        yield shapes
