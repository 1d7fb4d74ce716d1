"""Every change needs evidence, and a difference counts unless it is shown to be rounding or a near tie."""

import json

import numpy as np
import onnx
import pytest
from helpers import assert_same, entry, normal, ops, parse, run

from onnxfix import UnsupportedError, VerificationError, apply_passes


def swapping(old, new):
    def swap(graph):
        for node in graph.nodes:
            node.op = new if node.op == old else node.op

    return swap


def behind_a_threshold(body):
    text = f"g (float[8] x) => (float[?] y) {{ keep = Greater(x, high)\n kept = Compress(x, keep)\n {body} }}"
    return parse(text, high=50.0)


@pytest.mark.parametrize(
    ("body", "old", "new"), [("y = Exp(kept)", "Exp", "Neg"), ("y = ReduceL1(kept)", "ReduceL1", "ReduceL2")]
)
def test_a_region_that_noise_reaches_only_with_empty_inputs_is_still_probed(body, old, new):
    with pytest.raises(VerificationError, match="changes the results"):
        apply_passes(behind_a_threshold(body), passes=[swapping(old, new)])


def test_a_right_rewrite_behind_a_threshold_passes():
    model = behind_a_threshold("y = HardSwish(kept)")
    result = apply_passes(model, opset=13)
    assert "unchecked" not in str(result).lower()
    assert_same(model, result.model, 60 + normal(8))


def test_a_region_without_any_results_is_refused():
    model = parse("g (float[8] x) => (float[8] y) { y = Add(x, nan) }", nan=np.float32(np.nan))
    with pytest.raises(VerificationError, match="cannot be checked"):
        apply_passes(model, passes=[swapping("Add", "Mul")])


def test_a_rewrite_that_is_nearer_to_float64_than_the_original_passes():
    window = np.hanning(401)[:-1].astype(np.float32)
    text = "g (float[1,1600,1] x) => (float[1,8,201,2] y) { y = STFT(x, hop, window) }"
    result = apply_passes(parse(text, hop=np.int64(160), window=window), opset=16)
    x = normal(1, 1600, 1)
    exact = np.fft.rfft(np.lib.stride_tricks.sliding_window_view(x.ravel(), 400)[::160] * window.astype(float))
    assert "STFT" not in ops(result.model)
    assert np.abs(run(result.model, x)[0][0] @ [1, 1j] - exact).max() < 1e-4


def test_an_unrolled_gru_may_round_otherwise():
    text = """g (float[12,2,64] x) => (float[12,1,2,64] y) {
        y = GRU<hidden_size = 64, activations = ["Sigmoid", "Tanh"]>(x, w, r, b) }"""
    model = parse(text, w=normal(1, 192, 64), r=normal(1, 192, 64, seed=1), b=normal(1, 384))
    result = apply_passes(model, "opencv:5.1", no_confirm=True).model
    x = normal(12, 2, 64)
    assert "GRU" not in ops(result) and np.allclose(run(result, x)[0], run(model, x)[0], atol=5e-3)


def test_a_small_fault_is_not_taken_for_rounding():
    def enlarge(graph):
        graph.nodes[0].inputs[1].values = np.array(3.003, np.float32)

    with pytest.raises(VerificationError):
        apply_passes(parse("g (float[64] x) => (float[64] y) { y = Mul(x, k) }", k=3.0), passes=[enlarge])


def compared(cli, text, a, b, **feed):
    for path, constants in (("a.onnx", a), ("b.onnx", b)):
        onnx.save(parse(text, **constants), path)
    np.savez("feed.npz", **feed)
    return json.loads(cli("compare", "a.onnx", "b.onnx", "--json", "--input-data", "feed.npz")[1])["same"]


@pytest.mark.parametrize(("shift", "same"), [(2e-5, True), (0.01, False)])
def test_a_mask_may_change_only_at_near_ties(shift, same, cli):
    text = "g (float[2000,2] x) => (int64[2000,1] y) { s = Add(x, b)\n y = ArgMax<axis = 1>(s) }"
    x = normal(2000, 2)
    x[:5] = 1, 1 - shift / 2
    assert compared(cli, text, {"b": np.float32([0, 0])}, {"b": np.float32([0, shift])}, x=x) == same


@pytest.mark.parametrize(("rows", "gap", "same"), [((3, 4), 1e-6, True), ((19, 20), 1e-6, True), ((3, 4), 5e-3, False)])
def test_detections_are_a_set_among_near_ties(rows, gap, same, cli):
    text = """g (float[40] x, float[40,4] boxes) => (float[20] top, float[20,4] kept) {
        s = Add(x, b)\n top, i = TopK(s, k)\n kept = Gather(boxes, i) }"""
    x = np.linspace(1, 0.1, 40, dtype=np.float32)
    x[rows[1]] = x[rows[0]] - gap
    shift = np.zeros(40, np.float32)
    shift[list(rows)] = -gap, gap
    assert compared(cli, text, {"b": 0 * shift, "k": [20]}, {"b": shift, "k": [20]}, x=x, boxes=normal(40, 4)) == same


@pytest.mark.parametrize(
    ("kind", "tail"),
    [
        ("bool", "y = Greater(mean, k)"),
        ("float", "r = RandomNormalLike(mean)\n y = Add(mean, r)"),
        ("float", "d = Sub(mean, k)\n y = Relu(d)"),
    ],
)
def test_a_batch_that_leaks_into_the_values_is_found_inside(kind, tail):
    mean = "n = Size(x)\n f = Cast<to = 1>(n)\n s = ReduceSum(x, one)\n mean = Div(s, f)"
    model = parse(f"g (float[1,4] x) => ({kind}[1,1] y) {{ {mean}\n {tail} }}", one=[1], k=100.0)
    with pytest.raises(UnsupportedError, match="'mean'"):
        apply_passes(model, dynamic_batch=True)


def test_neither_near_ties_nor_random_numbers_are_mixing_of_samples():
    text = """g (float[1,256] x) => (int64[1,30] best, float[1,256] y) {
        s = MatMul(x, w)\n top, best = TopK(s, k)\n r = RandomUniformLike(x)\n y = Add(x, r) }"""
    result = apply_passes(parse(text, w=normal(256, 1) + 1e-5 * normal(256, 200, seed=1), k=[30]), dynamic_batch=True)
    assert entry(result, "dynamic-batch")["check"]["verdict"] == "passed"
    assert run(result.model, normal(3, 256))[0].shape == (3, 30)


def test_the_rest_is_handed_the_first_parts_random_numbers(cli):
    onnx.save(
        parse("g (float[1,4] x) => (float[1,4] y) { r = RandomNormalLike(x)\n a = Add(x, r)\n y = Sub(a, r) }"),
        "in.onnx",
    )
    assert cli("in.onnx", "out.onnx", "--cut-at", "a", "--rest", "rest.onnx")[0] == 0
    x = normal(1, 4)
    assert np.allclose(run("rest.onnx", *run("out.onnx", x))[0], x, atol=1e-5)


def test_dropping_the_int8_rounding_of_activations_is_stated():
    text = """g (float[4,64] x) => (float[4,8] y) {
        y = com.microsoft.MatMulNBits<K = 64, N = 8, bits = 4, block_size = 32, accuracy_level = 4>(x, b, s) }"""
    packed = np.random.default_rng(0).integers(0, 256, (8, 2, 16), np.uint8)
    model = parse(text, domains=', "com.microsoft": 1', b=packed, s=np.full(16, 0.1, np.float32))
    result = apply_passes(model, dequantize=True)
    x = normal(4, 64)
    is_moved = not np.allclose(run(model, x)[0], run(result.model, x)[0], atol=1e-3)
    assert ("activations to int8" in (result.report["check"]["reason"] or "")) == is_moved


def test_the_effect_of_int8_activations_is_measured_for_large_weights_too():
    codes = np.random.default_rng(0).integers(0, 256, (512, 16, 16)).astype(np.uint8)
    text = """g (float[3,512] x) => (float[3,512] y) {
        y = com.microsoft.MatMulNBits<K = 512, N = 512, bits = 4, block_size = 32, accuracy_level = 4>(x, b, s) }"""
    model = parse(text, domains=', "com.microsoft": 1', b=codes, s=normal(512 * 16))
    assert "activations to int8 (an error of" in apply_passes(model, "tvm", dequantize=True).report["check"]["reason"]
