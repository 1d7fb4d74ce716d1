"""Inference of types, shapes and small values, and the arithmetic of symbols. Folding trusts all of it."""

import re

import numpy as np
import onnx
import pytest
from helpers import normal, parse, run

from onnxfix._files.load import load
from onnxfix._graph import symbolic
from onnxfix._graph.inference import facts_of
from onnxfix._graph.shapes import zero_hazards
from onnxfix._graph.sizes import Size
from onnxfix._graph.values import elements


def facts(inputs, body, **constants):
    return facts_of(load(parse(f"g ({inputs}) => (y) {{ {body} }}", **constants)))


def test_a_reshape_is_followed_through_its_computed_shape():
    found = facts(
        "float[n,t,12] x",
        "s = Shape<end=2>(x) c = Concat<axis=0>(s, rest) r = Reshape(x, c) f = Flatten<axis=2>(r) y = Reshape(f, c)",
        rest=[-1, 4],
    )
    assert found["r"].shape == found["y"].shape == ("n", "t", 3, 4)
    assert found["f"].shape == (symbolic.product(["n", "t"]), 12)
    assert str(found["f"]) == "float32[?,12]"


def test_one_name_on_two_inputs_proves_nothing_until_they_meet():
    found = facts(
        "float[n,3] a, float[n,3] b", "sa = Shape(a) sb = Shape(b) same = Equal(sa, sb) y = Add(b, a) t = Neg(b)"
    )
    assert elements(found["same"]).tolist() == [None, True]
    assert found["y"].shape == found["a"].shape != found["b"].shape
    assert found["t"].declaration().shape == ("n", 3)


def test_a_loop_keeps_only_the_sizes_that_every_iteration_keeps():
    body = """y = Loop(count, , x) <body = b (int64 i, bool c, float[] s) => (bool d, float[] u) {
        d = Identity(c) u = Concat<axis=0>(s, s) }>"""
    assert str(facts("float[2,3] x, int64 count", body)["y"]) == "float32[?,3]"


def test_an_invalid_node_is_named_and_hides_no_other():
    found = facts("float[2,3] x", "bad = MatMul(x, x) y = Neg(x)")
    assert list(found.errors) == ["bad"]
    assert (str(found["bad"]), str(found["y"])) == ("float32[...]", "float32[2,3]")


def test_a_zero_is_a_hazard_only_where_the_inputs_axis_need_not_be_empty():
    both = symbolic.product(["n", "t", 2])
    assert zero_hazards(("n", "t", 8), ("n", symbolic.product(["t", 2]), 4)) == []
    assert zero_hazards(("n", "t", 8), (both, 4)) == [0]
    assert zero_hazards((both, 4), ("n", "t", 8)) == [1]
    assert zero_hazards((6, 4), ("n", None)) == []


def value_of(size, known):
    """None while it has an unknown without a value."""
    value = Size.of(size).substituted(lambda atom: known.get(Size.of(atom)))
    return value.offset if value.is_fixed else None


# Each reads the tensor X and writes Y, of the same rank. S is the shape of any earlier tensor, and A an axis.
PHRASES = [
    "Y = Transpose<perm=[2,0,1]>(X)",
    "Y = Concat<axis=A>(X, X)",
    "Y = Slice(X, one, end, axisA)",
    "Yn = Gather(S, axisA) Ym = Sub(Yn, one) Yp = Max(Ym, one) Ys = Slice(X, Yp, end, axisA) Y = Concat<axis=A>(Ys, X)",
    "Ys = Slice(X, minus, end, axisA) Yt = Slice(X, zero, minus, axisA) Y = Concat<axis=A>(Yt, Ys)",
    "Yn = Gather(S, axisA) Ym = Sub(one, Yn) Yt = Slice(X, Ym, end, axisA) Y = Concat<axis=A>(X, Yt)",
    "Ys = Shape(X) Ya = Add(Ys, S) Yd = Div(Ya, halves) Ym = Min(Yd, Ys) Y = ConstantOfShape(Ym)",
    "Ys = Shape(X) Yb = Sub(Ys, S) Yd = Div(Yb, halves) Yn = Neg(Yd) Ym = Max(Yn, repeats) Y = ConstantOfShape(Ym)",
    "Ys = Shape(X) Yd = Div(S, Ys) Ya = Add(Yd, halves) Y = ConstantOfShape(Ya)",
    "Yp = Concat<axis=0>(S, halves) Y = Pad(X, Yp)",
    "Yn = Gather(S, from) Ym = Gather(S, by) Ya = Add(Yn, Ym) Yr = Range(Ym, Ya, by) Yc = Cast<to=1>(Yr) Y = Reshape(Yc, column)",
    "Y = Slice(X, zero, end, axisA)",
    "Y = Slice(X, minus, start, axisA, minus)",
    "Yn = Gather(S, axisA) Y = Slice(X, zero, Yn, axisA)",
    "Y = Pad(X, pads)",
    "Y = Tile(X, repeats)",
    "Y = ReduceSum(X, axisA)",
    "Y = Resize(X, , scales)",
    "Y = Resize(X, , , S)",
    "Y = ConstantOfShape(S)",
    "Yr = ReduceSum(X) Y = Expand(Yr, S)",
    "Yr = ReduceSum(X, axisA) Y = Add(X, Yr)",
    "Yf = Flatten<axis=A>(X) Y = Unsqueeze(Yf, axisA)",
    "Y = Reshape(X, keep)",
    "Ys = Shape(X) Yn = Gather(Ys, axisA) Yc = Concat<axis=0>(minus, Yn, one) Y = Reshape(X, Yc)",
    "Ym = Mul(S, repeats) Yd = Div(Ym, halves) Y = ConstantOfShape(Yd)",
    "Ys = Shape(X) Ye = Equal(Ys, S) Yw = Where(Ye, Ys, repeats) Y = ConstantOfShape(Yw)",
    "Yp = ReduceProd<keepdims=0>(S) Yr = Range(from, Yp, by) Yc = Cast<to=1>(Yr) Y = Reshape(Yc, column)",
]
CONSTANTS = {
    **{f"axis{axis}": [axis] for axis in range(3)},
    **{"zero": [0], "one": [1], "minus": [-1], "end": [2**63 - 1], "start": [-(2**63)], "from": 0, "by": 1},
    **{"pads": [0, 1, 0, 2, 0, 0], "repeats": [2, 1, 2], "halves": [2, 1, 1], "keep": [0, -1, 1]},
    **{"scales": [1, 2, 1.5], "column": [-1, 1, 1]},
}


def random_model(rng):
    tensors = ["p", "q"]
    lines = []
    for step in range(5):
        phrase = PHRASES[rng.integers(len(PHRASES))]
        words = {"X": rng.choice(tensors), "Y": f"t{step}", "S": f"s{step}", "A": str(rng.integers(3))}
        lines.append(f"s{step} = Shape({rng.choice(tensors)})")
        lines.append(re.sub(r"[XYSA](?![a-z]{2})", lambda match, words=words: words[match[0]], phrase))
        tensors.append(f"t{step}")
    model = parse(f"g (float[n,4,w] p, float[n,h,w] q) => (t4) {{ {' '.join(lines)} }}", **CONSTANTS)
    model.graph.ClearField("output")
    model.graph.output.extend(onnx.ValueInfoProto(name=node.output[0]) for node in model.graph.node)
    return model


@pytest.mark.parametrize("seed", range(12))
def test_what_is_inferred_holds_in_onnxruntime(seed):
    """Each static size and known element is the real one, and each symbol stands for one number."""
    rng = np.random.default_rng(seed)
    claims = 0
    for _ in range(25):
        model = random_model(rng)
        found = facts_of(load(model))
        assert not found.errors
        # The inputs break the promise of their names, as real ones do.
        n, m, h, w, v = rng.integers(1, 6, 5)
        feed = normal(n, 4, w), normal(m, h, v)
        names = ["p", "q", *(port.name for port in model.graph.output)]
        known = {}
        for name, array in zip(names, [*feed, *run(model, *feed)], strict=True):
            fact = found[name]
            assert fact.dtype == onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            pairs = list(zip(fact.shape, array.shape, strict=True))
            if (values := elements(fact)) is not None:
                pairs += zip(values.flat, array.flat, strict=True)
            for claim, real in pairs:
                if claim is not None and (claimed := value_of(claim, known)) is not None:
                    assert claimed == real, (name, onnx.printer.to_text(model))
                    claims += 1
                elif claim is not None and [Size.of(claim)] == list(map(Size.of, Size.of(claim).atoms)):
                    known[Size.of(claim)] = real
    assert claims > 500


def test_a_cache_and_its_new_rows_have_one_size_wherever_they_are_joined():
    text = """g (float[b,past,8] k, float[b,new,8] x) => (float[?,?,?] y) {
        first = Concat<axis = 1>(k, x)  second = Concat<axis = 1>(x, k)
        ks = Shape(k)  xs = Shape(x)  sums = Add(ks, xs)  total = Gather(sums, one)  positions = Range(zero, total, one)
        heads = Reshape(first, split)  y = Add(first, second) }"""
    found = facts_of(load(parse(text, zero=0, one=1, split=[0, -1, 2, 4])))
    lengths = {found[name].shape[1] for name in ("first", "second", "heads", "y")} | {found["positions"].shape[0]}
    assert lengths == {Size.of("past") + Size.of("new")}
