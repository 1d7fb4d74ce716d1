"""MatMulNBits and GatherBlockQuantized for the targets that read a blocked DequantizeLinear."""

import numpy as np
import onnx
import pytest
from helpers import assert_same, normal, ops, parse

from onnxfix import UnsupportedError, apply_passes

MICROSOFT = ', "com.microsoft": 1'


def random_bytes(*shape):
    return np.random.default_rng(1).integers(0, 256, shape).astype(np.uint8)


def product(bits, zero_points=None):
    operands = "x, w, s" if zero_points is None else "x, w, s, z"
    call = f"com.microsoft.MatMulNBits <K = 256, N = 64, bits = {bits}, block_size = 32> ({operands})"
    more = {} if zero_points is None else {"z": zero_points}
    scales = normal(64 * 8) / 100
    text = f"g (float[n, 256] x) => (float[n, 64] y) {{ y = {call} }}"
    return parse(text, domains=MICROSOFT, w=random_bytes(64, 8, 4 * bits), s=scales, **more)


def tied(rows):
    return parse(
        f"""g (int64[n, t] ids) => (float[n, t, {rows}] logits) {{
        table = Reshape (w, shape)
        x = com.microsoft.GatherBlockQuantized <bits = 4, block_size = 32, gather_axis = 0, quantize_axis = 1> (table, ids, s)
        logits = com.microsoft.MatMulNBits <K = 64, N = {rows}, bits = 4, block_size = 32> (x, w, s) }}""",
        21,
        10,
        MICROSOFT,
        w=random_bytes(rows, 2, 16),
        shape=[rows, 32],
        s=normal(rows, 2) / 100,
    )


PRODUCTS = {
    "4 bits": product(4),
    "8 bits": product(8),
    "packed zero points": product(4, random_bytes(64, 4)),
    "float zero points": product(4, normal(64 * 8) + 8),
}


@pytest.mark.parametrize(("target", "reader"), [("openvino", "MatMulNBits"), ("tensorrt:rtx", "DequantizeLinear")])
@pytest.mark.parametrize("form", PRODUCTS)
def test_the_weights_stay_small_and_the_runtime_takes_them(form, target, reader):
    source = PRODUCTS[form]
    result = apply_passes(source, target, confirm=True, no_retry=True).model
    assert ops(result).count(reader) == 1
    assert result.ByteSize() < 1.3 * source.ByteSize()
    assert_same(source, result, normal(3, 256))


@pytest.mark.parametrize("target", ["openvino", "tensorrt:rtx"])
def test_tied_weights_stay_one_tensor(target):
    source = tied(600)
    result = apply_passes(source, target, confirm=True, no_retry=True).model
    assert [each.dims for each in result.graph.initializer if each.data_type == onnx.TensorProto.INT4] == [[600, 64]]
    assert_same(source, result, np.array([[3, 499, 0]]))


def test_a_table_that_is_too_large_to_fold_is_dequantized_all_the_same():
    source = tied(33_000)
    with pytest.raises(UnsupportedError, match="--dequantize"):
        apply_passes(source, "tensorrt:8.5", no_verify=True)
    result = apply_passes(source, "tensorrt:8.5", dequantize=True, no_verify=True).model
    assert_same(source, result, np.array([[3, 32_999]]))


def test_openvino_gets_no_block_that_is_cut_short():
    text = """g (int64[n] ids) => (float[n, 40] y) {
        y = com.microsoft.GatherBlockQuantized <bits = 4, block_size = 32> (w, ids, s) }"""
    source = parse(text, domains=MICROSOFT, w=random_bytes(8, 20), s=normal(8, 2) / 100)
    with pytest.raises(UnsupportedError, match="--dequantize"):
        apply_passes(source, "openvino", no_confirm=True)
    result = apply_passes(source, "openvino", dequantize=True, confirm=True, no_retry=True).model
    assert_same(source, result, np.array([3, 7]))
