"""Predicates on what a node is wired to: an input, an output, or nodes that only look like an idiom."""

from __future__ import annotations

from collections.abc import Collection

from onnxfix._graph.op_classes import RESHAPES
from onnxfix._graph.patterns import Pattern
from onnxfix._targets.predicates.registry import predicate
from onnxfix._targets.subject import Subject
from onnxfix._targets.wiring import PRODUCTS

_VIEWS = (RESHAPES - {"Identity"}) | {"Concat"}
_BY_A_SUM = Pattern.parse("_(dividend, ReduceSum(summed, ...))")
_RESHAPED = Pattern.parse("_(Reshape(source, ...), ...)")
_GROUP_NORM = Pattern.fed_by(["Mul", "Reshape", "InstanceNormalization", "Reshape"])


def source_of(node: Subject, name: str, passing: Collection[str]) -> Subject | None:
    """The node that computes a tensor, behind those of these operators that have one computed input."""
    while producer := node.index.producer(name):
        computed = [each for each in producer.inputs if each and not node.facts[each].stored]
        if producer.kind not in passing or len(computed) != 1:
            return Subject(producer, node.facts, node.index)
        (name,) = computed
    return None


@predicate()
def input_among_constants(node: Subject) -> bool:
    """The only operand that is no constant is an input of the model."""
    others = [name for name in node.node.inputs if name and not node.facts[name].stored]
    return len(others) == 1 and node.index.producer(others[0]) is None


@predicate()
def reads_a_scalar_input(node: Subject) -> bool:
    """An operand is a scalar input of the model."""
    scalars = [name for name in node.node.inputs if name and node.facts[name].rank == 0 and not node.facts[name].stored]
    return any(node.index.producer(name) is None for name in scalars)


@predicate(is_fused=True)
def reads_an_output(node: Subject) -> bool:
    """An input is an output of the model, also by way of Reshapes, which a runtime may merge away."""
    names = list(node.node.inputs)
    while names and (producer := node.index.producer(names[0])) and producer.kind == "Reshape":
        names.insert(0, producer.inputs[0])
    return any(map(node.index.is_output, names))


@predicate()
def divides_by_another_sum(node: Subject) -> bool:
    """The divisor is a ReduceSum of something else than the dividend."""
    return any(match.tensors["summed"] != match.tensors["dividend"] for match in node.matches(_BY_A_SUM))


@predicate()
def not_a_reshaped_image(node: Subject) -> bool:
    """The first input is anything but a Reshape of a tensor of rank 4."""
    return not any(node.facts[match.tensors["source"]].rank == 4 for match in node.matches(_RESHAPED))


@predicate()
def not_a_group_norm(node: Subject) -> bool:
    """Reshape, InstanceNormalization, Reshape, Mul and Add, other than as PyTorch writes a group normalization."""
    for match in node.matches(_GROUP_NORM):
        _, product, back, _, into_groups = match.nodes
        before = node.facts[into_groups.inputs[0]].shape
        grouped = node.facts[into_groups.result].shape
        if not (before and grouped and before == node.facts[back.result].shape and before[0] == grouped[0]):
            return True
        per_channel = [(before[1], 1, 1), (1, before[1], 1, 1)]
        if any(node.facts[each.inputs[1]].shape not in per_channel for each in (product, node.node)):
            return True
    return False


@predicate(is_fused=True)
def lies_in_an_output(node: Subject) -> bool:
    """Reshapes and Concats make an output of the first input, or of what a runtime simplifies that to."""
    pending = [node.node.inputs[0]]
    while (producer := node.index.producer(pending[-1])) and producer.kind in ("Neg", "Mul"):
        pending.append(producer.inputs[0])
    seen: set[str] = set()
    while pending:
        views = {each.result for each in node.index.readers(pending.pop()) if each.kind in _VIEWS} - seen
        if any(map(node.index.is_output, views)):
            return True
        seen |= views
        pending += views
    return False


@predicate()
def split_behind_element_wise(node: Subject) -> bool:
    """The first input comes from a node with several results, by way of nodes that keep its shape."""
    shape = node.input(0).shape
    pending = [node.node.inputs[0]]
    seen = set(pending)
    while pending:
        producer = node.index.producer(pending.pop())
        if producer is None or producer.kind in PRODUCTS:
            continue
        if len(producer.outputs) > 1:
            return True
        earlier = {name for name in producer.inputs if name and node.facts[name].shape == shape} - seen
        seen |= earlier
        pending += earlier
    return False
