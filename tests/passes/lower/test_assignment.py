"""An assignment to a slice, and Gathers that a runtime would merge."""

import numpy as np
from helpers import assert_same, normal, ops, parse

from onnxfix import apply_passes


def test_a_strided_assignment_needs_no_mask():
    grid = np.stack(np.meshgrid(range(2), range(0, 6, 2), range(1, 6, 2), indexing="ij"), -1)
    model = parse("g (float[2,6,6] x, float[2,3,3] u) => (float[2,6,6] y) { y = ScatterND(x, i, u) }", 11, 6, i=grid)
    result = apply_passes(model, "tensorrt:7.1").model
    assert set(ops(result)) == {"Concat", "Gather"}
    assert_same(model, result, normal(2, 6, 6), normal(2, 3, 3, seed=1))


def test_rknn_gets_no_two_gathers_from_one_tensor():
    body = "a = Gather(x, i)  b = Gather(x, j)  y = Sub(a, b)"
    model = parse(f"g (float[8,6] x, int64[3] i, int64[3] j) => (float[3,6] y) {{ {body} }}")
    result = apply_passes(model, "rknn", skip="float16").model
    assert ops(result).count("Gather") < 2
    assert_same(model, result, normal(8, 6), np.array([1, 0, -1]), np.array([2, 5, 3]))
