"""Arithmetic that leads to a size, for the TensorRT releases that allow less there than for data."""

import re

import numpy as np
import onnx
import pytest
from helpers import assert_same, normal, ops, parse, run

import onnxfix


def i64(*values):
    return np.array(values, np.int64)


CONSTANTS = {
    **{name: i64(value) for value, name in enumerate(("zero", "one", "two", "three", "four"))},
    **{name: np.int64(value) for name, value in (("s0", 0), ("s1", 1), ("s3", 3), ("s9", 9))},
    **{name: np.float32([value]) for name, value in (("half", 0.5), ("f1", 1), ("f3", 3), ("f9", 9), ("most", 0.7))},
    "back": i64(-1),
    "pair": i64(0, 1),
    "square": i64(2, 2),
    "cell": i64(0).reshape(1, 1),
    "awkward": np.float32([0.53]),
}
# From n, the batch as int64[1], s, the shape, or f, the batch as float[1], to k (int64[1]) or g (float[1]).
PATHS = {
    "floor": "h = Mul(f, half) g = Floor(h)",
    "ceil of a third": "h = Div(f, f3) g = Ceil(h)",
    "floor below zero": "d = Sub(f, f9) h = Div(d, f3) u = Floor(h) g = Add(u, f9)",
    "truncation below zero": "d = Sub(f, f9) h = Div(d, f3) u = Cast<to=7>(h) k = Add(u, four)",
    "inexact constant": "h = Mul(f, most) g = Floor(h)",
    "round": "h = Mul(f, half) g = Round(h)",
    "division by a size": "h = Div(f9, f) g = Ceil(h)",
    "square root": "g = Sqrt(f)",
    "float clip": "a = Cast<to=1>(s1) b = Cast<to=1>(s9) g = Clip(f, a, b)",
    "relu": "d = Sub(f, f3) g = Relu(d)",
    "float choice": "c = Less(f, f9) g = Where(c, f, f3)",
    "double": "d = Cast<to=11>(n) e = Cast<to=11>(three) q = Div(d, e) r = Ceil(q) k = Cast<to=7>(r)",
    "clip": "k = Clip(n, s1, s9)",
    "abs": "d = Sub(n, four) k = Abs(d)",
    "power": "k = Pow(n, two)",
    "not": "a = Less(n, four) c = Not(a) k = Where(c, n, two)",
    "mean": "k = ReduceMean(s)",
    "cumsum": "c = CumSum(s, s0) k = Gather(c, one)",
    "one hot": "v = Concat<axis=0>(one, n) c = OneHot(one, s3, v) d = Reshape(c, back) k = ReduceProd(d)",
    "one hot of a size": "c = OneHot(n, s9, pair) d = Reshape(c, back) e = Gather(d, two) k = Add(e, one)",
    "arg max": "c = ArgMax(s) k = Add(c, n)",
    "scatter": "c = ScatterND(pair, cell, n) k = ReduceSum(c)",
    "matrix": "c = Concat<axis=0>(s, n, two) d = Reshape(c, square) e = Transpose(d) h = Reshape(e, four) k = Slice(h, one, two, zero)",
}
# What TensorRT 7.0 computes sizes with, by its parser's list of layers, and what 7.1 adds.
OLDEST = set(
    [
        "Add",
        "Cast",
        "Concat",
        "Div",
        "Gather",
        "Max",
        "Min",
        "Mul",
        "ReduceMax",
        "ReduceMin",
        "ReduceProd",
        "ReduceSum",
        "Reshape",
        "Shape",
        "Slice",
        "Sub",
    ]
)
LOGIC = {"And", "Equal", "Greater", "Less", "Neg", "Or", "Where"}


def sized(path):
    if re.search(r"\bg =", path):
        path += " k = Cast<to=7>(g)"
    cast = "f = Cast<to=1>(n)" if re.search(r"\bf\b", path) else ""
    text = f"""g (float[batch,4] x) => (float[m] y) {{
        s = Shape(x)  n = Gather(s, zero)  {cast}  {path}  t = ReduceSum<keepdims=0>(x)  y = Expand(t, k) }}"""
    return parse(text, 16, **{name: value for name, value in CONSTANTS.items() if re.search(rf"\b{name}\b", text)})


def size_nodes(model):
    """The nodes between Shape and the Expand's sizes, each with the types of its results."""
    model = onnx.shape_inference.infer_shapes(model)
    types = {info.name: info.type.tensor_type for info in model.graph.value_info}
    wanted = {next(node for node in model.graph.node if node.op_type == "Expand").input[1]}
    for node in reversed(model.graph.node):
        if wanted & set(node.output):
            wanted |= set() if node.op_type == "Shape" else set(node.input)
            yield node.op_type, types[node.output[0]]


@pytest.mark.parametrize("name", PATHS)
@pytest.mark.parametrize("release", ["7.0", "8.2"])
def test_an_old_release_gets_integer_vectors(name, release):
    before = sized(PATHS[name])
    after = onnxfix.apply_passes(before, f"tensorrt:{release}", no_verify=release == "7.0").model
    for op, result in size_nodes(after):
        assert op in (OLDEST if release == "7.0" else OLDEST | LOGIC)
        assert result.elem_type in (onnx.TensorProto.INT32, onnx.TensorProto.INT64, onnx.TensorProto.BOOL)
        assert len(result.shape.dim) <= 1
    for batch in (1, 2, 3, 5, 8, 10, 31):
        assert_same(before, after, normal(batch, 4))


@pytest.mark.parametrize(
    ("release", "name", "gone", "stays"),
    [
        ("8.4", "floor", "", "Floor"),
        ("8.4", "float clip", "Clip", "Max"),
        ("8.4", "matrix", "Transpose", "Gather"),
        ("8.5", "matrix", "", "Transpose"),
        ("8.6", "one hot", "OneHot", "ReduceProd"),
        ("10.3", "scatter", "ScatterND", "ReduceSum"),
        ("rtx", "one hot", "", "OneHot"),
    ],
)
def test_a_newer_release_keeps_what_it_has(release, name, gone, stays):
    before = sized(PATHS[name])
    after = onnxfix.apply_passes(before, f"tensorrt:{release}").model
    assert gone not in ops(after)
    assert stays in ops(after)
    assert_same(before, after, normal(11, 4))


def test_a_matrix_of_pad_amounts_becomes_one_gather():
    before = parse(
        """g (float[h,w] x) => (float[p,q] y) {
            s = Shape(x)  given = Concat<axis=0>(one, s, zero)  pairs = Reshape(given, square)
            flipped = Slice(pairs, back, first, zero, back)  turned = Transpose(flipped)
            pads = Reshape(turned, back)  y = Pad(x, pads) }""",
        13,
        first=i64(-(2**63) + 1),
        **{name: CONSTANTS[name] for name in ("one", "zero", "square", "back")},
    )
    after = onnxfix.apply_passes(before, "jetpack:4.6.1").model
    assert ops(after) == ["Shape", "Concat", "Gather", "Pad"]
    assert_same(before, after, normal(2, 3))


def test_the_rules_own_sizes_are_restated():
    text = 'g (float[1,1,h,w] x) => (float[1,1,p,q] y) { y = Resize<mode="cubic">(x, "", scales) }'
    before = parse(text, 13, scales=np.float32([1, 1, 1.5, 0.7]))
    result = onnxfix.apply_passes(before, "tensorrt:8.2")
    assert "size-arithmetic" in str(result)
    assert_same(before, result.model, normal(1, 1, 7, 10))


def test_floats_that_data_needs_too_stay():
    text = """g (float[n] x) => (float[m] y) {
        s = Shape(x)  f = Cast<to=1>(s)  h = Mul(f, half)  k = Cast<to=7>(h)  y = Expand(h, k) }"""
    before = parse(text, 13, half=CONSTANTS["half"])
    after = onnxfix.apply_passes(before, "tensorrt:8.2").model
    np.testing.assert_array_equal(run(after, normal(5))[0], [2.5, 2.5])


@pytest.mark.parametrize(
    ("path", "why"),
    [
        ("h = Mul(f, awkward) g = Floor(h)", "float32"),
        ("r = Div(f9, f) g = Mul(r, f)", "float32"),
        ("g = Exp(f)", "float32"),
        ("a = Squeeze(n) c = Range(s0, a, s1) k = ReduceMax(c)", "static length"),
    ],
)
def test_what_has_no_exact_integer_form_is_refused(path, why):
    with pytest.raises(onnxfix.UnsupportedError, match=f"(?s){why}.*--fix-shape"):
        onnxfix.apply_passes(sized(path), "tensorrt:8.2")


def test_the_survey_sees_what_the_pass_left():
    with pytest.raises(onnxfix.UnsupportedError, match="cannot compute a size"):
        onnxfix.apply_passes(sized(PATHS["floor"]), "tensorrt:8.2", skip=["size-arithmetic"])


@pytest.mark.parametrize("size", [0, 1, 3, 4, 195, 196, 4095**2 - 1, 4095**2, 2**24 - 1])
def test_the_integer_square_root_is_that_of_float32(size):
    text = """g (float[n,0] x) => (float[m,0] y) {
        s = Shape(x)  f = Cast<to=1>(s)  r = Sqrt(f)  k = Cast<to=7>(r)  y = ConstantOfShape(k) }"""
    after = onnxfix.apply_passes(parse(text, 13), "tensorrt:8.2", no_verify=True).model
    assert "Sqrt" not in ops(after)
    assert len(run(after, np.zeros((size, 0), np.float32))[0]) == int(np.sqrt(np.float32(size)))


@pytest.mark.parametrize("coordinates", ["half_pixel", "asymmetric"])
def test_a_cubic_resize_by_whole_factors_needs_no_coordinates(coordinates):
    text = f"""g (float[1,2,h,w] x) => (float[1,2,p,q] y) {{
        y = Resize<mode="cubic", coordinate_transformation_mode="{coordinates}">(x, "", scales) }}"""
    before = parse(text, 13, scales=np.float32([1, 1, 2, 4]))
    after = onnxfix.apply_passes(before, "tensorrt:8.2", no_verify=True).model
    assert {"Floor", "Range"}.isdisjoint(ops(after))
    for shape in ((1, 2, 1, 2), (1, 2, 5, 4)):
        assert_same(before, after, normal(*shape))


def test_the_shape_of_a_plugins_result_is_no_objection():
    text = """g (float[n,4] x) => (float[m] y) {
        p = acme.Plugin(x)  s = Shape(p)  k = Gather(s, zero)  y = ConstantOfShape(k) }"""
    before = parse(text, 13, domains=', "acme": 1', zero=CONSTANTS["zero"])
    result = onnxfix.apply_passes(before, "tensorrt:8.2", allow_op=["Plugin"], no_verify=True)
    assert ops(result.model) == ops(before)
