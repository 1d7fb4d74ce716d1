"""Loops that carry sequences."""

import numpy as np
import pytest
from helpers import assert_same, normal, ops, parse

from onnxfix import UnsupportedError, apply_passes

COLLECTING = """g (float[n,2,3] x) => (%s y) {
    rows = SplitToSequence<keepdims = 0>(x)  steps = SequenceLength(rows)  start = SequenceConstruct(h)
    all, last = Loop(steps, yes, start, h) <body = b (int64 i, bool go, seq(float[2,3]) old, float[2,3] s)
        => (bool again, seq(float[2,3]) new, float[2,3] t) {
            again = Identity(go)  row = SequenceAt(rows, i)  u = Add(row, s)  t = Tanh(u)  new = SequenceInsert(old, t) }>
    y = %s }"""
GROWING = """g (float[4,3] x, int64 count) => (float[?,3] y) {
    start = SequenceEmpty()
    all = Loop(%s, yes, start) <body = b (int64 i, bool go, seq(float[?,3]) old) => (bool again, seq(float[?,3]) new) {
        again = Identity(go)  end = Add(i, one)  part = Slice(x, zero, end)  new = SequenceInsert(old, part) }>
    y = ConcatFromSequence<axis = 0>(all) }"""


@pytest.mark.parametrize(
    ("result", "reader"),
    [
        ("float[2,?,3]", "ConcatFromSequence<axis = -2, new_axis = 1>(all)"),
        ("float[2,?]", "ConcatFromSequence<axis = -1>(all)"),
        ("float[2,3]", "SequenceAt(all, back)"),
    ],
)
def test_a_list_of_any_length_becomes_a_scan_output(result, reader):
    model = parse(COLLECTING % (result, reader), yes=True, h=normal(2, 3), back=-2)
    repaired = apply_passes(model, "tensorrt:rtx").model
    assert "Loop" in ops(repaired) and not [op for op in ops(repaired) if "Sequence" in op]
    for steps in (1, 4):
        assert_same(model, repaired, normal(steps, 2, 3))


def test_tensors_of_unlike_shapes_need_a_static_count():
    constants = {"yes": True, "zero": [0], "one": [1], "three": 3}
    model = parse(GROWING % "three", **constants)
    repaired = apply_passes(model, "tensorrt:rtx").model
    assert "Loop" not in ops(repaired)
    assert_same(model, repaired, normal(4, 3), np.array(0))
    with pytest.raises(UnsupportedError, match="Sequence"):
        apply_passes(parse(GROWING % "count", **constants), "tensorrt:rtx")


def test_a_tensor_that_concat_extends_becomes_a_scan_output():
    text = """g (float[n,3] x, int64 count) => (float[?,3] y) {
        y = Loop(count, yes, x) <body = b (int64 i, bool go, float[?,3] old) => (bool again, float[?,3] new) {
            again = Identity(go)  f = Cast<to = 1>(i)  block = Add(w, f)  new = Concat<axis = 0>(old, block) }> }"""
    model = parse(text, yes=True, w=normal(2, 3))
    repaired = apply_passes(model, "tensorrt:rtx").model
    for steps in (0, 3):
        assert_same(model, repaired, normal(4, 3), np.array(steps))
