"""A Slice or Range whose bounds follow an input's values, and a Squeeze whose rank follows a size."""

import numpy as np
import pytest
from helpers import assert_same, normal, ops, parse

from onnxfix import UnsupportedError, apply_passes

CONSTANTS = {"zero": [0], "one": [1], "three": [3], "far": [2**62], "line": [-1], "twelve": [12], "step": 1}
WINDOW = "end = Add(at, three)  rows = Slice(x, at, end, zero)  "


def at_offsets(result, body):
    return parse(f"g (float[8,4] x, int64[1] at) => ({result} y) {{ {body} }}", w=normal(3, 4), **CONSTANTS)


@pytest.mark.parametrize(
    ("result", "body", "offsets"),
    [
        # At 7 and at -10 one row is left, which is broadcast.
        ("float[3,4]", WINDOW + "c = Cos(rows)  y = Mul(c, w)", [0, 5, 7, -4, -10]),
        ("float[12]", WINDOW + "y = Reshape(rows, twelve)", [2, -8]),
        ("float[3,8]", WINDOW + "y = Concat<axis = 1>(rows, w)", [2]),
        ("float[1,4]", WINDOW + "y = ReduceSum(rows, zero)", [0, 6, 8, 99, -1, -10]),
        ("float[1,4]", "rows = Slice(x, zero, at, zero)  y = ReduceMean<axes = [0]>(rows)", [1, 5, 99, -3]),
        (
            "float[3,4]",
            "a = Squeeze(at)  e = Add(at, three)  b = Squeeze(e)  r = Range(a, b, step)  y = Gather(x, r)",
            [4],
        ),
    ],
    ids=["broadcast", "reshaped", "joined", "summed", "prefix", "range"],
)
def test_a_length_that_follows_a_value_within_a_fixed_size(result, body, offsets):
    model = at_offsets(result, body)
    repaired = apply_passes(model, "rknn", skip="float16").model
    assert not {"Range", "Slice"} & set(ops(repaired))
    for offset in offsets:
        assert_same(model, repaired, normal(8, 4), np.array([offset]))


def test_an_output_that_may_be_cut_short_needs_the_range_of_the_offset():
    model = at_offsets("float[?,4]", WINDOW + "y = Relu(rows)")
    with pytest.raises(UnsupportedError, match="Slice"):
        apply_passes(model, "tvm")
    repaired = apply_passes(model, "tvm", value_range="at:0,5").model
    assert_same(model, repaired, normal(8, 4), np.array([5]))


def test_rows_are_written_into_a_cache_at_an_offset():
    body = "end = Add(at, three)  a = Slice(x, zero, at)  b = Slice(x, end, far)  y = Concat<axis = 0>(a, w, b)"
    model = at_offsets("float[?,4]", body)
    repaired = apply_passes(model, "tvm", value_range="at:0,5").model
    for offset in (0, 2, 5):
        assert_same(model, repaired, normal(8, 4), np.array([offset]))


def squeezed(result, body):
    return parse(f"g (float[1,n,1,4] x) => ({result} y) {{ s = Squeeze(x)  {body} }}", w=normal(4, 2), **CONSTANTS)


@pytest.mark.parametrize(
    ("model", "options", "sizes"),
    [
        (squeezed("float[?]", "e = Exp(s)  u = Unsqueeze(e, one)  y = Reshape(u, line)"), {}, [1, 3]),
        (squeezed("float[?,2]", "e = Exp(s)  y = Gemm(e, w)"), {}, [3]),
        (squeezed("float[?,4]", "y = Exp(s)"), {"size_range": "n=2:9"}, [2]),
    ],
    ids=["rank lost", "fails at 1", "never 1"],
)
def test_a_squeeze_gets_its_axes(model, options, sizes):
    repaired = apply_passes(model, "openvino", **options).model
    assert all(len(node.input) == 2 for node in repaired.graph.node if node.op_type == "Squeeze")
    for size in sizes:
        assert_same(model, repaired, normal(1, size, 1, 4))


@pytest.mark.parametrize("body", ["y = Exp(s)", "e = Softmax<axis = 0>(s)  y = Reshape(e, line)"])
def test_a_squeeze_whose_rank_matters_is_refused(body):
    with pytest.raises(UnsupportedError, match="Squeeze"):
        apply_passes(squeezed("float[?]" if "Reshape" in body else "float[?,?]", body), "openvino")
