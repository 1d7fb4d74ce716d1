"""Loops that carry a sequence, which is how exporters write a Python list that a loop appends to."""

from __future__ import annotations

from onnxfix._toolkit.graph import Graph, Model, Node, Operands, facts_of
from onnxfix._toolkit.passes import Context, Editor, Outcome, Rewriter, counted
from onnxfix._toolkit.rules import Declined, Outputs, Value, applies

from ...cleanup.fold import with_known_values
from ...idioms import concat, dim, move_axis, scalar
from .loop_state import end_to_end, has_one_shape, with_scan_outputs
from .unrolling import sequence_to_tensors, tensors_of, unroll_loop

NAME = "sequence-loops"
_READERS = ("ConcatFromSequence", "SequenceAt", "SequenceLength")


def remove_sequence_loops(model: Model, context: Context) -> Outcome | None:
    """Remove the sequences that a Loop carries, if the target objects to that Loop.

    A sequence that grows by one tensor at each step becomes a scan output. Any other Loop is written out, if its length
    is static.
    """
    outcome = Outcome(model)
    count = 0
    while loops := _objected(outcome.model, context):
        rewriter = Rewriter(outcome.model)
        for g in rewriter.editors():
            g.walk(_Rewrite(g, loops))
        if not (rewritten := rewriter.finish()):
            break
        count += sum(node in loops for node in rewritten.replaced)
        outcome = outcome.then(Outcome(_resolved(rewritten.model), caveats=rewritten.caveats))
    return outcome.then(Outcome(outcome.model, f"{counted(count, 'Loop')} without sequences")) if count else None


def _objected(model: Model, context: Context) -> set[Node]:
    """The innermost first."""
    facts = facts_of(model)
    objects = context.objector(model)
    loops = (node for node in model.graph.all_nodes() if node.kind == "Loop")
    found = {node for node in loops if any(facts[name].container for name in node.inputs) and objects(node)}
    found = {node for node in found if not context.is_undone(NAME, node.result)}
    return {node for node in found if found.isdisjoint(node.attrs["body"].all_nodes())} or found


def _resolved(model: Model) -> Model:
    """With the tensors in place of what a written-out Loop reads from its sequences, which may decide later sizes."""
    while True:
        rewriter = Rewriter(model := with_known_values(model))
        rewriter.rewrite_each(_read_at_fixed_positions)
        if not (rewritten := rewriter.finish()):
            return model
        model = rewritten.model


def _read_at_fixed_positions(g: Editor) -> Outputs:
    applies(g.node.kind in _READERS)
    x, position, *_ = *g.inputs, None
    assert x
    return [sequence_to_tensors(g, x, position, g.operands.get("axis"), g.operands.get("new_axis"))]


class _Rewrite:
    """Rewrites the Loops of one graph, and the nodes that read their sequences."""

    def __init__(self, g: Editor, loops: set[Node]) -> None:
        self._g = g
        self._loops = loops
        # By a sequence's name: its tensors, stacked.
        self._stacks: dict[str, Value] = {}

    def __call__(self) -> Outputs | None:
        g = self._g
        if g.node.kind in _READERS and g.node.inputs[0] in self._stacks:
            return [self._read(self._stacks[g.node.inputs[0]])]
        applies(g.node in self._loops)
        try:
            return self._with_scan_outputs()
        except Declined:
            return unroll_loop(g, g.inputs, g.node.attrs["body"])

    def _appended(self, body: Graph, state: int) -> str:
        """The tensor that each step appends to this state. Nothing else in the body may use the sequence."""
        g = self._g
        before, after = body.input_names[state + 2], body.output_names[state + 1]
        edit = body.index.producer(after)
        applies(edit in body.nodes and edit.kind == "SequenceInsert" and edit.inputs[0] == before)
        assert edit
        applies(not Operands(edit, g.facts).given("position") and body.index.readers(before) == [edit])
        applies(
            not body.index.readers(after) and body.output_names.count(after) == 1 and not body.index.is_output(before)
        )
        readers = g.graph.index.readers(result := g.node.outputs[state])
        applies(not g.graph.index.is_output(result) and all(n.kind in _READERS and n in g.graph.nodes for n in readers))
        # Stacking needs equal shapes in the original too.
        applies(any(reader.attrs.get("new_axis") for reader in readers) or has_one_shape(g, body, edit.inputs[1]))
        return edit.inputs[1]

    def _with_scan_outputs(self) -> Outputs:
        g = self._g
        node = g.node
        body: Graph = node.attrs["body"]
        states = range(len(node.inputs) - 2)
        rows = {state: self._appended(body, state) for state in states if g.facts[node.inputs[state + 2]].container}
        firsts = {state: tensors_of(g, g.value(node.inputs[state + 2])) for state in rows}
        for state, row in rows.items():
            applies(
                all(first.shape == g.value(row).shape for first in firsts[state]) and g.value(row).shape is not None
            )
        body, given, positions = with_scan_outputs(g, body, rows)
        results = dict(zip(positions, g.again(node.with_attrs(body=body), given), strict=True))
        for state in rows:
            earlier = [g.Unsqueeze(first, [0]) for first in firsts[state]]
            self._stacks[node.outputs[state]] = concat(g, [*earlier, results.pop(state)], 0)
        return [results.get(index) for index in range(len(node.outputs))]

    def _read(self, stack: Value) -> Value:
        g = self._g
        if g.node.op == "SequenceLength":
            return scalar(g, dim(g, stack, 0))
        if g.node.op == "SequenceAt":
            return g.Gather(stack, g.inputs[1], axis=0)
        if g.operands.get("new_axis"):
            return move_axis(g, stack, 0, g.operands.get("axis"))
        return end_to_end(g, stack, g.operands.get("axis"))
