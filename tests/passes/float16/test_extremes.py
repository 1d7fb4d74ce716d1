"""Float16 without data: the scales and sizes that real inputs have, and what a miss or a broken run leads to."""

import numpy as np
import onnx
import pytest
from half import error, error_in_half, outputs
from helpers import entry, normal, ops, parse

import onnxfix

RNG = np.random.default_rng(0)
PIXELS = RNG.integers(0, 256, (1, 3, 16, 16)).astype(np.float32)
KERNELS = normal(3, 3, 3, 3) / np.float32(5)


def f32(*values):
    return np.array(values, np.float32)


def model_of(inputs, body, **constants):
    return onnx.shape_inference.infer_shapes(parse(f"g ({inputs}) => (y) {{ {body} }}", 17, **constants))


@pytest.fixture
def npu(tmp_path):
    (tmp_path / "npu.toml").write_text('computes_in = "float16"\n')
    return tmp_path / "npu.toml"


def error_when_converted(model, feed, **options):
    converted = onnxfix.apply_passes(model, to_fp16=True, **options).model
    if any(attribute.name == "to" and attribute.i == 10 for n in converted.graph.node for attribute in n.attribute):
        return error_in_half(converted, model, feed)
    return error(outputs(converted, feed), outputs(model, feed))


INCOME = {"x": f32([35, 85000, 2000])}
TABLE = {"mean": f32(40, 30000, 1500), "std": f32(12, 20000, 600), "w": normal(3, 2)}
AUDIO = {"x": 3000 * normal(1, 400)}
LEVEL = model_of(
    "float[1,400] x", "q = Mul(x, x)\n m = ReduceMean<axes=[1]>(q)\n e = Add(m, eps)\n y = Log(e)", eps=1e-10
)
STANDARDIZED = model_of("float[1,3] x", "c = Sub(x, mean)\n s = Div(c, std)\n y = MatMul(s, w)", **TABLE)
REAL = {
    "a mean and a deviation": (STANDARDIZED, INCOME),
    "one column's scale": (model_of("float[1,3] x", "c = Gather<axis=1>(x, at)\n s = Div(c, k)\n y = Tanh(s)", at=[1], k=1e5), INCOME),
    "a batch normalization": (model_of("float[1,3] x", "y = BatchNormalization(x, g, g, mean, var)", g=f32(1, 1, 1), mean=TABLE["mean"], var=TABLE["std"] ** 2), INCOME),
    "weights with the scale folded in": (model_of("float[1,3] x", "y = MatMul(x, w)", w=f32([0.03], [1e-5], [1e-3])), INCOME),
    "a bound": (model_of("float[1,3] x", "c = Min(x, k)\n y = Sqrt(c)", k=2e5), INCOME),
    "16-bit audio": (LEVEL, AUDIO),
    "pixels": (model_of("float[1,3,16,16] x", "h = Conv(x, k)\n q = Mul(h, h)\n y = ReduceSum<keepdims=0>(q)", k=KERNELS), {"x": PIXELS}),
    "an image's size": (model_of("int64[1,2] x", "f = Cast<to=1>(x)\n y = ReduceProd(f)"), {"x": np.array([[1080, 1920]])}),
    "boxes": (model_of("float[8,2] boxes", "y = ReduceProd<axes=[1]>(boxes)"), {"boxes": np.full((8, 2), 640, np.float32)}),
    "a large image": (model_of("float[1,1,H,W] x", "s = Sigmoid(x)\n y = ReduceSum(s)"), {"x": normal(1, 1, 480, 640)}),
    "a mask that noise leaves empty": (model_of("float[1,8,128,128] x", "a = Sub(x, k)\n b = Mul(a, k)\n s = Sigmoid(b)\n y = ReduceSum(s)", k=2.5), {"x": normal(1, 8, 128, 128) + 4}),
    "a long sequence": (model_of("float[1,T,2] x", "a = Abs(x)\n y = ReduceSum(a, at)", at=[1]), {"x": normal(1, 100_000, 2)}),
}  # fmt: skip


@pytest.mark.parametrize(("model", "feed"), REAL.values(), ids=REAL)
def test_a_model_that_is_converted_without_data_is_right_on_real_inputs(model, feed):
    assert error_in_half(model, model, feed) > 0.05
    assert error_when_converted(model, feed) < 1e-2


def test_a_stated_range_is_measured_at_its_ends_and_replaces_the_guesses(npu):
    total = model_of("float[1,100] x", "y = ReduceSum(x)")
    feed = {"x": np.full((1, 100), 990, np.float32)}
    assert error_when_converted(total, feed, value_range={"x": (-1000, 1000)}) < 1e-2
    with pytest.raises(onnxfix.UnsupportedError, match=r"(?s)constants.+--input-data.+--value-range"):
        onnxfix.apply_passes(STANDARDIZED, npu)
    assert ops(onnxfix.apply_passes(STANDARDIZED, npu, value_range={"x": (0, 30000)}).model) == ops(STANDARDIZED)


def test_the_level_of_a_signal_is_right_from_silence_to_16_bits(npu):
    result = onnxfix.apply_passes(LEVEL, npu)
    assert result.report["warnings"] == []
    for scale in (0, 1e-6, 1e-4, 2):
        assert error_in_half(result.model, LEVEL, {"x": np.float32(scale) * AUDIO["x"]}) < 1e-2


def test_room_for_loud_inputs_is_not_bought_with_the_quiet_ones(npu):
    model = model_of("float[1,400] x", "q = Mul(x, x)\n y = Log(q)")
    with pytest.raises(onnxfix.UnsupportedError, match=r"16-bit\s+audio"):
        onnxfix.apply_passes(model, npu)


@pytest.mark.parametrize(
    "model",
    [
        model_of("float[1,256] x", "h = MatMul(x, w)\n r = Relu(h)\n y = MatMul(r, w)", w=normal(256, 256) / np.float32(4)),
        model_of("float[1,3,16,16] x", "h = Conv(x, k)\n y = Exp(h)", k=KERNELS),
        model_of("float[1,3,16,16] x", "h = Mul(x, k)\n y = Add(h, h)", k=255.0),
        model_of("float[2,2,2,400] x", "y = Mul(x, window)", window=np.hanning(400).astype(np.float32) ** 2),
        model_of(
            "float[1,3,16,16] x",
            """a = Conv(x, k)  aa = Mul(a, a)  b = Conv(aa, k)  bb = Mul(b, b)  c = Conv(bb, k)  d = Conv(c, k)
            e = Conv(d, k)  y = LpNormalization(e)""",
            k=KERNELS,
        ),
    ],
    ids=["features that are no audio", "an image that is normalized", "pixels from 0 to 1", "a window", "a runaway"],
)  # fmt: skip
def test_a_scale_that_the_model_makes_nonsense_of_is_no_reason_to_refuse(model, npu):
    result = onnxfix.apply_passes(model, npu)
    assert ops(result.model) == ops(model)
    assert result.report["warnings"] == []


def test_a_rescaled_epsilon_does_not_vanish(npu):
    body = "a = Abs(x)\n b = Mul(a, k)\n top = Mul(b, k)\n s = ReduceSum(top, last)\n e = Add(s, eps)\n y = Div(top, e)"
    model = model_of("float[4,8] x", body, k=3000.0, last=[-1], eps=1e-5)
    blank = {"x": normal(4, 8) * f32([0], [1], [1], [1])}
    assert error_in_half(onnxfix.apply_passes(model, npu).model, model, blank) < 1e-2


def test_a_measured_miss_is_refused_or_kept_in_float32(npu):
    model = model_of("float[1,64] x", "a = Add(x, k)\n r = Relu(a)\n y = Sub(r, k)", k=300.0)
    with pytest.raises(onnxfix.UnsupportedError, match=r"--rtol\s+0.\d+"):
        onnxfix.apply_passes(model, npu)
    assert entry(onnxfix.apply_passes(model, npu, rtol=0.1), "float16")["check"]["verdict"] == "passed"
    result = onnxfix.apply_passes(model, fp16=True)
    assert error_in_half(result.model, model, {"x": normal(1, 64)}, result.report["float16"]["kept_in_float32"]) < 1e-2


def test_the_measurement_goes_on_behind_a_comparison_with_a_scalar(npu):
    body = "c = Greater(x, k)\n s = Where(c, k, x)\n b = Mul(s, k)\n y = Mul(b, b)"
    with pytest.raises(onnxfix.UnsupportedError, match="65,504"):
        onnxfix.apply_passes(model_of("float[2,8] x", body, k=1000.0), npu)


def test_what_lies_behind_an_empty_selection_stays_float32():
    body = "h = Relu(x)\n c = Greater(h, k)\n s = Compress(h, c)\n y = Exp(s)"
    assert error_when_converted(model_of("float[8] x", body, k=12.0), {"x": np.full(8, 13, np.float32)}) < 1e-2


def test_a_measurement_that_breaks_off_is_no_success(monkeypatch):
    monkeypatch.setattr("onnxfix._float16.control.FLOAT16_ITERATIONS", 3)
    step = "b (int64 i, bool go, float[4] h) => (bool on, float[4] next) { on = Identity(go)\n next = Tanh(h) }"
    with pytest.raises(onnxfix.VerificationError, match="more than 3 times"):
        onnxfix.apply_passes(model_of("float[4] x", f"y = Loop(steps, , x) <body = {step}>", steps=5), fp16=True)


def test_data_for_one_input_says_nothing_about_another():
    model = model_of("float[1,3] x, float[1,3] gain", "c = Sub(x, mean)\n s = Div(c, std)\n y = Mul(s, gain)", **TABLE)
    given = {"gain": f32([1, 2, 3])}
    assert error_when_converted(model, INCOME | given, input_data=given) < 1e-2


@pytest.mark.parametrize("option", ["fp16", "to_fp16"])
@pytest.mark.parametrize("head", ["c = Greater(s, k)\n y = NonZero(c)", "y = NonMaxSuppression(b, s, most, k, k)"])
def test_a_detector_that_finds_nothing_in_noise_is_judged_by_its_scores(head, option):
    body = f"a = Sub(x, bias)\n s = Sigmoid(a)\n {head}"
    model = model_of("float[1,1,20] x, float[1,20,4] b", body, bias=3.9, k=f32(0.9), most=[5])
    assert entry(onnxfix.apply_passes(model, **{option: True}), "float16")["check"]["verdict"] == "passed"
