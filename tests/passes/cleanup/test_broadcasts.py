"""A constant is not broadcast into the file where the runtime can do that."""

import numpy as np
import pytest
from helpers import assert_same, normal, ops, parse

import onnxfix

X = normal(4, 100, 64)


def repaired(body, target, **constants):
    text = f"g (float[4,100,64] x) => (float[4,100,64] y) {{ {body} }}"
    model = parse(text, **constants)
    result = onnxfix.apply_passes(model, target, no_confirm=True)
    assert bool(result.report["warnings"]) == (result.model.ByteSize() > model.ByteSize() + X.nbytes // 2)
    assert_same(model, result.model, X)
    return result.model


@pytest.mark.parametrize(
    ("body", "want"),
    [("y = Add(x, e)", ["Add"]), ("m = ReduceMax<axes = [1]>(x)  y = Add(m, e)", ["Expand", "ReduceMax", "Add"])],
)
def test_a_folded_broadcast_is_stored_once(body, want):
    result = repaired(f"e = Expand(row, shape)  {body}", "tensorrt", row=normal(4, 1, 64), shape=[4, 100, 64])
    assert ops(result) == want
    assert result.ByteSize() < 2000


def test_the_users_own_constant_stays():
    assert ops(repaired("i = Identity(x)  y = Add(i, c)", "tensorrt", c=np.ones_like(X))) == ["Add"]


def test_a_target_without_expand_gets_the_whole_constant(tmp_path):
    (tmp_path / "t.toml").write_text('format = 1\ntitle = "T"\noperators = "Add ReduceMax"')
    body = "e = Expand(row, shape)  m = ReduceMax<axes = [1]>(x)  y = Add(m, e)"
    assert ops(repaired(body, tmp_path / "t.toml", row=normal(64), shape=[4, 100, 64])) == ["ReduceMax", "Add"]


@pytest.mark.parametrize("node", ["Add(x, w)", "Mul(w, x)", "Div(x, w)", "Sub(w, x)"])
def test_a_vector_stays_one_for_opencv_4_6(node):
    assert repaired(f"y = {node}", "opencv:4.6", w=normal(64) + 5).ByteSize() < 2000
