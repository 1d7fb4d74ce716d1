"""Rewrites that ordinary use must not break: no boxes, logits for scores, and masks of minus infinity."""

import numpy as np
import pytest
from helpers import assert_same, normal, ops, parse, run

from onnxfix import UnsupportedError, apply_passes


@pytest.mark.parametrize("parts", ["one, s", "columns, one, rows"])
def test_a_reshape_still_takes_no_boxes_without_allowzero(parts):
    text = f"""g (float[k,c] b) => (float[?,?,?] y) {{ s = Shape(b)  rows = Shape<end=1>(b)  columns = Shape<start=1>(b)
        t = Concat<axis=0>({parts})  y = Reshape<allowzero=1>(b, t) }}"""
    model = parse(text, one=[1])
    result = apply_passes(model, opset=13)
    assert not result.report["warnings"]
    for count in (0, 3):
        assert_same(model, result.model, normal(count, 4))


def test_a_shape_that_is_fed_may_hold_zero_or_minus_one():
    model = parse("g (float[k,4] b, int64[3] t) => (float[?,?,?] y) { y = Reshape<allowzero=1>(b, t) }")
    older = apply_passes(model, opset=13, no_verify=True).model
    assert_same(model, older, normal(0, 4), np.array([2, 0, 2]))
    assert_same(model, older, normal(3, 4), np.array([2, -1, 2]))


def test_logits_keep_their_order_as_positive_scores():
    text = "g (float[1,8,4] b, float[1,1,8] s) => (int64[k,3] y) { y = NonMaxSuppression(b, s, most, overlap) }"
    model = parse(text, most=[10], overlap=[0.5])
    boxes = np.arange(8, dtype=np.float32).reshape(1, 8, 1) * 2 + np.float32([0, 0, 1, 1])
    scores = np.float32([[[30, 31, -200, -199, 0, 1e-6, -1e-6, -1]]])
    result = apply_passes(model, "opencv:5.1").model
    assert len(result.graph.node[-1].input) == 5
    assert_same(model, result, boxes, scores)


@pytest.mark.parametrize("sizes", [(12, 6), (3, 9), (4, 6)])
def test_a_spelled_out_resize_leaves_infinities_where_they_stand(sizes):
    text = """g (float[1,1,h,w] x, int64[4] s) => (float[1,1,a,b] y) {
        y = Resize<mode = "linear", coordinate_transformation_mode = "half_pixel_symmetric">(x, "", "", s) }"""
    model = parse(text, 19)
    result = apply_passes(model, "tensorrt:8.2", no_verify=True).model
    mask = np.zeros((1, 1, 4, 6), np.float32)
    mask[..., 1:3, 2:4] = -np.inf
    assert "Resize" not in ops(result)
    np.testing.assert_array_equal(*(run(each, mask, np.array([1, 1, *sizes])) for each in (result, model)))


def test_a_form_that_needs_elements_is_not_used_behind_a_selection(tmp_path):
    text = """g (float[n,m] x) => (int64[?,?,?] y) { found = NonZero(x)  count = Shape<start=1>(found)
        t = Concat<axis=0>(one, two, count)  s = Abs(t)  y = Reshape<allowzero=1>(found, s) }"""
    target = tmp_path / "plain.toml"
    target.write_text('max_opset = 13\noperators = "Abs Concat NonZero Reshape Shape Slice"')
    with pytest.raises(UnsupportedError, match=r"NonZero .* finds nothing"):
        apply_passes(parse(text, one=[1], two=[2]), target)
