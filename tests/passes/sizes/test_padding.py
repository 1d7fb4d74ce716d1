"""onnxruntime's packing mode, judged by the same model with its padding."""

import numpy as np
import onnx
from helpers import assert_close, normal, parse, run

from onnxfix import apply_passes

MS = ', "com.microsoft": 1'


def test_a_model_in_packing_mode_gets_static_sizes():
    weights = {"w": normal(8, 24) / 3, "b": normal(24), "gain": normal(8)}
    head = "g (float[2,3,8] x, int32[2] n) => (float[2,3,8] y) {"
    packed = """rows, offsets, starts, longest = com.microsoft.RemovePadding (x, n)
        a = com.microsoft.PackedAttention <num_heads = 2> (rows, w, b, offsets, starts)
        s = com.microsoft.SkipLayerNormalization (a, rows, gain)
        y = com.microsoft.RestorePadding (s, offsets) }"""
    plain = """a = com.microsoft.Attention <num_heads = 2> (x, w, b, n)
        y = com.microsoft.SkipLayerNormalization (a, x, gain) }"""
    result = apply_passes(parse(head + packed, domains=MS, **weights), "tensorrt:8.5", value_range=["n:0,3"])
    assert result.report["check"]["verdict"] == "passed"
    inferred = onnx.shape_inference.infer_shapes(result.model).graph.value_info
    assert all(size.dim_value for each in inferred for size in each.type.tensor_type.shape.dim)
    inputs = normal(2, 3, 8), np.array([3, 1])
    (want,) = run(parse(head + plain, domains=MS, **weights), *inputs)
    want[1, 1:] = 0
    assert_close(run(result.model, *inputs), [want])
