"""Repairs for RKNN, without its toolkit. tests/real_runtimes/test_other_environments.py runs them in it."""

import onnx
import pytest
from helpers import assert_same, ops

from onnxfix import apply_passes
from onnxfix._targets import examples


def repair(text):
    example = examples.build(text)
    repaired = apply_passes(example.model, "rknn", skip="float16", no_verify=True, no_confirm=True).model
    assert_same(example.model, repaired, *example.inputs.values())
    return repaired


def attention(scores, rest, constants=""):
    shapes = {"q": "[1,2,8,16]", "k": "[1,2,16,8]", "v": "[1,2,8,16]", "mask": "[1,1,1,8]"}
    fed = ", ".join(f"float{shape} {name}" for name, shape in shapes.items() if name not in constants)
    stored = "".join(f", float{shapes[name]} {name}" for name in constants)
    return f"opset 17 ({fed}) => (y) <float c = {{0.3}}{stored}> {{ {scores}  p = Softmax(s)  {rest} }}"


BARE = "t = Mul(k, c)  s = MatMul(q, t)"
MASKED = "t = MatMul(q, k)  u = Div(t, c)  s = Add(u, mask)"
JOINED = "o = MatMul(p, v)  y = Transpose<perm = [0,2,1,3]>(o)"
COLUMNS = "w = Transpose<perm = [0,1,3,2]>(p)  y = MatMul(k, w)"


@pytest.mark.parametrize(
    ("scores", "rest", "constants", "is_fused_wrongly"),
    [
        (BARE, "o = MatMul(p, v)  y = Relu(o)", "", True),
        (BARE, COLUMNS, "", True),
        (MASKED, JOINED, "q", True),
        (MASKED, JOINED, "k", True),
        (BARE, JOINED, "", False),
        (MASKED, JOINED, "", False),
        (MASKED, COLUMNS, "", False),
    ],
)
def test_only_an_attention_that_it_cannot_fuse_is_broken_up(scores, rest, constants, is_fused_wrongly):
    repaired = repair(attention(scores, rest, constants))
    barriers = [node for node in repaired.graph.node if node.op_type == "Max"]
    assert len(barriers) == is_fused_wrongly  # With one on the values too, it fails on YOLO's attention.


def test_zeros_before_a_conv_become_its_pads():
    repaired = repair("""opset 17 (float[1,4,6,6] x) => (y) <int64[8] p = {0,0,0,0,0,0,1,1}, float[2,4,3,3] w>
        { a = Pad(x, p)  y = Conv<strides = [2,2]>(a, w) }""")
    assert "Pad" not in ops(repaired)


def test_a_network_of_volumes_keeps_no_form_on_which_the_build_aborts():
    repaired = repair("""opset 17 (float[1,4,4,4,4] x) => (y)
        <int64[10] p = {0,0,2,1,1,0,0,2,1,1}, float[4,2,3,3,3] w, float[5] s = {1,1,2,2,2}>
        { a = Pad<mode = "reflect">(x, p)  c = Conv<group = 2, dilations = [2,1,1]>(a, w)
          y = Resize<mode = "linear">(c, "", s) }""")
    convolutions = [node for node in repaired.graph.node if node.op_type == "Conv"]
    assert not {each.name for node in convolutions for each in node.attribute} & {"group", "dilations"}
    shapes = onnx.shape_inference.infer_shapes(repaired).graph.value_info
    volumes = {info.name for info in shapes if len(info.type.tensor_type.shape.dim) == 5}
    assert not any(node.op_type == "Resize" and node.input[0] in volumes for node in repaired.graph.node)


def test_the_sides_of_boxes_are_not_sliced_straight_from_their_conv():
    repaired = repair("""opset 17 (float[1,16,4,9] x) => (y)
        <float[1,16,1,1] w, int64[3] rows = {1,4,9}, int64[1] one = {1}, int64[1] two = {2}, int64[1] four = {4}>
        { c = Conv(x, w)  r = Reshape(c, rows)  y = Slice(r, two, four, one) }""")
    assert set(ops(repaired)) - {"Conv", "Reshape", "Slice"}
