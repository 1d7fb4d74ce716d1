"""--cut-blockers: where a model has to end for its target to take it."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from onnxfix._graph.facts import Fact
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Graph, Model, Node
from onnxfix._graph.min_cut import rest_of_min_cut
from onnxfix._graph.op_classes import QUANTIZED_WEIGHTS, RECURRENT, SHAPE_READERS, SUMS_OF_PRODUCTS
from onnxfix._pipeline.attempt import Attempt
from onnxfix._pipeline.blockers import Trial, trial
from onnxfix._pipeline.edit_contract import EditBlocked
from onnxfix._pipeline.options import Options
from onnxfix._pipeline.original import Original
from onnxfix._support.errors import OnnxFixError
from onnxfix._targets.objections import Problem
from onnxfix._targets.target import Target

# A new end can bring a new objection, such as to its type, and the cut then moves back.
_ROUNDS = 12
# A cut that hands over more moves back, past nodes that do little work.
_FEW_TENSORS = 4
_HEAVY = SUMS_OF_PRODUCTS | RECURRENT | {"Attention", "DeformConv", *QUANTIZED_WEIGHTS}


@dataclass(frozen=True)
class BlockerCut:
    """Where a model has to end."""

    # The tensors for --cut-at. They are the options' own if no cut is needed, or if none helps.
    ends: tuple[str, ...]
    # The model with those ends, if a trial of it left no blocker.
    cleared: Original | None = None


def cut_before_blockers(repaired: Model, options: Options, target: Target, first: Trial | None = None) -> BlockerCut:
    """`first` is a trial with these options, if one was made."""
    options = _for_trials(options)
    ends = options.cut_at
    whole = _with_own_batch(repaired, options)
    blocked: set[str] = set()
    for _ in range(_ROUNDS):
        try:
            original = Original(repaired, replace(options, cut_at=ends))
            attempt, blockers = first or trial(original, target)
            if not blockers:
                return BlockerCut(ends, original)
            found = _blocked_tensors(attempt, blockers)
        except EditBlocked as stuck:
            found = {stuck.problem.tensor}
        if found <= blocked:
            return BlockerCut(ends)
        first = None
        blocked |= found
        ends = _ends(whole, blocked, repaired)
        if not ends:
            break
    return BlockerCut(options.cut_at)


def _for_trials(options: Options) -> Options:
    """Without the options that name outputs, which a cut may remove."""
    return replace(
        options,
        allow_partial=False,
        rest=None,
        rename={},
        drop_output=(),
        keep_output=(),
        expected=None,
    )


def _with_own_batch(repaired: Model, options: Options) -> Model:
    """The model to find the ends in. Freeing its batch would add tensors that --cut-at cannot name."""
    plain = replace(options, dynamic_batch=False, shape_range={}, size_range={}, test_shape={}, input_data=None)
    try:
        return Original(repaired, plain).model
    except OnnxFixError:
        return Original(repaired, replace(plain, fix_shape={}, fix_size={}, fix_value={})).model


def _blocked_tensors(attempt: Attempt, blockers: Sequence[Problem]) -> set[str]:
    """By their names in the original, with all that follows them: a blocked node may be one that a pass made."""
    samples = attempt.samples
    places = {problem.place for problem in blockers}
    tensors = {problem.tensor for problem in blockers if problem.tensor}
    for name in attempt.original.graph.output_names:
        if f"output {samples.output_name(name)}" in places:
            tensors.add(name)
    graph = attempt.model.graph
    later = graph.index.downstream(_with_owners(graph, {samples.name(name) for name in tensors}))
    origin = {new: old for old, new in samples.renamed.items()}
    return _with_owners(attempt.original.graph, tensors) | {origin.get(name, name) for name in later}


def _with_owners(graph: Graph, tensors: set[str]) -> set[str]:
    """With the results of each node of the main graph that has one of them as a result, or in a subgraph."""
    found = set(tensors)
    for node in graph.nodes:
        inside = (name for body in node.bodies.values() for inner in body.graphs() for name in inner.own_names)
        if not tensors.isdisjoint((*node.outputs, *inside)):
            found.update(filter(None, node.outputs))
    return found


def _ends(model: Model, blocked: Collection[str], repaired: Model) -> tuple[str, ...]:
    """The outputs that can stay, and then the tensors that the nodes which must go would read."""
    graph = model.graph
    facts = facts_of(model)
    gone = graph.index.downstream(blocked)
    nameable = {name for node in repaired.graph.nodes for name in node.outputs}
    varying = {name for name in graph.index.downstream(graph.input_names) if not _is_known(facts[name])}
    staying = [name for name in graph.output_names if name not in gone]

    def ends_without(rest: Collection[Node]) -> tuple[str, ...]:
        inner = {name for node in rest for name in node.outputs}
        handed = (name for node in graph.nodes if node in rest for name in node.reads)
        crossing = [name for name in handed if name in varying and name in nameable and name not in inner]
        sizes = _sizes_of(graph, {*graph.input_names, *staying, *crossing}, varying)
        return tuple(dict.fromkeys([*staying, *(name for name in crossing if name not in sizes)]))

    rest = {node for node in graph.nodes if node.result in gone}
    ends = ends_without(rest)
    if len(ends) - len(staying) > _FEW_TENSORS:
        prices = {name: 1 if name in nameable else math.inf for name in varying.difference(staying)}
        needed = (node for node in _worth_keeping(graph, varying, staying) if node not in rest)
        if earlier := rest_of_min_cut(graph.nodes, needed, rest, prices):
            ends = min(ends, ends_without(earlier), key=len)
    return ends if any(name in varying and name in nameable for name in ends) else ()


def _worth_keeping(graph: Graph, varying: Collection[str], staying: Sequence[str]) -> list[Node]:
    """The nodes that a cut does not give up to hand over fewer tensors: the real work, or else the first nodes."""
    computing = [node for node in graph.nodes if node.result in varying]
    heavy = [node for node in computing if any(map(_is_heavy, (node, *_inner_nodes(node))))]
    first = [node for node in computing if not set(graph.input_names).isdisjoint(node.reads)]
    return [*(heavy or first), *filter(None, map(graph.index.producer, staying))]


def _inner_nodes(node: Node) -> Iterator[Node]:
    return (inner for body in node.bodies.values() for inner in body.all_nodes())


def _is_heavy(node: Node) -> bool:
    return node.op in _HEAVY or bool(node.domain)


def _is_known(fact: Fact) -> bool:
    return fact.tensor is not None or 0 in (fact.static_shape or ())


def _sizes_of(graph: Graph, known: Collection[str], varying: Collection[str]) -> set[str]:
    """Tensors that follow from the shapes of known ones. Whoever has those can compute them again."""
    sizes: set[str] = set()
    for node in graph.nodes:
        reads = [name for name in node.reads if name in varying]
        is_measured = node.kind in SHAPE_READERS and node.inputs[0] in known
        if is_measured or (reads and sizes.issuperset(reads)):
            sizes.update(node.outputs)
    return sizes
