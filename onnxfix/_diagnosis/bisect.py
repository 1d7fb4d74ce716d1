"""Find the fewest nodes that a runtime still gets wrong, by halving. Each run can take a minute, so they are few."""

from __future__ import annotations

import bisect
import collections
import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from onnxfix._diagnosis import suspicion, wrappers
from onnxfix._diagnosis.file_faults import FileProber
from onnxfix._diagnosis.observed import ObservedNode
from onnxfix._diagnosis.submodels import FaultyModel, Submodel
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Model, Node
from onnxfix._runtimes.judging import Judge, Judgement
from onnxfix._runtimes.runtime import Symptom

# How many nodes before a suspect go into a part with it. The longest fused patterns, such as GELU, have five in a row.
_CONTEXT = 4
# Up to this many nodes are tried one by one.
_FEW = 12
_THINNING_RUNS = 40
# How much of its weight a node that works by itself lends to those after it.
_LENT = 0.3
# After a group has passed, the next one's share of the weight is this much larger.
_GROWTH = 1.5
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
    # Whether the runtime has refused two models now, naming this node or its operator both times.
    is_named_twice: bool = False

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
        self.working_forms: set[Hashable] = set()
        # Where faults have been many, the next is likely near, and smaller groups find it sooner.
        self.faults_found = 0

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

    def require_again(self, part: Submodel, failure: Judgement) -> None:
        if candidate := self.judge.with_right_outputs(part.model, part.feeds):
            self.judge.require_again(candidate, failure)

    def note_passing(self, model: Model) -> list[ObservedNode]:
        seen = [ObservedNode(model, node) for node in model.graph.all_nodes()]
        for observed in seen:
            self.passing[observed.node.kind].append(observed)
            self.working_forms.add(suspicion.own_form(observed.node, facts_of(model)))
        self.prober.presume_working(model)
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
        self._forms: dict[Node, Hashable] = {}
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
        if not self._try_named(judgement):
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

    def _try_named(self, judgement: Judgement) -> bool:
        """The runtime's message may name the node or its operator. That only decides where to look first."""
        nodes = [node for node in self._faulty.graph.nodes if node not in self._shunned]
        forms = list(
            {self._own_form(node): node for node in reversed(suspicion.named_in(judgement.said, nodes))}.values()
        )
        for node in reversed(forms) if len(forms) <= _CLUES else ():
            if culprit := self._fails([node]):
                refusals = [each for each in (judgement, culprit.judgement) if each.symptom is Symptom.REFUSED]
                is_twice = len(refusals) == 2 and bool(suspicion.named_in(culprit.judgement.said, [node]))
                self._smallest = replace(culprit, is_named_twice=is_twice)
                return True
        return False

    def _weights(self, nodes: Sequence[Node]) -> dict[Node, float]:
        bisector = self._bisector
        worked = {node for node in nodes if self._has_worked(node)}
        kinds = {kind for kind, passing in bisector.passing.items() if passing}
        return suspicion.weights(nodes, self._faulty.facts, kinds, worked)

    def _has_worked(self, node: Node) -> bool:
        """What a node does outside a subgraph says little about what it does inside one."""
        return not self._owners and self._own_form(node) in self._bisector.working_forms

    def _is_trusted(self, node: Node) -> bool:
        return self._has_worked(node) or suspicion.is_basic(node, self._faulty.facts)

    def _halve_suspects(self) -> None:
        """The suspects are the first node of each form that has not been seen to work. They are halved by weight."""
        faulty = self._faulty
        forms = {node: self._form(node) for node in faulty.anchors if node not in self._shunned}
        firsts = {form: node for node, form in reversed(forms.items()) if form not in self._bisector.cleared}
        suspects = [node for node, form in forms.items() if firsts.get(form) is node]
        # Each suspect stands for the nodes between it and the plain tensors before it, too.
        members = {node: faulty.with_context([node], 0, self._shunned) for node in suspects}
        contexts = {node: faulty.with_context([node], _CONTEXT, self._shunned) for node in suspects}
        everyone = list(dict.fromkeys(each for node in suspects for each in members[node]))
        share = 1 / max(2, 1 + self._bisector.faults_found)
        # Those that may fail by themselves. The others could only fail together with the nodes before them.
        untried = {node for node in suspects if not all(map(self._is_trusted, members[node]))}
        while suspects:
            weights = self._weights(everyone)
            # A node that has worked by itself may still be fused with those after it.
            lent = {node: _LENT * weight for node, weight in weights.items() if self._has_worked(node)}
            totals = {
                node: sum(weights[each] for each in members[node]) + max(lent.get(each, 0) for each in contexts[node])
                for node in suspects
            }
            group = suspicion.heaviest(totals, share)
            if untried.isdisjoint(group):
                nodes = faulty.with_context(group, _CONTEXT, self._shunned)
            else:  # Without the other suspects, so that a failure points at the group.
                depth = _CONTEXT if len(group) > 1 else 0
                nodes = faulty.with_context(group, depth, self._shunned | (untried - {*group}))
            culprit = self._fails(nodes, group)
            if culprit is None:
                inside = set(nodes)
                done = {node for node in group if inside.issuperset(contexts[node])}
                untried -= {*group}
                share = min(1 / 2, share * _GROWTH)
                self._bisector.cleared.update(forms[node] for node in done)
                suspects = [node for node in suspects if node not in done]
            elif len(group) == 1 or self._try_named(culprit.judgement):
                return
            else:
                # The suspects in the context of the group stay suspects, as long as that is progress.
                within = {*group, *untried.intersection(nodes).intersection(suspects)}
                suspects = sorted(within if len(within) < len(suspects) else group, key=faulty.graph.index.position)
                share = 1 / 2

    def _form(self, node: Node) -> Hashable:
        """Equal for nodes that differ only in names and weights, with the same operators before them."""

        def feeders(reader: Node) -> Iterator[Node]:
            return filter(None, map(self._faulty.graph.index.producer, reader.reads))

        group = self._faulty.with_context([node], 0)
        before = [(near.kind, tuple(far.kind for far in feeders(near))) for each in group for near in feeders(each)]
        return self._owners, tuple(map(self._own_form, group)), tuple(before)

    def _own_form(self, node: Node) -> Hashable:
        if node not in self._forms:
            self._forms[node] = suspicion.own_form(node, self._faulty.facts)
        return self._forms[node]

    def _minimized(self, culprit: Culprit) -> Culprit:
        if len(culprit.nodes) == 1:
            return culprit
        untried = [node for node in culprit.nodes if not self._is_trusted(node)]
        if untried and (alone := self._fails(suspicion.heaviest(self._weights(untried), 0)[:1])):
            return alone
        if len(culprit.nodes) > _FEW:
            culprit = self._shortest(culprit, lambda count: culprit.nodes[:count])
        if not self._has_worked(culprit.nodes[-1]) and (alone := self._fails(culprit.nodes[-1:])):
            return alone
        culprit = self._without_basic_ends(culprit)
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

    def _without_basic_ends(self, culprit: Culprit) -> Culprit:
        nodes = culprit.nodes
        places = [place for place, node in enumerate(nodes) if not suspicion.is_basic(node, self._faulty.facts)]
        middle = nodes[places[0] : places[-1] + 1] if places else nodes
        return (self._fails(middle) if 1 < len(middle) < len(nodes) else None) or culprit

    def _thinned(self, culprit: Culprit) -> Culprit:
        """Try without each stretch of nodes after the first, in ever shorter stretches."""
        tries = _THINNING_RUNS
        length = len(culprit.nodes) // 4 if len(culprit.nodes) > _FEW else 1
        while length and tries > 0:
            rest = culprit.nodes[1:]
            for start in reversed(range(0, len(rest), length)[:tries]):
                stretch = set(rest[start : start + length])
                others = [node for node in culprit.nodes if node not in stretch]
                if not self._is_foregone(others):
                    culprit = self._fails(others) or culprit
                tries -= 1
            length //= 2
        return culprit

    def _is_foregone(self, nodes: Sequence[Node]) -> bool:
        """A few nodes that have each worked, and of which none feeds another, will work side by side."""
        results = {name for node in nodes for name in node.outputs if name}
        is_apart = all(results.isdisjoint(node.reads) for node in nodes)
        return is_apart and len(nodes) <= 2 and all(map(self._has_worked, nodes))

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
