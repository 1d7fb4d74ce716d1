"""TopK above a target's limit, and without the operator."""

import numpy as np
import pytest
from helpers import assert_same, ops, parse

from onnxfix import apply_passes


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


def test_ties_and_infinities_without_the_operator():
    text = "g (float[2,401] x) => (float[2,60] y, int64[2,60] i) { y, i = TopK(x, k) }"
    model = parse(text, opset=11, k=[60])
    result = apply_passes(model, "opencv:4.8")
    assert "TopK" not in ops(result.model) and len(ops(result.model)) < 150
    values = np.float32([-np.inf, np.inf, *range(40)])
    assert_same(model, result.model, np.stack([np.random.default_rng(0).choice(values, 401), np.full(401, values[0])]))
