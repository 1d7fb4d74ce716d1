"""Find the fewest nodes that a runtime still gets wrong, by halving. Each run can take a minute, so they are few."""

from __future__ import annotations

import bisect
import collections
import functools
import re
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass

from onnxfix._diagnosis import wrappers
from onnxfix._diagnosis.file_faults import FileProber
from onnxfix._diagnosis.observed import ObservedNode
from onnxfix._diagnosis.submodels import FaultyModel, Submodel
from onnxfix._graph.ir import Model, Node
from onnxfix._runtimes.judging import Judge, Judgement

# How many nodes before a suspect go into a part with it. The longest fused patterns, such as GELU, have five in a row.
_CONTEXT = 4
# Up to this many nodes are tried one by one.
_FEW = 12
_THINNING_RUNS = 40
_SETTING_ELEMENTS = 16
# A message that fits more forms than this is no help.
_CLUES = 3

# Whether the fault of a node is already known, so that parts must do without it.
IsKnown = Callable[[ObservedNode], bool]


@dataclass(frozen=True)
class Culprit:
    """The nodes at fault, in order, and the smallest model in which the runtime gets them wrong."""

    nodes: Sequence[Node]
    part: Submodel
    judgement: Judgement

    @functools.cached_property
    def observed(self) -> ObservedNode:
        """The last node, with the longest chain of the others that leads to it."""
        chains: dict[str, tuple[str, ...]] = {}
        chain: tuple[str, ...] = ()
        for node in self.nodes:
            chain = max((chains[name] for name in node.inputs if name in chains), key=len, default=())
            chains.update(dict.fromkeys(filter(None, node.outputs), (node.kind, *chain)))
        last = self.nodes[-1].result
        model = self.part.model
        return ObservedNode(model, next(node for node in model.graph.all_nodes() if node.result == last), chain)


class Bisector:
    """Finds the nodes at fault in a model, by halving.

    It remembers what the runtime got right, so that a second search does not try it again.
    """

    def __init__(self, judge: Judge, prober: FileProber) -> None:
        self.judge = judge
        self.prober = prober
        self.cleared: set[Hashable] = set()
        # By operator, the nodes that were in a model that the runtime got right.
        self.passing: dict[str, list[ObservedNode]] = collections.defaultdict(list)

    def faulty(self, whole: Submodel) -> FaultyModel:
        return FaultyModel(whole, self.prober.takes_port, self.judge.seconds)

    def locate(
        self, whole: Submodel, judgement: Judgement | None, is_known: IsKnown = lambda _: False
    ) -> Culprit | None:
        """None if the runtime gets every part right. Without a judgement, there may be no fault left to find."""
        return _Halving(self, self.faulty(whole), (), is_known).run(judgement)

    def attempt(self, part: Submodel | None) -> Judgement | None:
        """What the runtime gets wrong in a part. None if nothing, or if there is no valid part."""
        judgement = part and self.judge.try_model(part.model, part.feeds)
        if part and judgement and not judgement.symptom:
            self.note_passing(part.model)
        return judgement if judgement and judgement.symptom else None

    def note_passing(self, model: Model) -> list[ObservedNode]:
        seen = [ObservedNode(model, node) for node in model.graph.all_nodes()]
        for observed in seen:
            self.passing[observed.node.kind].append(observed)
        return seen


class _Halving:
    def __init__(self, bisector: Bisector, faulty: FaultyModel, owners: tuple[str, ...], is_known: IsKnown) -> None:
        self._bisector = bisector
        self._faulty = faulty
        # The operators that each part is put inside, innermost first.
        self._owners = owners
        self._is_known = is_known
        self._tried: dict[Hashable, Culprit | None] = {}
        self._smallest: Culprit | None = None
        self._shunned = {
            node
            for node in faulty.graph.nodes
            for inner in (node, *(each for body in node.bodies.values() for each in body.all_nodes()))
            if is_known(ObservedNode(faulty.model, inner))
        }

    def run(self, judgement: Judgement | None) -> Culprit | None:
        everything = [node for node in self._faulty.graph.nodes if node not in self._shunned]
        if judgement is None:
            whole = self._fails(everything)
            if whole is None:
                return None
            judgement = whole.judgement
        self._try_named(judgement.said)
        if self._smallest is None:
            self._halve_suspects()
        if self._smallest is None:
            # The fault depends on the values, or on nodes that lie far apart.
            self._fails(everything)
        if self._smallest is None:
            return None
        culprit = self._minimized(self._smallest)
        if len(culprit.nodes) == 1 and culprit.nodes[0].bodies:
            return self._inside(culprit.nodes[0]) or culprit
        return culprit

    def _fails(self, nodes: Sequence[Node], shown: Collection[Node] = (), feed_sizes: bool = False) -> Culprit | None:
        part = self._faulty.part(nodes, shown, feed_sizes) if nodes else None
        if part is None:
            return None
        key = (tuple(nodes), tuple(part.model.graph.output_names), len(part.model.graph.inputs))
        if key not in self._tried:
            part = self._wrapped(part)
            judgement = self._bisector.attempt(part)
            self._tried[key] = Culprit(nodes, part, judgement) if judgement else None
        culprit = self._tried[key]
        if culprit and (self._smallest is None or len(nodes) <= len(self._smallest.nodes)):
            self._smallest = culprit
        return culprit

    def _wrapped(self, part: Submodel) -> Submodel:
        for owner in self._owners:
            part = wrappers.inside(owner, part)
        return part

    def _try_named(self, said: str) -> None:
        """The runtime's message may name the node or its operator. That only decides where to look first."""
        words = {*re.findall(r"[\w/.:~-]*\w", said), *re.findall(r"\w+", said)}
        nodes = [node for node in self._faulty.graph.nodes if node not in self._shunned]
        named = [node for node in nodes if node.name in words] or [node for node in nodes if node.op in words]
        forms = list({self._own_form(node): node for node in reversed(named)}.values())
        for node in reversed(forms) if len(forms) <= _CLUES else ():
            if self._fails([node]):
                return

    def _halve_suspects(self) -> None:
        """The suspects are the first node of each form that has not been seen to work."""
        forms = {node: self._form(node) for node in self._faulty.anchors if node not in self._shunned}
        firsts = {form: node for node, form in reversed(forms.items()) if form not in self._bisector.cleared}
        suspects = [node for node, form in forms.items() if firsts.get(form) is node]

        def fails(group: list[Node]) -> bool:
            nodes = self._faulty.with_context(group, _CONTEXT, self._shunned)
            if self._fails(nodes, group):
                return True
            self._bisector.cleared.update(forms[node] for node in group)
            return False

        while len(suspects) > 1:
            half = len(suspects) // 2
            suspects = suspects[:half] if fails(suspects[:half]) else suspects[half:]
        if suspects:
            fails(suspects)

    def _form(self, node: Node) -> Hashable:
        """Equal for nodes that differ only in names and weights, with the same operators before them."""

        def feeders(reader: Node) -> Iterator[Node]:
            return filter(None, map(self._faulty.graph.index.producer, reader.reads))

        group = self._faulty.with_context([node], 0)
        before = [(near.kind, tuple(far.kind for far in feeders(near))) for each in group for near in feeders(each)]
        return self._owners, tuple(map(self._own_form, group)), tuple(before)

    def _own_form(self, node: Node) -> Hashable:
        operands = []
        for name in (*node.inputs, *node.outputs):
            fact = self._faulty.facts[name]
            setting = fact.tensor.key if fact.tensor and fact.tensor.size <= _SETTING_ELEMENTS else None
            operands.append((fact.declaration().key, fact.stored, setting))
        return node.kind, node.opset, node.attrs_key, tuple(operands)

    def _minimized(self, culprit: Culprit) -> Culprit:
        if len(culprit.nodes) > _FEW:
            culprit = self._shortest(culprit, lambda count: culprit.nodes[:count])
        if alone := self._fails(culprit.nodes[-1:]):
            return alone
        nodes = culprit.nodes
        culprit = self._shortest(culprit, lambda count: nodes[-count:])
        culprit = self._thinned(culprit)
        while len(culprit.nodes) < len(nodes) and (shorter := self._fails(culprit.nodes[1:])):
            culprit = shorter
        # The others may only be there to make an operand that is not a constant.
        suppliers = culprit.nodes[:-1]
        if suppliers and not any(name in self._faulty.varying for node in suppliers for name in node.outputs):
            return self._fails(culprit.nodes[-1:], feed_sizes=True) or culprit
        return culprit

    def _thinned(self, culprit: Culprit) -> Culprit:
        """Try without each stretch of nodes after the first, in ever shorter stretches."""
        tries = _THINNING_RUNS
        length = len(culprit.nodes) // 4 if len(culprit.nodes) > _FEW else 1
        while length and tries > 0:
            rest = culprit.nodes[1:]
            for start in reversed(range(0, len(rest), length)[:tries]):
                stretch = set(rest[start : start + length])
                culprit = self._fails([node for node in culprit.nodes if node not in stretch]) or culprit
                tries -= 1
            length //= 2
        return culprit

    def _shortest(self, culprit: Culprit, take: Callable[[int], Sequence[Node]]) -> Culprit:
        """The shortest run from one end that still fails."""
        counts = range(1, len(culprit.nodes))
        count = 1 + bisect.bisect_left(counts, True, key=lambda count: self._fails(take(count)) is not None)
        return (self._fails(take(count)) if count in counts else None) or culprit

    def _inside(self, owner: Node) -> Culprit | None:
        """A node of a subgraph: one that fails anywhere, or else one that fails only there."""
        bodies = [part for attribute in owner.bodies if (part := self._faulty.body(owner, attribute))]
        places = [self._owners]
        if owner.op in wrappers.OWNERS:
            places.append((owner.op, *self._owners))
        for owners in places:
            if owners != self._owners and self._bisector.attempt(self._wrapped(self._shell_alone(owner.op))):
                return None
            for body in bodies:
                search = _Halving(self._bisector, self._bisector.faulty(body), owners, self._is_known)
                if culprit := search.run(None):
                    return culprit
        return None

    def _shell_alone(self, owner: str) -> Submodel:
        return wrappers.inside(owner, self._bisector.prober.smoke_model(self._faulty.model))
