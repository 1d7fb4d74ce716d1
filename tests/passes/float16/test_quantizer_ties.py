"""Quantizers on a target that computes in float16, where some values tip to the next step in every run."""

import pytest
from exports import static_shapes
from helpers import EXPORTS, parse

from onnxfix import UnsupportedError, apply_passes


def test_a_model_that_magnifies_single_steps_needs_a_wider_tolerance():
    name = "qdq_int8_opset17.onnx"
    options = {"fix_shape": static_shapes(name), "no_confirm": True}
    with pytest.raises(UnsupportedError, match=r"next\s+step[^$]*--rtol"):
        apply_passes(EXPORTS / name, "qnn", **options)
    assert apply_passes(EXPORTS / name, "qnn", rtol=0.1, **options).report["float16"]["hazards"] == []


def test_an_output_of_few_elements_is_pooled_for_every_draw():
    model = parse("""g (float[16,64] x) => (float[1,1] y) <float s = {0.05}, int8 z = {0}, int64[2] all = {0,1}> {
        p = QuantizeLinear(x, s, z)  d = DequantizeLinear(p, s, z)  a = Sin(d)  q = QuantizeLinear(a, s, z)
        e = DequantizeLinear(q, s, z)  y = ReduceSum(e, all) }""")
    try:
        report = apply_passes(model, "qnn", no_confirm=True).report
    except UnsupportedError as refusal:
        report = refusal.report
    assert report["float16"]["unmeasured"] is None
