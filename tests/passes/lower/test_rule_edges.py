"""Rules on empty, non-finite, tied and very large inputs. Each result is compared with the original's in onnxruntime."""

import numpy as np
import pytest
from helpers import assert_close, normal, ops, parse, run

import onnxfix
from onnxfix._files.load import load
from onnxfix._graph.caveats import Condition
from onnxfix._graph.writing import write_model
from onnxfix._rewrite.driver import legalize
from onnxfix._rewrite.patch import Goal
from onnxfix._targets.catalogue import resolve

NAN, INF = np.nan, np.inf
IMAGE = "float[n,4,h,w] x"
ROWS = np.float32([[NAN, 1, 3, 3], [1, NAN, 3, 3], [1, 1, 3, NAN], [INF, NAN, INF, NAN], [-INF, 2, -INF, 0], [0] * 4])


def rewritten(model, opset, rule=None, target="generic"):
    """The driver's result, which no check has had a chance to undo, and the conditions that it states."""
    result = legalize(load(model), Goal(opset, resolve(target), preferred=[rule] if rule else []))
    assert not result.blockers
    assert rule is None or rule in {patch.rule for _, patch in result.rewrites}
    return write_model(result.model), {each for _, patch in result.rewrites for each in patch.conditions}


def assert_exact(model, opset, rule, *feeds):
    new, conditions = rewritten(model, opset, rule)
    assert not conditions
    for feed in feeds:
        assert_close(run(new, *feed), run(model, *feed))
    return new


ON_EMPTY_IMAGES = {
    "depth-to-space": 'y = DepthToSpace<blocksize=2, mode="CRD">(x)',
    "space-to-depth": "y = SpaceToDepth<blocksize=2>(x)",
    "reshape-to-computed": "f = Flatten<axis=3>(x) y = Unsqueeze(f, ends)",
    "hardmax": "y = Hardmax<axis=2>(x)",
    "gather-elements": "i = Cast<to=7>(x) z = Sub(i, i) y = GatherElements<axis=1>(x, z)",
    "expand-to-tile": "s = Shape(x) m = ReduceSum(x, ends) y = Expand(m, s)",
    "scatter-along-axis": 'i = Cast<to=7>(x) z = Sub(i, i) y = ScatterElements<axis=1, reduction="add">(x, z, x)',
}


@pytest.mark.parametrize("opset", [9, 13, 17])
@pytest.mark.parametrize("rule", ON_EMPTY_IMAGES)
def test_any_axis_may_be_empty(rule, opset):
    model = parse(f"g ({IMAGE}) => (float[?,?,?,?] y) {{ {ON_EMPTY_IMAGES[rule]} }}", ends=[0, 3])
    shapes = [(2, 4, 6, 8), (0, 4, 6, 8), (2, 4, 0, 8), (2, 4, 6, 0)]
    assert_exact(model, opset, rule, *([normal(*shape)] for shape in shapes))


def test_only_a_reshape_that_cannot_be_lined_up_copies_its_input():
    blocks = parse(f'g ({IMAGE}) => (float[?,?,?,?] y) {{ y = DepthToSpace<blocksize=2, mode="CRD">(x) }}')
    assert "Tile" not in ops(rewritten(blocks, 9)[0])
    flattened = parse(f"g ({IMAGE}) => (float[n,4,h,w] y) {{ y = Softmax<axis=2>(x) }}", opset=11)
    assert "Tile" in ops(assert_exact(flattened, 13, None, [normal(2, 4, 3, 5)], [normal(2, 4, 3, 0)]))


def test_the_models_own_allowzero_is_dropped_without_a_condition():
    text = "g (float[k] x, float[a,b] z) => (float[a,b] y) { s = Shape(z) y = Reshape<allowzero=1>(x, s) }"
    assert rewritten(parse(text), 13)[1] == set()
    assert_exact(parse(text), 13, "reshape-without-allowzero", [normal(6), normal(2, 3)], [normal(0), normal(2, 0)])
    assert_exact(parse(text.replace("a,b", "3,b")), 13, None, [normal(6), normal(3, 2)], [normal(0), normal(3, 0)])


def test_no_boxes():
    model = parse("""g (float[1,2,8,8] x, float[k,4] r, int64[k] b) => (float[k,2,2,2] y) {
        y = RoiAlign<output_height=2, output_width=2, sampling_ratio=2>(x, r, b) }""")
    new, conditions = rewritten(model, 13)
    assert conditions == {Condition.FINITE}
    assert run(new, normal(1, 2, 8, 8), normal(0, 4), [])[0].shape == (0, 2, 2, 2)


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_grid_sample_reads_no_pixel_for_its_border(mode):
    model = parse(
        f'g (float[n,1,2,2] x, float[n,a,b,2] at) => (float[n,1,a,b] y) {{ y = GridSample<mode="{mode}">(x, at) }}'
    )
    outside = [[[[[1, 2], [3, INF]]]], [[[[5, 5]]]]]
    empty = [[normal(n, 1, 2, 2), normal(n, a, 3, 2)] for n, a in ((0, 1), (2, 0))]
    assert run(assert_exact(model, 13, None, outside, *empty), *outside)[0].item() == 0


ON_NAN_AND_INFINITY = [
    (9, None, "y = Clip(x, , one)"),
    (13, "clip-to-min-max", "y = Clip(x, one)"),
    (13, "clip-with-both-bounds", "y = Clip(x, , one)"),
    (13, "min-max-to-clip", "y = Max(x, one)"),
    (13, "min-max-to-where", "z = Sub(x, x) y = Min(one, z)"),
    (13, "lp-norm", "y = LpNormalization(x)"),
    (13, "hardmax", "y = Hardmax(x)"),
    (13, "leaky-relu", "z = Neg(x) y = PRelu(x, z)"),
    (11, None, "i = ArgMax<axis=1, select_last_index=1>(x) y = Cast<to=1>(i)"),
    (11, None, "i = ArgMin<axis=1, select_last_index=1>(x) y = Cast<to=1>(i)"),
    (9, None, "y, i = TopK<largest=0>(x, two)"),
]


@pytest.mark.parametrize(("opset", "rule", "body"), ON_NAN_AND_INFINITY)
def test_nan_and_infinity(opset, rule, body):
    model = parse(f"g (float[a,b] x) => (float[?,?] y) {{ {body} }}", one=1.0, two=[2])
    new = assert_exact(model, opset, rule, [ROWS])
    np.testing.assert_array_equal(np.isinf(run(new, ROWS)[0]), np.isinf(run(model, ROWS)[0]))


def test_an_infinite_pixel_spreads_as_far_as_in_a_linear_resize():
    model = parse('g (float[1,1,h,w] x) => (float[1,1,?,?] y) { y = Resize<mode="linear">(x, , s) }', s=[1, 1, 3, 1.5])
    images = [np.where(np.arange(12).reshape(1, 1, 3, 4) == place, INF, 1) for place in range(12)]
    assert_exact(model, 13, "resize-by-gather", *([image] for image in images))


@pytest.mark.parametrize("coordinates", ["half_pixel", "asymmetric", "align_corners"])
@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
def test_the_nearest_pixel_at_a_tie(coordinates, rounding):
    model = parse(
        f"""g (float[w] x, int64[1] s) => (float[?] y) {{
        y = Resize<nearest_mode="{rounding}", coordinate_transformation_mode="{coordinates}">(x, , , s) }}"""
    )
    pairs = [(192, 224), (224, 192), (12, 14), (14, 12), (30, 42), (21, 15), (45, 33), (7, 7), (300, 1000)]
    new, _ = rewritten(model, 13, "resize-by-gather")
    for old, size in pairs:
        np.testing.assert_array_equal(run(new, np.arange(old), [size]), run(model, np.arange(old), [size]))


def test_a_range_counts_in_integers():
    model = parse("g (int64 n) => (int64[?] y) { y = Range(zero, n, step) }", zero=0, step=10**6)
    assert len(run(assert_exact(model, 9, None, [-5], [10**6]), 10**8 + 1)[0]) == 101


def test_a_float_range_up_to_a_size_needs_no_float_arithmetic_on_sizes():
    text = "g (float[n] x) => (float[?] y) { s = Size(x) f = Cast<to=1>(s) y = Range(start, f, step) }"
    new = assert_exact(parse(text, start=1.0, step=2.0), 13, "range-from-count", *([normal(n)] for n in range(5)))
    assert "Ceil" not in ops(new)


def test_float_mod_is_exact_beside_the_multiples_of_its_divisor():
    model = parse("g (float[n] x) => (float[n] y) { y = Mod<fmod=1>(x, step) }", step=0.1)
    new, conditions = rewritten(model, 9)
    multiples = (np.arange(60_000) / 10).astype(np.float32)
    assert conditions == {Condition.MODERATE}
    np.testing.assert_array_equal(run(new, multiples), run(model, multiples))


@pytest.mark.parametrize("sizes", ["height,width", "unk,None", "-1,-1"])
def test_two_inputs_may_differ_in_a_size_that_has_one_name(sizes):
    model = parse(
        f"""g (float[1,1,{sizes}] a, float[1,1,{sizes}] b) => (float[?,?,?,?] y) {{
        s = Shape(b) y = Resize<mode="cubic">(a, , , s) }}""",
        opset=13,
    )
    feed = normal(1, 1, 2, 2), normal(1, 1, 4, 4)
    assert_close(run(onnxfix.apply_passes(model, "tensorrt:7.0", no_verify=True).model, *feed), run(model, *feed))


def test_a_wide_border_takes_few_nodes_and_operands():
    model = parse('g (float[1,9] x) => (float[?,?] y) { y = Pad<mode="edge">(x, p) }', p=[0, 0, 0, 480_000])
    new = assert_exact(model, 17, "reflect-pad", [normal(1, 9)])
    assert sum(len(node.input) for node in new.graph.node) < 400


def test_col2im_keeps_an_infinity_in_its_place():
    text = "g (float[n,4,4] x) => (float[n,1,3,3] y) { y = Col2Im(x, image, block) }"
    columns = np.where(np.arange(16).reshape(1, 4, 4) == 5, INF, 1)
    assert_exact(parse(text, opset=18, image=[3, 3], block=[2, 2]), 17, None, [columns])


def test_a_recurrent_layer_is_written_out_up_to_the_bound_of_its_length():
    text = """g (float[t,2,3] x) => (float[t,2,2,2] y, float[2,2,2] h) {
        y, h = GRU<hidden_size=2, direction="bidirectional">(x, w, r) }"""
    model = parse(text, w=normal(2, 6, 3), r=normal(2, 6, 2))
    goal = Goal(17, resolve("generic"), preferred=["unroll-recurrent"], bounds={"t": (1, 5)})
    result = legalize(load(model), goal)
    assert [patch.conditions for _, patch in result.rewrites] == [{Condition.WITHIN_RANGE}]
    for length in (1, 3, 5):
        assert_close(run(write_model(result.model), normal(length, 2, 3)), run(model, normal(length, 2, 3)))


@pytest.mark.parametrize("exclusive", [0, 1])
@pytest.mark.parametrize("reverse", [0, 1])
def test_a_running_sum_of_dynamic_length_takes_no_square_table(exclusive, reverse):
    text = f"g (int32[2,n] x) => (int32[2,n] y) {{ y = CumSum<exclusive={exclusive}, reverse={reverse}>(x, one) }}"
    feeds = ([np.arange(2 * length).reshape(2, length) % 7] for length in (0, 1, 9, 70_000))
    assert_exact(parse(text, one=1), 9, None, *feeds)


@pytest.mark.parametrize("coordinates", ["half_pixel", "asymmetric"])
def test_an_infinite_pixel_spreads_as_far_as_in_a_cubic_resize(coordinates):
    text = f"""g (float[1,1,h,w] x) => (float[1,1,?,?] y) {{
        y = Resize<mode="cubic", coordinate_transformation_mode="{coordinates}">(x, , s) }}"""
    model = parse(text, s=[1.0, 1, 2, 4])
    image = normal(1, 1, 9, 9)
    image[0, 0, 4, 4] = INF
    assert_close(run(rewritten(model, 13, "resize-by-phases")[0], image), run(model, image))


def test_a_clip_keeps_its_default_bound_in_a_wider_type():
    model = parse("g (float16[2] x) => (float16[2] y) { y = Clip(x, , top) }", opset=13, top=np.float16(2))
    new, _ = rewritten(model, 13, target="tensorrt:8.2")
    assert "Cast" in ops(new)
    assert run(new, [-INF, INF])[0].tolist() == run(model, [-INF, INF])[0].tolist() == [-65504, 2]
