"""What --dequantize leaves of the weights' size."""

import numpy as np
import pytest
from helpers import assert_same, normal, ops, parse
from test_blocked import MICROSOFT, random_bytes, tied

from onnxfix import apply_passes

WIDTH = 384
DYNAMIC = parse(
    """g (int64[n] ids) => (float[n,384] y) {
    rows = Gather (table, ids)  x = DequantizeLinear (rows, step, middle)
    q, s, z = DynamicQuantizeLinear (x)  p = MatMulInteger (q, w, z)  c = Cast <to = 1> (p)  y = Mul (c, s) }""",
    table=random_bytes(400, WIDTH),
    step=1 / 64,
    middle=np.uint8(120),
    w=random_bytes(WIDTH, WIDTH).view(np.int8) >> 1,  # Full bytes overflow on a processor without VNNI.
)
IDS = np.array([[3, 399, 0]])


def dequantized(model, target):
    return apply_passes(model, target, dequantize=True, no_verify=True, no_confirm=True).model


def test_int8_weights_stay_bytes_where_the_target_widens_them():
    result = dequantized(DYNAMIC, "tensorrt:rtx")
    assert "MatMulInteger" not in ops(result) and result.ByteSize() < 1.05 * DYNAMIC.ByteSize()
    assert_same(DYNAMIC, result, IDS[0])


@pytest.mark.parametrize(("target", "bytes_each"), [("opencv:5.1", 1), ("tensorrt:8.5", 4)])
def test_tied_weights_stay_one_tensor(target, bytes_each):
    source = tied(2400)
    result = dequantized(source, target)
    assert result.ByteSize() < (bytes_each + 0.2) * 2400 * 64
    assert_same(source, result, IDS)


def test_a_block_that_is_cut_short_and_zero_points_of_eight_bits():
    text = """g (float[n,200] x) => (float[n,800] y) {
        y = com.microsoft.MatMulNBits <K = 200, N = 800, bits = 8, block_size = 32> (x, w, s, z) }"""
    source = parse(text, domains=MICROSOFT, w=random_bytes(800, 7, 32), s=normal(800, 7) / 99, z=random_bytes(800, 7))
    result = dequantized(source, "onnxruntime:1.16")
    assert result.ByteSize() < 1.2 * source.ByteSize()
    assert_same(source, result, normal(3, 200))


def test_weights_that_must_be_constants_become_floats(tmp_path):
    target = tmp_path / "npu.toml"
    target.write_text(
        'extends = "tvm"\n[[restrictions]]\nops = "MatMul"\ncomputed = ["B"]\nwhy = "needs constant weights"'
    )
    text = """g (float[n,64] x) => (float[n,2400] y) {
        y = com.microsoft.MatMulNBits <K = 64, N = 2400, bits = 4, block_size = 32> (x, w, s) }"""
    source = parse(text, domains=MICROSOFT, w=random_bytes(2400, 2, 16), s=normal(2400, 2) / 99)
    result = dequantized(source, target)
    assert ops(result) == ["MatMul"]
    assert_same(source, result, normal(3, 64))
