"""From the nodes that a runtime got wrong, and those that it got right, to conditions that tell them apart."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from onnxfix._diagnosis.trait import PARTICULAR, Trait
from onnxfix._diagnosis.vocabulary import candidates
from onnxfix._targets.subject import Subject

_MOST_TRAITS = 3
# A trait of the ordinary form is rarely the cause, if that form works.
_ORDINARY_COST = 2


@dataclass(frozen=True)
class Cause:
    """Traits that together tell some failing nodes from those that pass."""

    traits: tuple[Trait, ...]
    # The places, among the failing nodes, of those that it explains.
    explains: tuple[int, ...]


@dataclass(frozen=True)
class _Split:
    """A trait, and the failing and the passing nodes that have it, as bits."""

    trait: Trait
    failing: int
    passing: int
    cost: int


def separate(failing: Sequence[Subject], passing: Sequence[Subject]) -> list[Cause]:
    """Few and likely causes that cover every failing node, and no passing one unless nothing tells the two apart."""
    if not passing:
        return [Cause((), tuple(range(len(failing))))]
    splits = _splits(failing, passing)
    options = {frozenset(option): option for index in range(len(failing)) for option in _options(splits, index)}
    causes = []
    left = (1 << len(failing)) - 1
    while left:
        best = max(options.values(), key=functools.partial(_merit, left))
        covered = _common((split.failing for split in best), left)
        explains = tuple(index for index in range(len(failing)) if covered >> index & 1)
        causes.append(Cause(tuple(split.trait for split in best), explains))
        left &= ~covered
    return causes


def _splits(failing: Sequence[Subject], passing: Sequence[Subject]) -> list[_Split]:
    traits = dict.fromkeys(trait for node in failing for trait in candidates(node, passing) if trait.cost < PARTICULAR)
    splits: dict[tuple[int, int], _Split] = {}
    for trait in traits:
        bad, good = (_bits(map(trait.holds, nodes)) for nodes in (failing, passing))
        is_ordinary = good & 1 and "opsets" not in trait.keys
        cost = trait.cost + _ORDINARY_COST if is_ordinary else trait.cost
        if bad and ((bad, good) not in splits or cost < splits[bad, good].cost):
            splits[bad, good] = _Split(trait, bad, good, cost)
    return list(splits.values())


def _bits(truths: Iterable[bool]) -> int:
    return sum(1 << index for index, truth in enumerate(truths) if truth)


def _common(masks: Iterable[int], start: int = -1) -> int:
    return functools.reduce(operator.and_, masks, start)


def _options(splits: list[_Split], index: int) -> Iterator[tuple[_Split, ...]]:
    """The smallest sets of one failing node's traits that spare the most passing nodes."""
    own = [split for split in splits if split.failing >> index & 1]
    by_harm: dict[int, list[tuple[_Split, ...]]] = {}
    for count in range(1, _MOST_TRAITS + 1):
        if count == _MOST_TRAITS and 0 in by_harm:
            break
        for option in itertools.combinations(own, count):
            harm = _common(split.passing for split in option).bit_count()
            if harm <= min(by_harm, default=harm) and _can_be_joined(option):
                by_harm.setdefault(harm, []).append(option)
    yield from by_harm[min(by_harm)] if by_harm else [()]


def _can_be_joined(option: tuple[_Split, ...]) -> bool:
    return sum("form" in split.trait.keys for split in option) < 2


def _merit(left: int, option: tuple[_Split, ...]) -> tuple[bool, bool, float]:
    explained = _common((split.failing for split in option), left).bit_count()
    is_exact = _common(split.passing for split in option) == 0
    return explained > 0, is_exact, explained / (sum(split.cost for split in option) or 1)
