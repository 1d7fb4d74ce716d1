"""A node that a runtime was given, with its traits."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

from onnxfix._diagnosis import vocabulary
from onnxfix._diagnosis.trait import PARTICULAR, Trait
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Model, Node
from onnxfix._targets.subject import Subject


class ObservedNode:
    """A node as it stood in a model that a runtime was given."""

    def __init__(self, model: Model, node: Node, fed_by: Sequence[str] = ()) -> None:
        self.node = node
        # The operators before it, nearest first, without which the runtime gets it right.
        self.fed_by = tuple(fed_by)
        self.subject = Subject(node, facts_of(model), model.graph.index)
        self._known: dict[Trait, bool] = {}

    def has(self, trait: Trait) -> bool:
        if trait not in self._known:
            self._known[trait] = trait.holds(self.subject)
        return self._known[trait]

    def has_all(self, traits: Iterable[Trait]) -> bool:
        return all(map(self.has, traits))

    @functools.cached_property
    def traits(self) -> list[Trait]:
        """The likeliest causes first. Its version and its sizes come last, as one example says least about those."""
        found = [*([vocabulary.fed_by(self.fed_by)] if self.fed_by else []), *vocabulary.candidates(self.subject)]
        own = filter(self.has, dict.fromkeys(found))
        return sorted(own, key=lambda trait: (trait.cost > PARTICULAR, "opsets" in trait.keys, trait.cost))

    @property
    def version(self) -> Trait:
        return vocabulary.of_version(self.node)
