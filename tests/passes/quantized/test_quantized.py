"""Quantized models, as onnxruntime's own quantizers write them and in forms made by hand."""

import functools
import logging
import tempfile
from pathlib import Path

import judge
import numpy as np
import onnx
import pytest
import tensorrt_rtx  # noqa: F401 (imported once, before the forks)
from helpers import assert_same, entry, nodes, normal, ops, parse, run
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

from onnxfix import UnsupportedError, apply_passes
from onnxfix._evaluate.evaluator import Evaluator
from onnxfix._graph.reading import read_model

RTX = "tensorrt:rtx"
MICROSOFT = ', "com.microsoft": 1'
IMAGE = normal(2, 3, 8, 8, seed=9)
TOKENS = np.array([[3, 1, 4, 1, 5]])
QUANTIZERS = {"QuantizeLinear", "DequantizeLinear"}
SYMMETRIC = {"extra_options": {"ActivationSymmetric": True}}
OPERATORS = {"quant_format": QuantFormat.QOperator}


def convolutional(opset):
    return parse(
        """g (float[n,3,8,8] x) => (float[n,4] y) {
            a = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)
            b = LeakyRelu(a)
            c = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b)
            d = Conv(c, w2)
            e = Add(c, d)
            f = Concat<axis = 1>(e, d)
            big = Resize<mode = "linear">(f, none, twice)
            h = GlobalAveragePool(big)
            i = Flatten(h)
            y = Gemm<transB = 1>(i, w3, b3)
        }""",
        opset=opset,
        w1=normal(4, 3, 3, 3, seed=1),
        b1=normal(4, seed=2),
        w2=normal(4, 4, 1, 1, seed=3),
        w3=normal(4, 8, seed=4),
        b3=normal(4, seed=5),
        none=np.zeros(0, np.float32),
        twice=[1.0, 1.0, 2.0, 2.0],
    )


def recurrent(opset):
    return parse(
        """g (int64[1,t] x) => (float[t,2,1,3] y) {
            a = Gather(table, x)
            b = Transpose<perm = [1, 0, 2]>(a)
            c = MatMul(b, w)
            y = LSTM<hidden_size = 3, direction = "bidirectional">(c, into, again, bias)
        }""",
        opset=opset,
        table=normal(9, 6, seed=1),
        w=normal(6, 4, seed=2),
        into=normal(2, 12, 4, seed=3) / 3,
        again=normal(2, 12, 3, seed=4),
        bias=normal(2, 24, seed=5),
    )


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.feeds = iter({"x": normal(1, 3, 8, 8, seed=seed)} for seed in range(3))

    def get_next(self):
        return next(self.feeds, None)


def quantized(model, quantize, **options):
    with tempfile.TemporaryDirectory() as folder:
        logging.disable(logging.WARNING)
        try:
            quantize(model, Path(folder) / "out.onnx", **options)
        finally:
            logging.disable(logging.NOTSET)
        return onnx.load(Path(folder) / "out.onnx")


def static(opset=17, **options):
    quantize = functools.partial(quantization.quantize_static, calibration_data_reader=Calibration())
    return quantized(convolutional(opset), quantize, **options)


def dynamic(make):
    return quantized(make(17), quantization.quantize_dynamic)


def assert_built(model, *arrays):
    assert judge.isolated(lambda: judge.rtx_refusal(model, arrays) or "built") == "built"


def output_step(model):
    scale = next(node for node in model.graph.node if node.output[0] == "y").input[1]
    return next(numpy_helper.to_array(tensor) for tensor in model.graph.initializer if tensor.name == scale)


@pytest.mark.parametrize(
    ("make", "x"),
    [(static, IMAGE), (lambda: dynamic(convolutional), IMAGE), (lambda: dynamic(recurrent), TOKENS)],
    ids=["static", "dynamic", "dynamic-lstm"],
)
def test_the_default_quantizers_need_the_flag_and_then_build(make, x):
    model = make()
    with pytest.raises(UnsupportedError, match="--dequantize"):
        apply_passes(model, RTX, no_verify=True)
    result = apply_passes(model, RTX, dequantize=True)
    assert_same(model, result.model, x)
    assert "the weights take" in entry(result, "quantized-to-float")["summary"]
    assert entry(result, "quantized-to-float")["check"]["verdict"] == "passed"
    assert_built(result.model, x)


@pytest.mark.parametrize(
    "options",
    [{"per_channel": True, "opset": 11}, {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QInt8}],
    ids=["int8", "uint8"],
)
def test_symmetric_qoperators_stay_in_int8_without_a_flag(options):
    model = static(**OPERATORS, **SYMMETRIC, **options)
    result = apply_passes(model, RTX)
    producers = {node.output[0]: node.op_type for node in nodes(result.model)}
    convolutions = [node for node in nodes(result.model) if node.op_type == "Conv"]
    assert [[producers[name] for name in node.input[:2]] for node in convolutions] == [["DequantizeLinear"] * 2] * 2
    assert np.abs(run(result.model, IMAGE)[0] - run(model, IMAGE)[0]).max() <= 1.01 * output_step(model)
    assert_built(result.model, IMAGE)


@pytest.mark.parametrize("target", [RTX, "tvm"])
def test_asymmetric_qoperators(target):
    model = static(**OPERATORS, activation_type=QuantType.QUInt8)
    result = apply_passes(model, target, dequantize=target == RTX)
    assert not any(op.startswith("QLinear") for op in ops(result.model))
    assert bool(QUANTIZERS & set(ops(result.model))) == (target == "tvm")
    assert np.abs(run(result.model, IMAGE)[0] - run(model, IMAGE)[0]).max() <= 1.01 * output_step(model)


MOVERS = {
    "pad": "m = Pad(q, pads)",
    "clip": "m = Clip(q, low)",
    "split": "first, m = Split<axis = 1>(q)",
    "concat": "m = Concat<axis = 0>(q, q)",
    "resize": 'm = Resize<mode = "linear">(q, , twice)',
}


@pytest.mark.parametrize("mover", MOVERS)
@pytest.mark.parametrize(("zero_point", "flag"), [(128, False), (30, True)])
def test_operators_on_the_integers_themselves(mover, zero_point, flag):
    model = parse(
        f"g (float[2,4] x) => (float[?,?] y) {{ q = QuantizeLinear(x, s, z) {MOVERS[mover]} y = DequantizeLinear(m, s, z) }}",
        s=0.0213,
        z=np.uint8(zero_point),
        pads=[0, 1, 0, 2],
        low=np.uint8(100),
        twice=[1.0, 2.0],
    )
    result = apply_passes(model, RTX, dequantize=flag).model
    assert bool(QUANTIZERS & set(ops(result))) != flag
    assert_same(model, result, normal(2, 4) * 2)


@pytest.mark.parametrize(("zero_point", "flag"), [(128, False), (30, True)])
def test_quantized_inputs_and_outputs_keep_their_types(zero_point, flag):
    model = parse(
        "g (uint8[2,4] x) => (uint8[2,4] y) { a = DequantizeLinear(x, s, z) b = Neg(a) y = QuantizeLinear(b, s, z) }",
        s=0.0213,
        z=np.uint8(zero_point),
    )
    result = apply_passes(model, RTX, dequantize=flag, keep_io=True).model
    assert_same(model, result, np.array([[0, 1, 127, 128], [129, 200, 254, 255]]))


def test_weights_near_their_zero_point_become_symmetric():
    def layer(weights):
        text = "g (float[2,2] x) => (float[2,2] y) { w = DequantizeLinear(q, s, z) y = MatMul(x, w) }"
        return parse(text, q=np.uint8(weights), s=[0.5, 0.25], z=np.uint8([100, 7]))

    model = layer([[0, 7], [227, 134]])
    result = apply_passes(model, RTX).model
    assert "DequantizeLinear" in ops(result)
    assert_same(model, result, normal(2, 2))
    with pytest.raises(UnsupportedError, match="--dequantize"):
        apply_passes(layer([[0, 7], [228, 134]]), RTX)


def test_quantizers_inside_a_branch():
    branch = "() => (float[2,4] {0}) {{ q{0} = QuantizeLinear(x, s, {1}) {0} = DequantizeLinear(q{0}, s, {1}) }}"
    model = parse(
        f"""g (float[2,4] x, bool c) => (float[2,4] y) {{
            y = If(c) <then_branch = t {branch.format("a", "z")}, else_branch = e {branch.format("b", "half")}>
        }}""",
        s=0.0213,
        z=np.uint8(30),
        half=np.uint8(128),
    )
    result = apply_passes(model, RTX, dequantize=True).model
    assert ops(result).count("QuantizeLinear") == 1
    for condition in (True, False):
        assert_same(model, result, normal(2, 4) * 3, np.array(condition))


@pytest.mark.parametrize("group", [1, 2])
def test_integer_sums_beyond_float32_stay_exact(group):
    weights = np.random.default_rng(0).integers(200, 256, (2, 120 // group, 3, 3)).astype(np.uint8)
    model = parse(
        f"""g (float[1,120,3,3] x) => (int32[1,2,1,1] y) {{
            q, s, z = DynamicQuantizeLinear(x)
            y = ConvInteger<group = {group}>(q, w, z)
        }}""",
        w=weights,
    )
    x = np.abs(normal(1, 120, 3, 3)) + 30
    assert run(model, x)[0].min() > 2**24
    assert_same(model, apply_passes(model, RTX, dequantize=True).model, x)


def random_bytes(*shape):
    return np.random.default_rng(1).integers(0, 256, shape).astype(np.uint8)


PACKED = {
    "4 bits": ("MatMulNBits<K = 40, N = 3, bits = 4, block_size = 16>(x, b, s)", random_bytes(3, 3, 8), None),
    "8 bits": ("MatMulNBits<K = 40, N = 3, bits = 8, block_size = 16>(x, b, s, z)", random_bytes(3, 3, 16), random_bytes(9)),
    "packed zero points": (
        "MatMulNBits<K = 40, N = 3, bits = 4, block_size = 16, accuracy_level = 1>(x, b, s, z)",
        random_bytes(3, 3, 8),
        random_bytes(3, 2),
    ),
    "float zero points": (
        "MatMulNBits<K = 40, N = 3, bits = 4, block_size = 16>(x, b, s, z)",
        random_bytes(3, 3, 8),
        normal(9) + 8,
    ),
    "fp4": ("MatMulBnb4<K = 40, N = 3, quant_type = 0, block_size = 16>(x, b, s)", random_bytes(60), None),
    "nf4": ("MatMulBnb4<K = 40, N = 3, quant_type = 1, block_size = 16>(x, b, s)", random_bytes(60), None),
}  # fmt: skip


@pytest.mark.parametrize("form", PACKED)
def test_packed_weights(form):
    call, codes, zero_points = PACKED[form]
    text = f"g (float[n,40] x) => (float[n,3] y) {{ y = com.microsoft.{call} }}"
    further = {} if zero_points is None else {"z": zero_points}
    model = parse(text, domains=MICROSOFT, b=codes, s=normal(9), **further)
    with pytest.raises(UnsupportedError, match="--dequantize"):
        apply_passes(model, "tvm", no_verify=True)
    result = apply_passes(model, "tvm", dequantize=True)
    assert ops(result.model) == ["MatMul"]
    assert any("times as large" in warning for warning in result.report["warnings"])
    assert_same(model, result.model, normal(2, 40))


@pytest.mark.parametrize("dtype", [TensorProto.INT4, TensorProto.UINT4, TensorProto.UINT8])
def test_a_packed_table(dtype):
    text = "g (int64[n] x) => (float[n,32] y) { y = com.microsoft.GatherBlockQuantized<block_size = 16>(table, x, s) }"
    model = parse(text, opset=21, ir=10, domains=MICROSOFT, s=normal(5, 2))
    shape = [5, 16 if dtype == TensorProto.UINT8 else 32]
    model.graph.initializer.append(helper.make_tensor("table", dtype, shape, random_bytes(80).tobytes(), raw=True))
    assert_same(model, apply_passes(model, "tvm", dequantize=True).model, np.array([4, 0, 2]))


def test_the_flag_changes_nothing_that_the_target_takes():
    model = static()
    assert ops(apply_passes(model, "onnxruntime:vnni", dequantize=True).model) == ops(model)


@pytest.mark.parametrize("zero_points", ["", ", x_zero, w_zero"])
def test_the_reference_adds_the_largest_products_exactly(zero_points):
    """onnxruntime's own kernel saturates on these, on x86 without VNNI."""
    weights = np.array([[127, -128]] * 64, np.int8)
    zeros = {"x_zero": np.uint8(0), "w_zero": np.int8(0)}
    text = f"g (uint8[2,64] x) => (int32[2,2] y) {{ y = MatMulInteger(x, w{zero_points}) }}"
    (got,) = Evaluator(read_model(parse(text, w=weights, **zeros))).run({"x": np.full((2, 64), 255, np.uint8)})
    assert got.tolist() == [[64 * 255 * 127, 64 * 255 * -128]] * 2


@pytest.mark.parametrize(
    ("make", "x"),
    [
        (lambda: static(per_channel=True), IMAGE),
        (lambda: static(activation_type=QuantType.QUInt8, **OPERATORS), IMAGE),
        (lambda: dynamic(recurrent), TOKENS),
    ],
    ids=["qdq", "operators", "dynamic-lstm"],
)
def test_onnxruntime_gets_weights_whose_products_cannot_saturate(make, x):
    def largest_int8(model):
        weights = map(numpy_helper.to_array, model.graph.initializer)
        return max((np.abs(w.astype(int)).max() for w in weights if w.dtype == np.int8 and w.ndim > 1), default=0)

    model = make()
    result = apply_passes(model, "onnxruntime")
    assert largest_int8(result.model) == 0 < 64 < largest_int8(model)
    assert set(ops(result.model)) <= set(ops(model))
    (want,) = Evaluator(read_model(model)).run({"x": x})
    np.testing.assert_allclose(run(result.model, x)[0], want, atol=1e-5)
    assert largest_int8(apply_passes(model, "onnxruntime:vnni").model) > 64
