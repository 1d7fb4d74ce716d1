"""If, Loop, Scan and sequences."""

import numpy as np
import pytest
from helpers import assert_same, entry, normal, ops, parse, run

from onnxfix import UnsupportedError, apply_passes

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
