"""TopK above a target's limit, and without the operator."""

import numpy as np
import pytest
from helpers import assert_same, normal, ops, parse, run

from onnxfix import apply_passes
from onnxfix._evaluate.compare import Comparison
from onnxfix._evaluate.rounding import is_within_noise
from onnxfix._evaluate.tolerance import Tolerance
from onnxfix._files.load import load


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("target", ["tensorrt:rtx", "tensorrt:7.1"])
def test_ties_and_infinities_that_span_two_rounds(target, largest):
    text = f"g (float[2,6000] x) => (float[2,5000] y, int64[2,5000] i) {{ y, i = TopK<largest = {largest}>(x, k) }}"
    model = parse(text, opset=11, k=[5000])
    result = apply_passes(model, target)
    assert ops(result.model).count("TopK") == 2
    assert any("2 rounds" in warning for warning in result.report["warnings"])
    x = np.random.default_rng(0).choice(np.float32([-np.inf, -np.inf, 0, 1, np.inf, np.inf]), (2, 6000))
    assert_same(model, result.model, x)


def test_every_kind_of_float_without_the_operator():
    text = "g (float[n,401] x) => (float[n,60] y, int64[n,60] i) { y, i = TopK(x, k) }"
    model = parse(text, opset=11, k=[60])
    result = apply_passes(model, passes=["top-k-by-comparison"]).model
    assert "TopK" not in ops(result) and len(ops(result)) < 300
    generator = np.random.default_rng(0)
    # Neighbouring floats, around each number at which their spacing or their sign changes.
    centres = np.float32([0, 1e-38, 0.5, 1, 3.3e38, 3.4028e38, -0.0, -1e-38, -1, -(2.0**127), -3.4028e38])
    near = (centres.view(np.uint32)[:, None] + generator.integers(0, 90, (11, 401), np.uint32)).view(np.float32)
    infinite = [generator.choice(np.float32([-np.inf, 1, np.inf]), 401, p=p) for p in ([0.9, 0.05, 0.05], None)]
    x = np.concatenate([near, infinite, normal(2, 401)])
    assert np.array_equal(run(result, x)[1], run(model, x)[1])


def test_a_runtime_may_tip_a_near_tie_in_the_spelled_form():
    text = """g (float[1,300] x) => (float[1,4] y) { s = Sigmoid(x)  v, i = TopK(s, k)  y = Gather(table, i) }"""
    model = parse(text, opset=11, k=[4], table=normal(300))
    result = apply_passes(model, passes=["top-k-by-comparison"], no_verify=True).model
    x = -np.abs(normal(1, 300))
    x[0, :4] = 1, 1 + 1e-6, 0.5, 0.25
    (want,) = run(model, x)
    comparison = Comparison(["y"], [want], [want[:, [1, 0, 2, 3]]], Tolerance())
    assert is_within_noise(load(result), {"x": x}, comparison, None)
