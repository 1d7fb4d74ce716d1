"""Opset conversion from end to end, and properties of the rules that juggle indices."""

import numpy as np
import onnx
import pytest
from helpers import EXPORTS, assert_close, assert_same, normal, ops, opset_of, parse, run
from hypothesis import assume, given
from hypothesis import strategies as st

from onnxfix import InputError, UnsupportedError, apply_passes

shapes = st.lists(st.integers(2, 6), min_size=1, max_size=4)


def converted(shape, dynamic, body, opset, outputs=("y",), source=19, target=None, **constants):
    """Convert without onnxfix's own check, which would hide a wrong rule by undoing it."""
    declared = ",".join(f"d{axis}" if dynamic else str(size) for axis, size in enumerate(shape))
    results = ", ".join(f"float[{','.join('?' * len(shape))}] {name}" for name in outputs)
    model = parse(f"g (float[{declared}] x) => ({results}) {{ {body} }}", source, 9, **constants)
    result = apply_passes(model, target, opset, no_verify=True).model
    onnx.checker.check_model(result, full_check=True)
    return model, result


@given(
    st.data(),
    shapes,
    st.booleans(),
    st.sampled_from(["reflect", "edge", "wrap", "constant"]),
    st.sampled_from([9, 11, 17]),
)
def test_pad(data, shape, dynamic, mode, opset):
    axes = data.draw(st.lists(st.integers(0, len(shape) - 1), min_size=1, unique=True))
    amounts = {axis: data.draw(st.tuples(*[st.integers(0, shape[axis] - 1)] * 2)) for axis in axes}
    pads = [amounts[axis][side] for side in (0, 1) for axis in axes]
    body = f'y = Pad<mode = "{mode}">(x, pads, "", axes)'
    _, result = converted(shape, dynamic, body, opset, pads=pads, axes=[axis - len(shape) for axis in axes])
    x = normal(*shape)
    assert_close(run(result, x), [np.pad(x, [amounts.get(axis, (0, 0)) for axis in range(len(shape))], mode)])


@given(st.data(), shapes, st.sampled_from([(9, None), (10, None), (11, "tensorrt:7.0")]))
def test_slice(data, shape, goal):
    bound = st.integers(-8, 8) | st.sampled_from([-(2**63) + 1, 2**31 - 2])
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    start, end, step = data.draw(st.tuples(bound, bound, st.sampled_from([-3, -1, 1, 2])))
    assume(len(range(shape[axis])[max(start, -shape[axis]) : end : step]))
    constants = {"a": [start], "b": [end], "axes": [axis], "steps": [step]}
    model, result = converted(shape, False, "y = Slice(x, a, b, axes, steps)", goal[0], target=goal[1], **constants)
    assert_same(model, result, normal(*shape))


@given(st.data(), shapes, st.booleans(), st.integers(2, 3), st.sampled_from([9, 13]))
def test_split(data, shape, dynamic, count, opset):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    part = -(-shape[axis] // count)
    assume(part * (count - 1) < shape[axis] and (opset > 9 or not dynamic))
    outputs = [f"y{index}" for index in range(count)]
    _, result = converted(
        shape, dynamic, f"{', '.join(outputs)} = Split<axis = {axis}, num_outputs = {count}>(x)", opset, outputs
    )
    assert_close(run(result, normal(*shape)), np.split(normal(*shape), range(part, shape[axis], part), axis))


@given(st.data(), shapes, st.booleans(), st.sampled_from([(13, 7), (13, 11), (11, 13), (9, 21)]))
def test_softmax(data, shape, dynamic, opsets):
    axis = data.draw(st.integers(0, len(shape) - 1))
    _, result = converted(shape, dynamic, f"y = Softmax<axis = {axis}>(x)", opsets[1], source=opsets[0])
    powers = np.exp(normal(*shape))
    over = axis if opsets[0] >= 13 else tuple(range(axis, len(shape)))
    assert_close(run(result, normal(*shape)), [powers / powers.sum(over, keepdims=True)])


@given(
    st.tuples(*[st.integers(2, 9)] * 4),
    st.booleans(),
    st.sampled_from(["nearest", "linear", "cubic"]),
    st.sampled_from(["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "half_pixel_symmetric"]),
    st.sampled_from(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]),
    st.sampled_from([9, 10, 13]),
)
def test_resize(sizes, dynamic, mode, coordinates, rounding, opset):
    # There onnxruntime's own rounding decides exact ties, and onnxfix's check refuses where they fall otherwise.
    assume((mode, coordinates) != ("nearest", "half_pixel_symmetric"))
    body = f'y = Resize<mode = "{mode}", coordinate_transformation_mode = "{coordinates}", nearest_mode = "{rounding}", axes = [2, 3]>(x, "", "", sizes)'
    shape = [1, 2, *sizes[:2]]
    model, result = converted(shape, dynamic, body, opset, sizes=list(sizes[2:]))
    assert_same(model, result, normal(*shape))


@pytest.mark.parametrize("opset", range(7, onnx.defs.onnx_opset_version() + 1))
def test_every_opset_from_an_old_and_a_new_export(opset):
    for name, shape in (("unit_opset9", (1, 3, 64, 64)), ("classifier_argmax_opset18", (2, 3, 32, 32))):
        source = onnx.load(EXPORTS / f"{name}.onnx")
        result = apply_passes(source, opset=opset, no_verify=True).model
        assert opset_of(result) == opset
        assert_same(source, result, normal(*shape))


@pytest.mark.parametrize(("opset", "ir_version"), [(9, 4), (11, 6), (13, 7), (17, 8)])
def test_the_ir_version_follows_the_opset_down(opset, ir_version):
    assert apply_passes(EXPORTS / "vit_opset20.onnx", opset=opset).model.ir_version == ir_version


@pytest.mark.parametrize("opset", [6, 30, "13", True])
def test_an_impossible_opset(opset):
    with pytest.raises(InputError, match="7 to 29"):
        apply_passes(EXPORTS / "resnet18.onnx", opset=opset)


def test_large_integers_stay_exact_where_the_opset_lacks_their_type():
    model = parse("g (int64[2] a, int64[2] b) => (int64[2] y) { y = Max(a, b) }")
    large = np.array([2**62 + 1, -(2**62) - 1])
    assert_close(run(apply_passes(model, opset=11).model, large, large - 1), [large])


def test_layer_norm_survives_a_large_mean_and_float16():
    for dtype, kind, x in ((np.float32, "float", normal(2, 64) + 1000), (np.float16, "float16", normal(2, 64) * 400)):
        model = parse(
            f"g ({kind}[2,64] x) => ({kind}[2,64] y) {{ y = LayerNormalization(x, s) }}", s=np.ones(64, dtype)
        )
        result = apply_passes(model, opset=13)
        exact = x.astype(dtype).astype(np.float64)
        assert_close(
            run(result.model, x), [((exact - exact.mean(1, keepdims=True)) / exact.std(1, keepdims=True)).astype(dtype)]
        )
        assert len(ops(result.model)) <= 10
        assert result.report["warnings"] == []


FUNCTION = """g (float[2,4] x) => (float[2,4] y) { h = local.Block<slope = 0.3>(x)\n y = local.Block(h) }
<domain: "local", opset_import: ["": 20]>
Block <slope: float = 0.1> (a) => (b) { t = %s(a)\n b = LeakyRelu<alpha: float = @slope>(t) }"""


def test_functions_are_inlined_to_convert_them():
    model = parse(FUNCTION % "Gelu", 20, 9, ', "local": 1')
    result = apply_passes(model, opset=13)
    assert not result.model.functions and [entry.domain for entry in result.model.opset_import] == [""]
    assert {each["check"]["verdict"] for each in result.report["passes"]} == {"passed"}
    assert_same(model, result.model, normal(2, 4))


def test_functions_stay_where_nothing_needs_them_gone():
    model = parse(FUNCTION % "Sin", 20, 9, ', "local": 1')
    assert ops(apply_passes(model, "onnxruntime").model) == ["Block", "Block"]
    assert "Block" not in ops(apply_passes(model, "tensorrt").model)


def test_other_domains_pass_through():
    model = parse(
        "g (float[2,4] x) => (float[2,4] y) { h = com.microsoft.Gelu(x)\n y = Mish(h) }", 18, 8, ', "com.microsoft": 1'
    )
    result = apply_passes(model, opset=11).model
    assert [(entry.domain, entry.version) for entry in result.opset_import] == [("", 11), ("com.microsoft", 1)]
    assert_same(model, result, normal(2, 4))


def test_a_refusal_gives_the_true_reason_and_partial_keeps_one_opset():
    model = parse("g (float[2,2] x) => (float y) { h = Mish(x)\n y = Det(h) }", 18)
    with pytest.raises(UnsupportedError, match="opset 9 has no Det"):
        apply_passes(model, opset=9)
    result = apply_passes(model, opset=9, allow_partial=True)
    assert (result.report["status"], opset_of(result.model)) == ("partial", 18)
    assert "PARTIAL" in str(result)
    assert_same(model, result.model, normal(2, 2))


def test_a_kernel_that_an_old_onnxruntime_lacks_is_cast_around():
    double = parse("g (double[1,1,3] x) => (double[1,1,2] y) { y = Conv(x, w) }", w=np.ones((1, 1, 2)))
    result = apply_passes(double, "onnxruntime:1.16")
    assert ops(result.model) == ["Cast", "Conv", "Cast"]
    assert "float64 is computed in float32" in result.report["warnings"][0]


def test_quantized_weights_stay_small_where_the_opset_cannot_hold_their_form():
    text = "g (float[2,512] x) => (float[2,512] y) { w = DequantizeLinear(q, s)\n y = MatMul(x, w) }"
    model = parse(text, q=(normal(512, 512) * 30).astype(np.int8), s=abs(normal(512)))
    result = apply_passes(model, opset=11).model
    assert result.ByteSize() < 1.1 * model.ByteSize()
    assert_same(model, result, normal(2, 512))
