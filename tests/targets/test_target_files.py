"""The conditions and settings of target files, and writing one."""

import json
import shlex
import subprocess
import tomllib

import numpy as np
import onnx
import pytest
from helpers import assert_same, normal, ops, parse

from onnxfix import InputError, UnsupportedError, apply_passes
from onnxfix._graph.reading import read_model
from onnxfix._targets import catalogue, examples, writing
from onnxfix._targets.objections import problems
from onnxfix._targets.settings import applied

PAD = 'opset 18 (float[n,3,5] x, int64[1] k) => (y) <int64[6] p = {0,0,-1,0,2,1}> { y = Pad<mode = "edge">(x, p) }'
NORM = "opset 17 (float[2,8] x) => (y) <float[1,8] w> { y = LayerNormalization<epsilon = 1e-4>(x, w) }"
CONCAT = "opset 13 (float[2] a, float[3] b) => (y) <float[4] c> { y = Concat<axis = 0>(a, b, c) }"
FOREIGN = "opset 13 (float[2,4] x) => (float[2,4] y) <float[4] w> { y = com.acme.Warp<strength = 3>(x, w) }"


def objects(text, **row):
    model = read_model(examples.build(text).model)
    target = applied(
        catalogue.resolve("generic"), {"restrictions": [{"ops": model.graph.nodes[-1].kind, "why": "no", **row}]}
    )
    return any(problem.why == "ONNX no" for problem in problems(target, model))


@pytest.mark.parametrize(
    ("text", "true", "false"),
    [
        (PAD, "rank(data) > 2", "rank(data) > 3"),
        (PAD, "size(data, -1) % 2 == 1", "size(output, 1) == 3"),
        (PAD, "min(pads) < 0 < max(pads)", "sum(pads) != 2"),
        (PAD, "unknown(size(data, 0))", "unknown(shape(data)[1:])"),
        (PAD, "not size(data, 0) > 1", "size(data, 0) > 1 or size(data, 0) <= 1 or size(data, 0) != 1"),
        (PAD, "mode in ('edge', 'wrap')", "mode not in ['edge']"),
        (PAD, "pads[:3] != pads[3:]", "pads == (0, 0, -1)"),
        (PAD, "not given(constant_value)", "constant_value == 0"),
        (PAD, "rank(data) == 3", "size(data, 7) == 1 or 1 / 0 > 0 or elements(data) > 0"),
        (NORM, "value(epsilon) == 1e-4 and axis == -1", "value(epsilon) < 1e-4"),
        (NORM, "rank(X) == rank(Scale) and elements(Scale) == 8", "type(X) != type(Scale)"),
        (NORM, "constant(Scale) and constant(epsilon)", "constant(X) or constant(B)"),
        (CONCAT, "count(inputs) == 3 and size(inputs[-1], 0) == 4", "rank(inputs[3]) == 1"),
        (CONCAT, "any(constant(x) for x in inputs)", "all(size(x, 0) > 2 for x in inputs)"),
        (FOREIGN, "strength > 2 and rank(inputs[1]) == 1", "weakness > 2"),
    ],
)
def test_an_expression(text, true, false):
    assert objects(text, when=true) and not objects(text, when=false)


@pytest.mark.parametrize(
    ("when", "message"),
    [
        ("rnak(data) > 4", "Did you mean 'rank'"),
        ("rank(dta) > 4", "Did you mean 'data'"),
        ("type(data) == 'flot32'", "Did you mean 'float32'"),
        ("size(data) > 4", "wrong number of arguments"),
        ("rank(data) >", "cannot be read"),
        ("data.shape == 1", "cannot use"),
        ("open('written', 'w')", "no function 'open'"),
        ("9 ** 9 ** 9", "cannot use"),
        ("-" * 100 + "1", "nested too deeply"),
    ],
)
def test_a_mistake_in_an_expression(when, message):
    with pytest.raises(InputError, match=message):
        objects(PAD, when=when)


def test_operands_by_position_and_attributes_with_capitals():
    assert objects(FOREIGN, given=["inputs[1]"], **{"is": {"strength": 3}})
    assert not objects(FOREIGN, computed=["inputs[1]"])
    assert objects("opset 13 (float[2,2] x) => (y) { y = Gemm<transB = 1>(x, x) }", **{"is": {"transB": 1}})
    assert objects("opset 13 (float[2] x) => (y) { y = Elu<alpha = 0.1>(x) }", **{"is": {"alpha": 0.1}})


def test_a_chain_of_producers():
    text = "opset 13 (float[2] x) => (y) { d = Div(x, x)  e = Erf(d)  y = Add(x, e) }"
    assert objects(text, fed_by=["Erf", "Div"]) and objects(text, fed_by=["Erf"])
    assert not objects(text, fed_by=["Div"]) and not objects(text, fed_by=["Erf", "Mul"])


@pytest.mark.parametrize(
    ("outputs", "body", "is_tangled"),
    [
        ("y", "a = Erf(x)  y = Mul(x, a)", False),
        ("y", "a = Erf(x)  y = Mul(a, w)", False),
        ("y", "a = Erf(x)  y = Mul(z, a)", True),
        ("y, a", "a = Erf(x)  y = Mul(x, a)", True),
        ("y, b", "a = Erf(x)  b = Abs(a)  y = Mul(x, a)", True),
    ],
)
def test_a_run_is_tangled_by_a_second_source_or_reader(outputs, body, is_tangled):
    text = f"opset 13 (float[2] x, float[2] z) => ({outputs}) <float[2] w> {{ {body} }}"
    assert objects(text, ops="Mul", fed_by=["Erf"], tangled=True) == is_tangled
    assert objects(text, ops="Mul", fed_by=["Erf"], tangled=False) != is_tangled


def test_an_expression_on_a_node_further_back():
    text = "opset 13 (float[2] x) => (y) <float c = {2}> { d = Div(c, x)  e = Erf(d)  y = Add(x, e) }"
    assert objects(text, fed_by=["Erf", "Div"], feeder_when={"Div": "constant(A)"})
    assert not objects(text, fed_by=["Erf", "Div"], feeder_when={"Div": "constant(B)"})


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"tangled": True}, "needs one of them"),
        ({"fed_by": ["Erf"], "feeder_when": {"Div": "constant(A)"}}, "not in fed_by"),
        ({"fed_by": ["Div"], "feeder_when": {"Div": "constant(divisor)"}}, "divisor"),
    ],
)
def test_a_mistake_about_a_run(row, message):
    with pytest.raises(InputError, match=message):
        objects(PAD, **row)


@pytest.fixture
def target(tmp_path):
    def write(text):
        (tmp_path / "npu.toml").write_text(text)
        return tmp_path / "npu.toml"

    return write


RELU = "g (float[n,3] x) => (float[n,3] y) { h = Relu(x)  y = Neg(h) }"


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ('[[restrictions]]\nops = "Gemm"\noperand = "Bee"\ntypes = ["float32"]\nwhy = "takes no floats"', "'Bee'"),
        ('prefer = "no-such-rule"', "no-such-rule"),
    ],
)
def test_a_mistake_that_used_to_load_is_a_warning(text, named, target):
    assert any(named in warning for warning in apply_passes(parse(RELU), target(text)).report["warnings"])


def test_static_sizes_lead_to_the_advice(target):
    with pytest.raises(UnsupportedError, match=r"--fix-shape x:\d+,3"):
        apply_passes(parse(RELU), target("static_sizes = true"))
    assert apply_passes(parse(RELU), target("static_sizes = true"), fix_shape="x:2,3").report["blockers"] == []


def test_value_info_is_dropped(target):
    model = onnx.shape_inference.infer_shapes(parse(RELU))
    assert model.graph.value_info and not apply_passes(model, target("value_info = false")).model.graph.value_info


def test_an_output_type_that_is_absent(target):
    model = parse("g (float[2,3] x) => (int64[2,1] y) { y = ArgMax<axis = 1>(x) }")
    result = apply_passes(model, target('absent_output_types = "int64"'))
    assert result.report["after"]["outputs"][0]["type"] == "int32"


def test_an_inherited_restriction_is_removed_by_its_id():
    rows = [{"id": name, "ops": "Relu", "why": name} for name in "ab"]
    base = applied(catalogue.resolve("generic"), {"restrictions": rows})
    assert [each.why for each in applied(base, {"remove_restrictions": "a"}).restrictions] == ["b"]
    with pytest.raises(InputError, match="no inherited restriction 'c'"):
        applied(base, {"remove_restrictions": "c"})


def test_the_opset_of_another_domain():
    def versions(text):
        result = apply_passes(parse(text, 13, domains=', "ai.onnx.ml": 4'), "onnxruntime:1.16")
        return {entry.domain: entry.version for entry in result.model.opset_import}

    assert versions("g (float[2] x) => (float[2] y) { y = ai.onnx.ml.Binarizer(x) }")["ai.onnx.ml"] == 3
    with pytest.raises(UnsupportedError, match=r"opset of ai\.onnx\.ml is 4"):
        versions(
            "g (int64[3] x) => (int64[3] y) { y = ai.onnx.ml.LabelEncoder<keys_int64s = [1], values_int64s = [5]>(x) }"
        )


def test_an_attribute_that_an_old_onnxruntime_does_not_know():
    text = "g (float[1,3,2] x) => (float[1,3,2] y) { y = com.microsoft.Attention<num_heads = 1, mask_filter_value = -10000.0>(x, w, b) }"
    model = parse(text, 13, domains=', "com.microsoft": 1', w=normal(2, 6), b=normal(6))
    result = apply_passes(model, "onnxruntime:1.10")
    assert "mask_filter_value" not in str(result.model.graph)
    assert_same(model, result.model, normal(1, 3, 2))
    assert ops(apply_passes(model, "onnxruntime:1.16").model) == ["Attention"]


def words_of(usage):
    """As a shell reads them."""
    script = f"trtexec() {{ printf '%s\\0' \"$@\"; }}\n{usage}"
    return subprocess.run(["sh", "-c", script], capture_output=True, text=True, check=True).stdout.split("\0")


def test_the_profile_is_the_users_own(cli, tmp_path):
    onnx.save(parse('g (float[batch,3,?] "x:0") => (float[batch,3,?] y) { y = Relu("x:0") }'), tmp_path / "in.onnx")
    flags = ["in.onnx", "it's $(out).onnx", "--target", "tensorrt:8.6", "--json"]
    usage = json.loads(cli(*flags)[1])["usage"]
    assert {"--onnx=it's $(out).onnx", "--minShapes='x:0':<min_batch>x3x<min_axis_2>"} <= set(words_of(usage))
    assert "--shape-range" in usage
    usage = json.loads(cli(*flags, "--shape-range", "x:0:1,3,8:4,3,640")[1])["usage"]
    assert {"--minShapes='x:0':1x3x8", "--maxShapes='x:0':4x3x640"} <= set(words_of(usage))


def test_a_usage_of_ones_own(target):
    result = apply_passes(parse(RELU), target('usage = { text = "acme-compile $model -o $stem.bin" }'))
    assert shlex.split(result.report["usage"], comments=True) == ["acme-compile", "model.onnx", "-o", "model.bin"]
    with pytest.raises(InputError, match="Did you mean 'model'"):
        apply_passes(parse(RELU), target('usage = { text = "acme-compile $modle" }'))


def test_adding_to_a_file_keeps_what_it_has(target):
    before = '# Mine.\nname = "Acme"  # Ours.\nremove_operators = "Erf"\n\n[[restrictions]]\n# Why.\nops = "Relu Neg"\nwhy = "no"\n'
    path = target(before)
    words = "says \"\"\"no'''\n[[restrictions]]\\ \x1b"
    rows = [{"ops": ["Neg", "Relu"], "why": "in other words"}, {"ops": "Abs", "when": "rank(X) > 4", "why": words}]
    for _ in range(2):
        writing.write(path, {"title": "Other", "remove_operators": ["Elu"], "max_opset": 13}, rows)
    assert all(comment in path.read_text() for comment in ("# Mine.", "# Ours.", "# Why."))
    assert tomllib.loads(path.read_text()) == {
        "name": "Acme",
        "remove_operators": ["Erf", "Elu"],
        "max_opset": 13,
        "restrictions": [{"ops": "Relu Neg", "why": "no"}, rows[1]],
    }


def test_a_file_that_would_not_load_is_not_written(target):
    path = target("max_opset = 13\n")
    with pytest.raises(InputError, match="was not written"):
        writing.write(path, {}, [{"ops": "Rellu", "why": "no"}])
    assert (path.read_text(), len(list(path.parent.iterdir()))) == ("max_opset = 13\n", 1)


def test_an_example_fills_in_what_it_leaves_out():
    example = examples.build("opset 13 (float16[n3,2] x = {0.5,2.0,-1.0}) => (y) <float16[2] w> { y = Add(x, w) }")
    onnx.checker.check_model(example.model, full_check=True)
    assert np.array_equal(example.inputs["x"], np.float16([[0.5, 2], [-1, 0.5], [2, -1]]))


def test_a_pattern_restricts_only_the_nodes_that_it_fits(target):
    path = target(
        '[[restrictions]]\nops = "Mul"\npattern = "Mul(x, Sigmoid(x))"\nrewrite = false\nwhy = "fuses a Swish"'
    )
    text = "g (float[2] x, float[2] z) => (float[2] y) {{ s = Sigmoid(x)  y = Mul(s, {}) }}"
    with pytest.raises(UnsupportedError, match="fuses a Swish"):
        apply_passes(parse(text.format("x")), path)
    assert apply_passes(parse(text.format("z")), path).report["blockers"] == []


@pytest.mark.parametrize(
    ("row", "refused", "taken"),
    [
        ('ops = "Sum"\nform = "more-than-two-inputs"', "Sum(x, x, x)", "Sum(x, x)"),
        (
            'ops = "Softmax"\nform = "not-last-axis"\nwhen = "rank(input) == 2"',
            "Softmax<axis = 0>(x)",
            "Softmax<axis = 1>(x)",
        ),
        ('ops = "Resize"\nform = "scales-from-data"', 'Resize(x, "", fed)', 'Resize(x, "", ones)'),
    ],
)
def test_a_retired_form_means_what_it_did(row, refused, taken, target):
    path = target(f'[[restrictions]]\n{row}\nrewrite = false\nwhy = "objects"')
    text = "g (float[2,3] x, float[2] fed) => (float[?,?] y) {{ y = {} }}"
    with pytest.raises(UnsupportedError, match="objects"):
        apply_passes(parse(text.format(refused)), path, no_verify=True)
    assert apply_passes(parse(text.format(taken), ones=[1.0, 1.0]), path, no_verify=True).report["blockers"] == []
