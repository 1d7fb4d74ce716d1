"""Language models in the forms that onnxruntime's own tools write, each through the whole repair."""

import numpy as np
import onnx
import pytest
from helpers import assert_close, normal, ops, parse, run

from onnxfix import apply_passes

MS = ', "com.microsoft": 1'


def test_a_sliding_cache_is_checked_although_onnxruntime_leaves_rows_unwritten():
    text = """g (float[b,t,48] x, float[b,1,room,16] past, int64[b,total] mask) => (float[b,t,16] y, float[b,1,room,16] k) {
        count = ReduceSum <keepdims = 0> (mask, one)  last = Sub (count, one)  lengths = Cast <to = 6> (last)
        sizes = Shape (mask)  width = Gather (sizes, one)  longest = Cast <to = 6> (width)
        y, k, v = com.microsoft.GroupQueryAttention <num_heads = 1, kv_num_heads = 1, local_window_size = 30,
            sliding_window_cache = 1> (x, "", "", past, past, lengths, longest) }"""
    source = parse(text, domains=MS, one=[1])
    result = apply_passes(source, "tensorrt")
    assert result.report["check"]["verdict"] == "passed"
    inputs = normal(1, 1, 48), normal(1, 1, 33, 16), np.ones((1, 39))
    got, want = (run(model, *inputs) for model in (result.model, source))
    assert_close([got[0], got[1][:, :, :31]], [want[0], want[1][:, :, :31]])


def test_a_chunk_that_is_padded_to_a_fixed_length():
    text = """g (float[2,3,48] x, float[2,1,6,16] past) => (float[2,3,16] y) {
        y, k, v = com.microsoft.GroupQueryAttention <num_heads = 1, kv_num_heads = 1> (
            x, "", "", past, past, last, longest, "", "", "", "", "", "", "", "", "", counts) }"""
    source = parse(text, domains=MS, last=np.int32([4, 2]), longest=np.int32(6), counts=np.int32([2, 1]))
    result = apply_passes(source, "tensorrt").model
    assert "GroupQueryAttention" not in ops(result)
    (got,), (want,) = (run(model, normal(2, 3, 48), normal(2, 1, 6, 16)) for model in (result, source))
    assert_close([got[0, :2], got[1, :1]], [want[0, :2], want[1, :1]])


@pytest.mark.parametrize(("speed", "dtype"), [(1.0, onnx.TensorProto.INT64), (1e-7, onnx.TensorProto.INT32)])
def test_positions_that_only_become_angles_keep_their_type(speed, dtype):
    """A time of day from a count of milliseconds is another matter."""
    text = "g (int64[n,1] at) => (float[n,2] y) { f = Cast <to = 1> (at)  a = MatMul (f, speeds)  y = Cos (a) }"
    result = apply_passes(parse(text, speeds=[[speed, speed / 100]]), "tensorrt", no_verify=True).model
    assert result.graph.input[0].type.tensor_type.elem_type == dtype
