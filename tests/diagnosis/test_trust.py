"""What is no fault of the model teaches nothing, and what is learned is true and narrow."""

import json
import shlex
import sys
import tomllib
from pathlib import Path

import onnx
import pytest
from faulty_models import serving
from helpers import assert_same, normal, ops, parse

from onnxfix import UnsupportedError, apply_passes
from onnxfix._diagnosis.quoting import quotable

MODEL = parse("g (float[1,8] x) => (float[1,8] y) { a = Neg(x)  b = Softplus(a)  y = Tanh(b) }")


@pytest.fixture(scope="module")
def command():
    with serving() as command_with:
        yield command_with


@pytest.fixture
def repair(cli, command):
    """Repairs MODEL where `mishap`, a line of Python, may set `faults` or exit. `call` counts from 0."""

    def run(mishap):
        *client, _ = shlex.split(command())
        Path("npu.py").write_text(f"""
import os, sys
with open("calls", "a") as calls:
    call = calls.tell()
    calls.write(".")
faults = ""
{mishap}
os.execv(sys.executable, {client!r} + [faults, *sys.argv[1:]])
""")
        onnx.save(MODEL, "in.onnx")
        npu = shlex.join([sys.executable, "-IS", "npu.py"])
        code, said = cli("in.onnx", "out.onnx", "--runtime-command", npu, "--learn", "t.toml")
        learned = tomllib.loads(Path("t.toml").read_text()) if Path("t.toml").exists() else {}
        assert Path("out.onnx").exists() == (code == 0)
        return code, " ".join(said.split()), [row["ops"] for row in learned.get("restrictions", ())]

    return run


@pytest.mark.parametrize(
    ("mishap", "code", "words"),
    [
        ("if call in (0, 2, 3): sys.exit('Try later')", 0, "8 times in a row"),
        ("if call == 0: sys.exit('Try later')", 0, "8 times in a row"),
        ("if call % 3 != 1: sys.exit('Try later')", 2, "says nothing about the model"),
        ("if call != 1: sys.exit('Try later')", 2, "got right before"),
        ("if call == 0: faults = 'slightly-off'", 2, "did not show again"),
        ("sys.exit('write: No space left on device')", 2, "trouble with its machine"),
    ],
    ids=["a burst", "once", "now and then", "an outage", "wrong once", "a full disk"],
)
def test_trouble_teaches_nothing(mishap, code, words, repair):
    found, said, learned = repair(mishap)
    assert (found, learned) == (code, []) and words in said, said


def test_a_crash_that_comes_and_goes_is_cured_for_good(repair):
    code, said, learned = repair("if call % 5 in (0, 2, 3): faults = 'crashes-on-softplus'")
    assert (code, learned, "Softplus" in ops(onnx.load("out.onnx"))) == (0, ["Softplus"], False), said
    assert_same(MODEL, onnx.load("out.onnx"), normal(1, 8))


def test_float16_is_recognised_although_its_last_bit_is_off(command):
    confirmation = apply_passes(MODEL, runtime_command=command("float16", "last-bit-off")).report["confirmation"]
    assert (confirmation["faults"], "in float16" in confirmation["text"]) == ([], True)


def test_a_fault_of_constant_data_does_not_ban_the_operator(command, tmp_path):
    text = "g (float[2,3] x, int64[2] i) => (float[2,3] y) {{ a = Gather({}, i)  y = Add(a, x) }}"
    learned = tmp_path / "t.toml"
    stored = parse(text.format("table"), table=normal(5, 3))
    apply_passes(stored, runtime_command=command("gather-from-constant"), learn=learned, allow_partial=True)
    assert [row["ops"] for row in tomllib.loads(learned.read_text())["restrictions"]] == ["Gather"]
    assert ops(apply_passes(parse(text.format("x")), learned).model) == ["Gather", "Add"]


def test_a_restriction_spares_the_ordinary_forms_that_work(command, tmp_path):
    """Nothing in the node stands out, and no other form of it is in the model."""
    text = "g (float[{0},3,3] x) => (float[{0}] y) {{ y = Det(x) }}"
    learned = tmp_path / "t.toml"
    with pytest.raises(UnsupportedError):
        apply_passes(parse(text.format("2,2")), runtime_command=command("det-of-rank-four"), learn=learned)
    assert ops(apply_passes(parse(text.format("2")), learned).model) == ["Det"]
    with pytest.raises(UnsupportedError, match="learned"):
        apply_passes(parse(text.format("2,2")), learned)


def test_the_users_node_is_blamed_for_one_that_a_rule_wrote(command, cli):
    model = parse("g (float[1,8] x) => (float[1,8] y) { a = Mish(x)  y = Neg(a) }", 18)
    model.graph.node[0].name = "mish"
    onnx.save(model, "in.onnx")
    Path("t.toml").write_text("max_opset = 17\n")
    flags = ["--target", "t.toml", "--runtime-command", command("crashes-on-softplus"), "--json"]
    (fault,) = json.loads(cli("in.onnx", "out.onnx", *flags)[1])["confirmation"]["faults"]
    assert (fault["what"], fault["nodes"]) == ("Softplus, which onnxfix wrote for Mish", ["mish"])


@pytest.mark.parametrize(
    ("said", "kept"),
    [
        ("/home/ann/npu.py: cannot compile /tmp/a/model.onnx", "...: cannot compile ..."),
        ("cannot open 'C:\\Users\\Ann Lee\\m.onnx' (n/a)", "cannot open '...' (n/a)"),
        (
            'Traceback (most recent call last): File "/a/b.py", line 3, in f raise ValueError(x) ValueError: no Erf',
            "ValueError: no Erf",
        ),
        ("SIGABRT Stack trace: 0: main at /src/a.cc:3", "SIGABRT"),
    ],
)
def test_a_target_file_gets_no_paths_or_stack_traces(said, kept):
    assert quotable(said) == kept
