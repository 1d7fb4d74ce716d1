"""From nodes that a runtime got wrong, and nodes that it got right, to the simplest restrictions that part them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnxfix._diagnosis.observed import ObservedNode
from onnxfix._diagnosis.trait import Trait


@dataclass(frozen=True)
class Description:
    """A kind of node: the traits that all its members have, and the failing nodes that it was made for."""

    kind: str
    traits: tuple[Trait, ...]
    members: tuple[ObservedNode, ...] = ()

    def fits(self, observed: ObservedNode) -> bool:
        return observed.node.kind == self.kind and observed.has_all(self.traits)


def describe(
    failing: Sequence[ObservedNode], passing: Sequence[ObservedNode], suspected: Sequence[Trait] = ()
) -> list[Description]:
    """Descriptions that together fit every failing node of one operator, and no passing one that can be told apart.

    A suspected trait is kept without evidence, as long as every failing node has it.
    """
    kept = [trait for trait in suspected if all(observed.has(trait) for observed in failing)]
    found = []
    left = list(failing)
    while left:
        traits = _separating(left[0], failing, passing, kept)
        found.append(Description(left[0].node.kind, traits, tuple(each for each in failing if each.has_all(traits))))
        left = [each for each in left[1:] if not each.has_all(traits)]
    return found


def _separating(
    seed: ObservedNode, failing: Sequence[ObservedNode], passing: Sequence[ObservedNode], kept: Sequence[Trait]
) -> tuple[Trait, ...]:
    """Add the trait that loses the fewest failing nodes, the more general of equals, until no passing node is left."""
    choices = seed.traits
    fixed = list(dict.fromkeys([*(trait for trait in choices if "fed_by" in trait.keys), *kept]))
    # A passing node with every trait of the seed differs in its values or its neighbours, which no trait can name.
    others = [each for each in passing if each.has_all(fixed) and not each.has_all(choices)]
    chosen: list[Trait] = []
    covered = [each for each in failing if each.has_all(fixed)]
    left = others
    while left:
        useful = [trait for trait in choices if not all(each.has(trait) for each in left)]
        best = max(useful, key=lambda trait: sum(each.has(trait) for each in covered))
        chosen.append(best)
        covered = [each for each in covered if each.has(best)]
        left = [each for each in left if each.has(best)]
    for trait in list(chosen):
        rest = [other for other in chosen if other != trait]
        if not any(each.has_all(rest) for each in others):
            chosen = rest
    return (*fixed, *chosen)
