"""Repaired exports in NVIDIA's real parser and builder, and compiled and run in TVM. Neither needs a GPU."""

import json
import re

import judge
import numpy as np
import onnx
import pytest
import tensorrt_rtx  # noqa: F401 (imported once, before the forks)
import tvm.relax.frontend.onnx
from corpus import sample
from helpers import CASES, EXPORTS, assert_close, parse, real_inputs, run

from onnxfix import InputError, UnsupportedError, apply_passes

MANIFEST = json.loads((EXPORTS / "manifest.json").read_text())
NOT_FOR_TVM = {"if_loop_opset17.onnx", "lstm_opset17.onnx"}


def inputs_for(name):
    specs, rng = MANIFEST[name]["cases"][0], np.random.default_rng(0)
    return [sample(specs[info.name], rng) for info in real_inputs(onnx.load(EXPORTS / name))]


@pytest.mark.parametrize("name", MANIFEST)
def test_tensorrt_rtx_builds_the_repaired_export(name):
    model = apply_passes(EXPORTS / name, "tensorrt:rtx", no_verify=True).model
    assert judge.isolated(lambda: judge.rtx_refusal(model, inputs_for(name)) or "built") == "built"


@pytest.mark.parametrize(
    "name", ["unit_opset9.onnx", "pad_to_multiple_opset17.onnx", "if_loop_opset17.onnx", "pads_dynamic_opset19.onnx"]
)
def test_tensorrt_rtx_builds_the_slices_that_replace_pads(name):
    model = apply_passes(EXPORTS / name, "tensorrt", no_verify=True).model
    assert judge.isolated(lambda: judge.rtx_refusal(model, inputs_for(name)) or "built") == "built"


@pytest.mark.parametrize("name", sorted(MANIFEST.keys() - NOT_FOR_TVM))
def test_tvm_computes_the_repaired_export(name):
    model, inputs = apply_passes(EXPORTS / name, "tvm", no_verify=True).model, inputs_for(name)
    got = judge.isolated(lambda: judge.tvm_outputs(model, inputs), 200)
    assert got is not None
    assert_close(got, run(model, *inputs))


@pytest.mark.parametrize(
    ("target", "words"), [("tensorrt:rtx", "built an engine"), ("tvm", "compiled and ran"), ("ort", "loaded and ran")]
)
def test_confirm(target, words, cli):
    code, said = cli(EXPORTS / "classifier_argmax_opset18.onnx", "out.onnx", "--target", target, "--confirm")
    assert (code, words in " ".join(said.split())) == (0, True)


def test_confirm_reports_the_real_error(cli, tmp_path):
    code, said = cli(
        CASES / "unknown_custom_op.onnx",
        "out.onnx",
        "--target",
        "tensorrt:rtx",
        "--confirm",
        "--allow-op",
        op_of("unknown_custom_op"),
    )
    assert (code, "does not parse it" in said, list(tmp_path.iterdir())) == (1, True, [])


def op_of(case):
    return next(node.op_type for node in onnx.load(CASES / f"{case}.onnx").graph.node if node.domain)


def test_confirm_catches_what_tvm_miscomputes():
    model = parse(
        'g (float[1,2,2,2] x) => (float[1,8,1,1] y) { y = SpaceToDepth<blocksize = 2, mode = "CRD">(x) }', 28, 14
    )
    with pytest.raises(UnsupportedError, match="gives other outputs"):
        apply_passes(model, "tvm", allow_op="SpaceToDepth", confirm=True)
    assert apply_passes(model, "tvm", confirm=True).report["confirmation"]["accepted"]


def test_rtx_does_not_confirm_for_classic_tensorrt():
    with pytest.raises(InputError, match="no stand-in"):
        apply_passes(EXPORTS / "resnet18.onnx", "tensorrt:8.2", confirm=True)


def test_the_printed_tvm_call_works(cli):
    said = cli(EXPORTS / "style_matrix.onnx", "out.onnx", "--target", "tvm")[1]
    inputs = inputs_for("style_matrix.onnx")

    def call():
        scope = {"tvm": tvm, "onnx": onnx, "input_0": inputs[0], "input_1": inputs[1]}
        exec(re.sub(r"(?m)^  ", "", said.split("Next:\n")[1]), scope)
        return [value.numpy() for value in scope["outputs"]]

    assert_close(judge.isolated(call), run(EXPORTS / "style_matrix.onnx", *inputs))


def test_a_new_onnxruntime_does_not_confirm_for_an_old_one():
    with pytest.raises(InputError, match=r"needs onnxruntime 1\.1,"):
        apply_passes(EXPORTS / "resnet18.onnx", "onnxruntime:1.1", confirm=True)
