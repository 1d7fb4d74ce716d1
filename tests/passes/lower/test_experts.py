"""Mixtures of experts. onnxruntime runs the interleaved form, which judges the others too."""

import numpy as np
import pytest
from helpers import assert_close, assert_same, normal, ops, parse, run

from onnxfix import UnsupportedError, apply_passes

MS = ', "com.microsoft": 1'
X, SCORES = normal(2, 3, 32), normal(6, 4, seed=1)
GATED = 'k = 2, activation_type = "swiglu", swiglu_limit = 2.0, normalize_routing_weights = 1'


def mixture(call, **constants):
    text = f"g (float[n,t,32] x, float[m,4] r) => (float[n,t,32] y) {{ y = com.microsoft.{call} }}"
    return parse(text, domains=MS, **constants)


def packed(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape).astype(np.uint8)


def test_a_form_without_a_kernel_is_checked_against_its_documentation():
    first, last = normal(4, 64, 32) / 5, normal(4, 32, 32) / 5
    fused = mixture(f'MoE <{GATED}, swiglu_fusion = 1> (x, r, a, "", b)', a=first, b=last)
    apart = mixture(f'MoE <{GATED}> (x, r, a, "", b, "", c)', a=first[:, ::2], b=last, c=first[:, 1::2])
    result = apply_passes(apart, "tensorrt")
    assert "reference for MoE" in result.report["check"]["evaluators"][0]
    assert "all 4 of them" in str(result.report["passes"])
    for scores in (SCORES, np.round(SCORES)):  # With ties.
        assert_close(run(result.model, X, scores), run(fused, X, scores))


@pytest.mark.parametrize(("target", "flag"), [("openvino", False), ("tensorrt:8.5", True)])
def test_packed_experts(target, flag):
    operands = {"a": packed(4, 64, 16), "s": normal(4, 64, 2) / 30, "b": packed(4, 32, 16, seed=1)}
    call = f'QMoE <{GATED}, swiglu_fusion = 1, block_size = 16> (x, r, a, s, "", b, t, "", "", "", "", z)'
    source = mixture(call, t=normal(4, 32, 2) / 30, z=packed(4, 64, 1), **operands)
    result = apply_passes(source, target, dequantize=flag, no_verify=True, no_confirm=True).model
    assert ops(result).count("DequantizeLinear") == (0 if flag else 2)
    assert_same(source, result, X, SCORES)


def test_experts_that_are_packed_for_a_gpu_are_refused():
    call = 'QMoE <k = 2, weights_prepacked = 1> (x, r, a, s, "", a, s)'
    with pytest.raises(UnsupportedError, match="laid out for one kind of GPU"):
        apply_passes(mixture(call, a=packed(4, 32, 16), s=normal(4, 32)), "tensorrt", dequantize=True, no_verify=True)
