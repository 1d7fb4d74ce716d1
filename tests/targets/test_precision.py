"""Integers and float64 values that outgrow what a target holds."""

import numpy as np
import pytest
from helpers import assert_same, normal, ops, parse
from onnx import TensorProto

from onnxfix import UnsupportedError, apply_passes

NARROWING = ["openvino", "opencv:4.14", "tensorrt:8.5"]
TABLE = {"rows": 1000, "w": normal(1000, 2)}
HASHED = parse(
    "g (int64[1,4] ids) => (float[1,4,2] y) { p = Mul(ids, k)  b = Mod(p, rows)  y = Gather(w, b) }", k=1000003, **TABLE
)
EPOCH = parse(
    "g (int64[4] t) => (float[4] y) { d = Cast<to=11>(t)  s = Sub(d, epoch)  y = Cast<to=1>(s) }", epoch=np.array(1.7e9)
)
SAME_IDS = parse("g (int64[2,2] a, int64[2,2] b) => (float[2,2] y) { e = Equal(a, b)  y = Cast<to=1>(e) }")


def input_types(model):
    return [port.type.tensor_type.elem_type for port in model.graph.input]


@pytest.mark.parametrize("target", NARROWING)
def test_a_hash_is_refused_unless_its_inputs_are_small(target):
    with pytest.raises(UnsupportedError, match="--value-range ids:LOW,HIGH"):
        apply_passes(HASHED, target)
    with pytest.raises(UnsupportedError, match=r"reach 3e\+10"):
        apply_passes(HASHED, target, value_range="ids:0,30000")
    result = apply_passes(HASHED, target, value_range="ids:0,15", no_verify=True)
    assert not result.report["warnings"]
    assert_same(HASHED, result.model, np.array([[0, 3, 9, 15]]))


def test_a_hash_that_grows_in_a_loop_is_refused():
    text = """g (int64[n] ids) => (int64 y) { y = Scan<num_scan_inputs = 1, body = b (int64 h, int64 id) => (int64 t) {
        p = Mul(h, k)  t = Add(p, id) }>(zero, ids) }"""
    with pytest.raises(UnsupportedError, match="--value-range ids"):
        apply_passes(parse(text, k=31, zero=0), "tensorrt:8.6")


@pytest.mark.parametrize("target", NARROWING)
def test_token_ids_and_a_mask_need_no_word(target):
    text = """g (int64[1,4] ids, int64[1,4] mask) => (float[1,4,2] y) {
        e = Gather(w, ids)  m = Cast<to=1>(mask)  hidden = Sub(one, m)  u = Unsqueeze(hidden, last)  y = Add(e, u) }"""
    result = apply_passes(parse(text, w=TABLE["w"], one=1.0, last=[2]), target, no_verify=True)
    assert (input_types(result.model), result.report["warnings"]) == ([TensorProto.INT64] * 2, [])


def test_an_input_that_is_narrowed_says_so():
    assert input_types(apply_passes(SAME_IDS, "openvino").model) == [TensorProto.INT32] * 2
    with pytest.raises(UnsupportedError, match="holds it as int32"):
        apply_passes(SAME_IDS, "openvino", keep_io=True)
    with pytest.raises(UnsupportedError, match="input a"):
        apply_passes(SAME_IDS, "openvino", value_range="a:0,5e9")
    kept = apply_passes(SAME_IDS, "openvino", value_range=["a:0,99", "b:0,99"]).model
    assert input_types(kept) == [TensorProto.INT64] * 2


def test_opencv_4_takes_integers_as_floats_and_no_ids():
    model = parse("g (int32[2,2] a, int32[2,2] b) => (int32[2,2] y) { y = Add(a, b) }")
    assert input_types(apply_passes(model, "opencv:4.14").model) == [TensorProto.FLOAT] * 2
    with pytest.raises(UnsupportedError, match="--value-range a"):
        apply_passes(SAME_IDS, "opencv:4.14")


def test_a_size_is_divided_as_it_is_unless_its_range_is_huge():
    text = """g (float[1,t] x) => (float[1,h] y) { s = Shape<start=1>(x)  half = Div(s, two)
        y = Slice(x, zero, half, one) }"""
    model = parse(text, two=[2], zero=[0], one=[1])
    assert ops(apply_passes(model, "openvino").model) == ops(model)
    corrected = apply_passes(model, "openvino", shape_range="x:1,2:1,50000000", no_verify=True).model
    assert ops(corrected).count("Div") == 2
    assert_same(model, corrected, normal(1, 7))


@pytest.mark.parametrize("target", NARROWING)
def test_a_difference_of_float64_times_is_refused(target):
    with pytest.raises(UnsupportedError, match=r"lose their digits(.|\n)*--value-range t"):
        apply_passes(EPOCH, target)


def test_float64_that_came_from_float32_needs_no_word():
    text = """g (float[4] x, float[4] z) => (float[4] y) {
        a = Cast<to=11>(x)  b = Cast<to=11>(z)  s = Sub(a, b)  y = Cast<to=1>(s) }"""
    assert apply_passes(parse(text), "openvino").report["warnings"] == []


def test_a_rewrite_may_not_index_more_pixels_than_opencv_4_can_count():
    text = "g (float[1,1,5000,5000] x, float[1,4,4,2] grid) => (float[1,1,4,4] y) { y = GridSample(x, grid) }"
    with pytest.raises(UnsupportedError, match="picks among 25,0"):
        apply_passes(parse(text), "opencv:4.14", no_verify=True)
