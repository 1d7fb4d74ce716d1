"""An If whose condition only the run decides. Without it, a branch also runs on inputs that it was kept from."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator

from onnxfix._toolkit.cases import GraphCase
from onnxfix._toolkit.graph import (
    Facts,
    Graph,
    Node,
    Size,
    dtypes,
    elements,
    operators,
    schemas,
    symbolic,
)
from onnxfix._toolkit.rules import Builder, Burden, Outputs, Value, applies, lower, require

from ...idioms import scalar
from ...sizes.hypotheses import Sizes, at_sizes, only

# The input whose values can make an operator fail, and a value that cannot.
_DELICATE = {
    **dict.fromkeys(("Gather", "GatherElements", "GatherND", "Scatter", "ScatterElements", "ScatterND"), (1, 0)),
    **dict.fromkeys(("Div", "Mod", "ReverseSequence"), (1, 1)),
    "RoiAlign": (2, 0),
}
_NEED_ELEMENTS = operators("ArgMax ArgMin Gather GatherElements GatherND Hardmax MaxPool TopK")
# Other values can make these fail, or never end.
_UNTAMED = operators("Loop MaxUnpool NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss TensorScatter")
_MOST_WAYS_TO_BE_EMPTY = 16
# Unlike primes expose a branch that needs its sizes equal, divisible or small.
_PRIMES = (10007, 10009, 10037, 10039, 10061, 10067, 10069, 10079)


def _is_sound(node: Node, facts: Facts) -> bool:
    """Whether its sizes are all known and fit together, as do any constant positions."""
    shapes = [facts[name].static_shape for name in (*node.inputs, *node.outputs) if name]
    if not schemas.is_standard(node) or node.op in _UNTAMED or node.result in facts.errors or None in shapes:
        return False
    first, result = (facts[name].static_shape or () for name in (*node.inputs[:1], node.result, node.result)[:2])
    if node.op == "Reshape":
        return math.prod(first) == math.prod(result)
    if node.op == "Gather" and (indices := facts[node.inputs[1]].tensor):
        length = first[node.attrs.get("axis", 0)]
        return bool(((-length <= indices.array) & (indices.array < length)).all())
    return node.op not in _NEED_ELEMENTS or 0 not in first or 0 in result


def _has_delicate_input(node: Node, facts: Facts) -> bool:
    if node.kind not in _DELICATE:
        return False
    fact = facts[node.inputs[_DELICATE[node.kind][0]]]
    return fact.dtype in dtypes.INTEGERS and not fact.tensor and 0 not in (fact.shape or ())


def _shapes_at(g: Builder, branch: Graph, sizes: Sizes, is_tamed: bool) -> list[tuple[int, ...]] | None:
    """The shapes of a branch's results at these sizes. None if it might fail there."""
    facts = Facts({name: at_sizes(g.facts[name], sizes) for name in branch.free_names})
    shapes = [shape for fact in facts.enter(branch, []) if (shape := fact.static_shape) is not None]
    for node in branch.all_nodes():
        if not _is_sound(node, facts) or (not is_tamed and _has_delicate_input(node, facts)):
            return None
    return shapes if len(shapes) == len(branch.outputs) else None


def _tested_size(g: Builder, condition: Value) -> tuple[Size, bool] | None:
    """For a condition that only tests a size for 0: that size, and the condition's value where it is 0."""
    source = g.producer(condition)
    if source is None:
        return None
    op = source.node.kind
    if op in ("Cast", "Identity", "Not", "Reshape", "Squeeze") and source.input(0).dtype == dtypes.BOOL:
        found = _tested_size(g, g.value(source.node.inputs[0]))
        return found and (found[0], found[1] != (op == "Not"))
    sides = [elements(g.facts[name]) for name in source.node.inputs]
    match op, *(None if side is None or side.size != 1 else side.item() for side in sides):
        case ("Equal", size, 0) | ("Equal", 0, size) | ("Less", size, 1) if symbolic.is_symbolic(size):
            return Size.of(size), True
        case ("Greater", size, 0) | ("Less", 0, size) | ("Cast", size) if symbolic.is_symbolic(size):
            return Size.of(size), False
    return None


@lower(
    "If",
    GraphCase("""opset 17 (float[1,n,4] b) => (y) <int64 zero = {0}, int64[1] k = {9}, int64[1] last = {2}> {
        count = Size(b)  is_empty = Equal(count, zero)
        y = If<then_branch = t () => (a) { a = Constant<value = int64[0,3] {}>() }, else_branch = e () => (kept) {
            s = ReduceSum<keepdims = 0>(b, last)  one = Constant<value = int64[1] {1}>()  u = Unsqueeze(s, one)
            kept = NonMaxSuppression(b, u, k) }>(is_empty) }"""),
    priority=-10,
)
def if_around_nothing(g: Builder, x: Value, then_branch: Graph, else_branch: Graph) -> Outputs:
    """Drop a shortcut for empty tensors, where the other branch gives the same empty results for them."""
    tested = _tested_size(g, x)
    applies(tested)
    assert tested
    # A sum of products is 0 where each product has a factor that is.
    applies(all(factor > 0 and product for product, factor in tested[0].terms) and tested[0].least >= 0)
    choices = [[atom for atom, _ in product] for product, _ in tested[0].terms]
    applies(math.prod(map(len, choices)) <= _MOST_WAYS_TO_BE_EMPTY)
    shortcut, usual = (then_branch, else_branch) if tested[1] else (else_branch, then_branch)
    for atoms in itertools.product(*choices):
        short, long = (_shapes_at(g, branch, only(atoms, 0), is_tamed=False) for branch in (shortcut, usual))
        applies(short and short == long and all(0 in shape for shape in short))
    return g.inline(usual, [])


def _tamed(g: Builder, branch: Graph, is_taken: Value) -> Graph:
    """The branch, with harmless positions and divisors while it is not taken."""
    nodes = []
    for node in branch.nodes:
        if _has_delicate_input(node, g.facts):
            index, harmless = _DELICATE[node.kind]
            given = node.inputs[index]
            safe = f"{node.result}/~harmless"
            spare = g.const(harmless, g.facts[given].dtype)
            nodes.append(Node("Where", (is_taken.name, given, spare.name), (safe,), {}, node.opset))
            node = node.with_input(index, safe)
        nodes.append(node.map_bodies(lambda inner: _tamed(g, inner, is_taken)))
    return branch.with_nodes(nodes)


def _trial_sizes() -> Iterator[Sizes]:
    yield from (lambda _: 0, lambda _: 1)
    seen: dict[Hashable, int] = {}
    yield lambda atom: seen.setdefault(atom, _PRIMES[len(seen) % len(_PRIMES)])


@lower(
    "If",
    GraphCase("""opset 13 (float[n,2] x, bool c, int64[3] i = {1,0,1}) => (y) {
        y = If<then_branch = t () => (a) { a = Gather<axis = 1>(x, i) }, else_branch = e () => (b) {
            m = ReduceMax<axes = [1]>(x)  b = Concat<axis = 1>(x, m) }>(c) }"""),
    priority=-20,
    burdens=[Burden.SLOWER],
)
def if_by_both_branches(g: Builder, x: Value, then_branch: Graph, else_branch: Graph) -> Outputs:
    """Compute both branches and choose with Where, if their results have the same shapes and neither can fail."""
    for sizes in _trial_sizes():
        then, otherwise = (_shapes_at(g, branch, sizes, is_tamed=True) for branch in (then_branch, else_branch))
        require(then and otherwise, "both branches would have to run, and one might fail where it is not taken")
        require(then == otherwise, "the results of its branches differ in shape")
    x = scalar(g, x)
    chosen = g.inline(_tamed(g, then_branch, x), [])
    other = g.inline(_tamed(g, else_branch, ~x), [])
    g.makes(Burden.SLOWER, "An If became Where, so both of its branches now run every time.")
    return [g.Where(x, first, second) for first, second in zip(chosen, other, strict=True)]
