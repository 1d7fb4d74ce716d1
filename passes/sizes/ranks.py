"""A Squeeze without axes has no fixed rank if a dynamic size may be 1. Often no result depends on that."""

from __future__ import annotations

from onnxfix._toolkit.graph import (
    BROADCASTING,
    REDUCTIONS,
    UNARY,
    Facts,
    Model,
    Node,
    Operands,
    Size,
    facts_of,
    listed,
    symbolic,
)
from onnxfix._toolkit.passes import Context, Editor, Outcome, Rewriter, counted
from onnxfix._toolkit.rules import Condition, Outputs, applies

from .hypotheses import at_sizes, only

NAME = "fixed-ranks"


def fix_ranks(model: Model, context: Context) -> Outcome | None:
    """Name the axes of a Squeeze whose rank depends on a dynamic size, if the target objects to that.

    It is done where a size of 1 cannot occur, or makes the original fail, or ends in the same results either way.
    """
    outcome = Outcome(model)
    count = 0
    # The ranks behind one Squeeze are known only once it has its axes.
    while step := _named_once(outcome.model, context):
        outcome = outcome.then(step[0])
        count += step[1]
    return outcome.then(Outcome(outcome.model, f"named the axes of {counted(count, 'Squeeze')}")) if count else None


def _is_open(node: Node, facts: Facts) -> bool:
    if node.kind != "Squeeze" or Operands(node, facts).given("axes"):
        return False
    return facts[node.inputs[0]].shape is not None and facts[node.inputs[0]].static_shape is None


def _named_once(model: Model, context: Context) -> tuple[Outcome, int] | None:
    objects = context.objector(model)
    found = (node for node in model.graph.all_nodes() if _is_open(node, facts_of(model)))
    chosen = {node for node in found if objects(node) and not context.is_undone(NAME, node.result)}
    if not chosen:
        return None
    bounds = context.bounds(model)

    def with_axes(g: Editor) -> Outputs | None:
        applies(g.node in chosen)
        x = g.value(g.node.inputs[0])
        open_sizes = {size for size in x.shape if symbolic.is_symbolic(size) and Size.of(size).least <= 1}
        if open_sizes and all(bounds.get(size, (0, 0))[0] > 1 for size in open_sizes):
            g.exact_for(Condition.WITHIN_RANGE)
        elif open_sizes:
            between = _until_the_rank_is_lost(g)
            if between is None:
                applies(len(open_sizes) == 1)
                between = _until_it_fails(g, Size.of(open_sizes.pop()))
            applies(between is not None)
            for name in between or ():
                g.relies_on(name)
        ones = [axis for axis, size in enumerate(x.shape) if size == 1]
        return [g.Squeeze(x, ones) if ones else x]

    rewriter = Rewriter(model)
    rewriter.rewrite_each(with_axes)
    rewritten = rewriter.finish()
    return (Outcome(rewritten.model, caveats=rewritten.caveats), len(rewritten.replaced)) if rewritten else None


def _until_the_rank_is_lost(g: Editor) -> set[str] | None:
    """The tensors that would gain an axis of size 1, if that is all that changes and no output is among them."""
    index = g.graph.index
    # Tensors of one form have the same shape in the original.
    forms = {g.node.result: g.node.result}
    for node in index.nodes:
        if forms.keys().isdisjoint(node.inputs):
            continue
        others = [name for name in node.inputs if name and name not in forms]
        if _drops_unit_axes(node, g.facts) and forms.keys().isdisjoint(node.inputs[1:]):
            continue
        is_alike = len({forms[name] for name in node.inputs if name in forms}) == 1
        if node.kind in UNARY | BROADCASTING | {"Identity"} and is_alike and all(g.facts[n].rank == 0 for n in others):
            forms[node.result] = next(forms[name] for name in node.inputs if name in forms)
        elif _keeps_the_order(node, g.facts, others):
            forms[node.result] = node.result
        else:
            return None
    return None if any(map(index.is_output, forms)) else set(forms)


def _drops_unit_axes(node: Node, facts: Facts) -> bool:
    operands = Operands(node, facts)
    if node.kind == "Reshape":  # A 0 copies the size at its position.
        sizes = listed(operands, "shape") or [None]
        return all(
            size is not None and (operands.get("allowzero") or size == -1 or _is_positive(size)) for size in sizes
        )
    if node.kind in REDUCTIONS:
        return not (operands.given("axes") or operands.get("keepdims") or operands.get("noop_with_empty_axes"))
    return node.kind == "Size"


def _is_positive(size: int | str | Size) -> bool:
    return Size.of(size).least > 0


def _keeps_the_order(node: Node, facts: Facts, others: list[str]) -> bool:
    """Whether axes of size 1 in the one operand that is not among `others` only add such axes to the result."""
    if len(others) != len([name for name in node.inputs if name]) - 1:
        return False
    if node.kind == "Gather":
        return node.inputs[0] in others
    if node.kind == "Unsqueeze":
        return node.inputs[0] not in others
    return node.kind in BROADCASTING and all(set(facts[name].static_shape or [0]) == {1} for name in others)


def _until_it_fails(g: Editor, size: Size) -> set[str] | None:
    """The tensors from the Squeeze to a node that is invalid whenever this size is 1."""
    atom = next(iter(size.atoms))
    if size != Size.of(atom):
        return None
    facts = Facts()
    reached = set(g.node.inputs)
    for node in g.graph.nodes[g.graph.nodes.index(g.node) :]:
        if node is not g.node and (reached - set(g.node.inputs)).isdisjoint(node.inputs):
            continue
        facts.update({name: at_sizes(g.facts[name], only([atom], 1)) for name in node.reads if name not in facts})
        facts.add(node)
        if node.result in facts.errors:
            return reached.intersection(g.graph.index.walk_back(node.inputs)) - set(g.node.inputs)
        reached.update(node.outputs)
    return None
