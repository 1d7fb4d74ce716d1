"""Every command that a refusal prints works when it is pasted."""

import json
import shlex

import numpy as np
import onnx
import pytest
from helpers import CASES, EXPORTS, dims, normal, parse

from onnxfix import UnsupportedError, apply_passes
from onnxfix._rewrite.builder import Builder

PLUGIN = ', "acme": 1'


@pytest.fixture
def pasted(cli, tmp_path):
    """Run a command that is refused, then the one that it prints. Gives that one's words, and the model."""

    def run(source, *flags):
        if isinstance(source, onnx.ModelProto):
            onnx.save(source, tmp_path / "my model.onnx")
            source = "my model.onnx"
        code, said = cli(source, "out.onnx", *flags)
        assert code == 1, said
        (line,) = [line for line in said.splitlines() if line.startswith("  onnxfix ")]
        words = shlex.split(line)
        code, said = cli(*words[1:])
        assert (code, "PARTIAL" in said) == (0, False), said
        return words, onnx.load(tmp_path / "out.onnx")

    return run


def target_file(tmp_path, text):
    (tmp_path / "t.toml").write_text(text)
    return "t.toml"


@pytest.mark.parametrize(
    ("source", "flags"),
    [
        (CASES / "unknown_custom_op.onnx", "--target onnxruntime"),
        (EXPORTS / "if_loop_opset17.onnx", "--target tvm"),
        (EXPORTS / "lstm_opset17.onnx", "--target tvm"),
        (CASES / "uint8_input_trt70.onnx", "--target tensorrt:7.0 --keep-io"),
        (CASES / "layernorm_trt82.onnx", "--target tensorrt:8.2 --passes fold"),
    ],
    ids=lambda value: getattr(value, "stem", value),
)
def test_the_advice_for_a_refused_sample(source, flags, pasted):
    assert pasted(source, *flags.split())[0][:3] == ["onnxfix", str(source), "out.onnx"]


def test_only_the_sizes_that_block_are_fixed(pasted):
    source = parse('g (float[n,3,h,w] "a b") => (float[n,3,h,w] y) { y = Relu("a b") }', 9, 4)
    words, result = pasted(source, "--target", "tensorrt:6.0", "--test-shape", "a b:2,3,32,48")
    assert "a b:-1,3,32,48" in words
    assert dims(result.graph.input[0]) == ["n", 3, 32, 48]


def test_a_target_with_static_sizes_gets_them_all_with_a_batch_of_one(pasted, tmp_path):
    source = parse("g (float[n,3] a, float[n,3] b) => (float[n,3] y) { y = Add(a, b) }")
    _, result = pasted(source, "--target", target_file(tmp_path, "static_sizes = true"))
    assert [dims(info) for info in (*result.graph.input, *result.graph.output)] == [[1, 3]] * 3


def test_asymmetric_quantization_gets_dequantize(pasted):
    text = "g (float[2,4] x) => (float[2,4] y) { q = QuantizeLinear(x, s, z)\n y = DequantizeLinear(q, s, z) }"
    assert "--dequantize" in pasted(parse(text, s=0.1, z=np.uint8(9)), "--target", "tensorrt:8.6")[0]


def test_cures_add_up_and_a_cut_comes_last(pasted, tmp_path):
    source = parse("g (float[n,3] x) => (float[n,3] y) { h = Relu(x)\n y = acme.Decode(h) }", domains=PLUGIN)
    words, _ = pasted(source, "--target", target_file(tmp_path, 'extends = "tensorrt:8.6"\nstatic_sizes = true'))
    assert {"--fix-shape", "--cut-at", "h"} <= set(words)


def test_a_batch_that_cannot_be_freed_gets_the_cut_that_frees_it(pasted):
    source = parse("g (float[1,3] x) => (float[1,3] y) { h = Relu(x)\n y = Softmax<axis = 0>(h) }")
    assert [(info.name, dims(info)) for info in pasted(source, "--dynamic-batch")[1].graph.output] == [
        ("h", ["batch", 3])
    ]


def test_a_setting_that_is_in_the_way_is_set_aside(pasted, tmp_path):
    (tmp_path / "setup.cfg").write_text("[onnxfix]\ntarget = tensorrt:7.0\nkeep-io = true\n")
    words, _ = pasted(CASES / "uint8_input_trt70.onnx")
    assert words[3:] == ["--no-config", "--target", "tensorrt:7.0"]


def test_a_name_that_looks_like_a_flag_stays_a_name(pasted):
    source = parse(
        'g (float[2] x) => (float[2] y) { "-h $(x)" = Relu(x)\n y = acme.Decode("-h $(x)") }', domains=PLUGIN
    )
    assert pasted(source, "--target", "tensorrt")[1].graph.output[0].name == "-h $(x)"


def test_without_a_cure_there_is_no_command(cli, tmp_path):
    source = parse("g (float[n] x) => (float[n] y) { y = acme.Decode(x, w) }", domains=PLUGIN, w=normal(2))
    onnx.save(source, tmp_path / "in.onnx")
    code, said = cli("in.onnx", "out.onnx", "--target", "tensorrt", "--report", "r.json")
    assert (code, "--fix-shape" in said, json.loads((tmp_path / "r.json").read_text())["remedy"]) == (1, False, None)


def test_from_python_the_remedy_is_a_list_of_options():
    source = parse("g (float[2] x) => (float[2] y) { h = Relu(x)\n y = acme.Decode(h) }", domains=PLUGIN)
    with pytest.raises(UnsupportedError, match="--cut-at h") as refusal:
        apply_passes(source, "tensorrt")
    assert refusal.value.report["remedy"]["options"] == ["--target", "tensorrt", "--cut-at", "h"]


def test_a_cut_that_keeps_next_to_nothing_is_not_offered():
    chain = "".join(f"h{i + 1} = MatMul(h{i}, w) " for i in range(30))
    text = f"g (float[2,4] x) => (float[2,4] h30) {{ a = Neg(x)\n h0 = acme.Magic(a)\n {chain} }}"
    with pytest.raises(UnsupportedError) as refusal:
        apply_passes(parse(text, domains=PLUGIN, w=normal(4, 4)), "tensorrt")
    assert refusal.value.report["remedy"] is None


def test_advice_after_a_failed_check_is_tried_with_the_check(monkeypatch):
    """Without the check, the wrong rule would seem to work at any sizes."""
    original = Builder.op
    monkeypatch.setattr(Builder, "op", lambda g, op, /, *x, **more: original(g, op.replace("Tanh", "Sin"), *x, **more))
    with pytest.raises(UnsupportedError, match="failed its check") as refusal:
        apply_passes(parse("g (float[n,4] x) => (float[n,4] y) { y = Mish(x) }", 18), opset=17)
    assert "--fix-shape" not in str(refusal.value)
