"""Settings files, checking several models, and the make workflow of models/."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from helpers import EXPORTS, ROOT, dims, normal, parse

from onnxfix._files import wire
from onnxfix._targets import catalogue

MODEL = EXPORTS / "classifier_argmax_opset18.onnx"
SETTINGS = {
    "setup.cfg": "[metadata]\nname = x\n[onnxfix]\ntarget = tensorrt:8.2  # the Nano\nfix_shape =\n  image:1,3,32,32\ndrop-int-outputs = yes\n",
    "pyproject.toml": '[tool.onnxfix]\ntarget = "tensorrt:8.2"\nfix-shape = { image = [1, 3, 32, 32] }\ndrop-int-outputs = true\n',
}


@pytest.mark.parametrize("file", SETTINGS)
def test_settings_apply_from_a_folder_below_and_flags_win(file, cli, tmp_path, monkeypatch):
    (tmp_path / file).write_text(SETTINGS[file])
    (tmp_path / "below").mkdir()
    monkeypatch.chdir(tmp_path / "below")
    report = json.loads(cli(MODEL, "out.onnx", "--json")[1])
    assert (report["target"]["name"], report["after"]["outputs"]) == (
        "tensorrt:8.2",
        [{"name": "probabilities", "type": "float32", "shape": [1, 10]}],
    )
    assert json.loads(cli(MODEL, "out.onnx", "--json", "--target", "tvm")[1])["target"]["name"] == "tvm"
    assert json.loads(cli(MODEL, "out.onnx", "--json", "--no-config")[1])["target"]["name"] == "generic"


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("setup.cfg", "[onnxfix]\ntraget = tvm", "Did you mean 'target'"),
        ("setup.cfg", "[onnxfix]\nopset = high", "whole number"),
        ("setup.cfg", "[onnxfix]\nkeep-io = perhaps", "true or false"),
        ("pyproject.toml", "[tool.onnxfix]\ntraget = 1", "Did you mean 'target'"),
        ("pyproject.toml", "[tool.onnxfix]\ntarget = tvm", "cannot be parsed"),
        ("pyproject.toml", '[tool.onnxfix]\nmodels = ["a.onnx"]', "tool.onnxfix.models."),
        ("pyproject.toml", '[tool.onnxfix.models."*"]\nruntime-command = "true"', "only from the command line"),
        ("setup.cfg", "[onnxfix:other.onnx]\ntraget = tvm", "Did you mean 'target'"),
    ],
)
def test_a_mistake_in_the_settings_is_an_error(file, text, message, cli, tmp_path):
    (tmp_path / file).write_text(text)
    code, said = cli(MODEL, "out.onnx")
    assert (code, message in said, file in said) == (2, True, True)


RELU = "g (float[n,4] x) => (float[n,4] y) { y = Relu(x) }"
MISH = "g (float[n,4] x) => (float[n,4] y) { y = Mish(x) }"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("file", ["setup.cfg", "pyproject.toml"])
def test_settings_and_target_files_as_editors_save_them(file, encoding, cli, tmp_path):
    onnx.save(parse(RELU), "in.onnx")
    (tmp_path / file).write_text('# réglages\n[tool.onnxfix]\ntarget = "t.toml"\n', encoding, newline="\r\n")
    (tmp_path / "t.toml").write_text("# caméra\nmax_opset = 11\n", encoding, newline="\r\n")
    assert json.loads(cli("in.onnx", "out.onnx", "--json")[1])["after"]["opset"] == 11


@pytest.mark.parametrize(
    ("file", "text", "encoding"),
    [
        ("setup.cfg", "[onnxfix]\nreport = résumé.json", "cp1252"),
        ("setup.cfg", "[onnxfix]\ntarget = tvm", "utf-16-le"),
        ("t.toml", "max_opset = 11", "utf-16-be"),
    ],
)
def test_text_that_cannot_be_read_says_how_to_convert_it(file, text, encoding, cli, tmp_path):
    (tmp_path / file).write_text(text, encoding)
    code, said = cli(MODEL, "out.onnx", "--target", "t.toml")
    assert (code, "Save it as UTF-8" in said, file in said) == (2, True, True)


def test_another_tools_broken_settings_are_left_alone(cli, tmp_path):
    onnx.save(parse(RELU), "in.onnx")
    (tmp_path / "setup.cfg").write_text("[flake8]\nignore = 1\nignore = 2")
    (tmp_path / "pyproject.toml").write_text("[tool.black")
    assert cli("in.onnx", "out.onnx")[0] == 0


@pytest.fixture
def repository(tmp_path):
    for name, text in {"a.onnx": RELU, "edge/b.onnx": MISH, "edge/c d.onnx": MISH, ".venv/x.onnx": MISH}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        onnx.save(parse(text, 18 if text == MISH else 13), tmp_path / name)


def test_check_of_several_gives_the_worst_exit_code(repository, cli, tmp_path):
    assert cli("check", ".", "--target", "onnxruntime")[0] == 0
    code, said = cli("check", "a.onnx", "edge/b.onnx", "--target", "tensorrt:8.2")
    assert (code, said.splitlines()[-1]) == (1, "1 of 2 models without a known objection.")
    (tmp_path / "bad.onnx").write_text("version https://git-lfs.github.com/spec/v1")
    code, said = cli("check", ".", "--target", "tensorrt:8.2", "--json")
    report = json.loads(said)
    assert code == report["exit_code"] == 2
    assert [(each["source"], each["exit_code"], each.get("verdict")) for each in report["models"]] == [
        ("a.onnx", 0, "as it is"),
        ("bad.onnx", 2, None),
        ("edge/b.onnx", 1, "after repair"),
        ("edge/c d.onnx", 1, "after repair"),
    ]
    assert "git lfs pull" in report["models"][1]["error"]
    assert cli("check", ".", "--target", "tensorr")[1].count("Did you mean") == 1


PER_MODEL = {
    "setup.cfg": "[onnxfix:edge/*]\ntarget = tvm\n[onnxfix]\ntarget = ort:1.10\n[onnxfix: c*.onnx]\ntarget = trt:8.2\n",
    "pyproject.toml": """[tool.onnxfix]\ntarget = "ort:1.10"
        [tool.onnxfix.models]\n"edge/**/*.onnx" = { target = "tvm" }\n"c*.onnx" = { target = "trt:8.2" }""",
}


@pytest.mark.parametrize("file", PER_MODEL)
def test_settings_differ_by_model(file, repository, cli, tmp_path, monkeypatch):
    (tmp_path / file).write_text(PER_MODEL[file])
    monkeypatch.chdir(tmp_path / "edge")
    models = json.loads(cli("check", "..", "--json")[1])["models"]
    assert [each["target"]["name"] for each in models] == ["onnxruntime:1.10", "tvm", "tensorrt:8.2"]
    assert json.loads(cli("b.onnx", "out.onnx", "--json")[1])["target"]["name"] == "tvm"
    models = json.loads(cli("check", "..", "--json", "--target", "generic")[1])["models"]
    assert {each["target"]["name"] for each in models} == {"generic"}


def test_the_repair_that_check_suggests_keeps_its_options(repository, cli):
    said = cli("check", "edge/c d.onnx", "--target", "trt:8.2", "--fix-shape", "x:3,4", "--rename", "y=it's")[1]
    assert cli(*shlex.split(said.partition("To repair and check it: onnxfix ")[2]))[0] == 0
    (output,) = onnx.load("edge/c d.fixed.onnx").graph.output
    assert (output.name, dims(output)) == ("it's", [3, 4])


def test_check_lists_what_would_overflow_in_float16(cli):
    text = "g (float[2,64] x) => (float[2,1] y) { s = Mul(x, x)  m = ReduceMean<axes=[1]>(s)  y = Sqrt(m) }"
    onnx.save(parse(text), "norm.onnx")
    for name, scale in (("mild", 1), ("large", 400)):
        np.save(name, scale * normal(2, 64))
    assert cli("check", "norm.onnx", "--fp16", "--input-data", "mild.npy")[0] == 0
    code, said = cli("check", "norm.onnx", "--fp16", "--input-data", "large.npy", "--json")
    assert code == 1 and json.loads(said)["problems"][0]["why"].startswith("in float16")


def test_a_target_that_must_run_the_model_does_not_end_the_overview(cli, tmp_path, monkeypatch):
    (tmp_path / "half.toml").write_text('computes_in = "float16"')
    monkeypatch.setattr(catalogue, "overview", lambda: ["half.toml", "onnxruntime"])
    onnx.save(parse("g (float[100000,100000] x) => (float[100000,100000] y) { y = Neg(x) }"), "huge.onnx")
    code, said = cli("check", "huge.onnx", "--json")
    assert (code, [each["verdict"] for each in json.loads(said)["targets"]]) == (0, ["not at all", "as it is"])


def test_the_overview_reads_the_model_once(repository, cli, monkeypatch):
    read, without_weights = [], wire.without_weights
    monkeypatch.setattr(wire, "without_weights", lambda file: read.append(file) or without_weights(file))
    surveys = json.loads(cli("check", "edge/b.onnx", "--json")[1])["targets"]
    assert len(read) == 1
    for each in surveys[::4]:
        alone = json.loads(cli("check", "edge/b.onnx", "--json", "--target", each["target"]["name"])[1])
        # The overview tries no advice.
        assert [{**one, "advice": ""} for one in each["problems"]] == [
            {**one, "advice": ""} for one in alone["problems"]
        ]


def test_make(tmp_path):
    for name in ("Makefile", "setup.cfg", "generator.onnx"):
        shutil.copy(ROOT / "models" / name, tmp_path)

    def make(*words):
        environment = {key: value for key, value in os.environ.items() if not key.startswith("MAKE")}
        command = ["make", f"ONNXFIX={sys.executable} -m onnxfix", "FORMS=trt tvm", *words]
        return subprocess.run(
            command, cwd=tmp_path, env=environment | {"PYTHONPATH": str(ROOT)}, capture_output=True
        ).returncode

    assert make("-j4", "check") == 0
    built = sorted(os.listdir(tmp_path))
    assert built == ["Makefile", "generator.onnx", "generator.trt.onnx", "generator.tvm.onnx", "setup.cfg"]
    assert make("--question") == 0
    shutil.copy(EXPORTS / "if_loop_opset17.onnx", tmp_path / "loop.onnx")
    assert make("loop.tvm.onnx") != 0
    assert sorted(os.listdir(tmp_path)) == sorted([*built, "loop.onnx"])
