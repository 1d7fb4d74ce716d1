"""Files that are invalid as saved."""

import importlib
import json

import numpy as np
import onnx
import pytest
from helpers import CASES, EXPORTS, assert_close, dims, entry, names, normal, ops, opset_of, parse, run
from onnx import helper

from onnxfix import InputError, UnsupportedError, VerificationError, apply_passes

X = normal(2, 3)
CASE_LIST = [case for case in json.loads((CASES / "cases.json").read_text()) if not case.get("only_in_corpus")]


def arrays(path, prefix):
    with np.load(path) as data:
        return [data[key] for key in data.files if key.startswith(prefix)]


@pytest.mark.parametrize("case", CASE_LIST, ids=lambda case: case["name"])
def test_cases_modelled_on_public_reports(case, cli, tmp_path):
    opset = ["--opset", case["opset"]] if case["opset"] else []
    flags = case.get("flags", [])
    code, said = cli(CASES / f"{case['name']}.onnx", "out.onnx", "--target", case["target"], *opset, *flags)
    if case["expect"] == "refused":
        assert code in (1, 2) and not (tmp_path / "out.onnx").exists()
        assert "--allow-op" in said or "model.onnx.data is missing" in said
        return
    assert code == 0, said
    result, reference = onnx.load(tmp_path / "out.onnx"), CASES / f"{case['name']}.npz"
    onnx.checker.check_model(result, full_check=True)
    assert not set(ops(result)) & set(case["absent_ops"])
    assert_close(run(result, *arrays(reference, "in")), arrays(reference, "out"))


@pytest.mark.parametrize("name", ["encoder_opset11", "unit_opset11", "duplicate_name_opset20"])
def test_invalid_exports_match_pytorch(name):
    reference = EXPORTS / f"{name}.reference.npz"
    result = apply_passes(EXPORTS / f"{name}.onnx")
    assert_close(run(result.model, *arrays(reference, "in")), arrays(reference, "out"))
    assert entry(result, "repair")["check"]["verdict"] == "unchecked"
    checked = apply_passes(EXPORTS / f"{name}.onnx", input_data=reference, expected=reference)
    assert entry(checked, "repair")["check"]["verdict"] == "passed"


def test_expected_outputs_that_differ_fail():
    reference = EXPORTS / "encoder_opset11.reference.npz"
    with pytest.raises(VerificationError, match="--expected"):
        apply_passes(
            EXPORTS / "encoder_opset11.onnx", input_data=reference, expected={"40": arrays(reference, "out")[0] * 1.01}
        )


def in_a_branch(body, result):
    other = "e () => (float[2,3] other) { other = Identity(x) }"
    return f"yes = Equal(flag, flag)\n y = If(yes) <then_branch = t () => ({result} r) {{ {body} }}, else_branch = {other}>"


REPAIRS = {
    "unsorted": ("r = Neg(t)\n t = Abs(x)", 17, {}, -abs(X)),
    "duplicate tensor": ("r = Abs(x)\n u = Neg(r)\n r = Add(u, x)", 17, {}, X - abs(X)),
    "overwritten input": ("x = Abs(x)\n r = Neg(x)", 17, {}, -abs(X)),
    "duplicate node": ("[n] t = Abs(x)\n [n] r = Neg(t)", 17, {}, -abs(X)),
    "older form": ("m = ReduceMax<axes = [1]>(x)\n r = Sub(x, m)", 18, {}, X - X.max(1, keepdims=True)),
    "newer form": ("m = ReduceSum(x, axes)\n r = Sub(x, m)", 11, {"axes": [0]}, X - X.sum(0)),
    "newer operator": ("r = HardSwish(x)", 11, {}, X * np.clip(X / 6 + 0.5, 0, 1)),
    "removed operator": ("r = Upsample(x, s)", 13, {"s": [1.0, 1]}, X),
    "operand given twice": ("m = ReduceSum<axes = [0]>(x, axes)\n r = Sub(x, m)", 13, {"axes": [0]}, X - X.sum(0)),
    "int for float": ("r = LeakyRelu<alpha = 2>(x)", 17, {}, np.where(X < 0, 2 * X, X)),
    "float for int": ("r = Softmax<axis = 0.0>(x)", 17, {}, np.exp(X) / np.exp(X).sum(0)),
    "number for list": ("m = ReduceMax<axes = 1>(x)\n r = Sub(x, m)", 17, {}, X - X.max(1, keepdims=True)),
    "int operand": ("r = Mul(x, two)", 17, {"two": 2}, 2 * X),
    "float64 operand": ("r = Mul(x, half)", 17, {"half": np.array(0.5)}, X / 2),
    "bool into CumSum": (
        "b = Greater(x, zero)\n c = CumSum(b, one)\n r = Mul(x, c)",
        17,
        {"zero": 0.0, "one": 1},
        X * np.cumsum(X > 0, 1),
    ),
    "int32 shape": ("r = Reshape(x, shape)", 17, {"shape": np.int32([2, 3])}, X),
    "trailing empty input": ('r = Clip(x, zero, "", "")', 17, {"zero": 0.0}, np.maximum(X, 0)),
    "empty required input": ('r = Resize(x, "", s)', 11, {"s": [1.0, 1]}, X),
}


@pytest.mark.parametrize("nested", [False, True], ids=["main graph", "subgraph"])
@pytest.mark.parametrize("fault", REPAIRS)
def test_repair(fault, nested):
    body, opset, constants, want = REPAIRS[fault]
    if nested:
        text = f"g (float[2,3] x, int64 flag) => (float[2,3] y) {{ {in_a_branch(body, 'float[2,3]')} }}"
    else:
        text = f"g (float[2,3] x, int64 flag) => (float[2,3] r) {{ {body} }}"
    result = apply_passes(parse(text, opset, **constants))
    onnx.checker.check_model(result.model, full_check=True)
    assert_close(run(result.model, X, 1), [want.astype(np.float32)])
    assert entry(result, "repair")["check"]["verdict"] == "unchecked"
    assert opset_of(result.model) == opset


@pytest.mark.parametrize(
    ("declared", "shape"),
    [("float[9,9]", ["n", 3]), ("float[6]", ["n", 3]), ("int64[n,3]", ["n", 3]), ("float[1,3]", ["n", 3])],
)
def test_stale_output_declarations(declared, shape):
    result = apply_passes(parse(f"g (float[n,3] x) => ({declared} y) <float[7] t> {{ t = Abs(x)\n y = Neg(t) }}")).model
    assert (dims(result.graph.output[0]), result.graph.output[0].type.tensor_type.elem_type) == (shape, 1)
    assert not result.graph.value_info


def test_a_stale_value_info_does_not_freeze_a_dynamic_size():
    result = apply_passes(parse("g (float[n,3] x) => (int64[2] y) <float[1,3] t> { t = Abs(x)\n y = Shape(t) }")).model
    assert_close(run(result, normal(5, 3)), [np.array([5, 3])])


def test_each_minus_one_gets_its_own_name():
    result = apply_passes(parse("g (float[-1,-1] x) => (float[-1,-1] y) { y = Neg(x) }")).model
    assert dims(result.graph.input[0]) == ["x_dim0", "x_dim1"]


@pytest.mark.parametrize(("opset", "ir"), [(99, 8), (17, 99), (17, 0), (0, 8)])
def test_stamps(opset, ir):
    result = apply_passes(parse("g (float[2,3] x) => (float[2,3] y) { y = HardSwish(x) }", opset, ir), "onnxruntime")
    assert (opset_of(result.model), result.model.ir_version) == (17, 8)


def test_a_missing_domain_import():
    result = apply_passes(parse("g (float[2,3] x) => (float[2,3] y) { y = com.microsoft.Gelu(x) }")).model
    assert [(entry.domain, entry.version) for entry in result.opset_import] == [("", 17), ("com.microsoft", 1)]


def test_float16_leftovers():
    text = """g (float16[2,3] x, bool[3] keep) => (float16[2,3] y) {
        mask = Cast<to = 1>(keep)\n wide = Unsqueeze(mask, zero)\n kept = Mul(x, wide)\n y = Add(kept, bias) }"""
    result = apply_passes(parse(text, zero=[0], bias=0.5)).model
    assert result.graph.output[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT16
    assert_close(run(result, X, [1, 0, 1]), [(X * [1, 0, 1] + 0.5).astype(np.float16)])


def test_a_prelu_slope_is_aligned_with_the_channels_only_if_it_does_not_fit_the_width():
    slope = np.float32([0.1, 0.2, 0.3])
    for width, aligned in ((5, slope[:, None, None]), (3, slope)):
        model = parse(f"g (float[1,3,4,{width}] x) => (float[1,3,4,{width}] y) {{ y = PRelu(x, s) }}", s=slope)
        x = normal(1, 3, 4, width)
        assert_close(run(apply_passes(model).model, x), [np.where(x < 0, x * aligned, x)])


@pytest.mark.parametrize(
    ("text", "opset", "constants", "both"),
    [
        ("(float[2,3,4] x) => (float[2,3,4] y) { y = Softmax<axis = 1>(x) }", 0, {}, "opset 12.*opset 13"),
        ("(float[2] x) => (float[2] y) { [a] t = Abs(x)\n [b] t = Neg(x)\n y = Relu(t) }", 17, {}, "Abs 'a'.*Neg 'b'"),
        ("(float[2] x) => (float[2] y) { y = Relu(t)\n [a] t = Abs(x)\n [b] t = Neg(x) }", 17, {}, "Abs 'a'.*Neg 'b'"),
        ("(float[2,2] x) => (float[?,?] y) { y = ReduceSum<axes = [0]>(x, a) }", 13, {"a": [1]}, r"\[0\].*\[1\]"),
        ("(float[2,2] x) => (float[2,2] y) { y = Softmax<axis = 0.5>(x) }", 13, {}, "down.*up"),
        ("(int64[2] x) => (int64[2] y) { y = Mul(x, h) }", 13, {"h": 0.5}, "float32.*cut to int64"),
    ],
)
def test_two_readings_are_refused_and_both_named(text, opset, constants, both):
    with pytest.raises(UnsupportedError, match=f"two readings.*{both}"):
        apply_passes(parse(f"g {text}", opset, **constants))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = Add(x, y)\n y = Neg(a)", "cycle"),
        ("y = Add(x, ghost)", "'ghost', which nothing produces"),
        ("y = Relu<colour = 1>(x)", "no attribute 'colour'"),
        ("y = MatMul(x, x)", "no repair for this"),
    ],
)
def test_what_cannot_be_repaired_is_named(body, message):
    with pytest.raises(InputError, match=message):
        apply_passes(parse(f"g (float[2,3] x) => (float[2,3] y) {{ {body} }}"))


def test_a_model_that_runs_is_not_refused_for_strict_inference():
    text = """g (float[2,3] x, bool c) => (float[2,3] y) {
        y = If(c) <then_branch = t () => (float[2,3] a) { a = Neg(x) }, else_branch = e () => (float[2,3] b) { b = Abs(x) }>
        unused = Loop(n, c, x) <body = l (int64 i, bool go, float[2,3] v) => (bool d, float[9] w) { d = Identity(go)\n w = Neg(v) }> }"""
    model = parse(text, n=1)
    with pytest.raises(onnx.shape_inference.InferenceError):
        onnx.checker.check_model(model, full_check=True)
    assert_close(run(apply_passes(model).model, X, True), run(model, X, True))


def test_sparse_and_overridable_initializers():
    model = parse(
        "g (float[2,3] x, float[3] bias) => (float[2,3] y) { t = Add(x, bias)\n y = Mul(t, w) }", bias=[1.0, 2, 3]
    )
    values, indices = onnx.numpy_helper.from_array(np.float32([7]), "w"), onnx.numpy_helper.from_array(np.array([1]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [3]))
    result = apply_passes(model).model
    assert names(result.graph.input) == ["x", "bias"]
    assert_close(run(result, X), [((X + np.arange(1, 4)) * [0, 7, 0]).astype(np.float32)])


def test_an_impossible_node_is_refused_even_without_the_check():
    model = parse("g (float[1,4,4,4] x) => (float[?,?,?,?] y) { y = DepthToSpace<blocksize = 0>(x) }")
    with pytest.raises(InputError, match="must be positive"):
        apply_passes(model, no_verify=True)


def test_a_leftover_cast_is_repaired_however_far_from_the_end():
    chain = " ".join(f"t{i + 1} = Neg(t{i})" for i in range(70))
    model = parse(f"g (float16[2] t0, bool[2] k) => (float16[2] m, float16[2] t70) {{ m = Cast<to=1>(k) {chain} }}")
    mask = run(apply_passes(model).model, [1, 2], [True, False])[0]
    assert (mask.dtype, mask.tolist()) == (np.float16, [1, 0])


def test_a_valid_file_with_a_trailing_empty_input_is_its_own_baseline():
    result = apply_passes(parse('g (float[2] x) => (float[4] y) { y = Pad(x, p, "") }', p=[1, 1]))
    assert {step["check"]["verdict"] for step in result.report["passes"]} == {"passed"}
    assert list(result.model.graph.node[0].input) == ["x", "p"]


def test_repeated_metadata_keys_lose_no_value():
    model = parse("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    for value in ("first", "last", "last"):
        model.metadata_props.add(key="author", value=value)
    stored = [(each.key, each.value) for each in apply_passes(model).model.metadata_props]
    assert stored == [("author_1", "first"), ("author", "last")]


def test_the_names_made_for_sizes_of_minus_one_differ():
    model = parse('g (float[-1] "图像", float[-1] "参考") => (float[?] y) { y = Concat<axis=0>("图像", "参考") }')
    first, second = map(dims, apply_passes(model).model.graph.input)
    assert first != second


def test_functions_past_the_limit_are_refused_before_any_is_copied(monkeypatch):
    model = parse("g (float[1] x) => (float[1] y) { y = f.F23(x) }", domains=', "f": 1')
    for level in range(24):
        op, domain = (f"F{level - 1}", "f") if level else ("Relu", "")
        calls = [onnx.helper.make_node(op, [a], [b], domain=domain) for a, b in ("xt", "ty")]
        model.functions.append(onnx.helper.make_function("f", f"F{level}", ["x"], ["y"], calls, model.opset_import))
    inlining = importlib.import_module("onnxfix.passes.repair.inlining")
    monkeypatch.setattr(inlining, "instantiate", lambda *_: pytest.fail("a body was copied"))
    with pytest.raises(InputError, match="1,000,000 nodes"):
        apply_passes(model)
