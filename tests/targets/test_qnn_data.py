"""The target qnn without its runtime: what it objects to, what it spares, and that the repairs keep the numbers."""

import numpy as np
import pytest
from helpers import assert_same, ops

from onnxfix import apply_passes
from onnxfix._graph.reading import read_model
from onnxfix._targets import catalogue, examples
from onnxfix._targets.objections import problems

QNN = catalogue.resolve("qnn")
OWN_RULES = ["window-pads", "uint8-to-float", "cast-twice", "lone-quantizers", "division-by-shift", "negative-indices"]


@pytest.mark.parametrize("name", [*OWN_RULES, "square-product", "fused-activation", "norm-after-broadcast"])
def test_a_repair_keeps_the_numbers(name):
    example = examples.build(next(row.example for row in QNN.restrictions if row.id == name))
    repaired = apply_passes(example.model, "qnn", no_verify=True, no_confirm=True, skip="float16").model
    assert ops(repaired) != ops(example.model)
    assert_same(example.model, repaired, *map(np.asarray, example.inputs.values()))


@pytest.mark.parametrize(
    ("text", "operators"),
    [
        ("(float[1,4,9,9] x) => (y) <float[4,4,3,3] w> { y = Conv<pads = [6,6,6,6], dilations = [6,6]>(x, w) }", []),
        ("(float[1,4,9,9] x) => (y) { y = AveragePool<kernel_shape = [3,3], pads = [1,1,1,1]>(x) }", []),
        (
            """(float[1,4,9,9] x) => (y) <int64[8] p = {0,0,1,1,0,0,0,0}> {
                a = Pad(x, p)  y = AveragePool<kernel_shape = [2,2]>(a) }""",
            ["AveragePool"],
        ),
        (
            """(float[2,9] x) => (y) <int64[1] k = {3}, int64[2] flat = {2,3}> {
                v, i = TopK(x, k)  j = Reshape(i, flat)  y = GatherElements<axis = 1>(x, j) }""",
            [],
        ),
        (
            """(float[2,4,8] x) => (y) <int64[2] rows = {8,8}, float[8,8] w, int64[3] back = {2,4,8}> {
                r = Reshape(x, rows)  g = MatMul(r, w)  y = Reshape(g, back) }""",
            [],
        ),
        (
            """(float[1,4,6,6] x) => (y) <float s = {0.1}, int8 z = {0}, int8[4,4,1,1] w> {
                v = DequantizeLinear(w, s, z)  p = QuantizeLinear(x, s, z)  d = DequantizeLinear(p, s, z)  c = Conv(d, v)
                r = Relu(c)  q = QuantizeLinear(r, s, z)  y = DequantizeLinear(q, s, z) }""",
            [],
        ),
    ],
)
def test_only_the_faulty_neighbours_of_common_forms_are_objected_to(text, operators):
    model = read_model(examples.build(f"opset 17 {text}").model)
    assert [problem.operator for problem in problems(QNN, model)] == operators
