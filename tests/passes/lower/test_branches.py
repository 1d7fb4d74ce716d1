"""An If whose condition is computed, for targets that lack it."""

import numpy as np
import pytest
from helpers import assert_same, normal, ops, parse

from onnxfix import UnsupportedError, apply_passes

NMS = """g (float[n,4] boxes, float[n] scores) => (int64[?] keep) {
    sizes = Shape(boxes)  count = ReduceProd<keepdims = 0>(sizes)  is_empty = Equal(count, zero)
    keep = If(is_empty) <then_branch = t () => (int64[?] a) { a = Constant<value = int64[0] {}>() },
        else_branch = e () => (int64[?] kept) {
            top = %s  moved = Add(boxes, top)  b = Unsqueeze(moved, first)  s = Unsqueeze(scores, both)
            rows = NonMaxSuppression(b, s, most, half, half)  kept = Gather<axis = 1>(rows, two) }> }"""
NMS_CONSTANTS = {"zero": 0, "two": 2, "first": [0], "both": [0, 1], "most": [99], "half": [0.5]}


def choosing(inputs, then, otherwise, **constants):
    branches = f"then_branch = t () => (a) {{ {then} }}, else_branch = e () => (b) {{ {otherwise} }}"
    return parse(f"g (bool c, {inputs}) => (float[?,?] y) {{ y = If(c) <{branches}> }}", 13, **constants)


def test_torchvisions_shortcut_around_an_empty_nms_goes():
    model = parse(NMS % "ReduceMax<keepdims = 0>(boxes)", **NMS_CONSTANTS)
    result = apply_passes(model, "tensorrt").model
    assert "If" not in ops(result)
    for count in (0, 1, 9):
        assert_same(model, result, normal(count, 4), normal(count) + 1)


def test_the_boxes_may_be_the_best_of_several_levels():
    start = """g (float[9,4] x, float[9] p, int64[1] k, int64[1] j) => (int64[?] keep) {
        u, near = TopK(p, k)  v, far = TopK(p, j)  c = Gather(x, near)  d = Gather(x, far)
        boxes = Concat<axis = 0>(c, d)  scores = Concat<axis = 0>(u, v)"""
    model = parse(start + (NMS % "ReduceMax<keepdims = 0>(boxes)").partition("{")[2], **NMS_CONSTANTS)
    assert "If" not in ops(apply_passes(model, passes=["if-around-nothing"]).model)


def test_a_shortcut_that_guards_against_a_failure_stays():
    with pytest.raises(UnsupportedError, match="If"):
        apply_passes(parse(NMS % "Gather(boxes, zero)", **NMS_CONSTANTS), "tensorrt")


def test_the_branch_that_is_not_taken_neither_fails_nor_spoils_the_result():
    model = choosing("float[2,3] x, int64[2] i", "r = Gather(x, i)  a = Log(r)", "b = Neg(x)")
    result = apply_passes(model, "tensorrt:7.2").model
    assert "If" not in ops(result)
    assert_same(model, result, True, np.abs(normal(2, 3)), np.array([1, 0]))
    assert_same(model, result, False, normal(2, 3), np.array([1, 700]))


@pytest.mark.parametrize(
    ("inputs", "then", "why"),
    [
        ("float[2,3] x", "a = Transpose(x)", "differ in shape"),
        ("float[n,3] x, float[m,3] z", "a = Add(x, z)", "might fail"),
    ],
)
def test_branches_that_cannot_both_run_are_refused(inputs, then, why):
    with pytest.raises(UnsupportedError, match=why):
        apply_passes(choosing(inputs, then, "b = Neg(x)"), "tensorrt:7.2")
