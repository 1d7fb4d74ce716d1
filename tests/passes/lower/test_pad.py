"""Pad with a mode that the target lacks."""

import numpy as np
import onnx
import pytest
from helpers import EXPORTS, assert_close, assert_same, attributes, entry, nodes, normal, ops, parse, run

from onnxfix import apply_passes

PAD = 'g (float[{shape}] x) => (float[{out}] y) {{ y = Pad<mode = "{mode}">(x, pads) }}'


def padded(mode, shape, pads, opset=19):
    return parse(PAD.format(shape=shape, out=",".join("?" * (len(pads) // 2)), mode=mode), opset, 9, pads=pads)


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
@pytest.mark.parametrize("target", ["generic", "tensorrt"])
def test_pad_becomes_slices_for_any_size(mode, target):
    result = apply_passes(padded(mode, "n,h,w", [0, 2, 5, 0, 1, 0]), target)
    assert set(ops(result.model)) == {"Slice", "Concat"}
    for shape in ((1, 3, 6), (2, 9, 8)):
        x = normal(*shape)
        assert_close(run(result.model, x), [np.pad(x, [(0, 0), (2, 1), (5, 0)], mode)])
    assert entry(result, "reflect-pad")["check"]["verdict"] == "passed"


def test_wrap_on_an_axis_that_turns_out_shorter_than_the_border():
    result, x = apply_passes(padded("wrap", "n,w", [0, 4, 0, 5]), "tensorrt"), normal(1, 3)
    assert_close(run(result.model, x), [np.pad(x, [(0, 0), (4, 5)], "wrap")])


def test_a_release_that_has_reflect_keeps_the_pad():
    assert ops(apply_passes(padded("reflect", "4,5", [1, 1, 1, 1], 13), "tensorrt:8.2").model) == ["Pad"]


@pytest.mark.parametrize("target", ["tensorrt:5.1", "tensorrt:6.0"])
def test_old_parsers_get_every_axis_listed_with_bounds_in_range(target):
    model = parse(
        'g (float[n,3,6,8] x) => (float[n,3,16,9] y) { y = Pad<mode = "reflect", pads = [0,0,5,1,0,0,5,0]>(x) }', 9, 4
    )
    result, x = apply_passes(model, target).model, normal(2, 3, 6, 8)
    slices = [attributes(node) for node in nodes(result) if node.op_type == "Slice"]
    assert len(slices) == 11
    assert all(each["axes"] == [1, 2, 3] for each in slices)
    assert slices[0] == {"axes": [1, 2, 3], "starts": [0, 5, 0], "ends": [3, 6, 8]}
    assert slices[-1] == {"axes": [1, 2, 3], "starts": [0, 0, 1], "ends": [3, 16, 2]}
    assert_same(model, result, x)


def test_the_widest_border_avoids_the_bound_that_tensorrt_7_misreads():
    result = apply_passes(padded("reflect", "2,7", [0, 0, 0, 6], 11), "tensorrt:7.0").model
    constants = {t.name: onnx.numpy_helper.to_array(t) for t in result.graph.initializer}
    assert all(constants[node.input[4]] > 0 for node in nodes(result) if len(node.input) == 5)
    assert_close(run(result, normal(2, 7)), [np.pad(normal(2, 7), [(0, 0), (0, 6)], "reflect")])


def test_amounts_computed_from_the_size_may_be_zero():
    result = apply_passes(EXPORTS / "pad_to_multiple_opset17.onnx", "tensorrt").model
    assert "Pad" not in ops(result)
    for size in ((16, 24), (17, 23)):
        assert_same(onnx.load(EXPORTS / "pad_to_multiple_opset17.onnx"), result, normal(1, 3, *size))


def test_pads_inside_if_and_loop():
    source = onnx.load(EXPORTS / "if_loop_opset17.onnx")
    result = apply_passes(source, "tensorrt")
    assert "Pad" not in ops(result.model)
    assert entry(result, "reflect-pad")["check"]["verdict"] == "passed"
    for shift in (-2, 2):
        assert_same(source, result.model, normal(1, 4, 12, 12) + shift, np.array(3))
