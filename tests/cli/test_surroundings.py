"""Full disks, linked folders, and inputs that are much larger than usual."""

import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from helpers import ROOT, normal, parse

from onnxfix._commands import check
from onnxfix._evaluate.evaluator import Evaluator
from onnxfix._explain.log import Log
from onnxfix._runtimes import protocol

MODEL = parse("g (float[2,8] x) => (float[2,8] y) { y = MatMul(x, w) }", w=normal(8, 8))


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="no device is always full")
@pytest.mark.parametrize(("words", "code"), [("in.onnx out.onnx --no-confirm", 0), ("targets", 2)])
def test_a_full_log_fails_only_a_command_whose_answer_it_is(words, code, tmp_path):
    onnx.save(MODEL, tmp_path / "in.onnx")
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with open("/dev/full", "w") as log:
        command = [sys.executable, "-m", "onnxfix", *words.split()]
        assert subprocess.call(command, stdout=log, stderr=log, cwd=tmp_path, env=environment) == code
    assert (tmp_path / "out.onnx").exists() == (code == 0)


def test_a_full_temporary_folder_is_exit_2(cli, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(protocol, "save_values", fail)
    onnx.save(MODEL, "in.onnx")
    code, said = cli("in.onnx", "out.onnx", "--runtime-command", "true")
    assert (code, "No space left" in said, Path("out.onnx").exists()) == (2, True, False)


def test_check_follows_a_linked_folder_once(cli):
    for folder in ("models", "store"):
        Path(folder).mkdir()
        onnx.save(MODEL, f"{folder}/m.onnx")
    Path("models/linked").symlink_to("../store")
    Path("store/back").symlink_to("../models")
    report = json.loads(cli("check", "models", "--target", "onnxruntime", "--json")[1])
    assert [each["source"] for each in report["models"]] == ["models/linked/m.onnx", "models/m.onnx"]


def test_the_overview_does_not_run_a_large_model_and_says_so(cli, monkeypatch):
    monkeypatch.setattr(check, "_OVERVIEW_RUN_BYTES", 100)
    monkeypatch.delattr(Evaluator, "run")
    onnx.save(MODEL, "in.onnx")
    code, said = cli("check", "in.onnx")
    assert (code, "float16 not measured" in said) == (0, True)


def test_lines_that_differ_in_a_hexadecimal_number_are_repeats():
    lines = [f"Skipping tactic {index * 0x9E3779B97F4A7C15:#x} due to exception" for index in range(2000)]
    log = Log("\n".join([*lines, "[E] No importer registered for op: GridSample"]))
    assert log.text.count("Skipping") < 30 and "GridSample" in log.text
