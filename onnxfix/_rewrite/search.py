"""The depth-first search for one node's replacement. It serves target lowering and opset conversion alike.

A node is first tried as it is, in the goal's opset. If that fails, it is restated in the rules' opset and each lowering
is tried. What a rule emits is legalized in turn, and a patch lands only if all of it ends up legal. If that
patch is costly, the remaining lowerings are tried too.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from onnxfix._graph import schemas
from onnxfix._graph.facts import Fact
from onnxfix._graph.index import GraphIndex
from onnxfix._graph.ir import Graph, Node, Port
from onnxfix._rewrite import trace
from onnxfix._rewrite.binding import call
from onnxfix._rewrite.builder import Builder, Outputs, Workspace
from onnxfix._rewrite.choosing import Choice
from onnxfix._rewrite.declining import Declined, applies, require
from onnxfix._rewrite.live_index import LiveIndex
from onnxfix._rewrite.patch import CONVERSION, Goal, Patch
from onnxfix._rewrite.precedents import Precedents, Template, likeness
from onnxfix._rewrite.registry import Rule, Stage, rules
from onnxfix._rewrite.stepping import decline_for, is_in_rule_opset, step_toward, to_rule_opset
from onnxfix._targets.objections import Objection, is_allowed, missing_kernels, node_objections, type_misfits
from onnxfix._targets.remedy import Remedies
from onnxfix._targets.target import Target

_MAX_DEPTH = 12
# How many rules' outputs may prove illegal while one node of the outermost rule's output is legalized.
_MAX_DEAD_ENDS = 300
# A rule that writes out a loop has an output this long. Each node of it then counts as one of the outermost rule's.
_UNROLLED_NODES = 200


class _Use(NamedTuple):
    """One use of a lowering. The same use inside its own output would be a loop."""

    rule: Rule
    kind: str
    refused_type: int | None


# The lowerings that led to a node. Empty for a node of the model itself.
_Path = tuple[_Use, ...]
# Legalizes a node that a rule emitted. The flag is set for a final node, which gets no lowering of its own.
_Continuation = Callable[[Node, bool], Patch]


@dataclass
class Search:
    """The depth-first search for one node's replacement."""

    goal: Goal
    space: Workspace
    index: LiveIndex
    precedents: Precedents
    # The model's node that is being replaced.
    subject: Node
    # A second runtime that must have kernels for the result, and for whose sake no precision is given up.
    checker: Target | None = None
    # Whether the checker has ruled anything out, so that a search without it could end differently.
    is_hindered: bool = False
    _dead_ends: int = 0
    # Whether it only seeks a rival for a patch that is legal already.
    _is_comparing: bool = False

    def run(self) -> Patch:
        """Raises Declined if the subject cannot be made legal."""
        goal = self.goal
        if goal.forced and goal.forced.is_for(self.subject.kind):
            refused_type = self.space.facts[self.subject.inputs[0]].dtype if goal.forced.stage.retypes else None
            return self.start_with(goal.forced, refused_type)
        return self._legalize(self.subject, ())

    def by_preferred_rule(self) -> Patch | None:
        for rule in rules().lowerings_for(self.subject.kind):
            if rule.name in self.goal.preferred:
                trace.say(0, "%s %r: %s is asked for", self.subject.kind, self.subject.label, rule.name)
                try:
                    return self.start_with(rule)
                except Declined:
                    continue
        return None

    def start_with(self, rule: Rule, refused_type: int | None = None) -> Patch:
        """Use this rule on the subject, whether or not the goal objects to that."""
        if is_in_rule_opset(self.subject):
            return self._lower(self.subject, rule, (), refused_type)

        def lower_the_subject(new: Node, is_final: bool) -> Patch:
            if new.kind in rule.subjects or new.kind == self.subject.kind:
                return self._lower(new, rule, (), refused_type)
            return self._legalize(new, ())

        with self.index.attempt():
            patch = self._apply(self.subject, to_rule_opset, lower_the_subject)
            applies(patch.rule == rule.name)
        return patch

    def _legalize(self, node: Node, path: _Path, is_final: bool = False) -> Patch:
        try:
            return self._as_it_is(node, path)
        except Declined as declined:
            # What a runtime would merge with the nodes before it may still be fused, behind a barrier.
            needs_barrier = declined.objection.is_fused and any(use.rule.stage is Stage.FUSION for use in path[-1:])
            if is_final and not needs_barrier:
                raise
            refusal = declined
        trace.objection(len(path), node, refusal)
        if refusal.objection.remedies is Remedies.NONE:
            raise refusal
        if is_in_rule_opset(node):
            return self._by_any_lowering(node, path, refusal)
        try:
            return self._apply(node, to_rule_opset, lambda new, _: self._legalize(new, path), path)
        except Declined as in_rule_opset:
            # The user knows the node in its own opset, so that objection is the one to tell.
            refusal.details = in_rule_opset.details
            raise refusal from None

    def _as_it_is(self, node: Node, path: _Path) -> Patch:
        """The node in the goal's opset, if the target takes that."""
        goal = self.goal
        facts = self.space.facts
        schema = schemas.of(node)
        if schemas.is_standard(node) and schema is not schemas.find(node.op, goal.opset):
            if not path and (failure := self._failed_check(CONVERSION)):
                raise Declined(f"its conversion to opset {goal.opset} was undone, as it failed its check ({failure})")
            step = functools.partial(step_toward, opset=goal.opset)
            return self._apply(node, step, lambda new, is_final: self._legalize(new, path, is_final), path)
        if not node.domain and node.opset != goal.opset:
            node = replace(node, opset=goal.opset)
        if schema:
            decline_for(type_misfits(node, schema, facts))
        if not is_allowed(node, goal.allowed_ops):
            decline_for(node_objections(goal.target, node, facts, self.index))
        if self.checker and (missing := list(missing_kernels(self.checker, node, facts))):
            self.is_hindered = True
            decline_for(missing)
        patch = Patch()
        patch.nodes.append(node.map_bodies(lambda body: self._legal_body(body, path, patch)))
        self.index.settle(patch.nodes)
        return patch

    def _legal_body(self, body: Graph, path: _Path, outer: Patch) -> Graph:
        """A body that a rule made must be legal as a whole. The subject's own bodies are walked afterwards."""
        if body in self.subject.bodies.values():
            return body
        patch = Patch()
        for node in body.nodes:
            patch.absorb(self._legalize(node, path))
        outer.take_caveats(patch)

        def declared(ports: tuple[Port, ...]) -> tuple[Port, ...]:
            # onnxruntime runs a Scan only if the results of its body have a declared rank.
            return tuple(Port(port.name, self.space.facts[port.name].declaration()) for port in ports)

        legal = body.with_nodes(patch.nodes, patch.constants)
        return replace(legal, inputs=declared(body.inputs), outputs=declared(body.outputs))

    def _by_any_lowering(self, node: Node, path: _Path, refusal: Declined) -> Patch:
        """By the first rule that succeeds, or by a later one that is clearly cheaper."""
        objection = refusal.objection
        situation = (likeness(node, self.space.facts), objection.why, path, self.checker)
        is_plain = not path and self.subject.result not in self.goal.undone
        if is_plain and (patch := self._as_before(node, self.precedents.templates.get(situation))):
            return patch
        looks_around = self.space.looks_around
        winner = self.precedents.winners.get(situation)
        candidates = self._candidates(node, path, objection, winner)
        reasons = []
        for rule in candidates:
            try:
                patch = self._lower(node, rule, path, objection.dtype or None)
            except Declined as declined:
                if declined.reason and not rule.stage.respells:
                    reasons.append(declined.reason)
                continue
            if rule is not winner and not self._is_comparing:
                rule, patch = self._cheapest(node, path, objection, (rule, patch), candidates)
                # Other neighbours may allow a node of the model an exact rule.
                if path or (is_plain and not (patch.conditions or patch.narrowed_to or patch.costs)):
                    self.precedents.winners[situation] = rule
            if is_plain and self.space.looks_around == looks_around:
                self.precedents.templates[situation] = Template.of(node, patch, self.space.facts)
            return patch
        if node.kind in rules().refusals:
            reasons.append(rules().refusals[node.kind])
        refusal.details += reasons
        raise refusal

    def _as_before(self, node: Node, template: Template | None) -> Patch | None:
        if template is None:
            return None
        try:
            patch = self._apply(node, template.write, lambda new, _: self._as_it_is(new, ()))
        except Declined:
            return None
        trace.say(0, "  %s succeeded, as for an earlier node", template.caveats.rule)
        patch.absorb(template.caveats)
        return patch

    def _candidates(self, node: Node, path: _Path, objection: Objection, first: Rule | None) -> Iterator[Rule]:
        if first:
            yield first
        for rule in rules().lowerings_for(node.kind):
            if rule is first or not _could_answer(rule.stage, objection, path):
                continue
            if rule.stage is Stage.NARROWING and (self.checker or objection.remedies is Remedies.EXACT):
                self.is_hindered = True
                trace.say(len(path), "  %s is left out: it would lose precision", rule.name)
                continue
            yield rule

    def _cheapest(
        self, node: Node, path: _Path, objection: Objection, first: tuple[Rule, Patch], others: Iterator[Rule]
    ) -> tuple[Rule, Patch]:
        """Each other rule gets a search of its own, which takes the first legal form of whatever the rule emits."""
        facts = self.space.facts
        winner, patch = first
        if winner.stage.respells:
            return first  # It was made for this fault. A cheaper rule may only hide that from the target's data.
        choice = Choice(node, patch, facts)
        learned = {name: facts[name] for name in node.outputs if name}
        while not choice.is_settled and (rule := next(others, None)):
            rival = replace(self, _dead_ends=0, _is_comparing=True)
            with contextlib.suppress(Declined):
                if choice.offer(rival._lower(node, rule, path, objection.dtype or None)):
                    trace.say(len(path), "  %s is cheaper than %s", rule.name, winner.name)
                    winner = rule
                    learned = {name: facts[name] for name in learned}
            facts.update(learned)
            self.index.settle(choice.best.nodes, choice.best.constants)
        return winner, choice.best

    def _lower(self, node: Node, rule: Rule, path: _Path, refused_type: int | None) -> Patch:
        use = _Use(rule, node.kind, refused_type if rule.stage.retypes else None)
        if obstacle := self._obstacle(use, path):
            trace.say(len(path), "  %s is left out: %s", rule.name, obstacle)
            raise Declined

        def legalize_emitted(new: Node, is_final: bool) -> Patch:
            try:
                return self._legalize(new, (*path, use), is_final)
            except Declined as inner:
                self._dead_ends += 1
                if is_final:
                    trace.objection(len(path) + 1, new, inner)
                raise Declined(_blame(rule, node, new, inner)) from inner

        try:
            require(rule.name not in self.goal.skipped, f"the rule {rule.name} is skipped")
            if not path and (failure := self._failed_check(rule.name)):
                raise Declined(f"the rule {rule.name} was undone, as it failed its check ({failure})")
            patch = self._apply(node, functools.partial(call, rule), legalize_emitted, path, refused_type)
        except Declined as declined:
            trace.decline(len(path), rule.name, declined)
            raise
        trace.say(len(path), "  %s succeeded", rule.name)
        patch.rule = rule.name
        return patch

    def _obstacle(self, use: _Use, path: _Path) -> str | None:
        """Why a rule is not even tried here. That concerns the trace, not the user."""
        name = use.rule.name
        if use in path:
            return "this node comes from it"
        if len(path) >= _MAX_DEPTH:
            return f"rules nest at most {_MAX_DEPTH} deep"
        if path and self._dead_ends >= _MAX_DEAD_ENDS:
            return f"the search has met {_MAX_DEAD_ENDS} dead ends"
        if name in self.goal.target.avoid and name not in self.goal.preferred:
            return "the target avoids it"
        if any(name in outer.rule.avoids for outer in path):
            return "an outer rule avoids it"
        if not path and self.goal.only is not None and name not in self.goal.only:
            return "it is not among the chosen passes"
        return None

    def _failed_check(self, rule: str) -> str | None:
        return self.goal.undone.get(self.subject.result, {}).get(rule)

    def _apply(
        self,
        node: Node,
        write: Callable[[Builder], Outputs],
        legalize_emitted: _Continuation,
        path: _Path = (),
        refused_type: int | None = None,
    ) -> Patch:
        """Write a replacement, and legalize each node of it."""
        is_nested = bool(path) or node.kind != self.subject.kind
        g = Builder(self.space, node, refused_type, is_nested)
        names = _heirs_of_outputs(g, write(g), self._outputs_in_use(node))
        nodes = _needed(g.nodes, names)
        self.index.stand_in(node, nodes, names)
        patch = Patch(constants=dict(g.constants), rule=CONVERSION)
        patch.take_caveats(g)
        with self.index.attempt():
            for new in nodes:
                if not path or len(nodes) >= _UNROLLED_NODES:
                    self._dead_ends = 0
                patch.absorb(legalize_emitted(new, new.result in g.final))
        patch.rename(names)
        self.index.settle(patch.nodes, patch.constants)
        self._learn_about_outputs(node, patch, names)
        return patch

    def _outputs_in_use(self, node: Node) -> list[str]:
        """A node that is dead as a whole keeps all its outputs: removing it is another pass's job."""
        outputs = [name for name in node.outputs if name]
        if len(outputs) == 1:
            return outputs
        return [name for name in outputs if self.index.is_read(name)] or outputs

    def _learn_about_outputs(self, node: Node, patch: Patch, names: dict[str, str]) -> None:
        """A replacement can show a value, or the shape behind a custom operator."""
        facts = self.space.facts
        for emitted, name in names.items():
            is_guessed = facts[name].shape is None or not schemas.is_standard(node)
            if name in patch.constants:
                facts[name] = Fact.of(patch.constants[name])
            elif is_guessed and facts[emitted].shape is not None:
                facts[name] = replace(facts[emitted], stored=False)


def _could_answer(stage: Stage, objection: Objection, path: _Path) -> bool:
    if stage.retypes:
        return bool(objection.dtype)
    if not stage.respells:
        return True
    # The nodes around a spelling are only its means, so they are not respelled in turn.
    if any(use.rule.stage.respells for use in path):
        return False
    return objection.is_fused if stage is Stage.BARRIER else objection.of_form


def _blame(rule: Rule, node: Node, emitted: Node, inner: Declined) -> str:
    """Why a rule did not help, given the node of its output that could not be made legal."""
    if emitted.op == node.op:
        # The user has been told what is wrong with this operator.
        return inner.details[0] if inner.details else ""
    return f"{rule.name} would need {emitted.op}, but {'; '.join([inner.reason, *inner.details[:1]])}"


def _heirs_of_outputs(g: Builder, results: Outputs, in_use: list[str]) -> dict[str, str]:
    """For each emitted tensor that takes over an output of the node, that output's name."""
    values = dict(zip(g.node.outputs, results, strict=False))
    names = g.heirs(results, in_use)
    # An unread output keeps its name only where it is computed anyway.
    unread = {value.name: name for name, value in values.items() if name and value and name not in in_use}
    if unread:
        computed = {name for node in _needed(g.nodes, names) for name in node.outputs}
        names = {new: name for new, name in unread.items() if new in computed} | names
    return names


def _needed(nodes: list[Node], results: Collection[str]) -> list[Node]:
    return GraphIndex(nodes).upstream(results)
