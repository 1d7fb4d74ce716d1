"""`onnxfix measure`, against onnxruntime behind a command that has planted faults."""

import json
import shlex
import sys
import tomllib
from dataclasses import replace

import pytest
from helpers import assert_same, normal, ops, parse

from onnxfix import apply_passes
from onnxfix._commands import measure as command
from onnxfix._diagnosis.measure import probe_models, probes
from onnxfix._graph import dtypes, schemas
from onnxfix._graph.inference import facts_of
from onnxfix._graph.reading import read_model
from onnxfix._pipeline.options import Options
from onnxfix._runtimes import runtime
from onnxfix._runtimes.placed import Placed
from onnxfix._runtimes.protocol import CpuNode
from onnxfix._runtimes.runtime import Answer, Symptom
from onnxfix._targets import catalogue, examples
from onnxfix._targets.objections import problems
from onnxfix._targets.placement import fallbacks


def refuses(node, facts):
    x = facts[node.inputs[0]]
    return (
        node.op == "Softsign"
        or (node.op == "Softmax" and node.attrs.get("axis", -1) % x.rank != x.rank - 1)
        or (node.op == "Transpose" and x.rank > 4)
        or (node.op == "Gather" and not facts[node.inputs[1]].stored)
        or (node.op == "LeakyRelu" and x.dtype == dtypes.FLOAT16)
    )


@pytest.fixture
def planted(monkeypatch):
    """The real onnxruntime, but with no opset above 13, no Softsign, and faults in five forms."""
    real = runtime.Runtime.run
    state = {"runs": 0, "stop_after": None}

    def run(self, model, feeds):
        if state["runs"] == state["stop_after"]:
            raise KeyboardInterrupt
        state["runs"] += 1
        facts = facts_of(model)
        if model.opset > 13 or any(refuses(node, facts) for node in model.graph.nodes):
            self.runs += 1
            return Answer(Symptom.REFUSED, "error")
        nodes = [node.with_attrs(beta=None) if node.op == "Gemm" else node for node in model.graph.nodes]
        return real(self, model.with_graph(model.graph.with_nodes(nodes)), feeds)

    monkeypatch.setattr(runtime.Runtime, "run", run)
    return state


def objects(target, text):
    return any(problems(target, read_model(examples.build(f"opset 13 {text}").model)))


def test_planted_faults_are_described_by_form(planted, tmp_path):
    path = tmp_path / "npu.toml"
    report = command.measure(path, Options.parse({}), ["Softsign,Softmax,Transpose", "Gather,LeakyRelu,Gemm"])
    assert report["settings"] == {"max_opset": 13, "remove_operators": ["Softsign"]}
    target = catalogue.resolve(path)
    # None of these has the sizes or the values of a probe.
    for failing, passing in [
        ("(float[7,9,11] x) => (y) { y = Softmax<axis = -2>(x) }", "(float[7,9,11] x) => (y) { y = Softmax(x) }"),
        ("(float[1,1,1,1,1,1,7] x) => (y) { y = Transpose(x) }", "(float[9,1,1,7] x) => (y) { y = Transpose(x) }"),
        ("(float[9,7] x, int64[4] i) => (y) { y = Gather(x, i) }", "(float[9,7] x) => (y) <int64[4] i> { y = Gather(x, i) }"),
        ("(float16[9] x) => (y) { y = LeakyRelu(x) }", "(float[9] x) => (y) { y = LeakyRelu(x) }"),
        ("(float[7,7] x) => (y) { y = Gemm<beta = 3.0>(x, x, x) }", "(float[7,7] x) => (y) { y = Gemm<alpha = 3.0>(x, x, x) }"),
    ]:  # fmt: skip
        assert objects(target, failing) and not objects(target, passing), failing
    assert [restriction.ops for restriction in target.restrictions if restriction.miscomputes] == [("Gemm",)]
    assert all(objects(target, restriction.example.split(" ", 2)[2]) for restriction in target.restrictions)

    model = parse("g (float[2,3,4] x) => (float[2,3,4] y) { h = Softsign(x)  y = Softmax<axis = 1>(h) }")
    result = apply_passes(model, path, confirm=True, no_retry=True)
    assert "Softsign" not in ops(result.model)
    assert_same(model, result.model, normal(2, 3, 4))


def test_a_run_that_is_cut_short_goes_on_and_a_file_is_added_to(planted, tmp_path):
    path = tmp_path / "npu.toml"
    path.write_text('# Mine.\nname = "Acme"\nruntime = "onnxruntime"\nremove_operators = ["Erf"]\n')
    planted["stop_after"] = 25
    with pytest.raises(KeyboardInterrupt):
        command.measure(path, Options.parse({"opset": 13}), ["Transpose,Softsign"])
    planted["stop_after"] = None
    report = command.measure(path, Options.parse({"opset": 13}), ["Transpose,Softsign"])
    assert report["resumed"] >= 20 and report["runs"] < 25
    assert [file.name for file in tmp_path.iterdir()] == ["npu.toml"]
    written = tomllib.loads(path.read_text())
    assert path.read_text().startswith("# Mine.") and written["name"] == "Acme"
    assert written["remove_operators"] == ["Erf", "Softsign"]
    assert [row["ops"] for row in written["restrictions"]] == ["Transpose"]


@pytest.fixture
def npu(monkeypatch):
    """The real onnxruntime, as if Mish and a Softmax along an inner axis ran on the CPU, and Neg as a node of its own."""
    real = runtime.Runtime.run
    feed_counts = []

    def run(self, model, feeds):
        feed_counts.append(len(feeds))
        facts = facts_of(model)
        inner = [node for node in model.graph.nodes if node.op == "Softmax" and refuses(node, facts)]
        on_cpu = dict.fromkeys([*inner, *(node for node in model.graph.nodes if node.op == "Mish")], "")
        made = [CpuNode("fused", "Mul") for node in model.graph.nodes if node.op == "Neg"]
        return replace(real(self, model, feeds), placement=Placed(on_cpu, made, 1))

    monkeypatch.setattr(runtime.Runtime, "run", run)
    return feed_counts


@pytest.mark.parametrize("flags", [[], ["--no-run"]])
def test_what_falls_back_is_described_by_form(npu, flags, cli, tmp_path):
    code, said = cli("measure", "npu.toml", "--ops", "Softmax,Mish,Neg,Abs", "--opset", "18", "--json", *flags)
    assert (code, json.loads(said)["failed"], any(npu)) == (0, 0, not flags)
    target = catalogue.resolve(tmp_path / "npu.toml")
    text = """opset 18 (float[7,9,11] x) => (a, b, c, d, e) {
        a = Softmax<axis = -2>(x)  b = Softmax(x)  c = Mish(x)  d = Neg(x)  e = Abs(x) }"""
    model = read_model(examples.build(text).model)
    assert [problem.tensor for problem in fallbacks(target, model)] == ["a", "c", "d"]
    assert not any(problems(target, model))


def test_a_command_that_only_builds_is_said_to(cli, tmp_path):
    code, said = cli("measure", "npu.toml", "--runtime-command", "true", "--ops", "Conv", "--opset", "13", "--json")
    report = json.loads(said)
    assert (code, report["outputs_compared"]) == (0, False)
    assert report["runs"] < report["forms"]
    assert "not running" in (tmp_path / "npu.toml").read_text()
    assert "true" not in (tmp_path / "npu.toml").read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["npu.toml", "--runtime-command", shlex.join([sys.executable, "-S", "-c", "1/0"]), "--opset", "13"], "one-node"),
        (["npu.toml", "--ops", "Sofmax"], "Did you mean 'Softmax'"),
        (["npu.onnx"], ".toml"),
        (["npu.toml", "--opset", "3"], "opset"),
    ],
)  # fmt: skip
def test_bad_usage_writes_nothing(words, message, cli, tmp_path):
    code, said = cli("measure", *words)
    assert (code, message in said, list(tmp_path.iterdir())) == (2, True, [])


def test_every_operator_of_numbers_has_forms():
    others = {op for op in schemas.operators() if schemas.history(op)} - set(probes.operators())
    newest = {"DequantizePacked", "GroupedMatMul", "LinearAttention", "Pack", "Unpack"}
    not_of_numbers = {
        "ImageDecoder",
        "RegexFullMatch",
        "StringConcat",
        "StringNormalizer",
        "StringSplit",
        "TfIdfVectorizer",
    }
    assert others == {"Constant", "MelWeightMatrix", *newest, *not_of_numbers}


def test_the_ordinary_form_of_each_operator_is_valid():
    first = [probe for op in probes.operators() for probe in probes.probes_of(op, [17])[:1]]
    valid = {trial.probe.op for trial in probe_models.prepare(first, catalogue.resolve("generic"))}
    # ONNX's own shape inference fails on the function that defines this one.
    assert {probe.op for probe in first} - valid <= {"MeanVarianceNormalization"}
