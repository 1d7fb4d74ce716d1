"""TensorRT's data: each restriction's example, and the forms whose cure is to stay what they are."""

import importlib.util
import subprocess
import sys

import numpy as np
import pytest
from helpers import ROOT, assert_same, attributes, nodes, ops

import onnxfix
from onnxfix._files.load import load
from onnxfix._targets import catalogue, examples, families
from onnxfix._targets.objections import problems

FAMILIES = {family.name: family for family in families.all_families()}
CLASSIC = FAMILIES["tensorrt"]
ROWS = {row["id"]: row for name in ("tensorrt", "tensorrt-rtx") for row in FAMILIES[name].restrictions}


def newest_target(row):
    return f"tensorrt:{CLASSIC.within(row['releases'])[-1]}" if "releases" in row else "tensorrt:rtx"


def repaired(text, target):
    example = examples.build(text)
    model = onnxfix.apply_passes(example.model, target).model
    assert_same(example.model, model, *example.inputs.values())
    return model


def test_ids_are_unique():
    assert len(ROWS) == len(CLASSIC.restrictions) + len(FAMILIES["tensorrt-rtx"].restrictions)


@pytest.mark.parametrize("name", ROWS)
def test_an_example_meets_its_restriction(name):
    row = ROWS[name]
    target = catalogue.resolve(newest_target(row))
    model = load(examples.build(row["example"]).model)
    assert any(row["why"] in problem.why for problem in problems(target, model))
    assert row["evidence"] in ("read", "measured on RTX", "read, measured on RTX")
    assert ("source" in row) == row["evidence"].startswith("read")


CURED = """
attention batch-norm-of-mixed-types pow-integer-base
arg-max-last-dynamic arg-max-of-vector average-pool-uneven-pads blocks-of-booleans boolean-constant celu
clip-float16-bounds conv-computed-bias conv-without-kernel-shape cum-sum-computed-axis deconv-3d-pads deconv-auto-pad
deconv-output-shape deform-conv-pads dequantize-two-inputs einsum-capitals einsum-three-inputs equal-booleans
flatten-low-rank gather-negative gather-negative-dynamic gemm-transposed-a gemm-without-bias global-lp-pool-odd
grid-sample-mode-names log-sum-exp-overflow loop-counter-rank loop-sizes-from-state lrn-window lstm-input-forget
matmul-vector-times-batch neg-abs-integers pad-negative pad-value-type pool-window-in-padding pow-integers
quantize-default-axis recurrent-unlike-directions resize-10-shrinking resize-inexact-scales resize-nearest-sizes-7.1
resize-tf-half-pixel reverse-sequence-dynamic roi-align-default scan-negative-axes scan-without-state sign-integers
slice-skipped-axes squeeze-without-axes stft-computed tensor-scatter-circular top-k-smallest trilu-by-multiplying
trilu-default upsample-linear deconv-dilated slice-int32-without-steps softmax-of-vector
"""


@pytest.mark.parametrize("name", CURED.split())
def test_a_rewrite_cures_the_example(name):
    repaired(ROWS[name]["example"], newest_target(ROWS[name]))


@pytest.mark.parametrize(
    ("name", "op", "wanted"),
    [
        ("trilu-default", "Trilu", {"upper": 1}),
        ("grid-sample-mode-names", "GridSample", {"mode": None}),
        ("roi-align-default", "RoiAlign", {"sampling_ratio": 0}),
        ("einsum-capitals", "Einsum", {"equation": b"ba,ac->bc"}),
        ("conv-without-kernel-shape", "Conv", {"kernel_shape": [3, 3]}),
        ("scan-negative-axes", "Scan", {"scan_input_axes": [1]}),
        ("lstm-input-forget", "LSTM", {"input_forget": None}),
        ("loop-counter-rank", "Loop", {}),
    ],
)
def test_a_node_that_only_needs_another_spelling_stays(name, op, wanted):
    model = onnxfix.apply_passes(examples.build(ROWS[name]["example"]).model, newest_target(ROWS[name])).model
    (node,) = [node for node in nodes(model) if node.op_type == op]
    assert {key: attributes(node).get(key) for key in wanted} == wanted


def test_a_mask_for_tensorrt_7_is_no_boolean_constant():
    model = repaired("opset 14 (float[3,3] x) => (y) { y = Trilu<upper=1>(x) }", "jetpack:4.5")
    assert all(tensor.data_type != tensor.BOOL for tensor in model.graph.initializer)


def test_a_mask_of_infinities_keeps_its_zeros():
    text = "opset 14 (float[2,2] x) => (y) <int64 k = {1}> { y = Trilu<upper=1>(x, k) }"
    model = repaired(text, "jetpack:6.2")
    assert "Trilu" not in ops(model)
    assert_same(examples.build(text).model, model, np.full((2, 2), -np.inf, np.float32))


LINEAR = 'opset 11 (float[1,1,3,3] x) => (y) <float[0] e = {}, float[4] s = {1,1,2,2}> { y = Resize<mode="linear">(x, e, s) }'  # fmt: skip


@pytest.mark.parametrize(
    ("text", "target", "op"),
    [
        (LINEAR, "jetpack:4.5", "Resize"),
        (LINEAR, "tensorrt:7.2", "Resize"),
        (ROWS["einsum-irregular"]["example"], "tensorrt:10.1", "Einsum"),
        (ROWS["top-k-smallest"]["example"].replace("largest", "sorted"), "jetpack:6.2", "TopK"),
        (ROWS["deconv-output-shape"]["example"].replace("[8,8]", "[7,7]"), "tensorrt", "ConvTranspose"),
        (
            ROWS["stft-computed"]["example"].replace(", float[4] w) => (y) <", ") => (y) <float[4] w, "),
            "jetpack:7.0",
            "STFT",
        ),
    ],
)
def test_what_the_parser_takes_is_left_alone(text, target, op):
    example = examples.build(text).model
    (node,) = onnxfix.apply_passes(example, target).model.graph.node
    assert (node.op_type, attributes(node)) == (op, attributes(example.graph.node[0]))


@pytest.mark.parametrize(
    ("name", "target"),
    [("loop-condition", "jetpack:4.5"), ("loop-scan-length", "jetpack:6.2"), ("if-shapes", "jetpack:5.1")],
)
def test_what_no_rewrite_cures_is_refused(name, target):
    with pytest.raises(onnxfix.UnsupportedError, match=ROWS[name]["why"]):
        onnxfix.apply_passes(examples.build(ROWS[name]["example"]).model, target)


@pytest.mark.parametrize(
    ("target", "has_flag"), [("jetpack:4.6.1", True), ("tensorrt:11.0", False), ("trt-rtx", False)]
)
def test_the_command_asks_for_int8_where_there_is_such_a_flag(target, has_flag):
    example = examples.build(ROWS["quantize-zero-point"]["example"].replace("z = {3}", "z = {0}"))
    assert ("--int8" in str(onnxfix.apply_passes(example.model, target))) == has_flag


@pytest.mark.parametrize("name", ["tensorrt:rtx", "trt:rtx", "tensorrt-rtx", "trt-rtx"])
def test_rtx_is_a_family_of_its_own(name):
    assert catalogue.resolve(name).name == "tensorrt:rtx"
    assert "rtx" not in CLASSIC.releases
    assert FAMILIES["tensorrt-rtx"].extends.removeprefix("tensorrt:") in list(CLASSIC.releases)[:-1]


@pytest.mark.skipif(not importlib.util.find_spec("tensorrt_rtx"), reason="TensorRT-RTX is not installed")
def test_tensorrt_rtx_agrees_with_the_examples_of_control_flow():
    tool = ROOT / "tools" / "tensorrt_examples.py"
    done = subprocess.run([sys.executable, tool, "scan-", "loop-state"], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout
    assert "0 of 4 restrictions" in done.stdout
