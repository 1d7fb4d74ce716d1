"""The rewriter: what it splices in, and what it leaves as it was."""

from helpers import assert_same, nodes, normal, ops, parse

from onnxfix._files.load import load
from onnxfix._graph.caveats import Condition
from onnxfix._graph.writing import write_model
from onnxfix._rewrite.declining import applies
from onnxfix._rewrite.rewriter import Rewriter

BRANCHES = """g (float[2] x, bool c) => (float[2] y) { dead = Sin(x)  [outer] a = Neg(x)  y = If<
    then_branch = t () => (float[2] p) { [inner] p = Neg(a) }, else_branch = e () => (float[2] q) { q = Exp(a) }>(c) }"""


def rewritten(proto, rewrite, opsets=()):
    rewriter = Rewriter(load(proto))
    rewriter.rewrite_each(rewrite)
    return rewriter.finish(opsets)


def test_nodes_are_replaced_in_subgraphs_too_and_keep_their_names():
    model = parse(BRANCHES, 11)
    result = write_model(rewritten(model, lambda g: [0 - g.inputs[0]] if g.node.op == "Neg" else None).model)
    assert [node.name for node in nodes(result) if node.op_type == "Sub"] == ["outer", "inner"]
    assert "Sin" in ops(result)  # What was dead before is another pass's to remove.
    for flag in (True, False):
        assert_same(model, result, normal(2), flag)


def test_a_value_made_for_one_node_serves_a_later_one():
    model = parse("g (float[2] x) => (float[2] y) { a = Abs(x)  b = Neg(x)  y = Add(a, b) }")
    made = []

    def rewrite(g):
        if g.node.op == "Abs":
            made.append(0 - g.inputs[0])
            return [g.Max(g.inputs[0], made[0])]
        return made if g.node.op == "Neg" else None

    result = write_model(rewritten(model, rewrite).model)
    assert ops(result) == ["Sub", "Max", "Add"]
    assert_same(model, result, normal(2))


def test_a_rewrite_that_declines_or_changes_the_shape_leaves_the_node():
    model = parse("g (float[2] x) => (float[2] y) { y = Abs(x) }")
    assert rewritten(model, lambda g: applies(g.Neg(g.inputs[0]).rank == 5)) is None
    assert rewritten(model, lambda g: [g.Unsqueeze(g.inputs[0], [0])]) is None


def test_the_result_is_in_the_first_opset_that_can_hold_it():
    model = parse("g (float[4] x) => (int64[1,?] y) { b = Cast<to = 9>(x)  y = NonZero(b) }", 9)

    def rewrite(g):
        g.exact_for(Condition.FINITE)
        return [g.NonZero(g.multi("Unique", 1, g.value("x"))[0])] if g.node.op == "NonZero" else None

    assert rewritten(model, rewrite) is None
    result = rewritten(model, rewrite, [9, 11, 13])
    assert result.model.opset == 11 and result.caveats.conditions["y"] == {Condition.FINITE}
