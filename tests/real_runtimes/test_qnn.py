"""QNN in its emulator, judged from outside. `make test-runtimes` runs this."""

import os
from pathlib import Path

import judge
import onnx
import pytest
import run_examples
from helpers import normal, parse, run

from onnxfix import apply_passes
from onnxfix._targets import catalogue, examples

PYTHON = str(Path(os.environ.get("RUNTIME_ENVS", "")).absolute() / "qnn" / "bin" / "python")
ROWS = [each for each in catalogue.resolve("qnn").restrictions if each.evidence == "measured on 2.7"]
# No rewrite helps with these.
INCURABLE = {"cast-of-quantized", "channel-scales", "nan-in-input", "random-like"}


@pytest.fixture(scope="module")
def real():
    with run_examples.judge_for("qnn", PYTHON) as connected:
        yield connected


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.id)
def test_the_example_of_a_restriction_shows_it_until_it_is_repaired(row, real):
    judgement = real.judge(run_examples.candidate_of(real, row.example))
    if row.falls_back:
        assert real.runtime.placement.count
        return
    assert judgement.symptom or judgement.is_rounding
    if not (row.warns or row.exact_below):
        repaired = run_examples.judged_repair(real, "qnn", row.example)
        assert repaired is None if row.id in INCURABLE else repaired.symptom is None


def test_float16_is_seen_and_the_real_placement_is_read():
    model = parse("g (float[2,8] x) => (float[2,8] y) { h = Sin(x)  e = Erf(h)  y = Cos(e) }")
    report = apply_passes(model, "qnn", runtime_python=PYTHON).report
    placement = report["placement"]
    assert "in its emulator compiled and ran it in float16" in report["confirmation"]["text"]
    assert (placement["source"], placement["partitions"]) == ("runtime", 2)
    assert [each["operator"] for each in placement["nodes"]] == ["Erf"]


def test_a_spelled_out_gelu_behind_a_product_is_whole_and_precise():
    model = examples.build("""opset 13 (float[1,32,8] z) => (y)
        <float[8,8] w = {0.3,-0.2,0.1}, float root = {1.4142135}, float one = {1}, float half = {0.5}> {
        x = MatMul(z, w)  d = Div(x, root)  e = Erf(d)  a = Add(e, one)  m = Mul(x, a)  y = Mul(m, half) }""").model
    repaired = apply_passes(model, "qnn", no_confirm=True).model
    z = normal(1, 32, 8)
    assert judge.fallbacks("qnn", repaired) == []
    assert judge.difference(judge.outside_outputs("qnn", repaired, [z]), run(model, z), slack=5) is None


def test_shrink_finds_the_product_between_two_reshapes(cli):
    model = examples.build("""opset 17 (float[1,8,8] x) => (y)
        <int64[2] row = {1,64}, float[64,64] w, int64[3] back = {1,8,8}> {
        a = Sin(x)  r = Reshape(a, row)  g = Gemm<transB = 1>(r, w)  b = Reshape(g, back)  y = Cos(b) }""").model
    onnx.save(model, "in.onnx")
    assert cli("shrink", "in.onnx", "small.onnx", "--target", "qnn", "--runtime-python", PYTHON)[0] == 0
    assert [node.op_type for node in onnx.load("small.onnx").graph.node] == ["Reshape", "Gemm", "Reshape"]
