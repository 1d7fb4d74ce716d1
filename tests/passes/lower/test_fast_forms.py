"""Lowerings that runtimes fuse again, and those that keep a constant small."""

import onnx
import onnxruntime
import pytest
from helpers import assert_same, normal, ops, parse

import onnxfix

X = normal(4, 300, 64)


def repaired(body, target):
    model = parse(f"g (float[4,300,64] x) => (float[4,300,64] y) {{ {body} }}", 23, 10, w=normal(64) + 5)
    result = onnxfix.apply_passes(model, target, no_verify=True, no_confirm=True).model
    assert_same(model, result, X)
    return result


@pytest.mark.parametrize(
    "node",
    ["LayerNormalization(x, w, w)", "RMSNormalization(x, w)", "Gelu(x)", 'Gelu<approximate = "tanh">(x)'],
)
def test_onnxruntime_fuses_a_lowering_again(node, tmp_path):
    lowered = repaired(f"z = {node}  y = Sin(z)", "jetpack:4.6")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(lowered.SerializeToString(), options, ["CPUExecutionProvider"])
    assert len(ops(lowered)) > 4
    assert len(ops(onnx.load(options.optimized_model_filepath))) == 2
