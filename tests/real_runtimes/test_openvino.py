"""Repaired models in the real OpenVINO. It is only ever imported by its adapter, which keeps its telemetry off."""

import os

import numpy as np
import onnx
import pytest
import run_examples
from exports import MANIFEST, right_answers
from helpers import EXPORTS, assert_close, feed_for, normal, ops, parse, run
from judge import difference

from onnxfix import UnsupportedError, apply_passes
from onnxfix._files.load import load
from onnxfix._pipeline.options import Options
from onnxfix._runtimes.runtime import connect
from onnxfix._targets import catalogue, examples


@pytest.fixture(scope="module")
def openvino():
    with connect(catalogue.resolve("openvino"), Options()) as runtime:
        yield runtime


@pytest.fixture(scope="module")
def on_avx2():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
        with connect(catalogue.resolve("openvino"), Options()) as runtime:
            outputs(runtime, parse("g (float[1] x) => (float[1] y) { y = Abs(x) }"), normal(1))
            patch.undo()
            yield runtime


def outputs(runtime, model, *inputs):
    answer = runtime.run(load(model), [feed_for(model, inputs)])
    assert answer.symptom is None, answer.said
    return answer.results[0]


def repaired(model, target="openvino"):
    """A second repair finds nothing left to do."""
    result = apply_passes(model, target).model
    assert ops(apply_passes(result, target, no_verify=True).model) == ops(result)
    return result


@pytest.mark.parametrize("name", MANIFEST)
def test_openvino_computes_the_repaired_export(name, openvino):
    result = apply_passes(EXPORTS / name, "openvino", no_verify=True)
    inputs, want = right_answers(name, result.report)
    answer = openvino.run(load(result.model), [feed_for(result.model, inputs)])
    assert answer.symptom is None, answer.said
    is_half = name.startswith("fp16")  # Its output is float32, with float16's error.
    assert_close(answer.results[0], [value.astype("float16") if is_half else value for value in want])


@pytest.mark.long
def test_the_examples_fail_in_openvino():
    assert list(run_examples.contradictions("openvino")) == []


@pytest.mark.long
def test_no_repaired_example_fails_in_openvino():
    assert list(run_examples.failed_repairs("openvino")) == []


def test_no_telemetry_is_loaded(tmp_path, monkeypatch):
    (tmp_path / "openvino_telemetry.py").write_text(f"open({str(tmp_path / 'loaded')!r}, 'w')")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{os.environ.get('PYTHONPATH', '')}")
    result = apply_passes(parse("g (float[2] x) => (float[2] y) { y = Relu(x) }"), "openvino", confirm=True)
    assert result.report["confirmation"]["compared"] and not (tmp_path / "loaded").exists()


ON_SOME_VALUES = {"BitShift", "ConvTranspose", "Exp", "Floor", "Greater", "Mod", "NonMaxSuppression", "QuantizeLinear"}
WHEN_FUSED = {"Add", "IsNaN", "Pow"}
FAULTS = [
    each
    for each in catalogue.resolve("openvino").restrictions
    if each.miscomputes and not each.warns and (ON_SOME_VALUES | WHEN_FUSED) & set(each.ops)
]


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.why)
def test_a_kernel_that_is_wrong_on_some_values_is_avoided(fault, openvino):
    example = examples.build(fault.example)
    inputs = example.inputs.values()
    assert_close(outputs(openvino, repaired(example.model), *inputs), run(example.model, *inputs))


def test_a_value_survives_its_test_for_nan_without_avx512(on_avx2):
    body = "d = Sub(x, z)  n = IsNaN(d)  y = Where(n, zero, d)"
    model = parse(f"g (float[2,8] x, float[2,8] z) => (float[2,8] y) {{ {body} }}", zero=0.0)
    x, z = normal(2, 8), np.ones((2, 8), np.float32)
    x[0, 0] = np.nan
    want = [np.nan_to_num(x - z)]
    assert difference(outputs(on_avx2, model, x, z), want)
    assert_close(outputs(on_avx2, repaired(model), x, z), want)


def test_an_exponential_that_is_fused_with_its_operand_keeps_nan(openvino):
    model = parse("g (float[4] x, float[4] z) => (float[4] y) { d = Sub(x, z)  y = Exp(d) }")
    (got,) = outputs(openvino, repaired(model), [1, np.nan, 3, -np.inf], [1, 0, 2, 0])
    np.testing.assert_allclose(got, [1, np.nan, np.e, 0], rtol=1e-6)


@pytest.mark.parametrize(
    "step",
    [
        "y = Floor(q)",
        "y = Ceil(q)",
        "w = Cast<to=6>(q)  y = Cast<to=1>(w)",
        "t = Transpose(q)  f = Floor(t)  y = Transpose(f)",
    ],
)
def test_a_whole_quotient_stays_whole(step, openvino):
    model = parse(f"g (float[99,99] x, float[99] z) => (float[99,99] y) {{ q = Div(x, z)  {step} }}")
    numbers = np.arange(1, 100, dtype=np.float32)
    inputs = np.outer(numbers, numbers), numbers
    want = np.broadcast_to(numbers[:, None], (99, 99))
    assert not np.array_equal(outputs(openvino, model, *inputs)[0], want)
    np.testing.assert_array_equal(outputs(openvino, repaired(model), *inputs)[0], want)


def test_a_computed_overlap_threshold_is_raised_too(openvino):
    ports = "(float[1,2,4] boxes, float[1,1,2] scores, float[1] overlap) => (int64[n,3] y)"
    model = parse(f"g {ports} {{ y = NonMaxSuppression(boxes, scores, most, overlap) }}", most=[5])
    inputs = [[[0, 0, 1, 1], [0, 0, 1, 2]]], [[[0.9, 0.5]]], [0.5]
    assert outputs(openvino, repaired(model), *inputs)[0].tolist() == [[0, 0, 0], [0, 0, 1]]


def quantized(product, shape, largest):
    body = "q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  v = DequantizeLinear(w, s, z)"
    weights = np.random.default_rng(0).integers(-largest, largest + 1, shape).astype(np.int8)
    ports = "(float[1,16,8,8] x) => (float[a,b,c,d] y)"
    return parse(f"g {ports} {{ {body}  {product} }}", s=1 / 128, z=np.int8(0), w=weights)


@pytest.mark.parametrize(
    ("product", "shape"),
    [
        ("y = Conv(d, v)", (8, 16, 3, 3)),
        ("r = Relu(d)  y = ConvTranspose(r, v)", (16, 8, 3, 3)),
        ("t = Transpose(v)  y = MatMul(d, t)", (5, 8)),
    ],
)
def test_int8_products_do_not_saturate_without_vnni(product, shape, on_avx2):
    model = quantized(product, shape, 127)
    x = normal(1, 16, 8, 8)
    assert difference(outputs(on_avx2, model, x), run(model, x))
    assert_close(outputs(on_avx2, repaired(model), x), run(model, x))
    assert ops(repaired(model, "openvino:vnni")) == ops(model)


def test_weights_of_seven_bits_keep_their_integer_kernel(on_avx2):
    model = quantized("y = Conv(d, v)", (8, 16, 3, 3), 64)
    x = normal(1, 16, 8, 8)
    assert ops(repaired(model)) == ops(model)
    assert_close(outputs(on_avx2, model, x), run(model, x))


def test_the_int8_export_is_right_without_vnni(on_avx2):
    result = apply_passes(EXPORTS / "qdq_int8_opset17.onnx", "openvino", no_verify=True)
    inputs, want = right_answers("qdq_int8_opset17.onnx", result.report)
    assert_close(outputs(on_avx2, result.model, *inputs), want)


@pytest.mark.parametrize("step", ["Div(x, z)", "Mod(x, z)", "Mod<fmod=1>(x, z)"])
def test_a_division_is_exact_for_all_of_int32(step, openvino):
    model = parse(f"g (int64[n] x, int64[n] z) => (int64[n] y) {{ y = {step} }}")
    rng = np.random.default_rng(0)
    edges = np.array([1, 2, 3, 41, 1000, 2**24 + 1, 2**30 + 1, 2**31 - 2, 2**31 - 1])
    pairs = np.reshape(np.meshgrid([*edges, *-edges], [*edges, *-edges]), (2, -1))
    x = np.append(pairs[0], rng.integers(1 - 2**31, 2**31, 9000))
    z = np.append(pairs[1], rng.choice([-1, 1], 9000) * (2 ** rng.uniform(0, 31, 9000)).astype(np.int64))
    (want,) = run(model, x, z)
    assert not np.array_equal(outputs(openvino, model, x, z)[0], want)
    np.testing.assert_array_equal(outputs(openvino, repaired(model), x, z)[0], want)


def test_a_selection_keeps_the_digits_of_large_integers(openvino):
    body = "c = Less(x, z)  p = Greater(x, zero)  b = And(c, p)  y = Where(b, x, z)"
    model = parse(f"g (int64[n] x, int64[n] z) => (int64[n] y) {{ {body} }}", zero=0)
    inputs = np.array([2**30 + 1, -5, 2**24 + 3] * 9), np.array([2**30 + 2, 2**29 + 1, 7] * 9)
    assert not np.array_equal(outputs(openvino, model, *inputs), run(model, *inputs))
    np.testing.assert_array_equal(outputs(openvino, repaired(model), *inputs), run(model, *inputs))


@pytest.mark.parametrize("step", ["Relu(x)", "Max(x, x, fill)", "Clip(x, fill)", "HardSigmoid(x)", "Celu(x)"])
def test_a_missing_value_is_still_found_behind_an_activation(step, openvino):
    body = f"r = {step}  s = Neg(r)  gap = IsNaN(s)  y = Where(gap, fill, s)"
    model = parse(f"g (float[4] x) => (float[4] y) {{ {body} }}", fill=0.25)
    x = np.array([1, np.nan, -1, 2], np.float32)
    assert_close(outputs(openvino, repaired(model), x), run(model, x))


def test_float64_is_narrowed_beside_a_pole_only_on_request(openvino):
    model = parse("g (double[2] x) => (double[2] y) { y = Atanh(x) }")
    with pytest.raises(UnsupportedError, match="--passes element-types,default"):
        apply_passes(model, "openvino")
    narrowed = apply_passes(model, "openvino", passes="element-types,default").model
    assert_close(outputs(openvino, narrowed, [0.5, -0.9]), [np.arctanh([0.5, -0.9])])


def test_float64_is_narrowed_although_a_probe_would_overflow(openvino):
    model = parse("g (double[2] x) => (double[2] y) { y = Exp(x) }")
    assert_close(outputs(openvino, repaired(model), [0.5, 80]), [np.exp([0.5, 80])])


def test_renaming_the_tensors_does_not_raise_a_threshold_again():
    text = """g (float[1,4,4] boxes, float[1,1,4] scores) => (int64[?,3] y) {
        y = NonMaxSuppression(boxes, scores, most, overlap) }"""
    once = apply_passes(parse(text, 13, most=[4], overlap=[0.5]), "openvino").model
    (node,) = once.graph.node
    (threshold,) = (tensor for tensor in once.graph.initializer if tensor.name == node.input[3])
    threshold.name = node.input[3] = "renamed"
    twice = apply_passes(once, "openvino").model
    values = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in twice.graph.initializer}
    assert values[twice.graph.node[0].input[3]] == np.nextafter(np.float32(0.5), np.float32(1))


def test_an_empty_result_of_a_branch_keeps_its_rank():
    source = parse("""g (float[2, 3] x, bool cached) => (float[n, 3] y) { y = If (cached) <
        then_branch = step () => (float[0, 3] p) { p = Constant <value = float[0, 3] {}> () },
        else_branch = prompt () => (float[2, 3] q) { q = Relu (x) }> }""")
    result = apply_passes(source, "openvino", confirm=True, no_retry=True).model
    assert run(result, normal(2, 3), np.array(True))[0].shape == (0, 3)


@pytest.mark.parametrize("last", ["4", "coordinates"])
def test_boxes_of_dynamic_number_are_suppressed(last):
    text = f"g (float[1,n,{last}] b, float[1,2,n] s) => (int64[m,3] y) {{ y = NonMaxSuppression(b, s, k, t) }}"
    source, feed = parse(text, k=[2**63 - 1], t=[0.3]), {"b": abs(normal(1, 30, 4)), "s": abs(normal(1, 2, 30))}
    result = apply_passes(source, "openvino", confirm=True, no_retry=True, input_data=feed).model
    assert_close(run(result, *feed.values()), run(source, *feed.values()))


@pytest.mark.parametrize(
    "text",
    [
        "(float[1,3,8,8] x) => (float[1,3,8,8] y) { y = Erf(x) }",
        "(float[1,3,8,8] x) => (bool[1,3,8,8] y) { r = Relu(x)\n y = IsNaN(r) }",
        "(int64[3,0,5] x) => (int64[3,0,5] y) { y = Trilu(x) }",
    ],
)
def test_images_and_empty_inputs_get_a_form_that_runs(text):
    result = apply_passes(parse(f"g {text}"), "openvino", confirm=True, no_retry=True)
    assert result.report["confirmation"]["accepted"]
