"""A runtime that is at hand is asked by default, and otherwise the summary says how to ask it."""

import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import onnx
import pytest
from helpers import parse

from onnxfix import apply_passes
from onnxfix._runtimes import at_hand
from onnxfix._targets import catalogue

MODEL = parse("g (float[1,4] x) => (float[1,4] y) { y = Tanh(x) }", 13, 7)
INSTALLED = "onnxruntime:" + ".".join(version("onnxruntime").split(".")[:2])


@pytest.fixture
def repair(cli, monkeypatch):
    monkeypatch.delenv("ONNXFIX_NO_CONFIRM")
    onnx.save(MODEL, "in.onnx")
    return lambda *flags: cli("in.onnx", "out.onnx", *flags)


def test_a_runtime_at_hand_is_asked_unless_the_user_says_no(repair):
    assert json.loads(repair("--target", INSTALLED, "--json")[1])["confirmation"]["ran"]
    for flags in (["--target", INSTALLED, "--no-confirm"], []):
        report = json.loads(repair(*flags, "--json")[1])
        assert (report["confirmation"], report["unconfirmed"]) == (None, None)


@pytest.mark.parametrize(
    ("flags", "more"),
    [
        ("--target onnxruntime:1.10", "--runtime-python PATH"),
        ("--target jetpack:4.6", "--runtime-ssh USER@HOST"),
        (f"--target {INSTALLED} --no-verify", "--confirm"),
    ],
)
def test_the_summary_ends_with_the_line_that_would_confirm(flags, more, repair):
    code, said = repair(*flags.split())
    assert code == 0 and said.endswith(f"onnxfix in.onnx out.onnx {flags} {more}\n")


def test_python_is_told_the_keyword(repair):
    assert str(apply_passes(MODEL, "jetpack:4.6")).endswith("add runtime_ssh='USER@HOST'.")


@pytest.mark.parametrize(
    ("source", "why"),
    [
        ("raise ImportError('libGL is missing')", "libGL is missing"),
        ("__version__ = '5.1.0'", "Not even a one-node model runs"),
        ("__version__ = '3.4.0'", "not the release of"),
    ],
)
def test_the_offline_verdict_stands_if_the_runtime_cannot_start(source, why, repair, monkeypatch, tmp_path):
    Path("cv2.py").write_text(source)
    monkeypatch.delitem(sys.modules, "cv2", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    code, said = repair("--target", "opencv")
    said = " ".join(said.split())
    assert (code, "Not confirmed" in said, why in said, Path("out.onnx").exists()) == (0, True, True, True)


def test_no_confirm_clashes_with_flags_and_overrides_settings(repair):
    assert [repair("--no-confirm", *flags)[0] for flags in (["--confirm"], ["--learn", "t.toml"])] == [2, 2]
    for setting, flag in (("confirm", "--no-confirm"), ("no-confirm", "--confirm")):
        Path("setup.cfg").write_text(f"[onnxfix]\n{setting} = true\n")
        assert bool(json.loads(repair(flag, "--json")[1])["confirmation"]) == (flag == "--confirm")


def test_deciding_imports_no_runtime():
    program = (
        "import sys; from onnxfix._runtimes import at_hand; from onnxfix._targets.catalogue import resolve; "
        "[at_hand.is_at_hand(resolve(name)) for name in at_hand.PACKAGES]; "
        "sys.exit(any(each.module in sys.modules for each in at_hand.PACKAGES.values()))"
    )
    assert subprocess.call([sys.executable, "-c", program]) == 0


@pytest.mark.parametrize("name", at_hand.PACKAGES)
def test_a_plain_target_means_the_release_of_its_data(name):
    target = catalogue.resolve(name)
    assert at_hand.PACKAGES[name].release in f"{target.title} {target.evidence}".split()
