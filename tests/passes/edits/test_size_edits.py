"""--dynamic-batch, --fix-shape, --fix-size and --shape-range."""

import numpy as np
import onnx
import pytest
from helpers import EXPORTS, assert_close, dims, entry, normal, ops, parse, real_inputs, run

from onnxfix import InputError, UnsupportedError, VerificationError, apply_passes


def assert_sample_by_sample(source, result, old=1, count=5):
    """Each sample fills a whole batch of the original, whose first row is then the right answer."""
    shapes = [dims(info)[1:] for info in real_inputs(source)]
    arrays = [normal(count, *shape, seed=seed) for seed, shape in enumerate(shapes)]
    singles = [run(source, *(np.repeat(array[[row]], old, 0) for array in arrays)) for row in range(count)]
    want = [np.concatenate([value[: len(value) // old] for value in values]) for values in zip(*singles, strict=True)]
    onnx.checker.check_model(result, full_check=True)
    assert_close(run(result, *arrays), want)


def built_in_batches(b):
    """Models with the batch `b` in their constants."""
    token = np.repeat(normal(1, 1, 4), b, 0)
    places = np.array([[[sample, 1], [sample, 2]] for sample in range(b)])
    return {
        "reshape": (f"(float[{b},2,3] x) => (float[{b},6] y) {{ y = Reshape(x, s) }}", {"s": [b, -1]}),
        "class token": (f"(float[{b},3,4] x) => (float[{b},4,4] y) {{ y = Concat<axis = 1>(t, x) }}", {"t": token}),
        "expanded class token": (
            f"(float[{b},3,4] x) => (float[{b},4,4] y) {{ e = Expand(t, s)\n y = Concat<axis = 1>(e, x) }}",
            {"t": token[:1], "s": [b, 1, 1]},
        ),
        "heads, with the sequence first": (
            f"""(float[{b},5,4] x) => (float[{b},5,4] y) {{ t = Transpose<perm = [1,0,2]>(x)\n h = Reshape(t, heads)
                q = Transpose<perm = [1,0,2]>(h)\n k = Transpose<perm = [1,2,0]>(h)\n s = MatMul(q, k)
                m = Add(s, mask)\n p = Softmax(m)\n o = MatMul(p, q)\n u = Transpose<perm = [1,0,2]>(o)
                f = Reshape(u, flat)\n g = Gemm(f, w)\n r = Reshape(g, back)\n y = Transpose<perm = [1,0,2]>(r) }}""",
            {"heads": [5, 2 * b, 2], "flat": [5 * b, 4], "back": [5, b, 4], "w": normal(4, 4)}
            | {"mask": np.tile(normal(2, 5, 5), (b, 1, 1))},
        ),
        "a choice that only a later node decides": (
            f"""(float[{b},3,4] x) => (float[{b},3,2,2] y) {{ t = Transpose<perm = [1,0,2]>(x)\n r = Reshape(t, rows)
                p = Softmax<axis = 1>(r)\n u = Reshape(p, back)\n y = Transpose<perm = [1,0,2,3]>(u) }}""",
            {"rows": [3 * b, 2, 2], "back": [3, b, 2, 2]},
        ),
        "resize": (f"(float[{b},2,3,3] x) => (float[{b},2,4,5] y) {{ y = Resize(x, , , s) }}", {"s": [b, 2, 4, 5]}),
        "whole resize": (
            f'(float[{b},2,3,3] x) => (float[{b},2,6,6] y) {{ y = Resize<mode = "linear">(x, , , s) }}',
            {"s": [b, 2, 6, 6]},
        ),
        "expand": (f"(float[{b},1,3] x) => (float[{b},2,3] y) {{ y = Expand(x, s) }}", {"s": [b, 2, 3]}),
        "slice": (f"(float[{b},4] x) => (float[{b},2] y) {{ y = Slice(x, s, e) }}", {"s": [0, 1], "e": [b, 3]}),
        "two views along the batch": (
            f"""(float[{b},3] l, float[{b},3] r) => (float[{b},3] y) {{ c = Concat<axis = 0>(l, r)\n t = Tanh(c)
                p, q = Split(t, halves)\n z = Slice(t, from, to)\n d = Sub(p, q)\n y = Mul(d, z) }}""",
            {"halves": [b, b], "from": [b], "to": [2 * b]},
        ),
        "zero state": (
            f"""(float[{b},3,2] x) => (float[{b},1,2] y) {{ t = Transpose<perm = [1,0,2]>(x)
                all, h = GRU<hidden_size = 2>(t, w, r, , , zero)\n y = Transpose<perm = [1,0,2]>(h) }}""",
            {"w": normal(1, 6, 2), "r": normal(1, 6, 2, seed=1), "zero": np.zeros((1, b, 2), np.float32)},
        ),
        "assignment to a slice": (
            f"(float[{b},4] x, float[{b},2] u) => (float[{b},4] y) {{ y = ScatterND(x, places, u) }}",
            {"places": places},
        ),
        "indices into the flattened tensor": (
            f"(float[{b},2,3] x) => (float[{b},2] y) {{ f = Reshape(x, flat)\n y = Gather(f, picks) }}",
            {"flat": [-1], "picks": np.arange(b)[:, None] * 6 + [4, 1]},
        ),
        "a row that each sample picks": (
            f"""(float[{b},3,2] x) => (float[{b},2] y) {{ s = ReduceMax<axes = [2], keepdims = 0>(x)
                i = ArgMax<axis = 1, keepdims = 0>(s)\n j = Add(i, offsets)\n f = Flatten<axis = 2>(x)
                y = Gather(f, j) }}""",
            {"offsets": np.arange(b) * 3},
        ),
        "a constant expanded to the input's shape": (
            f"(float[{b},3] x) => (float[{b},3] y) {{ s = Shape(x)\n e = Expand(c, s)\n y = Mul(x, e) }}",
            {"c": np.repeat(normal(1, 3), b, 0)},
        ),
        "a fixed grid": (
            f"(float[{b},1,3,3] x) => (float[{b},1,2,2] y) {{ y = GridSample(x, grid) }}",
            {"grid": np.repeat(normal(1, 2, 2, 2), b, 0)},
        ),
        "sizes from Shape": (
            f"""(float[{b},2,3] x) => (float[{b},6] y) {{ n = Shape<end = 1>(x)\n s = Concat<axis = 0>(n, rest)
                y = Reshape(x, s) }}""",
            {"rest": [-1]},
        ),
    }


@pytest.mark.parametrize("old", [1, 2])
@pytest.mark.parametrize("name", built_in_batches(1))
def test_a_batch_in_the_constants_is_freed(name, old):
    text, constants = built_in_batches(old)[name]
    source = parse(f"g {text}", **constants)
    result = apply_passes(source, dynamic_batch=True, passes=[])
    assert entry(result, "dynamic-batch")["check"]["verdict"] == "passed"
    assert dims(result.model.graph.input[0])[0] == dims(result.model.graph.output[0])[0] == "batch"
    assert_sample_by_sample(source, result.model, old)


@pytest.mark.parametrize(
    ("name", "old"), [("vit_external_data", 1), ("yolo_head_opset17", 1), ("flow_warp_opset20", 1), ("tutorial_cnn", 4)]
)
def test_exports_take_any_batch(name, old):
    result = apply_passes(EXPORTS / f"{name}.onnx", dynamic_batch=True, no_verify=True)
    assert_sample_by_sample(onnx.load(EXPORTS / f"{name}.onnx"), result.model, old, count=2)


@pytest.mark.parametrize("old", [1, 2])
@pytest.mark.parametrize(
    ("body", "node"),
    [
        ("m = ReduceMean<axes = [0]>(x)\n y = Sub(x, m)", "ReduceMean"),
        ("y = Softmax<axis = 0>(x)", "Softmax"),
        ("t = Transpose(x)\n s = MatMul(x, t)\n y = MatMul(s, x)", "MatMul"),
        ("y = CumSum(x, zero)", "CumSum"),
        ("s = Size(x)\n f = Cast<to = 1>(s)\n y = Div(x, f)", "sample by sample"),
    ],
)
def test_a_model_that_mixes_its_samples_is_refused(body, node, old):
    with pytest.raises(UnsupportedError, match=node):
        apply_passes(parse(f"g (float[{old},3] x) => (float[{old},3] y) {{ {body} }}", zero=0), dynamic_batch=True)


def test_a_batch_axis_that_was_squeezed_away_comes_back():
    source = parse("g (float[1,4,1] x) => (float[3] y) { s = Squeeze(x)\n y = MatMul(s, w) }", w=normal(4, 3))
    result, x = apply_passes(source, dynamic_batch=True).model, normal(5, 4, 1)
    assert dims(result.graph.output[0]) == ["batch", 3]
    assert_close(run(result, x), [x[..., 0] @ normal(4, 3)])


def test_two_inputs_whose_samples_all_meet_are_refused():
    source = parse("g (float[1,4] a, float[1,4] b) => (float[1,1] y) { y = Gemm<transB = 1>(a, b) }")
    with pytest.raises(UnsupportedError, match="mixes"):
        apply_passes(source, dynamic_batch=True)


def test_a_constant_that_differs_by_sample_is_refused():
    with pytest.raises(UnsupportedError, match="sample by sample"):
        apply_passes(parse("g (float[2,3] x) => (float[2,3] y) { y = Add(x, c) }", c=normal(2, 3)), dynamic_batch=True)


def test_a_setting_of_one_element_stays_shared_if_it_must():
    result = apply_passes(parse("g (float[1] k, float[1,3] x) => (float[1,3] y) { y = Mul(x, k) }"), dynamic_batch=True)
    assert [dims(info) for info in result.model.graph.input] == [[1], ["batch", 3]]
    assert result.report["warnings"] == ["The input 'k' has no batch axis: all samples share it."]


@pytest.mark.parametrize("old", [1, 2])
def test_a_batch_that_was_only_declared_dynamic(old):
    source = parse("g (float[N,2,3] x) => (float[?,6] y) { y = Reshape(x, s) }", s=[old, 6])
    freed = apply_passes(source, dynamic_batch=True, shape_range="x:1,2,3:8,2,3")
    result, x = freed.model, normal(5, 2, 3)
    assert entry(freed, "dynamic-batch")["check"]["verdict"] == "passed"
    assert dims(result.graph.input[0]) == ["N", 2, 3]
    assert_close(run(result, x), [x.reshape(5, 6)])


def test_other_dynamic_sizes_stay():
    source = parse("g (float[1,2,h,w] x) => (float[1,2,?] y) { y = Reshape(x, s) }", s=[1, 2, -1])
    x = normal(3, 2, 4, 5)
    assert_close(run(apply_passes(source, dynamic_batch=True).model, x), [x.reshape(3, 2, 20)])


def test_fix_shape_with_another_batch_leaves_a_static_model():
    text, constants = built_in_batches(1)["class token"]
    source = parse(f"g {text}", **constants)
    result = apply_passes(source, fix_shape="x:5,3,4").model
    assert (ops(result), dims(result.graph.output[0])) == (["Concat"], [5, 4, 4])
    assert_sample_by_sample(source, result)
    assert dims(apply_passes(source, fix_shape="x:-1,3,4").model.graph.input[0]) == ["batch", 3, 4]


PAIR = "g (float[n,t,3] a, float[n,t,1] b) => (float[n,t,3] y) { h = Relu(a)\n y = Add(h, b) }"


@pytest.mark.parametrize("option", [{"fix_shape": "a:-1,7,3"}, {"fix_size": "t=7"}, {"fix_size": {"t": 7}}])
def test_a_size_is_fixed_wherever_it_appears_and_the_others_stay(option):
    graph = apply_passes(onnx.shape_inference.infer_shapes(parse(PAIR)), **option).model.graph
    declared = [dims(info) for info in (*graph.input, *graph.value_info, *graph.output)]
    assert declared == [["n", 7, 3], ["n", 7, 1], ["n", 7, 3], ["n", 7, 3]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fix_size": "time=7"}, "Choose from: n, t"),
        ({"fix_size": "t=-1"}, "as in batch=1"),
        ({"fix_size": "t=7", "fix_shape": "a:1,8,3"}, "--fix-shape makes it 8"),
        ({"fix_shape": "a:1,7,-1"}, "Only a batch can be made dynamic"),
        ({"fix_shape": "a:1,7,4"}, r"but it is float32\[n,t,3\]"),
        ({"shape_range": "a:1,7,3"}, "the smallest sizes and the largest"),
        ({"shape_range": "a:4,7,3:1,7,3"}, "smallest sizes first"),
        ({"shape_range": "a:1,7,3:4,7,4"}, "must be the same in both"),
        ({"shape_range": "c:1:4"}, "no input 'c'"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(InputError, match=message):
        apply_passes(parse(PAIR), **options)


def test_sizes_that_a_reshape_cannot_take_are_an_error():
    with pytest.raises(InputError, match="does not take the sizes"):
        apply_passes(parse("g (float[1,w] x) => (float[2,3] y) { y = Reshape(x, s) }", s=[2, 3]), fix_size="w=7")


def test_a_range_reaches_the_check_and_inputs_that_share_its_names():
    report = apply_passes(parse(PAIR), "tensorrt", shape_range={"a": ([1, 20, 3], [4, 30, 3])}).report
    assert "--minShapes=a:1x20x3,b:1x20x1" in report["usage"]


@pytest.mark.parametrize(("shape", "works"), [([1, -1], False), ([-1, 6], True)])
def test_a_users_pass_that_frees_the_batch_is_checked_at_another(shape, works):
    def relabel(graph):
        graph.inputs[0].shape, graph.outputs[0].shape = ["n", 2, 3], ["n", 6]

    source = parse("g (float[1,2,3] x) => (float[1,6] y) { y = Reshape(x, s) }", s=shape)
    if works:
        assert_sample_by_sample(source, apply_passes(source, passes=[relabel]).model)
    else:
        with pytest.raises(VerificationError, match="relabel makes the batch dynamic"):
            apply_passes(source, passes=[relabel])
