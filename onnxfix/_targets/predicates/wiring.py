"""Forms that depend on what a node is wired to: an input, an output, or nodes that only look like an idiom."""

from __future__ import annotations

from collections.abc import Callable

from onnxfix._targets.runs import feeders
from onnxfix._targets.subject import Subject
from onnxfix._targets.wiring import PRODUCTS

_VIEWS = ("Concat", "Flatten", "Reshape", "Squeeze", "Unsqueeze")


def input_among_constants(node: Subject) -> bool:
    """The only operand that is no constant is an input of the model."""
    others = [name for name in node.node.inputs if name and not node.facts[name].stored]
    return len(others) == 1 and node.index.producer(others[0]) is None


def reads_a_scalar_input(node: Subject) -> bool:
    scalars = [name for name in node.node.inputs if name and node.facts[name].rank == 0 and not node.facts[name].stored]
    return any(node.index.producer(name) is None for name in scalars)


def reads_an_output(node: Subject) -> bool:
    """Also by way of Reshapes, which a runtime may merge away."""
    names = list(node.node.inputs)
    while names and (producer := node.index.producer(names[0])) and producer.kind == "Reshape":
        names.insert(0, producer.inputs[0])
    return any(map(node.index.is_output, names))


def divides_by_another_sum(node: Subject) -> bool:
    """The divisor is a ReduceSum of something else than the dividend."""
    dividend, divisor = node.node.inputs
    total = node.index.producer(divisor)
    return total is not None and total.kind == "ReduceSum" and total.inputs[0] != dividend


def not_a_reshaped_image(node: Subject) -> bool:
    producer = node.index.producer(node.node.inputs[0])
    return not (producer and producer.kind == "Reshape" and node.facts[producer.inputs[0]].rank == 4)


def not_a_group_norm(node: Subject) -> bool:
    """Reshape, InstanceNormalization, Reshape, Mul and Add, other than as PyTorch writes a group normalization."""
    chain = ("Mul", "Reshape", "InstanceNormalization", "Reshape")
    for product, back, _, into_groups in feeders(node.node, chain, node.index):
        before = node.facts[into_groups.inputs[0]].shape
        grouped = node.facts[into_groups.result].shape
        if not (before and grouped and before == node.facts[back.result].shape and before[0] == grouped[0]):
            return True
        per_channel = [(before[1], 1, 1), (1, before[1], 1, 1)]
        if any(node.facts[each.inputs[1]].shape not in per_channel for each in (product, node.node)):
            return True
    return False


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


WIRING_FORMS: dict[str, Callable[[Subject], bool]] = {
    "divides-by-another-sum": divides_by_another_sum,
    "input-among-constants": input_among_constants,
    "lies-in-an-output": lies_in_an_output,
    "not-a-group-norm": not_a_group_norm,
    "not-a-reshaped-image": not_a_reshaped_image,
    "reads-a-scalar-input": reads_a_scalar_input,
    "reads-an-output": reads_an_output,
    "split-behind-element-wise": split_behind_element_wise,
}
# As with `fed_by`, nodes put in front of the node can end these.
FUSED_WIRING_FORMS = ("lies-in-an-output", "reads-an-output")
