"""Naming a target, writing one, `onnxfix check`, and what the classic TensorRT releases get."""

import json

import numpy as np
import onnx
import pytest
import tensorrt_lint
from helpers import EXPORTS, assert_close, assert_same, attributes, entry, nodes, normal, ops, opset_of, parse, run

from onnxfix import InputError, UnsupportedError, apply_passes
from onnxfix._files.load import load
from onnxfix._targets import catalogue
from onnxfix._targets.objections import problems

RELU = "g (float[2,3] x) => (float[2,3] y) { y = Relu(x) }"


@pytest.mark.parametrize(
    ("typed", "title", "noted"),
    [
        ("TRT:8.6.1.6", "TensorRT 8.6", False),
        ("tensorrt:8.3", "TensorRT 8.2", True),
        ("tensorrt:9", "TensorRT 8.6", True),
        ("tensorrt:10.2", "TensorRT 10.1", True),
        ("tensorrt:10.4", "TensorRT 10.4", False),
        ("RKNN:RK3566", "RKNN-Toolkit2 2.5 rk3566", False),
        ("tensorrt:RTX", "TensorRT-RTX 1.7", False),
        ("JetPack:4.6", "JetPack 4.6 (TensorRT 8.0)", False),
        ("jetpack:4.6.3", "JetPack 4.6.1 (TensorRT 8.2)", False),
        ("jetpack:5.0.2", "JetPack 5.0 (TensorRT 8.4)", False),
        ("jetpack:4.2", "JetPack 4.2 (TensorRT 5.1)", True),
        ("ort:1.10.0", "onnxruntime 1.10", False),
    ],
)
def test_naming_a_target(typed, title, noted):
    target = catalogue.resolve(typed)
    assert (target.title, bool(target.notes)) == (title, noted)


@pytest.mark.parametrize("name", catalogue.names())
def test_every_target_takes_a_plain_model(name):
    result = apply_passes(parse(RELU, 21, 10), name, no_verify=True).model
    target = catalogue.resolve(name)
    assert opset_of(result) == min(21, target.max_opset)
    assert result.ir_version <= (target.max_ir_version or 10)


MANIFEST = json.loads((EXPORTS / "manifest.json").read_text())


@pytest.mark.parametrize("release", ["7.0", "8.2", "8.6"])
@pytest.mark.parametrize("name", MANIFEST)
def test_exports_pass_an_independent_lint(name, release):
    result = apply_passes(EXPORTS / name, f"tensorrt:{release}")
    assert result.report["check"]["verdict"] == "passed"
    assert not [warning for warning in result.report["warnings"] if "undone" in warning]
    onnx.checker.check_model(result.model, full_check=True)
    assert list(tensorrt_lint.objections(result.model, release)) == []


def test_a_named_release_gets_only_what_it_needs():
    assert "LayerNormalization" in ops(apply_passes(EXPORTS / "vit_opset20.onnx", "tensorrt:8.6").model)
    assert {"LayerNormalization", "Gelu"} <= set(ops(apply_passes(EXPORTS / "vit_opset20.onnx", "tensorrt:10.3").model))
    old = apply_passes(EXPORTS / "vit_opset20.onnx", "tensorrt:8.2")
    assert "LayerNormalization" not in ops(old.model)


def test_the_summary_is_exact_about_evidence():
    said = " ".join(str(apply_passes(EXPORTS / "unit_opset9.onnx", "tensorrt")).split())
    assert "No known objection" in said and "not measured" in said and "tested" not in said
    assert "The oldest release without one is 7.1" in said


@pytest.mark.parametrize("path", sorted(EXPORTS.glob("*.onnx"))[::4], ids=lambda path: path.stem)
def test_the_oldest_release_is_the_one_that_all_restrictions_give(path):
    result = apply_passes(path, "tensorrt", no_verify=True)
    model = load(result.model)
    releases = catalogue.releases("tensorrt")
    objecting = [name for name in releases if any(problems(catalogue.resolve(f"tensorrt:{name}"), model))]
    assert result.report["target"]["oldest_release"] == releases[releases.index(objecting[-1]) + 1]


def test_forms_that_a_release_miscomputes_are_rewritten():
    shape = apply_passes(parse("g (float[n,m,k] x) => (int64[2] y) { y = Shape<start = 1>(x) }"), "tensorrt:8.6").model
    assert [attributes(node) for node in nodes(shape) if node.op_type == "Shape"] == [{}]
    text = "g (float[1,2,4,4] x) => (float[1,2,4,4] y) { y = InstanceNormalization(x, s, s) }"
    norm = apply_passes(model := parse(text, 9, 4, s=[1.0, 2]), "tensorrt:7.0").model
    assert attributes(norm.graph.node[-1])["epsilon"] >= 1e-4
    assert_same(model, norm, normal(1, 2, 4, 4) / 300)


def test_uint8_arithmetic_still_wraps_in_a_wider_type():
    model = parse("g (uint8[4] a, uint8[4] b) => (uint8[4] y) { s = Add(a, b)\n y = Div(s, two) }", two=np.uint8(2))
    a, b = np.uint8([200, 255, 3, 0]), np.uint8([100, 255, 4, 0])
    old, new = apply_passes(model, "tensorrt:8.2"), apply_passes(model, "tensorrt:8.6")
    assert run(old.model, a, b)[0].tolist() == run(new.model, a, b)[0].tolist() == [22, 127, 3, 0]
    assert "The input 'a' is now int32 instead of uint8" in old.report["warnings"][0]
    assert new.report["after"]["inputs"][0]["type"] == "uint8"
    with pytest.raises(UnsupportedError, match="no uint8 inputs"):
        apply_passes(model, "tensorrt:8.2", keep_io=True)


def test_narrowing_is_announced():
    model = parse("g (double[2] x) => (double[2] y) { y = Mul(x, k) }", 11, 6, k=np.array(1 / 3))
    for target in ("tensorrt:7.0", "tensorrt:8.2"):
        assert "The input 'x' is now float32 instead of float64" in apply_passes(model, target).report["warnings"][0]


def test_token_ids_become_int32_for_tensorrt_6():
    model = parse(
        "g (int64[1,4] ids) => (float[3,1,4] y) { y = Gather<axis = 1>(table, ids) }", 9, 4, table=normal(3, 5)
    )
    result = apply_passes(model, "tensorrt:6.0")
    assert result.report["after"]["inputs"][0]["type"] == "int32"
    assert_same(model, result.model, np.array([[0, 4, 2, 1]]))


def test_quantization_pairs_survive_and_asymmetric_ones_are_refused():
    before, after = (
        onnx.load(EXPORTS / "qdq_int8_opset17.onnx"),
        apply_passes(EXPORTS / "qdq_int8_opset17.onnx", "tensorrt").model,
    )
    assert ops(after).count("QuantizeLinear") == ops(before).count("QuantizeLinear")
    assert onnx.TensorProto.INT32 not in {tensor.data_type for tensor in after.graph.initializer}
    text = "g (float[2] x) => (float[2] y) { q = QuantizeLinear(x, s, z)\n y = DequantizeLinear(q, s, z) }"
    with pytest.raises(UnsupportedError, match=r"(?s)needs a zero point of 0.*--dequantize"):
        apply_passes(parse(text, s=0.1, z=np.int8(3)), "tensorrt")


BLOCKED = """g (float[2,3,3] x) => (float[2] d, int64[3,?] i, float[2,3,3] y) {
    [det] d = Det(x)\n [first] i = NonZero(x)\n [soft] h = Mish(x)\n [softer] y = Mish(h) }"""


def test_every_blocker_is_listed_and_no_file_is_written(cli, tmp_path):
    onnx.save(parse(BLOCKED, 18), tmp_path / "in.onnx")
    code, said = cli("in.onnx", "out.onnx", "--target", "tensorrt:8.2", "--report", "r.json")
    assert (code, (tmp_path / "out.onnx").exists()) == (1, False)
    assert all(
        part in " ".join(said.split()) for part in ("Det:", "At: det", "NonZero:", "At: first", "outside the model")
    )
    report = json.loads((tmp_path / "r.json").read_text())
    assert (report["status"], [blocker["node"] for blocker in report["blockers"]]) == ("refused", ["det", "first"])


def test_the_advised_fix_shape_works(cli):
    code, said = cli(EXPORTS / "lstm_opset17.onnx", "out.onnx", "--target", "tvm")
    flag = said.split("pass --fix-shape ")[1].split(", with")[0]
    assert (code, cli(EXPORTS / "lstm_opset17.onnx", "out.onnx", "--target", "tvm", "--fix-shape", flag)[0]) == (1, 0)


def test_check_groups_by_cause_and_marks_what_is_repairable(cli, tmp_path):
    onnx.save(parse(BLOCKED, 18), tmp_path / "in.onnx")
    code, said = cli("check", "in.onnx", "--target", "tensorrt:8.2")
    assert code == 1 and "[not repairable] Det" in said and "[repairable] Mish" in said and "At: soft, softer" in said
    problems = json.loads(cli("check", "in.onnx", "--target", "tensorrt:8.2", "--json")[1])["problems"]
    assert {p["node"]: p["repairable"] for p in problems} == {
        "det": False,
        "first": False,
        "file": True,
        "soft": True,
        "softer": True,
    }
    assert [path.name for path in tmp_path.iterdir()] == ["in.onnx"]


def test_check_without_a_target_prints_a_table(cli):
    code, said = cli("check", EXPORTS / "if_loop_opset17.onnx")
    rows = {line.split()[0]: line for line in said.splitlines()}
    assert code == 0
    assert (
        "not at all" in rows["tvm"]
        and "after repair" in rows["tensorrt:8.0"]
        and "as it is" in rows["onnxruntime:1.32"]
    )


def test_check_reports_an_invalid_file_and_passes_its_repair(cli):
    code, said = cli("check", EXPORTS / "encoder_opset11.onnx", "--target", "onnxruntime")
    assert (code, "faulty as saved" in said) == (1, True)
    cli(EXPORTS / "encoder_opset11.onnx", "out.onnx", "--target", "onnxruntime")
    assert cli("check", "out.onnx", "--target", "onnxruntime")[0] == 0


NPU = """format = 1
name = "Acme NPU"
extends = "onnxruntime:1.16"
max_opset = 13
remove_operators = ["Softmax", "LeakyRelu"]

[[restrictions]]
ops = "Pad"
is_not = { mode = "constant" }
why = "pads only with a constant"
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_users_target_file(encoding, tmp_path):
    (tmp_path / "npu.toml").write_text(NPU, encoding, newline="\r\n")
    text = 'g (float[2,3] x) => (float[2,5] y) { p = Pad<mode = "edge">(x, pads)\n r = LeakyRelu(p)\n y = Softmax(r) }'
    model = parse(text, pads=[0, 1, 0, 1])
    result = apply_passes(model, tmp_path / "npu.toml")
    assert not {"Pad", "Softmax", "LeakyRelu"} & set(ops(result.model))
    assert (opset_of(result.model), result.report["target"]["title"]) == (13, "Acme NPU")
    assert_close(run(result.model, normal(2, 3)), run(model, normal(2, 3)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_opsett = 3", "Did you mean 'max_opset'"),
        ('max_opset = "13"', "whole number"),
        ("max_opset = 3", "from 7"),
        ('remove_operators = "Softmx"', "Did you mean 'Softmax'"),
        ('extends = "npu.toml"', "extends itself"),
        ("format = 2", "Upgrade onnxfix"),
        ("max_opset 13", "not valid TOML"),
        ('[[restrictions]]\nops = "Pad"\nwhy = "no"\nis = { mod = "edge" }', "Did you mean 'mode'"),
    ],
)
def test_mistakes_in_a_target_file(text, message, tmp_path):
    (tmp_path / "npu.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        apply_passes(parse(RELU), tmp_path / "npu.toml")


def test_a_placeholder_name_does_not_tie_sizes_together_in_tensorrt():
    model = parse('g (float["?","?",n] x) => (float["?","?",n] y) { y = Relu(x) }')
    assert apply_passes(model, "tensorrt").report["after"]["inputs"][0]["shape"] == [None, None, "n"]


def test_an_unknown_operator_in_the_standard_domain_is_not_valid_onnx():
    with pytest.raises(UnsupportedError, match="--allow-op Rellu"):
        apply_passes(parse(RELU.replace("Relu", "Rellu")))


def test_a_large_int64_constant_is_refused_where_it_would_be_clamped():
    model = parse("g (int64[2] x) => (int64[2] y) { y = Mul(x, k) }", k=2**40)
    with pytest.raises(UnsupportedError, match="clamps int64"):
        apply_passes(model, "tensorrt:8.6")
    assert ops(apply_passes(model, "tensorrt:10.3").model) == ["Mul"]


def test_the_best_effort_still_repairs_the_rest():
    result = apply_passes(parse(BLOCKED, 18), "tensorrt:8.2", allow_partial=True)
    assert (opset_of(result.model), "Mish" in ops(result.model)) == (13, False)
    assert [blocker["node"] for blocker in result.report["blockers"]] == ["det", "first"]
    assert result.report["check"]["verdict"] == "passed"


def test_a_last_state_alone_in_a_loop_is_rewritten_for_rtx():
    """TensorRT-RTX does not finish building the original, so this cannot be shown there in a quick test."""
    text = """g (float[t,1,2] x, float[1,1,3] z, int64 n, bool c) => (float[1,1,3] y) {
        y = Loop<body = b (int64 i, bool go, float[1,1,3] s) => (bool next, float[1,1,3] u) {
            next = Identity(c)  all, u = GRU<hidden_size = 3>(x, w, r, "", "", s) }>(n, "", z) }"""
    model = parse(text, w=normal(1, 9, 2), r=normal(1, 9, 3))
    result = apply_passes(model, "tensorrt:rtx")
    assert entry(result, "recurrent-sequence-read")["check"]["verdict"] == "passed"
    assert_same(model, result.model, normal(4, 1, 2), normal(1, 1, 3), np.array(3), np.array(True))


def test_a_layer_that_is_written_out_gets_no_other_rewrite_first():
    text = "g (float[4,1,2] x) => (float[1,1,3] y) { all, y = GRU<hidden_size = 3>(x, w, r) }"
    result = apply_passes(parse(text, w=normal(1, 9, 2), r=normal(1, 9, 3)), "tvm")
    assert entry(result, "unroll-recurrent")["check"]["verdict"] == "passed"
    assert "ReduceSum" not in ops(result.model)


def test_a_quoted_format_does_not_call_for_an_upgrade(tmp_path):
    (tmp_path / "npu.toml").write_text('format = "1"\nmax_opset = 17')
    with pytest.raises(InputError, match="without quotes"):
        catalogue.resolve(tmp_path / "npu.toml")
