"""Operators and layouts that onnxruntime cannot run as they are, against numpy or against another layout."""

import math

import numpy as np
import pytest
from helpers import assert_close, assert_same, normal, ops, parse, run

from onnxfix import UnsupportedError, apply_passes

MICROSOFT = ', "com.microsoft": 1'
VALUES = np.float32([-np.inf, -7, -1, -0.5, -1e-10, -0.0, 0, 1e-10, 1e-4, 0.4, 0.5, 1.5, 2.5, 7, np.inf])
UNARY = {
    "Expm1": np.expm1,
    "Inv": np.reciprocal,
    "IsFinite": np.isfinite,
    "L2Loss": lambda x: np.sum(x * x) / 2,
    "Log1p": np.log1p,
    "Relu6": lambda x: np.clip(x, 0, 6),
    "Rint": np.rint,
    "Rsqrt": lambda x: 1 / np.sqrt(x),
    "Square": np.square,
    "StopGradient": lambda x: x,
}
BINARY = {
    "AddV2": np.add,
    "Atan2": np.arctan2,
    "DivNoNan": lambda x, y: np.where(y == 0, 0, x / y),
    "MulNoNan": lambda x, y: np.where(y == 0, 0, x * y),
    "RealDiv": np.divide,
    "SquaredDifference": lambda x, y: np.square(x - y),
    "Xdivy": lambda x, y: np.where(x == 0, 0, x / y),
    "Xlog1py": lambda x, y: np.where(x == 0, 0, x * np.log1p(y)),
    "Xlogy": lambda x, y: np.where(x == 0, 0, x * np.log(y)),
}


def repaired(text, **options):
    return apply_passes(parse(text, **options), "onnxruntime").model


@pytest.mark.parametrize("op", UNARY)
def test_tensorflow_operators_with_one_input(op):
    result = {"IsFinite": "bool[n]", "L2Loss": "float"}.get(op, "float[n]")
    model = repaired(f"g (float[n] x) => ({result} y) {{ y = {op}(x) }}")
    for x in (VALUES, VALUES[1:-1]):
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(run(model, x)[0], UNARY[op](x), rtol=1e-5)


@pytest.mark.parametrize("op", BINARY)
def test_tensorflow_operators_with_two_inputs(op):
    model = repaired(f"g (float[n,1] a, float[m] b) => (float[n,m] y) {{ y = {op}(a, b) }}")
    values = VALUES[1:-1] if op == "Atan2" else VALUES
    with np.errstate(all="ignore"):
        want = BINARY[op](values[:, None], values)
    np.testing.assert_allclose(run(model, values[:, None], values)[0], want, rtol=1e-5)


def test_erfc_in_the_domain_of_tf2onnx():
    domain = "ai.onnx.converters.tensorflow"
    model = repaired(f"g (float[n] x) => (float[n] y) {{ y = {domain}.Erfc(x) }}", domains=f', "{domain}": 1')
    np.testing.assert_allclose(run(model, VALUES)[0], [math.erfc(x) for x in VALUES], atol=3e-7)


def test_a_plugin_of_the_same_name_is_left_alone():
    with pytest.raises(UnsupportedError, match="--allow-op Scale"):
        apply_passes(parse("g (float[2] x) => (float[2] y) { y = Scale(x, x) }"), "tensorrt", no_verify=True)
    model = parse("g (float[2] x) => (float[2] y) { y = Erfc(x) }")
    assert ops(apply_passes(model, "tensorrt", allow_op=["Erfc"]).model) == ["Erfc"]


@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt"])
def test_a_retired_operator_at_a_newer_opset(target):
    text = """g (float[1,2,3,3] x) => (float[1,2,3,3] y) { s = ImageScaler<scale = 0.5, bias = [1.0, 2.0]>(x)
        y = Relu(s) }"""
    x = normal(1, 2, 3, 3)
    assert_close(run(apply_passes(parse(text, opset=11), target).model, x), run(parse(text, opset=9), x))


def test_constant_fill():
    model = repaired(
        """g (float[n,2] x) => (float[n,2,3] y, float[n,2] z) {
            sizes = Shape(x)
            y = ConstantFill<input_as_shape = 1, extra_shape = [3], value = 1.5>(sizes)
            z = ConstantFill(x)
        }""",
        opset=9,
    )
    assert_close(run(model, normal(4, 2)), [np.full((4, 2, 3), 1.5), np.zeros((4, 2))])


@pytest.mark.parametrize("opset", [8, 11])
def test_the_batch_normalization_of_mxnet(opset):
    text = "g (float[2,3,4,4] x) => (float[2,3,4,4] y) {{ y = BatchNormalization{}(x, a, b, b, a) }}"
    parameters = {"a": [0.5, 1.0, 2.0], "b": [1.0, -1.0, 3.0]}
    x = normal(2, 3, 4, 4)
    model = repaired(text.format("<spatial = 0>"), opset=opset, **parameters)
    assert_close(run(model, x), run(parse(text.format(""), **parameters), x))


def attention(inputs, call, **constants):
    text = f"g ({inputs}) => (float[b,t,8] y) {{ y = com.microsoft.MultiHeadAttention<num_heads = 2>({call}) }}"
    return parse(text, domains=MICROSOFT, **constants)


def test_packed_attention():
    separate = attention("float[b,t,8] q, float[b,t,8] k, float[b,t,8] v", "q, k, v, bias", bias=normal(24))
    packed = normal(2, 5, 2, 3, 4)
    q, k, v = (packed[:, :, :, index].reshape(2, 5, 8) for index in range(3))
    want = run(separate, q, k, v)
    all_three = attention("float[b,t,2,3,4] x", "x, , , bias", bias=normal(24))
    assert_close(run(apply_passes(all_three, "tensorrt").model, packed), want)
    keys_and_values = attention("float[b,t,8] q, float[b,s,2,2,4] x", "q, x, , bias", bias=normal(24))
    assert_close(run(apply_passes(keys_and_values, "tensorrt").model, q, packed[:, :, :, 1:]), want)


@pytest.mark.parametrize("mask", [[3], [4, 2]], ids=["ends", "ends-and-starts"])
def test_an_attention_mask_of_unknown_length(mask):
    text = """g (float[b,t,2] x, int32[m] mask) => (float[b,t,2] y) {
        y = com.microsoft.Attention<num_heads = 1>(x, w, bias, mask)
    }"""
    model = parse(text, domains=MICROSOFT, w=normal(2, 6), bias=normal(6))
    assert_same(model, apply_passes(model, "tensorrt").model, normal(1, 4, 2), np.array(mask))
