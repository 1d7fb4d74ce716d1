"""Repaired exports in NVIDIA's real parser and builder, and compiled and run in TVM. Neither needs a GPU."""

import re

import judge
import numpy as np
import onnx
import pytest
import tensorrt_rtx  # noqa: F401 (imported once, before the forks)
import tvm.relax.frontend.onnx
from exports import MANIFEST, inputs_for, right_answers
from helpers import CASES, EXPORTS, assert_close, assert_same, normal, ops, parse, run

from onnxfix import InputError, UnsupportedError, apply_passes

NOT_FOR_TVM = {"if_loop_opset17.onnx", "lstm_opset17.onnx"}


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


@pytest.mark.long
@pytest.mark.parametrize("name", sorted(MANIFEST.keys() - NOT_FOR_TVM))
def test_tvm_computes_the_repaired_export(name):
    result = apply_passes(EXPORTS / name, "tvm", no_verify=True)
    inputs, want = right_answers(name, result.report)
    got = judge.isolated(lambda: judge.tvm_outputs(result.model, inputs), 200)
    assert got is not None
    assert_close(got, want)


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
        apply_passes(model, "tvm", allow_op="SpaceToDepth", confirm=True, no_retry=True)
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


STEP = "body = b (int64 i, bool go, float[2,3] s) => (bool next, float[2,3] t)"
BRANCH = "else_branch = e () => (float[1,2,3] v) { v = Neg(z) }, then_branch = t () => (float[1,2,3] u)"
RTX_FORMS = {
    "loop without a condition": (
        f"""g (float[2,3] x, int64 n) => (float[2,3] y) {{
            y = Loop<{STEP} {{ next = Identity(go)  t = Cos(s) }}>(n, "", x) }}""",
        [normal(2, 3), np.array(3)],
    ),
    "loop without a trip count": (
        f"""g (float[2,3] x, int64 n, bool c) => (float[2,3] y) {{
            y = Loop<{STEP} {{ next = Less(i, n)  t = Cos(s) }}>("", c, x) }}""",
        [normal(2, 3), np.array(3), np.array(True)],
    ),
    "loop with the largest trip count": (
        f"""g (float[2,3] x, int64 n, bool c) => (float[2,3] y) {{
            y = Loop<{STEP} {{ next = Less(i, n)  t = Cos(s) }}>(endless, c, x) }}""",
        [normal(2, 3), np.array(3), np.array(True)],
    ),
    "last state alone, in a branch": (
        f"""g (float[4,2,2] x, float[1,2,3] z, bool c) => (float[1,2,3] y) {{
            y = If<{BRANCH} {{ all, u = GRU<hidden_size = 3>(x, gates, recurrence) }}>(c) }}""",
        [normal(4, 2, 2), normal(1, 2, 3), np.array(True)],
    ),
    "uint8 in a branch": (
        f"""g (uint8[1,2,3] x, float[1,2,3] z, bool c) => (float[1,2,3] y) {{
            y = If<{BRANCH} {{ u = Cast<to = 1>(x) }}>(c) }}""",
        [np.arange(6).reshape(1, 2, 3), normal(1, 2, 3), np.array(True)],
    ),
    "one table of angles for a dynamic batch": (
        """g (float[n,2,3,4] x, float[1,3,2] c, float[1,3,2] s) => (float[n,2,3,4] y) {
            y = RotaryEmbedding(x, c, s) }""",
        [normal(1, 2, 3, 4), normal(1, 3, 2), normal(1, 3, 2, seed=1)],
    ),
    "dynamic channels": (
        "g (float[1,c,3,3] x) => (float[1,1,4,4] y) { y = ConvTranspose(x, kernel) }",
        [normal(1, 2, 3, 3)],
    ),
}


@pytest.mark.parametrize("form", RTX_FORMS)
def test_a_form_that_tensorrt_rtx_refuses_is_rewritten(form):
    text, inputs = RTX_FORMS[form]
    constants = {"gates": normal(1, 9, 2), "recurrence": normal(1, 9, 3), "kernel": normal(2, 1, 2, 2)}
    constants["endless"] = np.array(2**63 - 1)
    model = parse(text, 23 if "Rotary" in text else 17, 10, **{k: v for k, v in constants.items() if k in text})
    repaired = apply_passes(model, "tensorrt:rtx").model
    assert judge.isolated(lambda: judge.rtx_refusal(model, inputs) or "built").startswith(("parse:", "build:"))
    assert judge.isolated(lambda: judge.rtx_refusal(repaired, inputs) or "built") == "built"
    assert_same(model, repaired, *inputs)


def test_a_recurrent_layer_in_a_branch_stays_if_its_sequence_is_read():
    text = f"""g (float[t,2,2] x, float[1,2,3] z, bool c) => (float[1,2,3] y) {{ y = If<{BRANCH} {{
        all, last = GRU<hidden_size = 3>(x, w, r)  top = ReduceMax<axes = [0], keepdims = 0>(all)  u = Add(top, last)
    }}>(c) }}"""
    result = apply_passes(parse(text, w=normal(1, 9, 2), r=normal(1, 9, 3)), "tensorrt:rtx", confirm=True)
    assert "GRU" in ops(result.model)


def test_confirm_gives_the_cause_and_the_sizes_and_does_not_blame_the_missing_gpu():
    model = parse(RTX_FORMS["one table of angles for a dynamic batch"][0], 23, 10)
    with pytest.raises(UnsupportedError, match=r"same\s+batch\s+size") as raised:
        apply_passes(model, "tensorrt:rtx", allow_op="RotaryEmbedding", confirm=True, no_retry=True)
    assert "CUDA" not in str(raised.value)
    assert "--test-shape x:1,2,3,4" in raised.value.report["blockers"][0]["advice"]


@pytest.mark.parametrize(
    "node", ["LayerNormalization(x, three)", "BatchNormalization(x, two, two, two, two)", "Dropout(x)"]
)
def test_tvm_computes_an_operator_with_optional_outputs_in_a_branch(node):
    text = f"g (float[1,2,3] x, float[1,2,3] z, bool c) => (float[1,2,3] y) {{ y = If<{BRANCH} {{ u = {node} }}>(c) }}"
    model, inputs = parse(text, two=[1.0, 2], three=[1.0, 2, 3]), [normal(1, 2, 3), normal(1, 2, 3), np.array(True)]
    repaired = apply_passes(model, "tvm").model
    assert_close(judge.isolated(lambda: judge.tvm_outputs(repaired, inputs)), run(model, *inputs))
