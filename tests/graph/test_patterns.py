"""The matcher of several nodes, and the walks of the graph index."""

import pytest
from helpers import parse

from onnxfix import InputError
from onnxfix._files.load import load
from onnxfix._graph.inference import facts_of
from onnxfix._graph.patterns import Pattern

GRAPH = """g (float[2,3] x, float[2,3] z) => (float[2,3] y) {
    e = Exp(x)  s = ReduceSum<axes = [1]>(e)  t = Add(tenth, s)  c = Concat<axis = 0>(z, x, e)  y = Div(e, t) }"""
MODEL = load(parse(GRAPH, 11, tenth=0.1))


def matches(pattern, result="y"):
    index = MODEL.graph.index
    return list(Pattern.parse(pattern).matches(index.producer(result), facts_of(MODEL), index.producer))


@pytest.mark.parametrize(
    ("pattern", "tensors"),
    [
        ("Div(a, b)", {"a": "e", "b": "t"}),
        ("Div(top := Exp(a), Add(ReduceSum(top), 0.1))", {"top": "e", "a": "x"}),
        ("(Mul | Div)(_, Add(constant(c), _))", {"c": "tenth"}),
        ("Div(Log(a) | Exp(b), ...)", {"b": "x"}),
        ("_(..., Add(ReduceSum(a, axes=[1], keepdims=1), _), ...)", {"a": "e"}),
    ],
)
def test_a_pattern_binds_its_variables(pattern, tensors):
    assert [match.tensors for match in matches(pattern)] == [tensors]


@pytest.mark.parametrize(
    "pattern",
    [
        "Div(a, a)",
        "Div(a)",
        "Div(a, b, c)",
        "Div(Add(...), Exp(_))",
        "Div(_, Add(_, 0.2))",
        "Div(constant(c), _)",
        "Div(_, Add(ReduceSum(_, keepdims=0), _))",
        "Div(Exp(a), Add(ReduceSum(a), _))",
    ],
)
def test_a_pattern_that_does_not_fit(pattern):
    assert matches(pattern) == []


def test_every_way_to_fit_is_found():
    assert [match.tensors["a"] for match in matches("Concat(..., a, ...)", "c")] == ["z", "x", "e"]
    assert [match.tensors["a"] for match in matches("Add(a, _)", "t")] == ["tenth", "s"]


def test_a_match_lists_its_nodes_from_the_last():
    (match,) = matches("Div(Exp(_), Add(total := ReduceSum(_), _))")
    assert [node.op for node in match.nodes] == ["Div", "Exp", "Add", "ReduceSum"]
    assert match.node("total").result == "s"


@pytest.mark.parametrize(
    "text", ["x", "Add(a, 'b')", "Add(a", "Add(a + b)", "Add(k=open)", "A(" * 500 + ")" * 500, "Add(*a)"]
)
def test_a_malformed_pattern_is_an_error(text):
    with pytest.raises(InputError, match="cannot be read"):
        Pattern.parse(text)


def test_the_walks_of_the_index():
    index = MODEL.graph.index
    assert [node.result for node in index.upstream(["t"])] == ["e", "s", "t"]
    assert index.downstream(["s"]) == {"s", "t", "y"}
    assert index.downstream(["x"], stop_at=["ReduceSum", "Concat"]) == {"x", "e", "y"}
    assert [node.result for node in index.readers("e")] == ["s", "c", "y"]
    assert not index.is_read("c") and index.is_read("y")
