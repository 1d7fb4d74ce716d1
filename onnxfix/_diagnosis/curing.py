"""Find a form of a culprit that the runtime gets right. All runs here are of the culprit's own small model.

The driver is told only that the exact forms seen to fail are illegal, so it offers the smallest change first. Each
offer that fails is one more such form. What the forms have in common, and the cure lacks, becomes the restriction.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxfix._diagnosis import vocabulary
from onnxfix._diagnosis.bisect import Bisector, Culprit
from onnxfix._diagnosis.learned import LearnedTarget, NodeFault
from onnxfix._diagnosis.narrowing import narrow
from onnxfix._diagnosis.observed import ObservedNode
from onnxfix._diagnosis.submodels import Submodel
from onnxfix._diagnosis.suspicion import is_basic
from onnxfix._diagnosis.trait import Trait, restriction_row
from onnxfix._graph import schemas
from onnxfix._graph.facts import Fact
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Model, Port
from onnxfix._graph.op_classes import RESHAPES, UNARY
from onnxfix._graph.tensor import Tensor
from onnxfix._rewrite.driver import legalize
from onnxfix._rewrite.patch import CONVERSION, Goal
from onnxfix._rewrite.registry import Stage, rules
from onnxfix._runtimes.candidate import Candidate
from onnxfix._runtimes.judging import Judgement
from onnxfix._runtimes.runtime import Symptom
from onnxfix._runtimes.smoke_models import with_listed_weights
from onnxfix._runtimes.trouble import Unsteady
from onnxfix._targets.objections import Problem
from onnxfix._targets.target import Target

DryRepair = Callable[[Model, Target], tuple[Model, list[Problem]]]

_OFFERS = 24
# A cure may run into a fault of another operator, whose cure may do so again.
_DEPTH = 4
_CONDITION_LENGTH = 1900
_USUAL_RANKS = (2, 3, 4)


class Curer:
    """Tries rewrites of the nodes at fault until the runtime gets one right."""

    def __init__(self, bisector: Bisector, learned: LearnedTarget, dry_repair: DryRepair, is_stored: bool) -> None:
        self._bisector = bisector
        self._learned = learned
        self._dry_repair = dry_repair
        self._is_stored = is_stored

    def study(self, culprit: Culprit, also_failing: Sequence[ObservedNode] = (), depth: int = 0) -> NodeFault:
        """Look for a cure, and add the fault to what is learned whether or not there is one."""
        fault = NodeFault(culprit.judgement, [culprit.observed, *also_failing])
        stages = self._stages(fault, culprit.part.model)
        cured = next(filter(None, (self._find_cure(fault, culprit.part, more, depth) for more in stages)), None)
        count = len(fault.failing)
        # Where another spelling works, what the two have in common is not at fault.
        spellings = {rule.name for rule in rules().lowerings if rule.stage in (Stage.SPELLING, Stage.BARRIER)}
        is_respelled = fault.cure and all(name in spellings or name.startswith(CONVERSION) for name in fault.cure)
        if not is_respelled and not culprit.observed.fed_by:
            striking = [trait for trait in culprit.observed.traits if trait.is_striking]
            fault.suspected = [trait for trait in striking if all(each.has(trait) for each in fault.failing)]
            if self._is_stored or not cured:
                self._test_suspicions(fault, culprit)
        if self._is_stored:
            narrow(fault, self._bisector, self._learned)
        if not (cured and (culprit.is_named_twice or len(fault.failing) > count)):
            self._bisector.require_again(culprit.part, culprit.judgement)
        # A crash or wrong numbers may come and go, and a cure that keeps the operator may have been lucky.
        may_be_luck = is_respelled and fault.symptom is not Symptom.REFUSED
        if cured and may_be_luck and (second := self._bisector.judge.judge(cured)).symptom:
            raise Unsteady(second)
        # A runtime that fails at random fails on basic operators too, and a stored error would last.
        facts = facts_of(culprit.part.model)
        if self._is_stored or all(is_basic(node, facts) for node in culprit.nodes):
            self._bisector.require_again(culprit.part, culprit.judgement)
        self._learned.faults.append(fault)
        return fault

    def _stages(self, fault: NodeFault, model: Model) -> Iterator[Callable[[], dict[str, Any]]]:
        """For each stage, the settings that rule out what has failed so far."""

        def rows(traits_of: Callable[[ObservedNode], Sequence[Trait]]) -> list[dict[str, Any]]:
            return [restriction_row(fault.kind, traits_of(each), fault.symptom) for each in fault.failing]

        if _is_rank_unlikely(fault.failing[0]):
            yield lambda: {"restrictions": rows(_form_in_any_rank)}
        yield lambda: {"restrictions": rows(_exact_form)}
        # Nothing helps in this opset, so try each other version of the operator, the nearest first.
        if model.graph.nodes and "." not in fault.kind and not fault.failing[0].fed_by:
            opsets = _other_versions(fault.kind, model.opset, self._learned.target())
            if opsets:
                yield lambda: {"restrictions": rows(lambda each: [each.version]), "other_opsets": opsets}

    def _find_cure(
        self, fault: NodeFault, part: Submodel, more: Callable[[], dict[str, Any]], depth: int
    ) -> Candidate | None:
        """The form of the part that the runtime got right."""
        right = self._bisector.judge.with_right_outputs(part.model, part.feeds)
        for _ in range(_OFFERS if right else 0):
            assert right
            target = self._learned.target(more())
            offer, blockers = self._dry_repair(part.model, target)
            rewrites = legalize(part.model, Goal(offer.opset, target, skipped=self._bisector.judge.skipped)).rewrites
            # The part's own inputs and outputs may not suit the target, which is no matter here.
            if any(blocker.tensor for blocker in blockers) or not (rewrites or offer.opset != part.model.opset):
                return None
            if not offer.graph.nodes:  # All was folded, and a model without nodes shows nothing.
                return None
            candidate = replace(right, model=offer)
            judgement = self._bisector.judge.judge(candidate)
            if judgement.symptom is None:
                if fault.symptom is Symptom.WRONG and not judgement.has_run:
                    raise Unsteady(fault.judgement)
                self._bisector.note_passing(offer)
                fault.cure = list(dict.fromkeys(patch.rule for _, patch in rewrites if patch.rule != CONVERSION))
                if offer.opset != part.model.opset:
                    fault.cure.append(f"{CONVERSION} {offer.opset}")
                    self._learned.add_settings({"other_opsets": [offer.opset]})
                return candidate
            if not self._learn_from(Submodel(offer, part.feeds), judgement, fault, part, depth):
                return None
        return None

    def _learn_from(self, offer: Submodel, judgement: Judgement, fault: NodeFault, part: Submodel, depth: int) -> bool:
        """Whether the failure of an offer taught anything."""
        culprit = _still_at_fault(offer, judgement, fault, part)
        if culprit is None and (ceiling := self._bisector.prober.fault_of_versions(offer.model)):
            self._learned.add_settings(ceiling.settings)
            return True
        culprit = culprit or self._same_operator(offer, fault) or self._bisector.locate(offer, judgement)
        if culprit is None:
            return False
        if culprit.observed.node.kind == fault.kind:
            is_new = all(_exact_form(each) != _exact_form(culprit.observed) for each in fault.failing)
            is_new = is_new or all(each.version != culprit.observed.version for each in fault.failing)
            fault.failing.append(culprit.observed)
            return is_new
        if depth == _DEPTH or self._learned.is_known()(culprit.observed):
            return False
        self.study(culprit, as_in(offer.model, culprit), depth + 1)
        return True

    def _same_operator(self, offer: Submodel, fault: NodeFault) -> Culprit | None:
        """Most often, the operator that was at fault still is."""
        same = [node for node in offer.model.graph.nodes if node.kind == fault.kind and not node.bodies]
        if fault.failing[0].fed_by or len(same) != 1:
            return None
        part = self._bisector.faulty(offer).part(same)
        alone = self._bisector.attempt(part)
        return Culprit(same, part, alone) if part and alone else None

    def _test_suspicions(self, fault: NodeFault, culprit: Culprit) -> None:
        """Try the node without its striking traits: first without all, then without each."""
        testable = [trait for trait in fault.suspected if trait.operand or "dynamic" in trait.keys]
        if len(culprit.part.model.graph.nodes) > 1 or culprit.part.model.graph.nodes[0].bodies:
            return
        groups = [testable] if testable else []
        if len(testable) > 1:
            groups += [[trait] for trait in testable]
        for group in groups:
            part = _without(group, culprit)
            if self._bisector.attempt(part):
                fault.failing.append(ObservedNode(part.model, part.model.graph.nodes[0]))
                if group is testable:
                    return


def _still_at_fault(offer: Submodel, judgement: Judgement, fault: NodeFault, part: Submodel) -> Culprit | None:
    """The node that was at fault, where the offer fails in the same way and has added nothing but reshapes."""
    nodes = list(offer.model.graph.all_nodes())
    same = [node for node in nodes if node.kind == fault.kind]
    before = [node.kind for node in part.model.graph.all_nodes()]
    has_others = any(node.kind not in RESHAPES and node.kind not in before for node in nodes)
    if fault.failing[0].fed_by or has_others or len(same) != before.count(fault.kind):
        return None
    return Culprit(same[:1], offer, judgement) if judgement.symptom is fault.symptom or len(nodes) == 1 else None


def _is_rank_unlikely(observed: ObservedNode) -> bool:
    """An element-wise function that fails on a tensor of a usual rank seldom works on another."""
    is_usual = observed.node.inputs and observed.subject.input(0).rank in _USUAL_RANKS
    return observed.node.kind in UNARY | {"And", "Or", "Pow", "Xor"} and bool(is_usual) and not observed.fed_by


def _form_in_any_rank(observed: ObservedNode) -> list[Trait]:
    return [trait for trait in _exact_form(observed) if not trait.clause.startswith("rank(")]


def as_in(model: Model, culprit: Culprit) -> list[ObservedNode]:
    """The culprit's last node as it stands in the model that it was cut from, where a restriction must fit it too."""
    result = culprit.observed.node.result
    nodes = [node for node in model.graph.all_nodes() if node.result == result]
    return [ObservedNode(model, node, culprit.observed.fed_by) for node in nodes]


def _exact_form(observed: ObservedNode) -> list[Trait]:
    """The traits that any other spelling of the node lacks one of, as many as a `when` can hold."""
    if observed.fed_by:
        return [vocabulary.fed_by(observed.fed_by)]
    defining = [trait for trait in observed.traits if trait.is_defining]
    lengths = itertools.accumulate(len(f" and {trait.clause}") for trait in defining)
    return [trait for trait, length in zip(defining, lengths, strict=True) if length < _CONDITION_LENGTH]


def _other_versions(op: str, opset: int, target: Target) -> list[int]:
    """For each other version of the operator, the opset nearest to this one that has it."""
    possible = range(max(target.min_opset, schemas.OLDEST_OPSET), target.max_opset + 1)
    nearest: dict[object, int] = {}
    for other in sorted(possible, key=lambda other: abs(other - opset)):
        nearest.setdefault(schemas.find(op, other), other)
    return [other for schema, other in nearest.items() if schema and schema is not schemas.find(op, opset)]


def _without(traits: Sequence[Trait], culprit: Culprit) -> Submodel:
    """The culprit's one node without these attributes, with these inputs stored or fed, or with static sizes."""
    model = culprit.part.model
    node = model.graph.nodes[0]
    feed = culprit.part.feeds[0]
    operands = [trait.operand for trait in traits if trait.operand]
    fixed = {name for operand in operands if (name := culprit.observed.subject.tensor_name(operand)) in feed}
    named = map(culprit.observed.subject.tensor_name, operands)
    freed = {name: model.graph.constants[name] for name in named if name and name in model.graph.constants}
    feed = {**feed, **{name: tensor.array for name, tensor in freed.items()}}
    inputs = [port for port in model.graph.inputs if port.name not in fixed]
    inputs += [Port(name, Fact(tensor.dtype, tensor.shape)) for name, tensor in freed.items()]
    kept = {name: tensor for name, tensor in model.graph.constants.items() if name not in freed}
    if any("dynamic" in trait.keys for trait in traits):
        inputs = [Port(port.name, Fact(port.fact.dtype, np.shape(feed[port.name]))) for port in inputs]
    graph = replace(
        model.graph,
        nodes=(node.with_attrs(**dict.fromkeys(operands)),),
        inputs=tuple(inputs),
        constants={**kept, **{name: Tensor(feed[name]) for name in fixed}},
    )
    facts = facts_of(model.with_graph(graph))
    graph = replace(graph, outputs=tuple(Port(name, facts[name].declaration()) for name in graph.output_names))
    model = model.with_graph(graph)
    return Submodel(with_listed_weights(model) if model.listed_weights or model.ir_version < 4 else model, [feed])
