"""If, Loop, Scan and sequences."""

import numpy as np
import pytest
from helpers import assert_same, entry, normal, ops, parse, run

from onnxfix import UnsupportedError, apply_passes
from onnxfix._files.load import load
from onnxfix._graph.writing import write_model
from onnxfix._rewrite.builder import Builder
from onnxfix._rewrite.driver import legalize
from onnxfix._rewrite.patch import Goal
from onnxfix._rewrite.registry import rules
from onnxfix._targets.catalogue import resolve

LOOP = """g (float[2,3] x, int64 count) => (float[2,3] y, float[?,2,3] trail) {
    y, trail = Loop(%s, yes, x) <body = b (int64 i, bool go, float[2,3] v) => (bool next, float[2,3] w, float[2,3] row) {
        next = Less(i, two)
        step = Cast<to = 1>(i)
        soft = Softmax<axis = 0>(v)
        w = Add(soft, step)
        row = HardSwish(w)
    }>
}"""
SCAN = """g (float[3] s, float[3,%s] x) => (float[3] last, float[3,?] y) {
    last, y = Scan(s, x) <num_scan_inputs = 1, scan_input_axes = [-1], scan_input_directions = [1], scan_output_axes = [1],
        body = b (float[3] state, float[3] item) => (float[3] next, float[3] out) { next = Add(state, item)\n out = HardSwish(next) }>
}"""


@pytest.mark.parametrize("opset", [9, 11, 13, 21])
def test_bodies_are_converted_and_checked(opset):
    model = parse(LOOP % "count", yes=True, two=2)
    result = apply_passes(model, opset=opset)
    assert "Loop" in ops(result.model)
    assert {each["check"]["verdict"] for each in result.report["passes"]} == {"passed"}
    assert_same(model, result.model, normal(2, 3), np.array(5))


def test_a_loop_of_static_length_is_unrolled_up_to_its_exit():
    model = parse(LOOP % "nine", yes=True, two=2, nine=9)
    result = apply_passes(model, "tvm").model
    assert "Loop" not in ops(result) and ops(result).count("Softmax") == 3
    assert_same(model, result, normal(2, 3), np.array(0))


def test_a_loop_that_is_too_long_or_dynamic_is_refused():
    with pytest.raises(UnsupportedError, match="trip count is computed"):
        apply_passes(parse(LOOP % "count", yes=True, two=2), "tvm")
    with pytest.raises(UnsupportedError, match="limit of 512"):
        apply_passes(parse(LOOP % "many", yes=True, two=10**6, many=10**6), "tvm")


def test_scan_is_unrolled_or_gets_the_flag_that_allows_it():
    result = apply_passes(parse(SCAN % 4), "tvm").model
    assert_same(parse(SCAN % 4), result, normal(3), normal(3, 4))
    with pytest.raises(UnsupportedError, match=r"--fix-shape x:3,\d+"):
        apply_passes(parse(SCAN % "t"), "tvm")


def test_an_if_with_a_known_condition_goes_even_without_folding():
    text = """g (float[2] x) => (float[2] y) {
        y = If(yes) <then_branch = t () => (float[2] a) { a = Neg(x) }, else_branch = e () => (float[2] b) { b = Abs(x) }> }"""
    result = apply_passes(parse(text, 25, 13, yes=True), passes=["if-with-known-condition"])
    assert ops(result.model) == ["Neg"]
    assert entry(result, "if-with-known-condition")["check"]["verdict"] == "passed"


def test_an_inner_constant_may_hide_an_outer_one():
    text = """g (float[2] x, bool c) => (float[2] y) {
        z = If(c) <then_branch = t () => (float[2] a) <float k = {5}> { a = Mul(x, k) }, else_branch = e () => (float[2] a) { a = Mul(x, k) }>
        y = Add(z, k) }"""
    result = apply_passes(parse(text, k=2.0), opset=11).model
    assert [value.tolist() for flag in (True, False) for value in run(result, np.ones(2), flag)] == [[7, 7], [4, 4]]


def test_sequences_with_fixed_positions_become_tensors():
    text = """g (float[n,6] x) => (float[?,n,2] y, float[n,2] z) {
        parts = SplitToSequence<axis = 1>(x, two)
        z = SequenceAt(parts, last)
        fewer = SequenceErase(parts, zero)
        more = SequenceInsert(fewer, z, zero)
        y = ConcatFromSequence<axis = 0, new_axis = 1>(more)
    }"""
    model = parse(text, two=2, last=-1, zero=0)
    result = apply_passes(model, "tensorrt").model
    assert not [op for op in ops(result) if "Sequence" in op]
    assert_same(model, result, normal(3, 6))


def converted(model, opset):
    """By the steps between opsets alone."""
    return legalize(load(model), Goal(opset, resolve("generic"), skipped=rules().names))


SUMS = """g (float[2] s, float[3,2] x) => (float[2] last, float[?,?] y) { last, y = Scan(s, x) <num_scan_inputs=1, AXES
    body = b (float[2] a, float[2] row) => (float[2] sum, float[2] copy) { sum = Add(a, row) copy = Neg(sum) }> }"""
BRANCHES = """g (bool c, float[3,2] x) => (float[?,2] y) { y = If(c) <
    then_branch = t () => (float[?,2] a) { a = THEN }, else_branch = e () => (float[3,2] b) { b = Neg(x) }> }"""
CARRYING = """g (int64 n, float[3,2] x) => (float[3,2] y) { y = Loop(n, , x) <
    body = b (int64 i, bool c, float[3,2] s) => (bool d, float[3,2] u) { d = Identity(c) u = Add(s, x) }> }"""
STATELESS = """g (int64 n, bool go) => (int64[?] y) { y = Loop(n, go) <
    body = b (int64 i, bool c) => (bool d, int64 u) { d = Identity(c) u = Identity(i) }> }"""


@pytest.mark.parametrize(
    ("text", "feed"),
    [
        (SUMS.replace("AXES", "scan_output_axes=[1],"), (normal(2), normal(3, 2))),
        (BRANCHES.replace("THEN", "Abs(x)"), (True, normal(3, 2))),
        (CARRYING, (3, normal(3, 2))),
    ],
    ids=["Scan", "If", "Loop"],
)
def test_control_flow_steps_down_to_opset_10(text, feed):
    model = parse(text, opset=11)
    result = converted(model, 10)
    assert not result.blockers
    assert_same(model, write_model(result.model), *feed)


@pytest.mark.parametrize(
    ("text", "start", "goal", "why"),
    [
        (SUMS.replace("AXES", "scan_input_axes=[-2],"), 11, 10, "no negative axes"),
        (SUMS.replace("AXES", ""), 9, 8, "has a batch axis"),
        (SUMS.replace("AXES", "").replace("Scan(s", 'Scan("", s'), 8, 9, "has a batch axis"),
        (BRANCHES.replace("THEN", "Concat<axis=0>(x, x)"), 11, 10, "the same shape"),
        (STATELESS, 11, 10, "needs a carried value"),
    ],
    ids=["Scan-11", "Scan-9 down", "Scan-9 up", "If-11", "Loop-11"],
)
def test_control_flow_that_the_other_version_cannot_express(text, start, goal, why):
    (blocker,) = converted(parse(text, opset=start), goal).blockers
    assert why in blocker.why


def test_reading_one_part_of_a_split_cuts_no_other(monkeypatch):
    picks = " ".join(f"t{i} = SequenceAt(s, i{i})" for i in range(40))
    text = f"g (float[40,2] x) => (float[2] y) {{ s = SplitToSequence<keepdims=0>(x) {picks} y = Sub(t3, t39) }}"
    model = parse(text, **{f"i{i}": i for i in range(40)})
    emitted = []
    real = Builder.op
    monkeypatch.setattr(Builder, "op", lambda g, op, *args, **kw: emitted.append(op) or real(g, op, *args, **kw))
    result = legalize(load(model), Goal(17, resolve("generic"), preferred=["sequence-to-tensors"]))
    assert emitted.count("Gather") == 40
    assert_same(model, write_model(result.model), normal(40, 2))
