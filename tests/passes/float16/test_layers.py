"""The flags of trtexec reach every layer that a node which stays in float32 becomes."""

import shlex

import pytest
from helpers import assert_same, nodes, normal, ops, parse

from onnxfix import apply_passes

X = 300 * normal(4, 8)


def huge(call):
    text = f"g (float[4,8] x) => (float[?,?] y, float[4,8] z) {{ a = Mul(x, x)  [n] y = {call}  z = Gemm(x, w, b) }}"
    return parse(text, w=normal(8, 8), b=normal(8))


def pinned(result):
    (flag,) = [word for word in shlex.split(result.report["usage"]) if word.startswith("--layerPrecisions=")]
    return {entry.removesuffix(":fp32") for entry in flag.partition("=")[2].split(",")}


@pytest.mark.parametrize("call", ["Gemm(a, w, b)", "ReduceL1<axes = [1]>(a)"])
def test_a_kept_node_of_several_layers_is_taken_apart(call):
    model = huge(call)
    result = apply_passes(model, "tensorrt:8.5", fp16=True, input_data={"x": X})
    assert_same(model, result.model, X)
    assert "ReduceL1" not in ops(result.model)
    assert [node.op_type for node in nodes(result.model) if node.name not in pinned(result)] == ["Gemm"]
    assert [node.output for node in nodes(result.model) if node.op_type == "Gemm"] == [["z"]]


def test_the_float32_nodes_of_a_converted_file_are_pinned_before_tensorrt_10():
    result = apply_passes(huge("Gemm(a, w, b)"), "tensorrt:8.6", to_fp16=True, input_data={"x": X})
    assert "--fp16" in shlex.split(result.report["usage"])
    assert {node.op_type for node in nodes(result.model) if node.name not in pinned(result)} == {"Cast", "Gemm"}
    assert "n" in pinned(result)
