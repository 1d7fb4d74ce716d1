"""The inputs that the check makes up suit the model."""

import re

import pytest
from helpers import entry, normal, parse
from small_net import net

from onnxfix import VerificationError, apply_passes


def test_dynamic_sizes_are_distinct_above_one_and_come_in_two_sets():
    first, second = (shapes["x"] for shapes in apply_passes(net()).report["checked_shapes"])
    for n, _, h, w in (first, second):
        assert len({n, h, w}) == 3 and min(n, h, w) > 1
    assert all(a != b for a, b in zip(first[2:], second[2:], strict=True))


@pytest.mark.parametrize(
    ("text", "constants"),
    [
        ("g (int64[b,t] ids) => (float[b,t,4] y) { y = Gather(table, ids) }", {"table": normal(2, 4)}),
        ("g (float[a,b] x, float[c,d] z) => (float[?,?] y) { y = Add(x, z) }", {}),
        ("g (float[n,16,h,w] x) => (float[n,?,?,?] y) { y = SpaceToDepth<blocksize = 32>(x) }", {}),
        ("g (float[n,c,h,w] x) => (float[n,2,?,?] y) { y = Conv(x, k) }", {"k": normal(2, 3, 3, 3)}),
        (
            'g (float[b,p] a, float[b,s] c, float[b,"p + s"] m) => (float[b,?] y) { j = Concat<axis = 1>(a, c)\n y = Mul(j, m) }',
            {},
        ),
    ],
    ids=["token ids", "sizes that must agree", "multiples of 32", "channels", "a sum of sizes"],
)
def test_made_up_inputs_suit_the_model(text, constants):
    report = apply_passes(parse(text, **constants)).report
    assert (report["check"]["verdict"], len(report["checked_shapes"])) == ("passed", 2)


PATCHES = """g (float16[b,c,h,w] pixels) => (float[b,?,8] y) {{
    x = Cast<to = 1>(pixels)
    patches = Conv<strides = [14, 14]>(x, kernel)
    flat = Reshape(patches, shape)
    tokens = Transpose<perm = [0, 2, 1]>(flat)
    y = {}
}}"""


def checked_shapes(model, **options):
    report = apply_passes(model, **options).report
    assert report["check"]["verdict"] == "passed"
    return report["checked_shapes"]


def test_channels_and_patches_follow_from_a_conv_behind_a_cast():
    model = parse(PATCHES.format("Tanh(tokens)"), kernel=normal(8, 3, 14, 14), shape=[0, 8, -1])
    assert checked_shapes(model) == [{"pixels": [2, 3, 42, 70]}, {"pixels": [3, 3, 56, 28]}]


def test_a_table_of_positions_sets_the_size_of_the_image():
    constants = {"kernel": normal(8, 3, 14, 14), "shape": [0, 8, -1], "positions": normal(1, 19 * 19, 8)}
    shapes = checked_shapes(parse(PATCHES.format("Add(tokens, positions)"), **constants))
    assert shapes[0] == {"pixels": [2, 3, 19 * 14, 19 * 14]}


def test_a_gemms_inner_size_sets_the_size_of_the_image():
    text = "g (float[n,c,h,w] x) => (float[n,2] y) { a = Conv(x, k)\n f = Flatten(a)\n y = Gemm(f, weight) }"
    model = parse(text, k=normal(1, 2, 3, 3), weight=normal(149 * 149, 2))
    assert checked_shapes(model)[0] == {"x": [2, 2, 151, 151]}


def test_sizes_that_the_graph_needs_equal_are_equal_and_the_rest_differ():
    text = "g (float[a,b] x, float[c,d] z) => (float[?,?] y) { r = Relu(z)\n y = MatMul(x, r) }"
    for shapes in checked_shapes(parse(text)):
        assert shapes["x"][1] == shapes["z"][0]
        assert len({*shapes["x"], *shapes["z"]}) == 3


def test_the_ends_of_a_shape_range_are_samples():
    shapes = [each["x"] for each in checked_shapes(net(), shape_range="x:1,3,40,4:4,3,64,8")]
    assert shapes == [[2, 3, 40, 8], [1, 3, 40, 4], [4, 3, 64, 8]]
    with pytest.raises(VerificationError, match="does not run at the smallest sizes of --shape-range"):
        apply_passes(net(), shape_range="x:1,3,1,1:4,3,64,64")


def test_a_long_axis_never_makes_a_huge_input():
    """Only sizes are read here, of a tensor that has the long one four times."""
    text = "g (float[n,n,n,n,3] x) => (int64[1] y, float[?,?,?,?,3] z) { s = Shape<start = 4>(x)\n y = Neg(s)\n z = Tile(x, t) }"
    result = apply_passes(parse(text, t=[1, 1, 1, 1, 1]), passes=["fold"])
    assert entry(result, "fold")["check"]["verdict"] == "passed"


PICKY = "g (float[n,m] x) => (float[1013,1019] y) { y = Reshape(x, shape) }"


def test_where_no_inputs_work_the_error_shows_the_option():
    for option in ({}, {"test_shape": "x:4,4"}):
        with pytest.raises(VerificationError, match=r"--test-shape x:N,M, .*--input-data") as caught:
            apply_passes(parse(PICKY, shape=[1013, 1019]), **option)
        assert not re.search(r"--test-shape x:\d", str(caught.value))
    for option in ({"test_shape": "x:1019,1013"}, {"input_data": {"x": normal(1013, 1019)}}):
        result = apply_passes(parse(PICKY, shape=[1013, 1019]), **option)
        assert result.report["check"]["verdict"] == "passed"
        assert result.report["after"]["inputs"][0]["shape"] == ["n", "m"]


def test_attention_gets_other_numbers_of_queries_and_keys():
    text = "g (float[b,h,t,d] q, float[b,g,s,d] k, float[b,g,s,d] v) => (float[b,h,t,d] y) { y = Attention(q, k, v) }"
    shapes = apply_passes(parse(text, 23, 11)).report["checked_shapes"][0]
    assert shapes["q"][1] > shapes["k"][1] > 1 and shapes["q"][2] != shapes["k"][2]
