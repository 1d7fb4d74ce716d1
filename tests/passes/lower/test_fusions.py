"""Spelled-out Gelu and normalizations become one node, for a target that takes it."""

import numpy as np
import pytest
from helpers import assert_same, entry, normal, ops, parse

import onnxfix

X = normal(2, 3, 8) * 2 + 1
NUMBERS = {
    **{"one": 1.0, "two": 2.0, "three": 3.0, "half": 0.5, "root": 1.41421, "inverse": 0.5**0.5, "e": 1e-5},
    **{"k": 0.044715, "r": 0.7978845608, "last": [-1], "both": [1, 2], "middle": [1]},
    **{"w": normal(8), "b": normal(1, 1, 8, seed=1), "plane": normal(3, 8), "column": normal(3, 1)},
}
ERF = "a = Div(x, root)  f = Erf(a)  g = Add(f, one)"
GELU = f"{ERF}  d = Mul(x, g)  y = Mul(d, half)"


def standardized(axes="last"):
    return f"""m = ReduceMean(x, {axes})  c = Sub(x, m)  p = Pow(c, two)  v = ReduceMean(p, {axes})
        a = Add(v, e)  s = Sqrt(a)  d = Div(c, s)"""


LAYER_NORM = f"{standardized()}  u = Mul(d, w)  y = Add(u, b)"


def model_of(body, opset=23, outputs="y"):
    used = {name: value for name, value in NUMBERS.items() if f"({name}," in body or f" {name})" in body}
    declared = ", ".join(f"float[n,3,8] {name}" for name in outputs)
    return parse(f"net (float[n,3,8] x) => ({declared}) {{ {body} }}", opset, ir=10, **used)


def repaired(model, target="onnxruntime", **options):
    result = onnxfix.apply_passes(model, target, no_confirm=True, **options)
    assert not result.report["warnings"]
    assert_same(model, result.model, X)
    return result


@pytest.mark.parametrize(
    ("body", "want"),
    [
        (GELU, ["Gelu"]),
        ("a = Mul(inverse, x)  f = Erf(a)  g = Add(one, f)  d = Mul(half, g)  y = Mul(x, d)", ["Gelu"]),
        (
            """a = Mul(x, r)  c = Mul(k, x)  d = Mul(c, x)  f = Add(one, d)  g = Mul(a, f)  t = Tanh(g)
            u = Add(one, t)  v = Mul(half, x)  y = Mul(v, u)""",
            ["Gelu"],
        ),
        (LAYER_NORM, ["LayerNormalization"]),
        (f"{standardized('both')}  y = Mul(plane, d)", ["LayerNormalization"]),
        (f"{standardized()}  u = Mul(d, column)  y = Add(u, b)", ["LayerNormalization", "Mul", "Add"]),
        (
            "p = Pow(x, two)  v = ReduceMean(p, last)  a = Add(v, e)  s = Sqrt(a)  i = Div(one, s)  d = Mul(x, i) "
            "y = Mul(w, d)",
            ["RMSNormalization"],
        ),
    ],
)
def test_a_formula_is_fused(body, want):
    assert ops(repaired(model_of(body)).model) == want


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (model_of(GELU.replace("root", "two")), {}),
        (model_of(GELU, outputs="yg"), {}),
        (model_of(f"{standardized('middle')}  y = Mul(d, w)"), {}),
        (model_of(GELU, opset=19), {}),
        (model_of(GELU), {"target": "generic"}),
        (model_of(GELU, opset=20), {"target": "tensorrt"}),
        (model_of(LAYER_NORM, opset=18), {"skip": "fuse-layer-norm"}),
    ],
    ids=["another formula", "a part is read", "another axis", "older opset", "no runtime", "no operator", "skipped"],
)
def test_what_is_not_fused(model, options):
    assert ops(repaired(model, **options).model) == ops(model)


def test_a_fusion_happens_in_the_opset_that_is_written():
    result = repaired(model_of(GELU, opset=13), opset=20)
    assert entry(result, "fuse-gelu")["summary"] == "5 nodes -> 1 Gelu"


def test_a_rule_that_the_user_names_is_not_undone():
    model = model_of("y = LayerNormalization(x, w)")
    assert "LayerNormalization" not in ops(repaired(model, passes=["layer-norm", "default"]).model)


def test_the_fused_form_is_safe_in_float16():
    model = model_of(LAYER_NORM, opset=18)
    result = onnxfix.apply_passes(model, "tensorrt", fp16=True, no_confirm=True, input_data={"x": X * np.float32(300)})
    assert ops(result.model) == ["LayerNormalization"]
