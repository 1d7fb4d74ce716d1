"""onnxruntime's own operators stay for a runtime that gets them right. tools/contrib_forms.py tries many more forms."""

import numpy as np
import pytest
from helpers import assert_close, feed_for, normal, ops, parse, run

from onnxfix import apply_passes
from onnxfix._files.load import load
from onnxfix._graph.inference import facts_of
from onnxfix._pipeline.options import Options
from onnxfix._runtimes.runtime import connect
from onnxfix._targets import catalogue

MS = ', "com.microsoft": 1'
ENCODER = parse(
    """g (int32[n,t] ids, int32[n,t] mask) => (float[n,t,32] y) {
    e, lengths = com.microsoft.EmbedLayerNormalization <epsilon = 0.1> (ids, "", words, words, "", gain, gain, mask)
    a = com.microsoft.Attention <num_heads = 2> (e, w, b, lengths)
    s = com.microsoft.SkipLayerNormalization (a, e, gain, gain)
    p = com.microsoft.MatMulNBits <K = 32, N = 32, bits = 4, block_size = 32> (s, packed, gain)
    m = com.microsoft.MultiHeadAttention <num_heads = 2> (p, s, s, "", mask)
    y = com.microsoft.BiasGelu (m, gain) }""",
    domains=MS,
    words=normal(9, 32),
    gain=normal(32) / 3,
    w=normal(32, 96),
    b=normal(96),
    packed=np.arange(512).astype(np.uint8).reshape(32, 1, 16),
)
TOKENS = (np.array([[3, 8, 1], [4, 2, 0]]), np.array([[1, 1, 1], [1, 1, 0]]))


def outputs(target, model, *inputs):
    with connect(catalogue.resolve(target), Options()) as runtime:
        answer = runtime.run(load(model), [feed_for(model, inputs)])
    assert answer.symptom is None, answer.said
    return answer.results[0]


@pytest.mark.parametrize(
    ("target", "kept"), [("openvino", ops(ENCODER)), ("opencv:5.1", ["MatMulNBits", "MultiHeadAttention"])]
)
def test_what_a_runtime_gets_right_is_kept(target, kept):
    result = apply_passes(ENCODER, target, no_confirm=True, no_verify=True).model
    assert [node.op_type for node in result.graph.node if node.domain] == kept
    assert_close(outputs(target, result, *TOKENS), run(ENCODER, *TOKENS))


def test_the_sizes_behind_them_are_known():
    facts = facts_of(load(ENCODER))
    assert {facts[name].shape for name in "easpmy"} == {("n", "t", 32)}


def test_a_dynamic_quantizer_before_an_integer_product_stays_for_openvino():
    text = """g (float[n,8] x) => (float[n,4] y) {
        q, s, z = DynamicQuantizeLinear (x)  p = MatMulInteger (q, w, z)  c = Cast <to = 1> (p)  y = Mul (c, s) }"""
    source = parse(text, w=(normal(8, 4) * 30).astype(np.int8))
    result = apply_passes(source, "openvino", no_confirm=True).model
    assert ops(result) == ops(source)
    for x in (normal(3, 8), np.zeros((2, 8))):
        assert_close(outputs("openvino", result, x), run(source, x))


def test_the_builders_wrong_shape_beside_a_constant_is_no_repair():
    text = "g (float[2,3] x) => (float[2] y) <int64 axes> { axes = Constant <value = int64[1] {1}> ()"
    result = apply_passes(parse(text + " y = ReduceSum <keepdims = 0> (x, axes) }"))
    assert "repair" not in [each["name"] for each in result.report["passes"]]
    assert not result.model.graph.value_info


def test_openvino_draws_normal_numbers():
    source = parse("g (float[n] x) => (float[n] y, float[n] z) { y = RandomNormalLike (x)  z = RandomNormalLike (x) }")
    y, z = outputs("openvino", apply_passes(source, "openvino", no_confirm=True).model, np.zeros(100_000))
    assert np.allclose([y.mean(), y.var(), (y**3).mean(), (y * z).mean()], [0, 1, 0, 0], atol=0.05)
