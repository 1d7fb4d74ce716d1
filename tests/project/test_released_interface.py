"""What the releases promised. The files in data/released were written by one or for it, and never change."""

import inspect
import json
import shutil

import numpy as np
import onnx
import pytest
from helpers import CASES, EXPORTS, ROOT, assert_same, names, normal, ops, parse

import onnxfix

FIRST, SECOND = (ROOT / "tests" / "data" / "released" / name for name in ("first", "second"))
INTERFACES = [json.loads((release / "interface.json").read_text()) for release in (FIRST, SECOND)]
RELU = "g (float[2,4] x) => (float[2,4] y) { y = Relu(x) }"


def promised(key):
    return list(dict.fromkeys(name for interface in INTERFACES for name in interface[key]))


def fields(value, path=""):
    """The path of every field in a report."""
    if isinstance(value, list):
        return {field for item in value for field in fields(item, path)}
    if isinstance(value, dict):
        return {field for key, item in value.items() for field in (f"{path}/{key}", *fields(item, f"{path}/{key}"))}
    return set()


def test_exported_names():
    assert set(promised("names")) <= set(onnxfix.__all__)
    result = onnxfix.apply_passes(parse(RELU))
    assert isinstance(result, onnxfix.Result) and isinstance(result.model, onnx.ModelProto)
    assert list(inspect.signature(result.save).parameters) == ["path"]


@pytest.mark.parametrize(("name", "released"), [item for each in INTERFACES for item in each["signatures"].items()])
def test_signatures(name, released):
    now = [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(getattr(onnxfix, name)).parameters.values()
    ]
    positional = [each for each in released if each[1] == "POSITIONAL_OR_KEYWORD"]
    assert now[: len(positional)] == positional
    assert [each for each in released if each not in now] == []
    assert [each for each in now if each not in released and each[2] is None] == []


@pytest.mark.parametrize("command", promised("flags"))
def test_flags(command, cli, capsys):
    with pytest.raises(SystemExit):
        cli(*([] if command == "repair" else [command]), "--help")
    flags = {flag for interface in INTERFACES for flag in interface["flags"].get(command, ())}
    assert flags <= set(capsys.readouterr().out.split())


def test_exit_codes(cli, tmp_path):
    errors = (onnxfix.UnsupportedError, onnxfix.InputError, onnxfix.VerificationError)
    assert [error.exit_code for error in errors] == [1, 2, 3]
    assert all(issubclass(error, onnxfix.OnnxFixError) for error in errors)
    onnx.save(parse(RELU), tmp_path / "in.onnx")
    np.savez(tmp_path / "wrong.npz", input_0=normal(2, 4), output_0=normal(2, 4))
    assert cli("in.onnx", "out.onnx")[0] == 0
    assert cli(CASES / "unknown_custom_op.onnx", "out.onnx", "--target", "tensorrt")[0] == 1
    assert cli("absent.onnx", "out.onnx")[0] == 2
    assert cli("in.onnx", "out.onnx", "--input-data", "wrong.npz", "--expected", "wrong.npz")[0] == 3


def test_pass_and_rule_names(cli):
    assert set(promised("passes")) <= {row["name"] for row in json.loads(cli("passes", "--json")[1])}
    assert onnxfix.apply_passes(parse(RELU), passes=promised("passes"), no_verify=True).report["status"] == "done"


@pytest.mark.parametrize("target", promised("targets"))
def test_target_names(target):
    report = onnxfix.apply_passes(parse(RELU, opset=9, ir=4), target, no_verify=True).report
    assert report["status"] == "done"
    assert report["target"]["name"] in (*promised("targets"), target.replace(":v", ":"))


def test_form_names(tmp_path):
    rows = (f'[[restrictions]]\nops = "Det"\nform = "{form}"\nwhy = "objects"\n' for form in promised("forms"))
    (tmp_path / "forms.toml").write_text("".join(rows))
    assert onnxfix.apply_passes(parse(RELU), tmp_path / "forms.toml").report["status"] == "done"


@pytest.mark.parametrize(("release", "more"), [(FIRST, []), (SECOND, ["--fp16", "--confirm"])], ids=["first", "second"])
def test_the_fields_of_the_report(release, more, cli):
    stored = json.loads((release / "report.json").read_text())
    flags = ["--target", stored["target"]["name"], "--json", "--report", "r.json", *more]
    report = json.loads(cli(EXPORTS / stored["source"].rpartition("/")[2], "out.onnx", *flags)[1])
    assert report["version"] == 1
    assert fields(stored) <= fields(report)
    confirmed = onnxfix.apply_passes(parse(RELU), "onnxruntime", confirm=True).report["confirmation"]
    assert confirmed["accepted"] is True and "onnxruntime" in confirmed["text"]


def test_a_stored_target_file():
    text = 'g (float[2,4] x) => (float[2,6] y) { h = LeakyRelu(x)  y = Pad<mode = "edge">(h, pads) }'
    model = parse(text, pads=[0, 1, 0, 1])
    result = onnxfix.apply_passes(model, FIRST / "target.toml")
    assert result.report["target"]["title"] == "Acme NPU"
    assert (result.report["after"]["opset"], result.report["after"]["ir_version"]) in [(13, 7), (11, 6)]
    assert not {"LeakyRelu", "Pad"} & set(ops(result.model))
    assert set(names(result.model.graph.initializer)) <= set(names(result.model.graph.input))
    assert_same(model, result.model, normal(2, 4))
    softmax = parse("g (float[2,3,4] x) => (float[2,3,4] y) { y = Softmax<axis = 1>(x) }", 13)
    with pytest.raises(onnxfix.UnsupportedError, match=r"(?s)Acme NPU normalizes only rows.*Transpose first"):
        onnxfix.apply_passes(softmax, FIRST / "target.toml", 13)


@pytest.mark.parametrize(
    ("file", "body", "rule"),
    [
        ("learned.toml", "y = LeakyRelu(x)", "leaky-relu"),
        ("learned.toml", "y = Div(x, row)", "equal-ranks"),
        ("learned.toml", "s = Sin(x)  y = Cos(s)", "lower-rank"),
        ("measured.toml", "y = HardSwish(x)", "hard-swish"),
        ("measured.toml", "a, b = Split<axis = 4>(x)  y = Concat<axis = -1>(b, a)", "positive-axes"),
        ("measured.toml", "y = Softmax<axis = 4>(x)", "lower-rank"),
    ],
)
def test_target_files_that_a_release_wrote(file, body, rule):
    model = parse(f"g (float[1,2,2,3,4] x) => (float[1,2,2,3,4] y) {{ {body} }}", row=[1.0, 2, 3, 4])
    result = onnxfix.apply_passes(model, SECOND / file)
    assert rule in [each["name"] for each in result.report["passes"]]
    assert_same(model, result.model, normal(1, 2, 2, 3, 4))


def test_stored_settings_for_some_models(cli, tmp_path):
    shutil.copy(SECOND / "settings.toml", tmp_path / "pyproject.toml")
    shutil.copy(SECOND / "learned.toml", tmp_path)
    onnx.save(parse("g (float[n,4] x) => (float[n,4] y) { middle = LeakyRelu(x)  y = Neg(middle) }"), "in.onnx")
    code, said = cli("in.onnx", "out.onnx")
    assert code == 0, said
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["after"]["outputs"] == [{"name": "middle", "type": "float32", "shape": [2, 4]}]
    assert "LeakyRelu" not in ops(onnx.load("out.onnx"))
    assert ops(onnx.load("rest.onnx")) == ["Neg"]


@pytest.mark.parametrize("file", ["setup.cfg", "pyproject.toml"])
def test_stored_settings(file, cli, tmp_path):
    shutil.copy(FIRST / file, tmp_path)
    model = parse("g (float[n,4] x) => (float[n,4] y, float[n,4] extra) { y = Relu(x)  extra = Neg(x) }")
    onnx.save(model, tmp_path / "in.onnx")
    np.savez(tmp_path / "inputs.npz", x=normal(2, 4))
    np.savez(tmp_path / "outputs.npz", y=np.maximum(normal(2, 4), 0))
    code, said = cli("in.onnx", "out.onnx")
    assert code == 0, said
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["target"]["name"], report["after"]["opset"]) == ("jetpack:5.1", 13)
    assert report["after"]["inputs"] == [{"name": "image", "type": "float32", "shape": [2, 4]}]
    assert [port["name"] for port in report["after"]["outputs"]] == ["scores"]
    assert (report["expected"]["verdict"], report["check"]["tolerance"]) == ("passed", 1e-3)
