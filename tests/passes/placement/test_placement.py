"""Nodes that fall back to the CPU: rewritten where that helps, named where not, and never a refusal."""

import json
import tomllib
from pathlib import Path

import onnx
import pytest
import toy_npu
from helpers import assert_same, normal, ops, parse

from onnxfix import InputError, apply_passes
from onnxfix._runtimes import runtime


@pytest.fixture
def npu(tmp_path):
    """Writes a target file that leaves these operators to the CPU."""

    def write(on_cpu="", settings="", row=""):
        path = tmp_path / "npu.toml"
        rows = f'[[restrictions]]\nops = "{on_cpu}"\nfalls_back = true\nwhy = "has no kernel"\n{row}' if on_cpu else ""
        path.write_text(f'title = "Acme"\naccelerator = "NPU"\n{settings}\n{rows}')
        return path

    return write


def on_cpu(report):
    return [each["operator"] for each in report["placement"]["nodes"]]


LOG_SOFTMAX = "g (float[2,5] x) => (float[2,5] y) { a = Relu(x)  b = LogSoftmax(a)  y = Neg(b) }"


def test_a_node_is_rewritten_to_stay_on_the_accelerator(npu):
    model = parse(LOG_SOFTMAX)
    result = apply_passes(model, npu("LogSoftmax"))
    assert "LogSoftmax" not in ops(result.model)
    assert (on_cpu(result.report), result.report["placement"]["partitions"]) == ([], 1)
    assert_same(model, result.model, normal(2, 5))


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ({"on_cpu": "LogSoftmax", "row": "rewrite = false"}, {}),
        ({"on_cpu": "LogSoftmax"}, {"skip": ["placement"]}),
        ({"settings": 'accelerated_operators = "Relu Neg"'}, {}),
    ],
)
def test_what_still_falls_back_is_named_and_left_as_it_is(npu, target, options):
    result = apply_passes(parse(LOG_SOFTMAX), npu(**target), **options)
    assert ops(result.model) == ["Relu", "LogSoftmax", "Neg"]
    assert (on_cpu(result.report), result.report["placement"]["partitions"]) == (["LogSoftmax"], 2)


def test_branches_share_their_partitions(npu):
    text = "g (float[4] x) => (float[4] y) { a = Abs(x)  b = Sin(a)  c = Neg(x)  d = Sin(c)  y = Add(b, d) }"
    assert apply_passes(parse(text), npu("Sin", row="rewrite = false")).report["placement"]["partitions"] == 2


def test_arithmetic_on_shapes_is_left_alone(npu):
    text = """g (float[n,4] x) => (float[a,b] y) <int64[2] k = {2, 1}, int64[2] d = {1, 2}> {
        s = Shape(x)  t = Mul(s, k)  u = Div(t, d)  y = Reshape(x, u) }"""
    result = apply_passes(parse(text), npu(settings='accelerated_operators = "Reshape"'))
    assert (on_cpu(result.report), ops(result.model)) == ([], ops(apply_passes(parse(text)).model))


def test_another_opset_is_used_unless_one_is_asked_for(npu):
    model = parse("g (float[1,2,4,4] x, float[1,3,3,2] at) => (float[1,2,3,3] y) { y = GridSample(x, at) }", 20, 9)
    target = npu("GridSample Gather GatherElements GatherND", "other_opsets = [19]", "opsets = [20, 99]")
    result = apply_passes(model, target)
    assert (result.model.opset_import[0].version, ops(result.model)) == (19, ["GridSample"])
    assert_same(model, result.model, normal(1, 2, 4, 4), normal(1, 3, 3, 2))
    assert on_cpu(apply_passes(model, target, opset=20).report) == ["GridSample"]


def test_a_kernel_in_another_opset_beats_a_lowering(npu):
    model = parse("g (float[4] x) => (float[4] y) { y = HardSwish(x) }", 22, 10)
    result = apply_passes(model, npu("HardSwish", "other_opsets = [21]", "opsets = [22, 99]"))
    assert (result.model.opset_import[0].version, ops(result.model)) == (21, ["HardSwish"])


def test_a_right_node_is_not_traded_for_an_inexact_form(npu):
    model = parse("g (double[3] x) => (double[3] y) { y = Sin(x) }")
    result = apply_passes(model, npu("Sin Cos", row='types = "float64"'))
    assert (ops(result.model), on_cpu(result.report)) == (["Sin"], ["Sin"])


def test_a_fallback_is_no_fault(npu):
    with pytest.raises(InputError, match="falls_back cannot stand with miscomputes"):
        apply_passes(parse(LOG_SOFTMAX), npu("Relu", row="miscomputes = true"))


def test_the_summary_the_page_and_check_name_the_nodes(cli, npu):
    model = parse("g (float[2,5] x) => (int64[2,n] y) { b = LogSoftmax(x)  [finder] y = NonZero(b) }")
    onnx.save(model, "in.onnx")
    target = npu("LogSoftmax NonZero")
    code, said = cli("in.onnx", "out.onnx", "--target", target, "--report", "page.html")
    assert code == 0
    for text in (" ".join(said.split()), Path("page.html").read_text()):
        assert "1 node falls back to the CPU" in text and "1 partition" in text and "finder" in text
    code, said = cli("check", "in.onnx", "--target", target)
    assert code == 0
    assert "2 nodes fall back" in said and "After a repair, 1 NonZero would fall back" in said


@pytest.fixture
def confirmed(cli, npu, monkeypatch):
    monkeypatch.setattr(runtime, "_adapter_of", lambda target: toy_npu)

    def repair(model, settings=""):
        onnx.save(model, "in.onnx")
        code, said = cli(
            "in.onnx", "out.onnx", "--target", npu("", settings), "--confirm", "--learn", "learned.toml", "--json"
        )
        assert code == 0, said
        assert_same(model, onnx.load("out.onnx"), normal(2, 5))
        return json.JSONDecoder().raw_decode(said)[0], tomllib.loads(Path("learned.toml").read_text())["restrictions"]

    return repair


def test_the_real_placement_is_read_cured_and_stored(confirmed):
    model = parse(LOG_SOFTMAX)
    report, rows = confirmed(model)
    assert (on_cpu(report), report["placement"]["source"]) == ([], "runtime")
    assert [(row["ops"], row["falls_back"]) for row in rows] == [("LogSoftmax", True)]
    assert "LogSoftmax" not in ops(apply_passes(model, "learned.toml").model)


def test_another_opset_is_tried_for_an_unexpected_fallback(confirmed):
    report, _ = confirmed(parse("g (float[2,5] x) => (float[2,5] y) { y = Sin(x) }", 22, 10), "other_opsets = [21]")
    assert (on_cpu(report), report["after"]["opset"]) == ([], 21)


def test_a_cure_that_the_runtime_gets_wrong_is_given_up(confirmed):
    report, rows = confirmed(parse("g (float[2,5] x) => (float[2,5] y) { y = Mish(x) }", 18))
    assert ops(onnx.load("out.onnx")) == on_cpu(report) == ["Mish"]
    assert [(row["ops"], row["rewrite"]) for row in rows] == [("Mish", False)]


def test_many_nodes_of_one_form_are_all_rewritten(npu):
    chain = "  ".join(f"t{index + 1} = LogSoftmax(t{index})" for index in range(5))
    model = parse(f"g (float[2,5] t0) => (float[2,5] t5) {{ {chain} }}")
    result = apply_passes(model, npu("LogSoftmax"))
    assert on_cpu(result.report) == []
    assert_same(model, result.model, normal(2, 5))
