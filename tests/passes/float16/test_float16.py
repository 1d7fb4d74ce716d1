"""--fp16 and --to-fp16, judged by a rounding of every tensor that shares no code with them."""

import re

import numpy as np
import onnx
import pytest
from half import error, error_in_half, outputs
from helpers import entry, nodes, normal, ops, parse

import onnxfix

LOWEST = np.finfo(np.float32).min
X = normal(2, 8, 32)
W = normal(32, 32, seed=1) / np.float32(32**0.5)
ZERO_ROW = X * (np.arange(8) > 0).astype(np.float32)[:, None]
PADDING = (np.arange(8) < np.array([5, 0])[:, None, None]).astype(np.float32)
CONSTANTS = dict(
    w=W, zero=0.0, one=1.0, two=2.0, eps=1e-6, tiny=1e-12, lowest=LOWEST, endless=-np.inf, last=[-1], root=-0.5,
    large=3e4, small=1e-4, count=32.0, causal=np.tril(np.ones((8, 8), bool)),
)  # fmt: skip


def model_of(body, feed, opset=17, result="float", **more):
    kinds = {"float32": "float", "int64": "int64", "bool": "bool"}
    inputs = ", ".join(f"{kinds[value.dtype.name]}{list(value.shape) or ''} {name}" for name, value in feed.items())
    model = parse(f"g ({inputs}) => (y) {{ {body} }}", opset, **CONSTANTS, **more)
    read = {name for node in nodes(model) for name in node.input}
    used = [tensor for tensor in model.graph.initializer if tensor.name in read]
    del model.graph.initializer[:]
    model.graph.initializer.extend(used)
    return onnx.shape_inference.infer_shapes(model)


CENTRED = "m = ReduceMean<axes=[-1]>(x)\n d = Sub(x, m)\n"
SCORES = "t = Transpose<perm=[0,2,1]>(x)\n s = MatMul(x, t)\n"
ATTENDED = "\n p = Softmax(z)\n y = MatMul(p, x)"
LAYER_NORM = CENTRED + "q = Mul(d, d)\n r = ReduceMean<axes=[-1]>(q)\n e = Add(r, {})\n s = Sqrt(e)\n y = Div(d, s)"
RMS_NORM = "q = Pow({0}, two)\n r = ReduceMean<axes=[-1]>(q)\n e = Add(r, eps)\n i = Pow(e, root)\n y = Mul({0}, i)"
ADDED_MASK = SCORES + "off = Sub(one, mask)\n penalty = Mul(off, lowest)\n z = Add(s, penalty)" + ATTENDED
STREAM = "h = MatMul(x, w)\n a = Mul(h, large)\n k = Relu(a)\n b = MatMul(k, w)\n c = Add(a, b)\n"

# The kind of hazard, the nodes, and inputs on which they go wrong in float16.
CURABLE = {
    "layer norm": ("normalization", LAYER_NORM.format("eps"), {"x": 400 * X}),
    "layer norm's epsilon": ("normalization", LAYER_NORM.format("tiny"), {"x": ZERO_ROW}),
    "layer norm of faint values": ("normalization", LAYER_NORM.format("tiny"), {"x": 2e-4 * X}),
    "rms norm": ("normalization", RMS_NORM.format("x"), {"x": 400 * X}),
    "l2 norm": ("normalization", "r = ReduceL2<axes=[-1]>(x)\n k = Clip(r, tiny)\n n = Shape(x)\n e = Expand(k, n)\n y = Div(x, e)", {"x": ZERO_ROW}),
    "a distance": ("normalization", "q = Mul(x, x)\n r = ReduceSum<keepdims=0>(q, last)\n y = Sqrt(r)", {"x": 400 * X}),
    "an added mask, with a row that is all masked": ("mask", ADDED_MASK, {"x": X / 4, "mask": PADDING}),
    "a chosen mask, with a row that is all masked": ("mask", SCORES + "z = Where(mask, s, lowest)" + ATTENDED, {"x": X / 4, "mask": PADDING > 0}),
    "a mask that is an input": ("mask", SCORES + "z = Add(s, mask)" + ATTENDED, {"x": X / 4, "mask": (1 - PADDING) * LOWEST}),
    "softmax": ("exponential", "e = Exp(x)\n s = ReduceSum(e, last)\n y = Div(e, s)", {"x": X + 12}),
    "softmax of low scores": ("exponential", "e = Exp(x)\n s = ReduceSum(e, last)\n y = Div(e, s)", {"x": X - 20}),
    "log-sum-exp": ("exponential", "e = Exp(x)\n s = ReduceSum<keepdims=0>(e, last)\n y = Log(s)", {"x": 9 * X}),
    "softplus": ("exponential", "e = Exp(x)\n s = Add(one, e)\n y = Log(s)", {"x": 9 * X}),
    "sigmoid": ("exponential", "e = Exp(x)\n s = Add(e, one)\n y = Div(e, s)", {"x": 9 * X}),
    "the logarithm of a softmax": ("underflow", "p = Softmax(x)\n y = Log(p)", {"x": 9 * X}),
    "a mean over no tokens": ("epsilon", "h = Mul(x, mask)\n s = ReduceSum(h, last)\n n = ReduceSum(mask, last)\n k = Max(n, tiny)\n y = Div(s, k)", {"x": X[..., :8], "mask": PADDING}),
    "a sum before its division": ("overflow", "s = ReduceSum(x, last)\n y = Div(s, count)", {"x": 100 * X + 5000}),
    "scores before their scaling": ("overflow", SCORES + "u = Mul(s, small)\n z = Mul(u, small)" + ATTENDED, {"x": 2000 * X}),
    "a residual stream into a fused norm": ("overflow", STREAM + "g = Gather(w, last)\n y = LayerNormalization(c, g)", {"x": 2 * X}),
    "a residual stream into a spelled-out norm": ("overflow", STREAM + RMS_NORM.format("c"), {"x": 2 * X}),
    "a variance from two moments": ("overflow", CENTRED + "q = Mul(x, x)\n r = ReduceMean<axes=[-1]>(q)\n k = Mul(m, m)\n v = Sub(r, k)\n s = Sqrt(v)\n y = Div(d, s)", {"x": 400 * X}),
    "faint values that grow again": ("underflow", "a = Mul(x, small)\n b = Mul(a, small)\n h = MatMul(b, w)\n c = Mul(h, large)\n y = Mul(c, large)", {"x": X}),
}  # fmt: skip
INCURABLE = {
    "a huge output": ("overflow", "h = MatMul(x, w)\n y = Mul(h, large)", {"x": 4 * X}),
    "the epsilon of a logarithm": ("epsilon", "a = Abs(x)\n e = Add(a, tiny)\n y = Log(e)", {"x": ZERO_ROW}),
    "a mask that is returned": ("overflow", SCORES + "z = Where(causal, s, lowest)\n y = LogSoftmax(z)", {"x": X}),
    "a small difference of large numbers": ("rounding error", CENTRED + "y = MatMul(d, w)", {"x": X + 3000}),
    "the angles of far positions": ("index computation", "f = Cast<to=1>(n)\n a = Div(f, two)\n y = Sin(a)", {"n": np.arange(5000, 5032)}),
    "the row of a flat index": ("index computation", "f = Cast<to=1>(n)\n a = Div(f, count)\n r = Floor(a)\n y = Sub(a, r)", {"n": np.arange(9000, 9064)}),
}  # fmt: skip


def hazards(result):
    return {(hazard["kind"], bool(hazard["rewrite"])) for hazard in result.report["float16"]["hazards"]}


@pytest.mark.parametrize(("kind", "body", "feed"), CURABLE.values(), ids=CURABLE)
def test_a_hazard_is_rewritten(kind, body, feed):
    model = model_of(body, feed)
    assert error_in_half(model, model, feed) > 0.05
    result = onnxfix.apply_passes(model, fp16=True, input_data=feed)
    assert (kind, True) in hazards(result)
    assert result.report["float16"]["kept_in_float32"] == []
    assert error(outputs(result.model, feed), outputs(model, feed)) < 1e-5
    assert error_in_half(result.model, model, feed) < 1e-2


@pytest.mark.parametrize(("kind", "body", "feed"), INCURABLE.values(), ids=INCURABLE)
def test_what_cannot_be_helped_is_named_with_flags_that_cure_it(kind, body, feed):
    model = model_of(body, feed)
    result = onnxfix.apply_passes(model, fp16=True, input_data=feed)
    kept = result.report["float16"]["kept_in_float32"]
    assert (kind, False) in hazards(result)
    assert f"--layerPrecisions={','.join(f'{name}:fp32' for name in kept)}" in result.report["float16"]["flags"]
    assert any(f"{kept[0]}:fp32" in warning for warning in result.report["warnings"])
    assert error_in_half(result.model, model, feed) > 0.05
    assert error_in_half(result.model, model, feed, kept) < 1e-2


@pytest.mark.parametrize(("kind", "body", "feed"), (CURABLE | INCURABLE).values(), ids=CURABLE | INCURABLE)
def test_a_converted_model_is_right_when_its_float16_tensors_are_really_rounded(kind, body, feed):
    model = model_of(re.sub(r"\by =", "core =", body) + "\n y = Identity(core)", feed)
    converted = onnxfix.apply_passes(model, to_fp16=True, input_data=feed).model
    onnx.checker.check_model(converted, full_check=True)
    assert [info.type for info in converted.graph.input] == [info.type for info in model.graph.input]
    assert converted.graph.output[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    is_converted = any(
        attribute.name == "to" and attribute.i == 10 for n in nodes(converted) for attribute in n.attribute
    )
    wrong = (
        error_in_half(converted, model, feed) if is_converted else error(outputs(converted, feed), outputs(model, feed))
    )
    assert wrong < 1e-2


def test_the_next_command_has_the_flags():
    _, body, feed = INCURABLE["a huge output"]
    report = onnxfix.apply_passes(model_of(body, feed), "tensorrt:8.6", fp16=True, input_data=feed).report
    assert " ".join(report["float16"]["flags"]) in report["usage"]


def test_conversion_halves_the_weights_and_keeps_only_what_needs_it():
    feed = {"x": 400 * X}
    model = model_of(LAYER_NORM.format("eps").replace("y =", "n =") + "\n y = MatMul(n, w)", feed)
    result = onnxfix.apply_passes(model, to_fp16=True, input_data=feed)
    assert {tensor.name: tensor.data_type for tensor in result.model.graph.initializer} == {"w": 10, "eps": 1}
    assert entry(result, "float16")["summary"] == "3 nodes converted; 5 nodes kept in float32"


@pytest.mark.parametrize(
    "body",
    [
        LAYER_NORM.format("eps"),
        "h = MatMul(x, w)\n y = Relu(h)",
        "h = Mul(x, count)\n q = Mul(h, h)\n c = Mul(q, h)\n s = Add(h, c)\n t = Tanh(s)\n y = Mul(t, x)",
        "y = Clip(x, lowest, one)",
        SCORES + "z = Where(causal, s, endless)\n u = Softmax(z)\n n = IsNaN(u)\n y = Where(n, zero, u)",
    ],
    ids=["a norm of small values", "a dense layer", "an overflow that Tanh absorbs", "an open bound", "a NaN that is looked for"],
)  # fmt: skip
def test_a_harmless_model_is_left_alone(body):
    model = model_of(body, {"x": X})
    result = onnxfix.apply_passes(model, fp16=True, input_data={"x": X})
    assert result.report["float16"]["hazards"] == []
    assert ops(result.model) == ops(model)
    assert entry(result, "float16")["check"]["verdict"] == "passed"


def test_an_infinite_mask_becomes_finite():
    model = model_of(SCORES + "z = Where(causal, s, endless)" + ATTENDED, {"x": X})
    result = onnxfix.apply_passes(model, fp16=True)
    assert all(np.isfinite(onnx.numpy_helper.to_array(tensor)).all() for tensor in result.model.graph.initializer)
    assert error(outputs(result.model, {"x": X}), outputs(model, {"x": X})) < 1e-6
    assert result.report["warnings"] == []


def test_a_mask_stays_exact_for_a_row_that_was_not_measured():
    model = model_of(ADDED_MASK, {"x": X, "mask": PADDING})
    result = onnxfix.apply_passes(model, fp16=True, input_data={"x": X / 4, "mask": np.ones_like(PADDING)})
    feed = {"x": X, "mask": PADDING}
    assert error(outputs(result.model, feed), outputs(model, feed)) < 1e-6


@pytest.mark.parametrize("target", ["tensorrt:8.2", "tensorrt:7.1"])
def test_a_norm_that_onnxfix_takes_apart_is_safe_at_any_magnitude(target):
    model = model_of("y = LayerNormalization(x, gain)", {"x": X}, gain=W[0])
    plain = onnxfix.apply_passes(model, target)
    assert "LayerNormalization" not in ops(plain.model)
    assert error_in_half(plain.model, model, {"x": 400 * X}) > 0.5
    safe = onnxfix.apply_passes(model, target, fp16=True)
    for scale in (0, 1e-3, 1, 400, 1e4):
        assert error_in_half(safe.model, model, {"x": np.float32(scale) * X}) < 1e-2


def test_position_buckets_are_looked_up():
    body = """a = Abs(n)\n f = Cast<to=1>(a)\n r = Div(f, two)\n l = Log(r)\n d = Div(l, base)\n i = Cast<to=7>(d)\n k = Min(i, most)
        near = Less(a, least)\n y = Where(near, a, k)"""
    feed = {"n": np.arange(-3000, 3000)}
    model = model_of(body, feed, base=np.float32(np.log(2) / 8), most=70, least=2)
    assert error_in_half(model, model, feed) > 0
    result = onnxfix.apply_passes(model, fp16=True)
    assert "Log" not in ops(result.model)
    assert error_in_half(result.model, model, feed) == 0


NESTED = {
    "the branch that is not taken": "y = If(c) <then_branch = a () => (float[2,8,32] same) { same = Neg(x) }, else_branch = b () => (float[2,8,32] y) { BODY }>",
    "a loop": "y = Loop(steps, , start) <body = b (int64 i, bool go, float[2,8,32] x) => (bool on, float[2,8,32] next) { on = Identity(go)\n BODY\n next = Add(x, y) }>",
    "a scan": "y = Scan(start) <num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [1], body = b (float[2,32] x) => (float[2,32] y) { BODY }>",
}  # fmt: skip


@pytest.mark.parametrize("option", ["fp16", "to_fp16"])
@pytest.mark.parametrize("nest", NESTED.values(), ids=NESTED)
def test_a_hazard_in_a_subgraph(nest, option):
    text = nest.replace("BODY", LAYER_NORM.format("eps")).replace("y)", "inner)").replace("y = Div", "inner = Div")
    feed = {"x" if "If" in nest else "start": 400 * X, "c": np.array(True)}
    model = model_of(text, feed, steps=3)
    result = onnxfix.apply_passes(model, input_data=feed, **{option: True})
    assert ("normalization", option == "fp16") in hazards(result)
    feed["c"] = np.array(False)
    assert error_in_half(result.model, model, feed) < min(1e-2, error_in_half(model, model, feed))


def test_a_target_that_computes_in_float16_implies_the_option_and_can_keep_nothing(tmp_path):
    target = tmp_path / "npu.toml"
    target.write_text('format = 1\ncomputes_in = "float16"\n')
    _, body, feed = CURABLE["rms norm"]
    model = model_of(body, feed)
    assert error_in_half(onnxfix.apply_passes(model, target, input_data=feed).model, model, feed) < 1e-2
    _, body, feed = INCURABLE["a huge output"]
    with pytest.raises(onnxfix.UnsupportedError, match=r"(?s)Mul.*65,504"):
        onnxfix.apply_passes(model_of(body, feed), target, input_data=feed)


@pytest.fixture
def npu(tmp_path):
    (tmp_path / "npu.toml").write_text('computes_in = "float16"\n')
    return tmp_path / "npu.toml"


PIXELS = {"x": normal(1, 512, 32)}


def test_a_decision_that_float16_often_tips_is_refused_until_it_is_accepted(npu):
    model = model_of("h = MatMul(x, w)\n i = ArgMax<axis=-1>(h)\n y = Gather(w, i)", PIXELS)
    with pytest.raises(
        onnxfix.UnsupportedError, match=r"(?s)ArgMax: in float16, near ties.*--skip near-ties"
    ) as raised:
        onnxfix.apply_passes(model, npu)
    assert raised.value.report["remedy"]["options"][-2:] == ["--cut-at", "h"]
    assert ops(onnxfix.apply_passes(model, npu, skip="near-ties").model) == ["MatMul", "ArgMax", "Gather"]


def test_a_mask_is_judged_by_the_share_of_its_pixels_that_change(npu):
    model = model_of("h = MatMul(x, w)\n y = ArgMax<axis=-1>(h)", PIXELS, result="int64")
    assert re.search(r"0\.\d+% of a mask", str(entry(onnxfix.apply_passes(model, npu), "float16")["check"]))
    flat = model_of("h = Add(x, k)\n y = ArgMax<axis=-1>(h)", PIXELS, result="int64", k=np.float32(200))
    with pytest.raises(onnxfix.UnsupportedError, match=r"changes\s+\d+\.\d% of an output"):
        onnxfix.apply_passes(flat, npu, input_data=PIXELS)


@pytest.mark.parametrize(
    ("body", "feed", "result"),
    [
        ("h = MatMul(x, w)\n y = ArgMax<axis=-1>(h)", {"x": normal(1, 1, 32)}, "int64"),
        ("h = MatMul(x, w)\n c = Less(h, zero)\n y = Where(c, zero, h)", PIXELS, "float"),
    ],
    ids=["one decision", "the same result either way"],
)
def test_a_decision_that_is_seldom_or_harmlessly_tipped_stays(body, feed, result, npu):
    model = model_of(body, feed, result=result)
    assert ops(onnxfix.apply_passes(model, npu).model) == ops(model)


def test_a_float16_form_that_the_target_gets_wrong_stays_float32():
    model = model_of("h = MatMul(x, w)\n y = Clip(h, zero, one)", {"x": X}, opset=11)
    result = onnxfix.apply_passes(model, "tensorrt:8.0", to_fp16=True)
    assert entry(result, "float16")["summary"] == "1 node converted; 1 node kept in float32"


def test_no_cast_comes_between_a_quantizer_and_its_node():
    body = "q = QuantizeLinear(x, small)\n d = DequantizeLinear(q, small)\n h = MatMul(d, w)\n y = Tanh(h)"
    converted = onnxfix.apply_passes(model_of(body, {"x": X}), to_fp16=True).model
    assert ops(converted) == ["QuantizeLinear", "DequantizeLinear", "MatMul", "Cast", "Tanh", "Cast"]


def test_a_near_tie_is_no_hazard():
    feed = {"x": X / 1000 + 1}
    result = onnxfix.apply_passes(model_of("y = ArgMax<axis=-1>(x)", feed), fp16=True, input_data=feed)
    assert result.report["float16"]["hazards"] == []
    assert "near ties" in str(result)
