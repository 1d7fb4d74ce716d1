"""Settings files, and the make workflow of models/."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from helpers import EXPORTS, ROOT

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
    ],
)
def test_a_mistake_in_the_settings_is_an_error(file, text, message, cli, tmp_path):
    (tmp_path / file).write_text(text)
    code, said = cli(MODEL, "out.onnx")
    assert (code, message in said, file in said) == (2, True, True)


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
