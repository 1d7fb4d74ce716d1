"""Constant folding, and --simplify."""

import numpy as np
import pytest
from helpers import EXPORTS, assert_close, assert_same, entry, normal, ops, parse, run

from onnxfix import apply_passes


def test_onnxsim_folds_what_is_not_shape_arithmetic():
    model = parse(
        "g (float[3] x) => (float[3] y) { e = Exp(c)\n i = Identity(e)\n y = Mul(x, i)\n dead = Relu(x) }",
        c=[0.0, 1, 2],
    )
    result = apply_passes(model).model
    assert ops(result) == ["Mul"]
    assert_close(run(result, np.ones(3)), [np.exp(np.arange(3, dtype=np.float32))])


def test_random_operators_and_large_results_are_not_folded():
    text = """g (float[1] x) => (float[2000,2000] y) {
        big = ConstantOfShape<value = float[1] {1}>(shape)
        noise = RandomNormal<shape = [1]>()
        y = Sum(x, big, noise)
    }"""
    result = apply_passes(parse(text, shape=[2000, 2000])).model
    assert ops(result) == ["ConstantOfShape", "RandomNormal", "Sum"]
    assert result.ByteSize() < 1000


def test_a_weight_is_folded_only_where_the_target_needs_a_constant():
    text = "g (float[1,64,4,4] x) => (float[1,64,2,2] y) { w = Transpose<perm = [1,0,2,3]>(raw)\n y = Conv(x, w) }"
    model = parse(text, 9, 4, raw=normal(64, 64, 3, 3))
    assert ops(apply_passes(model, "onnxruntime").model) == ["Transpose", "Conv"]
    assert ops(apply_passes(model, "tensorrt:6.0").model) == ["Conv"]


def test_simplify_fuses_and_is_checked():
    result = apply_passes(EXPORTS / "resnet18.onnx", simplify=True)
    assert "BatchNormalization" not in ops(result.model)
    assert entry(result, "simplify")["check"]["verdict"] == "passed"
    assert not result.model.metadata_props


def test_simplify_may_reuse_a_name_for_another_shape():
    result = apply_passes(EXPORTS / "vit_external_data.onnx", simplify=True)
    assert (entry(result, "simplify")["check"]["verdict"], result.report["warnings"]) == ("passed", [])


@pytest.mark.parametrize("mode", ["cubic", "nearest"])
def test_a_node_that_reads_only_weights_is_folded_for_a_target_that_objects_to_it(mode):
    text = f"""g (float[1,48,13,13] x) => (float[1,48,13,13] y) {{ p = Resize<mode = "{mode}">(table, , , sizes)
        y = Add(x, p) }}"""
    model = parse(text, table=normal(1, 48, 37, 37), sizes=[1, 48, 13, 13])
    result = apply_passes(model, "opencv:4.14").model
    assert ops(result) == ["Add"]
    assert_same(model, result, normal(1, 48, 13, 13))
