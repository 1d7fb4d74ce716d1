"""The commands in a Python without the calls that Windows lacks, and that cannot replace an open file."""

import os
import shlex
import subprocess
import sys
import threading
import time
from pathlib import Path

import onnx
import pytest
from helpers import ROOT, assert_close, normal, parse, run

from onnxfix import apply_passes
from onnxfix._runtimes import protocol, transports
from onnxfix._support.isolation import Crashed, isolated, time_limit

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the imitation reads /proc")

IMITATION = """
import contextlib, os, select, signal, subprocess
for module, names in (
    (os, "fork readv pread setsid killpg set_blocking"),
    (select, "poll epoll POLLIN POLLOUT"),
    (signal, "SIGALRM SIGCHLD SIGHUP SIGPIPE alarm setitimer pthread_sigmask"),
):
    for name in names.split():
        delattr(module, name)

def unless_open(move):
    def moved(*paths):
        for descriptor in os.listdir("/proc/self/fd"):
            with contextlib.suppress(FileNotFoundError):
                if os.readlink(f"/proc/self/fd/{descriptor}") in map(os.path.realpath, paths):
                    raise PermissionError(13, "Access is denied")
        move(*paths)
    return moved

os.replace, os.rename = unless_open(os.replace), unless_open(os.rename)
"""
MODEL = parse("g (float[2,80] x) => (float[2,80] y) { a = MatMul(x, w)  y = Softplus(a) }", w=normal(80, 80))
X = normal(2, 80)


@pytest.fixture
def windows(tmp_path, monkeypatch):
    """Runs onnxfix and its children in the imitation. Its `ssh` leads to a Python on this machine that lacks nothing."""
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "in.onnx")
    for folder in ("site", "temporary"):
        Path(folder).mkdir()
    Path("site/sitecustomize.py").write_text(IMITATION)
    Path("site/ssh").write_text('#!/bin/sh\nfor word; do last=$word; done; unset PYTHONPATH; exec sh -c "$last"')
    Path("site/ssh").chmod(0o755)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}/site:{ROOT}")
    monkeypatch.setenv("PATH", f"{tmp_path}/site:{os.environ['PATH']}")
    monkeypatch.setenv("TMPDIR", f"{tmp_path}/temporary")

    def command(words):
        done = subprocess.run([sys.executable, "-m", "onnxfix", *shlex.split(words)], capture_output=True, text=True)
        assert os.listdir("temporary") == []
        return done.returncode, " ".join((done.stdout + done.stderr).split())

    return command


@pytest.mark.parametrize("flags", ["--confirm", f"--runtime-ssh board --runtime-python {shlex.quote(sys.executable)}"])
def test_a_repair_in_place_is_confirmed(flags, windows):
    code, said = windows(f"in.onnx in.onnx --opset 13 --target onnxruntime {flags}")
    assert (code, "built and run" in said) == (0, True), said
    assert onnx.load("in.onnx").opset_import[0].version == 13
    assert_close(run(Path("in.onnx"), X), run(MODEL, X))


def test_a_command_that_crashes_is_shrunk(windows):
    tool = shlex.join(["sh", "-c", 'if grep -q Softplus "$0"; then kill -SEGV $$; fi'])
    code, said = windows(f"shrink in.onnx small.onnx --runtime-command {shlex.quote(tool)}")
    assert (code, "SIGSEGV" in said) == (0, True), said
    assert [node.op_type for node in onnx.load("small.onnx").graph.node] == ["Softplus"]


def test_the_check_keeps_its_time_limit(windows):
    text = """g (float[2] x) => (float[2] y) {
        y = Loop(n, "", x) <body = b (int64 i, bool c, float[2] v) => (bool d, float[2] w) { d = Identity(c)\n w = Neg(v) }> }"""
    onnx.save(parse(text, n=2**62), "in.onnx")
    code, said = windows("in.onnx out.onnx --time-limit 0.3 --no-confirm")
    assert (code, "went past the time limit" in said, Path("out.onnx").exists()) == (3, True, False), said


def test_python_code_that_hangs_is_stopped(monkeypatch):
    def spin():
        with time_limit(0.05):
            while True:
                time.sleep(0.01)

    monkeypatch.delattr(os, "fork")
    before = set(threading.enumerate())
    with pytest.raises(Crashed, match="went past the time limit"):
        isolated(spin)
    assert set(threading.enumerate()) <= before


def test_a_command_keeps_the_backslashes_of_its_paths(monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(os, "sep", "\\")
        words = transports.command_words(r'true C:\npu\run.py "D:\my files\"')
    assert words == ["true", r"C:\npu\run.py", "D:\\my files\\"]


def test_an_access_violation_is_a_crash():
    assert [protocol.crash_name(code) for code in (0xC0000005, 1, -11)] == ["exception 0xC0000005", "", "SIGSEGV"]


def test_a_repair_does_without_onnxsim(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxsim", None)
    model = parse("g (float[2] x) => (float[2] y) { e = Exp(c)\n y = Mul(x, e) }", c=[1.0, 2])
    result = apply_passes(model, no_confirm=True)
    assert result.report["warnings"] == ["Some constants were not folded, as onnxsim is not installed."]
    assert_close(run(result.model, X[0, :2]), run(model, X[0, :2]))
