"""What the engine holds a pass to, and what it does when one fails."""

import json
import pickle
import sys
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import assert_close, assert_same, entry, names, normal, ops, parse, run

from onnxfix import InputError, VerificationError, apply_passes
from onnxfix._pipeline import contract
from onnxfix._pipeline.contract import Outcome, Pass
from onnxfix._pipeline.interface import Interface, SampleMap
from onnxfix._report.text import summary_text

TWO = "g (float[2,3] x) => (float[2,3] y, float[2,3] z) { h = Sin(x)\n y = Cos(h)\n z = Neg(h) }"


@pytest.fixture
def with_pass(monkeypatch):
    """Put a pass that edits the graph before the built-in ones."""

    def install(edit, changes=Interface.KEEP, samples=None):
        def run_it(model, context):
            """A pass under test."""
            return Outcome(model.with_graph(edit(model.graph)), "edited", samples=samples or SampleMap())

        library = contract.built_in()
        pipeline = (Pass("toy", run_it, changes), *library.pipeline)
        monkeypatch.setattr("onnxfix.passes.LIBRARY", replace(library, pipeline=pipeline))

    return install


def without_last_output(graph):
    return replace(graph, outputs=graph.outputs[:1])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (without_last_output, "toy removes the output 'z'"),
        (lambda g: replace(g, outputs=g.outputs[::-1]), "toy changes the order of the outputs"),
        (lambda g: replace(g, inputs=(replace(g.inputs[0], fact=g.inputs[0].fact.with_dtype(11)),)), "the type"),
        (lambda g: g.with_nodes(g.nodes[::-1]), "reads 'h', which nothing before it writes"),
        (lambda g: g.with_nodes([*g.nodes, g.nodes[-1]]), "two tensors are called 'z'"),
        (lambda g: g.with_nodes(g.nodes[:-1]), "nothing writes the output 'z'"),
        (lambda g: g.with_nodes([replace(g.nodes[0], opset=9), *g.nodes[1:]]), "is in opset 9, and the model in 17"),
    ],
)
def test_an_undeclared_change_or_a_broken_graph_is_rejected(edit, message, with_pass):
    with_pass(edit)
    with pytest.raises(VerificationError, match=message):
        apply_passes(parse(TWO), no_verify=True)


def test_a_declared_change_is_taken_unless_keep_io_forbids_it(with_pass):
    with_pass(without_last_output, Interface.REMOVE_OUTPUTS)
    assert names(apply_passes(parse(TWO)).model.graph.output) == ["y"]
    with pytest.raises(VerificationError, match="--keep-io forbids"):
        apply_passes(parse(TWO), keep_io=True)


def test_a_wrong_pass_that_knows_nothing_of_undoing_is_undone(with_pass):
    with_pass(lambda g: g.with_nodes([replace(g.nodes[0], op="Tanh"), *g.nodes[1:]]))
    result = apply_passes(parse(TWO))
    assert result.report["warnings"][0].startswith("toy failed its check at Sin")
    assert_same(parse(TWO), result.model, normal(2, 3))


def test_keep_io_holds_a_users_pass_to_the_sizes_too():
    def relabel(graph):
        graph.inputs[0].shape = ["n", 3]

    with pytest.raises(VerificationError, match="sizes of the input 'x', which --keep-io forbids"):
        apply_passes(parse(TWO), passes=[relabel], keep_io=True)


def test_a_users_condition_reaches_the_summary_and_the_report():
    def relu_by_product(graph):
        """Gives NaN for minus infinity."""
        (node,) = graph.nodes
        (positive,) = graph.layer(op="Greater", inputs=[node.inputs[0], np.float32([0])], outputs=["positive"])
        (mask,) = graph.layer(op="Cast", inputs=[positive], outputs=["mask"], attrs={"to": 1})
        node.op, node.inputs = "Mul", [node.inputs[0], mask]
        graph.toposort()

    source = parse("g (float[2,3] x) => (float[2,3] y) { y = Relu(x) }")
    with pytest.raises(VerificationError, match=r'set relu_by_product.exact_for = \["finite"\]'):
        apply_passes(source, passes=[relu_by_product])
    relu_by_product.exact_for = ["finite"]
    result = apply_passes(source, passes=[relu_by_product])
    assert entry(result, "relu_by_product")["exact_for"] == ["finite inputs"]
    assert "Condition: relu_by_product is exact for finite inputs." in str(result)
    relu_by_product.exact_for = ["small"]
    with pytest.raises(InputError, match="Choose from: finite"):
        apply_passes(source, passes=[relu_by_product])


def test_named_rules_run_in_the_order_given():
    def look(graph):
        seen.extend(node.op for node in graph.nodes)

    seen, text = [], 'g (float[4] x) => (float[6] y) { p = Pad<mode = "reflect">(x, pads)\n y = HardSwish(p) }'
    result = apply_passes(parse(text, pads=[1, 1]), passes=["reflect-pad", look, "hard-swish"])
    assert "HardSwish" in seen and "Pad" not in seen and "HardSwish" not in ops(result.model)


@pytest.mark.parametrize(("name", "final"), [("x", "x"), ("input.1", "input_0")])
def test_an_output_that_is_an_input_has_its_new_name_in_the_report(name, final):
    source = parse(f'g (float[2] "{name}") => (float[2] "{name}", float[2] y) {{ y = Neg("{name}") }}')
    result = apply_passes(source, "tensorrt")
    assert (names(result.model.graph.input), names(result.model.graph.output)) == ([final], [f"{final}_out", "y"])
    assert result.report["renamed_outputs"] == {name: f"{final}_out"}
    assert name in result.report["renamed"]


def overridden(model, **feed):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)


TOP_MEAN = """g (float[1,8] x, int64[1] k, float[1] bias) => (float[?,?] y) {
    v, i = TopK(x, k)\n s = Shape(v)\n n = Gather(s, one)\n f = Cast<to = 1>(n)
    t = ReduceSum(v, one)\n m = Div(t, f)\n y = Add(m, bias) }"""


def test_an_initializer_that_a_folded_size_came_from_is_no_longer_an_input():
    result = apply_passes(parse(TOP_MEAN, k=[2], one=[1], bias=[0.5]))
    assert names(result.model.graph.input) == ["x", "bias"]
    assert "can no longer be overridden: k." in result.report["warnings"][0]


def test_keep_io_keeps_initializers_overridable():
    source = parse(TOP_MEAN, k=[2], one=[1], bias=[0.5])
    result = apply_passes(source, keep_io=True).model
    assert names(result.graph.input) == ["x", "k", "bias"]
    for feed in ({}, {"k": np.array([5]), "bias": np.float32([3])}):
        assert_close(overridden(result, x=normal(1, 8), **feed), overridden(source, x=normal(1, 8), **feed))


def test_an_initializer_stays_an_input_beside_a_rewrite_that_does_not_use_it():
    text = 'g (float[4] x, float[4] w) => (float[6] y) { m = Mul(x, w)\n y = Pad<mode = "reflect">(m, pads) }'
    result = apply_passes(parse(text, w=normal(4), pads=[1, 1])).model
    feed = {"x": normal(4), "w": normal(4, seed=1)}
    assert_close(overridden(result, **feed), [np.pad(feed["x"] * feed["w"], 1, "reflect")])


def test_a_file_with_two_readings_is_refused_with_a_report(cli, tmp_path):
    source = parse("g (float[2,3,4] x) => (float[2,3,4] y) { y = Softmax<axis = 1>(x) }")
    del source.opset_import[:]
    onnx.save(source, tmp_path / "in.onnx")
    assert cli("in.onnx", "out.onnx", "--report", "r.json")[0] == cli("in.onnx", "o.onnx", "--report", "r.html")[0] == 1
    assert json.loads((tmp_path / "r.json").read_text())["status"] == "refused"
    assert "opset" in (tmp_path / "r.html").read_text().split("Refused: no model was written.")[1].split("</div>")[0]


def test_a_result_survives_pickling(tmp_path):
    result = apply_passes(parse("g (float[1,80] x) => (float[1,80] y) { y = MatMul(x, w) }", w=normal(80, 80)))
    pickle.loads(pickle.dumps(result)).save(tmp_path / "out.onnx")
    assert_close(run(tmp_path / "out.onnx", normal(1, 80)), [normal(1, 80) @ normal(80, 80)])


def test_the_summary_fits_a_narrow_terminal(monkeypatch):
    report = apply_passes(parse("g (float[2,8] x) => (float[2,8] y) { y = HardSwish(x) }"), opset=11).report
    monkeypatch.setenv("COLUMNS", "72")
    for stream in (sys.stdout, sys.stderr):
        monkeypatch.setattr(stream, "isatty", lambda: True)
    assert max(map(len, summary_text(report).splitlines())) <= 72


def target_file(tmp_path, text):
    (tmp_path / "t.toml").write_text(text)
    return tmp_path / "t.toml"


def test_inner_shapes_and_newer_domains_go_where_a_target_refuses_them(tmp_path):
    source = onnx.shape_inference.infer_shapes(parse(TWO, domains=', "ai.onnx.ml": 3'))
    target = target_file(tmp_path, 'value_info = false\nmax_domain_opsets = { "ai.onnx.ml" = 2 }')
    result = apply_passes(source, target).model
    assert (len(result.graph.value_info), result.opset_import[1].version) == (0, 2)


def test_types_that_a_target_cannot_bind_get_a_cast(tmp_path):
    source = parse("g (bool[3] m, int64[3] n) => (bool[3] y, int64[3] z) { y = Not(m)\n z = Add(n, n) }")
    target = target_file(tmp_path, 'absent_input_types = ["bool", "int64"]\nabsent_output_types = ["bool", "int64"]')
    result = apply_passes(source, target)
    assert {port["type"] for side in ("inputs", "outputs") for port in result.report["after"][side]} == {"int32"}
    assert entry(result, "element-types")["exact_for"] == ["integers below 2^31"]
    assert_close(run(result.model, [1, 0, 1], [1, 2, 3]), [np.array([0, 1, 0]), np.array([2, 4, 6])])
