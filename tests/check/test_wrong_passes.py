"""Users' passes that agree with the original on mild noise. The wrong ones are caught, and the right ones go through."""

import re

import numpy as np
import onnx_graphsurgeon as gs
import pytest
from helpers import entry, normal, parse

from onnxfix import VerificationError, apply_passes

END = 2**63 - 1
UNARY = "(float[4,16] x) => (float[4,16] y)"
BINARY = "(float[4,16] x, float[4,16] z) => (float[4,16] y)"
TEST = "(float[4,16] x, float[4,16] z) => (bool[4,16] y)"
MASKED = "(bool[4,16] m, float[4,16] x, float[4,16] z) => (float[4,16] y)"
INDICES = "(float[4,16] x) => (int64[4,1] y)"
INTEGERS = "(int64[4,16] x, int64[4,16] z) => (int64[4,16] y)"
ROWS = "(float[n,t] x) => (float[?,?] y)"
PAIR = "(float[n,t] x, float[n,t] z) => (float[?,?] y)"
IMAGE = "(float[n,2,h,w] x) => (float[?,?,?,?] y)"
LARGE_IMAGE = "(float[1,16,200,200] x) => (float[1,16,200,200] y)"
NORM = "mean = ReduceMean<axes=[1]>(x) d = Sub(x, mean) q = Mul(d, d) v = ReduceMean<axes=[1]>(q)"
FOUND = "a = Greater(x, #0.0) n = NonZero(a) f = Cast<to=1>(n)"
IF = (
    "y = If(c) <then_branch = t () => (float[4,16] p) {{ {} }}, else_branch = e () => (float[4,16] q) {{ q = Neg(x) }}>"
)
CONSTANTS = {
    "kernel": normal(3, 2, 3, 3),
    "scaled_kernel": normal(3, 2, 3, 3) * 1.7,
    "gain": normal(16),
    "first": normal(16, 8),
    "second": normal(8, 16, seed=1),
    "both": normal(16, 8) @ normal(8, 16, seed=1),
    "table": np.arange(4096, dtype=np.float32),
}


def model(signature, body):
    """`#2.5` is a float constant, `#2` an integer, and `#[1,2]` a list of integers."""
    constants = {name: value for name, value in CONSTANTS.items() if re.search(rf"\b{name}\b", body)}

    def named(match):
        name = "c" + re.sub(r"\W", lambda sign: f"_{ord(sign[0])}", match[1])
        constants[name] = eval(match[1], {"inf": np.inf, "END": END})
        return name

    body = re.sub(r"#(\[[^\]]*\]|[\w.+-]+)", named, body)
    return parse(f"g {signature} {{ {body} }}", **constants)


def repaired(signature, before, after, exact_for=(), **options):
    def rewrite(graph):
        return gs.import_onnx(model(signature, after))

    rewrite.exact_for = exact_for
    return apply_passes(model(signature, before), passes=[rewrite], **options)


# fmt: off
# By name: where it goes wrong, the signature, the original, and the rewrite.
WRONG = {
    "halves round up": ("ties", UNARY, "y = Round(x)", "a = Add(x, #0.5) y = Floor(a)"),
    "halves round up behind a MatMul": ("ties", UNARY, "h = MatMul(x, both) y = Round(h)", "h = MatMul(x, both) a = Add(h, #0.5) y = Floor(a)"),
    "halves round up in a large tensor": ("ties", LARGE_IMAGE, "y = Round(x)", "a = Add(x, #0.5) y = Floor(a)"),
    "Ceil of a whole number": ("ties", UNARY, "y = Ceil(x)", "a = Floor(x) y = Add(a, #1.0)"),
    "the last maximum wins": ("ties", INDICES, "y = ArgMax<axis=1>(x)", "y = ArgMax<axis=1, select_last_index=1>(x)"),
    "Hardmax marks every maximum": ("ties", UNARY, "y = Hardmax(x)", "a = ReduceMax<axes=[1]>(x) b = Equal(x, a) y = Cast<to=1>(b)"),
    "strict for or-equal": ("ties", TEST, "y = GreaterOrEqual(x, z)", "y = Greater(x, z)"),
    "Sign of zero": ("ties|zeros", UNARY, "y = Sign(x)", "a = Abs(x) y = Div(x, a)"),
    "a zero row is normalized": ("ties|zeros|NaN", UNARY, "y = LpNormalization<axis=1>(x)", "a = ReduceL2<axes=[1]>(x) y = Div(x, a)"),
    "no epsilon on a constant row": ("zeros|tiny", UNARY, f"{NORM} e = Add(v, #1e-12) s = Sqrt(e) y = Div(d, s)", f"{NORM} s = Sqrt(v) y = Div(d, s)"),
    "at a threshold": ("constants", TEST, "y = Greater(x, #0.37)", "y = GreaterOrEqual(x, #0.37)"),
    "at a threshold behind a Sigmoid": ("constants", TEST, "s = Sigmoid(x) y = Greater(s, #0.3)", "s = Sigmoid(x) y = GreaterOrEqual(s, #0.3)"),
    "at a threshold that is an attribute": ("constants", UNARY, "y = ThresholdedRelu<alpha=0.7>(x)", "a = Less(x, #0.7) y = Where(a, #0.0, x)"),
    "a magic value is forgotten": ("constants", UNARY, "a = Equal(x, #-999.0) y = Where(a, #0.0, x)", "y = Identity(x)"),
    "infinity as a large number": ("constants", TEST, "y = IsInf(x)", "a = Abs(x) y = Greater(a, #1e35)"),
    "a tie in a branch": ("ties", "(float[4,16] x, bool c) => (float[4,16] y)", IF.format("p = Round(x)"), IF.format("a = Add(x, #0.5) p = Floor(a)")),
    "a maximum of the first places": ("sizes", ROWS, "y = ReduceMax<axes=[1]>(x)", "a = Slice(x, #[0], #[2048], #[1]) y = ReduceMax<axes=[1]>(a)"),
    "one value is found": ("sizes", "(float[64] x) => (float[?] y)", f"{FOUND} y = Reshape(f, #[-1])", f"{FOUND} y = Squeeze(f)"),
    "a far bound is dropped": ("constants|large", UNARY, "y = Clip(x, #-50000.0, #50000.0)", "y = Identity(x)"),
    "Where as a product": ("infinities|NaN|large", MASKED, "y = Where(m, x, z)", "a = Cast<to=1>(m) b = Sub(#1.0, a) c = Mul(a, x) d = Mul(b, z) y = Add(c, d)"),
    "Relu as a product": ("infinities", UNARY, "y = Relu(x)", "a = Greater(x, #0.0) b = Cast<to=1>(a) y = Mul(x, b)"),
    "or-equal as not-less": ("NaN", TEST, "y = GreaterOrEqual(x, z)", "a = Less(x, z) y = Not(a)"),
    "Max forgets NaN": ("NaN", BINARY, "y = Max(x, z)", "a = Greater(x, z) y = Where(a, x, z)"),
    "NaN is not replaced": ("NaN", UNARY, "a = IsNaN(x) y = Where(a, #0.0, x)", "y = Identity(x)"),
    "Softmax without its shift": ("", UNARY, "y = Softmax(x)", "a = Mul(x, #0.25) b = Exp(a) c = Pow(b, #4.0) s = ReduceSum(c, #[1]) y = Div(c, s)"),
    "Abs through a square": ("large|tiny", UNARY, "y = Abs(x)", "a = Mul(x, x) y = Sqrt(a)"),
    "a variance that cancels": ("large", UNARY, f"{NORM} y = Add(v, d)",
                                "mean = ReduceMean<axes=[1]>(x) d = Sub(x, mean) a = Mul(x, x) b = ReduceMean<axes=[1]>(a) c = Mul(mean, mean) v = Sub(b, c) y = Add(v, d)"),
    "Floor through int32": ("large|infinities|NaN", UNARY, "y = Floor(x)", "a = Cast<to=6>(x) b = Cast<to=1>(a) c = Greater(b, x) d = Cast<to=1>(c) y = Sub(b, d)"),
    "an epsilon in a quotient": ("ties|zeros|tiny", BINARY, "y = Div(x, z)", "a = Add(z, #1e-14) y = Div(x, a)"),
    "small values are flushed": ("tiny", UNARY, "y = Neg(x)", "a = Abs(x) b = Less(a, #1e-10) c = Neg(x) y = Where(b, #0.0, c)"),
    "Max of integers in floats": ("large integers", INTEGERS, "y = Max(x, z)", "a = Cast<to=1>(x) b = Cast<to=1>(z) c = Max(a, b) y = Cast<to=7>(c)"),
    "a sum in int32": ("large integers", INTEGERS, "y = Add(x, z)", "a = Cast<to=6>(x) b = Cast<to=6>(z) c = Add(a, b) y = Cast<to=7>(c)"),
    "Equal of integers in floats": ("large integers", "(int32[4,16] x, int32[4,16] z) => (bool[4,16] y)", "y = Equal(x, z)", "a = Cast<to=1>(x) b = Cast<to=1>(z) y = Equal(a, b)"),
    "a table of ids in floats": ("large integers", "(int64[8] x) => (int64[8] y)", "a = Reshape(x, #[2,4]) y = Reshape(a, #[8])", "a = Cast<to=1>(x) y = Cast<to=7>(a)"),
    "negative indices": ("indices", "(float[6,3] x, int64[4] i) => (float[4,3] y)", "y = Gather(x, i)", "a = Max(i, #0) y = Gather(x, a)"),
    "a batch of one is squeezed": ("sizes", "(float[n,1,t] x) => (float[n,t] y)", "y = Squeeze(x, #[1])", "y = Squeeze(x)"),
    "a size of one behind a Conv": ("sizes", "(float[2,2,h,w] x) => (float[?,?,?] y)", "a = Conv<strides=[4,4], pads=[1,1,1,1]>(x, kernel) b = ReduceMax<axes=[1]>(a) y = Squeeze(b, #[1])",
                                    "a = Conv<strides=[4,4], pads=[1,1,1,1]>(x, kernel) b = ReduceMax<axes=[1]>(a) y = Squeeze(b)"),
    "an empty batch": ("empty", "(float[n,3,4] x) => (float[n,12] y)", "y = Flatten(x)", "y = Reshape(x, #[0,-1])"),
    "a short input": ("empty|sizes", ROWS, "y = Slice(x, #[0], #[3], #[1])", "y = Gather<axis=1>(x, #[0,1,2])"),
    "an end that is not the end": ("sizes", ROWS, "y = Slice(x, #[1], #[END], #[1])", "y = Slice(x, #[1], #[4096], #[1])"),
    "a table of positions": ("sizes", ROWS, "s = Shape(x) t = Gather(s, #1) r = Range(#0, t, #1) p = Cast<to=1>(r) y = Add(x, p)",
                             "s = Shape(x) t = Gather(s, #[1]) p = Slice(table, #[0], t) y = Add(x, p)"),
    "positions in float16": ("sizes", ROWS, "s = Shape(x) t = Gather(s, #1) r = Range(#0, t, #1) p = Cast<to=1>(r) y = Sub(p, x)",
                             "s = Shape(x) t = Gather(s, #1) r = Range(#0, t, #1) h = Cast<to=10>(r) p = Cast<to=1>(h) y = Sub(p, x)"),
    "a multiple of four is padded": ("sizes|empty", ROWS, "s = Shape<start=1>(x) a = Neg(s) b = Mod(a, #4) p = Concat<axis=0>(#[0,0,0], b) y = Pad(x, p)",
                                     "s = Shape<start=1>(x) a = Mod(s, #4) b = Sub(#4, a) p = Concat<axis=0>(#[0,0,0], b) y = Pad(x, p)"),
    "rows and columns of a square": ("", ROWS, "a = Transpose(x) y = Relu(a)", "s = Shape(x) a = Transpose(x) b = Reshape(a, s) y = Relu(b)"),
    "one name, two sizes": ("need not be equal", PAIR, "s = Shape(z) y = Resize(x, , , s)", "y = Identity(x)"),
    "one name, and a size that broadcasts": ("need not be equal", PAIR, "s = Shape(z) y = Expand(x, s)", "y = Identity(x)"),
    "one name, far from the inputs": ("need not be equal", PAIR, "a = Relu(x) b = Neg(z) s = Shape(b) y = Resize(a, , , s)", "a = Relu(x) s = Shape(a) y = Resize(a, , , s)"),
}

RIGHT = {
    "Relu as Max": (UNARY, "y = Relu(x)", "y = Max(x, #0.0)"),
    "Relu as Clip": (UNARY, "y = Relu(x)", "y = Clip(x, #0.0)"),
    "Clip as Min and Max": (UNARY, "y = Clip(x, #0.0, #6.0)", "a = Max(x, #0.0) y = Min(a, #6.0)"),
    "a quotient as a product": (LARGE_IMAGE, "y = Div(x, #0.3)", "y = Mul(x, #3.3333333)"),
    "a square as a product": (UNARY, "y = Pow(x, #2.0)", "y = Mul(x, x)"),
    "a power as a root": (UNARY, "y = Pow(x, #0.5)", "y = Sqrt(x)"),
    "terms that cancel": (UNARY, "a = Add(x, #0.5) y = Sub(a, #0.5)", "y = Identity(x)"),
    "Tanh from Sigmoid": (UNARY, "y = Tanh(x)", "a = Add(x, x) b = Sigmoid(a) c = Add(b, b) y = Sub(c, #1.0)"),
    "Sigmoid from Exp": (UNARY, "y = Sigmoid(x)", "a = Neg(x) b = Exp(a) c = Add(b, #1.0) y = Reciprocal(c)"),
    "HardSwish spelled out": (UNARY, "y = HardSwish(x)", "a = Add(x, #3.0) b = Clip(a, #0.0, #6.0) c = Mul(x, b) y = Div(c, #6.0)"),
    "LeakyRelu as Where": (UNARY, "y = LeakyRelu<alpha=0.1>(x)", "a = Less(x, #0.0) b = Mul(x, #0.1) y = Where(a, b, x)"),
    "Elu as Where": (UNARY, "y = Elu(x)", "a = Less(x, #0.0) b = Exp(x) c = Sub(b, #1.0) y = Where(a, c, x)"),
    "Softplus that does not overflow": (UNARY, "y = Softplus(x)", "a = Abs(x) b = Neg(a) c = Exp(b) d = Add(c, #1.0) e = Log(d) f = Relu(x) y = Add(e, f)"),
    "Softmax spelled out": (ROWS, "y = Softmax(x)", "a = ReduceMax<axes=[1]>(x) b = Sub(x, a) c = Exp(b) s = ReduceSum(c, #[1]) y = Div(c, s)"),
    "LogSoftmax spelled out": (UNARY, "y = LogSoftmax(x)", "a = ReduceMax<axes=[1]>(x) b = Sub(x, a) c = Exp(b) s = ReduceSum(c, #[1]) l = Log(s) y = Sub(b, l)"),
    "LayerNormalization spelled out": ("(float[n,16] x) => (float[n,16] y)", "y = LayerNormalization(x, gain)", f"{NORM} e = Add(v, #1e-5) s = Sqrt(e) r = Div(d, s) y = Mul(r, gain)"),
    "LayerNormalization fused": (UNARY, f"{NORM} e = Add(v, #1e-12) s = Sqrt(e) r = Div(d, s) y = Mul(r, gain)", "y = LayerNormalization<epsilon=1e-12>(x, gain)"),
    "a scale folded into a Conv": (IMAGE, "a = Conv(x, kernel) y = Mul(a, #1.7)", "y = Conv(x, scaled_kernel)"),
    "a Pad folded into a Conv": (IMAGE, "a = Pad(x, #[0,0,1,1,0,0,1,1]) y = Conv(a, kernel)", "y = Conv<pads=[1,1,1,1]>(x, kernel)"),
    "two MatMuls as one": (UNARY, "a = MatMul(x, first) y = MatMul(a, second)", "y = MatMul(x, both)"),
    "a global pool as a mean": (IMAGE, "y = GlobalAveragePool(x)", "y = ReduceMean<axes=[2,3]>(x)"),
    "a mean as a sum": (UNARY, "a = ReduceMean<axes=[1]>(x) y = Sub(x, a)", "s = ReduceSum(x, #[1]) a = Mul(s, #0.0625) y = Sub(x, a)"),
    "a sum in another order": (BINARY, "a = Add(x, z) y = Add(a, gain)", "b = Add(z, gain) y = Add(x, b)"),
    "Min from Max": (ROWS, "y = ReduceMin<axes=[1]>(x)", "a = Neg(x) b = ReduceMax<axes=[1]>(a) y = Neg(b)"),
    "or-equal as two tests": (TEST, "y = GreaterOrEqual(x, z)", "a = Greater(x, z) b = Equal(x, z) y = Or(a, b)"),
    "Max of integers as Where": (INTEGERS, "y = Max(x, z)", "a = Greater(x, z) y = Where(a, x, z)"),
    "inputs that follow from one another": (UNARY, "a = Relu(x) b = Max(a, x) y = Add(a, b)", "a = Relu(x) y = Add(a, a)"),
    "Abs of what is positive": (UNARY, "a = Sigmoid(x) y = Abs(a)", "a = Sigmoid(x) y = Identity(a)"),
    "Round of what is whole": ("(int32[4,16] x) => (float[4,16] y)", "a = Cast<to=1>(x) y = Round(a)", "a = Cast<to=1>(x) y = Identity(a)"),
    "a size in int32": (ROWS, "s = Shape(x) a = Mul(s, #2) y = Resize(x, , , a)", "s = Shape(x) b = Cast<to=6>(s) c = Add(b, b) a = Cast<to=7>(c) y = Resize(x, , , a)"),
    "sizes that the model needs equal": (PAIR, "j = Concat<axis=0>(x, z) k = Concat<axis=1>(x, z) s = Shape(z) a = Resize(x, , , s) b = ReduceSum(j) c = ReduceSum(k) y = Sum(a, b, c)",
                                         "j = Concat<axis=0>(x, z) k = Concat<axis=1>(x, z) a = Identity(x) b = ReduceSum(j) c = ReduceSum(k) y = Sum(a, b, c)"),
    "a length that the model rules out": (ROWS, "s = Shape<start=1>(x) p = Slice(table, #[0], s) a = Add(x, p) y = Slice(a, #[1], #[END], #[1])",
                                          "s = Shape<start=1>(x) p = Slice(table, #[0], s) a = Add(x, p) y = Slice(a, #[1], #[4096], #[1])"),
    "a size that is never small": (ROWS, "a = Pad(x, #[1,2,0,1]) y = Slice(a, #[0], #[3], #[1])", "a = Pad(x, #[1,2,0,1]) y = Gather<axis=1>(a, #[0,1,2])"),
}
# fmt: on


@pytest.mark.parametrize("name", WRONG)
def test_a_subtly_wrong_pass_is_caught(name):
    where, *rewrite = WRONG[name]
    with pytest.raises(VerificationError, match=f"The pass rewrite changes the results .*({where})"):
        repaired(*rewrite)


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_pass_goes_through(name):
    assert entry(repaired(*RIGHT[name]), "rewrite")["check"]["verdict"] == "passed"


@pytest.mark.parametrize(
    ("name", "condition"),
    [
        ("Relu as a product", "finite"),
        ("or-equal as not-less", "no_nan"),
        ("a sum in int32", "integers_below_2_31"),
        ("Max of integers in floats", "integers_below_2_24"),
        ("an empty batch", "not_empty"),
    ],
)
def test_a_stated_condition_leaves_out_the_probes_outside_it(name, condition):
    assert entry(repaired(*WRONG[name][1:], exact_for=[condition]), "rewrite")["check"]["verdict"] == "passed"


@pytest.mark.parametrize(
    ("name", "condition"),
    [
        ("Relu as a product", "no_nan"),
        ("halves round up", "finite"),
        ("Max of integers in floats", "integers_below_2_31"),
        ("a batch of one is squeezed", "not_empty"),
    ],
)
def test_a_stated_condition_leaves_out_nothing_else(name, condition):
    with pytest.raises(VerificationError):
        repaired(*WRONG[name][1:], exact_for=[condition])


def test_an_image_beyond_the_users_range_is_not_made():
    body = "a = Conv<strides=[32,32]>(x, kernel) y = Slice(a, #[0], #[{}], #[2])"
    result = repaired(IMAGE, body.format("END"), body.format(100), shape_range="x:1,2,64,64:2,2,320,320")
    assert entry(result, "rewrite")["check"]["verdict"] == "passed"


def test_sizes_outside_the_users_range_do_not_count():
    rewrite = WRONG["an end that is not the end"][1:]
    assert entry(repaired(*rewrite, shape_range="x:1,2:4,4096"), "rewrite")["check"]["verdict"] == "passed"
    with pytest.raises(VerificationError):
        repaired(*rewrite, shape_range="x:1,2:4,4097")
