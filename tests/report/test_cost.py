"""The stated cost: the figures before and after, and the rewrites that are named as costly."""

import json
from pathlib import Path

import onnx
import pytest
from helpers import entry, normal, parse

import onnxfix
from onnxfix._report.cost_text import cost_sentence


def report_of(model, target=None, **options):
    return onnxfix.apply_passes(model, target, no_confirm=True, **options).report


def sampler(tail="y = Relu(s)", **weights):
    text = "g (float[8,32,16,16] x, float[8,300,4,2] grid) => (float[8,32,300,4] y) { s = GridSample(x, grid)  %s }"
    return parse(text % tail, opset=20, ir=10, **weights)


@pytest.mark.parametrize("external", [False, True])
def test_the_figures_are_those_of_the_files(cli, external):
    text = "g (float[1,32,8,8] x) => (float[1,16,6,6] y) { c = Conv(x, w)  y = HardSwish(c) }"
    onnx.save(parse(text, w=normal(16, 32, 3, 3)), "in.onnx", save_as_external_data=external, location="in.onnx.data")
    status, said = cli("in.onnx", "out.onnx", "--opset", "13", "--report", "report.json")
    cost = json.loads(Path("report.json").read_text())["cost"]
    for side, stem, nodes in (("before", "in", 2), ("after", "out", 3)):
        assert cost[side].pop("seconds") >= 0
        size = sum(path.stat().st_size for path in Path().glob(f"{stem}.onnx*"))
        assert cost[side] == {"bytes": size, "nodes": nodes, "multiply_adds": 16 * 6 * 6 * 32 * 9}
    assert status == 0 and "2 -> 3 nodes, 166 k multiply-adds" in said
    cli("in.onnx", "out.onnx", "--report", "report.html")
    assert "<td>multiply-adds</td><td>166 k</td><td>166 k</td>" in Path("report.html").read_text()


@pytest.mark.parametrize(
    ("node", "count"),
    [
        ("MatMul(s, w)", 2 * 7 * 4 * 5),
        ('Einsum<equation = "...i,ij->...j">(s, w)', 2 * 7 * 4 * 5),
        ("Attention<q_num_heads = 2, kv_num_heads = 2>(s, s, s)", 2 * (2 * 7 * 7 * 4)),
        ("ConvTranspose(s, k)", 2 * 7 * 4 * 3 * 2),
    ],
)
def test_multiply_adds_are_counted_at_the_checked_sizes(node, count):
    text = f"g (float[n,a,4] x, float[n,b,4] z) => (float[n,?,?] y) {{ s = Add(x, z)  y = {node} }}"
    model = parse(text, opset=23, ir=10, w=normal(4, 5), k=normal(7, 3, 2))
    cost = report_of(model, input_data={"x": normal(2, 7, 4), "z": normal(2, 1, 4)})["cost"]
    assert cost["shapes"]["x"] == [2, 7, 4]
    assert cost["before"]["multiply_adds"] == count


def test_what_only_a_run_could_tell_is_null():
    model = parse("g (float[n,4] x) => (float[n,5] y) { y = MatMul(x, w) }", w=normal(4, 5))
    after = report_of(model, no_verify=True)["cost"]["after"]
    assert (after["multiply_adds"], after["seconds"]) == (None, None)


def test_a_slow_rewrite_is_named_only_where_it_matters():
    report = report_of(sampler(), "jetpack:4.6", no_verify=True)
    (cost,) = entry(onnxfix.apply_passes(sampler(), "jetpack:4.6", no_verify=True), "grid-sample")["costs"]
    assert cost["makes"] == "slower" and report["warnings"] == [cost["why"]]
    heavy = sampler("y = Conv<pads = [3,3,3,3]>(s, w)", w=normal(32, 32, 7, 7))
    assert report_of(heavy, "jetpack:4.6", no_verify=True)["warnings"] == []


def test_a_rewrite_that_stores_much_more_is_named():
    text = "g (float[8,64,256] x) => (float[8,64,256] y) { y = Add(x, mask) }"
    report = report_of(parse(text, mask=normal(8, 1, 256)), "opencv:4.6", no_verify=True)
    assert [cost["makes"] for each in report["passes"] for cost in each["costs"]] == ["larger"]


@pytest.mark.parametrize(
    ("seconds", "words"),
    [
        ((0.001, 0.009), "under 20 ms"),
        ((0.1, 0.14), "about 140 ms before and after"),
        ((0.1, 2.51), "100 ms -> 2,500 ms"),
    ],
)
def test_the_summary_makes_nothing_of_noise(seconds, words):
    before, after = ({"bytes": 999_600, "nodes": 1, "multiply_adds": 0, "seconds": each} for each in seconds)
    assert cost_sentence({"before": before, "after": after}) == f"1 MB, 1 node, {words} in the check's run."
