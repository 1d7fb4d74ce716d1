"""int64 data becomes int32 where that keeps it on the GPU, and only where its values surely fit."""

import numpy as np
import pytest
from helpers import assert_close, normal, ops, parse, run
from onnx import TensorProto

from onnxfix import apply_passes

MASK = """g (float[n,4] x, int64[n] mask) => (float[n,4] y) <int64[1] last = {-1}> {
    u = Unsqueeze(mask, last)  b = Cast<to = 9>(u)  f = Cast<to = 1>(b)  y = Mul(x, f) }"""
TIMES = "g (int64[3] t) => (float[3] y) <int64 k = {1000}> { d = Div(t, k)  y = Cast<to = 1>(d) }"


def repaired(text, *arrays, opset=17, **options):
    model = parse(text, opset)
    result = apply_passes(model, "webgpu", no_confirm=True, **options)
    assert_close(run(result.model, *arrays), run(model, *arrays))
    types = [port.type.tensor_type.elem_type for port in result.model.graph.input]
    return [each["operator"] for each in result.report["placement"]["nodes"]], types[-1], result


def test_a_mask_is_fed_as_int32_unless_the_interface_must_stay():
    arrays = normal(3, 4), np.int64([1, 0, 1])
    on_cpu, fed_as, result = repaired(MASK, *arrays)
    assert (on_cpu, fed_as) == ([], TensorProto.INT32)
    assert "'mask' is now int32" in result.report["warnings"][0]
    assert repaired(MASK, *arrays, keep_io=True)[:2] == (["Cast"], TensorProto.INT64)


@pytest.mark.parametrize("size", ["12", "n"])
def test_positions_become_int32_without_a_cast(size):
    text = f"""g (float[2,{size}] x) => (int64[2,3] row, float[2,3] column) <int64[1] k = {{3}}, int64 w = {{4}}> {{
        v, i = TopK(x, k)  row = Div(i, w)  m = Mod(i, w)  column = Cast<to = 1>(m) }}"""
    on_cpu, _, result = repaired(text, normal(2, 12))
    assert (on_cpu, result.report["warnings"]) == ([], [])


def test_an_input_whose_values_count_needs_a_range():
    assert repaired(TIMES, np.int64([1, 5 << 40, -7000]))[:2] == (["Div", "Cast"], TensorProto.INT64)
    assert repaired(TIMES, np.int64([1, 5000, 7]), value_range={"t": (0, 10**6)})[:2] == ([], TensorProto.INT32)


@pytest.mark.parametrize(
    ("source", "values"), [("int32", np.int32([2**31 - 1, -(2**31), 3])), ("float", np.float32([3e9, -5e10, 3]))]
)
def test_what_was_widened_on_purpose_stays_wide(source, values):
    text = f"g ({source}[3] x) => (int64[3] y) <int64 k = {{1}}> {{ w = Cast<to = 7>(x)  y = Add(w, k) }}"
    assert repaired(text, values)[0] == ["Add"]


def test_large_integers_do_not_go_through_floats_for_the_sake_of_placement():
    text = "g (int32[3] x) => (int32[2] y) <int64[1] a = {0}, int64[1] b = {2}> { y = Slice(x, a, b) }"
    result = repaired(text, np.int32([2**24 + 1, 2**30 + 1, 0]))[2]
    assert "Cast" not in ops(result.model)


def test_an_input_that_the_model_itself_cuts_to_int32_is_fed_so():
    text = "g (int64[3] ids) => (int32[3] y) { n = Cast<to = 6>(ids)  y = Add(n, n) }"
    assert repaired(text, np.int64([1, 70000, -3]))[:2] == ([], TensorProto.INT32)
