"""Inference of types, shapes and small values, and the arithmetic of symbols. Folding trusts all of it."""

import math
import re

import numpy as np
import onnx
import pytest
from helpers import normal, parse, run

from onnxfix._files.load import load
from onnxfix._graph import symbols
from onnxfix._graph.facts import declared_size
from onnxfix._graph.inference import facts_of
from onnxfix._graph.shapes import zero_hazards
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
    assert found["f"].shape == (symbols.product(["n", "t"]), 12)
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
    both = symbols.product(["n", "t", 2])
    assert zero_hazards(("n", "t", 8), ("n", symbols.product(["t", 2]), 4)) == []
    assert zero_hazards(("n", "t", 8), (both, 4)) == [0]
    assert zero_hazards((both, 4), ("n", "t", 8)) == [1]
    assert zero_hazards((6, 4), ("n", None)) == []


def value_of(size, known):
    """None where a factor has no value yet."""
    number, names = symbols.factors(size)
    return number * math.prod(known[name] for name in names.elements()) if names.keys() <= known.keys() else None


def test_symbols_agree_with_numbers():
    rng = np.random.default_rng(0)
    choices = ["a", "b", "c", 1, 2, 3, 0]
    for _ in range(300):
        first, second = ([choices[i] for i in rng.integers(7, size=rng.integers(4))] for _ in range(2))
        known = dict(zip("abc", rng.integers(4, size=3).tolist(), strict=True))
        above, below = symbols.product(first), symbols.product(second)
        assert value_of(above, known) == math.prod(known.get(factor, factor) for factor in first)
        assert symbols.product(first + second) == symbols.product([below, above])
        if 0 not in first + second:
            assert symbols.quotient(symbols.product(first + second), below) == above
        if (ratio := symbols.quotient(above, below)) is not None:
            assert value_of(ratio, known) * value_of(below, known) == value_of(above, known)
        if symbols.vanishes_with(above, below) and value_of(above, known) == 0:
            assert value_of(below, known) == 0
    assert symbols.product(["a", -1]) is None
    assert declared_size(symbols.product(["a", 2])) is None


# Each reads the tensor X and writes Y, of the same rank. S is the shape of any earlier tensor, and A an axis.
PHRASES = [
    "Y = Transpose<perm=[2,0,1]>(X)",
    "Y = Concat<axis=A>(X, X)",
    "Y = Slice(X, one, end, axisA)",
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


@pytest.mark.parametrize("seed", range(4))
def test_what_is_inferred_holds_in_onnxruntime(seed):
    """Each static size and known element is the real one, and each symbol stands for one number."""
    rng = np.random.default_rng(seed)
    claims = 0
    for _ in range(25):
        model = random_model(rng)
        found = facts_of(load(model))
        assert not found.errors
        # The inputs break the promise of their names, as real ones do.
        feed = normal(2, 4, 5), normal(3, 2, 7)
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
                elif isinstance(claim, str):
                    known[claim] = real
    assert claims > 500
