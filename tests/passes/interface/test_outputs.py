"""Constant and unwanted outputs."""

import json

import numpy as np
import pytest
from helpers import assert_close, names, normal, ops, parse, run

from onnxfix import InputError, apply_passes

OUTPUTS = """g (float[n,6] x) => (int64 width, int64[n] label, int64 batch, float[n,6] y) {
    shape = Shape(x)
    width = Gather(shape, one)
    batch = Gather(shape, zero)
    label = ArgMax<axis = 1, keepdims = 0>(x)
    y = Relu(x)
}"""


@pytest.mark.parametrize(
    ("options", "left"),
    [
        ({}, ["label", "batch", "y"]),
        ({"drop_int_outputs": True}, ["y"]),
        ({"drop_int_outputs": True, "keep_output": "label"}, ["label", "y"]),
        ({"keep_output": ["width"], "drop_output": ["y"]}, ["width", "label", "batch"]),
        ({"keep_io": True}, ["width", "label", "batch", "y"]),
    ],
)
def test_which_outputs_stay(options, left):
    assert names(apply_passes(parse(OUTPUTS, one=1, zero=0), **options).model.graph.output) == left


def test_a_removed_value_is_in_the_summary_the_report_and_the_metadata():
    result = apply_passes(parse(OUTPUTS, one=1, zero=0))
    assert "width (always 6)" in str(result)
    assert result.report["removed_outputs"] == {"width": 6}
    assert {p.key: json.loads(p.value) for p in result.model.metadata_props} == {"onnxfix.removed_output.width": 6}


@pytest.mark.parametrize("target", ["generic", "tensorrt:7.0"])
def test_the_last_output_stays_even_if_constant(target):
    result = apply_passes(parse("g (float[2,3] x) => (int64[2] y) { y = Shape(x) }", 11, 6), target).model
    assert_close(run(result, normal(2, 3)), [np.array([2, 3])])
    assert ops(result) == (["Identity"] if target != "generic" else [])


def test_dropping_every_output_is_an_error():
    with pytest.raises(InputError, match="At least one must stay"):
        apply_passes(parse("g (float[2] x) => (float[2] y) { y = Relu(x) }"), drop_output="y")


def test_an_output_computed_from_weights_alone_is_constant():
    text = "g (float[4] x) => (float[4] y, float total) { total = ReduceSum<keepdims = 0>(w)\n y = Neg(x) }"
    assert apply_passes(parse(text, w=np.ones((80, 80), np.float32))).report["removed_outputs"] == {"total": 6400}
